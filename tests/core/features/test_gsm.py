import numpy as np
import pytest
from scipy import signal

from earmark_core.features.gsm import simulate_gsm


def generate_voiced_signal(rng):
    pulses = (np.arange(16000) % 67 == 0) + 0.05 * rng.standard_normal(16000)
    return 0.02 * signal.lfilter([1], [1, -1.6, 0.9], pulses)


def test_output_has_codec_snr_and_no_delay(rng):
    clean = generate_voiced_signal(rng)
    coded = simulate_gsm(clean)
    assert 8 < 10 * np.log10(clean.var() / (coded - clean).var()) < 20
    assert signal.correlate(coded, clean).argmax() == len(clean) - 1


def test_coding_noise_follows_signal_spectrum(rng):
    clean = generate_voiced_signal(rng)
    frequencies_hz, error_spectrum = signal.welch(simulate_gsm(clean) - clean, 8000, nperseg=64)
    assert frequencies_hz[error_spectrum.argmax()] == pytest.approx(720, abs=130)
    assert error_spectrum.max() > 100 * error_spectrum[frequencies_hz > 3000].mean()


def test_output_scales_with_input_gain(rng):
    clean = generate_voiced_signal(rng)
    np.testing.assert_allclose(1024 * simulate_gsm(clean / 1024), simulate_gsm(clean), atol=1e-4)


@pytest.mark.parametrize("n_samples", [0, 1, 159, 160, 1001])
def test_silence_of_any_length_stays_silent(n_samples):
    coded = simulate_gsm(np.zeros(n_samples))
    assert coded.shape == (n_samples,)
    assert coded.dtype == np.float32
    assert np.abs(coded).max(initial=0) < 1e-12
