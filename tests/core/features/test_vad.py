import numpy as np
import pytest
from scipy import signal

from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES
from earmark_core.features.vad import SPEECH_RMS, detect_voice_activity
from tests.harness.corpus import load_utterances


def make_time_axis(seconds):
    return np.arange(round(seconds * RATE_HZ)) / RATE_HZ


def generate_tone(frequencies_hz, seconds):
    return 0.1 * sum(np.sin(2 * np.pi * hz * make_time_axis(seconds) + hz) for hz in frequencies_hz)


def apply_cadence(samples, on_s, off_s):
    return samples * ((np.arange(len(samples)) / RATE_HZ - 0.013) % (on_s + off_s) < on_s)


def generate_noise(seconds, exponent=0.0, seed=1):
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(len(make_time_axis(seconds))))
    shaped = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** (exponent / 2))
    return 0.05 * shaped / shaped.std()


def apply_telephone_filter(samples):
    return signal.sosfilt(signal.butter(4, [300, 3400], "band", fs=RATE_HZ, output="sos"), samples)


def generate_hum(mains_hz, n_harmonics=39):
    return sum(generate_tone([mains_hz * k], 3) / k for k in range(1, n_harmonics + 1))


def generate_dtmf(on_s, off_s):
    pairs = [(low, high) for low in (697, 770, 852, 941) for high in (1209, 1336, 1477, 1477)]
    return np.concatenate([np.r_[generate_tone(pair, on_s), 0 * make_time_axis(off_s)] for pair in pairs])


def quantize_mu_law(samples):
    codes = np.round(127 * np.sign(samples) * np.log1p(255 * np.abs(samples)) / np.log(256))
    return np.sign(codes) * np.expm1(np.abs(codes) / 127 * np.log(256)) / 255


def add_white_noise(samples, relative_std):
    return samples + relative_std * samples.std() / 0.05 * generate_noise(len(samples) / RATE_HZ, seed=2)


def generate_vowel(pitch_hz, seconds, glide=0.15):
    """Synthesize harmonics with a falling pitch and slight vibrato, filtered by three formant resonators."""
    time_s = make_time_axis(seconds)
    pitch = pitch_hz * (1 + glide * (0.5 - time_s / seconds) + 0.01 * np.sin(2 * np.pi * 3.7 * time_s))
    phase = 2 * np.pi * np.cumsum(pitch) / RATE_HZ
    samples = sum(np.sin(k * phase) / k for k in range(1, int(3500 / pitch_hz)))
    for hz in (650, 1200, 2500):
        samples = signal.lfilter([1], [1, -1.9 * np.cos(2 * np.pi * hz / RATE_HZ), 0.9025], samples)
    return 0.05 * samples / samples.std() * signal.windows.tukey(len(samples), 0.1 / seconds)


def generate_sentence():
    words = [np.r_[generate_vowel(hz, 0.3), 0 * make_time_axis(0.12)] for hz in (120, 150, 105, 135)]
    return np.concatenate(words) + 0.01 * generate_noise(4 * 0.42)


NON_SPEECH_SIGNALS = {
    "silence": 0 * make_time_axis(3),
    "white noise": generate_noise(3),
    "faint noise": np.round(generate_noise(3) * 12) / 32768,
    "pink noise": generate_noise(3, 1),
    "brown noise": generate_noise(3, 2),
    "telephone-band noise": apply_telephone_filter(generate_noise(3)),
    "gated noise": apply_cadence(generate_noise(3), 0.5, 0.4),
    "gated pink noise": apply_cadence(apply_telephone_filter(generate_noise(3, 1)), 0.7, 0.3),
    "50 Hz hum": generate_hum(50),
    "60 Hz hum": generate_hum(60),
    "49.9 Hz hum": apply_telephone_filter(generate_hum(49.9)),
    "rectifier buzz": generate_hum(120, 30),
    "gated hum": apply_cadence(generate_hum(100), 1, 0.5),
    "hum and noise": generate_hum(50) + 0.3 * generate_noise(3),
    "hum and gated noise": generate_hum(60) + apply_cadence(generate_noise(3), 0.6, 0.6),
    "American dial tone": generate_tone([350, 440], 3),
    "American ringback": apply_cadence(generate_tone([440, 480], 3), 2, 4),
    "American congestion": apply_cadence(generate_tone([480, 620], 3), 0.25, 0.25),
    "British ringback": apply_cadence(generate_tone([400, 450], 3), 0.4, 0.2),
    "European ringback": apply_cadence(generate_tone([425], 3), 1, 1),
    "European congestion": apply_cadence(generate_tone([425], 3), 0.2, 0.2),
    "Indian ringback": apply_cadence(generate_tone([375, 400, 400, 425], 3) / 2, 0.4, 0.2),
    "Japanese ringback": apply_cadence(generate_tone([384, 400, 400, 416], 3) / 2, 1, 2),
    "Australian ringback": apply_cadence(generate_tone([400, 425, 450], 3), 0.4, 0.2),
    "off-hook warning": apply_cadence(generate_tone([1400, 2060, 2450, 2600], 3), 0.1, 0.1),
    "information tones": np.r_[
        generate_tone([950], 0.33), generate_tone([1400], 0.33), generate_tone([1800], 0.33), 0 * make_time_axis(1)
    ],
    "beeps": apply_cadence(generate_tone([1000], 3), 0.15, 0.6),
    "square beeps": apply_cadence(0.1 * np.sign(generate_tone([500], 3)), 0.25, 0.5),
    "chime": generate_tone([880], 2) * np.exp(-4 * make_time_axis(2)),
    "DTMF": generate_dtmf(0.1, 0.1),
    "fast DTMF": generate_dtmf(0.051, 0.05),
}
CHANNELS = {
    "clean": lambda samples: samples,
    "mu-law": lambda samples: quantize_mu_law(add_white_noise(samples, 0.02)),
    "noisy": lambda samples: add_white_noise(samples, 0.15),
    "gsm": simulate_gsm,
}


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("name", NON_SPEECH_SIGNALS)
def test_non_speech_signals_are_rejected(name, channel):
    assert detect_voice_activity(CHANNELS[channel](NON_SPEECH_SIGNALS[name])).seconds < 0.1


