import numpy as np
from scipy import special, stats

from earmark_core.fusion.measures import LOG_ODDS_PER_STD, CompatibleMeasure, ExponentialMeasure, ZScoreMeasure


def test_exponential_measure_matches_equation_6_1_for_large_distortions(rng):
    scores, alpha = -1e4 - rng.random((2, 1, 5)), np.array([1.0, 3.0])
    expected = special.softmax(alpha[:, None, None] * scores, axis=2)
    np.testing.assert_allclose(ExponentialMeasure(alpha)(scores, np.arange(5)).values, expected)


def test_unfitted_standard_scores_are_z_scores(rng):
    scores = rng.normal(size=(2, 3, 7)) * [[[1]], [[500]]] - 40
    np.testing.assert_allclose(
        ZScoreMeasure()(scores, np.arange(7)).log_values, LOG_ODDS_PER_STD * stats.zscore(scores, axis=2)
    )


def test_fitted_standard_scores_preserve_margin_between_two_speakers(rng):
    measure = ZScoreMeasure.fit(rng.normal(size=(1, 50, 2)))
    large_margin, small_margin = measure(np.array([[[2, -2], [0.1, -0.1]]]), np.arange(2)).log_values[0]
    assert large_margin[0] > 4 * small_margin[0] > 0


def test_compatible_measure_converges_to_equation_6_4_for_known_gaussians(rng):
    means, stds = rng.normal(size=(3, 3)) + 2 * np.eye(3), rng.uniform(0.7, 1.3, size=(3, 3))
    target_indices = np.arange(30_000) % 3
    scores = rng.normal(means[target_indices], stds[target_indices])
    scores[rng.random(scores.shape) < 0.25] = np.nan
    measure = CompatibleMeasure.fit(scores[None], target_indices[:, None] == np.arange(3))
    probe, columns = np.array([1.0, 0.5, 1.5]), np.array([2, 0, 1])
    densities = stats.norm.pdf(probe, means, stds)
    expected = densities.diagonal() / densities.sum(axis=0)
    np.testing.assert_allclose(measure(probe[None, None, columns], columns).values[0, 0], expected[columns], atol=0.02)


def test_unseen_speaker_uses_pooled_gaussians(rng):
    is_target = np.arange(4000)[:, None] % 4 == np.arange(4)
    measure = CompatibleMeasure.fit(rng.normal(3 * is_target)[None], is_target)
    probe = np.array([0.0, 1.5, 3.0])
    target_density, non_target_density = stats.norm.pdf(probe, 3), stats.norm.pdf(probe)
    actual = measure(probe[None, None], np.full(3, -1)).values[0, 0]
    np.testing.assert_allclose(actual, target_density / (target_density + 2 * non_target_density), atol=0.02)
