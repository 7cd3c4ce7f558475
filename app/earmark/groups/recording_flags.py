"""Selection of recordings by their flags."""

from sqlalchemy import ColumnElement, String, cast

from earmark.db.tables.speakers import Recording
from earmark.schemas.speakers import Flag

UPDATE_FLAG: Flag = "voiceprint_update"
# The flags that question whose voice a recording has. An admin's confirmation clears them.
IDENTITY_FLAGS: frozenset[Flag] = frozenset(
    {
        "sounds_like_another_speaker",
        "unlike_rest_of_upload",
        "unlike_speaker",
        "may_have_several_voices",
        "unconfirmed_voice",
        "synthetic_speech",
        "on_watchlist",
        "watchlist_unchecked",
    }
)


def is_update(recording: Recording) -> bool:
    """Return whether `recording` is a verified call that `update_voiceprints` added."""
    return UPDATE_FLAG in recording.flags


def build_flag_filter(flag: Flag) -> ColumnElement[bool]:
    """Match the JSON text, because SQLite and Postgres share no operator for array membership."""
    return cast(Recording.flags, String).contains(f'"{flag}"', autoescape=True)
