"""The client's TypedDicts against the service's OpenAPI document."""

import copy
from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import earmark_client
from earmark.schemas.streaming import StreamQuery

SCHEMAS_BY_RESULT_TYPE = {
    "Answer": "Answer",
    "ArchivedCall": "ArchivedCall",
    "ArchiveEnrollment": "ArchiveEnrollment",
    "BatchResult": "FileResult",
    "Call": "CallState",
    "Candidate": "Candidate",
    "Case": "Case",
    "CaseSummary": "CaseSummary",
    "Comparison": "Comparison",
    "Diarisation": "Diarisation",
    "Enrolled": "Enrolled",
    "Error": "FileError",
    "Group": "GroupState",
    "HeldRecording": "HeldRecording",
    "ListedVoice": "ListedVoice",
    "LiveAnswer": "LiveResult",
    "LiveEnrolment": "LiveEnrollment",
    "LiveError": "ErrorMessage",
    "Quality": "Quality",
    "Readiness": "Ready",
    "Record": "Record",
    "RecordCounts": "RecordCounts",
    "RecordSummary": "RecordSummary",
    "Recording": "EnrolledRecording",
    "Registered": "Registered",
    "Segment": "Segment",
    "Speaker": "SpeakerState",
    "SpeakerSummary": "SpeakerSummary",
    "StoredRecording": "RecordingState",
    "Voice": "Participant",
    "VoiceMatch": "VoiceMatch",
    "Voiceprint": "Voiceprint",
    "VoiceSearchResult": "VoiceSearchResult",
    "Watched": "Watched",
}
# Each type's schema or operation, and the parameters that it omits on purpose.
SOURCES_BY_OPTIONS_TYPE = [
    ("ArchiveOptions", "enroll_from_archive", set()),
    ("AudioOptions", "compare", {"false_match_rate"}),
    ("CallOptions", "identify", set()),
    ("CallOptions", "identify_batch", set()),
    ("CallOptions", "verify", set()),
    ("CallUpdate", "CallUpdate", set()),
    ("CompareOptions", "compare", set()),
    ("DiariseOptions", "diarize", {"format"}),
    ("EnrolOptions", "enrol", set()),
    ("GroupSettings", "GroupSettings", set()),
    ("RecordFilter", "export_answers", set()),
    ("RecordFilter", "list_answers", {"limit", "after"}),
    ("RecordFilter", "summarize_answers", set()),
    ("ListingOptions", "ListingRequest", set()),
    ("RegisterOptions", "CallRequest", set()),
    ("StreamEnrolOptions", "stream", {"task", "speaker", "engine", "false_match_rate", "top_k"}),
    ("StreamOptions", "stream", set()),
    ("Terms", "Terms", set()),
    ("VoiceSearchOptions", "search_voice", set()),
]
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


@pytest.fixture(scope="module")
def document(service):
    with service.create_http_client() as http_client:
        return http_client.get("/openapi.json").json()


