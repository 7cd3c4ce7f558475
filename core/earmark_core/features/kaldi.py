"""Kaldi's log mel filter bank, the input of pretrained speaker models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from earmark_core.arrays import Floats, Frames

PRE_EMPHASIS = np.float32(0.97)
WINDOWS: dict[str, Callable[[int], Floats]] = {
    "povey": lambda length: np.hanning(length) ** 0.85,
    "hamming": np.hamming,
    "hanning": np.hanning,
    "hann": lambda length: np.hanning(length + 1)[:-1],  # periodic, as in PyTorch
}


@dataclass(frozen=True, kw_only=True)
class KaldiFilterBank:
    """Kaldi's `fbank` with `dither=0` and `snip_edges=true`.

    Parameters
    ----------
    rate_hz : int
        Sample rate of the input.
    n_filters : int
        Number of mel filters.
    window_ms, hop_ms : int
        Frame length and frame shift.
    window : str
        A key of `WINDOWS`.
    slaney : bool
        Use librosa's filters from 0 Hz and keep the DC offset, as NeMo's models expect.
    """

    rate_hz: int = 16000
    n_filters: int = 80
    window_ms: int = 25
    hop_ms: int = 10
    window: str = "povey"
    slaney: bool = False

    def __post_init__(self) -> None:
        if self.window not in WINDOWS:
            raise ValueError(f"window must be one of {', '.join(WINDOWS)}, got {self.window!r}")

    def __call__(self, samples: Floats) -> Frames:
        """Compute log mel energies.

        Parameters
        ----------
        samples : ndarray of shape (n_samples,)
            Samples at `rate_hz`, at least one window long.

        Returns
        -------
        ndarray of shape (n_frames, n_filters)
        """
        frames = sliding_window_view(samples, len(self._window_function))[:: self.hop_ms * self.rate_hz // 1000]
        if not self.slaney:
            frames = frames - frames.mean(axis=1, keepdims=True)
        emphasized = frames - PRE_EMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        power = np.abs(fft.rfft(emphasized * self._window_function, self._fft_size)) ** 2
        return np.log(np.maximum(power @ self._filters, np.finfo(np.float32).eps))

    @cached_property
    def center_frequencies_hz(self) -> Floats:
        """Peak frequency of each filter, rounded to an FFT bin, of shape (n_filters,)."""
        return self._filters.argmax(axis=0) * (self.rate_hz / self._fft_size)

    @cached_property
    def _window_function(self) -> Floats:
        return WINDOWS[self.window](self.window_ms * self.rate_hz // 1000).astype(np.float32)

    @property
    def _fft_size(self) -> int:
        return 1 << (len(self._window_function) - 1).bit_length()

    @cached_property
    def _filters(self) -> Floats:
        bins_hz = fft.rfftfreq(self._fft_size, 1 / self.rate_hz)
        if self.slaney:
            edges = _compute_slaney_edges_hz(self.rate_hz / 2, self.n_filters + 2)
            return (_build_triangular_filters(bins_hz, edges) * 2 / (edges[2:] - edges[:-2])).astype(np.float32)
        low, high = np.log1p(np.array([20, self.rate_hz / 2]) / 700)
        edges = np.linspace(low, high, self.n_filters + 2)
        return _build_triangular_filters(np.log1p(bins_hz / 700), edges).astype(np.float32)


def _build_triangular_filters(bins: Floats, edges: Floats) -> Floats:
    return np.stack([np.interp(bins, edges[i : i + 3], [0, 1, 0]) for i in range(len(edges) - 2)], axis=1)


def _compute_slaney_edges_hz(high_hz: float, n_edges: int) -> Floats:
    """Space edges evenly on Slaney's scale: 15 linear mels up to 1 kHz, then 27 mels per factor of 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(high_hz / 1000) / np.log(6.4), n_edges)
    return 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
