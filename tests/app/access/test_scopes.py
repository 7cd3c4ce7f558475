"""Every route of the application, requested with every kind of key."""

import re
import socket
import uuid
from typing import get_args

import pytest
from fastapi import APIRouter, FastAPI
from fastapi.routing import iter_route_contexts
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from earmark.access.keys import AdminKey
from earmark.api.application import create_app
from earmark.api.authorization import ScopeRequirement
from earmark.api.middleware.auth import get_route_rules
from earmark.schemas.access import Scope
from earmark.worker.tasks import Role

GROUP_PATH = "/v1/groups/{group}"
SPEAKER_PATH = "/v1/groups/{group}/speakers/{speaker}"
# Independent of the routes' scope declarations. A route that is not listed requires the `admin` scope.
UNAUTHENTICATED_ROUTES = {"WS /v1/calls/stream", "WS /v1/calls/twilio"}
SHARED_ROUTES = {
    "GET /v1/key",
    "GET /v1/methods",
    f"WS {GROUP_PATH}/stream",
    f"WS {GROUP_PATH}/stream/{{adapter}}",
    f"POST {GROUP_PATH}/calls",
    f"GET {GROUP_PATH}/calls/{{call_id}}",
    f"PATCH {GROUP_PATH}/calls/{{call_id}}",
    f"POST {GROUP_PATH}/calls/{{call_id}}/panel",
}
ROUTES_BY_SCOPE = {
    "identify": SHARED_ROUTES
    | {
        f"POST {GROUP_PATH}/identify",
        f"POST {SPEAKER_PATH}/verify",
        f"POST {GROUP_PATH}/fuse",
        "POST /v1/fuse",
        "POST /v1/compare",
        "POST /v1/transcode",
    }
    | {
        f"POST {GROUP_PATH}/identify-batch",
        f"POST {GROUP_PATH}/diarize",
        f"GET {GROUP_PATH}/diarizations/{{job}}",
        f"DELETE {GROUP_PATH}/diarizations/{{job}}",
    },
    "enrol": SHARED_ROUTES
    | {
        f"POST {SPEAKER_PATH}/recordings",
        f"GET {SPEAKER_PATH}",
        f"PATCH {SPEAKER_PATH}",
        f"GET {GROUP_PATH}/speakers",
        f"GET {GROUP_PATH}/lockouts",
        f"GET {GROUP_PATH}",
        "GET /v1/groups",
    },
    "metrics": {"GET /v1/key", "GET /metrics"},
    "analyst": {
        "GET /v1/key",
        "GET /v1/groups",
        f"GET {GROUP_PATH}",
        f"GET {GROUP_PATH}/acceptance",
        f"GET {GROUP_PATH}/calls",
        f"GET {GROUP_PATH}/lockouts",
        f"GET {GROUP_PATH}/cases",
        f"GET {GROUP_PATH}/cases/{{case}}",
        f"PATCH {GROUP_PATH}/cases/{{case}}",
        f"POST {GROUP_PATH}/cases/{{case}}/watchlist",
        f"GET {GROUP_PATH}/failed-calls",
        f"GET {GROUP_PATH}/failed-calls/{{call}}",
        f"GET {GROUP_PATH}/failed-calls/{{call}}/similar",
        f"POST {GROUP_PATH}/failed-calls/{{call}}/watchlist",
        f"POST {GROUP_PATH}/voice-search",
        f"GET {GROUP_PATH}/listed-voices",
        f"GET {GROUP_PATH}/answers",
        f"GET {GROUP_PATH}/answers/{{answer}}",
        f"GET {GROUP_PATH}/answers/export",
        f"GET {GROUP_PATH}/answers/summary",
        f"PUT {GROUP_PATH}/answers/{{answer}}/mark",
        f"DELETE {GROUP_PATH}/answers/{{answer}}/mark",
    },
}
ROUTES = sorted(
    f"{method} {route.path}"
    for route in iter_route_contexts(create_app(None, AdminKey(""), Role.API).routes)
    if route.path.startswith(("/v1", "/metrics"))
    for method in route.methods or ["WS"]
)


def open_websocket(client, path):
    headers = {name: value for name, value in client.headers.items() if name == "authorization"}
    return connect(str(client.base_url.copy_with(scheme="ws").join(path)), additional_headers=headers, proxy=None)


def get_route_status(client, route, group):
    method, path = route.split()
    path = re.sub(r"\{\w+\}", str(uuid.uuid4()), path.replace("{group}", group))
    if method != "WS":
        return client.request(method, path, json=[]).status_code  # an invalid body, so most handlers do not run
    try:
        with open_websocket(client, path):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def get_accessible_routes(client, rejection_status, group=None):
    statuses = {route: get_route_status(client, route, group or uuid.uuid4().hex) for route in ROUTES}
    assert not {
        route: code for route, code in statuses.items() if code >= 500 or code in {401, 403} - {rejection_status}
    }
    return {route for route, code in statuses.items() if code != rejection_status}


