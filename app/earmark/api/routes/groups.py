"""Routes for groups."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from earmark.api.dependencies import AdminPrincipal, AppStateDependency, GroupName, GroupReaderPrincipal, Pagination
from earmark.db.tables.groups import Group
from earmark.enrollment import manifest_preview, review
from earmark.groups import service
from earmark.schemas.groups import GroupPage, GroupSettings, GroupState, Name
from earmark.schemas.manifests import ManifestPreview, ManifestPreviewRequest
from earmark.schemas.speakers import HeldRecordingPage, UndoneUpdates, UtcTimestamp

router = APIRouter(prefix="/groups", tags=["groups"])


@router.get("")
def list_groups(state: AppStateDependency, principal: GroupReaderPrincipal, pagination: Pagination) -> GroupPage:
    """List the groups that the API key can access."""
    statement = select(Group) if principal.groups is None else select(Group).where(Group.name.in_(principal.groups))
    with state.database.read() as session:
        groups, next_cursor = pagination.fetch_page(session, statement, Group.name)
    return GroupPage(groups=[service.build_group_state(state, group) for group in groups], next=next_cursor)


@router.put("/{group}")
def put_group(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, settings: GroupSettings | None = None
) -> GroupState:
    """Create a group or update its settings. If necessary, its models are retrained in the background."""
    return service.configure_group(state, principal, group, settings or GroupSettings())


@router.get("/{group}")
async def get_group(
    state: AppStateDependency,
    _: GroupReaderPrincipal,
    group: GroupName,
    wait: Annotated[bool, Query(description="Wait up to two minutes until all prior changes are trained")] = False,
) -> GroupState:
    """Get a group's settings and training state."""
    group_row = await run_in_threadpool(service.read_group, state, group)
    if wait:
        group_row = await service.wait_until_trained(state, group, group_row.revision)
    return service.build_group_state(state, group_row)


@router.delete("/{group}", status_code=204)
def delete_group(state: AppStateDependency, principal: AdminPrincipal, group: GroupName) -> None:
    """Erase a group with all its speakers, recordings and models."""
    service.delete_group(state, principal, group)


@router.post("/{group}/rebuild", status_code=202)
def rebuild_group(state: AppStateDependency, _: AdminPrincipal, group: GroupName) -> GroupState:
    """Retrain all of the group's models from its recordings."""
    return service.rebuild_group(state, group)


@router.get("/{group}/held-recordings")
def list_held_recordings(
    state: AppStateDependency, _: AdminPrincipal, group: GroupName, pagination: Pagination
) -> HeldRecordingPage:
    """List the recordings that wait for an admin to confirm or erase them, oldest first."""
    return review.list_held_recordings(state, group, pagination.limit, pagination.after)


@router.post("/{group}/manifest-preview")
async def preview_manifest(
    state: AppStateDependency, _: AdminPrincipal, group: GroupName, request: ManifestPreviewRequest
) -> ManifestPreview:
    """Parse a CSV enrollment manifest as `earmark enroll` does. Nothing is stored, and the group need not exist."""
    return await state.executor.bulk.run(lambda: manifest_preview.preview_manifest(request))


@router.delete("/{group}/voiceprint-updates")
def undo_voiceprint_updates(
    state: AppStateDependency,
    principal: AdminPrincipal,
    group: GroupName,
    speaker: Annotated[Name | None, Query(description="By default, every speaker")] = None,
    since: Annotated[UtcTimestamp | None, Query(description="Keeps the updates made before this time")] = None,
) -> UndoneUpdates:
    """Erase the calls that `update_voiceprints` added. Their speakers are excluded from results until retrained."""
    return UndoneUpdates(erased_recordings=review.undo_voiceprint_updates(state, principal, group, speaker, since))
