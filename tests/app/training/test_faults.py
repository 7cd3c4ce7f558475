"""A short run of `python -m benchmarks.faults`."""

from tests.harness.faults import INVARIANT_VIOLATIONS, FaultInjector, run_fault_plan


def test_invariants_hold_on_two_replicas_and_two_workers_under_faults(pgbouncer, tmp_path):
    faults = (
        FaultInjector.kill_replica,
        FaultInjector.kill_worker,
        FaultInjector.kill_postgres,
        FaultInjector.fill_disk,
    )
    counts = run_fault_plan(dict.fromkeys(faults, 1), {"small": 2}, 0, tmp_path, use_pgbouncer=True)
    assert {name: counts[name] for name in INVARIANT_VIOLATIONS if counts[name]} == {}
    assert all(counts[name] for name in ("enrolments", "erasures", "answers", "models published", "unavailable"))
    assert all(counts[name] for name in ("live matches", "live enrolments"))
