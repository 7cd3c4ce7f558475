"""Score normalization, which makes the scores of different utterances comparable."""

from dataclasses import dataclass

import numpy as np

from earmark_core.arrays import Floats

COHORT_SIZE = 100
PRIOR_COHORT_SIZE = 15  # weight of the prior variance against one utterance's cohort variance, in speakers


def _compute_cohort_moments(scores: Floats) -> tuple[Floats, Floats]:
    """Return the mean and variance along the last axis, excluding NaN and the maximum, which may be a target score."""
    cohort = scores[..., :COHORT_SIZE].astype(np.float64)
    max_score = np.nanmax(cohort, axis=-1, keepdims=True)
    n_remaining = np.isfinite(cohort).sum(axis=-1, keepdims=True) - 1
    offsets = np.nan_to_num(cohort - max_score)
    mean_offset = offsets.sum(axis=-1, keepdims=True) / n_remaining
    variance = (offsets**2).sum(axis=-1, keepdims=True) / n_remaining - mean_offset**2
    return max_score + mean_offset, np.maximum(variance, 0)


@dataclass(frozen=True)
class ScoreNormalizer:
    """Test normalization (T-norm) with the cohort variance shrunk toward a prior.

    Under most classifiers a new transmission channel shifts all scores of an utterance together, so they are centered
    on its cohort: the first `COHORT_SIZE` columns. Cosine scores of embeddings are more stable than the mean of a
    small cohort, and are only scaled.

    Parameters
    ----------
    prior_variance : float
        Mean cohort variance of the held-out trials.
    use_cohort : bool
        Whether to use each utterance's cohort mean and variance.
    cohort_size : int
        Degrees of freedom of the cohort variance. Only real speakers count, because the variance among
        pseudo-impostors predicts little about real impostors.
    """

    prior_variance: float
    use_cohort: bool
    cohort_size: int

    @classmethod
    def fit(cls, trial_scores: Floats, n_speakers: int, *, use_cohort: bool) -> ScoreNormalizer:
        """Estimate the prior variance from held-out trials.

        Parameters
        ----------
        trial_scores : ndarray of shape (n_trials, n_columns)
            Raw scores; NaN is ignored.
        n_speakers : int
            Number of columns that are real speakers.
        use_cohort : bool
            See `ScoreNormalizer`.
        """
        prior_variance = max(float(_compute_cohort_moments(trial_scores)[1].mean()), 1e-24)
        return cls(prior_variance, use_cohort, max(0, min(n_speakers, COHORT_SIZE) - 2))

    def __call__(self, scores: Floats) -> Floats:
        """Convert raw `scores` of shape (..., n_columns) to cohort standard deviations, keeping the shape."""
        if not self.use_cohort:
            return scores / np.sqrt(self.prior_variance)
        mean, variance = _compute_cohort_moments(scores)
        shrinkage_weight = self.cohort_size / (self.cohort_size + PRIOR_COHORT_SIZE)
        return (scores - mean) / np.sqrt(shrinkage_weight * variance + (1 - shrinkage_weight) * self.prior_variance)