@pytest.mark.parametrize("name", NON_SPEECH_SIGNALS)
def test_adjacent_non_speech_does_not_affect_labels_snr_or_level(name):
    words, non_speech = generate_sentence(), NON_SPEECH_SIGNALS[name]
    non_speech = non_speech[: len(non_speech) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES]
    parts = [non_speech, words, non_speech, words, non_speech]
    baseline, mixed = detect_voice_activity(words), detect_voice_activity(np.concatenate(parts))
    is_word_frame = np.concatenate([np.full(len(part) // VAD_FRAME_SAMPLES, part is words) for part in parts])
    assert mixed.is_speech[~is_word_frame].sum() <= 12
    assert mixed.is_speech[is_word_frame].sum() == pytest.approx(2 * baseline.is_speech.sum(), rel=0.1)
    if name != "faint noise":  # this signal does lower the noise floor
        assert mixed.snr_db == pytest.approx(baseline.snr_db, abs=2)
    word_rms = mixed.samples.reshape(-1, VAD_FRAME_SAMPLES)[is_word_frame].std()
    assert word_rms == pytest.approx(baseline.samples.std(), rel=0.1)


@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (3e4, 0), (0.1, 0.5)])
def test_detection_is_invariant_to_gain_and_dc_offset(gain, offset):
    baseline = detect_voice_activity(generate_sentence())
    scaled = detect_voice_activity(gain * generate_sentence() + offset)
    assert np.array_equal(baseline.is_speech, scaled.is_speech)
    speech_rms = scaled.samples.reshape(-1, VAD_FRAME_SAMPLES)[scaled.is_speech].std()
    assert speech_rms == pytest.approx(SPEECH_RMS, rel=0.05)


def test_clipped_speech_is_detected():
    assert detect_voice_activity(np.clip(100 * generate_sentence(), -1, 1)).seconds == pytest.approx(1.25, abs=0.15)


@pytest.mark.parametrize("pitch_hz", [85, 130, 220, 400])
@pytest.mark.parametrize(("seconds", "glide"), [(0.3, 0.15), (2, 0.03)])
def test_vowel_without_surrounding_silence_is_detected(pitch_hz, seconds, glide):
    assert detect_voice_activity(generate_vowel(pitch_hz, seconds, glide)).seconds > 0.7 * seconds


def test_weak_consonant_adjacent_to_vowel_is_detected():
    word = np.r_[
        0 * make_time_axis(0.5),
        0.1 * generate_noise(0.12),
        0 * make_time_axis(0.05),
        generate_vowel(120, 0.3),
        0 * make_time_axis(0.5),
    ]
    assert detect_voice_activity(word + 0.005 * generate_noise(1.47, seed=2)).is_speech[50:62].all()


@pytest.mark.parametrize("n_samples", [0, 1, 79, 80, 161, 640, 720, 1601, 1700])
def test_samples_are_truncated_to_whole_vad_frames(n_samples):
    utterance = detect_voice_activity(generate_sentence()[:n_samples])
    expected_length = n_samples // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES
    assert len(utterance.samples) == len(utterance.is_speech) * VAD_FRAME_SAMPLES == expected_length
    assert utterance.samples.dtype == np.float32


def test_real_speech_is_detected_at_5_db_snr(shared):
    for clips in load_utterances("calls/enrol").values():
        clean = clips[0]
        noisy = detect_voice_activity(clean.samples + generate_noise(len(clean.samples) / RATE_HZ) * 10 ** (-5 / 20))
        assert noisy.seconds > 0.15 * clean.seconds
        assert (noisy.is_speech & ~clean.is_speech).mean() < 0.05


@pytest.mark.parametrize(
    "subset",
    [
        pytest.param("calls/mobile", marks=pytest.mark.xfail(reason="a reverberant word is missed", strict=True)),
        "passphrase/mobile",
    ],
)
def test_speech_is_detected_in_every_mobile_call(shared, subset):
    assert min(call.seconds for calls in load_utterances(subset).values() for call in calls) > 0.5


def test_speech_is_missed_in_only_one_mobile_call(shared):
    assert sum(call.seconds <= 0.5 for calls in load_utterances("calls/mobile").values() for call in calls) == 1
