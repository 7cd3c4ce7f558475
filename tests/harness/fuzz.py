"""Fuzzing with generated requests and mutated audio, against a service with a memory limit. Requires Linux."""

import json
import os
import resource
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from earmark.audio.decode import decode_audio
from earmark.audio.formats import RAW_FORMATS
from earmark.audio.voices import VOICES_DIRECTORY
from tests.harness.audio_files import (
    FORMATS,
    build_multipart_files,
    encode_audio,
    encode_synthetic_speech,
    mutate_bytes,
    read_pcm,
)
from tests.harness.connections import send_partial_frames
from tests.harness.deployment import EXAMPLE_VOICE_SETTINGS, DatabaseServer, Deployment, start_deployment
from tests.harness.memory import MEMORY_CAP_MB
from tests.harness.paths import REPOSITORY_ROOT

MEMORY_LIMIT_BYTES = MEMORY_CAP_MB * 2**20
TIMEOUT_S = 30
GROUP, SPEAKER = "customers", "ana"
EXCLUDED_OPERATION_ID = "set_webhook"  # the service would resolve and request the generated URLs
TEXT_FRAMES = [
    b'{"event": "update", "speaker": "ana"}',
    b'{"event": "update", "speaker": null, "false_match_rate": 0.001}',
    b'{"event": "update", "task": "enrol", "speaker": "ben", "consent": "form-17"}',
    b'{"event": "start", "token": "invalid"}',
]
DEEP_SETTINGS = f"""
hooks = "tests.harness.fuzz_hooks"
parameters = {{ "path.group" = "{GROUP}", "path.speaker" = "{SPEAKER}" }}
"""


@dataclass
class ResponseStats:
    status_counts: Counter[int] = field(default_factory=Counter)
    max_latency_s: float = 0.0

    def record_response(self, status: int, latency_s: float) -> None:
        self.status_counts[status] += 1
        self.max_latency_s = max(self.max_latency_s, latency_s)

    def count_status_class(self, status_class: int) -> int:
        return sum(count for status, count in self.status_counts.items() if status // 100 == status_class)


@contextmanager
def start_fuzz_target(postgres: DatabaseServer | None) -> Iterator[Deployment]:
    """Start a service with one trained group, and assert on exit that its process is still running."""
    with start_deployment(postgres, EXAMPLE_VOICE_SETTINGS) as deployment, deployment.create_http_client() as http:
        server = deployment.processes["serve"]
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, 2 * MEMORY_LIMIT_BYTES))
        http.put(f"/v1/groups/{GROUP}", json={"classifiers": []}).raise_for_status()
        clip_paths = sorted(VOICES_DIRECTORY.glob("enrol/*-alto/*"))[:2]
        files = build_multipart_files(*(path.read_bytes() for path in clip_paths))
        http.post(f"/v1/groups/{GROUP}/speakers/{SPEAKER}/recordings?wait=true", files=files).raise_for_status()
        try:
            yield deployment
        finally:
            print(*(line for line in deployment.log_path.read_text().splitlines() if '"ERROR"' in line), sep="\n")
        assert server.poll() is None, f"the service exited with code {server.returncode}"


def send_mutated_audio(deployment: Deployment, n_files: int, seed: int) -> ResponseStats:
    """Send `n_files` mutated files: 89% to identify, 10% to diarize and 1% to enroll. A hang raises a timeout."""
    rng, stats = np.random.default_rng(seed), ResponseStats()
    with deployment.create_http_client() as http:
        http.put("/v1/groups/mutants", json={"classifiers": []}).raise_for_status()
        for file_index in range(n_files):
            paths = [f"{GROUP}/identify", f"{GROUP}/diarize", f"mutants/speakers/{file_index}/recordings"]
            path = rng.choice(paths, p=[0.89, 0.1, 0.01])
            data = mutate_bytes(encode_synthetic_speech(*FORMATS[file_index % len(FORMATS)]), rng)
            response = http.post(f"/v1/groups/{path}", files=build_multipart_files(data), timeout=TIMEOUT_S)
            stats.record_response(response.status_code, response.elapsed.total_seconds())
        state = http.get("/v1/groups/mutants?wait=true").json()
    assert state["trained_revision"] == state["revision"], state["training_error"]
    return stats


