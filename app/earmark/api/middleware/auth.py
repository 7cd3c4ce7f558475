"""Authentication, authorization, rate limiting and query validation of a request, before its body is read."""

import base64
import time
import unicodedata
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from re import Pattern

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.access.keys import AdminKey, authenticate_key
from earmark.access.principals import Principal, make_unauthorized_error
from earmark.access.rate_limits import RateLimiter
from earmark.api.authorization import ScopeRequirement, collect_scope_requirements
from earmark.api.problems import build_error_response
from earmark.api.protocols import CONNECTION_STATE_KEY
from earmark.api.query_validation import collect_query_parameters, validate_query
from earmark.base.admission import current_connection, mark_authenticated
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, to_api_error
from earmark.state.app_state import AppState

WEBSOCKET_METHOD = "WEBSOCKET"  # a pseudo-method, since WebSocket scopes have none
KEY_CHECK_RETRY_DELAY_S = 2  # in a database outage, each audio frame would otherwise wait for a failed connection


@dataclass(frozen=True)
class RouteRule:
    path: str
    pattern: Pattern[str]
    methods: frozenset[str]
    requirements: list[ScopeRequirement]  # all must be met; empty for a public route
    query_parameters: dict[str, bool] | None  # None if any query is accepted


@cache
def get_route_rules(app: FastAPI) -> list[RouteRule]:
    """Return each route's scope requirements, in routing order. Routes under /v1 default to the admin scope."""
    route_rules = []
    for route in iter_route_contexts(app.routes):
        if route.path and (dependant := getattr(route, "dependant", None)):
            default_requirement = ScopeRequirement(("admin",) if route.path.startswith("/v1") else None)
            declared_requirements = collect_scope_requirements(dependant) or [default_requirement]
            requirements = [requirement for requirement in declared_requirements if requirement.scopes]
            methods = frozenset(route.methods or [WEBSOCKET_METHOD])
            parameters = collect_query_parameters(dependant)
            # Browsers, probes and telephony providers add parameters of their own to keyless URLs.
            is_strict = route.path.startswith("/v1") and bool(requirements or parameters)
            rule = RouteRule(route.path, route.path_regex, methods, requirements, parameters if is_strict else None)
            route_rules.append(rule)
    return route_rules


class AuthMiddleware:
    def __init__(self, app: ASGIApp, state: AppState, admin_key: AdminKey) -> None:
        self._app, self._state, self._admin_key = app, state, admin_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        current_connection.set(scope.setdefault("state", {}).get(CONNECTION_STATE_KEY))
        try:
            is_authenticated = await self._authorize_request(scope, headers)
            if is_authenticated and scope["type"] == "websocket":
                receive = _close_on_revocation(receive, send, lambda: self._authenticate_request(scope, headers))
        except (ApiError, *DATABASE_OUTAGE_ERRORS) as error:
            return await build_error_response(to_api_error(error))(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _authorize_request(self, scope: Scope, headers: Headers) -> bool:
        """Raise `ApiError` if the request is not permitted. Return whether its route requires a key."""
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        method = scope.get("method", WEBSOCKET_METHOD).replace("HEAD", "GET")
        for rule in get_route_rules(scope["app"]):
            if method in rule.methods and (match := rule.pattern.match(path)):
                break
        else:
            # The router might match a path that no rule does, so only the admin key may proceed.
            if path.startswith("/v1") and (await self._admit_request(scope, headers)).key_id:
                raise ApiError(ErrorCode.NOT_FOUND, "No route matches this method and path.")
            return False
        if rule.requirements:
            principal = await self._admit_request(scope, headers)
            group = match.groupdict().get("group")
            group = group and unicodedata.normalize("NFC", group)
            for requirement in rule.requirements:
                principal = scope["state"]["principal"] = principal.select_permissions(group, requirement.scopes or ())
                principal.require_any_scope(requirement.scopes or (), group)
            await self._state.get_component(RateLimiter).consume_token(self._state.database, principal)
        if rule.query_parameters is not None and (query_string := scope.get("query_string")):
            validate_query(query_string, rule.query_parameters)
        return bool(rule.requirements)

    async def _admit_request(self, scope: Scope, headers: Headers) -> Principal:
        """Authenticate the request, and lift the limits on unauthenticated connections from it."""
        principal = scope["state"]["principal"] = await self._authenticate_request(scope, headers)
        mark_authenticated()
        return principal

    async def _authenticate_request(self, scope: Scope, headers: Headers) -> Principal:
        return await authenticate_key(self._state, self._admin_key, _extract_key(scope, headers))


def _extract_key(scope: Scope, headers: Headers) -> str:
    """Return the bearer token. A WebSocket handshake may instead use the headers that telephony systems can send."""
    scheme, credentials = get_authorization_scheme_param(headers.get("authorization"))
    if scheme.lower() == "bearer":
        return credentials
    if scope["type"] == "websocket":
        if scheme.lower() == "basic":  # the key is the password
            with suppress(ValueError):
                return base64.b64decode(credentials).decode().partition(":")[2]
        elif key := headers.get("x-api-key"):
            return key
    raise make_unauthorized_error()


def _close_on_revocation(receive: Receive, send: Send, check_key: Callable[[], Awaitable[Principal]]) -> Receive:
    retry_time_s = 0.0

    async def receive_with_key_check() -> Message:
        nonlocal retry_time_s
        message = await receive()
        if message["type"] == "websocket.receive" and time.monotonic() >= retry_time_s:
            try:
                await check_key()
            except ApiError:
                await send({"type": "websocket.close", "code": 1008, "reason": "The key was revoked."})
                return {"type": "websocket.disconnect", "code": 1008}
            except DATABASE_OUTAGE_ERRORS:  # the database may recover before the live call next needs it
                retry_time_s = time.monotonic() + KEY_CHECK_RETRY_DELAY_S
        return message

    return receive_with_key_check
