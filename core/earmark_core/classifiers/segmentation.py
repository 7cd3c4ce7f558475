"""Segmentation of the feature space by a binary tree of linear discriminants (thesis 4.2.1 and 5.2.1).

A segmentation into m subspaces is m - 1 planes in heap order: the children of node i are 2i + 1 and 2i + 2,
and the leaves, from the left, are the subspaces. The right child takes the side where g(x) > 0.
"""

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints


def fit_segmentation(
    frames: Frames, similarity: Floats, n_subspaces: int, speaker_labels: Ints | None = None
) -> Floats:
    """Fit planes that assign frames of low `similarity` to the first subspaces.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    similarity : ndarray of shape (n_frames,)
        At each node, each speaker's frames are split at the median of this value.
    n_subspaces : int
        A power of two.
    speaker_labels : ndarray of shape (n_frames,), optional
        By default, all frames belong to one speaker.

    Returns
    -------
    ndarray of shape (n_subspaces - 1, n_features + 1)
        Each plane's intercept, followed by its coefficients.
    """
    speaker_labels = np.zeros(len(frames), int) if speaker_labels is None else speaker_labels
    homogeneous_frames = np.column_stack([np.ones(len(frames)), frames])  # eq. 4.1
    planes = np.zeros((n_subspaces - 1, homogeneous_frames.shape[1]), np.float32)
    node_frame_indices = [np.arange(len(frames))]
    for node in range(n_subspaces - 1):
        frame_indices = node_frame_indices[node]
        rows = homogeneous_frames[frame_indices]
        targets = np.ones(len(frame_indices))
        for speaker_label in np.unique(speaker_labels[frame_indices]):
            speaker_frame_indices = np.flatnonzero(speaker_labels[frame_indices] == speaker_label)
            order = np.argsort(similarity[frame_indices[speaker_frame_indices]])
            targets[speaker_frame_indices[order[: len(order) // 2]]] = -1
        gram = rows.T @ rows
        ridge = np.diag(1e-6 * gram.diagonal() + 1e-12)  # a node may hold fewer frames than features
        planes[node] = np.linalg.solve(gram + ridge, rows.T @ targets)  # eq. 4.2
        is_right = rows @ planes[node] > 0
        node_frame_indices += [frame_indices[~is_right], frame_indices[is_right]]
    return planes


def assign_subspaces(frames: Frames, planes: Floats) -> Ints:
    """Assign each frame to a subspace of each segmentation.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    planes : ndarray of shape (n_segmentations, n_subspaces - 1, n_features + 1)

    Returns
    -------
    ndarray of shape (n_segmentations, n_frames)
        Subspace indices.
    """
    n_planes = planes.shape[1]
    is_right = planes[..., 1:] @ frames.T > -planes[..., :1]
    node = np.zeros((len(planes), len(frames)), np.int8)
    for index in range(n_planes):
        node += (node == index) * (is_right[:, index] + np.int8(index + 1))
    return node - n_planes


def compute_subspace_totals(values: Floats, subspace_indices: Ints, n_subspaces: int) -> Floats:
    """Count and sum per-frame values by subspace.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_frames)
    subspace_indices : ndarray of shape (n_rows, n_frames) or (n_frames,)
    n_subspaces : int
        Number of subspaces, m.

    Returns
    -------
    ndarray of shape (2, n_rows, n_subspaces)
        The counts, then the sums.
    """
    bins = (subspace_indices + n_subspaces * np.arange(len(values))[:, None]).ravel()
    size = len(values) * n_subspaces
    totals = np.array([np.bincount(bins, minlength=size), np.bincount(bins, values.ravel(), size)], float)
    return totals.reshape(2, -1, n_subspaces)
