"""Earmark as users get it: installed outside the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from earmark.cli.local_service import find_free_port
from earmark_client import Client, ServiceError
from tests.client.audio import ALTO, decode_to_pcm
from tests.harness.deployment import Deployment

ROOT = Path(__file__).parents[1]
PACKAGES = {"earmark", "earmark_client", "earmark_core", "earmark_migrations", "earmark_recipe"}
SOURCE_ROOTS = ("app", "client", "core", "migrations")
USER_PACKAGES = ("app", "core", "migrations")


@pytest.fixture(scope="module")
def uv():
    """The command of the uv that the scripts use."""
    script = 'source scripts/environment.sh; ensure_uv; exec "$uv" "$@"'
    return ["bash", "-euc", f'cd "$0"; {script}', ROOT]


@pytest.fixture
def project(tmp_path):
    """Subprocess options for a user's project, whose packages have the names of Earmark's source roots."""
    directory = tmp_path / "project"
    for name in USER_PACKAGES:
        (directory / name).mkdir(parents=True)
        (directory / name / "__init__.py").write_text(f"raise RuntimeError('Earmark imported the package {name}')")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EARMARK_")}
    settings = {"EARMARK_DATA_DIR": str(tmp_path / "data"), "EARMARK_EMBEDDING_MODEL": "none"}
    # A console script does not have the working directory on its path, unless PYTHONPATH puts it there.
    return {"cwd": directory, "env": inherited | settings | {"PYTHONPATH": str(directory)}}


def get_git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def list_top_level_names(environment, distribution_name):
    (site_packages,) = environment.glob("lib/*/site-packages")
    (distribution,) = metadata.distributions(name=distribution_name, path=[str(site_packages)])
    names = {file.parts[0] for file in distribution.files}
    return {name for name in names if name != ".." and not name.endswith(".dist-info")}  # ".." leads to bin/


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def create_linked_environment(directory):
    """Create a virtual environment with links to this one's packages, except for Earmark."""
    venv.create(directory, symlinks=True)
    packages = next(directory.glob("lib/*/site-packages"))
    (links := directory / "links").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "earmark" not in entry.name:
            (links / entry.name).symlink_to(entry)
    (packages / "links.pth").write_text(str(links))


def run_ensure_venv(directory):
    command = ["bash", "-euc", 'source scripts/environment.sh; ensure_venv "$1"', "bash", directory]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("state", ["current", "moved", "broken", "other-version"])
def test_only_a_stale_environment_is_rebuilt(state, tmp_path):
    directory = tmp_path / "with space"
    python = directory / "bin/python"
    venv.create(tmp_path / "original" if state == "moved" else directory, symlinks=True)
    if state == "moved":
        (tmp_path / "original").rename(directory)
    elif state != "current":
        python.unlink()
    if state == "other-version":
        python.write_text("#!/bin/sh\necho Python 3.11.2\n")
        python.chmod(0o755)
    (marker := directory / "marker").touch()
    result = run_ensure_venv(directory)
    assert result.returncode == 0, result.stderr
    assert marker.exists() == (state == "current")
    assert run_command(python, "--version").startswith(f"Python {(ROOT / '.python-version').read_text().strip()}.")


def test_a_directory_that_is_not_an_environment_is_kept(tmp_path):
    (tmp_path / "notes.txt").touch()
    result = run_ensure_venv(tmp_path)
    assert result.returncode == 1
    assert "is not a virtual environment" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("origin", ["readme", "wheel", "git"])
def test_an_installed_copy_runs_in_a_project_with_conflicting_package_names(origin, tmp_path, project, uv):
    environment = tmp_path / "environment"
    earmark = environment / "bin/earmark"
    if origin == "readme":
        command = re.search(r"```sh\n(.*)earmark demo\n", (ROOT / "README.md").read_text())[1]
        command = command.replace("~/.venvs/earmark", str(environment))
        command += f"cd {shlex.quote(str(project['cwd']))} && earmark demo --json"
        output = run_command("bash", "-c", command, **project | {"cwd": ROOT})
    else:
        if origin == "wheel":
            run_command(*uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path / "dist")
            (requirement,) = tmp_path.glob("dist/*.whl")
        else:
            requirement = get_git_url()
        create_linked_environment(environment)
        run_command(*uv, "pip", "install", "--python", environment, "--no-deps", requirement)
        output = run_command(earmark, "demo", "--json", **project)

    assert list_top_level_names(environment, "earmark") == PACKAGES
    script = "import earmark, earmark_client; print(earmark.__file__, earmark_client.__file__, sep='\\n')"
    for file in run_command(environment / "bin/python", "-c", script, **project).splitlines():
        assert Path(file).is_relative_to(environment)

    demo = json.loads(output[output.index("{") :])
    assert demo["synthetic"]
    assert demo["right"] == len(demo["calls"]) == 8

    port, log_path = find_free_port(), tmp_path / "log"
    with log_path.open("w") as log_file:
        server = subprocess.Popen([earmark, "serve", "--port", str(port)], stderr=log_file, **project)
    try:
        while "listening" not in log_path.read_text():
            assert server.poll() is None, log_path.read_text()
            time.sleep(0.05)
        url, key = f"http://127.0.0.1:{port}", re.search(r"EARMARK_API_KEY=(\S+)", log_path.read_text())[1]
        with Client(url, key) as client, Client(url, None) as anonymous_client:
            assert client.ready()["engine"] == "builtin"
            assert client.groups() == []
            with pytest.raises(ServiceError, match="API key"):
                anonymous_client.groups()
    finally:
        server.kill()
        server.wait()


