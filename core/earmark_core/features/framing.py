"""Pre-emphasis, framing and delta features."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from earmark_core.arrays import Floats, Frames, Ints

DELTA_HALF_WIDTH = 2  # frames on either side


def apply_pre_emphasis(samples: Floats, coefficient: float) -> Floats:
    """Apply the high-pass filter y[n] = x[n] − coefficient · x[n − 1].

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    coefficient : float
        From 0 (no filtering) to 1.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    emphasized = samples.copy()
    emphasized[1:] -= np.float32(coefficient) * samples[:-1]
    return emphasized


def extract_hamming_windows(samples: Floats, centers: Ints, length: int) -> Floats:
    """Extract Hamming-windowed frames, zero-padding both ends of the signal.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    centers : ndarray of shape (n_frames,)
        Sample index of each frame's center.
    length : int
        Window length in samples.

    Returns
    -------
    ndarray of shape (n_frames, length)
    """
    windows = sliding_window_view(np.pad(samples, length // 2), length)[centers]
    windows *= np.hamming(length).astype(samples.dtype)
    return windows


def compute_deltas(frames: Frames) -> Frames:
    """Compute each feature's least-squares slope per frame (thesis 2.2.5).

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
        The first and last frames are repeated as padding.

    Returns
    -------
    ndarray of shape (n_frames, n_features)
    """
    lags = np.arange(-DELTA_HALF_WIDTH, DELTA_HALF_WIDTH + 1)
    return ndimage.correlate1d(frames, lags / (lags @ lags), axis=0, mode="nearest")
