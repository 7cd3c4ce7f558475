"""An admin's review of stored recordings: the queue of held ones, their audio, and undoing voiceprint updates."""

from datetime import datetime

from sqlalchemy import select, tuple_

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter, require_group, require_speaker
from earmark.db.tables.speakers import Recording, Speaker
from earmark.enrollment.recording_states import describe_recordings
from earmark.enrollment.speakers import erase_recordings, require_recording
from earmark.groups.min_speech import PENDING_FLAG
from earmark.groups.recording_flags import UPDATE_FLAG, build_flag_filter
from earmark.schemas.speakers import HeldRecording, HeldRecordingPage
from earmark.state.app_state import AppState

UNDO_BATCH_SPEAKERS = 100  # per transaction, which holds the group's lock


def list_held_recordings(state: AppState, group_name: str, limit: int, after: str | None) -> HeldRecordingPage:
    """Return the recordings that await confirmation, oldest first. The cursor stays valid if its row is erased."""
    statement = (
        select(Recording, Speaker.name)
        .join(Speaker, Speaker.id == Recording.speaker_id)
        .where(Recording.held, ~build_flag_filter(PENDING_FLAG), build_unexpired_filter())
        .order_by(Recording.created_at, Recording.id)
        .limit(limit + 1)
    )
    if after:
        statement = statement.where(tuple_(Recording.created_at, Recording.id) > _parse_cursor(after))
    with state.database.read() as session:
        rows = session.execute(statement.where(Speaker.group_id == require_group(session, group_name).id)).all()
        states = describe_recordings(state, session, [recording for recording, _ in rows[:limit]], show_uploader=True)
    recordings = [HeldRecording(**dict(each), speaker=name) for each, (_, name) in zip(states, rows, strict=False)]
    next_cursor = f"{recordings[-1].created_at:%Y%m%dT%H%M%S.%fZ}_{recordings[-1].id}" if len(rows) > limit else None
    return HeldRecordingPage(recordings=recordings, next=next_cursor)


def read_recording_audio(state: AppState, principal: Principal, group_name: str, name: str, recording_id: Id) -> bytes:
    """Return a recording as FLAC, and audit the access."""
    with state.database.write() as session:
        speaker = require_speaker(session, group_name, name, lock=True)
        ciphertext = require_recording(session, speaker, recording_id).audio
        detail = str(recording_id)
        add_audit_event(
            state, session, principal, "read_recording", group_name, name, speaker_id=speaker.id, detail=detail
        )
    return state.cipher.decrypt_value(ciphertext, speaker.id)


def undo_voiceprint_updates(
    state: AppState, principal: Principal, group_name: str, name: str | None, since: datetime | None
) -> int:
    """Erase the updates of one speaker or of all, optionally only those made at or after `since`. Return the count."""
    conditions = [build_flag_filter(UPDATE_FLAG), *([Recording.created_at >= since] if since else [])]
    erased_count = 0
    while True:
        with state.database.write() as session:
            group = require_group(session, group_name, lock=True)
            statement = select(Speaker).where(
                Speaker.id == require_speaker(session, group_name, name).id if name else Speaker.group_id == group.id,
                select(Recording.id).where(Recording.speaker_id == Speaker.id, *conditions).exists(),
            )
            speakers = session.scalars(statement.limit(UNDO_BATCH_SPEAKERS)).all()
            for speaker in speakers:
                updates = session.scalars(select(Recording).filter_by(speaker_id=speaker.id).where(*conditions)).all()
                erase_recordings(state, session, principal, group, speaker, updates)
                erased_count += len(updates)
        if len(speakers) < UNDO_BATCH_SPEAKERS:
            state.database.checkpoint_wal()
            return erased_count


def _parse_cursor(cursor: str) -> tuple[datetime, Id]:
    timestamp, _, recording_id = cursor.partition("_")
    try:
        return datetime.fromisoformat(timestamp), Id(recording_id)
    except ValueError:
        raise ApiError(ErrorCode.INVALID_REQUEST, "`after` must be the previous page's `next`.") from None
