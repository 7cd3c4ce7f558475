"""A discrete hidden Markov model per speaker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np
from scipy.sparse import csr_array

from earmark_core.arrays import Arrays, Floats, Frames, Ints
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.classifiers.blocks import iter_chunks
from earmark_core.classifiers.hidden_markov import HiddenMarkov
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook
from earmark_core.numerics.markov import EmissionModel
from earmark_core.parameters import bounded_field


def _quantize_frames(frames: Frames, codebook: Floats) -> Ints:
    return np.concatenate([quantize_frames(chunk, codebook)[0] for chunk in iter_chunks(frames)])


@dataclass(frozen=True, kw_only=True)
class DiscreteHmm(HiddenMarkov):
    """HMM whose states emit codeword indices of a codebook that all speakers share.

    Parameters
    ----------
    n_symbols : int
        Codebook size.
    smoothing : float
        Pseudocount, in frames, per symbol and state.
    """

    paper: ClassVar[Mapping[str, Any]] = {"smoothing": 0.001, "degraded": False}

    n_symbols: int = bounded_field(512, 2, 1024, "Codewords in the shared codebook")
    smoothing: float = bounded_field(0.1, 0.001, 10, "Pseudocount added to every symbol in every state")

    @override
    def fit_background_model(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Arrays:
        speakers = [enrollment.concatenate_frames(include_augmented=self.degraded) for enrollment in enrollments]
        frames, _ = pool_frames(speakers, rng)
        return {"codebook": train_lbg_codebook(frames, self.n_symbols)}

    @override
    def initialize_emissions(
        self, background_model: Arrays, frames: Frames, states: Ints
    ) -> tuple[Arrays, EmissionModel]:
        labels = _quantize_frames(frames, background_model["codebook"])
        one_hot_labels = csr_array(
            (np.ones(len(labels)), (np.arange(len(labels)), labels)), (len(labels), self.n_symbols)
        )

        def update_emissions(occupancies: Floats) -> Arrays:
            counts = occupancies @ one_hot_labels + self.smoothing
            return {"log_symbols": np.log(counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)}

        def evaluate_emissions(model: Arrays) -> tuple[Floats, Callable[[Floats], Arrays]]:
            return model["log_symbols"][:, labels], update_emissions

        return update_emissions(np.eye(self.n_states)[:, states]), evaluate_emissions

    @override
    def build_log_emitter(self, background_model: Arrays, block: Arrays) -> Callable[[Frames], Floats]:
        table = np.ascontiguousarray(block["log_symbols"].transpose(2, 0, 1))
        return lambda frames: table[_quantize_frames(frames, background_model["codebook"])]