@pytest.mark.parametrize("scope", get_args(Scope))
def test_scope_allows_exactly_its_routes(new_key_client, scope):
    assert get_accessible_routes(new_key_client(scope), 403) == UNAUTHENTICATED_ROUTES | ROUTES_BY_SCOPE.get(
        scope, set(ROUTES)
    )


@pytest.mark.parametrize("scope", get_args(Scope))
def test_restricted_key_accesses_only_its_groups(new_key_client, scope):
    own_group = uuid.uuid4().hex
    client = new_key_client(scope, groups=[own_group])
    group_routes = {route for route in ROUTES_BY_SCOPE.get(scope, ROUTES) if "{group}" in route}
    unprivileged_routes = (
        ROUTES_BY_SCOPE["identify"] | ROUTES_BY_SCOPE["enrol"]
    )  # excludes keys, the audit log and metrics
    global_routes = (
        UNAUTHENTICATED_ROUTES | (ROUTES_BY_SCOPE.get(scope, unprivileged_routes) & unprivileged_routes) - group_routes
    )
    assert get_accessible_routes(client, 403) == global_routes
    assert get_accessible_routes(client, 403, own_group) == global_routes | group_routes


def test_missing_or_revoked_key_is_unauthorized(new_key_client, http):
    client = new_key_client("admin")
    assert client.get("/v1/keys").status_code == 200
    http.delete(f"/v1/keys/{client.key_id}").raise_for_status()
    assert get_accessible_routes(client, 401) == UNAUTHENTICATED_ROUTES
    del client.headers["Authorization"]
    assert get_accessible_routes(client, 401) == UNAUTHENTICATED_ROUTES


def test_route_without_scope_requires_admin():
    app, router = FastAPI(openapi_url=None), APIRouter()
    router.get("/new")(lambda: None)
    router.websocket("/socket")(lambda: None)
    app.include_router(router, prefix="/v1")
    assert [rule.requirements for rule in get_route_rules(app)] == [[ScopeRequirement(("admin",))]] * 2


def test_restricted_key_lists_its_groups_and_permissions(new_key_client, new_group, http, group):
    new_group(http)
    client = new_key_client("enrol", groups=[group.name], name="branch")
    assert [item["name"] for item in client.get("/v1/groups").json()["groups"]] == [group.name]
    key = client.get("/v1/key").json()
    assert (key["name"], key["scopes"], key["groups"], key["scores"]) == ("branch", ["enrol"], [group.name], False)


def test_watchlist_must_be_in_key_groups(new_key_client, new_group, http, group, problem):
    restricted_group = group.with_client(new_key_client("admin", groups=[group.name]))
    assert problem(restricted_group.put(watchlists=[new_group(http).name])) == (403, "forbidden")


@pytest.mark.parametrize(
    "permissions", [{"group": ["a"]}, {"groups": []}, {"scopes": ["root"]}, {"calls_per_minute": 0}]
)
def test_invalid_key_request_is_rejected(http, problem, permissions):
    assert problem(http.post("/v1/keys", json={"name": "a", "scopes": ["enrol"]} | permissions)) == (
        422,
        "invalid_request",
    )


def test_forbidden_response_precedes_request_body(new_key_client, service):
    request = (
        "POST /v1/groups/a/speakers/b/recordings HTTP/1.1\r\nHost: earmark\r\n"
        f"Authorization: {new_key_client('identify').headers['Authorization']}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 100000000\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        connection.sendall(request.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


def test_revocation_closes_stream(new_key_client, http, trained_group):
    client = new_key_client("identify")
    with open_websocket(client, f"{trained_group.url}/stream?encoding=s16le&sample_rate=8000") as stream:
        http.delete(f"/v1/keys/{client.key_id}").raise_for_status()
        stream.send(bytes(320))
        with pytest.raises(ConnectionClosed) as exc_info:
            list(stream)
    assert exc_info.value.rcvd.code == 1008


def test_admin_key_reports_the_analyst_scope_and_its_name_is_reserved(http, problem):
    key = http.get("/v1/key").json()
    assert key["scopes"] == ["identify", "enrol", "admin", "metrics"]  # as released
    assert (key["actor_type"], key["effective_scopes"]) == ("admin", [*key["scopes"], "analyst"])
    assert problem(http.post("/v1/keys", json={"name": "Admin", "scopes": ["enrol"]})) == (422, "invalid_request")


def test_staff_sign_in_is_off_by_default(http, problem):
    assert http.get("/auth/provider").json() == {"name": None}
    assert problem(http.post("/auth/attempts", json={})) == (404, "not_found")
