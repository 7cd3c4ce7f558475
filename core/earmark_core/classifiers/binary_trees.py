"""Growing, pruning and traversal of one-vs-rest binary trees, for any split function (survey 5.4, 5.5).

A tree is complete and stored as a heap: the root is node 1, and node n has the children 2n and 2n + 1. A frame goes to
the right child if its projection on the node's direction is at least the node's threshold, which is infinite at a
pruned node. Arrays have a leading axis of trees, so a forest is the concatenation of its trees.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from earmark_core.arrays import Arrays, Bools, Floats, Frames, Ints
from earmark_core.classifiers.base import Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, compute_mean_outputs, concatenate_arrays
from earmark_core.classifiers.preprocessing import (
    HIGH_RESOLUTION_FRONT_END,
    MAX_FRAMES,
    NO_PREPROCESSING,
    PreprocessingClassifier,
    define_whitening_field,
)
from earmark_core.classifiers.sampling import pool_frames, sample_frames
from earmark_core.parameters import bounded_field, option_field

# Maps (frames sorted by node, is_target, weights, index of each node's first frame)
# to (direction per node, threshold per node, projection per frame).
type Splitter = Callable[[Frames, Bools, Floats, Ints], tuple[NDArray[Any], Floats, Floats]]

SINGLE_TREE_PARAMETERS = NO_PREPROCESSING | {"n_trees": 1, "min_frames": 2, "smoothing": 0.0, "max_frames": MAX_FRAMES}

_N_BINS = 32
_BIN_RANGE_STDS = 3.0  # the bins cover this many standard deviations on each side of the mean
_TREES_PER_BLOCK = 32


def _compute_impurity(class_weights: Floats) -> Floats:
    """Compute class entropy times total weight, from the two classes' weights along the first axis."""
    proportions = np.maximum(class_weights, 1e-12)
    proportions /= proportions.sum(axis=0)
    return -np.einsum("c...,c...->...", class_weights, np.log(proportions, out=proportions))


