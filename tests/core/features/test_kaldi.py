import kaldi_native_fbank
import numpy as np
import pytest

from earmark_core.features.kaldi import KaldiFilterBank


def compute_reference_fbank(filter_bank, samples):
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = filter_bank.rate_hz, 0
    options.frame_opts.frame_length_ms, options.frame_opts.frame_shift_ms = filter_bank.window_ms, filter_bank.hop_ms
    options.frame_opts.window_type, options.frame_opts.remove_dc_offset = filter_bank.window, not filter_bank.slaney
    options.mel_opts.num_bins, options.mel_opts.is_librosa = filter_bank.n_filters, filter_bank.slaney
    options.mel_opts.low_freq, options.mel_opts.high_freq = 0 if filter_bank.slaney else 20, 0
    extractor = kaldi_native_fbank.OnlineFbank(options)
    extractor.accept_waveform(filter_bank.rate_hz, samples.tolist())
    return np.array([extractor.get_frame(index) for index in range(extractor.num_frames_ready)])


@pytest.mark.parametrize(
    "filter_bank",
    [
        KaldiFilterBank(),
        KaldiFilterBank(window="hamming"),
        KaldiFilterBank(window="hanning", rate_hz=8000, n_filters=40, hop_ms=15),
        KaldiFilterBank(window="hann", slaney=True),
        KaldiFilterBank(window="hann", slaney=True, n_filters=64, window_ms=20),
    ],
)
def test_filter_bank_matches_kaldi_native_fbank(filter_bank, rng):
    samples = np.r_[0.1 * rng.normal(size=4000) + 0.05, np.zeros(1000)].astype(np.float32)
    frames = filter_bank(samples)
    assert frames.dtype == np.float32
    np.testing.assert_allclose(frames, compute_reference_fbank(filter_bank, samples), atol=2e-3)


def test_tone_peaks_in_filter_at_its_center_frequency():
    filter_bank = KaldiFilterBank()
    generate_tone = np.sin(
        2 * np.pi * filter_bank.center_frequencies_hz[50] * np.arange(1600) / filter_bank.rate_hz
    ).astype(np.float32)
    assert filter_bank(generate_tone).mean(axis=0).argmax() == 50


def test_unknown_window_error_includes_its_name():
    with pytest.raises(ValueError, match="kaiser"):
        KaldiFilterBank(window="kaiser")
