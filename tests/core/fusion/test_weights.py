import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from earmark_core.fusion import weights
from earmark_core.fusion.weights import TrainingExamples


@pytest.fixture
def examples(rng):
    is_target = np.arange(600)[:, None] % 6 == np.arange(6)
    terms = rng.normal(np.array([2.0, 1.2, 0.6])[:, None, None] * is_target)
    return TrainingExamples.from_terms(
        np.where(rng.random(is_target.shape) < 0.25, np.nan, terms), is_target, comparable=False
    )


def build_design_matrix(examples):
    is_scored = examples.is_target | examples.is_non_target
    return examples.terms[:, is_scored].T, examples.is_target[is_scored]


@pytest.mark.parametrize("make_objective", [weights.make_cross_entropy_objective, weights.make_log_loss_objective])
def test_gradients_match_finite_differences(examples, make_objective):
    objective, point = make_objective(examples), {"coefficients": np.array([1, 0.3, 2]), "intercept": np.array([-1.0])}
    for name, gradient in objective(point)[1].items():
        for derivative, step in zip(gradient, 1e-6 * np.eye(len(gradient)), strict=True):
            difference = (
                objective(point | {name: point[name] + step})[0] - objective(point | {name: point[name] - step})[0]
            )
            assert derivative == pytest.approx(difference / 2e-6, abs=1e-6)


def test_logistic_regression_matches_scikit_learn(examples):
    weight_fit, expected = (
        weights.fit_logistic_weights(examples),
        LogisticRegression().fit(*build_design_matrix(examples)),
    )
    np.testing.assert_allclose(weight_fit.coefficients, expected.coef_[0], atol=0.05)
    assert weight_fit.intercept == pytest.approx(expected.intercept_[0], abs=0.1)


def test_fisher_weights_match_linear_discriminant_direction(examples):
    actual = weights.fit_fisher_weights(examples).coefficients
    expected = LinearDiscriminantAnalysis().fit(*build_design_matrix(examples)).coef_[0]
    np.testing.assert_allclose(actual / actual.sum(), expected / expected.sum(), atol=0.03)


def test_grid_search_finds_unique_error_free_weights():
    terms = np.array([[[1, 0], [0, 0.22]], [[0, 3.5], [1, 0]]])  # both trials are correct if 3.5 < w1 / w2 < 4.5
    is_target = np.array([[True, False]] * 2)
    weight_fit = weights.grid_search_weights(TrainingExamples.from_terms(terms, is_target, comparable=True))
    np.testing.assert_allclose(weight_fit.coefficients, [0.8, 0.2])


def test_gradient_training_lowers_its_cost_and_orders_the_classifiers(examples):
    weight_fit = weights.fit_gradient_weights(examples)
    assert weight_fit.optimize_result.costs[-1] < 0.9 * weight_fit.optimize_result.costs[0]
    assert np.all(np.diff(weight_fit.coefficients) < 0)
