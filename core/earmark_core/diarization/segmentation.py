"""Diarization of a few minutes of one channel, at a resolution of 0.1 s."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy

from earmark_core.arrays import Floats, Ints, l2_normalize
from earmark_core.diarization.clustering import (
    REFERENCE_WINDOW_DISTANCE,
    Cluster,
    compute_cluster_distances,
    embed_segments,
    merge_clusters,
    select_vad_frames,
)
from earmark_core.features.mfcc import Mfcc
from earmark_core.features.utterance import VAD_FRAMES_PER_SECOND, FeatureExtractor, Utterance
from earmark_core.numerics.em import compute_density_coefficients, compute_posteriors, expand_quadratic, fit_mixture

STEP_VAD_FRAMES = 10
WINDOW_VAD_FRAMES = 100
HOP_VAD_FRAMES = 50  # a hop of 85 is a third faster, but doubles the error on short turns
MAX_CLUSTERS = 30
VAD_FRAMES_PER_CLUSTER = 200
WINDOW_THRESHOLD_FACTORS = 0.5, 0.62  # rounds of merging on window embeddings, before the clusters are embedded
MAX_WINDOW_DISTANCE = 0.5  # a larger estimate comes from undetected speaker changes
MIN_CLUSTER_SECONDS = 1.2  # effective duration; a shorter cluster is kept only if it is found again as an outlier turn
N_OUTLIER_PASSES = 2  # a cluster may hold several brief speakers
OUTLIER_THRESHOLD_FACTOR = 0.85
OUTLIER_VAD_FRAMES_RANGE = 120, 500
N_COMPONENTS = 16
RELEVANCE_FACTOR = 16.0
N_FOLDS = 6
FOLD_VAD_FRAMES = 100
WINDOW_WEIGHT = 20.0
FRAME_WEIGHT = 0.15
CHANGE_COST = 5.0
CHANGE_COST_IN_PAUSE = 0.5
PAUSE_VAD_FRAMES = 25
N_PASSES = 3
UNASSIGNED = -1
MFCC_FRONT_END = Mfcc(n_coefficients=24)


@dataclass(frozen=True, eq=False)
class BlockDiarization:
    """The speakers of one block.

    Attributes
    ----------
    labels : ndarray of shape (n_speech_frames,)
        For each VAD frame that is speech, an index into `clusters`.
    similarities : ndarray of shape (n_speech_frames,)
        Cosine similarity of the speech around each such frame to the rest of its cluster.
    clusters : list of Cluster
    """

    labels: Ints
    similarities: Floats
    clusters: list[Cluster]


def diarize_block(
    utterance: Utterance, embed: FeatureExtractor, min_speakers: int = 1, distance_factor: float = 1.0
) -> BlockDiarization:
    """Assign each speech frame to a speaker.

    The speech is first over-clustered, so that each cluster is pure. Merging then alternates with resegmentation.

    Parameters
    ----------
    utterance : Utterance
        Must contain speech.
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.
    min_speakers : int
        Clusters are not merged below this number.
    distance_factor : float
        Multiplies the distance up to which two clusters are one speaker.
    """
    vad_frames = np.flatnonzero(utterance.is_speech)
    if len(vad_frames) < WINDOW_VAD_FRAMES + HOP_VAD_FRAMES:
        cluster = Cluster.from_embeddings(0, embed_segments(utterance, vad_frames, embed), len(vad_frames))
        return BlockDiarization(np.zeros(len(vad_frames), int), np.zeros(len(vad_frames)), [cluster])
    resegmenter = Resegmenter(utterance, vad_frames, embed)

    def estimate_window_distance(labels: Ints) -> float:
        return distance_factor * min(resegmenter.estimate_window_distance(labels), MAX_WINDOW_DISTANCE)

    def refine_labels(labels: Ints) -> Ints:
        """Resegment with held-out scores, unless that leaves fewer than `min_speakers` clusters."""
        refined_labels = resegmenter.refine_labels(labels, is_held_out=True)
        return refined_labels if refined_labels.max() + 1 >= min_speakers else resegmenter.refine_labels(labels)

    def embed_clusters(labels: Ints) -> list[Cluster]:
        """Summarize each label by embeddings of long segments in place of windows."""
        clusters = []
        for label, cluster in enumerate(resegmenter.build_clusters(labels, estimate_window_distance(labels))):
            embeddings = embed_segments(utterance, vad_frames[labels == label], embed)
            clusters.append(replace(cluster, embedding_sum=cluster.n_vad_frames * embeddings.mean(axis=0)))
        return clusters

    n_clusters = max(min_speakers, min(len(vad_frames) // VAD_FRAMES_PER_CLUSTER, MAX_CLUSTERS), 2)
    labels = refine_labels(resegmenter.refine_labels(resegmenter.cluster_windows(n_clusters), n_passes=1))
    pure_labels = _find_pure_clusters(labels)
    if min_speakers <= len(pure_labels) <= labels.max():
        labels = refine_labels(np.where(np.isin(labels, pure_labels), labels, UNASSIGNED))
    for threshold_factor in WINDOW_THRESHOLD_FACTORS:
        clusters = resegmenter.build_clusters(labels, estimate_window_distance(labels))
        clusters = merge_clusters(clusters, min_speakers, MAX_CLUSTERS, threshold_factor)
        if len(clusters) <= labels.max():
            labels = refine_labels(_relabel_frames(labels, clusters))
    clusters = resegmenter.build_clusters(labels, estimate_window_distance(labels))
    long_labels = [label for label, cluster in enumerate(clusters) if cluster.effective_seconds >= MIN_CLUSTER_SECONDS]
    if min_speakers <= len(long_labels) < len(clusters):
        labels = resegmenter.refine_labels(np.where(np.isin(labels, long_labels), labels, UNASSIGNED))
    for _ in range(N_OUTLIER_PASSES):
        labels = _split_off_outlier_turns(resegmenter, vad_frames, labels, estimate_window_distance(labels))

    clusters = merge_clusters(embed_clusters(labels), min_speakers, MAX_CLUSTERS)
    if len(clusters) > 1 and len(merge_clusters(clusters, 1, MAX_CLUSTERS)) == 1:
        # Only `min_speakers` keeps the clusters apart. Merging has left small outliers, so the main partition is used.
        labels = resegmenter.refine_labels(resegmenter.cluster_windows(min_speakers))
        clusters = embed_clusters(labels)
    if len(clusters) <= labels.max():
        labels = _relabel_frames(labels, clusters)
        labels = resegmenter.refine_labels(labels, renumber=False)
    return BlockDiarization(labels, resegmenter.compute_similarities(labels), clusters)


def _split_off_outlier_turns(resegmenter: Resegmenter, vad_frames: Ints, labels: Ints, window_distance: float) -> Ints:
    """Give a new label to the turn of each cluster that is farthest from the rest, if it may be another speaker's.

    A speaker with one short turn has too few windows for spectral clustering or for held-out scores. The candidate
    turns lie between pauses or speaker changes, so unlike clusters they are not selected for their phonemes.
    """
    min_length, max_length = OUTLIER_VAD_FRAMES_RANGE
    is_boundary = (np.diff(labels) != 0) | (np.diff(vad_frames) > PAUSE_VAD_FRAMES)
    boundaries = np.r_[0, 1 + np.flatnonzero(is_boundary), len(labels)]
    frame_counts = np.bincount(labels)
    outliers: dict[int, tuple[float, int, int]] = {}  # (distance, start, stop) by label
    for start, stop in combinations(boundaries.tolist(), 2):
        label = int(labels[start])
        if min_length <= stop - start <= min(max_length, frame_counts[label] - min_length) and np.all(
            labels[start:stop] == label
        ):
            turn_labels = np.where(labels == label, 0, UNASSIGNED)
            turn_labels[start:stop] = 1
            clusters = resegmenter.build_clusters(turn_labels, window_distance)
            distances = compute_cluster_distances(clusters, OUTLIER_THRESHOLD_FACTOR)
            if distances[0, 1] > outliers.get(label, (0,))[0]:
                outliers[label] = float(distances[0, 1]), start, stop
    labels = labels.copy()
    for _, start, stop in outliers.values():
        labels[start:stop] = labels.max() + 1
    return labels


def _relabel_frames(labels: Ints, clusters: Sequence[Cluster]) -> Ints:
    """Replace each label by the index of the cluster that has it as a member."""
    index_by_label = np.zeros(labels.max() + 1, int)
    for index, cluster in enumerate(clusters):
        index_by_label[list(cluster.member_ids)] = index
    return index_by_label[labels]


def _find_pure_clusters(labels: Ints) -> list[int]:
    """Exclude the clusters of windows that span a speaker change: short runs between two other speakers."""
    starts = np.flatnonzero(np.diff(labels, prepend=UNASSIGNED))
    run_labels, lengths = labels[starts], np.diff(starts, append=len(labels))
    is_between = np.r_[False, run_labels[:-2] != run_labels[2:], False][: len(run_labels)]
    is_transition = is_between & (lengths < 0.8 * WINDOW_VAD_FRAMES)
    return np.flatnonzero(np.bincount(run_labels, is_transition) <= 0.7 * np.bincount(run_labels)).tolist()


class Resegmenter:
    """Viterbi resegmentation of the speech frames of an utterance.

    Window embeddings identify the speaker, and frame-level MFCCs locate the changes.

    Parameters
    ----------
    utterance : Utterance
    vad_frames : ndarray of shape (n_speech_frames,)
        Indices of all VAD frames that are speech; at least `WINDOW_VAD_FRAMES`.
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.
    """

    def __init__(self, utterance: Utterance, vad_frames: Ints, embed: FeatureExtractor) -> None:
        last_start = len(vad_frames) - WINDOW_VAD_FRAMES
        starts = np.linspace(0, last_start, 1 + round(last_start / HOP_VAD_FRAMES))
        windows = starts.astype(int)[:, None] + np.arange(WINDOW_VAD_FRAMES)
        embeddings = [embed(select_vad_frames(utterance, vad_frames[window])) for window in windows]
        self._embeddings = np.concatenate(embeddings)
        taper = np.tile(np.hanning(WINDOW_VAD_FRAMES + 2)[1:-1], len(windows))
        window_indices = np.repeat(np.arange(len(windows)), WINDOW_VAD_FRAMES)
        window_weights = sparse.csr_array((taper, (windows.ravel(), window_indices)))
        self._window_weights = window_weights / window_weights.sum(axis=1)[:, None]  # (n_speech_frames, n_windows)

        # The step grid restarts after each pause, where a speaker change is most likely.
        pauses = np.diff(vad_frames, prepend=-PAUSE_VAD_FRAMES) - 1
        follows_pause = pauses >= STEP_VAD_FRAMES
        frames_since_pause = np.arange(len(vad_frames)) - np.flatnonzero(follows_pause)[np.cumsum(follows_pause) - 1]
        self._step_starts = np.flatnonzero(frames_since_pause % STEP_VAD_FRAMES == 0)
        step_pauses = pauses[self._step_starts]
        self._change_costs = np.interp(step_pauses, [0, PAUSE_VAD_FRAMES], [CHANGE_COST, CHANGE_COST_IN_PAUSE])

        frames = MFCC_FRONT_END(utterance)
        self._frames = (frames - frames.mean(axis=0)) / (frames.std(axis=0) + 1e-6)
        self._mixture = fit_mixture(self._frames, N_COMPONENTS, 0.05, 3).parameters
        coefficients = compute_density_coefficients(self._mixture)
        self._posteriors = compute_posteriors(coefficients, expand_quadratic(self._frames))[1].T

    def cluster_windows(self, n_clusters: int) -> Ints:
        """Partition the windows into at most `n_clusters` by spectral clustering.

        Returns
        -------
        labels : ndarray of shape (n_speech_frames,)
        """
        n_clusters = min(n_clusters, len(self._embeddings))
        centered = l2_normalize(self._embeddings - self._embeddings.mean(axis=0))
        window_indices = np.arange(len(self._embeddings))
        # Overlapping windows are similar regardless of the speaker, so their affinity is ignored.
        affinity = np.maximum(centered @ centered.T, 0) * (np.abs(window_indices[:, None] - window_indices) > 1) + 1e-3
        scale = affinity.sum(axis=1) ** -0.5
        spectral_embeddings = l2_normalize(np.linalg.eigh(affinity * scale * scale[:, None])[1][:, -n_clusters:])
        window_labels = hierarchy.fcluster(hierarchy.linkage(spectral_embeddings, "ward"), n_clusters, "maxclust") - 1
        return (self._window_weights @ np.eye(n_clusters)[window_labels]).argmax(axis=1)

    def refine_labels(
        self, labels: Ints, *, renumber: bool = True, is_held_out: bool = False, n_passes: int = N_PASSES
    ) -> Ints:
        """Alternate speaker model estimation and Viterbi decoding.

        Parameters
        ----------
        labels : ndarray of shape (n_speech_frames,)
            Initial labels. Frames labeled `UNASSIGNED` are left out of the first estimate.
        renumber : bool
            Whether to make the remaining labels consecutive from 0.
        is_held_out : bool
            Whether a window is scored against means that exclude it and the windows that overlap it. A cluster of
            similar phonemes is supported only by its own windows, so it then loses them.
        n_passes : int

        Returns
        -------
        labels : ndarray of shape (n_speech_frames,)
        """
        for _ in range(n_passes):
            active_labels = np.unique(labels[labels != UNASSIGNED])
            if len(active_labels) == 1:
                labels = np.full_like(labels, active_labels[0])
                break
            membership = (labels[:, None] == active_labels).astype(np.float32)
            window_scores = self._score_windows(membership, is_held_out=is_held_out)
            frame_scores = self._score_frames(membership)
            scores = WINDOW_WEIGHT / STEP_VAD_FRAMES * window_scores + FRAME_WEIGHT * frame_scores
            path = find_best_path(np.add.reduceat(scores, self._step_starts), self._change_costs)
            labels = np.repeat(active_labels[path], np.diff(self._step_starts, append=len(labels)))
        return np.unique(labels, return_inverse=True)[1] if renumber else labels

    def estimate_window_distance(self, labels: Ints) -> float:
        """Estimate the mean cosine distance between consecutive, non-overlapping windows of one speaker.

        Parameters
        ----------
        labels : ndarray of shape (n_speech_frames,)
        """
        if len(self._embeddings) < 3:
            return REFERENCE_WINDOW_DISTANCE
        purity = self._compute_purity(np.eye(labels.max() + 1)[labels])
        distances = 1 - np.vecdot(self._embeddings[2:], self._embeddings[:-2])
        return float(np.average(distances, weights=np.vecdot(purity[2:], purity[:-2]) + 1e-6))

    def build_clusters(self, labels: Ints, window_distance: float) -> list[Cluster]:
        """Summarize the windows of each label.

        Parameters
        ----------
        labels : ndarray of shape (n_speech_frames,)
            Consecutive from 0, or `UNASSIGNED`.
        window_distance : float
            See `Cluster`.
        """
        membership = (labels[:, None] == np.arange(labels.max() + 1)).astype(np.float32)
        purity = self._compute_purity(membership)
        durations_s = purity.sum(axis=0) * HOP_VAD_FRAMES / VAD_FRAMES_PER_SECOND
        means = l2_normalize(purity.T @ self._embeddings)
        return [
            Cluster.from_embeddings(
                label, means[label, None], int(n_vad_frames), float(durations_s[label]), window_distance
            )
            for label, n_vad_frames in enumerate(membership.sum(axis=0))
        ]

    def compute_similarities(self, labels: Ints) -> Floats:
        """Compute the cosine similarity of the windows around each frame to the rest of the frame's cluster.

        Parameters
        ----------
        labels : ndarray of shape (n_speech_frames,)

        Returns
        -------
        similarities : ndarray of shape (n_speech_frames,)
        """
        scores = self._score_windows(np.eye(labels.max() + 1)[labels], is_held_out=True)
        return scores[np.arange(len(labels)), labels]

    def _compute_purity(self, membership: Floats) -> Floats:
        """Return the (n_windows, n_speakers) weights of the windows, which are low across a speaker change."""
        overlaps = self._window_weights.T @ membership
        return ((overlaps / self._window_weights.sum(axis=0)[:, None]) ** 3).astype(np.float32)

    def _score_windows(self, membership: Floats, *, is_held_out: bool) -> Floats:
        purity = self._compute_purity(membership)
        sums = purity.T @ self._embeddings
        if not is_held_out:
            return self._window_weights @ (self._embeddings @ l2_normalize(sums).T)
        terms = purity[:, :, None] * self._embeddings[:, None]  # (n_windows, n_speakers, n_features)
        held_out_sums = sums - terms
        held_out_sums[1:] -= terms[:-1]
        held_out_sums[:-1] -= terms[1:]
        norms = np.sqrt(np.vecdot(held_out_sums, held_out_sums) + 1e-4)  # a sum without windows scores 0
        return self._window_weights @ (np.vecdot(held_out_sums, self._embeddings[:, None]) / norms)

    def _score_frames(self, membership: Floats) -> Floats:
        """Return log-likelihood ratios under each speaker's MAP-adapted mixture, cross-validated over the frames."""
        means, variances = self._mixture["means"], self._mixture["variances"]
        fold_by_frame = np.arange(len(membership)) // FOLD_VAD_FRAMES % N_FOLDS
        folds = [np.flatnonzero(fold_by_frame == fold_index) for fold_index in range(N_FOLDS)]
        weights = [(membership[fold, :, None] * self._posteriors[fold, None]) for fold in folds]
        counts = np.array([fold_weights.sum(axis=0) for fold_weights in weights])[..., None]
        sums = np.array(
            [
                np.tensordot(fold_weights, self._frames[fold], (0, 0))
                for fold_weights, fold in zip(weights, folds, strict=True)
            ]
        )
        counts, sums = counts.sum(axis=0) - counts, sums.sum(axis=0) - sums
        shifts = (sums - counts * means) / (counts + RELEVANCE_FACTOR)
        scores = np.zeros_like(membership)
        for fold, shift in zip(folds, shifts, strict=True):
            slopes = shift / variances  # (n_speakers, n_components, n_features)
            offsets = (slopes * (means + shift / 2)).sum(axis=2)
            component_llrs = np.tensordot(self._frames[fold], slopes, (1, 2)) - offsets
            scores[fold] = (component_llrs * self._posteriors[fold, None]).sum(axis=2)
        return scores


def find_best_path(scores: Floats, change_costs: Floats) -> Ints:
    """Find the state sequence that maximizes the total score minus the change costs (Viterbi).

    Parameters
    ----------
    scores : ndarray of shape (n_steps, n_states)
    change_costs : ndarray of shape (n_steps,)
        Cost of entering each step in a different state from the previous step.

    Returns
    -------
    path : ndarray of shape (n_steps,)
    """
    totals = np.array(scores, np.float64)
    for step in range(1, len(totals)):
        totals[step] += np.maximum(totals[step - 1], totals[step - 1].max() - change_costs[step])
    path = totals.argmax(axis=1)
    for step in range(len(totals) - 1, 0, -1):
        if totals[step - 1, path[step]] >= totals[step - 1, path[step - 1]] - change_costs[step]:
            path[step - 1] = path[step]
    return path
