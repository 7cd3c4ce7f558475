"""Calibration of normalized scores: p-values under the impostor distribution, and posterior probabilities."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from earmark_core.arrays import Bools, Floats
from earmark_core.decision.trials import OUT_OF_SET, Trials

FMR_SAFETY_FACTOR = 1.4  # multiplies each estimated rate, because the requested rate is an upper bound
MIN_TAIL_PAIRS = 10  # distinct speaker pairs that must lie beyond the upper quantile of the tail fit
TAIL_EXTRAPOLATION_FACTOR = 1.25  # widens the impostor tail beyond the range of the data
MIN_STD = 0.4
SHRINKAGE_PRIOR_PAIRS = 15  # pairs of real speakers that have the same weight as the same-source estimate
SESSION_MISMATCH_FACTOR = 0.8  # fraction of d' that remains on another day and microphone
DEFAULT_D_PRIME = 3.0
REFERENCE_SECONDS = 3.0
REFERENCE_SNR_DB = 25.0
SHRINKAGE_PRIOR_CALLS = 50  # labeled calls that have the same weight as all enrollment trials
MAX_SCORE_QUANTILE = 0.9
OUT_OF_SET_PRIOR = 0.2
FALSE_CLAIM_PRIOR = 0.5


def _compute_quality_measures(seconds: Floats | float, snr_db: Floats | float) -> Floats:
    """Map duration and SNR to [0, 1], in shape (..., 2). Both saturate, as their effect on scores does."""
    return np.stack([seconds / (seconds + np.float64(1)), np.clip(snr_db, 0, 40) / 40], axis=-1)


def compute_max_z_score_quantile(rate: float, n_scores: int) -> float:
    """Compute the finite value that the maximum of `n_scores` standard normal scores exceeds at `rate`."""
    return float(special.ndtri_exp(np.log1p(-np.clip(rate, 1e-200, 1 - 1e-12)) / n_scores))


@dataclass(frozen=True)
class QualityRegression:
    """A linear function of the quality measures (duration and SNR).

    Attributes
    ----------
    mean : float
        The value at `quality_mean`.
    quality_mean, slopes : ndarray of shape (n_measures,)
    """

    mean: float
    quality_mean: Floats
    slopes: Floats

    @classmethod
    def fit(cls, quality_measures: Floats, values: Floats) -> QualityRegression:
        """Fit by ridge regression.

        Parameters
        ----------
        quality_measures : ndarray of shape (n_trials, n_measures)
        values : ndarray of shape (n_trials,)
        """
        quality_mean = quality_measures.mean(axis=0)
        centered = quality_measures - quality_mean
        regularized_gram = centered.T @ centered + 0.2 * np.eye(len(quality_mean))
        slopes = np.linalg.solve(regularized_gram, centered.T @ (values - values.mean()))
        return cls(float(values.mean()), quality_mean, slopes)

    def __call__(self, quality_measures: Floats) -> Floats:
        """Predict values of shape (...) from `quality_measures` of shape (..., n_measures)."""
        return self.mean + (quality_measures - self.quality_mean) @ self.slopes


@dataclass(frozen=True)
class ImpostorTailModel:
    """A Gaussian that matches the upper tail of the impostor scores, whose full distribution is skewed.

    Attributes
    ----------
    mean, std : float
        In units of the normalized score.
    """

    mean: float
    std: float

    @classmethod
    def fit(cls, normalized_scores: Floats, n_pairs: float) -> ImpostorTailModel:
        """Match the 0.8 quantile and the highest quantile, from 0.95 to 0.995, that the data supports.

        Parameters
        ----------
        normalized_scores : ndarray of shape (n_scores,)
            Finite impostor scores.
        n_pairs : float
            Number of distinct (impostor, speaker) pairs among them.
        """
        levels = np.array([0.8, 1 - np.clip(MIN_TAIL_PAIRS / n_pairs, 0.005, 0.05)])
        quantiles, z_scores = np.quantile(normalized_scores, levels), special.ndtri(levels)
        std = max(float(np.diff(quantiles)[0] / np.diff(z_scores)[0]), MIN_STD)
        return cls(float(quantiles[1] - std * z_scores[1]), std)

    def adjust_to_max_scores(self, call_scores: Floats) -> ImpostorTailModel:
        """Raise the mean, if necessary, to explain the maximum score of each call.

        The maxima determine the decisions, but are too few to affect the quantiles of all scores.

        Parameters
        ----------
        call_scores : ndarray of shape (n_calls, n_speakers)
            Normalized scores of labeled impostor calls.
        """
        expected_z_score = special.ndtri(MAX_SCORE_QUANTILE ** (1 / call_scores.shape[1]))
        observed_quantile = float(np.quantile(np.nanmax(call_scores, axis=1), MAX_SCORE_QUANTILE))
        return ImpostorTailModel(max(self.mean, observed_quantile - self.std * float(expected_z_score)), self.std)

    @property
    def upper_quantile(self) -> float:
        """The normalized score 2.5 standard deviations above the mean, at which two tails are compared."""
        return self.mean + 2.5 * self.std

    def interpolate_toward(self, other: ImpostorTailModel, weight: float) -> ImpostorTailModel:
        """Interpolate the mean and std linearly: a `weight` of 0 gives this model, and 1 gives `other`."""
        mean = self.mean + weight * (other.mean - self.mean)
        std = self.std + weight * (other.std - self.std)
        return ImpostorTailModel(mean, std)


@dataclass(frozen=True)
class Calibration:
    """Models of the impostor and target distributions of the normalized score.

    Attributes
    ----------
    impostor_shift : QualityRegression
        An impostor's maximum score as a function of the quality measures.
    impostor_tail : ImpostorTailModel
        The impostor scores after that dependence is removed.
    d_prime : QualityRegression
        Distance from the impostor mean to the target mean, in units of `impostor_tail.std`.
    n_pairs : float
        Number of distinct (impostor, speaker) pairs that the tail was fitted on.
    """

    impostor_shift: QualityRegression
    impostor_tail: ImpostorTailModel
    d_prime: QualityRegression
    n_pairs: float

    @classmethod
    def fit(cls, normalized_scores: Floats, trials: Trials, same_source_z_score: float) -> Calibration:
        """Fit the impostor and target models on held-out trials.

        Parameters
        ----------
        normalized_scores : ndarray of shape (n_trials, n_pseudo_impostors + n_speakers)
            Aligned with `trials.scores`. Pseudo-impostors are never candidates, so their columns are not fitted.
        trials : Trials
        same_source_z_score : float
            How far a speaker's own pseudo-impostors score above real impostors, in impostor standard deviations.
        """
        n_pseudo_impostors = len(trials.sources)
        trial_indices = np.arange(len(normalized_scores))
        target_scores = np.where(trials.truth == OUT_OF_SET, np.nan, normalized_scores[trial_indices, trials.truth])
        speaker_scores = normalized_scores[:, n_pseudo_impostors:]
        n_speakers = speaker_scores.shape[1]
        is_impostor = np.isnan(target_scores) & np.isfinite(speaker_scores).any(axis=1)

        quality_measures = _compute_quality_measures(trials.seconds, trials.snr_db)
        max_impostor_scores = np.nanmax(speaker_scores[is_impostor], axis=1)
        impostor_shift = QualityRegression.fit(quality_measures[is_impostor], max_impostor_scores)
        quality_offset = impostor_shift(quality_measures) - impostor_shift.mean
        speaker_scores = speaker_scores - quality_offset[:, None]

        n_pairs = n_speakers * (n_pseudo_impostors + (n_speakers - 1) / 2)
        is_enrollment_impostor = is_impostor & ~trials.labelled
        source_columns = np.r_[trials.sources, np.full(n_speakers, OUT_OF_SET)]
        speaker_columns = n_pseudo_impostors + np.arange(n_speakers)
        is_same_source = source_columns[trials.truth[is_enrollment_impostor], None] == speaker_columns
        enrollment_scores = speaker_scores[is_enrollment_impostor]
        tail = _fit_enrollment_tail(enrollment_scores, is_same_source, same_source_z_score, n_pairs)

        call_scores = speaker_scores[is_impostor & trials.labelled]
        if n_calls := len(call_scores):
            n_call_pairs = n_speakers * n_calls / 2  # halved, because one person may have made several calls
            n_pairs += n_call_pairs
            call_tail = ImpostorTailModel.fit(_select_finite(call_scores), n_call_pairs)
            call_tail = call_tail.adjust_to_max_scores(call_scores)
            # Labeled calls raise the threshold much faster than they lower it.
            is_higher = call_tail.upper_quantile > tail.upper_quantile
            n_prior_calls = SHRINKAGE_PRIOR_CALLS / (10 if is_higher else 1)
            tail = tail.interpolate_toward(call_tail, n_calls / (n_calls + n_prior_calls))

        is_target = np.isfinite(target_scores) & (trials.truth >= n_pseudo_impostors)
        d_primes = (target_scores - quality_offset - tail.mean) / tail.std
        d_prime = _fit_d_prime(quality_measures[is_target], d_primes[is_target], trials.labelled[is_target])
        return cls(impostor_shift, tail, d_prime, n_pairs)

    def get_min_supported_rate(self, n_candidates: int) -> float:
        """Return the false match rate over `n_candidates` speakers that equals one match in the calibration data."""
        return n_candidates / (self.n_pairs + n_candidates)

    def compute_p_value(
        self, normalized_scores: Floats, seconds: Floats | float, snr_db: Floats | float, n_candidates: int
    ) -> Floats:
        """Compute the probability that an impostor's maximum score over the gallery is at least each given score.

        Parameters
        ----------
        normalized_scores : ndarray of any shape
        seconds, snr_db : float or ndarray
            Net speech duration and signal-to-noise ratio, of one shape that broadcasts with `normalized_scores`.
        n_candidates : int
            Number of speakers searched.

        Returns
        -------
        p_values : ndarray with the shape of `normalized_scores`
            Multiplied by `FMR_SAFETY_FACTOR`, so they can exceed 1.
        """
        z_scores = self._compute_z_score(normalized_scores, _compute_quality_measures(seconds, snr_db))
        return self._z_score_to_p_value(z_scores, n_candidates)

    def compute_score_threshold(self, p_value: float, seconds: float, snr_db: float, n_candidates: int) -> float:
        """Invert `compute_p_value`: compute the lowest normalized score whose p-value is at most `p_value`.

        Parameters
        ----------
        p_value : float
        seconds, snr_db : float
            Net speech duration and signal-to-noise ratio.
        n_candidates : int
            Number of speakers searched.
        """
        z_score = compute_max_z_score_quantile(p_value / FMR_SAFETY_FACTOR, n_candidates)
        extrapolation = max(z_score + special.ndtri(self.get_min_supported_rate(1)), 0)
        z_score += extrapolation * (TAIL_EXTRAPOLATION_FACTOR - 1)
        quality_offset = self.impostor_shift(_compute_quality_measures(seconds, snr_db)) - self.impostor_shift.mean
        return float(self.impostor_tail.mean + quality_offset + z_score * self.impostor_tail.std)

    def compute_posteriors(
        self, normalized_scores: Floats, seconds: float, snr_db: float, n_candidates: int, *, is_claim: bool
    ) -> Floats:
        """Compute the probability that each candidate is the speaker of one utterance.

        Parameters
        ----------
        normalized_scores : ndarray of shape (n_scores,)
        seconds, snr_db : float
            Net speech duration and signal-to-noise ratio.
        n_candidates : int
            Number of speakers searched, which may exceed `n_scores`.
        is_claim : bool
            Selects the impostor prior: `FALSE_CLAIM_PRIOR` if True, otherwise `OUT_OF_SET_PRIOR`.

        Returns
        -------
        posteriors : ndarray of shape (n_scores,)
            One minus their sum is the probability of an impostor.
        """
        quality_measures = _compute_quality_measures(seconds, snr_db)
        d_prime = np.clip(self.d_prime(quality_measures), 0.5, 6)
        z_scores = self._compute_z_score(normalized_scores, quality_measures)
        llrs = d_prime * (z_scores - d_prime / 2)  # of two unit-variance Gaussians whose means differ by d'
        impostor_prior = FALSE_CLAIM_PRIOR if is_claim else OUT_OF_SET_PRIOR
        speaker_logits = llrs + np.log((1 - impostor_prior) / n_candidates)
        return special.softmax(np.r_[speaker_logits, np.log(FMR_SAFETY_FACTOR * impostor_prior)])[:-1]

    def predict_target_margins(
        self, false_match_rates: Floats, n_candidates: int, seconds: float, snr_db: float
    ) -> Floats:
        """Predict how far the mean target score is above the threshold, in impostor standard deviations.

        Parameters
        ----------
        false_match_rates : ndarray of shape (n_rates,)
        n_candidates : int
            Number of speakers searched.
        seconds, snr_db : float
            Net speech duration and signal-to-noise ratio.

        Returns
        -------
        margins : ndarray of shape (n_rates,)
        """
        z_scores = np.linspace(-2, 10, 241)
        thresholds = np.interp(-false_match_rates, -self._z_score_to_p_value(z_scores, n_candidates), z_scores)
        return self.d_prime(_compute_quality_measures(seconds, snr_db)) - thresholds

    def predict_target_score(self, seconds: float, snr_db: float) -> float:
        """Predict the mean normalized score of genuine calls with `seconds` of net speech at `snr_db`."""
        quality_measures = _compute_quality_measures(seconds, snr_db)
        quality_offset = self.impostor_shift(quality_measures) - self.impostor_shift.mean
        return float(self.impostor_tail.mean + quality_offset + self.d_prime(quality_measures) * self.impostor_tail.std)

    def _z_score_to_p_value(self, z_score: Floats, n_candidates: int) -> Floats:
        extrapolation = np.maximum(z_score + special.ndtri(self.get_min_supported_rate(1)), 0)
        z_score = z_score - extrapolation * (1 - 1 / TAIL_EXTRAPOLATION_FACTOR)
        return FMR_SAFETY_FACTOR * -np.expm1(n_candidates * special.log_ndtr(z_score))

    def _compute_z_score(self, normalized_scores: Floats, quality_measures: Floats) -> Floats:
        quality_offset = self.impostor_shift(quality_measures) - self.impostor_shift.mean
        return (normalized_scores - quality_offset - self.impostor_tail.mean) / self.impostor_tail.std


def _fit_enrollment_tail(
    impostor_scores: Floats, is_same_source: Bools, same_source_z_score: float, n_pairs: float
) -> ImpostorTailModel:
    """Fit the tail on the impostor trials of enrolled speakers and pseudo-impostors, of shape (n_trials, n_speakers).

    Against its source speaker, a pseudo-impostor scores `same_source_z_score` standard deviations above real
    impostors. That gives a second estimate of the tail, and the only one in a group of one speaker.
    """
    same_source_scores = _select_finite(impostor_scores[is_same_source])
    unrelated_scores = _select_finite(impostor_scores[~is_same_source])
    if not len(same_source_scores):
        return ImpostorTailModel.fit(unrelated_scores, n_pairs)
    std = max(float(same_source_scores.std()), MIN_STD)
    same_source_tail = ImpostorTailModel(float(same_source_scores.mean()) - same_source_z_score * std, std)
    if not len(unrelated_scores):
        return same_source_tail
    unrelated_tail = ImpostorTailModel.fit(unrelated_scores, n_pairs)
    n_speakers = impostor_scores.shape[1]
    n_real_pairs = n_speakers * (n_speakers - 1) / 2
    if unrelated_tail.upper_quantile > same_source_tail.upper_quantile:
        return unrelated_tail
    return same_source_tail.interpolate_toward(unrelated_tail, n_real_pairs / (n_real_pairs + SHRINKAGE_PRIOR_PAIRS))


def _select_finite(values: Floats) -> Floats:
    return values[np.isfinite(values)]


def _fit_d_prime(quality_measures: Floats, d_primes: Floats, is_labeled: Bools) -> QualityRegression:
    if is_labeled.all():
        quality_measures = np.r_[quality_measures, [_compute_quality_measures(REFERENCE_SECONDS, REFERENCE_SNR_DB)]]
        d_primes = np.r_[d_primes, DEFAULT_D_PRIME / SESSION_MISMATCH_FACTOR]
        is_labeled = np.r_[is_labeled, False]
    regression = QualityRegression.fit(quality_measures[~is_labeled], SESSION_MISMATCH_FACTOR * d_primes[~is_labeled])
    residuals = d_primes[is_labeled] - regression(quality_measures[is_labeled])
    mean_residual = residuals.sum() / (is_labeled.sum() + SHRINKAGE_PRIOR_CALLS / 5)
    return QualityRegression(regression.mean + float(mean_residual), regression.quality_mean, regression.slopes)
