import numpy as np
import pytest
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

from earmark_core.numerics.em import (
    compute_density_coefficients,
    compute_posteriors,
    expand_quadratic,
    fit_mixture,
    initialize_mixture,
)


@pytest.fixture
def frames(rng):
    return np.concatenate([rng.normal([-4, 0], [1, 0.5], (1500, 2)), rng.normal([3, 2], [0.5, 2], (500, 2))])


def test_densities_and_posteriors_match_their_definition(rng):
    weights, means, variances = rng.dirichlet([1, 1, 1]), rng.normal(size=(3, 2)), rng.uniform(1, 2, (3, 2))
    frames = rng.normal(size=(7, 2))
    terms = weights * norm.pdf(frames[:, None], means, np.sqrt(variances)).prod(axis=-1)
    mixture = {"weights": weights, "means": means, "variances": variances}
    log_densities, posteriors = compute_posteriors(compute_density_coefficients(mixture), expand_quadratic(frames))
    np.testing.assert_allclose(np.exp(log_densities), terms.sum(axis=1))
    np.testing.assert_allclose(posteriors, terms.T / terms.sum(axis=1))


def test_fit_mixture_recovers_true_parameters(frames):
    result = fit_mixture(frames, 2, 1e-6, max_steps=50)
    order = result.parameters["means"][:, 0].argsort()
    assert result.stop_reason == "converged"
    np.testing.assert_allclose(result.parameters["weights"][order], [0.75, 0.25], atol=0.01)
    np.testing.assert_allclose(result.parameters["means"][order], [[-4, 0], [3, 2]], atol=0.2)
    np.testing.assert_allclose(result.parameters["variances"][order], [[1, 0.25], [0.25, 4]], rtol=0.2)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_step_matches_scikit_learn(frames):
    initial, result = initialize_mixture(frames, 5, 0), fit_mixture(frames, 5, 0, max_steps=1)
    init_kwargs = {
        "weights_init": initial["weights"],
        "means_init": initial["means"],
        "precisions_init": 1 / initial["variances"],
    }
    reference = GaussianMixture(5, covariance_type="diag", max_iter=1, reg_covar=0, **init_kwargs).fit(frames)
    assert result.stop_reason == "step_limit"
    np.testing.assert_allclose(result.parameters["means"], reference.means_, atol=1e-5)
    np.testing.assert_allclose(result.parameters["variances"], reference.covariances_, atol=1e-5)
