"""Commands for decision records. Imports are deferred to keep `--help` fast."""

import sys
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Annotated, Literal
from uuid import UUID

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.options import DEFAULT_GROUP, DEFAULT_URL, Group, Json, Key, Url

if TYPE_CHECKING:
    from earmark_client import Client, Record, RecordCounts, RecordFilter

DEFAULT_LIMIT = 100

commands = typer.Typer(rich_markup_mode=None)
records = typer.Typer(no_args_is_help=True, help="List, export, mark and summarize decisions.", rich_markup_mode=None)
commands.add_typer(records, name="records")

RecordId = Annotated[UUID, Argument(metavar="ID", help="An answer's id.")]
Since = Annotated[str | None, Option(help="From this time, such as 2030-01-31 or 2030-01-31T12:00:00Z.")]
Until = Annotated[str | None, Option(help="Before this time. A date means 00:00 UTC.")]
Speaker = Annotated[str | None, Option("--speaker", "-s", help="The claimed speaker, or else the identified one.")]


@records.command(name="list")
def list_records(
    since: Since = None,
    until: Until = None,
    operation: Literal["identify", "verify", "fuse", "stream", "diarize"] | None = None,
    verification: Annotated[bool | None, Option(help="Whether the caller claimed an identity.")] = None,
    decision: Literal["match", "unknown", "inconclusive"] | None = None,
    reason: Annotated[str | None, Option(help="Such as replay or synthetic_speech.")] = None,
    speaker: Speaker = None,
    reference: Annotated[str | None, Option(help="Your id of the call.")] = None,
    watchlist_hit: bool | None = None,
    replay: bool | None = None,
    synthetic: bool | None = None,
    mark: Literal["fraud", "genuine", "none"] | None = None,
    superseded: Annotated[bool | None, Option(help="Whether a live call's later result replaced it.")] = None,
    limit: Annotated[
        int | None, Option(min=0, max=10**9, help=f"How many to print: {DEFAULT_LIMIT} by default, or 0 for all.")
    ] = None,
    csv_path: Annotated[
        Path | None, Option("--csv", dir_okay=False, allow_dash=True, help="Export all to a file, or - for stdout.")
    ] = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """List or export the records that match every filter, newest first."""
    from earmark.cli.output import print_json, print_status, print_warning

    if csv_path and (as_json or limit is not None):
        raise typer.BadParameter("--csv exports every matching record, and excludes --json and --limit.")
    filters: RecordFilter = {
        "since": since, "until": until, "operation": operation, "verification": verification, "decision": decision,
        "reason": reason, "speaker": speaker, "reference": reference, "watchlist_hit": watchlist_hit, "replay": replay,
        "synthetic": synthetic, "mark": mark, "superseded": superseded,
    }  # fmt: skip
    with open_client(url, key) as client:
        if csv_path:
            _export_csv(client, group, filters, csv_path)
            return
        matching_records = client.list_answers(group, **filters)
        for record in islice(matching_records, DEFAULT_LIMIT if limit is None else limit or None):
            if as_json:
                print_json(record)
            else:
                print_status(_describe_record(record))
        if next(matching_records, None):
            print_warning("More records match. Pass --limit 0 or --csv for all of them.")


def _export_csv(client: Client, group: str, filters: RecordFilter, path: Path) -> None:
    """A regular file is replaced only by a complete export, which only its owner can read."""
    if path == Path("-"):
        client.export_answers(group, sys.stdout.buffer, **filters)
    elif path.exists() and not path.is_file():
        with path.open("wb") as stream:
            client.export_answers(group, stream, **filters)
    else:
        with NamedTemporaryFile(dir=path.resolve().parent, delete_on_close=False) as file:
            client.export_answers(group, file, **filters)
            file.close()
            Path(file.name).replace(path.resolve())


def _describe_record(record: Record) -> str:
    subject = " ".join(filter(None, [record["call"], record["speaker"]]))
    flags = {"watchlist hit": record["watchlist_hit"], "replay": record["replay"], "synthetic": record["synthetic"]}
    details = [
        record["decision"],
        record["reason"],
        *(name for name, is_set in flags.items() if is_set and name != record["reason"]),
        record["mark"] and f"marked {record['mark']}",
        record["reference"] and f"reference {record['reference']}",
    ]
    return f"{record['id']}  {record['at'][:19]}Z  {subject}: {', '.join(filter(None, details))}"


@records.command(name="show")
def show_record(record_id: RecordId, group: Group = DEFAULT_GROUP, url: Url = DEFAULT_URL, key: Key = None) -> None:
    """Print a record as JSON."""
    from earmark.cli.output import print_json

    with open_client(url, key) as client:
        print_json(client.get_answer(group, str(record_id)))


@records.command(name="mark")
def mark_record(
    record_id: RecordId,
    mark: Annotated[Literal["fraud", "genuine", "none"], Argument(help="`none` removes the mark.")],
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Mark a decision's caller as confirmed fraud or genuine."""
    with open_client(url, key) as client:
        if mark == "none":
            client.unmark_answer(group, str(record_id))
            print("The record has no mark.")
        else:
            client.mark_answer(group, str(record_id), mark)
            print(f"The record is marked {mark}.")


@records.command(name="summary")
def summarize_records(
    since: Since = None,
    until: Until = None,
    speaker: Speaker = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Print the volumes, acceptance, reasons and confirmed errors of a period."""
    from earmark.cli.output import print_json, print_table

    with open_client(url, key) as client:
        summary = client.summarize_answers(group, since=since, until=until, speaker=speaker)
    if as_json:
        print_json(summary)
        return
    counts_by_heading = {"total": summary["total"], "verifications": summary["verifications"], **summary["operations"]}
    columns = [_format_counts(counts) for counts in counts_by_heading.values()]
    print_table(["", *counts_by_heading], [[row, *(column.get(row, "0") for column in columns)] for row in columns[0]])


def _format_counts(counts: RecordCounts) -> dict[str, str]:
    rate = counts["acceptance_rate"]
    values = {
        "answers": counts["answers"],
        **counts["decisions"],
        "acceptance": "" if rate is None else f"{rate:.1%}",
        **{f"reason {reason}": count for reason, count in counts["reasons"].items()},
        **{name.replace("_", " "): value for name, value in counts.items() if isinstance(value, int)},
    }
    return {name: str(value) for name, value in values.items()}
