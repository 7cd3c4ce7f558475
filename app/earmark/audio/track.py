"""Accumulation of decoded frames into one `Waveform` per channel, resampled incrementally to bound memory use."""

from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from earmark.audio.conversion import ChannelConverter, to_float32
from earmark.audio.formats import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from earmark.audio.frames import make_channel_count_error, make_unreadable_error
from earmark.audio.waveform import WIDEBAND_RATE_HZ, Waveform
from earmark_core.features.utterance import RATE_HZ

BLOCK_SAMPLES = 2**16
MAX_FORMAT_CHANGES = 100  # each change creates a new resampler


class Track:
    """One audio track, whose rate, channel count and sample format may change mid-stream."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._rate_hz = 0
        self._format = (0, 0, "")
        self._n_format_changes = 0
        self._pending_frames: list[NDArray[Any]] = []
        self._n_pending_samples = 0
        self._channels: list[bytearray] = []  # float32 samples; a bytearray grows in place
        self._converters: list[ChannelConverter] = []

    @property
    def buffered_bytes(self) -> int:
        return sum(map(len, self._channels))

    def add_frame(self, frame: av.AudioFrame) -> int:
        """Append `frame` and return its sample count, summed over channels."""
        n_channels = self._update_format(frame)
        samples = frame.to_ndarray()
        return self._add_samples(samples if len(samples) == n_channels else samples.reshape(-1, n_channels).T)

    def add_silence(self, seconds: float, next_frame: av.AudioFrame) -> int:
        """Append silence in the format of `next_frame`, and return its sample count, summed over channels."""
        shape = self._update_format(next_frame), round(seconds * next_frame.sample_rate)
        dtype = next_frame.to_ndarray().dtype
        return self._add_samples(np.full(shape, 128 if dtype == np.uint8 else 0, dtype))

    def finalize_waveforms(self) -> list[Waveform]:
        """Return one waveform per channel. A segment with fewer channels than the track is repeated across them."""
        self._flush_pending(is_last=True)
        return [self._build_waveform(*channel) for channel in zip(self._channels, self._converters, strict=True)]

    def pop_waveforms(self, seconds: int) -> list[Waveform]:
        """Remove and return at most the first `seconds` of each channel."""
        self._flush_pending(is_last=False)
        n_bytes = 4 * seconds * self._rate_hz
        waveforms = []
        for samples, converter in zip(self._channels, self._converters, strict=True):
            waveforms.append(self._build_waveform(samples[:n_bytes], converter))
            del samples[:n_bytes]
        return waveforms

    def _build_waveform(self, samples: bytearray, converter: ChannelConverter) -> Waveform:
        return Waveform(
            np.frombuffer(samples, np.float32),
            self._rate_hz,
            converter.clipped_fraction,
            converter.lost_fraction,
            source_rate_hz=self._format[0],
        )

    def _add_samples(self, samples: NDArray[Any]) -> int:
        self._pending_frames.append(samples)
        self._n_pending_samples += samples.shape[1]
        self.seconds += samples.shape[1] / self._format[0]
        if self._n_pending_samples >= BLOCK_SAMPLES:
            self._flush_pending(is_last=False)
        return samples.size

    def _update_format(self, frame: av.AudioFrame) -> int:
        """Switch to the format of `frame`, and return its channel count."""
        frame_format = rate_hz, n_channels, _ = frame.sample_rate, frame.layout.nb_channels, frame.format.name
        if frame_format == self._format:
            return n_channels
        if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
            raise make_unreadable_error(f"The sample rate is {rate_hz} Hz.", f"Use {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz.")
        if n_channels > MAX_CHANNELS:
            raise make_channel_count_error()
        if self._n_format_changes > MAX_FORMAT_CHANGES:
            raise make_unreadable_error(
                f"The audio format changes over {MAX_FORMAT_CHANGES} times, so the file is probably damaged."
            )
        self._flush_pending(is_last=True)
        self._format = frame_format
        self._n_format_changes += 1
        self._rate_hz = self._rate_hz or (WIDEBAND_RATE_HZ if rate_hz > 1.1 * RATE_HZ else RATE_HZ)
        for converter in self._converters:
            converter.set_source_rate(rate_hz)
        n_previous_channels = len(self._channels)
        for channel in range(n_previous_channels, n_channels):
            previous_samples = self._channels[channel % n_previous_channels] if n_previous_channels else b""
            self._channels.append(bytearray(previous_samples))
            self._converters.append(ChannelConverter(rate_hz, self._rate_hz))
        return n_channels

    def _flush_pending(self, is_last: bool) -> None:
        if self._n_pending_samples:
            block = to_float32(np.concatenate(self._pending_frames, axis=1))
        else:
            block = np.empty((self._format[1], 0), np.float32)
        self._pending_frames, self._n_pending_samples = [], 0
        for channel, (samples, converter) in enumerate(zip(self._channels, self._converters, strict=True)):
            samples += converter.convert_block(block[channel % len(block)], is_last=is_last).tobytes()
