"""Connections and transactions, with one interface for SQLite and Postgres."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session
from sqlalchemy.schema import CreateTable

from earmark.base.settings import Settings
from earmark.db.tables.base import Table
from earmark.db.tables.privacy import JournalEntry

SQLITE_FILENAME = "earmark.db"
SQLITE_JOURNAL_FILENAME = "earmark.db.decisions"  # a separate file has a separate write lock
CONNECT_TIMEOUT_S = 5
SQLITE_BUSY_TIMEOUT_S = 60
MIN_REWRITE_BYTES_PER_S = 1_000_000  # far below the speed of VACUUM on any disk
# The processes of one `earmark serve` share this budget, so that it does not grow with the host's core count.
MAX_REPLICA_CONNECTIONS = 48
MIN_PROCESS_CONNECTIONS, MAX_PROCESS_CONNECTIONS = 6, 21


def get_connection_limit(process_count: int) -> int:
    """Return the maximum number of Postgres connections of each of `process_count` processes."""
    return max(MIN_PROCESS_CONNECTIONS, min(MAX_PROCESS_CONNECTIONS, MAX_REPLICA_CONNECTIONS // process_count))


class _ThreadState(threading.local):
    write_session: Session | None = None


class Database:
    def __init__(self, settings: Settings) -> None:
        self.is_postgres = settings.database_url is not None
        self._thread_state = _ThreadState()
        if settings.database_url:
            url = make_url(settings.database_url.get_secret_value()).set(drivername="postgresql+psycopg")
            main_limit = get_connection_limit(settings.processes) - 1  # one is the auxiliary connection
            pool_size = min(main_limit, 10)
            self.engine = _create_postgres_engine(url, pool_size, max_overflow=main_limit - pool_size)
            self._read_engine: Engine = self.engine.execution_options(isolation_level="REPEATABLE READ")
            self._write_engine = self.engine
            self._auxiliary_engine = _create_postgres_engine(url, pool_size=1, max_overflow=0)
            self.journal_engine: Engine = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        else:
            self.sqlite_path = settings.data_dir / SQLITE_FILENAME
            self.engine = _create_sqlite_engine(self.sqlite_path)
            self._read_engine = self._auxiliary_engine = self.engine
            # Upgrading a deferred transaction to a write fails immediately if another connection has written.
            self._write_engine = self.engine.execution_options(begin="BEGIN IMMEDIATE")
            self._journal_path = settings.data_dir / SQLITE_JOURNAL_FILENAME
            self.journal_engine = _create_sqlite_engine(self._journal_path, autocommit=True)
            with self.journal_engine.connect() as connection:
                connection.execute(CreateTable(Table.metadata.tables[JournalEntry.__tablename__], if_not_exists=True))

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a session that reads from a consistent snapshot."""
        with Session(self._read_engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a session in one transaction, which is durably committed when the block exits."""
        with Session(self._write_engine, expire_on_commit=False) as session, session.begin():
            outer_session, self._thread_state.write_session = self._thread_state.write_session, session
            try:
                yield session
            finally:
                self._thread_state.write_session = outer_session

    def disable_timeouts(self, session: Session) -> None:
        """Exempt the transaction of a maintenance command from the timeouts that an operator sets for requests."""
        if self.is_postgres:
            for name in ("statement_timeout", "idle_in_transaction_session_timeout"):
                session.execute(sqlalchemy.text(f"SET LOCAL {name} = 0"))

    def open_auxiliary_session(self) -> Session:
        """Open a session for a short read during another transaction.

        It does not wait for the main Postgres pool, which requests blocked on that transaction's locks may exhaust.
        Behind a pooler, they can hold every server connection too, so a write transaction lends its own connection.
        """
        if self.is_postgres and (write_session := self._thread_state.write_session):
            return Session(write_session.connection(), join_transaction_mode="rollback_only")
        return Session(self._auxiliary_engine)

    def dispose_engines(self) -> None:
        self.engine.dispose()
        self._auxiliary_engine.dispose()
        self.journal_engine.dispose()

    def insert_or_ignore(self, table: type[Table] | sqlalchemy.Table) -> sqlalchemy.Insert:
        return (postgresql.insert(table) if self.is_postgres else sqlite.insert(table)).on_conflict_do_nothing()

    def checkpoint_wal(self, timeout_s: float = 10) -> None:
        """Truncate SQLite's write-ahead log, which still contains copies of deleted pages after an erasure.

        An older read transaction blocks the checkpoint, so it is retried for up to `timeout_s`. Each attempt is short
        because it blocks writers.
        """
        if self.is_postgres:
            return
        deadline = time.monotonic() + timeout_s
        for path in (self.sqlite_path, self._journal_path):
            with closing(sqlite3.connect(path, timeout=0.05)) as connection:
                while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    if time.monotonic() >= deadline:
                        break
                    time.sleep(0.05)


def _create_postgres_engine(url: URL, pool_size: int, max_overflow: int) -> Engine:
    return create_engine(
        url,
        hide_parameters=True,
        pool_pre_ping=True,
        pool_size=pool_size,
        max_overflow=max_overflow,
        connect_args={
            "connect_timeout": url.query.get("connect_timeout", CONNECT_TIMEOUT_S),
            # Behind a pooler in transaction mode, a prepared statement may exist on another server connection.
            "prepare_threshold": None,
        },
    )


def _create_sqlite_engine(path: Path, *, autocommit: bool = False) -> Engine:
    path.touch(mode=0o600)
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(
        url, hide_parameters=True, pool_size=10, max_overflow=-1, connect_args={"timeout": SQLITE_BUSY_TIMEOUT_S}
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None  # the `begin` listener emits BEGIN instead of the driver
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    def begin_transaction(connection: Connection) -> None:
        statement = connection.get_execution_options().get("begin", "BEGIN")
        if statement != "BEGIN":
            # VACUUM, an import and a key rotation hold the write lock for a time proportional to the file size.
            timeout_s = SQLITE_BUSY_TIMEOUT_S + path.stat().st_size / MIN_REWRITE_BYTES_PER_S
            connection.exec_driver_sql(f"PRAGMA busy_timeout={round(1000 * timeout_s)}").close()
        connection.exec_driver_sql(statement).close()

    if not autocommit:
        event.listen(engine, "begin", begin_transaction)
    return engine
