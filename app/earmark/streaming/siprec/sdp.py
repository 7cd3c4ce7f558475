"""The offer/answer model (RFC 3264) of a receiver of audio, around aiosipua's SDP parser."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from aiosipua import ConnectionData, MediaDescription, Origin, SdpMessage, parse_sdp, serialize_sdp

from earmark.audio.formats import Encoding
from earmark.streaming.siprec.messages import SipError
from earmark.streaming.siprec.srtp import CryptoAttribute, parse_crypto_attribute

MAX_MEDIA_LINES = 16
RTP_CLOCK_RATE_HZ = 8000  # of G.711, and by convention also of G.722
ENCODINGS: dict[str, Encoding] = {"PCMU": "mulaw", "PCMA": "alaw", "G722": "g722"}
DIRECTIONS = ("sendrecv", "sendonly", "recvonly", "inactive")


@dataclass(frozen=True)
class RemoteStream:
    """One m-line of the peer."""

    description: MediaDescription
    label: str  # `a=label`, or else the m-line's position, counted from 1
    host: str | None
    is_sending: bool
    encodings: dict[int, Encoding]  # by payload type; empty if the stream is removed or unsupported
    crypto: CryptoAttribute | None


def parse_remote_streams(text: str) -> list[RemoteStream]:
    try:
        sdp = parse_sdp(text)
    except ValueError:
        raise SipError(400, "A numeric field of the SDP is malformed.") from None
    if not text.lstrip().startswith("v=0") or not all(media.formats for media in sdp.media):
        raise SipError(400, "The SDP does not start with v=0, or has an incomplete m-line.")
    if len(sdp.media) > MAX_MEDIA_LINES:
        raise SipError(488, f"The SDP has more than {MAX_MEDIA_LINES} m-lines.")
    return [_read_stream(sdp, media, position) for position, media in enumerate(sdp.media, 1)]


def _read_stream(sdp: SdpMessage, media: MediaDescription, position: int) -> RemoteStream:
    crypto = next(filter(None, map(parse_crypto_attribute, media.attributes.get("crypto", []))), None)
    protocols = ("RTP/AVP", "RTP/AVPF", "RTP/SAVP", "RTP/SAVPF") if crypto else ("RTP/AVP", "RTP/AVPF")
    encodings = {}
    if media.media == "audio" and media.port and media.proto in protocols:
        encodings = {
            codec.payload_type: ENCODINGS[codec.encoding_name.upper()]
            for codec in media.codecs
            if codec.encoding_name.upper() in ENCODINGS
            and (codec.clock_rate, codec.channels or 1) == (RTP_CLOCK_RATE_HZ, 1)
            and 0 <= codec.payload_type < 128
        }
    directions = (
        name for attributes in (media.attributes, sdp.attributes) for name in DIRECTIONS if name in attributes
    )
    host = None
    if connection := media.connection or sdp.connection:
        with suppress(ValueError):  # a host name is not resolved
            host = str(ip_address(connection.address))
    label = (media.attributes.get("label") or [str(position)])[0].strip()
    return RemoteStream(media, label, host, next(directions, "sendrecv").startswith("send"), encodings, crypto)


def describe_local_stream(
    remote: RemoteStream, port: int, crypto: str | None, *, is_receiving: bool
) -> MediaDescription:
    """Return the m-line that corresponds to `remote`. A `port` of 0 rejects the stream."""
    offered = remote.description
    local = MediaDescription(offered.media, port, offered.proto, offered.formats[:1])
    if "label" in offered.attributes:
        local.attributes["label"] = [remote.label]
    if not port:
        return local
    # Key presses are accepted and discarded, so that the peer does not convert them to tones in the audio.
    codecs = {
        codec.payload_type: codec.encoding_name
        for codec in offered.codecs
        if codec.payload_type in remote.encodings
        or (codec.encoding_name.lower(), codec.clock_rate) == ("telephone-event", RTP_CLOCK_RATE_HZ)
    }
    local.formats = [str(payload_type) for payload_type in codecs]
    local.attributes["rtpmap"] = [f"{payload_type} {name}/{RTP_CLOCK_RATE_HZ}" for payload_type, name in codecs.items()]
    local.attributes["recvonly" if is_receiving else "inactive"] = []
    if "rtcp-mux" in offered.attributes:
        local.attributes["rtcp-mux"] = []
    if crypto:
        local.attributes["crypto"] = [crypto]
    return local


class LocalDescription:
    """Serializes this side's SDP. Its version increases only when the content changes (RFC 3264 §8)."""

    def __init__(self, address: str) -> None:
        address_type = f"IP{ip_address(address).version}"
        origin = Origin("earmark", str(secrets.randbits(31)), "0", "IN", address_type, address)
        self._sdp = SdpMessage(origin=origin, session_name="-", connection=ConnectionData("IN", address_type, address))

    def serialize_streams(self, media: list[MediaDescription]) -> str:
        if media != self._sdp.media:
            self._sdp.media = media
            self._sdp.origin.session_version = str(int(self._sdp.origin.session_version) + 1)
        return serialize_sdp(self._sdp)
