"""Conversion of decoded samples to the working format, for uploads and streams alike."""

from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from earmark_core.arrays import Floats
from earmark_core.features.packet_loss import PacketLossConcealer

FULL_SCALE = 0.98  # the largest mu-law magnitude


def to_float32(samples: NDArray[Any]) -> Floats:
    """Convert to float32 with full scale at 1. NaN and magnitudes above 2**31 become 0."""
    if samples.dtype.kind == "f":
        return np.where(np.abs(samples) <= 2.0**31, samples, 0).astype(np.float32, order="C", copy=False)
    floats = samples.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


class ClippingMeter:
    """Counts the samples of one channel that reach its ceiling, block by block.

    The ceiling is full scale if the peak overshoots it, as lossy codecs do. Otherwise it is the peak, because a gain
    may have been applied after the clipping.
    """

    def __init__(self) -> None:
        self._ceiling = 0.0
        self._n_at_ceiling = self._n_samples = 0

    def add_samples(self, samples: Floats) -> None:
        magnitudes = np.abs(samples)
        peak = float(magnitudes.max(initial=0))
        ceiling = FULL_SCALE if FULL_SCALE < peak < 2 else 0.995 * peak
        if self._ceiling < 0.99 * ceiling:
            self._n_at_ceiling = 0
        if ceiling >= 0.99 * self._ceiling:
            self._n_at_ceiling += int(np.count_nonzero(magnitudes >= ceiling))
        self._ceiling = max(self._ceiling, ceiling)
        self._n_samples += len(samples)

    @property
    def clipped_fraction(self) -> float:
        # Every signal reaches its own peak, and a low-level one does so often because it has few quantization levels.
        return self._n_at_ceiling / self._n_samples if self._n_at_ceiling > 4 and self._ceiling > 0.05 else 0.0


class ChannelConverter:
    """Measures the clipping of one channel, conceals its lost packets and resamples it, block by block."""

    def __init__(self, source_rate_hz: int, target_rate_hz: int) -> None:
        self._target_rate_hz = target_rate_hz
        self._clipping_meter = ClippingMeter()
        self._n_samples = self._n_lost_samples = 0
        self.set_source_rate(source_rate_hz)

    def set_source_rate(self, rate_hz: int) -> None:
        """Start a new segment. The previous one must have ended with `is_last`."""
        self._concealer = PacketLossConcealer(rate_hz)
        self._resampler = None
        if rate_hz != self._target_rate_hz:
            self._resampler = soxr.ResampleStream(rate_hz, self._target_rate_hz, 1)

    def convert_block(self, samples: Floats, *, is_last: bool) -> Floats:
        self._clipping_meter.add_samples(samples)
        self._n_samples += len(samples)
        n_previously_concealed = self._concealer.n_concealed_samples
        samples = self._concealer.conceal_block(samples, is_last=is_last)
        self._n_lost_samples += self._concealer.n_concealed_samples - n_previously_concealed
        return self._resampler.resample_chunk(samples, is_last) if self._resampler else samples

    @property
    def clipped_fraction(self) -> float:
        return self._clipping_meter.clipped_fraction

    @property
    def lost_fraction(self) -> float:
        return self._n_lost_samples / max(self._n_samples, 1)
