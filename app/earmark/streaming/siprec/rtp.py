"""The RTP and RTCP sockets of one media stream."""

import logging
import math
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle, islice

import pylibsrtp
from aiortp import RtcpRrPacket, RtcpSdesPacket, RtpPacket, StreamStatistics, is_rtcp
from aiortp.packet import RtcpReceiverInfo, RtcpSourceInfo

from earmark.streaming.siprec.depacketizer import ReceivedPacket
from earmark.streaming.siprec.messages import Address, SipError
from earmark.streaming.siprec.sdp import RTP_CLOCK_RATE_HZ, RemoteStream
from earmark.streaming.siprec.settings import SiprecSettings
from earmark.streaming.siprec.srtp import SrtpContext

log = logging.getLogger(__name__)

MAX_PACKET_BYTES = 1500
MAX_PACKETS_PER_READ = 512
RECEIVE_BUFFER_BYTES = 2**19  # holds several seconds of packets while the process is busy
RTCP_READ_INTERVAL_S = 1
MAX_CONSECUTIVE_INVALID_PACKETS = 50
VALID_PACKET_TIMEOUT_S = 1  # injected packets must not end a call whose valid packets are still arriving
RTCP_CNAME = 1


class PortAllocator:
    """Binds port pairs in rotation, so that an ended call's last packets do not reach the next call."""

    def __init__(self, settings: SiprecSettings) -> None:
        self._host = str(settings.host)
        self._family = socket.AF_INET6 if settings.host.version == 6 else socket.AF_INET
        self._n_pairs, self._ports = len(settings.even_rtp_ports), cycle(settings.even_rtp_ports)

    def bind_pair(self) -> list[socket.socket]:
        for port in islice(self._ports, self._n_pairs):
            with suppress(OSError), ExitStack() as stack:
                sockets = [stack.enter_context(socket.socket(self._family, socket.SOCK_DGRAM)) for _ in range(2)]
                for offset, media_socket in enumerate(sockets):
                    media_socket.bind((self._host, port + offset))
                    media_socket.setblocking(False)
                sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
                stack.pop_all()
                return sockets
        raise SipError(503, "No port of EARMARK_SIPREC_RTP_PORTS is free.")


class RtpReceiver:
    """The sockets are polled, so the kernel's buffer bounds the backlog and a flood costs a bounded number of reads."""

    def __init__(self, settings: SiprecSettings, ports: PortAllocator, remote: RemoteStream, peer_host: str) -> None:
        self._settings, self._peer_host = settings, peer_host
        self._rtp_socket, self._rtcp_socket = ports.bind_pair()
        self.port: int = self._rtp_socket.getsockname()[1]
        self.srtp: SrtpContext | None = None
        self._local_ssrc, self._remote_ssrc = secrets.randbits(32), -1
        self._statistics = StreamStatistics(RTP_CLOCK_RATE_HZ)
        self._rtcp_read_s = self._report_sent_s = 0.0
        self._n_consecutive_invalid, self._valid_packet_s = 0, -math.inf
        self._has_logged_sender = False
        self.set_remote(remote)

    def set_remote(self, remote: RemoteStream) -> None:
        self.remote = remote
        self.srtp = SrtpContext(remote.crypto, self.srtp) if remote.crypto else None

    @property
    def has_failed(self) -> bool:
        is_timed_out = time.monotonic() - self._valid_packet_s >= VALID_PACKET_TIMEOUT_S
        return is_timed_out and self._n_consecutive_invalid >= MAX_CONSECUTIVE_INVALID_PACKETS

    def close(self) -> None:
        self._rtp_socket.close()
        self._rtcp_socket.close()

    def read_packets(self) -> list[tuple[ReceivedPacket, Address]]:
        """Return the valid RTP packets that have arrived, with their senders, and answer RTCP."""
        now_s, packets = time.monotonic(), []
        for data, sender in self._read_datagrams(self._rtp_socket):
            if is_rtcp(data):
                self._answer_rtcp(self._rtp_socket, data, sender)
            elif packet := self._parse_packet(data):
                packets.append((ReceivedPacket(packet, self.remote.encodings.get(packet.payload_type), now_s), sender))
        if now_s - self._rtcp_read_s >= RTCP_READ_INTERVAL_S:
            self._rtcp_read_s = now_s
            for data, sender in self._read_datagrams(self._rtcp_socket):
                self._answer_rtcp(self._rtcp_socket, data, sender)
        return packets

    def _read_datagrams(self, media_socket: socket.socket) -> Iterator[tuple[bytes, Address]]:
        for _ in range(MAX_PACKETS_PER_READ):
            try:
                data, sender = media_socket.recvfrom(MAX_PACKET_BYTES + 1)
            except OSError:  # usually BlockingIOError
                return
            if sender[0] in (self._peer_host, self.remote.host) or self._settings.is_in_allowed_network(sender[0]):
                yield data, sender
            elif not self._has_logged_sender:
                self._has_logged_sender = True
                log.warning("SIPREC ignores media from %s, which is not in the SDP or an allowed network", sender[0])

    def _parse_packet(self, data: bytes) -> RtpPacket | None:
        if data[:1] < b"\x04":  # an empty or STUN keep-alive (RFC 6263, RFC 7983)
            return None
        try:
            if len(data) > MAX_PACKET_BYTES:
                raise ValueError(f"The packet exceeds {MAX_PACKET_BYTES} bytes.")
            packet = RtpPacket.parse(self.srtp.unprotect_rtp(data) if self.srtp else data)
        except ValueError, struct.error, pylibsrtp.Error:
            self._n_consecutive_invalid += 1
            return None
        self._n_consecutive_invalid, self._valid_packet_s = 0, time.monotonic()
        if packet.ssrc != self._remote_ssrc:
            self._remote_ssrc, self._statistics = packet.ssrc, StreamStatistics(RTP_CLOCK_RATE_HZ)
        self._statistics.add(packet)
        return packet

    def _answer_rtcp(self, media_socket: socket.socket, data: bytes, sender: Address) -> None:
        """Send a receiver report to the sender of an RTCP packet (symmetric RTCP, RFC 4961)."""
        if not is_rtcp(data) or time.monotonic() - self._report_sent_s < RTCP_READ_INTERVAL_S:
            return
        with suppress(ValueError, OSError, pylibsrtp.Error):
            if self.srtp:
                self.srtp.unprotect_rtcp(data)
            self._report_sent_s, report = time.monotonic(), self._build_report()
            media_socket.sendto(self.srtp.protect_rtcp(report) if self.srtp else report, sender)

    def _build_report(self) -> bytes:
        statistics, report = self._statistics, RtcpRrPacket(self._local_ssrc)
        if statistics.max_seq is not None:
            highest_sequence = (statistics.cycles + statistics.max_seq) % 2**32
            losses = statistics.fraction_lost, statistics.packets_lost
            # Polling hides the arrival times, so jitter and the delay since the sender's report are not measured.
            report.reports.append(RtcpReceiverInfo(self._remote_ssrc, *losses, highest_sequence, 0, 0, 0))
        source = RtcpSourceInfo(self._local_ssrc, [(RTCP_CNAME, f"earmark-{self._local_ssrc:08x}".encode())])
        return bytes(report) + bytes(RtcpSdesPacket([source]))
