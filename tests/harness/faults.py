"""Fault injection into a fleet under load, with checks of the invariants. Requires Linux."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from operator import gt
from pathlib import Path

from earmark.worker.queue_worker import STALLED_WORKER_TIMEOUT_S
from tests.harness.deployment import start_temporary_postgres
from tests.harness.fleet import Fleet, ServiceNode, wait_until
from tests.harness.live_traffic import LiveTrafficGenerator
from tests.harness.memory import MEMORY_CAP_MB
from tests.harness.pgbouncer import start_pgbouncer
from tests.harness.traffic import TrafficGenerator

GROUP_SETTINGS = {"classifiers": [], "min_speech_seconds": 0}  # the traffic enrolls clips of 1 s
INVARIANT_VIOLATIONS = (
    "recordings lost",
    "decision records lost",
    "live calls lost",
    "stale matches served",
    "older models published",
    "answers from an older revision",
    "erased speakers named",
    "speakers left untrained",
    "groups left on an old model",
    "server errors",
    "processes over the memory cap",
)
# Polling could miss a version regression, so a trigger records every published version.
HISTORY_SQL = """
    CREATE TABLE history (step serial, name text, trained int, fitted int, digest text);
    CREATE FUNCTION record_history() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO history (name, trained, fitted, digest)
        SELECT NEW.name, NEW.trained_revision, revision, recipe #>> '{methods,builtin,features,digest}'
        FROM model_versions WHERE id = NEW.version_id;
        RETURN NULL;
    END $$;
    CREATE TRIGGER record_history AFTER UPDATE OF trained_revision, version_id ON groups
        FOR EACH ROW EXECUTE FUNCTION record_history();
