"""The check for cloned and generated voices, under each group's policy."""

import math
from collections.abc import Iterable

from earmark.base.metrics import time_stage
from earmark.db.tables.groups import Group
from earmark.groups.service import resolve_synthetic_speech_policy
from earmark.schemas.groups import SyntheticSpeechPolicy
from earmark.schemas.recognition import Answer, Comparison
from earmark.state.app_state import AppState
from earmark_core.features.utterance import Utterance
from earmark_core.synthetic_speech.detector import SCORE_THRESHOLD
from earmark_core.synthetic_speech.features import select_speech

MIN_CONCLUSIVE_SECONDS = 4.0  # of net speech, in a live call that continues


def is_synthetic(state: AppState, utterance: Utterance, threshold: float = SCORE_THRESHOLD) -> bool:
    """Return whether the detector's score exceeds `threshold`. A score of NaN does, so that a fault admits no clone."""
    with time_stage("synthetic"):
        return not state.synthetic_detector(select_speech(utterance)) <= threshold


def check_comparison(state: AppState, comparison: Comparison, utterances: Iterable[Utterance]) -> Comparison:
    """Return `comparison` with `synthetic` set. It has no group, so the deployment's policy applies."""
    if (policy := resolve_synthetic_speech_policy(state, None)) == "off":
        return comparison
    is_detected = any(is_synthetic(state, utterance) for utterance in utterances)
    overrides: dict[str, object] = {"synthetic": is_detected}
    if is_detected and policy == "refuse" and not comparison.several_voices:
        overrides |= {"decision": "unknown", "reason": "synthetic_speech"}
    return comparison.model_copy(update=overrides)


class SyntheticSpeechCheck:
    """The checks of one upload, or of one claim in a live call.

    Each check is a chance of a false alarm, so a live call is scored only when the score can change its result.
    """

    def __init__(self, state: AppState) -> None:
        self._state = state
        self._is_match_withheld = self._has_conclusive_detection = False
        self._n_later_checks = 0

    def check_decision[ResultT: Answer](
        self, group: Group, result: ResultT, utterance: Utterance, *, can_reject: bool, is_decided: bool
    ) -> ResultT:
        """Return `result` with `synthetic` set and the group's policy applied. `utterance` is all speech so far.

        Unless `can_reject`, more speech will follow. A detection on less than `MIN_CONCLUSIVE_SECONDS` then withholds
        every match until there is that much, so that a clone gains nothing from repeated tests.
        """
        policy = self._get_policy(group)
        if policy == "off" or result.reason == "synthetic_speech":
            return result
        is_conclusive = can_reject or utterance.seconds >= MIN_CONCLUSIVE_SECONDS
        if not can_reject and (result.decision == "inconclusive" or (is_decided and not is_conclusive)):
            return result
        if is_conclusive:
            self._has_conclusive_detection = self._has_conclusive_detection or is_synthetic(self._state, utterance)
            return _apply_detection(policy, result, is_detected=self._has_conclusive_detection)
        if policy == "flag":
            return _apply_detection(policy, result, is_detected=is_synthetic(self._state, utterance))
        self._is_match_withheld = self._is_match_withheld or is_synthetic(self._state, utterance)
        if self._is_match_withheld:
            return result.model_copy(update={"decision": "inconclusive", "reason": "more_speech", "speaker": None})
        return result.model_copy(update={"synthetic": False})

    def check_later_speech[ResultT: Answer](self, group: Group, result: ResultT, utterance: Utterance) -> ResultT:
        """Check the latest part of a matched call. The k-th such check needs k + 1 times the odds of a decision's."""
        if (policy := self._get_policy(group)) == "off" or result.synthetic:
            return result
        self._n_later_checks += 1
        threshold = SCORE_THRESHOLD + math.log(1 + self._n_later_checks)
        self._has_conclusive_detection = is_synthetic(self._state, utterance, threshold)
        return _apply_detection(policy, result, is_detected=self._has_conclusive_detection)

    def _get_policy(self, group: Group) -> SyntheticSpeechPolicy:
        return resolve_synthetic_speech_policy(self._state, group.settings.get("synthetic_speech"))


def _apply_detection[ResultT: Answer](policy: SyntheticSpeechPolicy, result: ResultT, *, is_detected: bool) -> ResultT:
    """Refuse whether or not the voice matched, because the reason would otherwise reveal how good a clone is.

    A result that compared no voice, or that an earlier check has refused, keeps its reason.
    """
    overrides: dict[str, object] = {"synthetic": is_detected}
    keeps_reason = not result.candidates or result.several_voices or result.reason == "replay"
    if is_detected and policy == "refuse" and not keeps_reason:
        overrides |= {"decision": "unknown", "reason": "synthetic_speech", "speaker": None}
    return result.model_copy(update=overrides)
