"""The multilayer perceptron (survey 5.1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Ints
from earmark_core.classifiers.backpropagation import BATCH_FRAMES, compute_activations, train_network
from earmark_core.classifiers.networks import NeuralClassifier
from earmark_core.classifiers.preprocessing import HIGH_RESOLUTION_FRONT_END, NO_PREPROCESSING
from earmark_core.parameters import bounded_field

_CURVE_POINTS = 50


@dataclass(frozen=True, kw_only=True)
class Mlp(NeuralClassifier):
    """Perceptron whose shared hidden layers are trained to classify the group's speakers.

    With `output="sigmoid"` no layer is shared, and each speaker's network has one hidden layer.

    Parameters
    ----------
    n_units, n_layers : int
        Width and number of the hidden layers.
    steps : int
        Maximum number of minibatches for the shared layers.
    input_noise : float
        Standard deviation of the training noise; inputs have unit mean variance.
    """

    features: ClassVar[Mapping[str, Any]] = HIGH_RESOLUTION_FRONT_END
    paper: ClassVar[Mapping[str, Any]] = NO_PREPROCESSING | {
        "output": "sigmoid",
        "n_units": 128,
        "features": {"n_coefficients": 10, "lifter": 0.0},
    }

    n_units: int = bounded_field(256, 2, 512, "Units per hidden layer")
    n_layers: int = bounded_field(2, 1, 3, "Shared hidden layers; a speaker's sigmoid network has one")
    steps: int = bounded_field(2000, 1, 6000, "Maximum number of minibatches for the shared layers")
    input_noise: float = bounded_field(
        0.2, 0, 1, "Standard deviation of the input noise when training the shared layers"
    )

    @property
    @override
    def speaker_layer_sizes(self) -> list[int]:
        return [self.n_units]

    @override
    def train_shared_layers(
        self, speakers: Sequence[Floats], rng: np.random.Generator
    ) -> tuple[Arrays, dict[str, Any]]:
        if self.output == "sigmoid":
            return {}, {}
        inputs = np.concatenate(speakers)
        sizes = np.array([len(speaker_inputs) for speaker_inputs in speakers])
        starts = np.cumsum(sizes) - sizes

        def sample_batch() -> tuple[Floats, Ints]:
            labels = rng.integers(len(sizes), size=BATCH_FRAMES)
            batch_inputs = inputs[starts[labels] + rng.integers(sizes[labels])]
            return batch_inputs + self.input_noise * rng.standard_normal(batch_inputs.shape, np.float32), labels

        # About 20 epochs at most, which limits overfitting on little speech.
        steps = min(self.steps, 50 + 20 * len(inputs) // BATCH_FRAMES)
        layer_sizes = [inputs.shape[1], *[self.n_units] * self.n_layers, len(sizes)]
        result = train_network(layer_sizes, sample_batch, steps, 0.005, rng)
        # The softmax layer is discarded, so that `fit` and `fit_speaker` derive speaker models in the same way.
        hidden_parameters = {
            name: array for name, array in result.parameters.items() if not name.endswith(str(self.n_layers))
        }
        loss_curve = [float(part.mean()) for part in np.array_split(np.array(result.costs), min(steps, _CURVE_POINTS))]
        return hidden_parameters, {"costs": loss_curve, "steps": steps, "stopped": result.stop_reason}

    @override
    def compute_shared_outputs(self, background_model: Arrays, inputs: Floats) -> Floats:
        return inputs if self.output == "sigmoid" else compute_activations(background_model, inputs, self.n_layers)[-1]
