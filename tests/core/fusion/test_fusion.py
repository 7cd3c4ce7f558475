from contextlib import suppress
from itertools import product
from typing import get_args

import numpy as np
import pytest

from earmark_core.fusion.fusion import Fusion, MeasureName, Rule, Weighting

RULES = get_args(Rule)
PROBABILITIES = np.array([[0.5, 0.3, 0.2], [0.6, 0.4, 0.0], [0.01, 0.9, 0.09]])


def iterate_valid_configs():
    for rule, measure, weighting in product(RULES, get_args(MeasureName), get_args(Weighting)):
        with suppress(ValueError):
            yield Fusion(rule=rule, measure=measure, weighting=weighting)


def generate_trials(rng, n_trials, n_speakers=10, d_primes=(1.8, 1.5, 1.5), missing_fraction=0.0):
    """Simulate independent classifiers with very different score scales."""
    target_indices = rng.integers(n_speakers, size=n_trials)
    scores = rng.normal(np.array(d_primes)[:, None, None] * (target_indices[:, None] == np.arange(n_speakers)))
    scores = scores * np.array([1, 300, 0.01])[:, None, None] - 50
    return np.where(rng.random(scores.shape[1:]) < missing_fraction, np.nan, scores), target_indices


def compute_top1_error(fuser, scores, target_indices):
    columns = np.arange(scores.shape[2])
    return np.mean([fuser(probe_scores, columns).argmax() for probe_scores in scores.swapaxes(0, 1)] != target_indices)


def fuse_probabilities(rule, scores=PROBABILITIES, **parameters):
    return Fusion(rule=rule, measure="probability", **parameters).build_untrained_fuser(len(scores))(scores)


def test_pools_follow_equations_20_and_21():
    np.testing.assert_allclose(fuse_probabilities("linear", weights=(2, 1, 1)), [0.4025, 0.475, 0.1225])
    expected = np.prod(PROBABILITIES ** np.array([[0.5], [0.25], [0.25]]), axis=0)
    np.testing.assert_allclose(np.exp(fuse_probabilities("log", weights=(2, 1, 1))), expected, atol=1e-12)


def test_votes_and_ranks_are_counted():
    np.testing.assert_allclose(fuse_probabilities("plurality"), [2 / 3, 1 / 3, 0], atol=1e-3)
    np.testing.assert_allclose(fuse_probabilities("borda"), [4 / 3, 4 / 3, 1 / 3], atol=1e-3)


@pytest.mark.parametrize("rule", ["majority", "plurality", "borda"])
def test_scores_break_ties(rule):
    assert (
        fuse_probabilities(rule, PROBABILITIES[1:]).argmax()
        == fuse_probabilities(rule, PROBABILITIES[1:, ::-1]).argmax()
        == 1
    )
    assert fuse_probabilities(rule, np.array([[0.51, 0.49], [0.1, 0.9]])).argmax() == 1


def test_only_majority_rule_abstains_without_absolute_majority():
    assert not Fusion(rule="majority").build_untrained_fuser(3).should_abstain(PROBABILITIES)
    assert Fusion(rule="majority").build_untrained_fuser(2).should_abstain(PROBABILITIES[1:])
    assert not Fusion(rule="plurality").build_untrained_fuser(2).should_abstain(PROBABILITIES[1:])


def test_shortlist_is_reranked_above_excluded_speakers():
    scores = np.array([[9, 8, 1, 0], [9, 8, 1, 0], [0, 8, 9, 1]]) / 10
    reduced = fuse_probabilities("borda", scores, shortlist=1)
    assert list(np.argsort(-reduced)) == [0, 2, 1, 3]
    np.testing.assert_allclose(reduced[[0, 2]], [2 + 2 / 3, 2 + 1 / 3], atol=1e-3)
    np.testing.assert_array_equal(
        fuse_probabilities("borda", scores, shortlist=50), fuse_probabilities("borda", scores)
    )


@pytest.mark.parametrize(
    "fusion",
    [
        *(Fusion(rule=rule) for rule in RULES),
        *(Fusion(rule="linear", measure="raw", weighting=name) for name in ("fisher", "exhaustive", "gradient")),
        Fusion(rule="linear", measure="compatible"),
        Fusion(measure="exponential"),
        Fusion(shortlist=2),
    ],
    ids=lambda fusion: f"{fusion.rule}-{fusion.measure}-{fusion.weighting}-{fusion.shortlist}",
)
def test_fusion_outperforms_best_independent_classifier(fusion, rng):
    fuser = fusion.fit(*generate_trials(rng, 400, missing_fraction=0.25))
    scores, target_indices = generate_trials(rng, 400)
    assert (
        compute_top1_error(fuser, scores, target_indices)
        < 0.8 * np.mean(scores.argmax(axis=2) != target_indices, axis=1).min()
    )


