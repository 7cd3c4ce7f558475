import numpy as np
import pytest
from scipy import stats

from earmark_core.decision.trade_off import compute_joint_pass_rate


@pytest.mark.parametrize("correlation", [0, 0.5, 0.85])
def test_joint_pass_rate_matches_scipy(rng, correlation):
    margins = rng.normal(0, 1.5, (10, 2))
    expected = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]], seed=0).cdf(margins)
    np.testing.assert_allclose(compute_joint_pass_rate(margins.T, correlation), expected, atol=1e-4)
