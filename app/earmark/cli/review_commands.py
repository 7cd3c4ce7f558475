"""Commands for a group's settings, its held recordings and its voiceprint updates."""

from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.options import DEFAULT_GROUP, DEFAULT_URL, Group, Json, Key, Url

commands = typer.Typer(rich_markup_mode=None)
held = typer.Typer(no_args_is_help=True, help="Review the recordings that wait for an admin.", rich_markup_mode=None)
commands.add_typer(held, name="held")

SpeakerName = Annotated[str, Argument(help="The speaker that the recording is filed under.")]
RecordingId = Annotated[UUID, Argument(metavar="ID", help="From `earmark held list`.")]


@commands.command(name="configure")
def configure_group(
    group: Group = DEFAULT_GROUP,
    require_consent: Annotated[bool | None, Option(help="Reject an enrollment without consent.")] = None,
    min_speech_seconds: Annotated[float | None, Option(help="The speech that a new voiceprint needs.")] = None,
    update_voiceprints: Annotated[bool | None, Option(help="Add confidently verified calls to enrollments.")] = None,
    rate: Annotated[float | None, Option(help="The group's false-match rate.")] = None,
    synthetic_speech: Annotated[
        Literal["refuse", "flag", "off"] | None, Option(help="How synthetic speech is handled.")
    ] = None,
    watchlists: Annotated[
        list[str] | None,
        Option("--watchlist", help="A group to screen callers against. Repeatable; replaces the list."),
    ] = None,
    no_classifiers: Annotated[
        bool, Option("--no-classifiers", help="Train only what the group's engine needs, which is faster.")
    ] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Create a group or change its settings, and print the group as JSON."""
    from earmark.cli.output import print_json

    with open_client(url, key) as client:
        group_state = client.put_group(
            group,
            require_consent=require_consent,
            min_speech_seconds=min_speech_seconds,
            update_voiceprints=update_voiceprints,
            false_match_rate=rate,
            synthetic_speech=synthetic_speech,
            watchlists=watchlists or None,
            classifiers=[] if no_classifiers else None,
        )
    print_json(group_state)


@commands.command(name="undo-updates")
def undo_updates(
    speaker: Annotated[str | None, Option("--speaker", "-s", help="By default, every speaker.")] = None,
    since: Annotated[str | None, Option(help="Keep the updates before this time, such as 2030-01-31.")] = None,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Erase the verified calls that were added to voiceprints."""
    from earmark.cli.output import format_count

    with open_client(url, key) as client:
        print(f"Erased {format_count(client.undo_voiceprint_updates(group, speaker, since), 'update')}.")


@held.command(name="list")
def list_held_recordings(
    group: Group = DEFAULT_GROUP, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False
) -> None:
    """List the held recordings, oldest first."""
    from earmark.cli.output import print_json, print_status

    with open_client(url, key) as client:
        for recording in client.held_recordings(group):
            if as_json:
                print_json(recording)
            else:
                details = [f"{recording['speech_seconds']:.1f} s", recording["reference"], *recording["flags"]]
                print_status(f"{recording['id']}  {recording['speaker']}: {', '.join(filter(None, details))}")


@held.command(name="download")
def download_recording(
    speaker: SpeakerName,
    recording_id: RecordingId,
    file: Annotated[Path, Argument(dir_okay=False, help="The FLAC file to write.")],
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Save a recording's audio."""
    with open_client(url, key) as client:
        audio = client.download_recording(group, speaker, str(recording_id))
    file.touch(mode=0o600)
    file.write_bytes(audio)


@held.command(name="confirm")
def confirm_recording(
    speaker: SpeakerName,
    recording_id: RecordingId,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Confirm that a recording is the speaker's."""
    with open_client(url, key) as client:
        client.confirm_recording(group, speaker, str(recording_id))
    print("The recording is confirmed.")


@held.command(name="erase")
def erase_recording(
    speaker: SpeakerName,
    recording_id: RecordingId,
    group: Group = DEFAULT_GROUP,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Erase a recording."""
    with open_client(url, key) as client:
        client.erase_recording(group, speaker, str(recording_id))
    print("The recording is erased.")
