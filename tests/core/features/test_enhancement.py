import numpy as np
import pytest
from scipy import signal

from earmark_core.features.enhancement import reduce_noise, remove_channel
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance


@pytest.mark.parametrize("method", ["spectral-subtraction", "wiener"])
def test_noise_reduction_lowers_error_and_preserves_clean_signal(rng, method):
    time_s = np.arange(2 * RATE_HZ) / RATE_HZ
    clean = (np.sin(2 * np.pi * 440 * time_s) * (time_s % 1 > 0.5)).astype(np.float32)
    noise = 0.1 * rng.standard_normal(len(clean), dtype=np.float32)
    assert np.var(reduce_noise(clean + noise, method) - clean) < 0.5 * np.var(noise)
    np.testing.assert_allclose(reduce_noise(clean, method), clean, atol=1e-4)


def test_remove_channel_inverts_known_filter(rng):
    source = rng.standard_normal(2 * RATE_HZ)
    filtered = signal.lfilter([1, 0.3], [1, -0.8, 0.4], source).astype(np.float32)
    restored = remove_channel(Utterance(filtered, np.ones(len(filtered) // VAD_FRAME_SAMPLES, bool), 30.0))
    assert np.var(restored - source) < 0.01 < np.var(filtered - source)
