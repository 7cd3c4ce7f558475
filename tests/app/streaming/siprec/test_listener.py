"""The listener in this process: its settings, its limits, and fuzzed messages, whose responses are not sent."""

import asyncio
import json
import logging
import socket
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from earmark.base import admission
from earmark.base.errors import ApiError, StartupError
from earmark.cli.local_service import find_free_port
from earmark.streaming.siprec import listener, rtp
from earmark.streaming.siprec.depacketizer import Depacketizer
from earmark.streaming.siprec.flow import Flow
from earmark.streaming.siprec.rtp import PortAllocator, RtpReceiver
from earmark.streaming.siprec.sdp import parse_remote_streams
from earmark.streaming.siprec.settings import SiprecSettings, read_siprec_settings
from earmark.streaming.siprec.user_agent import UserAgentServer
from earmark.streaming.transport import StreamClosed
from tests.harness.siprec import (
    LOOPBACK,
    PASSWORD,
    Message,
    SiprecClient,
    build_metadata,
    build_packets,
    build_sdp,
    mutate_text,
)

RULES = [{"group": "calls", "customer": r"^sip:\+", "speaker_header": "X-Speaker"}]
VALID_ENVIRONMENT = {"PORT": "5060", "PASSWORD": PASSWORD, "RULES": json.dumps(RULES)}


class MemorySessionManager:
    """Accepts every call without a database, so that a fuzzer reaches hundreds of dialogs within a second."""

    def __init__(self):
        self.chunks = []

    @asynccontextmanager
    async def open_call(self, *_):
        yield self

    async def run(self, transport):
        try:
            while True:
                self.chunks.append(await transport.receive_audio())
        except StreamClosed as stream_closed:
            await transport.close(stream_closed.ended_by)
        except ApiError as error:
            await transport.close(error)


def create_settings(**values):
    return SiprecSettings(port=find_free_port(), rules=RULES, **values)


def serve_siprec(settings, session_manager=None):
    admission_control = admission.AdmissionControl()
    state = SimpleNamespace(get_component=lambda _: admission_control)
    return listener.serve_siprec(settings, state, session_manager or MemorySessionManager())


def build_request(method, sdp=None, metadata=None, **headers):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((LOOPBACK, 0))
        with SiprecClient(server.getsockname()[1], headers=headers, call_id="call") as client:
            request = client.build_request(method, sdp, metadata)
            return request.replace(str(client.socket.getsockname()[1]).encode(), b"5060")


def test_siprec_is_off_by_default():
    assert not read_siprec_settings().is_enabled


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"PASSWORD": ""}, "PASSWORD or EARMARK_SIPREC_ALLOWED_NETWORKS is required"),
        ({"PASSWORD": "", "TLS_CLIENT_CA": __file__}, "PASSWORD or"),  # the certificate does not protect UDP and TCP
        ({"PASSWORD": "short"}, "PASSWORD: "),
        ({"ALLOWED_NETWORKS": "127.0.0.0/8, 0.0.0.0/0"}, "ALLOWED_NETWORKS must not"),
        ({"RULES": ""}, "RULES is required"),
        ({"RULES": "["}, "RULES is not valid JSON"),
        ({"RULES": '[{"group": "calls"}]'}, "RULES.0: a rule needs exactly one"),
        ({"RULES": '[{"group": "calls", "agent": "("}]'}, "RULES.0.agent: "),
        ({"RTP_PORTS": "20001-20002"}, "RTP_PORTS must"),
        ({"TLS_PORT": "5061"}, "TLS_CERTIFICATE is required"),
        ({"TLS_PORT": "5061", "TLS_CERTIFICATE": __file__}, "TLS_CERTIFICATE, _TLS_KEY"),
    ],
)
def test_invalid_settings_name_their_variable(monkeypatch, overrides, expected_message):
    for name, value in (VALID_ENVIRONMENT | overrides).items():
        monkeypatch.setenv(f"EARMARK_SIPREC_{name}", value)
    with pytest.raises(StartupError, match=f"^EARMARK_SIPREC_{expected_message}"):
        listener.validate_siprec_setup()


@pytest.mark.parametrize(("network", "is_allowed"), [("127.0.0.1/32", True), ("127.0.0.2/32", False)])
@pytest.mark.parametrize("transport", ["UDP", "TCP"])
def test_only_allowed_networks_get_a_response(transport, network, is_allowed):
    settings = create_settings(allowed_networks=network)

    def get_status():
        with SiprecClient(settings.port, transport, password=None) as client:
            client.socket.settimeout(30 if is_allowed else 0.3)
            try:
                return client.send_request("INVITE", build_sdp()).status
            except OSError:
                return None

    async def run_client():
        async with serve_siprec(settings):
            return await asyncio.to_thread(get_status)

    assert asyncio.run(run_client()) == (200 if is_allowed else None)


