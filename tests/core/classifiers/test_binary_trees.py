import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.linear_model import Ridge

from earmark_core.classifiers.binary_trees import find_best_splits
from earmark_core.classifiers.blocks import concatenate_arrays
from earmark_core.classifiers.ntn import compute_ntn_probabilities, grow_ntn
from earmark_core.classifiers.tree import DecisionTree


def generate_classes(rng, is_target, n_frames=2000):
    frames = rng.standard_normal((n_frames, 4), np.float32)
    return frames[is_target(frames)], frames[~is_target(frames)]


def test_each_node_splits_on_its_informative_feature(rng):
    values = rng.standard_normal((2000, 3), np.float32)
    values[1000:] = 10 * values[1000:] + 50
    is_target = np.r_[values[:1000, 2] > 0.7, values[1000:, 0] < 40]
    columns, thresholds = find_best_splits(values, is_target, np.ones(2000, np.float32), np.array([0, 1000]))
    assert columns.tolist() == [2, 0]
    assert thresholds == pytest.approx([0.7, 40], abs=2)
    assert thresholds[0] == pytest.approx(0.7, abs=0.2)


def test_split_entropy_is_near_exhaustive_minimum(rng):
    values = rng.standard_normal((300, 3), np.float32)
    is_target = values[:, 1] + rng.normal(size=300) > 0.5

    def compute_split_entropy(column, threshold):
        is_right = values[:, column] >= threshold
        return sum(side.mean() * entropy(np.bincount(is_target[side])) for side in (is_right, ~is_right) if side.any())

    (column,), (threshold,) = find_best_splits(values, is_target, np.ones(300, np.float32), np.array([0]))
    min_entropy = min(
        compute_split_entropy(feature_index, value) for feature_index in range(3) for value in values[:, feature_index]
    )
    assert compute_split_entropy(column, threshold) < min_entropy + 0.015


def test_node_direction_matches_ridge_regression(rng):
    target_frames, non_target_frames = generate_classes(rng, lambda frames: frames[:, 0] - 2 * frames[:, 3] > 1, 200)
    frames, labels = np.concatenate([target_frames, non_target_frames]), np.arange(200) < len(target_frames)
    scale, weights = frames.std(axis=0), 100 / np.where(labels, len(target_frames), len(non_target_frames))
    expected = Ridge(alpha=10).fit(frames / scale, labels, weights).coef_ / scale
    np.testing.assert_allclose(
        grow_ntn(target_frames, non_target_frames, depth=1)["directions"][0, 1], expected, atol=1e-4
    )


def test_perceptron_fits_oblique_boundary_better_than_decision_stump(rng):
    target_frames, non_target_frames = generate_classes(rng, lambda frames: frames.sum(axis=1) > 0)
    stump = DecisionTree(depth=1)
    assert compute_ntn_probabilities(grow_ntn(target_frames, non_target_frames, depth=1), target_frames).mean() > 0.93
    assert stump.compute_leaf_values(stump.grow_tree(target_frames, non_target_frames), target_frames).mean() < 0.65


def test_deep_trees_fit_nonlinear_boundary(rng):
    def is_in_square(frames):
        return np.abs(frames[:, :2]).max(axis=1) < 1

    training = generate_classes(rng, is_in_square)
    target_frames, non_target_frames = generate_classes(rng, is_in_square)
    tree = DecisionTree(depth=6)
    for trees, predict in (
        (grow_ntn(*training, depth=8), compute_ntn_probabilities),
        (tree.grow_tree(*training), tree.compute_leaf_values),
    ):
        assert predict(trees, target_frames).mean() > 0.8
        assert predict(trees, non_target_frames).mean() < 0.2


def test_leaf_value_is_fraction_of_target_frames(rng):
    frames = rng.standard_normal((400, 3), np.float32)
    frames[:200] += 0.5
    (probabilities,) = compute_ntn_probabilities(
        grow_ntn(frames[:200], frames[200:], depth=4, min_frames=60, smoothing=0), frames
    )
    assert len(np.unique(probabilities)) > 3
    for probability in np.unique(probabilities):
        assert np.mean(np.flatnonzero(probabilities == probability) < 200) == pytest.approx(probability, abs=1e-4)


def test_forest_traversal_matches_recursive_traversal(rng):
    trees = [grow_ntn(*generate_classes(rng, lambda frames: frames[:, 0] * frames[:, 1] > 0, 200)) for _ in range(3)]
    frames = rng.standard_normal((30, 4), np.float32)

    def traverse_tree(tree, frame, node=1):
        if node >= 16:
            return tree["leaves"][0, node - 16]
        return traverse_tree(
            tree, frame, 2 * node + int(tree["directions"][0, node] @ frame >= tree["thresholds"][0, node])
        )

    expected = [[traverse_tree(tree, frame) for frame in frames] for tree in trees]
    np.testing.assert_array_equal(compute_ntn_probabilities(concatenate_arrays(trees), frames), expected)


def test_identical_frames_yield_probability_one_half():
    frames = np.ones((10, 3), np.float32)
    np.testing.assert_allclose(compute_ntn_probabilities(grow_ntn(frames, frames[:1]), frames), 0.5, atol=1e-6)
