"""Fuzz a memory-limited service with generated requests and mutated audio. Requires Linux."""

import typer

from benchmarks.reporting import format_table, publish_results
from tests.harness.deployment import start_temporary_postgres
from tests.harness.fuzz import (
    identify_beside_partial_frames,
    run_schemathesis,
    send_decompression_bomb,
    send_largest_uploads,
    send_mutated_audio,
    send_mutated_calls,
    send_unbounded_upload,
    start_fuzz_target,
)
from tests.harness.memory import MEMORY_CAP_MB, get_peak_memory_mb
from tests.harness.pgbouncer import start_pgbouncer


def main(files: int = 10_000, calls: int = 1000, examples: int = 50, seed: int = 0, coverage: bool = True) -> None:
    """`coverage` adds Schemathesis's boundary values, which are thousands of requests whatever `examples` is."""
    phases = "examples,coverage,fuzzing" if coverage else "examples,fuzzing"
    with start_fuzz_target(None) as deployment:
        stats_by_input = {
            "Mutated audio files": send_mutated_audio(deployment, files, seed),
            "Three hours of audio in a small file": send_decompression_bomb(deployment),
            "An endless upload": send_unbounded_upload(deployment),
            "A call beside 150 keyless WebSockets with partial frames": identify_beside_partial_frames(deployment, 150),
            "Ten minutes in eight channels, and an hour's enrollment": send_largest_uploads(deployment),
        }
        peak_mb = get_peak_memory_mb(deployment.processes["serve"].pid)
    # Postgres validates values more strictly than SQLite.
    with (
        start_temporary_postgres() as postgres,
        start_pgbouncer(postgres) as pgbouncer,
        start_fuzz_target(pgbouncer) as deployment,
    ):
        stats_by_input["Mutated live calls"] = send_mutated_calls(deployment, calls, seed)
        for name, deep in (("Schemathesis, on a trained group with real speech", True), ("Schemathesis", False)):
            stats_by_input[name] = run_schemathesis(deployment, examples, seed, deep=deep, phases=phases)
        peak_mb = max(peak_mb, *(get_peak_memory_mb(deployment.processes[name].pid) for name in ("serve", "worker")))
    rows = [
        [
            name,
            *(f"{count:,}" for count in (stats.status_counts.total(), *map(stats.count_status_class, (2, 4, 5)))),
            stats.max_latency_s,
        ]
        for name, stats in stats_by_input.items()
    ]
    results_table = format_table(["Input", "Requests", "2xx", "4xx", "5xx", "Slowest, s"], rows)
    summary = f"No hang and no crash. The highest RSS of a process was {peak_mb} MiB."
    options = f"--files {files} --calls {calls} --examples {examples}{'' if coverage else ' --no-coverage'}"
    publish_results("fuzz", f"{results_table}\n\n{summary} Run with `{options}`.")
    raise typer.Exit(peak_mb > MEMORY_CAP_MB or any(stats.count_status_class(5) for stats in stats_by_input.values()))


if __name__ == "__main__":
    typer.run(main)
