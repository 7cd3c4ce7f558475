"""Enrollment of a speaker. An upload's recordings are stored atomically."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from itertools import cycle

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event, compute_subject_digest
from earmark.access.principals import Principal
from earmark.audio.waveform import Waveform, require_speech
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.claims import link_claims_to_speaker
from earmark.db.queries import build_unexpired_filter, find_group, find_speaker
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.diarization.agents import mute_agent_speech
from earmark.diarization.multi_speaker import check_single_speaker
from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import build_training_config
from earmark.enrollment.quality_checks import QualityResult, check_enrollment_quality
from earmark.enrollment.recording_states import describe_recordings
from earmark.enrollment.screening import ScreeningResult, screen_recordings
from earmark.enrollment.speakers import (
    build_speaker_summary,
    erase_recordings,
    erase_unconsented_updates,
    load_speaker_recordings,
)
from earmark.groups.consent import apply_consent_terms, enforce_consent
from earmark.groups.min_speech import apply_min_speech, is_accepted, is_pending
from earmark.groups.service import lock_or_create_group
from earmark.pipeline.recordings import PreparedRecording, add_recording, prepare_recording
from earmark.recognition.comparison import get_default_subsystem_config
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Enrolled, EnrolledRecording, EnrollQuery, Flag
from earmark.state.app_state import AppState
from earmark.training.erasure import remove_expired_speakers
from earmark.training.features import StaleJobError, get_training_recording_ids
from earmark.training.opt_outs import raise_if_opted_out
from earmark.training.storage import encrypt_arrays

MAX_RECORDINGS = 1000
MAX_HELD_RECORDINGS = 10  # each held recording may be an impostor attempt
MAX_PASSPHRASE_SECONDS = 10


def enroll_speaker(
    state: AppState,
    principal: Principal,
    group_name: str,
    name: str,
    waveforms: Sequence[Waveform],
    options: EnrollQuery,
    *,
    voice_flags: Sequence[Sequence[Flag]] | None = None,
    replaced_ids: Collection[Id] = (),
    dry_run: bool = False,
) -> Enrolled:
    """Check and store `waveforms`. With `dry_run`, return the same response and store nothing.

    `voice_flags` has each waveform's flags if the voices were already separated and compared. It replaces the checks
    for a second speaker and for outliers. The recordings in `replaced_ids` are erased if they are still held.
    """
    if options.leave_out:
        principal.require_any_scope(("enrol", "identify"), options.resolve_agent(group_name)[0])
    if options.single_speaker:
        principal.require_scope("admin", group_name)
    references = options.reference
    validate_reference_count(references, len(waveforms))
    if leave_out := options.leave_out:
        waveforms = [mute_agent_speech(state, group_name, waveform, leave_out, principal) for waveform in waveforms]
    for waveform in waveforms:
        require_speech(waveform)
    multi_speaker_flags = [False] * len(waveforms)
    if voice_flags is None and not options.single_speaker:
        _, subsystem_config = get_default_subsystem_config(state)
        multi_speaker_flags = check_single_speaker(
            waveforms, subsystem_config.extractor, is_agent_muted=bool(leave_out)
        )
    uploads = [
        prepare_recording(waveform, reference) for waveform, reference in zip(waveforms, cycle(references or [None]))
    ]
    # Copies of one file count once, so that they cannot outvote the other files.
    waveforms_by_hash = {upload.content_hash: upload.waveform for upload in uploads}
    detected_flags: list[list[Flag]] = [["may_have_several_voices"] if is_set else [] for is_set in multi_speaker_flags]
    added_flags = voice_flags or detected_flags
    added_flags_by_hash = {upload.content_hash: flags for upload, flags in zip(uploads, added_flags, strict=True)}
    max_speech_seconds = max(waveform.get_utterance().seconds for waveform in waveforms)
    while True:
        # The quality checks are too slow to run under the group's lock, so they repeat if the speaker changes.
        with contextlib.suppress(StaleJobError):
            settings, enrolled_recording_ids = _read_enrollment_state(state, group_name, name)
            if settings.mode == "passphrase" and max_speech_seconds > MAX_PASSPHRASE_SECONDS:
                detail = (
                    f"A recording has {max_speech_seconds:.2f} s of speech. Each must be one repetition of the "
                    f"passphrase, of at most {MAX_PASSPHRASE_SECONDS} s."
                )
                raise ApiError(ErrorCode.PASSPHRASE_TOO_LONG, detail)
            quality_results = check_enrollment_quality(
                state, group_name, settings, name, enrolled_recording_ids, list(waveforms_by_hash.values())
            )
            results_by_hash = dict(zip(waveforms_by_hash, quality_results, strict=True))
            for content_hash, result in results_by_hash.items():
                if voice_flags and "unlike_rest_of_upload" in result.flags:
                    result.flags.remove("unlike_rest_of_upload")
                result.flags.extend(added_flags_by_hash[content_hash])
            utterances = [waveform.get_utterance() for waveform in waveforms_by_hash.values()]
            screening_results = screen_recordings(state, group_name, settings, name, utterances)
            screening_by_hash = dict(zip(waveforms_by_hash, screening_results, strict=True))
            checked_uploads = [
                (upload, results_by_hash[upload.content_hash], screening_by_hash[upload.content_hash])
                for upload in uploads
            ]
            return _store_recordings(
                state,
                principal,
                group_name,
                name,
                checked_uploads,
                options,
                enrolled_recording_ids,
                replaced_ids=replaced_ids,
                dry_run=dry_run,
            )


def _store_recordings(
    state: AppState,
    principal: Principal,
    group_name: str,
    name: str,
    uploads: Iterable[tuple[PreparedRecording, QualityResult, ScreeningResult]],
    options: EnrollQuery,
    reference_recording_ids: Sequence[Id],
    *,
    replaced_ids: Collection[Id],
    dry_run: bool,
) -> Enrolled:
    """Store the recordings in one transaction.

    `reference_recording_ids` are the recordings that the quality checks compared the upload with. Raise
    `StaleJobError` if none of them is still usable, or if there were none and the speaker now has some.
    """
    with state.database.write() as session:
        group = lock_or_create_group(session, group_name)
        raise_if_opted_out(state, session, group_name, name)
        existing_speaker = find_speaker(session, group_name, name)
        speaker = existing_speaker or _add_speaker(state, session, group, name)
        changed_terms = apply_consent_terms(principal, group, speaker, options, is_new=not existing_speaker)
        enforce_consent(group, speaker)
        if replaced_ids:
            recordings = load_speaker_recordings(session, speaker)
            replaced = [recording for recording in recordings if recording.id in replaced_ids and recording.held]
            erase_recordings(state, session, principal, group, speaker, replaced)
        recordings_by_digest = {recording.digest: recording for recording in load_speaker_recordings(session, speaker)}
        usable_ids = {recording.id for recording in recordings_by_digest.values() if is_accepted(recording)}
        had_voiceprint = any(not recording.held for recording in recordings_by_digest.values())
        if (usable_ids or reference_recording_ids) and usable_ids.isdisjoint(reference_recording_ids):
            raise StaleJobError
        held_count = len(recordings_by_digest) - len(usable_ids)
        for update in (erased_updates := erase_unconsented_updates(state, session, principal, group, speaker)):
            del recordings_by_digest[update.digest]
        stored_recordings = []
        for upload, quality_result, screening_result in uploads:
            digest = upload.compute_digest(state, speaker.id)
            is_duplicate = digest in recordings_by_digest
            if not is_duplicate:
                if held_count >= MAX_HELD_RECORDINGS and not principal.is_admin:
                    detail = (
                        f"{name!r} has {MAX_HELD_RECORDINGS} or more held recordings. "
                        "An admin must confirm or erase them first."
                    )
                    raise ApiError(ErrorCode.TOO_MANY_HELD, detail)
                # No usable recording remains to verify the upload against.
                if existing_speaker and not usable_ids and not principal.is_admin:
                    quality_result.flags.append("unlike_speaker")
                recordings_by_digest[digest] = _add_recording(
                    state, session, principal, speaker, upload, quality_result, screening_result
                )
            stored_recordings.append((recordings_by_digest[digest], is_duplicate))
        has_released = apply_min_speech(group, recordings_by_digest.values(), keep_usable=had_voiceprint)
        responses = [
            _build_recording_response(state, session, principal, recording, is_duplicate=is_duplicate)
            for recording, is_duplicate in stored_recordings
        ]
        if len(recordings_by_digest) > MAX_RECORDINGS:
            detail = f"{name!r} would have {len(recordings_by_digest)} recordings; the limit is {MAX_RECORDINGS}."
            raise ApiError(ErrorCode.TOO_MANY_RECORDINGS, detail)
        added_count = sum(not response.duplicate for response in responses)
        if added_count or changed_terms:
            detail = ", ".join([f"new recordings: {added_count}", *changed_terms])
            add_audit_event(state, session, principal, "enrol", group_name, name, speaker_id=speaker.id, detail=detail)
        if options.single_speaker and added_count:
            detail = ", ".join(str(response.id) for response in responses if not response.duplicate)
            add_audit_event(
                state,
                session,
                principal,
                "assert_single_speaker",
                group_name,
                name,
                speaker_id=speaker.id,
                detail=detail,
            )
        if has_released or any(not response.duplicate and not response.held for response in responses):
            speaker.revision = group.increment_revision()
        has_usable_recording = any(not recording.held for recording in recordings_by_digest.values())
        enrolled = Enrolled(
            **dict(build_speaker_summary(group, speaker, recordings_by_digest.values())),
            recordings=responses,
            revision=speaker.revision,
            trained=has_usable_recording and group.trained_revision >= speaker.revision,
        )
        if dry_run:
            session.rollback()
    if erased_updates:
        state.database.checkpoint_wal()
    return enrolled


def validate_reference_count(references: Sequence[str], file_count: int) -> None:
    if len(references) not in (0, 1, file_count):
        detail = f"Got {len(references)} `reference` values; give one, or one for each of the {file_count} files."
        raise ApiError(ErrorCode.INVALID_REQUEST, detail)


def _read_enrollment_state(state: AppState, group_name: str, name: str) -> tuple[GroupSettings, tuple[Id, ...]]:
    """Return the group's settings and the speaker's training or pending recordings. Neither has to exist."""
    with state.database.read() as session:
        raise_if_opted_out(state, session, group_name, name)
        group, speaker = find_group(session, group_name), find_speaker(session, group_name, name)
        recordings = load_speaker_recordings(session, speaker) if speaker else []
    settings = GroupSettings(**group.settings) if group else GroupSettings()
    recording_ids = get_training_recording_ids(state, speaker.id) if speaker else ()
    return settings, recording_ids or tuple(recording.id for recording in recordings if is_pending(recording))


def _add_speaker(state: AppState, session: Session, group: Group, name: str) -> Speaker:
    remove_expired_speakers(state, session, group)  # an expired speaker may still have this name
    group.n_speakers += 1
    training_config = build_training_config(GroupSettings(**group.settings), read_current_digests(session))
    training_config.check_speaker_limit(group.n_speakers)
    speaker = Speaker(group_id=group.id, name=name, revision=0)
    session.add(speaker)
    session.flush()
    link_claims_to_speaker(session, compute_subject_digest(state.cipher, group.name, name), speaker.id)
    return speaker


def _add_recording(
    state: AppState,
    session: Session,
    principal: Principal,
    speaker: Speaker,
    upload: PreparedRecording,
    quality_result: QualityResult,
    screening_result: ScreeningResult,
) -> Recording:
    flags = quality_result.flags + screening_result.flags
    if screening_result.is_duplicate and "sounds_like_another_speaker" not in flags:
        flags.append("sounds_like_another_speaker")
    similar_speaker_id = quality_result.similar_speaker_id or screening_result.duplicate_speaker_id
    return add_recording(
        state,
        session,
        speaker.id,
        upload,
        held=quality_result.is_held or screening_result.is_held,
        flags=flags,
        uploader_id=principal.key_id,
        uploader_name=None if principal.key_id else principal.name,
        embeddings=encrypt_arrays(state.cipher, quality_result.embeddings, speaker.id),
        # None if the similar speaker was erased after the quality checks.
        sounds_like_id=session.scalar(select(Speaker.id).where(Speaker.id == similar_speaker_id)),
    )


def _build_recording_response(
    state: AppState, session: Session, principal: Principal, recording: Recording, *, is_duplicate: bool
) -> EnrolledRecording:
    similar_speaker_query = select(Speaker.name).where(Speaker.id == recording.sounds_like_id, build_unexpired_filter())
    sounds_like = session.scalar(similar_speaker_query) if principal.can_view_scores else None
    # A live call forwards this response to its peer, which may be the caller's device.
    (recording_state,) = describe_recordings(state, session, [recording], show_uploader=False)
    return EnrolledRecording(**dict(recording_state), duplicate=is_duplicate, sounds_like=sounds_like)