def find_best_splits(values: Floats, is_target: Bools, weights: Floats, starts: Ints) -> tuple[Ints, Floats]:
    """Find the column and threshold that minimize the class entropy at each node.

    Parameters
    ----------
    values : ndarray of shape (n_frames, n_columns)
        Candidate split variables, with rows sorted by node.
    is_target, weights : ndarray of shape (n_frames,)
        Class and sample weight of each frame.
    starts : ndarray of shape (n_nodes,)
        Index of each node's first frame.

    Returns
    -------
    columns, thresholds : ndarray of shape (n_nodes,)
    """
    n_nodes, n_columns = len(starts), values.shape[1]
    sizes = np.diff(starts, append=len(values))
    nodes = np.repeat(np.arange(n_nodes), sizes)
    means = np.add.reduceat(values, starts) / sizes[:, None].astype(np.float32)
    centered = values - means[nodes]
    stds = np.sqrt(np.add.reduceat(centered**2, starts) / sizes[:, None].astype(np.float32))
    widths = np.maximum(stds, 1e-6) * (2 * _BIN_RANGE_STDS / _N_BINS)
    centered /= widths[nodes]
    centered += _N_BINS // 2
    bin_indices = centered.clip(0, _N_BINS - 1, out=centered).astype(np.intp)
    bin_indices += _N_BINS * np.arange(n_columns)
    bin_indices += ((is_target * n_nodes + nodes) * n_columns * _N_BINS)[:, None]
    class_weights = np.bincount(bin_indices.ravel(), np.repeat(weights, n_columns), 2 * n_nodes * n_columns * _N_BINS)
    del bin_indices, centered  # lower peak memory keeps the allocator from releasing pages at every level
    cumulative_weights = class_weights.astype(np.float32).reshape(2, n_nodes, n_columns, _N_BINS).cumsum(axis=-1)
    right_weights = cumulative_weights[..., -1:] - cumulative_weights
    entropies = _compute_impurity(cumulative_weights) + _compute_impurity(right_weights)
    columns, bins = np.divmod(entropies.reshape(n_nodes, -1).argmin(axis=1), _N_BINS)
    best_indices = np.arange(n_nodes), columns
    return columns, means[best_indices] + widths[best_indices] * (bins + 1 - _N_BINS // 2)


def grow_binary_tree(
    target_frames: Frames,
    non_target_frames: Frames,
    split_nodes: Splitter,
    pruned_direction: NDArray[Any],
    depth: int,
    min_frames: int,
    smoothing: float,
) -> Arrays:
    """Grow one tree level by level, with equal total weight for the two classes.

    A node's probability is the weighted fraction of target frames in it (Fig. 12).

    Parameters
    ----------
    target_frames : ndarray of shape (n_target_frames, n_features)
        The speaker's frames; at least one.
    non_target_frames : ndarray of shape (n_non_target_frames, n_features)
        Other speakers' frames; at least one.
    split_nodes : Splitter
        Splits all nodes of one level.
    pruned_direction : ndarray
        Direction stored at a pruned node. Sets the shape and dtype of all directions.
    depth : int
        Number of levels of splits.
    min_frames : int
        A node is pruned if it is pure or has fewer frames than this.
    smoothing : float
        Pseudocount, in frames, at the parent's probability.

    Returns
    -------
    dict of str to ndarray
        "directions" of shape (1, 2**depth, ...); "thresholds" and "leaves" of shape (1, 2**depth).
    """
    frames = np.concatenate([target_frames, non_target_frames])
    is_target = np.arange(len(frames)) < len(target_frames)
    weights = (len(frames) / np.where(is_target, 2 * len(target_frames), 2 * len(non_target_frames))).astype(np.float32)
    directions = np.repeat(pruned_direction[None], 2**depth, axis=0)
    thresholds = np.full(2**depth, np.inf, np.float32)
    probabilities = np.array([0.5])
    frame_indices = np.arange(len(frames))
    nodes = np.zeros(len(frames), np.int16)  # node indices within the current level
    for width in 2 ** np.arange(depth):
        sizes = np.bincount(nodes, minlength=width)
        target_counts = np.bincount(nodes, is_target[frame_indices], width)
        is_splittable = (sizes >= min_frames) & (target_counts > 0) & (target_counts < sizes)
        order = np.argsort(nodes, kind="stable")
        order = order[is_splittable[nodes[order]]]
        frame_indices, nodes = frame_indices[order], nodes[order]
        if len(frame_indices):
            heap_indices = width + np.flatnonzero(is_splittable)
            starts = np.cumsum(sizes[is_splittable]) - sizes[is_splittable]
            directions[heap_indices], thresholds[heap_indices], projections = split_nodes(
                frames.take(frame_indices, axis=0), is_target[frame_indices], weights[frame_indices], starts
            )
            nodes = 2 * nodes + (projections >= thresholds[width + nodes])
        prior = max(smoothing, 1e-6)  # an empty node takes its parent's probability
        prior_weights = prior * np.repeat(probabilities, 2)
        target_weights = np.bincount(nodes, (weights * is_target)[frame_indices], 2 * width) + prior_weights
        probabilities = target_weights / (np.bincount(nodes, weights[frame_indices], 2 * width) + prior)
    return {
        "directions": directions[None],
        "thresholds": thresholds[None],
        "leaves": probabilities.astype(np.float32)[None],
    }


def traverse_trees(trees: Arrays, n_frames: int, project: Callable[[NDArray[Any]], Floats]) -> Floats:
    """Look up the leaf value of every frame in every tree.

    Parameters
    ----------
    trees : dict of str to ndarray
        Concatenated trees of equal depth.
    n_frames : int
        Number of frames that `project` projects.
    project : callable
        Maps the (n_trees, n_frames, ...) directions of the current nodes to (n_trees, n_frames) projections.

    Returns
    -------
    ndarray of shape (n_trees, n_frames)
    """
    n_trees, n_leaves = trees["leaves"].shape
    directions = trees["directions"].reshape(n_trees * n_leaves, *trees["directions"].shape[2:])
    tree_offsets = n_leaves * np.arange(n_trees)[:, None]
    nodes = np.ones((n_trees, n_frames), np.intp)
    for _ in range(n_leaves.bit_length() - 1):
        node_indices = tree_offsets + nodes
        nodes += nodes + (project(directions.take(node_indices, axis=0)) >= trees["thresholds"].take(node_indices))
    return trees["leaves"].take(tree_offsets + nodes - n_leaves)


def define_n_trees_field(default: int) -> int:
    """Declare the `n_trees` dataclass field with the given `default`."""
    return bounded_field(default, 1, 16, "Trees per speaker, each grown on a separate sample of frames")


@dataclass(frozen=True, kw_only=True)
class TreeClassifier(PreprocessingClassifier):
    """Base class of classifiers that grow a one-vs-rest forest per speaker.

    Parameters
    ----------
    n_trees, max_frames : int
        Trees per speaker, and frames sampled per class and tree.
    depth, min_frames, smoothing
        As in `grow_binary_tree`.
    leaf : {"log-odds", "probability", "label"}
        Leaf value that is averaged over frames and trees.
    """

    features: ClassVar[Mapping[str, Any]] = HIGH_RESOLUTION_FRONT_END

    whitening: float = define_whitening_field(1.0)
    n_trees: int = define_n_trees_field(4)
    depth: int = bounded_field(9, 1, 10, "Maximum tree depth")
    min_frames: int = bounded_field(10, 2, 1000, "Minimum number of frames required to split a node")
    smoothing: float = bounded_field(3.0, 0, 1000, "Pseudocount, in frames, at the parent's probability in each node")
    max_frames: int = bounded_field(2000, 20, MAX_FRAMES, "Maximum number of frames per class and tree")
    leaf: Literal["log-odds", "probability", "label"] = option_field(
        "log-odds", "Leaf value that is averaged into the score"
    )

    @abstractmethod
    def grow_tree(self, target_frames: Frames, non_target_frames: Frames) -> Arrays:
        """Grow one tree.

        Parameters
        ----------
        target_frames : ndarray of shape (n_target_frames, n_features)
            The speaker's frames; at least one.
        non_target_frames : ndarray of shape (n_non_target_frames, n_features)
            Other speakers' frames; at least one.

        Returns
        -------
        dict of str to ndarray
            A tree in the format of `grow_binary_tree`.
        """

    @abstractmethod
    def compute_leaf_values(self, trees: Arrays, frames: Frames) -> Floats:
        """Look up the leaf value of every frame in every tree.

        Parameters
        ----------
        trees : dict of str to ndarray
            Concatenated results of `grow_tree`.
        frames : ndarray of shape (n_frames, n_features)

        Returns
        -------
        ndarray of shape (n_trees, n_frames)
        """

    @override
    def fit_preprocessed(self, speakers: Sequence[Frames], rng: np.random.Generator) -> Model:
        non_target_frames, speaker_labels = pool_frames(speakers, rng)
        return Model(
            {"rivals": non_target_frames},
            [
                self._grow_forest(target_frames, non_target_frames[speaker_labels != index], rng)
                for index, target_frames in enumerate(speakers)
            ],
        )

    @override
    def fit_speaker_preprocessed(self, background_model: Arrays, frames: Frames, rng: np.random.Generator) -> Arrays:
        return self._grow_forest(frames, background_model["rivals"], rng)

    def _grow_forest(self, target_frames: Frames, non_target_frames: Frames, rng: np.random.Generator) -> Arrays:
        trees = [
            self.grow_tree(
                sample_frames(target_frames, self.max_frames, rng),
                sample_frames(non_target_frames, self.max_frames, rng),
            )
            for _ in range(self.n_trees)
        ]
        return concatenate_arrays(trees)

    @override
    def build_preprocessed_scorer(self, model: Model) -> Scorer:
        blocks = combine_in_blocks(concatenate_arrays, model.speakers, _TREES_PER_BLOCK // self.n_trees)
        for block in blocks:
            if self.leaf == "log-odds":
                block["leaves"] = logit(block["leaves"].clip(0.01, 0.99))
            elif self.leaf == "label":
                block["leaves"] = block["leaves"].round()
        return lambda frames: (
            compute_mean_outputs(self.compute_leaf_values, blocks, frames).reshape(-1, self.n_trees).mean(axis=1)
        )
