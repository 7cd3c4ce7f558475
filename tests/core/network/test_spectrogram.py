import numpy as np
import pytest

from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance
from earmark_core.network.spectrogram import compute_spectrogram


def make_utterance(samples, is_speech=None):
    is_speech = np.ones(len(samples) // VAD_FRAME_SAMPLES, bool) if is_speech is None else is_speech
    return Utterance(samples.astype(np.float32), is_speech, 30.0)


def test_spectrogram_matches_naive_implementation_with_training_constants(rng):
    samples = rng.normal(size=41 * VAD_FRAME_SAMPLES) * np.geomspace(1e-3, 1, 41 * VAD_FRAME_SAMPLES)
    is_speech = rng.random(41) < 0.5
    padded, window = np.r_[np.zeros(60), samples, np.zeros(60)], np.sin(np.pi * np.arange(1, 201) / 201) ** 2
    bins_hz, edges = 40.0 * np.arange(101), np.linspace(np.log(800), np.log(4500), 50)
    triangles = np.array([np.interp(np.log(700 + bins_hz), edges[n : n + 3], [0, 1, 0]) for n in range(48)])
    filters = triangles / triangles.sum(axis=1, keepdims=True) * np.sqrt(1 + (bins_hz / 600) ** 2)
    windows = [padded[80 * n : 80 * n + 200] * window for n in range(41) if is_speech[n]]
    energies = np.abs(np.fft.rfft(windows)) ** 2 @ filters.T
    log_mel = np.log(energies / energies.mean() + 1e-5)
    actual = compute_spectrogram(make_utterance(samples, is_speech))
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, (log_mel - log_mel.mean(axis=0) / 2 - log_mel.mean() / 2) / 2, atol=1e-4)


def test_spectrogram_is_invariant_to_gain(rng):
    samples = rng.normal(size=RATE_HZ)
    np.testing.assert_allclose(
        compute_spectrogram(make_utterance(samples)), compute_spectrogram(make_utterance(samples / 1000)), atol=1e-4
    )


@pytest.mark.parametrize("frame_index", range(5))
def test_single_speech_frame_gives_finite_features(frame_index):
    np.testing.assert_allclose(
        compute_spectrogram(make_utterance(np.zeros(5 * VAD_FRAME_SAMPLES), np.arange(5) == frame_index)),
        [[0] * 48],
        atol=1e-5,
    )
