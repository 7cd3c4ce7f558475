from dataclasses import dataclass

from earmark_client import Client
from tests.harness.deployment import Deployment, PostgresCluster


@dataclass
class ClusterWithOptions:
    cluster: PostgresCluster

    def create_database(self):
        return f"{self.cluster.create_database()}&options=-c%20statement_timeout%3D60000"


def assert_worker_trains(directory, cluster, voices):
    with Deployment(directory, cluster) as deployment, Client(deployment.url, deployment.key) as client:
        client.put_group("group", classifiers=[])
        assert client.enrol("group", "alto", voices["alto"][:1], wait=True)["trained"]
        worker = deployment.processes["worker"]
        worker.terminate()
        assert worker.wait(60) == 0
    assert "failed" not in deployment.log_path.read_text()


def test_the_worker_accepts_options_in_the_url(postgres, tmp_path, voices):
    assert_worker_trains(tmp_path, ClusterWithOptions(postgres), voices)


def test_the_worker_runs_behind_pgbouncer_in_transaction_mode(pgbouncer, tmp_path, voices):
    assert_worker_trains(tmp_path, pgbouncer, voices)
