"""The address, credentials and timeouts of a service."""

from typing import Any

import httpx

from earmark_client.errors import ServiceError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
MAX_CONNECT_TIMEOUT_S = 10


class Endpoint:
    """Validated connection settings, for httpx and websockets."""

    def __init__(self, url: str, key: str | None, timeout_s: float) -> None:
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServiceError(None, "unauthorized", "The API key must be printable ASCII.")
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL:
            self.url = httpx.URL()
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise ServiceError(None, "invalid_url", f"{url!r} is not a URL such as http://127.0.0.1:8000.")
        self.timeout_s = timeout_s
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._allows_proxy = self.url.host not in LOOPBACK  # a proxy cannot reach this machine's loopback interface

    def build_http_options(self) -> dict[str, Any]:
        """Return the arguments of `httpx.Client` or `httpx.AsyncClient`."""
        timeout = httpx.Timeout(self.timeout_s, connect=min(self.timeout_s, MAX_CONNECT_TIMEOUT_S))
        return {"base_url": self.url, "headers": self._headers, "timeout": timeout, "trust_env": self._allows_proxy}

    def build_websocket_options(self, request: httpx.Request) -> dict[str, Any]:
        """Return the arguments of websockets' `connect`, sync or async, for the URL of `request`."""
        return {
            "uri": "ws" + str(request.url).removeprefix("http"),
            "additional_headers": self._headers,
            "proxy": self._allows_proxy or None,
            "max_queue": None,
        }
