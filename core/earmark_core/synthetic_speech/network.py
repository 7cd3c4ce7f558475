"""Inference of the synthetic speech detector's network: one convolutional branch for each kind of feature."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earmark_core.arrays import Floats
from earmark_core.numerics.quantization import Layer
from earmark_core.synthetic_speech.features import (
    N_CEPSTRA,
    N_SPECTRAL_CHANNELS,
    compute_residual_features,
    compute_spectral_features,
)


class Convolution(NamedTuple):
    """An unpadded convolution followed by a ReLU. `kernel` and `stride` are (time, frequency)."""

    n_inputs: int
    n_outputs: int
    kernel: tuple[int, int]
    stride: tuple[int, int]


# Each branch ends with one frequency position, and sees at most 210 ms of its features.
SPECTRAL_BRANCH = (
    Convolution(N_SPECTRAL_CHANNELS, 16, (2, 4), (2, 2)),
    Convolution(16, 24, (2, 3), (1, 2)),
    Convolution(24, 32, (3, 4), (2, 2)),
    Convolution(32, 48, (1, 11), (1, 1)),
)
CEPSTRAL_BRANCH = (
    Convolution(N_CEPSTRA, 64, (5, 1), (1, 1)),
    Convolution(64, 64, (3, 1), (2, 1)),
    Convolution(64, 64, (4, 1), (2, 1)),
    Convolution(64, 48, (3, 1), (1, 1)),
)
RESIDUAL_BRANCH = (
    Convolution(1, 32, (32, 1), (6, 1)),
    Convolution(32, 32, (4, 1), (3, 1)),
    Convolution(32, 32, (4, 1), (3, 1)),
    Convolution(32, 48, (6, 1), (2, 1)),
    Convolution(48, 48, (6, 1), (2, 1)),
)
BRANCHES = (SPECTRAL_BRANCH, CEPSTRAL_BRANCH, RESIDUAL_BRANCH)
N_POOLED_FEATURES, N_HIDDEN_UNITS = sum(branch[-1].n_outputs for branch in BRANCHES), 48
LAYER_SHAPES = (
    *((layer.n_outputs, math.prod(layer.kernel) * layer.n_inputs) for branch in BRANCHES for layer in branch),
    (N_HIDDEN_UNITS, N_POOLED_FEATURES),
    (1, N_HIDDEN_UNITS),
)


def compute_logit(speech: Floats, layers: Sequence[Layer]) -> float:
    """Compute the log odds that `speech` is synthetic.

    Parameters
    ----------
    speech : ndarray of shape (n_samples,)
        The result of `select_speech`.
    layers : sequence of Layer
        With `LAYER_SHAPES`. A convolution's columns are ordered by time, frequency and channel.
    """
    features, remaining_layers = (*compute_spectral_features(speech), compute_residual_features(speech)), iter(layers)
    pooled = np.concatenate([_run_branch(*pair, remaining_layers) for pair in zip(features, BRANCHES, strict=True)])
    (hidden_weights, hidden_biases), (weights, biases) = remaining_layers
    return (weights @ np.maximum(hidden_weights @ pooled[:, None] + hidden_biases, 0) + biases).item()


def _run_branch(hidden: Floats, convolutions: Sequence[Convolution], layers: Iterator[Layer]) -> Floats:
    """Map `hidden`, of shape (n_frames, n_bins, n_channels), to the mean activations of the last convolution."""
    for (_, _, kernel, stride), (weights, biases) in zip(convolutions, layers, strict=False):
        patches = sliding_window_view(hidden, (*kernel, hidden.shape[2]))[:: stride[0], :: stride[1]]
        activations = np.ascontiguousarray(patches).reshape(-1, weights.shape[1]) @ weights.T
        activations += biases.T
        hidden = np.maximum(activations, 0, out=activations).reshape(*patches.shape[:2], -1)
    return hidden.mean(axis=(0, 1))
