"""Detection of other speakers' recordings in an enrollment, without a trained group model."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster import hierarchy

from earmark_core.arrays import Floats
from earmark_core.features.utterance import FeatureExtractor, Utterance

MAX_EMBEDDED_SECONDS = 8.0
# Two embeddings of one speaker, each of T seconds, have a cosine of about T / (T + NOISE_SECONDS).
NOISE_SECONDS = 0.7
MAX_CORRECTED_SECONDS = 4.0  # above this duration, session variability outweighs phonetic variability
PASSPHRASE_EQUIVALENT_SECONDS = 3.0  # repetitions share their phones, so they agree as longer free speech does
DIFFERENT_SPEAKER_MARGIN = 0.06  # recordings of one speaker are rarely this far below `min_similarity`


def find_outliers(
    recordings: Sequence[Utterance], embed: FeatureExtractor, min_similarity: float, *, text_dependent: bool
) -> list[bool]:
    """Cluster the recordings by average linkage, and flag those outside the cluster with the most recordings.

    Of equally large clusters, the one with the earliest recording is the speaker. If its similarity to another of them
    is `DIFFERENT_SPEAKER_MARGIN` below `min_similarity`, either could be the wrong person, so all are flagged.

    Parameters
    ----------
    recordings : sequence of Utterance
        Distinct recordings that are attributed to one speaker.
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.
    min_similarity : float
        Clusters are merged down to this mean cosine similarity, corrected for duration. It depends on the network.
    text_dependent : bool
        Whether each recording is one repetition of a passphrase.

    Returns
    -------
    is_outlier : list of bool
        One flag for each recording.
    """
    if len(recordings) < 2:
        return [False] * len(recordings)
    similarities = _compute_similarities(recordings, embed, text_dependent=text_dependent)
    distances = np.maximum(1 - similarities[np.triu_indices(len(recordings), 1)], 0)
    labels = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - min_similarity, "distance")
    cluster_sizes = np.bincount(labels)[labels]
    is_speaker = labels == labels[cluster_sizes.argmax()]
    tied_labels = np.unique(labels[(cluster_sizes == cluster_sizes.max()) & ~is_speaker])
    tied_similarities = [similarities[is_speaker][:, labels == label].mean() for label in tied_labels]
    if min(tied_similarities, default=1) < min_similarity - DIFFERENT_SPEAKER_MARGIN:
        return [True] * len(recordings)
    return [not is_member for is_member in is_speaker]


def _compute_similarities(recordings: Sequence[Utterance], embed: FeatureExtractor, *, text_dependent: bool) -> Floats:
    """Return the cosines, of shape (n_recordings, n_recordings), divided by those expected of a single speaker."""
    embeddings = np.concatenate(
        [recording.truncate_speech(MAX_EMBEDDED_SECONDS).get_features(embed) for recording in recordings]
    )
    durations_s = np.array(
        [PASSPHRASE_EQUIVALENT_SECONDS if text_dependent else recording.seconds for recording in recordings]
    ).clip(max=MAX_CORRECTED_SECONDS)
    corrected_embeddings = embeddings * np.sqrt(1 + NOISE_SECONDS / durations_s)[:, None]
    return corrected_embeddings @ corrected_embeddings.T


def correct_cosine(cosine: float, first_seconds: float, second_seconds: float) -> float:
    """Divide the `cosine` of two embeddings by the value expected of one speaker at their net speech durations."""
    return float(cosine * np.sqrt((1 + NOISE_SECONDS / first_seconds) * (1 + NOISE_SECONDS / second_seconds)))
