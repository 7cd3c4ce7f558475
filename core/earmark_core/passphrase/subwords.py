"""The subword model of a phrase: an HMM with one state per subword, and one neural tree per subword (survey 8).

Frames are whitened. Models are padded with unreachable states to `MAX_SUBWORDS`, so that they can be stacked.
"""

from collections.abc import Callable

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, Ints
from earmark_core.classifiers.binary_trees import traverse_trees
from earmark_core.classifiers.blocks import concatenate_arrays
from earmark_core.classifiers.hmm import Hmm
from earmark_core.classifiers.ntn import grow_ntn
from earmark_core.numerics.em import EmResult, compute_density_coefficients, compute_posteriors, expand_quadratic
from earmark_core.numerics.markov import decode_viterbi, make_left_to_right_chain, train_baum_welch

MAX_SUBWORDS = 12
_VARIANCE_FLOOR = 1.0  # after whitening, aligned repetitions have unit variance
_MAX_STEPS = 3
_NOISE_LOG_ODDS = -3.0  # log odds that a frame comes from the background, in any state
# Sampled evenly from the nearer half of the pool. With only the nearest frames, outliers are classified as targets.
_N_NON_TARGET_FRAMES = 600
_TREE_DEPTH = 2
_FRAMES_PER_TREE = 4  # sampled from each subword of a probe


def _pad_subwords(array: Floats, n_axes: int = 1) -> Floats:
    return np.pad(array, [(0, (MAX_SUBWORDS - size) * (axis < n_axes)) for axis, size in enumerate(array.shape)])


def train_hmm(aligned: Floats, subwords: Ints) -> EmResult:
    """Train a left-to-right HMM with one Gaussian per subword, by Baum–Welch.

    Parameters
    ----------
    aligned : ndarray of shape (n_utterances, n_frames, n_features)
        Aligned repetitions.
    subwords : ndarray of shape (n_frames,)
        Subword index of each frame, used as the initial state assignment.

    Returns
    -------
    EmResult
    """
    n_utterances, n_frames, n_features = aligned.shape
    hmm = Hmm(n_states=int(subwords[-1]) + 1, n_components=1, variance_floor=_VARIANCE_FLOOR)
    unit_variance = {"variance": np.ones(n_features, np.float32)}
    states = np.tile(subwords, n_utterances)
    emission_parameters, emitter = hmm.initialize_emissions(unit_variance, np.concatenate(aligned), states)
    initial_parameters = make_left_to_right_chain(hmm.n_states) | emission_parameters
    return train_baum_welch(emitter, [n_frames] * n_utterances, initial_parameters, _MAX_STEPS)


def build_subword_model(hmm: Arrays, aligned: Floats, subwords: Ints, non_target_frames: Frames) -> Arrays:
    """Combine an HMM with a neural tree per subword.

    Parameters
    ----------
    hmm : dict of str to ndarray
        Parameters from `train_hmm`.
    aligned, subwords
        As in `train_hmm`.
    non_target_frames : ndarray of shape (n_pooled, n_features)
        Other speakers' frames. Each tree's anti-speaker data come from the half most similar to its subword.

    Returns
    -------
    dict of str to ndarray of shape (1, MAX_SUBWORDS, ...)
    """
    n_pooled = len(non_target_frames)
    stride = 1 + n_pooled // (2 * _N_NON_TARGET_FRAMES)
    trees = []
    for subword in range(subwords[-1] + 1):
        target_frames = np.concatenate(aligned[:, subwords == subword])
        order = np.argsort(-(non_target_frames @ target_frames.mean(axis=0)))
        nearest_frames = non_target_frames[order[: (n_pooled + 1) // 2 : stride]]
        trees.append(grow_ntn(target_frames, nearest_frames, depth=_TREE_DEPTH, min_frames=20, smoothing=20))
    parts = concatenate_arrays(trees) | {
        "terms": compute_density_coefficients(hmm)[:, 0],
        "start": hmm["start"],
        "end": hmm["end"],
        "shares": np.bincount(subwords) / len(subwords),
    }
    padded = {name: _pad_subwords(part) for name, part in parts.items()}
    padded["transitions"] = _pad_subwords(hmm["transitions"], 2)
    return {name: part[None].astype(np.float32) for name, part in padded.items()}


def build_subword_scorer(background: Arrays, models: Arrays) -> Callable[[Frames], Floats]:
    """Build a scorer of several subword models.

    Parameters
    ----------
    background : dict of str to ndarray
        Gaussian mixture of the group's whitened frames.
    models : dict of str to ndarray of shape (n_models, MAX_SUBWORDS, ...)
        Concatenated results of `build_subword_model`.

    Returns
    -------
    callable
        Maps a whitened (n_frames, n_features) probe to (2, n_models) scores: the NTN probability, and the HMM
        log-likelihood ratio in nats per frame.
    """
    background_terms = compute_density_coefficients(background)
    terms = np.concatenate(models["terms"])
    trees = {name: np.concatenate(models[name]) for name in ("directions", "thresholds", "leaves")}

    def score_probe(frames: Frames) -> Floats:
        quadratic_terms = expand_quadratic(frames)
        llrs = quadratic_terms @ terms.T - compute_posteriors(background_terms, quadratic_terms)[0][:, None]
        floored_llrs = np.maximum(llrs, _NOISE_LOG_ODDS).reshape(len(frames), -1, MAX_SUBWORDS)
        totals, paths = decode_viterbi(floored_llrs, models, backtrack=True)
        # The Viterbi paths segment the probe, and each tree scores evenly spaced frames of its segment.
        lengths = (paths[..., None] == np.arange(MAX_SUBWORDS)).sum(axis=0)[..., None]
        frame_positions = lengths.cumsum(axis=1) - lengths * (np.arange(_FRAMES_PER_TREE) + 0.5) / _FRAMES_PER_TREE
        sampled_frames = frames[np.minimum(frame_positions.astype(int), len(frames) - 1).reshape(-1, _FRAMES_PER_TREE)]
        leaves = traverse_trees(trees, _FRAMES_PER_TREE, lambda directions: np.vecdot(directions, sampled_frames))
        probabilities = leaves.mean(axis=1).reshape(-1, MAX_SUBWORDS) * (lengths[..., 0] > 0)
        return np.array([(probabilities * models["shares"]).sum(axis=1), totals / len(frames)])

    return score_probe
