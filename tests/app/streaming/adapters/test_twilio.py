import base64
import hmac
import json
from xml.etree.ElementTree import fromstring

import pytest
from fastapi.testclient import TestClient

from examples import twilio_voice_url

VOICE_URL, AUTH_TOKEN = "https://ivr.example.com/voice", "0123456789abcdef"


def stream_packets(stream_client, token, payloads_by_timestamp):
    media_format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    start = {"tracks": ["inbound"], "customParameters": {"token": token}, "mediaFormat": media_format}
    with stream_client.open_socket("/v1/calls/twilio") as socket:
        socket.send(json.dumps({"event": "start", "start": start}))
        for timestamp_ms, payload in payloads_by_timestamp.items():
            media = {"track": "inbound", "timestamp": str(timestamp_ms), "payload": base64.b64encode(payload).decode()}
            socket.send(json.dumps({"event": "media", "media": media}))
        socket.send('{"event": "stop"}')
        stream_client.receive_remaining(socket)


@pytest.mark.parametrize(("lost_indexes", "lost_fraction"), [([], 0), ([30, 31, 90, *range(120, 127)], 0.05)])
def test_timestamp_gaps_count_as_lost_audio_and_jitter_does_not(
    stream_client, speech_mulaw, lost_indexes, lost_fraction
):
    call = stream_client.client.register_call(stream_client.name)
    jitter_ms = {10: 15, 11: -4, 60: 7}
    packets = {
        146 + 20 * index + jitter_ms.get(index, 0): speech_mulaw[160 * index : 160 * (index + 1)]
        for index in range(200)
        if index not in lost_indexes
    }
    stream_packets(stream_client, call["token"], packets)
    result = stream_client.wait_until_ended(call["call_id"])
    assert (result["speaker"], result["audio_seconds"]) == ("alto", 4)
    assert result["quality"]["lost_fraction"] == pytest.approx(lost_fraction, abs=0.01)


def test_the_voice_url_issues_a_token_only_for_a_signed_request(stream_client, deployment, catch_service_error):
    environment = {
        "EARMARK_URL": deployment.url,
        "EARMARK_API_KEY": deployment.key,
        "EARMARK_GROUP": stream_client.name,
        "EARMARK_STREAM_URL": "wss://earmark.example.com/v1/calls/twilio",
        "TWILIO_AUTH_TOKEN": AUTH_TOKEN,
        "TWILIO_VOICE_URL": VOICE_URL,
    }
    digest = hmac.digest(AUTH_TOKEN.encode(), f"{VOICE_URL}CallSidCA7From+15550100".encode(), "sha1")
    form, headers = {"From": "+15550100", "CallSid": "CA7"}, {"X-Twilio-Signature": base64.b64encode(digest).decode()}
    with TestClient(twilio_voice_url.create_app(environment)) as http:
        assert http.post("/voice", data=form).status_code == 403
        assert http.post("/voice", data=form | {"From": "+15550199"}, headers=headers).status_code == 403
        assert catch_service_error(stream_client.client.call, stream_client.name, "CA7") == (404, "call_not_found")
        _, retried_response = (http.post("/voice", data=form, headers=headers) for _ in range(2))
    stream_packets(stream_client, fromstring(retried_response.text).find("Start/Stream/Parameter").get("value"), {})
    assert stream_client.client.call(stream_client.name, "CA7")["ended_by"] == "end"
