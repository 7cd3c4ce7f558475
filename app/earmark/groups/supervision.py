"""A group's throttled speakers, and its decisions over time."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import Row, bindparam, func, select

from earmark.base.clock import get_utc_now
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.privacy import DecisionRecord
from earmark.db.tables.speakers import Speaker
from earmark.groups.record_filters import FLAG_EXPRESSIONS, build_record_conditions
from earmark.groups.records import flush_decision_records
from earmark.schemas.records import RecordFilter
from earmark.schemas.supervision import (
    AcceptanceInterval,
    AcceptanceQuery,
    AcceptanceSeries,
    DecisionCounts,
    Lockout,
    LockoutList,
)
from earmark.state.app_state import AppState

GROUPING_COLUMNS = (DecisionRecord.decision, FLAG_EXPRESSIONS["verification"].label("is_verification"))
INTERVAL_COUNTS_QUERY = (
    select(
        *GROUPING_COLUMNS,
        func.count().label("record_count"),
        func.count().filter(FLAG_EXPRESSIONS["watchlist_hit"]).label("watchlist_hit_count"),
    )
    .where(DecisionRecord.at >= bindparam("since"), DecisionRecord.at < bindparam("until"))
    .group_by(*GROUPING_COLUMNS)
)


def list_lockouts(state: AppState, group_name: str, limit: int) -> LockoutList:
    with state.database.read() as session:
        rows = session.execute(
            select(Speaker.name, Speaker.failed_verifications, Speaker.throttled_until, func.count().over())
            .where(Speaker.group_id == require_group(session, group_name).id, build_unexpired_filter())
            .where(Speaker.throttled_until > get_utc_now())
            .order_by(Speaker.failed_verifications.desc(), Speaker.name)
            .limit(limit)
        ).all()
    lockouts = [
        Lockout(speaker=name, failed_verifications=failure_count, throttled_until=throttled_until)
        for name, failure_count, throttled_until, _ in rows
    ]
    return LockoutList(lockouts=lockouts, total=rows[0][-1] if rows else 0)


def count_decisions_by_interval(state: AppState, group_name: str, query: AcceptanceQuery) -> AcceptanceSeries:
    """Each evaluation of a live call counts once, by its last result."""
    flush_decision_records(state)
    interval = timedelta(seconds=query.interval_seconds)
    start_time = query.since or get_utc_now() - query.intervals * interval
    intervals = []
    with state.database.read() as session:
        conditions = build_record_conditions(session, group_name, RecordFilter(superseded=False))
        statement = INTERVAL_COUNTS_QUERY.where(*conditions)
        # One index range per interval needs no date arithmetic, which differs between the databases.
        for index in range(query.intervals):
            period = {"since": start_time + index * interval, "until": start_time + (index + 1) * interval}
            rows = session.execute(statement, period).all()
            intervals.append(
                AcceptanceInterval(
                    **period,
                    verifications=_sum_decisions([row for row in rows if row.is_verification]),
                    identifications=_sum_decisions([row for row in rows if not row.is_verification]),
                    watchlist_hits=sum(row.watchlist_hit_count for row in rows),
                )
            )
    return AcceptanceSeries(intervals=intervals)


def _sum_decisions(rows: Sequence[Row[*tuple[Any, ...]]]) -> DecisionCounts:
    counts = Counter(dict.fromkeys(DecisionCounts.model_fields, 0))
    for row in rows:
        counts[row.decision] += row.record_count
    return DecisionCounts(**counts)
