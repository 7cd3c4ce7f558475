"""Reapplication of the erasures that a deployment has audited since a backup was made."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import batched

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.access.audit import CLI_PRINCIPAL, build_audit_event, compute_subject_digest
from earmark.base.ids import Id
from earmark.db.tables.evaluation import LabeledCall
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent
from earmark.db.tables.speakers import Recording, Speaker
from earmark.encryption.cipher import EnvelopeCipher
from earmark.enrollment.speakers import remove_recording
from earmark.training.erasure import BATCH_SIZE, remove_speakers

GROUP_ERASURE_ACTIONS = ("erase_group", "erase_labelled_calls")
ERASURE_ACTIONS = ("erase_speaker", "erase_recording", *GROUP_ERASURE_ACTIONS)


def read_erasure_events(session: Session) -> dict[Id, AuditEvent]:
    events = {
        event.id: event for event in session.scalars(select(AuditEvent).where(AuditEvent.action.in_(ERASURE_ACTIONS)))
    }
    for event in events.values():
        session.expunge(event)  # the import may replace its row
    return events


def reapply_erasures(
    session: Session, events: Sequence[AuditEvent], previous_cipher: EnvelopeCipher, cipher: EnvelopeCipher
) -> Counter[str]:
    """Erase the imported rows that `events` erased, and return the number of deleted groups and speakers.

    The subjects of `events` are digests under `previous_cipher`. An event applies only to what was created before it,
    because a name can be enrolled again.
    """
    events_by_group = defaultdict(list)
    for event in events:
        events_by_group[event.group_name].append(event)
    erased_counts = Counter[str]()
    for group in session.scalars(select(Group)).all():
        group_events = events_by_group[group.name]
        actions = {event.action for event in group_events if _applies_to_group(event, group)}
        if "erase_group" in actions:
            erased_counts.update(groups=1, speakers=group.n_speakers)
            session.execute(delete(Group).where(Group.id == group.id))
            continue
        if "erase_labelled_calls" in actions:
            session.execute(delete(LabeledCall).filter_by(group_id=group.id))
            group.increment_revision(refit=True)
        if "erase_speaker" in actions:
            erased_counts["speakers"] += _erase_speakers(session, group, group_events, previous_cipher, cipher)
        for event in group_events:
            if event.action == "erase_recording" and (recording := session.get(Recording, Id(event.detail))):
                remove_recording(session, group, session.get_one(Speaker, recording.speaker_id), recording)
    return erased_counts


def _applies_to_group(event: AuditEvent, group: Group) -> bool:
    """An erasure of a group or of its labeled calls has the group's ID as `detail`, unless 0.1.0 audited it.

    The name alone would also match an unrelated group, such as one of another deployment.
    """
    if event.action in GROUP_ERASURE_ACTIONS and event.detail:
        return event.detail == str(group.id)
    return event.at >= group.created_at


def _erase_speakers(
    session: Session,
    group: Group,
    events: Sequence[AuditEvent],
    previous_cipher: EnvelopeCipher,
    cipher: EnvelopeCipher,
) -> int:
    erasure_times: dict[bytes | None, datetime] = {
        event.subject: event.at
        for event in sorted(events, key=lambda event: event.at)
        if event.action == "erase_speaker"
    }
    speaker_ids = []
    statement = select(Speaker.id, Speaker.name, Speaker.created_at).filter_by(group_id=group.id)
    for speaker_id, name, created_at in session.execute(statement).all():
        previous_subject = compute_subject_digest(previous_cipher, group.name, name)
        if (erased_at := erasure_times.get(previous_subject)) and erased_at >= created_at:
            speaker_ids.append(speaker_id)
            # The import may replace the key of the digests, after which only a new event identifies the speaker.
            if (subject := compute_subject_digest(cipher, group.name, name)) != previous_subject:
                session.add(event := build_audit_event(CLI_PRINCIPAL, "erase_speaker", group.name))
                event.subject = subject
    for batch in batched(speaker_ids, BATCH_SIZE, strict=False):
        remove_speakers(session, group, batch)
    return len(speaker_ids)
