"""Adapters, webhooks, limits and shutdown, on a private deployment. The clients follow the vendors' documentation."""

import base64
import json
import socket
import struct
import uuid
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from xml.etree.ElementTree import fromstring

import av
import numpy as np
import pytest
import soxr
from sqlalchemy import update
from standardwebhooks import WebhookVerificationError
from websockets.exceptions import ConnectionClosed

from earmark.base.clock import get_utc_now
from earmark.base.settings import Settings
from earmark.cli.local_service import find_free_port
from earmark.db.connection import Database
from earmark.db.tables.streaming import LiveCall, WebhookDelivery
from examples import twilio_voice_url
from tests.harness.deployment import Deployment

MAX_CALLS = 3


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    settings = {"AUDIOSOCKET_PORT": str(find_free_port()), "MAX_LIVE_CALLS": str(MAX_CALLS), "LIVE_IDLE_SECONDS": "7"}
    with Deployment(tmp_path_factory.mktemp("telephony"), None, settings) as service:
        yield service


@pytest.fixture(scope="module")
def stream_client(new_alto_stream_client, deployment):
    with deployment.create_http_client() as http:
        yield new_alto_stream_client(http)


@pytest.fixture(scope="module")
def make_due(deployment):
    """A function that backdates `due_at` of the matching rows, so that tests need not wait."""
    database = Database(Settings(data_dir=deployment.log_path.parent, database_url=None))

    def set_due_at(table, **filters):
        with database.write() as session:
            session.execute(update(table).filter_by(**filters).values(due_at=get_utc_now() - timedelta(seconds=1)))

    yield set_due_at
    database.engine.dispose()


def encode_mulaw(pcm):
    encoder = av.CodecContext.create("pcm_mulaw", "w")
    encoder.sample_rate, encoder.layout, encoder.format = 8000, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
    frame.sample_rate = 8000
    return b"".join(map(bytes, encoder.encode(frame)))


def generate_twilio_messages(parameters, tracks):
    yield {"event": "connected", "protocol": "Call", "version": "1.0.0"}
    ids = {"accountSid": "AC" + "0" * 32, "callSid": "CA" + "0" * 32}
    media_format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    events = [("start", ids | {"tracks": list(tracks), "customParameters": parameters, "mediaFormat": media_format})]
    for chunk, offset in enumerate(range(0, min(map(len, tracks.values())), 160), 1):
        for track, audio in tracks.items():
            payload = base64.b64encode(audio[offset : offset + 160]).decode()
            events.append(
                ("media", {"track": track, "chunk": f"{chunk}", "timestamp": f"{offset // 8}", "payload": payload})
            )
    if len(events) > 1:
        events += [("dtmf", {"track": "inbound_track", "digit": "1"}), ("stop", ids)]
    for sequence_number, (event, body) in enumerate(events, 1):
        yield {"event": event, "sequenceNumber": str(sequence_number), event: body, "streamSid": "MZ" + "0" * 32}


def stream_from_twilio(stream_client, parameters, **tracks):
    with stream_client.open_socket("/v1/calls/twilio") as connection:
        frames = map(json.dumps, generate_twilio_messages(parameters, tracks))
        assert stream_client.receive_remaining(connection, *frames) == []
        return connection.close_code, connection.close_reason


def build_packet(message_type, payload=b""):
    return struct.pack(">BH", message_type, len(payload)) + payload


def connect_audiosocket(deployment):
    return closing(socket.create_connection(("127.0.0.1", int(deployment.environment["EARMARK_AUDIOSOCKET_PORT"])), 60))


def test_a_twilio_call_from_twiml_to_webhook(stream_client, webhook_receiver, alto_pcm):
    twiml = fromstring(
        twilio_voice_url.build_twiml(
            stream_client.client, "wss://example.com/v1/calls/twilio", stream_client.name, "CA1", "q"
        )
    )
    parameters = {entry.get("name"): entry.get("value") for entry in twiml.findall("Start/Stream/Parameter")}
    assert stream_from_twilio(
        stream_client, parameters, inbound=encode_mulaw(alto_pcm), outbound=encode_mulaw(alto_pcm)[::-1]
    ) == (1000, "end")
    assert webhook_receiver.wait_for_event("call.updated", "CA1")["group"] == stream_client.name
    result = webhook_receiver.wait_for_event("call.ended", "CA1")
    assert result == stream_client.client.call(stream_client.name, "CA1")
    assert (result["speaker"], result["audio_seconds"]) == ("alto", round(len(alto_pcm) / 16000, 2))
    for invalid_parameters in (parameters, {}):
        assert stream_from_twilio(stream_client, invalid_parameters, inbound=b"") == (1008, "invalid_token")
    _, _, headers, body = webhook_receiver.received[-1]
    with pytest.raises(WebhookVerificationError):
        webhook_receiver.signer.verify(body.replace(b"CA1", b"CA2"), headers)


def test_the_twiml_enqueues_the_caller_when_registration_fails(stream_client):
    with twilio_voice_url.create_client(stream_client.url, "invalid-key") as earmark:
        assert [
            verb.tag for verb in fromstring(twilio_voice_url.build_twiml(earmark, "", stream_client.name, "CA3", "q"))
        ] == ["Enqueue"]


