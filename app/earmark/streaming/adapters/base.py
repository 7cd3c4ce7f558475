"""The base class of the adapters: the handshake, the start message and the opening of the call."""

import asyncio
from typing import Any, override

from fastapi import WebSocket
from pydantic import BaseModel, ValidationError

from earmark.access.principals import Principal
from earmark.audio.formats import AudioOptions
from earmark.base.errors import ApiError, format_validation_errors
from earmark.base.settings import Settings
from earmark.db.outage import DATABASE_OUTAGE_ERRORS
from earmark.schemas.streaming import CallRequest, StreamQuery
from earmark.state.app_state import AppState
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.sessions import SessionManager, reject_call
from earmark.streaming.transport import StreamClosed, StreamItem, WebSocketTransport, make_malformed_frame_error

START_TIMEOUT_S = 10


class TelephonyAdapter(WebSocketTransport):
    """One connection. By default audio is in binary frames, text frames are ignored and no results are sent."""

    def __init__(self, socket: WebSocket, state: AppState, query: StreamQuery) -> None:
        super().__init__(socket, StreamDecoder(AudioOptions(encoding="mulaw")))
        self._state, self._query = state, query

    @classmethod
    def validate_settings(cls, settings: Settings) -> None:
        """Raise `StartupError` if a setting that this adapter needs is missing or invalid."""

    def verify_handshake(self) -> None:
        """Raise `ApiError` to reject the handshake. Its API key has already been checked."""

    async def receive_start(self) -> dict[str, Any]:
        """Read the protocol's start message, set `decoder`, and return the `CallRequest` fields that it implies."""
        raise NotImplementedError

    async def serve_connection(self, session_manager: SessionManager, principal: Principal, group: str) -> None:
        self.verify_handshake()
        # Each system lets its operator name the subprotocol, and disconnects unless the server selects it.
        await self._socket.accept(next(iter(self._socket.scope["subprotocols"]), None))
        try:
            await self._serve_call(session_manager, principal, group, await self._receive_request())
        except StreamClosed as stream_closed:
            await self.close(stream_closed.ended_by)
        except (ApiError, *DATABASE_OUTAGE_ERRORS) as error:
            await reject_call(self, error)

    @override
    async def receive_audio(self) -> StreamItem:
        frame = await self._receive_frame()
        return frame if isinstance(frame, bytes) else b""

    @override
    async def send_message(self, message: BaseModel) -> None:
        pass

    async def _serve_call(
        self, session_manager: SessionManager, principal: Principal, group: str, request: CallRequest
    ) -> None:
        await session_manager.serve_call(self, principal, group, request)

    async def _receive_request(self) -> CallRequest:
        """Return the call's options. Those in the query string override those of the start message."""
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                start_options = await self.receive_start()
            query_options = self._query.model_dump(include=set(CallRequest.model_fields), exclude_unset=True)
            return CallRequest.model_validate(start_options | query_options)
        except TimeoutError:
            raise make_malformed_frame_error(f"No start message was received within {START_TIMEOUT_S} s.") from None
        except ValidationError as error:
            detail = f"The start message has invalid options. {format_validation_errors(error.errors())}"
            raise make_malformed_frame_error(detail) from None
