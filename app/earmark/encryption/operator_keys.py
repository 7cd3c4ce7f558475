"""The operator's master keys: a single key or, during a rotation, the comma-separated pair NEW,OLD."""

import base64
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from earmark.base.errors import StartupError
from earmark.base.settings import Settings

KEY_GENERATION_HINT = "Generate one with: openssl rand -base64 32 | tr '+/' '-_'"


def get_key_file_path(settings: Settings) -> Path | None:
    """Return the path of the key file, or None if the keys must come from the environment."""
    return None if settings.encryption_key or settings.database_url else settings.data_dir / "encryption.key"


def load_master_keys(settings: Settings, *, generate_if_missing: bool = False) -> list[bytes]:
    if settings.encryption_key:
        return parse_keys(settings.encryption_key.get_secret_value())
    if not (path := get_key_file_path(settings)):
        raise StartupError(f"Postgres requires EARMARK_ENCRYPTION_KEY. {KEY_GENERATION_HINT}")
    if not path.exists():
        if not generate_if_missing:
            raise StartupError(f"The database is encrypted. Restore {path} or set EARMARK_ENCRYPTION_KEY.")
        write_keys(path, [secrets.token_bytes(32)])
    return read_keys(path)


def read_keys(path: Path) -> list[bytes]:
    return parse_keys(path.read_text("utf-8-sig", errors="replace"))


def parse_keys(text: str) -> list[bytes]:
    try:
        keys = [base64.urlsafe_b64decode(part.strip() + "==") for part in text.split(",")]
    except ValueError:
        keys = [b""]
    if any(len(key) != 32 for key in keys):
        raise StartupError(f"The encryption key must be 32 bytes in URL-safe base64. {KEY_GENERATION_HINT}")
    return keys


def write_keys(path: Path, keys: Sequence[bytes]) -> None:
    """Write the key file atomically and durably, before any value is encrypted with its keys."""
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.touch(mode=0o600)
    with temporary_path.open("w") as file:
        print(",".join(base64.urlsafe_b64encode(key).decode() for key in keys), file=file, flush=True)
        os.fsync(file.fileno())
    temporary_path.replace(path)
    if os.name == "posix":
        os.fsync(directory_fd := os.open(path.parent, os.O_RDONLY))
        os.close(directory_fd)
