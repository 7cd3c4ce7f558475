"""The synthetic speech detector: a network, and the thresholds that hold its false alarm rate at each duration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from earmark_core.arrays import Arrays, Floats
from earmark_core.features.utterance import RATE_HZ, Utterance
from earmark_core.numerics.quantization import Layer, dequantize_layers
from earmark_core.synthetic_speech.features import MAX_SECONDS, select_speech
from earmark_core.synthetic_speech.network import LAYER_SHAPES, compute_logit
from earmark_core.synthetic_speech.weights import ENCODED_WEIGHTS, LOGIT_THRESHOLDS

SCORE_THRESHOLD = 0.0  # a greater score is a detection
CALIBRATION_SECONDS = (0.5, 1, 2, 3, MAX_SECONDS)


@dataclass(frozen=True, eq=False)
class SyntheticSpeechDetector:
    """Scores how likely speech is to come from a synthesizer or a vocoder.

    Parameters
    ----------
    layers : sequence of Layer
        With `LAYER_SHAPES`.
    logit_thresholds : ndarray of shape (len(CALIBRATION_SECONDS),)
        The logit that genuine speech of each duration exceeds at the false alarm rate chosen in training.
    """

    layers: Sequence[Layer]
    logit_thresholds: Floats

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Load the result of `to_arrays`. A missing, misshapen or non-finite array raises `ValueError`."""
        layers = [
            (_get_array(arrays, f"weights/{index}", shape), _get_array(arrays, f"biases/{index}", (shape[0], 1)))
            for index, shape in enumerate(LAYER_SHAPES)
        ]
        return cls(layers, _get_array(arrays, "logit_thresholds", (len(CALIBRATION_SECONDS),)))

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {"logit_thresholds": self.logit_thresholds}
        for index, (weights, biases) in enumerate(self.layers):
            arrays |= {f"weights/{index}": weights, f"biases/{index}": biases}
        return arrays

    def score_speech(self, speech: Floats) -> float:
        """Return the logit minus the threshold for the duration of `speech`, the result of `select_speech`."""
        threshold = np.interp(len(speech) / RATE_HZ, CALIBRATION_SECONDS, self.logit_thresholds)
        return compute_logit(speech, self.layers) - float(threshold)

    def score_utterance(self, utterance: Utterance) -> float:
        """Return `score_speech` of at most `MAX_SECONDS` of the speech in `utterance`."""
        return self.score_speech(select_speech(utterance))


@cache
def load_builtin_detector() -> SyntheticSpeechDetector:
    """Return the detector whose weights ship with the core."""
    return SyntheticSpeechDetector(dequantize_layers(ENCODED_WEIGHTS, LAYER_SHAPES), np.array(LOGIT_THRESHOLDS))


def _get_array(arrays: Arrays, name: str, shape: tuple[int, ...]) -> Floats:
    if name not in arrays or arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
        raise ValueError(f"the detector needs an array {name!r} of shape {shape} with finite values")
    return arrays[name].astype(np.float32)
