"""Recording sessions against a running service."""

import base64
import os
import shutil
import struct
import time
from contextlib import ExitStack, contextmanager, suppress

import av
import numpy as np
import pytest
from pylibsrtp import Policy, Session

from earmark.access.throttle import THROTTLE_FAILURE_THRESHOLD
from tests.harness import sipp
from tests.harness.call_flow import run_call_flow
from tests.harness.fleet import wait_until
from tests.harness.siprec import (
    AGENT_ADDRESS,
    CUSTOMER_ADDRESS,
    G722,
    LOOPBACK,
    PCMA,
    PCMU,
    build_metadata,
    build_packets,
    build_sdp,
    encode_payload,
    simulate_network,
)

CLAIM = {"X-Speaker": "alto"}
ONE_SECOND = b"\xff" * 8000
SRTP_KEY = bytes(range(30))
CRYPTO = f"7 AES_CM_128_HMAC_SHA1_80 inline:{base64.b64encode(SRTP_KEY).decode()}|2^31"


@pytest.fixture(scope="module")
def speech_pcm(alto_pcm):
    return alto_pcm[: 4 * 16000]


@pytest.fixture(scope="module")
def wait_until_ended(siprec_service):
    def poll_call(call_id):
        deadline = time.monotonic() + 60
        while (call := siprec_service.api.call("calls", call_id))["state"] != "ended":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return call

    return poll_call


@pytest.fixture(scope="module")
def hang_up(wait_until_ended):
    def send_bye(client):
        assert client.send_request("BYE").status == 200
        call = wait_until_ended(client.call_id)
        assert call["ended_by"] == "end"
        return call

    return send_bye


