import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark_core.decision.sequential import (
    ATTEMPT_ALPHA_FRACTIONS,
    DECISION_SCHEDULE,
    AlphaBudget,
    InterimTest,
    TextDependentSchedule,
    TextIndependentSchedule,
)
from earmark_core.decision.speech_buffer import MAX_SAMPLES, SpeechBuffer
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad import detect_voice_activity
from earmark_core.features.windows import get_windows
from tests.harness.interim_tests import collect_interim_tests


@pytest.fixture(scope="module")
def speech_samples():
    paths = sorted(VOICES_DIRECTORY.glob("enrol/*/*.opus"))
    return np.concatenate([decode_audio(path.read_bytes()).get_utterance().samples for path in paths])


def make_noise(seconds):
    """Return white noise at -80 dBFS, which serves as a pause."""
    return np.random.default_rng(0).normal(0, 1e-4, int(seconds * RATE_HZ)).astype(np.float32)


@pytest.mark.parametrize("seconds", [1, 2.7, 6, 13, 40])
def test_alpha_fractions_sum_to_one_for_any_call_duration(speech_samples, seconds):
    tests = collect_interim_tests(TextIndependentSchedule(), speech_samples[: int(seconds * RATE_HZ)])
    assert sum(test.alpha_fraction for test in tests) == pytest.approx(1)
    assert [test.is_new_attempt for test in tests] == [True] + [False] * (len(tests) - 1)


def test_schedule_follows_net_speech_duration_despite_pauses(speech_samples):
    tests = collect_interim_tests(
        TextIndependentSchedule(),
        np.r_[make_noise(20), speech_samples[: 3 * RATE_HZ], make_noise(100), speech_samples[3 * RATE_HZ :]],
    )
    assert [test.speech.seconds for test in tests] == pytest.approx(
        [seconds + 0.2 for seconds, _ in DECISION_SCHEDULE], abs=0.3
    )
    assert len(tests[-1].speech.samples) < 30 * RATE_HZ


def test_noise_and_tones_trigger_no_interim_test():
    tone = np.sin(2 * np.pi * 425 * np.arange(5 * RATE_HZ) / RATE_HZ).astype(np.float32)
    assert collect_interim_tests(TextIndependentSchedule(), np.r_[make_noise(3), 0.1 * tone, 100 * make_noise(5)]) == []


def test_each_utterance_is_one_passphrase_attempt(speech_samples):
    phrase = detect_voice_activity(speech_samples).truncate_speech(1).samples
    tests = collect_interim_tests(TextDependentSchedule(), np.tile(np.r_[phrase, make_noise(2)], 5))
    assert [(test.alpha_fraction, test.is_new_attempt) for test in tests] == [
        (fraction, True) for fraction in ATTEMPT_ALPHA_FRACTIONS
    ]
    assert [test.speech.seconds for test in tests] == pytest.approx([1] * len(ATTEMPT_ALPHA_FRACTIONS), abs=0.2)


def test_single_attempt_is_retested_at_the_full_rate_when_the_call_ends(speech_samples):
    first_test, repeated_test = collect_interim_tests(
        TextDependentSchedule(), np.r_[detect_voice_activity(speech_samples).truncate_speech(1).samples, make_noise(2)]
    )
    assert repeated_test.speech is first_test.speech
    assert (repeated_test.alpha_fraction, repeated_test.is_new_attempt) == (pytest.approx(1), False)


def test_speech_buffer_keeps_sparse_words_in_bounded_memory(speech_samples):
    word = detect_voice_activity(speech_samples).truncate_speech(0.3).samples
    buffer = SpeechBuffer()
    for _ in range(70):
        buffer.add_samples(np.r_[word, make_noise(1.6)])
        assert buffer.poll_speech(1000) is None
    assert buffer.get_remaining_speech().seconds == pytest.approx(70 * 0.3, rel=0.2)
    assert len(buffer.drain_samples()) <= MAX_SAMPLES


def spend_schedule(budget, fractions, *, ended=False):
    budget.start_evaluation()
    tests = [InterimTest(None, fraction, False, True, False) for fraction in fractions]
    return sum(budget.spend_fraction(test, ended=ended and test is tests[-1]).alpha_fraction for test in tests)


def test_all_claims_of_one_voice_spend_at_most_the_calls_rate(rng):
    fractions = [fraction for _, fraction in DECISION_SCHEDULE]
    assert spend_schedule(AlphaBudget(), fractions, ended=True) == pytest.approx(1)
    for _ in range(20):
        budget = AlphaBudget()
        spent_fractions = [spend_schedule(budget, fractions[: rng.integers(6)]) for _ in range(10)]
        spent_fractions.append(spend_schedule(budget, fractions, ended=True))
        assert spent_fractions[-1] > 0
        assert sum(spent_fractions) == pytest.approx(1)


def test_earlier_tests_are_converted_to_fractions_of_the_calls_rate(speech_samples):
    budget = AlphaBudget()
    budget.start_evaluation()
    schedule_tests = collect_interim_tests(TextIndependentSchedule(), speech_samples[: 30 * RATE_HZ])
    *tests, last_test = (budget.spend_fraction(test, ended=False) for test in schedule_tests)
    assert last_test.earlier_steps == tuple((test.speech.seconds, test.alpha_fraction) for test in tests)
    assert len(tests) == len(DECISION_SCHEDULE) - 1


@pytest.mark.parametrize("seconds", [7, 11, 30])
def test_later_tests_reuse_the_windows_of_earlier_ones(speech_samples, seconds):
    tests = collect_interim_tests(TextIndependentSchedule(), speech_samples[: seconds * RATE_HZ])
    for test in tests:
        assert sum(window.seconds for window in get_windows(test.speech)) == pytest.approx(test.speech.seconds)
    windows = {window for test in tests[2:] for window in get_windows(test.speech)}
    assert all(2.2 < window.seconds < 4.6 for window in windows)
    assert sum(window.seconds for window in windows) < tests[-1].speech.seconds + 4.6  # at most one is replaced


@pytest.mark.parametrize("needs_decision", [False, True])
def test_overload_postpones_tests_and_keeps_the_whole_rate(speech_samples, needs_decision):
    schedule = TextIndependentSchedule()
    schedule.set_overloaded(is_overloaded=True, needs_decision=needs_decision)
    tests = collect_interim_tests(schedule, speech_samples[: 40 * RATE_HZ])
    assert sum(test.alpha_fraction for test in tests) == pytest.approx(1)
    assert len(tests) in (range(2, len(DECISION_SCHEDULE)) if needs_decision else [1])
    embedded_windows = {window for test in tests for window in get_windows(test.speech)}
    assert sum(window.seconds for window in embedded_windows) == pytest.approx(tests[-1].speech.seconds)
