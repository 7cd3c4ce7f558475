"""Two replicas and two workers on one Postgres. Each has its own models directory, as on separate hosts."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import httpx
import numpy as np
import psutil
import psycopg
from safetensors.numpy import load_file, save_file

from earmark.cli.local_service import LocalService
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from tests.harness.deployment import EXAMPLE_VOICE_SETTINGS, Deployment, PostgresCluster
from tests.harness.memory import get_peak_memory_mb
from tests.harness.pgbouncer import PgBouncer

TIMEOUT_S = 400


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition!r} is still false after TIMEOUT_S={TIMEOUT_S} seconds")
        time.sleep(0.02)


class ServiceNode(LocalService):
    def __init__(self, directory: Path, settings: dict[str, str], command: str) -> None:
        directory.mkdir()
        super().__init__(directory, settings | {"MODELS_DIR": str(directory / "models")})
        self.key, self.command = settings["API_KEY"], command
        self.log_path.touch()
        self._peak_memory_mb = 0

    @override
    def start_server(self) -> None:
        if self.command == "serve":
            return super().start_server()
        initial_ready_count = self._count_ready_messages()
        process = self.spawn_command("worker")
        wait_until(lambda: process.poll() is not None or self._count_ready_messages() > initial_ready_count)
        assert process.poll() is None, self.log_path.read_text()[-2000:]
        return None

    def send_signal(self, signal_number: signal.Signals) -> None:
        self.processes[self.command].send_signal(signal_number)

    def measure_peak_memory_mb(self) -> int:
        """Return the highest RSS of the current process and of those that it replaced."""
        with contextlib.suppress(IndexError, OSError):  # a killed process has no memory statistics
            self._peak_memory_mb = max(self._peak_memory_mb, get_peak_memory_mb(self.processes[self.command].pid))
        return self._peak_memory_mb

    def restart_process(self, signal_number: signal.Signals) -> None:
        self.measure_peak_memory_mb()
        self.send_signal(signal_number)
        self.processes[self.command].wait(TIMEOUT_S)
        self.start_server()

    def _count_ready_messages(self) -> int:
        return self.log_path.read_text().count("Worker ready")


class Fleet:
    def __init__(
        self, directory: Path, postgres: PostgresCluster, pgbouncer: PgBouncer | None, stack: contextlib.ExitStack
    ) -> None:
        self._directory, self.postgres, self.pgbouncer = directory, postgres, pgbouncer
        environment = Deployment(directory, postgres).environment
        names = ("DATABASE_URL", "ENCRYPTION_KEY", "API_KEY", "EMBEDDING_MODEL")
        settings = {name: environment[f"EARMARK_{name}"] for name in names} | EXAMPLE_VOICE_SETTINGS
        self._database_url, self.n_models = settings["DATABASE_URL"], 0
        if pgbouncer:
            settings["DATABASE_URL"] = pgbouncer.convert_url(self._database_url)
        self.replicas, self.workers = (
            [stack.enter_context(ServiceNode(directory / f"{command}{number}", settings, command)) for number in (1, 2)]
            for command in ("serve", "worker")
        )
        self.clients: list[httpx.Client] = [
            stack.enter_context(replica.create_http_client()) for replica in self.replicas
        ]

    def execute_sql(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with psycopg.connect(self._database_url, autocommit=True) as connection:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else []

    def wait_for_job_start(self, group_id: str = "") -> ServiceNode:
        """Return the next worker that logs the start of a job for `group_id`, or for any group if it is empty."""
        log_offsets = {worker: worker.log_path.stat().st_size for worker in self.workers}

        def has_started_job(worker: ServiceNode) -> bool:
            with worker.log_path.open() as log:
                log.seek(log_offsets[worker])
                return f"began for group {group_id}" in log.read()

        wait_until(lambda: any(map(has_started_job, self.workers)))
        return next(filter(has_started_job, self.workers))

    def kill_postgres(self) -> None:
        for process in self._list_postgres_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._start_postgres()

    def fill_disk(self, seconds: float) -> None:
        """Make every file write of Postgres fail, and restart it `seconds` after it exits."""
        processes = self._list_postgres_processes()
        user, group = processes[0].uids().real, processes[0].gids().real  # the cluster's owner, as for pg_ctl
        for process in processes:  # children may exit during the loop
            command = ["prlimit", "--fsize=0", f"--pid={process.pid}"]
            subprocess.run(command, user=user, group=group, stderr=subprocess.DEVNULL, check=process is processes[0])
        wait_until(lambda: not processes[0].is_running() or processes[0].status() == psutil.STATUS_ZOMBIE)
        time.sleep(seconds)
        self._start_postgres()

    def roll_out_new_model(self) -> None:
        self.n_models += 1
        weights = load_file(BUNDLED_WEIGHTS_PATH)
        path = self._directory / f"model{self.n_models}.safetensors"
        rng = np.random.default_rng(self.n_models)
        perturbed = {name: (tensor * rng.uniform(0.98, 1.02)).astype(tensor.dtype) for name, tensor in weights.items()}
        save_file(perturbed, path)
        for node in (self.replicas[0], self.workers[0], self.replicas[1], self.workers[1]):
            node.environment["EARMARK_BUILTIN_WEIGHTS"] = str(path)
            node.restart_process(signal.SIGTERM)

    def _list_postgres_processes(self) -> list[psutil.Process]:
        """Return the postmaster, followed by its children."""
        pid = self.execute_sql("SELECT split_part(pg_read_file('postmaster.pid'), E'\\n', 1)::int")[0][0]
        return [psutil.Process(pid), *psutil.Process(pid).children()]

    def _start_postgres(self) -> None:
        def has_started() -> bool:  # startup fails while any process of the previous instance remains
            with contextlib.suppress(subprocess.CalledProcessError):
                self.postgres.run_pg_ctl("start")
                return True
            return False

        wait_until(has_started)
