"""Log filter-bank energies and their discrete cosine transform, the MFCCs (thesis 2.2.1 and 2.2.2)."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, override

import numpy as np
from scipy import fft

from earmark_core.arrays import Floats
from earmark_core.features.base import FrontEnd, lifter_field
from earmark_core.features.filters import build_triangular_filters, compute_power_spectra
from earmark_core.parameters import bounded_field, option_field


@dataclass(frozen=True, kw_only=True)
class _FilterBankFrontEnd(FrontEnd):
    n_filters: int = bounded_field(32, 4, 64, "Number of triangular filters")
    low_hz: float = bounded_field(200.0, 0, 1000, "Lower edge of the first filter in Hz")
    high_hz: float = bounded_field(3600.0, 2000, 4000, "Upper edge of the last filter in Hz")
    spacing: Literal["mel", "uniform"] = option_field("mel", "Frequency scale of the filter spacing")

    def compute_log_energies(self, windows: Floats) -> Floats:
        """Compute the natural logarithm of each filter's output energy.

        Parameters
        ----------
        windows : ndarray of shape (n_frames, window_samples)
            Windowed samples.

        Returns
        -------
        ndarray of shape (n_frames, n_filters)
        """
        n_fft = 256 if windows.shape[1] <= 256 and self.n_filters <= 32 else 512  # every filter must cover a bin
        filters = build_triangular_filters(self.n_filters, n_fft, self.low_hz, self.high_hz, mel=self.spacing == "mel")
        return np.log(compute_power_spectra(windows, n_fft) @ filters + 1e-8)


@dataclass(frozen=True, kw_only=True)
class FilterBank(_FilterBankFrontEnd):
    """Log filter-bank energies."""

    keep_level: bool = option_field(False, "Keep each frame's mean log energy instead of subtracting it")

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, n_filters) log energies."""
        energies = self.compute_log_energies(windows)
        return energies if self.keep_level else energies - energies.mean(axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class Mfcc(_FilterBankFrontEnd):
    """Mel-frequency cepstral coefficients (eq. 2.1)."""

    n_coefficients: int = bounded_field(20, 1, 63, "Number of cepstral coefficients, excluding c0")
    lifter: float = lifter_field(0.0)

    def __post_init__(self) -> None:
        if self.n_coefficients >= self.n_filters:
            raise ValueError(
                f"n_coefficients must be less than n_filters ({self.n_filters}), got {self.n_coefficients}"
            )

    @override
    def compute_features(self, windows: Floats) -> Floats:
        """Map (n_frames, window_samples) `windows` to (n_frames, n_coefficients) liftered cepstra."""
        return self.compute_log_energies(windows) @ _build_dct_matrix(self.n_filters, self.n_coefficients, self.lifter)


@lru_cache(maxsize=32)
def _build_dct_matrix(n_filters: int, n_coefficients: int, lifter: float) -> Floats:
    quefrencies = np.arange(1, n_coefficients + 1)
    return (fft.dct(np.eye(n_filters), norm="ortho")[:, quefrencies] * quefrencies ** float(lifter)).astype(np.float32)
