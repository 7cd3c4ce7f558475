"""One evaluation of a live call: the verification of one claim, or one identification, with an upload's checks."""

from typing import Any

from earmark.base.errors import ErrorCode, TooManyRequestsError
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.pipeline.checks import Attempt, RecognitionPipeline
from earmark.recognition.results import build_result, get_model_digest, resolve_false_match_rate
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.recognition import Answer, EngineQuery
from earmark.streaming.group_models import GroupModels
from earmark_core.decision.sequential import (
    AlphaBudget,
    InterimTest,
    TextDependentSchedule,
    TextIndependentSchedule,
)
from earmark_core.decision.speaker_change import SpeakerChangeDetector
from earmark_core.features.utterance import RATE_HZ, Utterance

MAX_FINGERPRINT_SAMPLES = 120 * RATE_HZ  # per verified call, for replay detection
REPLAY_CHECK_WINDOWS = 5  # per check, since each check reads all of the speaker's fingerprints


class Evaluation:
    """Its methods block. Those that use the database change no state if it fails, so they can be repeated.

    If `models` has no snapshot, the evaluation scores nothing, and its schedule only times the watchlist checks.
    """

    def __init__(
        self, pipeline: RecognitionPipeline, query: EngineQuery, row_id: Id, models: GroupModels, budget: AlphaBudget
    ) -> None:
        self._pipeline, self.query, self._call_id, self._budget = pipeline, query, row_id.bytes, budget
        self._claimed_speaker = pipeline.request.claimed_speaker
        self._is_text_dependent = models.group.settings["mode"] == "passphrase"
        self.schedule = TextDependentSchedule() if self._is_text_dependent else TextIndependentSchedule()
        self.blocking_reason = models.reason
        self.speaker_id: Id | None = None  # the claimed or the matched speaker
        if models.snapshot and self._claimed_speaker:
            self.speaker_id = models.snapshot.ids[models.snapshot.speaker_indices[self._claimed_speaker]]
        self.result = self._build_initial_result(models)  # before the watchlists are applied
        self.is_decided = self.voice_changed = self._is_overloaded = False
        self.schedule_fraction = 0.0  # the sum of the fractions of the schedule's tests so far
        self.matched_utterances: list[Utterance] = []
        self._match_result: Answer | None = None
        self._change_detector: SpeakerChangeDetector | None = None
        self._replay_check_windows: list[Utterance] = []
        self._tested_seconds = self._window_seconds = 0.0
        if models.snapshot:
            budget.start_evaluation()

    @property
    def is_match(self) -> bool:
        return self.result.decision == "match"

    def set_blocking_reason(self, reason: str | None) -> None:
        self.blocking_reason = reason
        self._update_result(reason=reason)

    def set_overloaded(self, *, is_overloaded: bool, has_hung_up: bool) -> None:
        self._is_overloaded = is_overloaded
        if isinstance(self.schedule, TextIndependentSchedule):
            # The fraud checks of a later test can withdraw a match, so a matched call keeps its tests.
            needs_decision = not has_hung_up and (self.is_match or not self.is_decided)
            self.schedule.set_overloaded(is_overloaded=is_overloaded, needs_decision=needs_decision)

    def poll_test(self, *, ended: bool) -> InterimTest | None:
        """Return the next test, if one is due, with its fraction of the call's rate."""
        if not (ended or self.schedule.is_due) or not (test := self.schedule.poll_interim_test(ended=ended)):
            return None
        self.schedule_fraction = min(1.0, self.schedule_fraction + test.alpha_fraction)
        if self.is_decided and self._is_text_dependent:
            return None
        return test if self.is_decided or self.blocking_reason else self._budget.spend_fraction(test, ended=ended)

    def run_test(self, models: GroupModels, test: InterimTest) -> None:
        utterance, snapshot, speaker_id = test.speech, models.snapshot, self.speaker_id
        result = self.result.model_copy(update={"speech_seconds": max(self.result.speech_seconds, utterance.seconds)})
        attempt = Attempt.DECIDED  # the replay check benefits from more speech, even after an early decision
        try:
            if snapshot and not self.is_decided:
                attempt = Attempt.NEW if test.is_new_attempt else Attempt.CONTINUED
                if test.is_new_attempt:  # a withheld match would store a fingerprint, which a replay check reveals
                    self._pipeline.raise_if_throttled()
                result = self._decide_identity(models.group, snapshot, test)
                if result.speaker:
                    speaker_id = snapshot.ids[snapshot.speaker_indices[result.speaker]]
            voice_changed = result.reason == "voice_changed"
            result = self._pipeline.run_fraud_checks(
                models.group,
                result,
                utterance,
                None if self._can_postpone_checks(result, test) else speaker_id,  # None skips the replay check
                [],
                call_id=self._call_id,
                attempt=attempt,
                can_reject=test.can_reject or not test.can_use_more_speech,
            )
        except TooManyRequestsError:
            self._update_result(reason=ErrorCode.SPEAKER_THROTTLED.value, decision="inconclusive", candidates=[])
            self.is_decided, self._window_seconds = True, utterance.seconds
            return
        self.result, self.speaker_id, self._tested_seconds = result, speaker_id, utterance.seconds
        self.voice_changed |= voice_changed
        if self._is_overloaded:
            self._replay_check_windows = []  # the checks of this test have covered their speech
        if not self.is_match:
            self._change_detector = None
        elif attempt is not Attempt.DECIDED and self.is_match:
            self._match_result, self.matched_utterances = result, [utterance]
            self._change_detector = SpeakerChangeDetector(utterance, is_text_dependent=self._is_text_dependent)
        if not self.is_decided and (result.decision != "inconclusive" or not test.can_use_more_speech):
            self.is_decided, self._window_seconds = True, utterance.seconds

    def process_window(self, models: GroupModels, window: Utterance) -> int:
        """Withdraw a match if the speaker changed, and return the number of windows since the change, or 0.

        `window` follows the decision.
        """
        n_new_speaker_windows = 0
        if self._change_detector and models.snapshot:
            assert self.result.speaker
            speaker_index = models.snapshot.speaker_indices[self.result.speaker]
            recognizer = models.snapshot.embedding_recognizer
            n_new_speaker_windows = self._change_detector.add_window(
                window, recognizer, speaker_index, is_overloaded=self._is_overloaded
            )
        self._window_seconds += window.seconds
        self._update_result(speech_seconds=round(max(self.result.speech_seconds, self._window_seconds), 2))
        if n_new_speaker_windows:
            self._update_result(
                decision="unknown", reason="voice_changed", speaker=None, candidates=[], several_voices=True
            )
            self._change_detector, self.voice_changed = None, True
        elif self._change_detector:
            if not self.result.replay:  # otherwise no further check would release the windows
                self._replay_check_windows.append(window)
            n_matched_samples = sum(len(utterance.samples) for utterance in self.matched_utterances)
            if self._claimed_speaker and n_matched_samples < MAX_FINGERPRINT_SAMPLES:
                self.matched_utterances.append(window)
        return n_new_speaker_windows

    def is_replay_check_due(self, *, ended: bool) -> bool:
        has_enough_windows = len(self._replay_check_windows) >= (1 if ended else REPLAY_CHECK_WINDOWS)
        return has_enough_windows and self.is_match and not self.result.replay

    def check_windows_for_replay(self, group: Group) -> None:
        assert self.speaker_id
        speech = Utterance.concatenate(self._replay_check_windows)
        self.result = self._pipeline.check_later_replay(group, self.result, speech, self.speaker_id, self._call_id)
        self._replay_check_windows = []
        if not self.is_match:
            self._change_detector = None

    def extend_fingerprint(self, group: Group, verified_speech: list[Utterance]) -> None:
        """Extend a verified call's stored fingerprint, which so far covers only the latest interim test's audio."""
        if not (self._claimed_speaker and self._match_result and self.speaker_id) or self.result.replay:
            return
        if (utterance := Utterance.concatenate(verified_speech)).seconds > self._tested_seconds:
            self._pipeline.extend_fingerprint(group, self._match_result, utterance, self.speaker_id, self._call_id)

    def _update_result(self, **fields: Any) -> None:
        self.result = self.result.model_copy(update=fields)

    def _can_postpone_checks(self, result: Answer, test: InterimTest) -> bool:
        """Return whether overload leaves the checks for a replay and a second voice to a later test on this speech."""
        has_later_test = test.can_use_more_speech and not (test.can_reject or self._is_text_dependent)
        return self._is_overloaded and has_later_test and result.decision == "inconclusive"

    def _decide_identity(self, group: Group, snapshot: ModelSnapshot, test: InterimTest) -> Answer:
        engine, recognizer = snapshot.get_recognizer(self.query.engine)
        claimed_index = None if self._claimed_speaker is None else snapshot.speaker_indices[self._claimed_speaker]
        recognition = test.decide_identity(recognizer, resolve_false_match_rate(group, self.query), claimed_index)
        result = build_result(group, snapshot, engine, recognition, test.speech, self.query)
        if self._is_text_dependent or self._can_postpone_checks(result, test):
            return result
        return self._pipeline.check_voices(snapshot, result, test.speech, claimed_index)[0]

    def _build_initial_result(self, models: GroupModels) -> Answer:
        group, snapshot = models.group, models.snapshot
        engine, model_digest, lowest_supported_rate = self.query.engine or group.settings["engine"], "", 1.0
        if snapshot:
            engine, recognizer = snapshot.get_recognizer(self.query.engine)
            model_digest, gallery_size = get_model_digest(snapshot), 1 if self.speaker_id else len(snapshot.names)
            lowest_supported_rate = recognizer.calibration.get_min_supported_rate(gallery_size)
        return Answer(
            decision="inconclusive",
            reason="more_speech",
            speaker=None,
            candidates=[],
            engine=engine,
            model=model_digest,
            revision=group.trained_revision,
            speech_seconds=0,
            false_match_rate=resolve_false_match_rate(group, self.query),
            lowest_supported_rate=lowest_supported_rate,
        ).model_copy(update={"reason": models.reason or "more_speech"})
