"""The SIP user agent server: transactions, authentication and dispatch to recording sessions.

aiosipua's own server has no authentication, and treats a retransmitted INVITE as a new request.
"""

import asyncio
import hashlib
import logging
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from aiosipua import SipMessage, SipRequest, SipResponse
from cachetools import TTLCache

from earmark.access.principals import create_adapter_principal
from earmark.base.errors import ErrorCode
from earmark.db.outage import to_api_error
from earmark.schemas.streaming import CallRequest
from earmark.streaming.sessions import SessionManager
from earmark.streaming.siprec.digest import DigestAuthenticator
from earmark.streaming.siprec.flow import TRANSACTION_TIMEOUT_S, Flow, Retransmitter
from earmark.streaming.siprec.media import MediaSession
from earmark.streaming.siprec.messages import (
    Address,
    SipError,
    build_error_response,
    build_response,
    split_body,
    stamp_via,
    validate_request,
)
from earmark.streaming.siprec.rtp import PortAllocator
from earmark.streaming.siprec.session import CAPABILITY_HEADERS, RecordingSession
from earmark.streaming.siprec.settings import SiprecSettings
from earmark.streaming.transport import make_malformed_frame_error

log = logging.getLogger(__name__)

SUPPORTED_EXTENSIONS = {"siprec", "timer", "100rel"}  # 100rel holds trivially: no provisional response but 100 is sent
RESPONSE_CACHE_BYTES = 16 * 2**20
REJECTION_CACHE_BYTES = 2**20
LOG_INTERVAL_S, MAX_LOGS_PER_INTERVAL = 10, 20
SIP_STATUSES = {404: 404, 500: 500, 503: 503}  # by HTTP status; any other is 403

type DialogId = tuple[str, str, str]  # Call-ID, local tag, remote tag


