import numpy as np
import pytest
from scipy import signal

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark_core.features.augmentation import simulate_landline
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance
from earmark_core.features.vad import detect_voice_activity
from earmark_core.synthetic_speech.detector import SCORE_THRESHOLD, SyntheticSpeechDetector, load_builtin_detector
from earmark_core.synthetic_speech.features import (
    FIRST_BIN,
    MAX_SECONDS,
    MIN_SAMPLES,
    WINDOW_SAMPLES,
    compute_residual_features,
    compute_spectral_features,
    select_speech,
)


def score_file(path, channel=lambda samples: samples):
    samples = channel(decode_audio(path.read_bytes()).to_telephone_rate())
    return load_builtin_detector().score_utterance(detect_voice_activity(samples))


def test_pauses_do_not_affect_the_selected_speech(rng):
    is_speech = rng.random(200) < 0.6
    frames = rng.standard_normal((200, VAD_FRAME_SAMPLES), np.float32)
    assert np.array_equal(select_speech(Utterance(frames.ravel(), is_speech, 0)), frames[is_speech].ravel())


def test_long_speech_is_sampled_from_start_to_end():
    samples = np.arange(600 * RATE_HZ, dtype=np.float32)
    speech = select_speech(Utterance(samples, np.ones(len(samples) // VAD_FRAME_SAMPLES, bool), 0))
    assert (len(speech), speech[0], speech[-1]) == (MAX_SECONDS * RATE_HZ, 0, samples[-1])


@pytest.mark.parametrize("n_speech_frames", [0, 1, 25])
def test_short_speech_has_a_finite_score(rng, n_speech_frames):
    utterance = Utterance(rng.standard_normal(RATE_HZ, np.float32), np.arange(100) < n_speech_frames, 0)
    assert len(select_speech(utterance)) == MIN_SAMPLES
    assert np.isfinite(load_builtin_detector().score_utterance(utterance))


def test_steady_tone_has_no_frequency_change_and_no_envelope_movement(rng):
    bin_index, noise = 32, rng.standard_normal(RATE_HZ, np.float32)
    tone = np.sin(2 * np.pi * (bin_index + 0.3) * np.arange(RATE_HZ) / WINDOW_SAMPLES).astype(np.float32)
    fine_structure, cepstra = compute_spectral_features(tone + 0.001 * noise)
    changes = np.exp(fine_structure[..., 1:3] - 0.7)
    assert changes[:, bin_index - FIRST_BIN] == pytest.approx(0.01, abs=0.002)
    assert np.median(changes[:, -10:]) > 0.3
    assert cepstra.mean(axis=0) == pytest.approx(0, abs=0.1)


def test_score_does_not_depend_on_the_level(rng):
    speech, detector = rng.standard_normal(RATE_HZ, np.float32), load_builtin_detector()
    assert detector.score_speech(0.05 * speech) == pytest.approx(detector.score_speech(speech), abs=0.02)


def test_residual_recovers_the_excitation_of_an_all_pole_filter(rng):
    excitation = rng.standard_normal(RATE_HZ)
    residual = compute_residual_features(signal.lfilter([1], [1, -1.3, 0.8], excitation).astype(np.float32))
    assert np.corrcoef(residual.ravel(), excitation)[0, 1] > 0.95


def test_arrays_round_trip_and_are_validated(rng):
    detector, speech = load_builtin_detector(), rng.standard_normal(RATE_HZ, np.float32)
    arrays = detector.to_arrays()
    loaded = SyntheticSpeechDetector.from_arrays(arrays)
    assert loaded.score_speech(speech) == pytest.approx(detector.score_speech(speech), abs=1e-4)
    for invalid_arrays in (
        {},
        arrays | {"weights/0": np.zeros(3)},
        arrays | {"weights/0": arrays["weights/0"] * np.nan},
    ):
        with pytest.raises(ValueError, match="weights/0"):
            SyntheticSpeechDetector.from_arrays(invalid_arrays)


def test_most_example_voices_are_detected_on_a_landline():
    scores = np.array([score_file(path, simulate_landline) for path in VOICES_DIRECTORY.glob("calls/*/*")])
    assert np.mean(scores > SCORE_THRESHOLD) > 0.5


@pytest.mark.parametrize("subset", ["bank/other-day", "calls/mobile"])
def test_real_calls_are_rarely_flagged(shared, subset):
    scores = np.array([score_file(path) for path in sorted((shared / "speech" / subset).glob("*/*"))[::12]])
    assert np.sum(scores > SCORE_THRESHOLD) <= 1
