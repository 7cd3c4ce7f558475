"""Asterisk AudioSocket: https://docs.asterisk.org/Configuration/Channel-Drivers/AudioSocket/"""

import asyncio
import statistics
import struct
import time
import uuid
from itertools import pairwise

from pydantic import BaseModel

from earmark.audio.formats import AudioOptions
from earmark.base.errors import ApiError, ErrorCode
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.transport import StreamClosed, make_malformed_frame_error

HEADER = struct.Struct(">BH")  # message type, payload length in bytes
HANGUP, CALL_UUID, DTMF, AUDIO, ERROR = 0x00, 0x01, 0x03, 0x10, 0xFF
RATES_HZ = dict(enumerate((8000, 12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000), AUDIO))
# `AudioSocket()` times out after 2 s without a frame in either direction, and a caller on hold may send none.
KEEP_ALIVE_INTERVAL_S = 1
SILENCE_FRAME = HEADER.pack(AUDIO, 320) + bytes(320)
MISDECLARED_AUDIO_REMEDY = "In Asterisk, use `AudioSocket()`, or add the option `c(slin)` to `Dial(AudioSocket/...)`."
FRAME_INTERVAL_S, FRAME_INTERVAL_TOLERANCE_S = 0.02, 0.005
PACE_WINDOW_FRAMES, MAX_PACE_WINDOWS = 25, 10
MIN_PACED_FRACTION = 0.75
MAX_FRAME_DURATION_S = 0.12  # 20 ms at 48 kHz, declared as 8 kHz


class FrameValidator:
    """Detects the audio that Asterisk mislabels as 8 kHz linear PCM: every other codec, and wideband in older releases.

    Size alone is ambiguous: 160 bytes are 20 ms of G.711 or 10 ms of linear PCM. Frames are therefore rejected only if
    they arrive every 20 ms and hold another duration, and a client may still send faster than real time.
    """

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz = rate_hz
        self._window: list[tuple[float, int]] = []
        self._remaining_window_count = MAX_PACE_WINDOWS

    def validate_frame(self, byte_count: int, arrival_time_s: float) -> None:
        if byte_count % 2:
            raise self._make_error(f"A frame has {byte_count} bytes, which is an odd number.")
        if not self._remaining_window_count:
            return
        self._window.append((arrival_time_s, byte_count))
        if len(self._window) < PACE_WINDOW_FRAMES:
            return
        arrival_times_s, byte_counts = zip(*self._window, strict=True)
        self._window.clear()
        self._remaining_window_count -= 1
        paced_fraction = statistics.fmean(_is_frame_interval(end - start) for start, end in pairwise(arrival_times_s))
        median_bytes = statistics.median_low(byte_counts)
        duration_s = median_bytes / (2 * self._rate_hz)
        has_other_duration = 0 < duration_s <= MAX_FRAME_DURATION_S and not _is_frame_interval(duration_s)
        if paced_fraction >= MIN_PACED_FRACTION and has_other_duration:
            raise self._make_error(f"Frames arrive every 20 ms with {median_bytes} bytes, not {self._rate_hz // 25}.")

    def _make_error(self, cause: str) -> ApiError:
        detail = f"The audio is not 16-bit PCM at {self._rate_hz} Hz. {cause} {MISDECLARED_AUDIO_REMEDY}"
        return ApiError(ErrorCode.MISDECLARED_AUDIO, detail)


def _is_frame_interval(seconds: float) -> bool:
    return abs(seconds - FRAME_INTERVAL_S) <= FRAME_INTERVAL_TOLERANCE_S


class AudioSocketTransport:
    """Asterisk accepts no results. Clients read them by call id or receive them as webhooks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._audio_type: int | None = None
        self._keep_alive_timer: asyncio.TimerHandle | None = None
        self.decoder = _create_decoder(AUDIO)
        self._frame_validator = FrameValidator(RATES_HZ[AUDIO])

    async def receive_token(self) -> str:
        _, payload = await self._read_message(is_first=True)
        self._schedule_keep_alive(send=False)
        return str(uuid.UUID(bytes=payload))

    async def receive_audio(self) -> bytes:
        message_type, payload = await self._read_message()
        if message_type == DTMF:
            return b""
        if message_type in RATES_HZ and self._audio_type is None:
            self._audio_type, self.decoder = message_type, _create_decoder(message_type)
            self._frame_validator = FrameValidator(RATES_HZ[message_type])
        if message_type != self._audio_type:
            raise make_malformed_frame_error(
                f"AudioSocket's message type {message_type:#04x} is unknown, or changes the sample rate."
            )
        self._frame_validator.validate_frame(len(payload), time.monotonic())
        return payload

    async def send_message(self, message: BaseModel) -> None:
        pass

    async def close(self, outcome: str | ApiError) -> None:
        if self._keep_alive_timer:
            self._keep_alive_timer.cancel()
        if not self._writer.is_closing():
            self._writer.write(HEADER.pack(HANGUP, 0))
        self._writer.close()

    async def _read_message(self, *, is_first: bool = False) -> tuple[int, bytes]:
        try:
            if not (first_byte := await self._reader.read(1)):
                raise StreamClosed("end")  # the protocol treats a closed socket as a hang-up
            message_type, length = HEADER.unpack(first_byte + await self._reader.readexactly(HEADER.size - 1))
            if is_first and (message_type, length) != (CALL_UUID, 16):  # checked before the payload is buffered
                raise make_malformed_frame_error(
                    f"The first AudioSocket message must be the call's UUID (type {CALL_UUID:#04x}, 16 bytes), "
                    f"but it has type {message_type:#04x} and {length} bytes."
                )
            payload = await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise StreamClosed("dropped") from None
        except ConnectionResetError:  # the peer closed with keep-alive frames unread
            raise StreamClosed("end") from None
        except OSError:
            raise StreamClosed("dropped") from None
        if message_type in (HANGUP, ERROR):
            raise StreamClosed("end" if message_type == HANGUP else "dropped")
        return message_type, payload

    def _schedule_keep_alive(self, send: bool = True) -> None:
        if self._writer.is_closing():
            return
        if send and not self._writer.transport.get_write_buffer_size():
            self._writer.write(SILENCE_FRAME)
        self._keep_alive_timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL_S, self._schedule_keep_alive)


def _create_decoder(message_type: int) -> StreamDecoder:
    return StreamDecoder(AudioOptions(encoding="s16le", sample_rate=RATES_HZ[message_type]), MISDECLARED_AUDIO_REMEDY)
