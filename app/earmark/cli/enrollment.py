"""`earmark enroll`."""

import math
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from earmark.cli.checkpoint import EnrollmentCheckpoint
from earmark.cli.corpus import IMPOSTOR_DIRECTORY, FilesBySpeaker, find_recordings, scan_speaker_directories
from earmark.cli.enrollment_report import EnrollmentOutcome, write_report
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.manifest import MANIFEST_SUFFIXES, Manifest, ManifestEntry, read_manifest
from earmark.cli.output import (
    create_progress_bar,
    format_count,
    print_json,
    print_status,
    print_table,
    print_warning,
    stderr_console,
)
from earmark.cli.service_errors import FILE_ERROR_CODES, is_speaker_error
from earmark_client import AudioOptions, Client, Recording, ServiceError, SpeakerSummary

MAX_BATCH_FILES, MAX_BATCH_BYTES = 100, 100 * 2**20
MAX_ARCHIVE_BATCH_FILES = 10
AUDIO_COLUMNS = ("channel", "encoding", "sample_rate")
TRAINING_HINT_DELAY_S = 60
MAX_TABLE_ROWS = 1000
FLAG_DESCRIPTIONS = {
    "may_have_several_voices": "may have a second voice in it",
    "noisy": "is noisy",
    "clipped": "is clipped",
    "suspect_sample_rate": "may have the wrong sample rate",
    "unlike_rest_of_upload": "does not sound like the speaker's other files",
    "unlike_speaker": "does not sound like the enrolled speaker",
    "below_min_speech": "is held until the speaker has the group's minimum of speech",
    "unconfirmed_voice": "has no voice that the speaker's other calls confirm",
    "synthetic_speech": "may have a cloned or generated voice",
    "on_watchlist": "sounds like someone on a watchlist",
    "watchlist_unchecked": "could not be checked against a watchlist",
}


def resolve_manifest(
    paths: Sequence[Path], speaker: str | None, text_encoding: str | None = None, column_options: Sequence[str] = ()
) -> Manifest:
    if speaker is None and len(paths) == 1 and paths[0].is_file() and paths[0].suffix.lower() in MANIFEST_SUFFIXES:
        return read_manifest(paths[0], text_encoding, column_options)
    if column_options:
        raise CommandError(ExitCode.USAGE, "--column applies only to a CSV manifest.")
    if speaker is not None:
        return build_manifest({speaker: find_recordings(paths)})
    files_by_speaker = scan_speaker_directories(*paths) if all(path.is_dir() for path in paths) else {}
    if files_by_speaker.pop(IMPOSTOR_DIRECTORY, None):
        print_warning(f"The directory {IMPOSTOR_DIRECTORY}/ is reserved for impostors, and is not enrolled.")
    if not files_by_speaker:
        message = "Pass a directory of speaker directories, a CSV manifest, or one speaker's files with --speaker NAME."
        raise CommandError(ExitCode.USAGE, message)
    return build_manifest(files_by_speaker)


def build_manifest(speakers: FilesBySpeaker) -> Manifest:
    return Manifest({name: list(map(ManifestEntry, files)) for name, files in speakers.items()})


