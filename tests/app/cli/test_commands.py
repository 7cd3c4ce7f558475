"""End-to-end tests of the commands, against a running service."""

import csv
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import wave

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.cli.exit_codes import ExitCode
from earmark.enrollment.enroll import MAX_HELD_RECORDINGS
from earmark_client import Client, ServiceError
from tests.harness.deployment import Deployment

EARMARK_COMMAND = [sys.executable, "-P", "-m", "earmark"]  # with -P, sys.path is that of the console script
ALTO_CALL = VOICES_DIRECTORY / "calls/synthetic-alto/1.opus"
IMPOSTOR_CALL = VOICES_DIRECTORY / "calls/unknown/1.opus"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("cli"), None) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def client(deployment):
    with Client(deployment.url, deployment.key) as client:
        yield client


@pytest.fixture
def environment(deployment, tmp_path):
    (tmp_path / "tmp").mkdir()
    overrides = {
        "EARMARK_URL": deployment.url,
        "EARMARK_DATA_DIR": str(tmp_path / "data"),
        "TMPDIR": str(tmp_path / "tmp"),
    }
    return deployment.environment | overrides | {"EARMARK_GROUP": "", "COLUMNS": "200"}


@pytest.fixture
def run_command(environment, tmp_path):
    def run_and_check(*arguments, expected_code=ExitCode.OK, **settings):
        overrides = {f"EARMARK_{name}": value for name, value in settings.items()}
        command = [*EARMARK_COMMAND, *map(str, arguments)]
        process = subprocess.run(
            command, env=environment | overrides, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert process.returncode == expected_code, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_and_check


@pytest.fixture(scope="module")
def enrolled_default_group(client):
    client.put_group("default", classifiers=[])
    for directory in (VOICES_DIRECTORY / "enrol").iterdir():
        client.enrol("default", directory.name, sorted(directory.iterdir()))
    client.wait_until_trained("default")


def read_pcm(file):
    waveform = decode_audio(file.read_bytes())
    return (np.clip(waveform.samples, -1, 1) * 32767).astype("<i2"), waveform.rate_hz


def test_cli_and_client_import_no_heavy_modules():
    script = "import sys, earmark.cli.main, earmark_client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "sqlalchemy", "fastapi"} & set(modules)


def test_directory_enrollment_skips_invalid_files_and_is_idempotent(run_command, client, tmp_path):
    special_name = "[bold]Zoë :smile: #1?"
    shutil.copytree(VOICES_DIRECTORY / "enrol/synthetic-alto", tmp_path / "people" / special_name)
    (tmp_path / "people" / special_name / ".DS_Store").write_bytes(b"metadata")
    (tmp_path / "people" / special_name / "2[red].wav").write_bytes(b"not audio")
    (tmp_path / "people/An empty one").mkdir()
    shutil.copytree(VOICES_DIRECTORY / "calls/unknown", tmp_path / "people/\x1b[2Jcontrol")
    client.put_group("directory", classifiers=[])

    output = run_command("enroll", "people", "-g", "directory", expected_code=ExitCode.FAILED).stdout
    assert f"{special_name}/2[red].wav was refused" in output
    assert "An empty one: No recordings" in output
    assert "Enrolled 1 of 3 speakers" in output
    assert "\x1b" not in output
    initial_state = client.group("directory")
    assert initial_state["trained_revision"] == initial_state["revision"]

    rerun = json.loads(
        run_command("enroll", "people", "-g", "directory", "--json", expected_code=ExitCode.FAILED).stdout
    )
    assert [item["duplicate"] for item in rerun["speakers"][-1]["recordings"].values()] == [True] * 4
    assert client.group("directory") == initial_state


def test_archive_dry_run_reports_each_row_and_stores_nothing(run_command, client, tmp_path):
    first_file, second_file, *_ = sorted((VOICES_DIRECTORY / "enrol/synthetic-alto").iterdir())
    rows = [
        "Customer;Path;Consent",
        f"=ana;{first_file};a",
        f";{first_file}",
        "=ana;absent.wav",
        f"=ana;{second_file};b",
    ]
    (tmp_path / "calls.csv").write_text("\n".join(rows))
    command = ["enroll", "calls.csv", "-g", "archive", "--archive", "--dry-run", "--report", "report.csv"]
    command += ["--column", "speaker=Customer", "--column", "file=Path", "--journal", "journal"]
    assert "would enroll 1 of 1" in run_command(*command, expected_code=ExitCode.FAILED).stdout
    report = csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines())
    assert [(row["line"], row["speaker"], row["status"]) for row in report] == [
        ("2", "'=ana", "enrolled"),
        ("3", "", "refused"),
        ("4", "'=ana", "refused"),
        ("5", "'=ana", "enrolled"),
    ]
    assert "archive" not in [group["name"] for group in client.groups()]
    assert not (tmp_path / "journal").read_text()


