"""A blocking SIPREC client for loopback, which shares no SIP or RTP code with the server."""

import hashlib
import re
import secrets
import socket
import ssl
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import batched
from typing import Any, NamedTuple, Self

import av
import numpy as np
import soxr

LOOPBACK = "127.0.0.1"
PASSWORD = "a-password-for-tests"
PACKET_BYTES, PACKET_SECONDS = 160, 0.02
PCMU, PCMA, G722 = 0, 8, 9
CODECS = {PCMU: ("pcm_mulaw", 8000), PCMA: ("pcm_alaw", 8000), G722: ("g722", 16000)}
CUSTOMER_ADDRESS, AGENT_ADDRESS = "sip:+15550100@carrier.example", "sip:agent7@bank.example"


def encode_payload(pcm: bytes, payload_type: int = PCMU) -> bytes:
    """Encode 16-bit PCM at 8 kHz."""
    codec_name, rate_hz = CODECS[payload_type]
    samples = np.frombuffer(pcm, "<i2")
    samples = samples if rate_hz == 8000 else soxr.resample(samples, 8000, rate_hz)
    encoder: Any = av.CodecContext.create(codec_name, "w")
    encoder.sample_rate, encoder.layout, encoder.format = rate_hz, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = rate_hz
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def build_packets(payload: bytes, payload_type: int = PCMU, first_index: int = 0, ssrc: int = 1) -> list[bytes]:
    """Split `payload` into RTP packets. The sequence number and the timestamp wrap around within the first second."""
    return [
        struct.pack("!BBHLL", 0x80, payload_type, (index - 20) % 2**16, (index - 30) * PACKET_BYTES % 2**32, ssrc)
        + payload[start : start + PACKET_BYTES]
        for index, start in enumerate(range(0, len(payload), PACKET_BYTES), first_index)
    ]


def simulate_network(
    packets: Sequence[bytes], loss_rate: float, max_jitter_s: float, rng: np.random.Generator
) -> list[tuple[float, bytes]]:
    """Return `(arrival_s, packet)` in order of arrival, after independent losses and uniformly distributed delays."""
    arrivals_s = PACKET_SECONDS * np.arange(len(packets)) + rng.uniform(0, max_jitter_s, len(packets))
    is_delivered = rng.random(len(packets)) >= loss_rate
    return [(float(arrivals_s[index]), packets[index]) for index in np.argsort(arrivals_s) if is_delivered[index]]


def build_sdp(
    direction: str = "sendonly", formats: str = "0 8 9 101", crypto: str | None = None, labels: str = "12"
) -> str:
    """Build an offer with one stream for each character of `labels`."""
    lines = ["v=0", f"o=client 1 1 IN IP4 {LOOPBACK}", "s=-", f"c=IN IP4 {LOOPBACK}", "t=0 0"]
    for label in labels:
        lines += [f"m=audio 9 {'RTP/SAVP' if crypto else 'RTP/AVP'} {formats}", "a=rtpmap:101 telephone-event/8000"]
        lines += [f"a=label:{label}", f"a={direction}", *([f"a=crypto:{crypto}"] if crypto else [])]
    return "\r\n".join([*lines, ""])


def build_metadata(labels_by_address: Mapping[str, str] = {CUSTOMER_ADDRESS: "1", AGENT_ADDRESS: "2"}) -> str:
    elements = [
        f'<participant participant_id="p{index}"><nameID aor="{address}"/></participant>'
        f'<stream stream_id="s{label}"><label>{label}</label></stream>'
        f'<participantstreamassoc participant_id="p{index}"><send>s{label}</send></participantstreamassoc>'
        for index, (address, label) in enumerate(labels_by_address.items())
    ]
    namespace = "urn:ietf:params:xml:ns:recording:1"
    return f'<recording xmlns="{namespace}"><datamode>complete</datamode>{"".join(elements)}</recording>'


def build_body(sdp: str | None, metadata: str | None) -> tuple[str, str]:
    """Return the content type and the body."""
    types_and_texts = ("application/sdp", sdp), ("application/rs-metadata+xml", metadata)
    parts = [(content_type, text) for content_type, text in types_and_texts if text]
    if len(parts) < 2:
        return parts[0] if parts else ("", "")
    body = "".join(f"--part\r\nContent-Type: {content_type}\r\n\r\n{text}\r\n" for content_type, text in parts)
    return "multipart/mixed;boundary=part", f"{body}--part--\r\n"


def mutate_text(data: bytes, rng: np.random.Generator) -> bytes:
    """Replace one to three tokens with nothing, random bytes, another token or a boundary value."""
    tokens = re.findall(rb"\w+|\W", data)
    boundary_values = [b"-1", b"0", b"9" * 30, b"9" * 5000, "²".encode(), b"\r\n", b"\0", b"\xff", b"*=", b"partial"]
    for index in rng.integers(len(tokens), size=rng.integers(1, 4)):
        other_token, boundary_value = (values[rng.integers(len(values))] for values in (tokens, boundary_values))
        tokens[index] = [b"", rng.bytes(2), other_token, boundary_value][rng.integers(4)]
    return b"".join(tokens)


class Message(NamedTuple):
    text: str

    @property
    def status(self) -> int:
        return int(self.text.split()[1])

    @property
    def media_ports(self) -> list[int]:
        return [int(port) for port in re.findall(r"^m=\w+ (\d+)", self.text, re.MULTILINE)]

    def get_header(self, name: str) -> str:
        match = re.search(rf"^{name}: (.*)\r", self.text, re.MULTILINE | re.IGNORECASE)
        return match[1] if match else ""


