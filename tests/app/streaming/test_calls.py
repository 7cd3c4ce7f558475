"""Live calls on both databases: tokens, permissions, records and bad input."""

import json
from socket import SHUT_WR

import pytest

from earmark.access.throttle import THROTTLE_FAILURE_THRESHOLD
from earmark.audio.decode import decode_audio
from earmark_client import Client

TOKEN_STREAM_PATH = "/v1/calls/stream?encoding=s16le&sample_rate=8000"
END_FRAME = '{"event": "end"}'


@pytest.fixture(scope="module")
def stream_client(new_alto_stream_client, http):
    return new_alto_stream_client(http)


def stream_with_token(stream_client, token, *frames):
    with stream_client.open_socket(TOKEN_STREAM_PATH) as socket:
        return stream_client.receive_remaining(socket, json.dumps({"event": "start", "token": token}), *frames)


def test_a_token_opens_one_call_with_its_keys_permissions(stream_client, alto_pcm):
    _, ivr_client = stream_client.create_key_client("identify")
    token = ivr_client.register_call(stream_client.name, call_id="browser", speaker="alto")["token"]
    assert ivr_client.call(stream_client.name, "browser")["state"] == "waiting"
    results = stream_with_token(stream_client, token, alto_pcm, END_FRAME)
    assert (results[-1]["speaker"], results[-1]["call_id"]) == ("alto", "browser")
    assert not any(result["candidates"] for result in results)
    assert ivr_client.call(stream_client.name, "browser")["speaker"] == "alto"
    assert [message["code"] for message in stream_with_token(stream_client, token)] == ["invalid_token"]


def test_a_token_is_revoked_with_its_key(stream_client):
    key_id, ivr_client = stream_client.create_key_client("identify")
    token = ivr_client.register_call(stream_client.name)["token"]
    stream_client.client.revoke_key(key_id)
    assert [message["code"] for message in stream_with_token(stream_client, token)] == ["unauthorized"]


def test_a_stream_enforces_the_keys_permissions(stream_client, catch_service_error):
    _, ivr_client = stream_client.create_key_client("identify")
    _, enrollment_client = stream_client.create_key_client("enrol")
    anonymous_client = Client(stream_client.url, None)
    assert catch_service_error(stream_client.stream_audio, client=anonymous_client) == (401, "unauthorized")
    assert catch_service_error(stream_client.stream_audio, client=enrollment_client) == (403, "forbidden")
    _, other_group_client = stream_client.create_key_client("identify", groups=["other"])
    assert catch_service_error(stream_client.stream_audio, client=other_group_client) == (403, "forbidden")
    for options in ({"task": "enrol", "speaker": "eve"}, {"false_match_rate": 0.5}, {"engine": "builtin"}):
        assert catch_service_error(stream_client.stream_audio, client=ivr_client, **options) == (403, "forbidden")
        assert catch_service_error(ivr_client.register_call, stream_client.name, **options) == (403, "forbidden")
    call_id = ivr_client.register_call(stream_client.name)["call_id"]
    assert catch_service_error(enrollment_client.call, stream_client.name, call_id) == (403, "forbidden")
    assert catch_service_error(ivr_client.set_webhook, stream_client.name, stream_client.url) == (403, "forbidden")


def test_invalid_options_are_rejected_at_the_handshake(stream_client, catch_service_error):
    def get_handshake_error(group=stream_client.name, **options):
        return catch_service_error(list, stream_client.client.stream(group, [], **options))

    stream_client.client.register_call(stream_client.name, call_id="duplicate")
    assert get_handshake_error() == get_handshake_error(encoding="s16le") == (422, "unreadable_audio")
    assert get_handshake_error(encoding="mulaw", channel=1) == (422, "invalid_channel")
    assert get_handshake_error(encoding="mulaw", false_match_rates=0.1) == (422, "invalid_request")
    assert get_handshake_error(encoding="mulaw", task="enrol") == (422, "invalid_request")
    assert get_handshake_error("missing", encoding="mulaw") == (404, "group_not_found")
    assert get_handshake_error(encoding="mulaw", call_id="duplicate") == (409, "call_exists")


def test_a_silent_call_is_inconclusive(stream_client):
    (result,) = stream_client.stream_audio(bytes(160000))
    assert (result["decision"], result["reason"], result["audio_seconds"]) == ("inconclusive", "more_speech", 10)


def test_a_failed_call_does_not_affect_other_calls(stream_client, alto_pcm):
    with stream_client.open_socket() as other_socket:
        other_socket.send(alto_pcm[:8000])
        with stream_client.open_socket(call_id="malformed") as socket:
            socket.send(alto_pcm)
            socket.send("hello")
            *_, last_result, error = stream_client.receive_remaining(socket)
            assert (last_result["decision"], error["code"]) == ("match", "malformed_frame")
            assert socket.close_code == 1008
        with stream_client.open_socket(call_id="dropped") as socket:
            socket.send(alto_pcm[:24000])
            socket.close(1011)
        other_socket.send(alto_pcm[8000:])
        other_socket.send(END_FRAME)
        assert stream_client.receive_remaining(other_socket)[-1]["speaker"] == "alto"
        assert other_socket.close_code == 1000
    malformed_call = stream_client.wait_until_ended("malformed")
    assert malformed_call["ended_by"] == "malformed_frame"
    assert (malformed_call["decision"], malformed_call["speaker"]) == ("inconclusive", None)
    dropped_call = stream_client.wait_until_ended("dropped")
    assert (dropped_call["ended_by"], dropped_call["audio_seconds"]) == ("dropped", 1.5)


