"""The decision tree: each node splits on the single feature that minimizes class entropy (survey 5.4)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Bools, Floats, Frames, Ints
from earmark_core.classifiers.binary_trees import (
    SINGLE_TREE_PARAMETERS,
    TreeClassifier,
    define_n_trees_field,
    find_best_splits,
    grow_binary_tree,
    traverse_trees,
)


def _split_nodes(frames: Frames, is_target: Bools, weights: Floats, starts: Ints) -> tuple[Ints, Floats, Floats]:
    features, thresholds = find_best_splits(frames, is_target, weights, starts)
    split_features = np.repeat(features, np.diff(starts, append=len(frames)))
    return features, thresholds, frames[np.arange(len(frames)), split_features]


@dataclass(frozen=True, kw_only=True)
class DecisionTree(TreeClassifier):
    """A forest of decision trees per speaker. The parameters are those of `TreeClassifier`."""

    paper: ClassVar[Mapping[str, Any]] = SINGLE_TREE_PARAMETERS | {"depth": 10, "leaf": "label"}

    n_trees: int = define_n_trees_field(12)

    @override
    def grow_tree(self, target_frames: Frames, non_target_frames: Frames) -> Arrays:
        return grow_binary_tree(
            target_frames,
            non_target_frames,
            _split_nodes,
            np.zeros((), np.int16),
            self.depth,
            self.min_frames,
            self.smoothing,
        )

    @override
    def compute_leaf_values(self, trees: Arrays, frames: Frames) -> Floats:
        frame_offsets = frames.shape[1] * np.arange(len(frames))
        return traverse_trees(trees, len(frames), lambda features: frames.take(frame_offsets + features))
