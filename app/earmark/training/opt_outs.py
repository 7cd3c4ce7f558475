"""Opt-outs, which block the enrollment of a speaker name in a group."""

import uuid

from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event, compute_subject_digest
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.connection import Database
from earmark.db.queries import find_speaker, lock_group_name
from earmark.db.tables.privacy import OptOut
from earmark.encryption.cipher import EnvelopeCipher, get_owner_id
from earmark.state.app_state import AppState
from earmark.training.erasure import remove_expired_speakers, remove_listed_voice, remove_speakers


def decrypt_speaker_name(cipher: EnvelopeCipher, opt_out_row: OptOut) -> str:
    return cipher.decrypt_value(opt_out_row.name, get_owner_id(opt_out_row.name)).decode()


def is_opted_out(state: AppState, session: Session, group_name: str, speaker_name: str) -> bool:
    return session.get(OptOut, compute_subject_digest(state.cipher, group_name, speaker_name)) is not None


def raise_if_opted_out(state: AppState, session: Session, group_name: str, speaker_name: str) -> None:
    if is_opted_out(state, session, group_name, speaker_name):
        detail = f"{speaker_name!r} has opted out of {group_name!r}, and cannot be enrolled."
        raise ApiError(ErrorCode.OPTED_OUT, detail)


def add_opt_out(
    database: Database, cipher: EnvelopeCipher, session: Session, group_name: str, speaker_name: str, **values: object
) -> None:
    """Insert an opt-out unless it exists. `values` overrides column values."""
    row = {
        "subject": compute_subject_digest(cipher, group_name, speaker_name),
        "name": cipher.encrypt_value(speaker_name.encode(), uuid.uuid4()),
        "group_name": group_name,
        "created_at": get_utc_now(),
    }
    session.execute(database.insert_or_ignore(OptOut), row | values)


def opt_out_speaker(state: AppState, principal: Principal, group_name: str, speaker_name: str) -> None:
    """Record an opt-out and erase the speaker. Neither the speaker nor the group has to exist."""
    with state.database.write() as session:
        group = lock_group_name(session, group_name)
        add_opt_out(state.database, state.cipher, session, group_name, speaker_name)
        add_audit_event(state, session, principal, "opt_out", group_name, speaker_name)
        remove_listed_voice(session, group_name, speaker_name)
        if group and (speaker := find_speaker(session, group_name, speaker_name)):
            remove_speakers(session, group, [speaker.id])
            add_audit_event(state, session, principal, "erase_speaker", group_name, speaker_name)
        elif group:
            remove_expired_speakers(state, session, group)
    state.database.checkpoint_wal()


def remove_opt_out(state: AppState, principal: Principal, group_name: str, speaker_name: str) -> None:
    subject_digest = compute_subject_digest(state.cipher, group_name, speaker_name)
    with state.database.write() as session:
        opt_out_row = session.get(OptOut, subject_digest, with_for_update=True)
        if not opt_out_row:
            raise ApiError(ErrorCode.OPT_OUT_NOT_FOUND, f"{speaker_name!r} has not opted out of {group_name!r}.")
        session.delete(opt_out_row)
        add_audit_event(state, session, principal, "lift_opt_out", group_name, speaker_name)
