import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import override

import onnx
import pytest

from earmark.api.routes.health import check_readiness
from earmark.base.settings import Settings
from earmark.engines import hub
from earmark.engines.hub import DEFAULT_MODEL, ModelUnavailableError, resolve_model_path
from earmark.engines.startup import BUILTIN_ENGINE_WARNING, MIN_RETRY_DELAY_S, load_networks
from earmark.state.app_state import create_app_state
from earmark.worker.tasks import TASKS
from tests.harness.paths import REPOSITORY_ROOT

MODEL = b"weights" * 50_000
MEAN_POOLING_GRAPH = """<ir_version: 7, opset_import: ["": 13]>
    g (float[B,T,80] x) => (float[B,80] y) { squared = Mul(x, x) y = ReduceMean<axes=[1], keepdims=0>(squared) }"""
MODEL_NAME = "ana/voices/model.onnx"
MODEL_URL = "/ana/voices/resolve/main/model.onnx"
DEFAULT_URL = "/csukuangfj/speaker-embedding-models/resolve/{1}/{0}".format(*DEFAULT_MODEL.split("/")[2].split("@"))
METADATA_HEADERS = {"X_Repo_Commit": "0" * 40, "ETag": '"etag"'}


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.routes`, which maps a path to file content or to a handler function."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        self.server.authorizations.append(self.headers["Authorization"])
        route = self.server.routes.get(self.path, lambda request: request.send_error(404))
        return route(self) if callable(route) else self.send_body(route, **METADATA_HEADERS)

    def do_HEAD(self):
        self.do_GET()

    def send_body(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_partial_model(self, n_bytes=100_000):
        self.send_body(MODEL[:n_bytes], Content_Length=len(MODEL), **METADATA_HEADERS)

    def block_until_teardown(self):
        self.server.finished.wait()

    @override
    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.routes, server.requests, server.authorizations = {}, [], []
        server.finished = threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "test-token")
        # The library reads these at import time. With telemetry enabled, it also calls the endpoint that it read then.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        # An abandoned download ends at its next retry, which must still reach this server.
        server.routes.clear()
        server.finished.set()
        for thread in threading.enumerate():
            if thread.name == "model-download":
                thread.join(30)
        server.shutdown()


def build_model_info(*files):
    return json.dumps({"id": "ana/voices", "siblings": [{"rfilename": file} for file in files]}).encode()


def test_default_model_is_downloaded_once_and_again_if_corrupt(server, tmp_path, monkeypatch):
    monkeypatch.setitem(hub.PINNED_SHA256, DEFAULT_MODEL, hashlib.sha256(MODEL).hexdigest())
    server.routes = {DEFAULT_URL: lambda request: request.send_body(b"", 302, Location="/cdn"), "/cdn": MODEL}
    path = resolve_model_path(None, tmp_path)
    assert path.read_bytes() == MODEL
    assert resolve_model_path(None, tmp_path) == resolve_model_path(None, tmp_path, download=False) == path
    assert server.requests == [("HEAD", DEFAULT_URL), ("HEAD", "/cdn"), ("GET", "/cdn")]
    assert server.authorizations == ["Bearer test-token"] * 3
    assert list(tmp_path.glob("*/*")) == [path]
    path.write_bytes(MODEL[:10])
    assert resolve_model_path(None, tmp_path).read_bytes() == MODEL


def test_default_model_with_wrong_checksum_is_discarded(server, tmp_path):
    server.routes[DEFAULT_URL] = MODEL
    with pytest.raises(ModelUnavailableError, match="SHA-256"):
        resolve_model_path(None, tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_model_downloaded_by_an_earlier_release_is_used_without_requests(server, tmp_path):
    path = tmp_path / "hub/ana%2Fvoices%2Fmodel.onnx@v2.onnx"
    path.parent.mkdir()
    path.write_bytes(MODEL)
    assert resolve_model_path("ana/voices/model.onnx@v2", tmp_path) == path
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("ana/voices/small/model.onnx", "/ana/voices/resolve/main/small/model.onnx"),
        ("ana/voices/model.onnx@v2", "/ana/voices/resolve/v2/model.onnx"),
        ("ana/voices", "/ana/voices/resolve/main/only.onnx"),
    ],
)
def test_hub_names_are_resolved_and_cached(server, tmp_path, name, url):
    server.routes = {url: MODEL, "/api/models/ana/voices": build_model_info("README.md", "only.onnx")}
    assert resolve_model_path(name, tmp_path).read_bytes() == MODEL
    server.requests.clear()
    assert resolve_model_path(name, tmp_path).read_bytes() == MODEL
    assert not server.requests


def test_repository_with_several_models_requires_a_file_name(server, tmp_path):
    server.routes["/api/models/ana/voices"] = build_model_info("a.onnx", "b.onnx")
    with pytest.raises(ModelUnavailableError, match="2 ONNX files"):
        resolve_model_path("ana/voices", tmp_path)


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        (lambda request: request.send_error(403), "403 Forbidden"),
        (lambda request: request.send_error(404), "404 Not Found"),
        (lambda request: request.send_error(503), "503"),
        (lambda request: request.send_body(b"Sign in", Content_Type="text/html"), "proxy settings"),
        (MockHubHandler.block_until_teardown, "no progress"),
    ],
)
def test_failed_metadata_request_is_not_retried_and_leaves_no_file(server, tmp_path, monkeypatch, route, cause):
    if cause == "no progress":
        monkeypatch.setattr(hub, "INACTIVITY_TIMEOUT_S", 0.5)
    server.routes[MODEL_URL] = route
    with pytest.raises(ModelUnavailableError, match=cause):
        resolve_model_path(MODEL_NAME, tmp_path)
    assert len(server.requests) <= 1
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    "route",
    [
        MockHubHandler.send_partial_model,
        lambda request: (request.send_partial_model(), request.block_until_teardown()),
        lambda request: request.send_body(b"", 429, Retry_After=2),
    ],
    ids=["truncated", "stalled", "rate-limited"],
)
def test_failed_transfer_times_out_and_leaves_no_file(server, tmp_path, monkeypatch, route):
    monkeypatch.setattr(hub, "INACTIVITY_TIMEOUT_S", 1.5)  # exceeds the library's delay of 1 s before a retry
    server.routes[MODEL_URL] = lambda request: (
        route(request) if request.command == "GET" else request.send_partial_model()
    )
    # Older versions of the library report a truncated body instead of retrying it.
    with pytest.raises(ModelUnavailableError, match=r"no progress|without sending complete"):
        resolve_model_path(MODEL_NAME, tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_slow_transfer_does_not_time_out(server, tmp_path, monkeypatch):
    def send_slowly(request):
        request.send_partial_model(0)
        if request.command == "GET":
            for offset in range(0, len(MODEL), hub.DOWNLOAD_CHUNK_BYTES):
                time.sleep(0.25)
                request.wfile.write(MODEL[offset : offset + hub.DOWNLOAD_CHUNK_BYTES])

    monkeypatch.setattr(hub, "INACTIVITY_TIMEOUT_S", 2)
    server.routes[MODEL_URL] = send_slowly
    assert resolve_model_path(MODEL_NAME, tmp_path).read_bytes() == MODEL


@pytest.mark.usefixtures("server")
def test_refused_connection_is_reported(tmp_path, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        with pytest.raises(ModelUnavailableError, match="refused"):
            resolve_model_path(None, tmp_path)


@pytest.mark.parametrize("is_superseded", [False, True])
def test_retry_activates_the_default_model_unless_a_later_setting_replaced_it(
    server, tmp_path, monkeypatch, is_superseded
):
    model = onnx.parser.parse_model(MEAN_POOLING_GRAPH).SerializeToString()
    monkeypatch.setitem(hub.PINNED_SHA256, DEFAULT_MODEL, hashlib.sha256(model).hexdigest())
    server.routes[DEFAULT_URL] = lambda request: request.send_error(503)
    state = create_app_state(Settings(data_dir=tmp_path, database_url=None, embedding_model=None))
    (retry_task,) = [task for task in TASKS if task.name == "model download"]

    def run_retry_task(elapsed_s):
        state.engine_notice.last_attempt_time -= elapsed_s
        retry_task.run(state)
        return len(server.requests), check_readiness(state).engine

    assert "503" in check_readiness(state).notice
    assert BUILTIN_ENGINE_WARNING in check_readiness(state).notice
    assert run_retry_task(MIN_RETRY_DELAY_S) == (2, "builtin")
    server.routes[DEFAULT_URL] = model
    assert run_retry_task(MIN_RETRY_DELAY_S) == (2, "builtin")  # the delay has doubled
    if is_superseded:
        load_networks(state.settings.model_copy(update={"embedding_model": "none"}), state.database)
        assert run_retry_task(MIN_RETRY_DELAY_S)[1] == "builtin"
        assert check_readiness(state).notice.startswith("EARMARK_EMBEDDING_MODEL selects")
    else:
        assert run_retry_task(MIN_RETRY_DELAY_S)[1] == "neural"
        assert check_readiness(state).notice is None
    state.database.dispose_engines()


def test_model_that_the_dockerfile_installs_needs_no_hub(server, tmp_path, monkeypatch, caplog):
    server.routes[MODEL_URL] = onnx.parser.parse_model(MEAN_POOLING_GRAPH).SerializeToString()
    command = re.search(r"^RUN (models=.*?)\n\n", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.M | re.S)[1]
    command = command.replace("/opt/earmark/bin", str(Path(sys.executable).parent))
    environment = os.environ | {"EARMARK_IMAGE_MODEL": MODEL_NAME, "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(["sh", "-c", command.replace("/opt/earmark", str(tmp_path))], env=environment, check=True)
    monkeypatch.setattr(hub, "PREINSTALLED_MODELS_DIR", tmp_path / hub.PREINSTALLED_MODELS_DIR.relative_to(sys.prefix))
    server.requests.clear()

    state = create_app_state(Settings(data_dir=tmp_path / "data", database_url=None, embedding_model=MODEL_NAME))

    assert (check_readiness(state).engine, server.requests) == ("neural", [])
    assert BUILTIN_ENGINE_WARNING not in caplog.text
    load_networks(state.settings.model_copy(update={"embedding_model": "none"}), state.database)
    assert BUILTIN_ENGINE_WARNING in caplog.text
    state.database.dispose_engines()


def test_offline_mode_sends_no_requests(server, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelUnavailableError, match="offline mode"):
        resolve_model_path(None, tmp_path)
    assert not server.requests


def test_local_paths_and_disabled_download_send_no_requests(server, tmp_path):
    (tmp_path / "local.onnx").write_bytes(MODEL)
    assert resolve_model_path(str(tmp_path / "local.onnx"), tmp_path) == tmp_path / "local.onnx"
    for name in (str(tmp_path / "absent.onnx"), "models/absent.onnx", "../a/b.onnx", "absent", "x" * 5000):
        with pytest.raises(ModelUnavailableError, match="neither a file nor a hub name"):
            resolve_model_path(name, tmp_path)
    with pytest.raises(ModelUnavailableError, match="models pull"):
        resolve_model_path(None, tmp_path, download=False)
    assert not server.requests
