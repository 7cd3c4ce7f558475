"""Speed of enrollment, and its effect on calls. Requires Linux; the `peer` section also requires `[peer]`."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum, auto
from itertools import count, cycle, takewhile
from pathlib import Path

import httpx
import numpy as np
import psutil
import typer
from sqlalchemy import delete, select

from benchmarks.measurement import describe_machine, load_score_tool
from benchmarks.reporting import format_table, publish_results
from benchmarks.throughput import start_peer_service
from earmark.audio.decode import decode_audio
from earmark.db.queries import require_group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import SpeakerModel
from earmark.state.app_state import AppState
from earmark.training.policy import LARGE_GROUP_SIZE, SAMPLE_SIZE
from tests.harness.audio_files import build_multipart_files, encode_wav
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import Deployment, open_app_state, start_deployment, start_temporary_postgres

GROUP_NAME = "customers"
CLIENT_COUNT = 4
SPARE_COUNT = 10  # a few recordings are rejected or held
PROJECTED_SIZE, PROJECTED_CORES = 100_000, 16
CALL_INTERVAL_S = 0.1


class Section(StrEnum):
    PEER = auto()
    CPU = auto()
    WORKERS = auto()
    LATENCY = auto()


def list_background_files() -> list[Path]:
    paths = (SHARED_DIRECTORY / "speech").glob("background*/*")
    return [Path(path) for path in np.random.default_rng(0).permutation(sorted(map(str, paths)))]


def enroll_file(http: httpx.Client, group: str, name: str, audio: bytes, **query: bool) -> None:
    """Enroll one recording. It may be rejected as `several_voices` or, behind long uploads, as `overloaded`."""
    response = http.post(
        f"/v1/groups/{group}/speakers/{name}/recordings", files=build_multipart_files(audio), params=query
    )
    if response.status_code not in (422, 503):
        response.raise_for_status()


def enroll_files(http: httpx.Client, paths: Iterable[Path], **query: bool) -> None:
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        list(executor.map(lambda path: enroll_file(http, GROUP_NAME, path.stem, path.read_bytes(), **query), paths))


def list_evaluation_speakers(speaker_count: int) -> list[Path]:
    return sorted(CALLS_DIRECTORY.glob("enrol/*"))[:speaker_count]


def wait_until_current(http: httpx.Client, group: str) -> int:
    """Wait for the group's training and any background refit, and return its number of speakers."""
    while (state := load_score_tool().wait_until_trained(http, group, timeout_s=7200))["rebuilding"]:
        time.sleep(1)
    return state["speakers"]


def get_total_cpu_seconds(deployment: Deployment) -> float:
    """Return the CPU time of the deployment's processes and their descendants, including those that have exited."""
    roots = [psutil.Process(process.pid) for process in deployment.processes.values()]
    return sum(sum(process.cpu_times()[:4]) for root in roots for process in [root, *root.children(recursive=True)])


def compare_with_peer(speaker_count: int) -> None:
    """Time the scoring tool's enrollment of the evaluation speakers, with every core available to each service."""
    directories = list_evaluation_speakers(speaker_count)
    with start_peer_service() as http:
        start_time = time.monotonic()
        load_score_tool().enroll_group(http, directories)
        peer_s = time.monotonic() - start_time
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        start_time, start_cpu_s = time.monotonic(), get_total_cpu_seconds(deployment)
        wait_until_current(http, load_score_tool().enroll_group(http, directories))
        earmark_s, cpu_s = time.monotonic() - start_time, get_total_cpu_seconds(deployment) - start_cpu_s
    header = ["Speakers", "The peer, s", "Earmark, s", "Times the peer", "Earmark's CPU, s"]
    _publish_table("enrollment-peer", header, [[len(directories), peer_s, earmark_s, earmark_s / peer_s, cpu_s]])