class UserAgentServer:
    def __init__(self, settings: SiprecSettings, session_manager: SessionManager) -> None:
        self._settings, self._session_manager = settings, session_manager
        self._ports = PortAllocator(settings)
        password = settings.password
        self._digest = DigestAuthenticator(settings.username, password.get_secret_value()) if password else None
        self._sessions: dict[DialogId, RecordingSession] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # The last response of each authenticated transaction. It is empty until there is one.
        self._responses: TTLCache[bytes, bytes] = _create_response_cache(RESPONSE_CACHE_BYTES)
        # A separate cache, so that unauthenticated requests evict no authenticated transaction.
        self._rejections: TTLCache[tuple[bytes, str], bytes] = _create_response_cache(REJECTION_CACHE_BYTES)
        self._pending_requests: dict[str | None, Retransmitter] = {}  # by Via branch
        self._recent_logs: TTLCache[tuple[str, str], bool] = TTLCache(MAX_LOGS_PER_INTERVAL, LOG_INTERVAL_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for retransmitter in self._pending_requests.values():
            retransmitter.cancel()

    def log_rejection(self, host: str, detail: str) -> None:
        self._recent_logs.expire()
        if (host, detail) not in self._recent_logs and len(self._recent_logs) < MAX_LOGS_PER_INTERVAL:
            self._recent_logs[host, detail] = True
            log.warning("SIPREC rejected a message from %s: %s", host, detail)

    def handle_message(self, data: bytes, flow: Flow) -> bool:
        """Process one message, and return whether it authenticated its sender."""
        try:
            message = SipMessage.parse(data.lstrip(b"\r\n"))
            if isinstance(message, SipResponse):
                if message.status_code >= 200 and (vias := message.via):
                    self._complete_request(vias[0].branch)
                return False
            flow = replace(flow, peer=stamp_via(message, flow.peer))
        except ValueError:
            self.log_rejection(flow.host, "It is not SIP, or has no valid Via.")
            return False
        session = self._find_session(message, flow)
        try:
            validate_request(message)
            return self._handle_request(message, flow, session)
        except SipError as error:
            if session and error.status == 400:  # the stream's format or its sender is no longer known
                session.end_call(make_malformed_frame_error(error.detail))
            self._reject_request(message, flow, error)
            return False

    def _find_session(self, request: SipRequest, flow: Flow) -> RecordingSession | None:
        """The random local tag authenticates a request in a dialog."""
        local_tag, remote_tag = (address and address.tag for address in (request.to_addr, request.from_addr))
        session = self._sessions.get((request.call_id or "", local_tag or "", remote_tag or ""))
        return session if session and (flow.is_trusted or flow.host == session.flow.host) else None

    def _handle_request(self, request: SipRequest, flow: Flow, session: RecordingSession | None) -> bool:
        if request.method == "ACK":
            if session:
                session.handle_ack(request)
            return bool(session)
        if (response := self._responses.get(_get_transaction_key(request, flow))) is not None:
            if response:
                flow.send_message(response)
            return False
        if request.method == "CANCEL":  # an INVITE is answered without delay, so the peer then sends BYE
            is_known = _get_transaction_key(request, flow, "INVITE") in self._responses
            flow.send_message(bytes(build_response(request, 200 if is_known else 481)))
            return False
        if request.method not in CAPABILITY_HEADERS["Allow"].split(", "):
            raise SipError(405, "The method is not supported.", {"Allow": CAPABILITY_HEADERS["Allow"]})
        if unsupported := set(request.headers.get("require")) - SUPPORTED_EXTENSIONS - {""}:
            raise SipError(420, "A required extension is not supported.", {"Unsupported": ", ".join(unsupported)})
        if session:
            self._responses[_get_transaction_key(request, flow)] = b""
            self._send_response(request, flow, bytes(session.handle_request(request, flow)))
            return True
        if (request.to_addr and request.to_addr.tag) or request.method not in ("INVITE", "OPTIONS"):
            raise SipError(481, "There is no such recording session.")
        if request.method == "OPTIONS":
            flow.send_message(bytes(build_response(request, 200, CAPABILITY_HEADERS)))
            return False
        if self._digest:
            self._digest.authenticate_request(request, flow.host)
        self._responses[_get_transaction_key(request, flow)] = b""
        self._start_session(request, flow)
        return True

    def _send_response(self, request: SipRequest, flow: Flow, data: bytes) -> None:
        if (key := _get_transaction_key(request, flow)) in self._responses:
            self._responses[key] = data
        flow.send_message(data)

    def _reject_request(self, request: SipRequest, flow: Flow, error: SipError) -> None:
        """A retransmission gets the same tag and nonce (RFC 3261 §8.2.7). A peer may abort on a second challenge."""
        if error.status != 401:
            self.log_rejection(flow.host, f"{error.status} {error.detail}")
        if request.method != "ACK":
            key, data = (_get_transaction_key(request, flow), error.detail), bytes(build_error_response(request, error))
            self._send_response(request, flow, self._rejections.setdefault(key, data))

    def _start_session(self, invite: SipRequest, flow: Flow) -> None:
        if not (rule := next((rule for rule in self._settings.rules if rule.matches_request(invite)), None)):
            raise SipError(404, "No rule of EARMARK_SIPREC_RULES matches the INVITE.")
        call_requests, body = rule.build_call_requests(invite), split_body(invite)
        if body.sdp is None:
            raise SipError(488, "The first INVITE has no SDP offer.")
        local_address = self._get_local_address(flow)
        media = MediaSession(self._settings, self._ports, rule, local_address[0], flow.host)
        session = RecordingSession(invite, flow, local_address, media, self._send_request)
        media.apply_body(body)
        if flow.transport != "UDP":  # over UDP, the peer's retransmissions recover a lost final response
            self._send_response(invite, flow, bytes(build_response(invite, 100)))
        task = asyncio.create_task(self._run_session(session, invite, rule.group, call_requests))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: media.close())

    async def _run_session(
        self, session: RecordingSession, invite: SipRequest, group: str, call_requests: list[CallRequest]
    ) -> None:
        principal = create_adapter_principal("siprec", group)
        async with AsyncExitStack() as stack:
            for request in call_requests:
                try:
                    call = await stack.enter_async_context(self._session_manager.open_call(principal, group, request))
                    break
                except Exception as error:
                    api_error = to_api_error(error)
                    if api_error.code != ErrorCode.CALL_EXISTS or request is call_requests[-1]:
                        if api_error.status == 500:
                            log.exception("A SIPREC call could not be opened")
                        status = SIP_STATUSES.get(api_error.status, 403)
                        return self._reject_request(invite, session.flow, SipError(status, api_error.code))
            self._sessions[session.dialog.id] = session
            stack.callback(self._sessions.pop, session.dialog.id)
            self._send_response(invite, session.flow, bytes(session.accept_request(invite, has_offer=True)))
            return await call.run(session)

    def _send_request(self, request: SipRequest, flow: Flow) -> None:
        flow.send_message(data := bytes(request))
        if flow.transport == "UDP":
            branch = request.via[0].branch
            self._pending_requests[branch] = Retransmitter(flow, data, partial(self._complete_request, branch))

    def _complete_request(self, branch: str | None) -> None:
        if retransmitter := self._pending_requests.pop(branch, None):
            retransmitter.cancel()

    def _get_local_address(self, flow: Flow) -> Address:
        """Return the address that the peer uses to reach this listener."""
        settings = self._settings
        port = settings.tls_port if flow.transport == "TLS" else settings.port
        assert port
        if settings.public_address or not settings.host.is_unspecified:
            return str(settings.public_address or settings.host), port
        with socket.socket(socket.AF_INET6 if ":" in flow.host else socket.AF_INET, socket.SOCK_DGRAM) as route_socket:
            route_socket.connect(flow.peer)  # selects a route, and sends nothing
            return route_socket.getsockname()[0], port


def _create_response_cache[KeyT](max_bytes: int) -> TTLCache[KeyT, bytes]:
    return TTLCache(max_bytes, TRANSACTION_TIMEOUT_S, getsizeof=lambda response: len(response) + 256)


def _get_transaction_key(request: SipRequest, flow: Flow, method: str | None = None) -> bytes:
    sequence_number = (request.get_header("cseq") or "").split()[:1]
    fields = flow.host, request.via[0].branch, request.call_id, sequence_number, method or request.method
    return hashlib.sha256(repr(fields).encode()).digest()
