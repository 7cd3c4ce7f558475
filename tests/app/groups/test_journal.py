"""A decision is answered only when its record is durable."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, func, select
from sqlalchemy.exc import OperationalError

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables.privacy import JournalEntry
from earmark.encryption.cipher import initialize_cipher
from earmark.groups.journal import GroupCommitter, PendingRecord
from earmark.groups.record_queries import list_records
from earmark.schemas.records import RecordPageQuery
from earmark.state.app_state import open_database
from tests.harness.deployment import Deployment, open_app_state

WAITING_RECORD_COUNT = 7


def test_answered_decisions_survive_a_kill(tmp_path, new_group, voices):
    with Deployment(tmp_path, None) as deployment, deployment.create_http_client() as http:
        group = new_group(http)
        group.enroll_speaker("alto", *voices["alto"][:2], wait=True)
        expected_ids = {group.identify_speaker(voices["alto"][2])["id"] for _ in range(3)}
        deployment.kill_processes()
    state = open_app_state(deployment)
    records = list_records(state, Principal(), group.name, RecordPageQuery()).answers
    with state.database.journal_engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL, which survives a power cut
    state.database.dispose_engines()
    assert {str(record.id) for record in records} == expected_ids


@pytest.mark.parametrize("is_writable", [True, False])
def test_records_that_wait_for_a_commit_share_the_next_and_its_outcome(tmp_path, is_writable):
    settings = Settings(data_dir=tmp_path)
    run_migrations(database := open_database(settings))
    cipher, committer = initialize_cipher(settings, database), GroupCommitter()
    is_first_commit_running, transaction_count = threading.Event(), 0

    def append_record():
        times = {"at": get_utc_now(), "expires_at": get_utc_now()}
        record = PendingRecord(group="g", speaker=None, id=uuid.uuid4(), values={}, **times)
        committer.append_record(database, cipher, record)

    @event.listens_for(database.journal_engine, "checkout")
    def delay_first_commit(connection, *_):
        nonlocal transaction_count
        transaction_count += 1
        connection.execute(f"PRAGMA query_only={transaction_count == 2 and not is_writable}")
        if transaction_count == 1:
            is_first_commit_running.set()
            while len(committer._entries) < WAITING_RECORD_COUNT:
                threading.Event().wait(0.01)

    with ThreadPoolExecutor(1 + WAITING_RECORD_COUNT) as pool:
        first_future = pool.submit(append_record)
        assert is_first_commit_running.wait(60)
        futures = [pool.submit(append_record) for _ in range(WAITING_RECORD_COUNT)]
    assert (first_future.exception(), transaction_count) == (None, 2)
    assert {type(future.exception()) for future in futures} == {type(None) if is_writable else OperationalError}
    append_record()
    with database.journal_engine.connect() as connection:
        entry_count = connection.scalar(select(func.count()).select_from(JournalEntry))
    database.dispose_engines()
    assert entry_count == 2 + is_writable * WAITING_RECORD_COUNT
