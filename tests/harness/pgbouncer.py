"""PgBouncer in transaction mode, in front of a temporary Postgres cluster."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url

from earmark.base.errors import StartupError
from tests.harness.deployment import PostgresCluster

STARTUP_TIMEOUT_S = 30
SERVER_POOL_SIZE = 20  # PgBouncer's default
# With round-robin reuse, consecutive transactions of a client get different server connections.
CONFIGURATION = """
[databases]
* = host={server_directory} port={port} user=earmark
[pgbouncer]
unix_socket_dir = {directory}
listen_port = {port}
auth_type = any
pool_mode = transaction
server_round_robin = 1
default_pool_size = {pool_size}
max_client_conn = 500
server_login_retry = 1
logfile = {directory}/log
"""


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PgBouncer:
    """Replaces its `PostgresCluster` as the `postgres` argument of `Deployment`. It listens only on a Unix socket."""

    def __init__(self, postgres: PostgresCluster, directory: Path) -> None:
        if not (program := find_pgbouncer()):
            raise StartupError("pgbouncer was not found: add it to the PATH, or install Debian's pgbouncer package.")
        self._postgres, self._directory = postgres, directory
        if postgres.user:
            shutil.chown(directory, postgres.user)
        (configuration_path := directory / "pgbouncer.ini").write_text(
            CONFIGURATION.format(
                server_directory=postgres.directory, port=postgres.port, directory=directory, pool_size=SERVER_POOL_SIZE
            )
        )
        self._command = [program, "--quiet", str(configuration_path)]

    def create_database(self) -> str:
        return self.convert_url(self._postgres.create_database())

    def convert_url(self, url: str) -> str:
        """Return the URL that reaches the database at `url` through PgBouncer."""
        return make_url(url).update_query_dict({"host": str(self._directory)}).render_as_string()

    def start_process(self) -> None:
        (socket_path := self._directory / f".s.PGSQL.{self._postgres.port}").unlink(missing_ok=True)
        self._process = subprocess.Popen(self._command, user=self._postgres.user)
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while not socket_path.exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill_process()
                raise StartupError(f"pgbouncer did not start; its exit code is {self._process.returncode}.")
            time.sleep(0.02)

    def kill_process(self) -> None:
        self._process.kill()
        self._process.wait()


@contextmanager
def start_pgbouncer(postgres: PostgresCluster) -> Iterator[PgBouncer]:
    with tempfile.TemporaryDirectory() as directory:
        (pgbouncer := PgBouncer(postgres, Path(directory))).start_process()
        try:
            yield pgbouncer
        finally:
            pgbouncer.kill_process()
