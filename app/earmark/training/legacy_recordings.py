"""Recordings that 0.1.0 flagged as possibly another voice, but trained on."""

from itertools import batched

from sqlalchemy import or_, select, update

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.groups.recording_flags import build_flag_filter
from earmark.schemas.speakers import Flag
from earmark.state.app_state import AppState
from earmark.training.attempts import begin_worker_transaction

LEGACY_TRAINING_VERSION = 1
BATCH_SIZE = 500
DOUBTFUL_FLAGS: tuple[Flag, ...] = ("may_have_several_voices", "unlike_rest_of_upload")


def hold_doubtful_recordings(state: AppState, group_id: Id) -> None:
    """Hold such recordings before the group's first refit, unless an admin has confirmed them.

    A speaker with no other usable recording keeps theirs, so that an upgrade removes nobody's voiceprint.
    """
    is_doubtful = or_(*map(build_flag_filter, DOUBTFUL_FLAGS))
    usable_query = select(Recording.id).join(Speaker, Speaker.id == Recording.speaker_id)
    usable_query = usable_query.where(Speaker.group_id == group_id, ~Recording.held)
    unflagged_speakers_query = usable_query.with_only_columns(Recording.speaker_id).where(~is_doubtful)
    doubtful_query = usable_query.where(
        is_doubtful,
        ~build_flag_filter("unlike_speaker"),  # 0.1.0 held these, so a usable one was confirmed
        Recording.embeddings.is_(None),
        Recording.speaker_id.in_(unflagged_speakers_query.correlate(None)),
    )
    with state.database.read() as session:
        recording_ids = session.scalars(doubtful_query).all()
    for batch in batched(recording_ids, BATCH_SIZE, strict=False):
        with begin_worker_transaction(state) as session:
            session.get(Group, group_id, with_for_update=True)
            session.execute(update(Recording).where(Recording.id.in_(batch)).values(held=True))
