"""The base class of front ends."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import ndimage

from earmark_core.arrays import Floats, Frames
from earmark_core.features.enhancement import reduce_noise, remove_channel
from earmark_core.features.framing import DELTA_HALF_WIDTH, apply_pre_emphasis, compute_deltas, extract_hamming_windows
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance
from earmark_core.parameters import Parameters, bounded_field, option_field

DELTA_GAIN = 2.0  # unscaled deltas are too small to affect a Euclidean distance


def lifter_field(default: float) -> float:
    """Declare the liftering exponent, which weights high cepstral coefficients against low ones.

    Parameters
    ----------
    default : float
        From −1 to 1.
    """
    return bounded_field(default, -1, 1, "Liftering exponent: c(n) is multiplied by n to this power")


@dataclass(frozen=True, kw_only=True)
class FrontEnd(Parameters, ABC):
    """Feature extractor for the speech frames of an utterance.

    Equal instances give equal features, so an instance is a valid cache key. Each field describes its parameter.
    """

    window_ms: int = bounded_field(32, 10, 64, "Hamming window length in ms")
    hop_ms: int = bounded_field(10, 4, 32, "Frame shift in ms")
    pre_emphasis: float = bounded_field(0.95, 0, 1, "Coefficient of the first-order pre-emphasis filter")
    deltas: int = bounded_field(0, 0, 2, "Delta order: 1 appends deltas, 2 also appends delta-deltas")
    mean_subtraction: bool = option_field(False, "Subtract the utterance's mean from the static features")
    inverse_filter: bool = option_field(False, "Equalize the waveform with the inverse of the estimated channel")
    noise_reduction: Literal["none", "spectral-subtraction", "wiener"] = option_field(
        "none", "Reduction method for stationary noise"
    )

    @abstractmethod
    def compute_features(self, windows: Floats) -> Floats:
        """Compute the static features of each frame independently.

        Parameters
        ----------
        windows : ndarray of shape (n_frames, window_samples)
            Windowed samples.

        Returns
        -------
        ndarray of shape (n_frames, n_static_features)
        """

    def compensate_channel(self, static_features: Floats, windows: Floats) -> Floats:
        """Apply utterance-level channel compensation to the speech frames.

        Parameters
        ----------
        static_features : ndarray of shape (n_frames, n_static_features)
        windows : ndarray of shape (n_frames, window_samples)
            Windowed samples.

        Returns
        -------
        ndarray of shape (n_frames, n_static_features)
        """
        if not self.mean_subtraction:
            return static_features
        return static_features - static_features.sum(axis=0) / max(len(static_features), 1)

    def __call__(self, utterance: Utterance) -> Frames:
        """Extract the features of the speech frames.

        Parameters
        ----------
        utterance : Utterance

        Returns
        -------
        ndarray of shape (n_frames, n_static_features * (1 + deltas))
            float32, one row per `hop_ms` of speech.
        """
        samples = apply_pre_emphasis(self._enhance_samples(utterance), self.pre_emphasis)
        centers = np.arange(0, len(samples), self.hop_ms * RATE_HZ // 1000)
        is_speech = utterance.is_speech[centers // VAD_FRAME_SAMPLES]
        # Deltas use adjacent non-speech frames, so that none spans a removed pause.
        is_needed = ndimage.maximum_filter1d(is_speech, 2 * DELTA_HALF_WIDTH * self.deltas + 1)
        windows = extract_hamming_windows(samples, centers[is_needed], self.window_ms * RATE_HZ // 1000)
        features_by_order = [self.compute_features(windows)]
        for _ in range(self.deltas):
            features_by_order.append(DELTA_GAIN * compute_deltas(features_by_order[-1]))
        speech_selector = is_speech[is_needed] if self.deltas else slice(None)
        static_features, *delta_features = (frames[speech_selector] for frames in features_by_order)
        static_features = self.compensate_channel(static_features, windows[speech_selector])
        return np.hstack([static_features, *delta_features], dtype=np.float32)

    def _enhance_samples(self, utterance: Utterance) -> Floats:
        if self.noise_reduction != "none":
            utterance = replace(utterance, samples=reduce_noise(utterance.samples, self.noise_reduction))
        return remove_channel(utterance) if self.inverse_filter else utterance.samples
