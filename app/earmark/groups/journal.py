"""The journal of decision records, which holds each record from before its result is sent until it is indexed.

Inserting a `DecisionRecord` directly would make a request wait for the group's lock or for SQLite's only writer.
"""

import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from datetime import datetime
from typing import Any

from cryptography.exceptions import InvalidTag
from pydantic import BaseModel
from sqlalchemy import delete, insert, select, update
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.connection import Database
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import DecisionRecord, JournalEntry, WatchlistHit
from earmark.db.tables.speakers import Speaker
from earmark.encryption.cipher import EnvelopeCipher, get_owner_id

log = logging.getLogger(__name__)
BATCH_SIZE = 1000
_INSERT_ENTRY = insert(JournalEntry)


class PendingRecord(BaseModel, ser_json_inf_nan="constants"):
    group: str
    speaker: str | None
    id: Id
    key_id: Id | None = None
    at: datetime
    expires_at: datetime
    values: dict[str, Any]  # the remaining columns of a DecisionRecord
    listed_speakers: dict[str, str] = {}  # by watchlist, for each hit
    previous_id: Id | None = None  # the record that this one supersedes


def _build_entry(cipher: EnvelopeCipher, record: PendingRecord) -> dict[str, Any]:
    """The ID is time-ordered, so that a record is never flushed after the one that supersedes it."""
    return {"id": uuid.uuid7(), "record": cipher.encrypt_value(record.model_dump_json().encode(), record.id)}


def append_record(database: Database, cipher: EnvelopeCipher, record: PendingRecord) -> None:
    """Durably commit `record` in its own transaction."""
    entry = _build_entry(cipher, record)
    with database.journal_engine.connect() as connection:
        connection.execute(_INSERT_ENTRY, entry)


class GroupCommitter:
    """Group commit on SQLite: the records that arrive during one commit share the next, and so share one fsync."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._entries: list[dict[str, Any]] = []
        self._next_commit: Future[None] = Future()
        self._is_committing = False

    def append_record(self, database: Database, cipher: EnvelopeCipher, record: PendingRecord) -> None:
        """Return when `record` is durably committed. A failed commit raises in every thread that shared it."""
        entry = _build_entry(cipher, record)
        with self._condition:
            self._entries.append(entry)
            commit = self._next_commit
            self._condition.wait_for(lambda: commit.done() or not self._is_committing)
            if commit.done():
                return commit.result()
            entries, self._entries, self._next_commit, self._is_committing = self._entries, [], Future(), True
        try:
            with database.journal_engine.connect() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                connection.execute(_INSERT_ENTRY, entries)
                connection.commit()
            commit.set_result(None)
        except BaseException as error:
            commit.set_exception(error)
        with self._condition:
            self._is_committing = False
            self._condition.notify_all()
        return commit.result()


def flush_journal(database: Database, cipher: EnvelopeCipher) -> None:
    """Move the entries of all processes to `DecisionRecord`. It may be interrupted, and may run concurrently."""
    entry_count = BATCH_SIZE
    while entry_count == BATCH_SIZE:
        statement = select(JournalEntry.id, JournalEntry.record).order_by(JournalEntry.id).limit(BATCH_SIZE)
        with database.journal_engine.connect() as connection:
            ciphertexts_by_id = dict(connection.execute(statement).all())
        if not (entry_count := len(ciphertexts_by_id)):
            return
        records_by_group = defaultdict(list)
        for record in _decrypt_records(cipher, ciphertexts_by_id.values()):
            records_by_group[record.group].append(record)
        for group_name, records in records_by_group.items():
            _insert_records(database, group_name, records)
        with database.journal_engine.connect() as connection:
            connection.execute(delete(JournalEntry).where(JournalEntry.id.in_(ciphertexts_by_id)))


def _decrypt_records(cipher: EnvelopeCipher, ciphertexts: Iterable[bytes]) -> Iterator[PendingRecord]:
    for ciphertext in ciphertexts:
        try:
            yield PendingRecord.model_validate_json(cipher.decrypt_value(ciphertext, get_owner_id(ciphertext)))
        except InvalidTag, KeyError:  # the SQLite database was replaced, but not the journal's file
            log.warning("A decision record of another database was discarded")


def _insert_records(database: Database, group_name: str, records: Sequence[PendingRecord]) -> None:
    """Insert `records`, except those whose speaker or group was erased meanwhile, even if its name was reused."""
    with database.write() as session:
        group = session.scalar(select(Group).filter_by(name=group_name).with_for_update(read=True, key_share=True))
        if not group:
            return
        names = {record.speaker for record in records if record.speaker}
        speakers_query = select(Speaker).where(Speaker.group_id == group.id, Speaker.name.in_(names))
        speakers = {speaker.name: speaker for speaker in session.scalars(speakers_query)}
        rows = []
        for record in records:
            speaker = speakers.get(record.speaker or "")
            if (owner := speaker if record.speaker else group) and owner.created_at <= record.at:
                foreign_keys = {"group_id": group.id, "speaker_id": speaker.id if speaker else None}
                own_fields = record.model_dump(include={"id", "key_id", "at", "expires_at"})
                rows.append(record.values | own_fields | foreign_keys)
        if not rows:
            return
        statement = database.insert_or_ignore(DecisionRecord).returning(DecisionRecord.id)
        inserted_ids = set(session.scalars(statement.execution_options(render_nulls=True), rows))
        for record in records:
            if record.id in inserted_ids:
                _insert_watchlist_hits(session, record)
                _supersede_previous_record(session, record)


def _insert_watchlist_hits(session: Session, record: PendingRecord) -> None:
    """Refer to an enrolled speaker, or else to the last voiceprint of a listed voice to expire."""
    for watchlist, name in record.listed_speakers.items():
        for table, column_name in ((Speaker, "speaker_id"), (ListedVoiceprint, "voiceprint_id")):
            conditions = (Group.name == watchlist, table.name == name, table.created_at <= record.at)
            statement = select(table.id).join(Group).where(*conditions).order_by(table.expires_at.desc().nulls_first())
            if row_id := session.scalar(statement.limit(1).with_for_update(of=table, read=True, key_share=True)):
                session.add(WatchlistHit(answer_id=record.id, watchlist=watchlist, **{column_name: row_id}))
                break


def _supersede_previous_record(session: Session, record: PendingRecord) -> None:
    """The new record inherits a mark that an analyst set during the call."""
    if not record.previous_id:
        return
    statement = update(DecisionRecord).filter_by(id=record.previous_id).values(superseded_by=record.id)
    mark_columns = (DecisionRecord.mark, DecisionRecord.marked_at, DecisionRecord.marked_by)
    mark_values = session.execute(statement.returning(*mark_columns)).mappings().first()
    if mark_values and mark_values["mark"]:
        session.execute(update(DecisionRecord).filter_by(id=record.id).values(dict(mark_values)))
