"""The state that all tasks of one live call share."""

from dataclasses import dataclass
from datetime import datetime

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.groups.service import read_group
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.schemas.recognition import EngineQuery
from earmark.schemas.streaming import CallResult
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, CallSession
from earmark.streaming.records import save_call_result
from earmark.streaming.retry import StepRunner
from earmark.streaming.scoring_queue import ScoringQueue
from earmark_core.decision.speech_history import SpeechHistory
from earmark_core.features.utterance import SourceDefects


@dataclass(frozen=True)
class StreamPosition:
    """How far the call's audio has been decoded."""

    audio_seconds: float
    defects: SourceDefects
    received_at: datetime
    ended_by: str | None = None


class CallContext:
    """`run` and `run_scoring` execute a blocking step in a thread, and repeat it during a database outage."""

    def __init__(self, state: AppState, call_session: CallSession, options: CallOptions) -> None:
        self.state, self.call_session, self.options = state, call_session, options
        self.step_runner = StepRunner(state.executor, state.get_component(ScoringQueue))
        self.run, self.run_scoring = self.step_runner.run_step, self.step_runner.run_scoring_step
        # The options were authorized when they were stored, possibly for another key than the call's.
        request = RecognitionRequest(call_session.principal, call_session.group, EngineQuery(), "stream")
        self.pipeline = RecognitionPipeline(state, request)
        self.history = SpeechHistory()
        self._saved_fields: object = None

    async def read_group(self) -> Group:
        return await self.run(read_group, self.state, self.call_session.group)

    def save_result(self, result: CallResult, speaker_id: Id | None, position: StreamPosition) -> None:
        """Store `result`, unless its significant fields are those of the stored one. It blocks."""
        result.watchlists = self.pipeline.get_watchlist_statuses()
        if (fields := (self.options.revision, speaker_id, result.get_significant_fields())) != self._saved_fields:
            row_id = self.call_session.row_id
            save_call_result(self.state, row_id, self.options, result, speaker_id, position.received_at)
            self._saved_fields = fields
