"""Input of the synthetic speech detector, without the pauses, the level or the channel's frequency response.

Synthetic speech differs from a voice in the shape of the glottal pulses, in how the harmonics' magnitudes and phases
evolve, and in how the spectral envelope moves.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from earmark_core.arrays import Floats
from earmark_core.features.framing import extract_hamming_windows
from earmark_core.features.linear_prediction import compute_lpc
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, VAD_FRAMES_PER_SECOND, Utterance

MIN_SAMPLES = RATE_HZ // 2
MAX_SECONDS = 6

WINDOW_SAMPLES, HOP_SAMPLES = 256, 80
FIRST_BIN, N_BINS = 6, 100  # 190 to 3,300 Hz
N_SPECTRAL_CHANNELS = 5
N_CEPSTRA, CEPSTRAL_MEAN_FRAMES = 20, 41
LPC_ORDER, LPC_HOP_SAMPLES = 10, 160

_WINDOW = np.hanning(WINDOW_SAMPLES + 1)[:-1].astype(np.float32)
_CEPSTRAL_BASIS = fft.dct(np.eye(N_BINS, dtype=np.float32), norm="ortho")[:, :N_CEPSTRA]
_ENVELOPE_BASIS = _CEPSTRAL_BASIS[:, :8]
_CEPSTRAL_WEIGHTS = np.sqrt(np.arange(1, N_CEPSTRA + 1, dtype=np.float32)) / 8  # gives each a variance near 1


def select_speech(utterance: Utterance) -> Floats:
    """Concatenate the speech frames of an utterance, so that the pauses cannot affect the score.

    Parameters
    ----------
    utterance : Utterance
        If it has more than `MAX_SECONDS` of speech, that many blocks of 1 s are taken at even intervals.

    Returns
    -------
    ndarray of shape (n_samples,)
        float32. Speech shorter than `MIN_SAMPLES` is repeated to that length, and no speech gives zeros.
    """
    frame_indices = np.flatnonzero(utterance.is_speech)
    if len(frame_indices) > MAX_SECONDS * VAD_FRAMES_PER_SECOND:
        starts = np.linspace(0, len(frame_indices) - VAD_FRAMES_PER_SECOND, MAX_SECONDS).astype(int)
        frame_indices = frame_indices[starts[:, None] + np.arange(VAD_FRAMES_PER_SECOND)]
    speech = utterance.samples.reshape(-1, VAD_FRAME_SAMPLES)[frame_indices].ravel()
    return np.resize(speech, max(len(speech), MIN_SAMPLES)).astype(np.float32, copy=False)


def compute_spectral_features(speech: Floats) -> tuple[Floats, Floats]:
    """Compute the fine structure of the spectrogram, and the movement of its envelope.

    Parameters
    ----------
    speech : ndarray of shape (n_samples,)

    Returns
    -------
    fine_structure : ndarray of shape (n_frames, N_BINS, N_SPECTRAL_CHANNELS)
        The whitened log magnitude; the log change of the instantaneous frequency along time and along frequency; and
        the group delay as a vector, weighted so that it is zero between the harmonics.
    cepstra : ndarray of shape (n_frames, 1, N_CEPSTRA)
        Minus their moving average.
    """
    windows = sliding_window_view(speech, WINDOW_SAMPLES)[::HOP_SAMPLES] * _WINDOW
    spectra = fft.rfft(windows)[:, FIRST_BIN : FIRST_BIN + N_BINS + 1]
    magnitudes = np.abs(spectra) + np.float32(1e-6)
    phasors = spectra * (1 / magnitudes)
    log_magnitudes, phase_advances = np.log(magnitudes[1:-1, :-1]), phasors[1:] * phasors[:-1].conj()
    cepstra = log_magnitudes @ _CEPSTRAL_BASIS
    whitened = log_magnitudes - cepstra[:, : _ENVELOPE_BASIS.shape[1]] @ _ENVELOPE_BASIS.T
    group_delays = (1 + phasors[1:-1, :-1] * phasors[1:-1, 1:].conj()) * (2 * whitened.clip(0, 1))
    changes = (np.diff(phase_advances[:, :-1], axis=0), np.diff(phase_advances[1:], axis=1))
    log_changes = (np.log(np.abs(change) + np.float32(0.01)) + np.float32(0.7) for change in changes)
    cepstra -= ndimage.uniform_filter1d(cepstra, CEPSTRAL_MEAN_FRAMES, axis=0)
    fine_structure = np.stack([whitened, *log_changes, group_delays.real, group_delays.imag], axis=2)
    return fine_structure, (cepstra * _CEPSTRAL_WEIGHTS)[:, None]


def compute_residual_features(speech: Floats) -> Floats:
    """Compute the linear prediction residual, divided by its RMS over 30 ms.

    Parameters
    ----------
    speech : ndarray of shape (n_samples,)

    Returns
    -------
    ndarray of shape (n_residual_samples, 1, 1)
    """
    n_samples = len(speech) // LPC_HOP_SAMPLES * LPC_HOP_SAMPLES
    centers = np.arange(LPC_HOP_SAMPLES // 2, n_samples, LPC_HOP_SAMPLES)
    predictors, _ = compute_lpc(extract_hamming_windows(speech, centers, 240), LPC_ORDER)
    history = sliding_window_view(np.pad(speech, (LPC_ORDER, 0)), n_samples)[LPC_ORDER - 1 :: -1]
    prediction = np.einsum("kfn,fk->fn", history.reshape(LPC_ORDER, len(centers), -1), predictors.astype(np.float32))
    residual = speech[:n_samples] - prediction.ravel()
    power = np.abs(ndimage.uniform_filter1d(residual**2, 240))
    return (residual / np.sqrt(power + np.float32(1e-10)))[:, None, None]
