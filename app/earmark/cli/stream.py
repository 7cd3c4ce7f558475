"""`earmark stream`."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

import earmark_client
from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, format_validation_errors
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.identify import DECISION_STYLES, format_decision
from earmark.cli.output import format_count, print_json, print_status

FRAME_SECONDS = 0.02
MAX_SECONDS = 2 * 3600


def read_waveform(file: Path, options: earmark_client.AudioOptions) -> Waveform:
    try:
        return decode_audio(file.read_bytes(), AudioOptions.model_validate(options), max_seconds=MAX_SECONDS)
    except ValidationError as error:
        raise CommandError(ExitCode.USAGE, format_validation_errors(error.errors())) from None
    except ApiError as error:
        raise CommandError(ExitCode.FAILED, error.detail) from None


def generate_frames(waveform: Waveform, *, real_time: bool) -> Iterator[bytes]:
    start_time = time.monotonic()
    frame_samples = round(waveform.rate_hz * (FRAME_SECONDS if real_time else 1))
    for start in range(0, len(waveform.samples), frame_samples):
        if real_time:
            time.sleep(max(0, start_time + (start + frame_samples) / waveform.rate_hz - time.monotonic()))
        yield waveform.samples[start : start + frame_samples].astype("<f4").tobytes()


def print_results(results: Iterable[earmark_client.LiveAnswer], *, as_json: bool) -> ExitCode:
    for result in results:
        if as_json:
            print_json(result)
        else:
            hits = [f", on {check['watchlist']}" for check in result["watchlists"] if check["status"] == "hit"]
            details = f"{result['speech_seconds']:.1f} s of speech{''.join(hits)}"
            style = DECISION_STYLES[result["decision"]]
            print_status(f"{result['audio_seconds']:7.2f} s  {format_decision(result)}  ({details})", style)
    _require_normal_end(result["ended_by"])
    return ExitCode.OK if result["decision"] == "match" else ExitCode.NO_MATCH


def print_enrollment_updates(updates: Iterable[earmark_client.LiveEnrolment], *, as_json: bool) -> ExitCode:
    for update in updates:
        if as_json:
            print_json(update)
        else:
            print_status(f"{update['audio_seconds']:7.2f} s  {update['speech_seconds']:.1f} s of speech")
    _require_normal_end(update["ended_by"])
    enrollment = update["enrolled"]
    assert enrollment
    n_held = sum(recording["held"] for recording in enrollment["recordings"])
    if not as_json:
        flags = {flag for recording in enrollment["recordings"] if recording["held"] for flag in recording["flags"]}
        held_suffix = f"; {n_held} held ({', '.join(sorted(flags))})" if n_held else ""
        recording_count = format_count(len(enrollment["recordings"]), "recording")
        print_status(f"Enrolled {recording_count} of {enrollment['speaker']}{held_suffix}.")
    return ExitCode.FAILED if n_held else ExitCode.OK


def _require_normal_end(ended_by: str | None) -> None:
    if ended_by not in ("end", "enough_speech"):
        raise CommandError(ExitCode.UNAVAILABLE, f"The service ended the call early: {ended_by}.")