@pytest.mark.parametrize("should_ack", [False, True], ids=["no ACK", "no refresh"])
def test_a_session_is_dropped_when_its_peer_stops_responding(monkeypatch, should_ack):
    monkeypatch.setattr("earmark.streaming.siprec.flow.TRANSACTION_TIMEOUT_S", 60 if should_ack else 0.8)
    monkeypatch.setattr("earmark.streaming.siprec.session.DEFAULT_MIN_SE", 1)
    settings, session_manager = create_settings(password=PASSWORD), MemorySessionManager()

    def receive_bye():
        with SiprecClient(settings.port, headers={"Supported": "timer", "Session-Expires": "1"}) as client:
            client.send_request("INVITE", build_sdp(), build_metadata(), should_ack=should_ack)
            client.media_socket.sendto(build_packets(bytes(160))[0], (LOOPBACK, client.media_ports[0]))
            return client.receive_bye()

    async def run_client():
        async with serve_siprec(settings, session_manager):
            return await asyncio.to_thread(receive_bye)

    assert "dropped" in asyncio.run(run_client()).get_header("Reason")
    assert bool(session_manager.chunks) == should_ack


def test_an_ended_session_holds_no_ports_during_its_backlog():
    class BackloggedSessionManager(MemorySessionManager):
        async def run(self, transport):
            await asyncio.Event().wait()

    settings = create_settings(password=PASSWORD)

    def get_bound_rtp_ports():
        ports = {connection.laddr.port for connection in psutil.Process().net_connections("udp") if connection.laddr}
        return ports.intersection(settings.even_rtp_ports)

    def end_session():
        with SiprecClient(settings.port) as client:
            initial_ports = get_bound_rtp_ports()
            client.start_session()
            assert get_bound_rtp_ports() > initial_ports
            assert client.send_request("INVITE", should_ack=False).status == 200  # its ACK must have the SDP answer
            late_ack = client.build_request("ACK", build_sdp())
            assert client.send_request("BYE").status == 200
            assert get_bound_rtp_ports() == initial_ports
            client.socket.sendall(late_ack)
            assert client.send_request("UPDATE").status == 481  # processed after the ACK
            assert get_bound_rtp_ports() == initial_ports

    async def run_client():
        async with serve_siprec(settings, BackloggedSessionManager()):
            await asyncio.to_thread(end_session)

    asyncio.run(run_client())


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ((listener, "AUTHENTICATION_TIMEOUT_S", 0.1), b"\r\n"),
        ((listener, "MESSAGE_TIMEOUT_S", 0.1), b"INVITE"),
        ((admission, "MAX_PENDING_CONNECTIONS", 1), b""),
        ((listener, "MESSAGE_TIMEOUT_S", 60), b"a" * 70000),
    ],
    ids=["idle", "incomplete", "count", "size"],
)
def test_an_unauthenticated_connection_is_closed_at_a_limit(monkeypatch, limit, data):
    monkeypatch.setattr(listener, "AUTHENTICATION_TIMEOUT_S", 60)
    monkeypatch.setattr(*limit)
    settings = create_settings(password=PASSWORD)

    async def run_clients():
        async with serve_siprec(settings), asyncio.timeout(9):
            (reader, writer), (_, other_writer) = [await asyncio.open_connection(LOOPBACK, settings.port) for _ in "12"]
            writer.write(data)
            (result,) = await asyncio.gather(reader.read(), return_exceptions=True)
            assert result == b"" or isinstance(result, ConnectionError)
            writer.close()
            other_writer.close()

    asyncio.run(run_clients())


def test_unauthenticated_messages_are_rate_limited_by_host(caplog):
    settings, request, responses = create_settings(password=PASSWORD), build_request("OPTIONS"), Counter()

    async def dispatch_messages():
        user_agent = UserAgentServer(settings, MemorySessionManager())
        sip_listener = listener.SipListener(settings, user_agent, admission.AdmissionControl())
        for host in ["127.0.0.2"] * 3000 + [LOOPBACK]:
            flow = Flow("UDP", (host, 5060), lambda _, address: responses.update(address[:1]), is_trusted=False)
            sip_listener.dispatch_message(request, flow)

    asyncio.run(dispatch_messages())
    assert 256 <= responses["127.0.0.2"] < 1500
    assert (responses[LOOPBACK], len(caplog.records)) == (1, 1)


