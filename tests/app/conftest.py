import base64
import copy
import queue
import threading
import uuid
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.state.app_state import create_app_state, open_database
from tests.harness.deployment import Deployment


class GroupTestClient:
    """An HTTP client for a new, uniquely named group of a running service."""

    def __init__(self, http, **settings):
        self.http, self.name = http, uuid.uuid4().hex
        self.url = f"/v1/groups/{self.name}"
        http.put(self.url, json={"classifiers": []} | settings).raise_for_status()

    def with_client(self, http):
        """Return a client for the same group that sends its requests through `http`."""
        group = copy.copy(self)
        group.http = http
        return group

    def post(self, path, *files, **params):
        """POST `files`, each a path or bytes, as the multipart field `audio`."""
        multipart_files = [
            ("audio", ("upload", file) if isinstance(file, bytes) else (file.name, file.read_bytes())) for file in files
        ]
        return self.http.post(self.url + path, files=multipart_files, params=params)

    def get(self, path="", **params):
        return self.http.get(self.url + path, params=params).raise_for_status().json()

    def put(self, **settings):
        return self.http.put(self.url, json=settings)

    def delete(self, path=""):
        return self.http.delete(self.url + path)

    def enroll_speaker(self, speaker, *files, **params):
        return self.post(f"/speakers/{speaker}/recordings", *files, **params).raise_for_status().json()

    def enroll_directories(self, directories):
        for directory in directories:
            self.enroll_speaker(directory.name, *sorted(directory.iterdir()))
        return self.wait_until_trained()

    def wait_until_trained(self):
        for _ in range(5):  # each request waits for two minutes, which a slow machine exceeds
            state = self.get(wait=True)
            if state["trained_revision"] == state["revision"] or state["training_error"]:
                break
        assert (state["trained_revision"], state["training_error"]) == (state["revision"], None)
        return self

    def identify_speaker(self, file, **params):
        return self.post("/identify", file, **params).raise_for_status().json()

    def verify_speaker(self, speaker, file, **params):
        return self.post(f"/speakers/{speaker}/verify", file, **params).raise_for_status().json()


@pytest.fixture(scope="session")
def new_group():
    return GroupTestClient


@pytest.fixture(scope="session")
def http(service):
    with service.create_http_client() as client:
        yield client


@pytest.fixture
def group(http):
    return GroupTestClient(http)


@pytest.fixture
def new_key_client(service, http):
    """A function that creates an API key and returns an HTTP client that sends it."""
    with ExitStack() as stack:

        def create_key_client(*scopes, deployment=service, **permissions):
            key = http.post("/v1/keys", json={"name": "test", "scopes": scopes} | permissions).raise_for_status().json()
            client = stack.enter_context(deployment.create_http_client())
            client.headers["Authorization"] = f"Bearer {key['key']}"
            client.key_id = key["id"]
            return client

        yield create_key_client


@pytest.fixture(scope="session")
def voices():
    """The synthetic speakers' enrollment clips, by short name."""
    return {
        directory.name.removeprefix("synthetic-"): sorted(directory.iterdir())
        for directory in (VOICES_DIRECTORY / "enrol").iterdir()
    }


@pytest.fixture(scope="session")
def calls(shared):
    return shared / "speech/calls"


@pytest.fixture(scope="session")
def neural(shared, tmp_path_factory):
    """A client of a service that runs the test model."""
    settings = {"EMBEDDING_MODEL": str(shared / "models/campplus.onnx")}
    with (
        Deployment(tmp_path_factory.mktemp("neural"), None, settings) as deployment,
        deployment.create_http_client() as client,
    ):
        yield client


@pytest.fixture(scope="session")
def ten_speaker_group(neural, calls):
    """The group that `hard-cases/cases.csv` assumes. Tests must not change it."""
    return GroupTestClient(neural).enroll_directories(sorted((calls / "enrol").iterdir())[:10])


@pytest.fixture(scope="session")
def problem():
    """A function that validates a problem details response and returns its `(status, code)`."""

    def parse_error(response):
        assert response.headers["content-type"] == "application/problem+json", response.text
        body = response.json()
        assert body["status"] == response.status_code
        assert body["detail"]
        return response.status_code, body["code"]

    return parse_error


@pytest.fixture(scope="session")
def context(database, tmp_path_factory):
    """An `AppState` in this process, with no server or worker."""
    settings = Settings(
        data_dir=tmp_path_factory.mktemp("app-state"),
        database_url=database and database.create_database(),
        encryption_key=base64.urlsafe_b64encode(bytes(32)).decode(),
        embedding_model="none",
    )
    run_migrations(migration_database := open_database(settings))
    migration_database.engine.dispose()
    state = create_app_state(settings)
    yield state
    state.database.dispose_engines()


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.deliveries.put((self.rfile.read(int(self.headers["Content-Length"])), self.headers))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook_server():
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.deliveries = queue.Queue()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
