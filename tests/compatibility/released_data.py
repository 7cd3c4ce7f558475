"""Opens the fixtures in `data/` with the installed Earmark, and reads what the service returns from them."""

import json
import lzma
import sqlite3
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import httpx
import psycopg

from tests.harness.deployment import Deployment, PostgresCluster

DATA_DIRECTORY = Path(__file__).parent / "data"
ENCRYPTION_KEY = "Y29tcGF0aWJpbGl0eS1maXh0dXJlcy10ZXN0LWtleSE="  # protects only these synthetic fixtures
PENDING_GROUPS = ("pending-1", "pending-2")  # untrained in the Postgres dump and in the backup
TRANSIENT_TABLES = ("alembic_version", "deployment", "erasures", "rate_windows", "workers", "procrastinate_")


def wait_until(condition: Callable[[], Any], timeout_s: float = 120) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} was still false after timeout_s={timeout_s}")
        time.sleep(0.1)
    return result


def request_json(client: httpx.Client, method: str, path: str, **options: Any) -> Any:
    response = client.request(method, f"/v1/{path}", **options)
    assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
    return response.json() if response.content else None


def execute_sql(deployment: Deployment, statement: str) -> list[tuple]:
    if url := deployment.environment["EARMARK_DATABASE_URL"]:
        connection = psycopg.connect(url, autocommit=True)
    else:
        path = Path(deployment.environment["EARMARK_DATA_DIR"]) / "earmark.db"
        connection = sqlite3.connect(path, timeout=30, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def run_command(deployment: Deployment, *arguments: str) -> None:
    assert deployment.spawn_command(*arguments).wait() == 0, deployment.log_path.read_text()


@contextmanager
def receive_webhooks(status: int) -> Iterator[tuple[str, list[tuple[bytes, dict[str, str]]]]]:
    """Yield the URL of a loopback receiver that responds with `status`, and its list of (body, headers)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            requests.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", requests
        finally:
            server.shutdown()


@contextmanager
def open_fixture(name: str, data_directory: Path, postgres: PostgresCluster | None) -> Iterator[Deployment]:
    """Serve the fixture `sqlite`, `postgres` or `backup`, on `postgres` if it is given.

    The refit after an upgrade is postponed until `resume_training`, so that the stored models answer.
    """
    settings = {} if name == "sqlite" else {"ENCRYPTION_KEY": ENCRYPTION_KEY}
    if postgres:
        settings["DATABASE_URL"] = postgres.create_database()
    deployment = Deployment(data_directory, None, settings)
    if name == "sqlite":
        with tarfile.open(DATA_DIRECTORY / "sqlite.tar.xz") as archive:
            archive.extractall(data_directory, filter="data")
    elif name == "postgres":
        with psycopg.connect(settings["DATABASE_URL"]) as connection:
            connection.execute(lzma.decompress((DATA_DIRECTORY / "postgres.sql.xz").read_bytes()))
        run_command(deployment, "migrate")
    else:
        run_command(deployment, "import", str(DATA_DIRECTORY / "backup.earmark"))
    postponed_time = "2100-01-01 00:00:00.000000"
    execute_sql(deployment, f"UPDATE groups SET retry_at = '{postponed_time}' WHERE name NOT IN {PENDING_GROUPS}")
    if postgres:
        deployment.spawn_command("worker")
    with deployment:
        yield deployment


def resume_training(deployment: Deployment, group: str) -> None:
    execute_sql(deployment, f"UPDATE groups SET retry_at = created_at WHERE name = '{group}'")


def count_rows(deployment: Deployment) -> dict[str, int]:
    if deployment.environment["EARMARK_DATABASE_URL"]:
        tables = execute_sql(deployment, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    else:
        tables = execute_sql(deployment, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {
        table: execute_sql(deployment, f"SELECT count(*) FROM {table}")[0][0]
        for (table,) in sorted(tables)
        if not table.startswith(TRANSIENT_TABLES)
    }


def read_model_versions(deployment: Deployment) -> dict[str, str]:
    """Return the published model version of each trained group. Retraining changes it."""
    rows = execute_sql(deployment, "SELECT name, version_id FROM groups ORDER BY name")
    return {name: str(version).replace("-", "") for name, version in rows if name not in PENDING_GROUPS}


def post_probe(client: httpx.Client, path: str, probe: str, **query: Any) -> dict[str, Any]:
    files = {"audio": (DATA_DIRECTORY / f"{probe}.wav").read_bytes()}
    result = request_json(client, "POST", f"groups/{path}", params=query, files=files)
    result.pop("id", None)
    return result


def read_scores(client: httpx.Client, group: str) -> dict[str, Any]:
    """Return the results of identification under every trained method, of verification and of fusion."""
    results = {}
    for probe in ("alto", "impostor"):
        results[f"identify {probe}"] = post_probe(client, f"{group}/identify", probe, evaluation=True)
        results[f"verify {probe}"] = post_probe(client, f"{group}/speakers/alto/verify", probe, evaluation=True)
    classifiers = request_json(client, "GET", f"groups/{group}")["classifiers"]
    for engine in classifiers:
        results[f"identify {engine}"] = post_probe(client, f"{group}/identify", "alto", evaluation=True, engine=engine)
    if len(classifiers) > 1:
        results["fuse"] = post_probe(client, f"{group}/fuse", "alto", evaluation=True)
    for result in results.values():
        del result["revision"]  # a rebuild raises it; the group listing pins it
    return results


def wait_for_training(client: httpx.Client, group: str) -> None:
    state = request_json(client, "GET", f"groups/{group}", params={"wait": True})
    assert (state["trained_revision"], state["training_error"]) == (state["revision"], None), state


def wait_for_job(client: httpx.Client, job_id: str) -> dict[str, Any]:
    def get_finished_job() -> dict[str, Any] | None:
        job = request_json(client, "GET", f"groups/customers/diarizations/{job_id}")
        return job if job["state"] in ("done", "failed") else None

    job = wait_until(get_finished_job)
    del job["expires_at"]
    return job


def observe_deployment(deployment: Deployment, manifest: dict[str, Any]) -> dict[str, Any]:
    """Wait for pending work, then read everything that is compared with the release. Requests add rows: call once."""
    with deployment.create_http_client() as client:
        for group in manifest["pending_groups"]:
            wait_for_training(client, group)
        observed = {"jobs": {job_id: wait_for_job(client, job_id) for job_id in manifest["jobs"]}}
        observed["row_counts"] = count_rows(deployment)

        paths = ["groups", "keys", "audit?group=customers&limit=100", "groups/customers/answers?reference=call-1"]
        paths += [f"groups/customers/{path}" for path in ("opt-outs", "calls/ended", "calls/waiting", "evaluation")]
        paths += [f"groups/customers/{path}" for path in ("webhook", "trade-off")]
        for group in manifest["model_versions"]:
            paths += [f"groups/{group}/speakers", f"groups/{group}/report"]
            speakers = request_json(client, "GET", f"groups/{group}/speakers")["speakers"]
            paths += [f"groups/{group}/speakers/{speaker['speaker']}" for speaker in speakers]
        observed["listings"] = {path: request_json(client, "GET", path) for path in paths}

        observed["scores"] = {group: read_scores(client, group) for group in manifest["model_versions"]}
        observed["pending_scores"] = {group: read_scores(client, group) for group in manifest["pending_groups"]}
        audio = {"audio": (DATA_DIRECTORY / "alto.wav").read_bytes()}
        observed["access"] = {
            "replay": post_probe(client, "customers/speakers/alto/verify", "alto"),
            "opted_out": client.post("/v1/groups/customers/speakers/opted-out/recordings", files=audio).json()["code"],
            "keys": {
                name: client.get("/v1/key", headers={"Authorization": f"Bearer {key}"}).status_code
                for name, key in manifest["api_keys"].items()
            },
        }
    observed["model_versions"] = read_model_versions(deployment)
    return observed


def load_expected(name: str) -> dict[str, Any]:
    return json.loads((DATA_DIRECTORY / f"{name}.expected.json").read_text())