@pytest.mark.parametrize(("message_type", "rate_hz"), [(0x10, 8000), (0x12, 16000)])
def test_an_asterisk_call(stream_client, deployment, alto_pcm, message_type, rate_hz):
    call = stream_client.client.register_call(stream_client.name, call_id=f"1767225600.{message_type}")
    audio, frame_bytes = soxr.resample(np.frombuffer(alto_pcm, "<i2"), 8000, rate_hz).tobytes(), rate_hz // 25
    with connect_audiosocket(deployment) as connection:
        connection.sendall(build_packet(0x01, uuid.UUID(call["token"]).bytes))
        assert connection.recv(323, socket.MSG_WAITALL) == build_packet(0x10, bytes(320))  # the keep-alive frame
        frames = b"".join(
            build_packet(message_type, audio[offset : offset + frame_bytes])
            for offset in range(0, len(audio), frame_bytes)
        )
        connection.sendall(build_packet(0x03, b"5") + frames + build_packet(0x00))
        assert connection.makefile("rb").read().endswith(build_packet(0x00))
    result = stream_client.client.call(stream_client.name, call["call_id"])
    assert (result["speaker"], result["ended_by"]) == ("alto", "end")
    assert result["audio_seconds"] == round(len(alto_pcm) / 16000, 2)


def test_audiosocket_rejects_mulaw_and_logs_the_remedy(stream_client, deployment, alto_pcm):
    call = stream_client.client.register_call(stream_client.name, call_id="mulaw", task="enrol", speaker="mulaw")
    with connect_audiosocket(deployment) as connection:
        connection.sendall(build_packet(0x01, uuid.UUID(call["token"]).bytes))
        connection.sendall(build_packet(0x10, encode_mulaw(alto_pcm)[:32000]))
        assert stream_client.wait_until_ended("mulaw")["ended_by"] == "misdeclared_audio"
    assert "c(slin)" in deployment.log_path.read_text()
    assert stream_client.group.http.get(f"{stream_client.group.url}/speakers/mulaw").status_code == 404


def test_audiosocket_closes_an_unregistered_connection(stream_client, deployment, make_due):
    expired_token = stream_client.client.register_call(stream_client.name, call_id="expired")["token"]
    make_due(LiveCall, call_id="expired")
    for first_packet in (
        build_packet(0x01, uuid.uuid4().bytes),
        build_packet(0x01, uuid.UUID(expired_token).bytes),
        build_packet(0x10, bytes(320)),
    ):
        with connect_audiosocket(deployment) as connection:
            connection.sendall(first_packet)
            assert connection.makefile("rb").read() == build_packet(0x00)


def test_calls_are_limited_in_number_idle_time_and_frame_size(stream_client, catch_service_error):
    with stream_client.open_socket(call_id="oversized") as connection, suppress(ConnectionClosed):
        connection.send(bytes(4 * 2**20 + 1))
    assert stream_client.wait_until_ended("oversized")["audio_seconds"] == 0
    stream_client.wait_until(lambda: "earmark_live_calls 0.0" in stream_client.group.http.get("/metrics").text)
    with ExitStack() as stack:
        connections = [stack.enter_context(stream_client.open_socket()) for _ in range(MAX_CALLS)]
        assert catch_service_error(stream_client.stream_audio) == (503, "too_many_calls")
        assert [stream_client.receive_remaining(connection)[-1]["ended_by"] for connection in connections] == [
            "idle"
        ] * MAX_CALLS


def test_a_crash_loses_no_webhook(stream_client, deployment, webhook_receiver, alto_pcm, make_due, catch_service_error):
    webhook_receiver.status = 500
    stream_client.stream_audio(alto_pcm, call_id="retried")
    stream_client.wait_until(lambda: stream_client.group.get("/webhook")["last_error"] == "The receiver answered 500.")
    with stream_client.open_socket(call_id="interrupted"):
        deployment.kill_processes()
    webhook_receiver.status = 204
    make_due(LiveCall, call_id="interrupted")
    make_due(WebhookDelivery)
    deployment.start_server()
    assert webhook_receiver.wait_for_event("call.ended", "retried")["speaker"] == "alto"
    assert webhook_receiver.wait_for_event("call.ended", "interrupted")["ended_by"] == "lost"
    make_due(LiveCall, call_id="retried")
    assert catch_service_error(stream_client.client.call, stream_client.name, "retried") == (404, "call_not_found")


def test_shutdown_sends_a_call_its_final_result(stream_client, deployment, alto_pcm):
    with stream_client.open_socket(speaker="alto") as connection:
        connection.send(alto_pcm)
        connection.recv(60)
        deployment.processes["serve"].terminate()
        last_result = stream_client.receive_remaining(connection)[-1]
        assert (last_result["speaker"], last_result["ended_by"], connection.close_code) == ("alto", "shutdown", 1012)
    log = deployment.log_path.read_text()
    assert "alto" not in log
    assert "ERROR" not in log
