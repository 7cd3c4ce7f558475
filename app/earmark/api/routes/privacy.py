"""Routes for subject export, opt-outs and the audit log."""

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from sqlalchemy import select

from earmark.api.dependencies import AdminPrincipal, AppStateDependency, GroupName, SpeakerName
from earmark.backup import subject_export
from earmark.base.search import fold_text
from earmark.db.tables.privacy import OptOut
from earmark.groups.history import read_audit_events
from earmark.schemas.groups import SearchText
from earmark.schemas.privacy import EventPage, EventQuery, OptedOut, OptOutPage
from earmark.training import opt_outs

ZIP_MEDIA_TYPE = "application/zip"

router = APIRouter(tags=["privacy"])


@router.get(
    "/groups/{group}/speakers/{speaker}/export",
    response_class=StreamingResponse,
    responses={200: {"content": {ZIP_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}},
)
def export_speaker(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName
) -> StreamingResponse:
    """Export all data stored about a person as a ZIP file: `data.json`, recordings and models."""
    headers = {"Content-Disposition": 'attachment; filename="speaker.zip"', "Cache-Control": "no-store"}
    chunks = subject_export.export_speaker(state, principal, group, speaker)
    return StreamingResponse(chunks, headers=headers, media_type=ZIP_MEDIA_TYPE)


@router.put("/groups/{group}/opt-outs/{speaker}", status_code=204)
def opt_out(state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName) -> None:
    """Erase the speaker if enrolled, and prevent enrollments and imports from recreating them."""
    opt_outs.opt_out_speaker(state, principal, group, speaker)


@router.delete("/groups/{group}/opt-outs/{speaker}", status_code=204)
def lift_opt_out(state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName) -> None:
    """Remove an opt-out, so that the person can be enrolled again."""
    opt_outs.remove_opt_out(state, principal, group, speaker)


@router.get("/groups/{group}/opt-outs")
def list_opt_outs(
    state: AppStateDependency,
    _: AdminPrincipal,
    group: GroupName,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(pattern=r"^[0-9a-f]{64}$", description="The previous page's `next`")] = None,
    search: Annotated[SearchText | None, Query(description="Part of the name, in any case or accents")] = None,
) -> OptOutPage:
    """List the group's opt-outs."""
    statement = select(OptOut).where(OptOut.group_name == group, OptOut.subject > bytes.fromhex(after or ""))
    with state.database.read() as session:
        rows = session.scalars(statement.order_by(OptOut.subject).limit(None if search else limit + 1)).all()
    # The names are encrypted, so the database cannot search them.
    named_rows = ((row, opt_outs.decrypt_speaker_name(state.cipher, row)) for row in rows)
    folded_search = fold_text(search or "")
    page = list(islice(((row, name) for row, name in named_rows if folded_search in fold_text(name)), limit + 1))
    entries = [OptedOut(speaker=name, created_at=row.created_at) for row, name in page[:limit]]
    return OptOutPage(opt_outs=entries, next=page[-2][0].subject.hex() if len(page) > limit else None)


@router.get("/audit")
def read_audit_log(state: AppStateDependency, _: AdminPrincipal, query: Annotated[EventQuery, Query()]) -> EventPage:
    """List audit events, such as enrollments, exports, erasures and changes, newest first."""
    return read_audit_events(state, query)