def run_enrollment(
    uploader: EnrollmentUploader,
    manifest: Manifest,
    *,
    jobs: int,
    wait: bool,
    as_json: bool,
    report_path: Path | None = None,
) -> ExitCode:
    group = uploader.group
    if report_path:
        report_path.touch(mode=0o600)  # fails before the uploads if the path is unusable; it will contain names
    outcomes = [EnrollmentOutcome(speaker) for speaker in manifest.speakers]
    try:
        uploader.upload_manifest(manifest, outcomes, jobs)
    finally:  # an interrupted run has stored recordings too
        if report_path:
            write_report(report_path, manifest, outcomes)
    enrolled = list(filter(_is_enrolled, outcomes))
    trained = False
    if not as_json:
        _print_outcomes(outcomes)
        for line_number, reason in manifest.invalid_rows.items():
            print_status(f"Line {line_number} was refused: {reason}", "red")
    try:
        if wait and enrolled and not uploader.is_dry_run:
            wait_for_training(uploader.client, group)
            trained = True
    finally:  # the stored recordings are reported even if training fails
        if as_json:
            speakers = [asdict(outcome) for outcome in outcomes]
            print_json({"group": group, "trained": trained, "speakers": speakers, "bad_rows": manifest.invalid_rows})
    if not as_json:
        training_status = (
            " Ready to identify." if trained else " Training continues in the background." if enrolled else ""
        )
        n_held = sum(recording["held"] for outcome in outcomes for recording in outcome.recordings.values())
        held_suffix = f", with {format_count(n_held, 'recording')} held" if n_held else ""
        speaker_count = format_count(len(outcomes), "speaker")
        summary = f"{len(enrolled)} of {speaker_count} in group {group}{held_suffix}."
        if uploader.is_dry_run:
            print_status(f"Dry run: would enroll {summary} Nothing was stored.")
        else:
            print_status(f"Enrolled {summary}{training_status}")
    return ExitCode.FAILED if manifest.invalid_rows or any(outcome.failed for outcome in outcomes) else ExitCode.OK


def _is_enrolled(outcome: EnrollmentOutcome) -> bool:
    """Return whether the speaker has a voiceprint, or sent only what an earlier run stored."""
    return bool(outcome.speech_seconds or outcome.skipped)


def enroll_speakers(
    client: Client, group: str, speakers: FilesBySpeaker, audio_options: AudioOptions
) -> list[EnrollmentOutcome]:
    """Enroll `speakers` sequentially, so that the same corpus always gives the same models."""
    uploader = EnrollmentUploader(client, group, audio_options, EnrollmentCheckpoint(None, group))
    outcomes = [EnrollmentOutcome(speaker) for speaker in speakers]
    uploader.upload_manifest(build_manifest(speakers), outcomes, jobs=1)
    return outcomes


