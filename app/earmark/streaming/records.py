"""Call results, stored in the database so that every replica can read them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from earmark.access.audit import compute_subject_digest
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.streaming import LiveCall, Webhook, WebhookDelivery
from earmark.schemas.messages import WebhookEvent
from earmark.schemas.streaming import CallResult, CallState
from earmark.schemas.supervision import LiveCallList
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, get_required_scope, read_options

CALL_RETENTION = timedelta(hours=24)
CALL_LEASE_DURATION = timedelta(seconds=75)  # renewed every 15 s, so it outlasts `OUTAGE_TIMEOUT_S`
MAX_MATCH_AGE = timedelta(seconds=6)  # without a confirmation from the process that serves the call


def make_speaker_erased_error() -> ApiError:
    return ApiError(ErrorCode.SPEAKER_NOT_FOUND, "The speaker, or a recording of theirs, was erased during the call.")


def build_call_state(state: AppState, session: Session, call: LiveCall) -> CallState:
    result = CallResult(**call.result)
    is_stale = call.state == "live" and (not call.checked_at or get_utc_now() - call.checked_at > MAX_MATCH_AGE)
    if result.decision == "match" and is_stale:  # the phone may have changed hands since
        result.decision, result.reason = "inconclusive", "stale"
    speaker_name = None
    if result.decision == "match" or result.recordings:
        speaker_query = select(Speaker.name).filter_by(id=call.speaker_id).where(build_unexpired_filter())
        speaker_name = session.scalar(speaker_query)
    return CallState(
        **dict(result),
        call_id=call.call_id,
        group=session.get_one(Group, call.group_id).name,
        task=call.task,
        state=call.state,
        speaker=speaker_name,
        claimed_speaker=read_options(state, call).request.speaker,
        created_at=call.created_at,
    )


def require_call(session: Session, group_name: str, call_id: str, *, lock: bool = False) -> LiveCall:
    statement = select(LiveCall).filter_by(group_id=require_group(session, group_name).id, call_id=call_id)
    statement = statement.where((LiveCall.due_at > get_utc_now()) | (LiveCall.state == "live"))
    if call := session.scalar(statement.with_for_update() if lock else statement):
        return call
    raise ApiError(ErrorCode.CALL_NOT_FOUND, f"There is no call {call_id!r} in {group_name!r}, or it has expired.")


def read_call(state: AppState, principal: Principal, group_name: str, call_id: str) -> tuple[CallState, int]:
    """Return the call's state, and the revision of its options that the state reflects."""
    with state.database.read() as session:
        call = require_call(session, group_name, call_id)
        authorize_call_read(principal, group_name, call)
        return build_call_state(state, session, call), call.applied_revision


def authorize_call_read(principal: Principal, group_name: str, call: LiveCall) -> None:
    # A key that follows a verification keeps its access when another key turns the call into an enrollment.
    scope = get_required_scope(call.task)
    principal.require_any_scope((scope, "identify") if call.revision and scope == "enrol" else (scope,), group_name)


def list_live_calls(state: AppState, group_name: str, limit: int) -> LiveCallList:
    with state.database.read() as session:
        statement = select(LiveCall).filter_by(group_id=require_group(session, group_name).id, state="live")
        calls = list(session.scalars(statement.order_by(LiveCall.created_at.desc())))
        calls.sort(key=lambda call: not _has_fraud_signal(CallResult(**call.result)))
        return LiveCallList(calls=[build_call_state(state, session, call) for call in calls[:limit]], total=len(calls))


def _has_fraud_signal(result: CallResult) -> bool:
    return bool(result.replay or result.synthetic or result.voice_changed or "hit" in result.watchlists.values())


def read_call_options(state: AppState, row_id: Id) -> CallOptions | None:
    """Return None if the call was erased."""
    with state.database.read() as session:
        call = session.get(LiveCall, row_id)
        return read_options(state, call) if call else None


def save_call_result(
    state: AppState, row_id: Id, options: CallOptions, result: CallResult, speaker_id: Id | None, checked_at: datetime
) -> None:
    """Store the result that `options` gave, unless a concurrent update has invalidated it."""
    with state.database.write() as session:
        if not (call := _lock_call(session, row_id, speaker_id)):
            raise make_speaker_erased_error()
        if read_options(state, call).get_evaluation_key() == options.get_evaluation_key():
            call.speaker_id = speaker_id or call.speaker_id
            call.applied_revision, call.checked_at = options.revision, checked_at
            _publish_call_result(state, session, call, result)
        elif result.ended_by:
            _publish_call_result(state, session, call, CallResult(**call.result | {"ended_by": result.ended_by}))


def _lock_call(session: Session, row_id: Id, speaker_id: Id | None) -> LiveCall | None:
    """Return None if the call or the speaker was erased."""
    # Lock the speaker before the call, in the same order as erasure, to avoid a deadlock.
    speaker_query = select(Speaker.id).filter_by(id=speaker_id).with_for_update(read=True, key_share=True)
    if speaker_id and not session.scalar(speaker_query):
        return None
    return session.get(LiveCall, row_id, with_for_update=True)


def require_not_erased(state: AppState, row_id: Id, group_name: str, name: str) -> None:
    """Raise if the speaker was erased after the call was registered.

    Erasure deletes the call's row, unless the speaker was first enrolled after registration. The audit log covers that
    case.
    """
    erasure_query = select(AuditEvent.id).filter_by(
        subject=compute_subject_digest(state.cipher, group_name, name), action="erase_speaker"
    )
    with state.database.read() as session:
        call = session.get(LiveCall, row_id)
        if not call or session.scalar(erasure_query.where(AuditEvent.at >= call.created_at).limit(1)):
            raise make_speaker_erased_error()


