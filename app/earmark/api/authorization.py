"""Scope requirements that routes declare and `AuthMiddleware` enforces."""

from dataclasses import dataclass
from typing import Any

from fastapi import Depends
from fastapi.dependencies.models import Dependant
from starlette.requests import HTTPConnection

from earmark.access.principals import Principal
from earmark.schemas.access import Scope


@dataclass(frozen=True)
class ScopeRequirement:
    """The scopes that a route requires. `AuthMiddleware` enforces them before the body is read."""

    scopes: tuple[Scope, ...] | None  # any one suffices; None if no key is required

    async def __call__(self, connection: HTTPConnection) -> Principal | None:
        return None if self.scopes is None else connection.state.principal


def depend_on_scope(scope: Scope, *alternative_scopes: Scope) -> Any:
    """Return an HTTP or WebSocket dependency that provides the `Principal`, authorized for the path's `group`."""
    return Depends(ScopeRequirement((scope, *alternative_scopes)))


def allow_anonymous() -> Any:
    """Return a dependency that waives the API key, for a route that validates its own token."""
    return Depends(ScopeRequirement(None))


def collect_scope_requirements(dependant: Dependant) -> list[ScopeRequirement]:
    direct_requirements = [dependant.call] if isinstance(dependant.call, ScopeRequirement) else []
    return direct_requirements + [
        requirement
        for subdependency in dependant.dependencies
        for requirement in collect_scope_requirements(subdependency)
    ]
