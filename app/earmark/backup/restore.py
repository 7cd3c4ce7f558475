"""Import of a backup in one transaction, preserving existing erasures, opt-outs, key revocations and audit events."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Table, delete, func, insert, select, update
from sqlalchemy.orm import Session

from earmark.access.audit import CLI_PRINCIPAL, build_audit_event
from earmark.backup.archive import InvalidBackupError, SecretValue
from earmark.backup.case_erasures import read_case_erasure_events, reapply_case_erasures
from earmark.backup.erasures import read_erasure_events, reapply_erasures
from earmark.base.ids import Id
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import lock_metadata, set_metadata
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.access import ApiKey
from earmark.db.tables.groups import Group
from earmark.db.tables.metadata import DeploymentMetadata
from earmark.db.tables.networks import NetworkChunk
from earmark.db.tables.privacy import AuditEvent, OptOut
from earmark.db.tables.speakers import Speaker
from earmark.encryption.cipher import HMAC_KEY_NAME, EnvelopeCipher, find_wrapping_key, initialize_cipher, wrap_keys
from earmark.encryption.operator_keys import load_master_keys
from earmark.training.erasure import remove_listed_voice, remove_speakers
from earmark.training.opt_outs import add_opt_out, decrypt_speaker_name

MERGED_TABLES = (ApiKey.__tablename__, AuditEvent.__tablename__)
MAX_BATCH_ROWS = 500
MAX_BATCH_BYTES = 16 * 2**20


def import_deployment(
    settings: Settings, database: Database, backup_items: Iterator[Any], *, replace: bool, restore_erased: bool = False
) -> Counter[str]:
    """Return the row count of each table and, under "erased" and "opted_out", the numbers of excluded speakers.

    With `restore_erased`, data that was erased after the backup is imported, unless its speaker has opted out.
    """
    header = next(backup_items)
    local_cipher = initialize_cipher(settings, database)
    with database.write() as session:
        database.disable_timeouts(session)
        metadata = lock_metadata(session)
        revisions = dict(session.execute(select(Group.id, Group.revision).with_for_update()).all())
        if revisions and not replace:
            raise InvalidBackupError("This deployment already has groups. Pass --replace to overwrite them.")
        # The backup's HMACs cannot be recomputed, so its HMAC key replaces this deployment's.
        previous_cipher = local_cipher.with_hmac_key(local_cipher.hmac_key)
        cipher = local_cipher.with_hmac_key(header["digest_key"])
        master_key = find_wrapping_key(metadata, load_master_keys(settings))
        wrap_keys(session, {HMAC_KEY_NAME: header["digest_key"]}, master_key)
        for name, value in header["facts"].items():
            if not (name == "admin_key" and name in metadata):
                set_metadata(session, name, value)

        opt_outs = [
            (opt_out.group_name, decrypt_speaker_name(cipher, opt_out), opt_out.created_at)
            for opt_out in session.scalars(select(OptOut))
        ]
        revoked_keys = session.execute(select(ApiKey.id, ApiKey.revoked_at).where(ApiKey.revoked_at.is_not(None))).all()
        erasure_events = {} if restore_erased else read_erasure_events(session) | read_case_erasure_events(session)
        for table in reversed(ALL_TABLES):
            if table.name not in (*MERGED_TABLES, DeploymentMetadata.__tablename__, NetworkChunk.__tablename__):
                session.execute(delete(table))
        row_counts = _load_rows(session, cipher, backup_items, erasure_events)

        for key_id, revoked_at in revoked_keys:
            session.execute(update(ApiKey).filter_by(id=key_id).values(revoked_at=revoked_at))
        for group in session.scalars(select(Group)).all():
            if group.id in revisions:  # invalidate newer models that a replica may have cached
                group.revision = max(group.revision, revisions[group.id])
                group.erased_revision = group.increment_revision(refit=True)
        reapply_case_erasures(session, list(erasure_events.values()), previous_cipher)
        erased_counts = reapply_erasures(session, list(erasure_events.values()), previous_cipher, cipher)
        row_counts.subtract(erased_counts)
        row_counts["erased"] = erased_counts["speakers"]
        for group_name, name, created_at in opt_outs:
            add_opt_out(database, cipher, session, group_name, name, created_at=created_at)
            remove_listed_voice(session, group_name, name)
            statement = select(Group, Speaker.id).join(Speaker).where(Group.name == group_name, Speaker.name == name)
            for group, speaker_id in session.execute(statement).all():
                remove_speakers(session, group, [speaker_id])
                row_counts.update(opted_out=1, speakers=-1)
        if database.is_postgres:
            _advance_sequences(session)
        session.add(build_audit_event(CLI_PRINCIPAL, "import_deployment"))
    database.checkpoint_wal()
    return row_counts


def _load_rows(
    session: Session, cipher: EnvelopeCipher, backup_items: Iterator[Any], erasure_events: dict[Id, AuditEvent]
) -> Counter[str]:
    """Insert the backup's rows, and remove from `erasure_events` those that the backup already reflects."""
    row_counts = Counter[str]()
    for table, rows in _iter_row_batches(cipher, backup_items):
        if table.name in MERGED_TABLES:
            session.execute(delete(table).where(table.c.id.in_([row["id"] for row in rows])))
            for row in rows:
                erasure_events.pop(row["id"], None)
        session.execute(insert(table), rows)
        row_counts[table.name] += len(rows)
    return row_counts


def _iter_row_batches(
    cipher: EnvelopeCipher, backup_items: Iterator[Any]
) -> Iterator[tuple[Table, list[dict[str, Any]]]]:
    tables = {table.name: table for table in ALL_TABLES}
    table_name, columns, batch_bytes = "", [], 0
    rows: list[dict[str, Any]] = []
    for item in backup_items:
        if rows and (isinstance(item, dict) or len(rows) == MAX_BATCH_ROWS or batch_bytes > MAX_BATCH_BYTES):
            yield tables[table_name], rows
            rows, batch_bytes = [], 0
        if isinstance(item, dict):
            table_name, columns = item["table"], item["columns"]
            if table_name not in tables or not set(columns) <= set(tables[table_name].c.keys()):
                raise InvalidBackupError(
                    f"The backup's table {table_name!r} does not match this schema. "
                    "Import the backup with the release of Earmark that exported it."
                )
        else:
            values = [
                cipher.encrypt_value(cell.plaintext, cell.owner_id) if isinstance(cell, SecretValue) else cell
                for cell in item
            ]
            rows.append(dict(zip(columns, values, strict=True)))
            batch_bytes += sum(len(value) for value in values if isinstance(value, bytes))
    if rows:
        yield tables[table_name], rows


def _advance_sequences(session: Session) -> None:
    for table in ALL_TABLES:
        if (column := table.autoincrement_column) is not None:
            session.execute(select(func.setval(func.pg_get_serial_sequence(table.name, column.name), func.max(column))))
