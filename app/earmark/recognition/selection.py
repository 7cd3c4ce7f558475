"""Selection of the snapshot and the recognizer for a request."""

from earmark.base.errors import ApiError, ErrorCode
from earmark.db.queries import require_speaker
from earmark.db.tables.groups import Group
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.snapshot import ModelSnapshot
from earmark.state.app_state import AppState
from earmark_core.decision.recognizer import Recognizer


def get_snapshot_for_speaker(state: AppState, group_name: str, speaker: str) -> tuple[Group, ModelSnapshot, int]:
    """Return the group, its snapshot, and the index of `speaker` in the snapshot."""
    with state.database.read() as session:
        require_speaker(session, group_name, speaker)
    group, snapshot = get_current_snapshot(state, group_name)
    if speaker not in snapshot.speaker_indices:
        detail = f"Speaker {speaker!r} is not trained yet. Enroll with `wait=true`, or retry shortly."
        raise ApiError(ErrorCode.NOT_TRAINED, detail)
    return group, snapshot, snapshot.speaker_indices[speaker]


def get_text_independent_recognizer(snapshot: ModelSnapshot) -> tuple[str, Recognizer]:
    """Return the name and recognizer of the group's engine or, if that is text-dependent, of its network."""
    if snapshot.training_config.passphrase:
        return snapshot.training_config.network, snapshot.embedding_recognizer
    return snapshot.get_recognizer(None)