def measure_cpu_time(size: int, initial_size: int) -> None:
    """Count all of the service's CPU time, from the first upload until a group of `size` is trained.

    The first `initial_size` speakers include the group model's fits, which do not recur for each later speaker.
    """
    paths, rows = list_background_files()[:size], []
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        cpu_times_s, speaker_counts = [get_total_cpu_seconds(deployment)], []
        for batch in (paths[:initial_size], paths[initial_size:]):
            enroll_files(http, batch)
            speaker_counts.append(wait_until_current(http, GROUP_NAME))
            cpu_times_s.append(get_total_cpu_seconds(deployment))
    initial_count, final_count = speaker_counts
    for label, cpu_s, speaker_count in (
        (f"All {final_count}, from {len(paths)} files", cpu_times_s[2] - cpu_times_s[0], final_count),
        (f"After the first {initial_count}", cpu_times_s[2] - cpu_times_s[1], final_count - initial_count),
    ):
        projected_minutes = cpu_s / speaker_count * PROJECTED_SIZE / PROJECTED_CORES / 60
        rows.append([label, f"{cpu_s / speaker_count:.2f}", round(projected_minutes)])
    header = ["Speakers", "CPU s a speaker", f"Projected minutes for {PROJECTED_SIZE:,} on {PROJECTED_CORES} cores"]
    _publish_table("enrollment-cpu", header, rows)


def compare_worker_counts(backlog_size: int) -> None:
    """Train the same backlog on one worker and on two, each on a core of its own.

    A backlog reuses the uploads' embeddings, so its cost does not depend on the network, here the built-in one.
    That cost is almost entirely the classifiers', so the group configures one. Clips of 4 s fill the group's sample.
    """
    paths, rows = list_background_files(), []
    cores = sorted(os.sched_getaffinity(0))[:2]
    with (
        start_temporary_postgres() as postgres,
        start_deployment(postgres, {}) as deployment,
        deployment.create_http_client() as http,
    ):
        state = open_app_state(deployment)
        _stop_workers(deployment)
        settings = {"classifiers": ["advqsi"], "min_speech_seconds": 0}
        http.put(f"/v1/groups/{GROUP_NAME}", json=settings).raise_for_status()
        for index, path in enumerate(sorted(CALLS_DIRECTORY.glob("enrol/*/*"))[:SAMPLE_SIZE]):
            enroll_file(http, GROUP_NAME, f"sampled-{index}", path.read_bytes())
        deployment.spawn_command("worker")
        initial_count = wait_until_current(http, GROUP_NAME)
        if initial_count < SAMPLE_SIZE:
            raise RuntimeError(f"the sample needs {SAMPLE_SIZE} speakers, but {initial_count} were enrolled")
        initial_revision = http.get(f"/v1/groups/{GROUP_NAME}").json()["revision"]
        _stop_workers(deployment)
        enroll_files(http, paths[:backlog_size], single_speaker=True)
        deployment.environment["EARMARK_CORES"] = "1"
        for worker_count in (1, 2):
            _reset_training(state, initial_revision)
            for core in cores[:worker_count]:
                os.sched_setaffinity(deployment.spawn_command("worker").pid, {core})
                deployment.processes[f"worker on core {core}"] = deployment.processes.pop("worker")
            _wait_for_first_lease(state)
            start_time = time.monotonic()
            speaker_count = load_score_tool().wait_until_trained(http, GROUP_NAME)["speakers"] - initial_count
            rate = speaker_count / (time.monotonic() - start_time)
            rows.append([worker_count, speaker_count, rate])
            _stop_workers(deployment)
    rows = [[*row[:2], f"{row[2]:.2f}", f"{row[2] / rows[0][2]:.2f}"] for row in rows]
    _publish_table("enrollment-workers", ["Workers", "Backlog", "Speakers a second", "Times one worker"], rows)


def _stop_workers(deployment: Deployment) -> None:
    for name in [name for name in deployment.processes if name.startswith("worker")]:
        (worker := deployment.processes.pop(name)).terminate()
        worker.wait()


def _reset_training(state: AppState, revision: int) -> None:
    """Make the speakers after `revision` pending."""
    with state.database.write() as session:
        group = require_group(session, GROUP_NAME, lock=True)
        session.execute(delete(SpeakerModel).where(SpeakerModel.revision > revision))
        group.trained_revision, group.stale_since = revision, group.changed_at