def describe_annotation(annotation):
    """Return a map from each JSON type that `annotation` allows to its values, items or fields."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return describe_annotation(annotation.__value__)
    if annotation is Any:
        return {}
    if origin is Union:
        return {name: detail for member in arguments for name, detail in describe_annotation(member).items()}
    if origin is Literal:
        return {"string": set(arguments)}
    if origin in (list, Sequence):
        return {"array": describe_annotation(arguments[0])}
    if origin is dict:
        return {"map": describe_annotation(arguments[1])}
    if is_typeddict(annotation):
        fields = {name: describe_annotation(hint) for name, hint in get_type_hints(annotation).items()}
        return {"object": {"fields": fields, "required": sorted(annotation.__required_keys__)}}
    return {JSON_TYPES[annotation]: None}


def describe_schema(schema, schemas):
    """Return the same structure as `describe_annotation`, for a JSON schema."""
    if schema is True:
        return {}
    if "$ref" in schema:
        return describe_schema(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if "anyOf" in schema:
        return {name: detail for each in schema["anyOf"] for name, detail in describe_schema(each, schemas).items()}
    if "enum" in schema or "const" in schema:
        return {schema["type"]: set(schema.get("enum") or [schema["const"]])}
    if schema["type"] == "array":
        return {"array": describe_schema(schema["items"], schemas)}
    if "properties" in schema:
        fields = {name: describe_schema(each, schemas) for name, each in schema["properties"].items()}
        return {"object": {"fields": fields, "required": sorted(schema.get("required", []))}}
    if schema["type"] == "object":
        (value_schema,) = schema.get("patternProperties", {}).values() or [schema["additionalProperties"]]
        return {"map": describe_schema(value_schema, schemas)}
    return {schema["type"]: None}


def find_mismatches(actual, expected, path=""):
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in sorted(actual.keys() | expected.keys()):
            yield from find_mismatches(actual.get(key, "absent"), expected.get(key, "absent"), f"{path}/{key}")
    elif actual != expected and not (actual is None and isinstance(expected, set)):  # `str` may stand for an enum
        yield f"{path}: the client has {actual}, and the service {expected}"


def find_result_mismatches(type_name, schemas):
    actual = describe_annotation(getattr(earmark_client, type_name))
    return list(find_mismatches(actual, describe_schema(schemas[SCHEMAS_BY_RESULT_TYPE[type_name]], schemas)))


def collect_request_schemas(document):
    """Return the named schemas, and each operation's query as a schema under the operation's ID."""
    schemas = document["components"]["schemas"] | {"stream": StreamQuery.model_json_schema()}
    for operations in document["paths"].values():
        for operation in operations.values():
            query = [each for each in operation.get("parameters", []) if each["in"] == "query"]
            schemas[operation["operationId"]] = {
                "type": "object",
                "properties": {each["name"]: each["schema"] for each in query},
                "required": [each["name"] for each in query if each["required"]],
            }
    return schemas


def test_every_exported_typed_dict_is_checked():
    exported = {name for name in earmark_client.__all__ if is_typeddict(getattr(earmark_client, name))}
    assert exported == {*SCHEMAS_BY_RESULT_TYPE, *(name for name, _, _ in SOURCES_BY_OPTIONS_TYPE)}


def test_result_types_match_their_schemas(document):
    for type_name in SCHEMAS_BY_RESULT_TYPE:
        assert find_result_mismatches(type_name, document["components"]["schemas"]) == [], type_name


def test_options_types_match_their_parameters(document):
    schemas = collect_request_schemas(document)
    for type_name, source, omitted in SOURCES_BY_OPTIONS_TYPE:
        expected = describe_schema(schemas[source], schemas)["object"]
        # Every option may be None, which the client does not send.
        expected["fields"] = {
            name: field | {"null": None} for name, field in expected["fields"].items() if name not in omitted
        }
        actual = describe_annotation(getattr(earmark_client, type_name))["object"]
        assert list(find_mismatches(actual, expected)) == [], (type_name, source)


@pytest.mark.parametrize(
    "mutate_schema",
    [
        pytest.param(lambda schema: schema["properties"].pop("cause"), id="removed-field"),
        pytest.param(lambda schema: schema["properties"].update(score={"type": "number"}), id="added-field"),
        pytest.param(lambda schema: schema["required"].remove("speaker"), id="optional-field"),
        pytest.param(lambda schema: schema["properties"]["speaker"]["anyOf"].pop(), id="nullability"),
        pytest.param(lambda schema: schema["properties"]["watchlist"].update(type="integer"), id="type"),
        pytest.param(lambda schema: schema["properties"]["status"]["enum"].append("new"), id="enum-value"),
    ],
)
def test_a_change_in_a_nested_schema_is_detected(document, mutate_schema):
    schemas = copy.deepcopy(document["components"]["schemas"])
    mutate_schema(schemas["Watched"])
    assert find_result_mismatches("Answer", schemas)