@pytest.mark.parametrize("transport", ["u1", "t1"])
def test_sipp_calls_are_verified_across_a_hold(siprec_service, wait_until_ended, speech_pcm, tmp_path, transport):
    if not shutil.which("sipp"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("SIPp is absent")
    payload = encode_payload(speech_pcm)
    (tmp_path / "first.ulaw").write_bytes(payload[:8000])
    (tmp_path / "second.ulaw").write_bytes(payload[8000:])
    steps = [
        sipp.build_invite_steps("X-Speaker: alto"),
        sipp.build_stream_steps(tmp_path / "first.ulaw"),
        sipp.build_reinvite_steps("inactive"),
        sipp.build_reinvite_steps("sendonly"),
        sipp.build_stream_steps(tmp_path / "second.ulaw"),
        sipp.build_pause_step(0.5),
        sipp.build_bye_steps(),
    ]
    arguments = f"-t {transport} -m 2 -s recorder -cid_str {transport}-%u".split()
    sipp.run_sipp(tmp_path, siprec_service.sip_port, steps, *arguments)
    for call in (wait_until_ended(f"{transport}-{number}") for number in (1, 2)):
        assert (call["decision"], call["speaker"], call["ended_by"]) == ("match", "alto", "end")
        assert call["audio_seconds"] >= 3.5


@pytest.mark.parametrize(("transport", "payload_type"), [("UDP", PCMA), ("TCP", G722)])
def test_a_caller_is_verified_despite_loss_and_reordering(
    new_siprec_client, hang_up, speech_pcm, rng, transport, payload_type
):
    packets = build_packets(encode_payload(speech_pcm, payload_type), payload_type)
    arrivals = simulate_network(packets, 0.05, 0.08, rng)
    with new_siprec_client(transport, headers=CLAIM) as client:
        response = client.start_session()
        assert response.get_header("Contact").endswith(";+sip.srs")
        assert response.text.count("a=recvonly") == 2
        client.send_packets(packet for _, packet in arrivals)
        call = hang_up(client)
    assert (call["decision"], call["speaker"]) == ("match", "alto")
    assert call["audio_seconds"] == pytest.approx(4, abs=0.05)
    assert call["quality"]["lost_fraction"] == pytest.approx(1 - len(arrivals) / len(packets), abs=0.015)


def test_srtp_over_tls_is_decrypted_and_rtcp_is_answered(new_siprec_client, hang_up, speech_pcm):
    sender = Session(Policy(SRTP_KEY, Policy.SSRC_ANY_OUTBOUND))
    with new_siprec_client("TLS", headers=CLAIM) as client:
        answer = client.start_session(build_sdp(crypto=CRYPTO)).text
        payload = encode_payload(speech_pcm)
        client.send_audio(payload[:16000], protect_packet=sender.protect)
        # A session refresh must keep the rollover counter, which is 1 by now, and the answer.
        assert client.start_session(build_sdp(crypto=CRYPTO)).text.partition("v=0")[2] == answer.partition("v=0")[2]
        client.send_audio(payload[16000:], protect_packet=sender.protect)
        sender_report = struct.pack("!BBHL20x", 0x80, 200, 6, 1)
        client.media_socket.sendto(sender.protect_rtcp(sender_report), (LOOPBACK, client.media_ports[0] + 1))
        server_key = base64.b64decode(answer.partition("a=crypto:7 AES_CM_128_HMAC_SHA1_80 inline:")[2][:40])
        report = Session(Policy(server_key, Policy.SSRC_ANY_INBOUND)).unprotect_rtcp(client.media_socket.recv(1500))
        assert struct.unpack("!xB6xLL", report[:16]) == (201, 1, 0)  # a receiver report on SSRC 1, without loss
        call = hang_up(client)
    assert (call["decision"], call["audio_seconds"]) == ("match", 4)


def test_g722_over_srtp_from_ffmpeg_is_verified(new_siprec_client, hang_up, speech_pcm):
    """FFmpeg has its own implementations of RTP and SRTP."""
    options = {"srtp_out_suite": "AES_CM_128_HMAC_SHA1_80", "srtp_out_params": base64.b64encode(SRTP_KEY).decode()}
    frame = av.AudioFrame.from_ndarray(np.frombuffer(speech_pcm, "<i2")[None], "s16", "mono")
    frame.sample_rate = 8000
    with new_siprec_client("TLS", headers=CLAIM) as client:
        client.start_session(build_sdp(crypto=CRYPTO))
        with av.open(f"srtp://{LOOPBACK}:{client.media_ports[0]}", "w", "rtp", options=options) as container:
            stream = container.add_stream("g722", 16000, layout="mono")
            container.mux([*stream.encode(frame), *stream.encode(None)])
        call = hang_up(client)
    assert (call["decision"], call["audio_seconds"]) == ("match", pytest.approx(4, abs=0.05))


def test_a_caller_is_enrolled_after_a_late_claim_and_verified_on_the_next_call(
    shared, siprec_service, new_siprec_client
):
    @contextmanager
    def open_call(group, call_id):
        with new_siprec_client(user=group, call_id=call_id) as client:

            def send_audio(audio):  # the call is otherwise on hold, because the service's idle timeout is short
                client.start_session()
                client.send_audio(audio)
                client.start_session(build_sdp("inactive"))

            client.start_session(build_sdp("inactive"))
            yield send_audio
            assert client.send_request("BYE").status == 200

    siprec_service.api.put_group("flow", classifiers=[], require_consent=True)
    call = run_call_flow(siprec_service.api, "flow", open_call)
    assert (call["decision"], call["speaker"]) == ("match", "hv06")


def test_a_throttled_claim_does_not_reject_the_session(siprec_service, new_siprec_client, hang_up, speech_pcm, voices):
    try:
        for _ in range(THROTTLE_FAILURE_THRESHOLD):
            siprec_service.api.verify("calls", "alto", voices["baritone"][0], false_match_rate=1e-6)
        with new_siprec_client(headers=CLAIM) as client:
            client.start_session()
            client.send_audio(encode_payload(speech_pcm)[:16000])
            assert hang_up(client)["reason"] == "speaker_throttled"
    finally:
        siprec_service.api.request("DELETE", "/v1/groups/calls/speakers/alto/throttle")


def test_only_the_customers_stream_is_used_as_metadata_changes(new_siprec_client, hang_up, speech_pcm):
    speech = encode_payload(speech_pcm)
    with new_siprec_client() as client:
        client.start_session(metadata=None)
        client.send_audio(speech[:16000], stream_index=1)  # its sender is not yet known
        swapped_metadata = build_metadata({AGENT_ADDRESS: "1", CUSTOMER_ADDRESS: "2"})
        assert client.send_request("UPDATE", metadata=swapped_metadata).status == 200
        client.send_audio(speech[:16000], stream_index=0)
        client.send_audio(ONE_SECOND, stream_index=1)
        call = hang_up(client)
    assert (call["audio_seconds"], call["speech_seconds"]) == (1, 0)


def test_a_match_is_withdrawn_when_the_customers_stream_becomes_mixed(
    siprec_service, new_siprec_client, wait_until_ended, speech_pcm
):
    with new_siprec_client(headers=CLAIM) as client, siprec_service.create_http_client() as http:
        client.start_session()
        client.send_audio(encode_payload(speech_pcm))
        wait_until(lambda: http.get(f"/v1/groups/calls/calls/{client.call_id}").json()["decision"] == "match")
        client.send_request("UPDATE", metadata=build_metadata({AGENT_ADDRESS: "1", CUSTOMER_ADDRESS: "1"}))
        call = wait_until_ended(client.call_id)
    assert (call["decision"], call["ended_by"]) == ("inconclusive", "malformed_frame")


def test_a_hold_discards_audio_and_outlasts_the_idle_timeout(new_siprec_client, wait_until_ended, hang_up, speech_pcm):
    with new_siprec_client() as held, new_siprec_client() as silent:
        held.start_session()
        assert held.start_session(build_sdp("inactive")).text.count("a=inactive") == 2
        held.send_audio(encode_payload(speech_pcm)[:8000])
        silent.start_session()
        assert "idle" in silent.receive_bye().get_header("Reason")
        assert wait_until_ended(silent.call_id)["ended_by"] == "idle"
        # An INVITE without an offer gets one, and the ACK's answer resumes the streams.
        assert held.send_request("INVITE", should_ack=False).text.count("a=recvonly") == 2
        held.socket.sendall(held.build_request("ACK", build_sdp()))
        assert held.send_request("INFO").status == 200
        held.send_audio(ONE_SECOND)
        call = hang_up(held)
    assert (call["audio_seconds"], call["speech_seconds"]) == (1, 0)


def test_a_label_rule_declines_other_streams_and_takes_the_call_id_from_a_header(new_siprec_client, wait_until_ended):
    headers = {"User-to-User": "00FA/08;encoding=hex", "Supported": "timer", "Session-Expires": "1800"}
    for is_repeated in (False, True):
        with new_siprec_client(user="label", headers=headers) as client:
            response = client.start_session(metadata=None)
            assert response.text.index("a=inactive") < response.text.index("a=recvonly")
            assert response.get_header("Session-Expires") == "1800;refresher=uac"
            client.send_audio(ONE_SECOND, stream_index=1)
            client.send_request("BYE")
            assert wait_until_ended(client.call_id if is_repeated else "00FA_08")["audio_seconds"] == 1


def test_a_retransmitted_invite_gets_the_same_challenge(new_siprec_client):
    with new_siprec_client(password=None) as client:
        challenge = client.send_request("INVITE", build_sdp(), build_metadata())
        assert challenge.status == 401
        assert client.send_raw_request(client.last_request) == challenge
        next_challenge = client.send_request("INVITE", build_sdp(), build_metadata())
        assert next_challenge.get_header("WWW-Authenticate") != challenge.get_header("WWW-Authenticate")


def test_retransmissions_start_one_session(new_siprec_client, hang_up):
    with new_siprec_client() as client:
        response = client.send_request("INVITE", build_sdp(), build_metadata(), should_ack=False)
        assert client.receive_message() == response  # the server retransmits until the ACK
        assert client.send_raw_request(client.last_request) == response
        replayed_invite = client.last_request.replace(b"z9hG4bK", b"z9hG4bKother").replace(b"2 INVITE", b"9 INVITE")
        assert client.send_raw_request(replayed_invite).status == 401
        hang_up(client)
        assert client.send_raw_request(client.last_request).status == 200
        assert client.send_request("UPDATE").status == 481


@pytest.mark.parametrize(
    ("options", "sdp", "metadata", "expected_status"),
    [
        ({"password": None}, build_sdp(), None, 401),
        ({"password": "wrong"}, build_sdp(), None, 403),
        ({"user": "other"}, build_sdp(), None, 404),
        ({"user": "other", "headers": {"X-Tenant": "closed"}}, build_sdp(), None, 404),
        ({"headers": {"Require": "precondition"}}, build_sdp(), None, 420),
        ({"headers": {"X-Speaker": "a/b"}}, build_sdp(), None, 400),
        ({}, build_sdp(formats="18"), None, 488),
        ({}, build_sdp(crypto=f"{CRYPTO} UNAUTHENTICATED_SRTP"), None, 488),
        ({}, build_sdp(labels="1"), build_metadata({AGENT_ADDRESS: "1", CUSTOMER_ADDRESS: "1"}), 488),
        ({}, None, build_metadata(), 488),
        ({}, "m=audio port", None, 400),
        ({}, build_sdp(), '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', 400),
    ],
    ids=range(12),
)
def test_a_rejected_invite_stores_no_call(siprec_service, new_siprec_client, options, sdp, metadata, expected_status):
    with new_siprec_client(**options) as client, siprec_service.create_http_client() as http:
        response = client.send_request("INVITE", sdp, metadata)
        assert (response.status, bool(response.get_header("Warning"))) == (expected_status, True)
        assert http.get(f"/v1/groups/calls/calls/{client.call_id}").status_code == 404


def test_tls_requires_the_client_certificate(new_siprec_client):
    with pytest.raises(OSError), new_siprec_client("TLS", has_certificate=False) as client:  # noqa: PT011
        client.send_request("OPTIONS")


def test_malformed_input_ends_only_its_own_call(new_siprec_client, wait_until_ended, hang_up):
    with ExitStack() as stack:
        healthy, bad_rtp, bad_key, bad_metadata = (stack.enter_context(new_siprec_client("TCP")) for _ in range(4))
        healthy.start_session(build_sdp("inactive"))
        for client in (bad_rtp, bad_metadata):
            client.start_session()
        bad_key.start_session(build_sdp(crypto=CRYPTO))
        for client, packets in ((bad_rtp, [b"\x40" * 172] * 50), (bad_key, build_packets(ONE_SECOND))):
            for packet in packets:
                client.media_socket.sendto(packet, (LOOPBACK, client.media_ports[0]))
        assert bad_metadata.send_request("UPDATE", metadata="<recording>").status == 400
        for client in (bad_rtp, bad_key, bad_metadata):
            assert "malformed_frame" in client.receive_bye().get_header("Reason")
            assert wait_until_ended(client.call_id)["ended_by"] == "malformed_frame"
        healthy.start_session()
        healthy.send_packets([b"", b"\x40" * 172, b"\x9f" * 20])  # isolated packets are dropped
        healthy.socket.sendall(b"not SIP\r\n\r\n")
        assert healthy.send_request("INFO").status == 200
        with suppress(ConnectionError):  # an oversized message closes the connection, and the dialog outlives it
            healthy.socket.sendall(b"INFO sip:a SIP/2.0\r\nContent-Length: 70000\r\n\r\n")
            assert not healthy.socket.recv(1)
        healthy.open_connection()
        healthy.send_audio(ONE_SECOND, PCMU)
        assert hang_up(healthy)["audio_seconds"] == 1
