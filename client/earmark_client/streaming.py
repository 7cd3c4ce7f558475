"""The WebSocket protocol of live calls, without I/O.

The client imports websockets inside functions, because the import is slow and only streams need it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import httpx

from earmark_client.encoding import build_path, omit_none
from earmark_client.errors import ServiceError, make_unreachable_error, parse_error_response
from earmark_client.operations import GROUP_PATH
from earmark_client.options import CallUpdate
from earmark_client.results import Json

END = '{"event": "end"}'


def build_enrollment_options(speaker: str, options: Mapping[str, object]) -> Json:
    return {**options, "task": "enrol", "speaker": speaker}


def build_handshake(
    http_client: httpx.Client | httpx.AsyncClient, group: str, options: Mapping[str, object]
) -> httpx.Request:
    return http_client.build_request("GET", build_path(GROUP_PATH + "/stream", group=group), params=omit_none(options))


def encode_frame(frame: bytes | CallUpdate) -> bytes | str:
    return json.dumps({"event": "update", **frame}) if isinstance(frame, dict) else frame


def parse_message(frame: str | bytes) -> Json:
    """Parse a message from the service. Raises ServiceError for an error that ends the call."""
    message = json.loads(frame)
    if message["event"] == "error" and message.get("fatal", True):
        raise ServiceError(message["status"], message["code"], message["detail"])
    return message


@contextmanager
def translate_socket_errors(handshake: httpx.Request) -> Iterator[None]:
    """Raise ServiceError for a rejected handshake, a lost connection or a timeout."""
    from websockets.exceptions import InvalidStatus, WebSocketException

    try:
        yield
    except InvalidStatus as error:
        response = httpx.Response(
            error.response.status_code,
            headers=list(error.response.headers.raw_items()),
            content=bytes(error.response.body),
            request=handshake,
        )
        raise parse_error_response(response) from None
    except (OSError, WebSocketException) as error:  # TimeoutError is an OSError
        raise make_unreachable_error(handshake.url, error) from None
