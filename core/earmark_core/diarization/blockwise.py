"""Diarization of a recording of any length, one block at a time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from earmark_core.arrays import Floats, Ints
from earmark_core.diarization.clustering import Cluster, merge_clusters, select_vad_frames
from earmark_core.diarization.segmentation import diarize_block
from earmark_core.diarization.speakers import SAMPLE_SECONDS, DiarizedSpeaker, Probe, Turn
from earmark_core.features.utterance import VAD_FRAMES_PER_SECOND, FeatureExtractor, Utterance

BLOCK_SECONDS = 120
MAX_SPEAKERS = 20  # per channel
MAX_PAUSE_VAD_FRAMES = 60
PADDING_VAD_FRAMES = 10
MIN_TURN_VAD_FRAMES = 10
MIN_PROBE_VAD_FRAMES = 100
MAX_PROBE_VAD_FRAMES = 400
MAX_PROBES = 16  # per speaker


class BlockwiseDiarizer:
    """A diarizer that retains, per speaker, only turn times, an embedding sum and a bounded amount of speech.

    Parameters
    ----------
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.
    min_speakers : int
        Clusters are not merged below this number. Ignored if the channels carry different speakers.
    max_speakers : int, optional
        Maximum number of speakers in the result.
    distance_factor : float
        Multiplies the distance up to which two clusters are one speaker. It is a property of the network.
    """

    def __init__(
        self,
        embed: FeatureExtractor,
        min_speakers: int = 1,
        max_speakers: int | None = None,
        *,
        distance_factor: float = 1.0,
    ) -> None:
        self._distance_factor = distance_factor
        self._embed = embed
        self._min_speakers = min_speakers
        self._max_speakers = max_speakers
        self._clusters: defaultdict[int, list[Cluster]] = defaultdict(list)  # by channel
        self._has_separate_channels = False
        self._member_id_counter = count()  # a member is one speaker in one block
        self._turns: dict[int, list[Turn]] = {}
        self._excerpts: dict[int, list[Utterance]] = {}
        self._probes: dict[int, list[Probe]] = {}

    def process_block(self, channels: Mapping[int, Utterance], start_s: float) -> None:
        """Diarize one block, and link its speakers to those of earlier blocks.

        Parameters
        ----------
        channels : mapping of int to Utterance
            The block's audio by channel index. Channels that are passed together must carry different speakers.
        start_s : float
            Offset of the block in the recording, in seconds.
        """
        self._has_separate_channels |= len(channels) > 1
        min_speakers = 1 if self._has_separate_channels else self._min_speakers
        for channel, utterance in channels.items():
            if not utterance.seconds:
                continue
            block = diarize_block(utterance, self._embed, min_speakers, self._distance_factor)
            vad_frames = np.flatnonzero(utterance.is_speech)
            similarities = np.zeros(len(utterance.is_speech))
            similarities[vad_frames] = block.similarities
            member_ids = [next(self._member_id_counter) for _ in block.clusters]
            for label, turn_frames, start, end in _split_into_turns(vad_frames, block.labels, len(similarities)):
                member_id = member_ids[label]
                turn = start_s + start / VAD_FRAMES_PER_SECOND, start_s + end / VAD_FRAMES_PER_SECOND, channel
                excerpt = _copy_excerpt(utterance, turn_frames[: round(SAMPLE_SECONDS * VAD_FRAMES_PER_SECOND)])
                probes = _build_probes(utterance, turn_frames, similarities, turn, start_s)
                self._turns.setdefault(member_id, []).append(turn)
                self._excerpts.setdefault(member_id, []).append(excerpt)
                self._probes.setdefault(member_id, []).extend(probes)
            new_clusters = [
                replace(block_cluster, member_ids=(member_id,))
                for block_cluster, member_id in zip(block.clusters, member_ids, strict=True)
                if member_id in self._turns
            ]
            self._clusters[channel] = merge_clusters(self._clusters[channel] + new_clusters, min_speakers, MAX_SPEAKERS)
            for cluster in self._clusters[channel]:
                self._keep_longest_excerpts(cluster)
                self._keep_least_similar_probes(cluster)

    def get_speakers(self) -> list[DiarizedSpeaker]:
        """Return the speakers of all processed blocks, ordered by their first turn."""
        clusters = [cluster for channel_clusters in self._clusters.values() for cluster in channel_clusters]
        if not self._has_separate_channels and len(self._clusters) > 1:
            # The channels carry the same speakers, and the selected channel changed between blocks.
            clusters = merge_clusters(clusters, self._min_speakers, MAX_SPEAKERS)
        if self._max_speakers:
            clusters = merge_clusters(clusters, self._max_speakers, self._max_speakers)
        return sorted(map(self._build_speaker, clusters), key=lambda speaker: speaker.turns[0])

    def _build_speaker(self, cluster: Cluster) -> DiarizedSpeaker:
        sample = Utterance.concatenate(self._keep_longest_excerpts(cluster))
        turns = sorted(turn for member_id in cluster.member_ids for turn in self._turns[member_id])
        probes = self._keep_least_similar_probes(cluster)
        speech_seconds = cluster.n_vad_frames / VAD_FRAMES_PER_SECOND
        return DiarizedSpeaker(turns, speech_seconds, sample, probes, cluster.window_distance)

    def _keep_longest_excerpts(self, cluster: Cluster) -> list[Utterance]:
        excerpts = [excerpt for member_id in cluster.member_ids for excerpt in self._excerpts.pop(member_id, [])]
        excerpts.sort(key=lambda excerpt: -excerpt.seconds)
        n_needed = 1 + np.searchsorted(np.cumsum([excerpt.seconds for excerpt in excerpts]), SAMPLE_SECONDS)
        self._excerpts[cluster.member_ids[0]] = excerpts[:n_needed]
        return excerpts[:n_needed]

    def _keep_least_similar_probes(self, cluster: Cluster) -> list[Probe]:
        probes = [probe for member_id in cluster.member_ids for probe in self._probes.pop(member_id, [])]
        probes.sort(key=lambda probe: probe.similarity)
        self._probes[cluster.member_ids[0]] = probes[:MAX_PROBES]
        return probes[:MAX_PROBES]


def _copy_excerpt(utterance: Utterance, vad_frames: Ints) -> Utterance:
    """Return the frames in a new array, because a view would keep the block in memory."""
    excerpt = select_vad_frames(utterance, vad_frames)
    return replace(excerpt, samples=excerpt.samples.copy())


def _build_probes(
    utterance: Utterance, turn_frames: Ints, similarities: Floats, turn: Turn, block_start_s: float
) -> list[Probe]:
    """Partition a turn into probes. A turn shorter than `MIN_PROBE_VAD_FRAMES` has none."""
    if len(turn_frames) < MIN_PROBE_VAD_FRAMES:
        return []
    parts = _split_at_longest_pauses(turn_frames)
    midpoints = [float(previous[-1] + 1 + following[0]) / 2 for previous, following in pairwise(parts)]
    times_s = [turn[0], *(block_start_s + midpoint / VAD_FRAMES_PER_SECOND for midpoint in midpoints), turn[1]]
    return [
        Probe((start_s, end_s, turn[2]), _copy_excerpt(utterance, part), float(similarities[part].mean()))
        for part, (start_s, end_s) in zip(parts, pairwise(times_s), strict=True)
    ]


def _split_at_longest_pauses(vad_frames: Ints) -> list[Ints]:
    """Bisect `vad_frames` until no part exceeds `MAX_PROBE_VAD_FRAMES`. Of equal pauses, the most central is used."""
    if len(vad_frames) <= MAX_PROBE_VAD_FRAMES:
        return [vad_frames]
    indices = np.arange(MIN_PROBE_VAD_FRAMES, len(vad_frames) - MIN_PROBE_VAD_FRAMES)
    priorities = vad_frames[indices] - vad_frames[indices - 1] - np.abs(indices / len(vad_frames) - 0.5)
    boundary = indices[priorities.argmax()]
    return _split_at_longest_pauses(vad_frames[:boundary]) + _split_at_longest_pauses(vad_frames[boundary:])


def _split_into_turns(vad_frames: Ints, labels: Ints, n_vad_frames: int) -> list[tuple[int, Ints, float, float]]:
    """Return each turn's label, speech frames, start and end, in VAD frames. Padding covers faint onsets and decays."""
    boundaries = 1 + np.flatnonzero((np.diff(labels) != 0) | (np.diff(vad_frames) > MAX_PAUSE_VAD_FRAMES))
    midpoints = np.r_[0, (vad_frames[boundaries - 1] + 1 + vad_frames[boundaries]) / 2, n_vad_frames]
    return [
        (
            int(label),
            turn_frames,
            float(max(turn_frames[0] - PADDING_VAD_FRAMES, min_start)),
            float(min(turn_frames[-1] + 1 + PADDING_VAD_FRAMES, max_end)),
        )
        for label, turn_frames, min_start, max_end in zip(
            labels[np.r_[0, boundaries]], np.split(vad_frames, boundaries), midpoints, midpoints[1:], strict=False
        )
        if len(turn_frames) >= MIN_TURN_VAD_FRAMES
    ]
