"""Quality checks on new recordings before they are stored."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from earmark.audio.quality import find_quality_problems
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.engines.methods import NETWORK_NAMES
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.comparison import build_single_speaker_recognizer, get_default_subsystem_config
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Flag
from earmark.state.app_state import AppState
from earmark.training.clips import decode_clips, embed_checked_clips, select_checked_clips
from earmark.training.features import read_recordings
from earmark_core.arrays import Arrays, Frames, l2_normalize
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.outliers import MAX_EMBEDDED_SECONDS, find_outliers
from earmark_core.decision.recognizer import Recognizer
from earmark_core.features.utterance import FeatureExtractor, Utterance

RECOMMENDED_SPEECH_SECONDS = 20.0
RECOMMENDED_REPETITIONS = 4
N_COMPARED_CLIPS = 2  # per recording, in the search for outliers
MIN_MATCH_FRACTION = 0.75
# For `find_outliers`. The built-in network scores speakers of the same sex closer together.
MIN_UPLOAD_SIMILARITIES = {"neural": 0.65, "builtin": 0.68}


@dataclass(frozen=True)
class QualityResult:
    flags: list[Flag]
    similar_speaker_id: Id | None
    is_first_enrollment: bool
    embeddings: Arrays  # of the checked clips, for training

    @property
    def is_held(self) -> bool:
        # An addition is verified against the speaker, which is better evidence than the rest of its upload.
        if self.is_first_enrollment and "unlike_rest_of_upload" in self.flags:
            return True
        return not {"unlike_speaker", "may_have_several_voices", "unconfirmed_voice"}.isdisjoint(self.flags)


def compute_speech_deficit_seconds(speech_seconds: float, n_recordings: int, settings: GroupSettings) -> float:
    """Return the additional speech needed to reach the recommended duration or number of repetitions."""
    if settings.mode == "passphrase" and n_recordings:
        return round(max(0, RECOMMENDED_REPETITIONS - n_recordings) * speech_seconds / n_recordings, 1)
    return round(max(0, RECOMMENDED_SPEECH_SECONDS - speech_seconds), 1)


def check_enrollment_quality(
    state: AppState,
    group_name: str,
    settings: GroupSettings,
    speaker: str,
    enrolled_recording_ids: Sequence[Id],
    waveforms: Sequence[Waveform],
) -> list[QualityResult]:
    """Return one result for each of `waveforms`, which must be distinct.

    They are verified against the speaker's existing recordings, `enrolled_recording_ids`. The default subsystem
    detects outliers, and verifies when the group's models cannot.
    """
    network_name, subsystem_config = get_default_subsystem_config(state)
    snapshot = None
    with contextlib.suppress(ApiError):  # enrollment does not require a trained group
        snapshot = get_current_snapshot(state, group_name)[1]
    false_match_rate = settings.false_match_rate
    passphrase = settings.mode == "passphrase"
    utterances = [waveform.get_utterance() for waveform in waveforms]
    clips_by_recording = [select_checked_clips(utterance, passphrase=passphrase) for utterance in utterances]

    target_verifier: tuple[Recognizer, int] | None = None
    if (
        enrolled_recording_ids
        and snapshot
        and snapshot.training_config.engine in NETWORK_NAMES
        and speaker in snapshot.speaker_indices
    ):
        target_verifier = snapshot.default_recognizer, snapshot.speaker_indices[speaker]
    elif enrolled_recording_ids:
        enrolled_clips = decode_clips(read_recordings(state, enrolled_recording_ids), passphrase=passphrase)
        target_verifier = build_single_speaker_recognizer(subsystem_config, list(enrolled_clips)), 0

    mismatch_flags = [
        target_verifier is not None and not _is_same_speaker(*target_verifier, clips, false_match_rate)
        for clips in clips_by_recording
    ]
    # A mismatched majority flags the whole upload: among an impostor's many files, one could be a false match.
    is_majority_mismatch = sum(mismatch_flags) > len(mismatch_flags) / 2
    outlier_flags = _find_outliers(
        clips_by_recording, subsystem_config.extractor, MIN_UPLOAD_SIMILARITIES[network_name], passphrase=passphrase
    )
    quality_results = []
    for utterance, clips, is_outlier, is_mismatch in zip(
        utterances, clips_by_recording, outlier_flags, mismatch_flags, strict=True
    ):
        similar_speaker_id = _find_similar_speaker(snapshot, speaker, clips, false_match_rate) if snapshot else None
        problems = find_quality_problems(utterance)
        flags: dict[Flag, bool] = {
            "noisy": "noisy" in problems,
            "clipped": "clipped" in problems,
            "suspect_sample_rate": "suspect_sample_rate" in problems,
            "sounds_like_another_speaker": similar_speaker_id is not None,
            "unlike_rest_of_upload": is_outlier,
            "unlike_speaker": is_mismatch or is_majority_mismatch,
        }
        set_flags = [flag for flag, is_set in flags.items() if is_set]
        embeddings = embed_checked_clips(utterance, subsystem_config.extractor, passphrase=passphrase)
        quality_results.append(QualityResult(set_flags, similar_speaker_id, not enrolled_recording_ids, embeddings))
    return quality_results


def _find_outliers(
    clips_by_recording: Sequence[Sequence[Utterance]],
    extractor: FeatureExtractor,
    min_similarity: float,
    *,
    passphrase: bool,
) -> list[bool]:
    """Run `find_outliers` with the mean embedding of each recording's first clips, which needs no further inference."""
    embeddings: dict[Utterance, Frames] = {}
    for clips in clips_by_recording:
        excerpt = join_windows(clips[:N_COMPARED_CLIPS])
        embedding = l2_normalize(excerpt.get_features(extractor).mean(axis=0, keepdims=True))
        embeddings[Utterance.concatenate([excerpt.truncate_speech(MAX_EMBEDDED_SECONDS)])] = embedding
    return find_outliers(list(embeddings), embeddings.__getitem__, min_similarity, text_dependent=passphrase)


def _find_similar_speaker(
    snapshot: ModelSnapshot, speaker: str, clips: Sequence[Utterance], false_match_rate: float
) -> Id | None:
    recognition = snapshot.default_recognizer.run_interim_test(join_windows(clips), false_match_rate)
    if recognition.is_in_gallery:
        accepted_count = 1 if recognition.decision == "match" else 2
        for speaker_index in recognition.candidates[:accepted_count]:
            if snapshot.names[speaker_index] != speaker:
                return snapshot.ids[speaker_index]
    return None


def _is_same_speaker(
    recognizer: Recognizer, speaker_index: int, clips: Sequence[Utterance], false_match_rate: float
) -> bool:
    """Verify clips across the whole recording, so that a matching start cannot hide a second speaker."""
    match_count = sum(
        recognizer.run_interim_test(clip, false_match_rate, speaker_index).decision == "match" for clip in clips
    )
    return match_count >= MIN_MATCH_FRACTION * len(clips)
