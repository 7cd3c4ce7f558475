"""Parsing of CSV enrollment manifests, in the dialects that spreadsheets write."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import mode

REQUIRED_COLUMNS = ("speaker", "file")
OPTIONAL_COLUMNS = (
    "reference",
    "channel",
    "encoding",
    "sample_rate",
    "leave_out",
    "consent",
    "consented_at",
    "expires_at",
)
KNOWN_COLUMNS = REQUIRED_COLUMNS + OPTIONAL_COLUMNS
DATE_COLUMNS = ("consented_at", "expires_at")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50


class ManifestError(Exception):
    """The message continues a sentence whose subject is the file."""


class MissingHeaderError(ManifestError):
    pass


@dataclass(frozen=True)
class ManifestRow:
    line_number: int
    values: dict[str, str]  # the non-empty cells, by known column
    error: str | None


@dataclass(frozen=True)
class ManifestTable:
    headings: list[str]  # as written
    headings_by_column: dict[str, str]
    ignored_columns: list[str]
    rows: list[ManifestRow]


def parse_manifest(text: str, mapped_headings: Mapping[str, str | None]) -> ManifestTable:
    """Parse `text`. Option values are left for the enrollment to validate.

    `mapped_headings` reads a known column from under another heading, or ignores it if the heading is None.
    """
    renamed_columns = {normalize_heading(heading): name for name, heading in mapped_headings.items() if heading}
    required_headings = [name for name in REQUIRED_COLUMNS if name not in renamed_columns.values()]
    headings, numbered_rows = _find_table(text, [*required_headings, *renamed_columns])
    normalized_headings = list(map(normalize_heading, headings))
    columns_by_heading = dict.fromkeys(mapped_headings, "") | renamed_columns
    columns = [columns_by_heading.get(heading, heading) for heading in normalized_headings]
    if duplicate_columns := [name for name in KNOWN_COLUMNS if columns.count(name) > 1]:
        raise ManifestError(f"has more than one column `{duplicate_columns[0]}`.")
    rows = [
        _build_row(line_number, columns, cells)
        for line_number, cells in numbered_rows
        if any(cells) and list(map(normalize_heading, cells)) != normalized_headings
    ]
    if not rows:
        raise ManifestError("has no rows under its header.")
    headings_by_column = {
        name: heading for name, heading in zip(columns, headings, strict=True) if name in KNOWN_COLUMNS
    }
    ignored_columns = [name for name in columns if name and name not in KNOWN_COLUMNS]
    return ManifestTable(headings, headings_by_column, ignored_columns, rows)


def guess_headings(text: str) -> list[str]:
    """Return the first row that is as wide as most rows, for a user to choose the columns from."""
    candidates: list[tuple[int, list[str]]] = []
    for delimiter in DELIMITERS:
        rows = [cells for _, cells in islice(_parse_rows(text, delimiter), HEADER_SEARCH_ROWS)]
        if table_rows := [cells for cells in rows if sum(map(bool, cells)) >= len(REQUIRED_COLUMNS)]:
            widths = [max(index for index, cell in enumerate(cells) if cell) + 1 for cells in table_rows]
            common_width = mode(widths)
            header = next(cells for cells, width in zip(table_rows, widths, strict=True) if width >= common_width)
            candidates.append((common_width * widths.count(common_width), header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else []


def _build_row(line_number: int, columns: list[str], cells: list[str]) -> ManifestRow:
    values = {name: cell for name, cell in zip(columns, cells, strict=False) if cell and name in KNOWN_COLUMNS}
    if any(cells[len(columns) :]):
        message = "It has more cells than the header. Quote any value that contains the delimiter."
        return ManifestRow(line_number, values, message)
    if missing_columns := [name for name in REQUIRED_COLUMNS if name not in values]:
        return ManifestRow(line_number, values, f"It has no {missing_columns[0]}.")
    values |= {name: _normalize_date(values[name]) for name in DATE_COLUMNS if name in values}
    values["file"] = values["file"].replace("\\", "/")
    values["speaker"] = unicodedata.normalize("NFC", values["speaker"]).replace("\N{NO-BREAK SPACE}", " ")
    return ManifestRow(line_number, values, None)


def _find_table(text: str, required_headings: list[str]) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the header, which is the first row with all of `required_headings`, and the numbered data rows."""
    for delimiter in DELIMITERS:
        for _, cells in (rows := _parse_rows(text, delimiter)):
            if set(map(normalize_heading, cells)) >= set(required_headings):
                return cells, rows
    raise MissingHeaderError(f"needs a header row with the columns {' and '.join(required_headings)}.")


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = reader.line_num + 1
    except csv.Error as error:
        message = f"cannot be parsed at line {line_number}: {error}. Check for an unclosed quotation mark."
        raise ManifestError(message) from None


def _normalize_date(value: str) -> str:
    """Convert a year-first date to ISO 8601. Any other order is ambiguous, and is left for the service to reject."""
    if not (match := re.match(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)", value)):
        return value
    return f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}{value[match.end() :]}"


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", heading).lower())
