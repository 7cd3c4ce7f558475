"""Hidden Markov models: the forward, Viterbi and Baum–Welch algorithms (thesis 2.3.3, problems P1 to P3).

A `MarkovChain` has the probabilities "start" and "end", of shape (..., n_states), and "transitions", of shape
(..., n_states, n_states) and indexed by source and target state. The recursions are batched over chains or sequences.
"""

from collections.abc import Callable, Sequence

import numpy as np

from earmark_core.arrays import Arrays, Floats, Ints
from earmark_core.numerics.em import EmResult, run_em

type MarkovChain = Arrays
# Maps parameters to (n_states, n_frames) log emissions and to an M-step, which maps occupancies of the same shape to
# new emission parameters.
type EmissionModel = Callable[[Arrays], tuple[Floats, Callable[[Floats], Arrays]]]

PROBABILITY_FLOOR = 1e-30  # probability of a disallowed transition, so that every sequence has a finite score


def make_ergodic_chain(n_states: int) -> MarkovChain:
    """Create a fully connected chain with a uniform start distribution.

    Parameters
    ----------
    n_states : int
    """
    uniform = np.full(n_states, 1 / n_states)
    return {"start": uniform, "transitions": 0.8 * np.eye(n_states) + 0.2 * uniform, "end": np.ones(n_states)}


def make_left_to_right_chain(n_states: int) -> MarkovChain:
    """Create a chain from the first state to the last, with self-loops, advances and skips of one state.

    Parameters
    ----------
    n_states : int
    """
    transitions = 0.8 * np.eye(n_states) + 0.18 * np.eye(n_states, k=1) + 0.02 * np.eye(n_states, k=2)
    first_state, *_ = states = np.eye(n_states)
    return {
        "start": first_state,
        "transitions": transitions / transitions.sum(axis=1, keepdims=True),
        "end": states[-1],
    }


def _scale_emissions(log_emissions: Floats) -> tuple[Floats, Floats]:
    max_log_emissions = log_emissions.max(axis=-1)
    return np.exp(np.maximum(log_emissions - max_log_emissions[..., None], -200), dtype=np.float64), max_log_emissions


def _run_forward_recursion(emissions: Floats, start: Floats, transitions: Floats) -> tuple[Floats, Floats]:
    """Return each frame's state probabilities given the preceding frames, and each frame's scaling factor."""
    n_frames, n_chains, n_states = emissions.shape
    floored_transitions = transitions.astype(np.float64) + PROBABILITY_FLOOR
    sum_column = np.ones((*floored_transitions.shape[:-1], 1))  # makes the matrix product also sum over the states
    augmented_transitions = np.concatenate([floored_transitions, sum_column], axis=-1)
    predicted, scales = np.empty((n_frames + 1, n_chains, 1, n_states)), np.empty((n_frames, n_chains))
    predicted[0, :, 0] = start + PROBABILITY_FLOOR
    for t, emission in enumerate(emissions[:, :, None]):
        propagated = (predicted[t] * emission) @ augmented_transitions
        scales[t] = propagated[:, 0, -1]
        np.divide(propagated[..., :-1], propagated[..., -1:], out=predicted[t + 1])
    return predicted[:-1, :, 0], scales


def compute_forward_log_likelihood(log_emissions: Floats, chain: MarkovChain) -> Floats:
    """Compute log P(O | λ) by the forward algorithm.

    Parameters
    ----------
    log_emissions : ndarray of shape (n_frames, n_chains, n_states)
    chain : MarkovChain
        One chain shared by all, or `n_chains` stacked chains.

    Returns
    -------
    ndarray of shape (n_chains,)
        Total log-likelihoods in nats.
    """
    emissions, max_log_emissions = _scale_emissions(log_emissions)
    predicted, scales = _run_forward_recursion(emissions, chain["start"], chain["transitions"])
    end_probability = (predicted[-1] * emissions[-1] * (chain["end"] + PROBABILITY_FLOOR)).sum(axis=-1)
    return max_log_emissions.sum(axis=0) + np.log(scales[:-1]).sum(axis=0) + np.log(end_probability)


