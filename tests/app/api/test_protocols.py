"""Limits on the count, bytes and time of connections that have not authenticated."""

import asyncio
import json
import resource
import struct
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from earmark.api.protocols import MAX_HEAD_BYTES, MAX_PIPELINED_REQUESTS, WEBSOCKET_TIMEOUT_S
from earmark.base.admission import (
    MAX_PENDING_BYTES,
    MAX_PENDING_CONNECTIONS,
    AdmissionControl,
    PendingConnection,
)
from tests.harness.connections import (
    HEALTH_REQUEST,
    WEBSOCKET_HANDSHAKE,
    open_connections,
    read_until_closed,
    send_partial_frames,
)
from tests.harness.deployment import Deployment

PARTIAL_HEAD = b"GET /healthz HTTP/1.1\r\nHost: earmark\r\n"
KEYLESS_POST = b"POST /v1/compare HTTP/1.1\r\nHost: earmark\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("protocols"), None) as deployment:
        yield deployment
    assert '"ERROR"' not in deployment.log_path.read_text()


def build_keyed_request(server, *headers):
    lines = ["GET /v1/key HTTP/1.1", "Host: earmark", f"Authorization: Bearer {server.key}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def build_frame(payload, opcode):
    length = struct.pack("!BQ", 0xFF, len(payload)) if len(payload) > 125 else bytes([0x80 | len(payload)])
    return bytes([0x80 | opcode]) + length + bytes(4) + payload


def test_partial_frames_use_little_memory_and_stalled_connections_time_out(server):
    process = psutil.Process(server.processes["serve"].pid)
    initial_bytes = process.memory_info().rss
    stalled_requests = [
        b"",
        PARTIAL_HEAD,
        HEALTH_REQUEST + PARTIAL_HEAD,
        build_keyed_request(server) + PARTIAL_HEAD,
        KEYLESS_POST + b"Content-Length: 1000\r\n\r\npartial body",
    ]
    with ExitStack() as stack:
        (idle,) = stack.enter_context(open_connections(server.port, 1, build_keyed_request(server)))
        (trickling,) = stack.enter_context(open_connections(server.port, 1, HEALTH_REQUEST))
        connections = [stack.enter_context(open_connections(server.port, 1, data))[0] for data in stalled_requests]
        connections += stack.enter_context(send_partial_frames(server.port, 50))
        assert process.memory_info().rss - initial_bytes < 30 * 2**20  # the frames total 200 MiB

        deadline = time.monotonic() + 2 * WEBSOCKET_TIMEOUT_S
        with suppress(ConnectionError):
            while True:
                assert time.monotonic() < deadline
                trickling.sendall(b"\r\n")
                time.sleep(0.2)
        for connection in connections:
            read_until_closed(connection)
        idle.sendall(build_keyed_request(server, "Connection: close"))
        assert read_until_closed(idle).count(b"HTTP/1.1 200") == 2


@pytest.mark.parametrize(
    "data",
    [
        b"GET /" + b"a" * MAX_HEAD_BYTES,
        PARTIAL_HEAD + b"Cookie: " + b"a" * MAX_HEAD_BYTES,
        PARTIAL_HEAD + b"A: b\r\n" * 200 + b"\r\n",
        KEYLESS_POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nTrailer: " + b"a" * 2 * MAX_HEAD_BYTES,
    ],
    ids=["url", "header", "header count", "trailer"],
)
def test_oversized_head_is_rejected(server, data):
    with open_connections(server.port, 1, data) as (connection,):
        response = read_until_closed(connection, 5).partition(b"HTTP/1.1 431")[2]
    assert json.loads(response.partition(b"\r\n\r\n")[2])["code"] == "request_too_large"


def test_pipeline_depth_is_limited(server):
    last_request = build_keyed_request(server, "Connection: close")
    with open_connections(server.port, 1, HEALTH_REQUEST * MAX_PIPELINED_REQUESTS + last_request) as (connection,):
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == MAX_PIPELINED_REQUESTS + 1
    with open_connections(server.port, 1, HEALTH_REQUEST * 100) as (connection,):
        assert read_until_closed(connection, 5) == b""


def test_oldest_connection_is_evicted_and_valid_clients_are_served(server):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2 * MAX_PENDING_CONNECTIONS), hard_limit))
    with open_connections(server.port, MAX_PENDING_CONNECTIONS + 1) as connections:
        assert read_until_closed(connections[0], 5) == b""
        connections[-1].sendall(build_keyed_request(server, "Connection: close"))
        assert read_until_closed(connections[-1]).startswith(b"HTTP/1.1 200")


def test_oldest_holder_is_evicted_at_the_byte_limit():
    async def fill_budget():
        admission_control, aborted_indices = AdmissionControl(), []
        for index, byte_count in enumerate([0, MAX_PENDING_BYTES // 2, MAX_PENDING_BYTES // 2, 1]):
            connection = PendingConnection(admission_control, lambda index=index: aborted_indices.append(index))
            connection.set_timeout(60)
            connection.add_bytes(byte_count)
        return aborted_indices

    assert asyncio.run(fill_budget()) == [1]


@pytest.mark.parametrize("is_valid", [True, False], ids=["valid token", "invalid token"])
def test_audio_may_directly_follow_the_token(server, new_group, is_valid):
    with server.create_http_client() as http:
        registration = {"task": "enrol", "speaker": "ana"}
        token = http.post(f"{new_group(http).url}/calls", json=registration).raise_for_status().json()["token"]
    start_message = json.dumps({"event": "start", "token": token if is_valid else "invalid"}).encode()
    audio_frames = build_frame(b"\xff" * 100, 2) * 80 + build_frame(b"\xff" * 160_000, 2)
    with open_connections(server.port, 1, WEBSOCKET_HANDSHAKE) as (connection,):
        assert connection.recv(4096).startswith(b"HTTP/1.1 101")
        connection.sendall(build_frame(start_message, 1) + audio_frames + build_frame(b'{"event":"end"}', 1))
        # The silent enrollment fails only at its `end` message, which follows all of the audio.
        expected, received = b'"insufficient_speech"' if is_valid else b'"invalid_token"', b""
        while expected not in received:
            chunk = connection.recv(2**16)
            assert chunk, received
            received += chunk
