"""DVQSI with a unique segmentation per pair of speakers (thesis chapter 4)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Model
from earmark_core.classifiers.blocks import stack_arrays
from earmark_core.classifiers.codebooks import get_thesis_front_end_parameters, subsample_frames
from earmark_core.classifiers.pairwise_elimination import (
    T2_DESCRIPTION,
    PairwiseComparison,
    PairwiseElimination,
    compute_subspace_distortions,
    compute_variation,
)
from earmark_core.classifiers.segmentation import assign_subspaces, fit_segmentation
from earmark_core.numerics.kmeans import quantize_frames
from earmark_core.parameters import bounded_field

MAX_PAIR_FRAMES = 1500  # per speaker: each pair's nearest-neighbor search is quadratic in this


@dataclass(frozen=True, kw_only=True)
class DvqsiU(PairwiseElimination):
    """DVQSI-U: a segmentation, subspace codebooks and weights per pair of speakers.

    The parameters are those of `PairwiseElimination`, with `t2` enabled by default.
    """

    paper: ClassVar[Mapping[str, Any]] = {
        "codebook_size": 64,
        "n_subspaces": 4,
        "h": 1.0,
        "t2": 3.0,
        "features": get_thesis_front_end_parameters(hop_ms=8),
    }
    max_speakers: ClassVar[int | None] = 50

    t2: float = bounded_field(3.0, 0, 100, T2_DESCRIPTION)

    @override
    def fit_pairs(self, speakers: Sequence[Frames]) -> Model:
        speakers = [subsample_frames(frames, MAX_PAIR_FRAMES) for frames in speakers]
        pair_models = {}
        for first, second in combinations(range(len(speakers)), 2):
            pair_models[first, second], pair_models[second, first] = self._fit_pair(speakers[first], speakers[second])
        # Placeholder for a speaker paired with itself.
        zero_model = {name: np.zeros_like(array) for name, array in pair_models[0, 1].items()}
        speaker_indices = range(len(speakers))
        speaker_models = [
            stack_arrays([pair_models.get((target, non_target), zero_model) for non_target in speaker_indices])
            for target in speaker_indices
        ]
        return Model({}, speaker_models)

    def _fit_pair(self, *pair: Frames) -> list[Arrays]:
        nearest_distances = np.concatenate(
            [quantize_frames(target, non_target)[1] for target, non_target in (pair, pair[::-1])]
        )
        speaker_labels = np.repeat([0, 1], [len(frames) for frames in pair])
        planes = fit_segmentation(np.concatenate(pair), -nearest_distances, self.n_subspaces, speaker_labels)
        segmented = [(frames, assign_subspaces(frames, planes[None])[0]) for frames in pair]
        results = [self.train_subspace_codebooks(*segmentation) for segmentation in segmented]
        codebooks, is_trained = map(np.stack, zip(*results, strict=True))
        distortions = [
            is_trained * compute_subspace_distortions(*segmentation, codebooks)[1] for segmentation in segmented
        ]
        return [
            {
                "planes": planes,
                "subspace_codebooks": codebooks[target],
                "variation": compute_variation(speaker_distortions[target], speaker_distortions[1 - target]),
            }
            for target, speaker_distortions in enumerate(distortions)
        ]

    @override
    def build_comparison_factory(self, model: Model) -> Callable[[Frames], PairwiseComparison]:
        def compare_pair(frames: Frames, first: Arrays, second: Arrays) -> tuple[Floats, Floats]:
            subspace_indices = assign_subspaces(frames, first["planes"][second["place"]])[0]
            codebooks = [
                target["subspace_codebooks"][non_target["place"]]
                for target, non_target in ((first, second), (second, first))
            ]
            return compute_subspace_distortions(frames, subspace_indices, np.concatenate(codebooks))

        return lambda frames: lambda first, second: compare_pair(frames, model.speakers[first], model.speakers[second])
