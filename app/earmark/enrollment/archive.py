"""Enrollment from mono recordings of whole calls, which also have prompts, hold music and agents."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Annotated, Literal

import numpy as np
from fastapi import File, UploadFile
from scipy import ndimage
from sqlalchemy import select

from earmark.access.principals import Principal
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_group, find_speaker
from earmark.db.tables.speakers import Recording
from earmark.enrollment.call_voices import CallVoice, Segment, SeparatedCall, build_voice, separate_calls
from earmark.enrollment.enroll import enroll_speaker, validate_reference_count
from earmark.enrollment.shared_voice import (
    ENROLLMENT_INDEX,
    MIN_LINK_SIMILARITIES,
    MIN_VOICE_SECONDS,
    is_prompt_voice,
    link_voices,
    select_customer,
    select_segments,
)
from earmark.enrollment.speakers import change_terms
from earmark.fraud.replay import repeats_recordings
from earmark.groups.min_speech import is_accepted
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.comparison import get_default_subsystem_config
from earmark.recognition.selection import get_text_independent_recognizer
from earmark.schemas.speakers import ArchivedCall, ArchiveEnrollment, ArchiveQuery, EnrollQuery, Flag, Terms
from earmark.state.app_state import AppState
from earmark.training.clips import decode_clips
from earmark.training.features import StaleJobError, get_training_recording_ids, read_recordings
from earmark.training.opt_outs import raise_if_opted_out
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.diarization.multi_speaker_detection import SUSPECTED_THRESHOLD, compute_multi_speaker_score
from earmark_core.diarization.speech_detection import detect_conversation_speech
from earmark_core.features.utterance import VAD_FRAMES_PER_SECOND, FeatureExtractor

MAX_CALLS = 10
MAX_CALL_SPEECH_SECONDS = 30.0  # taken from one call
MAX_ENROLLED_CLIPS = 6
# Leaving out a customer is reported and can be corrected, whereas enrolling an agent is not, so the rate is lenient.
AGENT_FALSE_MATCH_RATE = 0.03
PADDING_VAD_FRAMES = 30  # of the pauses around a turn, from which the noise floor is estimated
GUARD_VAD_FRAMES = 10  # around other speech

ArchiveUploads = Annotated[
    list[UploadFile], File(min_length=1, max_length=MAX_CALLS, description="Calls that are filed under the speaker")
]


@dataclass(frozen=True)
class _Extract:
    """The speech that is taken from one call."""

    waveform: Waveform
    turns: list[list[float]]
    flags: list[Flag]


def enroll_from_archive(
    state: AppState,
    principal: Principal,
    group_name: str,
    name: str,
    waveforms: Sequence[Waveform],
    options: ArchiveQuery,
) -> ArchiveEnrollment:
    validate_reference_count(options.reference, len(waveforms))
    agent_recognizer = _load_agent_recognizer(state, principal, group_name, options.agents)
    speaker_id = _find_speaker_id(state, group_name, name)
    network_name, subsystem_config = get_default_subsystem_config(state)
    embed = subsystem_config.extractor
    calls = separate_calls([detect_conversation_speech(waveform.to_telephone_rate()) for waveform in waveforms], embed)
    enrolled_voice = _load_enrolled_voice(state, speaker_id, embed) if speaker_id else None
    attributions = attribute_speech(calls, enrolled_voice, agent_recognizer, MIN_LINK_SIMILARITIES[network_name])

    reports, extracts = [], {}
    replaced_ids: list[Id] = []
    for index, (waveform, call, attribution) in enumerate(zip(waveforms, calls, attributions, strict=True)):
        status: Literal["duplicate", "no_customer_speech"] = "duplicate" if call.is_duplicate else "no_customer_speech"
        if extract := _extract_speech(waveform, call, attribution, embed):
            repeated_ids = _find_replaced_recordings(state, speaker_id, extract) if speaker_id else []
            if repeated_ids is None:
                status = "duplicate"
            else:
                extracts[index] = extract
                replaced_ids += repeated_ids
        reports.append(
            ArchivedCall(
                status=status,
                recording=None,
                turns=extract.turns if extract else [],
                prompt_seconds=call.prompt_seconds,
                agent_seconds=round(attribution.agent_seconds, 2),
            )
        )
    terms = options.model_dump(mode="json", include=set(Terms.model_fields) & options.model_fields_set)
    if not extracts:
        if speaker_id and terms and not options.dry_run:
            change_terms(state, principal, group_name, name, Terms(**terms))
        return ArchiveEnrollment(speaker=name, calls=reports, enrolled=None)

    references = [
        reference for index, reference in zip(range(len(calls)), cycle(options.reference)) if index in extracts
    ]
    enrolled = enroll_speaker(
        state,
        principal,
        group_name,
        name,
        [extract.waveform for extract in extracts.values()],
        EnrollQuery(**terms, reference=references),
        voice_flags=[extract.flags for extract in extracts.values()],
        replaced_ids=replaced_ids,
        dry_run=options.dry_run,
    )
    if replaced_ids:
        state.database.checkpoint_wal()
    for index, recording in zip(extracts, enrolled.recordings, strict=True):
        reports[index].recording = recording
        reports[index].status = "duplicate" if recording.duplicate else "held" if recording.held else "enrolled"
    return ArchiveEnrollment(speaker=name, calls=reports, enrolled=enrolled)


@dataclass(frozen=True)
class Attribution:
    """The customer's segments in one call or, unless `is_confirmed`, those of its most likely caller."""

    segments: Sequence[Segment]
    is_confirmed: bool
    agent_seconds: float


