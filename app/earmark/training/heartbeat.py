"""Worker heartbeats, stored in the database so that any replica can report them."""

import socket
import uuid
from dataclasses import dataclass, field
from datetime import timedelta

from sqlalchemy import delete

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.training import Worker
from earmark.state.app_state import AppState

HEARTBEAT_INTERVAL_S = 10
HEARTBEAT_TIMEOUT = timedelta(seconds=3 * HEARTBEAT_INTERVAL_S)
WORKER_RETENTION = timedelta(hours=1)


@dataclass
class WorkerStats:
    """This process's identity and job counts as a worker."""

    worker_id: Id = field(default_factory=uuid.uuid4)
    training_count: int = 0
    failure_count: int = 0


def send_heartbeat(state: AppState) -> None:
    stats = state.get_component(WorkerStats)
    worker = Worker(id=stats.worker_id, host=socket.gethostname(), seen_at=get_utc_now())
    worker.trainings, worker.failures = stats.training_count, stats.failure_count
    with state.database.write() as session:
        session.merge(worker)
        session.execute(delete(Worker).where(Worker.seen_at < get_utc_now() - WORKER_RETENTION))
