"""Deletion of any number of rows in short transactions."""

import sqlalchemy
from sqlalchemy import ColumnElement, delete, inspect, select, tuple_

from earmark.db.connection import Database
from earmark.db.tables.base import Table

BATCH_SIZE = 2000


def delete_in_batches(
    database: Database, table: type[Table] | sqlalchemy.Table, condition: ColumnElement[bool]
) -> None:
    """Delete the rows that meet `condition`, `BATCH_SIZE` per transaction. Rows that others have locked are skipped."""
    primary_key = inspect(table, raiseerr=True).primary_key
    batch_query = select(*primary_key).where(condition).limit(BATCH_SIZE)
    with database.read() as session:  # an idle run must not take SQLite's write lock
        if not session.execute(batch_query.limit(1)).first():
            return
    statement = delete(table).where(tuple_(*primary_key).in_(batch_query.with_for_update(skip_locked=True)))
    deleted_count = BATCH_SIZE
    while deleted_count == BATCH_SIZE:
        with database.write() as session:
            deleted_count = session.connection().execute(statement).rowcount
