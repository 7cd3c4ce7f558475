"""Training of ADVQSI's subspace weights by gradient descent (thesis eq. 5.1 to 5.5). m is the number of subspaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from earmark_core.arrays import Arrays, Floats, Ints
from earmark_core.numerics.optimize import minimize_objective

MIN_WEIGHT = 0.05  # relative to a speaker's mean weight
MAX_EXPONENT = 8.0  # f is linear above this exponent, so that one outlying probe cannot overflow J
MAX_STEP = 0.5  # per weight; the gradient of a speaker added later can be far larger than the one that set Γ
REPORT_POINTS = 100


def compute_weighted_similarity(weights: Floats, totals: Floats) -> Floats:
    """Compute the weighted mean similarity (eq. 5.1 and 5.6).

    Parameters
    ----------
    weights : ndarray of shape (n_templates, m)
    totals : ndarray of shape (2, ..., n_templates, m)
        Each subspace's frame count n, and its summed similarity N·D.

    Returns
    -------
    ndarray of shape (..., n_templates)
    """
    counts, sums = np.einsum("...m,...m->...", weights, totals)
    return sums / counts


def _compute_similarity_gradient(weights: Floats, totals: Floats) -> Floats:
    """Compute the gradient of `compute_weighted_similarity` with respect to `weights` (after eq. 5.4)."""
    counts, sums = totals
    weighted_count = np.einsum("...m,...m->...", weights, counts)
    return (sums - counts * compute_weighted_similarity(weights, totals)[..., None]) / weighted_count[..., None]


@dataclass(frozen=True)
class DiscriminativeObjective:
    """The cost J of a set of probes, scored by trainable templates and then by any fixed templates.

    Parameters
    ----------
    totals : ndarray of shape (2, n_probes, n_trained, m)
        Subspace totals of each probe under each trainable template.
    non_target_totals : ndarray of shape (2, n_trained, m)
        Subspace totals of the speech whose similarity is subtracted from a template's scores.
    fixed_scores : ndarray of shape (n_probes, n_fixed)
        Scores under the fixed templates.
    speaker_labels : ndarray of shape (n_probes,)
        Index of each probe's target template.
    """

    totals: Floats
    non_target_totals: Floats
    fixed_scores: Floats
    speaker_labels: Ints

    def compute_scores(self, weights: Floats) -> Floats:
        """Score every probe under every template.

        Parameters
        ----------
        weights : ndarray of shape (n_trained, m)

        Returns
        -------
        ndarray of shape (n_probes, n_trained + n_fixed)
        """
        offsets = compute_weighted_similarity(weights, self.non_target_totals)
        return np.hstack([compute_weighted_similarity(weights, self.totals) - offsets, self.fixed_scores])

    def compute_margins(self, weights: Floats) -> Floats:
        """Compute the margins h_dis: each probe's target score minus each of its scores.

        Parameters
        ----------
        weights : ndarray of shape (n_trained, m)

        Returns
        -------
        ndarray of shape (n_probes, n_trained + n_fixed)
            Zero in the target's column.
        """
        scores = self.compute_scores(weights)
        return np.take_along_axis(scores, self.speaker_labels[:, None], axis=1) - scores

    def compute_cost(self, weights: Floats, alpha: float) -> tuple[float, Floats, float]:
        """Compute the cost J (eq. 5.2, with β = 0) and its gradient (eq. 5.3).

        Parameters
        ----------
        weights : ndarray of shape (n_trained, m)
        alpha : float
            α, in inverse score units.

        Returns
        -------
        cost : float
        gradient : ndarray of shape (n_trained, m)
        mean_margin : float
            Mean over the non-target templates.
        """
        margins = self.compute_margins(weights)
        target_indices = (np.arange(len(self.speaker_labels)), self.speaker_labels)
        exponents = -alpha * margins
        terms = np.exp(np.minimum(exponents, MAX_EXPONENT))
        terms[target_indices] = 0
        score_gradient = alpha * terms  # derivative of J with respect to each score (eq. 5.4)
        score_gradient[target_indices] = -score_gradient.sum(axis=1)
        score_gradient = score_gradient[:, : len(weights)]
        gradient = np.einsum("ps,psm->sm", score_gradient, _compute_similarity_gradient(weights, self.totals))
        gradient -= score_gradient.sum(axis=0)[:, None] * _compute_similarity_gradient(weights, self.non_target_totals)
        cost = np.sum(terms * (1 + np.maximum(exponents - MAX_EXPONENT, 0)))
        return float(cost), gradient, float(margins.sum() / (margins.size - len(margins)))


def scale_hyperparameters(objective: DiscriminativeObjective, alpha: float, gamma: float) -> Floats:
    """Convert scale-free hyperparameters to the thesis's α and Γ.

    Parameters
    ----------
    objective : DiscriminativeObjective
    alpha : float
        α times the root-mean-square initial margin.
    gamma : float
        Largest change of a weight in the first step.

    Returns
    -------
    ndarray of shape (2,)
        α and Γ.
    """
    initial_weights = np.ones(objective.non_target_totals.shape[1:])
    alpha /= max(np.sqrt(np.mean(objective.compute_margins(initial_weights) ** 2)), 1e-30)
    return np.array([alpha, gamma / max(np.abs(objective.compute_cost(initial_weights, alpha)[1]).max(), 1e-9)])


def train_weights(
    objective: DiscriminativeObjective, hyperparameters: Floats, max_steps: int
) -> tuple[Floats, dict[str, Any]]:
    """Train the subspace weights by eq. 5.5.

    Parameters
    ----------
    objective : DiscriminativeObjective
    hyperparameters : ndarray of shape (2,)
        α and Γ, from `scale_hyperparameters`.
    max_steps : int
        Maximum number of gradient steps.

    Returns
    -------
    weights : ndarray of shape (n_trained, m)
        Positive, with a mean of 1 per template.
    report : dict
        The curves of Figures 24 to 26, and the stop reason.
    """
    alpha, gamma = hyperparameters
    initial_weights = np.ones(objective.non_target_totals.shape[1:])
    margins, mean_weights = [], []

    def evaluate_objective(parameters: Arrays) -> tuple[float, Arrays]:
        cost, gradient, margin = objective.compute_cost(parameters["weights"], alpha)
        margins.append(margin)
        mean_weights.append(parameters["weights"].mean(axis=0).tolist())
        return cost, {"weights": gradient / max(1, gamma * np.abs(gradient).max() / MAX_STEP)}

    def constrain_weights(parameters: Arrays) -> Arrays:
        weights = np.maximum(parameters["weights"], MIN_WEIGHT)
        return {"weights": weights / weights.mean(axis=1, keepdims=True)}  # eq. 5.1 is scale-invariant

    result = minimize_objective(
        evaluate_objective,
        {"weights": initial_weights},
        learning_rate=gamma,
        max_steps=max_steps,
        adam=False,
        tolerance=1e-6,
        constrain=constrain_weights,
    )
    reported_steps = np.linspace(0, len(margins) - 1, min(len(margins), REPORT_POINTS)).astype(int).tolist()
    curves: dict[str, list[Any]] = {"cost": result.costs, "mean_margin": margins, "mean_weights": mean_weights}
    report = {name: [curve[step] for step in reported_steps] for name, curve in curves.items()}
    return result.parameters["weights"], report | {"iteration": reported_steps, "stopped": result.stop_reason}
