"""One recording session: its SIP dialog, and its transport for the call handler."""

import asyncio
import logging
import time
from collections.abc import Callable

from aiosipua import SipRequest, SipResponse, create_dialog_from_request
from aiosipua.dialog import remote_cseq_valid
from aiosipua.session_timer import DEFAULT_MIN_SE, parse_session_expires
from aiosipua.utils import format_addr
from pydantic import BaseModel

from earmark.audio.formats import AudioOptions
from earmark.base.errors import ApiError
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.siprec.depacketizer import AudioChunk
from earmark.streaming.siprec.flow import Flow, Retransmitter
from earmark.streaming.siprec.media import MediaSession
from earmark.streaming.siprec.messages import (
    METADATA_TYPES,
    Address,
    SipError,
    get_sequence_number,
    quote_text,
    split_body,
)
from earmark.streaming.siprec.rtp import MAX_CONSECUTIVE_INVALID_PACKETS
from earmark.streaming.transport import StreamClosed, make_malformed_frame_error
from earmark_core.features.utterance import RATE_HZ

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
MAX_SESSION_EXPIRES_S = 24 * 3600
CAPABILITY_HEADERS = {
    "Allow": "INVITE, ACK, BYE, CANCEL, OPTIONS, UPDATE, INFO",
    "Accept": ", ".join(["application/sdp", "multipart/mixed", *METADATA_TYPES]),
    "Supported": "siprec, timer",
}
MISDECLARED_AUDIO_REMEDY = "Check that the RTP payload is in the codec of its payload type."


