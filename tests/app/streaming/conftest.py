import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from standardwebhooks import Webhook
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from earmark.audio.decode import decode_audio
from earmark_client import Client, ServiceError
from tests.harness.audio_files import read_pcm


class StreamingTestClient:
    """Opens live calls on one group of a running service."""

    def __init__(self, group):
        self.group, self.name, self.url = group, group.name, str(group.http.base_url)
        self.authorization = group.http.headers["Authorization"]
        self.client = Client(self.url, self.authorization.removeprefix("Bearer "))

    def stream_audio(self, *frames, client=None, **options):
        return list((client or self.client).stream(self.name, frames, encoding="s16le", sample_rate=8000, **options))

    @contextmanager
    def open_socket(self, path=None, **query):
        """Connect to the group's stream with the API key, or to `path` without it."""
        headers = {} if path else {"Authorization": self.authorization}
        query_string = "".join(f"&{name}={value}" for name, value in query.items())
        path = path or f"{self.group.url}/stream?encoding=s16le&sample_rate=8000{query_string}"
        with connect(f"ws{self.url[4:]}{path}", additional_headers=headers, proxy=None) as socket:
            yield socket

    @staticmethod
    def receive_remaining(socket, *frames):
        """Send `frames`, unless the server closes the socket first, and return all messages until it does."""
        with suppress(ConnectionClosed):
            for frame in frames:
                socket.send(frame)
        messages = []
        with suppress(ConnectionClosed):
            while True:
                messages.append(json.loads(socket.recv(60)))
        return messages

    def wait_until_ended(self, call_id):
        return self.wait_until(lambda: (call := self.client.call(self.name, call_id))["state"] == "ended" and call)

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return result

    def create_key_client(self, *scopes, **permissions):
        created_key = self.client.create_key({"name": "ivr", "scopes": scopes, **permissions})
        return created_key["id"], Client(self.url, created_key["key"])


@pytest.fixture(scope="session")
def new_stream_client(new_group):
    return lambda http, **settings: StreamingTestClient(new_group(http, **settings))


@pytest.fixture(scope="session")
def read_landline_pcm(calls):
    """A function that concatenates a speaker's landline clips as 16-bit PCM."""
    return lambda speaker, clip_slice=slice(0, 2): read_pcm(
        sorted((calls / "landline" / speaker).iterdir())[clip_slice]
    )


@pytest.fixture(scope="session")
def alto_pcm(voices):
    """The synthetic alto's enrollment audio, which every engine matches, as 16-bit PCM at 8 kHz."""
    samples = np.concatenate([decode_audio(path.read_bytes()).get_utterance().samples for path in voices["alto"][:2]])
    return (samples * 32767).astype("<i2").tobytes()


@pytest.fixture(scope="session")
def new_alto_stream_client(new_stream_client, voices):
    def create_client(http):
        streaming_client = new_stream_client(http, replays="flag", false_match_rate=0.3)
        streaming_client.group.enroll_speaker("alto", *voices["alto"][:2], wait=True)
        return streaming_client

    return create_client


@pytest.fixture(scope="session")
def catch_service_error():
    """A function that returns the `(status, code)` of the `ServiceError` that its argument raises."""

    def call_and_catch(function, *arguments, **options):
        with pytest.raises(ServiceError) as exc_info:
            function(*arguments, **options)
        return exc_info.value.status, exc_info.value.code

    return call_and_catch


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(status := self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.server.received.append((self.path, status, dict(self.headers), body))

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook_receiver(stream_client):
    """An HTTP server that is set as the webhook of the module's `stream_client`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.status, server.received = 204, []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        signer = Webhook(
            stream_client.client.set_webhook(stream_client.name, f"http://127.0.0.1:{server.server_port}/hook")
        )

        def find_delivered_event(event_type, call_id):
            events = [signer.verify(body, headers) for _, status, headers, body in server.received if status == 204]
            for event in events:
                if (event["type"], event["data"]["call_id"]) == (event_type, call_id):
                    return event["data"]
            return None

        server.signer = signer
        server.wait_for_event = lambda *event_key: stream_client.wait_until(lambda: find_delivered_event(*event_key))
        yield server
        stream_client.client.delete_webhook(stream_client.name)
        server.shutdown()
