"""The k-nearest-neighbor rule (survey 4.2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, Ints
from earmark_core.classifiers.base import Model, Scorer
from earmark_core.classifiers.blocks import iter_chunks
from earmark_core.classifiers.codebooks import subsample_frames
from earmark_core.classifiers.preprocessing import MAX_FRAMES, NO_PREPROCESSING, PreprocessingClassifier
from earmark_core.parameters import bounded_field, option_field

_SET_FRAMES = 32
_BLOCK_FRAMES = 1 << 16
_QUERY_FRAMES = 64
_PADDING_DISTANCE = 1e30


def _find_k_smallest(values: Floats, k: int) -> Ints:
    """Return the column indices of each row's `k` smallest values, in any order."""
    return np.argpartition(values, min(k, values.shape[1]) - 1, axis=1)[:, :k]


class NearestNeighborSearch:
    """Exact brute-force Euclidean search in bounded memory.

    Parameters
    ----------
    stored_frames : ndarray of shape (n_stored, n_features)
    """

    def __init__(self, stored_frames: Frames) -> None:
        n_stored, n_features = stored_frames.shape
        self._n_stored = n_stored
        # |x - t|² - |x|² = [x, 1]·[-2t, |t|²]. Padding columns get a distance that is never selected.
        lifted = np.zeros((n_features + 1, n_stored + -n_stored % _SET_FRAMES), stored_frames.dtype)
        np.multiply(stored_frames.T, -2, out=lifted[:-1, :n_stored])
        lifted[-1, :n_stored] = np.einsum("ij,ij->i", stored_frames, stored_frames)
        lifted[-1, n_stored:] = _PADDING_DISTANCE
        self._blocks = np.hsplit(lifted, range(_BLOCK_FRAMES, lifted.shape[1], _BLOCK_FRAMES))

    def __call__(self, frames: Frames, k: int) -> Ints:
        """Find the nearest stored frames of each query frame.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_features)
        k : int
            Number of neighbors.

        Returns
        -------
        ndarray of shape (n_frames, min(k, n_stored))
            Indices into `stored_frames`, in any order.
        """
        queries = np.column_stack([frames, np.ones_like(frames[:, 0])])
        return np.concatenate(
            [self._search_chunk(part, min(k, self._n_stored)) for part in iter_chunks(queries, _QUERY_FRAMES)]
        )

    def _search_chunk(self, queries: Floats, k: int) -> Ints:
        rows = np.arange(len(queries))[:, None]
        best_distances = np.empty((len(queries), 0), np.float32)
        indices = np.empty((len(queries), 0), np.intp)
        for block_index, block in enumerate(self._blocks):
            distances = queries @ block
            n_sets = block.shape[1] // _SET_FRAMES
            # The k nearest frames lie in the k sets with the smallest minima; minima are cheaper than a partition.
            sets = _find_k_smallest(distances.reshape(len(queries), _SET_FRAMES, n_sets).min(axis=1), k)
            columns = (sets[:, None, :] + n_sets * np.arange(_SET_FRAMES)[:, None]).reshape(len(queries), -1)
            best_distances = np.hstack([best_distances, distances.take(columns + block.shape[1] * rows)])
            kept_indices = _find_k_smallest(best_distances, k)
            best_distances = best_distances[rows, kept_indices]
            indices = np.hstack([indices, columns + block_index * _BLOCK_FRAMES])[rows, kept_indices]
        return indices


@dataclass(frozen=True, kw_only=True)
class Knn(PreprocessingClassifier):
    """Classifier in which the stored frames nearest to each probe frame vote for their speakers.

    Parameters
    ----------
    k, max_frames : int
        Neighbors per probe frame, and the limit on stored frames per speaker.
    vote : {"share", "majority"}
        A frame contributes the square root of each speaker's vote fraction, or 1 to the speaker with most votes.
    """

    paper: ClassVar[Mapping[str, Any]] = NO_PREPROCESSING | {"k": 1, "vote": "majority", "max_frames": MAX_FRAMES}

    k: int = bounded_field(16, 1, 128, "Neighbors that vote on each frame")
    vote: Literal["share", "majority"] = option_field(
        "share", "Score by the fraction of votes, or by per-frame majority"
    )
    max_frames: int = bounded_field(1000, 20, MAX_FRAMES, "Maximum number of frames stored per speaker")

    @override
    def select_training_frames(self, frames: Frames) -> Frames:
        return subsample_frames(super().select_training_frames(frames), self.max_frames)

    @override
    def fit_preprocessed(self, speakers: Sequence[Frames], rng: np.random.Generator) -> Model:
        return Model({}, [self.fit_speaker_preprocessed({}, frames, rng) for frames in speakers])

    @override
    def fit_speaker_preprocessed(self, background_model: Arrays, frames: Frames, rng: np.random.Generator) -> Arrays:
        return {"frames": frames}

    @override
    def build_preprocessed_scorer(self, model: Model) -> Scorer:
        sizes = np.array([len(speaker["frames"]) for speaker in model.speakers])
        speaker_labels = np.repeat(np.arange(len(sizes)), sizes)
        search = NearestNeighborSearch(np.concatenate([speaker["frames"] for speaker in model.speakers]))
        # If every stored frame voted, all probes would get the same vote fractions.
        k = self.k if self.vote == "majority" else min(self.k, max(1, len(speaker_labels) // 8))

        def score_probe(frames: Frames) -> Floats:
            vote_keys = np.arange(len(frames))[:, None] * len(sizes) + speaker_labels[search(frames, k)]
            unique_keys, votes = np.unique(vote_keys, return_counts=True)
            frame_indices, speakers = np.divmod(unique_keys, len(sizes))
            if self.vote == "share":
                # Normalize by stored frame count. The square root limits the influence of a few unanimous frames.
                frame_scores = np.sqrt(votes / k * (sizes.mean() / sizes[speakers]))
            else:
                frame_starts = np.searchsorted(frame_indices, np.arange(len(frames)))
                is_winner = votes == np.maximum.reduceat(votes, frame_starts)[frame_indices]
                # Tied speakers share the frame's score equally.
                frame_scores = is_winner / np.bincount(frame_indices, is_winner)[frame_indices]
            return np.bincount(speakers, frame_scores, len(sizes)) / len(frames)

        return score_probe
