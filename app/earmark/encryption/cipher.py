"""Envelope encryption of stored values.

Recordings and models are encrypted with the newest version of a random data key. The database stores data keys only
wrapped by the operator's master key. A ciphertext consists of `CIPHERTEXT_MAGIC`, the key version, the owner id, a
nonce and the AES-GCM output, so key rotation and export can detect and decrypt it in any table.
"""

import contextlib
import hmac
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap
from sqlalchemy.orm import Session

from earmark.base.errors import ApiError, ErrorCode, StartupError
from earmark.base.ids import Id
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import lock_metadata, read_metadata, set_metadata
from earmark.encryption.operator_keys import load_master_keys

CIPHERTEXT_MAGIC = b"\xe5sealed\x01"
KEY_VERSION_SLICE = slice(8, 9)
OWNER_ID_SLICE = slice(9, 25)
NONCE_SLICE = slice(25, 37)
DATA_KEY_PREFIX = "data_key_"  # followed by the key version, in the deployment metadata
HMAC_KEY_NAME = "digest_key"
KEYRING_TTL_S = 1  # bounds how long a process can keep encrypting with a replaced data key


def is_encrypted(value: object) -> bool:
    return isinstance(value, bytes) and value.startswith(CIPHERTEXT_MAGIC)


def get_owner_id(ciphertext: bytes) -> Id:
    return Id(bytes=ciphertext[OWNER_ID_SLICE])


@dataclass(frozen=True)
class _Keyring:
    ciphers: dict[int, AESGCM]
    hmac_key: bytes
    loaded_at: float


class EnvelopeCipher:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        self._keyring = self._load_keyring()

    def encrypt_value(self, plaintext: bytes, owner_id: Id) -> bytes:
        """Encrypt with `owner_id` as associated data, so the ciphertext is invalid in another speaker's row."""
        ciphers = self._get_keyring().ciphers
        key_version = max(ciphers)
        nonce = secrets.token_bytes(12)
        header = CIPHERTEXT_MAGIC + bytes([key_version]) + owner_id.bytes + nonce
        return header + ciphers[key_version].encrypt(nonce, plaintext, owner_id.bytes)

    def decrypt_value(self, ciphertext: bytes, owner_id: Id) -> bytes:
        (key_version,) = ciphertext[KEY_VERSION_SLICE]
        cipher = self._keyring.ciphers.get(key_version) or self._get_keyring(max_age_s=0).ciphers[key_version]
        return cipher.decrypt(ciphertext[NONCE_SLICE], ciphertext[NONCE_SLICE.stop :], owner_id.bytes)

    def compute_hmac(self, data: bytes) -> bytes:
        """Return the HMAC-SHA256 of `data`: deterministic, but not computable without the key."""
        return hmac.digest(self.hmac_key, data, "sha256")

    @property
    def hmac_key(self) -> bytes:
        return self._get_keyring().hmac_key

    def with_hmac_key(self, key: bytes) -> EnvelopeCipher:
        """Return a copy that uses `key` and never reloads its keyring, for an import that replaces the HMAC key."""
        copy = EnvelopeCipher(self._settings, self._database)
        copy._keyring = _Keyring(copy._keyring.ciphers, key, float("inf"))
        return copy

    def _get_keyring(self, max_age_s: float = KEYRING_TTL_S) -> _Keyring:
        if time.monotonic() - self._keyring.loaded_at >= max_age_s:
            try:
                self._keyring = self._load_keyring()
            except StartupError:
                detail = "The database's encryption key has changed. Restart this process with the new key."
                raise ApiError(ErrorCode.ENCRYPTION_KEY_CHANGED, detail) from None
        return self._keyring

    def _load_keyring(self) -> _Keyring:
        loaded_at = time.monotonic()
        with self._database.open_auxiliary_session() as session:
            keys = unwrap_keys(read_metadata(session), load_master_keys(self._settings))
        hmac_key = keys.pop(HMAC_KEY_NAME)
        ciphers = {int(name.removeprefix(DATA_KEY_PREFIX)): AESGCM(key) for name, key in keys.items()}
        return _Keyring(ciphers, hmac_key, loaded_at)


def initialize_cipher(settings: Settings, database: Database) -> EnvelopeCipher:
    with database.write() as session:
        if HMAC_KEY_NAME not in lock_metadata(session):
            keys = {name: secrets.token_bytes(32) for name in (f"{DATA_KEY_PREFIX}1", HMAC_KEY_NAME)}
            wrap_keys(session, keys, load_master_keys(settings, generate_if_missing=True)[0])
    return EnvelopeCipher(settings, database)


def wrap_keys(session: Session, keys: Mapping[str, bytes], master_key: bytes) -> None:
    for name, key in keys.items():
        set_metadata(session, name, aes_key_wrap(master_key, key).hex())


def unwrap_keys(metadata: Mapping[str, str], master_keys: Sequence[bytes]) -> dict[str, bytes]:
    master_key = find_wrapping_key(metadata, master_keys)
    names = [name for name in metadata if name.startswith((DATA_KEY_PREFIX, HMAC_KEY_NAME))]
    return {name: aes_key_unwrap(master_key, bytes.fromhex(metadata[name])) for name in names}


def find_wrapping_key(metadata: Mapping[str, str], master_keys: Sequence[bytes]) -> bytes:
    """Return the one of `master_keys` that wraps the keys in `metadata`."""
    for key in master_keys:
        with contextlib.suppress(InvalidUnwrap):
            aes_key_unwrap(key, bytes.fromhex(metadata[HMAC_KEY_NAME]))
            return key
    raise StartupError("The encryption key is not the one that this database was encrypted with.")
