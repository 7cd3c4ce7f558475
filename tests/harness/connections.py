"""Raw connections to a local service that never authenticate."""

import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: earmark\r\n\r\n"
WEBSOCKET_HANDSHAKE = (
    b"GET /v1/calls/stream?encoding=mulaw HTTP/1.1\r\nHost: earmark\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
MAX_FRAME_BYTES = 4 * 2**20
# A masked binary frame of the maximum size, without its last byte.
PARTIAL_FRAME = struct.pack("!BBQI", 0x82, 0xFF, MAX_FRAME_BYTES, 0) + bytes(MAX_FRAME_BYTES - 1)


@contextmanager
def open_connections(port: int, count: int, data: bytes = b"") -> Iterator[list[socket.socket]]:
    """Open `count` connections to the loopback `port`, and send `data` on each."""
    with ExitStack() as stack:
        connections = []
        for _ in range(count):
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)))
            connections[-1].sendall(data)
        yield connections


@contextmanager
def send_partial_frames(port: int, count: int) -> Iterator[list[socket.socket]]:
    """Open `count` keyless WebSockets, and send as much of `PARTIAL_FRAME` on each as the service accepts."""
    with open_connections(port, count, WEBSOCKET_HANDSHAKE) as connections:
        for connection in connections:
            assert connection.recv(4096).startswith(b"HTTP/1.1 101")
            connection.setblocking(False)
        unsent_data = dict.fromkeys(connections, memoryview(PARTIAL_FRAME))
        last_progress_time = time.monotonic()
        while time.monotonic() - last_progress_time < 0.5:
            for connection, data in unsent_data.items():
                with suppress(BlockingIOError, ConnectionError):
                    if sent_bytes := connection.send(data):
                        unsent_data[connection], last_progress_time = data[sent_bytes:], time.monotonic()
            time.sleep(0.02)
        yield connections


def read_until_closed(connection: socket.socket, timeout_s: float = 30) -> bytes:
    """Raises `TimeoutError` if the service sends nothing and keeps the connection open for `timeout_s`."""
    connection.settimeout(timeout_s)
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            received += chunk
    return received
