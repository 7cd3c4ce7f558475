"""Calls whose options change, on both databases: permissions, consent, hang-ups, retries and outages."""

import json
import time
import uuid
from contextlib import contextmanager

import psycopg
import pytest

from earmark.access.throttle import THROTTLE_FAILURE_THRESHOLD
from earmark.streaming.transport import MAX_TEXT_FRAME_LENGTH
from earmark.streaming.updates import MAX_CLAIMS
from tests.app.streaming.test_calls import END_FRAME, TOKEN_STREAM_PATH, stream_with_token
from tests.harness.audio_files import read_pcm

SECOND_BYTES = 16000


@pytest.fixture(scope="module")
def stream_client(new_alto_stream_client, http):
    return new_alto_stream_client(http)


def encode_update(**changes):
    return json.dumps({"event": "update", **changes})


def receive_until(socket, **fields):
    while not fields.items() <= (message := json.loads(socket.recv(60))).items():
        assert message["event"] != "error", message
    return message


def test_a_late_claim_applies_to_the_speech_already_received(stream_client, alto_pcm):
    group_name, speech = stream_client.name, alto_pcm[: 5 * SECOND_BYTES]
    stream_client.group.http.put(f"{stream_client.group.url}/opt-outs/olga").raise_for_status()
    claims = [{"speaker": name} for name in ("nobody", "olga", "a/b", "alto")]
    messages = stream_client.stream_audio(speech, *claims, task="verify", call_id="late")
    summaries = [(message.get("claimed_speaker"), message.get("reason") or message.get("code")) for message in messages]
    assert list(dict.fromkeys(summaries)) == [
        (None, "no_claim"),
        ("nobody", "not_enrolled"),
        ("olga", "opted_out"),
        (None, "invalid_request"),
        ("alto", None),
    ]
    assert [(message["speaker"], message["audio_seconds"]) for message in messages[-2:]] == [("alto", 5)] * 2
    call = stream_client.client.call(group_name, "late")
    assert (call["task"], call["speaker"], call["claimed_speaker"]) == ("verify", "alto", "alto")


def test_a_patch_replaces_the_previous_claims_result(stream_client, webhook_receiver, alto_pcm, catch_service_error):
    client, group_name = stream_client.client, stream_client.name
    with stream_client.open_socket(speaker="alto", call_id="patched") as socket:
        socket.send(alto_pcm[: 3 * SECOND_BYTES])
        receive_until(socket, decision="match")
        call = client.update_call(group_name, "patched", speaker="nobody")
        assert (call["decision"], call["reason"], call["speaker"]) == ("inconclusive", "not_enrolled", None)
        receive_until(socket, claimed_speaker="nobody")
        _, ivr_client = stream_client.create_key_client("identify")
        for changes in ({"consent": "yes"}, {"task": "enrol"}, {"false_match_rate": 0.5}, {"engine": "builtin"}):
            assert catch_service_error(ivr_client.update_call, group_name, "patched", **changes) == (403, "forbidden")
        for _ in range(MAX_CLAIMS - 1):
            socket.send(encode_update(speaker="nobody"))
        socket.send(encode_update(speaker="alto"))
        assert receive_until(socket, code="too_many_updates")["fatal"] is False
    event = webhook_receiver.wait_for_event("call.ended", "patched")
    assert (event["claimed_speaker"], event["speaker"], event["ended_by"]) == ("nobody", None, "end")
    assert catch_service_error(client.update_call, group_name, "patched", top_k=1) == (409, "call_ended")


def test_a_token_cannot_widen_its_rights(stream_client, alto_pcm):
    def list_rejections(registered_options, *updates):
        token = stream_client.client.register_call(stream_client.name, **registered_options)["token"]
        messages = stream_with_token(stream_client, token, *(encode_update(**each) for each in updates), END_FRAME)
        return [message["code"] for message in messages if message["event"] == "error"], messages[-1]["claimed_speaker"]

    updates = [{"speaker": "ben"}, {"task": "enrol"}, {"task": "identify"}, {"consent": "x"}, {"false_match_rate": 0.5}]
    assert list_rejections({"speaker": "alto"}, *updates, {"speaker": "alto"}) == (["forbidden"] * 5, "alto")
    assert list_rejections({}, {"speaker": "alto"}) == (["forbidden"], None)
    assert list_rejections({"task": "verify"}, {"speaker": "alto"}, {"speaker": "ben"}) == (["forbidden"], "alto")
    assert list_rejections({"task": "verify", "consent": "x"}, {"speaker": "ben"}) == (["forbidden"], None)


def test_a_token_cannot_use_up_the_calls_updates(stream_client):
    registered = stream_client.client.register_call(stream_client.name, speaker="nobody")
    with stream_client.open_socket(TOKEN_STREAM_PATH) as socket:
        socket.send(json.dumps({"event": "start", "token": registered["token"]}))
        for _ in range(MAX_CLAIMS):
            socket.send(encode_update(speaker="nobody"))
        socket.send(encode_update(speaker="a/b"))
        receive_until(socket, code="invalid_request")
        call = stream_client.client.update_call(stream_client.name, registered["call_id"], speaker="ben")
        assert call["claimed_speaker"] == "ben"
        socket.send(encode_update(**{"x" * MAX_TEXT_FRAME_LENGTH: 1}))
        assert stream_client.receive_remaining(socket)[-1]["code"] == "malformed_frame"


