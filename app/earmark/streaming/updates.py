"""Changes the options of a call. Every update is stored, and the process that serves the call then applies it."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from earmark.access.principals import Principal, make_forbidden_error
from earmark.base.errors import ApiError, ErrorCode, format_validation_errors
from earmark.db.queries import find_speaker
from earmark.schemas.speakers import Terms
from earmark.schemas.streaming import CallRequest, CallResult, CallState, CallUpdate
from earmark.state.app_state import AppState
from earmark.streaming.options import (
    CallOptions,
    authorize_call,
    read_options,
    resolve_task,
    validate_engine,
    write_options,
)
from earmark.streaming.records import read_call, require_call

MAX_UPDATES = 100  # per call
MAX_CLAIMS = 10  # per call: the updates that set `speaker` or `task`
APPLY_TIMEOUT_S = 10
APPLY_POLL_INTERVAL_S = 0.1


def make_too_many_updates_error() -> ApiError:
    detail = f"A call accepts {MAX_UPDATES} updates, of which {MAX_CLAIMS} may set `speaker` or `task`."
    return ApiError(ErrorCode.TOO_MANY_UPDATES, detail)


def _make_call_ended_error(call_id: str) -> ApiError:
    return ApiError(ErrorCode.CALL_ENDED, f"The call {call_id!r} has ended, so its options cannot change.")


async def update_call_and_wait(
    state: AppState, principal: Principal, group_name: str, call_id: str, update: CallUpdate
) -> CallState:
    """Store `update`, and return the call's state once the update is applied, or after `APPLY_TIMEOUT_S`."""
    options = await run_in_threadpool(update_call, state, principal, group_name, call_id, update)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + APPLY_TIMEOUT_S
    while True:
        call_state, applied_revision = await run_in_threadpool(read_call, state, principal, group_name, call_id)
        if applied_revision >= options.revision or call_state.state == "waiting" or loop.time() > deadline:
            return call_state
        if call_state.state == "ended":
            raise _make_call_ended_error(call_id)
        await asyncio.sleep(APPLY_POLL_INTERVAL_S)


def update_call(
    state: AppState,
    principal: Principal,
    group_name: str,
    call_id: str,
    update: CallUpdate,
    *,
    uses_token: bool = False,
    check_update: Callable[[CallOptions, CallOptions], None] | None = None,
) -> CallOptions:
    """Authorize and store `update`, and return the new options. `uses_token` limits it to a call token's rights.

    `check_update` receives the options before and after the update, and raises to reject it.
    """
    changes = update.get_set_fields()
    while True:
        # Authorization uses connections of its own, so it runs before the row is locked and repeats after a conflict.
        previous, options = _merge_update(state, principal, group_name, call_id, changes)
        if check_update:
            check_update(previous, options)
        if uses_token:
            _check_token_rights(previous.request, changes)
            # A stored repetition could restart a failed evaluation, change the task or use up `MAX_UPDATES`.
            if options.request.speaker == previous.request.speaker:
                return previous
        _authorize_changes(state, principal, group_name, options, changes)
        if _store_options(state, group_name, previous, options):
            return options


def _merge_update(
    state: AppState, principal: Principal, group_name: str, call_id: str, changes: dict[str, Any]
) -> tuple[CallOptions, CallOptions]:
    """Return the call's options before and after `changes`."""
    with state.database.read() as session:
        previous = read_options(state, require_call(session, group_name, call_id))
        request = _merge_request(previous.request, changes)
        is_same_speaker = request.speaker == previous.request.speaker
        # An enrollment that consent started does not become a verification because it has stored its first speech.
        is_same_enrollment = previous.task == "enrol" and is_same_speaker and request.consent and "task" not in changes
        task = "enrol" if is_same_enrollment else resolve_task(state, session, group_name, request)
    claim_count = previous.claim_count + ("speaker" in changes or "task" in changes)
    if previous.revision >= MAX_UPDATES or claim_count > MAX_CLAIMS:
        raise make_too_many_updates_error()
    is_enroller = task == "enrol" or any(changes.get(name) for name in Terms.model_fields)
    return previous, CallOptions(
        request=request,
        task=task,
        enroller=principal if is_enroller else previous.enroller,
        revision=previous.revision + 1,
        claim_count=claim_count,
    )


def _merge_request(request: CallRequest, changes: dict[str, Any]) -> CallRequest:
    fields = request.model_dump(mode="json")
    if changes.get("task") == "identify":
        fields["speaker"] = None
    elif changes.get("speaker") and request.task == "identify":
        fields["task"] = None
    if request.speaker and (fields | changes)["speaker"] != request.speaker:
        fields |= dict.fromkeys(Terms.model_fields)  # consent is one person's
    try:
        return CallRequest(**fields | changes)
    except ValidationError as error:
        raise ApiError(ErrorCode.INVALID_REQUEST, format_validation_errors(error.errors())) from None


def _check_token_rights(request: CallRequest, changes: dict[str, Any]) -> None:
    """A token may repeat the call's options, and make the one claim that its registration left open."""
    current_fields = request.model_dump(mode="json") | {"task": request.effective_task}
    changed_names = {name for name, value in changes.items() if value != current_fields[name]}
    if request.task == "verify" and not request.speaker and not request.get_terms():
        changed_names.discard("speaker")
    if changed_names:
        names = ", ".join(f"`{name}`" for name in sorted(changed_names))
        raise make_forbidden_error(f"A call token cannot change {names}. Send a PATCH request with an API key.")


def _authorize_changes(
    state: AppState, principal: Principal, group_name: str, options: CallOptions, changes: dict[str, Any]
) -> None:
    """Options that another key set are not authorized again. A claim is, so that a throttled one is rejected."""
    is_claim = "speaker" in changes or "task" in changes
    fields = changes | {"task": None, "speaker": options.request.speaker if is_claim else None}
    authorize_call(state, principal, group_name, options.task, CallRequest(**fields), reject_throttled=True)
    validate_engine(state, group_name, changes.get("engine"))


def _store_options(state: AppState, group_name: str, previous: CallOptions, options: CallOptions) -> bool:
    """Return False if another update was stored after `previous`."""
    request = options.request
    with state.database.write() as session:
        # Lock the speaker before the call, in the same order as erasure, to avoid a deadlock.
        speaker = find_speaker(session, group_name, request.speaker, lock=True) if request.speaker else None
        call = require_call(session, group_name, request.call_id, lock=True)
        if call.state == "ended":
            raise _make_call_ended_error(request.call_id)
        if call.revision != previous.revision:
            return False
        write_options(state, call, group_name, options)
        if options.get_evaluation_key() != previous.get_evaluation_key():
            call.speaker_id = speaker.id if speaker else None
            if call.state == "live":  # the previous claim's result must not be served for this one
                result = CallResult(
                    **{name: call.result[name] for name in {"watchlists", "audio_seconds"} & {*call.result}}
                )
                if options.task != "enrol":
                    result.decision, result.reason = "inconclusive", "more_speech"
                call.result = result.model_dump(mode="json")
    return True
