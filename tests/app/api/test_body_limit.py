"""Request body limits, with a declared `Content-Length` and with chunked transfer encoding."""

import re
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from earmark.api.middleware.body_limit import (
    MAX_JSON_BYTES,
    MAX_RECORDING_BYTES,
    MAX_UNAUTHENTICATED_BYTES,
    MAX_UPLOAD_BYTES,
)

MIB = 2**20
JSON_HEADERS = {"Content-Type": "application/json"}
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.fixture
def assert_too_large(problem):
    def check_response(response, limit_bytes):
        assert problem(response) == (413, "request_too_large")
        expected_limit = f" {limit_bytes // MIB} MiB" if limit_bytes >= MIB else f" {limit_bytes // 1024} KiB"
        assert expected_limit in response.json()["detail"]
        assert response.headers["x-request-id"]

    return check_response


def send_headers_only(service, method, path, headers, content_length):
    """Declare `content_length`, send no body, and return the response."""
    headers = headers | {"Authorization": f"Bearer {service.key}", "Content-Length": str(content_length)}
    with closing(HTTPConnection("127.0.0.1", service.port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


@pytest.mark.parametrize("is_chunked", [False, True], ids=["declared length", "undeclared length"])
def test_json_limit_is_exact(group, assert_too_large, is_chunked):
    def put_settings(byte_count):
        body = b"{}".ljust(byte_count)
        return group.http.put(group.url, content=iter([body]) if is_chunked else body, headers=JSON_HEADERS)

    assert put_settings(MAX_JSON_BYTES).status_code == 200
    assert_too_large(put_settings(MAX_JSON_BYTES + 1), MAX_JSON_BYTES)


def test_every_route_rejects_declared_length_before_reading_body(http, service, assert_too_large):
    tested_limits = set()
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            if "requestBody" not in operation:
                continue
            headers, limit_bytes = JSON_HEADERS, MAX_JSON_BYTES
            if not path.startswith("/v1"):
                limit_bytes = MAX_UNAUTHENTICATED_BYTES
            elif "multipart/form-data" in operation["requestBody"]["content"]:
                headers = MULTIPART_HEADERS
                limit_bytes = MAX_RECORDING_BYTES if path.endswith(("/diarize", "/transcode")) else MAX_UPLOAD_BYTES
            url = re.sub(r"\{\w+\}", "x", path)
            assert_too_large(send_headers_only(service, method.upper(), url, headers, limit_bytes + 1), limit_bytes)
            tested_limits.add(limit_bytes)
    assert tested_limits == {MAX_UNAUTHENTICATED_BYTES, MAX_JSON_BYTES, MAX_UPLOAD_BYTES, MAX_RECORDING_BYTES}


def test_upload_of_undeclared_length_is_rejected_at_limit(group, assert_too_large):
    def generate_chunks():
        yield b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\n'
        for _ in range(MAX_UPLOAD_BYTES // MIB + 1):
            yield bytes(MIB)

    url = f"{group.url}/speakers/a/recordings"
    assert_too_large(group.http.post(url, content=generate_chunks(), headers=MULTIPART_HEADERS), MAX_UPLOAD_BYTES)
    assert group.get()["speakers"] == 0


def test_upload_may_exceed_json_limit(group, problem):
    assert problem(group.post("/speakers/a/recordings", b"x" * (MAX_JSON_BYTES + 1))) == (422, "unreadable_audio")


def test_large_upload_with_invalid_key_is_unauthorized(group, problem):
    files = {"audio": bytes(MAX_JSON_BYTES + 1)}
    response = group.http.post(f"{group.url}/identify", files=files, headers={"Authorization": "Bearer invalid"})
    assert problem(response) == (401, "unauthorized")


def test_a_large_upload_to_an_unknown_route_is_not_found(group, problem):
    assert problem(group.post("/no-such-route", bytes(MAX_JSON_BYTES + 1))) == (404, "not_found")


def test_large_raw_audio_gets_the_multipart_hint(group):
    headers = {"Content-Type": "audio/wav"}
    response = group.http.post(f"{group.url}/identify", content=bytes(MAX_JSON_BYTES + 1), headers=headers)
    assert (response.status_code, "multipart" in response.json()["detail"]) == (413, True)
