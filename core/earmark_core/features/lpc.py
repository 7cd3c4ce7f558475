"""Front ends based on linear prediction (thesis 2.2.3; survey, section 2)."""

from dataclasses import dataclass
from typing import override

import numpy as np

from earmark_core.arrays import Floats, l2_normalize
from earmark_core.features.base import FrontEnd, lifter_field
from earmark_core.features.linear_prediction import (
    MAX_POLE_RADIUS,
    compute_impulse_response,
    compute_line_spectral_frequencies,
    compute_log_area_ratios,
    compute_lpc,
    compute_pole_filtered_mean,
    lpc_to_cepstrum,
)
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class _LinearPredictionFrontEnd(FrontEnd):
    order: int = bounded_field(20, 2, 32, "Linear prediction order (number of poles)")

    def compute_predictors(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order) predictor coefficients."""
        return compute_lpc(windows, self.order)[0]

    def compute_reflection_coefficients(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order) reflection coefficients."""
        return compute_lpc(windows, self.order)[1]


@dataclass(frozen=True, kw_only=True)
class Lpc(_LinearPredictionFrontEnd):
    """Coefficients of A(z), including the leading 1, L2-normalized so that sharp resonances do not dominate."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order + 1) unit vectors."""
        return l2_normalize(np.insert(-self.compute_predictors(windows), 0, 1, axis=1))


@dataclass(frozen=True, kw_only=True)
class Parcor(_LinearPredictionFrontEnd):
    """Reflection (partial correlation) coefficients."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order) coefficients between −1 and 1."""
        return self.compute_reflection_coefficients(windows)


@dataclass(frozen=True, kw_only=True)
class Lar(_LinearPredictionFrontEnd):
    """Log area ratios."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order) log area ratios."""
        return compute_log_area_ratios(self.compute_reflection_coefficients(windows))


@dataclass(frozen=True, kw_only=True)
class LogAreas(_LinearPredictionFrontEnd):
    """Log areas of the sections of a lossless tube, relative to their geometric mean."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order + 1) log areas."""
        log_area_ratios = compute_log_area_ratios(self.compute_reflection_coefficients(windows))
        log_areas = np.cumulative_sum(log_area_ratios, axis=1, include_initial=True)
        return log_areas - log_areas.mean(axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class Lsf(_LinearPredictionFrontEnd):
    """Line spectral frequencies, in units of their mean spacing."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order) frequencies in units of π / (order + 1)."""
        frequencies = compute_line_spectral_frequencies(self.compute_reflection_coefficients(windows))
        return frequencies * (self.order + 1) / np.pi


@dataclass(frozen=True, kw_only=True)
class ImpulseResponse(_LinearPredictionFrontEnd):
    """First samples of the all-pole filter's impulse response, normalized to unit energy."""

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, order + 1) unit vectors."""
        response = compute_impulse_response(self.compute_predictors(windows), self.order)
        return l2_normalize(np.insert(response, 0, 1, axis=1))


@dataclass(frozen=True, kw_only=True)
class Lpcc(_LinearPredictionFrontEnd):
    """Linear prediction cepstral coefficients."""

    n_coefficients: int = bounded_field(24, 1, 64, "Number of cepstral coefficients, excluding c0")
    lifter: float = lifter_field(0.5)

    @property
    def quefrencies(self) -> Floats:
        """Cepstral indices 1 to `n_coefficients`, in samples."""
        return np.arange(1.0, self.n_coefficients + 1)

    def compute_cepstrum(self, predictors: Floats) -> Floats:
        """Map (n_frames, order) `predictors` to (n_frames, n_coefficients) cepstra, without liftering."""
        return lpc_to_cepstrum(predictors, self.n_coefficients)

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, n_coefficients) liftered cepstra."""
        return self.compute_cepstrum(self.compute_predictors(windows)) * self.quefrencies**self.lifter


@dataclass(frozen=True, kw_only=True)
class Acw(Lpcc):
    """Adaptive component weighted cepstrum: the cepstrum of N(z) / A(z), whose poles all have the same residue."""

    lifter: float = lifter_field(-0.25)

    @override
    def compute_cepstrum(self, predictors: Floats) -> Floats:
        """Map (n_frames, order) `predictors` to (n_frames, n_coefficients) ACW cepstra."""
        numerator = predictors * (1 - np.arange(1, self.order + 1) / self.order)
        return super().compute_cepstrum(predictors) - super().compute_cepstrum(numerator)


@dataclass(frozen=True, kw_only=True)
class Pfl(Lpcc):
    """Postfilter cepstrum: the cepstrum of A(z / β) / A(z / α), which emphasizes the formants."""

    lifter: float = lifter_field(0.0)
    alpha: float = bounded_field(1.0, 0.5, 1, "Radius scaling factor of the postfilter's poles")
    beta: float = bounded_field(0.9, 0, 0.99, "Radius scaling factor of the postfilter's zeros")

    def __post_init__(self) -> None:
        if self.beta >= self.alpha:
            raise ValueError(f"beta must be less than alpha ({self.alpha}), got {self.beta}")

    @override
    def compute_cepstrum(self, predictors: Floats) -> Floats:
        """Map (n_frames, order) `predictors` to (n_frames, n_coefficients) postfilter cepstra."""
        return super().compute_cepstrum(predictors) * (self.alpha**self.quefrencies - self.beta**self.quefrencies)


@dataclass(frozen=True, kw_only=True)
class Pfcms(Lpcc):
    """LP cepstrum with pole-filtered cepstral mean subtraction."""

    max_radius: float = bounded_field(MAX_POLE_RADIUS, 0.5, 1, "Maximum pole radius in the channel estimate")

    @override
    def compensate_channel(self, static_features: Floats, windows: Floats) -> Floats:
        """Subtract the pole-filtered mean cepstrum of `windows` from (n_frames, n_coefficients) `static_features`."""
        channel = compute_pole_filtered_mean(self.compute_predictors(windows), self.n_coefficients, self.max_radius)
        return super().compensate_channel(static_features - channel * self.quefrencies**self.lifter, windows)
