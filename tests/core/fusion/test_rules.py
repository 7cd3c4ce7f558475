from collections import defaultdict

import numpy as np
import pytest
from scipy import optimize, stats

from earmark_core.fusion import rules


def test_ranks_match_scipy_with_ties_and_missing_scores(rng):
    scores = np.where(rng.random((3, 20, 9)) < 0.25, np.nan, rng.integers(5, size=(3, 20, 9)))
    np.testing.assert_array_equal(
        rules.compute_borda_counts(scores) + 1, stats.rankdata(scores, "min", axis=-1, nan_policy="omit")
    )
    np.testing.assert_allclose(np.exp(-rules.compute_rank_scores(np.array([0.2, 0.9, 0.5]))), [3, 1, 2])


def test_tied_speakers_share_vote():
    np.testing.assert_array_equal(rules.compute_votes(np.array([[3, 1, 3, np.nan]])), [[0.5, 0, 0.5, np.nan]])


def test_dempster_shafer_matches_the_sum_over_subsets(rng):
    probabilities, weights = rng.dirichlet(np.ones(4), size=3), np.array([0.5, 0.3, 0.2])
    all_speakers = frozenset(range(4))
    combined = {all_speakers: 1.0}
    for row, committed_mass in zip(probabilities, 0.9 * weights / 0.5, strict=True):
        masses = {frozenset([k]): committed_mass * p for k, p in enumerate(row)} | {all_speakers: 1 - committed_mass}
        products = defaultdict(float)
        for c, first in combined.items():
            for d, second in masses.items():
                products[c & d] += first * second
        conflict = products.pop(frozenset(), 0)
        combined = {subset: mass / (1 - conflict) for subset, mass in products.items()}
    expected = [combined[frozenset([k])] for k in range(4)]
    np.testing.assert_allclose(rules.combine_dempster_shafer(probabilities, weights), expected)


@pytest.mark.parametrize("interaction", [-0.9, 0.5, 10])
def test_choquet_matches_survey_equations_26_to_28(rng, interaction):
    probabilities, weights = rng.random((3, 5)), np.array([0.5, 0.3, 0.2])
    densities = ((1 + interaction) ** weights - 1) / interaction
    bracket = (1e-3, 100) if densities.sum() < 1 else (-1, -1e-3)
    lam = optimize.brentq(lambda lam: np.prod(1 + lam * densities) - 1 - lam, *bracket)  # eq. 26
    integrals = rules.compute_choquet_integral(probabilities, weights, interaction)
    for f, actual in zip(probabilities.T, integrals, strict=True):
        order = np.argsort(f)
        measures = [(np.prod(1 + lam * densities[order[i:]]) - 1) / lam for i in range(3)]  # eq. 28
        assert actual == pytest.approx(np.diff(f[order], prepend=0) @ measures)  # eq. 27


def test_choquet_without_interaction_is_the_linear_pool(rng):
    probabilities, weights = rng.random((3, 5)), np.array([0.5, 0.5, 0])
    np.testing.assert_allclose(rules.compute_choquet_integral(probabilities, weights, 0), weights @ probabilities)
