"""A continuous hidden Markov model per speaker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, Ints
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.classifiers.blocks import iter_chunks, stack_arrays
from earmark_core.classifiers.densities import compute_pooled_variance
from earmark_core.classifiers.hidden_markov import HiddenMarkov
from earmark_core.numerics.em import (
    compute_density_coefficients,
    compute_posteriors,
    estimate_mixture_parameters,
    expand_quadratic,
    initialize_mixture,
)
from earmark_core.numerics.markov import EmissionModel
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class Hmm(HiddenMarkov):
    """HMM whose states emit from diagonal Gaussian mixtures.

    Parameters
    ----------
    n_components : int
        Gaussians per state.
    variance_floor : float
        Relative to the within-speaker variance.
    """

    paper: ClassVar[Mapping[str, Any]] = {"variance_floor": 0.01, "degraded": False}

    n_components: int = bounded_field(4, 1, 32, "Diagonal Gaussians per state")
    variance_floor: float = bounded_field(0.3, 0.001, 2, "Minimum variance, relative to the within-speaker variance")

    @override
    def fit_background_model(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Arrays:
        return {"variance": compute_pooled_variance(enrollments)}

    @override
    def initialize_emissions(
        self, background_model: Arrays, frames: Frames, states: Ints
    ) -> tuple[Arrays, EmissionModel]:
        floor = self.variance_floor * background_model["variance"]
        quadratic_terms = expand_quadratic(frames)
        mixtures = [
            initialize_mixture(frames[states == state] if state in states else frames, self.n_components, floor)
            for state in range(self.n_states)
        ]

        def evaluate_emissions(model: Arrays) -> tuple[Floats, Callable[[Floats], Arrays]]:
            log_densities, posteriors = compute_posteriors(compute_density_coefficients(model), quadratic_terms)
            return log_densities, lambda occupancies: estimate_mixture_parameters(
                posteriors * occupancies[:, None] @ quadratic_terms, floor
            )

        return stack_arrays(mixtures), evaluate_emissions

    @override
    def build_log_emitter(self, background_model: Arrays, block: Arrays) -> Callable[[Frames], Floats]:
        terms = compute_density_coefficients(block)
        return lambda frames: np.concatenate(
            [compute_posteriors(terms, expand_quadratic(chunk))[0].transpose(2, 0, 1) for chunk in iter_chunks(frames)]
        )
