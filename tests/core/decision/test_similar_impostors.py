import numpy as np
import pytest
from scipy import special

from earmark_core.decision.similar_impostors import SimilarImpostorModel, compute_typicality, limit_posteriors

MODEL = SimilarImpostorModel(
    threshold=0.6,
    std=0.1,
    reference_consistency=0.66,
    small_group_consistency=0.21,  # gives 0.7 for a cohort of 16
    consistency_slope=1.0,
    single_clip_offset=0.063,  # gives 0.051 for a cohort of 16
    duration_gain=0.06,
    snr_gain=0.4,
    min_typicality=0.1,
    small_cohort_penalty=0.2,
    typicality_slope=2.0,
    neighbor_factor=1.25,
)
UNRELATED_SCORES = np.zeros(16)


def compute_threshold(consistency=0.7, scores=UNRELATED_SCORES, similarities=UNRELATED_SCORES, seconds=3, snr_db=36):
    return MODEL.compute_threshold(consistency, scores, similarities, seconds, snr_db)


def test_threshold_follows_the_enrollment_and_the_probe():
    assert compute_threshold() == pytest.approx(0.6)
    assert compute_threshold(consistency=None) == pytest.approx(0.549)
    assert compute_threshold(consistency=0.8) == pytest.approx(0.7)
    assert compute_threshold(consistency=0.1) == pytest.approx(0.4)
    assert compute_threshold(0.828, np.zeros(0), np.zeros(0)) == pytest.approx(0.6)
    assert compute_threshold(seconds=1) == pytest.approx(0.6)
    assert compute_threshold(seconds=6) == pytest.approx(0.63)
    assert compute_threshold(snr_db=16) == pytest.approx(0.4)


def test_threshold_is_relaxed_only_by_a_group_of_voices_like_the_caller():
    typical_scores = np.linspace(-0.3, 0.3, 16)
    expected = 0.6 - 2 * (compute_typicality(typical_scores) - 0.1)
    assert compute_threshold(scores=typical_scores) == pytest.approx(expected)
    assert expected < 0.4
    assert compute_threshold(scores=np.r_[np.zeros(15), 0.9]) == pytest.approx(0.6)
    assert compute_threshold(0.78, np.full(2, 0.5), np.zeros(2)) == pytest.approx(0.6)
    assert compute_threshold(scores=typical_scores, similarities=np.r_[np.zeros(14), 0.4, 0.4]) == pytest.approx(0.5)


@pytest.mark.parametrize("n_cohort", [16, 40, 100])
def test_typicality_estimates_the_standard_deviation_at_any_cohort_size(rng, n_cohort):
    estimates = [compute_typicality(scores) for scores in rng.normal(0, 0.2, (1000, n_cohort))]
    assert np.mean(estimates) == pytest.approx(0.2, rel=0.03)


def test_score_at_the_threshold_has_the_reference_rate():
    assert special.ndtr(-MODEL.compute_z_score(0.6, 0.6)) == pytest.approx(0.01)


def test_posteriors_are_limited_in_proportion():
    posteriors = np.array([0.9, 0.09])
    np.testing.assert_allclose(limit_posteriors(posteriors, 1.25), [0.5, 0.05])
    np.testing.assert_array_equal(limit_posteriors(posteriors, 5), posteriors)
