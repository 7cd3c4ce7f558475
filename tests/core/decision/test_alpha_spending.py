import numpy as np
import pytest
from scipy import special

from earmark_core.decision.alpha_spending import NOISE_SECONDS, SpendingStep, compute_nominal_rate
from earmark_core.decision.sequential import DECISION_SCHEDULE

STEPS = [SpendingStep(*step) for step in DECISION_SCHEDULE]


def compute_nominal_rates(steps, *arguments):
    return np.array([compute_nominal_rate(steps[: index + 1], *arguments) for index in range(len(steps))])


def simulate_p_values(rng, seconds, noise_seconds, n_trials):
    """Return shape (n_trials, n_tests). A score is a constant of the two voices plus the mean of white noise."""
    noise_sums = np.cumsum(rng.normal(size=(n_trials, len(seconds))) * np.sqrt(np.diff(seconds, prepend=0)), axis=1)
    scores = rng.normal(size=(n_trials, 1)) + np.sqrt(noise_seconds) * noise_sums / seconds
    return special.ndtr(-scores / np.sqrt(1 + noise_seconds / seconds))


@pytest.mark.parametrize(("rate", "gallery_size"), [(0.01, 1), (0.05, 1), (0.05, 5)])
def test_all_tests_together_match_impostors_at_the_stated_rate(rng, rate, gallery_size):
    seconds, nominal_rates = np.array(STEPS)[:, 0], compute_nominal_rates(STEPS, rate, gallery_size)
    actual_rates = [
        gallery_size * (simulate_p_values(rng, seconds, noise, 400_000) <= nominal_rates / gallery_size).any(1).mean()
        for noise in (NOISE_SECONDS, NOISE_SECONDS / 4)
    ]
    assert actual_rates[0] == pytest.approx(rate, rel=0.05)
    assert actual_rates[1] < actual_rates[0]


def test_two_tests_have_pococks_boundary():
    # Jennison and Turnbull, table 2.1: at information times 1/2 and 1, z = 2.178 twice has a one-sided rate of 0.025.
    first_fraction = special.ndtr(-2.178) / 0.025
    steps = [SpendingStep(NOISE_SECONDS, first_fraction), SpendingStep(1e9, 1 - first_fraction)]
    assert -special.ndtri(compute_nominal_rate(steps, 0.025)) == pytest.approx(2.178, abs=0.002)


@pytest.mark.parametrize("second_seconds", [2.9, 3.0])
def test_a_repeated_test_has_the_sum_of_both_rates(second_seconds):
    steps = [SpendingStep(3.0, 0.25), SpendingStep(second_seconds, 0.75)]
    assert compute_nominal_rate(steps, 0.01) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(("rate", "gallery_size"), [(1e-6, 100_000), (0.5, 1)])
def test_nominal_rates_are_between_the_spent_and_the_cumulative_rates(rate, gallery_size):
    spent_rates, nominal_rates = rate * np.array(STEPS)[:, 1], compute_nominal_rates(STEPS, rate, gallery_size)
    assert np.all(spent_rates[1:] <= nominal_rates[1:])
    assert np.all(nominal_rates[1:] < np.cumsum(spent_rates)[1:])