def attribute_speech(
    calls: Sequence[SeparatedCall],
    enrolled_voice: CallVoice | None,
    agent_recognizer: Recognizer | None,
    min_similarity: float,
) -> list[Attribution]:
    """Link the voices across `calls`, leave out prompts and agents, and select each call's speech."""

    def is_agent(voice: CallVoice) -> bool:
        return agent_recognizer is not None and _is_agent(agent_recognizer, voice)

    # Agents are tested in each call, so that they cannot draw a similar customer into their cluster; after linking,
    # with more speech; and in each selected segment, because diarization may have merged one with the customer.
    members = [(index, voice) for index, call in enumerate(calls) for voice in call.voices]
    agents = [member for member in members if is_agent(member[1])]
    members = [member for member in members if member not in agents]
    if enrolled_voice:
        members.append((ENROLLMENT_INDEX, enrolled_voice))
    candidates = []
    for linked in link_voices(members, min_similarity):
        is_enrolled_voice = ENROLLMENT_INDEX in linked.call_indices
        if not is_enrolled_voice and is_agent(linked.pooled_voice):
            agents += linked.members
        elif is_enrolled_voice or not is_prompt_voice(linked.pooled_voice, calls, min_similarity):
            candidates.append(linked)
    customer = select_customer(candidates, is_enrolled=enrolled_voice is not None)

    attributions = []
    for index, call in enumerate(calls):
        agent_seconds = sum(voice.seconds for call_index, voice in agents if call_index == index)
        if customer and index in customer.call_indices:
            segments = select_segments(customer, index, call, min_similarity)
            segments = [segment for segment in segments if not is_agent(CallVoice([segment]))]
            attributions.append(Attribution(segments, True, agent_seconds))
        else:
            voices = [voice for candidate in candidates for voice in candidate.get_call_voices(index)]
            longest_voice = max(voices, key=lambda voice: voice.seconds, default=CallVoice([]))
            attributions.append(Attribution(longest_voice.segments, False, agent_seconds))
    return attributions


def _is_agent(recognizer: Recognizer, voice: CallVoice) -> bool:
    recognition = recognizer.decide_identity(voice.join_segments(), AGENT_FALSE_MATCH_RATE)
    return recognition.is_in_gallery


def _load_agent_recognizer(
    state: AppState, principal: Principal, group_name: str, agents: str | None
) -> Recognizer | None:
    if agents is None:
        return None
    if agents == group_name:
        raise ApiError(ErrorCode.INVALID_REQUEST, f"`agents` must not be the customer's own group, {group_name!r}.")
    principal.require_scope("admin", agents)
    return get_text_independent_recognizer(get_current_snapshot(state, agents)[1])[1]


