"""Group and speaker queries that several packages share."""

from datetime import datetime

from sqlalchemy import ColumnElement, SQLColumnExpression, or_, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.metadata import lock_metadata
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker


def find_group(session: Session, name: str, *, lock: bool = False) -> Group | None:
    statement = select(Group).where(Group.name == name)
    return session.scalar(statement.with_for_update() if lock else statement)


def require_group(session: Session, name: str, *, lock: bool = False) -> Group:
    if group := find_group(session, name, lock=lock):
        return group
    raise ApiError(ErrorCode.GROUP_NOT_FOUND, f"There is no group {name!r}.")


def lock_group_name(session: Session, name: str) -> Group | None:
    """Lock and return the group. If it does not exist, block its creation by others until this transaction ends."""
    if group := find_group(session, name, lock=True):
        return group
    lock_metadata(session)
    return find_group(session, name, lock=True)


def build_unexpired_filter(
    expires_at: SQLColumnExpression[datetime | None] = Speaker.expires_at,
) -> ColumnElement[bool]:
    return or_(expires_at.is_(None), expires_at > get_utc_now())


def find_speaker(session: Session, group_name: str, name: str, *, lock: bool = False) -> Speaker | None:
    conditions = (Group.name == group_name, Speaker.name == name, build_unexpired_filter())
    statement = select(Speaker).join(Group).where(*conditions)
    return session.scalar(statement.with_for_update(of=Speaker, key_share=True) if lock else statement)


def require_speaker(session: Session, group_name: str, name: str, *, lock: bool = False) -> Speaker:
    if speaker := find_speaker(session, group_name, name, lock=lock):
        return speaker
    require_group(session, group_name)
    raise ApiError(ErrorCode.SPEAKER_NOT_FOUND, f"There is no speaker {name!r} in {group_name!r}.")
