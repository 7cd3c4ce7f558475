import numpy as np
import pytest

from earmark_core.arrays import l2_normalize
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.screening import LIVE_SCHEDULE_FRACTION, LiveScreening, plan_upload_screening
from earmark_core.decision.speaker_change import WindowStatistics, find_second_speaker
from earmark_core.features.utterance import RATE_HZ, VAD_FRAMES_PER_SECOND, Utterance

N_FEATURES = 24  # few, so that chance deviations are as large as those of real embeddings


def draw_direction(rng):
    return l2_normalize(rng.normal(size=N_FEATURES))


def draw_windows(rng, direction, count, mean_llr):
    return [
        WindowStatistics(l2_normalize(direction + 0.6 * draw_direction(rng)), 3.0, rng.normal(mean_llr, 2))
        for _ in range(count)
    ]


def make_utterance(seconds):
    return Utterance(np.zeros(seconds * RATE_HZ, np.float32), np.ones(seconds * VAD_FRAMES_PER_SECOND, bool), 30.0)


@pytest.mark.parametrize("n_windows", [2, 5, 20, 200])
def test_a_weakly_matching_speaker_is_not_split_at_any_duration(rng, n_windows):
    calls = [draw_windows(rng, draw_direction(rng), n_windows, 1) for _ in range(20)]
    assert all(find_second_speaker(windows) is None for windows in calls)


@pytest.mark.parametrize("start", [0, 1, 97, 198])
def test_two_windows_of_an_impostor_are_found_anywhere_in_ten_minutes(rng, start):
    windows = draw_windows(rng, draw_direction(rng), 198, 6)
    windows[start:start] = draw_windows(rng, draw_direction(rng), 2, -6)
    is_second = find_second_speaker(windows)
    assert np.flatnonzero(is_second == is_second[start]).tolist() == [start, start + 1]


def test_a_channel_change_is_not_a_speaker_change(rng):
    direction = draw_direction(rng)
    windows = draw_windows(rng, direction, 10, 8)
    shifted_direction = l2_normalize(direction + 1.5 * draw_direction(rng))
    assert find_second_speaker(windows + draw_windows(rng, shifted_direction, 10, 8)) is None
    assert find_second_speaker(windows + draw_windows(rng, shifted_direction, 10, -4)) is not None


def test_joined_windows_reuse_the_features_of_each_window():
    extracted_seconds = []

    def extract_features(utterance):
        extracted_seconds.append(utterance.seconds)
        return np.ones((1, 2))

    windows = make_utterance(9).split_evenly(3)
    for selection in (windows, windows[1:]):
        assert join_windows(selection).get_features(extract_features).shape == (len(selection), 2)
    assert extracted_seconds == [3, 3, 3]


@pytest.mark.parametrize("seconds", [1, 6, 9, 120])
@pytest.mark.parametrize("n_voices", [0, 2])
def test_upload_screening_spends_the_whole_rate(seconds, n_voices):
    tests = plan_upload_screening(make_utterance(seconds), [make_utterance(3)] * n_voices)
    assert sum(test.alpha_fraction for test in tests) == pytest.approx(1)


def test_live_screening_stays_within_the_rate_for_four_hours():
    screening, window = LiveScreening(), make_utterance(1)
    fractions = [screening.plan_test(window, 2 * (index == 7)).alpha_fraction for index in range(4800)]
    assert 0.9 < LIVE_SCHEDULE_FRACTION + sum(fractions) <= 1
