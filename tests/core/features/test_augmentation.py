import numpy as np
import pytest

from earmark_core.features.augmentation import (
    add_noise,
    add_reverberation,
    augment_utterance,
    change_speed,
    shape_spectrum,
    simulate_landline,
)
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad import detect_voice_activity


def generate_tone(frequency_hz):
    return (0.1 * np.sin(2 * np.pi * frequency_hz * np.arange(RATE_HZ) / RATE_HZ)).astype(np.float32)


def compute_gain_db(output, reference):
    return 20 * np.log10(output.std() / reference.std())


def test_change_speed_scales_pitch_and_duration():
    faster = change_speed(generate_tone(400), 1.25)
    assert len(faster) == 0.8 * RATE_HZ
    assert np.abs(np.fft.rfft(faster, RATE_HZ)).argmax() == 500


def test_shape_spectrum_interpolates_gains():
    shaped = shape_spectrum(generate_tone(1000), np.array([0, -12, 6]))
    assert compute_gain_db(shaped, generate_tone(1000)) == pytest.approx(-6, abs=0.01)


def test_noise_is_added_at_requested_snr(rng):
    noisy = add_noise(generate_tone(400), rng.normal(size=RATE_HZ), 15)
    assert compute_gain_db(noisy - generate_tone(400), generate_tone(400)) == pytest.approx(-15, abs=0.01)


def test_reverberation_keeps_direct_path_and_adds_weaker_decaying_tail(rng):
    response = add_reverberation(np.eye(1, RATE_HZ, dtype=np.float32)[0], rng)
    assert response[0] == pytest.approx(1)
    assert np.sum(response[800:] ** 2) < np.sum(response[1:800] ** 2) < 1


def test_landline_is_band_limited_and_quantized_to_8_bits():
    assert compute_gain_db(simulate_landline(generate_tone(1000)), generate_tone(1000)) == pytest.approx(0, abs=0.2)
    assert compute_gain_db(simulate_landline(generate_tone(100)), generate_tone(100)) < -25
    assert len(np.unique(simulate_landline(20 * generate_tone(997)))) <= 256


def test_augmented_copies_are_distinct_and_reproducible():
    time_s = np.arange(3 * RATE_HZ) / RATE_HZ
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * time_s)) / RATE_HZ
    syllables = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.maximum(np.sin(2 * np.pi * 2 * time_s), 0)
    utterance = detect_voice_activity(syllables.astype(np.float32))
    copies, repeated_copies = (augment_utterance(utterance, 3, np.random.default_rng(1)) for _ in range(2))
    assert len({copy.samples.tobytes() for copy in copies}) == 3
    for copy, repeated_copy in zip(copies, repeated_copies, strict=True):
        np.testing.assert_array_equal(copy.samples, repeated_copy.samples)
        assert copy.samples.dtype == np.float32
        assert len(copy.samples) == pytest.approx(len(utterance.samples), rel=0.06)
