"""Limits on the size of a request body."""

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.api.problems import build_error_response, make_too_large_error

MAX_UNAUTHENTICATED_BYTES = 64 * 2**10
MAX_JSON_BYTES = 4 * 2**20
MAX_UPLOAD_BYTES = 200 * 2**20
MAX_RECORDING_BYTES = 512 * 2**20  # a full conversation
RECORDING_PATH_SUFFIXES = ("/diarize", "/transcode")


class BodyLimitMiddleware:
    """Applies Starlette's limiter, and replaces its plain-text 413 response with problem details.

    The limit depends on the content type, which a route's `max_body_size` cannot express. It must be the innermost
    middleware, because the limiter turns any response into a 413 while `Content-Length` exceeds the limit.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        max_bytes, is_replaced = MAX_JSON_BYTES, False
        if "principal" not in scope["state"]:
            max_bytes = MAX_UNAUTHENTICATED_BYTES
        elif Headers(scope=scope).get("content-type", "").lower().startswith("multipart/"):
            max_bytes = MAX_RECORDING_BYTES if scope["path"].endswith(RECORDING_PATH_SUFFIXES) else MAX_UPLOAD_BYTES

        async def send_with_problem_details(message: Message) -> None:
            nonlocal is_replaced
            if message.get("status") == 413 and Headers(raw=message["headers"])["content-type"].startswith("text/"):
                is_replaced = True
                await build_error_response(make_too_large_error(scope))(scope, receive, send)
            elif not is_replaced:
                await send(message)

        return await RequestBodyLimitMiddleware(self._app, max_bytes)(scope, receive, send_with_problem_details)
