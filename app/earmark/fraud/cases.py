"""Queries and changes of fraud cases and retained voiceprints, for analysts."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, and_, delete, distinct, func, select
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.pagination import NewestFirstOrder
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.fraud import FraudCase, ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker, build_name_filter
from earmark.schemas.cases import Case, CasePage, CaseStatus, CaseSummary, FailedCallPage, Voiceprint
from earmark.state.app_state import AppState

MIN_CASE_ACCOUNTS = 2
MAX_CASE_VOICEPRINTS = 1000  # in a response
CASE_ORDER = NewestFirstOrder(FraudCase.created_at, FraudCase.id)
VOICEPRINT_ORDER = NewestFirstOrder(RetainedVoiceprint.created_at, RetainedVoiceprint.id)


def build_visible_filter() -> ColumnElement[bool]:
    """Exclude what has expired but is not deleted yet. The statement must join `Speaker`."""
    return and_(build_unexpired_filter(RetainedVoiceprint.expires_at), build_unexpired_filter())


def select_voiceprints(group_id: Id, *conditions: ColumnElement[bool]) -> Select[RetainedVoiceprint, str]:
    """Select the group's unexpired voiceprints, each with its speaker's name."""
    statement = select(RetainedVoiceprint, Speaker.name).join(Speaker)
    return statement.where(RetainedVoiceprint.group_id == group_id, build_visible_filter(), *conditions)


def build_voiceprint(row: RetainedVoiceprint, speaker_name: str) -> Voiceprint:
    fields = {name: getattr(row, name) for name in Voiceprint.model_fields if name != "speaker"}
    return Voiceprint(**fields, speaker=speaker_name)


def read_case_summaries(
    session: Session, group: Group, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[CaseSummary]:
    """Return the cases that still span `MIN_CASE_ACCOUNTS` accounts, newest first."""
    account_count = func.count(distinct(RetainedVoiceprint.speaker_id))
    statement = (
        select(
            FraudCase.__table__,
            account_count.label("accounts"),
            func.count().filter(RetainedVoiceprint.source == "call").label("calls"),
            func.count().filter(RetainedVoiceprint.source == "enrollment").label("enrollments"),
        )
        .select_from(FraudCase)
        .join(RetainedVoiceprint)
        .join(Speaker)
        .where(FraudCase.group_id == group.id, build_visible_filter(), *conditions)
        .group_by(FraudCase.created_at, FraudCase.id)
        .having(account_count >= MIN_CASE_ACCOUNTS)
        .order_by(*CASE_ORDER.clauses)
        .limit(limit)
    )
    return [CaseSummary(**row, group=group.name) for row in session.execute(statement).mappings()]


def require_case(session: Session, group: Group, case_id: Id) -> CaseSummary:
    if summaries := read_case_summaries(session, group, FraudCase.id == case_id):
        return summaries[0]
    detail = f"There is no case {case_id}. It may have been merged into another, or its calls may have expired."
    raise ApiError(ErrorCode.CASE_NOT_FOUND, detail)


def require_failed_call(session: Session, group: Group, call_id: Id) -> tuple[RetainedVoiceprint, str]:
    """Return the call with this ID, or with this decision record, and its claimed speaker's name."""
    has_id = (RetainedVoiceprint.id == call_id) | (RetainedVoiceprint.answer_id == call_id)
    if row := session.execute(select_voiceprints(group.id, has_id, RetainedVoiceprint.source == "call")).first():
        return row[0], row[1]
    detail = f"There is no failed call {call_id} in {group.name!r}. Calls are kept for the group's `failed_call_days`."
    raise ApiError(ErrorCode.CALL_NOT_FOUND, detail)


def list_cases(
    state: AppState,
    group_name: str,
    status: CaseStatus | None,
    speaker: str | None,
    limit: int,
    after: Id | None,
    search: str | None = None,
) -> CasePage:
    with state.database.read() as session:
        group = require_group(session, group_name)
        conditions = [CASE_ORDER.build_cursor_filter(after)]
        if status:
            conditions.append(FraudCase.status == status)
        if speaker_conditions := _build_speaker_conditions(group, speaker, search):
            members = select_voiceprints(group.id, *speaker_conditions)
            conditions.append(FraudCase.id.in_(members.with_only_columns(RetainedVoiceprint.case_id).correlate(None)))
        cases, next_cursor = CASE_ORDER.split_page(
            read_case_summaries(session, group, *conditions, limit=limit + 1), limit
        )
    return CasePage(cases=cases, next=next_cursor)


def read_case(state: AppState, group_name: str, case_id: Id) -> Case:
    with state.database.read() as session:
        group = require_group(session, group_name)
        summary = require_case(session, group, case_id)
        members = _read_newest(session, group, [RetainedVoiceprint.case_id == case_id], MAX_CASE_VOICEPRINTS)
    return Case(**dict(summary), voiceprints=members)


def set_case_status(state: AppState, principal: Principal, group_name: str, case_id: Id, status: CaseStatus) -> Case:
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        if (previous_status := require_case(session, group, case_id).status) != status:
            session.get_one(FraudCase, case_id).status = status
            detail, changes = f"{case_id} {status}", {"status": (previous_status, status)}
            add_audit_event(state, session, principal, "change_case", group_name, detail=detail, changes=changes)
    return read_case(state, group_name, case_id)


def list_failed_calls(
    state: AppState, group_name: str, speaker: str | None, limit: int, after: Id | None, search: str | None = None
) -> FailedCallPage:
    conditions = [RetainedVoiceprint.source == "call", VOICEPRINT_ORDER.build_cursor_filter(after)]
    with state.database.read() as session:
        group = require_group(session, group_name)
        conditions += _build_speaker_conditions(group, speaker, search)
        calls, next_cursor = VOICEPRINT_ORDER.split_page(_read_newest(session, group, conditions, limit + 1), limit)
        is_pending = RetainedVoiceprint.search_due_at.is_not(None)
        pending_count = session.scalar(select(func.count()).where(RetainedVoiceprint.group_id == group.id, is_pending))
    return FailedCallPage(calls=calls, pending=pending_count or 0, next=next_cursor)


def read_failed_call(state: AppState, group_name: str, call_id: Id) -> Voiceprint:
    with state.database.read() as session:
        return build_voiceprint(*require_failed_call(session, require_group(session, group_name), call_id))


def erase_failed_call(state: AppState, principal: Principal, group_name: str, call_id: Id) -> None:
    with state.database.write() as session:
        row, _ = require_failed_call(session, require_group(session, group_name, lock=True), call_id)
        remove_failed_call(session, row.id)
        add_audit_event(state, session, principal, "erase_failed_call", group_name, detail=str(row.id))
    state.database.checkpoint_wal()


def remove_failed_call(session: Session, voiceprint_id: Id) -> None:
    """Delete a retained voiceprint, and its copies on watchlists."""
    session.execute(delete(ListedVoiceprint).filter_by(source_id=voiceprint_id))
    session.execute(delete(RetainedVoiceprint).filter_by(id=voiceprint_id))


def _build_speaker_conditions(group: Group, name: str | None, search: str | None) -> list[ColumnElement[bool]]:
    conditions = [Speaker.name == name] if name else []
    if search:
        conditions.append(build_name_filter(search))
    return [Speaker.group_id == group.id, *conditions] if conditions else []


def _read_newest(
    session: Session, group: Group, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[Voiceprint]:
    statement = select_voiceprints(group.id, *conditions)
    statement = statement.order_by(*VOICEPRINT_ORDER.clauses).limit(limit)
    return [build_voiceprint(row, speaker_name) for row, speaker_name in session.execute(statement)]
