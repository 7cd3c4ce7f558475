"""Search among a group's speakers whose latest recordings are not in its models yet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import select

from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.recognition.comparison import build_single_speaker_recognizer, get_default_subsystem_config
from earmark.state.app_state import AppState
from earmark.training.clips import decode_clips, get_network_digest
from earmark.training.features import get_training_recording_ids, read_recordings
from earmark.training.storage import decrypt_arrays
from earmark_core.arrays import Frames, l2_normalize
from earmark_core.decision.recognizer import Recognizer
from earmark_core.features.utterance import Utterance

MAX_SEARCHED_RECORDINGS = 1000


@dataclass(frozen=True)
class UntrainedSpeaker:
    id: Id
    name: str
    embedding: Frames  # of one recording, with shape (1, n_features)


def load_untrained_speakers(state: AppState, group: Group, trained_revision: int) -> list[UntrainedSpeaker] | None:
    """Return one entry for each usable recording of the speakers who changed after `trained_revision`.

    Return None if they exceed `MAX_SEARCHED_RECORDINGS`, or if one has no stored embedding of the default network.
    """
    digest = get_network_digest(get_default_subsystem_config(state)[1].extractor)
    statement = (
        select(Speaker.id, Speaker.name, Recording.embeddings)
        .join(Recording, Recording.speaker_id == Speaker.id)
        .where(Speaker.group_id == group.id, Speaker.revision > trained_revision)
        .where(~Recording.held, build_unexpired_filter())
    )
    with state.database.read() as session:
        rows = session.execute(statement.limit(MAX_SEARCHED_RECORDINGS + 1)).all()
    if len(rows) > MAX_SEARCHED_RECORDINGS:
        return None
    speakers = []
    for speaker_id, name, ciphertext in rows:
        arrays = decrypt_arrays(state.cipher, ciphertext, speaker_id) if ciphertext else {}
        if embeddings := [embedding for key, embedding in arrays.items() if key.endswith(digest)]:
            mean_embedding = np.concatenate(embeddings).mean(axis=0, keepdims=True)
            speakers.append(UntrainedSpeaker(speaker_id, name, l2_normalize(mean_embedding)))
    return speakers if {speaker.id for speaker in speakers} == {row.id for row in rows} else None


def build_nearest_recognizer(
    state: AppState, speakers: Sequence[UntrainedSpeaker], speech: Utterance
) -> tuple[UntrainedSpeaker, Recognizer]:
    """Enroll in memory the one of `speakers` who is most similar to `speech`.

    Raise `StaleJobError` if that speaker has been erased.
    """
    _, subsystem_config = get_default_subsystem_config(state)
    embedding = speech.get_features(subsystem_config.extractor).mean(axis=0)
    nearest = max(speakers, key=lambda speaker: float(speaker.embedding[0] @ embedding))
    clips = decode_clips(read_recordings(state, get_training_recording_ids(state, nearest.id)), passphrase=False)
    return nearest, build_single_speaker_recognizer(subsystem_config, list(clips))
