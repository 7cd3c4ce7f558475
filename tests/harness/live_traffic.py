"""Live calls that stream in real time to a fleet, and count violations of the invariants."""

import json
import random
import subprocess
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import ClientConnection, connect

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.streaming.records import MAX_MATCH_AGE
from tests.harness.audio_files import build_multipart_files, read_pcm
from tests.harness.fleet import ServiceNode
from tests.harness.traffic import TrafficGenerator

CALL_GROUP, ENROLLMENT_GROUP = "calls", "enrolled-live"
# Every call repeats the enrolled audio, so that every engine matches it.
CALL_GROUP_SETTINGS = {"classifiers": [], "min_speech_seconds": 0, "replays": "flag", "false_match_rate": 0.3}
FRAME_SECONDS, FRAME_BYTES = 0.1, 1600
RESULT_TIMEOUT_S = 120
EXIT_TIMEOUT_S = 30  # for a replica that was told to stop


class LiveTrafficGenerator:
    def __init__(self, replicas: list[ServiceNode], traffic: TrafficGenerator, seed: int) -> None:
        """It adds to the counters of `traffic`."""
        self._replicas, self._traffic, self._rng = replicas, traffic, random.Random(seed)
        self._call_counter = count()
        self._interrupted_calls: deque[tuple[float, str]] = deque()  # monotonic time and call ID
        self._recording_ids: dict[str, str] = {}  # by speaker
        paths = sorted(VOICES_DIRECTORY.glob("enrol/*-alto/*"))[:2]
        self._pcm = read_pcm(paths)
        with replicas[0].create_http_client() as http:
            for group in (CALL_GROUP, ENROLLMENT_GROUP):
                http.put(f"/v1/groups/{group}", json=CALL_GROUP_SETTINGS).raise_for_status()
            files = build_multipart_files(*(path.read_bytes() for path in paths))
            http.post(f"/v1/groups/{CALL_GROUP}/speakers/alto/recordings", files=files).raise_for_status()

    def identify_caller(self) -> None:
        if message := self._stream_call(CALL_GROUP, call_id := f"c{next(self._call_counter)}", ""):
            self._traffic.counts["live calls"] += 1
            self._traffic.counts["live matches"] += message["decision"] == "match"
            self._traffic.answers[message["id"]] = CALL_GROUP, message["speaker"]
        else:
            self._interrupted_calls.append((time.monotonic(), call_id))

    def enroll_caller(self) -> None:
        name = f"c{next(self._call_counter)}"
        if message := self._stream_call(ENROLLMENT_GROUP, name, f"&task=enrol&speaker={name}"):
            self._traffic.counts["live enrolments"] += 1
            self._recording_ids[name] = message["enrolled"]["recordings"][0]["id"]

    def check_interrupted_calls(self) -> None:
        """Count a call that is still served as a live match `MAX_MATCH_AGE` after its connection broke."""
        max_age_s = MAX_MATCH_AGE.total_seconds()
        while self._interrupted_calls and time.monotonic() > self._interrupted_calls[0][0] + max_age_s:
            if (
                response := self._traffic.send_request("GET", f"{CALL_GROUP}/calls/{self._interrupted_calls[0][1]}")
            ) is None:
                return
            self._interrupted_calls.popleft()
            call = response.json()
            self._traffic.counts["stale matches served"] += (call.get("state"), call.get("decision")) == (
                "live",
                "match",
            )

    def count_data_loss(self) -> None:
        with self._replicas[0].create_http_client() as http:
            for name, recording_id in self._recording_ids.items():
                response = http.get(f"/v1/groups/{ENROLLMENT_GROUP}/speakers/{name}")
                self._traffic.counts["recordings lost"] += recording_id not in response.text

    def _stream_call(self, group: str, call_id: str, query: str) -> dict[str, Any] | None:
        """Return the final message of a complete call. Only its replica's exit excuses an incomplete one."""
        replica, counts = self._rng.choice(self._replicas), self._traffic.counts
        process = replica.processes["serve"]
        url = (
            f"ws://127.0.0.1:{replica.port}/v1/groups/{group}/stream?encoding=s16le&sample_rate=8000&call_id={call_id}"
        )
        headers = {"Authorization": f"Bearer {replica.key}"}
        try:
            socket = connect(
                url + query, additional_headers=headers, proxy=None, open_timeout=60, ping_interval=None, max_queue=None
            )
        except (OSError, InvalidHandshake, ConnectionClosed) as error:
            status = getattr(getattr(error, "response", None), "status_code", 503)
            counts["unavailable" if status == 503 else "server errors"] += 1
            return None
        with socket:
            message = self._exchange_frames(socket)
        if message.get("ended_by") == "end":
            return message
        counts["server errors"] += message.get("status") == 500
        try:
            process.wait(EXIT_TIMEOUT_S)
            counts["live calls ended with their replica"] += 1
        except subprocess.TimeoutExpired:
            print(f"Call {call_id} ended with {message}", flush=True)
            counts["live calls lost"] += 1
        return None

    def _exchange_frames(self, socket: ClientConnection) -> dict[str, Any]:
        """Send the call in real time, and return the service's last message, if any."""
        with suppress(ConnectionClosed):
            for start in range(0, len(self._pcm), FRAME_BYTES):
                socket.send(self._pcm[start : start + FRAME_BYTES])
                time.sleep(FRAME_SECONDS)
            socket.send('{"event": "end"}')
        message = {}
        with suppress(ConnectionClosed, TimeoutError):
            while True:
                message = json.loads(socket.recv(RESULT_TIMEOUT_S))
        return message
