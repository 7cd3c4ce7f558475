"""Group vector quantization (survey 4.3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from earmark_core.arrays import Floats, Frames
from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.blocks import stack_arrays
from earmark_core.classifiers.vq import Vq
from earmark_core.numerics.kmeans import augment_codewords, augment_frames
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class Gvq(Vq):
    """VQ whose codebooks are refined on the segments that their mean distortion misclassifies.

    Parameters
    ----------
    run_frames, steps_per_speaker : int
        Frames per segment, and segments sampled per speaker.
    window : float
        Relative distortion margin within which a correctly classified segment also causes an update.
    rate : float
        Initial learning rate.
    """

    max_speakers: ClassVar[int | None] = 100

    codebook_size: int = bounded_field(64, 1, 256, "Codewords per speaker")
    run_frames: int = bounded_field(8, 1, 32, "Consecutive frames that are classified together")
    window: float = bounded_field(0.5, 0, 2, "Also update if a non-target's distortion is within this relative margin")
    rate: float = bounded_field(0.1, 0, 0.2, "Initial learning rate, which decays linearly to zero")
    steps_per_speaker: int = bounded_field(300, 1, 1000, "Segments sampled per speaker")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        codebooks = stack_arrays(super().fit(enrollments, rng).speakers)["codebook"]
        speakers = [enrollment.concatenate_frames() for enrollment in enrollments]
        speaker_labels = rng.permutation(len(speakers) * self.steps_per_speaker) % len(speakers)
        lifted_codewords = augment_codewords(codebooks)
        learning_rates = np.linspace(self.rate, 0, len(speaker_labels), endpoint=False)
        for speaker_label, learning_rate in zip(speaker_labels, learning_rates, strict=True):
            start = rng.integers(max(1, len(speakers[speaker_label]) - self.run_frames + 1))
            segment = speakers[speaker_label][start : start + self.run_frames]
            updated_indices = self.update_codebooks(codebooks, lifted_codewords, segment, speaker_label, learning_rate)
            lifted_codewords[updated_indices] = augment_codewords(codebooks[updated_indices])
        return Model({}, [{"codebook": codebook} for codebook in codebooks], {"stopped": "step_limit"})

    def update_codebooks(
        self, codebooks: Floats, lifted_codewords: Floats, segment: Frames, speaker_label: int, learning_rate: float
    ) -> list[int]:
        """Move the target's codewords toward a segment, and the nearest non-target's away from it.

        Nothing changes if the target's distortion is the lowest by more than the relative margin `window`.

        Parameters
        ----------
        codebooks : ndarray of shape (n_speakers, codebook_size, n_features)
            Updated in place.
        lifted_codewords : ndarray of shape (n_speakers, codebook_size, n_features + 2)
            `augment_codewords(codebooks)`; not updated.
        segment : ndarray of shape (n_frames, n_features)
        speaker_label : int
            Index of the target speaker.
        learning_rate : float
            Step as a fraction of the distance to the frames.

        Returns
        -------
        list of int
            Indices of the updated codebooks.
        """
        flat_codewords = lifted_codewords.reshape(-1, lifted_codewords.shape[2])
        distances = (augment_frames(segment) @ flat_codewords.T).reshape(len(segment), len(lifted_codewords), -1)
        mean_distortions = distances.min(axis=2).mean(axis=0)
        target_distortion = mean_distortions[speaker_label]
        mean_distortions[speaker_label] = np.inf
        non_target_index = int(mean_distortions.argmin())
        if mean_distortions[non_target_index] > (1 + self.window) * target_distortion:
            return []
        for speaker, step in (speaker_label, learning_rate), (non_target_index, -learning_rate):
            codewords = codebooks[speaker]
            codeword_indices = distances[:, speaker].argmin(axis=1)
            # Each codeword moves by the mean of its frames' updates.
            step_sizes = step / np.bincount(codeword_indices)[codeword_indices, None]
            updates = step_sizes * (segment - codewords[codeword_indices])
            np.add.at(codewords, codeword_indices, updates.astype(codewords.dtype))
        return [speaker_label, non_target_index]