@dataclass(frozen=True)
class EnrollmentUploader:
    client: Client
    group: str
    options: Mapping[str, Any]  # defaults, which an entry's options override
    checkpoint: EnrollmentCheckpoint
    is_archive: bool = False

    @property
    def is_dry_run(self) -> bool:
        return bool(self.options.get("dry_run"))

    def upload_manifest(self, manifest: Manifest, outcomes: Sequence[EnrollmentOutcome], jobs: int) -> None:
        """Fill in `outcomes`, which has one item for each speaker. After an exception, they show what was uploaded."""
        executor = ThreadPoolExecutor(jobs)
        try:
            with create_progress_bar() as progress_bar:
                uploads = executor.map(self._upload_speaker, outcomes, manifest.speakers.values())
                list(progress_bar.track(uploads, len(outcomes), description="Enrolling"))
        finally:
            executor.shutdown(cancel_futures=True)

    def _upload_speaker(self, outcome: EnrollmentOutcome, entries: Sequence[ManifestEntry]) -> None:
        pending_entries = [entry for entry in entries if not self.checkpoint.has_entry(outcome.speaker, entry)]
        outcome.skipped = len(entries) - len(pending_entries)
        outcome.skipped_files = [str(entry) for entry in entries if entry not in pending_entries]
        if not entries:
            outcome.error = "No recordings were found."
        readable_entries = [
            entry for entry in pending_entries if "\0" not in str(entry.file) and os.access(entry.file, os.R_OK)
        ]
        outcome.refused = {
            str(entry): "The file is missing or cannot be read."
            for entry in pending_entries
            if entry not in readable_entries
        }
        for batch in _split_into_batches(readable_entries, is_archive=self.is_archive):
            self._upload_batch(outcome, batch)
        if outcome.calls and not (outcome.error or _is_enrolled(outcome)):
            outcome.error = "The calls gave no voiceprint. Add calls, set --agents, or review `earmark held list`."

    def _upload_batch(self, outcome: EnrollmentOutcome, entries: Sequence[ManifestEntry]) -> None:
        """Upload `entries` in one request. Requests are atomic, so a rejected one is resent without its invalid file.

        The batch is bisected only if the error names no file, because a speaker's later uploads are checked against the
        first one.
        """
        row_options = {name: value for entry in entries for name, value in entry.options.items()}
        options: dict[str, Any] = {**self.options, **row_options}
        if "reference" in options:
            options["reference"] = [entry.options.get("reference", "") for entry in entries]
        try:
            self._send_batch(outcome, entries, options)
        except ServiceError as error:
            is_row_option_error = error.detail.startswith(tuple(f"query.{name}" for name in row_options))
            # An archive's calls are only useful together, so they are not bisected to find an invalid option.
            if is_speaker_error(error, row_options) or (self.is_archive and is_row_option_error):
                line_numbers = ", ".join(str(entry.line_number) for entry in entries if entry.line_number)
                outcome.error = error.detail + (f" (line {line_numbers})" if line_numbers else "")
            elif error.code not in FILE_ERROR_CODES and not is_row_option_error:
                raise
            elif file_match := re.match(r"File (\d+) (\(.*?\): )?", error.detail):
                rejected_entry = entries[int(file_match[1]) - 1]
                reason = error.detail[file_match.end() :]
                outcome.refused[str(rejected_entry)] = reason if file_match[2] else f"It {reason}"
                if remaining_entries := [entry for entry in entries if entry is not rejected_entry]:
                    self._upload_batch(outcome, remaining_entries)
            elif midpoint := len(entries) // 2:
                self._upload_batch(outcome, entries[:midpoint])
                self._upload_batch(outcome, entries[midpoint:])
            else:
                outcome.refused[str(entries[0])] = error.detail
        else:
            # Calls that gave no voiceprint must be sent again, with more calls or with `agents`.
            if not self.is_dry_run and (outcome.speech_seconds or not self.is_archive):
                self.checkpoint.add_entries(outcome.speaker, entries)

    def _send_batch(self, outcome: EnrollmentOutcome, entries: Sequence[ManifestEntry], options: Any) -> None:
        files, labels = [entry.file for entry in entries], list(map(str, entries))
        if self.is_archive:
            response = self.client.enrol_from_archive(self.group, outcome.speaker, files, **options)
            calls = dict(zip(labels, response["calls"], strict=True))
            outcome.calls |= calls
            outcome.recordings |= {label: call["recording"] for label, call in calls.items() if call["recording"]}
            summary: SpeakerSummary | None = response["enrolled"] or self._fetch_speaker(outcome.speaker)
        else:
            summary = enrolled = self.client.enrol(self.group, outcome.speaker, files, **options)
            outcome.recordings.update(zip(labels, enrolled["recordings"], strict=True))
        if summary:
            outcome.speech_seconds = summary["speech_seconds"]
            outcome.more_speech_seconds = summary["more_speech_seconds"]

    def _fetch_speaker(self, speaker: str) -> SpeakerSummary | None:
        try:
            return self.client.speaker(self.group, speaker)
        except ServiceError as error:
            if error.code not in ("group_not_found", "speaker_not_found"):
                raise
            return None


def fetch_group_created_at(client: Client, group: str) -> str | None:
    try:
        return client.group(group)["created_at"]
    except ServiceError as error:
        if error.code != "group_not_found":
            raise
        return None


def wait_for_training(client: Client, group: str) -> None:
    hint = "Still training. If the service runs on Postgres, check that `earmark worker` is running."
    (hint_timer := threading.Timer(TRAINING_HINT_DELAY_S, print_warning, [hint])).start()
    try:
        with stderr_console.status("Waiting for training"):
            client.wait_until_trained(group)
    finally:
        hint_timer.cancel()


