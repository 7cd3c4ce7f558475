import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.storage import compute_content_hash, decode_flac, encode_flac
from earmark.audio.waveform import Waveform


@pytest.mark.parametrize("n_samples", [1, 4609, 20000])
def test_16_bit_samples_round_trip_exactly(n_samples, rng):
    samples = np.r_[-32768, rng.integers(-32768, 32768, n_samples - 1)].astype(np.float32) / 32768
    restored = decode_flac(encode_flac(Waveform(samples, 16000, 0.125)))
    assert np.array_equal(restored.samples, samples)
    assert (restored.rate_hz, restored.clipping, restored.samples.dtype) == (16000, 0.125, np.float32)


@pytest.mark.parametrize("level", [0, 1e-9, 1, 3e4])
def test_floats_keep_15_bits_at_any_level(level, rng):
    waveform = Waveform(level * rng.standard_normal(8000, dtype=np.float32), 8000)
    restored = decode_flac(encode_flac(waveform))
    assert np.abs(restored.samples - waveform.samples).max() <= np.abs(waveform.samples).max() * 2**-15
    assert compute_content_hash(restored) == compute_content_hash(waveform)
    assert encode_flac(restored) == encode_flac(waveform)


def test_storage_format_is_standard_flac(rng):
    data = encode_flac(Waveform(rng.standard_normal(8000, dtype=np.float32), 8000))
    assert data.startswith(b"fLaC")
    assert decode_audio(data).seconds == 1


def test_content_hash_depends_on_samples_and_rate(rng):
    samples = rng.standard_normal(8000, dtype=np.float32)
    waveforms = [Waveform(samples, 8000), Waveform(samples, 16000), Waveform(samples[1:], 8000)]
    assert len({compute_content_hash(waveform) for waveform in waveforms}) == 3
