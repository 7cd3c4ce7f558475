"""Conversion of exceptions to RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import MAX_BODY_SIZE_SCOPE_KEY
from starlette.requests import HTTPConnection
from starlette.types import Scope

from earmark.base.errors import ApiError, ErrorCode, TooManyRequestsError, format_validation_errors
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, to_api_error
from earmark.schemas.problems import ProblemDetails

PROBLEM_MEDIA_TYPE = "application/problem+json"
FRAMEWORK_ERROR_CODES = {404: ErrorCode.NOT_FOUND, 405: ErrorCode.METHOD_NOT_ALLOWED}
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "2"}}


def build_error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    status = error.status
    if isinstance(error, TooManyRequestsError):
        headers = {"Retry-After": str(error.retry_after_s)}
    body = ProblemDetails(title=HTTPStatus(status).phrase, status=status, code=error.code, detail=error.detail)
    return JSONResponse(body.model_dump(), status, headers or HEADERS_BY_STATUS.get(status), PROBLEM_MEDIA_TYPE)


def make_too_large_error(scope: Scope) -> ApiError:
    limit_bytes = scope[MAX_BODY_SIZE_SCOPE_KEY]
    limit = f"{limit_bytes >> 20} MiB" if limit_bytes >> 20 else f"{limit_bytes >> 10} KiB"
    detail = f"The request body exceeds {limit}. Audio must be sent as multipart/form-data."
    return ApiError(ErrorCode.REQUEST_TOO_LARGE, detail)


def _convert_http_error(error: Exception, scope: Scope) -> ApiError:
    # FastAPI wraps any exception that is raised while it reads the body.
    match error.__cause__ if isinstance(error.__cause__, ApiError) else error:
        case RequestValidationError() | WebSocketRequestValidationError() as validation_error:
            return ApiError(ErrorCode.INVALID_REQUEST, format_validation_errors(validation_error.errors()))
        case HTTPException(status_code=413):
            return make_too_large_error(scope)
        case HTTPException(status_code=status, detail=detail):
            return ApiError(FRAMEWORK_ERROR_CODES.get(status, ErrorCode.BAD_REQUEST), detail, status=status)
        case other_error:
            return to_api_error(other_error)


async def _handle_exception(connection: HTTPConnection, error: Exception) -> JSONResponse:
    """Build the error response. On a WebSocket that is not yet accepted, it rejects the handshake."""
    headers = error.headers if isinstance(error, HTTPException) else None
    return build_error_response(_convert_http_error(error, connection.scope), headers)


EXCEPTION_HANDLERS: dict[Any, Any] = dict.fromkeys(
    (
        ApiError,
        RequestValidationError,
        WebSocketRequestValidationError,
        HTTPException,
        *DATABASE_OUTAGE_ERRORS,
        Exception,
    ),
    _handle_exception,
)
