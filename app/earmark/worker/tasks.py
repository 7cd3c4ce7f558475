"""The registry of all background work. A new task is one entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto

from earmark.base.ids import Id
from earmark.db.connection import Database
from earmark.db.tables.groups import Group
from earmark.db.tables.training import RefitJob
from earmark.diarization.jobs import run_next_job
from earmark.engines.networks import read_current_digests
from earmark.engines.startup import retry_model_download
from earmark.fraud.case_retention import purge_case_data
from earmark.fraud.enrolled_voiceprints import refresh_enrolled_voiceprints
from earmark.fraud.linking import link_due_voiceprints
from earmark.fraud.voice_search import preload_indexes
from earmark.fraud.voiceprint_index import VoiceprintIndexCache
from earmark.groups.records import flush_decision_records
from earmark.recognition.cache import ModelCache
from earmark.state.app_state import AppState
from earmark.streaming.records import expire_calls, renew_call_leases
from earmark.streaming.webhooks import deliver_due_webhooks
from earmark.training.attempts import JobRow, run_job_attempt
from earmark.training.erasure_log import purge_erasure_log
from earmark.training.features import FeatureCache
from earmark.training.heartbeat import HEARTBEAT_INTERVAL_S, send_heartbeat
from earmark.training.job import train_group
from earmark.training.policy import find_due_groups, find_due_refits
from earmark.training.pool import TrainingPool
from earmark.training.refit import refit_group
from earmark.training.shards import VersionCache
from earmark.training.work_sharing import run_next_shard
from earmark.worker.retention import purge_expired_rows


class Role(Flag):
    """What a process does. On SQLite, a single process has both roles."""

    API = auto()
    WORKER = auto()


@dataclass(frozen=True)
class PeriodicTask:
    """Any number of processes may run it at once, and any of them may be killed during a run."""

    name: str
    run: Callable[[AppState], object]  # returns True if more work is due, to run again at once
    interval_s: float
    role: Role = Role.WORKER
    runs_at_shutdown: bool = False
    runs_per_core: bool = False  # on one thread for each core, instead of one


@dataclass(frozen=True)
class JobQueue:
    """Per-group jobs. A worker runs one job of each queue at a time, so that a refit never delays a new speaker.

    On Postgres, Procrastinate distributes the jobs among workers. On SQLite, the scheduler polls for them.
    """

    name: str  # stored in Procrastinate's jobs
    find_due_groups: Callable[[Database], Sequence[Id]]
    table: type[JobRow]
    job_function: Callable[[AppState, Id], None]
    interval_s: float
    role: Role = Role.WORKER
    runs_at_shutdown: bool = False
    runs_per_core: bool = False

    def run_job(self, state: AppState, group_id: Id) -> None:
        run_job_attempt(state, self.table, group_id, self.job_function)

    def run(self, state: AppState) -> bool:
        """Run one job for each due group, and return whether there were any."""
        for group_id in (due_group_ids := self.find_due_groups(state.database)):
            self.run_job(state, group_id)
        return bool(due_group_ids)


def preload_current_networks(state: AppState) -> None:
    """Load a network that another process has activated, so that no request waits for it."""
    with state.database.read() as session:
        digests = read_current_digests(session)
    for name, digest in digests.items():
        state.extractors.has_model(name, digest)


type Task = PeriodicTask | JobQueue

TASKS: tuple[Task, ...] = (
    JobQueue("train", find_due_groups, Group, train_group, 0.2),
    JobQueue("refit", find_due_refits, RefitJob, refit_group, 1),
    PeriodicTask("shards", run_next_shard, 1, runs_per_core=True),
    PeriodicTask("training pool", lambda state: state.get_component(TrainingPool).stop_if_idle(), 5),
    PeriodicTask("version cache", lambda state: state.get_component(VersionCache).evict_expired(), 60),
    PeriodicTask("webhooks", deliver_due_webhooks, 0.25),
    PeriodicTask("diarization", run_next_job, 1),
    PeriodicTask("call expiry", expire_calls, 5),
    PeriodicTask("heartbeat", send_heartbeat, HEARTBEAT_INTERVAL_S),
    PeriodicTask("retention", purge_expired_rows, 10),
    PeriodicTask("enrolled voiceprints", refresh_enrolled_voiceprints, 2),
    PeriodicTask("case linking", link_due_voiceprints, 1),
    PeriodicTask("case retention", purge_case_data, 10),
    PeriodicTask("voice search", preload_indexes, 60, Role.API),
    PeriodicTask(
        "voiceprint cache",
        lambda state: state.get_component(VoiceprintIndexCache).evict_expired(),
        60,
        Role.API | Role.WORKER,
    ),
    PeriodicTask("feature cache", lambda state: state.get_component(FeatureCache).evict_expired(), 60),
    PeriodicTask("erasure log", purge_erasure_log, 600),
    PeriodicTask("decision records", flush_decision_records, 0.5, Role.API | Role.WORKER, runs_at_shutdown=True),
    PeriodicTask(
        "model download",
        lambda state: retry_model_download(state.settings, state.database, state.extractors, state.engine_notice),
        5,
        Role.API | Role.WORKER,
    ),
    PeriodicTask("network preloading", preload_current_networks, 2, Role.API | Role.WORKER),
    PeriodicTask("call leases", renew_call_leases, 15, Role.API),
    PeriodicTask(
        "model cache", lambda state: state.get_component(ModelCache).evict_expired(), 60, Role.API | Role.WORKER
    ),
)
JOB_QUEUES = tuple(task for task in TASKS if isinstance(task, JobQueue))
