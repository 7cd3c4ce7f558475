"""Retries and client-side errors, for which a stub server supplies the responses."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from earmark_client import ServiceError

SUCCESS = 200, {"Content-Type": "application/json"}, '{"decision": "match"}'


def build_error_response(status, code, retry_after=None):
    headers = {"Content-Type": "application/problem+json"} | ({"Retry-After": retry_after} if retry_after else {})
    return status, headers, json.dumps({"code": code, "detail": "The cause."})


class StubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.headers, request_body))
        status, headers, body = self.server.responses.pop(0)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), StubHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_retry_honors_retry_after_and_repeats_the_idempotency_key(create_client, server):
    server.responses = [build_error_response(503, "overloaded", "1"), SUCCESS]
    start = time.monotonic()
    assert create_client(server.url, "key").verify("group", "ana", b"samples") == {"decision": "match"}
    assert time.monotonic() - start >= 1
    (first_headers, _), (second_headers, second_body) = server.requests
    assert first_headers["Idempotency-Key"] == second_headers["Idempotency-Key"] is not None
    assert b"samples" in second_body


@pytest.mark.parametrize(
    ("method", "response", "expected"),
    [
        ("status", build_error_response(429, "speaker_throttled", "1"), (429, "speaker_throttled", 1)),
        ("status", build_error_response(429, "rate_limited", "31"), (429, "rate_limited", 31)),
        ("status", build_error_response(503, "overloaded"), (503, "overloaded", None)),
        ("ready", build_error_response(503, "stopping", "1"), (503, "stopping", 1)),
        ("status", (502, {"Content-Type": "text/html"}, "Bad gateway"), (502, "unexpected_answer", None)),
        ("status", (200, {"Content-Type": "text/html"}, "Sign in"), (200, "unexpected_answer", None)),
    ],
)
def test_errors_that_are_not_retried(create_client, server, method, response, expected):
    server.responses = [response, SUCCESS]
    with pytest.raises(ServiceError) as exc_info:
        getattr(create_client(server.url, "key"), method)()
    assert (exc_info.value.status, exc_info.value.code, exc_info.value.retry_after_s) == expected


@pytest.mark.parametrize(
    ("send_request", "expected_code"),
    [
        (lambda client: client.status(), "unreachable"),
        (lambda client: list(client.stream("group", [])), "unreachable"),
        (lambda client: client.erase_speaker("group", "a/b"), "invalid_request"),
        (lambda client: client.erase_speaker("group", ""), "invalid_request"),
        (lambda client: client.identify("group", "absent.wav"), "unreadable_file"),
    ],
)
def test_errors_without_a_response(create_client, send_request, expected_code):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        client = create_client(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}", "key")
        with pytest.raises(ServiceError) as exc_info:
            send_request(client)
    assert (exc_info.value.status, exc_info.value.code) == (None, expected_code)


def test_invalid_arguments(create_client, server):
    with pytest.raises(ServiceError, match="is not a URL"):
        create_client("earmark:8000", "key")
    with pytest.raises(ServiceError, match="ASCII"):
        create_client(server.url, "kéy")
    with pytest.raises(TypeError, match="list of files"):
        create_client(server.url, "key").enrol("group", "ana", "ana.wav")
