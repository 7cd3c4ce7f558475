"""Runs the live calls of one process, on any transport."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta

from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError

from earmark.access.principals import Principal
from earmark.base.admission import mark_authenticated
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.base.metrics import LIVE_CALLS
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, to_api_error
from earmark.schemas.streaming import CallRequest
from earmark.state.app_state import AppState
from earmark.streaming import records
from earmark.streaming.connection import DRAIN_TIMEOUT_S, CallConnection
from earmark.streaming.handler import CallHandler
from earmark.streaming.registration import open_call_handler, redeem_token
from earmark.streaming.transport import TOKEN_TIMEOUT_S, StreamClosed, TokenTransport, Transport

log = logging.getLogger(__name__)

FINAL_RESULT_TIMEOUT_S = 5
ENDED_CALL_LIMIT_FACTOR = 2  # multiplies `max_live_calls`
UPDATE_POLL_INTERVAL_S = 0.2
CONFIRMATION_INTERVAL = timedelta(seconds=1.5)
MAX_CONFIRMED_LAG = timedelta(seconds=2)


class OpenCall:
    """A stored call that holds a slot, and whose transport has not started yet."""

    def __init__(self, manager: SessionManager, handler: CallHandler) -> None:
        self._manager, self._handler = manager, handler
        self.has_started = False

    async def run(self, transport: Transport) -> None:
        """Serve the call, and close `transport`. An exception ends only this call."""
        self.has_started = True
        await self._manager.run_session(self._handler, transport)


class SessionManager:
    def __init__(self, state: AppState) -> None:
        self._state = state
        self._used_slot_count = 0
        self._connections: dict[Id, CallConnection] = {}

    @asynccontextmanager
    async def open_call(
        self, principal: Principal, group: str, request: CallRequest, *, reject_throttled: bool = False
    ) -> AsyncIterator[OpenCall]:
        """Open a call for an authenticated peer, or raise `ApiError`. A call that is not run ends as `dropped`.

        `reject_throttled` is for a peer that receives errors. A telephony system's call would go unscreened.
        """
        with self._acquire_slot():
            try:
                handler = await run_in_threadpool(
                    open_call_handler, self._state, principal, group, request, reject_throttled=reject_throttled
                )
            except DATABASE_OUTAGE_ERRORS as error:
                raise to_api_error(error) from None
            call = OpenCall(self, handler)
            try:
                yield call
            finally:
                if not call.has_started:
                    await self._abort_call(handler, "dropped")

    async def serve_call(self, transport: Transport, principal: Principal, group: str, request: CallRequest) -> None:
        """Open and serve a call for an authenticated peer. A rejection is logged and passed to `transport.close`."""
        try:
            async with self.open_call(principal, group, request) as call:
                await call.run(transport)
        except Exception as error:
            await reject_call(transport, error)

    async def accept_connection(self, transport: TokenTransport) -> None:
        """Serve the registered call whose token the transport presents."""
        try:
            async with asyncio.timeout(TOKEN_TIMEOUT_S):
                token = await transport.receive_token()
            with self._acquire_slot():
                await self.run_session(await run_in_threadpool(redeem_token, self._state, token), transport)
        except StreamClosed as stream_closed:
            await transport.close(stream_closed.ended_by)
        except TimeoutError:
            await transport.close(
                ApiError(ErrorCode.INVALID_TOKEN, f"No token was received within {TOKEN_TIMEOUT_S} s.")
            )
        except Exception as error:
            await reject_call(transport, error)

    async def run_session(self, handler: CallHandler, transport: Transport) -> None:
        mark_authenticated()
        row_id = handler.call_session.row_id
        connection = self._connections[row_id] = CallConnection(self._state, handler, transport)
        if self._state.shutdown_event.is_set():
            connection.schedule_shutdown()
        active_calls = self._state.get_component(records.ActiveCalls)
        active_calls.add(row_id)
        outcome: str | ApiError
        try:
            outcome = await connection.run()
        except Exception as error:
            outcome = _convert_and_log_error(error)
        finally:
            del self._connections[row_id]
            active_calls.remove(row_id)
        # After a longer outage than a call can buffer, `expire_calls` marks the call as lost.
        if isinstance(outcome, ApiError) and outcome.code != ErrorCode.DATABASE_UNAVAILABLE:
            await self._abort_call(handler, outcome.code)
        await transport.close(outcome)

    async def synchronize_calls(self) -> None:
        """Until cancelled, fetch the updates that any replica has stored, and confirm the matches that are current."""
        confirmed_at = get_utc_now()
        while True:
            await asyncio.sleep(UPDATE_POLL_INTERVAL_S)
            try:
                await self._poll_updates()
                if get_utc_now() - confirmed_at >= CONFIRMATION_INTERVAL:
                    confirmed_at = get_utc_now()
                    await self._confirm_matches()
            except DATABASE_OUTAGE_ERRORS:  # the calls and the periodic tasks log it
                pass
            except Exception:
                log.exception("Live calls could not be synchronized with the database")

    async def drain_sessions(self) -> None:
        """Let calls continue for `DRAIN_TIMEOUT_S`, then wait for their final results to be sent."""
        for connection in self._connections.values():
            connection.schedule_shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_S + FINAL_RESULT_TIMEOUT_S):
                while self._used_slot_count:
                    await asyncio.sleep(0.05)

    @contextmanager
    def _acquire_slot(self) -> Iterator[None]:
        """Reserve a slot, from before the call opens until its transport closes.

        Calls that have hung up and await their final result have a limit of their own.
        """
        if self._state.shutdown_event.is_set():
            raise ApiError(ErrorCode.TOO_MANY_CALLS, "This process is shutting down. Try again shortly.")
        max_calls = self._state.settings.max_live_calls
        n_ended_calls = sum(connection.has_input_ended for connection in self._connections.values())
        if self._used_slot_count - min(n_ended_calls, ENDED_CALL_LIMIT_FACTOR * max_calls) >= max_calls:
            detail = f"This process is at its limit of {max_calls} live calls. Try again shortly."
            raise ApiError(ErrorCode.TOO_MANY_CALLS, detail)
        self._used_slot_count += 1
        try:
            with LIVE_CALLS.track_inprogress():
                yield
        finally:
            self._used_slot_count -= 1

    async def _abort_call(self, handler: CallHandler, cause: str) -> None:
        with suppress(SQLAlchemyError):  # `expire_calls` will then mark the call as lost
            await handler.step_runner.run_step(records.abort_call, self._state, handler.call_session.row_id, cause)

    async def _poll_updates(self) -> None:
        if row_ids := list(self._connections):
            for row_id in await run_in_threadpool(records.find_updated_calls, self._state, row_ids):
                if connection := self._connections.get(row_id):
                    connection.notify_stored_update()

    async def _confirm_matches(self) -> None:
        connections = self._connections.items()
        if row_ids := [key for key, call in connections if call.handler.is_match and call.lag < MAX_CONFIRMED_LAG]:
            await run_in_threadpool(records.confirm_matches, self._state, row_ids, get_utc_now())


async def reject_call(transport: Transport, error: Exception) -> None:
    api_error = _convert_and_log_error(error)
    # Most telephony protocols carry no errors, so the log must explain them. Other details may name a speaker.
    has_protocol_detail = api_error.code == ErrorCode.MALFORMED_FRAME
    log.warning("A call was rejected: %s", api_error.detail if has_protocol_detail else api_error.code)
    await transport.close(api_error)


def _convert_and_log_error(error: Exception) -> ApiError:
    if (api_error := to_api_error(error)).status == 500:
        log.error("A live call failed", exc_info=error)
    elif api_error.code == ErrorCode.MISDECLARED_AUDIO:  # most telephony protocols carry no errors
        log.warning("A live call was ended: %s", api_error.detail)
    return api_error
