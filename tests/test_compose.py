"""docker-compose.yml as resolved by Compose, with its commands run as local processes."""

import base64
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from pydantic_settings import BaseSettings

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.settings import MAX_DEFAULT_PROCESSES
from earmark.cli.local_service import find_free_port
from earmark.db.connection import get_connection_limit
from earmark_client import Client
from tests.harness.paths import REPOSITORY_ROOT

SECRETS = {
    "POSTGRES_PASSWORD": "p@ss/word",
    "EARMARK_API_KEY": "a-key",
    "EARMARK_ENCRYPTION_KEY": base64.urlsafe_b64encode(bytes(32)).decode(),
}
FIXED_SETTINGS = {"EARMARK_DATABASE_URL", "EARMARK_DATA_DIR", "EARMARK_MODELS_DIR"}  # by the services and the volumes
API_SETTING_PATTERN = re.compile("API_KEY|OIDC|ADMIN_CALLS|QUEUE_LIMIT|LIVE_|TELEPHONY|AUDIOSOCKET|AUDIOHOOK|SIPREC")
WORKER_QUEUE_CONNECTIONS = 4  # Procrastinate's pool
BASE_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("EARMARK_", "POSTGRES_"))}


@pytest.fixture(scope="module")
def run_compose_config():
    """A function that runs `docker compose config` on .env.example with the given environment variables."""
    for compose in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(compose[0]) and subprocess.run([*compose, "version"], capture_output=True).returncode == 0:
            command = [*compose, "--env-file", ".env.example", "config", "--format", "json"]
            return lambda values: subprocess.run(
                command, cwd=REPOSITORY_ROOT, env=BASE_ENVIRONMENT | values, capture_output=True, text=True
            )
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Docker Compose is not installed")


@pytest.fixture(scope="module")
def services(run_compose_config):
    process = run_compose_config(SECRETS | {"EARMARK_EMBEDDING_MODEL": "none"})
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(run_compose_config, secret):
    process = run_compose_config({name: value for name, value in SECRETS.items() if name != secret})
    assert process.returncode != 0
    assert secret in process.stderr


def test_only_the_api_is_published_and_only_on_loopback(services):
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("api", "127.0.0.1")]


def test_every_setting_is_passed_on(run_compose_config):
    importlib.import_module("earmark.api.application")  # defines every settings class
    names = {
        f"{settings_class.model_config['env_prefix']}{field_name}".upper()
        for settings_class in BaseSettings.__subclasses__()
        if settings_class.__module__.startswith("earmark.")
        for field_name in settings_class.model_fields
    }
    expected = {name: f"value of {name}" for name in names - FIXED_SETTINGS}
    assert "EARMARK_CORES" in expected
    resolved_services = json.loads(run_compose_config(SECRETS | expected).stdout)["services"]
    assert dict(expected.items() - resolved_services["api"]["environment"].items()) == {}
    missing_from_worker = dict(expected.items() - resolved_services["worker"]["environment"].items())
    assert [name for name in missing_from_worker if not API_SETTING_PATTERN.search(name)] == []


def test_connections_fit_on_any_host(services):
    max_connections = int(services["postgres"]["command"][-1].removeprefix("max_connections="))
    for process_count in range(1, MAX_DEFAULT_PROCESSES + 1):
        api_connections = process_count * get_connection_limit(process_count)
        worker_connections = get_connection_limit(process_count) + WORKER_QUEUE_CONNECTIONS
        assert api_connections + worker_connections < 97  # the default of Postgres, less its reserved connections
        assert api_connections + 10 * worker_connections <= max_connections - 3


@pytest.mark.parametrize(
    ("listener", "expected_ports"),
    [("audiosocket", {(9092, "tcp")}), ("siprec", {(5060, "tcp"), (5060, "udp"), (5061, "tcp"), (20199, "udp")})],
)
def test_telephony_file_publishes_its_listener(run_compose_config, listener, expected_ports):
    variables = {
        "COMPOSE_FILE": f"docker-compose.yml{os.pathsep}deploy/compose.{listener}.yml",
        "EARMARK_TELEPHONY_ADDRESS": "127.0.0.2",
        "EARMARK_AUDIOSOCKET_PORT": "9092",
    }
    api = json.loads(run_compose_config(SECRETS | variables).stdout)["services"]["api"]
    published = {(port["target"], port["protocol"]) for port in api["ports"] if port["host_ip"] == "127.0.0.2"}
    assert expected_ports <= published
    assert api["environment"][f"EARMARK_{listener.upper()}_HOST"] == "0.0.0.0"


def test_services_start_in_order_and_share_their_models(services):
    assert services["migrate"]["depends_on"]["postgres"]["condition"] == "service_healthy"
    for service in (services["api"], services["worker"]):
        assert service["depends_on"]["migrate"]["condition"] == "service_completed_successfully"
        assert [(volume["source"], volume["target"]) for volume in service["volumes"]] == [("models", "/data/models")]
        assert service["environment"]["PGPASSWORD"] == services["postgres"]["environment"]["POSTGRES_PASSWORD"]


def test_image_does_not_run_as_root(services):
    last_stage = (REPOSITORY_ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert int(last_stage.rpartition("\nUSER ")[2].split()[0]) > 0
    assert not any("user" in service for service in services.values())


def test_commands_start_a_working_deployment(services, postgres, tmp_path):
    port, heartbeat_path = str(find_free_port()), tmp_path / "alive"
    local_environment = {"EARMARK_DATABASE_URL": postgres.create_database(), "EARMARK_DATA_DIR": str(tmp_path)}
    substitutions = {
        "earmark": str(Path(sys.executable).with_name("earmark")),
        "0.0.0.0": "127.0.0.1",
        "8000": port,
        "http://127.0.0.1:8000": f"http://127.0.0.1:{port}",
        "/tmp/worker.alive": str(heartbeat_path),
    }

    def start_process(name, command):
        environment = BASE_ENVIRONMENT | services[name]["environment"] | local_environment
        return subprocess.Popen(
            [substitutions.get(argument, argument) for argument in command], env=environment, cwd=tmp_path
        )

    def is_healthy(name):
        return start_process(name, services[name]["healthcheck"]["test"][1:]).wait() == 0

    assert not is_healthy("api")
    assert not is_healthy("worker")
    assert start_process("migrate", services["migrate"]["command"]).wait() == 0
    with ExitStack() as stack:
        processes = {}
        for name in ("api", "worker"):
            processes[name] = stack.enter_context(start_process(name, services[name]["command"]))
            stack.callback(processes[name].kill)
        deadline = time.monotonic() + 120
        while not all(map(is_healthy, processes)):
            assert time.monotonic() < deadline
            assert all(process.poll() is None for process in processes.values())
            time.sleep(1)

        client = stack.enter_context(Client(f"http://127.0.0.1:{port}", SECRETS["EARMARK_API_KEY"]))
        client.put_group("g", classifiers=[], synthetic_speech="flag")
        client.enrol("g", "alto", sorted((VOICES_DIRECTORY / "enrol/synthetic-alto").iterdir()))
        client.wait_until_trained("g")
        result = client.identify("g", VOICES_DIRECTORY / "calls/synthetic-alto/1.opus")
        assert result["candidates"][0]["speaker"] == "alto"

        processes["worker"].terminate()
        assert processes["worker"].wait(60) == 0
        stale_timestamp = time.time() - 60
        os.utime(heartbeat_path, (stale_timestamp, stale_timestamp))
        assert not is_healthy("worker")
