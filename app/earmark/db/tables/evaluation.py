"""The table of labeled calls, for calibration and evaluation."""

import uuid
from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class LabeledCall(Table):
    __tablename__ = "labelled_calls"
    __table_args__ = (UniqueConstraint("group_id", "digest"),)

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    # None for an impostor's call.
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    digest: Mapped[bytes]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    audio: Mapped[bytes] = mapped_column(deferred=True)  # encrypted FLAC
