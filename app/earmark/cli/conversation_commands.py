"""`earmark diarize`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.options import (
    DEFAULT_GROUP,
    DEFAULT_URL,
    Channel,
    Encoding,
    FalseMatchRate,
    Group,
    Json,
    Key,
    SampleRate,
    Url,
)

commands = typer.Typer(rich_markup_mode=None)


@commands.command(name="diarize")
def diarize_recording(
    file: Annotated[Path, Argument(exists=True, dir_okay=False, help="A recording of up to two hours.")],
    group: Group = DEFAULT_GROUP,
    speakers: Annotated[int | None, Option(min=1, help="The number of speakers, if known.")] = None,
    rate: FalseMatchRate = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    as_rttm: Annotated[bool, Option("--rttm", help="Print RTTM.")] = False,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Segment a recording by speaker."""
    from earmark.cli.output import create_progress_bar, escape_unprintable, print_json, print_status
    from earmark.diarization.rttm import format_rttm

    if as_rttm and as_json:
        raise CommandError(ExitCode.USAGE, "Choose one of --rttm and --json.")
    with open_client(url, key) as client, create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Diarizing", total=100)
        result = client.diarize(
            group,
            file,
            lambda fraction: progress_bar.update(task, completed=100 * fraction),
            speakers=speakers,
            false_match_rate=rate,
            channel=channel,
            encoding=encoding,
            sample_rate=sample_rate,
        )
    if as_json:
        print_json(result)
    elif as_rttm:
        print(format_rttm(result["segments"], escape_unprintable(file.stem)), end="")
    else:
        for segment in result["segments"]:
            start, end = _format_timestamp(segment["start"]), _format_timestamp(segment["end"])
            print_status(f"{start}  {end}  {segment['speaker']}")
        for voice in result["speakers"]:
            if voice["synthetic"]:
                print_status(f"{voice['speaker']}: synthetic speech")
            if voice["replay"]:
                print_status(f"{voice['speaker']}: repeats an enrollment recording or a verified call")
            for entry in voice["watchlists"]:
                if entry["status"] in ("hit", "unchecked"):
                    details = " ".join(filter(None, [entry["status"], entry["speaker"] or entry["cause"]]))
                    print_status(f"{voice['speaker']}: watchlist {entry['watchlist']}: {details}")


def _format_timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
