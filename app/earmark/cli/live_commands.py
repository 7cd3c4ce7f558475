"""Command-line definition of `earmark stream`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from earmark.cli.connection import open_client
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.options import (
    DEFAULT_GROUP,
    DEFAULT_URL,
    Channel,
    Encoding,
    Engine,
    FalseMatchRate,
    Group,
    Json,
    Key,
    SampleRate,
    Url,
)

if TYPE_CHECKING:
    from earmark_client import AudioOptions

commands = typer.Typer(rich_markup_mode=None)


@commands.command(name="stream")
def stream_recording(
    file: Annotated[Path, Argument(exists=True, dir_okay=False, help="A recording of the caller.")],
    speaker: Annotated[
        str | None, Option("--speaker", "-s", help="Verify this speaker instead of identifying.")
    ] = None,
    enroll: Annotated[bool, Option("--enroll", help="Enroll the call as --speaker.")] = False,
    fast: Annotated[bool, Option("--fast", help="Send faster than real time.")] = False,
    call_id: Annotated[str | None, Option(help="Your identifier for the call.")] = None,
    group: Group = DEFAULT_GROUP,
    engine: Engine = None,
    rate: FalseMatchRate = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Stream a file as a live call, and print each result as it arrives."""
    if enroll and not speaker:
        raise CommandError(ExitCode.USAGE, "--enroll requires --speaker.")

    from earmark.cli.stream import generate_frames, print_enrollment_updates, print_results, read_waveform

    waveform = read_waveform(file, {"channel": channel, "encoding": encoding, "sample_rate": sample_rate})
    frames = generate_frames(waveform, real_time=not fast)
    audio_options: AudioOptions = {"encoding": "f32le", "sample_rate": waveform.rate_hz}
    with open_client(url, key) as client:
        if enroll and speaker:
            updates = client.stream_enrolment(group, speaker, frames, call_id=call_id, **audio_options)
            raise typer.Exit(print_enrollment_updates(updates, as_json=as_json))
        results = client.stream(
            group, frames, speaker=speaker, call_id=call_id, engine=engine, false_match_rate=rate, **audio_options
        )
        raise typer.Exit(print_results(results, as_json=as_json))
