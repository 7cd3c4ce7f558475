"""The WebSocket route of the telephony adapters."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, WebSocket

from earmark.api.dependencies import AppStateDependency, GroupName
from earmark.api.routes.streaming import StreamingPrincipal
from earmark.base.errors import ApiError, ErrorCode
from earmark.schemas.streaming import StreamQuery
from earmark.streaming.adapters.registry import load_enabled_adapters


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.telephony_adapters = load_enabled_adapters(app.state.app_state.settings)
    yield


router = APIRouter(tags=["streaming"], lifespan=_manage_lifespan)


@router.websocket("/groups/{group}/stream/{adapter}")
async def stream_from_adapter(
    socket: WebSocket,
    state: AppStateDependency,
    principal: StreamingPrincipal,
    group: GroupName,
    adapter: str,
    query: Annotated[StreamQuery, Query()],
) -> None:
    if not (adapter_class := socket.app.state.telephony_adapters.get(adapter)):
        raise ApiError(ErrorCode.NOT_FOUND, f"The adapter {adapter[:40]!r} is not in EARMARK_TELEPHONY_ADAPTERS.")
    await adapter_class(socket, state, query).serve_connection(socket.app.state.session_manager, principal, group)
