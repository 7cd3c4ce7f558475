"""Routes for live calls and webhooks, and the AudioSocket listener."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Path, Query, WebSocket

from earmark.access.principals import Principal
from earmark.api.authorization import allow_anonymous, depend_on_scope
from earmark.api.dependencies import AdminPrincipal, AppStateDependency, GroupName
from earmark.base.admission import AdmissionControl, limit_until_authenticated
from earmark.schemas.panel import PanelLink, PanelRequest
from earmark.schemas.recognition import AudioQuery
from earmark.schemas.streaming import (
    CallId,
    CallRequest,
    CallState,
    CallUpdate,
    NewWebhook,
    Registered,
    StreamQuery,
    WebhookRequest,
    WebhookState,
)
from earmark.state.app_state import AppState
from earmark.streaming import panel, records, registration, updates, webhooks
from earmark.streaming.audiosocket import AudioSocketTransport
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.sessions import SessionManager
from earmark.streaming.transport import TOKEN_TIMEOUT_S, WebSocketTransport
from earmark.streaming.twilio import TwilioTransport

log = logging.getLogger(__name__)

# The call's task determines which of the two scopes is required.
StreamingPrincipal = Annotated[Principal, depend_on_scope("identify", "enrol")]


async def _start_audiosocket_server(session_manager: SessionManager, state: AppState) -> asyncio.Server:
    settings, admission_control = state.settings, state.get_component(AdmissionControl)

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with limit_until_authenticated(admission_control, writer.transport.abort, 2 * TOKEN_TIMEOUT_S):
            await session_manager.accept_connection(AudioSocketTransport(reader, writer))

    try:
        return await asyncio.start_server(
            serve_connection,
            settings.audiosocket_host,
            settings.audiosocket_port,
            reuse_port=settings.processes > 1,
        )
    except OSError as error:
        log.error("Cannot listen on EARMARK_AUDIOSOCKET_HOST and EARMARK_AUDIOSOCKET_PORT: %s", error.strerror)
        raise


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    state = app.state.app_state
    session_manager = app.state.session_manager = SessionManager(state)
    async with AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(session_manager.synchronize_calls()).cancel)
        if state.settings.audiosocket_port:
            server = await _start_audiosocket_server(session_manager, state)
            stack.callback(server.close)
        yield


router = APIRouter(tags=["streaming"], lifespan=_manage_lifespan)


@router.websocket("/groups/{group}/stream", name="stream")
async def stream_call(
    socket: WebSocket,
    principal: StreamingPrincipal,
    group: GroupName,
    query: Annotated[StreamQuery, Query()],
) -> None:
    session_manager: SessionManager = socket.app.state.session_manager
    transport = WebSocketTransport(socket, StreamDecoder(query))
    async with session_manager.open_call(principal, group, query, reject_throttled=True) as call:
        await socket.accept()
        await call.run(transport)


@router.websocket("/calls/stream", dependencies=[allow_anonymous()])
async def stream_with_token(socket: WebSocket, query: Annotated[AudioQuery, Query()]) -> None:
    transport = WebSocketTransport(socket, StreamDecoder(query))
    await socket.accept()
    await socket.app.state.session_manager.accept_connection(transport)


@router.websocket("/calls/twilio", dependencies=[allow_anonymous()])
async def stream_from_twilio(socket: WebSocket) -> None:
    await socket.accept()
    await socket.app.state.session_manager.accept_connection(TwilioTransport(socket))


@router.post("/groups/{group}/calls", status_code=201)
def register_call(
    state: AppStateDependency, principal: StreamingPrincipal, group: GroupName, request: CallRequest | None = None
) -> Registered:
    """Create a token with which a browser, Twilio or Asterisk can stream one call without an API key."""
    return registration.register_call(state, principal, group, request or CallRequest())


@router.get("/groups/{group}/calls/{call_id}")
def get_call(
    state: AppStateDependency,
    principal: StreamingPrincipal,
    group: GroupName,
    call_id: Annotated[CallId, Path(examples=["call-8841"])],
) -> CallState:
    """Get a live call's latest result, which is available until 24 hours after the call ends."""
    return records.read_call(state, principal, group, call_id)[0]


@router.patch("/groups/{group}/calls/{call_id}")
async def update_call(
    state: AppStateDependency,
    principal: StreamingPrincipal,
    group: GroupName,
    call_id: Annotated[CallId, Path(examples=["call-8841"])],
    update: CallUpdate,
) -> CallState:
    """Change a call's claim, task, consent or other options, and get its result for the speech already received."""
    return await updates.update_call_and_wait(state, principal, group, call_id, update)


@router.post("/groups/{group}/calls/{call_id}/panel", status_code=201)
def create_panel_link(
    state: AppStateDependency,
    principal: StreamingPrincipal,
    group: GroupName,
    call_id: Annotated[CallId, Path(examples=["call-8841"])],
    request: PanelRequest | None = None,
) -> PanelLink:
    """Create the address of the agent panel for one call, which an agent's browser opens without an API key."""
    return panel.create_panel_link(state, principal, group, call_id, request or PanelRequest())


@router.put("/groups/{group}/webhook")
def set_webhook(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, request: WebhookRequest
) -> NewWebhook:
    """Set the URL that receives the results of live calls. Each request generates a new signing secret."""
    return webhooks.set_webhook(state, principal, group, str(request.url))


@router.get("/groups/{group}/webhook")
def get_webhook(state: AppStateDependency, _: AdminPrincipal, group: GroupName) -> WebhookState:
    """Get the group's webhook."""
    return webhooks.get_webhook(state, group)


@router.delete("/groups/{group}/webhook", status_code=204)
def delete_webhook(state: AppStateDependency, principal: AdminPrincipal, group: GroupName) -> None:
    """Delete the webhook and cancel its pending deliveries."""
    webhooks.delete_webhook(state, principal, group)
