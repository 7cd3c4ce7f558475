"""The identity of a live call, and its options, which are stored so that any replica can change them."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict
from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.audit import compute_subject_digest
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_speaker
from earmark.db.tables.speakers import Recording
from earmark.db.tables.streaming import LiveCall
from earmark.pipeline.permissions import authorize_request
from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.access import Scope
from earmark.schemas.streaming import CallRequest, Task
from earmark.state.app_state import AppState
from earmark.training.opt_outs import is_opted_out, raise_if_opted_out


@dataclass(frozen=True, eq=False)
class CallSession:
    """What does not change during a call. With `uses_token`, `principal` is the key that registered the call."""

    row_id: Id
    group: str
    principal: Principal
    uses_token: bool = False


class CallOptions(BaseModel):
    model_config = ConfigDict(frozen=True)

    request: CallRequest
    task: Task  # also `enrol` if a claimed speaker who is not enrolled has consented
    enroller: Principal | None = None  # who authorized the enrollment or the terms; by default the call's principal
    revision: int = 0  # the number of updates
    claim_count: int = 0  # the number of updates that set `speaker` or `task`, even to the same value

    def get_evaluation_key(self) -> tuple[object, ...]:
        """Return the options whose change invalidates the call's result."""
        request = self.request
        recognition_options = () if self.task == "enrol" else (request.engine, request.false_match_rate)
        return self.task, request.speaker, *recognition_options


def get_required_scope(task: str) -> Scope:
    return "enrol" if task == "enrol" else "identify"


def is_enrolled(session: Session, group_name: str, speaker_name: str) -> bool:
    """A speaker whose recordings are all held is not enrolled."""
    if not (speaker := find_speaker(session, group_name, speaker_name)):
        return False
    return session.scalar(select(Recording.id).filter_by(speaker_id=speaker.id, held=False).limit(1)) is not None


def resolve_task(state: AppState, session: Session, group_name: str, request: CallRequest) -> Task:
    """Consent never adds speech to an existing speaker, because the caller may be an impostor."""
    if request.speaker and request.consent and not is_enrolled(session, group_name, request.speaker):
        return request.effective_task if is_opted_out(state, session, group_name, request.speaker) else "enrol"
    return request.effective_task


def authorize_call(
    state: AppState, principal: Principal, group_name: str, task: Task, changes: CallRequest, *, reject_throttled: bool
) -> None:
    """Raise `ApiError` unless `principal` may run `task` and set the options in `changes`.

    Without `reject_throttled`, a throttled claim is accepted, and its evaluation has the reason `speaker_throttled`.
    """
    principal.require_scope(get_required_scope(task), group_name)
    if changes.get_terms():
        principal.require_scope("enrol", group_name)
    if changes.expires_at and changes.expires_at <= get_utc_now():
        detail = f"`expires_at` is in the past: {changes.expires_at:%Y-%m-%d %H:%M:%S} UTC."
        raise ApiError(ErrorCode.ALREADY_EXPIRED, detail)
    if task == "enrol" and changes.speaker:
        with state.database.read() as session:
            raise_if_opted_out(state, session, group_name, changes.speaker)
    try:
        claimed_speaker = changes.speaker if task == "verify" and reject_throttled else None
        authorize_request(state, principal, group_name, changes.to_engine_query(), claimed_speaker)
    except ApiError as error:
        if error.code != ErrorCode.SPEAKER_NOT_FOUND:  # the call continues, with the reason `not_enrolled`
            raise


def validate_engine(state: AppState, group_name: str, engine: str | None) -> None:
    """Raise `ApiError` if `engine` is set, and the group has no trained models for it."""
    if engine:
        get_current_snapshot(state, group_name)[1].get_recognizer(engine)


def read_options(state: AppState, call: LiveCall) -> CallOptions:
    if call.options is None:  # a row that 0.1.0 wrote
        request = CallRequest(**call.request | {"call_id": call.call_id})
        return CallOptions(request=request, task=call.task)
    return CallOptions.model_validate_json(state.cipher.decrypt_value(call.options, call.id))


def write_options(state: AppState, call: LiveCall, group_name: str, options: CallOptions) -> None:
    speaker_name = options.request.speaker
    call.options = state.cipher.encrypt_value(options.model_dump_json().encode(), call.id)
    call.subject = compute_subject_digest(state.cipher, group_name, speaker_name) if speaker_name else None
    call.task, call.revision, call.request = options.task, options.revision, {}