def test_an_early_disconnect_counts_toward_the_throttle(stream_client, voices, catch_service_error):
    utterance = decode_audio(voices["baritone"][0].read_bytes()).get_utterance().truncate_speech(2)
    impostor_pcm = (utterance.samples * 32767).astype("<i2").tobytes()
    for _ in range(THROTTLE_FAILURE_THRESHOLD):
        with stream_client.open_socket(speaker="alto", false_match_rate=1e-6) as socket:
            socket.send(impostor_pcm)
            assert json.loads(socket.recv(60))["decision"] == "inconclusive"
    assert catch_service_error(stream_client.stream_audio, speaker="alto") == (429, "speaker_throttled")
    upload_error = catch_service_error(stream_client.client.verify, stream_client.name, "alto", voices["alto"][2])
    assert upload_error == (429, "speaker_throttled")
    stream_client.group.delete("/speakers/alto/throttle").raise_for_status()


def test_a_caller_is_enrolled_only_if_the_call_ends_normally(new_stream_client, http, alto_pcm):
    stream_client = new_stream_client(http)
    with stream_client.open_socket(task="enrol", speaker="ana", call_id="cancelled") as socket:
        socket.send(alto_pcm)
        socket.socket.shutdown(SHUT_WR)  # no close frame
    assert stream_client.wait_until_ended("cancelled")["recordings"] == {}
    assert stream_client.group.get()["speakers"] == 0
    token = stream_client.client.register_call(
        stream_client.name, task="enrol", speaker="ana", call_id="c1", consent="form-17"
    )["token"]
    *progress, last_update = stream_with_token(stream_client, token, alto_pcm, END_FRAME)
    assert [update["speech_seconds"] for update in progress[:2]] == pytest.approx([2.2, 4.4], abs=0.4)
    speaker = stream_client.client.speaker(stream_client.name, "ana")
    assert (speaker["consent"], speaker["speech_seconds"]) == ("form-17", last_update["speech_seconds"])
    assert [(entry["id"], entry["reference"]) for entry in speaker["recordings"]] == [
        (*stream_client.wait_until_ended("c1")["recordings"], "c1")
    ]
    stream_client.client.delete_group(stream_client.name)


def test_a_call_does_not_restore_a_speaker_erased_after_its_registration(new_stream_client, http, alto_pcm, voices):
    stream_client = new_stream_client(http)
    token = stream_client.client.register_call(stream_client.name, task="enrol", speaker="ana")["token"]
    stream_client.group.enroll_speaker("ana", voices["alto"][0])
    stream_client.client.erase_speaker(stream_client.name, "ana")
    assert stream_with_token(stream_client, token)[-1]["code"] == "invalid_token"
    assert stream_client.group.get()["speakers"] == 0


@pytest.mark.parametrize("change", ["mode", "replacement"])
def test_a_call_fails_if_its_group_changes(change, new_alto_stream_client, http, voices):
    stream_client = new_alto_stream_client(http)
    group = stream_client.group
    with stream_client.open_socket(task="verify") as socket:
        assert json.loads(socket.recv(60))["reason"] == "no_claim"  # the call has loaded the original group
        if change == "mode":
            group.put(mode="passphrase").raise_for_status()
        else:
            group.delete().raise_for_status()
            group.put(classifiers=[]).raise_for_status()
            group.enroll_speaker("alto", *voices["alto"][:2])
        group.wait_until_trained()
        (error,) = stream_client.receive_remaining(socket, END_FRAME)
        assert (error["status"], error["code"], socket.close_code) == (409, "group_changed", 1008)
    group.delete().raise_for_status()


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_a_missing_webhook_is_not_found(method, group, problem):
    assert problem(group.http.request(method, f"{group.url}/webhook")) == (404, "webhook_not_found")


def test_a_webhook_is_retried_under_one_id_and_follows_no_redirect(stream_client, webhook_receiver):
    webhook_receiver.status = 307
    stream_client.stream_audio(call_id="retried")
    stream_client.wait_until(lambda: stream_client.group.get("/webhook")["last_error"] == "The receiver answered 307.")
    webhook_receiver.status = 204
    event = webhook_receiver.wait_for_event("call.ended", "retried")
    assert event == stream_client.client.call(stream_client.name, "retried")
    stream_client.wait_until(lambda: not stream_client.group.get("/webhook")["pending"])
    assert len({(path, headers["webhook-id"]) for path, _, headers, _ in webhook_receiver.received}) == 1
    assert len(webhook_receiver.received) > 1


def test_erasure_ends_the_speakers_calls_and_deletes_their_results(stream_client, alto_pcm, catch_service_error):
    stream_client.stream_audio(alto_pcm, call_id="earlier")
    with stream_client.open_socket(call_id="now") as socket:
        socket.send(alto_pcm)
        stream_client.wait_until(lambda: json.loads(socket.recv(60))["decision"] == "match")
        stream_client.client.erase_speaker(stream_client.name, "alto")
        assert stream_client.receive_remaining(socket, END_FRAME)[-1]["event"] == "error"
    for call_id in ("earlier", "now"):
        assert catch_service_error(stream_client.client.call, stream_client.name, call_id) == (404, "call_not_found")
