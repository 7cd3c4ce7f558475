"""SIP over UDP, TCP and TLS, with the limits that apply before authentication."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager
from typing import Any, override

from cachetools import TTLCache

from earmark.base.admission import AdmissionControl, limit_until_authenticated
from earmark.base.errors import StartupError
from earmark.state.app_state import AppState
from earmark.streaming.sessions import SessionManager
from earmark.streaming.siprec.flow import Flow
from earmark.streaming.siprec.messages import MAX_MESSAGE_BYTES, Address, read_message
from earmark.streaming.siprec.settings import ENV_PREFIX, SiprecSettings, read_siprec_settings
from earmark.streaming.siprec.user_agent import UserAgentServer

log = logging.getLogger(__name__)

MAX_TRUSTED_CONNECTIONS = 256
AUTHENTICATION_TIMEOUT_S = 10
MESSAGE_TIMEOUT_S = 10  # from a message's first byte to its last
MAX_UNTRUSTED_BYTES_PER_SECOND = 2**19  # per host
MIN_MESSAGE_COST_BYTES = 2048
MAX_TRACKED_HOSTS = 4096
MAX_WRITE_BUFFER_BYTES = 2**18
UDP_RECEIVE_BUFFER_BYTES = 2**21  # for a burst of INVITEs; the kernel may grant less
ACCEPT_RETRY_DELAY_S = 0.1


class SipListener(asyncio.DatagramProtocol):
    def __init__(
        self, settings: SiprecSettings, user_agent: UserAgentServer, admission_control: AdmissionControl
    ) -> None:
        self._settings, self._user_agent, self._admission_control = settings, user_agent, admission_control
        self._udp_transport: asyncio.DatagramTransport | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._trusted_slots = asyncio.Semaphore(MAX_TRUSTED_CONNECTIONS)
        self._used_bytes: TTLCache[tuple[str, int], int] = TTLCache(MAX_TRACKED_HOSTS, 1)  # by host and second

    async def start_serving(self, sockets: dict[str, socket.socket]) -> None:
        if "UDP" in sockets:
            loop = asyncio.get_running_loop()
            self._udp_transport, _ = await loop.create_datagram_endpoint(lambda: self, sock=sockets["UDP"])
            self._create_task(self._accept_connections(sockets["TCP"], None))
        if "TLS" in sockets:
            self._create_task(self._accept_connections(sockets["TLS"], self._settings.create_tls_context()))

    async def close(self) -> None:
        await self._user_agent.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._udp_transport:
            self._udp_transport.close()

    def _create_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _is_allowed(self, host: str) -> bool:
        if not self._settings.allowed_networks or self._settings.is_in_allowed_network(host):
            return True
        self._user_agent.log_rejection(host, f"The address is not in {ENV_PREFIX}ALLOWED_NETWORKS.")
        return False

    def dispatch_message(self, data: bytes, flow: Flow) -> None:
        """Pass a message to the user agent, unless its sender has used its quota of unauthenticated bytes."""
        quota_key = flow.host, int(asyncio.get_running_loop().time())
        used_bytes = self._used_bytes.get(quota_key, 0)
        if not flow.is_trusted and used_bytes >= MAX_UNTRUSTED_BYTES_PER_SECOND:
            self._user_agent.log_rejection(flow.host, "It sends too many unauthenticated messages.")
            return
        try:
            flow.is_trusted |= bool(data.strip()) and self._user_agent.handle_message(data, flow)
        except Exception:  # must not close a socket that other calls share
            log.exception("A SIP message from %s could not be processed", flow.host)
        if not flow.is_trusted:
            self._used_bytes[quota_key] = used_bytes + max(len(data), MIN_MESSAGE_COST_BYTES)

    @override
    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        if self._is_allowed(addr[0]):
            flow = Flow("UDP", addr[:2], self._send_datagram, is_trusted=bool(self._settings.allowed_networks))
            self.dispatch_message(data, flow)

    def _send_datagram(self, data: bytes, address: Address) -> None:
        transport = self._udp_transport
        if not transport or transport.is_closing():
            return
        if transport.get_write_buffer_size() < MAX_WRITE_BUFFER_BYTES:  # type: ignore[attr-defined]  # not in the stubs
            transport.sendto(data, address)

    async def _accept_connections(self, server_socket: socket.socket, tls_context: ssl.SSLContext | None) -> None:
        """Accept without `start_server`, so that the address check and the limits precede the TLS handshake."""
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(server_socket)
            except OSError:  # for example, no file descriptor is free
                await asyncio.sleep(ACCEPT_RETRY_DELAY_S)
                continue
            if self._is_allowed(address[0]):
                self._create_task(self._serve_connection(connection, address[:2], tls_context))
            else:
                connection.close()
            await asyncio.sleep(0)  # starts the task, which applies the limits

    async def _serve_connection(self, connection: socket.socket, peer: Address, context: ssl.SSLContext | None) -> None:
        task, reader = asyncio.current_task(), asyncio.StreamReader(MAX_MESSAGE_BYTES)
        assert task
        try:
            with ExitStack() as stack:
                stack.enter_context(connection)
                with limit_until_authenticated(self._admission_control, task.cancel, AUTHENTICATION_TIMEOUT_S) as entry:
                    entry.add_bytes(2 * MAX_MESSAGE_BYTES)  # the reader's buffer
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                        lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=context
                    )
                    stack.pop_all()  # the transport now owns the socket
                    stack.callback(transport.abort)
                    is_trusted = bool(self._settings.allowed_networks or (context and self._settings.tls_client_ca))
                    flow = Flow("TLS" if context else "TCP", peer, _create_writer(transport), is_trusted)
                    while not flow.is_trusted:
                        await self._receive_message(reader, flow)
                await self._serve_trusted_connection(reader, flow)
        except TimeoutError:
            self._user_agent.log_rejection(peer[0], f"A message was incomplete after {MESSAGE_TIMEOUT_S} s.")
        except (ValueError, ssl.SSLError) as error:
            self._user_agent.log_rejection(peer[0], str(error))
        except OSError, asyncio.IncompleteReadError:
            pass  # the dialogs outlive the connection

    async def _serve_trusted_connection(self, reader: asyncio.StreamReader, flow: Flow) -> None:
        if self._trusted_slots.locked():
            raise ValueError(f"There are already {MAX_TRUSTED_CONNECTIONS} authenticated connections.")
        async with self._trusted_slots:
            while True:
                await self._receive_message(reader, flow)

    async def _receive_message(self, reader: asyncio.StreamReader, flow: Flow) -> None:
        n_newline_bytes = 0
        while (first_byte := await reader.readexactly(1)) in b"\r\n":
            if (n_newline_bytes := n_newline_bytes + 1) == 4:
                flow.send_message(b"\r\n")  # answers a keep-alive (RFC 5626 §4.4.1)
                break
        else:
            async with asyncio.timeout(MESSAGE_TIMEOUT_S):
                data = await read_message(reader, first_byte)
            self.dispatch_message(data, flow)
        await asyncio.sleep(0)  # buffered messages must not block the event loop


def _create_writer(transport: asyncio.Transport) -> Callable[[bytes, Address], None]:
    def write_message(data: bytes, _: Address) -> None:
        if transport.is_closing():
            return
        if transport.get_write_buffer_size() > MAX_WRITE_BUFFER_BYTES:
            transport.abort()
        else:
            transport.write(data)

    return write_message


def _bind_sockets(settings: SiprecSettings, stack: ExitStack) -> dict[str, socket.socket]:
    host, family = str(settings.host), socket.AF_INET6 if settings.host.version == 6 else socket.AF_INET
    sockets = {}
    if settings.port:
        sockets["UDP"] = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        sockets["UDP"].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, UDP_RECEIVE_BUFFER_BYTES)
        sockets["UDP"].bind((host, settings.port))
    for transport, port in (("TCP", settings.port), ("TLS", settings.tls_port)):
        if port:
            sockets[transport] = stack.enter_context(socket.create_server((host, port), family=family))
            sockets[transport].setblocking(False)
    return sockets


def _make_bind_error(error: OSError) -> StartupError:
    return StartupError(f"Cannot listen on {ENV_PREFIX}HOST with {ENV_PREFIX}PORT or _TLS_PORT: {error.strerror}.")


def validate_siprec_setup() -> None:
    """Raise `StartupError` for invalid settings or certificates, or a port in use. Call it before forking."""
    settings = read_siprec_settings()
    settings.create_tls_context()
    try:
        with ExitStack() as stack:
            _bind_sockets(settings, stack)
    except OSError as error:
        raise _make_bind_error(error) from None


@asynccontextmanager
async def serve_siprec(
    settings: SiprecSettings, state: AppState, session_manager: SessionManager
) -> AsyncIterator[None]:
    """Listen on the configured ports, if any.

    All messages of a dialog must reach one process. Of sibling processes, the first to bind the ports serves them, and
    if it exits, its replacement does.
    """
    with ExitStack() as stack:
        try:
            sockets = _bind_sockets(settings, stack)
        except OSError as error:
            if not (state.settings.processes > 1 and error.errno == errno.EADDRINUSE):
                raise _make_bind_error(error) from None
            stack.close()
            sockets = {}
        if not sockets:
            yield
            return
        logging.getLogger("aiosipua").setLevel(logging.ERROR)  # its warnings on malformed input are not rate limited
        listener = SipListener(
            settings, UserAgentServer(settings, session_manager), state.get_component(AdmissionControl)
        )
        await listener.start_serving(sockets)
        log.info("SIPREC is listening on %s over %s", settings.host, ", ".join(sockets))
        try:
            yield
        finally:
            await listener.close()
