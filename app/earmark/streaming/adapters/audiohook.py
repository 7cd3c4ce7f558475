"""Genesys Cloud AudioHook, version 2: https://developer.genesys.cloud/devapps/audiohook/protocol-reference"""

import asyncio
import json
import logging
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, NoReturn, override
from uuid import UUID

from fastapi import WebSocketDisconnect
from pydantic import BaseModel, Field

from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.settings import Settings
from earmark.schemas.streaming import CallRequest
from earmark.streaming.adapters.audiohook_signature import decode_client_secrets, verify_signature
from earmark.streaming.adapters.base import START_TIMEOUT_S, TelephonyAdapter
from earmark.streaming.sessions import SessionManager
from earmark.streaming.transport import SEND_TIMEOUT_S, AudioGap, StreamClosed, make_malformed_frame_error, parse_frame

log = logging.getLogger(__name__)

CUSTOMER_MEDIA = {"type": "audio", "format": "PCMU", "channels": ["external"], "rate": 8000}
PROBE_CONVERSATION_ID = UUID(int=0)
CLOSE_TIMEOUT_S = 5
MAX_SESSIONS_PER_CONVERSATION = 20


class _Parameters(BaseModel):
    """The fields that Earmark reads, of all message types."""

    organization_id: str | None = Field(None, alias="organizationId")
    conversation_id: UUID | None = Field(None, alias="conversationId")
    media: list[dict[str, Any]] = []
    custom_config: dict[str, Any] | None = Field(None, alias="customConfig")
    discarded: timedelta = Field(timedelta(0), ge=timedelta(0), le=timedelta(days=1))
    reason: str | None = None
    code: int | None = None


class _ClientMessage(BaseModel):
    version: Literal["2"]
    id: str
    type: str
    seq: int
    parameters: _Parameters


class AudioHookAdapter(TelephonyAdapter):
    _client_seq = _server_seq = 0
    _is_probe = _is_closed = False

    @override
    @classmethod
    def validate_settings(cls, settings: Settings) -> None:
        decode_client_secrets(settings)

    @override
    def verify_handshake(self) -> None:
        verify_signature(self._state, self._socket)

    @override
    async def receive_start(self) -> dict[str, Any]:
        message = self._parse_message(await self._receive_frame())
        parameters = message.parameters
        if message.type != "open" or not parameters.conversation_id:
            raise make_malformed_frame_error("Expected AudioHook's `open` first, with a `conversationId`.")
        if parameters.organization_id != self._socket.headers["audiohook-organization-id"]:
            raise ApiError(ErrorCode.UNAUTHORIZED, "`organizationId` differs from `Audiohook-Organization-Id`.")
        self._is_probe = parameters.conversation_id == PROBE_CONVERSATION_ID
        self._selected_media = [media for media in parameters.media if CUSTOMER_MEDIA.items() <= media.items()][:1]
        if not self._selected_media and not self._is_probe:
            raise make_malformed_frame_error("`media` does not offer the channel `external` alone, in PCMU at 8000 Hz.")
        return {"call_id": str(parameters.conversation_id)} | (parameters.custom_config or {})

    @override
    async def receive_audio(self) -> bytes | AudioGap:
        if isinstance(frame := await self._receive_frame(), bytes):
            return frame
        message = self._parse_message(frame)
        match message.type:
            case "ping":
                await self._send_reply("pong")
            case "discarded" | "resumed":
                return AudioGap(message.parameters.discarded.total_seconds(), is_loss=message.type == "discarded")
            case "error":
                log.warning("An AudioHook client reported the error code %s", message.parameters.code)
            case "close":
                self._is_closed = True
                with suppress(StreamClosed):
                    await self._send_reply("closed")
                raise StreamClosed("dropped" if message.parameters.reason in ("error", "reconnect") else "end")
        return b""

    @override
    async def close(self, outcome: str | ApiError) -> None:
        """Only the client may start the close transaction, so request it with `disconnect` and wait for it."""
        with suppress(StreamClosed, ApiError, TimeoutError, RuntimeError):  # RuntimeError if the peer has disconnected
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                if not self._is_closed:
                    if isinstance(outcome, ApiError):
                        reason = "unauthorized" if outcome.status in (401, 403) else "error"
                        await self._send_reply("disconnect", reason=reason, info=f"{outcome.code}: {outcome.detail}")
                    else:
                        await self._send_reply("disconnect", reason="completed", info=outcome)
                    await self._discard_until_closed()
        await super().close(outcome)

    @override
    async def _serve_call(
        self, session_manager: SessionManager, principal: Principal, group: str, request: CallRequest
    ) -> None:
        if self._is_probe:
            await self._send_reply("opened", media=self._selected_media)
            with suppress(TimeoutError):
                async with asyncio.timeout(START_TIMEOUT_S):
                    await self._discard_until_closed()
            raise StreamClosed("idle")
        # After a transfer or a reconnection, Genesys opens another session for the same conversation.
        for session_number in range(1, MAX_SESSIONS_PER_CONVERSATION + 1):
            call_id = request.call_id if session_number == 1 else f"{request.call_id[:125]}.{session_number}"
            try:
                numbered_request = request.model_copy(update={"call_id": call_id})
                async with session_manager.open_call(principal, group, numbered_request) as call:
                    await self._send_reply("opened", media=self._selected_media)
                    await call.run(self)
                return
            except ApiError as error:
                if error.code != ErrorCode.CALL_EXISTS or session_number == MAX_SESSIONS_PER_CONVERSATION:
                    raise

    async def _discard_until_closed(self) -> NoReturn:
        while True:
            await self.receive_audio()

    def _parse_message(self, frame: str | bytes) -> _ClientMessage:
        expected_seq = self._client_seq = self._client_seq + 1  # counted first, so that a later `close` is in sequence
        message = parse_frame(_ClientMessage, frame, "an AudioHook message")
        if message.id != self._socket.headers["audiohook-session-id"]:
            raise make_malformed_frame_error("A message's `id` differs from `Audiohook-Session-Id`.")
        if message.seq != expected_seq:
            raise make_malformed_frame_error(f"Expected `seq` {expected_seq}; got {message.seq}.")
        return message

    async def _send_reply(self, message_type: str, **parameters: object) -> None:
        self._server_seq += 1
        message = {
            "version": "2",
            "id": self._socket.headers["audiohook-session-id"],
            "type": message_type,
            "seq": self._server_seq,
            "clientseq": self._client_seq,
            "parameters": parameters,
        }
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._socket.send_text(json.dumps(message))
        except TimeoutError, WebSocketDisconnect, RuntimeError:
            raise StreamClosed("dropped") from None
