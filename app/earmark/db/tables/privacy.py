"""Tables for opt-outs, the audit log and decision records."""

import uuid
from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class OptOut(Table):
    """A name that must not be enrolled again. It outlives its group, which a manifest could recreate."""

    __tablename__ = "opt_outs"

    subject: Mapped[bytes] = mapped_column(primary_key=True)
    group_name: Mapped[str] = mapped_column(index=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    name: Mapped[bytes]  # encrypted


class AuditEvent(Table):
    """An audit log entry. It stores an HMAC instead of the speaker's name, so that it can outlive an erasure."""

    __tablename__ = "audit_events"
    __table_args__ = (Index(None, "at", "id"), Index(None, "action", "at"), Index(None, "group_name", "actor"))

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    at: Mapped[datetime] = mapped_column(default=get_utc_now)
    key_id: Mapped[Id | None]
    actor: Mapped[str]
    action: Mapped[str]
    group_name: Mapped[str | None]
    subject: Mapped[bytes | None] = mapped_column(index=True)
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="SET NULL"), index=True)
    detail: Mapped[str | None]
    changes: Mapped[dict[str, Any] | None]  # {"old": …, "new": …} by field


# With these in the index, Postgres filters and counts records without reading the table, whose rows are much wider.
FILTER_COLUMNS = (
    "expires_at", "superseded_by", "verification", "watchlist_hit", "replay", "synthetic", "call", "decision", "reason",
    "mark",
)  # fmt: skip


class DecisionRecord(Table):
    __tablename__ = "answer_records"
    __table_args__ = (Index(None, "group_id", "at", "id", postgresql_include=FILTER_COLUMNS),)

    id: Mapped[Id] = mapped_column(primary_key=True)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    # The claimed speaker, or else the identified one.
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    key_id: Mapped[Id | None]
    call: Mapped[str]
    reference: Mapped[str | None] = mapped_column(index=True)
    decision: Mapped[str]
    reason: Mapped[str | None]
    score: Mapped[float | None]
    false_match_rate: Mapped[float]
    engine: Mapped[str]
    revision: Mapped[int]
    model: Mapped[str]
    speech_seconds: Mapped[float]
    at: Mapped[datetime]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    # The remaining columns are null in the records of release 0.1.0.
    verification: Mapped[bool | None]
    score_threshold: Mapped[float | None]
    probability: Mapped[float | None]
    snr_db: Mapped[float | None]
    clipped_fraction: Mapped[float | None]
    lost_fraction: Mapped[float | None]
    quality_problems: Mapped[list[str] | None]
    several_voices: Mapped[bool | None]
    replay: Mapped[bool | None]
    synthetic: Mapped[bool | None]
    watchlist_hit: Mapped[bool | None]
    watchlists: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON)  # without speakers; see `WatchlistHit`
    superseded_by: Mapped[Id | None]
    mark: Mapped[str | None]
    marked_at: Mapped[datetime | None]
    marked_by: Mapped[Id | None]


class WatchlistHit(Table):
    """The listed speaker or voice that a decision's caller matched. Its erasure leaves the record's `watchlist_hit`."""

    __tablename__ = "watchlist_hits"

    answer_id: Mapped[Id] = mapped_column(ForeignKey("answer_records.id", ondelete="CASCADE"), primary_key=True)
    watchlist: Mapped[str] = mapped_column(primary_key=True)
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    voiceprint_id: Mapped[Id | None] = mapped_column(
        ForeignKey("listed_voiceprints.id", ondelete="CASCADE"), index=True
    )


class JournalEntry(Table):
    """A decision record on its way to `DecisionRecord`. Read and write it through `Database.journal_engine`.

    It has no foreign key, so that inserting it never waits for a transaction that has locked the group.
    """

    __tablename__ = "decision_journal"

    id: Mapped[Id] = mapped_column(primary_key=True)
    record: Mapped[bytes]  # encrypted
