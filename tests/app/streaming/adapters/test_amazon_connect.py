"""The example bridge, with boto3 against a loopback server that implements GetDataEndpoint and GetMedia."""

import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest

from examples import amazon_connect_bridge as bridge

UNKNOWN_SIZE = b"\x01" + b"\xff" * 7


def encode_element(element_id, *children):
    data = b"".join(children)
    return bytes.fromhex(element_id) + (1 << 28 | len(data)).to_bytes(4) + data


def encode_tag(name, value):
    simple_tag = encode_element("67C8", encode_element("45A3", name.encode()), encode_element("4487", value.encode()))
    return encode_element("1254C367", encode_element("7373", simple_tag))


def encode_fragment(contact_id, customer_pcm, customer_track=2):
    """Return a fragment in which blocks of `customer_pcm` alternate with the other party's."""
    names = {customer_track: b"AUDIO_FROM_CUSTOMER", 3 - customer_track: b"AUDIO_TO_CUSTOMER"}
    tracks = [
        encode_element("AE", encode_element("D7", bytes([number])), encode_element("536E", name))
        for number, name in names.items()
    ]
    blocks = [
        encode_element("A3", bytes([0x80 | number, 0, 0, 0x80]), audio[offset : offset + 1024])
        for offset in range(0, len(customer_pcm), 1024)
        for number, audio in zip(names, (customer_pcm, customer_pcm[::-1]), strict=True)
    ]
    header = encode_element("1A45DFA3", encode_element("4282", b"matroska")) + bytes.fromhex("18538067") + UNKNOWN_SIZE
    cluster = bytes.fromhex("1F43B675") + UNKNOWN_SIZE + b"".join(blocks)
    return header + encode_element("1654AE6B", *tracks) + cluster + encode_tag("ContactId", contact_id)


class KinesisHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests[self.path] = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        endpoint = json.dumps({"DataEndpoint": self.server.url}).encode()
        self.wfile.write(self.server.media if self.path == "/getMedia" else endpoint)

    def log_message(self, *_):
        pass


@pytest.fixture
def kinesis_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), KinesisHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", {}
        environment = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_bridge_streams_the_customer_of_one_contact(
    kinesis_server, stream_client, deployment, speech_pcm, monkeypatch
):
    monkeypatch.setenv("EARMARK_URL", deployment.url)
    monkeypatch.setenv("EARMARK_API_KEY", deployment.key)
    monkeypatch.setenv("EARMARK_GROUP", stream_client.name)
    kinesis_server.media = (
        encode_fragment("contact-1", speech_pcm[:32000])
        + encode_fragment("contact-1", speech_pcm[32000:], customer_track=1)
        + encode_fragment("contact-2", speech_pcm)
    )
    audio = {"StreamARN": "arn:aws:kinesisvideo:us-east-1:0:stream/connect/1", "StartFragmentNumber": "9134"}
    contact = {"ContactId": "contact-1", "MediaStreams": {"Customer": {"Audio": audio}}}
    bridge.handle_event({"Details": {"ContactData": contact, "Parameters": {"speaker": "alto"}}})
    assert kinesis_server.requests["/getMedia"]["StartSelector"]["AfterFragmentNumber"] == "9134"
    result = stream_client.client.call(stream_client.name, "contact-1")
    assert (result["task"], result["speaker"]) == ("verify", "alto")
    assert (result["audio_seconds"], result["ended_by"]) == (4, "end")


def test_the_parser_reads_the_customers_track_from_ffmpegs_matroska(speech_pcm):
    with av.open(file := io.BytesIO(), "w", "matroska", options={"live": "1"}) as container:
        audio_by_stream = {}
        for name, audio in (("AUDIO_TO_CUSTOMER", bytes(16000)), ("AUDIO_FROM_CUSTOMER", speech_pcm)):
            stream = container.add_stream("pcm_s16le", 8000, layout="mono")
            stream.metadata["title"], audio_by_stream[stream] = name, audio
        for stream, audio in audio_by_stream.items():
            packet = av.Packet(audio)
            packet.stream, packet.pts, packet.dts = stream, 0, 0
            container.mux(packet)
    assert b"".join(bridge.read_customer_audio(io.BytesIO(file.getvalue()), "contact")) == speech_pcm


def test_a_stream_error_or_an_oversized_element_raises():
    error_stream = encode_fragment("contact", bytes(320)) + encode_tag(
        "AWS_KINESISVIDEO_ERROR_CODE", "KMS_KEY_DISABLED"
    )
    with pytest.raises(OSError, match="KMS_KEY_DISABLED"):
        list(bridge.read_customer_audio(io.BytesIO(error_stream), "contact"))
    with pytest.raises(ValueError, match="the limit is"):
        list(bridge.read_customer_audio(io.BytesIO(b"\xa3" + UNKNOWN_SIZE), "contact"))
