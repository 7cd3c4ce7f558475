"""Frame preprocessing for the network, tree and nearest-neighbor classifiers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.parameters import bounded_field, option_field

NO_PREPROCESSING: dict[str, Any] = {"mean_removal": 0.0, "whitening": 0.0, "degraded": False}
HIGH_RESOLUTION_FRONT_END: dict[str, Any] = {"n_coefficients": 30, "n_filters": 40, "low_hz": 100.0}
MAX_FRAMES = 12_000  # per speaker; more frames cost time and gain little accuracy
SEGMENT_FRAMES = 100  # about a second of speech


def define_whitening_field(default: float) -> float:
    """Declare the `whitening` dataclass field with the given `default`."""
    return bounded_field(default, 0, 1, "Whitening strength, from 0 (none) to 1 (full)")


@dataclass(frozen=True, kw_only=True)
class PreprocessingClassifier(Classifier):
    """Base class that centers frames on the group and scales them to unit mean variance, to suit any front end.

    Parameters
    ----------
    mean_removal : float
        Fraction of each utterance's mean that is subtracted.
    whitening : float
        Exponent of the whitening transform, from 0 (none) to 1 (full).
    degraded : bool
        Whether to also train on augmented clips.
    """

    mean_removal: float = bounded_field(0.3, 0, 1, "Fraction of the utterance mean subtracted for channel compensation")
    whitening: float = define_whitening_field(0.3)
    degraded: bool = option_field(True, "Also train on augmented clips")

    @abstractmethod
    def fit_preprocessed(self, speakers: Sequence[Frames], rng: np.random.Generator) -> Model:
        """Implement `fit` on preprocessed frames.

        Parameters
        ----------
        speakers : sequence of ndarray of shape (n_frames, n_features)
            Training frames of each speaker.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        Model
        """

    @abstractmethod
    def fit_speaker_preprocessed(self, background_model: Arrays, frames: Frames, rng: np.random.Generator) -> Arrays:
        """Implement `fit_speaker` on preprocessed frames.

        Parameters
        ----------
        background_model : dict of str to ndarray
            `Model.background_model` of a fitted model.
        frames : ndarray of shape (n_frames, n_features)
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        dict of str to ndarray
            The speaker model.
        """

    @abstractmethod
    def build_preprocessed_scorer(self, model: Model) -> Scorer:
        """Implement `build_scorer` for preprocessed probes.

        Parameters
        ----------
        model : Model
            The fitted model.

        Returns
        -------
        Scorer
        """

    def select_training_frames(self, frames: Frames) -> Frames:
        """Select the frames of one speaker that are used for training.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_features)

        Returns
        -------
        ndarray of shape (n_selected, n_features)
            At most `MAX_FRAMES` frames, in evenly spaced contiguous segments.
        """
        if len(frames) <= MAX_FRAMES:
            return frames
        # Keep contiguous segments, because some classifiers use adjacent frames.
        starts = np.linspace(0, len(frames) - SEGMENT_FRAMES, MAX_FRAMES // SEGMENT_FRAMES).astype(int)
        return frames[np.add.outer(starts, np.arange(SEGMENT_FRAMES)).ravel()]

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        speakers = [self._collect_training_frames(enrollment) for enrollment in enrollments]
        transform = self._fit_transform(speakers)
        model = self.fit_preprocessed([_project_frames(transform, frames) for frames in speakers], rng)
        return Model(transform | model.background_model, model.speakers, model.report)

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        frames = _project_frames(background_model, self._collect_training_frames(enrollment))
        return self.fit_speaker_preprocessed(background_model, frames, rng)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        score = self.build_preprocessed_scorer(model)
        return lambda probe: score(_project_frames(model.background_model, self._subtract_mean(probe)))

    def _subtract_mean(self, utterance: Frames) -> Frames:
        return utterance - self.mean_removal * _compute_mean(utterance) if self.mean_removal else utterance

    def _collect_training_frames(self, enrollment: EnrollmentFeatures) -> Frames:
        clips = enrollment.get_utterances(include_augmented=self.degraded)
        return self.select_training_frames(np.concatenate([self._subtract_mean(clip) for clip in clips if len(clip)]))

    def _fit_transform(self, speakers: Sequence[Frames]) -> Arrays:
        means = np.array([_compute_mean(frames) for frames in speakers], np.float64)
        center = means.mean(axis=0)
        centered_speakers = (frames - center.astype(np.float32) for frames in speakers)
        covariances = [frames.T @ frames / len(frames) for frames in centered_speakers]
        total_covariance = np.array(covariances, np.float64).mean(axis=0)
        axes = np.eye(len(center))
        if self.whitening:
            # Shrinking to the diagonal keeps a covariance of few frames, or of dependent features, invertible.
            shrinkage = 0.01 + len(center) / sum(map(len, speakers))
            variances, axes = np.linalg.eigh(total_covariance + np.diag(shrinkage * total_covariance.diagonal()))
            axes /= np.maximum(variances, 1e-9 * variances.max() + 1e-12) ** (self.whitening / 2)
            # Rotating to the principal axes of the speaker means preserves distances and helps axis-aligned splits.
            axes = axes @ np.linalg.svd((means - center) @ axes)[2].T
        axes /= np.sqrt(np.trace(axes.T @ total_covariance @ axes) / len(center) + 1e-12)
        return {"centre": center.astype(np.float32), "axes": axes.astype(np.float32)}


def _compute_mean(frames: Frames) -> Floats:
    """Compute the column means as a matrix product, which is several times faster than `mean(axis=0)`."""
    return np.full(len(frames), 1 / len(frames), frames.dtype) @ frames


def _project_frames(transform: Arrays, frames: Frames) -> Frames:
    return (frames - transform["centre"]) @ transform["axes"]
