"""Nonlinear combination rules, and the votes and ranks that the linear rules sum.

Higher scores are better. NaN marks a speaker who was not scored, and stays NaN in votes and ranks.
"""

import numpy as np
from scipy import special

from earmark_core.arrays import Bools, Floats

_MAX_BELIEF_MASS = 0.9  # mass committed by the classifier of largest weight; below 1, to prevent total conflict


def compute_votes(scores: Floats) -> Floats:
    """Give one vote to the top-scoring speaker, divided equally among ties.

    Parameters
    ----------
    scores : ndarray of shape (..., n_speakers)

    Returns
    -------
    ndarray of shape (..., n_speakers)
    """
    is_best = scores == np.fmax.reduce(scores, axis=-1, keepdims=True)
    return np.where(np.isnan(scores), np.nan, is_best / is_best.sum(axis=-1, keepdims=True))


def compute_borda_counts(scores: Floats) -> Floats:
    """Compute Borda counts (thesis 2.4): the number of speakers with a strictly lower score.

    Parameters
    ----------
    scores : ndarray of shape (..., n_speakers)

    Returns
    -------
    ndarray of shape (..., n_speakers)
    """
    order = np.argsort(scores, axis=-1)  # NaN sorts last
    is_increase = np.diff(np.take_along_axis(scores, order, axis=-1), prepend=-np.inf) > 0
    counts = np.empty(scores.shape)
    np.put_along_axis(counts, order, np.maximum.accumulate(is_increase * np.arange(scores.shape[-1]), axis=-1), axis=-1)
    return np.where(np.isnan(scores), np.nan, counts)


def compute_rank_scores(scores: Floats) -> Floats:
    """Compute −log(rank), on which logistic regression generalizes from a small group to a large one.

    Parameters
    ----------
    scores : ndarray of shape (..., n_speakers)

    Returns
    -------
    ndarray of shape (..., n_speakers)
    """
    return -np.log1p(compute_borda_counts(-scores))


def select_shortlist(scores: Floats, size: int) -> Bools:
    """Apply class-set reduction (survey 7.3): the union of every classifier's top speakers.

    Parameters
    ----------
    scores : ndarray of shape (n_classifiers, n_speakers)
    size : int
        Number of speakers per classifier. Ties are included.

    Returns
    -------
    ndarray of shape (n_speakers,)
        Mask of the selected speakers.
    """
    cutoff_index = max(scores.shape[1] - size, 0)
    return np.any(scores >= np.partition(scores, cutoff_index, axis=1)[:, cutoff_index, None], axis=0)


def combine_dempster_shafer(probabilities: Floats, weights: Floats) -> Floats:
    """Compute the belief in each speaker by Dempster's rule (survey, eq. 22 to 24).

    Each classifier assigns mass to single speakers in proportion to its weight, and the remainder to the set Θ of all
    speakers. The combined mass of speaker k is then Π (m(k) + m(Θ)) − Π m(Θ), with no sum over subsets.

    Parameters
    ----------
    probabilities : ndarray of shape (n_classifiers, n_speakers)
    weights : ndarray of shape (n_classifiers,)
        Non-negative, with sum 1.

    Returns
    -------
    ndarray of shape (n_speakers,)
    """
    masses = probabilities / np.maximum(probabilities.sum(axis=1, keepdims=True), 1)
    masses *= _MAX_BELIEF_MASS * weights[:, None] / weights.max()
    log_ratios = np.log1p(masses / (1 - masses.sum(axis=1, keepdims=True))).sum(axis=0)
    combined = -np.exp(log_ratios - log_ratios.max()) * np.expm1(-log_ratios)
    return combined / (combined.sum() + np.exp(-log_ratios.max()))


def compute_choquet_integral(probabilities: Floats, weights: Floats, interaction: float) -> Floats:
    """Compute the Choquet integral (survey, eq. 27) over the fuzzy measure g_λ.

    g(A) = ((1 + λ)^w(A) − 1) / λ, where w(A) is the total weight of the classifiers in A, satisfies eq. 25, 26 and 28.

    Parameters
    ----------
    probabilities : ndarray of shape (n_classifiers, n_speakers)
    weights : ndarray of shape (n_classifiers,)
        Non-negative, with sum 1.
    interaction : float
        λ, above −1. At 0 the integral is the linear pool.

    Returns
    -------
    ndarray of shape (n_speakers,)
    """
    order = np.argsort(probabilities, axis=0)
    steps = np.diff(np.take_along_axis(probabilities, order, axis=0), axis=0, prepend=0)
    cumulative_weights = np.cumsum(weights[order][::-1], axis=0)[::-1]
    log_base = np.log1p(interaction)
    terms = steps * cumulative_weights * special.exprel(log_base * cumulative_weights)
    return np.sum(terms, axis=0) / special.exprel(log_base)
