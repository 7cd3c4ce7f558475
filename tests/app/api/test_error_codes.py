"""Error codes that no other test provokes, each as an HTTP response."""

import socket
import threading
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import numpy as np
import pytest
from sqlalchemy import text

from earmark.access.keys import load_or_create_admin_key
from earmark.api.application import create_app
from earmark.api.middleware import upload_budget
from earmark.api.middleware.body_limit import MAX_JSON_BYTES
from earmark.api.server import Server
from earmark.audio.decode import decode_audio
from earmark.backup.key_rotation import rotate_encryption_key
from earmark.base import memory_budget
from earmark.base.errors import ApiError
from earmark.base.settings import Settings
from earmark.enrollment import enroll
from earmark.state.app_state import create_app_state
from earmark.worker.tasks import Role
from tests.harness.audio_files import encode_audio
from tests.harness.fleet import wait_until

API_KEY = "test-admin-key-0123456789abcdef0123456789"
OLD_ENCRYPTION_KEY, NEW_ENCRYPTION_KEY = "k" * 43, "n" * 43


def create_test_state(data_dir):
    settings = Settings(
        data_dir=data_dir,
        database_url=None,
        api_key=API_KEY,
        encryption_key=OLD_ENCRYPTION_KEY,
        embedding_model="none",
    )
    return create_app_state(settings)


@contextmanager
def serve_in_thread(state):
    """Run the API server in this process, so that a test can patch its limits, and yield an HTTP client."""
    admin_key, _ = load_or_create_admin_key(state.settings, state.database)
    server = Server(create_app(state, admin_key, Role.API), state)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            headers = {"Authorization": f"Bearer {API_KEY}"}
            with httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            state.database.dispose_engines()


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return create_test_state(tmp_path_factory.mktemp("error-codes"))


@pytest.fixture(scope="module")
def local_http(state):
    with serve_in_thread(state) as client:
        yield client


@pytest.fixture
def local_group(local_http, new_group):
    return new_group(local_http)


def test_multipart_body_without_boundary_is_bad_request(group, problem):
    response = group.http.post(f"{group.url}/identify", content=b"x", headers={"Content-Type": "multipart/form-data"})
    assert problem(response) == (400, "bad_request")


def test_missing_resources_are_not_found(group, http, problem):
    assert problem(http.get(f"{group.url}/answers/{uuid.uuid4()}")) == (404, "answer_not_found")
    assert problem(http.delete(f"/v1/keys/{uuid.uuid4()}")) == (404, "key_not_found")
    assert problem(group.delete("/opt-outs/ana")) == (404, "opt_out_not_found")


def test_long_passphrase_is_rejected(http, new_group, voices, problem):
    group = new_group(http, mode="passphrase")
    samples = np.concatenate([decode_audio(path.read_bytes()).get_utterance().samples for path in voices["alto"]])
    response = group.post(
        "/speakers/ana/recordings", samples.astype("<f4").tobytes(), encoding="f32le", sample_rate=8000
    )
    assert problem(response) == (422, "passphrase_too_long")
    assert group.get()["speakers"] == 0


def test_upload_over_recording_limit_stores_nothing(local_group, voices, problem, monkeypatch):
    monkeypatch.setattr(enroll, "MAX_RECORDINGS", 2)
    local_group.enroll_speaker("ana", voices["alto"][0])
    assert problem(local_group.post("/speakers/ana/recordings", *voices["alto"][1:3])) == (409, "too_many_recordings")
    assert len(local_group.get("/speakers/ana")["recordings"]) == 1
    local_group.enroll_speaker("ana", voices["alto"][1])


def test_stalled_upload_times_out(local_group, problem, monkeypatch):
    monkeypatch.setattr(upload_budget, "UPLOAD_IDLE_TIMEOUT_S", 0.1)
    headers = {
        "Authorization": f"Bearer {API_KEY}",
        "Content-Type": "multipart/form-data; boundary=b",
        "Content-Length": "1000",
    }
    with closing(HTTPConnection("127.0.0.1", local_group.http.base_url.port, timeout=60)) as connection:
        connection.request("POST", f"{local_group.url}/identify", b"--b\r\n", headers)
        raw_response = connection.getresponse()
        response = httpx.Response(raw_response.status, headers=raw_response.getheaders(), content=raw_response.read())
    assert problem(response) == (408, "upload_stalled")


def test_full_queue_is_overloaded(local_group, state, voices, problem, monkeypatch):
    monkeypatch.setattr(state.executor, "waiting_count", state.executor.queue_limit)
    for file in (voices["alto"][0], bytes(MAX_JSON_BYTES + 1)):
        response = local_group.post("/identify", file)
        assert problem(response) == (503, "overloaded")
        assert int(response.headers["Retry-After"]) > 0


def test_exhausted_upload_budget_rejects_only_large_uploads(local_group, voices, problem, monkeypatch):
    monkeypatch.setattr(upload_budget, "MAX_BUFFERED_BYTES", 0)
    large_file = bytes(upload_budget.SMALL_UPLOAD_BYTES + 1)
    assert problem(local_group.post("/speakers/ana/recordings", large_file)) == (503, "overloaded")
    local_group.enroll_speaker("ana", voices["alto"][0])