CLIENT_SCRIPT = """
import asyncio, importlib.resources, importlib.util, sys
from earmark_client import AsyncClient, Client

assert "websockets" not in sys.modules
assert not any(map(importlib.util.find_spec, ["earmark", "numpy", "pydantic"]))
assert (importlib.resources.files("earmark_client") / "py.typed").is_file()
url, key, group, file = sys.argv[1:]
options = {"encoding": "s16le", "sample_rate": 8000}

async def enroll_from_stream():
    async with AsyncClient(url, key) as client:
        await client.put_group(group, classifiers=[])
        async for _ in client.stream_enrolment(group, "alto", [open(file, "rb").read()], **options):
            pass

asyncio.run(enroll_from_stream())
with Client(url, key) as client:
    client.wait_until_trained(group)
    *_, result = client.stream(group, [open(file, "rb").read()], **options)
    print(result["ended_by"], result["candidates"][0]["speaker"])
"""


@pytest.fixture(scope="module")
def sqlite_service(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("service"), None) as deployment:
        yield deployment


@pytest.mark.parametrize(("python_version", "origin"), [("3.14", "git"), ("3.15", "directory")])
def test_the_client_installs_and_runs_alone(python_version, origin, tmp_path, project, uv, sqlite_service):
    if subprocess.run([*uv, "python", "find", "--no-project", python_version], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"Python {python_version} is absent")
    environment = tmp_path / "environment"
    requirement = f"{get_git_url()}#subdirectory=client" if origin == "git" else ROOT / "client"
    run_command(*uv, "venv", "--no-project", "--python", python_version, environment)
    run_command(*uv, "pip", "install", "--python", environment, "--reinstall-package", "earmark-client", requirement)
    assert list_top_level_names(environment, "earmark-client") == {"earmark_client"}
    (audio_path := tmp_path / "alto.raw").write_bytes(decode_to_pcm(ALTO[:2]))
    arguments = [sqlite_service.url, sqlite_service.key, origin, audio_path]
    assert run_command(environment / "bin/python", "-c", CLIENT_SCRIPT, *arguments, **project) == "end alto\n"


def test_the_client_has_the_version_and_the_lower_bounds_of_the_server():
    server, client = (
        tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, ROOT / "client")
    )
    assert client["version"] == server["version"]
    assert [Requirement(each).name for each in client["dependencies"]] == ["httpx", "tenacity", "websockets"]
    assert set(client["dependencies"]) <= set(server["dependencies"])


def test_the_lock_file_pins_every_dependency_and_names_no_source():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = [Requirement(line) for line in (ROOT / "requirements.lock").read_text().splitlines()]
    assert not any(each.url or each.extras or each.name.startswith("nvidia") for each in locked)
    pins = {each.name: str(each.specifier).removeprefix("==") for each in locked}
    for declared in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pins[canonicalize_name(declared.name)] in declared.specifier


def test_a_plain_install_has_everything_that_the_source_imports():
    """The development packages here would mask a missing dependency."""
    pending = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    installed = {"earmark"}
    while pending:
        if (name := canonicalize_name(pending.pop().name)) not in installed:
            installed.add(name)
            requirements = map(Requirement, metadata.requires(name) or [])
            pending += [each for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    paths = [path for root in SOURCE_ROOTS for path in (ROOT / root).rglob("*.py")]
    sources = [path.read_text("utf-8") for path in paths if "earmark_recipe" not in path.parts]  # the `train` extra
    imported = set(re.findall(r"^\s*(?:from (?=\S+ import)|import )(\w+)", "\n".join(sources), re.MULTILINE))
    providers = metadata.packages_distributions()
    assert {"numpy", "av"} <= imported & providers.keys()
    for module in imported & providers.keys():
        assert installed & set(map(canonicalize_name, providers[module])), module
