"""The released HTTP API, command line, metrics, settings and stored parameter names remain valid."""

import pytest

from tests.compatibility.comparison import OpenApiComparison, find_differences
from tests.compatibility.interfaces import load_snapshot, read_command_interfaces, read_methods, read_metrics

IDENTIFY = ("paths", "/v1/groups/{group}/identify", "post")
SCHEMAS = ("components", "schemas")
SETTINGS = (*SCHEMAS, "GroupSettings")
DELETE = object()


@pytest.fixture
def client(get_released_service):
    deployment, _, _ = get_released_service("sqlite", "sqlite")
    with deployment.create_http_client() as client:
        yield client


@pytest.fixture(scope="module")
def command_interfaces():
    interfaces = read_command_interfaces()
    for command, expected in load_snapshot("cli").items():
        if actual := interfaces["cli"].get(command):
            actual["options"] = {
                remove_added_choices(option, expected["options"]): attributes
                for option, attributes in actual["options"].items()
            }
    return interfaces


def remove_added_choices(option, released_options):
    """Return the released signature that `option` extends with further choices, or else `option`."""
    for released_option in released_options:
        if "|" in released_option and option.startswith(released_option.rstrip("]>") + "|"):
            return released_option
    return option


def find_breaking_changes(document):
    return list(OpenApiComparison(load_snapshot("openapi"), document).find_breaking_changes())


def mutate_document(path, value):
    """Return the released document with `value` at `path`. A final key of None appends to a list."""
    document = node = load_snapshot("openapi")
    for key in path[:-1]:
        node = node[key]
    if value is DELETE:
        del node[path[-1]]
    elif path[-1] is None:
        node.append(value)
    else:
        node[path[-1]] = value
    return document


def test_openapi_document_has_no_breaking_change(client):
    assert find_breaking_changes(client.get("/openapi.json").json()) == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (IDENTIFY, DELETE),
        ((*IDENTIFY, "operationId"), "identify_speaker"),
        ((*IDENTIFY, "parameters", 1), DELETE),
        ((*IDENTIFY, "parameters", 1, "in"), "header"),
        ((*IDENTIFY, "parameters", 1, "required"), True),
        ((*IDENTIFY, "parameters", None), {"name": "tenant", "in": "query", "required": True}),
        ((*IDENTIFY, "responses", "200"), DELETE),
        (
            (*IDENTIFY, "responses", "4XX", "content", "application/problem+json", "schema", "properties", "title"),
            DELETE,
        ),
        ((*SCHEMAS, "Answer"), DELETE),
        ((*SCHEMAS, "Answer", "required", 0), DELETE),
        ((*SCHEMAS, "Candidate", "properties", "score", "type"), "string"),
        ((*SETTINGS, "required"), ["engine"]),
        ((*SETTINGS, "properties", "mode", "enum"), ["passphrase"]),
        ((*SETTINGS, "properties", "engine", "enum"), ["auto"]),
        ((*SETTINGS, "properties", "replay_days", "default"), 30),
        ((*SETTINGS, "properties", "replay_days", "maximum"), 365),
    ],
)
def test_comparison_detects_a_breaking_change(path, value):
    assert find_breaking_changes(mutate_document(path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((*IDENTIFY, "description"), "Reworded."),
        (("paths", "/v1/new"), {"get": {"operationId": "get_new", "responses": {}}}),
        ((*IDENTIFY, "parameters", None), {"name": "tenant", "in": "query", "required": False}),
        ((*SCHEMAS, "Answer", "properties", "tenant"), {"type": "string"}),
        ((*SCHEMAS, "Answer", "required", None), "replay"),
        ((*SETTINGS, "properties", "mode", "enum", None), "digits"),
    ],
)
def test_comparison_allows_a_compatible_change(path, value):
    assert find_breaking_changes(mutate_document(path, value)) == []


def test_comparison_allows_problem_details_as_a_reference_with_an_enum():
    document = load_snapshot("openapi")
    response = document["paths"]["/v1/groups"]["get"]["responses"]["4XX"]["content"]["application/problem+json"]
    schemas = document["components"]["schemas"]
    schemas["ProblemDetails"], response["schema"] = response["schema"], {"$ref": "#/components/schemas/ProblemDetails"}
    schemas["ProblemDetails"]["properties"]["code"] = {"$ref": "#/components/schemas/ErrorCode"}
    schemas["ErrorCode"] = {"type": "string", "enum": ["group_not_found"]}
    assert find_breaking_changes(document) == []


def test_metrics_keep_their_names_types_and_labels(client):
    assert list(find_differences(load_snapshot("metrics"), read_metrics(client, load_snapshot("openapi")))) == []


def test_methods_keep_their_parameters_and_defaults(client):
    assert list(find_differences(load_snapshot("methods"), read_methods(client))) == []


@pytest.mark.parametrize("name", ["cli", "settings"])
def test_commands_and_settings_keep_their_names_and_defaults(command_interfaces, name):
    assert list(find_differences(load_snapshot(name), command_interfaces[name])) == []


def test_no_command_has_a_new_required_option(command_interfaces):
    for command, expected in load_snapshot("cli").items():
        for option, attributes in command_interfaces["cli"][command]["options"].items():
            assert option in expected["options"] or "required" not in attributes, (command, option)


def test_builtin_weights_keep_the_format_that_the_released_trainer_writes(command_interfaces):
    """Every service here loads the shipped file, so a user's file with the same tensors loads too."""
    assert command_interfaces["weights"] == load_snapshot("weights")
