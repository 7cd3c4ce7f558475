"""Addition of confidently verified calls to a speaker's enrollment, in groups with `update_voiceprints`.

A call is judged against the original enrollment as well as the current voiceprint. One update therefore never helps
to admit the next, and the voiceprint cannot be walked toward another voice.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.audio.waveform import Waveform
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.outage import DATABASE_OUTAGE_ERRORS
from earmark.db.queries import build_unexpired_filter
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.groups.consent import has_consent
from earmark.groups.recording_flags import UPDATE_FLAG, is_update
from earmark.pipeline.recordings import add_recording, prepare_recording
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.gallery import replace_speaker_models
from earmark.schemas.recognition import Answer
from earmark.state.app_state import AppState
from earmark.training.clips import decode_clips, get_network_digest
from earmark.training.features import StaleJobError, read_recordings
from earmark_core.arrays import Arrays
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.score_normalization import COHORT_SIZE
from earmark_core.decision.speaker_change import get_embedder
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.diarization.multi_speaker_detection import (
    MIN_RELIABLE_SECONDS,
    SUSPECTED_THRESHOLD,
    compute_multi_speaker_score,
)
from earmark_core.features.utterance import RATE_HZ, Utterance

log = logging.getLogger(__name__)

RATE_DIVISOR = 10  # of the group's `false_match_rate`
MAX_UPDATE_RATE = 0.001
MAX_UPDATES = 3  # per speaker
MAX_UPDATE_SECONDS = 10.0  # net speech
MAX_UPDATE_AUDIO_SECONDS = 60.0  # including pauses
REPLACEMENT_INTERVAL = timedelta(hours=24)  # once a speaker has `MAX_UPDATES`; it bounds the cost of retraining
MAX_ORIGINAL_CLIPS = 8


@dataclass(frozen=True)
class VerifiedSpeech:
    """The speech on which a claim was decided, with the arguments of its replay check."""

    group: Group
    speaker_id: Id
    utterance: Utterance
    call_id: bytes | None


def update_voiceprint(
    state: AppState, principal: Principal, speech: VerifiedSpeech, result: Answer, reference: str | None
) -> None:
    """Store the start of `speech` as a recording if the call qualifies. `result` is the call's final result.

    A failure is logged and not raised, because the verification itself succeeded.
    """
    if not (speech.group.settings.get("update_voiceprints") and _is_clean_match(result)):
        return
    try:
        with state.database.read() as session:
            recordings = _load_updatable_recordings(session, speech.speaker_id)
        excerpt = speech.utterance.truncate_speech(MAX_UPDATE_SECONDS)
        if recordings and _is_confident_match(state, speech, excerpt, result.speaker, recordings):
            _store_update(state, principal, speech, excerpt, reference, recordings)
    except (ApiError, StaleJobError, *DATABASE_OUTAGE_ERRORS) as error:
        log.warning("A voiceprint update was skipped after %s.", type(error).__name__)


def _is_clean_match(result: Answer) -> bool:
    return (
        result.decision == "match"
        and result.replay is False
        and not result.several_voices
        and not result.quality.problems
        and all(entry.status == "clear" for entry in result.watchlists)
    )


def _load_updatable_recordings(session: Session, speaker_id: Id) -> Sequence[Recording]:
    """Return the speaker's usable recordings, oldest first, or none if the speaker cannot take an update now."""
    speaker = session.scalar(select(Speaker).filter_by(id=speaker_id).where(build_unexpired_filter()))
    statement = select(Recording).where(Recording.speaker_id == speaker_id, ~Recording.held)
    recordings = session.scalars(statement.order_by(Recording.created_at)).all()
    updates = list(filter(is_update, recordings))
    is_full = len(updates) >= MAX_UPDATES and updates[-1].created_at > get_utc_now() - REPLACEMENT_INTERVAL
    return recordings if speaker and has_consent(speaker) and not is_full else []


