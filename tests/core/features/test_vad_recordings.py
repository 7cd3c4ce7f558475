"""The detector on recorded music, noise and speech. None of the recordings is in its training set."""

import tracemalloc

import numpy as np
import pytest
from scipy.io import wavfile

from earmark.audio.decode import decode_audio
from earmark_core.decision.sequential import TextDependentSchedule, TextIndependentSchedule
from earmark_core.features.augmentation import change_speed, simulate_landline
from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, RATE_HZ, VAD_FRAME_SAMPLES, VAD_FRAMES_PER_SECOND
from earmark_core.features.vad import BLOCK_SAMPLES, detect_voice_activity
from tests.harness.corpus import load_utterances
from tests.harness.interim_tests import collect_interim_tests

HOLD_SECONDS = 12
CHUNK_SAMPLES = RATE_HZ // 10


@pytest.fixture(scope="module")
def hold_tracks(hold_music_paths):
    return [wavfile.read(path)[1].astype(np.float32) / 32768 for path in hold_music_paths]


@pytest.fixture(scope="module")
def hold_excerpts(hold_tracks):
    """Excerpts of `HOLD_SECONDS`, four from each track."""
    return [
        track[start * RATE_HZ : (start + HOLD_SECONDS) * RATE_HZ] for track in hold_tracks for start in (0, 20, 40, 60)
    ]


@pytest.fixture(scope="module")
def callers(shared):
    """One utterance of each of 20 speakers."""
    return [clips[0] for clips in load_utterances("calls/enrol").values()][:20]


def read_samples(path):
    return decode_audio(path.read_bytes()).to_telephone_rate()


def test_at_most_2_percent_of_each_hold_track_is_speech(hold_tracks):
    for track in hold_tracks:
        assert detect_voice_activity(track).is_speech.mean() <= 0.02
        assert detect_voice_activity(simulate_gsm(simulate_landline(track[: 60 * RATE_HZ]))).is_speech.mean() <= 0.02


def test_hold_music_alone_has_insufficient_speech(hold_excerpts):
    assert max(detect_voice_activity(excerpt).seconds for excerpt in hold_excerpts) < MIN_SPEECH_SECONDS


@pytest.mark.parametrize("schedule_class", [TextIndependentSchedule, TextDependentSchedule])
def test_streamed_hold_music_triggers_no_interim_test(hold_tracks, schedule_class):
    for track in hold_tracks:
        assert collect_interim_tests(schedule_class(), track[: 70 * RATE_HZ], CHUNK_SAMPLES) == []


@pytest.mark.parametrize("name", ["music", "breath", "chainsaw", "clock"])
def test_non_speech_recording_has_insufficient_speech(shared, name):
    assert detect_voice_activity(read_samples(shared / f"hard-cases/{name}-only.wav")).seconds < MIN_SPEECH_SECONDS


def test_at_most_2_percent_of_held_out_noise_is_speech(shared):
    paths = [path for path in (shared / "speech/noise").iterdir() if "-5-" in path.name or "-37806-" in path.name]
    assert np.concatenate([detect_voice_activity(read_samples(path)).is_speech for path in paths]).mean() <= 0.02


def test_preceding_hold_music_does_not_affect_labels_snr_or_level(hold_excerpts, callers):
    n_music_frames = HOLD_SECONDS * VAD_FRAMES_PER_SECOND
    for music, caller in zip(hold_excerpts, callers, strict=True):
        mixed = detect_voice_activity(np.r_[music, caller.samples])
        assert mixed.is_speech[:n_music_frames].sum() <= 10
        assert (mixed.is_speech[n_music_frames:] == caller.is_speech).mean() > 0.93
        assert mixed.snr_db == pytest.approx(caller.snr_db, abs=2)
        assert mixed.samples[len(music) :].std() == pytest.approx(caller.samples.std(), rel=0.1)


def test_preceding_hold_music_does_not_affect_streamed_speech(hold_excerpts, callers):
    for music, caller in zip(hold_excerpts, callers, strict=True):
        speech = collect_interim_tests(TextIndependentSchedule(), np.r_[music, caller.samples], CHUNK_SAMPLES)[
            -1
        ].speech
        assert speech.seconds == pytest.approx(caller.seconds, abs=0.25)
        assert speech.is_speech[: -len(caller.is_speech)].sum() <= 10


def test_speech_over_music_is_detected(hold_excerpts, callers):
    recalls = []
    for music, caller in zip(hold_excerpts, callers, strict=True):
        background = music[-len(caller.samples) :]
        mixed = detect_voice_activity(caller.samples + background * (0.18 * caller.samples.std() / background.std()))
        recalls.append(mixed.is_speech[caller.is_speech].mean())
    assert min(recalls) > 0.6
    assert np.mean(recalls) > 0.8


@pytest.mark.parametrize("speed", [0.8, 1.25])
def test_speed_perturbed_speech_is_detected(callers, speed):
    ratios = [
        detect_voice_activity(change_speed(clip.samples, speed)).seconds * speed / clip.seconds for clip in callers
    ]
    assert min(ratios) > 0.85
    assert np.mean(ratios) > 0.97


def test_loud_frames_of_real_calls_are_speech(shared):
    recalls = []
    for calls in load_utterances("bank/enrol").values():
        for call in calls:
            power = call.samples.reshape(-1, VAD_FRAME_SAMPLES).var(axis=1)
            recalls.append(call.is_speech[power > np.quantile(power, 0.7)].mean())
    assert min(recalls) > 0.9
    assert np.mean(recalls) > 0.98


def test_local_peak_keeps_a_speaker_who_is_35_db_quieter(callers):
    loud, quiet = callers[:2]
    samples = np.r_[loud.samples, quiet.samples * 10 ** (-35 / 20)]
    assert detect_voice_activity(samples).is_speech[len(loud.is_speech) :].mean() < 0.1
    is_speech = detect_voice_activity(samples, use_local_peak=True).is_speech
    assert is_speech[len(loud.is_speech) :][quiet.is_speech].mean() > 0.8


def test_long_recording_is_processed_in_blocks_without_boundary_effects(callers):
    period = np.concatenate([caller.samples for caller in callers[:2]])[: 7 * RATE_HZ]
    samples = np.tile(period, 10 * BLOCK_SAMPLES // len(period))
    tracemalloc.start()
    try:
        is_speech = detect_voice_activity(samples).is_speech
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.3 * samples.nbytes + 10e6
    interior_periods = is_speech.reshape(-1, 7 * VAD_FRAMES_PER_SECOND)[1:-1]
    assert (interior_periods == interior_periods[0]).all()
