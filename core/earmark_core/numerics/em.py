"""Expectation-maximization (EM), and Gaussian mixtures with diagonal covariances (survey 4.4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook
from earmark_core.numerics.optimize import StopReason

type Mixture = Arrays  # "weights" (..., n_components), "means" and "variances" (..., n_components, n_features)


@dataclass(frozen=True)
class EmResult:
    """Result of EM training.

    Parameters
    ----------
    parameters : dict of str to ndarray
        Parameters after the last iteration.
    log_likelihoods : list of float
        Mean log-likelihood per frame before each iteration, in nats.
    stop_reason : {"converged", "step_limit"}
    """

    parameters: Arrays
    log_likelihoods: list[float]
    stop_reason: StopReason


def run_em(
    run_em_step: Callable[[Arrays], tuple[float, Arrays]],
    initial_parameters: Arrays,
    max_steps: int,
    tolerance: float = 0.01,
) -> EmResult:
    """Run EM iterations until the log-likelihood converges.

    Parameters
    ----------
    run_em_step : callable
        Maps parameters to their mean log-likelihood per frame and the updated parameters.
    initial_parameters : dict of str to ndarray
    max_steps : int
        Maximum number of iterations.
    tolerance : float
        Training stops when an iteration gains less than this, in nats per frame.
    """
    parameters = initial_parameters
    log_likelihoods: list[float] = []
    for _ in range(max_steps):
        log_likelihood, parameters = run_em_step(parameters)
        log_likelihoods.append(float(log_likelihood))
        if len(log_likelihoods) > 1 and log_likelihoods[-1] - log_likelihoods[-2] < tolerance:
            return EmResult(parameters, log_likelihoods, "converged")
    return EmResult(parameters, log_likelihoods, "step_limit")


def summarize_em_results(results: Sequence[EmResult]) -> dict[str, Any]:
    """Build the training report of a model.

    Parameters
    ----------
    results : sequence of EmResult

    Returns
    -------
    dict
        Each run's log-likelihood curve under "log_likelihoods", and its stop reason under "stopped".
    """
    return {
        "log_likelihoods": [result.log_likelihoods for result in results],
        "stopped": [result.stop_reason for result in results],
    }


def expand_quadratic(frames: Frames) -> Floats:
    """Expand each frame x to [1, x, x²].

    Gaussian log densities are linear in these terms, and their sums are the sufficient statistics.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)

    Returns
    -------
    ndarray of shape (n_frames, 1 + 2 * n_features)
    """
    return np.hstack([np.ones((len(frames), 1), frames.dtype), frames, frames**2])


def compute_density_coefficients(mixture: Mixture) -> Floats:
    """Compute the coefficients whose product with `expand_quadratic(frames)` is the log of each term of eq. 18.

    Parameters
    ----------
    mixture : Mixture
        One mixture, or several stacked on the leading axes.

    Returns
    -------
    ndarray of shape (..., n_components, 1 + 2 * n_features)
    """
    means, variances = mixture["means"], mixture["variances"]
    constant = np.log(mixture["weights"]) - 0.5 * (np.log(2 * np.pi * variances) + means**2 / variances).sum(axis=-1)
    return np.concatenate([constant[..., None], means / variances, -0.5 / variances], axis=-1)


def compute_posteriors(density_coefficients: Floats, expanded_frames: Floats) -> tuple[Floats, Floats]:
    """Run the E-step for one or more mixtures.

    Parameters
    ----------
    density_coefficients : ndarray of shape (..., n_components, 1 + 2 * n_features)
        Output of `compute_density_coefficients`.
    expanded_frames : ndarray of shape (n_frames, 1 + 2 * n_features)
        Output of `expand_quadratic`.

    Returns
    -------
    log_densities : ndarray of shape (..., n_frames)
    posteriors : ndarray of shape (..., n_components, n_frames)
    """
    *component_shape, n_terms = density_coefficients.shape
    joint = (density_coefficients.reshape(-1, n_terms) @ expanded_frames.T).reshape(*component_shape, -1)
    max_log_density = joint.max(axis=-2, keepdims=True)
    joint -= max_log_density
    np.exp(np.maximum(joint, -50, out=joint), out=joint)  # smaller values would become slow subnormal numbers
    total = joint.sum(axis=-2, keepdims=True)
    joint /= total
    return (max_log_density + np.log(total))[..., 0, :], joint


def estimate_mixture_parameters(statistics: Floats, variance_floor: Floats | float) -> Mixture:
    """Run the M-step for one or more mixtures.

    Parameters
    ----------
    statistics : ndarray of shape (..., n_components, 1 + 2 * n_features)
        Posterior-weighted sums of the expanded frames.
    variance_floor : ndarray of shape (n_features,) or float
        Lower bound on the variances.
    """
    counts = statistics[..., :1] + 1e-6
    means, squares = np.split(statistics[..., 1:] / counts, 2, axis=-1)
    return {
        "weights": (counts / counts.sum(axis=-2, keepdims=True))[..., 0],
        "means": means,
        "variances": np.maximum(squares - means**2, variance_floor),
    }


def initialize_mixture(frames: Frames, n_components: int, variance_floor: Floats | float) -> Mixture:
    """Fit one Gaussian per k-means cluster. The centroids are trained on a subsample of the frames.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    n_components : int
    variance_floor : ndarray of shape (n_features,) or float
        Lower bound on the variances.
    """
    subsample = frames[:: 1 + len(frames) // (40 * n_components)]
    labels, _ = quantize_frames(frames, train_lbg_codebook(subsample, n_components))
    statistics = (labels == np.arange(n_components)[:, None]) @ expand_quadratic(frames)
    return estimate_mixture_parameters(statistics, variance_floor)


def fit_mixture(frames: Frames, n_components: int, variance_floor: Floats | float, max_steps: int) -> EmResult:
    """Fit a Gaussian mixture by EM, initialized by k-means.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    n_components : int
    variance_floor : ndarray of shape (n_features,) or float
        Lower bound on the variances.
    max_steps : int
        Maximum number of iterations.

    Returns
    -------
    EmResult
        Its `parameters` are the `Mixture`.
    """
    expanded_frames = expand_quadratic(frames)

    def run_em_step(mixture: Mixture) -> tuple[float, Mixture]:
        log_densities, posteriors = compute_posteriors(compute_density_coefficients(mixture), expanded_frames)
        return float(log_densities.mean()), estimate_mixture_parameters(posteriors @ expanded_frames, variance_floor)

    return run_em(run_em_step, initialize_mixture(frames, n_components, variance_floor), max_steps)
