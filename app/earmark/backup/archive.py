"""The backup file format: a magic line, then MessagePack values in one encrypted, authenticated stream."""

import hmac
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import msgpack
from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from earmark.base.ids import Id

ARCHIVE_MAGIC = b"Earmark backup 1\n"
CHUNK_BYTES = 2**20
KEY_CHECK_BYTES = 56  # the stream's salt and key commitment
EXT_TYPE_ID, EXT_TYPE_SECRET, EXT_TYPE_BIG_INT = range(3)


class InvalidBackupError(Exception):
    """A backup cannot be imported. The message is shown to the operator."""


@dataclass(frozen=True)
class SecretValue:
    """The plaintext of a value that each database stores encrypted with its own data keys."""

    owner_id: Id
    plaintext: bytes


def _derive_stream_key(master_key: bytes) -> bytes:
    return hmac.digest(master_key, b"backup", "sha256")


def _encode_extension(value: Id | SecretValue | int) -> Any:
    if isinstance(value, SecretValue):
        return msgpack.ExtType(EXT_TYPE_SECRET, value.owner_id.bytes + value.plaintext)
    if isinstance(value, Id):
        return msgpack.ExtType(EXT_TYPE_ID, value.bytes)
    return msgpack.ExtType(EXT_TYPE_BIG_INT, b"%d" % value)


def _decode_extension(code: int, data: bytes) -> Id | SecretValue | int:
    if code == EXT_TYPE_SECRET:
        return SecretValue(Id(bytes=data[:16]), data[16:])
    return Id(bytes=data) if code == EXT_TYPE_ID else int(data)


def write_archive(file: IO[bytes], master_key: bytes, values: Iterable[object]) -> None:
    encryptor = Cobblestone256Encryptor(_derive_stream_key(master_key), ARCHIVE_MAGIC)
    packer = msgpack.Packer(default=_encode_extension, datetime=True, unicode_errors="surrogatepass")
    file.write(ARCHIVE_MAGIC)
    for value in values:
        file.write(encryptor.update(packer.pack(value)))
    file.write(encryptor.finalize())


def read_archive(file: IO[bytes], master_keys: Sequence[bytes]) -> Iterator[Any]:
    """Return an iterator over the archived values.

    `InvalidBackupError` is raised immediately for a wrong key, and before the iteration ends for a corrupt or
    truncated file.
    """
    if file.read(len(ARCHIVE_MAGIC)) != ARCHIVE_MAGIC:
        raise InvalidBackupError("The file is not a backup written by `earmark export`.")
    stream_header = file.read(KEY_CHECK_BYTES)
    for key in master_keys:
        decryptor = Cobblestone256Decryptor(_derive_stream_key(key), ARCHIVE_MAGIC)
        try:
            decryptor.update(stream_header)
        except InvalidTag:
            continue
        return _iter_values(file, decryptor)
    raise InvalidBackupError("This backup requires the encryption key that it was exported with. Pass --key-file.")


def _iter_values(file: IO[bytes], decryptor: Cobblestone256Decryptor) -> Iterator[Any]:
    unpacker = msgpack.Unpacker(
        ext_hook=_decode_extension, timestamp=3, unicode_errors="surrogatepass", max_buffer_size=2**31 - 1
    )
    try:
        for chunk in chain(iter(lambda: file.read(CHUNK_BYTES), b""), [None]):
            unpacker.feed(decryptor.finalize() if chunk is None else decryptor.update(chunk))
            yield from unpacker
    except InvalidTag:
        raise InvalidBackupError("The backup is damaged or truncated. Nothing was changed.") from None
