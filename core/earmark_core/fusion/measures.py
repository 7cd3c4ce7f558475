"""Measures: normalizations that make the scores of different classifiers comparable (thesis, chapter 6).

A measure takes `scores` of shape (n_classifiers, n_trials, n_speakers), with NaN where a speaker was not scored, and
`columns` of shape (n_speakers,), which holds each speaker's column in the training trials, or -1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earmark_core.arrays import Bools, Floats, Ints

LOG_ODDS_PER_STD = 2.0
MAX_COMPATIBLE_SPEAKERS = 500  # limit for the training trials, since each speaker pair has a Gaussian
_PRIOR_SPEAKERS = 2.0  # pseudo-count of the training mean and variance in a probe's statistics
_PRIOR_TRIALS = 8.0  # pseudo-count of a pooled Gaussian in the Gaussian of one speaker pair
_EPSILON = 1e-300


class NormalizedScores(NamedTuple):
    """Output of a measure.

    Parameters
    ----------
    values : ndarray of shape (n_classifiers, n_trials, n_speakers)
        Terms of the linear pool: probabilities, for every measure except `raw`.
    log_values : ndarray of shape (n_classifiers, n_trials, n_speakers)
        Terms of the log pool: log probabilities, up to a constant per classifier and trial.
    """

    values: Floats
    log_values: Floats


type Measure = Callable[[Floats, Ints], NormalizedScores]


def use_raw_scores(scores: Floats, columns: Ints) -> NormalizedScores:
    """Return (n_classifiers, n_trials, n_speakers) `scores` unchanged. `columns` is unused."""
    return NormalizedScores(scores, scores)


def use_probability_scores(scores: Floats, columns: Ints) -> NormalizedScores:
    """Treat (n_classifiers, n_trials, n_speakers) `scores` as probabilities from 0 to 1. `columns` is unused."""
    invalid_scores = scores[(scores < 0) | (scores > 1)]
    if invalid_scores.size:
        raise ValueError(f"measure='probability' requires scores from 0 to 1, got {invalid_scores[0]}")
    return NormalizedScores(scores, np.log(np.maximum(scores, _EPSILON)))


@dataclass(frozen=True, eq=False)
class ExponentialMeasure:
    """Eq. 6.1 with the score as −d, normalized over the speakers.

    Parameters
    ----------
    alpha : ndarray of shape (n_classifiers,) or (1,)
        Inverse temperature of the softmax.
    """

    alpha: Floats

    def __call__(self, scores: Floats, columns: Ints) -> NormalizedScores:
        """Apply the softmax to (n_classifiers, n_trials, n_speakers) `scores`. `columns` is unused."""
        return _apply_softmax(self.alpha[:, None, None] * scores)


@dataclass(frozen=True, eq=False)
class ZScoreMeasure:
    """Softmax of z-scores over a trial's speakers, with a prior that stabilizes the statistics of small groups.

    Parameters
    ----------
    mean, variance : ndarray of shape (n_classifiers, 1, 1) or float
        Prior statistics, from the training trials.
    prior_speakers : float
        Pseudo-count of the prior.
    """

    mean: Floats | float = 0.0
    variance: Floats | float = 0.0
    prior_speakers: float = 0.0

    @classmethod
    def fit(cls, scores: Floats) -> ZScoreMeasure:
        """Estimate each classifier's prior mean and within-trial variance.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_trials, n_speakers)
            Held-out scores, NaN where a speaker was not scored.
        """
        variance = _compute_shrunk_mean((scores - _compute_shrunk_mean(scores, 2)) ** 2, (1, 2))
        return cls(_compute_shrunk_mean(scores, (1, 2)), variance, _PRIOR_SPEAKERS if np.isfinite(scores).any() else 0)

    def __call__(self, scores: Floats, columns: Ints) -> NormalizedScores:
        """Normalize (n_classifiers, n_trials, n_speakers) `scores`. `columns` is unused."""
        centered = scores - _compute_shrunk_mean(scores, 2, self.mean, self.prior_speakers)
        variance = _compute_shrunk_mean(centered**2, 2, self.variance, self.prior_speakers)
        return _apply_softmax(LOG_ODDS_PER_STD * centered / np.sqrt(variance + _EPSILON))


@dataclass(frozen=True, eq=False)
class CompatibleMeasure:
    """Eq. 6.4 and 6.5: the posterior probability of speaker k, given only the score of k's model.

    The first axis of a Gaussian is (mean, variance). The last column holds the pooled Gaussian, which is used for
    speakers who are not in the training trials.

    Parameters
    ----------
    target_gaussians : ndarray of shape (2, n_classifiers, 1, n_columns + 1)
        m(k, k), the score distribution of model k for speaker k.
    non_target_gaussians : ndarray of shape (2, n_classifiers, n_columns, n_columns + 1)
        m(h, k), the score distribution of model k for speaker h.
    """

    target_gaussians: Floats
    non_target_gaussians: Floats

    @classmethod
    def fit(cls, scores: Floats, is_target: Bools) -> CompatibleMeasure:
        """Fit a Gaussian per pair of speaker and model, shrunk toward the pooled Gaussians.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_trials, n_speakers)
            Held-out scores, NaN where a speaker was not scored.
        is_target : ndarray of shape (n_trials, n_speakers)
            Mask of the target speakers.

        Raises
        ------
        ValueError
            If `n_speakers` exceeds `MAX_COMPATIBLE_SPEAKERS`.
        """
        if scores.shape[2] > MAX_COMPATIBLE_SPEAKERS:
            raise ValueError(
                f"measure='compatible' supports at most {MAX_COMPATIBLE_SPEAKERS} speakers, got {scores.shape[2]}"
            )
        target_scores, non_target_scores = np.where(is_target, scores, np.nan), np.where(is_target, np.nan, scores)
        global_gaussian = _fit_gaussian(scores, (1, 2))
        global_gaussian[1] = global_gaussian[1] * 1e-2 + 1e-24  # variance floor
        pooled_non_target = _fit_gaussian(non_target_scores, (1, 2), global_gaussian, 1e-3)
        # The prior puts target scores two standard deviations above non-target scores.
        target_prior = np.array([pooled_non_target[0] + 2 * np.sqrt(pooled_non_target[1]), pooled_non_target[1]])
        pooled_target = _fit_gaussian(target_scores, (1, 2), target_prior, 1.0)
        by_model = _fit_gaussian(non_target_scores, 1, pooled_non_target, _PRIOR_TRIALS)
        by_speaker = [_fit_gaussian(non_target_scores[:, mask], 1, by_model, _PRIOR_TRIALS) for mask in is_target.T]
        by_pair = np.concatenate(by_speaker, axis=2)
        return cls(
            np.concatenate([_fit_gaussian(target_scores, 1, pooled_target, _PRIOR_TRIALS), pooled_target], axis=3),
            np.concatenate([by_pair, pooled_non_target.repeat(scores.shape[2], axis=2)], axis=3),
        )

    def __call__(self, scores: Floats, columns: Ints) -> NormalizedScores:
        """Convert scores to posterior probabilities.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_trials, n_speakers)
        columns : ndarray of shape (n_speakers,)
            Each speaker's column in the training trials, or -1.
        """
        target_log_density = _compute_log_density(scores, self.target_gaussians[..., columns])
        non_target_log_density = _compute_log_density(scores, self.non_target_gaussians[:, :, :1, -1:])
        known_indices = np.flatnonzero(columns >= 0)
        n_non_targets = self.non_target_gaussians.shape[2] - 1
        if known_indices.size and n_non_targets:
            known_scores, known_columns = scores[..., known_indices], columns[known_indices]
            density_sum = np.zeros((*scores.shape[:2], known_indices.size))
            for h in range(n_non_targets + 1):
                gaussians = self.non_target_gaussians[:, :, h : h + 1, known_columns]
                density_sum += np.exp(_compute_log_density(known_scores, gaussians)) * (known_columns != h)
            log_mean_density = np.log(np.maximum(density_sum, _EPSILON) / n_non_targets)
            pooled_log_density = non_target_log_density[..., known_indices]
            non_target_log_density[..., known_indices] = np.where(density_sum > 0, log_mean_density, pooled_log_density)
        log_odds = target_log_density - non_target_log_density - np.log(max(len(columns) - 1, 1))
        log_values = np.minimum(log_odds, 0) - np.log1p(np.exp(-np.abs(log_odds)))
        return NormalizedScores(np.exp(log_values), log_values)


def _apply_softmax(log_values: Floats) -> NormalizedScores:
    likelihoods = np.exp(log_values - np.fmax.reduce(log_values, axis=2, keepdims=True))
    return NormalizedScores(likelihoods / np.nansum(likelihoods, axis=2, keepdims=True), log_values)


def _compute_shrunk_mean(
    values: Floats, axis: int | tuple[int, ...], prior: Floats | float = 0, weight: float = 0
) -> Floats:
    """Average the non-NaN `values` together with `prior`, whose pseudo-count is `weight`."""
    count = np.sum(~np.isnan(values), axis, keepdims=True) + weight
    return (np.nansum(values, axis, keepdims=True) + weight * prior) / np.maximum(count, _EPSILON)


def _fit_gaussian(
    values: Floats, axis: int | tuple[int, ...], prior: Floats | None = None, weight: float = 0
) -> Floats:
    prior_mean, prior_variance = (0.0, 0.0) if prior is None else prior
    mean = _compute_shrunk_mean(values, axis, prior_mean, weight)
    return np.array([mean, _compute_shrunk_mean((values - mean) ** 2, axis, prior_variance, weight)])


def _compute_log_density(scores: Floats, gaussian: Floats) -> Floats:
    mean, variance = gaussian
    return (scores - mean) ** 2 * (-0.5 / variance) - 0.5 * np.log(variance)
