"""`earmark worker`: the training jobs on Procrastinate, for Postgres."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import procrastinate
from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
from procrastinate.jobs import Status
from psycopg.conninfo import make_conninfo
from sqlalchemy.exc import SQLAlchemyError

from earmark.base.ids import Id
from earmark.state.app_state import AppState
from earmark.worker.scheduler import run_scheduler
from earmark.worker.tasks import JOB_QUEUES, JobQueue, Role

log = logging.getLogger(__name__)
HEARTBEAT_INTERVAL_S = 3
STALLED_WORKER_TIMEOUT_S = 15
RECONNECT_DELAY_S = 2
CONNECTION_TIMEOUT_S = 5
TASK_NAME = "run_lane"  # stored in queued jobs, so it must not change

# By lock key: the id of this worker's last job with that lock, and its monotonic end time.
type FinishedJobs = dict[str, tuple[int | None, float]]


async def run_worker(state: AppState, liveness_file: Path | None = None) -> None:
    """Run jobs until SIGINT or SIGTERM, then finish the running ones. Reconnects after a database restart."""
    engine = state.database.engine
    # A rendered URL would encode a space in `options` as "+", which libpq does not decode.
    _, parameters = engine.dialect.create_connect_args(engine.url)
    connector = procrastinate.PsycopgConnector(
        conninfo=make_conninfo(**{name: value for name, value in parameters.items() if name != "context"}),
        kwargs={"prepare_threshold": None},  # a pooler in transaction mode does not keep prepared statements
        min_size=1,
        max_size=4,
        # By default, the pool blocks for 30 s in an outage, and backs off for minutes after a long one.
        timeout=CONNECTION_TIMEOUT_S,
        reconnect_timeout=CONNECTION_TIMEOUT_S,
    )
    queue_app = procrastinate.App(connector=connector)
    finished_jobs: FinishedJobs = {}

    @queue_app.task(name=TASK_NAME, pass_context=True)
    def run_queued_job(job_context: procrastinate.JobContext, group_id: str) -> None:
        try:
            job_queue = next(job_queue for job_queue in JOB_QUEUES if job_queue.name == job_context.job.queue)
            job_queue.run_job(state, Id(group_id))
        finally:
            finished_jobs[str(job_context.job.lock)] = job_context.job.id, time.monotonic()

    with run_scheduler(state, Role.WORKER):
        async with queue_app.open_async(), asyncio.TaskGroup() as task_group:
            worker_tasks = [task_group.create_task(_consume_jobs(queue_app, job_queue)) for job_queue in JOB_QUEUES]
            worker_tasks += [
                task_group.create_task(_poll_due_groups(state, queue_app, job_queue, finished_jobs, liveness_file))
                for job_queue in JOB_QUEUES
            ]
            loop = asyncio.get_running_loop()
            for signal_number in (signal.SIGINT, signal.SIGTERM):  # Windows lacks `loop.add_signal_handler`
                signal.signal(
                    signal_number, lambda *_: [loop.call_soon_threadsafe(task.cancel) for task in worker_tasks]
                )
            log.info("Worker ready")


async def _consume_jobs(queue_app: procrastinate.App, job_queue: JobQueue) -> None:
    while True:  # Procrastinate's worker stops when its database connection fails
        try:
            await queue_app.run_worker_async(
                queues=[job_queue.name],
                delete_jobs="always",
                install_signal_handlers=False,
                listen_notify=False,  # a pooler in transaction mode does not support LISTEN
                fetch_job_polling_interval=job_queue.interval_s,
                update_heartbeat_interval=HEARTBEAT_INTERVAL_S,
                stalled_worker_timeout=STALLED_WORKER_TIMEOUT_S,
            )
        except ConnectorException as error:
            log.warning("The worker's database connection failed: %s", error.__cause__)
            if (task := asyncio.current_task()) and task.cancelling():  # the failure replaced the cancellation
                return
        await asyncio.sleep(RECONNECT_DELAY_S)


async def _poll_due_groups(
    state: AppState,
    queue_app: procrastinate.App,
    job_queue: JobQueue,
    finished_jobs: FinishedJobs,
    liveness_file: Path | None,
) -> None:
    """Enqueue a job for each due group. Each successful poll touches `liveness_file`."""
    while True:
        try:
            if due_group_ids := await asyncio.to_thread(job_queue.find_due_groups, state.database):
                await _enqueue_missing_jobs(queue_app, job_queue, due_group_ids, finished_jobs)
            if liveness_file:
                liveness_file.touch()
        except (ConnectorException, SQLAlchemyError) as error:
            log.warning("Polling for due groups failed: %s", error.__cause__)
            await asyncio.sleep(RECONNECT_DELAY_S)
        await asyncio.sleep(job_queue.interval_s)


async def _enqueue_missing_jobs(
    queue_app: procrastinate.App, job_queue: JobQueue, due_group_ids: Sequence[Id], finished_jobs: FinishedJobs
) -> None:
    job_manager = queue_app.job_manager
    unqueued_groups = {f"{job_queue.name}:{group_id}": group_id for group_id in due_group_ids}
    # Retrying a dead worker's job could collide with its queueing lock; deleting it cannot.
    stalled_jobs = await job_manager.get_stalled_jobs(
        queue=job_queue.name, seconds_since_heartbeat=STALLED_WORKER_TIMEOUT_S
    )
    for job in stalled_jobs:
        await job_manager.finish_job(job, Status.FAILED, delete_job=True)
    for job in await job_manager.list_jobs_async(queue=job_queue.name):
        unqueued_groups.pop(lock_key := str(job.lock), None)
        job_id, ended_at = finished_jobs.get(lock_key, (None, 0.0))
        # A job whose completion was not recorded would hold its group's lock until this worker exits.
        if job.id == job_id and time.monotonic() - ended_at > RECONNECT_DELAY_S:
            await job_manager.finish_job(job, Status.FAILED, delete_job=True)
    for lock_key, group_id in unqueued_groups.items():
        with contextlib.suppress(AlreadyEnqueued):
            task = queue_app.configure_task(TASK_NAME, queue=job_queue.name, lock=lock_key, queueing_lock=lock_key)
            await task.defer_async(group_id=group_id.hex)
