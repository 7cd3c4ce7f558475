"""Clients that continuously enroll, erase and identify speakers, and count violations of the invariants."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Any

import httpx

from earmark.audio.voices import VOICES_DIRECTORY
from tests.harness.audio_files import build_multipart_files, split_recording

type SpeakerKey = tuple[str, str]  # group and name


UNAVAILABILITY_CODES = ("database_unavailable", "stopping", "overloaded")


def _is_documented_unavailability(response: httpx.Response) -> bool:
    is_retryable = response.status_code == 503 and "retry-after" in response.headers
    return is_retryable and response.json()["code"] in UNAVAILABILITY_CODES


class TrafficGenerator:
    def __init__(self, replicas: Sequence[httpx.Client], group_sizes: Mapping[str, int], seed: int) -> None:
        """Erasures keep each group at about its size in `group_sizes`."""
        self._replicas = replicas
        self._group_sizes = group_sizes
        self._rng = random.Random(seed)
        self._clips = [clip for path in sorted(VOICES_DIRECTORY.glob("enrol/*/*")) for clip in split_recording(path, 1)]
        self._speaker_counter = count()
        self._stop_event = threading.Event()
        self._pending_erasures: list[SpeakerKey] = []  # erasures that the service has not acknowledged
        self._revisions: Counter[str] = Counter()
        self.enrolled: dict[SpeakerKey, str] = {}  # recording ID by speaker
        self.answers: dict[str, tuple[str, str | None]] = {}  # group and matched speaker, by result ID
        self.erased: set[SpeakerKey] = set()
        self.counts: Counter[str] = Counter()

    def send_request(self, method: str, path: str, **request_options: Any) -> httpx.Response | None:
        """Send to a random replica. Returns None on a transport error, or on a documented 503."""
        try:
            response = self._rng.choice(self._replicas).request(
                method, f"/v1/groups/{path}", timeout=60, **request_options
            )
        except httpx.TransportError:
            response = None
        if response is None or _is_documented_unavailability(response):
            self.counts["unavailable"] += 1
            return None
        if response.is_server_error:
            print(f"{method} {path} failed with {response.status_code}: {response.text}", flush=True)
        self.counts["server errors"] += response.is_server_error
        return response

    def enroll_speaker(self, group: str) -> bool:
        name = f"s{next(self._speaker_counter)}"
        files = build_multipart_files(self._rng.choice(self._clips))
        response = self.send_request("POST", f"{group}/speakers/{name}/recordings", files=files)
        if not (response and response.is_success):
            return False
        self.counts["enrolments"] += 1
        if group in self._group_sizes:
            self.enrolled[group, name] = response.json()["recordings"][0]["id"]
        return True

    def identify_speaker(self, group: str) -> set[SpeakerKey] | None:
        erased_before = self.erased.copy()
        files = build_multipart_files(self._rng.choice(self._clips))
        response = self.send_request("POST", f"{group}/identify", files=files, params={"top_k": 1000})
        if not (response and response.is_success):
            return None
        result = response.json()
        candidate_keys = {(group, candidate["speaker"]) for candidate in result["candidates"]}
        self.counts["answers"] += 1
        self.answers[result["id"]] = group, result["speaker"]
        self.counts["erased speakers named"] += len(candidate_keys & erased_before)
        self.counts["answers from an older revision"] += result["revision"] < self._revisions[group]
        self._revisions[group] = result["revision"]
        return candidate_keys

    def count_data_loss(self) -> None:
        """Count acknowledged speakers whose recording or model is missing. Call it after training has completed."""
        candidate_keys = {
            speaker_key for group in self._group_sizes for speaker_key in self.identify_speaker(group) or ()
        }
        for (group, name), recording_id in self.enrolled.items():
            recordings = self._replicas[0].get(f"/v1/groups/{group}/speakers/{name}").json().get("recordings", [])
            self.counts["recordings lost"] += recording_id not in [recording["id"] for recording in recordings]
            self.counts["speakers left untrained"] += (group, name) not in candidate_keys
        for answer_id, (group, matched_name) in self.answers.items():
            if (group, matched_name) not in {*self.erased, *self._pending_erasures}:  # erasure deletes the record
                response = self._replicas[0].get(f"/v1/groups/{group}/answers/{answer_id}")
                self.counts["decision records lost"] += not response.is_success

    @contextmanager
    def run_in_background(self, *other_operations: Callable[[], object]) -> Iterator[None]:
        """Repeat this generator's requests and each of `other_operations`, each on its own thread."""

        def repeat_until_stopped(operation: Callable[[], object], pause_s: float) -> None:
            while not self._stop_event.wait(pause_s):
                operation()

        groups = list(self._group_sizes)
        with ThreadPoolExecutor(2 + len(other_operations)) as pool:
            futures = [
                pool.submit(repeat_until_stopped, lambda: self._enroll_and_erase(self._rng.choice(groups)), 1),
                pool.submit(repeat_until_stopped, lambda: self.identify_speaker(self._rng.choice(groups)), 0.3),
                *(pool.submit(repeat_until_stopped, operation, 0.5) for operation in other_operations),
            ]
            try:
                yield
            finally:
                self._stop_event.set()
        for future in futures:
            future.result()

    def _enroll_and_erase(self, group: str) -> None:
        self.enroll_speaker(group)
        group_speakers = [speaker_key for speaker_key in self.enrolled if speaker_key[0] == group]
        if len(group_speakers) > self._group_sizes[group]:
            self._pending_erasures.append(speaker_key := self._rng.choice(group_speakers))
            # Check before the erasure, which would hide a lost recording.
            response = self.send_request("GET", "/speakers/".join(speaker_key))
            recording_id = self.enrolled.pop(speaker_key)
            self.counts["recordings lost"] += bool(
                response and not response.is_server_error and recording_id not in response.text
            )
        while self._pending_erasures:
            response = self.send_request("DELETE", "/speakers/".join(self._pending_erasures[0]))
            if response is None or response.status_code not in (204, 404):
                break
            self.erased.add(self._pending_erasures.pop(0))