class RecordingSession:
    """SIPREC has no channel for results. Clients read them by call id or receive them as webhooks."""

    def __init__(
        self,
        invite: SipRequest,
        flow: Flow,
        local_address: Address,
        media: MediaSession,
        send_request: Callable[[SipRequest, Flow], None],
    ) -> None:
        self._local_address, self._media, self._send_request = local_address, media, send_request
        self.flow = flow
        self.dialog = create_dialog_from_request(invite)
        self.dialog.route_set = invite.headers.get("record-route")  # aiosipua reverses it, as only a client should
        self.decoder = StreamDecoder(AudioOptions(encoding="s16le", sample_rate=RATE_HZ), MISDECLARED_AUDIO_REMEDY)
        self._is_confirmed = self._has_received_bye = self._expects_answer = False
        self._retransmitter: Retransmitter | None = None
        self._invite_sequence_number = 0
        self._expiry_s: float | None = None
        self._end: StreamClosed | ApiError | None = None

    def accept_request(self, request: SipRequest, *, has_offer: bool) -> SipResponse:
        """Return the 200 response to an INVITE or UPDATE whose body has been applied."""
        is_sips = self.flow.transport == "TLS" and request.uri.lower().startswith("sips:")
        address = format_addr(*self._local_address)
        uri = f"sips:earmark@{address}" if is_sips else f"sip:earmark@{address};transport={self.flow.transport.lower()}"
        response = self.dialog.create_response(request, 200, contact=f"<{uri}>;+sip.srs")
        for name, value in (CAPABILITY_HEADERS | self._restart_session_timer(request)).items():
            response.set_header(name, value)
        for route in request.headers.get("record-route"):
            response.add_header("Record-Route", route)
        if has_offer or request.method == "INVITE":
            response.content_type = "application/sdp"
            response.text = self._media.describe_streams(is_offer=not has_offer)
        if request.method == "INVITE":
            self._stop_retransmission()
            self._expects_answer, self._invite_sequence_number = not has_offer, get_sequence_number(request)
            self._retransmitter = Retransmitter(self.flow, bytes(response), self._drop_call)
        return response

    def _restart_session_timer(self, request: SipRequest) -> dict[str, str]:
        """Use a session timer (RFC 4028) if the peer requests one and will refresh it. Return the response headers."""
        interval_s, refresher = parse_session_expires(
            request.get_header("session-expires") or request.get_header("x") or ""
        )
        self._expiry_s = None
        options = request.headers.get("supported") + request.headers.get("require")
        if "timer" not in options or refresher == "uas" or interval_s <= 0:
            return {}
        self._expiry_s = time.monotonic() + min(max(interval_s, DEFAULT_MIN_SE), MAX_SESSION_EXPIRES_S)
        return {"Session-Expires": f"{interval_s};refresher=uac", "Require": "timer"}

    def handle_ack(self, request: SipRequest) -> None:
        self._is_confirmed = True
        if get_sequence_number(request) != self._invite_sequence_number:
            return
        self._stop_retransmission()
        if self._expects_answer and not self._end:  # after the end, an answer would bind new ports
            self._expects_answer = False
            self._media.apply_body(split_body(request))

    def handle_request(self, request: SipRequest, flow: Flow) -> SipResponse:
        """Return the response to a request in this dialog, other than ACK."""
        if not remote_cseq_valid(self.dialog, request):
            raise SipError(500, "CSeq is not above that of the previous request.")
        if self._end and request.method != "BYE":
            raise SipError(481, "The recording session has ended.")
        self.flow, self._is_confirmed = flow, True  # the request's tag proves receipt of the 200, as an ACK does
        if request.method == "BYE":
            self._has_received_bye = True
            self.end_call(StreamClosed("end"))
        elif request.method in ("INVITE", "UPDATE"):
            body = split_body(request)
            self._media.apply_body(body)
            return self.accept_request(request, has_offer=body.sdp is not None)
        return self.dialog.create_response(request, 200)

    def end_call(self, cause: StreamClosed | ApiError) -> None:
        """End the call once the audio that has arrived is processed."""
        if not self._end:
            self._end = cause
            self._stop_retransmission()
            self._media.flush_audio()
            self._media.close()  # frees the ports, although scoring may still have a backlog

    def _drop_call(self) -> None:
        self.end_call(StreamClosed("dropped"))

    def _stop_retransmission(self) -> None:
        if self._retransmitter:
            self._retransmitter.cancel()

    async def receive_audio(self) -> AudioChunk:
        # Audio is used only after the ACK, which a sender with a forged address cannot construct.
        while not (self._is_confirmed and self._media.chunks):
            if self._end:
                raise self._end
            await asyncio.sleep(POLL_INTERVAL_S)
            if self._is_confirmed and not self._end:
                self._poll_media()
                if self._media.is_on_hold:
                    self._media.chunks.append(b"")  # resets the idle timeout
        return self._media.chunks.popleft()

    def _poll_media(self) -> None:
        self._media.poll_sockets()
        if self._media.has_failed:
            detail = f"{MAX_CONSECUTIVE_INVALID_PACKETS} consecutive RTP packets were malformed or not authentic."
            self.end_call(make_malformed_frame_error(detail))
        elif self._media.has_unchecked_audio:  # an error withdraws a match, which nothing would confirm any more
            self.end_call(make_malformed_frame_error("The customer no longer has exactly one unmixed stream."))
        elif self._expiry_s and time.monotonic() > self._expiry_s:
            self._drop_call()

    async def send_message(self, message: BaseModel) -> None:
        pass

    async def close(self, outcome: str | ApiError) -> None:
        self._stop_retransmission()
        self._end = self._end or StreamClosed("dropped")
        self._media.close()
        if isinstance(outcome, ApiError):
            log.warning("A SIPREC session from %s ended with %s", self.flow.host, outcome.code)
        elif not self._media.has_identified_customer:
            log.warning("A SIPREC session from %s ended, and its rule had selected no stream", self.flow.host)
        if not self._has_received_bye:
            host, port = self._local_address
            bye = self.dialog.create_request("BYE", via_host=host, via_port=port, via_transport=self.flow.transport)
            cause = outcome.code if isinstance(outcome, ApiError) else outcome
            bye.set_header("Reason", f"SIP;text={quote_text(cause)}")
            self._send_request(bye, self.flow)