def send_mutated_calls(deployment: Deployment, n_calls: int, seed: int) -> ResponseStats:
    """Stream mutated audio in frames of random sizes, among valid and mutated text frames. A hang raises a timeout.

    A call's status is that of its rejected handshake or its highest error message, and otherwise 200.
    """
    rng, stats = np.random.default_rng(seed), ResponseStats()
    pcm = read_pcm(sorted(VOICES_DIRECTORY.glob("calls/*-alto/*"))[:1])
    with deployment.create_http_client() as http:  # each call is an attempt of the speaker that it claims
        for _ in range(n_calls):
            http.delete(f"/v1/groups/{GROUP}/speakers/{SPEAKER}/throttle").raise_for_status()
            encoding = "s16le" if rng.random() < 0.6 else rng.choice(list(RAW_FORMATS))
            claim = rng.choice(["", f"&speaker={SPEAKER}", "&task=enrol&speaker=ben"])
            audio = mutate_bytes(pcm, rng)
            cuts = [0, *np.sort(rng.integers(len(audio) + 1, size=rng.integers(20))), len(audio)]
            frames: list[str | bytes] = [audio[start:stop] for start, stop in pairwise(cuts)]
            for text_frame in rng.choice(TEXT_FRAMES, rng.integers(3)):
                text = mutate_bytes(text_frame, rng) if rng.random() < 0.3 else text_frame
                frames.insert(rng.integers(len(frames) + 1), text.decode(errors="replace"))
            start_time = time.monotonic()
            status = _stream_frames(deployment, f"encoding={encoding}&sample_rate=8000{claim}", frames)
            stats.record_response(status, time.monotonic() - start_time)
    return stats


def _stream_frames(deployment: Deployment, query: str, frames: list[str | bytes]) -> int:
    url, status = f"ws://127.0.0.1:{deployment.port}/v1/groups/{GROUP}/stream?{query}", 200
    headers = {"Authorization": f"Bearer {deployment.key}"}
    try:
        with connect(url, additional_headers=headers, proxy=None, max_queue=None) as websocket:
            with suppress(ConnectionClosed):
                for frame in [*frames, '{"event": "end"}']:
                    websocket.send(frame)
            with suppress(ConnectionClosed):
                while True:
                    status = max(status, json.loads(websocket.recv(TIMEOUT_S)).get("status", 200))
            return 500 if websocket.close_code in (1006, 1011) and status == 200 else status
    except InvalidStatus as error:
        return error.response.status_code


def identify_beside_partial_frames(deployment: Deployment, n_sockets: int) -> ResponseStats:
    """Send a valid request while `n_sockets` keyless WebSockets each hold an incomplete frame of the maximum size."""
    stats = ResponseStats()
    files = build_multipart_files(next(VOICES_DIRECTORY.glob("calls/*-alto/*")).read_bytes())
    with send_partial_frames(deployment.port, n_sockets), deployment.create_http_client() as http:
        response = http.post(f"/v1/groups/{GROUP}/identify", files=files, timeout=TIMEOUT_S)
    stats.record_response(response.status_code, response.elapsed.total_seconds())
    return stats


