"""Commands that access the database directly, with the service's settings."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cryptography.exceptions import InvalidTag

from earmark.backup.archive import InvalidBackupError, read_archive
from earmark.backup.export import export_deployment
from earmark.backup.key_rotation import rotate_encryption_key
from earmark.backup.restore import import_deployment
from earmark.base.errors import ApiError, StartupError
from earmark.base.settings import Settings, read_settings
from earmark.cli.exit_codes import CommandError, ExitCode, install_exit_signal_handlers
from earmark.cli.output import format_count, print_status, print_warning
from earmark.db.connection import SQLITE_FILENAME, Database
from earmark.db.metadata import read_metadata
from earmark.db.migration import get_schema_error, run_migrations
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, describe_outage
from earmark.encryption.cipher import HMAC_KEY_NAME
from earmark.encryption.operator_keys import get_key_file_path, load_master_keys, read_keys
from earmark.state.app_state import open_database


@contextmanager
def _translate_maintenance_errors() -> Iterator[None]:
    install_exit_signal_handlers()
    try:
        yield
    except (InvalidBackupError, ApiError) as error:
        raise CommandError(ExitCode.FAILED, str(error)) from None
    except InvalidTag:
        raise CommandError(ExitCode.FAILED, "An encrypted value in the database is damaged.") from None
    except DATABASE_OUTAGE_ERRORS as error:
        raise CommandError(ExitCode.UNAVAILABLE, f"The database failed: {describe_outage(error)}") from None


def _open_existing_database(settings: Settings) -> Database:
    """Open the database only if the service has used it, so that a mistyped setting cannot give an empty backup."""
    if not settings.database_url and not (settings.data_dir / SQLITE_FILENAME).exists():
        message = f"There is no database in {settings.data_dir}. Set EARMARK_DATA_DIR or EARMARK_DATABASE_URL."
        raise StartupError(message)
    database = open_database(settings)
    if schema_error := get_schema_error(database):
        raise StartupError(schema_error)
    with database.read() as session:
        if HMAC_KEY_NAME not in read_metadata(session):
            raise StartupError("The service has never run on this database.")
    return database


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(format_count(counts[f"{noun}s"], noun) for noun in ("group", "speaker"))


def rotate_key() -> None:
    with _translate_maintenance_errors():
        settings = read_settings()
        result = rotate_encryption_key(settings, _open_existing_database(settings))
    print_status(f"The first key is active. Re-encrypted {format_count(result.reencrypted_count, 'value')}.")
    if result.old_key_file:
        key_file = get_key_file_path(settings)
        print_status(f"Back up {key_file}. Older backups need {result.old_key_file}: move it off this machine.")
    else:
        print_status(
            "Now remove the second key from EARMARK_ENCRYPTION_KEY. Keep it as long as you keep older backups."
        )


@contextmanager
def _open_atomic_output(path: Path) -> Iterator[IO[bytes]]:
    if str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.exists() or not path.parent.is_dir():
        raise CommandError(ExitCode.USAGE, f"{path} must be a new file in an existing directory.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".earmark-") as temporary_directory:
        temporary_path = Path(temporary_directory) / "partial"
        temporary_path.touch(mode=0o600)
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


def write_backup(path: Path) -> None:
    with _translate_maintenance_errors(), _open_atomic_output(path) as file:
        settings = read_settings()
        counts = export_deployment(settings, _open_existing_database(settings), file)
    key_source = get_key_file_path(settings) or "EARMARK_ENCRYPTION_KEY"
    print_warning(f"Exported {_format_counts(counts)}. To import it you need {key_source}.")


def restore_backup(file: IO[bytes], backup_key_file: Path | None, *, replace: bool, restore_erased: bool) -> None:
    settings = read_settings()
    local_key_file = get_key_file_path(settings)
    with _translate_maintenance_errors():
        if backup_key_file:
            keys = read_keys(backup_key_file)
        else:
            keys = [] if local_key_file and not local_key_file.exists() else load_master_keys(settings)
        # The archive is validated first, so that a failed import creates neither a database nor a new key.
        backup = read_archive(file, keys)
        database = open_database(settings)
        run_migrations(database)
        counts = import_deployment(settings, database, backup, replace=replace, restore_erased=restore_erased)
    print_status(f"Imported {_format_counts(counts)}.")
    if counts["erased"]:
        erased = format_count(counts["erased"], "speaker")
        print_status(f"Skipped {erased} erased since the backup. To import them, add --replace --restore-erased.")
    if counts["opted_out"]:
        print_status(f"Skipped {format_count(counts['opted_out'], 'speaker')} who had opted out.")
