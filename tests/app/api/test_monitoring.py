"""Tests of one service with two API processes and `queue_limit=2`. The last test stops it."""

import asyncio
import json
import re
import resource
import socket
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from earmark.base.logs import format_redacted_exception
from tests.harness.deployment import Deployment
from tests.harness.fleet import wait_until
from tests.harness.load import generate_load, serialize_request

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy"
SPEAKER = "Zuleika"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    settings = {"PROCESSES": "2", "CORES": "2", "QUEUE_LIMIT": "2"}
    with Deployment(tmp_path_factory.mktemp("monitoring"), None, settings) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def group(deployment, new_group, voices):
    with deployment.create_http_client() as http:
        http.headers["Connection"] = "close"  # so that requests reach both processes
        group = new_group(http)
        group.enroll_speaker(SPEAKER, voices["alto"][0], wait=True)
        group.identify_speaker(voices["alto"][1])
        yield group


def scrape_metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def sum_metric(http, name, **labels):
    return sum(
        item.value for item in scrape_metrics(http) if item.name == name and item.labels.items() >= labels.items()
    )


def get_child_processes(deployment):
    return set(psutil.Process(deployment.processes["serve"].pid).children())


def test_dashboard_and_alerts_reference_existing_metrics(group):
    labels = {item.name: set(item.labels) for item in scrape_metrics(group.http)}
    for path in (DEPLOY_DIRECTORY / "dashboard.json", DEPLOY_DIRECTORY / "alerts.yml"):
        assert (references := re.findall(r"\b(earmark_\w+)(?:\{(\w+)=)?", path.read_text()))
        assert [
            (name, label) for name, label in references if name not in labels or label not in {"", *labels[name]}
        ] == []


def test_batch_returns_and_counts_result_per_file(group, voices, problem):
    before = sum_metric(group.http, "earmark_decisions_total", call="identify")
    results = group.post("/identify-batch", voices["alto"][1], b"not audio", voices["mezzo"][1]).json()["results"]
    assert [item["file"] for item in results] == ["2.opus", "upload", "2.opus"]
    assert (results[1]["answer"], results[1]["error"]["code"]) == (None, "unreadable_audio")
    assert results[2]["answer"]["candidates"] == group.identify_speaker(voices["mezzo"][1])["candidates"]
    assert sum_metric(group.http, "earmark_decisions_total", call="identify") == before + 3
    stages = {item.labels["stage"] for item in scrape_metrics(group.http) if item.name == "earmark_stage_seconds_count"}
    assert stages >= {"queue", "decode", "detect", "models", "features", "search"}
    response = group.http.post("/v1/groups/absent/identify-batch", files={"audio": voices["alto"][1].read_bytes()})
    assert problem(response) == (404, "group_not_found")


def test_status_reports_engine_workers_and_latency(group):
    wait_until(lambda: group.get() and "get_group" in group.http.get("/v1/status").json()["latency"])
    status = group.http.get("/v1/status").json()
    assert (status["engine"], status["speakers"], status["processes"], status["queue"]["limit"]) == ("builtin", 1, 2, 2)
    assert [worker["alive"] for worker in status["workers"]] == [True]
    assert status["training"]["lag_seconds"] == 0


def test_overload_is_rejected_while_health_checks_succeed(group, deployment, voices):
    with deployment.create_http_client() as http:
        identify_request = serialize_request(http, f"{group.url}/identify", voices["alto"][1].read_bytes())
        readiness_request = serialize_request(http, "/readyz")

    async def generate_overload():
        return await asyncio.gather(
            generate_load(deployment.port, [identify_request], 40, 1),
            generate_load(deployment.port, [readiness_request], 1, 1, 0.1),
        )

    identify_stats, readiness_stats = asyncio.run(generate_overload())
    assert identify_stats.n_rejected
    assert (identify_stats.errors, readiness_stats.errors, readiness_stats.n_rejected) == ({}, {}, 0)
    # The counter is summed over both processes.
    assert sum_metric(group.http, "earmark_overload_refusals_total") == identify_stats.n_rejected
    assert sum_metric(group.http, "earmark_queue_depth") == 0


def test_logs_are_json_with_request_ids_and_no_names_or_keys(group, deployment):
    path = f"{group.url}/speakers/{SPEAKER}"
    assert group.http.get(path, headers={"X-Request-ID": "call-1"}).headers["x-request-id"] == "call-1"
    generated_id = group.http.get(f"{path}/nowhere", headers={"X-Request-ID": 'a "b"'}).headers["x-request-id"]
    wait_until(lambda: generated_id in deployment.log_path.read_text())
    log_records = {
        line.get("request_id"): line for line in map(json.loads, deployment.log_path.read_text().splitlines())
    }
    assert (log_records["call-1"]["route"], log_records["call-1"]["status"], log_records[generated_id]["status"]) == (
        "get_speaker",
        200,
        404,
    )
    for text in (deployment.log_path.read_text(), group.http.get("/metrics").text):
        assert not any(secret in text for secret in (SPEAKER, group.name, deployment.key))


def test_logged_exception_omits_values():
    with pytest.raises(OSError, match="disk") as exc_info:
        raise OSError("the disk is full") from KeyError(SPEAKER)
    text = format_redacted_exception(exc_info.value)
    assert all(part in text for part in ("KeyError", "test_monitoring.py", "the disk is full"))
    assert "Zuleika" not in text


def test_full_disk_rejects_enrollment_and_decisions_without_data_loss(group, deployment, voices, problem):
    def limit_file_size(size):
        for child in get_child_processes(deployment):
            child.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_file_size(0)
    try:
        assert problem(group.post("/speakers/ben/recordings", voices["mezzo"][0])) == (503, "database_unavailable")
        assert problem(group.post("/identify", voices["alto"][1])) == (503, "database_unavailable")
    finally:
        limit_file_size(resource.RLIM_INFINITY)
    result = group.identify_speaker(voices["alto"][1])
    assert result["candidates"][0]["speaker"] == SPEAKER
    assert group.get(f"/answers/{result['id']}")["decision"] == result["decision"]
    assert group.get()["speakers"] == 1
    assert group.enroll_speaker("ben", voices["mezzo"][0], wait=True)["trained"]


def test_killed_child_processes_are_restarted(group, deployment, voices):
    for child in (before := get_child_processes(deployment)):
        child.kill()
    wait_until(lambda: len(get_child_processes(deployment) - before) == 3)
    assert group.enroll_speaker("cat", voices["baritone"][0], wait=True)["trained"]


def test_no_child_process_outlives_killed_service(group, deployment):
    orphans = get_child_processes(deployment)
    deployment.kill_processes()
    wait_until(lambda: not any(item.is_running() and item.status() != psutil.STATUS_ZOMBIE for item in orphans))
    deployment.start_server()
    assert group.get()["speakers"]


def test_in_flight_request_completes_before_shutdown(group, deployment, voices):
    request = serialize_request(group.http, f"{group.url}/identify", voices["alto"][1].read_bytes())
    head, _, body = request.partition(b"\r\n\r\n")
    with socket.create_connection(("127.0.0.1", deployment.port), 60) as connection:
        connection.sendall(head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert b" 100 " in connection.recv(1000)
        (server := deployment.processes["serve"]).terminate()
        wait_until(lambda: "Shutting down" in deployment.log_path.read_text())
        connection.sendall(body)
        assert b" 200 " in connection.recv(1000)
    server.wait(60)