@pytest.mark.parametrize("weighting", ["fisher", "exhaustive", "gradient"])
def test_uninformative_classifier_gets_smallest_weight(weighting, rng):
    weights = Fusion(weighting=weighting).fit(*generate_trials(rng, 600, d_primes=(2, 2, 0))).weights
    assert weights[2] < 0.6 * weights[:2].min()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["few trials", "no target score", "constant", "all NaN", "no trials", "inverted"])
def test_every_config_handles_degenerate_training_data(case, rng):
    scores, target_indices = rng.random((2, 6, 2)), np.array([0, 1, 0, 1, -1, 0])
    scores[:, 5, 0] = np.nan
    scores, target_indices = {
        "few trials": (scores, target_indices),
        "no target score": (np.where(target_indices[:, None] == [0, 1], np.nan, scores), target_indices),
        "constant": (np.full_like(scores, 0.5), target_indices),
        "all NaN": (scores * np.nan, target_indices),
        "no trials": (scores[:, :0], target_indices[:0]),
        "inverted": (0.9 - 0.8 * np.array([target_indices[:, None] == [0, 1]] * 2), target_indices),
    }[case]
    for fusion in iterate_valid_configs():
        fuser = fusion.fit(scores, target_indices)
        assert fuser.weights.min() >= 0
        assert fuser.weights.sum() == pytest.approx(1)
        for probe, columns in ((rng.random((2, 3)), [1, -1, 0]), (np.zeros((2, 2)), None), (np.ones((2, 1)), [0])):
            fused = fuser(probe, columns)
            assert fused.shape == probe.shape[1:]
            assert np.isfinite(fused).all(), fusion


@pytest.mark.parametrize("rule", RULES)
def test_fusion_is_equivariant_to_speaker_order(rule, rng):
    fuser = Fusion(rule=rule, measure="compatible", shortlist=3).fit(*generate_trials(rng, 60))
    probe_scores, order = generate_trials(rng, 1)[0][:, 0], rng.permutation(10)
    np.testing.assert_allclose(fuser(probe_scores[:, order], order), fuser(probe_scores, np.arange(10))[order])


@pytest.mark.parametrize("rule", RULES)
def test_high_scoring_target_ranks_first_among_100_000_speakers(rule, rng):
    probe_scores = generate_trials(rng, 1, 100_000, d_primes=(0, 0, 0))[0][:, 0]
    probe_scores[:, 777] += 10 * probe_scores.std(axis=1)
    assert Fusion(rule=rule).fit(*generate_trials(rng, 60))(probe_scores).argmax() == 777


@pytest.mark.parametrize(
    ("parameters", "scores", "message"),
    [
        ({"rule": "logistic"}, PROBABILITIES, "requires labeled examples"),
        ({"measure": "compatible"}, PROBABILITIES, "requires labeled examples"),
        ({"weighting": "fisher"}, PROBABILITIES, "requires labeled examples"),
        ({"measure": "probability"}, -PROBABILITIES, "from 0 to 1"),
        ({"measure": "raw"}, PROBABILITIES, "requires probabilities"),
        ({"weights": (1, 2)}, PROBABILITIES, "weights has 2 values for 3"),
        ({"weights": (1, -1, 1)}, PROBABILITIES, "weights must be"),
        ({"weights": (0, 0, 0)}, PROBABILITIES, "not all 0"),
        ({"weights": (1, 1, 1), "weighting": "gradient"}, PROBABILITIES, "not both"),
        ({"weights": (1, 1, 1), "rule": "logistic"}, PROBABILITIES, "learns its own"),
        ({"alpha": (1, 2)}, PROBABILITIES, "alpha has 2 values for 3"),
        ({"alpha": (0,)}, PROBABILITIES, "above 0"),
        ({}, PROBABILITIES[:2], r"shape \(3, n_speakers >= 1\), got \(2, 3\)"),
        ({}, PROBABILITIES[:, :0], r"n_speakers >= 1\), got \(3, 0\)"),
        ({}, PROBABILITIES * np.nan, "must be numbers"),
        ({}, PROBABILITIES * 1e200, "must be numbers"),
    ],
)
def test_invalid_parameters_or_scores_raise_descriptive_error(parameters, scores, message):
    with pytest.raises(ValueError, match=message):
        Fusion(**parameters).build_untrained_fuser(3)(scores)


@pytest.mark.parametrize(
    ("target_indices", "message"), [([0], r"target_indices shape \(n_trials,\)"), ([0, 3], "from 0 to 2, got 3")]
)
def test_invalid_target_indices_raise_descriptive_error(target_indices, message):
    with pytest.raises(ValueError, match=message):
        Fusion().fit(np.ones((2, 2, 3)), target_indices)


def test_compatible_measure_rejects_too_many_speakers():
    with pytest.raises(ValueError, match="at most 500 speakers"):
        Fusion(measure="compatible").fit(np.ones((1, 1, 501)), [0])