"""


@dataclass(frozen=True)
class FaultInjector:
    """One method per fault. Each method's docstring is its label in the benchmark's results table."""

    fleet: Fleet
    traffic: TrafficGenerator
    rng: random.Random

    def kill_replica(self) -> None:
        """`kill -9` of a replica"""
        self.rng.choice(self.fleet.replicas).restart_process(signal.SIGKILL)

    def kill_worker(self) -> None:
        """`kill -9` of a worker that has just begun a job"""
        self._wait_for_busy_worker().restart_process(signal.SIGKILL)

    def kill_postgres(self) -> None:
        """`kill -9` of Postgres"""
        self.fleet.kill_postgres()

    def restart_postgres(self) -> None:
        """A restart of Postgres"""
        self.fleet.postgres.run_pg_ctl("restart", "--mode=fast")

    def stop_postgres(self) -> None:
        """An outage of Postgres for 30 s"""
        self.fleet.postgres.run_pg_ctl("stop", "--mode=fast")
        time.sleep(30)
        self.fleet.postgres.run_pg_ctl("start")

    def kill_pgbouncer(self) -> None:
        """`kill -9` of PgBouncer"""
        assert self.fleet.pgbouncer
        self.fleet.pgbouncer.kill_process()
        self.fleet.pgbouncer.start_process()

    def pause_worker(self) -> None:
        """A worker paused in a job, past its lease"""
        (worker := self._wait_for_busy_worker()).send_signal(signal.SIGSTOP)
        time.sleep(STALLED_WORKER_TIMEOUT_S + 5)
        worker.send_signal(signal.SIGCONT)

    def inject_poison_job(self) -> None:
        """A job that kills each worker that takes it, until its group is deleted after three"""
        http, name = self.fleet.clients[0], "poison"
        wait_until(lambda: http.put(f"/v1/groups/{name}", json=GROUP_SETTINGS).is_success)
        [(group_id,)] = self.fleet.execute_sql("SELECT id::text FROM groups WHERE name = %s", name)
        wait_until(lambda: self.traffic.enroll_speaker(name))
        restarts: dict[ServiceNode, Future[None]] = {}
        with ThreadPoolExecutor() as pool:  # the other worker may take the job before a restart completes
            for _ in range(3):
                if (worker := self.fleet.wait_for_job_start(group_id)) in restarts:
                    restarts[worker].result()
                worker.measure_peak_memory_mb()
                worker.send_signal(signal.SIGKILL)
                restarts[worker] = pool.submit(worker.restart_process, signal.SIGKILL)
            assert http.get(f"/v1/groups/{name}").json()["training_error"]
            http.delete(f"/v1/groups/{name}").raise_for_status()
        for restart in restarts.values():
            restart.result()

    def fill_disk(self) -> None:
        """A full disk under Postgres"""
        self.fleet.fill_disk(2)

    def change_model(self) -> None:
        """A rolling restart of all four onto a new model"""
        self.fleet.roll_out_new_model()

    def _wait_for_busy_worker(self) -> ServiceNode:
        worker = self.fleet.wait_for_job_start()
        time.sleep(self.rng.uniform(0, 0.05))
        return worker


type FaultPlan = Mapping[Callable[[FaultInjector], None], int]


def run_fault_plan(
    plan: FaultPlan, group_sizes: Mapping[str, int], seed: int, directory: Path, *, use_pgbouncer: bool
) -> Counter[str]:
    """Inject the faults of `plan` in random order, and return the activity and `INVARIANT_VIOLATIONS` counters."""
    faults = [fault for fault, repeat_count in plan.items() for _ in range(repeat_count)]
    rng = random.Random(seed)
    rng.shuffle(faults)
    with start_temporary_postgres() as postgres, ExitStack() as stack:
        pgbouncer = stack.enter_context(start_pgbouncer(postgres)) if use_pgbouncer else None
        fleet = Fleet(directory, postgres, pgbouncer, stack)
        fleet.execute_sql(HISTORY_SQL)
        traffic = TrafficGenerator(fleet.clients, group_sizes, seed)
        for group, size in group_sizes.items():
            fleet.clients[0].put(f"/v1/groups/{group}", json=GROUP_SETTINGS).raise_for_status()
            assert all(traffic.enroll_speaker(group) for _ in range(size))
        live = LiveTrafficGenerator(fleet.replicas, traffic, seed)
        wait_until(lambda: _is_training_complete(fleet))
        live_operations = [*[live.identify_caller] * 3, live.enroll_caller, live.check_interrupted_calls]
        with traffic.run_in_background(*live_operations):
            wait_until(lambda: traffic.counts["live calls"])  # the first fault must interrupt calls too
            for fault_number, fault in enumerate(faults, 1):
                print(f"{fault_number}. {fault.__doc__}", flush=True)
                fault(FaultInjector(fleet, traffic, rng))
                _wait_for_recovery(traffic)
        start_time = time.monotonic()
        wait_until(lambda: _is_training_complete(fleet))
        traffic.counts["seconds to catch up"] = round(time.monotonic() - start_time)
        traffic.count_data_loss()
        live.count_data_loss()
        peaks_mb = [node.measure_peak_memory_mb() for node in (*fleet.replicas, *fleet.workers)]
        traffic.counts["peak memory of a process, MiB"] = max(peaks_mb)
        traffic.counts["processes over the memory cap"] = sum(peak_mb > MEMORY_CAP_MB for peak_mb in peaks_mb)
        traffic.counts["erasures"] = len(traffic.erased)
        return traffic.counts + _check_model_history(fleet, group_sizes)


def _wait_for_recovery(traffic: TrafficGenerator) -> None:
    initial_counts = traffic.counts.copy()
    wait_until(lambda: all(traffic.counts[name] > initial_counts[name] for name in ("enrolments", "answers")))


def _is_training_complete(fleet: Fleet) -> bool:
    time.sleep(0.2)
    return not fleet.execute_sql(
        "SELECT id FROM groups WHERE trained_revision < revision UNION SELECT group_id FROM refits"
    )


def _check_model_history(fleet: Fleet, group_sizes: Mapping[str, int]) -> Counter[str]:
    [(current_digest,)] = fleet.execute_sql("SELECT value FROM deployment WHERE name = 'builtin'")
    counts = Counter[str]()
    for group in group_sizes:
        history = fleet.execute_sql("SELECT trained, fitted, digest FROM history WHERE name = %s ORDER BY step", group)
        digests = list(dict.fromkeys(digest for _, _, digest in history))
        versions = [
            (trained_revision, fitted_revision, digests.index(digest))
            for trained_revision, fitted_revision, digest in history
        ]
        counts["models published"] += len(history)
        counts["older models published"] += sum(any(map(gt, *pair, strict=True)) for pair in pairwise(versions))
        counts["groups left on an old model"] += history[-1][2] != current_digest
    return counts
