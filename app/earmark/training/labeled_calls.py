"""Decoding of a group's labeled calls."""

from collections.abc import Iterator

from sqlalchemy import select

from earmark.audio.storage import decode_flac
from earmark.base.ids import Id
from earmark.db.tables.evaluation import LabeledCall
from earmark.state.app_state import AppState
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, Utterance


def iter_labeled_utterances(state: AppState, group_id: Id) -> Iterator[tuple[Id | None, Utterance]]:
    """Yield each call's speaker ID (None for an impostor) and utterance, oldest first.

    Calls are read one at a time, because together they may not fit in memory. A call that an earlier
    release accepted is skipped if the present detector finds no speech in it.
    """
    statement = select(LabeledCall.id).filter_by(group_id=group_id).order_by(LabeledCall.created_at)
    with state.database.read() as session:
        call_ids = session.scalars(statement).all()
    for call_id in call_ids:
        with state.database.read() as session:
            call = session.execute(select(LabeledCall.speaker_id, LabeledCall.audio).filter_by(id=call_id)).first()
        utterance = decode_flac(state.cipher.decrypt_value(call.audio, group_id)).get_utterance() if call else None
        if call and utterance and utterance.seconds >= MIN_SPEECH_SECONDS:
            yield call.speaker_id, utterance
