"""Learning vector quantization (survey 4.3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints
from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.blocks import stack_arrays
from earmark_core.classifiers.vq import Vq
from earmark_core.parameters import bounded_field


def train_lvq1(codebooks: Floats, frames: Frames, speaker_labels: Ints, learning_rates: Floats) -> Floats:
    """Apply Kohonen's LVQ1 rule to each frame in order.

    The nearest codeword moves toward the frame if both belong to the same speaker, and away from it otherwise.

    Parameters
    ----------
    codebooks : ndarray of shape (n_speakers, codebook_size, n_features)
        Initial codebooks; not modified.
    frames : ndarray of shape (n_frames, n_features)
    speaker_labels, learning_rates : ndarray of shape (n_frames,)
        Speaker index and learning rate of each frame.

    Returns
    -------
    ndarray of shape (n_speakers, codebook_size, n_features)
    """
    size = codebooks.shape[1]
    codewords = codebooks.reshape(-1, codebooks.shape[2]).copy()
    half_squared_norms = np.sum(codewords**2, axis=1) / 2
    for frame, speaker_label, learning_rate in zip(
        frames, speaker_labels.tolist(), learning_rates.tolist(), strict=True
    ):
        nearest = (half_squared_norms - codewords @ frame).argmin()
        codeword = codewords[nearest]
        codeword += (learning_rate if nearest // size == speaker_label else -learning_rate) * (frame - codeword)
        half_squared_norms[nearest] = codeword @ codeword / 2
    return codewords.reshape(codebooks.shape)


@dataclass(frozen=True, kw_only=True)
class Lvq(Vq):
    """VQ whose codebooks are refined by `train_lvq1`.

    Parameters
    ----------
    rate : float
        Initial learning rate.
    steps_per_speaker : int
        Frames sampled per speaker, with replacement.
    """

    max_speakers: ClassVar[int | None] = 100

    codebook_size: int = bounded_field(64, 1, 256, "Codewords per speaker")
    rate: float = bounded_field(0.03, 0, 0.2, "Initial learning rate, which decays linearly to zero")
    steps_per_speaker: int = bounded_field(1500, 1, 5000, "Frames sampled per speaker")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        codebooks = stack_arrays(super().fit(enrollments, rng).speakers)["codebook"]
        frames = np.concatenate(
            [rng.choice(enrollment.concatenate_frames(), self.steps_per_speaker) for enrollment in enrollments]
        )
        order = rng.permutation(len(frames))
        learning_rates = np.linspace(self.rate, 0, len(frames), endpoint=False)
        codebooks = train_lvq1(codebooks, frames[order], order // self.steps_per_speaker, learning_rates)
        return Model({}, [{"codebook": codebook} for codebook in codebooks], {"stopped": "step_limit"})
