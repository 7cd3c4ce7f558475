"""The accumulated nearest-neighbor distance between a probe and a speaker's frames (survey eq. 16, 17)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Model, Scorer
from earmark_core.classifiers.blocks import iter_chunks
from earmark_core.classifiers.codebooks import subsample_frames
from earmark_core.classifiers.preprocessing import MAX_FRAMES, NO_PREPROCESSING, PreprocessingClassifier
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.numerics.kmeans import compute_squared_distances
from earmark_core.parameters import bounded_field, option_field

_PROBE_FRAMES = 3000  # the cost of the probe's self-distance is quadratic in this


def compute_self_distance(frames: Frames) -> float:
    """Compute the mean squared distance from each frame to its nearest other frame.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)

    Returns
    -------
    float
        Zero for a single frame.
    """
    total, start = 0.0, 0
    for chunk in iter_chunks(frames if len(frames) > 1 else frames[:0]):
        distances = compute_squared_distances(chunk, frames)
        np.fill_diagonal(distances[:, start:], np.inf)
        total += float(distances.min(axis=1).sum())
        start += len(chunk)
    return total / len(frames)


@dataclass(frozen=True, kw_only=True)
class NnDistance(PreprocessingClassifier):
    """Classifier whose score is the negated nearest-neighbor distance of eq. 17.

    Parameters
    ----------
    reverse_weight, self_weight : float
        Weights of the speaker-to-probe term and of the two within-set terms.
    relative : bool
        Whether to subtract the score against a sample of the whole group.
    max_frames : int
        Limit on stored frames per speaker.
    """

    paper: ClassVar[Mapping[str, Any]] = NO_PREPROCESSING | {
        "reverse_weight": 1.0,
        "self_weight": 1.0,
        "relative": False,
        "max_frames": MAX_FRAMES,
    }

    reverse_weight: float = bounded_field(0.0, 0, 1, "Weight of the distance from the speaker's frames to the probe")
    self_weight: float = bounded_field(
        0.5, 0, 1, "Weight of the distances within the probe and within the speaker's frames"
    )
    relative: bool = option_field(True, "Subtract the probe's score against a sample of the whole group")
    max_frames: int = bounded_field(1000, 20, MAX_FRAMES, "Maximum number of frames stored per speaker")

    @override
    def fit_preprocessed(self, speakers: Sequence[Frames], rng: np.random.Generator) -> Model:
        background_model: Arrays = {}
        if self.relative:
            pooled_frames, _ = pool_frames(speakers, rng, self.max_frames)
            background_model = self.fit_speaker_preprocessed({}, pooled_frames, rng)
        return Model(background_model, [self.fit_speaker_preprocessed({}, frames, rng) for frames in speakers])

    @override
    def fit_speaker_preprocessed(self, background_model: Arrays, frames: Frames, rng: np.random.Generator) -> Arrays:
        stored_frames = subsample_frames(frames, self.max_frames)
        return {"frames": stored_frames, "self_distance": np.array([compute_self_distance(stored_frames)], np.float32)}

    @override
    def build_preprocessed_scorer(self, model: Model) -> Scorer:
        reference_models = [*model.speakers, model.background_model] if self.relative else model.speakers
        # |t - x|² = [t, |t|², 1]·[-2x, 1, |x|²], so one product gives a speaker's distances.
        lifted = [
            np.column_stack([frames, np.sum(frames**2, axis=1), np.ones_like(frames[:, 0])])
            for frames in (reference_model["frames"] for reference_model in reference_models)
        ]
        within_speakers = np.concatenate([reference_model["self_distance"] for reference_model in reference_models])

        def score_probe(frames: Frames) -> Floats:
            frames = subsample_frames(frames, _PROBE_FRAMES)
            probe = np.column_stack([-2 * frames, np.ones_like(frames[:, 0]), np.sum(frames**2, axis=1)])
            forward, reverse = np.array([_compute_cross_distances(probe, stored_frames) for stored_frames in lifted]).T
            self_distances = compute_self_distance(frames) + within_speakers
            distances = forward + self.reverse_weight * reverse - self.self_weight * self_distances  # eq. 17
            return distances[-1] - distances[:-1] if self.relative else -distances

        return score_probe


def _compute_cross_distances(probe: Floats, stored_frames: Floats) -> tuple[float, float]:
    """Compute the mean squared nearest-neighbor distance from the probe to the stored frames, and the reverse."""
    forward = 0.0
    reverse = np.full(len(stored_frames), np.inf, np.float32)
    for chunk in iter_chunks(probe, 128):
        distances = chunk @ stored_frames.T
        forward += float(distances.min(axis=1).sum())
        np.minimum(reverse, distances.min(axis=0), out=reverse)
    return forward / len(probe), float(reverse.mean())
