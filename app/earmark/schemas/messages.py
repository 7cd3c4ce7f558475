"""Schemas of WebSocket text frames and webhook bodies."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, RootModel

from earmark.base.errors import ApiError, ErrorCode
from earmark.schemas.base import OutputModel
from earmark.schemas.streaming import CallState, CallUpdate, LiveEnrollment, LiveResult

WebhookEventType = Literal["call.updated", "call.ended"]


class StartMessage(BaseModel):
    """The first frame on `/v1/calls/stream`, which authenticates with a call token."""

    event: Literal["start"]
    token: str


class UpdateMessage(CallUpdate):
    """Changes the call's options, also for the speech already received."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"event": "update", "speaker": "ana"}]})

    event: Literal["update"]


class EndMessage(BaseModel):
    """Ends the call. The service sends its last message and closes the connection."""

    event: Literal["end"]


class ErrorMessage(OutputModel):
    """An error after the handshake."""

    event: Literal["error"] = "error"
    status: int
    code: ErrorCode
    detail: str
    fatal: bool = Field(default=True, description="Whether the call ends; false for a rejected update")

    @classmethod
    def from_error(cls, error: ApiError, *, fatal: bool = True) -> Self:
        return cls(status=error.status, code=error.code, detail=error.detail, fatal=fatal)


class ClientMessage(RootModel[StartMessage | UpdateMessage | EndMessage]):
    """A WebSocket text frame from the client. Audio is sent in binary frames."""

    root: StartMessage | UpdateMessage | EndMessage = Field(discriminator="event")


class ServerMessage(RootModel[LiveResult | LiveEnrollment | ErrorMessage]):
    """A WebSocket text frame from the service."""

    root: LiveResult | LiveEnrollment | ErrorMessage = Field(discriminator="event")


class WebhookEvent(BaseModel):
    """The body of a webhook delivery."""

    type: WebhookEventType
    timestamp: datetime = Field(description="When the event occurred")
    data: CallState = Field(description="The call's state at `timestamp`")
