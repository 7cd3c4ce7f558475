"""Runs the registered tasks of a process, each on its own thread."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from earmark.db.outage import DATABASE_OUTAGE_ERRORS, describe_outage
from earmark.state.app_state import AppState
from earmark.training.pool import TrainingPool
from earmark.worker.tasks import TASKS, JobQueue, Role, Task

log = logging.getLogger(__name__)
FAILURE_BACKOFF_S = 2
SHUTDOWN_TIMEOUT_S = 10


@contextmanager
def run_scheduler(state: AppState, role: Role) -> Iterator[None]:
    """Run the tasks of `role` for the duration of the block. On Postgres, job queues are left to Procrastinate."""
    stop_event = threading.Event()

    def run_task_loop(task: Task) -> None:
        delay_s = 0.0
        while not stop_event.wait(delay_s):
            delay_s = _run_task(state, task)
        if task.runs_at_shutdown:
            _run_task(state, task)

    awaited_threads = []
    for task in TASKS:
        if task.role & role and not (isinstance(task, JobQueue) and state.database.is_postgres):
            for _ in range(state.settings.cores if task.runs_per_core else 1):
                # A daemon, because interrupted work is repeated after the next start.
                thread = threading.Thread(target=run_task_loop, args=[task], name=task.name, daemon=True)
                thread.start()
                if task.runs_at_shutdown:
                    awaited_threads.append(thread)
    try:
        yield
    finally:
        stop_event.set()
        state.get_component(TrainingPool).terminate_processes()
        for thread in awaited_threads:
            thread.join(SHUTDOWN_TIMEOUT_S)


def _run_task(state: AppState, task: Task) -> float:
    """Run a task once, and return the delay in seconds before its next run."""
    try:
        return 0 if task.run(state) is True else task.interval_s
    except DATABASE_OUTAGE_ERRORS as error:
        log.warning("Task %r cannot use the database: %s", task.name, describe_outage(error))
        return FAILURE_BACKOFF_S
    except Exception:
        log.exception("Task %r failed", task.name)
        return max(task.interval_s, FAILURE_BACKOFF_S)
