"""Simulation of the GSM 06.10 full-rate codec's distortion, for data augmentation.

The codec's output is its input plus the quantization error of the excitation, filtered by the vocal-tract model. This
module computes that error for all frames at once. It is not bit-exact: the filter and the pitch gain are not quantized,
and the long-term prediction loop is solved by iteration.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg

from earmark_core.arrays import Floats

FRAME_SAMPLES, SUBFRAME_SAMPLES, LPC_ORDER = 160, 40, 8
MIN_LAG, MAX_LAG = 40, 120
PRE_EMPHASIS = 0.86
PITCH_PASSES = 3

_LOW_PASS_TAPS = np.r_[8192, 5741, 2054, 0, -374, -134, np.zeros(SUBFRAME_SAMPLES - 6)] / 8192
_LOW_PASS = linalg.toeplitz(_LOW_PASS_TAPS).astype(np.float32)
_RPE_GRIDS = np.arange(4)[:, None] + 3 * np.arange(13)  # the four phases of a subframe decimated by 3


def simulate_gsm(samples: Floats) -> Floats:
    """Add the coding noise of the GSM full-rate codec.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Samples at 8 kHz, at any level.

    Returns
    -------
    ndarray of shape (n_samples,)
        float32, time-aligned with the input.
    """
    if len(samples) == 0:
        return samples.astype(np.float32)
    padded = np.pad(samples.astype(np.float32), (LPC_ORDER + 1, -len(samples) % FRAME_SAMPLES))
    emphasized = padded[1:] - np.float32(PRE_EMPHASIS) * padded[:-1]
    delayed = sliding_window_view(emphasized, LPC_ORDER + 1)[:, ::-1].reshape(-1, FRAME_SAMPLES, LPC_ORDER + 1)
    whitening = _compute_whitening_filters(emphasized[LPC_ORDER:].reshape(-1, FRAME_SAMPLES))
    error = _compute_excitation_error(np.einsum("fnk,fk->fn", delayed, whitening).ravel())
    coding_noise = _apply_synthesis_filter(error.reshape(-1, FRAME_SAMPLES), whitening)
    return (samples + coding_noise[: len(samples)]).astype(np.float32)


def _compute_whitening_filters(frames: Floats) -> Floats:
    """Compute each frame's prediction-error filter by the autocorrelation method."""
    shifted = sliding_window_view(np.pad(frames, ((0, 0), (0, LPC_ORDER))), FRAME_SAMPLES, axis=1)
    correlation = np.einsum("fkn,fn->fk", shifted, frames).astype(np.float64)
    correlation[:, 0] = correlation[:, 0] * 1.0001 + 1e-20  # regularization for silence and pure tones
    toeplitz_matrices = correlation[:, linalg.toeplitz(np.arange(LPC_ORDER))]
    predictors = np.linalg.solve(toeplitz_matrices, correlation[:, 1:, None])[..., 0]
    return np.c_[np.ones(len(frames)), -predictors].astype(np.float32)


def _compute_excitation_error(residual: Floats) -> Floats:
    """Return the (n_subframes, SUBFRAME_SAMPLES) error of long-term prediction and regular-pulse excitation."""
    subframes = residual.reshape(-1, SUBFRAME_SAMPLES)
    history = np.pad(residual, (MAX_LAG, 0))
    history_windows = sliding_window_view(history, SUBFRAME_SAMPLES)
    starts = SUBFRAME_SAMPLES * np.arange(len(subframes))
    candidates = sliding_window_view(history_windows, MAX_LAG - MIN_LAG + 1, axis=0)[::SUBFRAME_SAMPLES]
    starts += np.einsum("bnl,bn->bl", candidates[: len(subframes)], subframes).argmax(axis=1)
    for _ in range(PITCH_PASSES):
        past_excitation = history_windows[starts]
        past_energy = np.vecdot(past_excitation, past_excitation) + 1e-20
        gain = np.clip(np.vecdot(past_excitation, subframes) / past_energy, 0.1, 1)
        ltp_residual = subframes - gain[:, None] * past_excitation
        error = _quantize_regular_pulses(ltp_residual) - ltp_residual
        history[MAX_LAG:] = residual + error.ravel()  # the decoder predicts from its own output
    return error


def _quantize_regular_pulses(subframes: Floats) -> Floats:
    """Keep the highest-energy grid of each low-pass filtered subframe, quantized to 3 bits per pulse."""
    rows, low_passed = np.arange(len(subframes))[:, None], subframes @ _LOW_PASS
    grid = _RPE_GRIDS[np.square(low_passed)[:, _RPE_GRIDS].sum(axis=2).argmax(axis=1)]
    pulses = low_passed[rows, grid]
    step = 1.04 * np.abs(pulses).max(axis=1, keepdims=True) / 4 + 1e-20  # the coded peak is rounded up
    coded = np.zeros_like(subframes)
    coded[rows, grid] = (np.floor(pulses / step) + 0.5) * step
    return coded


def _apply_synthesis_filter(frames: Floats, whitening: Floats) -> Floats:
    """Invert each frame's whitening filter and the pre-emphasis, and overlap-add the frames."""
    n_fft = 2 * FRAME_SAMPLES
    response = fft.rfft(whitening, n_fft) * fft.rfft(np.array([1, -PRE_EMPHASIS], np.float32), n_fft)
    filtered = fft.irfft(fft.rfft(frames, n_fft) / response, n_fft)
    filtered[1:, :FRAME_SAMPLES] += filtered[:-1, FRAME_SAMPLES:]
    return filtered[:, :FRAME_SAMPLES].ravel()
