"""Vacuuming of the SQLite file after erasures.

`secure_delete` zeroes a row at its current location. If SQLite has moved the row between pages, a fragment can remain
in the unallocated area of the old page, which only VACUUM clears: `incremental_vacuum` releases only whole free pages.
"""

from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from earmark.backup.erasures import ERASURE_ACTIONS
from earmark.base.clock import get_utc_now
from earmark.db.connection import Database
from earmark.db.metadata import read_metadata, set_metadata
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent, DecisionRecord
from earmark.db.tables.streaming import LiveCall

DELETING_ACTIONS = (*ERASURE_ACTIONS, "erase_failed_call", "erase_listed_voice", "import_deployment", "rotate_key")
# VACUUM blocks writers, so the minimum interval between attempts is proportional to the file size.
VACUUM_BUDGET_BYTES_PER_S = 100_000
MAX_VACUUM_INTERVAL = timedelta(hours=24)
# A larger file blocks writers for over a second or so. Its VACUUM waits for `IDLE_PERIOD` without calls.
MAX_UNDEFERRED_BYTES = 100_000_000
IDLE_PERIOD = timedelta(minutes=5)
DEFAULT_TIMESTAMP = "2000-01-01T00:00:00+00:00"


def vacuum_if_due(database: Database) -> None:
    if database.is_postgres:
        return
    with database.read() as session:
        metadata = read_metadata(session)
        last_vacuum_at = datetime.fromisoformat(metadata.get("rewritten", DEFAULT_TIMESTAMP))
        last_attempt_at = datetime.fromisoformat(metadata.get("rewrite_tried", DEFAULT_TIMESTAMP))
        first_erasure_at = session.scalar(
            select(func.min(AuditEvent.at)).where(
                AuditEvent.action.in_(DELETING_ACTIONS), AuditEvent.at > last_vacuum_at
            )
        )
        now, file_bytes = get_utc_now(), database.sqlite_path.stat().st_size
        min_interval = min(timedelta(seconds=file_bytes / VACUUM_BUDGET_BYTES_PER_S), MAX_VACUUM_INTERVAL)
        if not first_erasure_at or now < last_attempt_at + min_interval:
            return
        is_deferrable = file_bytes > MAX_UNDEFERRED_BYTES and now < first_erasure_at + MAX_VACUUM_INTERVAL
        if is_deferrable and _has_calls_since(session, now - IDLE_PERIOD):
            return
    with database.write() as session:
        set_metadata(session, "rewrite_tried", started_at := get_utc_now().isoformat())
    with database.engine.execution_options(begin="VACUUM").begin():
        pass
    with database.write() as session:
        set_metadata(session, "rewritten", started_at)


def _has_calls_since(session: Session, start_time: datetime) -> bool:
    """Return whether a call is live, or a decision was recorded after `start_time`."""
    has_decision = select(DecisionRecord.id).where(DecisionRecord.group_id == Group.id, DecisionRecord.at > start_time)
    queries = select(Group.id).where(has_decision.exists()), select(LiveCall.id).filter_by(state="live")
    return any(session.scalar(query.limit(1)) for query in queries)
