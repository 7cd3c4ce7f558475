"""Unknown and repeated query parameters, on every documented operation."""

import re

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def list_operations(http):
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            if path.startswith("/v1"):
                parameters = [parameter for parameter in operation.get("parameters", []) if parameter["in"] == "query"]
                yield method, re.sub(r"\{\w+\}", "absent", path), parameters


def test_every_operation_rejects_an_unknown_parameter_and_lists_its_own(http, problem):
    for method, url, parameters in list_operations(http):
        response = http.request(method, url, params={"no_such_parameter": "2030-01-01"})
        assert problem(response) == (422, "invalid_request"), url
        accepted_names = ", ".join(sorted(parameter["name"] for parameter in parameters)) or "none"
        assert response.json()["detail"].endswith(f"accepts: {accepted_names}."), url


def test_only_array_parameters_may_be_repeated(http):
    outcomes = {}
    for method, url, parameters in list_operations(http):
        for parameter in parameters:
            response = http.request(method, url, params={parameter["name"]: ["a", "b"]})
            outcomes[parameter["name"]] = is_rejected = "Expected one value, but got 2" in response.text
            assert is_rejected == ("'array'" not in str(parameter["schema"])), (url, parameter)
    assert (outcomes["leave_out"], outcomes["classifiers"]) == (True, False)


def test_websocket_handshake_rejects_a_repeated_parameter(service):
    with pytest.raises(InvalidStatus, match="422"):
        connect(f"ws://127.0.0.1:{service.port}/v1/calls/stream?encoding=mulaw&encoding=alaw", proxy=None)


def test_probes_and_the_console_accept_any_query(http):
    assert [http.get(path, params={"cache": 1}).status_code for path in ("/healthz", "/")] == [200, 200]
