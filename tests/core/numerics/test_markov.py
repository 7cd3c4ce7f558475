from itertools import product

import numpy as np
import pytest

from earmark_core.numerics.markov import (
    compute_forward_log_likelihood,
    decode_viterbi,
    make_ergodic_chain,
    make_left_to_right_chain,
    run_forward_backward,
    train_baum_welch,
)


def make_random_chain(topology, rng):
    chain = topology(4)
    transitions = chain["transitions"] * rng.uniform(0.1, 1, (4, 4))
    return chain | {"transitions": transitions / transitions.sum(axis=1, keepdims=True)}


def enumerate_paths(log_emissions, chain):
    paths = np.array(list(product(range(4), repeat=len(log_emissions))))
    transitions = chain["transitions"][paths[:, :-1], paths[:, 1:]].prod(axis=1)
    emission_probabilities = np.exp(log_emissions[np.arange(len(log_emissions)), paths].sum(axis=1))
    return paths, chain["start"][paths[:, 0]] * transitions * emission_probabilities * chain["end"][paths[:, -1]]


@pytest.mark.parametrize("topology", [make_ergodic_chain, make_left_to_right_chain])
def test_forward_and_viterbi_match_path_enumeration(topology, rng):
    chains, log_emissions = [make_random_chain(topology, rng) for _ in range(3)], 2 * rng.normal(size=(6, 3, 4))
    stacked = {name: np.array([chain[name] for chain in chains]) for name in chains[0]}
    totals = compute_forward_log_likelihood(log_emissions, stacked)
    best_scores, best_paths = decode_viterbi(log_emissions, stacked, backtrack=True)
    for index, chain in enumerate(chains):
        paths, probabilities = enumerate_paths(log_emissions[:, index], chain)
        assert totals[index] == pytest.approx(np.log(probabilities.sum()))
        assert best_scores[index] == pytest.approx(np.log(probabilities.max()))
        assert best_paths[:, index].tolist() == paths[probabilities.argmax()].tolist()


@pytest.mark.parametrize("topology", [make_ergodic_chain, make_left_to_right_chain])
def test_forward_backward_matches_path_enumeration_for_unequal_lengths(topology, rng):
    chain, sequences = make_random_chain(topology, rng), [rng.normal(size=(3, 4)), rng.normal(size=(5, 4))]
    total, occupancies, transitions = 0, [], np.zeros((4, 4))
    for sequence in sequences:
        paths, probabilities = enumerate_paths(sequence, chain)
        total += np.log(probabilities.sum())
        posteriors = probabilities / probabilities.sum()
        occupancies += [np.bincount(states, posteriors, 4) for states in paths.T]
        np.add.at(transitions, (paths[:, :-1], paths[:, 1:]), posteriors[:, None])
    actual = run_forward_backward(np.concatenate(sequences), [3, 5], chain)
    for actual_value, expected_value in zip(actual, (total, occupancies, transitions), strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=1e-9)


@pytest.mark.parametrize("n_frames", [1, 3, 2000])
def test_scores_are_finite_for_short_sequences_and_extreme_emissions(n_frames, rng):
    log_emissions = 1e4 * rng.normal(size=(n_frames, 2, 16))
    total = compute_forward_log_likelihood(log_emissions, make_left_to_right_chain(16))
    best_score, _ = decode_viterbi(log_emissions, make_left_to_right_chain(16))
    assert np.isfinite(best_score).all()
    assert np.isfinite(total).all()
    assert (total >= best_score - 1e-6).all()


def reestimate_naively(model, sequences, prior):
    """Run one unscaled step of Rabiner's Baum–Welch. Return the log-likelihood under `model` and the updated model.

    `prior` holds the pseudo-counts of "start" and "transitions".
    """
    start, transitions, symbols = model["start"], model["transitions"], model["symbols"]
    counts = {"start": prior["start"].copy(), "transitions": prior["transitions"].copy(), "symbols": 0 * symbols}
    log_likelihood = 0
    for sequence in sequences:
        alpha, beta = np.ones((2, len(sequence), len(start)))
        alpha[0] = start * symbols[:, sequence[0]]
        for t in range(1, len(sequence)):
            alpha[t] = alpha[t - 1] @ transitions * symbols[:, sequence[t]]
        for t in reversed(range(len(sequence) - 1)):
            beta[t] = transitions @ (symbols[:, sequence[t + 1]] * beta[t + 1])
        likelihood = alpha[-1].sum()
        log_likelihood += np.log(likelihood)
        counts["start"] += alpha[0] * beta[0] / likelihood
        for t, symbol in enumerate(sequence):
            counts["symbols"][:, symbol] += alpha[t] * beta[t] / likelihood
            if t > 0:
                counts["transitions"] += np.outer(alpha[t - 1], symbols[:, symbol] * beta[t]) * transitions / likelihood
    return log_likelihood, {name: count / count.sum(axis=-1, keepdims=True) for name, count in counts.items()}


def test_baum_welch_matches_naive_reestimation(rng):
    labels, lengths = np.repeat(rng.integers(3, size=60), 5), [100, 150, 50]
    start = make_random_chain(make_ergodic_chain, rng) | {"symbols": rng.dirichlet([3, 3, 3], 4)}

    def update_emissions(occupancies):
        counts = occupancies @ np.eye(3)[labels]
        return {"symbols": counts / counts.sum(axis=1, keepdims=True)}

    result = train_baum_welch(lambda model: (np.log(model["symbols"][:, labels]), update_emissions), lengths, start, 3)
    expected, log_likelihoods = start, []
    for _ in range(3):
        log_likelihood, expected = reestimate_naively(expected, np.split(labels, np.cumsum(lengths)[:-1]), start)
        log_likelihoods.append(log_likelihood)
    np.testing.assert_allclose(np.array(result.log_likelihoods) * len(labels), log_likelihoods)
    for name in ("start", "transitions", "symbols"):
        np.testing.assert_allclose(result.parameters[name], expected[name], atol=1e-6)
