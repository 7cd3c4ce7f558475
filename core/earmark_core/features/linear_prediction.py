"""Linear prediction and its equivalent representations (thesis 2.2.3), vectorized over frames.

`predictors` are the coefficients a(k) of A(z) = 1 − Σ a(k) z^−k, and `reflections` are reflection coefficients.
"""

import numpy as np
from scipy import fft

from earmark_core.arrays import Floats
from earmark_core.features.filters import compute_power_spectra

MAX_POLE_RADIUS = 0.9
_WHITE_NOISE_CORRECTION = 1e-5  # fraction of the frame's power; keeps the recursion stable on pure tones


def compute_lpc(windows: Floats, order: int) -> tuple[Floats, Floats]:
    """Fit linear predictors by the autocorrelation method and Durbin's recursion (eq. 2.2).

    Parameters
    ----------
    windows : ndarray of shape (n_frames, window_samples)
        Windowed samples.
    order : int
        Number of poles.

    Returns
    -------
    predictors, reflections : ndarray of shape (n_frames, order)
    """
    n_fft = fft.next_fast_len(windows.shape[1] + order, real=True)
    power_spectra = compute_power_spectra(windows.astype(np.float64), n_fft)
    autocorrelation = fft.irfft(power_spectra, n_fft)[:, : order + 1].T.copy()
    error = autocorrelation[0] * (1 + _WHITE_NOISE_CORRECTION) + 1e-12
    predictors, reflections = np.zeros((2, order, len(windows)))
    for i in range(order):
        k = (autocorrelation[i + 1] - np.einsum("jn,jn->n", predictors[:i], autocorrelation[i:0:-1])) / error
        predictors[:i] -= k * predictors[:i][::-1]
        predictors[i] = reflections[i] = k
        error *= 1 - k**2
    return predictors.T, reflections.T


def compute_log_area_ratios(reflections: Floats) -> Floats:
    """Convert reflection coefficients k to log area ratios, log((1 − k) / (1 + k)).

    Parameters
    ----------
    reflections : ndarray of shape (n_frames, order)

    Returns
    -------
    ndarray of shape (n_frames, order)
    """
    return np.log((1 - reflections) / (1 + reflections))


def _apply_synthesis_filter(predictors: Floats, excitation: Floats) -> Floats:
    """Filter each frame's excitation by that frame's 1 / A(z)."""
    output, taps = excitation.T.copy(), predictors.T.copy()
    for n in range(1, len(output)):
        past = output[max(n - len(taps), 0) : n][::-1]
        output[n] += np.einsum("jn,jn->n", taps[: len(past)], past)
    return output.T


def _pad_coefficients(predictors: Floats, length: int) -> Floats:
    return np.pad(predictors, ((0, 0), (0, length)))[:, :length]


def compute_impulse_response(predictors: Floats, length: int) -> Floats:
    """Compute the impulse response of 1 / A(z).

    Parameters
    ----------
    predictors : ndarray of shape (n_frames, order)
    length : int
        Number of samples.

    Returns
    -------
    ndarray of shape (n_frames, length)
        h(1) to h(length); h(0) is always 1.
    """
    return _apply_synthesis_filter(predictors, _pad_coefficients(predictors, length))


def lpc_to_cepstrum(predictors: Floats, length: int) -> Floats:
    """Compute the cepstrum of 1 / A(z).

    Multiplied by m, the thesis's recursion is the filter 1 / A(z) with input m a(m) and output m c(m).

    Parameters
    ----------
    predictors : ndarray of shape (n_frames, order)
    length : int
        Number of cepstral coefficients.

    Returns
    -------
    ndarray of shape (n_frames, length)
        c(1) to c(length).
    """
    m = np.arange(1, length + 1)
    return _apply_synthesis_filter(predictors, m * _pad_coefficients(predictors, length)) / m


def compute_line_spectral_frequencies(reflections: Floats) -> Floats:
    """Compute the angles of the zeros of the sum and difference filters.

    In x = 2 cos(ω / 2), each filter satisfies a three-term recurrence (the split Levinson algorithm), so its zeros
    are the eigenvalues of a symmetric tridiagonal matrix. They are real for any frame and need no root search.

    Parameters
    ----------
    reflections : ndarray of shape (n_frames, order)

    Returns
    -------
    ndarray of shape (n_frames, order)
        Angles in radians, ascending from 0 to π.
    """
    k = np.pad(reflections, ((0, 0), (1, 0)), constant_values=-1)
    zeros = []
    for couplings in ((1 - k[:, :-1]) * (1 + k[:, 1:]), (1 + k[:, 1:-1]) * (1 - k[:, 2:])):
        size = couplings.shape[1] + 1
        matrices = np.zeros((len(k), size, size))
        matrices[:, np.arange(1, size), np.arange(size - 1)] = np.sqrt(couplings)
        zeros.append(np.linalg.eigvalsh(matrices)[:, (size + 1) // 2 :])  # eigenvalues occur in pairs ±x
    return np.sort(2 * np.arccos(np.minimum(np.hstack(zeros) / 2, 1)))


def compute_pole_filtered_mean(predictors: Floats, length: int, max_radius: float = MAX_POLE_RADIUS) -> Floats:
    """Estimate the channel as the mean cepstrum after limiting the pole radii, which suppresses the formants.

    Parameters
    ----------
    predictors : ndarray of shape (n_frames, order)
    length : int
        Number of cepstral coefficients.
    max_radius : float
        Poles with a larger radius are scaled to this radius.

    Returns
    -------
    ndarray of shape (length,)
        Mean of c(1) to c(length).
    """
    n_frames, order = predictors.shape
    companions = np.tile(np.eye(order, k=-1), (n_frames, 1, 1))
    companions[:, 0] = predictors
    poles = np.linalg.eigvals(companions).ravel()
    poles *= max_radius / np.maximum(np.abs(poles), max_radius)
    power_sums = np.vander(poles, length + 1, increasing=True)[:, 1:].sum(axis=0).real
    return power_sums / np.arange(1, length + 1) / max(n_frames, 1)
