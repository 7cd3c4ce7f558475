"""Attempt counting, backoff and failure recording for training jobs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from sqlalchemy import text
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.leases import Lease, LeaseLostError
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, describe_outage
from earmark.db.tables.groups import Group
from earmark.db.tables.training import RefitJob
from earmark.state.app_state import AppState
from earmark.training.features import StaleJobError
from earmark.training.heartbeat import WorkerStats
from earmark.training.pool import PoolStoppedError

log = logging.getLogger(__name__)
MAX_RETRY_DELAY_S = 300
TRANSIENT_RETRY_DELAY = timedelta(seconds=2)

JobRow = Group | RefitJob  # holds the attempt count; not a `type` alias, because `isinstance` uses it


@contextmanager
def begin_worker_transaction(state: AppState) -> Iterator[Session]:
    """Begin a write transaction that Postgres aborts when idle, so a stalled worker cannot block enrollments."""
    with state.database.write() as session:
        if state.database.is_postgres:
            session.execute(text("SET LOCAL idle_in_transaction_session_timeout = '10s'"))
        yield session


def run_job_attempt(
    state: AppState, table: type[JobRow], group_id: Id, job_function: Callable[[AppState, Id], None]
) -> None:
    """Run `job_function` once under a lease.

    The lease duration doubles with each attempt, so a job that crashes its worker also backs off.
    """
    lease = Lease[JobRow](table.retry_at)
    stats = state.get_component(WorkerStats)
    with begin_worker_transaction(state) as session:
        job = session.get(table, group_id, with_for_update=True)
        if not isinstance(job, JobRow) or (isinstance(job, Group) and job.trained_revision == job.revision):
            return
        if job.attempts and not job.training_error:
            job.training_error = "The worker stopped during training."
            stats.failure_count += 1
        backoff_s = min(2 ** min(job.attempts + 1, 10), MAX_RETRY_DELAY_S)
        lease.acquire_row(job, timedelta(seconds=backoff_s))
    log.info("%s began for group %s", job_function.__name__, group_id)
    start_time = time.monotonic()
    try:
        job_function(state, group_id)
    except StaleJobError, PoolStoppedError:
        column_updates = {"attempts": 0, "retry_at": get_utc_now()}
    except Exception as error:
        stats.failure_count += 1
        column_updates = _build_failure_update(group_id, error)
    else:
        stats.training_count += 1
        log.info("%s ended for group %s in %.1f s", job_function.__name__, group_id, time.monotonic() - start_time)
        return
    with suppress(LeaseLostError), begin_worker_transaction(state) as session:
        locked_job = lease.lock_row(session, job)
        for name, value in column_updates.items():
            setattr(locked_job, name, value)


def mark_job_succeeded(job: JobRow) -> None:
    job.attempts, job.retry_at, job.training_error = 0, get_utc_now(), None


def _build_failure_update(group_id: Id, error: Exception) -> dict[str, object]:
    """Return the job row's column values after `error`.

    A transient error is not specific to the group, so it shortens the backoff to `TRANSIENT_RETRY_DELAY`.
    """
    transient_retry = {"retry_at": get_utc_now() + TRANSIENT_RETRY_DELAY}
    if isinstance(error, DATABASE_OUTAGE_ERRORS):
        log.error("Training group %s failed on a database outage: %s", group_id, describe_outage(error))
        return {"training_error": "The database failed during training.", **transient_retry}
    if isinstance(error, ApiError):
        log.error("Group %s cannot be trained: %s", group_id, error.detail)
        return {"training_error": error.detail, **(transient_retry if error.status == 503 else {})}
    log.error("Training group %s failed", group_id, exc_info=error)
    return {"training_error": f"Training failed with {type(error).__name__}; see the worker's log for the traceback."}
