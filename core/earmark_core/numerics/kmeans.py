"""k-means: generalized Lloyd iterations with Linde–Buzo–Gray (LBG) splitting (thesis 2.3.1)."""

import numpy as np
from scipy import sparse

from earmark_core.arrays import Floats, Frames, Ints

DISTANCES_PER_BLOCK = 1 << 17  # fits in the CPU cache
MAX_LLOYD_STEPS = 12
LLOYD_TOLERANCE = 5e-3


def compute_squared_distances(frames: Frames, codewords: Floats) -> Floats:
    """Compute pairwise squared Euclidean distances.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    codewords : ndarray of shape (n_codewords, n_features)

    Returns
    -------
    ndarray of shape (n_frames, n_codewords)
    """
    distances = frames @ (-2 * codewords.T)
    distances += np.einsum("ij,ij->i", codewords, codewords)
    distances += np.einsum("ij,ij->i", frames, frames)[:, None]
    return np.maximum(distances, 0, out=distances)


def augment_frames(frames: Frames) -> Floats:
    """Map each frame x to [x, 1, |x|²], whose dot product with an augmented codeword is their squared distance.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)

    Returns
    -------
    ndarray of shape (n_frames, n_features + 2)
    """
    return np.column_stack([frames, np.ones(len(frames), frames.dtype), np.einsum("ij,ij->i", frames, frames)])


def augment_codewords(codewords: Floats) -> Floats:
    """Map each codeword c to [−2c, |c|², 1], the counterpart of `augment_frames`.

    Parameters
    ----------
    codewords : ndarray of shape (..., n_features)

    Returns
    -------
    ndarray of shape (..., n_features + 2)
    """
    squares = np.einsum("...j,...j->...", codewords, codewords)[..., None]
    return np.concatenate([-2 * codewords, squares, np.ones_like(squares)], axis=-1)


def quantize_frames(frames: Frames, codebook: Floats) -> tuple[Ints, Floats]:
    """Assign each frame to its nearest codeword.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    codebook : ndarray of shape (n_codewords, n_features)

    Returns
    -------
    labels : ndarray of shape (n_frames,)
        Index of the nearest codeword.
    distortions : ndarray of shape (n_frames,)
        Squared Euclidean distance to that codeword.
    """
    return _find_nearest_codewords(augment_frames(frames), codebook)


def _find_nearest_codewords(augmented_frames: Floats, codebook: Floats) -> tuple[Ints, Floats]:
    columns = augment_codewords(codebook).T
    labels = np.empty(len(augmented_frames), np.intp)
    distortions = np.empty(len(augmented_frames), np.result_type(augmented_frames, columns))
    block_size = max(1, DISTANCES_PER_BLOCK // len(codebook))
    for start in range(0, len(augmented_frames), block_size):
        block = slice(start, start + block_size)
        distances = augmented_frames[block] @ columns
        distances.argmin(axis=1, out=labels[block])
        distances.take(np.arange(0, distances.size, len(codebook)) + labels[block], out=distortions[block])
    return labels, np.maximum(distortions, 0, out=distortions)


def compute_cluster_sums(frames: Frames, labels: Ints, n_clusters: int) -> tuple[Floats, Floats]:
    """Count and sum the frames of each cluster.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    labels : ndarray of shape (n_frames,)
        Cluster index of each frame.
    n_clusters : int

    Returns
    -------
    counts : ndarray of shape (n_clusters,)
    sums : ndarray of shape (n_clusters, n_features)
    """
    return _sum_clusters(frames, labels, _build_membership(frames, n_clusters))


def _build_membership(frames: Frames, n_clusters: int) -> sparse.csc_array:
    """Build a one-hot matrix of shape (n_clusters, n_frames). That takes longer than a product with it."""
    n_frames = len(frames)
    arrays = np.ones(n_frames, frames.dtype), np.zeros(n_frames, np.intp), np.arange(n_frames + 1)
    return sparse.csc_array(arrays, (n_clusters, n_frames))


def _sum_clusters(frames: Frames, labels: Ints, membership: sparse.csc_array) -> tuple[Floats, Floats]:
    membership.indices[:] = labels
    return np.bincount(labels, minlength=membership.shape[0]).astype(frames.dtype), membership @ frames


def refine_codebook(
    frames: Frames, codebook: Floats, *, max_steps: int = MAX_LLOYD_STEPS, tolerance: float = LLOYD_TOLERANCE
) -> Floats:
    """Run Lloyd iterations. The codewords of empty clusters move to the frames with the largest distortion.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    codebook : ndarray of shape (n_codewords, n_features)
        Initial codewords.
    max_steps : int
        Maximum number of iterations.
    tolerance : float
        Iteration stops when the relative decrease in total distortion is at most this.

    Returns
    -------
    ndarray of shape (n_codewords, n_features)
    """
    return _run_lloyd_iterations(frames, augment_frames(frames), codebook, max_steps, tolerance)


def _run_lloyd_iterations(
    frames: Frames, augmented_frames: Floats, codebook: Floats, max_steps: int, tolerance: float
) -> Floats:
    membership, previous_distortion = _build_membership(frames, len(codebook)), np.inf
    for _ in range(max_steps):
        labels, distortions = _find_nearest_codewords(augmented_frames, codebook)
        counts, sums = _sum_clusters(frames, labels, membership)
        codebook = sums / np.maximum(counts, 1)[:, None]
        if not counts.all():
            empty_indices = np.flatnonzero(counts == 0)
            codebook[empty_indices] = frames[np.resize(np.argsort(-distortions), empty_indices.size)]
        total_distortion = distortions.sum()
        if previous_distortion - total_distortion <= tolerance * total_distortion:
            break
        previous_distortion = float(total_distortion)
    return codebook


def train_lbg_codebook(frames: Frames, size: int) -> Floats:
    """Train a codebook by repeatedly splitting the clusters with the largest distortion.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    size : int
        Number of codewords. If it exceeds `n_frames`, some codewords are duplicates.

    Returns
    -------
    ndarray of shape (size, n_features)
    """
    codebook = frames.mean(axis=0, keepdims=True)
    perturbation = 0.05 * frames.std(axis=0)
    frames = np.ascontiguousarray(frames)  # each sparse product would otherwise copy them
    augmented_frames = augment_frames(frames)
    while len(codebook) < size:
        labels, distortions = _find_nearest_codewords(augmented_frames, codebook)
        split_indices = np.argsort(-np.bincount(labels, distortions, len(codebook)))[: size - len(codebook)]
        split_codewords = codebook[split_indices] + perturbation
        codebook[split_indices] -= perturbation
        codebook = np.concatenate([codebook, split_codewords])
        codebook = _run_lloyd_iterations(frames, augmented_frames, codebook, MAX_LLOYD_STEPS, LLOYD_TOLERANCE)
    return codebook
