"""The table of groups."""

import uuid
from datetime import datetime
from typing import Any

from sqlalchemy import column, exists, table
from sqlalchemy.orm import Mapped, column_property, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class Group(Table):
    """A set of speakers. Every change to its speakers or models locks this row first."""

    __tablename__ = "groups"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    name: Mapped[str] = mapped_column(unique=True)
    settings: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    n_speakers: Mapped[int] = mapped_column(default=0)

    revision: Mapped[int] = mapped_column(default=0)
    trained_revision: Mapped[int] = mapped_column(default=0)
    erased_revision: Mapped[int] = mapped_column(default=0)  # the last revision that deleted speaker models
    refit_revision: Mapped[int] = mapped_column(default=0)  # the last revision that requires a new group model
    version_id: Mapped[Id | None]  # the published ModelVersion

    changed_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    stale_since: Mapped[datetime | None] = mapped_column(index=True)  # time of the oldest untrained change
    refit_due_at: Mapped[datetime | None] = mapped_column(index=True)
    attempts: Mapped[int] = mapped_column(default=0)  # training attempts since the last success
    retry_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    training_error: Mapped[str | None]
    next_expiry_at: Mapped[datetime | None]  # a lower bound on the speakers' `expires_at`
    rebuilding: Mapped[bool] = column_property(
        exists().where(table("refits", column("group_id")).c.group_id == id), expire_on_flush=False
    )

    @property
    def has_expired_speakers(self) -> bool:
        return self.next_expiry_at is not None and self.next_expiry_at <= get_utc_now()

    def increment_revision(self, *, refit: bool = False) -> int:
        self.revision += 1
        self.changed_at = get_utc_now()
        self.stale_since = self.stale_since or self.changed_at
        if refit:
            self.refit_revision = self.revision
            self.retry_at = self.changed_at
        return self.revision
