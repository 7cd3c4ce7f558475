"""Row leases, which distribute jobs among any number of workers.

A row is available once its expiry column has passed, so the job of a crashed worker becomes due again. Its `attempts`
column is the fencing token: each acquisition increments it, which invalidates the previous holder. A live call needs
no such lease, because it ends with its process and is never taken over.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

from sqlalchemy import Select, inspect, or_, update
from sqlalchemy.orm import InstrumentedAttribute, Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.connection import Database
from earmark.db.outage import DATABASE_OUTAGE_ERRORS

RENEWALS_PER_DURATION = 3


class LeasedRow(Protocol):
    attempts: int


class LeaseLostError(Exception):
    """The row was deleted, or another worker has acquired it."""


@dataclass(frozen=True, eq=False)
class Lease[RowT: LeasedRow]:
    expiry_column: InstrumentedAttribute[datetime]

    def acquire_row(self, row: RowT, duration: timedelta) -> None:
        """Take the lease on a row that the current transaction has locked."""
        row.attempts += 1
        self.set_expiry(row, duration)

    def set_expiry(self, row: RowT, delay: timedelta) -> None:
        """Make a locked row available `delay` from now: a renewal, or the backoff before a retry."""
        setattr(row, self.expiry_column.key, get_utc_now() + delay)

    @contextmanager
    def acquire_due_rows(
        self, database: Database, statement: Select[RowT], duration: timedelta
    ) -> Iterator[tuple[Session, Sequence[RowT]]]:
        """Acquire the available rows of `statement`, and yield them inside the acquiring transaction."""
        statement = statement.where(self.expiry_column <= get_utc_now())
        with database.read() as session:  # an idle poll must not take SQLite's write lock
            if not session.scalar(statement.limit(1)):
                yield session, []
                return
        with database.write() as session:
            rows = session.scalars(statement.with_for_update(skip_locked=True)).all()
            for row in rows:
                self.acquire_row(row, duration)
            yield session, rows

    def lock_row(self, session: Session, row: RowT) -> RowT:
        """Lock and return the current state of an acquired row. Raise `LeaseLostError` if the lease was lost."""
        current_row = session.get(type(row), inspect(row, raiseerr=True).identity, with_for_update=True)
        if current_row is None or current_row.attempts != row.attempts:
            raise LeaseLostError
        return current_row


@dataclass(frozen=True, eq=False)
class BatchLease:
    """A lease on a batch of rows, which a thread renews. It only avoids duplicate work, so it has no fencing token."""

    id_column: InstrumentedAttribute[Id]
    expiry_column: InstrumentedAttribute[datetime | None]  # NULL while the row is not leased
    duration: timedelta

    @contextmanager
    def hold_rows[ValueT](
        self,
        database: Database,
        begin_transaction: Callable[[], AbstractContextManager[Session]],
        statement: Select[Id, ValueT],
        min_count: int = 1,
    ) -> Iterator[dict[Id, ValueT]]:
        """Lease the available rows of `statement` during the block, or none if there are fewer than `min_count`.

        `begin_transaction` must take a lock that excludes other acquisitions of the same rows.
        """
        statement = statement.where(or_(self.expiry_column.is_(None), self.expiry_column <= get_utc_now()))
        values_by_id: dict[Id, ValueT] = {}
        stop_event = threading.Event()

        def set_expiry(session: Session, expires_at: datetime | None) -> None:
            update_statement = update(self.id_column.class_).where(self.id_column.in_(values_by_id))
            session.execute(update_statement.values({self.expiry_column: expires_at}))

        def renew_lease() -> None:
            while not stop_event.wait(self.duration.total_seconds() / RENEWALS_PER_DURATION):
                with suppress(*DATABASE_OUTAGE_ERRORS), begin_transaction() as session:
                    set_expiry(session, get_utc_now() + self.duration)

        with database.read() as session:  # an idle poll must not take SQLite's write lock
            available_count = len(session.execute(statement).all())
        if available_count >= min_count:
            with begin_transaction() as session:
                values_by_id.update(session.execute(statement).all())
                set_expiry(session, get_utc_now() + self.duration)
        if not values_by_id:
            yield values_by_id
            return
        renewal_thread = threading.Thread(target=renew_lease, name="lease renewal", daemon=True)
        renewal_thread.start()
        try:
            yield values_by_id
        finally:
            stop_event.set()
            renewal_thread.join()
            with begin_transaction() as session:
                set_expiry(session, None)
