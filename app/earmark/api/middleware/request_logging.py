"""Request ids, request logging and request metrics."""

import logging
import re
import secrets
import time
from collections import deque

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.base.logs import request_id
from earmark.base.metrics import REQUEST_SECONDS, REQUESTS

log = logging.getLogger("earmark.requests")
REQUEST_ID_HEADER = b"x-request-id"
REQUEST_ID_PATTERN = re.compile(rb"[\w.-]{1,64}")
UNLOGGED_ROUTES = ("alive", "ready", "metrics", "status", "console", "console_file")  # logged only when they fail


class RecentRequests(deque[tuple[float, str, int, float]]):
    """The monotonic time, route, status and duration in seconds of this process's latest requests."""

    def __init__(self) -> None:
        super().__init__(maxlen=2000)


class RequestLoggingMiddleware:
    """Logs and counts requests by route name, because paths contain speaker names."""

    def __init__(self, app: ASGIApp, recent_requests: RecentRequests) -> None:
        self._app, self._recent_requests = app, recent_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        header_value = next((value for name, value in scope["headers"] if name == REQUEST_ID_HEADER), b"")
        assigned_id = header_value.decode() if REQUEST_ID_PATTERN.fullmatch(header_value) else secrets.token_hex(12)
        request_id.set(assigned_id)
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.monotonic(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (REQUEST_ID_HEADER, assigned_id.encode())]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            self._record_request(getattr(scope.get("route"), "name", "unrouted"), status, time.monotonic() - start_time)

    def _record_request(self, route: str, status: int, duration_s: float) -> None:
        REQUESTS.labels(route, status).inc()
        REQUEST_SECONDS.labels(route).observe(duration_s)
        if route not in UNLOGGED_ROUTES or status >= 400:
            self._recent_requests.append((time.monotonic(), route, status, duration_s))
            log_fields = {"route": route, "status": status, "ms": round(1000 * duration_s, 1)}
            log.info("%s %d", route, status, extra=log_fields)
