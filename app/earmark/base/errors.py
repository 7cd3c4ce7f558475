"""The catalog of error codes, and the exceptions that reach clients and operators."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from enum import StrEnum
from typing import Any, Self


class ErrorCode(StrEnum):
    """The stable `code` of an error."""

    status: int  # the default HTTP status

    def __new__(cls, code: str, status: int = 500) -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.status = status
        return member

    BAD_REQUEST = "bad_request", 400
    INVALID_TOKEN = "invalid_token", 401
    UNAUTHORIZED = "unauthorized", 401
    FORBIDDEN = "forbidden", 403
    ANSWER_NOT_FOUND = "answer_not_found", 404
    CALL_NOT_FOUND = "call_not_found", 404
    CASE_NOT_FOUND = "case_not_found", 404
    GROUP_NOT_FOUND = "group_not_found", 404
    JOB_NOT_FOUND = "job_not_found", 404
    KEY_NOT_FOUND = "key_not_found", 404
    NOT_FOUND = "not_found", 404
    OPT_OUT_NOT_FOUND = "opt_out_not_found", 404
    RECORDING_NOT_FOUND = "recording_not_found", 404
    SPEAKER_NOT_FOUND = "speaker_not_found", 404
    WEBHOOK_NOT_FOUND = "webhook_not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    UPLOAD_STALLED = "upload_stalled", 408
    ALREADY_ENROLLED = "already_enrolled", 409
    CALL_ENDED = "call_ended", 409
    CALL_EXISTS = "call_exists", 409
    ENGINE_NOT_TRAINED = "engine_not_trained", 409
    ENGINE_UNAVAILABLE = "engine_unavailable", 409
    GROUP_CHANGED = "group_changed", 409
    NO_SPEAKERS = "no_speakers", 409
    NOT_TRAINED = "not_trained", 409
    OPTED_OUT = "opted_out", 409
    TOO_MANY_HELD = "too_many_held", 409
    TOO_MANY_RECORDINGS = "too_many_recordings", 409
    TOO_MANY_SPEAKERS = "too_many_speakers", 409
    TOO_MANY_UPDATES = "too_many_updates", 409
    AUDIO_TOO_LONG = "audio_too_long", 413
    REQUEST_TOO_LARGE = "request_too_large", 413
    ALREADY_EXPIRED = "already_expired", 422
    AMBIGUOUS_CHANNEL = "ambiguous_channel", 422
    CONSENT_REQUIRED = "consent_required", 422
    INSUFFICIENT_SPEECH = "insufficient_speech", 422
    INVALID_CHANNEL = "invalid_channel", 422
    INVALID_FUSION = "invalid_fusion", 422
    INVALID_PARAMETERS = "invalid_parameters", 422
    INVALID_REQUEST = "invalid_request", 422
    MALFORMED_FRAME = "malformed_frame", 422
    MISDECLARED_AUDIO = "misdeclared_audio", 422
    NEEDS_PASSPHRASE = "needs_passphrase", 422
    PASSPHRASE_TOO_LONG = "passphrase_too_long", 422
    SEVERAL_VOICES = "several_voices", 422
    UNKNOWN_ENGINE = "unknown_engine", 422
    UNREADABLE_AUDIO = "unreadable_audio", 422
    RATE_LIMITED = "rate_limited", 429
    SPEAKER_THROTTLED = "speaker_throttled", 429
    TOO_MANY_JOBS = "too_many_jobs", 429
    INTERNAL_ERROR = "internal_error", 500
    DATABASE_UNAVAILABLE = "database_unavailable", 503
    ENCRYPTION_KEY_CHANGED = "encryption_key_changed", 503
    MODEL_MISSING = "model_missing", 503
    MODELS_CHANGED = "models_changed", 503
    NOT_MIGRATED = "not_migrated", 503
    OVERLOADED = "overloaded", 503
    STOPPING = "stopping", 503
    TOO_MANY_CALLS = "too_many_calls", 503


class ApiError(Exception):
    """An error that the client receives as RFC 9457 problem details.

    `detail` states the cause and the remedy. `status` overrides the HTTP status of `code`.
    """

    def __init__(self, code: ErrorCode, detail: str, *, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status or code.status
        self.code = code
        self.detail = detail


class TooManyRequestsError(ApiError):
    """A 429 error with a `Retry-After` header."""

    def __init__(self, code: ErrorCode, detail: str, retry_after: timedelta) -> None:
        self.retry_after_s = max(1, math.ceil(retry_after.total_seconds()))
        super().__init__(code, f"{detail} Try again in {self.retry_after_s} s.")


class StartupError(Exception):
    """A configuration error that the operator must fix. The message states the remedy."""


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format Pydantic's first five errors on one line, without their input values."""
    return "; ".join(": ".join(filter(None, [".".join(map(str, error["loc"])), error["msg"]])) for error in errors[:5])
