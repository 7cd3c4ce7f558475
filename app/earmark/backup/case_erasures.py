"""Reapplication, after an import, of the erasures of failed calls and listed voices."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.access.audit import compute_subject_digest
from earmark.base.ids import Id
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent
from earmark.encryption.cipher import EnvelopeCipher
from earmark.fraud.cases import remove_failed_call


def read_case_erasure_events(session: Session) -> dict[Id, AuditEvent]:
    statement = select(AuditEvent).where(AuditEvent.action.in_(("erase_failed_call", "erase_listed_voice")))
    events = {event.id: event for event in session.scalars(statement)}
    for event in events.values():
        session.expunge(event)  # the import may replace its row
    return events


def reapply_case_erasures(session: Session, events: Sequence[AuditEvent], previous_cipher: EnvelopeCipher) -> None:
    """Erase the imported voiceprints that `events` erased. Their subjects are digests under `previous_cipher`."""
    erasure_times = {}
    for event in sorted(events, key=lambda event: event.at):
        if event.action == "erase_failed_call":
            remove_failed_call(session, Id(event.detail))
        elif event.action in ("erase_listed_voice", "erase_speaker"):
            erasure_times[event.subject] = event.at
    statement = select(Group.id, Group.name, ListedVoiceprint.name).select_from(ListedVoiceprint).join(Group).distinct()
    for group_id, group_name, name in session.execute(statement).all():
        if erased_at := erasure_times.get(compute_subject_digest(previous_cipher, group_name, name)):
            voiceprints = delete(ListedVoiceprint).filter_by(group_id=group_id, name=name)
            session.execute(voiceprints.where(ListedVoiceprint.created_at <= erased_at))
