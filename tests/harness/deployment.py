"""Real deployments for benchmarks and tests: one process on SQLite, or API and worker on a temporary Postgres."""

import base64
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, override

import psycopg

from earmark.base.errors import StartupError
from earmark.base.settings import Settings
from earmark.cli.local_service import LocalService, find_free_port
from earmark.state.app_state import AppState, create_app_state

DEFAULT_POLICY_SETTINGS = {"SYNTHETIC_SPEECH": ""}  # restores the shipped default, which tests/conftest.py overrides
EXAMPLE_VOICE_SETTINGS = {"SYNTHETIC_SPEECH": "flag"}  # for benchmarks that enroll the synthetic example voices


def find_initdb() -> str | None:
    return shutil.which("initdb") or max(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


class DatabaseServer(Protocol):
    def create_database(self) -> str:
        """Create an empty database and return its URL."""


class PostgresCluster:
    """A private cluster that listens only on a Unix socket in `directory`."""

    def __init__(self, directory: Path) -> None:
        if not (initdb_path := find_initdb()):
            raise StartupError("initdb was not found: add it to the PATH, or install Debian's postgresql package.")
        self._bin_directory = Path(initdb_path).resolve().parent
        self.directory = directory
        self.port = find_free_port()
        self.user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
        if self.user:
            shutil.chown(directory, self.user)
        self._run_program("initdb", "--auth=trust", "--username=earmark", "--encoding=UTF8", "--no-locale", "--no-sync")

    def run_pg_ctl(self, *arguments: str) -> None:
        options = f"-p {self.port} -k {self.directory} -c listen_addresses=''"
        self._run_program("pg_ctl", *arguments, "--wait", "--log", str(self.directory / "log"), "--options", options)

    def create_database(self) -> str:
        name = f"earmark_{secrets.token_hex(4)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_url(name)

    def _build_url(self, name: str) -> str:
        return f"postgresql://earmark@/{name}?host={self.directory}&port={self.port}"

    def _run_program(self, program: str, *arguments: str) -> None:
        command = [str(self._bin_directory / program), "-D", str(self.directory / "data"), *arguments]
        subprocess.run(command, check=True, user=self.user, cwd=self.directory, stdout=subprocess.DEVNULL)


@contextmanager
def start_temporary_postgres() -> Iterator[PostgresCluster]:
    with tempfile.TemporaryDirectory() as directory:
        postgres = PostgresCluster(Path(directory))
        postgres.run_pg_ctl("start")
        try:
            yield postgres
        finally:
            postgres.run_pg_ctl("stop", "--mode=immediate")


class Deployment(LocalService):
    def __init__(self, data_dir: Path, postgres: DatabaseServer | None, settings: Mapping[str, str] = {}) -> None:
        self.is_postgres = postgres is not None
        if postgres:
            key = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
            settings = {"DATABASE_URL": postgres.create_database(), "ENCRYPTION_KEY": key, **settings}
        super().__init__(data_dir, {"EMBEDDING_MODEL": "none", **settings})
        if postgres and self.spawn_command("migrate").wait():
            raise StartupError(self.log_path.read_text())

    @override
    def start_server(self) -> None:
        if self.is_postgres:
            self.spawn_command("worker")
        super().start_server()


@contextmanager
def start_deployment(postgres: DatabaseServer | None, settings: Mapping[str, str]) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory() as directory, Deployment(Path(directory), postgres, settings) as deployment:
        yield deployment


def open_app_state(service: LocalService) -> AppState:
    """Open the database, keys and models of `service` in this process."""
    values: dict[str, Any] = {
        name: value or None
        for name in Settings.model_fields
        if (value := service.environment.get(f"EARMARK_{name.upper()}"))
    }
    return create_app_state(Settings(**values))
