import numpy as np
import pytest

from earmark_core.features.packet_loss import PacketLossConcealer


def synthesize_vowel(rate_hz):
    phase = 2 * np.pi * 125 * np.arange(rate_hz) / rate_hz
    return sum(0.1 * np.sin(harmonic * phase + harmonic) / harmonic for harmonic in range(1, 12)).astype(np.float32)


def conceal_blocks(blocks, rate_hz):
    concealer = PacketLossConcealer(rate_hz)
    outputs = [concealer.conceal_block(block, is_last=block is blocks[-1]) for block in blocks]
    return np.concatenate(outputs), concealer.n_concealed_samples


@pytest.mark.parametrize("rate_hz", [8000, 16000, 48000])
@pytest.mark.parametrize("gap_ms", [10, 20, 60])
@pytest.mark.parametrize("fill_value", [0, 8 / 32768], ids=["zeros", "alaw-silence"])
def test_periodic_signal_is_restored_in_any_blocks(rate_hz, gap_ms, fill_value):
    expected = synthesize_vowel(rate_hz)
    is_lost = (np.arange(rate_hz) * 1000 // rate_hz - 95) % 200 < gap_ms
    lossy = np.where(is_lost, np.float32(fill_value), expected)
    for n_blocks in (1, 4, 50):
        actual, n_concealed_samples = conceal_blocks(np.split(lossy, n_blocks), rate_hz)
        assert n_concealed_samples == is_lost.sum()
        np.testing.assert_array_equal(actual[~is_lost], expected[~is_lost])
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_pauses_edges_and_faint_noise_are_unchanged(rng):
    vowel, faint_noise = synthesize_vowel(8000), np.round(rng.normal(0, 0.2, 16000)) / 32768
    samples = np.concatenate([np.zeros(160), vowel, np.zeros(1600), vowel, faint_noise, vowel, np.zeros(160)])
    for n_blocks in (1, 37):
        actual, n_concealed_samples = conceal_blocks(np.array_split(samples, n_blocks), 8000)
        np.testing.assert_array_equal(actual, samples)
        assert n_concealed_samples == 0
