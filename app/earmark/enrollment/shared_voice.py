"""Selection of the voice that a customer's calls share. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy

from earmark.enrollment.call_voices import CallVoice, Segment, SeparatedCall
from earmark_core.decision.outliers import correct_cosine

ENROLLMENT_INDEX = -1  # the call index of the speaker's existing recordings
MIN_SHARING_CALLS = 2
MIN_VOICE_SECONDS = 1.5  # a shorter voice is too uncertain to link calls
# For `compute_similarity`. On real calls, it misses about 5% of a speaker's pairs across days with CAM++.
MIN_LINK_SIMILARITIES = {"neural": 0.7, "builtin": 0.72}
SEGMENT_SIMILARITY_MARGIN = 0.12  # below the link's: one segment varies more than a voice
SPLIT_SIMILARITY_MARGIN = 0.05
PROMPT_SIMILARITY_MARGIN = 0.1  # above the link's: prompts share their studio and channel


@dataclass(frozen=True, eq=False)
class LinkedVoice:
    """One speaker's voices in several calls, each with its call index."""

    members: Sequence[tuple[int, CallVoice]]

    @property
    def call_indices(self) -> set[int]:
        return {call_index for call_index, _ in self.members}

    @property
    def pooled_voice(self) -> CallVoice:
        return CallVoice([segment for _, voice in self.members for segment in voice.segments])

    def get_call_voices(self, call_index: int) -> list[CallVoice]:
        return [voice for index, voice in self.members if index == call_index]


def compute_similarity(first: CallVoice, second: CallVoice) -> float:
    """Return the cosine of two voices, divided by the value expected of one speaker at their durations."""
    return correct_cosine(float(first.embedding @ second.embedding), first.seconds, second.seconds)


def link_voices(members: Sequence[tuple[int, CallVoice]], min_similarity: float) -> list[LinkedVoice]:
    """Cluster `(call_index, voice)` pairs by average linkage."""
    members = [member for member in members if member[1].seconds >= MIN_VOICE_SECONDS]
    if len(members) < 2:
        return [LinkedVoice([member]) for member in members]
    distances = [
        max(0, 1 - compute_similarity(members[first][1], members[second][1]))
        for first, second in zip(*np.triu_indices(len(members), 1), strict=True)
    ]
    labels = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - min_similarity, "distance")
    return [LinkedVoice([members[index] for index in np.flatnonzero(labels == label)]) for label in np.unique(labels)]


def is_prompt_voice(voice: CallVoice, calls: Sequence[SeparatedCall], min_similarity: float) -> bool:
    """Return whether `voice` speaks a recurring prompt. Its other prompts need not recur."""
    threshold = min_similarity + PROMPT_SIMILARITY_MARGIN
    return any(compute_similarity(voice, prompt) >= threshold for call in calls for prompt in call.prompt_voices)


def select_customer(candidates: Sequence[LinkedVoice], *, is_enrolled: bool) -> LinkedVoice | None:
    """Return the enrolled voice or, for a new speaker, the one voice that is in more calls than any other."""
    shared = [candidate for candidate in candidates if len(candidate.call_indices) >= MIN_SHARING_CALLS]
    if is_enrolled:
        return next((candidate for candidate in shared if ENROLLMENT_INDEX in candidate.call_indices), None)
    max_call_count = max((len(candidate.call_indices) for candidate in shared), default=0)
    leaders = [candidate for candidate in shared if len(candidate.call_indices) == max_call_count]
    return leaders[0] if len(leaders) == 1 else None


def select_segments(
    customer: LinkedVoice, call_index: int, call: SeparatedCall, min_similarity: float
) -> list[Segment]:
    """Return the customer's segments in one call, without those that diarization may have misattributed.

    A segment must resemble the customer in the other calls, and more than it resembles the call's other voices.
    """
    reference = LinkedVoice([member for member in customer.members if member[0] != call_index]).pooled_voice
    # Two linked voices in one call are a split speaker, or the customer and a similar agent.
    similarities = {voice: compute_similarity(voice, reference) for voice in customer.get_call_voices(call_index)}
    min_voice_similarity = max(similarities.values()) - SPLIT_SIMILARITY_MARGIN
    voices = [voice for voice, similarity in similarities.items() if similarity >= min_voice_similarity]
    other_voices = [
        voice
        for voice in (*call.voices, *call.prompt_voices)
        if voice not in voices and voice.seconds >= MIN_VOICE_SECONDS
    ]

    def is_customer_segment(segment: Segment) -> bool:
        probe = CallVoice([segment])
        other_similarities = [compute_similarity(probe, voice) for voice in other_voices]
        threshold = max([min_similarity - SEGMENT_SIMILARITY_MARGIN, *other_similarities])
        return compute_similarity(probe, reference) > threshold

    return [segment for voice in voices for segment in voice.segments if is_customer_segment(segment)]
