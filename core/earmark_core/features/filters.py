"""Triangular filter banks and power spectra (thesis 2.2.2)."""

from functools import lru_cache

import numpy as np
from scipy import fft

from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ


@lru_cache(maxsize=32)
def build_triangular_filters(
    n_filters: int, n_fft: int, low_hz: float, high_hz: float, *, rate_hz: int = RATE_HZ, mel: bool = True
) -> Floats:
    """Build a bank of evenly spaced triangular filters with unit peak gain.

    Parameters
    ----------
    n_filters : int
    n_fft : int
        FFT size in samples.
    low_hz, high_hz : float
        Lower edge of the first filter and upper edge of the last.
    rate_hz : int
        Sample rate.
    mel : bool
        Whether the spacing is even in mels or in Hz.

    Returns
    -------
    ndarray of shape (n_fft // 2 + 1, n_filters)
        float32. Read-only, because it is cached.
    """
    frequencies_hz = np.r_[low_hz, high_hz, fft.rfftfreq(n_fft, 1 / rate_hz)]
    warped = np.log1p(frequencies_hz / 700) if mel else frequencies_hz
    edges, step = np.linspace(warped[0], warped[1], n_filters + 2, retstep=True)
    filters = np.maximum(0, 1 - np.abs(warped[2:, None] - edges[1:-1]) / step).astype(np.float32)
    filters.flags.writeable = False
    return filters


def compute_power_spectra(windows: Floats, n_fft: int) -> Floats:
    """Compute the squared FFT magnitude of each frame.

    Parameters
    ----------
    windows : ndarray of shape (n_frames, window_samples)
        Windowed samples.
    n_fft : int
        FFT size in samples.

    Returns
    -------
    ndarray of shape (n_frames, n_fft // 2 + 1)
    """
    spectra = fft.rfft(windows, n_fft)
    return spectra.real**2 + spectra.imag**2
