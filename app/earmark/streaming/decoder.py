"""Decodes a stream of headerless audio to samples at `RATE_HZ`."""

from collections.abc import Iterator

import av
import numpy as np

from earmark.audio.conversion import ChannelConverter, to_float32
from earmark.audio.encoding_validation import EncodingValidator
from earmark.audio.formats import RAW_FORMATS, AudioOptions
from earmark.audio.frames import create_raw_decoder, decode_packet, make_unreadable_error
from earmark.audio.sample_rate import StreamRateValidator
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ, SourceDefects

BLOCK_SECONDS = 0.25
MAX_GAP_SECONDS = 2.0  # the silence that replaces a longer gap; it exceeds the pause that ends a passphrase
VALIDATION_INTERVAL_SAMPLES = RATE_HZ


class StreamDecoder:
    """Decodes blocks of about `BLOCK_SECONDS`, so that results do not depend on the transport's frame boundaries.

    `validate_audio` raises `misdeclared_audio` if `options` do not fit the audio. `remedy` replaces the advice to
    change them, for a protocol that fixes the format.
    """

    def __init__(self, options: AudioOptions, remedy: str | None = None) -> None:
        if not options.encoding:
            raise make_unreadable_error(
                "A stream is headerless audio.", "Set `encoding`, and `sample_rate` for linear PCM."
            )
        if options.channel:
            raise ApiError(
                ErrorCode.INVALID_CHANNEL,
                f"`channel` is {options.channel}, but a stream is mono. Send only the caller's channel.",
            )
        audio_format = RAW_FORMATS[options.encoding]
        self._codec = create_raw_decoder(audio_format, options.sample_rate)
        rate_hz, self._frame_bytes = self._codec.sample_rate, audio_format.frame_bytes
        # A separate decoder measures the samples per frame, so that the stream's codec state is unchanged.
        probe_codec = create_raw_decoder(audio_format, options.sample_rate)
        (frame,) = decode_packet(probe_codec, av.Packet(bytes(audio_format.frame_bytes)))
        self.block_bytes = audio_format.frame_bytes * round(BLOCK_SECONDS * rate_hz / frame.samples)
        self._converter = ChannelConverter(rate_hz, RATE_HZ)
        self._encoding_validator = EncodingValidator(audio_format.decoder, remedy=remedy)
        self._rate_validator = StreamRateValidator(rate_hz, remedy)
        self._buffer = bytearray()
        self._unvalidated_blocks: list[tuple[bytes, Floats]] = []
        self._n_source_samples = self._n_lost_samples = 0
        self._skipped_seconds = 0.0

    @property
    def audio_seconds(self) -> float:
        """The duration decoded so far, including gaps."""
        return self._n_source_samples / self._codec.sample_rate + self._skipped_seconds

    @property
    def is_validation_due(self) -> bool:
        return sum(len(samples) for _, samples in self._unvalidated_blocks) >= VALIDATION_INTERVAL_SAMPLES

    def get_defects(self) -> SourceDefects:
        """Return the defects of the stream so far."""
        reported_loss = self._n_lost_samples / max(self._n_source_samples, 1)
        lost_fraction = max(self._converter.lost_fraction, reported_loss)
        return SourceDefects(self._converter.clipped_fraction, lost_fraction, self._rate_validator.is_suspect)

    def split_blocks(self, data: bytes) -> Iterator[bytes]:
        """Buffer `data`, and yield each complete block of encoded audio."""
        self._buffer += data
        while len(self._buffer) >= self.block_bytes:
            yield self.take_block()

    def take_block(self) -> bytes:
        """Remove and return the buffered whole frames, up to one block."""
        n_bytes = min(len(self._buffer), self.block_bytes) // self._frame_bytes * self._frame_bytes
        payload = bytes(self._buffer[:n_bytes])
        del self._buffer[:n_bytes]
        return payload

    def decode_block(
        self, payload: bytes, gap_seconds: float = 0, *, is_loss: bool = True, is_last: bool = False
    ) -> Floats:
        """Decode `payload` and the gap that follows it. The converter conceals a gap as short as a few packets."""
        frames = decode_packet(self._codec, av.Packet(payload)) if payload else []
        gap = np.zeros(round(min(gap_seconds, MAX_GAP_SECONDS) * self._codec.sample_rate), np.float32)
        samples = np.concatenate([*(to_float32(frame.to_ndarray()[0]) for frame in frames), gap])
        self._n_source_samples += len(samples)
        self._n_lost_samples += len(gap) if is_loss else 0
        self._skipped_seconds += max(0, gap_seconds - MAX_GAP_SECONDS)
        samples = self._converter.convert_block(samples, is_last=is_last)
        if not (self._encoding_validator.is_done and self._rate_validator.is_done):
            self._unvalidated_blocks.append((payload, samples))
        return samples

    def validate_audio(self, *, is_last: bool = False) -> None:
        """Check the blocks decoded since the last call. It runs the speech detector, so keep it off the event loop."""
        blocks, self._unvalidated_blocks = self._unvalidated_blocks, []
        for block_number, (payload, samples) in enumerate(blocks, 1):
            self._encoding_validator.add_bytes(payload)
            self._encoding_validator.validate_encoding()
            self._rate_validator.add_samples(samples, is_last=is_last and block_number == len(blocks))
