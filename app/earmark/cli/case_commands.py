"""Commands for fraud cases, failed calls, voice search and listed voices."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from uuid import UUID

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.options import DEFAULT_GROUP, DEFAULT_URL, Channel, Encoding, Group, Json, Key, SampleRate, Url

if TYPE_CHECKING:
    from earmark_client import CaseSummary, Voiceprint

commands = typer.Typer(rich_markup_mode=None)
cases = typer.Typer(no_args_is_help=True, help="Investigate voices that try several accounts.", rich_markup_mode=None)
commands.add_typer(cases, name="cases")


class Status(StrEnum):
    OPEN = "open"
    CONFIRMED = "confirmed"
    DISMISSED = "dismissed"


CaseId = Annotated[UUID, Argument(metavar="CASE", help="From `earmark cases list`.")]
CallId = Annotated[UUID, Argument(metavar="CALL", help="From `earmark cases calls`, or the ID of an answer.")]
SpeakerFilter = Annotated[str | None, Option("--speaker", "-s", help="Only those on this account.")]
Watchlist = Annotated[str | None, Option(help="One of the group's watchlists; optional if it has only one.")]
ListedName = Annotated[str | None, Option(help="The name that a hit reports.")]
ExpiresAt = Annotated[str | None, Option(help="When the listing is erased, such as 2030-01-31T00:00:00Z.")]


def _print_case(case: CaseSummary, as_json: bool) -> None:
    from earmark.cli.output import format_count, print_json, print_status

    counts = (case["accounts"], "account"), (case["calls"], "call"), (case["enrollments"], "enrollment")
    if as_json:
        print_json(case)
    else:
        print_status(f"{case['id']}  {case['status']}: {', '.join(format_count(*count) for count in counts)}")


def _format_voiceprint(voiceprint: Voiceprint) -> str:
    details = [voiceprint["source"], f"{voiceprint['speech_seconds']:.1f} s", voiceprint["reference"]]
    prefix = f"{voiceprint['id']}  {voiceprint['created_at'][:19]}  {voiceprint['speaker']}"
    return f"{prefix}: {', '.join(filter(None, details))}"


@cases.command(name="configure")
def configure_cases(
    failed_call_days: Annotated[int | None, Option(help="How long voiceprints are kept; 0 erases them.")] = None,
    false_link_rate: Annotated[float | None, Option(help="The fraction that may be linked to another voice.")] = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Set how the voiceprints of failed verifications are kept and linked, and print the group as JSON."""
    from earmark.cli.output import print_json

    with open_client(url, key) as client:
        print_json(client.put_group(group, failed_call_days=failed_call_days, false_link_rate=false_link_rate))


@cases.command(name="list")
def list_cases(
    status: Annotated[Status | None, Option(help="Only the cases with this status.")] = None,
    speaker: SpeakerFilter = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """List the cases, newest first."""
    with open_client(url, key) as client:
        for case in client.cases(group, status and status.value, speaker):
            _print_case(case, as_json)


@cases.command(name="show")
def show_case(
    case_id: CaseId, group: Group = DEFAULT_GROUP, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False
) -> None:
    """Show a case with its failed calls and enrollments."""
    from earmark.cli.output import print_status

    with open_client(url, key) as client:
        case = client.case(group, str(case_id))
    _print_case(case, as_json)
    for voiceprint in [] if as_json else case["voiceprints"]:
        print_status(f"  {_format_voiceprint(voiceprint)}")


@cases.command(name="mark")
def mark_case(
    case_id: CaseId,
    status: Annotated[Status, Argument(help="The new status.")],
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Confirm, dismiss or reopen a case."""
    with open_client(url, key) as client:
        _print_case(client.set_case_status(group, str(case_id), status.value), as_json)


@cases.command(name="calls")
def list_failed_calls(
    speaker: SpeakerFilter = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """List the retained failed calls, newest first."""
    from earmark.cli.output import print_json, print_status

    with open_client(url, key) as client:
        for call in client.failed_calls(group, speaker):
            if as_json:
                print_json(call)
            else:
                print_status(_format_voiceprint(call))


@cases.command(name="search")
def search_voice(
    file: Annotated[Path | None, Argument(exists=True, dir_okay=False, help="A recording of the voice.")] = None,
    call: Annotated[UUID | None, Option(help="Search for the voice of this failed call instead.")] = None,
    false_match_rate: Annotated[float | None, Option(help="The fraction of searches with a false result.")] = None,
    limit: Annotated[int | None, Option(help="The maximum number of results; 100 by default.")] = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Search the retained calls and enrollments for a voice."""
    from earmark.cli.output import format_count, print_json, print_status, print_warning

    if (file is None) == (call is None):
        raise typer.BadParameter("Give either FILE or --call.")
    with open_client(url, key) as client:
        if file:
            result = client.search_voice(
                group,
                file,
                false_match_rate=false_match_rate,
                limit=limit,
                channel=channel,
                encoding=encoding,
                sample_rate=sample_rate,
            )
        else:
            result = client.search_similar_calls(group, str(call), false_match_rate, limit)
    if as_json:
        print_json(result)
        return
    for match in result["matches"]:
        print_status(f"{_format_voiceprint(match)}, score {match['score']:.2f}")
    print_status(f"{len(result['matches'])} of {format_count(result['searched'], 'voiceprint')} matched.")
    if result["unsearched"]:
        print_warning(f"{format_count(result['unsearched'], 'voiceprint')} of another network could not be compared.")


@cases.command(name="watch")
def add_case_to_watchlist(
    case_id: CaseId,
    watchlist: Watchlist = None,
    name: ListedName = None,
    expires_at: ExpiresAt = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Put a case on a watchlist, and print the listed voice as JSON."""
    from earmark.cli.output import print_json

    with open_client(url, key) as client:
        voice = client.add_case_to_watchlist(group, str(case_id), watchlist=watchlist, name=name, expires_at=expires_at)
    print_json(voice)


@cases.command(name="watch-call")
def add_call_to_watchlist(
    call_id: CallId,
    watchlist: Watchlist = None,
    name: ListedName = None,
    expires_at: ExpiresAt = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Put a failed call on a watchlist, and print the listed voice as JSON."""
    from earmark.cli.output import print_json

    with open_client(url, key) as client:
        voice = client.add_call_to_watchlist(group, str(call_id), watchlist=watchlist, name=name, expires_at=expires_at)
    print_json(voice)


@cases.command(name="listed")
def list_listed_voices(
    watchlist: Annotated[str, Argument(help="The watchlist.")],
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """List the cases and calls on a watchlist."""
    from earmark.cli.output import format_count, print_json, print_status

    with open_client(url, key) as client:
        for voice in client.listed_voices(watchlist):
            if as_json:
                print_json(voice)
            else:
                print_status(f"{voice['name']}: {format_count(voice['voiceprints'], 'voiceprint')}")


@cases.command(name="unwatch")
def erase_listed_voice(
    watchlist: Annotated[str, Argument(help="The watchlist.")],
    name: Annotated[str, Argument(help="From `earmark cases listed`.")],
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Remove a case or a call from a watchlist."""
    with open_client(url, key) as client:
        client.erase_listed_voice(watchlist, name)


@cases.command(name="erase-call")
def erase_failed_call(call_id: CallId, group: Group = DEFAULT_GROUP, url: Url = DEFAULT_URL, key: Key = None) -> None:
    """Erase a failed call's voiceprint, and its copies on watchlists."""
    with open_client(url, key) as client:
        client.erase_failed_call(group, str(call_id))
