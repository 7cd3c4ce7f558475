"""Asterisk's chan_websocket, FreeSWITCH and jambonz. The clients send the frames that those programs' sources do."""

import base64
import json
import uuid

import numpy as np
import pytest
import soxr
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from earmark.base.errors import StartupError
from earmark.base.settings import Settings
from earmark.streaming.adapters.registry import load_enabled_adapters

ASTERISK_START = "MEDIA_START connection_id:earmark channel:WebSocket/earmark/0x7f {} optimal_frame_size:160 ptime:20"


def connect_with_password(url, password, subprotocol=None):
    headers = {"Authorization": f"Basic {base64.b64encode(f'pbx:{password}'.encode()).decode()}"}
    return connect(url, additional_headers=headers, subprotocols=subprotocol and [subprotocol], proxy=None)


@pytest.fixture(scope="module")
def key(stream_client):
    request = {"name": "pbx", "scopes": ["identify"], "groups": [stream_client.name]}
    return stream_client.client.create_key(request)["key"]


@pytest.fixture(scope="module")
def audio_by_format(speech_pcm, speech_mulaw):
    wideband_pcm = soxr.resample(np.frombuffer(speech_pcm, "<i2"), 8000, 16000).tobytes()
    return {"ulaw": speech_mulaw, "slin": speech_pcm, "slin16": wideband_pcm}


@pytest.mark.parametrize(
    ("path", "subprotocol", "start_frame", "audio_format", "call_id"),
    [
        ("asterisk", "media", ASTERISK_START.format("channel_id:1767.1 format:ulaw"), "ulaw", "1767.1"),
        (
            "asterisk?call_id=1767.2&speaker=alto",
            "media",
            json.dumps({"event": "MEDIA_START", "channel_id": "1767.3", "format": "slin16", "channel_variables": {}}),
            "slin16",
            "1767.2",
        ),
        ("freeswitch?call_id=stream", None, None, "slin", "stream"),
        ("freeswitch?call_id=fork&sample_rate=16000", "audio.drachtio.org", "any metadata", "slin16", "fork"),
        (
            "jambonz",
            "audio.jambonz.org",
            json.dumps({"sampleRate": 16000, "mixType": "mono", "callSid": "c1-5a", "callId": "sip-call-id"}),
            "slin16",
            "c1-5a",
        ),
    ],
    ids=["asterisk-text", "asterisk-json", "mod_audio_stream", "mod_audio_fork", "jambonz"],
)
def test_a_call_is_matched(
    stream_client, stream_url, key, audio_by_format, path, subprotocol, start_frame, audio_format, call_id
):
    audio = audio_by_format[audio_format]
    frames = [audio[offset : offset + 640] for offset in range(0, len(audio), 640)]
    frames.insert(10, '{"event": "dtmf", "dtmf": "5", "duration": 1600}')
    with connect_with_password(f"{stream_url}/{path}", key, subprotocol) as socket:
        assert socket.subprotocol == subprotocol
        for frame in filter(None, [start_frame, *frames]):
            socket.send(frame)
        call_url = f"{stream_client.group.url}/calls/{call_id}"
        stream_client.wait_until(lambda: stream_client.group.http.get(call_url).json().get("decision") == "match")
    assert stream_client.receive_remaining(socket) == []
    result = stream_client.wait_until_ended(call_id)
    assert (result["speaker"], result["audio_seconds"], result["ended_by"]) == ("alto", 4, "end")


@pytest.mark.parametrize(
    ("path", "frame", "code"),
    [
        ("asterisk", ASTERISK_START.format("format:opus"), "malformed_frame"),
        ("asterisk", bytes(160), "malformed_frame"),
        ("jambonz", '{"sampleRate": 8000, "mixType": "mixed"}', "malformed_frame"),
        ("jambonz", '{"sampleRate": 0, "mixType": "mono"}', "malformed_frame"),
        ("jambonz", '{"sampleRate": 8000, "mixType": "mono", "callSid": "../other"}', "malformed_frame"),
        ("jambonz", '{"sampleRate": 8000, "mixType": "mono", "metadata": ' + "[" * 50_000, "malformed_frame"),
        ("freeswitch", "x" * (2**16 + 1), "malformed_frame"),
        ("asterisk?task=enrol&speaker=ana&consent=ivr", ASTERISK_START.format("format:ulaw"), "forbidden"),
    ],
    ids=["codec", "no-start", "mixed", "rate", "call-id", "nesting", "text-length", "scope"],
)
def test_an_invalid_call_is_closed_with_its_error_code(stream_client, stream_url, key, path, frame, code):
    with connect_with_password(f"{stream_url}/{path}", key) as socket:
        assert stream_client.receive_remaining(socket, frame) == []
    assert (socket.close_code, socket.close_reason) == (1008, code)


def test_the_handshake_needs_a_key_for_the_group(stream_client, stream_url, key):
    other_group_url = stream_url.replace(stream_client.name, uuid.uuid4().hex)
    for url, password, status in ((stream_url, "em_unknown", 401), (stream_url, "", 401), (other_group_url, key, 403)):
        with pytest.raises(InvalidStatus) as exc_info:
            connect_with_password(f"{url}/freeswitch", password)
        assert exc_info.value.response.status_code == status


def test_basic_authentication_does_not_apply_to_http(stream_client, deployment):
    assert stream_client.group.http.get(stream_client.group.url, auth=("pbx", deployment.key)).status_code == 401


def test_adapters_are_disabled_by_default(service):
    with pytest.raises(InvalidStatus) as exc_info:
        connect_with_password(f"ws{service.url[4:]}/v1/groups/customers/stream/freeswitch", service.key)
    assert b"EARMARK_TELEPHONY_ADAPTERS" in exc_info.value.response.body


def test_an_unknown_adapter_name_is_a_startup_error():
    with pytest.raises(StartupError, match="'genesys' is not one of asterisk, audiohook"):
        load_enabled_adapters(Settings(telephony_adapters="jambonz,genesys"))
