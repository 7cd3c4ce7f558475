"""The client's exception, and its construction from error responses."""

from contextlib import suppress

import httpx


class ServiceError(Exception):
    """A failed request.

    Attributes:
        status: The HTTP status, or None if no response arrived.
        code: The service's error code, or one of the client's own, such as `unreachable`.
        detail: The cause, for people to read.
        retry_after_s: The response's `Retry-After` header, if it had one.
    """

    def __init__(self, status: int | None, code: str, detail: str, retry_after_s: int | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.retry_after_s = status, code, detail, retry_after_s


def get_media_type(response: httpx.Response) -> str:
    return response.headers.get("content-type", "").partition(";")[0]


def parse_error_response(response: httpx.Response) -> ServiceError:
    """Parse RFC 9457 problem details. Any other body, such as a proxy's error page, gives `unexpected_answer`."""
    retry_after = response.headers.get("retry-after", "")
    retry_after_s = int(retry_after) if retry_after.isascii() and retry_after.isdigit() else None
    if get_media_type(response) == "application/problem+json":
        with suppress(ValueError, KeyError, TypeError):
            body = response.json()
            return ServiceError(response.status_code, body["code"], body["detail"], retry_after_s)
    detail = (
        f"{response.url.netloc.decode()} returned {response.status_code} {response.reason_phrase}, "
        "which is not an Earmark response."
    )
    return ServiceError(response.status_code, "unexpected_answer", detail, retry_after_s)


def make_unreachable_error(url: httpx.URL, cause: Exception) -> ServiceError:
    description = str(cause) or type(cause).__name__  # asyncio's timeouts have no message
    return ServiceError(None, "unreachable", f"No response from {url.netloc.decode()}: {description}.")
