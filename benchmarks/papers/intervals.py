"""Percentages with 95% bootstrap intervals. Speakers are resampled, since a speaker's probes are not independent."""

from collections.abc import Callable

import numpy as np

from earmark_core.arrays import Ints
from earmark_core.decision.error_rates import compute_eer
from tests.harness.experiments import ScoreMatrix

N_RESAMPLES = 1000


def format_bootstrap_interval(statistic: Callable[[Ints], float], target_indices: Ints, digits: int = 0) -> str:
    """Format `statistic`, which maps probe indices to a fraction, as a percentage with its interval."""
    probes_by_speaker = [np.flatnonzero(target_indices == speaker) for speaker in np.unique(target_indices)]
    resamples = np.random.default_rng(0).integers(len(probes_by_speaker), size=(N_RESAMPLES, len(probes_by_speaker)))
    estimates = [
        statistic(np.concatenate([probes_by_speaker[speaker] for speaker in resample])) for resample in resamples
    ]
    low, high = 100 * np.quantile(estimates, [0.025, 0.975])
    return f"{100 * statistic(np.arange(len(target_indices))):z.{digits + 1}f} [{low:z.{digits}f}, {high:z.{digits}f}]"


def format_accuracy(score_matrix: ScoreMatrix) -> str:
    is_correct = ~score_matrix.is_error
    return format_bootstrap_interval(
        lambda probe_indices: float(is_correct[probe_indices].mean()), score_matrix.target_indices
    )


def format_error_reduction(score_matrix: ScoreMatrix, baseline: ScoreMatrix) -> str:
    """Format the relative error reduction over `baseline`, on paired resamples. The denominator is at least 1."""
    system_errors, baseline_errors = score_matrix.is_error, baseline.is_error

    def compute_reduction(probe_indices: Ints) -> float:
        n_baseline_errors = int(baseline_errors[probe_indices].sum())
        return (n_baseline_errors - int(system_errors[probe_indices].sum())) / max(n_baseline_errors, 1)

    return format_bootstrap_interval(compute_reduction, score_matrix.target_indices)


def compute_run_eer(score_matrix: ScoreMatrix, probe_indices: Ints | slice = slice(None)) -> float:
    """Return the EER, with each probe as a target trial for its speaker and a non-target trial for every other."""
    scores = score_matrix.scores[probe_indices]
    is_target = score_matrix.target_indices[probe_indices, None] == np.arange(scores.shape[1])
    return compute_eer(scores[is_target], scores[~is_target])


def format_eer(score_matrix: ScoreMatrix) -> str:
    return format_bootstrap_interval(
        lambda probe_indices: compute_run_eer(score_matrix, probe_indices), score_matrix.target_indices, digits=1
    )
