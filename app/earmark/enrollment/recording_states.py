"""The API's representation of stored recordings."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.actors import Actor, load_actors
from earmark.access.principals import Principal
from earmark.db.tables.speakers import Recording
from earmark.schemas.speakers import RecordingState
from earmark.state.app_state import AppState

COPIED_FIELDS = RecordingState.model_fields.keys() - {"confirmed_flags", "uploader", "uploader_type"}


def describe_recordings(
    state: AppState, session: Session, recordings: Sequence[Recording], *, show_uploader: bool
) -> list[RecordingState]:
    """Return the state of each of `recordings`. Their deferred columns are read in one query."""
    statement = select(Recording.id, Recording.uploader_id, Recording.uploader_name, Recording.confirmed_flags)
    rows = session.execute(statement.where(Recording.id.in_([recording.id for recording in recordings]))).all()
    rows_by_id = {row.id: row for row in rows}
    actors = load_actors(state, session, [row.uploader_id for row in rows]) if show_uploader else {}
    states = []
    for recording in recordings:
        row = rows_by_id[recording.id]
        uploader = actors.get(row.uploader_id) if row.uploader_id else None
        if show_uploader and row.uploader_name:
            uploader = Actor(row.uploader_name, Principal(name=row.uploader_name).actor_type)
        states.append(
            RecordingState(
                **{name: getattr(recording, name) for name in COPIED_FIELDS},
                confirmed_flags=row.confirmed_flags,
                uploader=uploader.name if uploader else None,
                uploader_type=uploader.type if uploader else None,
            )
        )
    return states
