"""The decision rule: a pure function from calibrated scores to a decision."""

from dataclasses import dataclass
from typing import Literal

from earmark_core.arrays import Floats

# Plain aliases, because Pydantic would publish a `type` alias as a named OpenAPI schema.
Decision = Literal["match", "unknown", "inconclusive"]
Reason = Literal["more_speech", "close_speakers", "wrong_phrase", "no_majority"]

MIN_REJECT_SECONDS = 1.0  # less net speech is not rejected on its score
INCONCLUSIVE_RATE_FACTOR = 3.0  # a p-value up to this multiple of the false match rate is borderline
MIN_POSTERIOR_RATIO = 3.0  # of the top candidate to any other


@dataclass(frozen=True)
class CalibratedScores:
    """The output of calibration for one utterance.

    Attributes
    ----------
    p_value : float
        Probability that an impostor's maximum score over the gallery is at least the top candidate's score.
    posteriors : ndarray of shape (n_candidates,)
        Probability that each candidate is the speaker, top candidate first.
    """

    p_value: float
    posteriors: Floats


def apply_decision_rule(
    calibrated_scores: CalibratedScores,
    false_match_rate: float,
    speech_seconds: float,
    *,
    can_use_more_speech: bool = True,
    is_wrong_phrase: bool = False,
    fusion_abstains: bool = False,
) -> tuple[Decision, Reason | None]:
    """Decide whether the top candidate is the speaker.

    Parameters
    ----------
    calibrated_scores : CalibratedScores
    false_match_rate : float
        The largest p-value that is a match.
    speech_seconds : float
        Net speech duration of the utterance.
    can_use_more_speech : bool
        Whether a longer utterance would be scored. If not, a borderline p-value is a rejection.
    is_wrong_phrase : bool
        Whether the phrase verifier rejected the utterance for the top candidate.
    fusion_abstains : bool
        Whether the fusion rule found no majority.

    Returns
    -------
    decision : Decision
    reason : Reason or None
        None for a match, and for a rejection on the p-value.
    """
    p_value, posteriors = calibrated_scores.p_value, calibrated_scores.posteriors
    if is_wrong_phrase:
        return "unknown", "wrong_phrase"
    if p_value > false_match_rate:
        is_borderline = speech_seconds < MIN_REJECT_SECONDS or p_value <= INCONCLUSIVE_RATE_FACTOR * false_match_rate
        return ("inconclusive", "more_speech") if is_borderline and can_use_more_speech else ("unknown", None)
    if fusion_abstains:
        return "inconclusive", "no_majority"
    if posteriors[0] < MIN_POSTERIOR_RATIO * posteriors[1:].max(initial=0):
        return "inconclusive", "close_speakers"
    return "match", None
