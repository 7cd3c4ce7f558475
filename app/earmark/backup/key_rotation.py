"""Online rotation of the encryption key. An interrupted rotation resumes when it is run again."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Column, ColumnElement, LargeBinary, func, select, update

from earmark.access.audit import CLI_PRINCIPAL, build_audit_event
from earmark.base.errors import StartupError
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import lock_metadata
from earmark.db.tables import ALL_TABLES
from earmark.encryption.cipher import (
    CIPHERTEXT_MAGIC,
    DATA_KEY_PREFIX,
    KEY_VERSION_SLICE,
    KEYRING_TTL_S,
    EnvelopeCipher,
    find_wrapping_key,
    get_owner_id,
    unwrap_keys,
    wrap_keys,
)
from earmark.encryption.operator_keys import KEY_GENERATION_HINT, get_key_file_path, load_master_keys, write_keys
from earmark.groups.journal import flush_journal

MAX_KEY_VERSION = 255
BATCH_DURATION_S = 0.1  # per transaction; an equal pause follows, in which the service can write


@dataclass(frozen=True)
class RotationResult:
    reencrypted_count: int
    old_key_file: Path | None


def rotate_encryption_key(settings: Settings, database: Database) -> RotationResult:
    key_version = _add_data_key(settings, database)
    time.sleep(KEYRING_TTL_S)
    cipher = EnvelopeCipher(settings, database)
    flush_journal(database, cipher)
    reencrypted_count = 0
    columns = [column for table in ALL_TABLES for column in table.c if isinstance(column.type, LargeBinary)]
    for column in columns:
        reencrypted_count += _reencrypt_column(database, cipher, column, key_version)
    database.checkpoint_wal()
    old_key_file = None
    if path := get_key_file_path(settings):
        new_key, *old_keys = load_master_keys(settings)
        if old_keys:  # required to decrypt older backups
            old_key_file = path.with_name(f"{path.name}.before-{key_version}")
            write_keys(old_key_file, old_keys)
            write_keys(path, [new_key])
    return RotationResult(reencrypted_count, old_key_file)


def _add_data_key(settings: Settings, database: Database) -> int:
    """Add a data key, unless an interrupted rotation has added it, and return its version.

    The old master key never wraps the new data key. Old data keys are retained for writes that were in progress.
    """
    with database.write() as session:
        metadata, master_keys = lock_metadata(session), load_master_keys(settings)
        keys = unwrap_keys(metadata, master_keys)
        key_version = sum(name.startswith(DATA_KEY_PREFIX) for name in keys)
        if len(master_keys) > 1 and find_wrapping_key(metadata, master_keys) == master_keys[0] and key_version > 1:
            return key_version
        if key_version == MAX_KEY_VERSION:
            raise StartupError(
                f"The key version has reached its maximum, {MAX_KEY_VERSION}. "
                "Export the deployment and import it into a new one."
            )
        if len(master_keys) == 1 and (path := get_key_file_path(settings)):
            write_keys(path, master_keys := [secrets.token_bytes(32), *master_keys])
        if find_wrapping_key(metadata, master_keys) == master_keys[0]:
            raise StartupError(
                f"First restart every process with EARMARK_ENCRYPTION_KEY=NEW,OLD. {KEY_GENERATION_HINT}"
            )
        wrap_keys(session, keys | {f"{DATA_KEY_PREFIX}{key_version + 1}": secrets.token_bytes(32)}, master_keys[0])
        session.add(build_audit_event(CLI_PRINCIPAL, "rotate_key"))
    return key_version + 1


def _reencrypt_column(database: Database, cipher: EnvelopeCipher, column: Column[Any], key_version: int) -> int:
    table, reencrypted_count = column.table, 0
    is_ciphertext = func.substr(column, 1, len(CIPHERTEXT_MAGIC)) == CIPHERTEXT_MAGIC
    has_old_key = func.substr(column, KEY_VERSION_SLICE.stop, 1) < bytes([key_version])
    while True:
        with database.read() as session:
            database.disable_timeouts(session)
            stale_primary_keys = list(session.execute(select(*table.primary_key).where(is_ciphertext & has_old_key)))
        if not stale_primary_keys:
            return reencrypted_count
        while stale_primary_keys:
            start_time = time.monotonic()
            with database.write() as session:
                while stale_primary_keys and time.monotonic() - start_time < BATCH_DURATION_S:
                    row_conditions: list[ColumnElement[bool]] = [
                        key == value for key, value in zip(table.primary_key, stale_primary_keys.pop(), strict=True)
                    ]
                    # Waiting for a row lock could deadlock with an erasure. The next pass retries skipped rows.
                    statement = select(column).where(*row_conditions).with_for_update(skip_locked=True)
                    if ciphertext := session.scalar(statement):
                        owner_id = get_owner_id(ciphertext)
                        new_ciphertext = cipher.encrypt_value(cipher.decrypt_value(ciphertext, owner_id), owner_id)
                        session.execute(update(table).where(*row_conditions).values({column: new_ciphertext}))
                        reencrypted_count += 1
            time.sleep(BATCH_DURATION_S)
