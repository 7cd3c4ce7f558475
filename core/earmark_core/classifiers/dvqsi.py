"""Discriminative vector quantization (thesis chapter 3)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Frames
from earmark_core.classifiers.base import Model
from earmark_core.classifiers.codebooks import MAX_FRAMES, get_thesis_front_end_parameters, subsample_frames
from earmark_core.classifiers.pairwise_elimination import (
    PairwiseComparison,
    PairwiseElimination,
    compute_subspace_distortions,
    compute_variation,
)
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook


@dataclass(frozen=True, kw_only=True)
class Dvqsi(PairwiseElimination):
    """DVQSI: one segmentation for all speakers, and subspace weights per pair.

    The parameters are those of `PairwiseElimination`.
    """

    paper: ClassVar[Mapping[str, Any]] = {
        "codebook_size": 64,
        "n_subspaces": 8,
        "h": 1.0,
        "features": get_thesis_front_end_parameters(hop_ms=4),
    }
    max_speakers: ClassVar[int | None] = 100

    @override
    def fit_pairs(self, speakers: Sequence[Frames]) -> Model:
        centroids = train_lbg_codebook(subsample_frames(np.concatenate(speakers), MAX_FRAMES), self.n_subspaces)
        segmented = [(frames, quantize_frames(frames, centroids)[0]) for frames in speakers]
        results = [self.train_subspace_codebooks(*segmentation) for segmentation in segmented]
        codebooks, is_trained = map(np.stack, zip(*results, strict=True))
        speaker_models = []
        for speaker_index, (frames, subspace_indices) in enumerate(segmented):
            distortions = is_trained * compute_subspace_distortions(frames, subspace_indices, codebooks)[1]
            variation = compute_variation(distortions[speaker_index], distortions)
            speaker_models.append({"subspace_codebooks": codebooks[speaker_index], "variation": variation})
        return Model({"centres": centroids}, speaker_models)

    @override
    def build_comparison_factory(self, model: Model) -> Callable[[Frames], PairwiseComparison]:
        codebooks = np.stack([speaker_model["subspace_codebooks"] for speaker_model in model.speakers])

        def prepare_comparison(frames: Frames) -> PairwiseComparison:
            subspace_indices, _ = quantize_frames(frames, model.background_model["centres"])
            counts, distortions = compute_subspace_distortions(frames, subspace_indices, codebooks)
            return lambda first, second: (counts, distortions[[first, second]])

        return prepare_comparison
