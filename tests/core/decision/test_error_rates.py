import numpy as np
import pytest
from scipy import special, stats

from earmark_core.decision.error_rates import (
    BinomialRate,
    compute_cllr,
    compute_det_curve,
    compute_eer,
    compute_expected_calibration_error,
    compute_min_dcf,
)


@pytest.mark.parametrize("count", [0, 3, 20])
def test_confidence_interval_matches_scipy(count):
    assert BinomialRate(count, 20).confidence_interval == pytest.approx(
        tuple(stats.binomtest(count, 20).proportion_ci())
    )


def test_clustered_interval_covers_the_rate_of_speakers_who_differ(rng):
    cluster_indices = np.repeat(np.arange(20), 30)
    trials = rng.random((300, 600)) < rng.beta(1, 4, (300, 20))[:, cluster_indices]

    def compute_coverage(rates):
        return np.mean([rate.confidence_interval[0] <= 0.2 <= rate.confidence_interval[1] for rate in rates])

    assert compute_coverage([BinomialRate.from_clusters(events, cluster_indices) for events in trials]) > 0.9
    assert compute_coverage([BinomialRate.from_events(events) for events in trials]) < 0.7


def test_det_curve_counts_errors_at_each_threshold(rng):
    target_scores, impostor_scores = rng.integers(3, 9, 30), rng.integers(0, 6, 50)
    expected = [(np.mean(impostor_scores >= threshold), np.mean(target_scores < threshold)) for threshold in range(10)]
    np.testing.assert_allclose(np.transpose(compute_det_curve(target_scores, impostor_scores)), expected, atol=1e-12)


def test_eer_of_two_gaussians_matches_closed_form(rng):
    assert compute_eer(rng.normal(2, 1, 50_000), rng.normal(0, 1, 50_000)) == pytest.approx(special.ndtr(-1), 0.03)


def test_expected_calibration_error_equals_overconfidence(rng):
    probabilities = rng.uniform(0.2, 1, 50_000)
    for overconfidence in (0, 0.2):
        is_correct = rng.random(len(probabilities)) < probabilities - overconfidence
        assert compute_expected_calibration_error(probabilities, is_correct) == pytest.approx(overconfidence, abs=0.01)


def test_min_dcf_is_the_lowest_cost_of_any_threshold(rng):
    target_scores, impostor_scores = rng.normal(3, 1, 50), rng.normal(0, 1, 500)
    expected = min(
        np.mean(target_scores < threshold) + 99 * np.mean(impostor_scores >= threshold) for threshold in target_scores
    )
    assert compute_min_dcf(target_scores, impostor_scores) == pytest.approx(expected)
    assert compute_min_dcf(np.zeros(5), np.zeros(5)) == pytest.approx(1)


def test_cllr_of_known_likelihood_ratios():
    assert compute_cllr(np.zeros(3), np.zeros(5)) == pytest.approx(1)
    assert compute_cllr(np.log([3]), np.log([1 / 3])) == pytest.approx(np.log2(4 / 3))
