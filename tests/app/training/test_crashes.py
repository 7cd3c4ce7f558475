"""Real processes are killed, paused and disconnected from their database."""

import contextlib
import signal
import threading
import time

import psycopg
import pytest
from sqlalchemy import text

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark_client import Client, ServiceError
from tests.harness.deployment import Deployment, start_temporary_postgres

SPEAKERS = {directory.name: sorted(directory.iterdir()) for directory in sorted((VOICES_DIRECTORY / "enrol").iterdir())}
FIRST_SPEAKER, SECOND_SPEAKER, THIRD_SPEAKER = SPEAKERS


class CrashHarness:
    def __init__(self, deployment):
        self.deployment, self.client = deployment, Client(deployment.url, deployment.key)
        self.url = deployment.environment["EARMARK_DATABASE_URL"] or None
        self.database = Database(Settings(data_dir=deployment.log_path.parent, database_url=self.url))

    def query_scalar(self, query, **values):
        with self.database.write() if query.startswith("UPDATE") else self.database.read() as session:
            return session.scalar(text(query), values)

    def wait_until(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, self.deployment.log_path.read_text()[-4000:]
            time.sleep(0.01)

    def enroll_speakers(self, group, *speakers):
        self.client.put_group(group, classifiers=[])
        for speaker in speakers:
            self.client.enrol(group, speaker, SPEAKERS[speaker][:2])

    def is_training(self, group):
        return self.query_scalar(
            "SELECT attempts > 0 AND trained_revision < revision FROM groups WHERE name = :g", g=group
        )

    def wait_until_trained(self, group):
        self.wait_until(
            lambda: self.query_scalar("SELECT trained_revision = revision FROM groups WHERE name = :g", g=group)
        )
        assert self.client.group(group)["training_error"] is None

    def rank_speakers(self, group):
        result = self.client.identify(group, SPEAKERS[FIRST_SPEAKER][-1], top_k=100)
        return [candidate["speaker"] for candidate in result["candidates"]]

    def suspend_during_training(self, group, worker):
        """Suspend `worker` between two write transactions of the group's training job."""
        self.wait_until(lambda: self.is_training(group))
        writer_count_query = (
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_xid::text > ''"
        )
        worker.send_signal(signal.SIGSTOP)
        while self.query_scalar(writer_count_query):
            worker.send_signal(signal.SIGCONT)
            time.sleep(0.01)
            worker.send_signal(signal.SIGSTOP)
        assert self.is_training(group)

    def expire_worker_heartbeats(self):
        """Backdate the heartbeats, so that the test need not wait for the stalled-worker timeout."""
        assert self.query_scalar(
            "UPDATE procrastinate_workers SET last_heartbeat = now() - interval '1 hour' RETURNING id"
        )


@contextlib.contextmanager
def start_crash_harness(directory, cluster):
    with Deployment(directory, cluster) as deployment:
        harness = CrashHarness(deployment)
        with harness.client:
            yield harness
        harness.database.engine.dispose()


@pytest.fixture(scope="module")
def sqlite_harness(tmp_path_factory):
    with start_crash_harness(tmp_path_factory.mktemp("sqlite"), None) as harness:
        yield harness


@pytest.fixture(scope="module")
def cluster(postgres):
    """A private cluster, because a test restarts it."""
    with start_temporary_postgres() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def postgres_harness(cluster, tmp_path_factory):
    with start_crash_harness(tmp_path_factory.mktemp("postgres"), cluster) as harness:
        yield harness


@pytest.fixture(params=["sqlite", "postgres"])
def harness(request):
    return request.getfixturevalue(f"{request.param}_harness")


def test_acknowledged_recordings_survive_a_kill_during_enrollment(harness):
    harness.client.put_group("enrolling", classifiers=[])
    acknowledged = {}

    def enroll_until_disconnected():
        with contextlib.suppress(ServiceError):
            for index in range(1000):
                response = harness.client.enrol(
                    "enrolling", f"s{index}", SPEAKERS[[FIRST_SPEAKER, SECOND_SPEAKER, THIRD_SPEAKER][index % 3]][:2]
                )
                acknowledged[response["speaker"]] = {recording["id"] for recording in response["recordings"]}

    (thread := threading.Thread(target=enroll_until_disconnected)).start()
    harness.wait_until(lambda: len(acknowledged) >= 3)
    assert thread.is_alive()
    harness.deployment.kill_processes()
    thread.join()
    harness.deployment.start_server()

    with harness.deployment.create_http_client() as http:
        path = "/v1/groups/enrolling/speakers"
        stored = {
            name: {recording["id"] for recording in http.get(f"{path}/{name}").json()["recordings"]}
            for name in (speaker["speaker"] for speaker in http.get(path).json()["speakers"])
        }
    assert stored.items() >= acknowledged.items()
    assert {len(ids) for ids in stored.values()} == {2}  # the interrupted upload is atomic
    harness.wait_until_trained("enrolling")
    assert set(harness.rank_speakers("enrolling")) == stored.keys()


def test_training_resumes_after_a_kill(harness):
    harness.enroll_speakers("training", *SPEAKERS)
    harness.wait_until(lambda: harness.is_training("training"))
    harness.deployment.kill_processes()
    assert harness.is_training("training")
    harness.deployment.start_server()

    harness.wait_until_trained("training")
    assert sorted(harness.rank_speakers("training")) == [FIRST_SPEAKER, SECOND_SPEAKER, THIRD_SPEAKER]
    assert harness.rank_speakers("training")[0] == FIRST_SPEAKER


def test_the_worker_survives_a_database_restart(postgres_harness, cluster):
    harness, worker = postgres_harness, postgres_harness.deployment.processes["worker"]
    n_failures = harness.deployment.log_path.read_text().count("Polling for due groups failed")
    harness.enroll_speakers("restart", FIRST_SPEAKER)
    harness.wait_until(lambda: harness.is_training("restart"))
    cluster.run_pg_ctl("stop", "--mode=immediate")
    try:
        with pytest.raises(ServiceError) as exc_info:
            harness.client.ready()
        harness.wait_until(
            lambda: harness.deployment.log_path.read_text().count("Polling for due groups failed") > n_failures
        )
    finally:
        cluster.run_pg_ctl("start")
    assert exc_info.value.code == "database_unavailable"

    harness.wait_until_trained("restart")
    harness.enroll_speakers("restart", SECOND_SPEAKER)
    harness.wait_until_trained("restart")
    assert harness.rank_speakers("restart") == [FIRST_SPEAKER, SECOND_SPEAKER]
    assert worker.poll() is None


def test_a_job_whose_completion_was_not_recorded_does_not_block_its_group(postgres_harness):
    harness = postgres_harness
    with psycopg.connect(harness.url, autocommit=True) as connection:
        # The first attempt to delete a finished job fails, as it would on a dropped connection.
        connection.execute("""
            CREATE SEQUENCE deletions;
            CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN IF nextval('deletions') = 1 THEN RAISE 'lost'; END IF; RETURN OLD; END $$;
            CREATE TRIGGER fail_once BEFORE DELETE ON procrastinate_jobs FOR EACH ROW EXECUTE FUNCTION fail_once();
        """)
    harness.enroll_speakers("unrecorded", FIRST_SPEAKER)
    harness.wait_until_trained("unrecorded")
    harness.wait_until(lambda: harness.query_scalar("SELECT is_called FROM deletions"))
    harness.enroll_speakers("unrecorded", SECOND_SPEAKER)
    harness.wait_until_trained("unrecorded")


def test_a_stale_worker_replaces_nothing_and_keeps_running(postgres_harness):
    harness, processes = postgres_harness, postgres_harness.deployment.processes
    late_worker = processes["late worker"] = processes.pop("worker")
    harness.enroll_speakers("late", FIRST_SPEAKER)
    harness.suspend_during_training("late", late_worker)
    harness.expire_worker_heartbeats()
    harness.enroll_speakers("late", SECOND_SPEAKER)
    replacement_worker = harness.deployment.spawn_command("worker")
    harness.wait_until_trained("late")
    version_query = "SELECT (version_id, trained_revision)::text FROM groups WHERE name = 'late'"
    newer_version = harness.query_scalar(version_query)
    replacement_worker.terminate()
    assert replacement_worker.wait(60) == 0

    late_worker.send_signal(signal.SIGCONT)
    harness.enroll_speakers("afterwards", THIRD_SPEAKER)
    harness.wait_until_trained("afterwards")  # a worker runs one job at a time, so the stale job has ended
    assert harness.query_scalar(version_query) == newer_version
    assert harness.client.group("late")["training_error"] is None
    assert harness.rank_speakers("late") == [FIRST_SPEAKER, SECOND_SPEAKER]

    harness.enroll_speakers("stopping", FIRST_SPEAKER)
    harness.wait_until(lambda: harness.is_training("stopping"))
    late_worker.terminate()
    assert late_worker.wait(60) == 0
    assert not harness.is_training("stopping")
    assert harness.query_scalar("SELECT count(*) FROM procrastinate_jobs") == 0  # on SIGTERM it finished its job first
    harness.deployment.spawn_command("worker")
