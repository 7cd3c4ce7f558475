"""Reading decision records: one by its ID, or a filtered page."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from earmark.access.actors import Actor, load_actors
from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.pagination import NewestFirstOrder
from earmark.db.queries import build_unexpired_filter
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.privacy import DecisionRecord, WatchlistHit
from earmark.db.tables.speakers import Speaker
from earmark.groups.record_filters import FLAG_EXPRESSIONS, build_record_conditions
from earmark.groups.records import flush_decision_records
from earmark.schemas.records import Record, RecordFilter, RecordPage, RecordPageQuery
from earmark.state.app_state import AppState

NEWEST_FIRST = NewestFirstOrder(DecisionRecord.at, DecisionRecord.id)


def list_records(state: AppState, principal: Principal, group_name: str, query: RecordPageQuery) -> RecordPage:
    flush_decision_records(state)
    with state.database.read() as session:
        return fetch_record_page(state, session, principal, group_name, query)


def read_record(state: AppState, principal: Principal, group_name: str, record_id: Id) -> Record:
    flush_decision_records(state)
    with state.database.read() as session:
        return require_record(state, session, principal, group_name, record_id)


def require_record(state: AppState, session: Session, principal: Principal, group_name: str, record_id: Id) -> Record:
    conditions = build_record_conditions(session, group_name, RecordFilter())
    if records := _fetch_records(state, session, principal, DecisionRecord.id == record_id, *conditions):
        return records[0]
    detail = f"There is no record {record_id}. Records are deleted when they expire or their speaker is erased."
    raise ApiError(ErrorCode.ANSWER_NOT_FOUND, detail)


def fetch_record_page(
    state: AppState, session: Session, principal: Principal, group_name: str, query: RecordPageQuery
) -> RecordPage:
    conditions = [*build_record_conditions(session, group_name, query), NEWEST_FIRST.build_cursor_filter(query.after)]
    # Selecting the IDs alone permits an index-only scan, which a rare filter must run over the whole period.
    page_ids = select(DecisionRecord.id).where(*conditions).order_by(*NEWEST_FIRST.clauses).limit(query.limit + 1)
    records = _fetch_records(state, session, principal, DecisionRecord.id.in_(page_ids.correlate(None)))
    page, next_cursor = NEWEST_FIRST.split_page(records, query.limit)
    return RecordPage(answers=page, next=next_cursor)


def _fetch_records(
    state: AppState, session: Session, principal: Principal, *conditions: ColumnElement[bool]
) -> list[Record]:
    columns = [FLAG_EXPRESSIONS.get(column.name, column).label(column.name) for column in DecisionRecord.__table__.c]
    statement = select(*columns, Speaker.name.label("speaker")).outerjoin_from(DecisionRecord, Speaker)
    rows = [row._asdict() for row in session.execute(statement.where(*conditions).order_by(*NEWEST_FIRST.clauses))]
    listed_speakers = _fetch_listed_speakers(session, principal, [row["id"] for row in rows if row["watchlist_hit"]])
    actors = load_actors(state, session, [row[name] for row in rows for name in ("key_id", "marked_by")])
    return [_build_record(row, listed_speakers, actors) for row in rows]


def _fetch_listed_speakers(
    session: Session, principal: Principal, record_ids: Sequence[Id]
) -> dict[tuple[Id, str], str]:
    """Return the matched speakers' names by record and watchlist, for the watchlists that `principal` may access."""
    if not record_ids:
        return {}
    listed_name = func.coalesce(Speaker.name, ListedVoiceprint.name)
    expires_at = func.coalesce(Speaker.expires_at, ListedVoiceprint.expires_at)
    rows = session.execute(
        select(WatchlistHit.answer_id, WatchlistHit.watchlist, listed_name)
        .outerjoin(Speaker, Speaker.id == WatchlistHit.speaker_id)
        .outerjoin(ListedVoiceprint, ListedVoiceprint.id == WatchlistHit.voiceprint_id)
        .where(WatchlistHit.answer_id.in_(record_ids), build_unexpired_filter(expires_at))
    )
    return {
        (record_id, watchlist): name for record_id, watchlist, name in rows if principal.can_access_group(watchlist)
    }


def _build_record(
    row: dict[str, Any], listed_speakers: Mapping[tuple[Id, str], str], actors: Mapping[Id | None, Actor]
) -> Record:
    problems = row["quality_problems"]
    watchlists = [
        entry | {"speaker": listed_speakers.get((row["id"], entry["watchlist"]))} for entry in row["watchlists"] or ()
    ]
    # A live call without `key_id` came from either the admin key or a telephony adapter.
    actor = actors.get(row["key_id"]) if row["key_id"] or row["call"] != "stream" else None
    marker = actors.get(row["marked_by"]) if row["mark"] else None
    derived_fields = {
        "actor": actor and actor.name,
        "actor_type": actor and actor.type,
        "marked_by_name": marker and marker.name,
        "marked_by_type": marker and marker.type,
        "claimed_speaker": row["speaker"] if row["verification"] else None,
        "quality": None if problems is None else row | {"problems": problems},
        "watchlists": watchlists,
    }
    return Record.model_validate(row | derived_fields)
