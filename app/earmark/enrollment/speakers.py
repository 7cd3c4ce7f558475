"""Retrieval, confirmation and erasure of a speaker's stored data."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import require_group, require_speaker
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.db.tables.training import ModelVersion, SpeakerModel
from earmark.engines.methods import canonicalize_method_name
from earmark.enrollment.quality_checks import compute_speech_deficit_seconds
from earmark.enrollment.recording_states import describe_recordings
from earmark.groups.consent import apply_consent_terms, enforce_consent, has_consent
from earmark.groups.min_speech import apply_min_speech, is_accepted, is_pending
from earmark.groups.recording_flags import IDENTITY_FLAGS, is_update
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import RecordingState, SpeakerState, SpeakerSummary, Terms
from earmark.state.app_state import AppState
from earmark.training.deferred_models import fit_deferred_models
from earmark.training.erasure import register_erasure, remove_speakers
from earmark.training.storage import decrypt_arrays


def load_recordings_by_speaker(session: Session, speakers: Sequence[Speaker]) -> list[tuple[Speaker, list[Recording]]]:
    recordings_by_speaker_id: dict[Id, list[Recording]] = {speaker.id: [] for speaker in speakers}
    statement = select(Recording).where(Recording.speaker_id.in_(recordings_by_speaker_id))
    for recording in session.scalars(statement.order_by(Recording.created_at)):
        recordings_by_speaker_id[recording.speaker_id].append(recording)
    return [(speaker, recordings_by_speaker_id[speaker.id]) for speaker in speakers]


def load_speaker_recordings(session: Session, speaker: Speaker) -> list[Recording]:
    return load_recordings_by_speaker(session, [speaker])[0][1]


def build_speaker_summary(group: Group, speaker: Speaker, recordings: Iterable[Recording]) -> SpeakerSummary:
    accepted = list(filter(is_accepted, recordings))
    accepted_seconds = sum(recording.speech_seconds for recording in accepted)
    speech_seconds = sum(recording.speech_seconds for recording in accepted if not recording.held)
    settings = GroupSettings(**group.settings)
    deficit_seconds = compute_speech_deficit_seconds(accepted_seconds, len(accepted), settings)
    if not speech_seconds:
        deficit_seconds = max(deficit_seconds, round(settings.min_speech_seconds - accepted_seconds, 2))
    return SpeakerSummary(
        speaker=speaker.name,
        speech_seconds=round(speech_seconds, 2),
        more_speech_seconds=deficit_seconds,
        consent=speaker.consent,
        consented_at=speaker.consented_at,
        expires_at=speaker.expires_at,
    )


def describe_speaker(
    state: AppState, group_name: str, name: str, *, show_uploader: bool = False, fit_models: bool = True
) -> SpeakerState:
    """With `fit_models`, first fit the speaker's deferred models, so that `subspace_weights` is complete."""
    with state.database.read() as session:
        group = require_group(session, group_name)
        speaker = require_speaker(session, group_name, name)
        recordings = load_speaker_recordings(session, speaker)
        recording_states = describe_recordings(state, session, recordings, show_uploader=show_uploader)
        model_rows = session.scalars(select(SpeakerModel).filter_by(speaker_id=speaker.id, version_id=group.version_id))
        speaker_models = {row.method: decrypt_arrays(state.cipher, row.arrays, speaker.id) for row in model_rows}
        version = session.get(ModelVersion, group.version_id) if speaker_models and fit_models else None
    if version and version.has_deferred_models and version.recipe["methods"].keys() - speaker_models.keys():
        speaker_models |= fit_deferred_models(state, version.id, [speaker.id]).get(speaker.id, {})
    configured_names = {
        canonicalize_method_name(configured_name): configured_name for configured_name in group.settings["classifiers"]
    }
    return SpeakerState(
        **dict(build_speaker_summary(group, speaker, recordings)),
        recordings=recording_states,
        trained=bool(speaker_models) and group.trained_revision >= speaker.revision,
        subspace_weights={
            configured_names.get(subsystem_name, subsystem_name): speaker_model["subspace_weights"].tolist()
            for subsystem_name, speaker_model in speaker_models.items()
            if subsystem_name.startswith("advqsi:")
        },
        failed_verifications=speaker.failed_verifications,
        throttled_until=speaker.throttled_until,
        created_at=speaker.created_at,
    )


