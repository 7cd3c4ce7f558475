"""Vector quantization (thesis 2.3.1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, stack_arrays
from earmark_core.classifiers.codebooks import (
    MAX_FRAMES,
    VQ_FRONT_END_PARAMETERS,
    build_codebook_search,
    get_thesis_front_end_parameters,
    subsample_frames,
)
from earmark_core.numerics.kmeans import train_lbg_codebook
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class Vq(Classifier):
    """One LBG codebook per speaker. The score is the negated mean squared Euclidean distortion.

    Parameters
    ----------
    codebook_size : int
        Codewords per speaker.
    """

    features: ClassVar[Mapping[str, Any]] = VQ_FRONT_END_PARAMETERS
    paper: ClassVar[Mapping[str, Any]] = {"codebook_size": 64, "features": get_thesis_front_end_parameters(hop_ms=8)}

    codebook_size: int = bounded_field(64, 1, 512, "Codewords per speaker")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        return Model({}, [self.fit_speaker({}, enrollment, rng) for enrollment in enrollments])

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        frames = subsample_frames(enrollment.concatenate_frames(), MAX_FRAMES)
        return {"codebook": train_lbg_codebook(frames, self.codebook_size)}

    @override
    def build_scorer(self, model: Model) -> Scorer:
        searches = [
            build_codebook_search(block["codebook"]) for block in combine_in_blocks(stack_arrays, model.speakers)
        ]
        return lambda frames: -np.concatenate([search(frames).mean(axis=1) for search in searches])
