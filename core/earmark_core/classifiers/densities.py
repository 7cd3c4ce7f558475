"""Utilities of the classifiers that fit a probability density per speaker."""

from collections.abc import Sequence

import numpy as np

from earmark_core.arrays import Floats
from earmark_core.classifiers.base import EnrollmentFeatures, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, compute_mean_outputs, stack_arrays
from earmark_core.numerics.em import Mixture, compute_density_coefficients, compute_posteriors, expand_quadratic

GAUSSIANS_PER_BLOCK = 512  # small enough for the densities to stay in the CPU cache


def compute_pooled_variance(enrollments: Sequence[EnrollmentFeatures]) -> Floats:
    """Compute the within-speaker variance, the unit of variance floors and kernel widths.

    Parameters
    ----------
    enrollments : sequence of EnrollmentFeatures
        One entry per speaker.

    Returns
    -------
    ndarray of shape (n_features,)
        Variance of each speaker's clean frames, averaged over speakers.
    """
    return np.mean([enrollment.concatenate_frames().var(axis=0) for enrollment in enrollments], axis=0) + 1e-8


def build_mixture_scorer(mixtures: Sequence[Mixture]) -> Scorer:
    """Build a scorer of the mean log density under each Gaussian mixture (eq. 19).

    Parameters
    ----------
    mixtures : sequence of Mixture
        Mixtures with equal numbers of components.

    Returns
    -------
    Scorer
        Returns (n_mixtures,) log densities in nats per frame.
    """
    coefficients = [{"terms": compute_density_coefficients(mixture)} for mixture in mixtures]
    blocks = combine_in_blocks(stack_arrays, coefficients, 1 + GAUSSIANS_PER_BLOCK // len(mixtures[0]["weights"]))
    return lambda frames: compute_mean_outputs(
        lambda block, chunk: compute_posteriors(block["terms"], chunk)[0], blocks, expand_quadratic(frames)
    )
