"""Tables for audio fingerprints, retained voiceprints, cases and listed voices."""

import secrets
import uuid
from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table

NO_NETWORK = ""  # of an enrollment's voiceprint that was erased, and is not computed again yet


class Fingerprint(Table):
    """The fingerprint of an enrollment recording (deleted with it) or of a verified call (deleted on expiry)."""

    __tablename__ = "fingerprints"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    speaker_id: Mapped[Id] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    recording_id: Mapped[Id | None] = mapped_column(ForeignKey("recordings.id", ondelete="CASCADE"), index=True)
    attempt: Mapped[bytes | None]  # a digest that is equal for retries of one request
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    expires_at: Mapped[datetime | None] = mapped_column(index=True)
    marks: Mapped[bytes] = mapped_column(deferred=True)  # encrypted


class FraudCase(Table):
    """One voice on several accounts. Change it, or its members, only while its group is locked."""

    __tablename__ = "fraud_cases"
    __table_args__ = (Index(None, "group_id", "created_at", "id"),)

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    status: Mapped[str] = mapped_column(default="open")
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    updated_at: Mapped[datetime] = mapped_column(default=get_utc_now)


def generate_index_key() -> int:
    return secrets.randbits(63)


class StoredVoiceprint(Table):
    """One embedding. A new value gets a new `index_key`, which identifies it in the memory of every process."""

    __abstract__ = True

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    index_key: Mapped[int] = mapped_column(BigInteger, unique=True, default=generate_index_key)
    network: Mapped[str]  # "NAME:DIGEST" of the network that computed the embedding
    speech_seconds: Mapped[float]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    expires_at: Mapped[datetime | None] = mapped_column(index=True)
    embedding: Mapped[bytes] = mapped_column(deferred=True)  # encrypted float16, whose owner is the group


class RetainedVoiceprint(StoredVoiceprint):
    """The voiceprint of a failed verification of `speaker_id`, or of that speaker's enrollment."""

    __tablename__ = "retained_voiceprints"
    __table_args__ = (
        Index(None, "group_id", "network", "index_key"),
        Index(None, "group_id", "source", "created_at", "id"),
    )

    # Not a foreign key, so that a verification never waits for the group's lock. Deletion cascades through the speaker.
    group_id: Mapped[Id]
    speaker_id: Mapped[Id] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    source: Mapped[str]  # "call" or "enrollment"
    speaker_revision: Mapped[int | None]  # of an enrollment
    answer_id: Mapped[Id | None] = mapped_column(index=True)  # a call's decision record, which expires independently
    reference: Mapped[str | None]
    search_due_at: Mapped[datetime | None] = mapped_column(index=True)  # None once its links were searched for
    case_id: Mapped[Id | None] = mapped_column(ForeignKey("fraud_cases.id", ondelete="SET NULL"), index=True)


class ListedVoiceprint(StoredVoiceprint):
    """A copy of a retained voiceprint on the watchlist `group_id`. Those that share a `name` are one voice."""

    __tablename__ = "listed_voiceprints"
    __table_args__ = (
        UniqueConstraint("group_id", "name", "source_id"),
        Index(None, "group_id", "network", "index_key"),
    )

    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    name: Mapped[str]
    source_id: Mapped[Id]  # the retained voiceprint, which the copy outlives
    # Set for the copy of an enrollment, which is that speaker's own voice.
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
