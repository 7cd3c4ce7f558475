"""Model files in the database, so that every host can run a network as soon as one process activates it."""

import uuid
from itertools import count
from pathlib import Path

from sqlalchemy import select

from earmark.base.ids import Id
from earmark.db.connection import Database
from earmark.db.tables.networks import NetworkChunk
from earmark.encryption.cipher import EnvelopeCipher
from earmark.engines.files import replace_atomically

CHUNK_BYTES = 2**22


class DatabaseModelStore:
    """Encryption also authenticates each chunk, so write access to the database cannot substitute a network."""

    def __init__(self, database: Database, cipher: EnvelopeCipher) -> None:
        self._database, self._cipher = database, cipher

    def save_model(self, network: str, path: Path) -> None:
        """Store the file in one transaction, unless `network` is stored already."""
        with self._database.write() as session, path.open("rb") as file:
            if session.scalar(select(NetworkChunk.network).filter_by(network=network).limit(1)):
                return
            for chunk_index, data in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
                ciphertext = self._cipher.encrypt_value(data, _compute_owner_id(network, chunk_index))
                values = {"network": network, "chunk_index": chunk_index, "data": ciphertext}
                session.execute(self._database.insert_or_ignore(NetworkChunk), values)

    def fetch_model(self, network: str, path: Path) -> None:
        """Write the file of `network` to `path`, if it is stored."""
        if not (data := self._read_chunk(network, 0)):
            return
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for chunk_index in count(1):
                file.write(data)
                if not (data := self._read_chunk(network, chunk_index)):
                    break

    def _read_chunk(self, network: str, chunk_index: int) -> bytes | None:
        statement = select(NetworkChunk.data).filter_by(network=network, chunk_index=chunk_index)
        with self._database.open_auxiliary_session() as session:  # the caller may hold a transaction
            ciphertext = session.scalar(statement)
        return ciphertext and self._cipher.decrypt_value(ciphertext, _compute_owner_id(network, chunk_index))


def _compute_owner_id(network: str, chunk_index: int) -> Id:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{network}:{chunk_index}")