def _find_speaker_id(state: AppState, group_name: str, name: str) -> Id | None:
    """Return the speaker's ID if they exist. Raise, before any audio is analyzed, if they cannot be enrolled."""
    with state.database.read() as session:
        raise_if_opted_out(state, session, group_name, name)
        group, speaker = find_group(session, group_name), find_speaker(session, group_name, name)
    if group and group.settings["mode"] == "passphrase":
        raise ApiError(ErrorCode.INVALID_REQUEST, "Enrollment from an archive requires the `mode` free-speech.")
    return speaker.id if speaker else None


def _find_replaced_recordings(state: AppState, speaker_id: Id, extract: _Extract) -> list[Id] | None:
    """Return the held recordings whose voice `extract` confirms, or None if it duplicates another recording.

    Diarization depends on the other calls, so a call that is sent again is recognized by fingerprint, not by hash.
    """

    def is_repeated(recording_ids: Sequence[Id]) -> bool:
        return repeats_recordings(state, speaker_id, extract.waveform.get_utterance(), recording_ids)

    with state.database.read() as session:
        recordings = session.scalars(select(Recording).filter_by(speaker_id=speaker_id)).all()
    is_confirmed = "unconfirmed_voice" not in extract.flags
    replaceable_ids = [
        recording.id
        for recording in recordings
        if is_confirmed and not is_accepted(recording) and "unconfirmed_voice" in recording.flags
    ]
    if is_repeated([recording.id for recording in recordings if recording.id not in replaceable_ids]):
        return None
    return [recording_id for recording_id in replaceable_ids if is_repeated([recording_id])]


def _load_enrolled_voice(state: AppState, speaker_id: Id, embed: FeatureExtractor) -> CallVoice | None:
    try:
        clips = list(
            decode_clips(read_recordings(state, get_training_recording_ids(state, speaker_id)), passphrase=False)
        )
    except StaleJobError:  # the speaker has no usable recording
        return None
    voices = [
        build_voice(clip, [np.flatnonzero(clip.is_speech)], embed)
        for clip in subsample_evenly(clips, MAX_ENROLLED_CLIPS)
    ]
    return CallVoice([segment for voice in voices for segment in voice.segments])


def _extract_speech(
    waveform: Waveform, call: SeparatedCall, attribution: Attribution, embed: FeatureExtractor
) -> _Extract | None:
    """Cut the longest segments out of `waveform`, with the pauses around them. Return None for too little speech."""
    is_selected = np.zeros_like(call.utterance.is_speech)
    for segment in sorted(attribution.segments, key=lambda segment: -segment.utterance.seconds):
        if is_selected.sum() < MAX_CALL_SPEECH_SECONDS * VAD_FRAMES_PER_SECOND:
            is_selected[segment.vad_frames] = True
    if not is_selected.any():
        return None
    is_near_other_speech = ndimage.maximum_filter1d(call.utterance.is_speech & ~is_selected, 2 * GUARD_VAD_FRAMES + 1)
    is_kept = is_selected | ndimage.maximum_filter1d(is_selected, 2 * PADDING_VAD_FRAMES + 1) & ~is_near_other_speech
    samples, rate_hz = waveform.samples, waveform.rate_hz
    is_kept_sample = np.repeat(is_kept, rate_hz // VAD_FRAMES_PER_SECOND)[: len(samples)]
    extracted = Waveform(
        samples[: len(is_kept_sample)][is_kept_sample], rate_hz, waveform.clipping, waveform.lost_fraction
    )
    if extracted.get_utterance().seconds < MIN_VOICE_SECONDS / 2:
        return None
    flags: list[Flag] = [] if attribution.is_confirmed else ["unconfirmed_voice"]
    if compute_multi_speaker_score(extracted.get_utterance(), embed) >= SUSPECTED_THRESHOLD:
        flags.append("may_have_several_voices")
    turns = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2) / VAD_FRAMES_PER_SECOND
    return _Extract(extracted, turns.tolist(), flags)
