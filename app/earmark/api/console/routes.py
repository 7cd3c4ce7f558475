"""Routes that serve the console's static files. Route names are the `route` label of logs and metrics."""

import mimetypes
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; media-src blob:; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
RESPONSE_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # revalidate, so that browsers never mix modules of two releases
}

# The Windows registry may map .js to text/plain, which browsers refuse to execute as a module.
mimetypes.add_type("text/javascript", ".js")
static_files = StaticFiles(directory=Path(__file__).with_name("static"))
router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"], name="console")
async def get_console(request: Request) -> Response:
    return await get_console_file(request, "index.html")


@router.api_route("/panel", methods=["GET", "HEAD"], name="panel")
async def get_panel(request: Request) -> Response:
    """Any site may embed the panel: it has no rights but those of the token that the embedding site supplies."""
    response = await get_console_file(request, "panel.html")
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    return response


@router.get("/console/{path:path}", name="console_file")
async def get_console_file(request: Request, path: str) -> Response:
    response = await static_files.get_response(path, request.scope)
    response.headers.update(RESPONSE_HEADERS)
    return response
