"""A feed-forward network and its training by backpropagation (survey 5.1).

Layer i consists of `weights{i}`, of shape (n_inputs, n_outputs), and `biases{i}`, of shape (1, n_outputs). Hidden units
are ReLUs, and the last layer outputs logits.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit, softmax

from earmark_core.arrays import Arrays, Floats, Ints
from earmark_core.numerics.optimize import OptimizeResult, minimize_objective

BATCH_FRAMES = 256
_WEIGHT_DECAY = 1e-4


def compute_activations(network: Arrays, inputs: Floats, n_hidden: int) -> list[Floats]:
    """Compute the outputs of the hidden layers.

    Parameters
    ----------
    network : dict of str to ndarray
        Weights and biases, optionally with a leading axis of networks.
    inputs : ndarray of shape (n_samples, n_inputs)
    n_hidden : int
        Number of hidden layers.

    Returns
    -------
    list of ndarray of shape (..., n_samples, n_units)
        `inputs`, followed by the output of each hidden layer.
    """
    layers = [inputs]
    for index in range(n_hidden):
        layers.append(np.maximum(_compute_preactivations(network, layers[-1], index), 0))
    return layers


def compute_logits(network: Arrays, inputs: Floats, n_hidden: int) -> Floats:
    """Compute the outputs of the last layer.

    Parameters
    ----------
    network, inputs, n_hidden
        As in `compute_activations`.

    Returns
    -------
    ndarray of shape (..., n_samples, n_outputs)
    """
    return _compute_preactivations(network, compute_activations(network, inputs, n_hidden)[-1], n_hidden)


def _compute_preactivations(network: Arrays, inputs: Floats, index: int) -> Floats:
    preactivations = inputs @ network[f"weights{index}"]
    preactivations += network[f"biases{index}"]
    return preactivations


def compute_cross_entropy(network: Arrays, inputs: Floats, labels: Ints) -> tuple[float, Arrays]:
    """Compute the cross-entropy loss with weight decay, and its gradient.

    Parameters
    ----------
    network : dict of str to ndarray
        A single output is a sigmoid for label 1; several outputs are a softmax.
    inputs : ndarray of shape (n_samples, n_inputs)
    labels : ndarray of shape (n_samples,)
        Class indices.

    Returns
    -------
    loss : float
        In nats per sample.
    gradient : dict of str to ndarray
        Same keys and shapes as `network`.
    """
    n_hidden = len(network) // 2 - 1
    layers = compute_activations(network, inputs, n_hidden)
    preactivations = _compute_preactivations(network, layers[-1], n_hidden)
    if preactivations.shape[1] == 1:
        errors = expit(preactivations) - labels[:, None].astype(preactivations.dtype)
        target_probabilities = 1 - np.abs(errors)
    else:
        errors = softmax(preactivations, axis=1)
        target_indices = (np.arange(len(labels)), labels)
        target_probabilities = errors[target_indices]
        errors[target_indices] -= 1
    errors /= len(labels)
    loss = -np.log(target_probabilities + 1e-12).mean()
    gradient = {}
    for index in reversed(range(n_hidden + 1)):
        weights = network[f"weights{index}"]
        loss += _WEIGHT_DECAY / 2 * np.vdot(weights, weights)
        gradient[f"weights{index}"] = layers[index].T @ errors + _WEIGHT_DECAY * weights
        gradient[f"biases{index}"] = errors.sum(axis=0, keepdims=True)
        if index:
            errors = np.dot(errors, weights.T) * (layers[index] > 0)
    return float(loss), gradient


def train_network(
    layer_sizes: Sequence[int],
    sample_batch: Callable[[], tuple[Floats, Ints]],
    max_steps: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> OptimizeResult:
    """Train a randomly initialized network with Adam.

    Parameters
    ----------
    layer_sizes : sequence of int
        Number of inputs, of units in each hidden layer, and of outputs.
    sample_batch : callable
        Returns (n_samples, n_inputs) inputs and their (n_samples,) labels.
    max_steps : int
        Maximum number of minibatches.
    learning_rate : float
        Learning rate before annealing.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    OptimizeResult
        Its `parameters` are the network.
    """
    initial_parameters: Arrays = {}
    for index, (n_inputs, n_outputs) in enumerate(pairwise(layer_sizes)):
        initial_parameters[f"weights{index}"] = rng.standard_normal((n_inputs, n_outputs), np.float32) / n_inputs**0.5
        initial_parameters[f"biases{index}"] = np.zeros((1, n_outputs), np.float32)
    return minimize_objective(
        lambda network: compute_cross_entropy(network, *sample_batch()),
        initial_parameters,
        learning_rate=learning_rate,
        max_steps=max_steps,
        anneal=True,
    )
