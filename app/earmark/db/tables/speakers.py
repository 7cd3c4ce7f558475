"""Tables for speakers and their enrollment recordings."""

import uuid
from datetime import datetime

from sqlalchemy import ColumnElement, ForeignKey, Index, UniqueConstraint, exists
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.base.search import fold_text
from earmark.db.tables.base import Table


def _compute_search_name(context: DefaultExecutionContext) -> str:
    return fold_text(context.get_current_parameters()["name"])  # type: ignore[no-untyped-call]


class Speaker(Table):
    __tablename__ = "speakers"
    __table_args__ = (
        UniqueConstraint("group_id", "name"),
        Index(None, "group_id", "revision"),
        Index(None, "group_id", "expires_at"),
    )

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    name: Mapped[str]
    search_name: Mapped[str] = mapped_column(default=_compute_search_name, server_default="")
    revision: Mapped[int]  # the group's revision when this speaker's recordings last changed
    erased_revision: Mapped[int] = mapped_column(default=0)  # the group's revision at the last recording erasure
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    consent: Mapped[str | None]
    consented_at: Mapped[datetime | None]
    expires_at: Mapped[datetime | None]
    failed_verifications: Mapped[int] = mapped_column(server_default="0")  # consecutive
    throttled_until: Mapped[datetime | None]
    # Leases of the worker that is fitting this speaker's model, for the active version and for a staged one.
    training_leased_until: Mapped[datetime | None]
    refit_leased_until: Mapped[datetime | None]


class Recording(Table):
    __tablename__ = "recordings"
    __table_args__ = (UniqueConstraint("speaker_id", "digest"),)

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    speaker_id: Mapped[Id] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"))
    digest: Mapped[bytes]
    held: Mapped[bool]  # excluded from training until it is confirmed
    reference: Mapped[str | None]
    seconds: Mapped[float]
    speech_seconds: Mapped[float]
    snr_db: Mapped[float]
    clipping: Mapped[float]
    flags: Mapped[list[str]]
    sounds_like_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="SET NULL"), index=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    # Encrypted FLAC. It follows the small columns so that SQLite can read them without loading it.
    audio: Mapped[bytes] = mapped_column(deferred=True)
    # Encrypted safetensors: the clip embeddings that the upload's checks computed, which training reuses.
    embeddings: Mapped[bytes | None] = mapped_column(deferred=True)
    # The remaining columns are deferred because SQLite stores them after `audio`.
    uploader_id: Mapped[Id | None] = mapped_column(deferred=True)  # of a key or a person
    uploader_name: Mapped[str | None] = mapped_column(deferred=True)  # of a principal that has no ID
    confirmed_flags: Mapped[list[str]] = mapped_column(server_default="[]", deferred=True)


HAS_USABLE_RECORDING = exists().where(Recording.speaker_id == Speaker.id, ~Recording.held)


def build_name_filter(text: str) -> ColumnElement[bool]:
    """Match the speakers whose name contains `text`, ignoring case and accents."""
    return Speaker.search_name.contains(fold_text(text), autoescape=True)
