import numpy as np
import pytest

from earmark_core.decision.score_normalization import ScoreNormalizer


def test_cohort_normalization_is_invariant_to_a_common_offset(rng):
    normalizer = ScoreNormalizer.fit(rng.normal(size=(50, 30)), 30, use_cohort=True)
    scores = rng.normal(size=30)
    np.testing.assert_allclose(normalizer(scores + 7), normalizer(scores), atol=1e-9)
    assert normalizer(np.r_[6, scores[1:]])[0] == pytest.approx(6, rel=0.25)