def test_manifest_enrollment_reports_invalid_rows_and_resumes_from_checkpoint(run_command, client, tmp_path):
    first_file, second_file, third_file, _ = sorted((VOICES_DIRECTORY / "enrol/synthetic-alto").iterdir())
    rows = [
        "speaker,file,reference,consent,expires_at",
        f"ana,{first_file},call-1,form-7,2099-01-31",
        f"ana,{second_file},call-2,form-7,2099-01-31",
        "ana,late.opus,call-3,form-7,2099-01-31",
        f"ben,{first_file},,,31/01/2099",
        f",{first_file}",
        f"Smith, Cat,{first_file},,,2099-01-31",
        f"opted-out,{first_file}",
    ]
    (tmp_path / "people.csv").write_text("\n".join(rows))
    client.put_group("manifest", classifiers=[])
    client.enrol("manifest", "opted-out", [first_file])
    client.erase_speaker("manifest", "opted-out", opt_out=True)
    command = ["enroll", "people.csv", "-g", "manifest", "--no-wait", "--journal", "journal"]

    output = run_command(*command, expected_code=ExitCode.FAILED).stdout
    assert sorted(re.findall(r"[Ll]ine (\d)", output)) == list("45678")
    ana = client.speaker("manifest", "ana")
    assert [item["reference"] for item in ana["recordings"]] == ["call-1", "call-2"]
    assert (ana["consent"], ana["expires_at"][:10]) == ("form-7", "2099-01-31")

    shutil.copy(third_file, tmp_path / "late.opus")
    rerun = json.loads(run_command(*command, "--json", expected_code=ExitCode.FAILED).stdout)["speakers"][0]
    assert (rerun["skipped"], list(rerun["recordings"])) == (2, ["Line 4: late.opus"])
    assert [item["speaker"] for item in client.speakers("manifest")] == ["ana"]
    client.delete_group("manifest")


def test_speaker_errors_do_not_abort_bulk_enrollment(run_command, client, deployment, tmp_path):
    alto_file = VOICES_DIRECTORY / "enrol/synthetic-alto/1.opus"
    baritone_file = VOICES_DIRECTORY / "enrol/synthetic-baritone/1.opus"
    key = client.create_key({"name": "bulk", "scopes": ["enrol"], "groups": ["bulk"]})["key"]
    client.put_group("bulk", classifiers=[])
    client.enrol("bulk", "permanent", [alto_file])
    # Without a usable recording to compare with, every upload by a non-admin key is held.
    [recording] = client.enrol("bulk", "held", [alto_file])["recordings"]
    client.erase_recording("bulk", "held", recording["id"])
    samples, rate_hz = read_pcm(ALTO_CALL)
    clips = [samples[offset : offset + rate_hz].tobytes() for offset in range(MAX_HELD_RECORDINGS)]
    with Client(deployment.url, key) as scoped_client:
        scoped_client.enrol("bulk", "held", clips, encoding="s16le", sample_rate=rate_hz)
    rows = [
        "speaker,file,expires_at,leave_out",
        f"held,{alto_file}",
        f"permanent,{alto_file},2099-01-31",
        f"expired,{alto_file},2001-01-31",
        f"unknown-agent,{alto_file},,absent",
        f"forbidden-agent,{alto_file},,other-group/agent",
        f"valid,{baritone_file}",
    ]
    (tmp_path / "people.csv").write_text("\n".join(rows))
    command = ["enroll", "people.csv", "--jobs", 1, "--no-wait", "--key", key]

    output = run_command(*command, "-g", "bulk", expected_code=ExitCode.FAILED).stdout
    assert re.findall(r"^(\S+): .*\(line \d\)$", output, re.MULTILINE) == [row.split(",")[0] for row in rows[1:-1]]
    assert re.search(r"^held: .*held recordings", output, re.MULTILINE)
    assert "Enrolled 1 of 6 speakers" in output
    client.delete_group("bulk")

    # A key without access to the group fails for every speaker, so it aborts the command.
    assert not run_command(*command, "-g", "other-group", expected_code=ExitCode.UNAVAILABLE).stdout


def test_enrollment_splits_files_across_requests(run_command, client, tmp_path):
    samples, rate_hz = read_pcm(ALTO_CALL)
    for number in range(101):
        with wave.open(str(tmp_path / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, rate_hz, 0, "NONE", ""))
            file.writeframes(samples[number : number + rate_hz].tobytes())
    process = run_command("enroll", "-s", "ana", *tmp_path.glob("*.wav"), "-g", "many", "--no-wait", "--json")
    client.delete_group("many")
    assert len({item["id"] for item in json.loads(process.stdout)["speakers"][0]["recordings"].values()}) == 101


