"""Uvicorn's HTTP and WebSocket protocols, with limits on what a client can do before it authenticates.

Middleware cannot enforce these, because it sees a request only after its head is complete, and a WebSocket message
only after its last byte.
"""

import asyncio
from http import HTTPStatus
from typing import Any, override

from uvicorn._types import ASGIReceiveEvent, ASGISendEvent
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from earmark.api.problems import build_error_response
from earmark.base.admission import AdmissionControl, PendingConnection
from earmark.base.errors import ApiError, ErrorCode

CONNECTION_STATE_KEY = "connection"  # of the `PendingConnection` in an ASGI scope's state
HEAD_TIMEOUT_S = 10  # also for discarding the unread body of a rejected request
RESPONSE_TIMEOUT_S = 40  # exceeds the wait for a database connection, so that an outage gives a 503
WEBSOCKET_TIMEOUT_S = 15  # exceeds `TOKEN_TIMEOUT_S`, so that a silent client first receives an error message
MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADER_COUNT = 128
MAX_PIPELINED_REQUESTS = 16
MAX_WEBSOCKET_BYTES = 64 * 2**10
MAX_WEBSOCKET_MESSAGES = 16
# A read can return 256 KiB, which may parse into thousands of objects, so limits are checked after each slice of it.
HTTP_SLICE_BYTES = 16 * 2**10
WEBSOCKET_SLICE_BYTES = 256
# A real-time stream sends a frame every 20 ms. With many connections, each read waits to return several frames.
READ_DELAY_PER_CONNECTION_S, MAX_READ_DELAY_S = 0.002, 0.1
MAX_DELAYED_READ_BYTES = 32 * 2**10  # a larger read indicates a backlog, so the next one is not delayed


