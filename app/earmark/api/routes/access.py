"""Routes for API keys and staff sessions."""

from typing import Annotated

from fastapi import APIRouter
from sqlalchemy import select

from earmark.access import keys, staff
from earmark.access.principals import Principal, expand_scopes
from earmark.api.authorization import depend_on_scope
from earmark.api.dependencies import AdminPrincipal, AppStateDependency
from earmark.base.ids import Id
from earmark.db.tables.access import ApiKey
from earmark.schemas.access import KeyRequest, Keys, KeyState, NewKey, OwnKey

router = APIRouter(tags=["access"])


@router.get("/key")
async def get_own_key(
    principal: Annotated[Principal, depend_on_scope("identify", "enrol", "metrics", "analyst")],
) -> OwnKey:
    """Get the permissions of the API key or the person that authenticates this request."""
    scopes = expand_scopes(principal.scopes)
    scopes_by_group = {group: expand_scopes(granted) for group, granted in principal.get_permissions_by_group().items()}
    return OwnKey(
        id=principal.key_id,
        name=principal.name,
        actor_type=principal.actor_type,
        # Clients generated from release 0.1.0 reject a fifth scope.
        scopes=[scope for scope in scopes if not (principal.is_admin and scope == "analyst")],
        effective_scopes=[scope for scope in scopes if all(scope in held for held in scopes_by_group.values() if held)],
        group_scopes={group: held for group, held in scopes_by_group.items() if group},
        groups=None if principal.groups is None else sorted(principal.groups),
        scores=principal.can_view_scores,
        calls_per_minute=principal.calls_per_minute,
    )


@router.post("/keys", status_code=201)
def create_key(state: AppStateDependency, principal: AdminPrincipal, request: KeyRequest) -> NewKey:
    """Create an API key. Only this response contains its plaintext."""
    return keys.create_key(state, principal, request)


@router.get("/keys")
def list_keys(state: AppStateDependency, _: AdminPrincipal) -> Keys:
    """List all API keys, including revoked ones, oldest first."""
    with state.database.read() as session:
        api_keys = session.scalars(select(ApiKey).order_by(ApiKey.created_at))
        return Keys(keys=[KeyState.model_validate(key) for key in api_keys])


@router.delete("/keys/{key_id}", status_code=204)
def revoke_key(state: AppStateDependency, principal: AdminPrincipal, key_id: Id) -> None:
    """Revoke an API key. Every replica rejects it within about one second."""
    keys.revoke_key(state, principal, key_id)


@router.delete("/staff/{person_id}/sessions", status_code=204)
def end_staff_sessions(state: AppStateDependency, principal: AdminPrincipal, person_id: Id) -> None:
    """Sign a person out everywhere. `person_id` is the `key_id` of their audit events."""
    staff.end_sessions(state, principal, person_id)
