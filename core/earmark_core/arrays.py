"""Array type aliases and vector normalization."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]

type Frames = Floats  # (n_frames, n_features), float32
type Arrays = dict[str, NDArray[Any]]  # named numeric arrays, the stored form of a model


def l2_normalize(vectors: Floats) -> Floats:
    """Scale vectors to unit L2 norm. A zero vector stays zero.

    Parameters
    ----------
    vectors : ndarray of shape (..., n_features)

    Returns
    -------
    ndarray of shape (..., n_features)
    """
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
