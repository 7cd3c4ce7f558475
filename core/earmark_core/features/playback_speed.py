"""Classification of speech as slowed down, natural or sped up, as it is when its sample rate is declared wrongly.

A wrong rate scales pitch and formants together, further than any speaker does. A small network scores the cepstra of
the loudest frames, and their scores are averaged.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from earmark_core.arrays import Bools, Floats
from earmark_core.features.utterance import VAD_FRAME_SAMPLES

SLOW, NATURAL, FAST = range(3)
MAX_FRAMES = 32
WINDOW_SAMPLES = 512  # resolves the harmonics of a 50 Hz pitch
N_ENVELOPE_COEFFICIENTS = 24
_N_BINS = 240  # up to 3750 Hz
_N_COEFFICIENTS = 200
_PITCH_BAND_STARTS = np.geomspace(10, _N_COEFFICIENTS, 25)[:-1].astype(int)  # quefrency indices
_WINDOW = np.hanning(WINDOW_SAMPLES).astype(np.float32)


def compute_speed_features(samples: Floats, is_candidate: Bools) -> Floats:
    """Describe frames that are spread over the louder half of the candidates.

    Parameters
    ----------
    samples : ndarray of shape (n_vad_frames * VAD_FRAME_SAMPLES,)
        At least `WINDOW_SAMPLES` samples at `RATE_HZ`, at any level.
    is_candidate : ndarray of shape (n_vad_frames,)
        The 10 ms frames to choose from; at least one.

    Returns
    -------
    ndarray of shape (MAX_FRAMES, n_features)
        The spectral envelope, its deviation from the mean, and the cepstral peak in each band of pitch periods.
    """
    vad_frames, indices = samples.reshape(-1, VAD_FRAME_SAMPLES), np.flatnonzero(is_candidate)
    energies = np.vecdot(vad_frames, vad_frames)[indices]
    indices = indices[energies >= np.partition(energies, len(energies) // 2)[len(energies) // 2]]
    centers = indices[np.arange(MAX_FRAMES) * len(indices) // MAX_FRAMES] * VAD_FRAME_SAMPLES + VAD_FRAME_SAMPLES // 2
    starts = np.minimum(np.maximum(centers - WINDOW_SAMPLES // 2, 0), len(samples) - WINDOW_SAMPLES)
    spectra = np.abs(fft.rfft(sliding_window_view(samples, WINDOW_SAMPLES)[starts] * _WINDOW))[:, 1 : _N_BINS + 1]
    log_spectra = np.log(spectra / (spectra.max(axis=1, keepdims=True) + 1e-30) + 1e-3)
    cepstra = fft.dct(log_spectra, norm="ortho")[:, :_N_COEFFICIENTS] / 4
    envelopes = cepstra[:, :N_ENVELOPE_COEFFICIENTS].copy()
    envelopes[:, 0] += 18  # centers the mean log magnitude
    peaks = np.maximum.reduceat(np.abs(cepstra), _PITCH_BAND_STARTS, axis=1)
    return np.concatenate([envelopes / 2, envelopes - envelopes.mean(axis=0), 2 * peaks], axis=1)


@dataclass(frozen=True, eq=False)
class SpeedClassifier:
    """A perceptron with one hidden layer, which is averaged over the frames.

    Parameters
    ----------
    hidden_weights : ndarray of shape (n_features, n_hidden)
    hidden_biases : ndarray of shape (n_hidden,)
    output_weights : ndarray of shape (n_hidden, 3)
    """

    hidden_weights: Floats
    hidden_biases: Floats
    output_weights: Floats

    def compute_log_odds(self, features: Floats) -> Floats:
        """Return the log odds of `SLOW`, `NATURAL` and `FAST` against `NATURAL`.

        Parameters
        ----------
        features : ndarray of shape (..., n_frames, n_features)

        Returns
        -------
        ndarray of shape (..., 3)
        """
        logits = np.maximum(features @ self.hidden_weights + self.hidden_biases, 0).mean(axis=-2) @ self.output_weights
        return logits - logits[..., NATURAL, None]
