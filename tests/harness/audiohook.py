"""An AudioHook client that signs its handshake and checks the server's sequence numbers."""

import base64
import hmac
import json
import secrets
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from websockets.sync.client import ClientConnection, connect

CLIENT_SECRET = base64.b64encode(bytes(range(32))).decode()
ORGANIZATION_ID = str(uuid.UUID(int=1))
OFFERED_MEDIA = [
    {"type": "audio", "format": "PCMU", "channels": channels, "rate": 8000}
    for channels in (["external", "internal"], ["internal"], ["external"])
]
FRAME_BYTES = 1600


def build_headers(
    url: str, key: str, *, secret: str = CLIENT_SECRET, age_s: int = 0, nonce: str = "", unsigned_component: str = ""
) -> dict[str, str]:
    headers = {
        "audiohook-organization-id": ORGANIZATION_ID,
        "audiohook-session-id": str(uuid.uuid4()),
        "audiohook-correlation-id": str(uuid.uuid4()),
        "x-api-key": key,
    }
    authority = urlsplit(url).netloc
    components = {"@request-target": url.partition(authority)[2], "@authority": authority} | headers
    components.pop(unsigned_component, None)
    created = int(time.time()) - age_s
    parameters = (
        f'({" ".join(map(json.dumps, components))});keyid="{key}";nonce="{nonce or secrets.token_urlsafe(18)}";'
        f'alg="hmac-sha256";created={created};expires={created + 300}'
    )
    lines = [f'"{name}": {value}' for name, value in (components | {"@signature-params": parameters}).items()]
    signature = base64.b64encode(hmac.digest(base64.b64decode(secret), "\n".join(lines).encode(), "sha256")).decode()
    return headers | {"signature-input": f"sig1={parameters}", "signature": f"sig1=:{signature}:"}


class AudioHookClient:
    def __init__(self, socket: ClientConnection, session_id: str) -> None:
        self.socket, self._session_id = socket, session_id
        self.client_seq = self._server_seq = 0

    def send_message(self, message_type: str, **parameters: object) -> None:
        self.client_seq += 1
        header = {"version": "2", "id": self._session_id, "type": message_type, "position": "PT0S"}
        sequence_numbers = {"seq": self.client_seq, "serverseq": self._server_seq}
        self.socket.send(json.dumps(header | sequence_numbers | {"parameters": parameters}))

    def send_open(self, conversation_id: str, **parameters: object) -> None:
        defaults = {"organizationId": ORGANIZATION_ID, "conversationId": conversation_id, "media": OFFERED_MEDIA}
        self.send_message("open", **defaults | parameters)

    def send_audio(self, mulaw: bytes) -> None:
        for offset in range(0, len(mulaw), FRAME_BYTES):
            self.socket.send(mulaw[offset : offset + FRAME_BYTES])

    def receive_message(self, expected_type: str) -> dict[str, Any]:
        message = json.loads(self.socket.recv(60))
        self._server_seq += 1
        actual = [message[name] for name in ("version", "id", "type", "seq")]
        assert actual == ["2", self._session_id, expected_type, self._server_seq], message
        return message

    def close_session(self, reason: str = "end") -> None:
        self.send_message("close", reason=reason)
        assert self.receive_message("closed")["clientseq"] == self.client_seq


@contextmanager
def connect_audiohook(url: str, headers: Mapping[str, str]) -> Iterator[AudioHookClient]:
    with connect(url, additional_headers=headers, proxy=None) as socket:
        yield AudioHookClient(socket, headers["audiohook-session-id"])


@contextmanager
def open_audiohook_call(service_url: str, key: str, group: str, call_id: str) -> Iterator[Callable[[bytes], None]]:
    """With the first two arguments bound, this is an `OpenCall` of `call_flow`. `call_id` must be a UUID."""
    url = f"ws{service_url.removeprefix('http')}/v1/groups/{group}/stream/audiohook"
    with connect_audiohook(url, build_headers(url, key)) as client:
        client.send_open(call_id, customConfig={"task": "verify"})
        client.receive_message("opened")

        def send_audio(mulaw: bytes) -> None:
            client.send_audio(mulaw)
            client.send_message("ping")  # so that the audio arrives before a later PATCH
            client.receive_message("pong")

        yield send_audio
        client.close_session()
