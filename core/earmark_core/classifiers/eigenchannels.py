"""Eigenchannel compensation in the feature domain.

A transmission channel shifts each region of the feature space differently: noise masks low-energy sounds but not
vowels. The joint shifts of all regions lie near a low-dimensional subspace, spanned by the eigenchannels, which is
estimated from clips and their augmented copies. Unlike mean subtraction, this preserves the directions in which only
speakers differ.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.codebooks import subsample_frames
from earmark_core.numerics.kmeans import compute_squared_distances, quantize_frames, train_lbg_codebook

N_REGIONS = 32
MAX_PAIRS = 420
MEMBERSHIP_TEMPERATURE = 3.3  # softmax temperature, in within-region variances
RELEVANCE_FACTOR = 4.0  # weight, in frames, of the prior that a region's shift is zero
EFFECTIVE_FRAME_COUNT = 10.0  # independent frames per utterance; low because most of a shift is due to the speaker


def fit_eigenchannels(pairs: Sequence[tuple[Frames, Frames]], n_channels: int) -> Arrays:
    """Estimate the principal directions of channel variability.

    Parameters
    ----------
    pairs : sequence of tuple of ndarray of shape (n_frames, n_features)
        (clip, augmented clip) pairs, of which at most `MAX_PAIRS` are used.
    n_channels : int
        Maximum number of eigenchannels.

    Returns
    -------
    dict of str to ndarray
        "regions" of shape (N_REGIONS, n_features), "region_variance" of shape (1,), and "eigenchannels" of shape
        (n_eigenchannels, N_REGIONS, n_features), each scaled to its root-mean-square shift.
    """
    pairs = pairs[:: -(-len(pairs) // MAX_PAIRS)]
    frames = subsample_frames(np.concatenate([utterance_frames for pair in pairs for utterance_frames in pair]), 8000)
    regions = train_lbg_codebook(frames, N_REGIONS)
    variance = np.array([quantize_frames(frames, regions)[1].mean() / frames.shape[1] + 1e-6], np.float32)

    def compute_shifts(utterance: Frames) -> Floats:
        _, counts, offsets = _compute_statistics(utterance, regions, variance)
        return (offsets / (counts[:, None] + RELEVANCE_FACTOR)).ravel()

    shift_differences = np.array(
        [compute_shifts(augmented_clip) - compute_shifts(clip) for clip, augmented_clip in pairs]
    )
    eigenvalue_range = [max(0, len(pairs) - n_channels), len(pairs) - 1]
    _, eigenvectors = linalg.eigh(shift_differences @ shift_differences.T, subset_by_index=eigenvalue_range)
    channels = (eigenvectors.T @ shift_differences / len(pairs) ** 0.5).reshape(-1, *regions.shape)
    return {"regions": regions, "region_variance": variance, "eigenchannels": channels}


def build_channel_compensator(arrays: Arrays) -> Callable[[Frames], Frames]:
    """Build a function that subtracts the most probable combination of eigenchannels from an utterance.

    Parameters
    ----------
    arrays : dict of str to ndarray
        Result of `fit_eigenchannels`.

    Returns
    -------
    callable
        Maps (n_frames, n_features) frames to compensated frames of the same shape.
    """
    regions, variance, channels = arrays["regions"], arrays["region_variance"], arrays["eigenchannels"]
    flat_channels = channels.reshape(len(channels), -1)
    products = np.einsum("ird,jrd->ijr", channels, channels)
    prior = np.eye(len(channels), dtype=np.float32) * variance / EFFECTIVE_FRAME_COUNT

    def remove_channel(frames: Frames) -> Frames:
        memberships, counts, offsets = _compute_statistics(frames, regions, variance)
        channel_factors = np.linalg.solve(products @ counts + len(frames) * prior, flat_channels @ offsets.ravel())
        return frames - memberships.T @ (channel_factors @ flat_channels).reshape(regions.shape)

    return remove_channel


def _compute_statistics(frames: Frames, regions: Floats, variance: Floats) -> tuple[Floats, Floats, Floats]:
    """Compute (n_regions, n_frames) soft memberships, and each region's count and summed offsets from its centroid."""
    distances = compute_squared_distances(regions, frames)
    memberships = np.exp(np.maximum((distances.min(axis=0) - distances) / (MEMBERSHIP_TEMPERATURE * variance), -30))
    memberships /= memberships.sum(axis=0)
    counts = memberships.sum(axis=1)
    return memberships, counts, memberships @ frames - counts[:, None] * regions
