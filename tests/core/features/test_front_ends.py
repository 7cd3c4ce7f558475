from dataclasses import fields, replace

import numpy as np
import pytest
from scipy import fft, signal

from earmark_core.features.base import DELTA_GAIN
from earmark_core.features.filters import build_triangular_filters
from earmark_core.features.framing import compute_deltas
from earmark_core.features.linear_prediction import compute_lpc
from earmark_core.features.lpc import Acw, ImpulseResponse, Lar, LogAreas, Lpc, Lpcc, Parcor, Pfcms, Pfl
from earmark_core.features.mfcc import FilterBank, Mfcc
from earmark_core.features.registry import FRONT_ENDS
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook
from tests.harness.corpus import load_utterances

parametrize_front_ends = pytest.mark.parametrize("front_end", FRONT_ENDS.values(), ids=FRONT_ENDS)
ALL_OPTIONS = {"deltas": 2, "mean_subtraction": True, "inverse_filter": True, "noise_reduction": "wiener"}


def make_utterance(samples):
    return Utterance(samples.astype(np.float32), np.ones(len(samples) // VAD_FRAME_SAMPLES, bool), 30.0)


def generate_tone(frequency_hz):
    return 0.1 * np.sin(2 * np.pi * frequency_hz * np.arange(1600) / RATE_HZ)


@pytest.fixture
def utterance(rng):
    return make_utterance(signal.lfilter([0.02], [1, -1.2, 0.8], rng.normal(size=4000)))


@pytest.fixture
def windows(utterance):
    return utterance.samples[:1024].reshape(4, 256) * np.hamming(256)


def compute_reference_cepstrum(numerator, denominator, length=24):
    response = np.fft.rfft(numerator, 8192) / np.fft.rfft(denominator, 8192)
    return 2 * np.fft.irfft(np.log(np.abs(response)))[1 : length + 1]


def test_filters_are_triangles_spaced_evenly_in_mel():
    edges_hz, bins_hz = np.geomspace(700 + 200, 700 + 3600, 34) - 700, fft.rfftfreq(256, 1 / RATE_HZ)
    expected = np.array([np.interp(bins_hz, edges_hz[n : n + 3], [0, 1, 0]) for n in range(32)])
    # The reference's slopes are linear in Hz instead of mels, hence the tolerance.
    np.testing.assert_allclose(build_triangular_filters(32, 256, 200, 3600), expected.T, atol=0.02)


def test_mfcc_matches_naive_implementation(utterance):
    emphasized = signal.lfilter([1, -0.95], [1], utterance.samples)
    padded = np.pad(emphasized, 128)
    power = np.abs([np.fft.rfft(padded[start : start + 256] * np.hamming(256)) for start in range(0, 4000, 80)]) ** 2
    expected = fft.dct(np.log(power @ build_triangular_filters(32, 256, 200, 3600)), norm="ortho")[:, 1:21]
    np.testing.assert_allclose(Mfcc()(utterance), expected, atol=1e-3)
    np.testing.assert_allclose(Mfcc(lifter=1)(utterance), expected * np.arange(1, 21), atol=2e-2)
    np.testing.assert_allclose(fft.dct(FilterBank()(utterance), norm="ortho")[:, 1:21], expected, atol=1e-3)


def test_uniform_filter_bank_peaks_at_tone_frequency_and_keeps_level():
    filter_bank = FilterBank(n_filters=7, low_hz=0, high_hz=4000, spacing="uniform", keep_level=True)
    quiet = filter_bank(make_utterance(generate_tone(1500)))[10]
    loud = filter_bank(make_utterance(10 * generate_tone(1500)))[10]
    assert quiet.argmax() == 2
    assert loud[2] - quiet[2] == pytest.approx(np.log(100), abs=1e-3)


def test_lp_features_of_first_order_filter_match_closed_form():
    window = 0.5 ** np.arange(256)[None]
    np.testing.assert_allclose(Parcor(order=2).compute_features(window), [[0.5, 0]], atol=1e-4)
    np.testing.assert_allclose(Lar(order=2).compute_features(window), [[np.log(1 / 3), 0]], atol=1e-4)
    np.testing.assert_allclose(
        LogAreas(order=2).compute_features(window), np.log(3) * np.array([[2, -1, -1]]) / 3, atol=1e-4
    )
    np.testing.assert_allclose(Lpc(order=2).compute_features(window), np.array([[2, -1, 0]]) / 5**0.5, atol=1e-4)
    np.testing.assert_allclose(
        ImpulseResponse(order=2).compute_features(window), np.array([[4, 2, 1]]) / 21**0.5, atol=1e-4
    )
    np.testing.assert_allclose(
        Lpcc(n_coefficients=3, lifter=1).compute_features(window), [[0.5, 0.25, 0.125]], atol=1e-4
    )


def test_acw_is_the_cepstrum_of_the_poles_with_equal_residues(windows):
    cepstra = Acw(order=8, lifter=0).compute_features(windows)
    for predictor, actual in zip(compute_lpc(windows, 8)[0], cepstra, strict=True):
        numerator, denominator = signal.invresz(np.ones(8), np.roots(np.r_[1, -predictor]), [])
        np.testing.assert_allclose(actual, compute_reference_cepstrum(numerator.real, denominator.real), atol=1e-8)


def test_pfl_is_the_cepstrum_of_the_postfilter(windows):
    cepstra = Pfl(order=8, alpha=0.98).compute_features(windows)
    for predictor, actual in zip(compute_lpc(windows, 8)[0], cepstra, strict=True):
        a, powers = np.r_[1, -predictor], np.arange(9)
        np.testing.assert_allclose(actual, compute_reference_cepstrum(a * 0.9**powers, a * 0.98**powers), atol=1e-8)


def test_pfcms_removes_less_than_mean_subtraction_until_no_pole_is_capped(utterance):
    subtracted = Lpcc(mean_subtraction=True)(utterance)
    np.testing.assert_allclose(subtracted, Lpcc()(utterance) - Lpcc()(utterance).mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(Pfcms(max_radius=1)(utterance), subtracted, atol=1e-5)
    assert 0.01 < np.linalg.norm(Pfcms()(utterance).mean(axis=0)) < np.linalg.norm(Lpcc()(utterance).mean(axis=0))


def test_deltas_match_savitzky_golay_derivative(rng):
    frames = rng.normal(size=(30, 4))
    np.testing.assert_allclose(
        compute_deltas(frames), signal.savgol_filter(frames, 5, 1, deriv=1, axis=0, mode="nearest")
    )


def test_deltas_are_computed_before_non_speech_frames_are_dropped(utterance):
    is_speech = np.arange(50) % 25 > 14
    static = Mfcc()(utterance)
    expected = np.hstack(
        [static, DELTA_GAIN * compute_deltas(static), DELTA_GAIN**2 * compute_deltas(compute_deltas(static))]
    )
    np.testing.assert_allclose(Mfcc(deltas=2)(replace(utterance, is_speech=is_speech)), expected[is_speech], atol=1e-4)


def test_channel_is_estimated_from_speech_frames_only(utterance):
    with_pauses = replace(utterance, is_speech=np.arange(50) % 25 > 14)
    np.testing.assert_allclose(Pfcms(deltas=2)(with_pauses)[:, :24], Pfcms()(with_pauses), atol=1e-5)


def test_inverse_filter_and_noise_reduction_affect_features(utterance):
    def compute_mean_norm(front_end):
        return np.linalg.norm(front_end(utterance).mean(axis=0))

    assert compute_mean_norm(Lpcc(pre_emphasis=0, inverse_filter=True)) < 0.3 * compute_mean_norm(Lpcc(pre_emphasis=0))
    filter_bank = FilterBank(keep_level=True)
    assert replace(filter_bank, noise_reduction="wiener")(utterance).mean() < filter_bank(utterance).mean() - 0.5


@parametrize_front_ends
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["plain", "options"])
def test_degenerate_input_gives_finite_features(front_end, options):
    for samples in (np.zeros(1600), generate_tone(1000), np.ones(1600), generate_tone(300)[:VAD_FRAME_SAMPLES]):
        frames = front_end(**options)(make_utterance(samples))
        assert (len(frames), frames.dtype) == (len(samples) // VAD_FRAME_SAMPLES, np.float32)
        assert np.isfinite(frames).all()
    assert len(front_end(**options)(Utterance(np.zeros(800, np.float32), np.zeros(10, bool), 0.0))) == 0


@parametrize_front_ends
def test_boundary_parameters_give_finite_features_or_raise(front_end, utterance, rng):
    bounded_fields = [field for field in fields(front_end) if "ge" in field.metadata]
    for _ in range(16):
        try:
            extractor = front_end(**{field.name: field.metadata[rng.choice(["ge", "le"])] for field in bounded_fields})
        except ValueError:
            continue
        frames = extractor(utterance)
        assert np.isfinite(frames).all()
        assert np.all(frames.std(axis=0)[0] > 0)


def test_inconsistent_parameters_are_rejected():
    with pytest.raises(ValueError, match="less than n_filters"):
        Mfcc(n_coefficients=20, n_filters=20)
    with pytest.raises(ValueError, match="less than alpha"):
        Pfl(alpha=0.8, beta=0.9)


@parametrize_front_ends
@pytest.mark.usefixtures("shared")
def test_euclidean_codebooks_identify_real_speakers(front_end):
    extractor, speakers = front_end(hop_ms=20), list(load_utterances("calls/enrol").values())[:8]
    codebooks = [train_lbg_codebook(np.concatenate([extractor(clip) for clip in clips[:3]]), 16) for clips in speakers]
    probes = [extractor(clips[3]) for clips in speakers]
    predictions = [
        np.argmin([quantize_frames(probe, codebook)[1].mean() for codebook in codebooks]) for probe in probes
    ]
    assert np.sum(np.array(predictions) == np.arange(8)) >= 5
