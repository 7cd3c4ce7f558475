"""`earmark identify` and `earmark verify`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from earmark.cli.corpus import find_recordings
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.output import escape_unprintable, print_json, print_status
from earmark.cli.service_errors import FILE_ERROR_CODES
from earmark_client import Answer, Quality, ServiceError

DECISION_STYLES = {"match": "bold green", "unknown": "bold", "inconclusive": "bold yellow"}
REASON_DESCRIPTIONS = {
    "more_speech": "more speech is needed",
    "close_speakers": "the top candidates have similar scores",
    "several_voices": "the audio has more than one voice",
    "voice_changed": "the voice changed during the call",
    "replay": "the audio is a replay",
    "synthetic_speech": "the voice is cloned or generated",
    "on_watchlist": "the voice is on a watchlist",
    "watchlist_unchecked": "a watchlist could not be checked",
}


def recognize_files(paths: Sequence[Path], recognize_file: Callable[[Path], Answer], *, as_json: bool) -> ExitCode:
    if not (files := find_recordings(paths)):
        raise CommandError(ExitCode.USAGE, "No recordings were found.")
    has_failure = has_non_match = False
    for file in files:
        try:
            result = recognize_file(file)
        except ServiceError as error:
            if error.code not in FILE_ERROR_CODES:
                raise
            has_failure = True
            if as_json:
                print_json({"file": str(file), "error": {"code": error.code, "detail": error.detail}})
            else:
                print_status(f"{file}: {error.detail}", "red")
            continue
        has_non_match |= result["decision"] != "match"
        if as_json:
            print_json({"file": str(file), **result})
        else:
            _print_result(file, result)
    return ExitCode.FAILED if has_failure else ExitCode.NO_MATCH if has_non_match else ExitCode.OK


def format_decision(result: Answer) -> str:
    if result["decision"] == "match":
        return f"match: {result['speaker']}"
    reason = result["reason"]
    return result["decision"] + (f": {REASON_DESCRIPTIONS.get(reason, reason.replace('_', ' '))}" if reason else "")


def format_quality(quality: Quality) -> str:
    problems = ", ".join(problem.replace("_", " ") for problem in quality["problems"]) or "no problems"
    measurements = f"{quality['clipped_fraction']:.1%} clipped, {quality['lost_fraction']:.1%} lost"
    return f"quality: {problems} (SNR {quality['snr_db']:.0f} dB, {measurements})"


def _print_result(file: Path, result: Answer) -> None:
    details = f"{result['speech_seconds']:.1f} s of speech, {result['engine']}"
    print_status(f"{file}  {format_decision(result)}  ({details})", DECISION_STYLES[result["decision"]])
    if result["decision"] != "match" and (quality := result.get("quality")):  # an older service sends none
        print_status(f"    {format_quality(quality)}", "yellow" if quality["problems"] else "")
    for check in result["watchlists"]:
        if check["status"] != "clear":
            message = f"    watchlist {check['watchlist']}: {check['status']} {check['speaker'] or ''}"
            print_status(message.rstrip(), "red")
    name_width = max((len(escape_unprintable(candidate["speaker"])) for candidate in result["candidates"]), default=0)
    for candidate in result["candidates"]:
        scores = f"probability {candidate['probability']:6.1%}  score {candidate['score']:6.2f}"
        print_status(f"    {candidate['speaker']:{name_width}}  {scores}")
