"""Postgres connections behind PgBouncer, and with `options` in the URL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from sqlalchemy import func, select, text

from earmark.base.settings import Settings
from earmark.db.connection import Database, get_connection_limit
from earmark.db.metadata import lock_metadata, read_metadata, set_metadata
from earmark.db.migration import MIGRATION_LOCK_ID, get_schema_error, run_migrations
from tests.harness.pgbouncer import SERVER_POOL_SIZE


@pytest.fixture
def open_url():
    with ExitStack() as stack:

        def open_database(url, **settings):
            stack.callback((database := Database(Settings(database_url=url, **settings))).dispose_engines)
            return database

        yield open_database


def test_migrations_and_repeated_statements_work_behind_pgbouncer(pgbouncer, open_url):
    url = pgbouncer.create_database()
    databases = [open_url(url), open_url(url)]
    run_migrations(databases[0])
    for iteration in range(10):  # by default, psycopg prepares a statement at its sixth execution
        for database in databases:
            with database.write() as session:
                lock_metadata(session)
                set_metadata(session, "iteration", str(iteration))
    with databases[1].read() as session:
        assert read_metadata(session)["iteration"] == "9"
        assert session.scalar(text("SHOW transaction_isolation")) == "repeatable read"


def test_lock_holder_can_read_while_its_waiters_exhaust_the_pool_of_pgbouncer(pgbouncer, open_url):
    url = pgbouncer.create_database()
    holder_database, waiter_database = open_url(url), open_url(url, processes=1)
    run_migrations(holder_database)
    transaction_started = threading.Semaphore(0)

    def wait_for_lock():
        with waiter_database.write() as session:
            session.execute(select(1))
            transaction_started.release()
            session.execute(text("SET LOCAL lock_timeout = '20s'"))  # fails the test instead of deadlocking
            lock_metadata(session)

    with ThreadPoolExecutor(SERVER_POOL_SIZE - 1) as executor, holder_database.write() as session:
        lock_metadata(session)
        set_metadata(session, "committed", "yes")
        waiters = [executor.submit(wait_for_lock) for _ in range(SERVER_POOL_SIZE - 1)]
        assert all(transaction_started.acquire(timeout=20) for _ in waiters)
        with holder_database.open_auxiliary_session() as auxiliary_session:
            assert "lock" in read_metadata(auxiliary_session)
    assert [waiter.exception() for waiter in waiters] == [None] * len(waiters)
    with holder_database.read() as session:
        assert read_metadata(session)["committed"] == "yes"


def test_statement_timeout_in_url_applies_to_requests_but_not_to_migrations(postgres, open_url):
    database = open_url(postgres.create_database() + "&options=-c%20statement_timeout%3D300")
    with database.engine.connect() as connection:
        connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK_ID)))
        (timer := threading.Timer(1, connection.rollback)).start()
        run_migrations(database)
        timer.join()
    assert get_schema_error(database) is None
    with database.read() as session:
        assert session.scalar(text("SHOW statement_timeout")) == "300ms"


@pytest.mark.parametrize("process_count", [1, 8])
def test_pools_hold_the_connection_limit(open_url, process_count):
    database = open_url("postgresql://earmark@/unused", processes=process_count)
    pools = [database.engine.pool, database.open_auxiliary_session().get_bind().pool]
    assert sum(pool.size() + pool._max_overflow for pool in pools) == get_connection_limit(process_count)