def _is_confident_match(
    state: AppState, speech: VerifiedSpeech, excerpt: Utterance, name: str | None, recordings: Sequence[Recording]
) -> bool:
    # With less speech, a second voice could not be detected.
    if excerpt.seconds < MIN_RELIABLE_SECONDS or len(excerpt.samples) > MAX_UPDATE_AUDIO_SECONDS * RATE_HZ:
        return False
    group, snapshot = get_current_snapshot(state, speech.group.name)
    if not name or snapshot.speakers.get(speech.speaker_id) != name:
        return False
    recognizer, speaker_index = snapshot.embedding_recognizer, snapshot.speaker_indices[name]
    rate = min(group.settings["false_match_rate"] / RATE_DIVISOR, MAX_UPDATE_RATE)
    utterances = dict.fromkeys([speech.utterance, excerpt])
    if any(recognizer.decide_identity(utterance, rate, speaker_index).decision != "match" for utterance in utterances):
        return False
    if any(map(is_update, recordings)):
        original_ids = [recording.id for recording in recordings if not is_update(recording)]
        originals = read_recordings(state, subsample_evenly(original_ids, MAX_ORIGINAL_CLIPS))
        clips = decode_clips(originals, passphrase=False)
        original_recognizer = _build_original_recognizer(recognizer, speaker_index, clips)
        if original_recognizer.decide_identity(excerpt, rate, 0).decision != "match":
            return False
    return compute_multi_speaker_score(excerpt, get_embedder(recognizer)) < SUSPECTED_THRESHOLD


def _build_original_recognizer(
    recognizer: Recognizer, speaker_index: int, clips: Mapping[Utterance, Arrays]
) -> Recognizer:
    """Return `recognizer` on a model of `clips` at index 0, followed by a cohort of the other speakers.

    `clips` maps each clip to its stored embeddings by network digest.
    """
    (subsystem,) = recognizer.subsystems
    extractor = subsystem.config.extractor
    digest = get_network_digest(extractor)
    embeddings = [
        stored[digest] if digest in stored else extractor(clip)
        for clip, stored in subsample_evenly(list(clips.items()), MAX_ORIGINAL_CLIPS)
    ]
    original_model = subsystem.config.classifier.fit_speaker(
        subsystem.model.background_model,
        EnrollmentFeatures(embeddings, [[] for _ in embeddings]),
        np.random.default_rng(0),
    )
    cohort = [model for index, model in enumerate(subsystem.model.speakers[:COHORT_SIZE]) if index != speaker_index]
    subsystems = [replace_speaker_models(subsystem, [original_model, *cohort])]
    return replace(recognizer, subsystems=subsystems, shared_calibration=recognizer.calibration)


def _store_update(
    state: AppState,
    principal: Principal,
    speech: VerifiedSpeech,
    excerpt: Utterance,
    reference: str | None,
    compared_recordings: Sequence[Recording],
) -> None:
    """Add the recording and delete the oldest update beyond `MAX_UPDATES`, unless the speaker changed meanwhile."""
    prepared = prepare_recording(Waveform(excerpt.samples, RATE_HZ, excerpt.defects.clipped_fraction), reference)
    speaker_id, digest = speech.speaker_id, prepared.compute_digest(state, speech.speaker_id)
    with state.database.write() as session:
        group = session.get(Group, speech.group.id, with_for_update=True)
        recordings = _load_updatable_recordings(session, speaker_id)
        if (
            not (group and group.settings.get("update_voiceprints"))
            or {stored.id for stored in recordings} != {compared.id for compared in compared_recordings}
            or session.scalar(select(Recording.id).filter_by(speaker_id=speaker_id, digest=digest))
        ):
            return
        speaker, updates = session.get_one(Speaker, speaker_id), list(filter(is_update, recordings))
        speaker.revision = group.increment_revision()
        for replaced_update in updates[: max(0, len(updates) + 1 - MAX_UPDATES)]:
            session.delete(replaced_update)
        recording = add_recording(
            state, session, speaker_id, prepared, call_id=speech.call_id, held=False, flags=[UPDATE_FLAG]
        )
        detail = str(recording.id)
        add_audit_event(
            state,
            session,
            principal,
            "update_voiceprint",
            group.name,
            speaker.name,
            speaker_id=speaker_id,
            detail=detail,
        )
