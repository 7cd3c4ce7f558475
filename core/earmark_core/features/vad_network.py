"""Inference of the voice activity detector's network: residual dilated convolutions with 8-bit weights."""

from collections.abc import Sequence

import numpy as np

from earmark_core.arrays import Floats, Frames
from earmark_core.features.vad_features import N_FEATURES
from earmark_core.numerics.quantization import Layer, dequantize_layers

N_CHANNELS = 32
N_TAPS = 3
DILATIONS = (1, 1, 2, 4, 8, 16, 24, 2)


def decode_layers(encoded_weights: str) -> list[Layer]:
    """Dequantize the weights of the convolutions and of the output layer.

    Parameters
    ----------
    encoded_weights : str
        The result of `quantize_layers`.

    Returns
    -------
    list of Layer
        float32.
    """
    input_sizes = [N_FEATURES] + [N_CHANNELS] * (len(DILATIONS) - 1)
    shapes = [*((N_CHANNELS, N_TAPS * size) for size in input_sizes), (1, N_CHANNELS)]
    return dequantize_layers(encoded_weights, shapes)


def compute_speech_logits(features: Frames, layers: Sequence[Layer]) -> Floats:
    """Compute the log odds that each frame is speech. A frame depends on those within `sum(DILATIONS)` of it.

    Parameters
    ----------
    features : ndarray of shape (n_frames, N_FEATURES)
    layers : sequence of Layer
        The result of `decode_layers`.

    Returns
    -------
    ndarray of shape (n_frames,)
    """
    hidden = features.T
    for index, dilation in enumerate(DILATIONS):
        weights, biases = layers[index]
        taps = np.zeros((N_TAPS, *hidden.shape), np.float32)
        taps[0, :, dilation:] = hidden[:, :-dilation]
        taps[1] = hidden
        taps[2, :, :-dilation] = hidden[:, dilation:]
        activations = weights @ taps.reshape(-1, len(features))
        activations += biases
        np.maximum(activations, 0, out=activations)
        if index:
            activations += hidden
        hidden = activations
    weights, biases = layers[-1]
    return (weights @ hidden + biases)[0]
