"""The Bayes discriminant with a Parzen-window density for each speaker (survey 4.1, eqs. 11–15)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import compute_mean_outputs
from earmark_core.classifiers.densities import build_mixture_scorer, compute_pooled_variance
from earmark_core.classifiers.sampling import sample_frames
from earmark_core.parameters import bounded_field, option_field

_CUBE_PSEUDOCOUNT = 0.5  # samples added to every hypercube, so that an empty one has a finite log density


def _compute_log_cube_fractions(speaker_model: Arrays, frames: Frames) -> Floats:
    """Compute the (1, n_frames) log of k/n (eq. 12), for frames and samples in units of the hypercube's edge."""
    inside = np.ones((len(frames), speaker_model["columns"].shape[1]), bool)
    for values, column in zip(frames.T[..., None], speaker_model["columns"], strict=True):
        inside &= column >= values - 0.5
        inside &= column <= values + 0.5
    return np.log((inside.sum(axis=1) + _CUBE_PSEUDOCOUNT) / inside.shape[1])[None]


@dataclass(frozen=True, kw_only=True)
class Parzen(Classifier):
    """Kernel density classifier whose score is the log density in nats per frame.

    Parameters
    ----------
    window : {"gaussian", "hypercube"}
        Kernel shape.
    width : float
        Kernel standard deviation, in within-speaker standard deviations.
    n_samples : int
        Frames stored per speaker.
    degraded : bool
        Whether to also train on augmented clips.
    """

    paper: ClassVar[Mapping[str, Any]] = {"window": "hypercube", "width": 1.0, "degraded": False}

    window: Literal["gaussian", "hypercube"] = option_field("gaussian", "Kernel shape")
    width: float = bounded_field(0.5, 0.05, 5, "Kernel standard deviation, relative to the within-speaker one")
    n_samples: int = bounded_field(384, 1, 4096, "Frames stored per speaker; repeated if the speaker has fewer")
    degraded: bool = option_field(True, "Also sample frames from augmented clips")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        background_model = {"variance": compute_pooled_variance(enrollments)}
        return Model(
            background_model, [self.fit_speaker(background_model, enrollment, rng) for enrollment in enrollments]
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        samples = sample_frames(enrollment.concatenate_frames(include_augmented=self.degraded), self.n_samples, rng)
        return {"samples": np.resize(samples, (self.n_samples, samples.shape[1]))}

    @override
    def build_scorer(self, model: Model) -> Scorer:
        variance = self.width**2 * model.background_model["variance"]
        if self.window == "gaussian":
            weights = np.full(self.n_samples, 1 / self.n_samples, np.float32)
            variances = np.broadcast_to(variance, (self.n_samples, len(variance)))
            mixtures = [
                {"weights": weights, "means": speaker_model["samples"], "variances": variances}
                for speaker_model in model.speakers
            ]
            return build_mixture_scorer(mixtures)
        edge_lengths = np.sqrt(12 * variance)
        speaker_models = [
            {"columns": np.ascontiguousarray((speaker_model["samples"] / edge_lengths).T)}
            for speaker_model in model.speakers
        ]
        log_volume = np.log(edge_lengths).sum()

        def score_probe(frames: Frames) -> Floats:
            log_fractions = compute_mean_outputs(_compute_log_cube_fractions, speaker_models, frames / edge_lengths)
            return log_fractions - log_volume  # eq. 13

        return score_probe
