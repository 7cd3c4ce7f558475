import numpy as np
import pytest

from earmark_core.network.spectrogram import HIGH_HZ, LOW_HZ, N_BANDS

pytest.importorskip("torch")
import torch

from earmark_recipe.augment import N_FRAMES
from earmark_recipe.corpus import SOURCE_RATE_HZ
from earmark_recipe.sampling import (
    HIGH_PITCH_SHARE,
    SPEED_FACTORS,
    ExampleSampler,
    compute_speaker_probabilities,
    estimate_pitch_hz,
)

TIME_S = np.arange(SOURCE_RATE_HZ // 2, dtype=np.float32) / SOURCE_RATE_HZ  # shorter than an example


def generate_harmonics(pitch_hz):
    return sum(np.sin(2 * np.pi * order * pitch_hz * TIME_S) / order for order in range(1, 10))


def test_examples_match_speaker_and_speed_of_their_label(monkeypatch):
    monkeypatch.setattr("earmark_recipe.augment.N_ROOMS", 50)
    tones_hz = np.array([600, 1800])
    speakers = [np.sin(2 * np.pi * hz * TIME_S).astype(np.float32) for hz in tones_hz]
    sampler = ExampleSampler(speakers, [], [], 0, torch.device("cpu"))
    spectrograms, labels = (tensor.numpy() for tensor in sampler.sample_batch(64, 0))
    assert (spectrograms.shape, spectrograms.dtype) == ((64, N_FRAMES, N_BANDS), np.float32)
    band_centers_hz = np.geomspace(700 + LOW_HZ, 700 + HIGH_HZ, N_BANDS + 2)[1:-1] - 700
    peak_hz = band_centers_hz[spectrograms.mean(axis=1).argmax(axis=1)]
    speaker_indices, speed_indices = np.divmod(labels, len(SPEED_FACTORS))
    expected_hz = tones_hz[speaker_indices] * np.array(SPEED_FACTORS)[speed_indices]
    assert np.median(np.abs(np.log(peak_hz / expected_hz))) < 0.08


@pytest.mark.parametrize("pitch_hz", [80, 120, 200, 300])
def test_pitch_estimate_matches_fundamental(pitch_hz):
    assert estimate_pitch_hz(generate_harmonics(pitch_hz)) == pytest.approx(pitch_hz, rel=0.02)


def test_sampling_is_balanced_by_pitch():
    probabilities = compute_speaker_probabilities([generate_harmonics(hz) for hz in (220, 100, 110, 120)])
    assert probabilities[0] == pytest.approx(HIGH_PITCH_SHARE)
    np.testing.assert_allclose(compute_speaker_probabilities([generate_harmonics(hz) for hz in (100, 120)]), 0.5)
