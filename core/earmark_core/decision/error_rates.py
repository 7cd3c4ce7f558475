"""Error rates and calibration error of scored trials."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from earmark_core.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class BinomialRate:
    """An observed proportion: `count` events in `total` trials.

    `design_effect` is the proportion's variance, relative to that of independent trials.
    """

    count: int
    total: int
    design_effect: float = 1.0

    @classmethod
    def from_events(cls, events: Bools) -> BinomialRate:
        """Count the true elements of `events`, a Boolean array of any shape."""
        return cls(int(events.sum()), events.size)

    @classmethod
    def from_clusters(cls, events: Bools, cluster_indices: Ints) -> BinomialRate:
        """Count `events` whose trials are correlated within a cluster, such as the calls of one speaker.

        Parameters
        ----------
        events, cluster_indices : ndarray of shape (n_trials,)
        """
        rate = cls.from_events(events)
        n_clusters = len(np.unique(cluster_indices))
        if n_clusters < 2 or rate.count in (0, rate.total):
            return rate
        cluster_residuals = np.bincount(cluster_indices, events - events.mean())
        variance = n_clusters / (n_clusters - 1) * (cluster_residuals @ cluster_residuals)
        return cls(rate.count, rate.total, max(1.0, float(variance / (rate.total * events.var()))))

    @property
    def value(self) -> float | None:
        """The proportion in [0, 1], or None if there are no trials."""
        return self.count / self.total if self.total else None

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The Clopper–Pearson 95% interval on the effective sample size (Korn and Graubard, 1998)."""
        n_events, n_non_events = self.count / self.design_effect, (self.total - self.count) / self.design_effect
        low = special.betaincinv(n_events, n_non_events + 1, 0.025) if n_events else 0.0
        high = special.betaincinv(n_events + 1, n_non_events, 0.975) if n_non_events else 1.0
        return float(low), float(high)


def compute_det_curve(target_scores: Floats, impostor_scores: Floats) -> tuple[Floats, Floats]:
    """Compute the detection error trade-off. A score at or above the threshold is a match.

    Parameters
    ----------
    target_scores : ndarray of shape (n_target_trials,)
    impostor_scores : ndarray of shape (n_impostor_trials,)

    Returns
    -------
    false_match_rates, false_non_match_rates : ndarray of shape (n_distinct_scores + 1,)
        The rates at each distinct score in ascending order, and at infinity.
    """
    thresholds: Floats = np.r_[np.unique(np.r_[target_scores, impostor_scores]), np.inf]
    false_match_rates = 1 - np.searchsorted(np.sort(impostor_scores), thresholds) / len(impostor_scores)
    return false_match_rates, np.searchsorted(np.sort(target_scores), thresholds) / len(target_scores)


def compute_eer(target_scores: Floats, impostor_scores: Floats) -> float:
    """Compute the equal error rate, in [0, 1], by linear interpolation of the DET curve.

    Parameters
    ----------
    target_scores : ndarray of shape (n_target_trials,)
    impostor_scores : ndarray of shape (n_impostor_trials,)
    """
    false_match_rates, false_non_match_rates = compute_det_curve(target_scores, impostor_scores)
    return float(np.interp(0, false_non_match_rates - false_match_rates, false_non_match_rates))


def compute_reliability_curve(probabilities: Floats, correct: Bools, n_bins: int = 10) -> tuple[Floats, Floats, Floats]:
    """Compare predicted probabilities with the observed accuracy.

    Parameters
    ----------
    probabilities : ndarray of shape (n_trials,)
        Predicted probability that each result is correct.
    correct : ndarray of shape (n_trials,)
        Whether it is.
    n_bins : int
        Number of equal-width bins on [0, 1].

    Returns
    -------
    bin_fractions, mean_probabilities, accuracies : ndarray of shape (n_occupied_bins,)
        For each non-empty bin: its fraction of the trials, their mean probability, and the fraction correct.
    """
    bins = np.minimum((probabilities * n_bins).astype(int), n_bins - 1)
    counts = np.bincount(bins, minlength=n_bins)
    probability_sums = np.bincount(bins, probabilities, n_bins)
    correct_counts = np.bincount(bins, correct, n_bins)
    is_occupied = counts > 0
    return (
        counts[is_occupied] / len(bins),
        probability_sums[is_occupied] / counts[is_occupied],
        correct_counts[is_occupied] / counts[is_occupied],
    )


def compute_expected_calibration_error(probabilities: Floats, correct: Bools) -> float:
    """Compute the mean absolute gap between probability and accuracy over 10 bins, weighted by bin size.

    Parameters
    ----------
    probabilities : ndarray of shape (n_trials,)
        Predicted probability that each result is correct.
    correct : ndarray of shape (n_trials,)
        Whether it is.
    """
    bin_fractions, predicted, observed = compute_reliability_curve(probabilities, correct)
    return float(bin_fractions @ np.abs(predicted - observed))


def compute_min_dcf(target_scores: Floats, impostor_scores: Floats, target_prior: float = 0.01) -> float:
    """Compute the minimum of NIST's detection cost over all thresholds, with unit costs.

    The cost is normalized so that the better of accepting and rejecting every trial has a cost of 1.

    Parameters
    ----------
    target_scores : ndarray of shape (n_target_trials,)
    impostor_scores : ndarray of shape (n_impostor_trials,)
    target_prior : float
        Prior probability of a target trial.
    """
    false_match_rates, false_non_match_rates = compute_det_curve(target_scores, impostor_scores)
    costs = target_prior * false_non_match_rates + (1 - target_prior) * false_match_rates
    return float(costs.min() / min(target_prior, 1 - target_prior))


def compute_cllr(target_llrs: Floats, impostor_llrs: Floats) -> float:
    """Compute the log-likelihood-ratio cost in bits: 0 is perfect, and 1 is the cost of giving no information.

    Parameters
    ----------
    target_llrs : ndarray of shape (n_target_trials,)
    impostor_llrs : ndarray of shape (n_impostor_trials,)
        Natural logarithms of the likelihood ratio.
    """
    return float((np.logaddexp(0, -target_llrs).mean() + np.logaddexp(0, impostor_llrs).mean()) / (2 * np.log(2)))