def format_errors(outcome: EnrollmentOutcome) -> Iterator[str]:
    if outcome.error:
        yield f"{outcome.speaker}: {outcome.error}"
    for file, reason in outcome.refused.items():
        yield f"{file} was refused: {reason}"


def _split_into_batches(entries: Sequence[ManifestEntry], *, is_archive: bool) -> Iterator[list[ManifestEntry]]:
    """Yield batches within the request limits, whose entries share every option except the value of `reference`.

    An archive's calls are compared with each other, so its batches are of equal size and share only the audio options.
    """
    max_file_count = MAX_BATCH_FILES
    if is_archive and entries:
        max_file_count = math.ceil(len(entries) / math.ceil(len(entries) / MAX_ARCHIVE_BATCH_FILES))
        entries = sorted(entries, key=lambda entry: [entry.options.get(name, "") for name in AUDIO_COLUMNS])

    def get_batch_key(entry: ManifestEntry) -> list[tuple[str, str]]:
        if is_archive:
            return [(name, entry.options.get(name, "")) for name in AUDIO_COLUMNS]
        return [(name, "" if name == "reference" else value) for name, value in entry.options.items()]

    batch: list[ManifestEntry] = []
    batch_bytes = 0
    for entry in entries:
        file_bytes = entry.file.stat().st_size
        if batch and (
            len(batch) == max_file_count
            or batch_bytes + file_bytes > MAX_BATCH_BYTES
            or get_batch_key(entry) != get_batch_key(batch[0])
        ):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(entry)
        batch_bytes += file_bytes
    if batch:
        yield batch


def _print_outcomes(outcomes: Sequence[EnrollmentOutcome]) -> None:
    uploaded_outcomes = [outcome for outcome in outcomes if outcome.recordings or not outcome.skipped]
    if len(uploaded_outcomes) <= MAX_TABLE_ROWS:
        print_table(["Speaker", "New", "Duplicate", "Held", "Speech", "Advice"], map(_format_row, uploaded_outcomes))
    if n_skipped := sum(outcome.skipped for outcome in outcomes):
        print_status(f"Skipped {format_count(n_skipped, 'file')} listed in the journal.")
    for outcome in outcomes:
        for file, recording in outcome.recordings.items():
            if warning_text := _format_warnings(recording):
                print_status(f"{file} {warning_text}", "yellow")
        for file, call in outcome.calls.items():
            if call["status"] == "no_customer_speech":
                print_status(f"{file} has no speech besides agents and prompts", "yellow")
        for message in format_errors(outcome):
            print_status(message, "red")


def _format_row(outcome: EnrollmentOutcome) -> list[str]:
    stored_recordings = outcome.recordings.values()
    n_duplicates = sum(recording["duplicate"] for recording in stored_recordings)
    n_unstored_duplicates = sum(
        call["status"] == "duplicate" and not call["recording"] for call in outcome.calls.values()
    )
    n_held = sum(recording["held"] for recording in stored_recordings)
    advice = ""
    if not (stored_recordings or n_unstored_duplicates):
        advice = "not enrolled"
    elif outcome.more_speech_seconds:
        advice = f"add {max(outcome.more_speech_seconds, 1):.0f} s of speech"
    return [
        outcome.speaker,
        str(len(stored_recordings) - n_duplicates),
        str(n_duplicates + n_unstored_duplicates),
        str(n_held),
        f"{outcome.speech_seconds:.1f} s",
        advice,
    ]


def _format_warnings(recording: Recording) -> str:
    descriptions = FLAG_DESCRIPTIONS | {
        "sounds_like_another_speaker": f"sounds like {recording['sounds_like'] or 'another speaker'}"
    }
    warnings = [descriptions.get(flag, flag) for flag in recording["flags"]]
    if recording["held"] and "below_min_speech" not in recording["flags"]:
        warnings.append(f"is held until recording {recording['id']} is confirmed")
    return ", and ".join(warnings)
