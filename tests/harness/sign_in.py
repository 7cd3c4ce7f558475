"""A real OpenID provider, and a reverse proxy that serves several replicas under a path prefix."""

import itertools
import json
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self, override

import httpx

from earmark.base.errors import StartupError
from earmark.cli.local_service import find_free_port

PROVIDER_DIRECTORY = Path(__file__).with_name("identity_provider")
CLIENT_ID = "earmark"
CLIENT_SECRET = "a~secret+with/reserved=characters"


def is_provider_installed() -> bool:
    return bool(shutil.which("node")) and (PROVIDER_DIRECTORY / "node_modules/oidc-provider").is_dir()


class IdentityProvider:
    """The `oidc-provider` package in a child process. Each start has a new signing key."""

    def __init__(self, directory: Path, redirect_uri: str) -> None:
        self._port, self._configuration_path = find_free_port(), directory / "provider.json"
        self.issuer = f"http://localhost:{self._port}"  # another site than 127.0.0.1, as a real provider is
        self._client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [redirect_uri]}
        self._accounts: dict[str, Any] = {}
        self._write_configuration()

    def set_account(self, account: str, id_token: dict[str, Any], userinfo: dict[str, Any] | None = None) -> None:
        """Set the claims of `account` in the ID token and in the UserInfo response."""
        self._accounts[account] = {"id_token": id_token, "userinfo": userinfo or {}}
        self._write_configuration()

    def _write_configuration(self) -> None:
        self._configuration_path.write_text(json.dumps({"client": self._client, "accounts": self._accounts}))

    def authorize_account(self, authorization_url: str, account: str) -> dict[str, str]:
        """Sign in as a browser would, and return the query of the redirect to the console."""
        with httpx.Client(trust_env=False, timeout=120) as client:
            form_url = client.get(authorization_url, follow_redirects=True).raise_for_status().url
            resume_url = client.post(form_url, data={"account": account}).headers["Location"]
            return dict(httpx.URL(client.get(resume_url).headers["Location"]).params)

    def start_server(self) -> None:
        command = ["node", str(PROVIDER_DIRECTORY / "server.js"), str(self._port), str(self._configuration_path)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        if "listening\n" not in (self._process.stdout or ()):
            raise StartupError(f"The OpenID provider exited with status {self._process.wait()}.")

    def stop_server(self) -> None:
        self._process.kill()
        self._process.communicate()

    def __enter__(self) -> Self:
        self.start_server()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_server()


@contextmanager
def start_prefix_proxy(port: int, prefix: str, upstream_urls: Sequence[str]) -> Iterator[None]:
    """Remove `prefix` from each request's path, and send the requests to `upstream_urls` in turn."""
    upstream_cycle = itertools.cycle(upstream_urls)

    class ProxyHandler(BaseHTTPRequestHandler):
        def forward_request(self) -> None:
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            url = next(upstream_cycle) + self.path.removeprefix(prefix)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = client.request(self.command, url, headers=self.headers.items(), content=body)
            self.send_response_only(response.status_code)
            for name, value in response.headers.items():
                if name not in ("content-encoding", "content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = do_DELETE = forward_request

        @override
        def log_message(self, format: str, *args: Any) -> None:
            pass

    with (
        httpx.Client(trust_env=False, timeout=120) as client,
        ThreadingHTTPServer(("127.0.0.1", port), ProxyHandler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield
        finally:
            server.shutdown()
