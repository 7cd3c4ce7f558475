"""Group sequential testing: the nominal rate of each test on a growing utterance (Lan and DeMets, 1983).

An impostor's score is a constant of the two voices, plus noise that averages out over the speech. Its z-scores are
then those of a Brownian motion at the information times t / (t + `NOISE_SECONDS`), for t seconds of net speech. Most
impostors who would pass a test have passed an earlier one, so its nominal rate exceeds the rate that it spends.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

# The duration at which both parts of the score have equal variance. A larger value assumes less correlation, and is
# conservative.
NOISE_SECONDS = 4.0
GRID_STEP = 0.02
_GRID_EDGES = np.arange(-6, 9, GRID_STEP)


class SpendingStep(NamedTuple):
    """One test: its net speech duration, and the fraction of the false match rate that it spends."""

    seconds: float
    alpha_fraction: float


def compute_nominal_rate(steps: Sequence[SpendingStep], false_match_rate: float, gallery_size: int = 1) -> float:
    """Compute the p-value threshold of the last test, by the recursive integration of Armitage et al. (1969).

    Parameters
    ----------
    steps : sequence of SpendingStep
        The tests so far, at least one. The speech of each contains that of the previous one.
    false_match_rate : float
        Of all tests together.
    gallery_size : int
        Number of speakers searched. Each has a part of the rate, and rarer events coincide less often.

    Returns
    -------
    nominal_rate : float
        At least the rate that the last test spends, and at most the rate that all of `steps` spend.
    """
    spent_rates = [step.alpha_fraction * false_match_rate for step in steps]
    if len(steps) == 1:
        return spent_rates[0]
    informations = np.maximum.accumulate([step.seconds / (step.seconds + NOISE_SECONDS) for step in steps])
    # The probability of each grid cell, for an impostor who has passed no test.
    masses = -np.diff(special.ndtr(-_GRID_EDGES / np.sqrt(informations[0])))
    for increment, spent_rate in zip(np.diff(informations, prepend=informations[0]), spent_rates, strict=True):
        if increment:
            masses = ndimage.gaussian_filter1d(masses, np.sqrt(increment) / GRID_STEP, mode="constant", truncate=8)
        tail_masses = np.r_[0, np.cumsum(masses[::-1])]
        boundary = np.interp(spent_rate / gallery_size, tail_masses, _GRID_EDGES[::-1])
        masses *= np.clip((boundary - _GRID_EDGES[:-1]) / GRID_STEP, 0, 1)
    nominal_rate = gallery_size * special.ndtr(-boundary / np.sqrt(informations[-1]))
    return float(np.clip(nominal_rate, spent_rates[-1], sum(spent_rates)))