def send_largest_uploads(deployment: Deployment) -> ResponseStats:
    """Identify ten minutes in eight wideband channels, then enroll and train an hour of wideband speech.

    `RLIMIT_DATA` also counts pages that are never touched, such as thread stacks, so it is doubled. The caller
    compares the peak RSS with `MEMORY_CAP_MB`.
    """
    resource.prlimit(deployment.processes["serve"].pid, resource.RLIMIT_DATA, (2 * MEMORY_LIMIT_BYTES,) * 2)
    paths = sorted(VOICES_DIRECTORY.glob("enrol/*-alto/*"))
    speech = np.resize(np.concatenate([decode_audio(path.read_bytes()).samples for path in paths]), 600 * 16000)
    channels = np.linspace(1, 0.5, 8, dtype=np.float32)[:, None] * speech
    uploads = {
        f"{GROUP}/identify": [encode_audio(channels, rate_hz=16000)],
        "hour/speakers/ana/recordings?wait=true": [
            encode_audio(np.roll(speech, 1000 * file_index), rate_hz=16000) for file_index in range(6)
        ],
    }
    stats = ResponseStats()
    with deployment.create_http_client() as http:
        for path, files in uploads.items():
            response = http.post(f"/v1/groups/{path}", files=build_multipart_files(*files), timeout=30 * TIMEOUT_S)
            stats.record_response(response.status_code, response.elapsed.total_seconds())
    return stats


def send_decompression_bomb(deployment: Deployment) -> ResponseStats:
    compressed_file = encode_audio(
        np.zeros(3 * 3600 * 4000, np.float32), container_format="flac", codec="flac", rate_hz=4000
    )
    stats = ResponseStats()
    with deployment.create_http_client() as http:
        for operation in ("identify", "diarize"):
            # Diarization decodes up to its limit, for seconds of CPU time at the bulk queue's lower priority.
            response = http.post(
                f"/v1/groups/{GROUP}/{operation}", files=build_multipart_files(compressed_file), timeout=5 * TIMEOUT_S
            )
            stats.record_response(response.status_code, response.elapsed.total_seconds())
    return stats


def send_unbounded_upload(deployment: Deployment) -> ResponseStats:
    """Upload until the service responds. Uses a raw socket, as HTTP clients send the whole body before they read."""
    request_head = (
        f"POST /v1/groups/{GROUP}/identify HTTP/1.1\r\nHost: earmark\r\nAuthorization: Bearer {deployment.key}\r\n"
        "Content-Type: multipart/form-data; boundary=edge\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    chunk = b'--edge\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\n'
    start_time = time.monotonic()
    with socket.create_connection(("127.0.0.1", deployment.port), TIMEOUT_S) as connection:
        connection.sendall(request_head.encode())
        while not select.select([connection], [], [], 0)[0]:
            assert time.monotonic() - start_time < TIMEOUT_S
            connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            chunk = bytes(2**16)
        stats = ResponseStats()
        stats.record_response(int(connection.recv(12).split()[1]), time.monotonic() - start_time)
    return stats


def run_schemathesis(deployment: Deployment, n_examples: int, seed: int, *, deep: bool, phases: str) -> ResponseStats:
    """Fuzz the OpenAPI operations. With `deep`, target the trained group, skip DELETE and send decodable speech."""
    with deployment.create_http_client() as http:
        assert f'"operationId":"{EXCLUDED_OPERATION_ID}"' in http.get("/openapi.json").text
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "schemathesis.toml").write_text(DEEP_SETTINGS if deep else "")
        options = {
            "header": f"Authorization: Bearer {deployment.key}",
            "checks": "not_a_server_error",
            "phases": phases,
            "max-examples": n_examples,
            "seed": seed,
            "request-timeout": 5 * TIMEOUT_S,  # `wait=true` may take two minutes
            "suppress-health-check": "all",
            "generation-database": "none",
            "exclude-operation-id": EXCLUDED_OPERATION_ID,
            "report-har-path": "calls.json",
        } | ({"exclude-method": "DELETE"} if deep else {})
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{deployment.url}/openapi.json"]
        command += [f"--{name}={value}" for name, value in options.items()]
        environment = os.environ | {
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        har_entries = json.loads((Path(directory) / "calls.json").read_text())["log"]["entries"]
    stats = ResponseStats()
    for entry in har_entries:
        stats.record_response(entry["response"]["status"], entry["time"] / 1000)
    return stats
