"""The input of the voice activity detector's network: spectral shape, relative level and harmonic drift.

Every feature is a ratio within 0.5 s of its frame, so it depends neither on the gain nor on more distant audio.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import fft, ndimage

from earmark_core.arrays import Bools, Floats, Frames
from earmark_core.features.filters import build_triangular_filters
from earmark_core.features.utterance import VAD_FRAME_SAMPLES

HOP_SAMPLES = 2 * VAD_FRAME_SAMPLES
LEVEL_RADIUS_FRAMES = 25
N_MELS = 50
CORRELATION_LAGS = (1, 2, 4, 10)  # 10 frames are a multiple of the period of mains hum
N_FEATURES = 64
MIN_TONE_CORRELATION = 0.95

_WINDOW = np.hanning(257)[:-1].astype(np.float32)  # periodic, so that a DC offset does not leak into the filters
_MEL_FILTERS = build_triangular_filters(N_MELS, len(_WINDOW), 70, 3800)
_BINS = np.arange(4, 116)  # 125 to 3600 Hz
_ENVELOPE_KERNEL = np.maximum(0, 5 - np.abs(_BINS[:, None] - _BINS))
# Subtracts the spectral envelope.
_FINE_STRUCTURE_FILTER = (np.eye(len(_BINS)) - _ENVELOPE_KERNEL / _ENVELOPE_KERNEL.sum(axis=0)).astype(np.float32)
_BANDS = (slice(0, 36), slice(36, None))  # below and above 1250 Hz
# One harmonic comb per pitch period, from 400 Hz to 80 Hz.
_COMBS = np.cos(2 * np.pi * np.outer(np.arange(20, 101, 2), _BINS[_BANDS[0]]) / len(_WINDOW)).astype(np.float32)


def compute_vad_features(samples: Floats) -> Frames:
    """Compute the network's features at a hop of 20 ms. Each frame is centered on two VAD frames.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        At least one sample at `RATE_HZ`, with a peak-to-peak amplitude of at most about 1.

    Returns
    -------
    ndarray of shape (ceil(n_samples / HOP_SAMPLES), N_FEATURES)
        float32, of the order of 1: the log-mel spectrum relative to the frame's power, three relative levels,
        the harmonicity and, for each of two bands, the pitch slope and the correlations at `CORRELATION_LAGS`.
    """
    magnitudes = _compute_magnitude_spectra(samples)
    mel_power = np.square(magnitudes) @ _MEL_FILTERS
    power = mel_power @ np.ones(N_MELS, np.float32) + np.float32(1e-11)
    max_power = ndimage.maximum_filter1d(power, 2 * LEVEL_RADIUS_FRAMES + 1)
    power += 1e-6 * max_power
    level = np.log(power)

    features = np.zeros((N_FEATURES, len(power)), np.float32)
    features[:N_MELS] = 0.35 * np.log(mel_power / power[:, None] + 1e-5).T + 2.2
    features[N_MELS] = 0.35 * (level - np.log(max_power)) + 1
    features[N_MELS + 1] = 0.35 * (level - ndimage.minimum_filter1d(level, LEVEL_RADIUS_FRAMES)) - 1
    features[N_MELS + 2, 1:] = np.diff(level)

    compressed = np.sqrt(magnitudes[:, _BINS[0] : _BINS[-1] + 1] / np.sqrt(power)[:, None])
    fine_structure = compressed @ _FINE_STRUCTURE_FILTER
    bands = [_normalize_rows(fine_structure[:, band]) for band in _BANDS]
    features[N_MELS + 3] = (_COMBS @ bands[0].T).max(axis=0) - 2
    for band, rows in zip(bands, features[N_MELS + 4 :].reshape(len(bands), -1, len(power)), strict=True):
        rows[0, 1:] = 2 * (np.vecdot(band[1:, 1:], band[:-1, :-1]) - np.vecdot(band[1:, :-1], band[:-1, 1:]))
        for row, lag in zip(rows[1:], CORRELATION_LAGS, strict=True):
            # The logarithm resolves correlations near 1, where a tone differs from a steady vowel.
            row[lag:] = -np.log(1.01 - np.vecdot(band[lag:], band[:-lag]))
    return features.T


def detect_steady_tones(features: Frames) -> Bools:
    """Detect the frames whose spectral fine structure below 1250 Hz repeats that of the previous frame.

    Parameters
    ----------
    features : ndarray of shape (n_frames, N_FEATURES)

    Returns
    -------
    ndarray of shape (n_frames,)
    """
    return features[:, N_MELS + 5] > -np.log(1.01 - MIN_TONE_CORRELATION)


def _compute_magnitude_spectra(samples: Floats) -> Frames:
    n_frames, padding = -(-len(samples) // HOP_SAMPLES), (len(_WINDOW) - HOP_SAMPLES) // 2
    padded = np.zeros(n_frames * HOP_SAMPLES + 2 * padding, np.float32)
    padded[padding : padding + len(samples)] = samples
    frames = as_strided(padded, (n_frames, len(_WINDOW)), (HOP_SAMPLES * padded.itemsize, padded.itemsize))
    return np.abs(fft.rfft(frames * _WINDOW))


def _normalize_rows(values: Frames) -> Frames:
    return values / np.sqrt(np.vecdot(values, values) + 1e-5)[:, None]
