"""Translation of a `RecordFilter` to SQL conditions."""

from typing import Any

from sqlalchemy import ColumnElement, case, false, func, or_, select, true
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.queries import find_speaker, require_group
from earmark.db.tables.privacy import DecisionRecord
from earmark.db.tables.speakers import Speaker, build_name_filter
from earmark.schemas.records import RecordFilter

MAX_INLINED_IDS = 1000
# Where a record of release 0.1.0 lacks a flag, its operation or reason may imply the value.
FLAG_EXPRESSIONS: dict[str, ColumnElement[Any]] = {
    "verification": func.coalesce(
        DecisionRecord.verification, case((DecisionRecord.call != "stream", DecisionRecord.call == "verify"))
    ),
    "watchlist_hit": func.coalesce(
        DecisionRecord.watchlist_hit, case((DecisionRecord.reason == "on_watchlist", true()))
    ),
    "replay": func.coalesce(DecisionRecord.replay, case((DecisionRecord.reason == "replay", true()))),
    "synthetic": DecisionRecord.synthetic.expression,
}


def build_record_conditions(session: Session, group_name: str, filters: RecordFilter) -> list[ColumnElement[bool]]:
    """Return the conditions for the group's unexpired records that match `filters`, or raise `group_not_found`."""
    group, now = require_group(session, group_name), get_utc_now()
    conditions = [DecisionRecord.group_id == group.id, DecisionRecord.expires_at > now]
    if group.has_expired_speakers:  # they await their erasure
        expired_ids = select(Speaker.id).where(Speaker.group_id == group.id, Speaker.expires_at <= now)
        conditions.append(or_(DecisionRecord.speaker_id.is_(None), DecisionRecord.speaker_id.not_in(expired_ids)))
    if filters.since:
        conditions.append(DecisionRecord.at >= filters.since)
    if filters.until:
        conditions.append(DecisionRecord.at < filters.until)
    if filters.speaker:
        speaker = find_speaker(session, group_name, filters.speaker)
        conditions.append(DecisionRecord.speaker_id == speaker.id if speaker else false())
    if filters.search:
        conditions.append(_build_search_filter(session, group.id, filters.search))
    if filters.mark:
        conditions.append(DecisionRecord.mark == (None if filters.mark == "none" else filters.mark))
    for column, expected in (
        (DecisionRecord.call, filters.operation),
        (DecisionRecord.decision, filters.decision),
        (DecisionRecord.reason, filters.reason),
        (DecisionRecord.reference, filters.reference),
    ):
        if expected is not None:
            conditions.append(column == expected)
    if filters.superseded is not None:
        is_latest = DecisionRecord.superseded_by.is_(None)
        conditions.append(~is_latest if filters.superseded else is_latest)
    for name, flag in FLAG_EXPRESSIONS.items():
        if (is_set := getattr(filters, name)) is not None:
            conditions.append(flag.is_(True) if is_set else flag.is_not(True))
    return conditions


def _build_search_filter(session: Session, group_id: Id, text: str) -> ColumnElement[bool]:
    """Inline a few IDs, so that the planner uses the speakers' index instead of scanning the period's records."""
    statement = select(Speaker.id).where(Speaker.group_id == group_id, build_name_filter(text)).correlate(None)
    speaker_ids = session.scalars(statement.limit(MAX_INLINED_IDS + 1)).all()
    return DecisionRecord.speaker_id.in_(speaker_ids if len(speaker_ids) <= MAX_INLINED_IDS else statement)
