"""Status statistics: training and workers from the database, request latency from this process."""

import time
from collections import defaultdict
from datetime import datetime

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from earmark.api.middleware.request_logging import RecentRequests
from earmark.base.clock import get_utc_now
from earmark.db.tables.groups import Group
from earmark.db.tables.training import RefitJob, Worker
from earmark.schemas.status import DeploymentStats, GroupTraining, Latency, TrainingState, WorkerState
from earmark.training.heartbeat import HEARTBEAT_TIMEOUT

LATENCY_WINDOW_S = 300
MAX_TRAINING_GROUPS = 50


def read_deployment_stats(session: Session) -> DeploymentStats:
    groups_query = select(
        func.count(),
        func.sum(Group.n_speakers),
        func.count(Group.stale_since),
        func.min(Group.stale_since),
        func.count(Group.training_error),
    )
    n_groups, n_speakers, n_waiting, stale_since, n_failing = session.execute(groups_query).one()
    refits_query = select(func.count(), func.min(RefitJob.created_at), func.count(RefitJob.training_error))
    n_refits, refitting_since, n_failing_refits = session.execute(refits_query).one()
    training = TrainingState(
        waiting_groups=n_waiting,
        lag_seconds=_compute_age_s(stale_since),
        failing_groups=n_failing + n_failing_refits,
        rebuilding_groups=n_refits,
        rebuild_seconds=_compute_age_s(refitting_since),
    )
    workers = [
        WorkerState(
            id=worker.id.hex[:8],
            host=worker.host,
            alive=get_utc_now() - worker.seen_at < HEARTBEAT_TIMEOUT,
            silent_seconds=_compute_age_s(worker.seen_at),
            trainings=worker.trainings,
            failures=worker.failures,
        )
        for worker in session.scalars(select(Worker).order_by(Worker.seen_at.desc()))
    ]
    return DeploymentStats(groups=n_groups, speakers=n_speakers or 0, training=training, workers=workers)


def list_training_groups(session: Session) -> list[GroupTraining]:
    error = func.coalesce(Group.training_error, RefitJob.training_error)
    rows = session.execute(
        select(Group.name, Group.stale_since, RefitJob.created_at, error)
        .outerjoin(RefitJob, RefitJob.group_id == Group.id)
        .where(Group.stale_since.is_not(None) | RefitJob.group_id.is_not(None) | error.is_not(None))
        .order_by(error.is_(None), Group.stale_since.nulls_last(), RefitJob.created_at)
        .limit(MAX_TRAINING_GROUPS)
    )
    return [
        GroupTraining(
            group=name,
            lag_seconds=_compute_age_s(stale_since),
            rebuild_seconds=_compute_age_s(refitting_since) if refitting_since else None,
            error=error_text,
        )
        for name, stale_since, refitting_since, error_text in rows
    ]


def compute_recent_latency(recent_requests: RecentRequests) -> dict[str, Latency]:
    samples_by_route = defaultdict(list)
    window_start = time.monotonic() - LATENCY_WINDOW_S
    for timestamp, route, status, duration_s in list(recent_requests):
        if timestamp > window_start:
            samples_by_route[route].append((status >= 500, 1000 * duration_s))
    latency = {}
    for route, samples in samples_by_route.items():
        failure_flags, durations_ms = zip(*samples, strict=True)
        median, p95 = np.percentile(durations_ms, [50, 95]).round(1)
        latency[route] = Latency(requests=len(samples), failures=sum(failure_flags), median_ms=median, p95_ms=p95)
    return latency


def _compute_age_s(timestamp: datetime | None) -> float:
    return round(max(0, (get_utc_now() - timestamp).total_seconds()), 1) if timestamp else 0.0