def test_identify_and_verify_report_each_file(run_command, enrolled_default_group, tmp_path):
    assert "match: synthetic-alto" in run_command("identify", ALTO_CALL).stdout
    run_command("verify", "synthetic-alto", ALTO_CALL)
    run_command("verify", "synthetic-baritone", ALTO_CALL, expected_code=ExitCode.NO_MATCH)
    output = run_command("identify", ALTO_CALL, IMPOSTOR_CALL, expected_code=ExitCode.NO_MATCH).stdout
    assert output.count("quality: ") == 1

    samples, rate_hz = read_pcm(ALTO_CALL)
    samples.tofile(tmp_path / "raw")
    lines = run_command(
        "identify", "raw", ALTO_CALL, "--json", "--top-k", 2, "--rate", 0.05, expected_code=ExitCode.FAILED
    ).stdout
    error_report, result = map(json.loads, lines.splitlines())
    assert error_report["error"]["code"] == "unreadable_audio"
    assert (len(result["candidates"]), result["false_match_rate"]) == (2, 0.05)
    assert (
        "match: synthetic-alto"
        in run_command("identify", "raw", "--encoding", "s16le", "--sample-rate", rate_hz).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "settings", "exit_code", "message"),
    [
        (["identify", "absent.wav"], {}, ExitCode.USAGE, "does not exist"),
        (["identify", ALTO_CALL], {"API_KEY": "wrong"}, ExitCode.UNAVAILABLE, "EARMARK_API_KEY"),
        (["identify", ALTO_CALL], {"URL": "localhost:8000"}, ExitCode.USAGE, "not a URL"),
        (["identify", ALTO_CALL, "-g", "absent"], {}, ExitCode.FAILED, "no group"),
        (["enroll", VOICES_DIRECTORY / "enrol", "--encoding", "morse"], {}, ExitCode.USAGE, "mulaw"),
        (["enroll", ALTO_CALL], {}, ExitCode.USAGE, "--speaker"),
        (["evaluate", VOICES_DIRECTORY, "--plot", "absent/det.png"], {}, ExitCode.USAGE, "--plot"),
        (["migrate"], {"DATABASE_URL": "postgresql://me:secret"}, ExitCode.UNAVAILABLE, "EARMARK_DATABASE_URL"),
        (["models", "pull"], {"EMBEDDING_MODEL": "absent.onnx"}, ExitCode.UNAVAILABLE, "neither a file"),
    ],
)
def test_invalid_input_gives_exit_code_and_message(run_command, arguments, settings, exit_code, message):
    output = run_command(*arguments, expected_code=exit_code, **settings).stderr
    assert message in output
    assert "secret" not in output


def test_unreachable_service_gives_hint(run_command):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        process = run_command("enroll", VOICES_DIRECTORY / "enrol", URL=url, expected_code=ExitCode.UNAVAILABLE)
    assert "earmark serve" in process.stderr


def test_port_conflict_fails_before_generating_admin_key(run_command, deployment, tmp_path):
    output = run_command("serve", "--port", deployment.port, API_KEY="", expected_code=ExitCode.UNAVAILABLE).stderr
    assert "in use" in output
    assert not (tmp_path / "data").exists()


def test_evaluate_measures_plots_and_removes_its_group(run_command, client, deployment, tmp_path):
    initial_state = client.groups()
    report = json.loads(run_command("evaluate", VOICES_DIRECTORY, "--url", deployment.url, "--json").stdout)
    metrics = report["conditions"]["calls"]
    assert (metrics["accuracy"]["count"], metrics["accuracy"]["total"], metrics["admitted"]["total"]) == (6, 6, 2)
    assert (tmp_path / report["plot"]).read_bytes().startswith(b"\x89PNG")
    assert [group["name"] for group in client.groups()] == [group["name"] for group in initial_state]


def test_demo_ignores_packages_in_working_directory(run_command, tmp_path):
    for package in ("app", "core", "migrations", "earmark"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(f"raise RuntimeError('imported the local {package}/')")
    report = json.loads(run_command("demo", "--json").stdout)
    assert report["right"] == len(report["calls"]) == 8


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_temporary_service_exits_with_its_command(environment, tmp_path, signal_number):
    def restore_sigint():  # a shell's background jobs inherit SIG_IGN for SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = subprocess.Popen(
        [*EARMARK_COMMAND, "demo"], env=environment, start_new_session=True, preexec_fn=restore_sigint
    )
    try:
        while not any("listening" in log.read_text() for log in tmp_path.glob("tmp/*/service.log")):
            assert command.poll() is None
            time.sleep(0.05)
    finally:
        command.send_signal(signal_number)
    assert command.wait(60) == 128 + signal_number
    with pytest.raises(ProcessLookupError):
        os.killpg(command.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("tmp/earmark-*"))
    assert any((tmp_path / "data/models").iterdir())


@pytest.mark.parametrize("name", ["...", "a b?#%2F", "名前"])
def test_the_client_quotes_names(client, name):
    assert client.put_group(name)["name"] == name
    client.delete_group(name)
    with pytest.raises(ServiceError) as caught:
        client.group(name)
    assert (caught.value.status, caught.value.code) == (404, "group_not_found")


def test_name_cannot_address_another_resource(client, enrolled_default_group):
    with pytest.raises(ServiceError, match="slash"):
        client.delete_group("default/speakers/synthetic-alto")
    with pytest.raises(ServiceError, match="a name cannot be"):
        client.erase_speaker("default", "..")
    assert client.group("default")["speakers"] == 3
