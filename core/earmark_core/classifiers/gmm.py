"""A Gaussian mixture per speaker, trained by EM on that speaker's frames only (survey 4.4)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.densities import build_mixture_scorer, compute_pooled_variance
from earmark_core.numerics.em import EmResult, fit_mixture, summarize_em_results
from earmark_core.parameters import bounded_field, option_field


@dataclass(frozen=True, kw_only=True)
class Gmm(Classifier):
    """Diagonal Gaussian mixture classifier whose score is the log density in nats per frame.

    Parameters
    ----------
    n_components, max_steps : int
        Gaussians per speaker, and the EM iteration limit.
    variance_floor : float
        Relative to the within-speaker variance.
    degraded : bool
        Whether to also train on augmented clips.
    """

    paper: ClassVar[Mapping[str, Any]] = {"n_components": 32, "variance_floor": 0.01, "degraded": False}

    n_components: int = bounded_field(32, 1, 256, "Diagonal Gaussians per speaker")
    variance_floor: float = bounded_field(0.3, 0.001, 2, "Minimum variance, relative to the within-speaker variance")
    max_steps: int = bounded_field(15, 1, 100, "Maximum number of EM iterations")
    degraded: bool = option_field(True, "Also train on augmented clips")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        background_model = {"variance": compute_pooled_variance(enrollments)}
        em_results = [self._fit_speaker_mixture(background_model, enrollment) for enrollment in enrollments]
        return Model(
            background_model, [em_result.parameters for em_result in em_results], summarize_em_results(em_results)
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        return self._fit_speaker_mixture(background_model, enrollment).parameters

    def _fit_speaker_mixture(self, background_model: Arrays, enrollment: EnrollmentFeatures) -> EmResult:
        frames = enrollment.concatenate_frames(include_augmented=self.degraded)
        return fit_mixture(
            frames, self.n_components, self.variance_floor * background_model["variance"], self.max_steps
        )

    @override
    def build_scorer(self, model: Model) -> Scorer:
        return build_mixture_scorer(model.speakers)
