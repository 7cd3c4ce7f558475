"""Each engine's error rates and speed against the peer's. Requires Linux, two cores and the `peer` extra."""

import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Annotated

import httpx
import numpy as np
import psutil
import typer

from benchmarks.measurement import describe_machine, get_peak_memory_mb, load_score_tool
from benchmarks.reporting import format_table, publish_results
from benchmarks.throughput import SPEAKER_DIRECTORIES, start_peer_service
from earmark.audio.decode import decode_audio
from earmark_core.arrays import Floats
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.features.utterance import RATE_HZ
from tests.harness.audio_files import build_multipart_files, encode_wav
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS
from tests.harness.deployment import start_deployment, start_temporary_postgres

FALSE_MATCH_RATE = 0.05
CHANNELS = ("landline", "mobile")
METRICS = {
    "top1_error": "Top-1 error",
    "eer": "EER",
    "fnir_at_5": "FNIR at an FPIR of 5",
    "fnir": "FNIR",
    "fpir": "FPIR",
}
SERVICES = (("neural", False), ("builtin", False), ("advqsi", False), ("advqsi", True))  # (engine, on_postgres)
N_SHORT_PROBES, N_LONG_PROBES = 270, len(SPEAKER_DIRECTORIES)


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Pin processes started in the block to the first core, then move this process, their client, to the others."""
    first_core, *other_cores = sorted(os.sched_getaffinity(os.getppid()))
    os.sched_setaffinity(0, {first_core})
    yield
    os.sched_setaffinity(0, other_cores)


def build_long_probes(seconds: int) -> list[bytes]:
    """Concatenate each speaker's landline probes into one WAV file of at most `seconds`."""
    clips_by_speaker = [
        [
            decode_audio(path.read_bytes()).samples
            for path in sorted((CALLS_DIRECTORY / "landline" / speaker.name).iterdir())
        ]
        for speaker in SPEAKER_DIRECTORIES
    ]
    return [encode_wav(np.concatenate(clips)[: seconds * RATE_HZ]) for clips in clips_by_speaker]


def measure_latencies_ms(services: Sequence[tuple[httpx.Client, str]], probes: Sequence[bytes]) -> Floats:
    """Return shape (n_services, n_probes). Short batches are interleaved, so machine load affects all equally."""
    latencies_s: list[list[float]] = [[] for _ in services]
    for start in range(0, len(probes), 12):
        for service_latencies_s, (http, group) in zip(latencies_s, services, strict=True):
            for probe in probes[start : start + 12]:
                start_time = time.perf_counter()
                http.post(f"/v1/groups/{group}/identify", files=build_multipart_files(probe)).raise_for_status()
                service_latencies_s.append(time.perf_counter() - start_time)
    return 1000 * np.array(latencies_s)


