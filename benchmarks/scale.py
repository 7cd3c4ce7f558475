"""Identification, enrollment and memory as a group grows to 100,000 speakers. Requires Linux and 10 GB of disk."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import httpx
import numpy as np
import typer
from sqlalchemy import text

from benchmarks.measurement import describe_machine, get_cpu_seconds, get_peak_memory_mb, load_score_tool
from benchmarks.reporting import format_table, publish_results
from benchmarks.synthetic import add_synthetic_speakers
from tests.harness.audio_files import build_multipart_files, split_recording
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import Deployment, open_app_state, start_deployment, start_temporary_postgres

GROUP_SIZES = (1000, 10_000, 100_000)
N_ROUNDS, PROBES_PER_ROUND = 4, 35


@dataclass(frozen=True)
class ScaleBenchmark:
    deployment: Deployment
    http: httpx.Client
    probes: Sequence[bytes]
    new_speakers: Sequence[Sequence[bytes]]  # four enrollment clips, then one probe

    def time_identification(self, group: str, probe: bytes, **query: str) -> tuple[float, str]:
        """Return the latency in milliseconds and the top candidate."""
        request = self.http.build_request(
            "POST", f"/v1/groups/{group}/identify", files=build_multipart_files(probe), params=query
        )
        start_time = time.perf_counter()
        response = self.http.send(request)
        return 1000 * (time.perf_counter() - start_time), response.raise_for_status().json()["candidates"][0]["speaker"]

    def measure_latencies(self, *groups: str) -> list[float]:
        """Return the median latency per group in milliseconds.

        Groups alternate by round. Alternating by request would let the large group evict the small one from the caches.
        """
        latencies_ms: dict[str, list[float]] = {group: [] for group in groups}
        for _ in range(N_ROUNDS):
            for group in groups:
                latencies_ms[group] += [self.time_identification(group, probe)[0] for probe in self.probes]
        return [median(latencies_ms[group]) for group in groups]

    def time_enrollment_and_erasure(self, group: str, speaker_clips: Sequence[bytes]) -> tuple[float, float, float]:
        """Return seconds from upload to identification, worker CPU seconds, and post-erasure latency in ms."""
        path, worker_pid = f"/v1/groups/{group}/speakers/new-speaker", self.deployment.processes["worker"].pid
        start_time = time.perf_counter()
        worker_cpu_s = get_cpu_seconds(worker_pid)
        self.http.post(
            f"{path}/recordings", files=build_multipart_files(*speaker_clips[:4]), params={"wait": True}
        ).raise_for_status()
        assert self.time_identification(group, speaker_clips[4])[1] == "new-speaker"
        elapsed_s = time.perf_counter() - start_time
        worker_cpu_s = get_cpu_seconds(worker_pid) - worker_cpu_s
        self.http.delete(path).raise_for_status()
        first_ms, top_candidate = self.time_identification(group, speaker_clips[4])
        assert top_candidate != "new-speaker"
        load_score_tool().wait_until_trained(self.http, group)
        return elapsed_s, worker_cpu_s, first_ms


def main(largest: int = GROUP_SIZES[-1]) -> None:
    probes = [path.read_bytes() for path in sorted(CALLS_DIRECTORY.glob("landline/ls*/*"))[:: 420 // PROBES_PER_ROUND]]
    background_clips = (
        split_recording(path, 3.5) for path in sorted((SHARED_DIRECTORY / "speech/background").glob("ls*"))
    )
    new_speakers = [
        next(speaker_clips for speaker_clips in background_clips if len(speaker_clips) > 4) for _ in range(3)
    ]
    rows, rng = [], np.random.default_rng(0)
    with (
        start_temporary_postgres() as postgres,
        start_deployment(postgres, NEURAL_SETTINGS) as deployment,
        deployment.create_http_client() as http,
    ):
        benchmark = ScaleBenchmark(deployment, http, probes, new_speakers)
        state = open_app_state(deployment)
        speakers = sorted(CALLS_DIRECTORY.glob("enrol/*"))
        small_group = load_score_tool().enroll_group(http, speakers, classifiers=[])
        large_group = load_score_tool().enroll_group(http, speakers)
        for size in (size for size in GROUP_SIZES if size <= largest):
            add_synthetic_speakers(state, large_group, size, rng)
            with state.database.write() as session:
                session.execute(text("ANALYZE"))  # as autovacuum would have by now
                session.execute(text("CHECKPOINT"))
            load_ms = benchmark.time_identification(large_group, probes[0])[0]
            baseline_ms, latency_ms = benchmark.measure_latencies(small_group, large_group)
            advqsi_ms = median(
                benchmark.time_identification(large_group, probe, engine="advqsi")[0] for probe in probes
            )
            enrollment_times_s, cpu_times_s, post_erasure_latencies_ms = zip(
                *(benchmark.time_enrollment_and_erasure(large_group, speaker_clips) for speaker_clips in new_speakers),
                strict=True,
            )
            memory_mb = get_peak_memory_mb(deployment.processes["serve"].pid)
            ratio = f"{latency_ms / baseline_ms:.2f}"
            cpu_cell = f"{median(cpu_times_s):.2f}"
            rows.append(
                [
                    f"{size:,}",
                    baseline_ms,
                    latency_ms,
                    ratio,
                    advqsi_ms,
                    max(enrollment_times_s),
                    cpu_cell,
                    median(post_erasure_latencies_ms),
                    load_ms / 1000,
                    memory_mb,
                ]
            )
    header = ["Speakers", "At 35, ms", "Identify, ms", "Ratio", "`advqsi`, ms", "New speaker named, s"]
    header += ["Worker, CPU s", "After an erasure, ms", "Loading, s", "Peak memory, MB"]
    publish_results("scale", f"{format_table(header, rows)}\n\nMeasured on {describe_machine()}.")


if __name__ == "__main__":
    typer.run(main)