def abort_call(state: AppState, row_id: Id, cause: str) -> None:
    """End a call that has no final result. A match becomes inconclusive, because the final checks did not run."""
    with state.database.write() as session:
        if (call := session.get(LiveCall, row_id, with_for_update=True)) and call.state == "live":
            decision_override = {"decision": "inconclusive"} if call.result.get("decision") == "match" else {}
            result = CallResult(**call.result | decision_override | {"ended_by": cause})
            _publish_call_result(state, session, call, result)


def _publish_call_result(state: AppState, session: Session, call: LiveCall, result: CallResult) -> None:
    """Store the result and enqueue its webhook in the same transaction, so that a crash cannot lose the webhook."""
    call.result = result.model_dump(mode="json")
    call.state = "ended" if result.ended_by else "live"
    call.due_at = get_utc_now() + (CALL_RETENTION if result.ended_by else CALL_LEASE_DURATION)
    webhook = session.get(Webhook, call.group_id, with_for_update={"read": True, "key_share": True})
    if webhook and not webhook.disabled_at:
        event = "call.ended" if result.ended_by else "call.updated"
        delivery = WebhookDelivery(group_id=call.group_id, live_call_id=call.id, event=event, subject=call.subject)
        delivery.speaker_id, delivery.body = call.speaker_id, encrypt_webhook_body(state, session, call, event)
        session.add(delivery)


def encrypt_webhook_body(state: AppState, session: Session, call: LiveCall, event: str) -> bytes:
    """Return the encrypted body that every attempt of a delivery sends: the call's current state."""
    body = WebhookEvent(type=event, timestamp=get_utc_now(), data=build_call_state(state, session, call))
    return state.cipher.encrypt_value(body.model_dump_json().encode(), call.id)


class ActiveCalls(set[Id]):
    """The row ids of the live calls that this process serves."""


def renew_call_leases(state: AppState) -> None:
    if row_ids := list(state.get_component(ActiveCalls)):
        with state.database.write() as session:
            live_calls = update(LiveCall).where(LiveCall.id.in_(row_ids), LiveCall.state == "live")
            session.execute(live_calls.values(due_at=get_utc_now() + CALL_LEASE_DURATION))
        resume_lost_calls(state, row_ids)


def resume_lost_calls(state: AppState, row_ids: Collection[Id]) -> None:
    """Undo the expiry of calls that this process still serves, because an outage has outlasted their leases."""
    is_lost = (LiveCall.state == "ended") & (LiveCall.result["ended_by"].as_string() == "lost")
    with state.database.read() as session:
        lost_row_ids = session.scalars(select(LiveCall.id).where(LiveCall.id.in_(row_ids), is_lost)).all()
    for row_id in lost_row_ids:
        with state.database.write() as session:
            if call := session.scalar(select(LiveCall).where(LiveCall.id == row_id, is_lost).with_for_update()):
                _publish_call_result(state, session, call, CallResult(**call.result | {"ended_by": None}))


def find_updated_calls(state: AppState, row_ids: Collection[Id]) -> Sequence[Id]:
    """Return those of `row_ids` whose options have an update that is not applied yet."""
    statement = select(LiveCall.id).where(LiveCall.id.in_(row_ids), LiveCall.revision > LiveCall.applied_revision)
    with state.database.engine.connect() as connection:
        return connection.scalars(statement).all()


def confirm_matches(state: AppState, row_ids: Collection[Id], checked_at: datetime) -> None:
    """Record that the results of these calls reflect all audio until `checked_at`."""
    is_listed, is_fresh = LiveCall.id.in_(row_ids), LiveCall.checked_at >= checked_at - MAX_MATCH_AGE
    # Waiting for several row locks could deadlock with an erasure. The next confirmation covers a skipped row.
    unlocked_ids = select(LiveCall.id).where(is_listed, is_fresh).with_for_update(skip_locked=True, key_share=True)
    with state.database.write() as session:
        session.execute(update(LiveCall).where(LiveCall.id.in_(unlocked_ids)).values(checked_at=checked_at))
        stale_rows = session.execute(select(LiveCall.id, LiveCall.speaker_id).where(is_listed, ~is_fresh)).all()
    for row_id, speaker_id in stale_rows:
        _confirm_stale_match(state, row_id, speaker_id, checked_at)


def _confirm_stale_match(state: AppState, row_id: Id, speaker_id: Id | None, checked_at: datetime) -> None:
    """Publish the match again, because the call's latest webhook may have had the reason `stale`."""
    with state.database.write() as session:
        call = _lock_call(session, row_id, speaker_id)
        if call and (call.state, call.speaker_id, call.result.get("decision")) == ("live", speaker_id, "match"):
            call.checked_at = checked_at
            _publish_call_result(state, session, call, CallResult(**call.result))


def expire_calls(state: AppState) -> None:
    is_due = LiveCall.due_at <= get_utc_now()
    with state.database.read() as session:
        if not session.scalar(select(LiveCall.id).where(is_due).limit(1)):
            return
        lost_row_ids = session.scalars(select(LiveCall.id).where(is_due, LiveCall.state == "live")).all()
    for row_id in lost_row_ids:
        abort_call(state, row_id, "lost")
    with state.database.write() as session:
        session.execute(delete(LiveCall).where(is_due, LiveCall.state != "live"))
