"""The one sequence of checks around a recognition decision, for uploads, batches and streams.

    authorize -> (decode, detect speech, embed, score, normalize, calibrate, decide)
              -> voices -> synthetic speech -> replay -> throttle -> watchlists -> record -> update voiceprint -> redact

An upload makes one decision. A stream makes several, and so repeats the steps that follow the decision.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from sqlalchemy import select

from earmark.access.keys import refresh_principal
from earmark.access.principals import Principal
from earmark.access.throttle import check_throttle, record_verification_attempt, reset_throttle
from earmark.base.ids import Id
from earmark.base.metrics import FRAUD_DETECTIONS, record_decision_metrics
from earmark.db.queries import build_unexpired_filter
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.fraud.failed_calls import FailedCallRecorder
from earmark.fraud.replay import apply_replay_policy, detect_replay, is_replay
from earmark.fraud.synthetic_speech import SyntheticSpeechCheck
from earmark.fraud.watchlists import check_watchlists, merge_watchlist_results
from earmark.groups.records import record_decision
from earmark.pipeline.permissions import authorize_request, redact_result
from earmark.pipeline.voiceprint_updates import VerifiedSpeech, update_voiceprint
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.selection import get_snapshot_for_speaker
from earmark.recognition.several_voices import build_voice_fields, withdraw_speaker
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.recognition import Answer, RecognitionQuery, Watched
from earmark.state.app_state import AppState
from earmark_core.decision.screening import ScreeningTest
from earmark_core.diarization.voice_analysis import analyze_voices
from earmark_core.features.utterance import Utterance

type Operation = Literal["identify", "verify", "fuse", "stream"]


class Attempt(Enum):
    """How a decision counts toward the claimed speaker's throttle."""

    NEW = auto()  # counts as a failure unless it matches, so that a hang-up gains no extra attempt
    CONTINUED = auto()  # more speech of an attempt that is counted already; a match clears the failures
    DECIDED = auto()  # more speech after the final decision


@dataclass(frozen=True)
class RecognitionRequest:
    principal: Principal
    group_name: str
    query: RecognitionQuery
    operation: Operation
    claimed_speaker: str | None = None
    has_claim: bool = False  # in a live call, even if the claim has no model, so that `claimed_speaker` is None


