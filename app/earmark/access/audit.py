"""Audit events, written in the same transaction as the audited action."""

from collections.abc import Mapping

from sqlalchemy.orm import Session

from earmark.access.principals import Principal
from earmark.base.ids import Id
from earmark.db.tables.privacy import AuditEvent
from earmark.encryption.cipher import EnvelopeCipher
from earmark.state.app_state import AppState

EXPIRY_PRINCIPAL = Principal(name="(expiry)")
CLI_PRINCIPAL = Principal(name="(command line)")


def compute_subject_digest(cipher: EnvelopeCipher, group_name: str, speaker_name: str) -> bytes:
    """Return a pseudonym that identifies a person in rows that outlive their erasure.

    The HMAC input is unambiguous because names cannot contain a slash.
    """
    return cipher.compute_hmac(f"subject/{group_name}/{speaker_name}".encode())


def build_audit_event(
    principal: Principal, action: str, group_name: str | None = None, detail: str | None = None
) -> AuditEvent:
    return AuditEvent(
        key_id=principal.key_id, actor=principal.name, action=action, group_name=group_name, detail=detail
    )


def commit_audit_event(
    state: AppState, principal: Principal, action: str, group_name: str, speaker_name: str | None = None
) -> None:
    """Write an event in its own transaction, for an action that is already committed."""
    with state.database.write() as session:
        add_audit_event(state, session, principal, action, group_name, speaker_name)


def add_audit_event(
    state: AppState,
    session: Session,
    principal: Principal,
    action: str,
    group_name: str | None = None,
    speaker_name: str | None = None,
    *,
    speaker_id: Id | None = None,
    detail: str | None = None,
    changes: Mapping[str, tuple[object, object]] | None = None,
) -> None:
    """Add an event to the transaction of `session`.

    With `speaker_id`, the log shows the speaker's name until the speaker is erased. `changes` has the old and the
    new JSON value of each changed field. It and `detail` outlive an erasure, so they must not contain personal data.
    """
    session.add(audit_event := build_audit_event(principal, action, group_name, detail))
    if changes:
        audit_event.changes = {field: {"old": old, "new": new} for field, (old, new) in changes.items()}
    if group_name and speaker_name:
        audit_event.subject = compute_subject_digest(state.cipher, group_name, speaker_name)
        audit_event.speaker_id = speaker_id