def decode_viterbi(log_emissions: Floats, chain: MarkovChain, *, backtrack: bool = False) -> tuple[Floats, Ints]:
    """Find each chain's most probable state sequence.

    Parameters
    ----------
    log_emissions : ndarray of shape (n_frames, n_chains, n_states)
    chain : MarkovChain
        One chain shared by all, or `n_chains` stacked chains.
    backtrack : bool
        Whether to compute `paths`.

    Returns
    -------
    log_probabilities : ndarray of shape (n_chains,)
        Log probability of the best path, in nats.
    paths : ndarray of shape (n_frames, n_chains)
        State indices. It has no rows unless `backtrack` is true.
    """
    n_frames, n_chains, n_states = log_emissions.shape
    states, chains = np.arange(n_states), np.arange(n_chains)
    # Only nonzero diagonals are searched, so a left-to-right chain takes time linear in n_states.
    transitions = chain["transitions"].reshape(-1, n_states, n_states)
    origins, targets = np.nonzero(transitions.any(axis=0))
    sources = (states - np.unique((targets - origins) % n_states)[:, None]) % n_states
    with np.errstate(divide="ignore"):
        log_transitions = np.log(np.moveaxis(transitions[:, sources, states], 0, -1)).astype(log_emissions.dtype)
        path_scores = np.array(log_emissions.transpose(0, 2, 1), order="C")
        path_scores[0] += np.log(np.atleast_2d(chain["start"])).T
    for t in range(1, n_frames):
        path_scores[t] += (path_scores[t - 1][sources] + log_transitions).max(axis=0)
    final_scores = path_scores[-1] + np.log(np.atleast_2d(chain["end"]) + PROBABILITY_FLOOR).T
    paths = np.empty((n_frames * backtrack, n_chains), int)
    if backtrack:
        log_transitions = np.broadcast_to(log_transitions, (len(sources), n_states, n_chains))
        paths[-1] = final_scores.argmax(axis=0)
        for t in range(n_frames - 1, 0, -1):
            predecessors = sources[:, paths[t]]
            candidate_scores = path_scores[t - 1][predecessors, chains] + log_transitions[:, paths[t], chains]
            paths[t - 1] = predecessors[candidate_scores.argmax(axis=0), chains]
    return final_scores.max(axis=0), paths


def run_forward_backward(
    log_emissions: Floats, lengths: Sequence[int], chain: MarkovChain
) -> tuple[float, Floats, Floats]:
    """Run the E-step of Baum–Welch on concatenated sequences.

    Parameters
    ----------
    log_emissions : ndarray of shape (sum(lengths), n_states)
    lengths : sequence of int
        Number of frames in each sequence.
    chain : MarkovChain
        A single chain.

    Returns
    -------
    log_likelihood : float
        Total over all sequences, in nats.
    occupancies : ndarray of shape (sum(lengths), n_states)
        State posteriors.
    transition_counts : ndarray of shape (n_states, n_states)
        Expected number of transitions.
    """
    emissions, max_log_emissions = _scale_emissions(log_emissions)
    sequence_indices = np.repeat(np.arange(len(lengths)), lengths)
    ends = np.cumsum(lengths)
    remaining = ends[sequence_indices] - 1 - np.arange(len(sequence_indices))
    elapsed = np.asarray(lengths)[sequence_indices] - 1 - remaining

    def run_recursion(times: Ints, start: Floats, transitions: Floats) -> tuple[Floats, Floats]:
        padded = np.ones((max(lengths), len(lengths), emissions.shape[1]))
        padded[times, sequence_indices] = emissions
        predicted, scales = _run_forward_recursion(padded, start, transitions)
        return predicted[times, sequence_indices], scales[times, sequence_indices]

    predicted, scales = run_recursion(elapsed, chain["start"], chain["transitions"])
    # The backward recursion is the forward recursion in reversed time.
    beta, _ = run_recursion(remaining, chain["end"], chain["transitions"].T)
    alpha = predicted * emissions / scales[:, None]
    occupancies = alpha * beta
    occupancies /= occupancies.sum(axis=1, keepdims=True)
    non_final_indices = np.flatnonzero(remaining)
    next_state_ratios = (occupancies / predicted)[non_final_indices + 1]
    transition_counts = chain["transitions"] * (alpha[non_final_indices].T @ next_state_ratios)
    end_probabilities = alpha[ends - 1] @ (chain["end"] + PROBABILITY_FLOOR)
    log_likelihood = float(max_log_emissions.sum() + np.log(scales).sum() + np.log(end_probabilities).sum())
    return log_likelihood, occupancies, transition_counts


def train_baum_welch(
    emission_model: EmissionModel, lengths: Sequence[int], initial_parameters: Arrays, max_steps: int
) -> EmResult:
    """Train a chain and its emission parameters by Baum–Welch re-estimation.

    Parameters
    ----------
    emission_model : EmissionModel
        Bound to the concatenated training sequences.
    lengths : sequence of int
        Number of frames in each sequence.
    initial_parameters : dict of str to ndarray
        The chain and the emission parameters. Its start and transition probabilities are also a prior with a
        pseudo-count of 1, which keeps allowed transitions nonzero.
    max_steps : int
        Maximum number of iterations.
    """
    start_indices = np.cumsum(lengths) - lengths

    def run_em_step(model: Arrays) -> tuple[float, Arrays]:
        log_emissions, update_emissions = emission_model(model)
        log_likelihood, occupancies, transition_counts = run_forward_backward(log_emissions.T, lengths, model)
        transition_counts += initial_parameters["transitions"]
        start_counts = occupancies[start_indices].sum(axis=0) + initial_parameters["start"]
        return log_likelihood / len(occupancies), {
            "start": (initial_parameters["start"] > 0) * start_counts / (len(lengths) + 1),
            "transitions": transition_counts / transition_counts.sum(axis=1, keepdims=True),
            "end": initial_parameters["end"],
            **update_emissions(np.where(occupancies > 1e-9, occupancies, 0).T.astype(log_emissions.dtype)),
        }

    return run_em(run_em_step, initial_parameters, max_steps)
