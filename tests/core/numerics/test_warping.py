from functools import cache

import numpy as np
import pytest

from earmark_core.numerics.warping import compute_dtw, resample_frames

# The weights of the steps (1, 1), (1, 2) and (2, 1).
WEIGHTS = {"a": (1, 1, 1), "b": (1, 2, 2), "c": (1, 1, 2), "d": (2, 3, 3)}


def compute_naive_cost(distances, weights, skip_cost):
    @cache
    def compute_prefix_cost(i, j):
        """Return the cost of aligning the first i template frames with the first j probe frames."""
        candidate_costs = [0 if i == j == 0 else np.inf]
        if j and skip_cost is not None:
            candidate_costs.append(compute_prefix_cost(i, j - 1) + skip_cost)
        for (di, dj), weight in zip([(1, 1), (1, 2), (2, 1)], weights, strict=True):
            if i >= di and j >= dj:
                candidate_costs.append(
                    compute_prefix_cost(i - di, j - dj) + weight * distances[i - di : i, j - dj : j].mean()
                )
        return min(candidate_costs)

    return compute_prefix_cost(*distances.shape)


@pytest.mark.parametrize("skip_cost", [None, 0.2])
@pytest.mark.parametrize(("slope_weight", "normalizer"), [("a", 8), ("b", 11), ("c", 8), ("d", 19)])
def test_dtw_matches_recursive_definition(slope_weight, normalizer, skip_cost, rng):
    distances = rng.random((8, 11, 5))
    expected = [compute_naive_cost(distances[..., pair], WEIGHTS[slope_weight], skip_cost) for pair in range(5)]
    np.testing.assert_allclose(compute_dtw(distances, slope_weight, skip_cost)[0] * normalizer, expected)


@pytest.mark.parametrize(
    ("path", "skip_cost"), [([0, 0, 1, 2, 2, 3], None), ([2, 3, 3, 9, 10, 10, 11], 0.01), ([1, 1, 5, 6], 0.01)]
)
def test_backtracking_recovers_zero_cost_path(path, skip_cost):
    distances = np.ones((len(path), path[-1] + (1 if skip_cost is None else 3), 1))
    distances[np.arange(len(path)), path] = 0
    assert compute_dtw(distances, "c", skip_cost, backtrack=True)[1].ravel().tolist() == path


@pytest.mark.parametrize(("n_input_frames", "n_output_frames"), [(1, 4), (7, 3), (5, 12), (6, 6)])
def test_resampling_averages_equal_time_intervals(n_input_frames, n_output_frames, rng):
    frames = rng.normal(size=(n_input_frames, 2))
    expected = np.repeat(frames, n_output_frames, axis=0).reshape(n_output_frames, n_input_frames, 2).mean(axis=1)
    np.testing.assert_allclose(resample_frames(frames, n_output_frames), expected, atol=1e-6)
