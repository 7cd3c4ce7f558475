"""The first pass of a cascade: the built-in network selects the speech that a larger network must embed."""

import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np

from earmark_core.arrays import Frames, Ints, l2_normalize
from earmark_core.features.utterance import FeatureExtractor, Utterance
from earmark_core.network.encoder import SpeakerEncoder
from earmark_core.network.layers import FRAME_STRIDE
from earmark_core.network.spectrogram import compute_spectrogram

# Distances are cosine distances between the first-pass embeddings of windows.
MAX_DISTANCE = 0.4  # to the nearest representative window of a recording
WINDOWS_PER_REPRESENTATIVE = 5  # at most, on average
PRIOR_DISTANCE = 0.17  # within one speaker's call on a clean line; it has the weight of one window
MAX_LIVE_DISTANCE = 0.35  # to the confirmed speech of a live call
DISTANCE_FACTOR = 1.35  # multiplies the median distance within a live call
TRACKED_WINDOWS = 20


def get_first_pass_encoder(extractor: FeatureExtractor) -> SpeakerEncoder | None:
    """Return the `first_pass_encoder` of an expensive `extractor`, or None if it has none."""
    return getattr(extractor, "first_pass_encoder", None)


def pool_segments(encoder: SpeakerEncoder, utterance: Utterance, segments: Sequence[Ints]) -> Frames:
    """Embed several segments from one pass of the convolutional layers over `utterance`.

    Parameters
    ----------
    encoder : SpeakerEncoder
    utterance : Utterance
    segments : sequence of ndarray
        Each holds ascending indices of VAD frames that are speech.

    Returns
    -------
    embeddings : ndarray of shape (n_segments, n_features)
        Each row has unit L2 norm.
    """
    activations = encoder.encode_frames(compute_spectrogram(utterance))
    activation_indices = (np.cumsum(utterance.is_speech) - 1) // FRAME_STRIDE
    return np.array(
        [encoder.compute_embedding(activations[activation_indices[segment[::FRAME_STRIDE]]]) for segment in segments]
    )


def select_representative_windows(encoder: SpeakerEncoder, windows: Sequence[Utterance]) -> list[Utterance]:
    """Select the windows that differ most, by farthest-first traversal. A second speaker is then among them.

    Parameters
    ----------
    encoder : SpeakerEncoder
    windows : sequence of Utterance
        At least two.

    Returns
    -------
    list of Utterance
        At least two of `windows`, in order. Every other window is within `MAX_DISTANCE` of one of them.
    """
    embeddings = np.concatenate([window.get_features(encoder.embed_utterance) for window in windows])
    distances = 1 - embeddings @ embeddings.T
    np.fill_diagonal(distances, -1)  # so that no window is selected twice, even among identical ones
    indices = list(divmod(int(distances.argmax()), len(windows)))
    while True:
        nearest_distances = distances[indices].min(axis=0)
        if nearest_distances.max() <= MAX_DISTANCE and len(indices) >= len(windows) // WINDOWS_PER_REPRESENTATIVE:
            return [windows[index] for index in sorted(indices)]
        indices.append(int(nearest_distances.argmax()))


class VoiceTracker:
    """Compares each window of a live call with the speech that the larger network has confirmed.

    The distance threshold adapts to the call, because noise increases the distances within one speaker.

    Parameters
    ----------
    encoder : SpeakerEncoder
    confirmed_windows : sequence of Utterance
        At least one.
    """

    def __init__(self, encoder: SpeakerEncoder, confirmed_windows: Sequence[Utterance]) -> None:
        self._embed = encoder.embed_utterance
        self._weighted_embeddings = deque(map(self._compute_weighted_embedding, confirmed_windows), TRACKED_WINDOWS)
        self._distances = deque([PRIOR_DISTANCE], TRACKED_WINDOWS)

    def is_same_voice(self, window: Utterance) -> bool:
        """Return whether `window` is about as near to the confirmed speech as earlier windows were."""
        max_distance = min(DISTANCE_FACTOR * statistics.median(self._distances), MAX_LIVE_DISTANCE)
        return self._compute_distance(window) <= max_distance

    def add_window(self, window: Utterance, *, is_confirmed: bool) -> None:
        """Record a window of the same voice. Only a confirmed one joins the reference, which so cannot drift."""
        self._distances.append(self._compute_distance(window))
        if is_confirmed:
            self._weighted_embeddings.append(self._compute_weighted_embedding(window))

    def _compute_weighted_embedding(self, window: Utterance) -> Frames:
        return window.seconds * window.get_features(self._embed)

    def _compute_distance(self, window: Utterance) -> float:
        reference = l2_normalize(np.concatenate(self._weighted_embeddings).sum(axis=0))
        return float(1 - window.get_features(self._embed)[0] @ reference)
