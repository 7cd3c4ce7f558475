import re

import httpx
import pytest


def test_every_v1_route_requires_key(http, service, problem):
    paths = http.get("/openapi.json").json()["paths"]
    operations = [(method, path) for path, methods in paths.items() if path.startswith("/v1") for method in methods]
    assert len(operations) > 15
    with httpx.Client(base_url=service.url, trust_env=False) as anonymous:
        for method, path in operations:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {service.key}"}):
                response = anonymous.request(method, re.sub(r"\{\w+\}", "x", path), headers=headers)
                assert problem(response) == (401, "unauthorized")
        assert anonymous.get("/healthz").status_code == anonymous.get("/readyz").status_code == 200


def test_docs_load_no_external_resources(http):
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(links) >= 2
    for link in links:
        assert link.startswith("/")
        assert http.get(link).status_code == 200


def test_framework_errors_are_problem_details(http, problem):
    assert problem(http.get("/v1/nothing")) == (404, "not_found")
    assert problem(http.post("/v1/groups")) == (405, "method_not_allowed")
    response = http.put("/v1/groups/x", content="{", headers={"Content-Type": "application/json"})
    assert problem(response) == (422, "invalid_request")


@pytest.mark.parametrize("params", [{"false_match_rates": 0.001}, {"false_match_rate": 0}, {"top_k": 1001}])
def test_invalid_query_parameters_are_rejected(group, voices, problem, params):
    assert problem(group.post("/identify", voices["alto"][0], **params)) == (422, "invalid_request")


def test_extra_file_is_rejected(group, voices, problem):
    assert problem(group.post("/identify", *voices["alto"][:2])) == (422, "invalid_request")


def test_log_contains_no_names_or_keys(group, service, voices):
    group.enroll_speaker("Zebedee", voices["alto"][0], wait=True)
    group.verify_speaker("Zebedee", voices["alto"][1])
    log = service.log_path.read_text()
    assert "train_group began" in log
    assert "Zebedee" not in log
    assert service.key not in log
