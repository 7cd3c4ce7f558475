"""Export of a consistent snapshot of all tables to a backup."""

from collections import Counter
from collections.abc import Iterator
from typing import IO

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.audit import CLI_PRINCIPAL, build_audit_event
from earmark.backup.archive import SecretValue, write_archive
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import read_metadata
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.access import StaffSession
from earmark.db.tables.metadata import DeploymentMetadata
from earmark.db.tables.networks import NetworkChunk
from earmark.db.tables.privacy import JournalEntry
from earmark.encryption.cipher import EnvelopeCipher, find_wrapping_key, get_owner_id, is_encrypted
from earmark.encryption.operator_keys import load_master_keys
from earmark.engines.methods import NETWORK_NAMES
from earmark.engines.startup import RETIRED_DIGESTS_KEYS
from earmark.groups.journal import flush_journal

EXPORTED_METADATA_KEYS = ("admin_key", *NETWORK_NAMES, *RETIRED_DIGESTS_KEYS.values())
# A restored staff session would be valid again after its sign-out.
EXCLUDED_TABLES = tuple(table.__tablename__ for table in (DeploymentMetadata, JournalEntry, NetworkChunk, StaffSession))


def export_deployment(settings: Settings, database: Database, file: IO[bytes]) -> Counter[str]:
    """Write a backup to `file` and return the row count of each table."""
    cipher = EnvelopeCipher(settings, database)
    flush_journal(database, cipher)
    row_counts = Counter[str]()
    with database.write() as session:
        session.add(build_audit_event(CLI_PRINCIPAL, "export_deployment"))
    with database.read() as session:
        database.disable_timeouts(session)
        master_key = find_wrapping_key(read_metadata(session), load_master_keys(settings))
        write_archive(file, master_key, _iter_backup_items(session, cipher, row_counts))
    return row_counts


def _iter_backup_items(session: Session, cipher: EnvelopeCipher, row_counts: Counter[str]) -> Iterator[object]:
    """Yield a header and then, for each table, a dict with its name and columns followed by one list per row."""
    metadata = {name: value for name, value in read_metadata(session).items() if name in EXPORTED_METADATA_KEYS}
    yield {"digest_key": cipher.hmac_key, "facts": metadata}
    for table in ALL_TABLES:
        if table.name in EXCLUDED_TABLES:
            continue
        yield {"table": table.name, "columns": table.c.keys()}
        for row in session.execute(select(table).execution_options(yield_per=20)):
            row_counts[table.name] += 1
            yield [_decrypt_cell(cipher, cell) if is_encrypted(cell) else cell for cell in row]


def _decrypt_cell(cipher: EnvelopeCipher, ciphertext: bytes) -> SecretValue:
    owner_id = get_owner_id(ciphertext)
    return SecretValue(owner_id, cipher.decrypt_value(ciphertext, owner_id))
