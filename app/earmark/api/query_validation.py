"""Rejection of query parameters that FastAPI would ignore: unknown names, and repeats of a single-valued one."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

from fastapi.dependencies.models import Dependant
from pydantic import BaseModel
from starlette.datastructures import QueryParams

from earmark.base.errors import ApiError, ErrorCode


def collect_query_parameters(dependant: Dependant) -> dict[str, bool]:
    """Return, by name, whether each query parameter of a route and of its dependencies is repeatable."""
    parameters = {}
    for parameter in dependant.query_params:
        annotation = parameter.field_info.annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            for name, field in annotation.model_fields.items():
                parameters[field.alias or name] = _is_collection(field.annotation)
        else:
            parameters[parameter.alias] = _is_collection(annotation)
    for subdependency in dependant.dependencies:
        parameters |= collect_query_parameters(subdependency)
    return parameters


def _is_collection(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if (origin or annotation) in (list, tuple, set, frozenset):
        return True
    return any(map(_is_collection, get_args(annotation)[: 1 if origin is Annotated else None]))


def validate_query(query_string: bytes, parameters: Mapping[str, bool]) -> None:
    """Raise `invalid_request` unless `query_string` fits `parameters`, the result of `collect_query_parameters`."""
    for name, value_count in Counter(name for name, _ in QueryParams(query_string).multi_items()).items():
        if name not in parameters:
            accepted_names = ", ".join(sorted(parameters)) or "none"
            detail = f"query.{name[:100]}: Unknown parameter. This operation accepts: {accepted_names}."
            raise ApiError(ErrorCode.INVALID_REQUEST, detail)
        if value_count > 1 and not parameters[name]:
            raise ApiError(ErrorCode.INVALID_REQUEST, f"query.{name}: Expected one value, but got {value_count}.")
