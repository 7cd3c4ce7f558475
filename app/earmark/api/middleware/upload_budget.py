"""A per-process limit on the total size of concurrent uploads, which are buffered and decoded in memory."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.api.problems import build_error_response
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.executor import make_overloaded_error
from earmark.base.memory_budget import MemoryBudget, MemoryReservation, current_reservation
from earmark.state.app_state import AppState

MAX_BUFFERED_BYTES = 544 * 2**20  # exceeds the largest permitted body
SMALL_UPLOAD_BYTES = 2**20  # requests up to this size are accepted even when large uploads exhaust the budget
UPLOAD_IDLE_TIMEOUT_S = 60
CALL_PATH_SUFFIXES = ("/identify", "/verify", "/fuse", "/compare")  # any other upload is bulk work


class UploadBudgetMiddleware:
    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app, self._state, self._budget = app, state, MemoryBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        is_call = scope["path"].endswith(CALL_PATH_SUFFIXES)
        queue = self._state.executor if is_call else self._state.executor.bulk
        try:
            if Headers(scope=scope).get("content-type", "").lower().startswith("multipart/"):
                queue.check_capacity()  # rejecting before the form is parsed saves its CPU time
        except ApiError as error:
            return await build_error_response(error)(scope, receive, send)
        reservation, is_uploading = MemoryReservation(self._budget, MAX_BUFFERED_BYTES, is_call=is_call), True

        async def receive_with_budget() -> Message:
            nonlocal is_uploading
            try:
                async with asyncio.timeout(UPLOAD_IDLE_TIMEOUT_S if is_uploading else None):
                    message = await receive()
            except TimeoutError:
                detail = f"No request data was received for {UPLOAD_IDLE_TIMEOUT_S} s."
                raise ApiError(ErrorCode.UPLOAD_STALLED, detail) from None
            is_uploading = message.get("more_body", False)
            if chunk := message.get("body"):
                reservation.set_bytes("encoded", request_bytes := reservation.get_bytes("encoded") + len(chunk))
                if reservation.is_over_budget and request_bytes > SMALL_UPLOAD_BYTES:
                    raise make_overloaded_error()
            return message

        try:
            with current_reservation.set(reservation):
                return await self._app(scope, receive_with_budget, send)
        finally:
            reservation.release()