def _wait_for_first_lease(state: AppState) -> None:
    while True:
        with state.database.read() as session:
            if session.scalar(select(Speaker.id).where(Speaker.training_leased_until.is_not(None)).limit(1)):
                return
        time.sleep(0.05)


def measure_call_latency(speaker_count: int, duration_s: float) -> None:
    """Time `identify` in an idle group, and while other clients enroll into that group as fast as they can."""
    score_tool, call_paths = load_score_tool(), cycle(sorted(CALLS_DIRECTORY.glob("landline/*/*")))
    background_paths, upload_numbers = list_background_files(), count()
    longest_waveform = decode_audio(max(background_paths, key=lambda path: path.stat().st_size).read_bytes())
    long_recording = encode_wav(np.resize(longest_waveform.to_telephone_rate(), 600 * 8000))
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        group = score_tool.enroll_group(http, list_evaluation_speakers(speaker_count))

        def measure_latencies(client_count: int, read_audio: Callable[[int], bytes]) -> list[float]:
            stop_event, latencies_ms = threading.Event(), []

            def enroll_until_stopped() -> None:
                for number in takewhile(lambda _: not stop_event.is_set(), upload_numbers):
                    enroll_file(http, group, f"speaker-{number}", read_audio(number))

            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                futures = [executor.submit(enroll_until_stopped) for _ in range(client_count)]
                deadline = time.monotonic() + duration_s
                try:
                    while time.monotonic() < deadline:
                        files, start_time = build_multipart_files(next(call_paths).read_bytes()), time.monotonic()
                        http.post(f"/v1/groups/{group}/identify", files=files).raise_for_status()
                        latencies_ms.append(1000 * (time.monotonic() - start_time))
                        time.sleep(CALL_INTERVAL_S)
                finally:
                    stop_event.set()
            for future in futures:
                future.result()
            return latencies_ms

        latencies_by_load = {
            "None": measure_latencies(0, lambda _: b""),
            f"{CLIENT_COUNT} clients enroll speakers": measure_latencies(
                CLIENT_COUNT, lambda number: background_paths[number].read_bytes()
            ),
            "3 clients enroll 10-minute files": measure_latencies(3, lambda _: long_recording),
        }
    idle_p95 = np.quantile(latencies_by_load["None"], 0.95)
    rows = [
        [load, len(latencies), *np.quantile(latencies, [0.5, 0.95]), f"{np.quantile(latencies, 0.95) / idle_p95:.2f}"]
        for load, latencies in latencies_by_load.items()
    ]
    _publish_table("enrollment-latency", ["Load", "Calls", "Median, ms", "95th percentile, ms", "Times idle"], rows)


def _publish_table(block_name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    publish_results(block_name, f"{format_table(header, rows)}\n\nMeasured on {describe_machine()}.")


def main(
    section: Section | None = None,
    speaker_count: int = 35,
    size: int = 2000,
    initial_size: int = LARGE_GROUP_SIZE + SPARE_COUNT,
    backlog_size: int = 400,
    duration_s: float = 30,
) -> None:
    """Run one `section`, or all.

    `speaker_count` is for `peer` and `latency`, `size` and `initial_size` are for `cpu`, `backlog_size` is for
    `workers` and `duration_s` for `latency`.
    """
    if size <= initial_size:
        raise typer.BadParameter(f"size must exceed initial_size={initial_size}, got {size}")
    sections: dict[Section, Callable[[], None]] = {
        Section.PEER: lambda: compare_with_peer(speaker_count),
        Section.CPU: lambda: measure_cpu_time(size, initial_size),
        Section.WORKERS: lambda: compare_worker_counts(backlog_size),
        Section.LATENCY: lambda: measure_call_latency(speaker_count, duration_s),
    }
    for name in [section] if section else Section:
        sections[name]()


if __name__ == "__main__":
    typer.run(main)
