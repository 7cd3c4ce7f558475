"""Speaker erasure. Derived rows are deleted by foreign key cascade."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import delete, func, select, true, update
from sqlalchemy.orm import Session

from earmark.access.audit import EXPIRY_PRINCIPAL, add_audit_event
from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.evaluation import LabeledCall
from earmark.db.tables.fraud import NO_NETWORK, ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import HAS_USABLE_RECORDING, Speaker
from earmark.db.tables.training import ModelVersion
from earmark.state.app_state import AppState
from earmark.training.erasure_log import log_erasure
from earmark.training.policy import REFIT_AFTER_ERASURE

BATCH_SIZE = 500


def remove_speakers(session: Session, group: Group, speaker_ids: Sequence[Id]) -> None:
    """Delete speakers from `group`, which must be locked. Call `checkpoint_wal` after the commit."""
    register_erasure(session, group, speaker_ids)
    group.n_speakers -= len(speaker_ids)
    names = select(Speaker.name).where(Speaker.id.in_(speaker_ids))
    session.execute(delete(ListedVoiceprint).filter_by(group_id=group.id).where(ListedVoiceprint.name.in_(names)))
    session.execute(delete(Speaker).where(Speaker.id.in_(speaker_ids)))


def remove_listed_voice(session: Session, group_name: str, name: str) -> bool:
    """Delete the voiceprints that are listed under `name` on a watchlist, and return whether there were any."""
    group_id = select(Group.id).filter_by(name=group_name).scalar_subquery()
    return session.connection().execute(delete(ListedVoiceprint).filter_by(group_id=group_id, name=name)).rowcount > 0


def register_erasure(
    session: Session, group: Group, speaker_ids: Sequence[Id], recorded_at: datetime | None = None
) -> int:
    """Log an erasure, delete the enrollments' retained and listed voiceprints, and return the group's new revision.

    If a group model was, or is being, fitted on these speakers, a refit is due within `REFIT_AFTER_ERASURE`.
    `recorded_at` is the upload time of a single erased recording. Copies that were listed earlier hold none of it,
    and stay on their watchlists.
    """
    samples = session.scalars(select(ModelVersion.sample).where(ModelVersion.group_id == group.id)).all()
    has_labeled_calls = session.scalar(select(LabeledCall.id).where(LabeledCall.speaker_id.in_(speaker_ids)).limit(1))
    is_sampled = any(speaker_id.hex in sample for sample in samples for speaker_id in speaker_ids)
    if group.attempts or has_labeled_calls or is_sampled:
        group.refit_due_at = group.refit_due_at or get_utc_now() + REFIT_AFTER_ERASURE
    is_enrollment = RetainedVoiceprint.speaker_id.in_(speaker_ids) & (RetainedVoiceprint.source == "enrollment")
    unenrolled_ids = select(Speaker.id).where(Speaker.id.in_(speaker_ids), ~HAS_USABLE_RECORDING)
    session.execute(delete(RetainedVoiceprint).where(is_enrollment, RetainedVoiceprint.speaker_id.in_(unenrolled_ids)))
    # Any other row keeps its case until a worker computes the voiceprint again from the remaining recordings.
    cleared_values = {"embedding": b"", "network": NO_NETWORK, "speaker_revision": None, "search_due_at": None}
    session.execute(update(RetainedVoiceprint).where(is_enrollment).values(cleared_values))
    is_derived = ListedVoiceprint.created_at >= recorded_at if recorded_at else true()
    session.execute(delete(ListedVoiceprint).where(ListedVoiceprint.speaker_id.in_(speaker_ids), is_derived))
    log_erasure(session, group, speaker_ids)
    return group.revision


def erase_expired_speakers(state: AppState, group_id: Id) -> None:
    """Erase the group's expired speakers in a new transaction. The WAL checkpoint is left to the periodic tasks."""
    with state.database.write() as session:
        if group := session.get(Group, group_id, with_for_update=True):
            remove_expired_speakers(state, session, group)


def remove_expired_speakers(state: AppState, session: Session, group: Group) -> None:
    """Delete the expired speakers of `group`, which must be locked, and audit each erasure."""
    if not group.has_expired_speakers:
        return
    group_filter = Speaker.group_id == group.id
    expired_query = (
        select(Speaker.id, Speaker.name).where(group_filter, Speaker.expires_at <= get_utc_now()).limit(BATCH_SIZE)
    )
    names_by_id: Mapping[Id, str]
    while names_by_id := dict(session.execute(expired_query).all()):
        remove_speakers(session, group, list(names_by_id))
        for name in names_by_id.values():
            add_audit_event(state, session, EXPIRY_PRINCIPAL, "erase_speaker", group.name, name)
    group.next_expiry_at = session.scalar(select(func.min(Speaker.expires_at)).where(group_filter))
