"""Tables for diarization jobs."""

import uuid
from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class DiarizationJob(Table):
    __tablename__ = "diarisation_jobs"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"), index=True)
    state: Mapped[str]  # "receiving" until all of its audio is stored, then the state that the API reports
    options: Mapped[dict[str, Any]]
    n_blocks: Mapped[int] = mapped_column(default=0)
    progress: Mapped[float] = mapped_column(default=0)
    attempts: Mapped[int] = mapped_column(default=0)  # also the fencing token of the lease
    leased_until: Mapped[datetime] = mapped_column(default=get_utc_now)
    error: Mapped[dict[str, Any] | None]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    expires_at: Mapped[datetime] = mapped_column(index=True)
    result: Mapped[bytes | None]  # encrypted JSON, without speaker names


class JobAudio(Table):
    """One channel of one block of a recording that awaits diarization."""

    __tablename__ = "diarisation_audio"

    job_id: Mapped[Id] = mapped_column(ForeignKey("diarisation_jobs.id", ondelete="CASCADE"), primary_key=True)
    block: Mapped[int] = mapped_column(primary_key=True)
    channel: Mapped[int] = mapped_column(primary_key=True)
    audio: Mapped[bytes]  # encrypted FLAC


class JobSpeaker(Table):
    """Maps a cluster or a watchlist hit in a job's result to a speaker. After an erasure, it has no name."""

    __tablename__ = "diarisation_speakers"

    job_id: Mapped[Id] = mapped_column(ForeignKey("diarisation_jobs.id", ondelete="CASCADE"), primary_key=True)
    voice: Mapped[int] = mapped_column(primary_key=True)  # the identity index of `AnonymousDiarization`
    speaker_id: Mapped[Id] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
