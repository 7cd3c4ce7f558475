"""The body of /metrics: this replica's metrics, and deployment-wide metrics read from the database."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from earmark.api.status import read_deployment_stats
from earmark.db.outage import DATABASE_OUTAGE_ERRORS
from earmark.schemas.status import DeploymentStats
from earmark.state.app_state import AppState


def render_metrics(state: AppState) -> bytes:
    is_multiprocess = "PROMETHEUS_MULTIPROC_DIR" in os.environ
    process_collector = MultiProcessCollector(None) if is_multiprocess else REGISTRY  # type: ignore[no-untyped-call]
    try:
        with state.database.read() as session:
            stats = read_deployment_stats(session)
    except DATABASE_OUTAGE_ERRORS:  # the replica's metrics must remain available during an outage
        stats = None
    return generate_latest(process_collector) + generate_latest(_DeploymentCollector(stats))


@dataclass(frozen=True)
class _DeploymentCollector:
    stats: DeploymentStats | None

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("earmark_database_up", "Whether the database is reachable", self.stats is not None)
        if not self.stats:
            return
        training, workers = self.stats.training, self.stats.workers
        for name, description, value in [
            ("groups", "Groups", self.stats.groups),
            ("speakers", "Speakers in all groups", self.stats.speakers),
            ("training_waiting_groups", "Groups with untrained changes", training.waiting_groups),
            ("training_lag_seconds", "Age of the oldest untrained change", training.lag_seconds),
            ("training_failing_groups", "Groups whose last training failed", training.failing_groups),
            ("rebuilding_groups", "Large groups whose models are being replaced", training.rebuilding_groups),
            ("rebuild_seconds", "Age of the oldest rebuild", training.rebuild_seconds),
            ("workers_alive", "Workers with a recent heartbeat", sum(worker.alive for worker in workers)),
        ]:
            yield GaugeMetricFamily(f"earmark_{name}", description, value)
        heartbeat_age = GaugeMetricFamily("earmark_worker_silent_seconds", "Heartbeat age", labels=["worker"])
        jobs = CounterMetricFamily("earmark_training_jobs", "Training jobs", labels=["worker", "outcome"])
        for worker in workers:
            heartbeat_age.add_metric([worker.id], worker.silent_seconds)
            jobs.add_metric([worker.id, "done"], worker.trainings)
            jobs.add_metric([worker.id, "failed"], worker.failures)
        yield from (heartbeat_age, jobs)
