import numpy as np
import pytest

from earmark_core.decision.rule import CalibratedScores, apply_decision_rule

FALSE_MATCH_RATE = 0.0625  # exact in binary, as are the other boundary values


@pytest.mark.parametrize(
    ("p_value", "posteriors", "seconds", "options", "expected"),
    [
        (0.0625, [0.75, 0.25], 3.0, {}, ("match", None)),
        (0.01, [0.4], 0.5, {}, ("match", None)),
        (0.01, [0.74, 0.25], 3.0, {}, ("inconclusive", "close_speakers")),
        (0.01, [0.6, 0.01, 0.3], 3.0, {}, ("inconclusive", "close_speakers")),
        (0.01, [0.5, 0.5], 3.0, {"fusion_abstains": True}, ("inconclusive", "no_majority")),
        (0.5, [0.1], 3.0, {"fusion_abstains": True}, ("unknown", None)),
        (0.063, [0.5], 3.0, {}, ("inconclusive", "more_speech")),
        (0.1875, [0.5], 3.0, {}, ("inconclusive", "more_speech")),
        (0.188, [0.5], 3.0, {}, ("unknown", None)),
        (0.063, [0.5], 30.0, {"can_use_more_speech": False}, ("unknown", None)),
        (0.9, [0.0], 0.99, {}, ("inconclusive", "more_speech")),
        (0.9, [0.0], 1.0, {}, ("unknown", None)),
        (0.01, [1.0], 3.0, {"is_wrong_phrase": True}, ("unknown", "wrong_phrase")),
        (0.9, [0.0], 0.5, {"is_wrong_phrase": True}, ("unknown", "wrong_phrase")),
    ],
)
def test_decision_rule_boundaries_and_precedence(p_value, posteriors, seconds, options, expected):
    calibrated_scores = CalibratedScores(p_value, np.array(posteriors))
    assert apply_decision_rule(calibrated_scores, FALSE_MATCH_RATE, seconds, **options) == expected
