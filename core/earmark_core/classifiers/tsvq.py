"""Tree-structured vector quantization (thesis 2.3.1).

A tree has the shape (n_nodes, breadth, n_features), in heap order: codeword j of node i leads to node i·breadth + j +
1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, compute_mean_outputs, stack_arrays
from earmark_core.classifiers.codebooks import (
    MAX_FRAMES,
    VQ_FRONT_END_PARAMETERS,
    get_thesis_front_end_parameters,
    subsample_frames,
)
from earmark_core.numerics.kmeans import augment_codewords, augment_frames, quantize_frames, train_lbg_codebook
from earmark_core.parameters import bounded_field

MAX_LEAVES = 512


@dataclass(frozen=True, kw_only=True)
class Tsvq(Classifier):
    """VQ that compares a frame with one node's codewords per level. The score is the negated mean distortion.

    Parameters
    ----------
    breadth, depth : int
        Codewords per node, and number of levels. `breadth ** depth` is at most `MAX_LEAVES`.
    """

    features: ClassVar[Mapping[str, Any]] = VQ_FRONT_END_PARAMETERS
    paper: ClassVar[Mapping[str, Any]] = {
        "breadth": 2,
        "depth": 6,
        "features": get_thesis_front_end_parameters(hop_ms=8),
    }

    breadth: int = bounded_field(8, 2, 16, "Codewords per node (m)")
    depth: int = bounded_field(2, 1, 9, "Tree depth (d)")

    def __post_init__(self) -> None:
        if self.breadth**self.depth > MAX_LEAVES:
            raise ValueError(
                f"breadth ** depth must be at most {MAX_LEAVES}, got breadth={self.breadth} and depth={self.depth}"
            )

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        return Model({}, [self.fit_speaker({}, enrollment, rng) for enrollment in enrollments])

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        node_frames = [subsample_frames(enrollment.concatenate_frames(), MAX_FRAMES)]
        tree = []
        for node in range((self.breadth**self.depth - 1) // (self.breadth - 1)):
            frames = node_frames[node]
            tree.append(train_lbg_codebook(frames, self.breadth))
            codeword_indices, _ = quantize_frames(frames, tree[-1])
            # A codeword with no assigned frames is repeated throughout its subtree.
            node_frames += [
                frames[codeword_indices == j] if j in codeword_indices else codeword[None]
                for j, codeword in enumerate(tree[-1])
            ]
        return {"tree": np.stack(tree)}

    @override
    def build_scorer(self, model: Model) -> Scorer:
        blocks = [
            {"trees": augment_codewords(block["tree"])} for block in combine_in_blocks(stack_arrays, model.speakers)
        ]
        return lambda frames: -compute_mean_outputs(self._compute_distortions, blocks, augment_frames(frames))

    def _compute_distortions(self, block: Arrays, lifted_frames: Frames) -> Floats:
        trees = block["trees"]
        speakers = np.arange(len(trees))[:, None]
        nodes = np.zeros((len(trees), len(lifted_frames)), int)
        for _ in range(self.depth):
            distances = np.einsum("stjd,td->stj", trees[speakers, nodes], lifted_frames)
            nodes = nodes * self.breadth + distances.argmin(axis=2) + 1
        return distances.min(axis=2)
