"""Erasure and expiry, checked against the bytes of SQLite's files."""

import os
import sqlite3
import threading
import uuid
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import func, select, text, update

from earmark.access.audit import build_audit_event
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.settings import Settings
from earmark.db.batches import delete_in_batches
from earmark.db.metadata import set_metadata
from earmark.db.migration import run_migrations
from earmark.db.tables.privacy import AuditEvent, DecisionRecord
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import ModelVersion, SpeakerModel
from earmark.encryption.cipher import initialize_cipher
from earmark.enrollment.speakers import erase_speaker
from earmark.groups.journal import PendingRecord, append_record, flush_journal
from earmark.groups.service import lock_or_create_group
from earmark.state.app_state import AppState, open_database
from earmark.worker.retention import purge_expired_rows


@pytest.fixture
def state(tmp_path, database):
    url, key = (database.create_database(), "k" * 43) if database else (None, None)
    settings = Settings(data_dir=tmp_path, database_url=url, encryption_key=key)
    run_migrations(migrated_database := open_database(settings))
    yield AppState(settings, migrated_database, initialize_cipher(settings, migrated_database), None, None)
    migrated_database.dispose_engines()


def add_speakers(state, names, rng, expires_at=None):
    """Return each speaker's model bytes by name. Their sizes vary, so that SQLite moves rows between pages."""
    with state.database.write() as session:
        group = lock_or_create_group(session, "customers")
        group.n_speakers, group.next_expiry_at = group.n_speakers + len(names), expires_at
        version = ModelVersion(
            id=uuid.uuid4(), group_id=group.id, revision=0, recipe={}, n_speakers=0, sample=[], reports={}
        )
        speakers = [
            Speaker(id=uuid.uuid4(), group_id=group.id, name=name, revision=0, expires_at=expires_at) for name in names
        ]
        session.add_all([version, *speakers])
        session.flush()
        models = {name: rng.bytes(int(rng.choice([100, 800, 1500, 9000]))) for name in names}
        session.add_all(
            SpeakerModel(speaker_id=item.id, version_id=version.id, method="m", revision=0, arrays=models[item.name])
            for item in speakers
        )
    return models


def read_database_files(state):
    return b"".join(file.read_bytes() for file in state.settings.data_dir.glob("earmark.db*"))


def journal_record(state, speaker, decided_at, retention=timedelta(days=30)):
    values = {"call": "verify", "decision": "match", "false_match_rate": 0.01}
    values |= {"engine": "e", "revision": 1, "model": "m", "speech_seconds": 3}
    times = {"at": decided_at, "expires_at": decided_at + retention}
    record = PendingRecord(group="customers", speaker=speaker, id=uuid.uuid4(), values=values, **times)
    append_record(state.database, state.cipher, record)


def count_rows(state, table):
    with state.database.read() as session:
        return session.scalar(select(func.count()).select_from(table))


@pytest.mark.parametrize("database", [None], ids=["sqlite"])
def test_erasure_removes_all_bytes_from_database_files(state, rng):
    models = add_speakers(state, [f"person-{rng.bytes(8).hex()}" for _ in range(100)], rng)
    erased, initial_bytes = list(rng.permutation(list(models))[:60]), read_database_files(state)
    assert all(name.encode() in initial_bytes and models[name][:16] in initial_bytes for name in erased)
    for name in erased:
        erase_speaker(state, Principal(), "customers", name)
    final_bytes = read_database_files(state)
    assert [name for name in erased if name.encode() in final_bytes] == []
    assert [name for name in erased if models[name][:16] in final_bytes or models[name][-16:] in final_bytes] == []


@pytest.mark.parametrize("database", [None], ids=["sqlite"])
@pytest.mark.parametrize("file_bytes", [None, 10**10], ids=["small file", "10 GB file"])
def test_purge_removes_bytes_that_secure_delete_missed(state, rng, file_bytes):
    add_speakers(state, ["left-behind", "stays"], rng)
    with closing(sqlite3.connect(state.database.sqlite_path)) as connection:
        connection.executescript("PRAGMA secure_delete=OFF; DELETE FROM speakers WHERE name = 'left-behind'")
    state.database.checkpoint_wal()
    assert b"left-behind" in read_database_files(state)
    with state.database.write() as session:
        session.add(build_audit_event(Principal(), "erase_speaker"))
        set_metadata(session, "rewrite_tried", (get_utc_now() - timedelta(hours=24)).isoformat())
    if file_bytes:
        state.database.checkpoint_wal()
        os.truncate(state.database.sqlite_path, file_bytes)  # sparse; SQLite reads the page count from its header
    purge_expired_rows(state)
    assert state.database.sqlite_path.stat().st_size < 10**7
    assert b"left-behind" not in read_database_files(state)


