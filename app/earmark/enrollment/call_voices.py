"""Separation of a customer's mono calls into recurring prompts and voices. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from earmark.diarization.factory import create_diarizer
from earmark.fraud.prompts import PROMPT_GUARD_VAD_FRAMES
from earmark_core.arrays import Bools, Floats, Ints, l2_normalize
from earmark_core.decision.joined_windows import join_windows
from earmark_core.diarization.blockwise import BLOCK_SECONDS
from earmark_core.diarization.clustering import select_vad_frames
from earmark_core.features.utterance import VAD_FRAMES_PER_SECOND, FeatureExtractor, Utterance
from earmark_core.features.windows import WINDOW_SECONDS
from earmark_core.fingerprints.fingerprint import compute_fingerprint
from earmark_core.fingerprints.search import find_repeated_frames

MAX_DIARIZED_SECONDS = 2 * BLOCK_SECONDS  # net speech per call
MIN_SEGMENT_VAD_FRAMES = 70  # a shorter turn cannot be attributed reliably
MIN_DUPLICATE_FRACTION = 0.85  # of both calls' speech
# Higher than for a replay: calls are long, and a prompt has not passed through a loudspeaker.
REPETITION_THRESHOLD = 9.0
MAX_PROMPT_PAUSE_VAD_FRAMES = 40
MAX_PROMPT_VOICES = 4  # per call


@dataclass(frozen=True, eq=False)
class Segment:
    """A turn, or about `WINDOW_SECONDS` of a long turn."""

    vad_frames: Ints  # of its call
    utterance: Utterance
    embedding: Floats


@dataclass(frozen=True, eq=False)
class CallVoice:
    """The segments that are attributed to one speaker."""

    segments: Sequence[Segment]

    @property
    def seconds(self) -> float:
        return sum(segment.utterance.seconds for segment in self.segments)

    @property
    def embedding(self) -> Floats:
        return l2_normalize(np.sum([segment.utterance.seconds * segment.embedding for segment in self.segments], 0))

    def join_segments(self) -> Utterance:
        """Return the longest segments as an utterance that reuses their embeddings."""
        segments = sorted(self.segments, key=lambda segment: -segment.utterance.seconds)
        min_seconds = segments[0].utterance.seconds / 2
        return join_windows([segment.utterance for segment in segments if segment.utterance.seconds >= min_seconds])


@dataclass(frozen=True, eq=False)
class SeparatedCall:
    utterance: Utterance
    is_duplicate: bool = False  # of an earlier call; it then has no voices
    prompt_seconds: float = 0.0
    prompt_voices: Sequence[CallVoice] = ()
    voices: Sequence[CallVoice] = ()


def separate_calls(utterances: Sequence[Utterance], embed: FeatureExtractor) -> list[SeparatedCall]:
    """Mark the audio that occurs in several of the calls as prompts, and diarize the remaining speech."""
    fingerprints = [compute_fingerprint(utterance) for utterance in utterances]
    indices = range(len(utterances))
    repeated_masks = {
        (index, other): find_repeated_frames(utterances[index], [fingerprints[other]], REPETITION_THRESHOLD)
        for index in indices
        for other in indices
        if index != other
    }

    def is_contained(index: int, other: int) -> bool:
        return bool(repeated_masks[index, other].sum() >= MIN_DUPLICATE_FRACTION * utterances[index].is_speech.sum())

    distinct_indices: list[int] = []
    for index in indices:
        if not any(is_contained(index, other) and is_contained(other, index) for other in distinct_indices):
            distinct_indices.append(index)
    calls = [SeparatedCall(utterance, is_duplicate=True) for utterance in utterances]
    for index in distinct_indices:
        masks = [repeated_masks[index, other] for other in distinct_indices if other != index]
        is_prompt = np.any([np.zeros_like(utterances[index].is_speech), *masks], axis=0)
        calls[index] = _separate_call(utterances[index], is_prompt, embed)
    return calls


def build_voice(utterance: Utterance, turns: Sequence[Ints], embed: FeatureExtractor) -> CallVoice:
    """Embed `turns`, each of which is an array of VAD frames. The result may have no segments."""
    segments = []
    for turn in turns:
        if len(turn) >= MIN_SEGMENT_VAD_FRAMES:
            for vad_frames in np.array_split(turn, max(1, round(len(turn) / VAD_FRAMES_PER_SECOND / WINDOW_SECONDS))):
                excerpt = select_vad_frames(utterance, vad_frames)
                segments.append(Segment(vad_frames, excerpt, excerpt.get_features(embed)[0]))
    return CallVoice(segments)


def _separate_call(utterance: Utterance, is_prompt: Bools, embed: FeatureExtractor) -> SeparatedCall:
    prompt_frames = np.flatnonzero(is_prompt)
    prompts = np.split(prompt_frames, 1 + np.flatnonzero(np.diff(prompt_frames) > MAX_PROMPT_PAUSE_VAD_FRAMES))
    max_prompt_frames = round(WINDOW_SECONDS * VAD_FRAMES_PER_SECOND)
    prompt_voices = [
        build_voice(utterance, [prompt[:max_prompt_frames]], embed)
        for prompt in sorted(prompts, key=len, reverse=True)[:MAX_PROMPT_VOICES]
    ]
    is_live = utterance.is_speech & ~ndimage.maximum_filter1d(is_prompt, 2 * PROMPT_GUARD_VAD_FRAMES + 1)
    voices = [build_voice(utterance, turns, embed) for turns in _diarize_speech(utterance, is_live, embed)]
    return SeparatedCall(
        utterance,
        prompt_seconds=len(prompt_frames) / VAD_FRAMES_PER_SECOND,
        prompt_voices=[voice for voice in prompt_voices if voice.segments],
        voices=[voice for voice in voices if voice.segments],
    )


def _diarize_speech(utterance: Utterance, is_speech: Bools, embed: FeatureExtractor) -> list[list[Ints]]:
    """Return each speaker's turns as VAD frames. Splitting one speaker is harmless, so at least two are assumed."""
    vad_frames = np.flatnonzero(is_speech)[: MAX_DIARIZED_SECONDS * VAD_FRAMES_PER_SECOND]
    if len(vad_frames) < MIN_SEGMENT_VAD_FRAMES:
        return []
    diarizer, speech = create_diarizer(embed, min_speakers=2), replace(utterance, is_speech=is_speech)
    for block in np.array_split(vad_frames, max(1, round(len(vad_frames) / VAD_FRAMES_PER_SECOND / BLOCK_SECONDS))):
        diarizer.process_block({0: select_vad_frames(speech, block)}, block[0] / VAD_FRAMES_PER_SECOND)
    times_s = (vad_frames + 0.5) / VAD_FRAMES_PER_SECOND
    return [
        [vad_frames[(start_s <= times_s) & (times_s < end_s)] for start_s, end_s, _ in speaker.turns]
        for speaker in diarizer.get_speakers()
    ]