class RecognitionPipeline:
    """The checks of one request. Constructing it authorizes the request, so no later step runs without that."""

    def __init__(self, state: AppState, request: RecognitionRequest) -> None:
        authorize_request(state, request.principal, request.group_name, request.query, request.claimed_speaker)
        self._state, self.request = state, request
        self._watchlist_results: dict[str, tuple[Watched, Id | None]] = {}
        self._recorded_result: Answer | None = None
        self._verified_speech: VerifiedSpeech | None = None
        self._failed_calls = FailedCallRecorder(state)
        self._synthetic_check = SyntheticSpeechCheck(state)

    def change_request(self, query: RecognitionQuery, claimed_speaker: str | None, *, has_claim: bool = False) -> None:
        """Start the next decision of a live call, whose options were authorized when they were stored.

        The watchlist results are kept, because they hold for the whole call.
        """
        self._failed_calls.change_claim()
        self.request = replace(self.request, query=query, claimed_speaker=claimed_speaker, has_claim=has_claim)
        self._recorded_result = self._verified_speech = None
        self._synthetic_check = SyntheticSpeechCheck(self._state)

    def raise_if_throttled(self) -> None:
        if self.request.claimed_speaker is not None:
            check_throttle(self._state, self.request.group_name, self.request.claimed_speaker)

    def get_watchlist_statuses(self) -> dict[str, str]:
        return {name: result.status for name, (result, _) in self._watchlist_results.items()}

    def load_models(self) -> tuple[Group, ModelSnapshot, int | None]:
        """Return the group, its models, and the claimed speaker's index in them."""
        if self.request.claimed_speaker is None:
            return *get_current_snapshot(self._state, self.request.group_name), None
        return get_snapshot_for_speaker(self._state, self.request.group_name, self.request.claimed_speaker)

    def check_voices[ResultT: Answer](
        self, snapshot: ModelSnapshot, result: ResultT, utterance: Utterance, claimed_index: int | None
    ) -> tuple[ResultT, Sequence[Utterance]]:
        """Withdraw `result` if `utterance` has several voices. Also return the speech of each, if it was separated."""
        recognizer = snapshot.embedding_recognizer
        speaker_index = snapshot.speaker_indices[result.candidates[0].speaker]
        analysis = analyze_voices(utterance, recognizer, speaker_index)
        if analysis.has_several_voices:
            voice_fields = build_voice_fields(
                analysis, recognizer, result.false_match_rate, claimed_index, is_match=result.decision == "match"
            )
            result = withdraw_speaker(result, voice_fields)
        return result, analysis.voices

    def run_fraud_checks[ResultT: Answer](
        self,
        group: Group,
        result: ResultT,
        utterance: Utterance,
        speaker_id: Id | None,
        screening_tests: Sequence[ScreeningTest],
        *,
        call_id: bytes | None = None,
        attempt: Attempt = Attempt.NEW,
        can_reject: bool = True,
    ) -> ResultT:
        """Check for synthetic speech and a replay, count the attempt and check the watchlists.

        `speaker_id` is the speaker whose audio a replay would repeat. Checks that share a `call_id` belong to one
        call, which is not a replay of itself. `can_reject` is false if a live call will be tested on more speech.
        The returned result reflects the first two checks; `finalize_result` applies the watchlists.
        """
        result = self._synthetic_check.check_decision(
            group, result, utterance, can_reject=can_reject, is_decided=attempt is Attempt.DECIDED
        )
        if not self.request.query.evaluation:
            if speaker_id and not result.replay:
                result = self._check_replay(group, result, utterance, speaker_id, call_id)
            self._count_attempt(attempt, is_match=result.decision == "match")
            if speaker_id and self.request.claimed_speaker is not None:
                self._failed_calls.set_speech(group, speaker_id, utterance, self.request.query.reference)
            if speaker_id and self.request.claimed_speaker is not None and not self.request.query.leave_out:
                self._verified_speech = VerifiedSpeech(group, speaker_id, utterance, call_id)
        self.screen_speech(group, screening_tests)
        return result

    def screen_speech(self, group: Group, screening_tests: Sequence[ScreeningTest]) -> None:
        """Check the watchlists. A hit holds for the rest of the call, and a scan changes a status only to a hit."""
        if not screening_tests:
            return
        is_scan = all(test.is_scan for test in screening_tests)
        for watchlist_result, listed_speaker_id in check_watchlists(self._state, group, screening_tests):
            previous = self._watchlist_results.get(watchlist_result.watchlist)
            if not previous or (previous[0].status != "hit" and (watchlist_result.status == "hit" or not is_scan)):
                self._watchlist_results[watchlist_result.watchlist] = watchlist_result, listed_speaker_id

    def check_later_replay[ResultT: Answer](
        self, group: Group, result: ResultT, utterance: Utterance, speaker_id: Id, call_id: bytes
    ) -> ResultT:
        """Check the latest part of a matched live call for a replay and for synthetic speech. Store no fingerprint."""
        replay_detected = is_replay(self._state, speaker_id, utterance, call_id, result.speech_seconds)
        result = self._synthetic_check.check_later_speech(group, result, utterance)
        return self._apply_replay_result(group, result, replay_detected) if replay_detected else result

    def finalize_result[ResultT: Answer](
        self, result: ResultT, *, is_final: bool = True, persist: Callable[[ResultT], None] | None = None
    ) -> ResultT:
        """Apply the watchlist results, record the decision if it changed, and redact it for the key.

        `persist` receives the result before it is recorded, and may raise to withhold it.
        """
        request = self.request
        principal = request.principal
        if request.operation == "stream":
            principal = refresh_principal(self._state, principal)
        watchlist_results = [self._redact_erased_speaker(*entry) for entry in self._watchlist_results.values()]
        result = merge_watchlist_results(result, watchlist_results, is_live=request.operation == "stream")
        recorded = self._recorded_result
        has_changed = not recorded or _summarize_result(recorded) != _summarize_result(result)
        if recorded:
            result = result.model_copy(update={"id": uuid.uuid4() if has_changed else recorded.id})
        if persist:
            persist(result)
        if has_changed:
            record_decision(
                self._state,
                principal,
                request.group_name,
                result,
                operation=request.operation,
                reference=request.query.reference,
                claimed_speaker=request.claimed_speaker,
                has_claim=request.has_claim,
                previous_id=recorded.id if recorded else None,
            )
            self._recorded_result = result
        self._failed_calls.record_result(result, is_final=is_final)
        if is_final and result.candidates:
            best_score = result.candidates[0].score
            record_decision_metrics(
                request.operation, result.engine, result.decision, best_score, result.speech_seconds
            )
        if is_final:
            _count_detections(request.operation, result)
        if is_final and self._verified_speech and not result.synthetic:
            update_voiceprint(self._state, principal, self._verified_speech, result, request.query.reference)
        return redact_result(principal, result)

    def extend_fingerprint(
        self, group: Group, match: Answer, utterance: Utterance, speaker_id: Id, call_id: bytes
    ) -> None:
        """Replace the stored fingerprint of a verified call with that of `utterance`, which is more of the call."""
        self._check_replay(group, match, utterance, speaker_id, call_id)

    def _check_replay[ResultT: Answer](
        self, group: Group, result: ResultT, utterance: Utterance, speaker_id: Id, call_id: bytes | None
    ) -> ResultT:
        """Only a verified match stores a fingerprint."""
        is_verified = self.request.claimed_speaker is not None and result.decision == "match"
        is_live = self.request.operation == "stream"
        replay_detected = detect_replay(
            self._state, group, speaker_id, utterance, call_id, is_verified=is_verified, is_live=is_live
        )
        return self._apply_replay_result(group, result, replay_detected)

    def _apply_replay_result[ResultT: Answer](self, group: Group, result: ResultT, replay_detected: bool) -> ResultT:
        """Only verification rejects a replay. Identification reports it."""
        if self.request.claimed_speaker is None:
            return result.model_copy(update={"replay": replay_detected})
        return apply_replay_policy(group, result, replay_detected=replay_detected)

    def _count_attempt(self, attempt: Attempt, *, is_match: bool) -> None:
        group_name, claimed_speaker = self.request.group_name, self.request.claimed_speaker
        if claimed_speaker is None:
            return
        if attempt is Attempt.NEW:
            record_verification_attempt(self._state, group_name, claimed_speaker, failed=not is_match)
        elif attempt is Attempt.CONTINUED and is_match:
            reset_throttle(self._state, group_name, claimed_speaker)

    def _redact_erased_speaker(self, watchlist_result: Watched, speaker_id: Id | None) -> Watched:
        if speaker_id:
            with self._state.database.read() as session:
                if not session.scalar(select(Speaker.id).filter_by(id=speaker_id).where(build_unexpired_filter())):
                    return watchlist_result.model_copy(update={"speaker": None})
        return watchlist_result


def _count_detections(operation: Operation, result: Answer) -> None:
    is_hit = any(entry.status == "hit" for entry in result.watchlists)
    for check, is_detected in {
        "replay": result.replay,
        "synthetic_speech": result.synthetic,
        "watchlist": is_hit,
    }.items():
        if is_detected:
            FRAUD_DETECTIONS.labels(operation, check).inc()


def _summarize_result(result: Answer) -> tuple[object, ...]:
    """The fields whose change warrants a new decision record."""
    statuses = {entry.watchlist: entry.status for entry in result.watchlists}
    return result.decision, result.reason, result.replay, result.synthetic, statuses
