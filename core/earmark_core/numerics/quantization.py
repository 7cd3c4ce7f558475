"""The stored form of the small networks that ship with the core: 8-bit matrices as Base64 text."""

import base64
from collections.abc import Iterable

import numpy as np

from earmark_core.arrays import Floats

type Layer = tuple[Floats, Floats]  # weights of shape (n_outputs, n_inputs), biases of shape (n_outputs, 1)


def quantize_layers(layers: Iterable[Layer]) -> str:
    """Encode each layer as its little-endian float32 row scales and biases, followed by its int8 matrix.

    Parameters
    ----------
    layers : iterable of Layer

    Returns
    -------
    str
        Base64.
    """
    data = b""
    for matrix, biases in layers:
        scales = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / 127
        data += np.array([scales, biases.ravel()], "<f4").tobytes()
        data += np.rint(matrix / scales[:, None]).astype(np.int8).tobytes()
    return base64.b64encode(data).decode()


def dequantize_layers(encoded_weights: str, shapes: Iterable[tuple[int, int]]) -> list[Layer]:
    """Decode the result of `quantize_layers` to float32.

    Parameters
    ----------
    encoded_weights : str
    shapes : iterable of (n_outputs, n_inputs)

    Returns
    -------
    list of Layer
    """
    data, offset, layers = base64.b64decode(encoded_weights), 0, []
    for n_rows, n_columns in shapes:
        scales, biases = np.frombuffer(data, "<f4", 2 * n_rows, offset).reshape(2, n_rows, 1)
        offset += scales.nbytes + biases.nbytes
        matrix = np.frombuffer(data, np.int8, n_rows * n_columns, offset).reshape(n_rows, n_columns)
        offset += matrix.nbytes
        layers.append((scales * matrix, biases))
    return layers
