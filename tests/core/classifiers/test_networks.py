import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics.pairwise import rbf_kernel

from earmark_core.arrays import l2_normalize
from earmark_core.classifiers.backpropagation import compute_cross_entropy, compute_logits, train_network
from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.mlp import Mlp
from earmark_core.classifiers.rbf import Rbf
from earmark_core.classifiers.tdnn import Tdnn


@pytest.mark.parametrize("sizes", [[3, 1], [3, 4, 1], [3, 5, 4, 3]])
def test_backpropagation_matches_finite_differences(sizes, rng):
    inputs, labels = rng.normal(size=(20, 3)), rng.integers(max(2, sizes[-1]), size=20)
    initial_parameters = train_network(sizes, lambda: (inputs, labels), 1, 0.1, rng).parameters
    network = {name: array.astype(np.float64) for name, array in initial_parameters.items()}
    for name, gradient in compute_cross_entropy(network, inputs, labels)[1].items():
        step = 1e-6 * rng.normal(size=gradient.shape)
        upper_loss, lower_loss = (
            compute_cross_entropy(network | {name: network[name] + offset}, inputs, labels)[0]
            for offset in (step, -step)
        )
        assert (upper_loss - lower_loss) / 2 == pytest.approx(np.vdot(gradient, step), rel=1e-5)


def test_hidden_layer_learns_xor(rng):
    inputs, labels = np.float32([[-1, -1], [-1, 1], [1, -1], [1, 1]]), np.array([0, 1, 1, 0])
    network = train_network([2, 16, 1], lambda: (inputs, labels), 200, 0.05, rng).parameters
    np.testing.assert_allclose(expit(compute_logits(network, inputs, 1))[:, 0], labels, atol=0.05)


def test_sigmoid_score_is_mean_output_of_speaker_network(rng):
    mlp = Mlp(output="sigmoid", n_units=4, speaker_steps=5)
    model = mlp.fit_preprocessed([rng.standard_normal((30, 3), np.float32) for _ in range(6)], rng)
    probe = rng.standard_normal((700, 3), np.float32)
    expected = [
        expit(
            np.maximum(probe @ speaker_model["weights0"] + speaker_model["biases0"], 0) @ speaker_model["weights1"]
            + speaker_model["biases1"]
        )
        for speaker_model in model.speakers
    ]
    np.testing.assert_allclose(mlp.build_preprocessed_scorer(model)(probe), np.mean(expected, axis=(1, 2)), rtol=1e-4)


def test_delayed_inputs_are_padded_with_first_frame():
    windows = Tdnn(n_delays=2, delay_frames=2).build_inputs(np.arange(6, dtype=np.float32)[:, None])
    assert windows.tolist() == [[0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 1, 0], [4, 2, 0], [5, 3, 1]]


def test_tdnn_discriminates_frame_order(rng):
    def generate_circular_trajectory(direction):
        angles = direction * 0.6 * np.arange(300) + rng.uniform(0, 6)
        return np.float32(np.c_[np.cos(angles), np.sin(angles)] + 0.1 * rng.normal(size=(300, 2)))

    tdnn = Tdnn(n_units=16)
    scorer = tdnn.build_scorer(
        tdnn.fit([EnrollmentFeatures([generate_circular_trajectory(direction)], [[]]) for direction in (1, -1)], rng)
    )
    np.testing.assert_allclose(
        [scorer(generate_circular_trajectory(1)), scorer(generate_circular_trajectory(-1))],
        [[1, -1], [-1, 1]],
        atol=0.1,
    )


def test_kernels_are_gaussian(rng):
    frames, kernels = rng.normal(size=(9, 4)), rng.normal(size=(5, 4))
    expected = l2_normalize(rbf_kernel(frames, kernels, gamma=1 / (2 * 0.5**2 * 4)))
    np.testing.assert_allclose(Rbf(width=0.5).compute_shared_outputs({"kernels": kernels}, frames), expected, atol=1e-9)


@pytest.mark.parametrize("network", [Mlp(n_units=16), Tdnn(output="sigmoid", n_units=8), Rbf(output="sigmoid")])
def test_added_speaker_is_identified_and_other_scores_are_unchanged(network, rng):
    def generate_utterance(speaker):
        return rng.standard_normal((100, 4), np.float32) + 3 * np.eye(4, dtype=np.float32)[speaker]

    model = network.fit([EnrollmentFeatures([generate_utterance(speaker)], [[]]) for speaker in range(3)], rng)
    extended_model = Model(
        model.background_model,
        [
            *model.speakers,
            network.fit_speaker(model.background_model, EnrollmentFeatures([generate_utterance(3)], [[]]), rng),
        ],
    )
    probe = generate_utterance(3)
    scores = network.build_scorer(extended_model)(probe)
    assert scores.argmax() == 3
    np.testing.assert_allclose(scores[:3], network.build_scorer(model)(probe), atol=1e-5)
