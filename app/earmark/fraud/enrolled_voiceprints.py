"""The worker task that gives each enrolled speaker a retained voiceprint, so that cases include enrollments."""

import logging

import numpy as np
from sqlalchemy import exists, select

from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.tables.fraud import NO_NETWORK, RetainedVoiceprint, generate_index_key
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import HAS_USABLE_RECORDING, Recording, Speaker
from earmark.fraud.linking import is_unlike_case
from earmark.fraud.voiceprints import KEEPS_FAILED_CALLS, encrypt_voiceprint, get_extractor, read_group_network
from earmark.state.app_state import AppState
from earmark.training.clips import decode_clips, get_network_digest
from earmark.training.features import StaleJobError, read_recordings
from earmark_core.arrays import Floats, l2_normalize
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.features.utterance import FeatureExtractor

log = logging.getLogger(__name__)

BATCH_SIZE = 50
MAX_RECORDINGS = MAX_EMBEDDED_CLIPS = 8


class CompletedGroups(dict[Id, object]):
    """The state of each group when this process last found none of its speakers outdated."""


def refresh_enrolled_voiceprints(state: AppState) -> bool:
    """Compute one batch of each group's missing or outdated voiceprints, and return whether more may be due."""
    completed_groups, has_more = state.get_component(CompletedGroups), False
    with state.database.read() as session:
        groups = session.scalars(select(Group).where(KEEPS_FAILED_CALLS)).all()
    for group_id in completed_groups.keys() - {group.id for group in groups}:
        del completed_groups[group_id]
    for group in groups:
        # The hour bounds the delay if the setting was switched off and on between two runs.
        group_state = group.revision, group.version_id, get_utc_now().hour
        if completed_groups.get(group.id) != group_state:
            try:
                if _refresh_batch(state, group) == BATCH_SIZE:
                    has_more = True
                    continue
            except ApiError as error:
                log.warning("The enrollments of a group cannot be linked: %s", error.code)
            completed_groups[group.id] = group_state
    return has_more


def _refresh_batch(state: AppState, group: Group) -> int:
    with state.database.read() as session:
        if not (network := read_group_network(session, group)):
            return 0
        is_current = exists().where(
            RetainedVoiceprint.speaker_id == Speaker.id,
            RetainedVoiceprint.speaker_revision == Speaker.revision,
            RetainedVoiceprint.network == network,
        )
        statement = select(Speaker).where(Speaker.group_id == group.id, HAS_USABLE_RECORDING, ~is_current)
        speakers = session.scalars(statement.limit(BATCH_SIZE)).all()
    extractor = get_extractor(state, network)
    for speaker in speakers:
        try:
            voiceprint, seconds = _compute_enrollment_voiceprint(state, group, speaker, extractor)
        except StaleJobError:
            continue
        _store_voiceprint(state, group, speaker, network, voiceprint, seconds)
    return len(speakers)


def _compute_enrollment_voiceprint(
    state: AppState, group: Group, speaker: Speaker, extractor: FeatureExtractor
) -> tuple[Floats, float]:
    """Return the voiceprint and its net speech in seconds. Embeddings that the upload has stored are reused."""
    statement = select(Recording.id).filter_by(speaker_id=speaker.id, held=False).order_by(Recording.created_at)
    with state.database.read() as session:
        recording_ids = session.scalars(statement.limit(MAX_RECORDINGS)).all()
    is_passphrase = group.settings["mode"] == "passphrase"
    embeddings_by_clip = decode_clips(read_recordings(state, recording_ids), passphrase=is_passphrase)
    digest = get_network_digest(extractor)
    embeddings = {clip: stored[digest] for clip, stored in embeddings_by_clip.items() if digest in stored} or {
        clip: extractor(clip) for clip in subsample_evenly(list(embeddings_by_clip), MAX_EMBEDDED_CLIPS)
    }
    return l2_normalize(np.concatenate([*embeddings.values()]).mean(axis=0)), sum(clip.seconds for clip in embeddings)


def _store_voiceprint(
    state: AppState, group: Group, speaker: Speaker, network: str, voiceprint: Floats, seconds: float
) -> None:
    """The speaker leaves their case if a recording was erased, and the remaining ones do not have the case's voice."""
    row_query = select(RetainedVoiceprint).filter_by(speaker_id=speaker.id, source="enrollment")
    with state.database.read() as session:
        member = session.scalar(row_query.filter_by(network=NO_NETWORK).where(RetainedVoiceprint.case_id.is_not(None)))
    should_leave_case = member and is_unlike_case(state, group, member, network, voiceprint, seconds)
    with state.database.write() as session:
        session.get(Group, speaker.group_id, with_for_update=True)
        if not session.scalar(select(Speaker.id).filter_by(id=speaker.id, revision=speaker.revision)):
            return  # the speaker or a recording was erased meanwhile
        row = session.scalar(row_query)
        if row and (row.speaker_revision, row.network) == (speaker.revision, network):
            return  # another worker has stored it
        row = row or RetainedVoiceprint(group_id=speaker.group_id, speaker_id=speaker.id, source="enrollment")
        row.index_key, row.speaker_revision, row.network = generate_index_key(), speaker.revision, network
        row.embedding = encrypt_voiceprint(state.cipher, voiceprint, speaker.group_id)
        row.speech_seconds, row.search_due_at = seconds, get_utc_now()
        if should_leave_case:
            row.case_id = None
        session.add(row)
