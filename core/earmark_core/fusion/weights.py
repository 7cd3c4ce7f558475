"""Estimation of the classifier weights of a weighted sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy import linalg, optimize, special

from earmark_core.arrays import Arrays, Bools, Floats
from earmark_core.numerics.optimize import Objective, OptimizeResult, minimize_objective

_GRID_POINTS = 400
_WEIGHT_VARIANCE_PENALTY = 0.003  # shrinks toward equal weights: held-out enrollment clips are easier than real calls


@dataclass(frozen=True, eq=False)
class TrainingExamples:
    """Trials with a target score and at least one non-target score, scaled to a standard deviation of about 1.

    Parameters
    ----------
    terms : ndarray of shape (n_classifiers, n_trials, n_speakers)
        Scaled terms of the sum, 0 where a speaker was not scored.
    is_target, is_non_target : ndarray of shape (n_trials, n_speakers)
        Both are false where a speaker was not scored.
    scales : ndarray of shape (n_classifiers,)
        Factors applied to the terms; 0 for a classifier whose terms are constant within each trial.
    """

    terms: Floats
    is_target: Bools
    is_non_target: Bools
    scales: Floats

    @classmethod
    def from_terms(cls, terms: Floats, is_target: Bools, *, comparable: bool) -> TrainingExamples | None:
        """Select the usable trials and scale their terms.

        Parameters
        ----------
        terms : ndarray of shape (n_classifiers, n_trials, n_speakers)
            NaN where a speaker was not scored.
        is_target : ndarray of shape (n_trials, n_speakers)
            Mask of the target speakers.
        comparable : bool
            Whether the terms already have a common scale, in which case all classifiers share one factor.

        Returns
        -------
        TrainingExamples or None
            None if no trial is usable or no classifier's terms vary.
        """
        is_scored = ~np.isnan(terms[0])
        is_usable = np.any(is_scored & is_target, axis=1) & np.any(is_scored & ~is_target, axis=1)
        if not is_usable.any():
            return None
        terms, is_scored, is_target = terms[:, is_usable], is_scored[is_usable], is_target[is_usable]
        stds = np.sqrt(np.nanvar(terms, axis=2).mean(axis=1))
        has_variance = stds > 1e-12 * np.nanmax(np.abs(terms), axis=(1, 2))
        scales = np.divide(1, stds.mean() if comparable else stds, out=np.zeros_like(stds), where=has_variance)
        scaled = np.ascontiguousarray(np.where(is_scored, terms, 0) * scales[:, None, None])
        return cls(scaled, is_target, is_scored & ~is_target, scales) if has_variance.any() else None

    @property
    def margins(self) -> Floats:
        """Each speaker's term minus the target's, of shape (n_classifiers, n_trials, n_speakers)."""
        return self.terms - self.terms[:, self.is_target][..., None]


@dataclass(frozen=True, eq=False)
class WeightFit:
    """Result of weight estimation.

    Parameters
    ----------
    coefficients : ndarray of shape (n_classifiers,)
        Non-negative weights of the scaled terms.
    intercept : float
        Nonzero only for logistic regression.
    optimize_result : OptimizeResult or None
        Loss curve and stop reason of gradient training.
    """

    coefficients: Floats
    intercept: float = 0.0
    optimize_result: OptimizeResult | None = None


def fit_fisher_weights(examples: TrainingExamples) -> WeightFit:
    """Fit Fisher's discriminant between targets and non-targets, constrained to non-negative weights.

    Parameters
    ----------
    examples : TrainingExamples
    """
    is_scored = examples.is_target | examples.is_non_target
    centered = examples.terms - examples.terms.mean(axis=2, where=is_scored, keepdims=True)
    target_terms, non_target_terms = centered[:, examples.is_target], centered[:, examples.is_non_target]
    scatter = np.cov(target_terms, bias=True) + np.cov(non_target_terms, bias=True) + 0.01 * np.eye(len(centered))
    cholesky_factor = linalg.cholesky(scatter)
    mean_difference = target_terms.mean(axis=1) - non_target_terms.mean(axis=1)
    whitened_mean_difference = linalg.solve_triangular(cholesky_factor, mean_difference, trans="T")
    return WeightFit(optimize.nnls(cholesky_factor, whitened_mean_difference)[0])


def grid_search_weights(examples: TrainingExamples) -> WeightFit:
    """Search a grid on the simplex for the fewest top-1 errors. Ties go to the point nearest to equal weights.

    Parameters
    ----------
    examples : TrainingExamples
    """
    n_classifiers = len(examples.terms)
    n_steps = max(
        (steps for steps in range(1, 21) if comb(steps + n_classifiers - 1, steps) <= _GRID_POINTS), default=1
    )
    combinations = combinations_with_replacement(range(n_classifiers), n_steps)
    grid_weights = [np.bincount(combination, minlength=n_classifiers) / n_steps for combination in combinations]
    grid = sorted([np.full(n_classifiers, 1 / n_classifiers), *grid_weights], key=lambda point: point @ point)
    margins = examples.margins.reshape(n_classifiers, -1)

    def count_errors(point: Floats) -> int:
        outscores_target = (point @ margins).reshape(examples.is_non_target.shape) >= 0
        return int(np.any(outscores_target & examples.is_non_target, axis=1).sum())

    return WeightFit(min(grid, key=count_errors))


def fit_gradient_weights(examples: TrainingExamples) -> WeightFit:
    """Minimize the target speaker's cross-entropy, a smooth surrogate of the error count (thesis 7.2).

    Parameters
    ----------
    examples : TrainingExamples
    """
    n_classifiers = len(examples.terms)
    initial_parameters = {"coefficients": np.full(n_classifiers, 2 / n_classifiers)}
    return _minimize_non_negative(make_cross_entropy_objective(examples), initial_parameters)


def fit_logistic_weights(examples: TrainingExamples) -> WeightFit:
    """Fit the intercept α and coefficients β of a logistic regression of target against non-target (thesis 2.4).

    Parameters
    ----------
    examples : TrainingExamples
    """
    n_classifiers, terms = len(examples.terms), examples.terms
    # Centering on the target mean nearly decouples α from β, which speeds up convergence.
    target_mean = terms[:, examples.is_target].mean(axis=1)
    objective = make_log_loss_objective(replace(examples, terms=terms - target_mean[:, None, None]))
    initial_parameters = {"coefficients": np.full(n_classifiers, 2 / n_classifiers), "intercept": np.zeros(1)}
    weight_fit = _minimize_non_negative(objective, initial_parameters)
    return replace(weight_fit, intercept=weight_fit.intercept - float(weight_fit.coefficients @ target_mean))


def make_cross_entropy_objective(examples: TrainingExamples) -> Objective:
    """Build the mean softmax cross-entropy of the targets, with a penalty on the variance of the weights.

    Parameters
    ----------
    examples : TrainingExamples

    Returns
    -------
    Objective
        Function of "coefficients", of shape (n_classifiers,).
    """
    n_trials = len(examples.is_target)
    margins = examples.margins.reshape(len(examples.terms), -1)
    logit_mask = np.where(examples.is_target | examples.is_non_target, 0, -np.inf)
    penalty = len(margins) * (_WEIGHT_VARIANCE_PENALTY + 1 / n_trials)

    def compute_loss(parameters: Arrays) -> tuple[float, Arrays]:
        coefficients = parameters["coefficients"]
        logits = (coefficients @ margins).reshape(logit_mask.shape) + logit_mask
        max_logits = logits.max(axis=1, keepdims=True)
        odds = np.exp(logits - max_logits)
        totals = odds.sum(axis=1, keepdims=True)
        deviations = coefficients - coefficients.mean()
        loss = np.mean(np.log(totals) + max_logits) + penalty * (deviations @ deviations) / 2
        return float(loss), {"coefficients": margins @ (odds / totals).ravel() / n_trials + penalty * deviations}

    return compute_loss


def make_log_loss_objective(examples: TrainingExamples) -> Objective:
    """Build the L2-regularized binary log loss per trial.

    Parameters
    ----------
    examples : TrainingExamples

    Returns
    -------
    Objective
        Function of "coefficients", of shape (n_classifiers,), and "intercept", of shape (1,).
    """
    is_scored, n_trials = examples.is_target | examples.is_non_target, len(examples.is_target)
    terms, labels = np.ascontiguousarray(examples.terms[:, is_scored]), examples.is_target[is_scored]

    def compute_loss(parameters: Arrays) -> tuple[float, Arrays]:
        coefficients = parameters["coefficients"]
        logits = coefficients @ terms + parameters["intercept"]
        residuals = special.expit(logits) - labels
        # A unit Gaussian prior keeps β finite when the examples are separable.
        loss = np.logaddexp(0, logits).sum() - logits[labels].sum() + coefficients @ coefficients / 2
        gradients = {"coefficients": terms @ residuals + coefficients, "intercept": residuals.sum(keepdims=True)}
        return float(loss) / n_trials, {name: gradient / n_trials for name, gradient in gradients.items()}

    return compute_loss


def _minimize_non_negative(objective: Objective, initial_parameters: Arrays) -> WeightFit:
    def clip_coefficients(parameters: Arrays) -> Arrays:
        return parameters | {"coefficients": np.maximum(parameters["coefficients"], 0)}

    result = minimize_objective(
        objective,
        initial_parameters,
        learning_rate=0.15,
        max_steps=80,
        anneal=True,
        constrain=clip_coefficients,
    )
    return WeightFit(result.parameters["coefficients"], float(np.sum(result.parameters.get("intercept", 0))), result)


LEARNERS: dict[str, Callable[[TrainingExamples], WeightFit]] = {
    "fisher": fit_fisher_weights,
    "exhaustive": grid_search_weights,
    "gradient": fit_gradient_weights,
    "logistic": fit_logistic_weights,
}
