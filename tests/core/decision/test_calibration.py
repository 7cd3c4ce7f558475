"""Synthetic scores: impostor scores are Gaussian with a mean that rises with duration, and targets add `D_PRIME`."""

import numpy as np
import pytest

from earmark_core.decision.calibration import OUT_OF_SET_PRIOR, SESSION_MISMATCH_FACTOR, Calibration
from earmark_core.decision.error_rates import compute_expected_calibration_error
from earmark_core.decision.trials import OUT_OF_SET, Trials

N_SPEAKERS = 40
D_PRIME = 5.0
SNR_DB = 25.0


def sample_impostor_scores(seconds, rng):
    return rng.normal(size=(len(seconds), N_SPEAKERS)) + (3 * seconds / (seconds + 1))[:, None]


def fit_calibration(rng, call_scores=()):
    """`call_scores` are those of labeled impostor calls of 3 s."""
    n_trials, n_calls = 2000, len(call_scores)
    seconds = rng.uniform(0.5, 4, n_trials)
    target_indices = rng.integers(N_SPEAKERS, size=n_trials)
    scores = sample_impostor_scores(seconds, rng)
    # Every second trial excludes its speaker from the model, and so is an impostor trial.
    scores[np.arange(n_trials), target_indices] += np.where(np.arange(n_trials) % 2, D_PRIME, np.nan)
    trials = Trials(
        scores=np.vstack([scores, *call_scores]),
        truth=np.r_[target_indices, [OUT_OF_SET] * n_calls].astype(int),
        seconds=np.r_[seconds, [3] * n_calls],
        snr_db=np.full(n_trials + n_calls, SNR_DB),
        labelled=np.arange(n_trials + n_calls) >= n_trials,
    )
    return Calibration.fit(trials.scores, trials, same_source_z_score=0)


def compute_false_match_rate(calibration, scores, seconds, rate):
    return np.mean(calibration.compute_p_value(scores.max(axis=1), seconds, SNR_DB, scores.shape[1]) <= rate)


@pytest.mark.parametrize("seconds", [0.7, 3.5])
@pytest.mark.parametrize(("n_candidates", "rate"), [(1, 0.05), (1, 0.01), (N_SPEAKERS, 0.1)])
def test_requested_rate_is_a_tight_upper_bound(seconds, n_candidates, rate, rng):
    scores = sample_impostor_scores(np.full(20_000, seconds), rng)[:, :n_candidates]
    assert rate / 3 < compute_false_match_rate(fit_calibration(rng), scores, seconds, rate) <= rate


def test_rates_below_min_supported_rate_are_conservative(rng):
    calibration = fit_calibration(rng)
    rate = calibration.get_min_supported_rate(N_SPEAKERS) / 10
    assert (
        compute_false_match_rate(calibration, sample_impostor_scores(np.full(50_000, 3.0), rng), 3.0, rate) < rate / 2
    )


def test_labeled_calls_raise_an_underestimated_tail(rng):
    call_scores = sample_impostor_scores(np.full(5000, 3.0), rng) + 1
    assert compute_false_match_rate(fit_calibration(rng), call_scores, 3.0, 0.05) > 0.2
    assert compute_false_match_rate(fit_calibration(rng, call_scores[:100]), call_scores[100:], 3.0, 0.05) <= 0.06


def test_labeled_calls_that_resemble_one_speaker_raise_the_tail(rng):
    call_scores = sample_impostor_scores(np.full(5000, 3.0), rng)
    call_scores[::3, 0] += 4
    assert compute_false_match_rate(fit_calibration(rng), call_scores, 3.0, 0.05) > 0.2
    assert compute_false_match_rate(fit_calibration(rng, call_scores[:30]), call_scores[30:], 3.0, 0.05) <= 0.12


def test_posteriors_match_observed_accuracy(rng):
    calibration, scores = fit_calibration(rng), sample_impostor_scores(np.full(3000, 3.0), rng)
    is_enrolled = rng.random(len(scores)) > OUT_OF_SET_PRIOR
    scores[:, 0] += is_enrolled * SESSION_MISMATCH_FACTOR * D_PRIME
    posteriors = np.array(
        [calibration.compute_posteriors(row, 3.0, SNR_DB, N_SPEAKERS, is_claim=False) for row in scores]
    )
    assert (
        compute_expected_calibration_error(posteriors.max(axis=1), is_enrolled & (posteriors.argmax(axis=1) == 0))
        < 0.03
    )
