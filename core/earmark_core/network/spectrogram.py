"""The network's input features. Trained weights depend on every constant here, so none is configurable."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from earmark_core.arrays import Bools, Floats, Frames
from earmark_core.features.filters import build_triangular_filters
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance

type Spectra = NDArray[np.complex64]  # (..., n_frames, len(BINS_HZ))

WINDOW_SAMPLES, HOP_SAMPLES = 200, VAD_FRAME_SAMPLES
N_BANDS, LOW_HZ, HIGH_HZ = 48, 100, 3800
ENERGY_FLOOR = 1e-5  # relative to the mean energy; lower energies are recording noise
MEAN_SUBTRACTION_FRACTION = 0.5  # the mean spectrum contains both channel and speaker information
BINS_HZ = fft.rfftfreq(WINDOW_SAMPLES, 1 / RATE_HZ)

HANN_WINDOW = np.hanning(WINDOW_SAMPLES + 2)[1:-1].astype(np.float32)
_TRIANGLES = build_triangular_filters(N_BANDS, WINDOW_SAMPLES, LOW_HZ, HIGH_HZ, rate_hz=RATE_HZ, mel=True)
MEL_FILTERS = (_TRIANGLES / _TRIANGLES.sum(axis=0) * np.hypot(1, BINS_HZ[:, None] / 600)).astype(np.float32)


def compute_stft(samples: Floats, frame_selector: Bools | slice = slice(None)) -> Spectra:
    """Compute the short-time Fourier transform, without padding.

    Parameters
    ----------
    samples : ndarray of shape (..., n_samples)
        Samples at `RATE_HZ`.
    frame_selector : ndarray of shape (n_frames,) or slice
        Mask or slice of the frames to transform; all by default.

    Returns
    -------
    ndarray of shape (..., n_selected_frames, len(BINS_HZ))
    """
    frames = sliding_window_view(samples, WINDOW_SAMPLES, axis=-1)[..., ::HOP_SAMPLES, :]
    return fft.rfft(frames[..., frame_selector, :] * HANN_WINDOW)


def compute_log_mel(power: Floats) -> Floats:
    """Compute level-invariant log mel energies with partial mean subtraction.

    Parameters
    ----------
    power : ndarray of shape (..., n_frames, len(BINS_HZ))
        Power spectra.

    Returns
    -------
    ndarray of shape (..., n_frames, N_BANDS)
    """
    energies = power @ MEL_FILTERS
    log_energies = np.log(energies / (energies.mean(axis=(-2, -1), keepdims=True) + 1e-20) + ENERGY_FLOOR)
    mean = log_energies.mean(axis=-2, keepdims=True)
    offset = MEAN_SUBTRACTION_FRACTION * mean + (1 - MEAN_SUBTRACTION_FRACTION) * mean.mean(axis=-1, keepdims=True)
    return (log_energies - offset) / 2


def compute_spectrogram(utterance: Utterance) -> Frames:
    """Compute the log mel energies of the windows centered on speech frames.

    Parameters
    ----------
    utterance : Utterance

    Returns
    -------
    ndarray of shape (n_speech_frames, N_BANDS)
    """
    padded = np.pad(utterance.samples, (WINDOW_SAMPLES - HOP_SAMPLES) // 2)
    return compute_log_mel(np.abs(compute_stft(padded, utterance.is_speech)) ** 2)