def change_terms(state: AppState, principal: Principal, group_name: str, name: str, terms: Terms) -> None:
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        speaker = require_speaker(session, group_name, name)
        if changed_terms := ", ".join(apply_consent_terms(principal, group, speaker, terms)):
            if "consent" in terms.model_fields_set:
                enforce_consent(group, speaker)
            add_audit_event(
                state, session, principal, "change_terms", group_name, name, speaker_id=speaker.id, detail=changed_terms
            )
        erased_updates = erase_unconsented_updates(state, session, principal, group, speaker)
    if erased_updates:
        state.database.checkpoint_wal()


def erase_unconsented_updates(
    state: AppState, session: Session, principal: Principal, group: Group, speaker: Speaker
) -> list[Recording]:
    """If `speaker` has no consent, erase and return their voiceprint updates. See `erase_recordings`."""
    updates = [] if has_consent(speaker) else list(filter(is_update, load_speaker_recordings(session, speaker)))
    erase_recordings(state, session, principal, group, speaker, updates)
    return updates


def confirm_recording(
    state: AppState, principal: Principal, group_name: str, name: str, recording_id: Id
) -> RecordingState:
    """Release a held recording, and move its identity flags to `confirmed_flags`."""
    with state.database.write() as session:
        group, speaker, recording = _lock_recording(session, group_name, name, recording_id)
        was_held = recording.held
        if confirmed_flags := [flag for flag in recording.flags if flag in IDENTITY_FLAGS]:
            recording.flags = [flag for flag in recording.flags if flag not in IDENTITY_FLAGS]
            recording.confirmed_flags = list[str](confirmed_flags)
        if was_held:
            recordings = load_speaker_recordings(session, speaker)
            has_voiceprint = any(not other.held for other in recordings)
            if not is_pending(recording):
                recording.held = False
            apply_min_speech(group, recordings, keep_usable=has_voiceprint)
            if not recording.held:
                speaker.revision = group.increment_revision()
        if was_held or confirmed_flags:
            add_audit_event(
                state,
                session,
                principal,
                "confirm_recording",
                group_name,
                name,
                speaker_id=speaker.id,
                detail=str(recording_id),
            )
        return describe_recordings(state, session, [recording], show_uploader=True)[0]


def erase_recording(state: AppState, principal: Principal, group_name: str, name: str, recording_id: Id) -> None:
    """Erase a recording and the speaker models derived from it. The speaker cannot match until retrained."""
    with state.database.write() as session:
        group, speaker, recording = _lock_recording(session, group_name, name, recording_id)
        recordings = [recording]
        if not recording.held and not is_update(recording):  # the updates were admitted by comparison with it
            recordings += filter(is_update, load_speaker_recordings(session, speaker))
        erase_recordings(state, session, principal, group, speaker, recordings)
    state.database.checkpoint_wal()


def erase_recordings(
    state: AppState,
    session: Session,
    principal: Principal,
    group: Group,
    speaker: Speaker,
    recordings: Sequence[Recording],
) -> None:
    """Remove `recordings` and audit each erasure. `group` must be locked. Call `checkpoint_wal` after the commit."""
    for recording in recordings:
        remove_recording(session, group, speaker, recording)
        add_audit_event(
            state,
            session,
            principal,
            "erase_recording",
            group.name,
            speaker.name,
            speaker_id=speaker.id,
            detail=str(recording.id),
        )


def remove_recording(session: Session, group: Group, speaker: Speaker, recording: Recording) -> None:
    """Delete `recording` and the speaker models derived from it. `group` must be locked."""
    session.delete(recording)
    if not recording.held:
        if not is_update(recording):
            originals = [other for other in load_speaker_recordings(session, speaker) if not is_update(other)]
            apply_min_speech(group, originals, keep_usable=False)
        session.execute(delete(SpeakerModel).where(SpeakerModel.speaker_id == speaker.id))
        speaker.revision = speaker.erased_revision = register_erasure(
            session, group, [speaker.id], recording.created_at
        )


def erase_speaker(state: AppState, principal: Principal, group_name: str, name: str) -> None:
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        speaker = require_speaker(session, group_name, name)
        remove_speakers(session, group, [speaker.id])
        add_audit_event(state, session, principal, "erase_speaker", group_name, name)
    state.database.checkpoint_wal()


def _lock_recording(session: Session, group_name: str, name: str, recording_id: Id) -> tuple[Group, Speaker, Recording]:
    group = require_group(session, group_name, lock=True)
    speaker = require_speaker(session, group_name, name)
    return group, speaker, require_recording(session, speaker, recording_id)


def require_recording(session: Session, speaker: Speaker, recording_id: Id) -> Recording:
    if recording := session.scalar(select(Recording).filter_by(id=recording_id, speaker_id=speaker.id)):
        return recording
    raise ApiError(ErrorCode.RECORDING_NOT_FOUND, f"{speaker.name!r} has no recording {recording_id}.")
