"""Tables for trained models, refit jobs, the erasure log and workers."""

import uuid
from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index, false, true
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class ModelVersion(Table):
    """One fit of a group's shared models. Speaker models are added to it until the next fit replaces it."""

    __tablename__ = "model_versions"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"), index=True)
    revision: Mapped[int]
    recipe: Mapped[dict[str, Any]]
    n_speakers: Mapped[int]
    sample: Mapped[list[str]]  # ids of the speakers in the training sample, in the column order of the trials
    callers: Mapped[list[str]] = mapped_column(server_default="[]")  # ids of speakers whose labeled calls were used
    reports: Mapped[dict[str, Any]]  # training curves by method
    # Whether some speakers lack the models of classifiers that the engine does not use.
    has_deferred_models: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Whether a call has needed such a model. The next version inherits it. True for the versions of 0.1.0.
    are_classifiers_used: Mapped[bool] = mapped_column(server_default=true())
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class GroupModel(Table):
    """One method's shared arrays: general codebook, whitening, pseudo-impostors and held-out trials."""

    __tablename__ = "group_models"

    version_id: Mapped[Id] = mapped_column(ForeignKey("model_versions.id", ondelete="CASCADE"), primary_key=True)
    method: Mapped[str] = mapped_column(primary_key=True)
    arrays: Mapped[bytes]  # encrypted safetensors


class SpeakerModel(Table):
    """One speaker's model for one method: a codebook with subspace weights, or a voiceprint."""

    __tablename__ = "speaker_models"
    __table_args__ = (Index(None, "version_id", "method", "revision"),)

    speaker_id: Mapped[Id] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), primary_key=True)
    version_id: Mapped[Id] = mapped_column(ForeignKey("model_versions.id", ondelete="CASCADE"), primary_key=True)
    method: Mapped[str] = mapped_column(primary_key=True)
    revision: Mapped[int]  # the revision that published it, so that replicas can load incrementally
    arrays: Mapped[bytes]  # encrypted safetensors


class RefitJob(Table):
    """A background job that replaces the group model of a large group."""

    __tablename__ = "refits"

    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"), primary_key=True)
    # The unpublished version that the job is building.
    version_id: Mapped[Id | None] = mapped_column(ForeignKey("model_versions.id", ondelete="SET NULL"))
    attempts: Mapped[int] = mapped_column(default=0)
    retry_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    training_error: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class ErasureLogEntry(Table):
    __tablename__ = "erasures"

    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"), primary_key=True)
    revision: Mapped[int] = mapped_column(primary_key=True)
    previous: Mapped[int]  # the revision of the preceding erasure
    erased_ids: Mapped[list[str]]  # the speakers' random ids
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class Worker(Table):
    __tablename__ = "workers"

    id: Mapped[Id] = mapped_column(primary_key=True)
    host: Mapped[str]
    seen_at: Mapped[datetime]
    trainings: Mapped[int]
    failures: Mapped[int]
