"""Gradient-based minimization."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from earmark_core.arrays import Arrays

type Objective = Callable[[Arrays], tuple[float, Arrays]]  # maps parameters to (cost, gradient)
type StopReason = Literal["converged", "step_limit"]


@dataclass(frozen=True)
class OptimizeResult:
    """Result of `minimize_objective`.

    Parameters
    ----------
    parameters : dict of str to ndarray
        Final parameters.
    costs : list of float
        Objective value before each step.
    stop_reason : {"converged", "step_limit"}
    """

    parameters: Arrays
    costs: list[float]
    stop_reason: StopReason


def minimize_objective(
    objective: Objective,
    initial_parameters: Arrays,
    *,
    learning_rate: float,
    max_steps: int,
    adam: bool = True,
    anneal: bool = False,
    tolerance: float = 0.0,
    constrain: Callable[[Arrays], Arrays] | None = None,
) -> OptimizeResult:
    """Minimize an objective by Adam or plain gradient descent.

    Parameters
    ----------
    objective : Objective
        Maps parameters to the cost and its gradients, keyed by parameter name. It may sample a minibatch.
    initial_parameters : dict of str to ndarray
        Not modified.
    learning_rate : float
    max_steps : int
        Maximum number of iterations.
    adam : bool
        Whether to use Adam.
    anneal : bool
        Whether the learning rate decays linearly to 0.
    tolerance : float
        Iteration stops when the relative change in the cost is below this.
    constrain : callable, optional
        Projects the parameters onto the feasible set after each step.
    """
    parameters = dict(initial_parameters)
    first_moment = {name: np.zeros_like(value) for name, value in initial_parameters.items()}
    second_moment = {name: np.zeros_like(value) for name, value in initial_parameters.items()}
    costs: list[float] = []
    for step in range(1, max_steps + 1):
        cost, gradient = objective(parameters)
        costs.append(float(cost))
        if step > 1 and abs(costs[-2] - cost) < tolerance * abs(cost):
            return OptimizeResult(parameters, costs, "converged")
        step_size = learning_rate * (1 - (step - 1) / max_steps) if anneal else learning_rate
        for name, direction in gradient.items():
            if adam:
                first_moment[name] += 0.1 * (direction - first_moment[name])
                second_moment[name] += 0.001 * (direction**2 - second_moment[name])
                gradient_rms = np.sqrt(second_moment[name] / (1 - 0.999**step))
                direction = first_moment[name] / (1 - 0.9**step) / (gradient_rms + 1e-8)
            parameters[name] = parameters[name] - step_size * direction
        if constrain:
            parameters = constrain(parameters)
    return OptimizeResult(parameters, costs, "step_limit")
