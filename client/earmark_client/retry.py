"""The retry policy of HTTP requests."""

from typing import Any

import tenacity

from earmark_client.errors import ServiceError

RETRY_FOR_S = 30
MAX_JITTER_S = 0.5


def build_retry_policy(retry_for_s: float) -> dict[str, Any]:
    """Return the arguments of `tenacity.Retrying` or `tenacity.AsyncRetrying`."""
    return {
        "retry": tenacity.retry_if_exception(_is_transient),
        "wait": tenacity.wait_combine(_get_retry_after_s, tenacity.wait_random(0, MAX_JITTER_S)),
        "stop": tenacity.stop_before_delay(retry_for_s),
        "reraise": True,
    }


def _is_transient(error: BaseException) -> bool:
    # `speaker_throttled` is a 429 too, but it is the verification's outcome, which the application must handle.
    if not isinstance(error, ServiceError) or error.code == "speaker_throttled":
        return False
    return error.status in (429, 503) and error.retry_after_s is not None


def _get_retry_after_s(state: tenacity.RetryCallState) -> float:
    return getattr(state.outcome and state.outcome.exception(), "retry_after_s", 0)
