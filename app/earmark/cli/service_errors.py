"""Classification of the service's errors, and their exit codes."""

import re
from collections.abc import Mapping

from earmark.cli.exit_codes import CommandError, ExitCode
from earmark_client import ServiceError

ERROR_HINTS = {
    "unreachable": "Start it with `earmark serve`, or set its address with --url or EARMARK_URL.",
    "unexpected_answer": "Check --url or EARMARK_URL.",
    "group_not_found": "Enroll a speaker with `earmark enroll`, or select another group with --group.",
}
# Errors that concern one file, after which a command continues with the next.
FILE_ERROR_CODES = (
    "unreadable_file", "unreadable_audio", "ambiguous_channel", "invalid_channel", "insufficient_speech",
    "audio_too_long", "passphrase_too_long", "request_too_large", "several_voices", "misdeclared_audio",
)  # fmt: skip
# `too_many_speakers` rejects only new speakers: those already in the group can still add recordings.
SPEAKER_ERROR_CODES = (
    "too_many_recordings", "too_many_held", "too_many_speakers", "opted_out", "already_expired", "consent_required",
)  # fmt: skip
# The agent in `leave_out` does not exist, or has no model yet.
AGENT_ERROR_CODES = ("speaker_not_found", "group_not_found", "no_speakers", "not_trained")


def is_speaker_error(error: ServiceError, row_options: Mapping[str, str]) -> bool:
    """Return whether an enrollment error concerns only one speaker, whose manifest row sets `row_options`."""
    agent = row_options.get("leave_out", "")
    if error.code == "forbidden":
        # A key without the scope fails for every speaker. Advancing an expiry, or an agent in another group, does not.
        return "/" in agent or re.search(r"\b(expiry|expires_at)\b", error.detail) is not None
    if error.code in AGENT_ERROR_CODES:
        return bool(agent)
    return error.code in SPEAKER_ERROR_CODES or error.detail.startswith("path.speaker")


def to_command_error(error: ServiceError) -> CommandError:
    if error.code == "unauthorized":
        return CommandError(
            ExitCode.UNAVAILABLE,
            "The API key is missing or invalid. Set it with --key or EARMARK_API_KEY; `earmark serve` shows a "
            "generated key at its first start.",
        )
    message = f"{error.detail} {ERROR_HINTS.get(error.code, '')}".strip()
    if error.code in ("unreachable", "unexpected_answer") or error.status in (403, 429, 503):
        return CommandError(ExitCode.UNAVAILABLE, message)
    is_usage_error = error.status == 422 or error.code in ("invalid_request", "invalid_url")
    return CommandError(ExitCode.USAGE if is_usage_error else ExitCode.FAILED, message)
