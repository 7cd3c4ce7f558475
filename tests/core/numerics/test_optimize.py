import numpy as np
import pytest

from earmark_core.numerics.optimize import minimize_objective

TARGET = np.array([3.0, -0.01])


def compute_quadratic_loss(parameters):
    error = parameters["x"] - TARGET
    return 1 + error @ error / 2, {"x": error}


def test_gradient_descent_matches_closed_form_and_does_not_mutate_input():
    initial_parameters = {"x": np.zeros(2)}
    result = minimize_objective(compute_quadratic_loss, initial_parameters, learning_rate=0.1, max_steps=5, adam=False)
    np.testing.assert_allclose(result.parameters["x"], TARGET * (1 - 0.9**5))
    np.testing.assert_allclose(result.costs, 1 + TARGET @ TARGET / 2 * 0.81 ** np.arange(5))
    assert result.stop_reason == "step_limit"
    assert not initial_parameters["x"].any()


@pytest.mark.parametrize(("anneal", "distance"), [(False, 0.4), (True, 0.25)])
def test_adam_step_equals_learning_rate_for_any_constant_gradient(anneal, distance):
    gradient = {"x": np.array([-1000.0, 0.01])}
    result = minimize_objective(
        lambda _: (0.0, gradient), {"x": np.zeros(2)}, learning_rate=0.1, max_steps=4, anneal=anneal
    )
    np.testing.assert_allclose(result.parameters["x"], [distance, -distance], rtol=1e-4)


def test_minimization_stops_when_cost_converges():
    result = minimize_objective(
        compute_quadratic_loss, {"x": np.zeros(2)}, learning_rate=0.5, max_steps=100, adam=False, tolerance=1e-10
    )
    assert result.stop_reason == "converged"
    np.testing.assert_allclose(result.parameters["x"], TARGET, atol=1e-4)


def test_projection_gives_constrained_minimum():
    result = minimize_objective(
        compute_quadratic_loss,
        {"x": np.ones(2)},
        learning_rate=0.2,
        max_steps=300,
        anneal=True,
        constrain=lambda p: {"x": p["x"].clip(min=0)},
    )
    np.testing.assert_allclose(result.parameters["x"], [3, 0], atol=1e-3)
