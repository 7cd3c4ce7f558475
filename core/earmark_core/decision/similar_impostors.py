"""Each speaker's own impostor estimate, for impostors who share the speaker's sex, accent, language and channel.

The pooled impostor distribution describes voices like those of the group. Against a speaker who is unlike the rest,
similar impostors score far higher. Their level is predicted from the speaker's own enrollment, and the prediction is
relaxed only as far as the group holds real voices like the caller's.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from earmark_core.arrays import Floats

REFERENCE_RATE = 0.01  # the false match rate that the model's threshold stands for
REFERENCE_SECONDS = 3.0
REFERENCE_SNR_DB = 36.0
MAX_SNR_DB = 40.0
MAX_CONSISTENCY_DEVIATION = 0.2
TYPICALITY_FRACTION = 0.2  # of the cohort
NEIGHBOR_FRACTION = 0.04  # of the cohort, and at least two speakers
CENTERING_PRIOR_SPEAKERS = 4  # the default of `AdaptedCosine.prior_speakers`
FULL_COHORT_SIZE = 16
MIN_COHORT_SIZE = 3
MAX_SIMILAR_SPEAKERS = 15  # the pooled distribution describes a larger population
D_PRIME = 2.5  # between a speaker and similar impostors


@dataclass(frozen=True, kw_only=True)
class SimilarImpostorModel:
    """The distribution of similar impostors' cosine scores under one embedding network.

    Parameters
    ----------
    threshold : float
        The score that similar impostors exceed at `REFERENCE_RATE`, for a probe of the reference duration and SNR and
        a speaker of `reference_consistency` who is unlike the whole group.
    std : float
        Standard deviation of those scores.
    reference_consistency : float
        A typical mean cosine between a speaker's enrollment clips, in a large group.
    small_group_consistency : float
        Added to `reference_consistency` as far as a small group's embeddings remain uncentered.
    consistency_slope : float
        Increase of the threshold per unit of consistency, which correlates with the scores of similar impostors.
    single_clip_offset : float
        Decrease of the threshold in a large group for a speaker with one clip, whose template lowers all scores.
    duration_gain, snr_gain : float
        Increase of the threshold for a very long probe, and for an SNR increase of `MAX_SNR_DB`.
    min_typicality : float
        The result of `compute_typicality` for a caller in a group of unrelated voices.
    small_cohort_penalty : float
        Added to `min_typicality` for an empty cohort, and nothing at `FULL_COHORT_SIZE`: a small group is centered
        only partly, which raises all its scores.
    typicality_slope : float
        Decrease of the threshold per unit of typicality above the minimum.
    neighbor_factor : float
        The threshold is not relaxed below this multiple of the speaker's similarity to the nearest other speakers, so
        that a few similar speakers in an unrelated group stay protected.
    single_speaker_offset : float
        Decrease of the threshold in a group of one, whose pooled distribution comes from the speaker's own
        pseudo-impostors and so already rejects many similar impostors.
    """

    threshold: float
    std: float
    reference_consistency: float
    small_group_consistency: float
    consistency_slope: float
    single_clip_offset: float
    duration_gain: float
    snr_gain: float
    min_typicality: float
    small_cohort_penalty: float
    typicality_slope: float
    neighbor_factor: float
    single_speaker_offset: float = 0.0

    def compute_threshold(
        self,
        consistency: float | None,
        cohort_scores: Floats,
        cohort_similarities: Floats,
        seconds: float,
        snr_db: float,
    ) -> float:
        """Predict the score that similar impostors exceed at `REFERENCE_RATE`.

        Parameters
        ----------
        consistency : float or None
            Mean cosine between the speaker's enrollment clips; None if there is only one.
        cohort_scores : ndarray of shape (n_cohort,)
            The probe's scores against other real speakers of the group.
        cohort_similarities : ndarray of shape (n_cohort,)
            Cosines between the speaker's template and theirs.
        seconds, snr_db : float
            Net speech duration and signal-to-noise ratio of the probe.
        """
        n_cohort = len(cohort_scores)
        uncentered_fraction = CENTERING_PRIOR_SPEAKERS / (CENTERING_PRIOR_SPEAKERS + n_cohort + 1)
        typical_consistency = self.reference_consistency + self.small_group_consistency * uncentered_fraction
        if consistency is None:
            enrollment_offset = -self.single_clip_offset * (1 - uncentered_fraction)
        else:
            deviation = np.clip(
                consistency - typical_consistency, -MAX_CONSISTENCY_DEVIATION, MAX_CONSISTENCY_DEVIATION
            )
            enrollment_offset = self.consistency_slope * float(deviation)
        threshold = (
            self.threshold
            + enrollment_offset
            + self.duration_gain * (1 - REFERENCE_SECONDS / max(seconds, REFERENCE_SECONDS))
            + self.snr_gain * (min(snr_db, MAX_SNR_DB) - REFERENCE_SNR_DB) / MAX_SNR_DB
        )
        if n_cohort == 0:
            return threshold - self.single_speaker_offset
        if n_cohort < MIN_COHORT_SIZE:
            return threshold
        typicality = compute_typicality(cohort_scores)
        min_typicality = self.min_typicality + self.small_cohort_penalty * max(0, 1 - n_cohort / FULL_COHORT_SIZE)
        relaxed_threshold = threshold - self.typicality_slope * max(0, typicality - min_typicality)
        n_neighbors = max(2, round(NEIGHBOR_FRACTION * n_cohort))
        neighbor_threshold = self.neighbor_factor * float(np.sort(cohort_similarities)[-n_neighbors:].mean())
        return max(relaxed_threshold, min(threshold, neighbor_threshold))

    def count_similar_speakers(self, other_scores: Floats) -> int:
        """Estimate how many speakers of a search are from the caller's population, including the top candidate.

        Half of such speakers score above the mean of similar impostors, and unrelated speakers rarely do.

        Parameters
        ----------
        other_scores : ndarray of shape (n_candidates - 1,)
            The probe's scores against the candidates after the first.
        """
        mean_score = self.threshold + self.std * special.ndtri(REFERENCE_RATE)
        return min(1 + 2 * int(np.sum(other_scores > mean_score)), MAX_SIMILAR_SPEAKERS)

    def compute_z_score(self, score: float, threshold: float) -> float:
        """Standardize a cosine `score` under the distribution that `compute_threshold` gave `threshold` for."""
        return (score - threshold) / self.std - float(special.ndtri(REFERENCE_RATE))


def compute_typicality(cohort_scores: Floats) -> float:
    """Measure how closely the group's voices resemble a probe, as the scale of the upper tail of its scores.

    For zero-mean normal scores the result estimates their standard deviation, whatever the size of the cohort. The
    best score is left out, because it may be the caller's own.

    Parameters
    ----------
    cohort_scores : ndarray of shape (n_cohort,)
        At least two scores.
    """
    n_cohort = len(cohort_scores)
    indices = n_cohort - 2 - np.arange(max(1, round(TYPICALITY_FRACTION * n_cohort)))
    expected_scores = special.ndtri((indices + 0.625) / (n_cohort + 0.25))  # Blom's normal order statistics
    return float(np.sort(cohort_scores)[indices].mean() / max(1, expected_scores.mean()))


def limit_posteriors(posteriors: Floats, z_score: float) -> Floats:
    """Scale `posteriors` so that the top candidate is at most as probable as against a similar impostor, at even odds.

    Parameters
    ----------
    posteriors : ndarray of shape (n_candidates,)
        Top candidate first.
    z_score : float
        From `SimilarImpostorModel.compute_z_score`.
    """
    max_posterior = float(special.expit(D_PRIME * (z_score - D_PRIME / 2)))
    return posteriors * (max_posterior / posteriors[0]) if posteriors[0] > max_posterior else posteriors
