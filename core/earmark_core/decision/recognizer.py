"""Recognition of an utterance in four stages: score, normalize, calibrate, decide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from earmark_core.arrays import Floats, Ints
from earmark_core.decision.calibration import Calibration, compute_max_z_score_quantile
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.rule import (
    MIN_REJECT_SECONDS,
    CalibratedScores,
    Decision,
    Reason,
    apply_decision_rule,
)
from earmark_core.decision.similar_impostors import limit_posteriors
from earmark_core.decision.subsystems import Subsystem
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import get_windows

# Maps raw scores of shape (n_subsystems, n_speakers) to fused scores of shape (n_speakers,) and an abstention flag.
type RankingFunction = Callable[[Floats], tuple[Floats, bool]]

SUFFICIENT_SPEECH_SECONDS = 20.0  # beyond this, more speech does not improve a decision
SHORT_UTTERANCE_SECONDS = 1.25
MAX_CANDIDATES = 1000
MIN_CONFUSION_RATE = 0.25
MAX_RELAXED_RATE = 0.3  # bounds the effect of `pooled_rate_factor`
MIN_TEXT_DEPENDENT_COHORT_SIZE = 3  # speakers that suffice to model impostors without a secondary verifier


@dataclass(frozen=True)
class RankedCandidates:
    """The output of normalization: at most `MAX_CANDIDATES` speakers, in descending order of `scores`.

    Attributes
    ----------
    speaker_indices : ndarray of shape (n_candidates,)
    scores : ndarray of shape (n_candidates,)
        The scores of the ranking function, or `normalized_scores` if there is none.
    normalized_scores : ndarray of shape (n_candidates,)
        Weighted sum of the subsystems' normalized scores.
    subsystem_scores : ndarray of shape (n_subsystems, n_candidates)
        Raw scores, each row on its classifier's scale.
    gallery_size : int
        Number of speakers searched; 1 for a claim.
    is_claim : bool
        True for verification, False for identification.
    fusion_abstains : bool
        Whether the ranking function found no majority.
    """

    speaker_indices: Ints
    scores: Floats
    normalized_scores: Floats
    subsystem_scores: Floats
    gallery_size: int
    is_claim: bool
    fusion_abstains: bool

    @property
    def top_speaker_index(self) -> int:
        """Index of the speaker who is ranked first."""
        return int(self.speaker_indices[0])


@dataclass(frozen=True)
class RecognitionResult:
    """The decision about one utterance, with the ranked candidates.

    Attributes
    ----------
    decision : Decision
    reason : Reason or None
    candidates : ndarray of shape (n_candidates,)
        Speaker indices, top candidate first. The other arrays have the same order.
    scores : ndarray of shape (n_candidates,)
        Fused scores.
    probabilities : ndarray of shape (n_candidates,)
        Posterior probabilities; all zero for a wrong passphrase.
    subsystem_scores : ndarray of shape (n_subsystems, n_candidates)
        Raw scores, each row on its classifier's scale.
    min_supported_rate : float
        The lowest false match rate that the calibration data supports.
    score_threshold : float or None
        The top candidate's score must reach it to match. The speaker's own threshold and the secondary verifier
        raise it, converted to the scale of `scores`. None if a fusion rule ranks, since its scores do not decide.
    """

    decision: Decision
    reason: Reason | None
    candidates: Ints
    scores: Floats
    probabilities: Floats
    subsystem_scores: Floats
    min_supported_rate: float
    score_threshold: float | None = None

    @property
    def is_in_gallery(self) -> bool:
        """Whether the speaker matches, even if ambiguously between two candidates."""
        return self.decision == "match" or self.reason == "close_speakers"


@dataclass(frozen=True, eq=False)
class Recognizer:
    """An open-set recognizer that decides on the weighted sum of its subsystems' normalized scores.

    Parameters
    ----------
    subsystems : sequence of Subsystem
        Trained on the same speakers, pseudo-impostors and trials.
    weights : ndarray of shape (n_subsystems,)
    phrase_verifier : Subsystem, optional
        In a text-dependent group: its score is negative unless the speaker's passphrase was spoken.
    ranking : RankingFunction, optional
        A fusion rule that ranks the candidates in place of the weighted sum.
    secondary_verifier : Recognizer, optional
        An embedding network on the same speakers. It must confirm matches that `subsystems` cannot calibrate.
    gallery_size : int, optional
        Number of speakers in the group, if `subsystems` hold only a shortlist.
    shared_calibration : Calibration, optional
        The calibration of a recognizer with the same trials and weights. By default one is fitted on first use.
    use_own_thresholds : bool
        Whether a match must also pass the speaker's own threshold against similar impostors.
    pooled_rate_factor : float
        The pooled threshold is set for this multiple of the false match rate. The speaker's own threshold is not.
    """

    subsystems: Sequence[Subsystem]
    weights: Floats
    phrase_verifier: Subsystem | None = None
    ranking: RankingFunction | None = None
    secondary_verifier: Recognizer | None = None
    gallery_size: int | None = None
    shared_calibration: Calibration | None = None
    use_own_thresholds: bool = True
    pooled_rate_factor: float = 1.0

    @cached_property
    def calibration(self) -> Calibration:
        """Calibration of the normalized scores. It depends on the trials, not on the enrolled speaker models."""
        if self.shared_calibration is not None:
            return self.shared_calibration
        same_source_z_scores = [subsystem.config.same_source_z_score for subsystem in self.subsystems]
        same_source_z_score = float(self.weights @ same_source_z_scores)
        return Calibration.fit(self._normalize_trial_scores(), self.subsystems[0].trials, same_source_z_score)

    def decide_identity(
        self, utterance: Utterance, false_match_rate: float, claimed_index: int | None = None
    ) -> RecognitionResult:
        """Identify or verify the speaker of a complete call, in one test.

        Parameters
        ----------
        utterance : Utterance
            Text-independent speech is scored on windows from all of it, which other checks share.
        false_match_rate : float
            Upper bound on the fraction of impostors who are matched: FPIR, or FAR for a claim.
        claimed_index : int, optional
            The speaker to verify. By default all speakers are searched.
        """
        if self.phrase_verifier:
            utterance = utterance.truncate_speech(SUFFICIENT_SPEECH_SECONDS)
        else:
            utterance = join_windows(get_windows(utterance))
        return self.run_interim_test(utterance, false_match_rate, claimed_index)

    def run_interim_test(
        self, utterance: Utterance, false_match_rate: float, claimed_index: int | None = None
    ) -> RecognitionResult:
        """Run the four stages once on the whole utterance.

        Parameters
        ----------
        utterance : Utterance
        false_match_rate : float
            The rate of this test alone. The rates of several tests of one call add up.
        claimed_index : int, optional
            The speaker to verify. By default all speakers are searched.
        """
        raw_scores = self.score_utterance(utterance)
        candidates = self.normalize_scores(raw_scores, claimed_index)
        calibrated_scores = self.calibrate_scores(candidates, utterance.seconds, utterance.snr_db)
        return self.decide_match(utterance, candidates, calibrated_scores, false_match_rate)

    def score_utterance(self, utterance: Utterance) -> Floats:
        """Stage 1: score `utterance` with every subsystem.

        Returns
        -------
        raw_scores : ndarray of shape (n_subsystems, n_pseudo_impostors + n_speakers)
        """
        return np.array([subsystem.score_all_speakers(utterance) for subsystem in self.subsystems])

    def normalize_scores(self, raw_scores: Floats, claimed_index: int | None = None) -> RankedCandidates:
        """Stage 2: normalize and fuse the scores, and rank the speakers.

        Parameters
        ----------
        raw_scores : ndarray of shape (n_subsystems, n_pseudo_impostors + n_speakers)
        claimed_index : int, optional
            The only candidate. All columns still serve as the normalization cohort.
        """
        if claimed_index is None:
            speaker_indices = np.arange(raw_scores.shape[1] - self._n_pseudo_impostors)
            gallery_size = self.gallery_size or len(speaker_indices)
        else:
            speaker_indices = np.array([claimed_index])
            gallery_size = 1
        columns = self._n_pseudo_impostors + speaker_indices
        normalized_scores = self._normalize_and_fuse(raw_scores)[columns]
        subsystem_scores = raw_scores[:, columns]
        scores, fusion_abstains = self.ranking(subsystem_scores) if self.ranking else (normalized_scores, False)
        order = _rank_scores(scores)
        return RankedCandidates(
            speaker_indices=speaker_indices[order],
            scores=scores[order],
            normalized_scores=normalized_scores[order],
            subsystem_scores=subsystem_scores[:, order],
            gallery_size=gallery_size,
            is_claim=claimed_index is not None,
            fusion_abstains=fusion_abstains,
        )

    def calibrate_scores(self, candidates: RankedCandidates, seconds: float, snr_db: float) -> CalibratedScores:
        """Stage 3: convert the normalized scores to a p-value and posterior probabilities.

        Parameters
        ----------
        candidates : RankedCandidates
        seconds, snr_db : float
            Net speech duration and signal-to-noise ratio of the utterance.
        """
        scores, gallery_size = candidates.normalized_scores, candidates.gallery_size
        calibration = self.calibration
        p_value = calibration.compute_p_value(scores[0], seconds, snr_db, gallery_size)
        posteriors = calibration.compute_posteriors(scores, seconds, snr_db, gallery_size, is_claim=candidates.is_claim)
        return CalibratedScores(float(p_value), posteriors)

    def decide_match(
        self,
        utterance: Utterance,
        candidates: RankedCandidates,
        calibrated_scores: CalibratedScores,
        false_match_rate: float,
    ) -> RecognitionResult:
        """Stage 4: check the top candidate against similar impostors and the verifiers, and apply the decision rule.

        Parameters
        ----------
        utterance : Utterance
        candidates : RankedCandidates
        calibrated_scores : CalibratedScores
            In the order of `candidates`.
        false_match_rate : float
            The largest p-value that is a match.
        """
        speaker_index, gallery_size = candidates.top_speaker_index, candidates.gallery_size
        p_value, posteriors = calibrated_scores.p_value, calibrated_scores.posteriors
        seconds = utterance.seconds
        conditions = seconds, utterance.snr_db, gallery_size
        score = float(candidates.normalized_scores[0])
        pooled_rate = max(false_match_rate, min(self.pooled_rate_factor * false_match_rate, MAX_RELAXED_RATE))
        pooled_threshold = self.calibration.compute_score_threshold(pooled_rate, *conditions)
        margin = score - pooled_threshold  # the smallest of all tests
        if p_value <= pooled_rate and self.secondary_verifier and self.needs_secondary_verifier(seconds):
            p_value = max(p_value, self.secondary_verifier.compute_p_value(utterance, speaker_index, gallery_size))
            margin = min(margin, self.calibration.compute_score_threshold(p_value, *conditions) - pooled_threshold)
        p_value *= false_match_rate / pooled_rate
        if self.use_own_thresholds and (network := self._find_network()):
            assert network.config.similar_impostors
            scores = self._get_candidate_scores(network, utterance, candidates)
            z_score = network.compute_similar_impostor_z_score(utterance, speaker_index, float(scores[0]))
            n_similar = network.config.similar_impostors.count_similar_speakers(scores[1:])
            p_value = max(p_value, -float(np.expm1(n_similar * special.log_ndtr(z_score))))
            posteriors = limit_posteriors(posteriors, z_score)
            z_margin = z_score - compute_max_z_score_quantile(false_match_rate, n_similar)
            margin = min(margin, z_margin * self._get_similar_impostor_std(network))
        is_wrong_phrase = (
            self.phrase_verifier is not None and self.phrase_verifier.score_speaker(utterance, speaker_index) < 0
        )
        decision, reason = apply_decision_rule(
            CalibratedScores(p_value, posteriors),
            false_match_rate,
            seconds,
            can_use_more_speech=seconds < SUFFICIENT_SPEECH_SECONDS,
            is_wrong_phrase=is_wrong_phrase,
            fusion_abstains=candidates.fusion_abstains,
        )
        return RecognitionResult(
            decision=decision,
            reason=reason,
            candidates=candidates.speaker_indices,
            scores=candidates.scores,
            probabilities=np.zeros_like(posteriors) if is_wrong_phrase else posteriors,
            subsystem_scores=candidates.subsystem_scores,
            min_supported_rate=self.calibration.get_min_supported_rate(gallery_size),
            score_threshold=None if self.ranking else score - margin,
        )

    def compute_p_value(self, utterance: Utterance, speaker_index: int, gallery_size: int) -> float:
        """Compute the probability that an impostor's maximum score is at least the score of one speaker.

        Parameters
        ----------
        utterance : Utterance
        speaker_index : int
            The speaker whose score for `utterance` is tested.
        gallery_size : int
            Number of speakers that the maximum is taken over.
        """
        normalized_scores = self._normalize_and_fuse(self.score_utterance(utterance))
        score = normalized_scores[self._n_pseudo_impostors + speaker_index]
        return float(self.calibration.compute_p_value(score, utterance.seconds, utterance.snr_db, gallery_size))

    def find_confusable_pairs(self, false_match_rate: float) -> list[tuple[int, int, float]]:
        """Find the speakers whose held-out probes match another speaker at `false_match_rate`.

        Returns
        -------
        pairs : list of (speaker_index, other_index, confusion_rate)
            The indices refer to the speakers in the trials. `confusion_rate` is the fraction of the first
            speaker's probes that match the other, and is at least `MIN_CONFUSION_RATE`.
        """
        trials = self.subsystems[0].trials
        first_column = self._n_pseudo_impostors
        scores = np.nan_to_num(self._normalize_trial_scores()[:, first_column:], nan=-np.inf)
        n_speakers = scores.shape[1]
        p_values = self.calibration.compute_p_value(scores.T, trials.seconds, trials.snr_db, n_speakers).T
        pairs = []
        for speaker_index in range(n_speakers):
            is_target = (trials.truth == first_column + speaker_index) & (trials.seconds >= MIN_REJECT_SECONDS)
            match_counts = (p_values[is_target] <= false_match_rate).sum(axis=0)
            trial_counts = np.isfinite(scores[is_target]).sum(axis=0)
            confusion_rates = match_counts / trial_counts.clip(1)
            pairs += [
                (speaker_index, other_index, float(confusion_rates[other_index]))
                for other_index in np.flatnonzero(confusion_rates >= MIN_CONFUSION_RATE).tolist()
                if other_index != speaker_index
            ]
        return pairs

    def needs_secondary_verifier(self, seconds: float) -> bool:
        """Only a network is calibrated reliably on pseudo-impostors, or for an utterance of one or two words."""
        if self.phrase_verifier and len(self.subsystems[0].model.speakers) >= MIN_TEXT_DEPENDENT_COHORT_SIZE:
            return False
        is_network = [subsystem.config.is_network for subsystem in self.subsystems]
        if self._n_pseudo_impostors > 0 and not all(is_network):
            return True
        return seconds < SHORT_UTTERANCE_SECONDS and not any(is_network)

    @property
    def _n_pseudo_impostors(self) -> int:
        return len(self.subsystems[0].pseudo_impostors)

    def _find_network(self) -> Subsystem | None:
        """Return the subsystem that has a model of similar impostors, which guards every engine of the group."""
        subsystems = [*self.subsystems, *(self.secondary_verifier.subsystems if self.secondary_verifier else ())]
        return next((subsystem for subsystem in subsystems if subsystem.config.similar_impostors), None)

    def _get_similar_impostor_std(self, network: Subsystem) -> float:
        """Return it on the scale of the normalized scores. Unless `network` scores alone, the pooled one stands in."""
        assert network.config.similar_impostors
        if list(self.subsystems) != [network]:
            return self.calibration.impostor_tail.std
        return network.config.similar_impostors.std / float(np.sqrt(network.score_normalizer.prior_variance))

    def _get_candidate_scores(self, subsystem: Subsystem, utterance: Utterance, candidates: RankedCandidates) -> Floats:
        """Return the raw scores of `candidates`. Only a subsystem of the secondary verifier has yet to compute them."""
        if subsystem in self.subsystems:
            return candidates.subsystem_scores[self.subsystems.index(subsystem)]
        return subsystem.score_all_speakers(utterance)[len(subsystem.pseudo_impostors) + candidates.speaker_indices]

    def _normalize_trial_scores(self) -> Floats:
        return self._normalize_and_fuse(np.array([subsystem.trials.scores for subsystem in self.subsystems]))

    def _normalize_and_fuse(self, raw_scores: Floats) -> Floats:
        normalized_scores = [
            subsystem.score_normalizer(scores) for subsystem, scores in zip(self.subsystems, raw_scores, strict=True)
        ]
        return np.tensordot(self.weights, normalized_scores, 1)


def _rank_scores(scores: Floats) -> Ints:
    top_indices = np.argpartition(-scores, min(MAX_CANDIDATES, len(scores) - 1))[:MAX_CANDIDATES]
    return top_indices[np.argsort(-scores[top_indices])]
