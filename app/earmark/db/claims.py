"""The link between a speaker and the live calls that claimed their name before they were enrolled."""

from sqlalchemy import update
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.tables.streaming import LiveCall, WebhookDelivery


def link_claims_to_speaker(session: Session, subject_digest: bytes, speaker_id: Id) -> None:
    """Make the rows that contain a new speaker's name refer to the speaker, so that erasure deletes them."""
    for table in (LiveCall, WebhookDelivery):
        session.execute(update(table).filter_by(subject=subject_digest, speaker_id=None).values(speaker_id=speaker_id))
