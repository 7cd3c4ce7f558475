"""Framing, validation and bodies of SIP messages, around aiosipua's parser."""

import asyncio
import email
import re
from collections.abc import Mapping
from typing import NamedTuple

from aiosipua import SipRequest, SipResponse, create_dialog_from_request, parse_via, stringify_via

MAX_MESSAGE_BYTES = 65535  # the limit of a UDP datagram, applied to every transport
MAX_BODY_PARTS = 16
DEFAULT_SIP_PORT = 5060
METADATA_TYPES = ("application/rs-metadata+xml", "application/rs-metadata")
REASON_PHRASES = {
    420: "Bad Extension",
    482: "Loop Detected",
    491: "Request Pending",
}  # those that aiosipua lacks

_CONTENT_LENGTH_PATTERN = re.compile(rb"\r\n(?:content-length|l)[ \t]*:([^\r]*)", re.IGNORECASE)

type Address = tuple[str, int]


class SipError(Exception):
    """Rejects a request with `status`. `detail` is logged and sent in a Warning header."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(detail)
        self.status, self.detail, self.headers = status, detail, headers


class Body(NamedTuple):
    sdp: str | None
    metadata_documents: list[bytes]


async def read_message(reader: asyncio.StreamReader, first_byte: bytes) -> bytes:
    """Read the rest of one message from a stream. Raises `ValueError` if it is too large or cannot be delimited."""
    try:
        head = first_byte + await reader.readuntil(b"\r\n\r\n")
    except asyncio.LimitOverrunError:
        raise ValueError(f"The headers exceed {MAX_MESSAGE_BYTES} bytes.") from None
    lengths = {value.strip() for value in _CONTENT_LENGTH_PATTERN.findall(head)} or {b"0"}
    length = lengths.pop()
    if lengths or not length.isdigit() or len(length) > 10 or len(head) + int(length) > MAX_MESSAGE_BYTES:
        raise ValueError(f"Content-Length is invalid, or the message exceeds {MAX_MESSAGE_BYTES} bytes.")
    return head + await reader.readexactly(int(length))


def stamp_via(request: SipRequest, source: Address) -> Address:
    """Record `source` in the top Via, and return the address for responses over UDP (RFC 3261 §18.2, RFC 3581).

    The host is always that of `source`. Raises `ValueError` if the request cannot be answered.
    """
    if not (values := request.headers.get("via")):
        raise ValueError("The request has no Via.")
    via, (host, port) = parse_via(values[0]), source
    if "rport" in via.params:
        via.params |= {"received": host, "rport": str(port)}
    else:
        port = via.port or DEFAULT_SIP_PORT
        if via.host.strip("[]") != host:
            via.params["received"] = host
    if not 0 < port < 65536:
        raise ValueError("The port in Via is out of range.")
    request.set_header("Via", stringify_via(via))
    for value in values[1:]:
        request.add_header("Via", value)
    return host, port


def validate_request(request: SipRequest) -> None:
    if missing_headers := [name for name in ("From", "To", "Call-ID", "CSeq") if not request.get_header(name)]:
        raise SipError(400, f"The request has no {missing_headers[0]}.")
    try:
        cseq, content_length = request.cseq, request.content_length
    except ValueError:
        raise SipError(400, "CSeq or Content-Length is not a number.") from None
    if not cseq or cseq.method != request.method or not 0 <= cseq.seq < 2**32:
        raise SipError(400, "CSeq does not match the request.")
    if not 0 <= content_length <= len(request.body):
        raise SipError(400, "Content-Length does not match the body.")


def get_sequence_number(request: SipRequest) -> int:
    assert request.cseq  # checked by `validate_request`
    return request.cseq.seq


def build_response(request: SipRequest, status: int, headers: Mapping[str, str] = {}) -> SipResponse:
    """Build a response that creates no dialog. `request` may be invalid."""
    template = SipRequest()
    template.set_header("To", request.get_header("to") or "")
    dialog = create_dialog_from_request(template)  # provides the To tag
    dialog.call_id = request.call_id or ""
    response = dialog.create_response(request, status, REASON_PHRASES.get(status, ""))
    for name, value in headers.items():
        response.set_header(name, value)
    return response


def build_error_response(request: SipRequest, error: SipError) -> SipResponse:
    return build_response(
        request, error.status, {"Warning": f"399 earmark {quote_text(error.detail)}", **error.headers}
    )


def quote_text(text: str) -> str:
    return '"' + re.sub(r'[^ -~]|["\\]', "'", text[:200]) + '"'


def split_body(request: SipRequest) -> Body:
    """Extract the SDP and the metadata from a single or multipart body. Other parts are ignored."""
    if not request.body.strip():
        return Body(None, [])
    if request.body.lower().count(b"content-type") > MAX_BODY_PARTS:  # also limits the nesting depth
        raise SipError(400, f"The body has more than {MAX_BODY_PARTS} parts.")
    try:
        message = email.message_from_bytes(f"Content-Type: {request.content_type}\r\n\r\n".encode() + request.body)
    except (ValueError, TypeError, LookupError) as error:  # from the RFC 2231 decoding of a parameter
        raise SipError(400, "Content-Type is malformed.") from error
    if message.get_content_maintype() == "multipart" and not message.is_multipart():
        raise SipError(400, "The multipart body does not contain its boundary.")
    sdp, metadata_documents = None, []
    for part in message.walk():
        if isinstance(payload := part.get_payload(decode=True), bytes):
            if part.get_content_type() == "application/sdp":
                sdp = payload.decode(errors="replace")
            elif part.get_content_type() in METADATA_TYPES:
                metadata_documents.append(payload)
    return Body(sdp, metadata_documents)
