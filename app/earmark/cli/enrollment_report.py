"""The outcome of `earmark enroll` for each speaker, and its `--report` with a row for each file."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from earmark.base.csv_text import escape_formula
from earmark.cli.manifest import Manifest, ManifestEntry
from earmark_client import ArchivedCall, Recording

REPORT_COLUMNS = (
    "line", "speaker", "file", "reference", "status", "detail", "recording", "speech_seconds", "agent_seconds",
    "prompt_seconds",
)  # fmt: skip


@dataclass
class EnrollmentOutcome:
    """One speaker's result. The field names are keys of the `--json` output."""

    speaker: str
    recordings: dict[str, Recording] = field(default_factory=dict)  # by file
    calls: dict[str, ArchivedCall] = field(default_factory=dict)  # by file, with `--archive`
    refused: dict[str, str] = field(default_factory=dict)  # the error message, by file
    error: str | None = None
    skipped: int = 0  # the number of files already in the checkpoint
    skipped_files: list[str] = field(default_factory=list)
    speech_seconds: float = 0.0
    more_speech_seconds: float = 0.0

    @property
    def failed(self) -> bool:
        return bool(self.error or self.refused)


def write_report(path: Path, manifest: Manifest, outcomes: Sequence[EnrollmentOutcome]) -> None:
    """Write a CSV file in the manifest's order. Its byte order mark makes spreadsheets read it as UTF-8."""
    rows = [_build_row(outcome, entry) for outcome in outcomes for entry in manifest.speakers[outcome.speaker]]
    rows += [
        {"line": None, "speaker": outcome.speaker, "status": "refused", "detail": outcome.error}
        for outcome in outcomes
        if not manifest.speakers[outcome.speaker]
    ]
    rows += [{"line": line, "status": "refused", "detail": detail} for line, detail in manifest.invalid_rows.items()]
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, REPORT_COLUMNS)
        writer.writeheader()
        for row in sorted(rows, key=lambda row: int(str(row["line"] or 0))):
            writer.writerow({column: escape_formula(value) for column, value in row.items()})


def _build_row(outcome: EnrollmentOutcome, entry: ManifestEntry) -> dict[str, object]:
    row: dict[str, object] = {"line": entry.line_number, "speaker": outcome.speaker, "file": str(entry.file)}
    row |= {"reference": entry.options.get("reference"), "status": "refused"}
    if recording := outcome.recordings.get(str(entry)):
        row["status"] = "duplicate" if recording["duplicate"] else "held" if recording["held"] else "enrolled"
        row |= {"detail": " ".join(recording["flags"]), "recording": recording["id"]}
        row["speech_seconds"] = recording["speech_seconds"]
    if call := outcome.calls.get(str(entry)):
        row |= {"status": call["status"], "agent_seconds": call["agent_seconds"]}
        row["prompt_seconds"] = call["prompt_seconds"]
    elif str(entry) in outcome.skipped_files:
        row["status"] = "skipped"
    elif not recording:
        row["detail"] = outcome.refused.get(str(entry), outcome.error)
        if not row["detail"]:
            row["status"] = "interrupted"
    return row
