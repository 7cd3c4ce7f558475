"""Agglomerative clustering of speaker embeddings, which estimates the number of speakers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints, l2_normalize
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, VAD_FRAMES_PER_SECOND, FeatureExtractor, Utterance

SEGMENT_VAD_FRAMES = 400  # a network separates speakers better in one long segment than in the mean of short ones
# Two clusters of one speaker have a cosine distance of up to the first value, plus the second for each cluster,
# divided by its effective duration in seconds.
SAME_SPEAKER_DISTANCE = 0.205
SAMPLING_DISTANCE_SECONDS = 0.26
DURATION_OFFSET_SECONDS = 0.3
EDGE_SECONDS = 0.5  # by which the effective duration of one continuous turn falls short of its net speech
# Cosine distance between two 1 s windows of one speaker. The thresholds scale with it, so that they suit any network.
REFERENCE_WINDOW_DISTANCE = 0.45
MIN_THRESHOLD_SCALE = 0.1


def select_vad_frames(utterance: Utterance, vad_frames: Ints) -> Utterance:
    """Return the segment that spans `vad_frames`, with only those frames labeled as speech.

    Parameters
    ----------
    utterance : Utterance
    vad_frames : ndarray of shape (n_selected_frames,)
        Ascending indices of 10 ms VAD frames; not empty.
    """
    is_speech = np.zeros(vad_frames[-1] + 1 - vad_frames[0], bool)
    is_speech[vad_frames - vad_frames[0]] = True
    return replace(
        utterance,
        samples=utterance.samples[vad_frames[0] * VAD_FRAME_SAMPLES : (vad_frames[-1] + 1) * VAD_FRAME_SAMPLES],
        is_speech=is_speech,
    )


def embed_segments(utterance: Utterance, vad_frames: Ints, embed: FeatureExtractor) -> Frames:
    """Embed the selected frames in consecutive segments of about `SEGMENT_VAD_FRAMES`.

    Parameters
    ----------
    utterance : Utterance
    vad_frames : ndarray of shape (n_selected_frames,)
        Ascending indices of 10 ms VAD frames; not empty.
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.

    Returns
    -------
    embeddings : ndarray of shape (n_segments, n_features)
    """
    segments = np.array_split(vad_frames, max(1, round(len(vad_frames) / SEGMENT_VAD_FRAMES)))
    return np.concatenate([embed(select_vad_frames(utterance, segment)) for segment in segments])


@dataclass(frozen=True, eq=False)
class Cluster:
    """Sufficient statistics of the segments that are attributed to one speaker. `+` merges two clusters.

    Attributes
    ----------
    member_ids : tuple of int
        Identifiers of the initial clusters that were merged into this one.
    n_vad_frames : int
        Net speech duration in 10 ms VAD frames.
    embedding_sum : ndarray of shape (n_features,)
        Sum of the embeddings, each weighted by its duration in VAD frames.
    effective_seconds : float
        Duration of the speech that is not near a speaker change. The mean of a fragmented cluster is less certain.
    window_distance : float
        Typical cosine distance between two 1 s windows of one speaker, times the network's `distance_factor`.
    """

    member_ids: tuple[int, ...]
    n_vad_frames: int
    embedding_sum: Floats
    effective_seconds: float
    window_distance: float

    @classmethod
    def from_embeddings(
        cls,
        member_id: int,
        embeddings: Frames,
        n_vad_frames: int,
        effective_seconds: float | None = None,
        window_distance: float = REFERENCE_WINDOW_DISTANCE,
    ) -> Cluster:
        """Create an initial cluster.

        Parameters
        ----------
        member_id : int
        embeddings : ndarray of shape (n_segments, n_features)
            Rows of unit L2 norm, of segments of equal duration.
        n_vad_frames : int
            Total net speech duration in 10 ms VAD frames.
        effective_seconds : float, optional
            By default, that of one continuous turn.
        window_distance : float
        """
        if effective_seconds is None:
            effective_seconds = max(n_vad_frames / VAD_FRAMES_PER_SECOND - EDGE_SECONDS, 0)
        embedding_sum = n_vad_frames * embeddings.mean(axis=0, dtype=np.float64)
        return cls((member_id,), n_vad_frames, embedding_sum, effective_seconds, window_distance)

    def __add__(self, other: Cluster) -> Cluster:
        n_vad_frames = self.n_vad_frames + other.n_vad_frames
        distance_sum = self.n_vad_frames * self.window_distance + other.n_vad_frames * other.window_distance
        return Cluster(
            self.member_ids + other.member_ids,
            n_vad_frames,
            self.embedding_sum + other.embedding_sum,
            self.effective_seconds + other.effective_seconds,
            distance_sum / n_vad_frames,
        )


def compute_cluster_distances(clusters: Sequence[Cluster], threshold_factor: float = 1.0) -> Floats:
    """Compute the cosine distances between the means of `clusters`, minus the same-speaker thresholds.

    Parameters
    ----------
    clusters : sequence of Cluster
    threshold_factor : float
        Multiplies the thresholds.

    Returns
    -------
    distances : ndarray of shape (n_clusters, n_clusters)
        A positive value indicates different speakers.
    """
    means = l2_normalize(np.array([cluster.embedding_sum for cluster in clusters]))
    frame_counts = [cluster.n_vad_frames for cluster in clusters]
    window_distance = np.average([cluster.window_distance for cluster in clusters], weights=frame_counts)
    scale = threshold_factor * max(window_distance / REFERENCE_WINDOW_DISTANCE, MIN_THRESHOLD_SCALE)
    durations_s = np.array([cluster.effective_seconds for cluster in clusters])
    sampling_distances = SAMPLING_DISTANCE_SECONDS / (durations_s + DURATION_OFFSET_SECONDS)
    return 1 - means @ means.T - scale * (SAME_SPEAKER_DISTANCE + sampling_distances[:, None] + sampling_distances)


def merge_clusters(
    clusters: Sequence[Cluster], min_speakers: int, max_speakers: int, threshold_factor: float = 1.0
) -> list[Cluster]:
    """Merge the closest pair repeatedly, until all clusters are distinct speakers.

    Parameters
    ----------
    clusters : sequence of Cluster
    min_speakers : int
        Merging stops at this number of clusters.
    max_speakers : int
        Above this number, distinct clusters are merged too.
    threshold_factor : float
        Multiplies the same-speaker thresholds. Below 1, only the more certain pairs are merged.
    """
    remaining = list(clusters)
    while len(remaining) > min_speakers:
        distances = compute_cluster_distances(remaining, threshold_factor)
        np.fill_diagonal(distances, np.inf)
        first, second = sorted(divmod(int(distances.argmin()), len(remaining)))
        if distances[first, second] > 0 and len(remaining) <= max_speakers:
            break
        remaining[first] += remaining.pop(second)
    return remaining
