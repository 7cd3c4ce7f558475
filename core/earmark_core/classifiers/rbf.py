"""The radial basis function network (survey 5.2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, l2_normalize
from earmark_core.classifiers.networks import NeuralClassifier
from earmark_core.classifiers.preprocessing import NO_PREPROCESSING, define_whitening_field
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.numerics.kmeans import compute_squared_distances, train_lbg_codebook
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class Rbf(NeuralClassifier):
    """Gaussian kernels on cluster centroids, followed by a single layer per speaker.

    Parameters
    ----------
    n_kernels : int
        Maximum number of kernels; at most one per four training frames is used.
    width : float
        Kernel standard deviation, relative to the frames' root-mean-square distance from their mean.
    """

    paper: ClassVar[Mapping[str, Any]] = NO_PREPROCESSING | {"output": "sigmoid", "n_kernels": 256, "width": 0.25}

    whitening: float = define_whitening_field(0.7)
    n_kernels: int = bounded_field(1024, 2, 1024, "Gaussian kernels, shared by all speakers")
    width: float = bounded_field(
        0.3, 0.05, 4, "Kernel standard deviation, relative to the frames' RMS distance from their mean"
    )

    @override
    def train_shared_layers(
        self, speakers: Sequence[Floats], rng: np.random.Generator
    ) -> tuple[Arrays, dict[str, Any]]:
        frames, _ = pool_frames(speakers, rng)
        return {"kernels": train_lbg_codebook(frames, min(self.n_kernels, max(2, len(frames) // 4)))}, {}

    @override
    def compute_shared_outputs(self, background_model: Arrays, inputs: Floats) -> Floats:
        # Preprocessed frames have unit mean variance, so their mean squared norm equals their dimension.
        kernel_variance = self.width**2 * inputs.shape[1]
        exponents = compute_squared_distances(inputs, background_model["kernels"]) / (-2 * kernel_variance)
        # L2 normalization keeps the activations of a frame far from every kernel from vanishing.
        return l2_normalize(np.exp(np.maximum(exponents - exponents.max(axis=1, keepdims=True), -30)))
