import uuid

import pytest
from websockets.exceptions import InvalidStatus

from earmark.base.errors import StartupError
from earmark.base.settings import Settings
from earmark.streaming.adapters.registry import load_enabled_adapters
from tests.harness.audiohook import OFFERED_MEDIA, build_headers, connect_audiohook


@pytest.fixture
def url(stream_url):
    return f"{stream_url}/audiohook?top_k=3"


@pytest.fixture
def connect_client(url, deployment):
    return lambda: connect_audiohook(url, build_headers(url, deployment.key))


def get_handshake_status(url, headers):
    try:
        with connect_audiohook(url, headers):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def test_a_call_with_pings_a_pause_and_discarded_audio(connect_client, stream_client, speech_mulaw):
    with connect_client() as client:
        client.send_open(conversation_id := str(uuid.uuid4()), customConfig={"speaker": "alto"})
        assert client.receive_message("opened")["parameters"] == {"media": [OFFERED_MEDIA[-1]]}
        client.send_audio(speech_mulaw[:16000])
        client.send_message("ping", rtt="PT0.02S")
        assert client.receive_message("pong")["clientseq"] == client.client_seq
        client.send_message("discarded", start="PT2S", discarded="PT0.500000001S")
        client.send_message("paused")
        client.send_message("resumed", start="PT2.5S", discarded="PT60S")
        client.send_message("update", language="en-us")
        client.send_audio(speech_mulaw[16000:])
        client.close_session()
    result = stream_client.wait_until_ended(conversation_id)
    assert (result["task"], result["speaker"], result["ended_by"]) == ("verify", "alto", "end")
    assert result["audio_seconds"] == 64.5


def test_a_later_session_of_a_conversation_has_a_numbered_call_id(connect_client, stream_client):
    conversation_id = str(uuid.uuid4())
    for reason in ("reconnect", "end"):
        with connect_client() as client:
            client.send_open(conversation_id)
            client.receive_message("opened")
            client.close_session(reason)
    call_ids = [conversation_id, f"{conversation_id}.2"]
    assert [stream_client.wait_until_ended(call_id)["ended_by"] for call_id in call_ids] == ["dropped", "end"]


def test_a_connection_probe_stores_nothing(connect_client, stream_client, catch_service_error):
    with connect_client() as client:
        client.send_open(probe_id := str(uuid.UUID(int=0)))
        client.receive_message("opened")
        client.close_session()
    assert catch_service_error(stream_client.client.call, stream_client.name, probe_id) == (404, "call_not_found")


@pytest.mark.parametrize(
    ("parameters", "reason", "info"),
    [
        ({"organizationId": str(uuid.uuid4())}, "unauthorized", "organizationId"),
        ({"media": OFFERED_MEDIA[:2]}, "error", "external"),
        ({"customConfig": {"speeker": "alto"}}, "error", "speeker"),
        ({"conversationId": "not a UUID"}, "error", "conversationId"),
    ],
)
def test_an_invalid_open_is_disconnected(connect_client, parameters, reason, info):
    with connect_client() as client:
        client.send_open(str(uuid.uuid4()), **parameters)
        disconnect = client.receive_message("disconnect")["parameters"]
        assert (disconnect["reason"], info in disconnect["info"]) == (reason, True)
        client.close_session("disconnect")


def test_a_skipped_sequence_number_ends_the_call(connect_client, stream_client):
    with connect_client() as client:
        client.send_open(conversation_id := str(uuid.uuid4()))
        client.receive_message("opened")
        client.client_seq += 1
        client.send_message("ping")
        assert "Expected `seq` 2; got 3" in client.receive_message("disconnect")["parameters"]["info"]
    assert stream_client.wait_until_ended(conversation_id)["ended_by"] == "malformed_frame"


def test_the_handshake_needs_a_key_and_a_recent_unused_signature(url, deployment):
    key = deployment.key
    used_headers = build_headers(url, key)
    assert get_handshake_status(url, used_headers) == 101
    invalid_headers = {
        "reused": used_headers,
        "unsigned": {name: value for name, value in used_headers.items() if not name.startswith("signature")},
        "malformed": build_headers(url, key) | {"signature-input": "sig1=(("},
        "unknown key": build_headers(url, "em_unknown"),
        "other secret": build_headers(url, key, secret="QUFB" * 8),
        "other query": build_headers(url.replace("top_k=3", "top_k=4"), key),
        "other session": build_headers(url, key) | {"audiohook-session-id": str(uuid.uuid4())},
        "expired": build_headers(url, key, age_s=20),
        "future": build_headers(url, key, age_s=-200),
        "short nonce": build_headers(url, key, nonce="a" * 21),
        "unsigned target": build_headers(url, key, unsigned_component="@request-target"),
    }
    statuses = {name: get_handshake_status(url, headers) for name, headers in invalid_headers.items()}
    assert statuses == dict.fromkeys(invalid_headers, 401)


@pytest.mark.parametrize("secret", [None, "c2hvcnQ=", "not Base64, although it is long enough"])
def test_the_adapter_does_not_start_without_a_valid_secret(secret):
    with pytest.raises(StartupError, match="EARMARK_AUDIOHOOK_CLIENT_SECRET"):
        load_enabled_adapters(Settings(telephony_adapters="audiohook", audiohook_client_secret=secret))
