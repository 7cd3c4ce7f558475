"""Noise reduction and channel equalization of the waveform, before feature extraction (survey, sections 1 and 8)."""

from typing import Literal

import numpy as np
import scipy
from scipy import fft, ndimage

from earmark_core.arrays import Floats
from earmark_core.features.framing import extract_hamming_windows
from earmark_core.features.linear_prediction import compute_lpc, compute_pole_filtered_mean
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance

_WINDOW_SAMPLES = 256
_NOISE_QUANTILE = 0.15  # fraction of frames assumed to contain only noise
_MIN_GAIN = 0.2  # stronger attenuation causes musical noise
_CHANNEL_ORDER = 12
_CHANNEL_WINDOWS = 200  # sufficient to estimate the mean; bounds the run time
_INVERSE_TAPS = 128


def reduce_noise(samples: Floats, method: Literal["spectral-subtraction", "wiener"]) -> Floats:
    """Attenuate each time-frequency bin according to the fraction of its power that is stationary noise.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    method : {"spectral-subtraction", "wiener"}
        Gain function.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    padded = np.pad(samples, (0, max(_WINDOW_SAMPLES - len(samples), 0)))
    _, _, spectra = scipy.signal.stft(padded, nperseg=_WINDOW_SAMPLES)
    power = np.abs(spectra) ** 2 + 1e-20
    frame_power = power.sum(axis=0)
    noise_power = power[:, frame_power <= np.quantile(frame_power, _NOISE_QUANTILE)].mean(axis=1, keepdims=True)
    if method == "wiener":  # S / (S + N), where S + N is the expected power, estimated by a local mean
        gains = 1 - noise_power / ndimage.convolve(power, np.full((3, 3), 1 / 9))
    else:
        gains = np.sqrt(np.maximum(1 - noise_power / power, 0))
    return scipy.signal.istft(spectra * np.maximum(gains, _MIN_GAIN), nperseg=_WINDOW_SAMPLES)[1][: len(samples)]


def remove_channel(utterance: Utterance) -> Floats:
    """Filter by the inverse of the channel, which is estimated as the pole-filtered mean cepstrum.

    Parameters
    ----------
    utterance : Utterance
        Only its speech frames contribute to the estimate.

    Returns
    -------
    ndarray of shape (n_samples,)
        The equalized samples.
    """
    vad_frames = np.flatnonzero(utterance.is_speech)
    centers = vad_frames[:: len(vad_frames) // _CHANNEL_WINDOWS + 1] * VAD_FRAME_SAMPLES
    predictors, _ = compute_lpc(extract_hamming_windows(utterance.samples, centers, _WINDOW_SAMPLES), _CHANNEL_ORDER)
    channel_cepstrum = np.r_[0, compute_pole_filtered_mean(predictors, 2 * _CHANNEL_ORDER)]
    # The inverse filter has minimum phase because the cepstrum is causal.
    inverse_filter = fft.irfft(np.exp(-fft.rfft(channel_cepstrum, _INVERSE_TAPS)))
    return np.convolve(utterance.samples, inverse_filter.astype(np.float32))[: len(utterance.samples)]
