"""The base class of the MLP, TDNN and RBF classifiers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, override

import numpy as np
from scipy.special import expit

from earmark_core.arrays import Arrays, Floats, Frames, Ints, l2_normalize
from earmark_core.classifiers.backpropagation import BATCH_FRAMES, compute_logits, train_network
from earmark_core.classifiers.base import Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, compute_mean_outputs, iter_chunks, stack_arrays
from earmark_core.classifiers.preprocessing import SEGMENT_FRAMES, PreprocessingClassifier
from earmark_core.classifiers.sampling import pool_frames, sample_frames
from earmark_core.parameters import bounded_field, option_field

_NETWORKS_PER_BLOCK = 4
_NON_TARGET_FRAMES = 6000


@dataclass(frozen=True, kw_only=True)
class NeuralClassifier(PreprocessingClassifier):
    """Layers shared by the group, followed by an output model per speaker.

    Parameters
    ----------
    output : {"discriminant", "sigmoid"}
        Score by the cosine of whitened mean activations, or by the mean output of a one-vs-rest network.
    ridge : float
        Regularization of the whitening, in mean variances.
    speaker_steps : int
        Minibatches per one-vs-rest network.
    """

    output: Literal["discriminant", "sigmoid"] = option_field(
        "discriminant", "Linear discriminant on the mean activations, or a one-vs-rest network per speaker"
    )
    ridge: float = bounded_field(0.1, 0.001, 100, "Regularization of the discriminant's covariance, in mean variances")
    speaker_steps: int = bounded_field(400, 1, 1000, "Minibatches for each speaker's sigmoid network")

    def build_inputs(self, frames: Frames) -> Floats:
        """Build the network's input for each frame; by default, the frame itself.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_features)

        Returns
        -------
        ndarray of shape (n_frames, n_inputs)
        """
        return frames

    @abstractmethod
    def train_shared_layers(
        self, speakers: Sequence[Floats], rng: np.random.Generator
    ) -> tuple[Arrays, dict[str, Any]]:
        """Train the layers that all speakers share.

        Parameters
        ----------
        speakers : sequence of ndarray of shape (n_frames, n_inputs)
            Network inputs of each speaker.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        parameters : dict of str to ndarray
        report : dict
            JSON-serializable training report.
        """

    @abstractmethod
    def compute_shared_outputs(self, background_model: Arrays, inputs: Floats) -> Floats:
        """Compute the activations of the last shared layer.

        Parameters
        ----------
        background_model : dict of str to ndarray
            `Model.background_model` of a fitted model.
        inputs : ndarray of shape (n_frames, n_inputs)

        Returns
        -------
        ndarray of shape (n_frames, n_units)
        """

    @property
    def speaker_layer_sizes(self) -> list[int]:
        """Sizes of the hidden layers in a speaker's sigmoid network."""
        return []

    @override
    def fit_preprocessed(self, speakers: Sequence[Frames], rng: np.random.Generator) -> Model:
        inputs = [self.build_inputs(frames) for frames in speakers]
        background_model, report = self.train_shared_layers(inputs, rng)
        if self.output == "sigmoid":
            background_model["rivals"], speaker_labels = pool_frames(inputs, rng, _NON_TARGET_FRAMES)
            non_target_outputs = self.compute_shared_outputs(background_model, background_model["rivals"])
            speaker_models = [
                self._train_sigmoid_network(
                    background_model, speaker_inputs, non_target_outputs[speaker_labels != index], rng
                )
                for index, speaker_inputs in enumerate(inputs)
            ]
            return Model(background_model, speaker_models, report | {"speakers_stopped": "step_limit"})
        segment_means = [self._compute_segment_means(background_model, speaker_inputs) for speaker_inputs in inputs]
        # Whitening by the within-speaker covariance of segments attenuates phonetic and channel variability.
        residuals = np.concatenate([means - means.mean(axis=0) for means in segment_means]).astype(np.float64)
        variances, axes = np.linalg.eigh(residuals.T @ residuals)
        ridge = self.ridge + len(variances) / len(residuals)  # with few segments the covariance is rank-deficient
        stds = np.sqrt(variances / max(variances.mean(), 1e-9) + ridge)
        background_model["output_centre"] = np.mean([means.mean(axis=0) for means in segment_means], axis=0)
        background_model["output_axes"] = (axes / stds).astype(np.float32)
        speaker_models = [{"unit": _compute_direction(background_model, means)} for means in segment_means]
        return Model(background_model, speaker_models, report)

    @override
    def fit_speaker_preprocessed(self, background_model: Arrays, frames: Frames, rng: np.random.Generator) -> Arrays:
        inputs = self.build_inputs(frames)
        if self.output == "sigmoid":
            non_target_outputs = self.compute_shared_outputs(background_model, background_model["rivals"])
            return self._train_sigmoid_network(background_model, inputs, non_target_outputs, rng)
        return {"unit": _compute_direction(background_model, self._compute_segment_means(background_model, inputs))}

    @override
    def build_preprocessed_scorer(self, model: Model) -> Scorer:
        background_model = model.background_model
        if self.output == "discriminant":
            speaker_directions = np.array([speaker["unit"] for speaker in model.speakers])

            def score_discriminant(frames: Frames) -> Floats:
                segment_means = self._compute_segment_means(background_model, self.build_inputs(frames))
                return speaker_directions @ _compute_direction(background_model, segment_means)

            return score_discriminant
        blocks = combine_in_blocks(stack_arrays, model.speakers, _NETWORKS_PER_BLOCK)

        def compute_outputs(networks: Arrays, activations: Floats) -> Floats:
            return expit(compute_logits(networks, activations, len(self.speaker_layer_sizes))[..., 0])

        def score_probe(frames: Frames) -> Floats:
            totals = []
            for chunk in iter_chunks(self.build_inputs(frames)):
                activations = self.compute_shared_outputs(background_model, chunk)
                totals.append(len(chunk) * compute_mean_outputs(compute_outputs, blocks, activations))
            return np.sum(totals, axis=0) / len(frames)

        return score_probe

    def _compute_segment_means(self, background_model: Arrays, inputs: Floats) -> Floats:
        segments = np.array_split(inputs, max(1, len(inputs) // SEGMENT_FRAMES))
        return np.array([self.compute_shared_outputs(background_model, segment).mean(axis=0) for segment in segments])

    def _train_sigmoid_network(
        self, background_model: Arrays, inputs: Floats, non_target_outputs: Floats, rng: np.random.Generator
    ) -> Arrays:
        """Train a one-vs-rest network with label 1 for the target and 0 for non-targets (Fig. 9)."""
        target_outputs = self.compute_shared_outputs(background_model, sample_frames(inputs, _NON_TARGET_FRAMES, rng))
        labels = np.repeat([1, 0], BATCH_FRAMES // 2)

        def sample_batch() -> tuple[Floats, Ints]:
            halves = [
                class_outputs[rng.integers(len(class_outputs), size=BATCH_FRAMES // 2)]
                for class_outputs in (target_outputs, non_target_outputs)
            ]
            return np.concatenate(halves), labels

        learning_rate = 0.02 if self.speaker_layer_sizes else 0.2  # a single layer has a convex loss
        layer_sizes = [target_outputs.shape[1], *self.speaker_layer_sizes, 1]
        return train_network(layer_sizes, sample_batch, self.speaker_steps, learning_rate, rng).parameters


def _compute_direction(background_model: Arrays, segment_means: Floats) -> Floats:
    return l2_normalize(
        (segment_means.mean(axis=0) - background_model["output_centre"]) @ background_model["output_axes"]
    )
