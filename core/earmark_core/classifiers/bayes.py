"""The Bayes discriminant with one full-covariance Gaussian per speaker and equal priors (survey 4.1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.densities import compute_pooled_variance
from earmark_core.parameters import bounded_field, option_field


def _compute_moments(frames: Frames) -> Floats:
    """Compute the mean of [x, 1][x, 1]ᵀ, in which a Gaussian's mean log density is linear."""
    homogeneous_frames = np.column_stack([frames, np.ones(len(frames))])
    return homogeneous_frames.T @ homogeneous_frames / len(frames)


@dataclass(frozen=True, kw_only=True)
class Bayes(Classifier):
    """Gaussian classifier whose score is the log density in nats per frame.

    Parameters
    ----------
    ridge : float
        Covariance regularization, relative to the within-speaker variance.
    degraded : bool
        Whether to also train on augmented clips.
    """

    paper: ClassVar[Mapping[str, Any]] = {"ridge": 0.001, "degraded": False}

    ridge: float = bounded_field(0.05, 0.001, 10, "Fraction of the within-speaker variance added to the diagonal")
    degraded: bool = option_field(True, "Also train on augmented clips")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        background_model = {"variance": compute_pooled_variance(enrollments)}
        return Model(
            background_model, [self.fit_speaker(background_model, enrollment, rng) for enrollment in enrollments]
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        frames = enrollment.concatenate_frames(include_augmented=self.degraded)
        covariance = np.cov(frames.T, bias=True) + np.diag(self.ridge * background_model["variance"])
        centering_matrix = np.column_stack([np.eye(len(covariance)), -frames.mean(axis=0)])
        quadratic_form = centering_matrix.T @ np.linalg.solve(covariance, centering_matrix)
        quadratic_form[-1, -1] += np.linalg.slogdet(2 * np.pi * covariance).logabsdet
        return {"discriminant": -0.5 * quadratic_form}  # eq. 5, as a quadratic form in [x, 1]

    @override
    def build_scorer(self, model: Model) -> Scorer:
        discriminants = np.array([speaker_model["discriminant"].ravel() for speaker_model in model.speakers])
        return lambda frames: discriminants @ _compute_moments(frames).ravel()  # eq. 7