class LimitedHttpProtocol(HttpToolsProtocol):
    """A connection is pending from the start of each request until `AuthMiddleware` accepts the request's key."""

    def __init__(self, *args: Any, admission_control: AdmissionControl, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._connection = PendingConnection(admission_control, lambda: self.transport.abort())
        self.app_state = self.app_state | {CONNECTION_STATE_KEY: self._connection}
        self._is_idle = self._is_reading_request = self._is_discarding_authenticated_body = False
        self._unparsed_bytes = 0  # received since the parser last completed a head or passed on part of a body

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection.set_timeout(HEAD_TIMEOUT_S)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.release()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_idle or self._is_discarding_authenticated_body:
            self._is_idle = False
            self._connection.set_timeout(HEAD_TIMEOUT_S)
        slice_bytes = HTTP_SLICE_BYTES if self._connection.is_pending else len(data)
        for start in range(0, len(data), slice_bytes):
            if self.transport.is_closing() or self.transport.get_protocol() is not self:
                return
            self._unparsed_bytes += len(part := memoryview(data)[start : start + slice_bytes])
            super().data_received(part)
            if self._unparsed_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADER_COUNT:
                self._reject_oversized_head()
            elif self._unparsed_bytes:
                self._connection.add_bytes(len(part))

    @override
    def on_message_begin(self) -> None:
        self._is_reading_request = True
        super().on_message_begin()

    @override
    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._connection.abort()
        if len(self.headers) > MAX_HEADER_COUNT:
            self._reject_oversized_head()
        if self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        self._unparsed_bytes = 0
        if self.cycle is None or self.cycle.response_complete:
            self._connection.set_timeout(RESPONSE_TIMEOUT_S)
        super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._unparsed_bytes, self._is_reading_request, self._is_discarding_authenticated_body = 0, False, False
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete and not self.parser.should_upgrade():
            self._start_idling()

    @override
    def on_response_complete(self) -> None:
        has_next_request = bool(self.pipeline)
        super().on_response_complete()
        if self.transport.get_protocol() is not self:
            return
        if has_next_request:
            self._connection.set_timeout(RESPONSE_TIMEOUT_S)
        elif self._is_reading_request:
            # Most clients send the whole body before they read, so with a valid key each read renews the timeout.
            self._is_discarding_authenticated_body = not self._connection.is_pending and self.scope is self.cycle.scope
            self.cycle.body = bytearray()
            self._connection.set_timeout(HEAD_TIMEOUT_S)
        else:
            self._start_idling()

    @override
    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _start_idling(self) -> None:
        self._is_idle = True
        if self._connection.is_pending:
            self._connection.release()  # resets its byte count
            self._connection.set_timeout(self.timeout_keep_alive)

    def _reject_oversized_head(self) -> None:
        if self.transport.is_closing():
            return
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        detail = f"The request line and headers exceed {MAX_HEAD_BYTES >> 10} KiB or {MAX_HEADER_COUNT} fields."
        response = build_error_response(ApiError(ErrorCode.REQUEST_TOO_LARGE, detail, status=status))
        header_lines = [b"%b: %b" % header for header in response.raw_headers]
        status_line = f"HTTP/1.1 {status} {status.phrase}".encode()
        self.transport.write(b"\r\n".join([status_line, *header_lines, b"connection: close", b"", response.body]))
        self.transport.close()


class LimitedWebSocketProtocol(WebSocketsSansIOProtocol):
    """Parses only the start of the stream until the client authenticates.

    It then pauses reading instead of closing, because a valid client may send audio directly after its token.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._connection: PendingConnection = self.app_state[CONNECTION_STATE_KEY]
        self._connection.on_authenticated = self._parse_backlog
        self._backlog = b""
        self._parsed_bytes = self._last_read_bytes = 0
        self._is_discarding = False

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connection.set_timeout(WEBSOCKET_TIMEOUT_S)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.release()
        # Reference cycles would keep the buffers until the next garbage collection.
        self._backlog, self._connection.on_authenticated = b"", None
        self.conn.reader.discard()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            return
        self._last_read_bytes = len(data)
        if not (self._connection.is_pending and self.handshake_initiated):
            super().data_received(data)
            return
        offset = 0
        while offset < len(data) and not self._backlog and self._can_parse_more():
            super().data_received(part := data[offset : offset + WEBSOCKET_SLICE_BYTES])
            offset += len(part)
            self._parsed_bytes += len(part)
        self._backlog += data[offset:]
        if self._backlog and not self.transport.is_closing():
            self.transport.pause_reading()
            self._discard_backlog_if_rejected()
        self._connection.add_bytes(len(data))

    @override
    async def send(self, message: ASGISendEvent) -> None:
        await super().send(message)
        self._discard_backlog_if_rejected()

    @override
    async def receive(self) -> ASGIReceiveEvent:
        if self._connection.is_pending or self._last_read_bytes > MAX_DELAYED_READ_BYTES:
            return await super().receive()
        message = await self.queue.get()
        if self.read_paused and self.queue.empty():
            delay_s = min(READ_DELAY_PER_CONNECTION_S * len(self.connections), MAX_READ_DELAY_S)
            self.loop.call_later(delay_s, self._resume_reading)
        return message

    def _resume_reading(self) -> None:
        if self.read_paused and self.queue.empty() and not self.transport.is_closing():
            self.read_paused = False
            self.transport.resume_reading()

    def _can_parse_more(self) -> bool:
        is_within_limits = self._parsed_bytes < MAX_WEBSOCKET_BYTES and self.queue.qsize() < MAX_WEBSOCKET_MESSAGES
        return is_within_limits and not self.transport.is_closing()

    def _parse_backlog(self) -> None:
        backlog, self._backlog = self._backlog, b""
        if backlog and not self.transport.is_closing():
            super().data_received(backlog)
            if not self.read_paused and not self.transport.is_closing():
                self.transport.resume_reading()

    def _discard_backlog_if_rejected(self) -> None:
        """Half-close instead of awaiting the peer's close frame. Closing with unread data would reset the socket."""
        if self.close_sent and self._backlog and not self.transport.is_closing():
            self._backlog, self._is_discarding = b"", True
            self.transport.write_eof()
            self.transport.resume_reading()
