"""Deletes expired data. Workers run it periodically, possibly concurrently."""

from sqlalchemy import select

from earmark.backup.vacuum import vacuum_if_due
from earmark.base.clock import get_utc_now
from earmark.db.batches import delete_in_batches
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.state.app_state import AppState
from earmark.training.erasure import erase_expired_speakers


def purge_expired_rows(state: AppState) -> None:
    """Erase expired speakers, and delete the expired rows of every table that has an `expires_at` column."""
    database = state.database
    with database.read() as session:
        group_ids = session.scalars(select(Group.id).where(Group.next_expiry_at <= get_utc_now())).all()
    for group_id in group_ids:
        erase_expired_speakers(state, group_id)
    for table in ALL_TABLES:
        if "expires_at" in table.c and table is not Speaker.__table__:
            delete_in_batches(database, table, table.c.expires_at <= get_utc_now())
    vacuum_if_due(database)
    database.checkpoint_wal(timeout_s=0)  # also retries a checkpoint that a long read or a crash prevented
