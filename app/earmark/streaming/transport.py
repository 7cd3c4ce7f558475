"""The transport interface of a live call, and its implementation for Earmark's WebSocket protocol."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ValidationError

from earmark.base.errors import ApiError, ErrorCode, format_validation_errors
from earmark.schemas.messages import ErrorMessage, StartMessage, UpdateMessage
from earmark.schemas.streaming import CallUpdate
from earmark.streaming.decoder import StreamDecoder

TOKEN_TIMEOUT_S = 10  # for a connection to present its token
SEND_TIMEOUT_S = 5
MAX_TEXT_FRAME_LENGTH = 2**16
CLOSE_NORMAL = 1000
CLOSE_GOING_AWAY = 1001
CLOSE_NO_STATUS = 1005
CLOSE_POLICY_VIOLATION = 1008
CLOSE_SERVICE_RESTART = 1012
CLOSE_CODES_BY_STATUS = {500: 1011, 503: 1013}  # by HTTP status; any other status is a client error


class StreamClosed(Exception):
    """The call has ended. `ended_by` is the reason."""

    def __init__(self, ended_by: str) -> None:
        self.ended_by = ended_by


@dataclass(frozen=True)
class AudioGap:
    """An interval without audio: lost or discarded packets if `is_loss`, otherwise a hold or suppressed silence."""

    seconds: float
    is_loss: bool = True


# An `ApiError` stands for an invalid update, which does not end the call.
type StreamItem = bytes | AudioGap | CallUpdate | ApiError


class Transport(Protocol):
    """`receive_audio` and `send_message` run in separate tasks, concurrently with each other and with recognition."""

    decoder: StreamDecoder  # may be replaced until the first audio is returned

    async def receive_audio(self) -> StreamItem:
        """Return the next audio, gap or update. Empty audio only resets the idle timeout.

        Raises `StreamClosed`, or `ApiError` for a malformed frame.
        """

    async def send_message(self, message: BaseModel) -> None:
        """May block. Raises `StreamClosed` if the peer has disconnected, which stops only the sending."""

    async def close(self, outcome: str | ApiError) -> None: ...


class TokenTransport(Transport, Protocol):
    async def receive_token(self) -> str:
        """Return the registered call's token, which the peer presents instead of an API key."""


class _ControlFrame(BaseModel):
    event: Literal["update", "end"]


def make_malformed_frame_error(detail: str) -> ApiError:
    return ApiError(ErrorCode.MALFORMED_FRAME, detail)


def parse_frame[ModelT: BaseModel](model: type[ModelT], frame: str | bytes, expected: str) -> ModelT:
    try:
        return model.model_validate_json(frame)
    except ValidationError as error:
        raise make_malformed_frame_error(f"Expected {expected}. {format_validation_errors(error.errors())}") from None


async def receive_frame(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        # Uvicorn also reports a lost connection as CLOSE_NO_STATUS, but only a close frame has a `reason`.
        is_normal = message["code"] in (CLOSE_NORMAL, CLOSE_GOING_AWAY, CLOSE_NO_STATUS) and "reason" in message
        raise StreamClosed("end" if is_normal else "dropped")
    return message["bytes"] if message.get("text") is None else message["text"]


class WebSocketTransport:
    """Receives audio in binary frames, and sends results as JSON text frames."""

    def __init__(self, socket: WebSocket, decoder: StreamDecoder) -> None:
        self._socket, self.decoder = socket, decoder

    async def receive_token(self) -> str:
        frame = await self._receive_frame()
        return parse_frame(StartMessage, frame, '{"event": "start", "token": "..."} first').token

    async def receive_audio(self) -> StreamItem:
        if isinstance(frame := await self._receive_frame(), bytes):
            return frame
        if parse_frame(_ControlFrame, frame, "audio in a binary frame, or the event `update` or `end`").event == "end":
            raise StreamClosed("end")
        try:
            return UpdateMessage.model_validate_json(frame)
        except ValidationError as error:
            return ApiError(ErrorCode.INVALID_REQUEST, format_validation_errors(error.errors()))

    async def send_message(self, message: BaseModel) -> None:
        try:
            await self._socket.send_text(message.model_dump_json())
        except WebSocketDisconnect, RuntimeError:  # RuntimeError if the socket is already closed
            raise StreamClosed("dropped") from None

    async def close(self, outcome: str | ApiError) -> None:
        if isinstance(outcome, ApiError):
            with suppress(StreamClosed, TimeoutError):
                async with asyncio.timeout(SEND_TIMEOUT_S):
                    await self.send_message(ErrorMessage.from_error(outcome))
            code, reason = CLOSE_CODES_BY_STATUS.get(outcome.status, CLOSE_POLICY_VIOLATION), str(outcome.code)
        else:
            code = CLOSE_SERVICE_RESTART if outcome == "shutdown" else CLOSE_NORMAL
            reason = outcome
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._socket.close(code, reason)

    async def _receive_frame(self) -> str | bytes:
        frame = await receive_frame(self._socket)
        if isinstance(frame, str) and len(frame) > MAX_TEXT_FRAME_LENGTH:
            raise make_malformed_frame_error(
                f"A text frame has {len(frame)} characters; the limit is {MAX_TEXT_FRAME_LENGTH}."
            )
        return frame
