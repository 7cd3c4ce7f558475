"""Prediction of the fraction of genuine calls that a recognizer refuses at each false match rate."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from earmark_core.arrays import Floats
from earmark_core.decision.recognizer import Recognizer

TARGET_STD = 1.1  # of target scores between calls, in impostor standard deviations
MARGIN_CORRELATION = 0.85  # between a call's margins over two thresholds


def estimate_false_reject_rates(
    recognizer: Recognizer,
    network_recognizer: Recognizer,
    false_match_rates: Floats,
    gallery_sizes: Sequence[int],
    seconds: float,
    snr_db: float,
) -> list[Floats]:
    """Predict the FRR or FNIR of calls on another day.

    A match must pass the pooled threshold, the speaker's own, and that of a secondary verifier if one is needed.

    Parameters
    ----------
    recognizer : Recognizer
    network_recognizer : Recognizer
        The embedding network alone, on the same speakers.
    false_match_rates : ndarray of shape (n_rates,)
    gallery_sizes : sequence of int
        Number of speakers searched, for each curve; 1 for a claim.
    seconds, snr_db : float
        Net speech duration and signal-to-noise ratio of the calls.

    Returns
    -------
    false_reject_rates : list of ndarray of shape (n_rates,)
    """
    (network,) = network_recognizer.subsystems
    normalized_score = network_recognizer.calibration.predict_target_score(seconds, snr_db)
    score = normalized_score * np.sqrt(network.score_normalizer.prior_variance)
    own_margins = network.predict_similar_impostor_z_score(score, seconds, snr_db) + special.ndtri(false_match_rates)
    curves = []
    for gallery_size in gallery_sizes:
        pooled_margins, network_margins = (
            verifier.calibration.predict_target_margins(false_match_rates, gallery_size, seconds, snr_db)
            for verifier in (recognizer, network_recognizer)
        )
        margins = [pooled_margins, own_margins]
        if recognizer.needs_secondary_verifier(seconds):
            margins.append(network_margins)
        curves.append(1 - compute_joint_pass_rate(np.array(margins) / TARGET_STD, MARGIN_CORRELATION))
    return curves


def compute_joint_pass_rate(margins: Floats, correlation: float) -> Floats:
    """Compute the CDF of equally correlated standard normals, by Gauss-Hermite quadrature over their common factor.

    Parameters
    ----------
    margins : ndarray of shape (n_thresholds, n_rates)
    correlation : float
        In [0, 1).
    """
    nodes, weights = special.roots_hermitenorm(100)
    pass_rates = special.ndtr((margins[..., None] - np.sqrt(correlation) * nodes) / np.sqrt(1 - correlation))
    return np.clip(pass_rates.prod(axis=0) @ weights / weights.sum(), 0, 1)
