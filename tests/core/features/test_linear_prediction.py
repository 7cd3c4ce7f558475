import numpy as np
import pytest
from scipy import linalg, signal

from earmark_core.features import linear_prediction


@pytest.fixture
def windows(rng):
    return signal.lfilter([1], [1, -1.2, 0.8], rng.normal(size=(6, 256))) * np.hamming(256)


def build_polynomial(predictor):
    return np.r_[1, -predictor]


def test_durbin_solves_the_normal_equations_at_every_order(windows):
    predictors, reflections = linear_prediction.compute_lpc(windows, 12)
    for window, predictor, reflection in zip(windows, predictors, reflections, strict=True):
        autocorrelation = np.correlate(window, window, "full")[len(window) - 1 :]
        solutions = [
            linalg.solve_toeplitz(autocorrelation[:order], autocorrelation[1 : order + 1]) for order in range(1, 13)
        ]
        np.testing.assert_allclose(predictor, solutions[-1], atol=1e-3)
        np.testing.assert_allclose(reflection, [solution[-1] for solution in solutions], atol=1e-3)


@pytest.mark.parametrize("length", [5, 30])
def test_impulse_response_matches_scipy(windows, length):
    predictors, _ = linear_prediction.compute_lpc(windows, 10)
    expected = [signal.lfilter([1], build_polynomial(a), signal.unit_impulse(length + 1))[1:] for a in predictors]
    np.testing.assert_allclose(linear_prediction.compute_impulse_response(predictors, length), expected, atol=1e-10)


@pytest.mark.parametrize("length", [5, 30])
def test_cepstrum_is_the_transform_of_the_log_spectrum(windows, length):
    predictors, _ = linear_prediction.compute_lpc(windows, 10)
    expected = [
        2 * np.fft.irfft(-np.log(np.abs(np.fft.rfft(build_polynomial(a), 4096))))[1 : length + 1] for a in predictors
    ]
    np.testing.assert_allclose(linear_prediction.lpc_to_cepstrum(predictors, length), expected, atol=1e-9)


@pytest.mark.parametrize("order", [2, 3, 10, 15, 32])
def test_line_spectral_frequencies_are_the_zeros_of_the_sum_and_difference_filters(windows, order):
    predictors, reflections = linear_prediction.compute_lpc(windows, order)
    frequencies = linear_prediction.compute_line_spectral_frequencies(reflections)
    for predictor, actual in zip(predictors, frequencies, strict=True):
        a = np.r_[build_polynomial(predictor), 0]
        angles = np.sort(np.angle(np.r_[np.roots(a + a[::-1]), np.roots(a - a[::-1])]))
        np.testing.assert_allclose(actual, angles[(angles > 1e-6) & (angles < np.pi - 1e-6)], atol=1e-8)


def test_pole_filtering_scales_only_poles_beyond_max_radius():
    def make_predictor(sharp_radius):
        poles = np.array([sharp_radius * np.exp(0.5j), 0.6 * np.exp(2j)])
        return -np.poly(np.r_[poles, poles.conj()]).real[None, 1:]

    actual = linear_prediction.compute_pole_filtered_mean(np.r_[make_predictor(0.99), make_predictor(0.7)], 12, 0.9)
    expected = linear_prediction.lpc_to_cepstrum(np.r_[make_predictor(0.9), make_predictor(0.7)], 12).mean(axis=0)
    np.testing.assert_allclose(actual, expected)
