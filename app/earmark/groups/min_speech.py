"""The minimum of speech below which a speaker has no voiceprint."""

from collections.abc import Iterable

from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Flag

PENDING_FLAG: Flag = "below_min_speech"


def is_pending(recording: Recording) -> bool:
    """Return whether `recording` passed the voice checks, and is held only until the speaker has enough speech."""
    return PENDING_FLAG in recording.flags


def is_accepted(recording: Recording) -> bool:
    """Return whether `recording` is usable or pending."""
    return not recording.held or is_pending(recording)


def apply_min_speech(group: Group, recordings: Iterable[Recording], *, keep_usable: bool) -> bool:
    """Release a speaker's accepted `recordings` if they total `min_speech_seconds`, and otherwise hold them.

    With `keep_usable` they are released at any total, so that a raised minimum does not remove an existing voiceprint.
    Return whether a pending recording was released.
    """
    accepted = list(filter(is_accepted, recordings))
    speech_seconds = round(sum(recording.speech_seconds for recording in accepted), 2)
    is_held = not keep_usable and speech_seconds < GroupSettings(**group.settings).min_speech_seconds
    changed = [recording for recording in accepted if recording.held != is_held]
    for recording in changed:
        recording.held = is_held
        recording.flags = [flag for flag in recording.flags if flag != PENDING_FLAG] + [PENDING_FLAG] * is_held
    return bool(changed) and not is_held
