"""Counts of a group's decisions, reasons and confirmed errors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from sqlalchemy import Row, func, select, text

from earmark.db.tables.privacy import DecisionRecord
from earmark.groups.record_filters import FLAG_EXPRESSIONS, build_record_conditions
from earmark.groups.records import flush_decision_records
from earmark.schemas.records import RecordCounts, RecordFilter, RecordSummary
from earmark.state.app_state import AppState
from earmark_core.decision.rule import Decision

GROUPING_COLUMNS = (
    DecisionRecord.call,
    DecisionRecord.decision,
    DecisionRecord.reason,
    DecisionRecord.mark,
    FLAG_EXPRESSIONS["verification"].label("is_verification"),
)
# A filtered count costs less per row than another grouping column.
COUNT_COLUMNS = (
    func.count().label("record_count"),
    func.count().filter(FLAG_EXPRESSIONS["watchlist_hit"]).label("watchlist_hit_count"),
    func.count().filter(FLAG_EXPRESSIONS["replay"]).label("replay_count"),
    func.count().filter(FLAG_EXPRESSIONS["synthetic"]).label("synthetic_count"),
)


def summarize_records(state: AppState, group_name: str, filters: RecordFilter) -> RecordSummary:
    """Unless `filters` selects superseded records, each evaluation of a live call counts once, by its last result."""
    flush_decision_records(state)
    filters = filters.model_copy(update={"superseded": bool(filters.superseded)})
    with state.database.read() as session:
        conditions = build_record_conditions(session, group_name, filters)
        if state.database.is_postgres:  # for a long period it would read the table, which is larger than the index
            session.execute(text("SET LOCAL enable_seqscan = off"))
        statement = select(*GROUPING_COLUMNS, *COUNT_COLUMNS).where(*conditions).group_by(*GROUPING_COLUMNS)
        rows = session.execute(statement).all()
    return RecordSummary(
        since=filters.since,
        until=filters.until,
        total=_sum_counts(rows),
        verifications=_sum_counts([row for row in rows if row.is_verification]),
        operations={
            operation: _sum_counts([row for row in rows if row.call == operation])
            for operation in sorted({row.call for row in rows})
        },
    )


def _sum_counts(rows: Sequence[Row[*tuple[Any, ...]]]) -> RecordCounts:
    decisions, reasons = Counter(dict.fromkeys(get_args(Decision), 0)), Counter[str]()
    for row in rows:
        decisions[row.decision] += row.record_count
        if row.reason:
            reasons[row.reason] += row.record_count
    return RecordCounts(
        answers=decisions.total(),
        decisions=decisions,
        acceptance_rate=decisions["match"] / decisions.total() if rows else None,
        reasons=dict(reasons.most_common()),
        watchlist_hits=sum(row.watchlist_hit_count for row in rows),
        replays=sum(row.replay_count for row in rows),
        synthetic=sum(row.synthetic_count for row in rows),
        confirmed_fraud=sum(row.record_count for row in rows if row.mark == "fraud"),
        confirmed_genuine=sum(row.record_count for row in rows if row.mark == "genuine"),
        false_accepts=sum(row.record_count for row in rows if row.mark == "fraud" and row.decision == "match"),
        false_rejects=sum(row.record_count for row in rows if row.mark == "genuine" and row.decision != "match"),
    )