def test_a_registration_can_be_repeated_until_its_token_is_used(stream_client, catch_service_error):
    def register_call(client=stream_client.client, speaker="alto"):
        return client.register_call(stream_client.name, call_id="CA7", speaker=speaker)["token"]

    token = register_call()
    assert register_call() == token
    assert catch_service_error(register_call, speaker="ben") == (409, "call_exists")
    assert catch_service_error(register_call, stream_client.create_key_client("identify")[1]) == (409, "call_exists")
    assert stream_client.client.update_call(stream_client.name, "CA7", speaker="ben")["state"] == "waiting"
    assert stream_with_token(stream_client, token, END_FRAME)[-1]["claimed_speaker"] == "ben"
    assert catch_service_error(register_call) == (409, "call_exists")


def test_every_claim_counts_toward_the_throttle(stream_client, alto_pcm, voices):
    registered = stream_client.client.register_call(stream_client.name, speaker="alto")
    # Reversed speech fails at this rate, and each change of the rate starts another evaluation.
    speech = memoryview(alto_pcm[: 5 * SECOND_BYTES // 2]).cast("h")[::-1].tobytes()
    updates = [{"false_match_rate": 1e-6 * (2 + index)} for index in range(THROTTLE_FAILURE_THRESHOLD)]
    messages = stream_client.stream_audio(speech, *updates, {"speaker": "alto"}, speaker="alto", false_match_rate=1e-6)
    assert stream_client.group.get("/speakers/alto")["failed_verifications"] == THROTTLE_FAILURE_THRESHOLD
    assert (messages[-2]["code"], messages[-1]["reason"]) == ("speaker_throttled", "speaker_throttled")
    fresh_speech = read_pcm(voices["alto"][2:4])
    with stream_client.open_socket(TOKEN_STREAM_PATH) as socket:
        socket.send(json.dumps({"event": "start", "token": registered["token"]}))
        socket.send(fresh_speech)
        socket.send(encode_update(speaker="a/b"))
        receive_until(socket, code="invalid_request")
        call = stream_client.client.update_call(stream_client.name, registered["call_id"], false_match_rate=0.5)
        assert call["reason"] == "speaker_throttled"
    stream_client.group.delete("/speakers/alto/throttle").raise_for_status()
    result = stream_client.stream_audio(fresh_speech, speaker="alto")[-1]
    assert (result["decision"], result["replay"]) == ("match", False)  # the throttled call stored no fingerprint


def test_required_consent_can_arrive_and_be_withdrawn(new_stream_client, http, alto_pcm, catch_service_error):
    stream_client = new_stream_client(http, require_consent=True)
    speech, options = alto_pcm[: 5 * SECOND_BYTES], {"task": "enrol", "speaker": "ana"}
    for frames in ([speech], [{"consent": "yes"}, speech, {"consent": None}]):
        assert catch_service_error(stream_client.stream_audio, *frames, **options) == (422, "consent_required")
    messages = stream_client.stream_audio({"speaker": "ben", "consent": "yes"}, {"speaker": "ana"}, speech)
    assert (messages[-1]["reason"], stream_client.group.get()["speakers"]) == ("not_enrolled", 0)
    stream_client.stream_audio(speaker="ana", call_id="earlier")
    with stream_client.open_socket(call_id="consented", **options) as socket:
        assert json.loads(socket.recv(60))["reason"] == "consent_required"
        socket.send(speech)
        socket.send(encode_update(consent="yes"))
    assert stream_client.wait_until_ended("consented")["speaker"] == "ana"  # the normal close was a hang-up
    stream_client.client.erase_speaker(stream_client.name, "ana")
    for call_id in ("earlier", "consented"):
        assert catch_service_error(stream_client.client.call, stream_client.name, call_id) == (404, "call_not_found")


@contextmanager
def refuse_connections(url):
    """Make a Postgres database unavailable, without affecting the cluster's other databases."""
    name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
    with psycopg.connect(url, dbname="postgres", autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        try:
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [name]
            )
            yield
        finally:
            connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


def test_calls_lose_nothing_in_a_database_outage(service, new_stream_client, stream_client, http, alto_pcm):
    if not service.is_postgres:
        pytest.skip("SQLite has no outages")

    def summarize_results(results):
        return [(result["decision"], result["audio_seconds"], result["candidates"]) for result in results]

    speech, enrollment_client = alto_pcm[: 6 * SECOND_BYTES], new_stream_client(http)
    expected = stream_client.stream_audio(speech, speaker="alto")
    token = stream_client.client.register_call(stream_client.name, call_id=str(uuid.uuid4()), speaker="alto")["token"]
    with (
        stream_client.open_socket(TOKEN_STREAM_PATH) as socket,
        enrollment_client.open_socket(speaker="ana", call_id="outage") as enrollment_socket,
    ):
        socket.send(json.dumps({"event": "start", "token": token}))
        socket.send(speech[: len(speech) // 2])
        first_result = json.loads(socket.recv(60))
        receive_until(enrollment_socket, reason="not_enrolled")
        with refuse_connections(service.environment["EARMARK_DATABASE_URL"]):
            socket.send(speech[len(speech) // 2 :])
            socket.send(END_FRAME)
            enrollment_socket.send(speech)
            enrollment_socket.send(encode_update(consent="yes"))
            enrollment_socket.close()
            stream_client.wait_until(lambda: service.log_path.read_text().count("buffers its audio") >= 2)
            time.sleep(1)
        assert summarize_results([first_result, *stream_client.receive_remaining(socket)]) == summarize_results(
            expected
        )
    call = enrollment_client.wait_until_ended("outage")
    assert (call["speaker"], call["ended_by"], call["audio_seconds"]) == ("ana", "end", 6)
