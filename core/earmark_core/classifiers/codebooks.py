"""Utilities of the vector quantization classifiers, including a batched search of many codebooks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from earmark_core.arrays import Floats, Frames
from earmark_core.numerics.kmeans import DISTANCES_PER_BLOCK, augment_codewords, augment_frames

VQ_FRONT_END_PARAMETERS: dict[str, Any] = {"n_coefficients": 14, "deltas": 1, "low_hz": 100.0, "high_hz": 3800.0}
MAX_FRAMES = 12_000  # per speaker: two minutes of speech


def get_thesis_front_end_parameters(hop_ms: int) -> dict[str, Any]:
    """Return the front-end parameters of the thesis's experiments.

    Parameters
    ----------
    hop_ms : int
        Frame hop in milliseconds, which differs between chapters.

    Returns
    -------
    dict
    """
    return {"n_coefficients": 15, "window_ms": 32, "hop_ms": hop_ms, "deltas": 0}


def subsample_frames(frames: Frames, n_frames: int) -> Frames:
    """Select evenly spaced frames.

    Parameters
    ----------
    frames : ndarray of shape (n_input_frames, n_features)
    n_frames : int
        Maximum number of frames to keep.

    Returns
    -------
    ndarray of shape (min(n_input_frames, n_frames), n_features)
    """
    return frames if len(frames) <= n_frames else frames[np.linspace(0, len(frames) - 1, n_frames).astype(int)]


def build_codebook_search(codebooks: Floats) -> Callable[[Frames], Floats]:
    """Build a nearest-codeword search over several codebooks.

    Parameters
    ----------
    codebooks : ndarray of shape (n_codebooks, codebook_size, n_features)

    Returns
    -------
    callable
        Maps (n_frames, n_features) frames to (n_codebooks, n_frames) squared Euclidean distortions.
    """
    lifted_codewords = augment_codewords(codebooks)
    n_codebooks, codebook_size, _ = codebooks.shape

    def compute_distortions(frames: Frames) -> Floats:
        columns = augment_frames(frames).T.copy()
        codebooks_per_block = max(1, DISTANCES_PER_BLOCK // (codebook_size * len(frames)))
        parts = [
            (lifted_codewords[start : start + codebooks_per_block] @ columns).min(axis=1)
            for start in range(0, n_codebooks, codebooks_per_block)
        ]
        return np.maximum(np.concatenate(parts), 0)

    return compute_distortions
