"""The neural tree network: a pruned tree with a single-layer perceptron at each node (survey 5.5)."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Bools, Floats, Frames, Ints
from earmark_core.classifiers.binary_trees import (
    SINGLE_TREE_PARAMETERS,
    TreeClassifier,
    find_best_splits,
    grow_binary_tree,
    traverse_trees,
)

_WEIGHT_DECAY = 10.0  # in frames: keeps a small node's perceptron near the difference of the class means


def grow_ntn(
    target_frames: Frames, non_target_frames: Frames, *, depth: int = 4, min_frames: int = 8, smoothing: float = 4.0
) -> Arrays:
    """Grow one neural tree that separates target from non-target frames.

    Parameters
    ----------
    target_frames : ndarray of shape (n_target_frames, n_features)
        The speaker's frames; at least one.
    non_target_frames : ndarray of shape (n_non_target_frames, n_features)
        Other speakers' frames; at least one.
    depth, min_frames, smoothing
        As in `grow_binary_tree`.

    Returns
    -------
    dict of str to ndarray
        A tree whose "directions" have the shape (1, 2**depth, n_features).
    """
    decay = np.diag(_WEIGHT_DECAY * np.concatenate([target_frames, non_target_frames]).var(axis=0) + 1e-6)

    def split_nodes(frames: Frames, is_target: Bools, weights: Floats, starts: Ints) -> tuple[Floats, Floats, Floats]:
        # The delta rule converges to the least-squares weights, so solve for them directly.
        spans = [slice(*ends) for ends in pairwise([*starts.tolist(), len(frames)])]
        design_matrix = np.column_stack([frames - frames.mean(axis=0), is_target, np.ones_like(weights)])
        weighted = design_matrix * weights[:, None]
        moments = np.array([design_matrix[span].T @ weighted[span] for span in spans], np.float64)
        scatter = moments - moments[:, :, -1:] * moments[:, -1:, :] / moments[:, -1:, -1:]
        directions = np.linalg.solve(scatter[:, :-2, :-2] + decay, scatter[:, :-2, -2:-1])[..., 0].astype(np.float32)
        projections = np.concatenate(
            [frames[span] @ direction for span, direction in zip(spans, directions, strict=True)]
        )
        return directions, find_best_splits(projections[:, None], is_target, weights, starts)[1], projections

    pruned_direction = np.zeros(target_frames.shape[1], np.float32)
    return grow_binary_tree(
        target_frames, non_target_frames, split_nodes, pruned_direction, depth, min_frames, smoothing
    )


def compute_ntn_probabilities(trees: Arrays, frames: Frames) -> Floats:
    """Compute each frame's target probability under each neural tree.

    Parameters
    ----------
    trees : dict of str to ndarray
        Results of `grow_ntn` with equal depth, joined by `concatenate_arrays`.
    frames : ndarray of shape (n_frames, n_features)

    Returns
    -------
    ndarray of shape (n_trees, n_frames)
    """
    return traverse_trees(trees, len(frames), lambda directions: np.einsum("tfd,fd->tf", directions, frames))


@dataclass(frozen=True, kw_only=True)
class Ntn(TreeClassifier):
    """A forest of neural trees per speaker. The parameters are those of `TreeClassifier`."""

    paper: ClassVar[Mapping[str, Any]] = SINGLE_TREE_PARAMETERS | {"depth": 7, "leaf": "probability"}

    @override
    def grow_tree(self, target_frames: Frames, non_target_frames: Frames) -> Arrays:
        return grow_ntn(
            target_frames, non_target_frames, depth=self.depth, min_frames=self.min_frames, smoothing=self.smoothing
        )

    @override
    def compute_leaf_values(self, trees: Arrays, frames: Frames) -> Floats:
        return compute_ntn_probabilities(trees, frames)
