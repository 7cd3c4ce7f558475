"""Runs the pipeline once on an uploaded recording."""

from collections.abc import Callable

from fastapi import UploadFile

from earmark.audio.upload import read_waveforms
from earmark.db.tables.groups import Group
from earmark.diarization.agents import exclude_agent_speech
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.recognition.results import build_result, resolve_false_match_rate
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.recognition import Answer, EngineQuery
from earmark.state.app_state import AppState
from earmark_core.decision.early_stopping import decide_with_early_stopping
from earmark_core.decision.screening import plan_upload_screening
from earmark_core.features.utterance import Utterance

# The last argument is the claimed speaker's index.
type DecisionFunction[ResultT] = Callable[[Group, ModelSnapshot, Utterance, int | None], ResultT]


def recognize_upload[ResultT: Answer](
    state: AppState,
    request: RecognitionRequest,
    upload: UploadFile,
    decide: DecisionFunction[ResultT],
    idempotency_key: str | None = None,
) -> ResultT:
    pipeline = RecognitionPipeline(state, request)
    utterance = read_waveforms([upload], request.query)[0].get_utterance()
    group, snapshot, claimed_index = pipeline.load_models()
    utterance = exclude_agent_speech(state, request.principal, request.group_name, utterance, request.query.leave_out)
    result = decide(group, snapshot, utterance, claimed_index)
    result, voices = pipeline.check_voices(snapshot, result, utterance, claimed_index)
    screening_tests = plan_upload_screening(utterance, voices) if group.settings.get("watchlists") else []
    speaker_id = None if claimed_index is None else snapshot.ids[claimed_index]
    # Only the same audio under the same idempotency key is a retry.
    call_id = idempotency_key.encode() + utterance.samples.tobytes() if idempotency_key else None
    result = pipeline.run_fraud_checks(group, result, utterance, speaker_id, screening_tests, call_id=call_id)
    return pipeline.finalize_result(result)


def decide_with_engine(
    query: EngineQuery, group: Group, snapshot: ModelSnapshot, utterance: Utterance, claimed_index: int | None
) -> Answer:
    """With `query` bound, the `DecisionFunction` of identification and verification."""
    engine, recognizer = snapshot.get_recognizer(query.engine)
    false_match_rate = resolve_false_match_rate(group, query)
    recognition = decide_with_early_stopping(recognizer, utterance, false_match_rate, claimed_index)
    return build_result(group, snapshot, engine, recognition, utterance, query)
