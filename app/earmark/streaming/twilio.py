"""Twilio Media Streams: https://www.twilio.com/docs/voice/media-streams/websocket-messages"""

from typing import Literal, override

from fastapi import WebSocket
from pydantic import Base64Bytes, BaseModel, Field

from earmark.audio.formats import AudioOptions
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.transport import (
    AudioGap,
    StreamClosed,
    WebSocketTransport,
    make_malformed_frame_error,
    parse_frame,
    receive_frame,
)

BYTES_PER_MS = 8
MIN_GAP_MS = 20  # one packet; a smaller difference is timestamp jitter
MAX_TIMESTAMP_MS = 24 * 3600 * 1000


class _MediaFormat(BaseModel):
    encoding: Literal["audio/x-mulaw"]
    rate_hz: Literal[8000] = Field(alias="sampleRate")
    channels: Literal[1]


class _StartPayload(BaseModel):
    tracks: list[Literal["inbound", "outbound"]] = Field(min_length=1)
    parameters: dict[str, str] = Field({}, alias="customParameters")
    format: _MediaFormat = Field(alias="mediaFormat")


class _MediaPayload(BaseModel):
    track: str
    timestamp_ms: int | None = Field(None, alias="timestamp", ge=0, le=MAX_TIMESTAMP_MS)
    payload: Base64Bytes


class _Message(BaseModel):
    event: str
    start: _StartPayload | None = None
    media: _MediaPayload | None = None


class TwilioTransport(WebSocketTransport):
    """Twilio accepts no results. Clients read them by call id or receive them as webhooks."""

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket, StreamDecoder(AudioOptions(encoding="mulaw")))
        self._track = "inbound"
        self._position_ms: float | None = None  # the timestamp at which the audio received so far ends
        self._audio_after_gap = b""

    @override
    async def receive_token(self) -> str:
        if (message := await self._read_message()).event == "connected":
            message = await self._read_message()
        if not message.start:
            raise make_malformed_frame_error("Expected Twilio's `start` message.")
        self._track = "inbound" if "inbound" in message.start.tracks else "outbound"
        return message.start.parameters.get("token", "")

    @override
    async def receive_audio(self) -> bytes | AudioGap:
        if audio := self._audio_after_gap:
            self._audio_after_gap = b""
            return audio
        message = await self._read_message()
        if message.event == "stop":
            raise StreamClosed("end")
        if not message.media or message.media.track != self._track:
            return b""
        if gap_ms := self._advance_position(message.media):
            self._audio_after_gap = message.media.payload
            return AudioGap(gap_ms / 1000)
        return message.media.payload

    @override
    async def send_message(self, message: BaseModel) -> None:
        pass

    def _advance_position(self, media: _MediaPayload) -> float:
        """Return the duration in milliseconds that Twilio discarded before `media`, which only its timestamp shows."""
        if media.timestamp_ms is None:
            return 0
        start_ms = media.timestamp_ms if self._position_ms is None else self._position_ms
        gap_ms = media.timestamp_ms - start_ms if media.timestamp_ms - start_ms >= MIN_GAP_MS else 0
        self._position_ms = start_ms + gap_ms + len(media.payload) / BYTES_PER_MS
        return gap_ms

    async def _read_message(self) -> _Message:
        return parse_frame(_Message, await receive_frame(self._socket), "a message of Twilio Media Streams")