class SiprecClient:
    """One recording session. `headers` go in every request."""

    def __init__(
        self,
        port: int,
        transport: str = "UDP",
        *,
        user: str = "recorder",
        headers: Mapping[str, str] = {},
        password: str | None = PASSWORD,
        tls_context: ssl.SSLContext | None = None,
        call_id: str | None = None,
    ) -> None:
        self.call_id, self.headers, self.password = call_id or secrets.token_hex(8), dict(headers), password
        self._port, self._transport, self._uri = port, transport, f"sip:{user}@{LOOPBACK}:{port}"
        self._to_header, self._sequence_number, self._n_sent_packets = f"<{self._uri}>", 0, 0
        self._tls_context = tls_context
        self._stack = ExitStack()
        self.media_socket = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self.media_socket.bind((LOOPBACK, 0))
        self.media_socket.settimeout(10)
        self.media_ports: list[int] = []
        self.last_request = b""

    def __enter__(self) -> Self:
        try:
            self.open_connection()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def open_connection(self) -> None:
        socket_type = socket.SOCK_DGRAM if self._transport == "UDP" else socket.SOCK_STREAM
        self.socket = self._stack.enter_context(socket.socket(type=socket_type))
        self.socket.settimeout(30)
        self.socket.connect((LOOPBACK, self._port))
        if self._tls_context:
            self.socket = self._stack.enter_context(
                self._tls_context.wrap_socket(self.socket, server_hostname=LOOPBACK)
            )
        self._buffer = b""

    def build_request(self, method: str, sdp: str | None = None, metadata: str | None = None) -> bytes:
        self._sequence_number += method != "ACK"
        content_type, body = build_body(sdp, metadata)
        address = f"{LOOPBACK}:{self.socket.getsockname()[1]}"
        headers = {
            "Via": f"SIP/2.0/{self._transport} {address};rport;branch=z9hG4bK{secrets.token_hex(8)}",
            "From": "<sip:client@sbc.example>;tag=client",
            "To": self._to_header,
            "Call-ID": self.call_id,
            "CSeq": f"{self._sequence_number} {method}",
            "Contact": f"<sip:client@{address}>;+sip.src",
            "Require": "siprec",
            "Content-Type": content_type,
            "Content-Length": str(len(body.encode())),
        } | self.headers
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value)
        return f"{method} {self._uri} SIP/2.0\r\n{header_lines}\r\n{body}".encode()

    def receive_message(self) -> Message:
        while True:
            head, separator, rest = self._buffer.partition(b"\r\n\r\n")
            if separator and len(rest) >= (length := int(Message(f"{head.decode()}\r").get_header("Content-Length"))):
                self._buffer = rest[length:]
                return Message((head + separator + rest[:length]).decode())
            if not (data := self.socket.recv(65535)):
                raise ConnectionError("The server closed the connection.")
            self._buffer += data

    def send_raw_request(self, request: bytes) -> Message:
        """Send `request`, and return its final response."""
        self.socket.sendall(request)
        self.last_request, cseq = request, Message(request.decode()).get_header("CSeq")
        while True:
            message = self.receive_message()
            if message.text.startswith("SIP/") and message.get_header("CSeq") == cseq and message.status >= 200:
                return message

    def send_request(
        self, method: str, sdp: str | None = None, metadata: str | None = None, *, should_ack: bool = True
    ) -> Message:
        """Send a request, answer a digest challenge, and acknowledge a successful INVITE."""
        response = self.send_raw_request(self.build_request(method, sdp, metadata))
        if response.status == 401 and self.password:
            self.headers["Authorization"] = self._answer_challenge(method, response.get_header("WWW-Authenticate"))
            response = self.send_raw_request(self.build_request(method, sdp, metadata))
            del self.headers["Authorization"]
        if response.status == 200 and method == "INVITE":
            self._to_header, self.media_ports = response.get_header("To"), response.media_ports
            if should_ack:
                self.socket.sendall(self.build_request("ACK"))
        return response

    def _answer_challenge(self, method: str, challenge: str) -> str:
        def compute_md5(*fields: object) -> str:
            return hashlib.md5(":".join(map(str, fields)).encode()).hexdigest()

        realm, nonce = (re.findall(rf'{name}="(.*?)"', challenge)[0] for name in ("realm", "nonce"))
        secret_hash, request_hash = compute_md5("earmark", realm, self.password), compute_md5(method, self._uri)
        response = compute_md5(secret_hash, nonce, "00000001", "client", "auth", request_hash)
        return (
            f'Digest username="earmark", realm="{realm}", nonce="{nonce}", uri="{self._uri}", qop=auth, nc=00000001, '
            f'cnonce="client", response="{response}"'
        )

    def start_session(self, sdp: str | None = None, metadata: str | None = build_metadata()) -> Message:
        response = self.send_request("INVITE", sdp or build_sdp(), metadata)
        assert response.status == 200, response.text
        return response

    def receive_bye(self) -> Message:
        while not (message := self.receive_message()).text.startswith("BYE"):
            pass
        self.socket.sendall(f"SIP/2.0 200 OK\r\n{message.text.partition('\r\n')[2]}".encode())
        return message

    def send_packets(self, packets: Iterable[bytes], stream_index: int = 0) -> None:
        """Send faster than real time. The server reads its sockets before it answers an UPDATE, so none overflows."""
        for batch in batched(packets, 100, strict=False):
            for packet in batch:
                self.media_socket.sendto(packet, (LOOPBACK, self.media_ports[stream_index]))
            self.send_request("UPDATE")

    def send_audio(
        self,
        payload: bytes,
        payload_type: int = PCMU,
        stream_index: int = 0,
        protect_packet: Callable[[bytes], bytes] = bytes,
    ) -> None:
        packets = build_packets(payload, payload_type, self._n_sent_packets)
        self._n_sent_packets += len(packets)
        self.send_packets(map(protect_packet, packets), stream_index)
