"""The OpenAPI document: what client generators need of it, and whether real messages conform to it.

openapi-python-client is not a development dependency, because it needs older releases of httpx and Typer.
"""

import json
import re

import jsonschema_rs
import pytest

from earmark.base.errors import ErrorCode
from earmark_client import END, Client
from tests.client.audio import ALTO, PCM_OPTIONS, decode_to_pcm

GENERATOR_MEDIA_TYPES = {"application/json", "application/problem+json", "application/octet-stream", "text/plain"}


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def build_reference(name):
    return {"$ref": f"#/components/schemas/{name}"}


def build_validator(document, schema):
    return jsonschema_rs.Draft202012Validator(schema | {"components": document["components"]}, validate_formats=True)


def list_operations(document):
    return [operation for operations in document["paths"].values() for operation in operations.values()]


def test_every_error_response_refers_to_problem_details(document):
    expected = {"application/problem+json": {"schema": build_reference("ProblemDetails")}}
    for operation in list_operations(document):
        errors = {status: each["content"] for status, each in operation["responses"].items() if status >= "4"}
        assert errors == {"4XX": expected, "503": expected}


def test_every_error_schema_refers_to_the_catalog_of_codes(document):
    schemas = document["components"]["schemas"]
    assert schemas["ErrorCode"]["enum"] == list(ErrorCode)
    for name in ("ProblemDetails", "FileError", "JobError", "ErrorMessage"):
        assert schemas[name]["properties"]["code"]["$ref"] == build_reference("ErrorCode")["$ref"]


def test_every_schema_is_defined_once_and_used(document):
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"\$ref": "(.*?)"', json.dumps(document))) == {
        build_reference(name)["$ref"] for name in schemas
    }
    titles = [schema["title"] for schema in schemas.values()]  # a generator's class names
    assert len(titles) == len(set(titles))


def test_every_response_has_a_media_type_that_generators_support(document):
    for operation in list_operations(document):
        for status, response in operation["responses"].items():
            assert status == "204" or response["content"].keys() & GENERATOR_MEDIA_TYPES, operation["operationId"]


def test_operations_declare_their_bearer_token(document):
    assert document["components"]["securitySchemes"].keys() == {"key", "panel_token"}
    security = [document["paths"][path]["get"]["security"] for path in ("/v1/key", "/panel/call", "/healthz")]
    assert security == [[{"key": []}], [{"panel_token": []}], []]


def test_an_error_response_conforms(document, http):
    validator = build_validator(document, build_reference("ProblemDetails"))
    body = http.get("/v1/groups/absent").json()
    validator.validate(body)
    assert not validator.is_valid(body | {"code": "unlisted"})


def test_websocket_messages_and_webhooks_conform(document, service, group, webhook_server):
    channel = document["x-websockets"]["/v1/groups/{group}/stream"]
    client_validator = build_validator(document, channel["clientMessage"])
    client_validator.validate(json.loads(END))
    client_validator.validate({"event": "start", "token": "token"})
    assert not client_validator.is_valid({"event": "start"})

    frames = [decode_to_pcm(ALTO[:2])]
    with Client(service.url, service.key) as client:
        messages = list(client.stream_enrolment(group.name, "alto", frames, **PCM_OPTIONS))
        client.wait_until_trained(group.name)
        client.set_webhook(group.name, f"http://127.0.0.1:{webhook_server.server_port}")
        messages += client.stream(group.name, frames, **PCM_OPTIONS)
    assert {message["event"] for message in messages} == {"enrolment", "answer"}
    server_validator = build_validator(document, channel["serverMessage"])
    for message in messages:
        server_validator.validate(message)
    assert not server_validator.is_valid({"event": "answer"})

    pending_types = {"call.updated", "call.ended"}
    assert set(document["webhooks"]) == pending_types | {"case.opened", "case.updated"}
    while pending_types:
        payload, headers = webhook_server.deliveries.get(timeout=60)
        body = json.loads(payload)
        operation = document["webhooks"][body["type"]]["post"]
        build_validator(document, operation["requestBody"]["content"][headers["Content-Type"]]["schema"]).validate(body)
        assert all(parameter["name"] in headers for parameter in operation["parameters"])
        pending_types.discard(body["type"])
    group.delete("/webhook").raise_for_status()
