"""A log of recent erasures, so that a replica can evict one speaker without reloading the gallery."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ErasureLogEntry
from earmark.state.app_state import AppState

ERASURE_LOG_RETENTION = timedelta(hours=2)  # longer than the TTL of `ModelCache`


def log_erasure(session: Session, group: Group, speaker_ids: Sequence[Id]) -> None:
    """Increment the revision of `group`, which must be locked, and log whose speaker models were deleted."""
    previous_revision = group.erased_revision
    group.erased_revision = group.increment_revision()
    erased_ids = [speaker_id.hex for speaker_id in speaker_ids]
    session.add(
        ErasureLogEntry(group_id=group.id, revision=group.revision, previous=previous_revision, erased_ids=erased_ids)
    )


def get_erased_ids_since(session: Session, group: Group, erased_revision: int) -> list[Id] | None:
    """Return the speakers erased after `erased_revision`, or None if the log has a gap since that revision."""
    if erased_revision == group.erased_revision:
        return []
    statement = select(ErasureLogEntry).where(
        ErasureLogEntry.group_id == group.id, ErasureLogEntry.revision > erased_revision
    )
    entries = session.scalars(statement.order_by(ErasureLogEntry.revision)).all()
    revisions = [erased_revision, *(entry.revision for entry in entries)]
    is_contiguous = revisions == [*(entry.previous for entry in entries), group.erased_revision]
    return [Id(hex_id) for entry in entries for hex_id in entry.erased_ids] if is_contiguous else None


def purge_erasure_log(state: AppState) -> None:
    with state.database.write() as session:
        cutoff_time = get_utc_now() - ERASURE_LOG_RETENTION
        session.execute(delete(ErasureLogEntry).where(ErasureLogEntry.created_at < cutoff_time))
