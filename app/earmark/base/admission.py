"""Limits on the count, buffered bytes and lifetime of connections that have not authenticated."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MAX_PENDING_CONNECTIONS = 1024
MAX_PENDING_BYTES = 32 * 2**20


class AdmissionControl:
    """The unauthenticated connections of one process, on all of its listeners. Use it on the event loop only.

    At a limit it aborts the oldest connections. Rejecting new ones would let idle sockets lock out valid clients,
    which authenticate within milliseconds.
    """

    def __init__(self) -> None:
        self._bytes_by_connection: dict[PendingConnection, int] = {}  # oldest first
        self._total_bytes = 0

    def add_connection(self, connection: PendingConnection) -> None:
        self._bytes_by_connection.setdefault(connection, 0)
        if len(self._bytes_by_connection) > MAX_PENDING_CONNECTIONS:
            next(iter(self._bytes_by_connection)).abort()

    def add_bytes(self, connection: PendingConnection, byte_count: int) -> None:
        if connection not in self._bytes_by_connection:
            return
        self._bytes_by_connection[connection] += byte_count
        self._total_bytes += byte_count
        while self._total_bytes > MAX_PENDING_BYTES:
            next(holder for holder, held_bytes in self._bytes_by_connection.items() if held_bytes).abort()

    def remove_connection(self, connection: PendingConnection) -> None:
        self._total_bytes -= self._bytes_by_connection.pop(connection, 0)


class PendingConnection:
    """One connection's entry in `AdmissionControl`. `abort_transport` must close its socket without blocking."""

    def __init__(self, admission_control: AdmissionControl, abort_transport: Callable[[], object]) -> None:
        self._admission_control, self._abort_transport = admission_control, abort_transport
        self._timer: asyncio.TimerHandle | None = None
        self.on_authenticated: Callable[[], object] | None = None

    @property
    def is_pending(self) -> bool:
        return self._timer is not None

    def set_timeout(self, timeout_s: float) -> None:
        """Count the connection as unauthenticated, and abort it after `timeout_s`. Replaces an earlier timeout."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(timeout_s, self.abort)
        self._admission_control.add_connection(self)

    def add_bytes(self, byte_count: int) -> None:
        """Count bytes that stay buffered until the connection authenticates. This may abort any pending connection."""
        self._admission_control.add_bytes(self, byte_count)

    def release(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._admission_control.remove_connection(self)

    def abort(self) -> None:
        self.release()
        self._abort_transport()


current_connection: ContextVar[PendingConnection | None] = ContextVar("current_connection", default=None)


def mark_authenticated() -> None:
    """Lift the limits from the connection that the current task serves, if there is one."""
    if (connection := current_connection.get()) and connection.is_pending:
        connection.release()
        if connection.on_authenticated:
            connection.on_authenticated()


@contextmanager
def limit_until_authenticated(
    admission_control: AdmissionControl, abort_transport: Callable[[], object], timeout_s: float
) -> Iterator[PendingConnection]:
    """Apply the limits to the connection that the block serves, until the block calls `mark_authenticated`."""
    connection = PendingConnection(admission_control, abort_transport)
    connection.set_timeout(timeout_s)
    try:
        with current_connection.set(connection):
            yield connection
    finally:
        connection.release()
