"""The Uvicorn server of one process."""

import logging
import socket
from functools import partial
from typing import cast, override

import uvicorn
from fastapi import FastAPI

from earmark.api.middleware.request_logging import RecentRequests, RequestLoggingMiddleware
from earmark.api.protocols import LimitedHttpProtocol, LimitedWebSocketProtocol
from earmark.base.admission import AdmissionControl
from earmark.state.app_state import AppState

log = logging.getLogger(__name__)
GRACEFUL_SHUTDOWN_TIMEOUT_S = 15
KEEP_ALIVE_TIMEOUT_S = 75  # exceeds the idle timeout of load balancers, so that they close the connection first


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, state: AppState) -> None:
        self._app, self._state = app, state
        create_http_protocol = partial(LimitedHttpProtocol, admission_control=state.get_component(AdmissionControl))
        config = uvicorn.Config(
            RequestLoggingMiddleware(app, state.get_component(RecentRequests)),
            http=cast(type[LimitedHttpProtocol], create_http_protocol),
            ws=LimitedWebSocketProtocol,
            log_config=None,
            access_log=False,  # paths contain speaker names
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_TIMEOUT_S,
            ws_max_size=4 * 2**20,
            ws_ping_timeout=None,  # a client that only sends answers no ping; the idle timeout ends a dead call
            ws_per_message_deflate=False,
        )
        super().__init__(config)

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain live calls first: Uvicorn waits for HTTP requests, but would abort streams."""
        log.info("Shutting down")
        self._state.shutdown_event.set()
        await self._app.state.session_manager.drain_sessions()
        await super().shutdown(sockets)
