"""Routes for decision records."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from earmark.api.dependencies import AnalystPrincipal, AppStateDependency, GroupName
from earmark.base.ids import Id
from earmark.groups.record_export import export_records
from earmark.groups.record_marks import set_mark
from earmark.groups.record_queries import list_records, read_record
from earmark.groups.record_summary import summarize_records
from earmark.schemas.records import MarkRequest, Record, RecordFilter, RecordPage, RecordPageQuery, RecordSummary

CSV_MEDIA_TYPE = "text/csv"
# openapi-python-client omits a response that is only CSV.
CSV_CONTENT = {media_type: {"schema": {"type": "string"}} for media_type in (CSV_MEDIA_TYPE, "text/plain")}
FilterQuery = Annotated[RecordFilter, Query()]

router = APIRouter(prefix="/groups/{group}/answers", tags=["privacy"])


@router.get("")
def list_answers(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, query: Annotated[RecordPageQuery, Query()]
) -> RecordPage:
    """List the decision records that match all filters, newest first."""
    return list_records(state, principal, group, query)


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": CSV_CONTENT}})
def export_answers(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, filters: FilterQuery
) -> StreamingResponse:
    """Stream the decision records that match all filters as CSV, newest first."""
    headers = {"Content-Disposition": 'attachment; filename="answers.csv"', "Cache-Control": "no-store"}
    chunks = export_records(state, principal, group, filters)
    return StreamingResponse(chunks, headers=headers, media_type=CSV_MEDIA_TYPE)


@router.get("/summary")
def summarize_answers(
    state: AppStateDependency, _: AnalystPrincipal, group: GroupName, filters: FilterQuery
) -> RecordSummary:
    """Count decisions, reasons and confirmed errors. `superseded` defaults to false."""
    return summarize_records(state, group, filters)


@router.get("/{answer}")
def get_answer(state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, answer: Id) -> Record:
    """Get one decision record."""
    return read_record(state, principal, group, answer)


@router.put("/{answer}/mark")
def mark_answer(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, answer: Id, request: MarkRequest
) -> Record:
    """Mark a decision's caller as confirmed fraud or genuine."""
    return set_mark(state, principal, group, answer, request.mark)


@router.delete("/{answer}/mark", status_code=204)
def unmark_answer(state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, answer: Id) -> None:
    """Remove a decision's mark."""
    set_mark(state, principal, group, answer, None)
