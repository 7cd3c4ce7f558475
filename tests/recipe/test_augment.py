import numpy as np
import pytest

from earmark_core.network.spectrogram import BINS_HZ, compute_log_mel, compute_stft

pytest.importorskip("torch")
import torch

from earmark_recipe.augment import Augmenter


@pytest.fixture(scope="module")
def augmenter():
    return Augmenter([], [], np.random.default_rng(0), torch.Generator())


def test_formant_shift_moves_envelope_and_preserves_harmonics(augmenter):
    def compute_power(formant_hz):
        return np.exp(3 * np.exp(-(((BINS_HZ - formant_hz) / 400) ** 2)) + np.cos(2 * np.pi * BINS_HZ / 200))

    power = torch.tensor(compute_power(1500), dtype=torch.float32)[None, None]
    gains = augmenter.compute_formant_shift(power, torch.tensor([1.1]))[0, 0].numpy()
    np.testing.assert_allclose(np.log(compute_power(1500)) + gains, np.log(compute_power(1650)), atol=0.3)


def test_numpy_and_pytorch_features_agree(augmenter, rng):
    waveforms = rng.standard_normal((2, 4000), dtype=np.float32).cumsum(axis=1)
    actual = augmenter.compute_log_mel(augmenter.compute_stft(torch.from_numpy(waveforms)).abs().square())
    np.testing.assert_allclose(actual, compute_log_mel(np.abs(compute_stft(waveforms)) ** 2), atol=1e-3)
