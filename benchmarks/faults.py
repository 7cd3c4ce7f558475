"""Inject faults into two replicas and two workers under load. Requires Linux, and takes about 20 minutes."""

import math
import tempfile
from pathlib import Path

import typer

from benchmarks.reporting import format_table, publish_results
from tests.harness.faults import INVARIANT_VIOLATIONS, FaultInjector, FaultPlan, run_fault_plan

ACTIVITY_COUNTERS = (
    "enrolments",
    "erasures",
    "answers",
    "live calls",
    "live matches",
    "live enrolments",
    "live calls ended with their replica",
    "models published",
    "unavailable",
    "seconds to catch up",
    "peak memory of a process, MiB",
)


FAULT_PLAN: FaultPlan = {
    FaultInjector.kill_replica: 18,
    FaultInjector.kill_worker: 14,
    FaultInjector.kill_postgres: 20,
    FaultInjector.restart_postgres: 28,
    FaultInjector.stop_postgres: 4,
    FaultInjector.kill_pgbouncer: 6,
    FaultInjector.pause_worker: 5,
    FaultInjector.inject_poison_job: 2,
    FaultInjector.fill_disk: 11,
    FaultInjector.change_model: 2,
}


def main(
    seed: int = 0, logs: Path | None = None, fraction: float = 1.0, pgbouncer: bool = True, speakers: int = 220
) -> None:
    """`fraction` scales each fault's count, rounding up. A group of over 200 `speakers` refits in the background."""
    group_sizes = {"small": 6, "large": speakers}
    plan = {
        fault: math.ceil(fraction * repeat_count)
        for fault, repeat_count in FAULT_PLAN.items()
        if pgbouncer or fault is not FaultInjector.kill_pgbouncer
    }
    with tempfile.TemporaryDirectory(prefix="earmark-faults-") as directory:
        counts = run_fault_plan(plan, group_sizes, seed, logs or Path(directory), use_pgbouncer=pgbouncer)
    fault_table = format_table(
        ["Fault", "Times"], [[fault.__doc__, repeat_count] for fault, repeat_count in plan.items()]
    )
    outcome_table = format_table(
        ["Outcome", "Count"],
        [[name[0].upper() + name[1:], f"{counts[name]:,}"] for name in ACTIVITY_COUNTERS + INVARIANT_VIOLATIONS],
    )
    options = f"--fraction {fraction:g} --speakers {speakers} --{'' if pgbouncer else 'no-'}pgbouncer"
    publish_results("faults", f"{fault_table}\n\n{outcome_table}\n\nRun with `{options}`.")
    raise typer.Exit(any(counts[name] for name in INVARIANT_VIOLATIONS))


if __name__ == "__main__":
    typer.run(main)
