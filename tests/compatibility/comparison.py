"""Comparisons of current output with a snapshot. Each yields one message for every incompatible difference."""

import math
from collections.abc import Iterator
from typing import Any

PROSE_KEYWORDS = {"description", "summary", "title", "examples", "example", "tags", "externalDocs"}
CONSTRAINT_KEYWORDS = {
    *("type", "format", "pattern", "const", "enum", "multipleOf", "uniqueItems", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "additionalProperties"),
}
NAME_MAP_KEYWORDS = {"properties", "patternProperties", "paths", "schemas", "responses", "content", "headers"}


def find_differences(expected: Any, actual: Any, tolerance: float = 0, path: str = "") -> Iterator[str]:
    """Compare JSON values. `actual` may have additional object keys; `tolerance` is both absolute and relative."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], tolerance, f"{path}/{key}")
            else:
                yield f"{path}/{key}: missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(expected_item, actual_item, tolerance, f"{path}/{index}")
    elif isinstance(expected, float) and isinstance(actual, int | float):
        if not math.isclose(expected, actual, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path}: expected {expected}, got {actual}"
    elif expected != actual:
        yield f"{path}: expected {expected!r:.200}, got {actual!r:.200}"


def strip_prose(node: Any, *, is_name_map: bool = False) -> Any:
    """Remove documentation keywords from an OpenAPI or JSON Schema node, but not properties of the same names."""
    if isinstance(node, list):
        return [strip_prose(item) for item in node]
    if not isinstance(node, dict):
        return node
    if is_name_map:
        return {name: strip_prose(value) for name, value in node.items()}
    return {
        key: value if key == "default" else strip_prose(value, is_name_map=key in NAME_MAP_KEYWORDS)
        for key, value in node.items()
        if key not in PROSE_KEYWORDS
    }


class OpenApiComparison:
    """Finds changes that break a client of the released document.

    Operations, optional inputs, response fields and enum values may be added, and an inline schema may become a
    `$ref`. A response schema may gain constraints; a request schema may not.
    """

    def __init__(self, released: dict[str, Any], current: dict[str, Any]) -> None:
        self._released, self._current = strip_prose(released), strip_prose(current)

    def find_breaking_changes(self) -> Iterator[str]:
        released, current = self._released["components"], self._current["components"]
        yield from (f"schema {name}: missing" for name in released["schemas"].keys() - current["schemas"].keys())
        yield from find_differences(released["securitySchemes"], current.get("securitySchemes"), path="security")
        for path, operations in self._released["paths"].items():
            for method, expected in operations.items():
                if actual := self._current["paths"].get(path, {}).get(method):
                    yield from self._compare_operations(expected, actual, f"{method} {path}")
                else:
                    yield f"{method} {path}: missing"

    def _compare_operations(self, expected: dict, actual: dict, path: str) -> Iterator[str]:
        yield from find_differences(expected["operationId"], actual.get("operationId"), path=f"{path}/operationId")
        yield from find_differences(
            expected.get("security", self._released.get("security")),
            actual.get("security", self._current.get("security")),
            path=f"{path}/security",
        )
        expected_inputs, actual_inputs = _index_inputs(expected), _index_inputs(actual)
        for name, value in actual_inputs.items():
            if value.get("required") and not expected_inputs.get(name, {}).get("required"):
                yield f"{path}/{name}: newly required"
        yield from self._compare_messages(expected_inputs, actual_inputs, path, is_request=True)
        yield from self._compare_messages(expected["responses"], actual["responses"], path, is_request=False)

    def _compare_messages(self, expected: dict, actual: dict, path: str, *, is_request: bool) -> Iterator[str]:
        """Compare maps of parameters, bodies, responses, headers or media types."""
        for name, message in expected.items():
            if name not in actual:
                yield f"{path}/{name}: missing"
                continue
            current, location = _resolve_reference(actual[name], self._current), f"{path}/{name}"
            if "schema" in message:
                yield from self._compare_schemas(message["schema"], current.get("schema", {}), location, is_request)
            for key in ("content", "headers"):
                yield from self._compare_messages(
                    message.get(key, {}), current.get(key, {}), location, is_request=is_request
                )

    def _compare_schemas(self, expected: dict, actual: dict, path: str, is_request: bool) -> Iterator[str]:
        if "$ref" in expected and expected["$ref"] != actual.get("$ref"):
            yield f"{path}: expected {expected['$ref']}, got {actual.get('$ref')}"
            return
        expected, actual = _resolve_reference(expected, self._released), _resolve_reference(actual, self._current)
        if is_request and "anyOf" in actual and "anyOf" not in expected:  # a request may accept further types
            actual = actual["anyOf"][0] | {key: value for key, value in actual.items() if key != "anyOf"}
        if is_request:
            yield from (f"{path}/{key}: new constraint" for key in CONSTRAINT_KEYWORDS & actual.keys() - {*expected})
            newly_required = set(actual.get("required", ())) - set(expected.get("required", ()))
            yield from (f"{path}/{name}: newly required" for name in newly_required)
        for key, value in expected.items():
            location = f"{path}/{key}"
            if key not in actual:
                yield f"{location}: missing"
            elif key in ("enum", "required"):
                yield from (f"{location}: {item!r} was removed" for item in value if item not in actual[key])
            elif key in ("properties", "patternProperties"):
                for name, schema in value.items():
                    if name in actual[key]:
                        yield from self._compare_schemas(schema, actual[key][name], f"{location}/{name}", is_request)
                    else:
                        yield f"{location}/{name}: missing"
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and len(value) == len(actual[key]):
                for index, schema in enumerate(value):
                    yield from self._compare_schemas(schema, actual[key][index], f"{location}/{index}", is_request)
            elif key != "default" and isinstance(value, dict) and isinstance(actual[key], dict):
                yield from self._compare_schemas(value, actual[key], location, is_request)
            elif value != actual[key]:
                yield f"{location}: expected {value!r}, got {actual[key]!r}"


def _index_inputs(operation: dict) -> dict[str, dict]:
    inputs = {f"{parameter['in']} {parameter['name']}": parameter for parameter in operation.get("parameters", ())}
    return inputs | ({"body": operation["requestBody"]} if "requestBody" in operation else {})


def _resolve_reference(node: dict, document: dict) -> dict:
    if "$ref" not in node:
        return node
    target = document
    for segment in node["$ref"].split("/")[1:]:
        target = target.get(segment, {})
    return _resolve_reference(target, document) | {key: value for key, value in node.items() if key != "$ref"}
