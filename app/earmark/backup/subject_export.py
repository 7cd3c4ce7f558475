"""Export of all data stored about one person, as a ZIP file."""

import io
import json
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any, override

from fastapi.encoders import jsonable_encoder
from sqlalchemy import ColumnElement, LargeBinary, Table, and_, exists, or_, select
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event, compute_subject_digest
from earmark.access.principals import Principal
from earmark.base.ids import Id
from earmark.db.queries import find_speaker, require_group, require_speaker
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.fraud import ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.privacy import WatchlistHit
from earmark.encryption.cipher import get_owner_id, is_encrypted
from earmark.groups.records import flush_decision_records
from earmark.state.app_state import AppState


def export_speaker(state: AppState, principal: Principal, group_name: str, speaker_name: str) -> Iterator[bytes]:
    """Return the ZIP file's chunks. `speaker_not_found` is raised by this call, before iteration starts."""
    flush_decision_records(state)
    with state.database.write() as session:
        group_id = require_group(session, group_name).id
        is_listed = (ListedVoiceprint.group_id == group_id) & (ListedVoiceprint.name == speaker_name)
        get_speaker = find_speaker if session.scalar(select(exists().where(is_listed))) else require_speaker
        enrolled_id = speaker.id if (speaker := get_speaker(session, group_name, speaker_name, lock=True)) else None
        add_audit_event(state, session, principal, "export_speaker", group_name, speaker_name, speaker_id=enrolled_id)
    speaker_id = enrolled_id or uuid.NIL  # a listed voice need not be enrolled
    subject_digest = compute_subject_digest(state.cipher, group_name, speaker_name)
    filters_by_table = _build_subject_filters(speaker_id, subject_digest, is_listed)
    with state.database.read() as session:
        rows_by_table = {
            table: _read_rows_without_blobs(session, table, condition) for table, condition in filters_by_table.items()
        }
        references = _find_references(session, speaker_id)
    return _stream_zip(state, rows_by_table, {"group": group_name, "speaker": speaker_name, "mentioned_in": references})


def _build_subject_filters(
    speaker_id: Id, subject_digest: bytes, is_listed: ColumnElement[bool]
) -> dict[Table, ColumnElement[bool]]:
    """Return a filter per table for the person's rows: those that an erasure deletes and those that outlive it."""
    filters_by_table: dict[Table, ColumnElement[bool]] = {}
    for table in ALL_TABLES:
        conditions: list[ColumnElement[bool]] = [
            foreign_key.parent.in_(select(foreign_key.column).where(filters_by_table[foreign_key.column.table]))
            for foreign_key in table.foreign_keys
            if foreign_key.ondelete == "CASCADE"
            and foreign_key.column.table in filters_by_table
            # A hit identifies the listed person, who is not the person whom the call claimed.
            and (table.name, foreign_key.parent.name) != (WatchlistHit.__tablename__, "answer_id")
        ]
        if table.name == "speakers":
            conditions.append(table.c.id == speaker_id)
        if "subject" in table.c:
            conditions.append(table.c.subject == subject_digest)
        if conditions:
            # A call's webhook delivery may name the person whom the call claimed before.
            ownership_conditions = [
                or_(table.c[name].is_(None), table.c[name] == value)
                for name, value in (("speaker_id", speaker_id), ("subject", subject_digest))
                if name in table.c
            ]
            filters_by_table[table] = and_(or_(*conditions), *ownership_conditions)
        if table.name == ListedVoiceprint.__tablename__:
            filters_by_table[table] |= is_listed
    return filters_by_table


def _find_references(session: Session, speaker_id: Id) -> list[dict[str, Any]]:
    """Return the primary keys of other people's rows that reference this speaker, without their private content."""
    return [
        {"table": table.name, "column": foreign_key.parent.name, **row}
        for table in ALL_TABLES
        for foreign_key in table.foreign_keys
        if foreign_key.column.table.name == "speakers"
        and foreign_key.ondelete != "CASCADE"
        and "subject" not in table.c
        for row in session.execute(select(*table.primary_key).where(foreign_key.parent == speaker_id)).mappings()
    ]


def _read_rows_without_blobs(session: Session, table: Table, condition: ColumnElement[bool]) -> list[dict[str, Any]]:
    columns = [column for column in table.c if column.primary_key or not isinstance(column.type, LargeBinary)]
    return [dict(row) for row in session.execute(select(*columns).where(condition)).mappings()]


def _read_blobs(state: AppState, table: Table, row: dict[str, Any]) -> dict[str, Any]:
    """Read one row's binary columns, so that a slow download neither holds a transaction nor buffers all audio."""
    if table.name == RetainedVoiceprint.__tablename__ and row["source"] == "call":
        return {}  # a failed call's voiceprint may be another person's biometric data
    if not (columns := [column for column in table.c if column.name not in row]):
        return {}
    with state.database.read() as session:
        statement = select(*columns).where(*(column == row[column.name] for column in table.primary_key))
        return dict(session.execute(statement).mappings().first() or {})


class _ChunkBuffer(io.RawIOBase):
    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    @override
    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def drain_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _stream_zip(
    state: AppState, rows_by_table: dict[Table, list[dict[str, Any]]], header: dict[str, Any]
) -> Iterator[bytes]:
    buffer = _ChunkBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for table, table_rows in rows_by_table.items():
            for row_number, row in enumerate(table_rows, 1):
                for column, value in _read_blobs(state, table, row).items():
                    row[column] = value
                    if is_encrypted(value):
                        plaintext = state.cipher.decrypt_value(value, get_owner_id(value))
                        row[column] = f"{table.name}/{row_number}-{column}.{_detect_file_extension(plaintext)}"
                        archive.writestr(row[column], plaintext)
                        yield buffer.drain_bytes()
        data = header | {"tables": {table.name: table_rows for table, table_rows in rows_by_table.items()}}
        text = json.dumps(jsonable_encoder(data, custom_encoder={bytes: bytes.hex}), indent=2, ensure_ascii=False)
        archive.writestr("data.json", text, zipfile.ZIP_DEFLATED)
    yield buffer.drain_bytes()


def _detect_file_extension(content: bytes) -> str:
    if content.startswith(b"fLaC"):
        return "flac"
    if content[8:10] == b'{"':
        return "safetensors"
    return "json" if content.startswith(b'{"') else "bin"
