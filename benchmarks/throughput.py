"""Requests per second with concurrent clients, against the peer on the same cores. Requires Linux and `[peer]`."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import httpx
import numpy as np
import psutil
import typer

from benchmarks.measurement import describe_machine, load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.cli.local_service import find_free_port
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import start_deployment
from tests.harness.load import LoadStats, generate_load, serialize_request

N_CLIENTS, N_OVERLOAD_CLIENTS = 32, 1000
ENGINE_SETTINGS = {"neural": NEURAL_SETTINGS, "builtin": {}}
SPEAKER_DIRECTORIES = sorted(CALLS_DIRECTORY.glob("enrol/*"))


@contextlib.contextmanager
def start_peer_service() -> Iterator[httpx.Client]:
    port = find_free_port()
    command = [sys.executable, str(SHARED_DIRECTORY / "tools/peer_service.py"), str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:  # sherpa-onnx logs every resampling
        try:
            with load_score_tool().create_client(f"http://127.0.0.1:{port}", "none") as http:
                while process.poll() is None:
                    with contextlib.suppress(httpx.TransportError):
                        http.get("/readyz")
                        break
                    time.sleep(0.1)
                else:
                    raise RuntimeError(f"{command} exited with status {process.returncode}; is `[peer]` installed?")
                yield http
        finally:
            process.kill()


def run_load_test(http: httpx.Client, group: str, n_clients: int, seconds: float) -> tuple[LoadStats, LoadStats, float]:
    """Return the statistics of the identify requests and of concurrent health checks, and the CPU use in percent."""
    port, path = http.base_url.port or 80, f"/v1/groups/{group}/identify"
    requests = [
        serialize_request(http, path, file.read_bytes()) for file in sorted(CALLS_DIRECTORY.glob("landline/*/*"))
    ]

    async def run_clients() -> tuple[LoadStats, LoadStats, float]:
        await generate_load(port, requests, N_CLIENTS, 1)
        health_checks = generate_load(port, [serialize_request(http, "/readyz")], 1, seconds, pause_s=0.5)
        psutil.cpu_percent()  # starts the interval
        statistics = await asyncio.gather(generate_load(port, requests, n_clients, seconds), health_checks)
        return *statistics, psutil.cpu_percent()

    return asyncio.run(run_clients())


def main(
    seconds: float = 10,
    engines: Annotated[list[str] | None, typer.Option("--engine", help="Repeatable; both networks by default")] = None,
    variants: Annotated[bool, typer.Option(help="Also measure other process counts, and overload")] = True,
) -> None:
    n_cores, runs = len(os.sched_getaffinity(0)), []
    with start_peer_service() as http:
        group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES)
        runs.append(("The peer", N_CLIENTS, *run_load_test(http, group, N_CLIENTS, seconds)))
    process_counts = {"": "default"} | ({"1": "1 process", str(n_cores): f"{n_cores} processes"} if variants else {})
    for engine in engines or ENGINE_SETTINGS:
        settings = ENGINE_SETTINGS[engine]
        with start_deployment(None, settings) as deployment, deployment.create_http_client() as http:
            group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES, classifiers=[])
            for processes, label in process_counts.items():
                deployment.kill_processes()
                deployment.port = find_free_port()
                deployment.environment["EARMARK_PROCESSES"] = processes
                http.base_url = deployment.url = f"http://127.0.0.1:{deployment.port}"
                deployment.start_server()
                tests_overload = variants and (engine, processes) == ("neural", "")
                for n_clients in (N_CLIENTS, N_OVERLOAD_CLIENTS) if tests_overload else (N_CLIENTS,):
                    runs.append((f"`{engine}`, {label}", n_clients, *run_load_test(http, group, n_clients, seconds)))
    n_peer_responses = len(runs[0][2].latencies_s) or np.nan  # a run may be too short for any response
    rows = [
        [
            label,
            n_clients,
            len(identify_stats.latencies_s) / seconds,
            f"{len(identify_stats.latencies_s) / n_peer_responses:.2f}",
            *(f"{1000 * value:.0f}" for value in np.quantile(identify_stats.latencies_s or [np.nan], [0.5, 0.99])),
            identify_stats.n_rejected,
            identify_stats.errors.total() + health_stats.errors.total() + health_stats.n_rejected,
            round(1000 * max(health_stats.latencies_s, default=seconds)),
            f"{cpu_percent:.0f}%",
        ]
        for label, n_clients, identify_stats, health_stats, cpu_percent in runs
    ]
    header = ["Service", "Clients", "Calls a second", "Times the peer", "Median, ms", "99th percentile, ms"]
    header += ["Refused", "Errors", "Slowest `/readyz`, ms", "CPU use"]
    publish_results("throughput", f"{format_table(header, rows)}\n\nMeasured on {describe_machine()}.")


if __name__ == "__main__":
    typer.run(main)
