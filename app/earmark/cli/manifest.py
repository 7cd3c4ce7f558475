"""Reading of a CSV enrollment manifest from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import override

from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.output import print_warning
from earmark.enrollment.manifest import (
    KNOWN_COLUMNS,
    OPTIONAL_COLUMNS,
    ManifestError,
    MissingHeaderError,
    normalize_heading,
    parse_manifest,
)
from earmark.enrollment.manifest_encoding import decode_manifest

MANIFEST_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class ManifestEntry:
    file: Path
    options: dict[str, str] = field(default_factory=dict)  # the service's query parameters
    line_number: int | None = None

    @override
    def __str__(self) -> str:
        return f"Line {self.line_number}: {self.file}" if self.line_number else str(self.file)


@dataclass(frozen=True)
class Manifest:
    speakers: dict[str, list[ManifestEntry]]
    invalid_rows: dict[int, str] = field(default_factory=dict)  # the error message, by line number


def read_manifest(path: Path, text_encoding: str | None = None, column_options: Sequence[str] = ()) -> Manifest:
    """Parse `path`. File paths are relative to its directory. Option values are left for the service to validate.

    Each of `column_options` is `COLUMN=HEADING`, and reads a known column from under another heading.
    """
    mapped_headings = dict(map(_parse_column_option, column_options))
    if len(set(mapped_headings.values())) < len(column_options):
        raise CommandError(ExitCode.USAGE, "Each --column must name a different column and a different heading.")
    try:
        table = parse_manifest(_read_text(path, text_encoding), mapped_headings)
    except ManifestError as error:
        hint = " For other headings, use --column, as in --column speaker=Customer."
        message = f"{path} {error}{hint if isinstance(error, MissingHeaderError) else ''}"
        raise CommandError(ExitCode.USAGE, message) from None
    if table.ignored_columns:
        ignored_names = ", ".join(table.ignored_columns)
        print_warning(f"Ignored columns: {ignored_names}. Known columns: {', '.join(KNOWN_COLUMNS)}.")
    manifest = Manifest({})
    for row in table.rows:
        if row.error:
            manifest.invalid_rows[row.line_number] = row.error
        else:
            options = {name: row.values[name] for name in OPTIONAL_COLUMNS if name in row.values}
            entry = ManifestEntry(path.parent / row.values["file"], options, row.line_number)
            manifest.speakers.setdefault(row.values["speaker"], []).append(entry)
    return manifest


def _read_text(path: Path, text_encoding: str | None) -> str:
    try:
        text, is_legacy = decode_manifest(path.read_bytes(), text_encoding)
    except (LookupError, UnicodeError) as error:
        if text_encoding:
            raise CommandError(ExitCode.USAGE, f"Cannot read {path} as {text_encoding}: {error}.") from None
        raise CommandError(
            ExitCode.USAGE,
            f"The text encoding of {path} is not UTF-8 or UTF-16. Save it as CSV in UTF-8, or name its encoding with "
            "--manifest-encoding, such as cp1250, cp1251, cp1252, gbk or shift_jis.",
        ) from None
    if is_legacy:
        print_warning(f"{path} is not UTF-8, and is read as Windows-1252. For another, set --manifest-encoding.")
    return text


def _parse_column_option(option: str) -> tuple[str, str]:
    name, _, heading = (normalize_heading(part.strip()) for part in option.partition("="))
    if name not in KNOWN_COLUMNS or not heading:
        message = f"--column {option} must be COLUMN=HEADING, with a COLUMN from: {', '.join(KNOWN_COLUMNS)}."
        raise CommandError(ExitCode.USAGE, message)
    return name, heading