@pytest.mark.parametrize("credentials", [{"password": PASSWORD}, {"allowed_networks": LOOPBACK}])
def test_fuzzed_messages_never_raise_or_bypass_authentication(caplog, credentials):
    caplog.set_level(logging.ERROR)
    rng, responses = np.random.default_rng(0), []
    flow = Flow("TCP", (LOOPBACK, 5060), lambda data, _: responses.append(Message(data.decode())), is_trusted=False)
    authorization = 'Digest realm="earmark", nonce="1.a.b", uri="sip:a", qop=auth, nc=00000001, response="00"'
    headers = {"Authorization": authorization, "Session-Expires": "90", "Supported": "timer", "X-Speaker": "ana"}
    invite = build_request("INVITE", build_sdp(), build_metadata(), **headers)

    async def run_fuzzer():
        user_agent = UserAgentServer(create_settings(**credentials), MemorySessionManager())
        for index in range(300):
            request = invite.replace(b"Call-ID: call", b"Call-ID: %d" % index)
            user_agent.handle_message(mutate_text(request, rng), flow)
            await asyncio.sleep(0)
            to_header = responses[-1].get_header("To").encode() if responses else b""
            request = request.replace(b"To: ", b"To: " + to_header + b"\r\nX-To: ")
            for number, method in enumerate([b"ACK", b"UPDATE", b"INVITE", b"BYE"], 1):
                in_dialog = request.replace(b"1 INVITE", b"%d INVITE" % number).replace(b"INVITE", method)
                user_agent.handle_message(mutate_text(in_dialog, rng), flow)
            user_agent.handle_message(mutate_text(responses[-1].text.encode(), rng), flow)
            await asyncio.sleep(0)
            await user_agent.close()

    asyncio.run(run_fuzzer())
    n_accepted = sum(response.text.startswith("SIP/2.0 200") for response in responses)
    assert n_accepted == 0 if "password" in credentials else n_accepted > 200
    assert not caplog.records


@pytest.mark.parametrize("crypto", [None, f"1 AES_CM_128_HMAC_SHA1_80 inline:{'A' * 40}|1:4"])
def test_fuzzed_media_never_raises_or_passes_srtp(crypto):
    rng, settings, n_packets = np.random.default_rng(0), create_settings(password=PASSWORD), 0
    receiver = RtpReceiver(
        settings, PortAllocator(settings), parse_remote_streams(build_sdp(crypto=crypto))[0], LOOPBACK
    )
    depacketizer = Depacketizer()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((LOOPBACK, 0))
        for index, packet in enumerate(build_packets(rng.bytes(2000 * 160))):
            data = bytearray(packet[: rng.choice([rng.integers(30), 172])].ljust(rng.choice([0, 0, 0, 1600]), b"\0"))
            for position in rng.integers(20, size=rng.integers(4)):
                data[position : position + 1] = bytes([rng.choice([rng.integers(256), 8, 9, 0x90, 0xBE, 0xDE, 200])])
            sender.sendto(data, (LOOPBACK, receiver.port))
            for received, address in receiver.read_packets():
                depacketizer.add_packet(received._replace(arrival_s=index / 10), address)
                n_packets += 1
            for chunk in depacketizer.read_chunks(index / 10):
                assert len(chunk) % 2 == 0 if isinstance(chunk, bytes) else 0 < chunk.seconds < 201
    receiver.close()
    assert n_packets == 0 if crypto else n_packets > 500


def test_invalid_packets_fail_a_stream_only_after_valid_ones_stop(monkeypatch):
    settings = create_settings(password=PASSWORD)
    receiver = RtpReceiver(settings, PortAllocator(settings), parse_remote_streams(build_sdp())[0], LOOPBACK)
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for packet in [*build_packets(bytes(160)), *[b"\x40" * 172] * rtp.MAX_CONSECUTIVE_INVALID_PACKETS]:
            sender.sendto(packet, (LOOPBACK, receiver.port))
    assert len(receiver.read_packets()) == 1
    receiver.close()
    for timeout_s, expected in ((3600, False), (0, True)):
        monkeypatch.setattr(rtp, "VALID_PACKET_TIMEOUT_S", timeout_s)
        assert receiver.has_failed is expected


def test_media_from_another_host_is_ignored():
    settings = create_settings(password=PASSWORD)
    remote = parse_remote_streams(build_sdp().replace(LOOPBACK, "127.0.0.2"))[0]
    receiver = RtpReceiver(settings, PortAllocator(settings), remote, "127.0.0.2")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(build_packets(bytes(160))[0], (LOOPBACK, receiver.port))
    assert receiver.read_packets() == []
    receiver.close()
