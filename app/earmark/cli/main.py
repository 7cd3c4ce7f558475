"""The `earmark` command. Imports are deferred to keep `--help` fast."""

import gc
import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from earmark.base.errors import StartupError
from earmark.cli import (
    admin_commands,
    case_commands,
    conversation_commands,
    detector_commands,
    live_commands,
    record_commands,
    review_commands,
)
from earmark.cli.connection import open_client, translate_service_errors
from earmark.cli.exit_codes import CommandError, ExitCode, install_exit_signal_handlers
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
    LeaveOut,
    Paths,
    SampleRate,
    Url,
)

if TYPE_CHECKING:
    from earmark_client import AudioOptions, CallOptions, GroupSettings

WORKER_HEARTBEAT_TIMEOUT_S = 30
PLOT_FORMATS = (".png", ".svg", ".pdf")

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
models = typer.Typer(no_args_is_help=True, help="Manage the pretrained model.", rich_markup_mode=None)
cli.add_typer(models, name="models")
for command_module in (
    live_commands,
    conversation_commands,
    detector_commands,
    review_commands,
    record_commands,
    case_commands,
    admin_commands,
):
    cli.add_typer(command_module.commands)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"earmark {version('earmark')}")
        raise typer.Exit


@cli.callback()
def handle_global_options(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Self-hosted speaker identification. Start with `earmark demo`."""


@cli.command(name="demo")
def run_demo_command(as_json: Json = False) -> None:
    """Enroll and identify synthetic example voices."""
    from earmark.cli.demo import run_demo

    install_exit_signal_handlers()
    with translate_service_errors():
        run_demo(as_json=as_json)


@cli.command(name="examples")
def run_examples_command(
    directory: Annotated[Path, Argument(file_okay=False, help="A new or empty directory.")],
) -> None:
    """Copy the synthetic example voices to a directory."""
    from shutil import copytree, ignore_patterns

    from earmark.audio.voices import VOICES_DIRECTORY

    if directory.exists() and any(directory.iterdir()):
        raise CommandError(ExitCode.USAGE, f"{directory} is not empty.")
    copytree(VOICES_DIRECTORY, directory, ignore=ignore_patterns("__*"), dirs_exist_ok=True)
    print(f"Copied recordings to enroll to {directory / 'enrol'}, and calls to {directory / 'calls'}.")


@cli.command(name="serve")
def run_serve_command(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
) -> None:
    """Run the HTTP service."""
    gc.disable()  # until start-up ends, because imports and model loading create almost no garbage
    from earmark.base.settings import read_settings

    settings = read_settings()
    with ExitStack() as stack:
        if settings.processes > 1:  # prometheus_client reads this at import time
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(TemporaryDirectory(prefix="earmark-metrics-"))
        from earmark.cli import service

        service.run_server(settings, host, port)


@cli.command(name="enroll")
def run_enroll_command(
    paths: Annotated[
        list[Path],
        Argument(exists=True, help="A directory of speaker directories, a CSV manifest, or one speaker's files."),
    ],
    speaker: Annotated[str | None, Option("--speaker", "-s", help="The speaker of all the files.")] = None,
    group: Group = DEFAULT_GROUP,
    wait: Annotated[bool, Option(help="Wait until the speakers can be identified.")] = True,
    jobs: Annotated[int, Option(min=1, max=64, help="The number of concurrent uploads.")] = 4,
    journal: Annotated[
        Path | None, Option(dir_okay=False, help="A file that lists completed uploads, to skip on a rerun.")
    ] = None,
    manifest_encoding: Annotated[
        str | None, Option(help="The manifest's text encoding if it is not Unicode, such as cp1251 or gbk.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="COLUMN=HEADING", help="Read a manifest column from another heading. Repeatable."),
    ] = None,
    archive: Annotated[
        bool, Option("--archive", help="The files are whole mono calls: enroll the voice that they share.")
    ] = False,
    agents: Annotated[
        str | None, Option(metavar="GROUP", help="With --archive, a group whose speakers are left out.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report the outcome and store nothing.")] = False,
    report: Annotated[
        Path | None, Option(dir_okay=False, help="A CSV file to write, with each file's outcome.")
    ] = None,
    consent: Annotated[str | None, Option(help="How consent was given, or your identifier for it.")] = None,
    expires_at: Annotated[str | None, Option(help="When the speakers are erased, such as 2030-01-31.")] = None,
    single_speaker: Annotated[
        bool, Option("--single-speaker", help="Assert that each file has one voice. Needs an admin key.")
    ] = False,
    leave_out: LeaveOut = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Enroll speakers, adding only the recordings that are new."""
    from earmark.cli.checkpoint import EnrollmentCheckpoint
    from earmark.cli.enrollment import EnrollmentUploader, fetch_group_created_at, resolve_manifest, run_enrollment

    if (leave_out or single_speaker) if archive else agents:
        message = "--agents needs --archive, which cannot be combined with --leave-out or --single-speaker."
        raise CommandError(ExitCode.USAGE, message)
    if report and report.resolve() in [path.resolve() for path in [*paths, *filter(None, [journal])]]:
        raise CommandError(ExitCode.USAGE, f"--report {report} would overwrite an input file.")
    manifest = resolve_manifest(paths, speaker, manifest_encoding, columns or ())
    options = {"channel": channel, "encoding": encoding, "sample_rate": sample_rate, "leave_out": leave_out}
    options |= {"consent": consent, "expires_at": expires_at, "single_speaker": single_speaker or None}
    options |= {"agents": agents, "dry_run": dry_run or None}
    with open_client(url, key) as client:
        checkpoint = EnrollmentCheckpoint(journal, group, partial(fetch_group_created_at, client, group))
        uploader = EnrollmentUploader(client, group, options, checkpoint, is_archive=archive)
        raise typer.Exit(run_enrollment(uploader, manifest, jobs=jobs, wait=wait, as_json=as_json, report_path=report))


@cli.command(name="identify")
def run_identify_command(
    paths: Paths,
    group: Group = DEFAULT_GROUP,
    engine: Engine = None,
    rate: FalseMatchRate = None,
    top_k: Annotated[int, Option(min=1, max=1000, help="The number of candidates to list.")] = 3,
    leave_out: LeaveOut = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Identify the speaker of each file."""
    from earmark.cli.identify import recognize_files

    request_options: CallOptions = {"channel": channel, "encoding": encoding, "sample_rate": sample_rate}
    request_options |= {"engine": engine, "false_match_rate": rate, "top_k": top_k, "leave_out": leave_out}
    with open_client(url, key) as client:
        identify_file = partial(client.identify, group, **request_options)
        raise typer.Exit(recognize_files(paths, identify_file, as_json=as_json))


@cli.command(name="verify")
def run_verify_command(
    speaker: Annotated[str, Argument(help="The claimed speaker.")],
    paths: Paths,
    group: Group = DEFAULT_GROUP,
    engine: Engine = None,
    rate: FalseMatchRate = None,
    leave_out: LeaveOut = None,
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Verify the claimed speaker in each file."""
    from earmark.cli.identify import recognize_files

    request_options: CallOptions = {"channel": channel, "encoding": encoding, "sample_rate": sample_rate}
    request_options |= {"engine": engine, "false_match_rate": rate, "leave_out": leave_out}
    with open_client(url, key) as client:
        verify_file = partial(client.verify, group, speaker, **request_options)
        raise typer.Exit(recognize_files(paths, verify_file, as_json=as_json))


@cli.command(name="evaluate")
def run_evaluate_command(
    folder: Annotated[
        Path, Argument(exists=True, file_okay=False, help="enrol/ and probe directories, or speaker directories.")
    ],
    engine: Engine = None,
    rate: FalseMatchRate = 0.01,
    passphrase: Annotated[bool, Option("--passphrase", help="Every file is the speaker's passphrase.")] = False,
    plot: Annotated[Path, Option(dir_okay=False, help="The DET plot file: PNG, SVG or PDF.")] = Path("det.png"),
    channel: Channel = None,
    encoding: Encoding = None,
    sample_rate: SampleRate = None,
    url: Annotated[str | None, Option(help="Use this service instead of a temporary one.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Measure error rates on a labeled corpus."""
    if plot.suffix.lower() not in PLOT_FORMATS or not plot.parent.is_dir():
        message = f"--plot {plot} must be in an existing directory, and end in {' or '.join(PLOT_FORMATS)}."
        raise CommandError(ExitCode.USAGE, message)

    from earmark.cli.corpus import read_corpus
    from earmark.cli.evaluate import run_evaluation
    from earmark.cli.output import print_warning
    from earmark.cli.temporary_service import start_temporary_service

    corpus = read_corpus(folder)
    if corpus.split_description:
        print_warning(corpus.split_description)
    settings: GroupSettings = {"engine": engine, "false_match_rate": rate, "classifiers": []}
    settings["mode"] = "passphrase" if passphrase else None
    audio_options: AudioOptions = {"channel": channel, "encoding": encoding, "sample_rate": sample_rate}
    install_exit_signal_handlers()
    with translate_service_errors(), open_client(url, key) if url else start_temporary_service() as client:
        run_evaluation(client, corpus, settings, audio_options, plot, as_json=as_json)


@cli.command(name="worker")
def run_worker_command(
    alive_file: Annotated[Path | None, Option(dir_okay=False, help="A heartbeat file to touch while healthy.")] = None,
) -> None:
    """Train groups in the background, on Postgres."""
    from earmark.cli import service

    service.start_worker(alive_file)


@cli.command(name="migrate")
def run_migrate_command() -> None:
    """Migrate the database to the current schema."""
    from earmark.cli import service

    service.migrate_database()


@cli.command(name="health")
def run_health_command(
    url: Url = DEFAULT_URL,
    alive_file: Annotated[Path | None, Option(help="Check a worker's heartbeat file instead.")] = None,
) -> None:
    """Check that the service, or a worker, is healthy."""
    if not alive_file:
        with open_client(url, None, timeout_s=5) as client:
            readiness = client.ready()
        print(f"Ready, with the {readiness['engine']} engine. {readiness['notice'] or ''}".strip())
    elif alive_file.exists() and time.time() - alive_file.stat().st_mtime < WORKER_HEARTBEAT_TIMEOUT_S:
        print("The worker is running.")
    else:
        message = f"The worker has not reached the database in the last {WORKER_HEARTBEAT_TIMEOUT_S} s."
        raise CommandError(ExitCode.UNAVAILABLE, message)


@cli.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, name="train"
)
def run_train_command(context: typer.Context) -> None:
    """Train the built-in network on your own speech."""
    from importlib.util import find_spec

    if not find_spec("torch"):
        message = "Training requires the `train` extra. In a checkout, run: pip install '.[train]'"
        raise CommandError(ExitCode.USAGE, message)

    from earmark_recipe.train import main

    training_cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    training_cli.command()(main)
    training_cli(context.args, prog_name="earmark train")


@models.command(name="pull")
def run_pull_command() -> None:
    """Download and optimize the model ahead of the first start."""
    from earmark.cli import service

    service.pull_model()


@models.command(name="activate")
def run_activate_command() -> None:
    """Change the deployment to the configured models, even if it has replaced them before."""
    from earmark.cli import service

    service.activate_models()


def main() -> None:
    try:
        cli(prog_name="earmark")
    except (CommandError, StartupError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        if isinstance(error, CommandError):
            sys.exit(error.code)
        sys.exit(ExitCode.UNAVAILABLE if isinstance(error, StartupError) else ExitCode.FAILED)