def compare_engines(engines: Collection[str], probe_fraction: float, *, measures_accuracy: bool) -> None:
    names, error_rows, cost_rows, services = [speaker.name for speaker in SPEAKER_DIRECTORIES], [], [], []

    def measure_service(label: str, http: httpx.Client, **settings: object) -> float:
        start_time = time.perf_counter()
        group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES, **settings)
        enrollment_s = time.perf_counter() - start_time
        channel_metrics = [
            load_score_tool().measure_identification(
                http, group, names, sorted((CALLS_DIRECTORY / channel).glob("*/*"))
            )
            for channel in CHANNELS
            if measures_accuracy
        ]
        error_rows.append(
            [label, *(" / ".join(str(channel[metric]) for channel in channel_metrics) for metric in METRICS)]
        )
        services.append((http, group))
        return enrollment_s

    with ExitStack() as stack:
        with pin_to_one_core():
            http = stack.enter_context(start_peer_service())
        cost_rows.append([measure_service("The peer", http), "", ""])
        for engine, on_postgres in (service for service in SERVICES if service[0] in engines):
            settings = NEURAL_SETTINGS if engine == "neural" else {}
            with pin_to_one_core():
                postgres = stack.enter_context(start_temporary_postgres()) if on_postgres else None
                deployment = stack.enter_context(start_deployment(postgres, settings))
                deployment.kill_processes()  # the first start also creates the database and optimizes the model
                start_time = time.perf_counter()
                deployment.start_server()
                startup_s = time.perf_counter() - start_time
            label = f"`{engine}`" + on_postgres * ", on Postgres"
            startup_mb = get_peak_memory_mb(deployment.processes["serve"].pid)
            http = stack.enter_context(deployment.create_http_client())
            enrollment_s = measure_service(label, http, engine=engine, false_match_rate=FALSE_MATCH_RATE)
            peak_mb = get_peak_memory_mb(deployment.processes["serve"].pid)
            cost_rows.append([enrollment_s, startup_s, f"{startup_mb} / {peak_mb}"])
        short_paths = subsample_evenly(
            sorted(CALLS_DIRECTORY.glob("landline/*/*")), math.ceil(probe_fraction * N_SHORT_PROBES)
        )
        long_probes = subsample_evenly(build_long_probes(30), math.ceil(probe_fraction * N_LONG_PROBES))
        short_latencies_ms = measure_latencies_ms(services, [path.read_bytes() for path in short_paths])
        long_latencies_ms = measure_latencies_ms(services, long_probes)

    if measures_accuracy:
        publish_results("engine-errors", format_table(["landline / mobile, %", *METRICS.values()], error_rows))
    statistics_ms = {
        "4 s call, ms": np.median(short_latencies_ms, axis=1),
        "30 s call, ms": np.median(long_latencies_ms, axis=1),
        "30 s call, mean ms": long_latencies_ms.mean(axis=1),  # a call that cannot stop early takes much longer
    }
    header = ["", *(title for name in statistics_ms for title in (name, "Times the peer"))]
    columns = [column for values in statistics_ms.values() for column in (values, values[0] / values)]
    rows = [[row[0], *cells, *cost_row] for row, cost_row, *cells in zip(error_rows, cost_rows, *columns, strict=True)]
    header += ["35 enrolled and trained, s", "Start, s", "MB at start / at most"]
    publish_results("engine-speed", format_table(header, rows))


def measure_memory(n_requests: int) -> None:
    rng = np.random.default_rng(0)
    speaker_audio = [decode_audio(probe).samples for probe in build_long_probes(30)]
    lengths = np.exp(rng.uniform(np.log(1.5), np.log(30), n_requests)) * RATE_HZ
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES, classifiers=[])
        process = psutil.Process(deployment.processes["serve"].pid)
        resident_mb = {}
        for request_number, (samples, length) in enumerate(zip(cycle(speaker_audio), lengths, strict=False), 1):
            files = build_multipart_files(encode_wav(samples[: int(length)]))
            response = http.post(f"/v1/groups/{group}/identify", files=files)
            assert response.status_code == 200 or response.json()["code"] == "insufficient_speech"
            if request_number % (n_requests // 5) == 0 or request_number == n_requests // 20:
                resident_mb[f"{request_number:,}"] = process.memory_info().rss >> 20
    publish_results("engine-memory", format_table(["Calls", *resident_mb], [["Resident MB", *resident_mb.values()]]))


def main(
    speed: bool = True,
    accuracy: bool = True,
    memory_calls: int = 10_000,
    engine: Annotated[list[str] | None, typer.Option(help="Repeatable; every engine by default")] = None,
    probe_fraction: Annotated[float, typer.Option(min=0.01, max=1, help="Of the calls that are timed")] = 1.0,
) -> None:
    if memory_calls:
        measure_memory(memory_calls)
    if speed:
        publish_results("engine-machine", f"Measured on {describe_machine()}.")
        compare_engines(engine or [name for name, _ in SERVICES], probe_fraction, measures_accuracy=accuracy)


if __name__ == "__main__":
    typer.run(main)