@pytest.mark.parametrize("database", [None], ids=["sqlite"])
@pytest.mark.parametrize(
    ("file_bytes", "decision_age", "erasure_age", "expected_vacuum"),
    [
        pytest.param(10**9, timedelta(), timedelta(hours=23), False, id="busy"),
        pytest.param(10**9, timedelta(minutes=6), timedelta(), True, id="idle"),
        pytest.param(10**9, timedelta(), timedelta(hours=24), True, id="overdue"),
        pytest.param(10**7, timedelta(), timedelta(), True, id="small file"),
    ],
)
def test_vacuum_of_a_large_file_waits_for_an_idle_period(
    state, rng, file_bytes, decision_age, erasure_age, expected_vacuum
):
    add_speakers(state, ["stays"], rng)
    journal_record(state, "stays", get_utc_now())
    flush_journal(state.database, state.cipher)
    with state.database.write() as session:
        session.add(build_audit_event(Principal(), "erase_speaker"))
        session.execute(update(AuditEvent).values(at=get_utc_now() - erasure_age))
        session.execute(update(DecisionRecord).values(at=get_utc_now() - decision_age))
    state.database.checkpoint_wal()
    os.truncate(state.database.sqlite_path, file_bytes)
    purge_expired_rows(state)
    assert (state.database.sqlite_path.stat().st_size < file_bytes) == expected_vacuum


@pytest.mark.parametrize("database", [None], ids=["sqlite"])
def test_a_writer_waits_for_a_rewrite_in_proportion_to_the_file_size(state, rng, monkeypatch):
    monkeypatch.setattr("earmark.db.connection.SQLITE_BUSY_TIMEOUT_S", 0)
    state.database.checkpoint_wal()
    os.truncate(state.database.sqlite_path, 10**10)
    with closing(sqlite3.connect(state.database.sqlite_path, check_same_thread=False)) as lock_holder:
        lock_holder.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.5, lock_holder.rollback)).start()
        with state.database.write() as session:
            assert session.scalar(text("PRAGMA busy_timeout")) == 10_000_000
        timer.join()


def test_rows_are_deleted_in_batches_and_an_idle_run_does_not_write(state, rng, monkeypatch):
    monkeypatch.setattr("earmark.db.batches.BATCH_SIZE", 2)
    add_speakers(state, ["stays", *"abcde"], rng)
    is_deleted = SpeakerModel.speaker_id.in_(select(Speaker.id).where(Speaker.name != "stays"))
    delete_in_batches(state.database, SpeakerModel, is_deleted)  # its primary key has several columns
    assert count_rows(state, SpeakerModel) == 1
    monkeypatch.setattr(state.database, "write", lambda: pytest.fail("an idle run began a write transaction"))
    delete_in_batches(state.database, SpeakerModel, is_deleted)


def test_purge_erases_expired_rows(state, rng):
    add_speakers(state, ["stays"], rng)
    models = add_speakers(state, ["expired-one", "expired-two"], rng, get_utc_now())
    journal_record(state, "stays", get_utc_now())
    journal_record(state, "stays", get_utc_now(), retention=timedelta())
    flush_journal(state.database, state.cipher)
    assert (count_rows(state, Speaker), count_rows(state, DecisionRecord)) == (3, 2)

    purge_expired_rows(state)

    assert (count_rows(state, Speaker), count_rows(state, SpeakerModel), count_rows(state, DecisionRecord)) == (1, 1, 1)
    assert not any(name.encode() in read_database_files(state) for name in models)


def test_journaled_record_of_erased_speaker_is_dropped(state, rng):
    add_speakers(state, ["erased", "stays"], rng)
    for name in ("erased", "stays", None):
        journal_record(state, name, get_utc_now())
    journal_record(state, "stays", get_utc_now() - timedelta(days=1))  # of a previous speaker with the same name
    erase_speaker(state, Principal(), "customers", "erased")
    flush_journal(state.database, state.cipher)
    assert count_rows(state, DecisionRecord) == 2


def test_journal_does_not_wait_for_a_locked_group(state, rng):
    add_speakers(state, ["stays"], rng)
    with state.database.write() as session:
        lock_or_create_group(session, "customers").n_speakers += 1
        session.flush()
        (thread := threading.Thread(target=journal_record, args=[state, "stays", get_utc_now()])).start()
        thread.join(20)
        assert not thread.is_alive()
    flush_journal(state.database, state.cipher)
    assert count_rows(state, DecisionRecord) == 1