@pytest.mark.parametrize("path", ["/identify", "/speakers/ana/verify", "/fuse"])
def test_large_calls_have_a_reserve_when_the_upload_budget_is_exhausted(local_group, problem, monkeypatch, path):
    monkeypatch.setattr(upload_budget, "MAX_BUFFERED_BYTES", 0)
    large_file = bytes(upload_budget.SMALL_UPLOAD_BYTES + 1)
    assert problem(local_group.post(path, large_file))[0] in (404, 422)  # the whole body reached the route
    monkeypatch.setattr(memory_budget, "CALL_RESERVE_BYTES", upload_budget.SMALL_UPLOAD_BYTES)
    assert problem(local_group.post(path, large_file)) == (503, "overloaded")


def test_bulk_uploads_do_not_use_the_calls_reserve():
    budget, max_bytes = memory_budget.MemoryBudget(), upload_budget.MAX_BUFFERED_BYTES
    bulk, first_call, second_call = (
        memory_budget.MemoryReservation(budget, max_bytes, is_call=is_call) for is_call in (False, True, True)
    )
    bulk.set_bytes("encoded", max_bytes)
    first_call.reserve_for_decoding(memory_budget.CALL_RESERVE_BYTES)
    with pytest.raises(ApiError, match="overloaded"):
        second_call.reserve_for_decoding(memory_budget.CALL_RESERVE_BYTES)
    first_call.release()
    second_call.reserve_for_decoding(memory_budget.CALL_RESERVE_BYTES)
    assert (bulk.is_over_budget, second_call.is_over_budget) == (True, False)


def test_unexpected_exception_is_internal_error_without_its_message(local_group, voices, problem, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("private value")

    monkeypatch.setattr(enroll, "check_enrollment_quality", raise_error)
    monkeypatch.setitem(local_group.http.headers, "Connection", "close")  # Uvicorn may close it after the exception
    response = local_group.post("/speakers/ana/recordings", voices["alto"][0])
    assert problem(response) == (500, "internal_error")
    assert "private value" not in response.text


def test_readiness_fails_during_shutdown(local_http, state, problem, monkeypatch):
    shutdown_event = threading.Event()
    shutdown_event.set()
    monkeypatch.setitem(vars(state), "shutdown_event", shutdown_event)  # `AppState` is frozen
    assert problem(local_http.get("/readyz")) == (503, "stopping")
    assert local_http.get("/healthz").status_code == 200


@pytest.mark.parametrize("revision", ["0001", "9999"], ids=["older", "newer"])
def test_readiness_fails_at_other_schema_revision(local_http, state, problem, revision):
    def swap_revision(new_revision):
        with state.database.write() as session:
            previous_revision = session.scalar(text("SELECT version_num FROM alembic_version"))
            session.execute(text("UPDATE alembic_version SET version_num = :revision"), {"revision": new_revision})
        return previous_revision

    head_revision = swap_revision(revision)
    try:
        assert problem(local_http.get("/readyz")) == (503, "not_migrated")
    finally:
        swap_revision(head_revision)
    assert local_http.get("/readyz").status_code == 200


def test_server_without_rotated_key_rejects_enrollment(tmp_path, new_group, voices, problem):
    state = create_test_state(tmp_path)
    with serve_in_thread(state) as http:
        group = new_group(http)
        both_keys = f"{NEW_ENCRYPTION_KEY},{OLD_ENCRYPTION_KEY}"
        rotate_encryption_key(Settings(data_dir=tmp_path, database_url=None, encryption_key=both_keys), state.database)
        assert problem(group.post("/speakers/ana/recordings", voices["alto"][0])) == (503, "encryption_key_changed")
        assert group.get()["speakers"] == 0


def test_upload_budget_counts_decoded_audio(local_group, voices, problem, monkeypatch):
    monkeypatch.setattr(upload_budget, "MAX_BUFFERED_BYTES", 10 * 2**20)
    silence = encode_audio(np.zeros(300 * 8000, np.float32), container_format="flac", codec="flac", rate_hz=8000)
    assert len(silence) < 2**16
    headers = {
        "Authorization": f"Bearer {API_KEY}",
        "Content-Type": "multipart/form-data; boundary=b",
        "Content-Length": str(4 * 2**20),
    }
    partial_body = b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\n' + bytes(2 * 2**20)

    def post_silence():
        return problem(local_group.post("/speakers/ana/recordings", silence))

    assert post_silence() == (422, "insufficient_speech")  # alone, it is decoded although it exceeds the budget
    with closing(HTTPConnection("127.0.0.1", local_group.http.base_url.port, timeout=60)) as connection:
        connection.request("POST", f"{local_group.url}/identify", partial_body, headers)
        assert (503, "overloaded") in (post_silence() for _ in range(5))  # the partial body may still be unread
        local_group.enroll_speaker("ana", voices["alto"][0])
    assert (422, "insufficient_speech") in (post_silence() for _ in range(5))
