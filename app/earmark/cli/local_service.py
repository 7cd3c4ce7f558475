"""An Earmark service in a child process, on a free loopback port."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import httpx

from earmark.base.errors import StartupError

STARTUP_TIMEOUT_S = 900  # the first start may download and optimize a model


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class LocalService:
    """Inherits the model settings from the environment, but never the database or the keys."""

    def __init__(self, data_dir: Path, settings: Mapping[str, str] = {}) -> None:
        self.port = find_free_port()
        self.key = secrets.token_urlsafe()
        self.log_path = data_dir / "service.log"
        self.url = f"http://127.0.0.1:{self.port}"
        overrides = {"DATA_DIR": str(data_dir), "API_KEY": self.key, "DATABASE_URL": "", "ENCRYPTION_KEY": ""}
        overrides |= {"SIPREC_PORT": "", "SIPREC_TLS_PORT": ""}
        overrides |= {"PROCESSES": "1", "AUDIOSOCKET_PORT": "", "LOG_LEVEL": "", **settings}
        self.environment = os.environ | {f"EARMARK_{name}": value for name, value in overrides.items()}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def spawn_command(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Start another `earmark` command with this service's settings."""
        # -P keeps the working directory off sys.path, so that its modules cannot shadow installed ones.
        command = [sys.executable, "-P", "-m", "earmark", *arguments]
        with self.log_path.open("ab") as log_file:
            process = subprocess.Popen(
                command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
            )
        self.processes[arguments[0]] = process
        return process

    def start_server(self) -> None:
        server = self.spawn_command("serve", "--port", str(self.port))
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        with self.create_http_client() as http_client:
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    http_client.get("/healthz")
                    return
                except httpx.TransportError:
                    time.sleep(0.05)
        raise StartupError(f"The service did not start:\n{self.log_path.read_text()[-2000:]}")

    def kill_processes(self) -> None:
        while self.processes:
            process = self.processes.popitem()[1]
            process.kill()
            process.wait()

    def create_http_client(self) -> httpx.Client:
        return httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.key}"}, timeout=300, trust_env=False
        )

    def __enter__(self) -> Self:
        try:
            self.start_server()
        except BaseException:
            self.kill_processes()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_processes()
