"""Opens calls, either directly for an authenticated peer or by redeeming the token of a registered call."""

import uuid
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from earmark.access.keys import get_principal
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_speaker, require_group
from earmark.db.tables.groups import Group
from earmark.db.tables.streaming import LiveCall
from earmark.groups.service import lock_or_create_group
from earmark.schemas.streaming import CallRequest, Registered
from earmark.state.app_state import AppState
from earmark.streaming.handler import CallHandler
from earmark.streaming.options import (
    CallOptions,
    CallSession,
    authorize_call,
    read_options,
    resolve_task,
    validate_engine,
    write_options,
)
from earmark.streaming.records import CALL_LEASE_DURATION, abort_call, require_call

TOKEN_TTL = timedelta(minutes=5)


def open_call_handler(
    state: AppState, principal: Principal, group_name: str, request: CallRequest, *, reject_throttled: bool = False
) -> CallHandler:
    call_session = CallSession(uuid.uuid4(), group_name, principal)
    options = _authorize_options(state, principal, group_name, request, reject_throttled=reject_throttled)
    row = LiveCall(state="live", due_at=get_utc_now() + CALL_LEASE_DURATION)
    _insert_call(state, call_session, options, row)
    return CallHandler(state, call_session, options)


def register_call(state: AppState, principal: Principal, group_name: str, request: CallRequest) -> Registered:
    """Register a call, or repeat the response to the same registration while its token is unused."""
    call_session = CallSession(uuid.uuid4(), group_name, principal)
    # Validate the request now: the telephony system that redeems the token cannot receive an error.
    options = _authorize_options(state, principal, group_name, request, reject_throttled=True)
    token_digest = _hash_token(state, str(_derive_token(state, call_session.row_id)))
    row = LiveCall(state="waiting", token_digest=token_digest, due_at=get_utc_now() + TOKEN_TTL)
    try:
        _insert_call(state, call_session, options, row)
    except ApiError as error:
        if error.code != ErrorCode.CALL_EXISTS:
            raise
        with state.database.write() as session:
            row = require_call(session, group_name, request.call_id, lock=True)
            stored_options = read_options(state, row)
            is_same_request = stored_options.request.model_dump() == options.request.model_dump()
            if row.state != "waiting" or row.key_id != principal.key_id or not (is_same_request or row.revision):
                raise
            row.token_digest = _hash_token(state, str(_derive_token(state, row.id)))
            row.due_at = get_utc_now() + TOKEN_TTL
    return Registered(call_id=request.call_id, token=_derive_token(state, row.id), expires_at=row.due_at)


def redeem_token(state: AppState, token: str) -> CallHandler:
    """Open a registered call, with the permissions of the key that registered it."""
    pending_call_query = select(LiveCall).where(
        LiveCall.token_digest == _hash_token(state, token), LiveCall.due_at > get_utc_now()
    )
    invalid_token_error = ApiError(
        ErrorCode.INVALID_TOKEN, "The call's token is unknown, used or expired. Register the call again."
    )
    with state.database.read() as session:  # unauthenticated, so an invalid token must not take a write lock
        if not session.scalar(pending_call_query):
            raise invalid_token_error
    with state.database.write() as session:
        if not (row := session.scalar(pending_call_query.with_for_update())):
            raise invalid_token_error
        group_name = session.get_one(Group, row.group_id).name
        write_options(state, row, group_name, options := read_options(state, row))
        row.state = "live"
        row.token_digest = None
        row.due_at = get_utc_now() + CALL_LEASE_DURATION
    try:
        principal = get_principal(state, row.key_id).select_permissions(group_name)
    except ApiError as api_error:
        abort_call(state, row.id, api_error.code)
        raise
    return CallHandler(state, CallSession(row.id, group_name, principal, uses_token=True), options)


def _derive_token(state: AppState, row_id: Id) -> uuid.UUID:
    """Derive the token from a secret key, so that a retry gets the same one although only its hash is stored."""
    return uuid.UUID(bytes=state.cipher.compute_hmac(b"call token seed/" + row_id.bytes)[:16], version=4)


def _hash_token(state: AppState, token: str) -> bytes:
    return state.cipher.compute_hmac(f"call token/{token}".encode())


def _authorize_options(
    state: AppState, principal: Principal, group_name: str, request: CallRequest, *, reject_throttled: bool
) -> CallOptions:
    request = CallRequest(**request.get_set_fields(), call_id=request.call_id)  # without the audio options
    with state.database.read() as session:
        task = resolve_task(state, session, group_name, request)
    authorize_call(state, principal, group_name, request.effective_task, request, reject_throttled=reject_throttled)
    if request.task != "enrol":
        validate_engine(state, group_name, request.engine)
    return CallOptions(request=request, task=task)


def _insert_call(state: AppState, call_session: CallSession, options: CallOptions, row: LiveCall) -> None:
    request = options.request
    row.id = call_session.row_id
    row.key_id = call_session.principal.key_id
    row.call_id = request.call_id
    row.result = {}
    write_options(state, row, call_session.group, options)
    try:
        with state.database.write() as session:
            load_group = lock_or_create_group if request.task == "enrol" else require_group
            row.group_id = load_group(session, call_session.group).id
            speaker = find_speaker(session, call_session.group, request.speaker) if request.speaker else None
            row.speaker_id = speaker.id if speaker else None
            session.add(row)
    except IntegrityError:
        raise ApiError(ErrorCode.CALL_EXISTS, f"The call id {request.call_id!r} is in use in this group.") from None
