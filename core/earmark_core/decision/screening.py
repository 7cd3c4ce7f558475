"""Alpha spending for a watchlist over a whole call: the fractions of one call's tests sum to at most 1."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from earmark_core.decision.joined_windows import join_windows
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import get_windows

UPLOAD_SCAN_FRACTION = 0.2
LIVE_SCHEDULE_FRACTION = 0.7  # multiplies the fractions of a live call's interim tests
LIVE_SCAN_FRACTION = 0.15
LIVE_CHANGE_FRACTIONS = (0.05, 0.05, 0.05)  # added to the tests that follow a change of speaker
LIVE_SCAN_WINDOWS = 3
MAX_LIVE_TESTS = 10_000  # more than the windows of the longest call


@dataclass(frozen=True)
class ScreeningTest:
    """One identification against a watchlist.

    Attributes
    ----------
    speech : Utterance
    alpha_fraction : float
        The fraction of the watchlist's false match rate that this test spends.
    is_scan : bool
        Whether this is one of many tests of short segments. Only a match is informative, not a near miss.
    """

    speech: Utterance
    alpha_fraction: float
    is_scan: bool = False


def plan_upload_screening(utterance: Utterance, voices: Sequence[Utterance]) -> list[ScreeningTest]:
    """Plan one test for each voice, and a scan of all adjacent pairs of windows for a voice that was not separated.

    Parameters
    ----------
    utterance : Utterance
    voices : sequence of Utterance
        The speech of each speaker in `utterance`; empty if it was not separated.
    """
    voices, windows = voices or [utterance], get_windows(utterance)
    segments = [join_windows(pair) for pair in pairwise(windows)] if len(windows) > 2 else []
    voice_fraction = (1 - UPLOAD_SCAN_FRACTION if segments else 1) / len(voices)
    return [
        *(ScreeningTest(voice, voice_fraction) for voice in voices),
        *(ScreeningTest(segment, UPLOAD_SCAN_FRACTION / len(segments), is_scan=True) for segment in segments),
    ]


class LiveScreening:
    """Plans a test of the latest `LIVE_SCAN_WINDOWS` windows, for each window that follows a live call's decision."""

    def __init__(self) -> None:
        self._windows: deque[Utterance] = deque(maxlen=LIVE_SCAN_WINDOWS)
        self._n_tests = 0
        self._change_fractions: list[float] = []

    def plan_test(self, window: Utterance, n_new_speaker_windows: int = 0) -> ScreeningTest:
        """Return the test that ends with `window`. The k-th test has a fraction proportional to 1 / k.

        Parameters
        ----------
        window : Utterance
        n_new_speaker_windows : int
            Nonzero at most once in a call, at a change of speaker: how many of the latest windows follow the change.
        """
        self._windows.append(window)
        self._n_tests += 1
        if n_new_speaker_windows:
            self._windows = deque(list(self._windows)[-n_new_speaker_windows:], LIVE_SCAN_WINDOWS)
            self._change_fractions = list(LIVE_CHANGE_FRACTIONS)
        alpha_fraction = LIVE_SCAN_FRACTION / (self._n_tests * (1 + math.log(MAX_LIVE_TESTS)))
        if self._change_fractions:
            alpha_fraction += self._change_fractions.pop(0)
        return ScreeningTest(join_windows(list(self._windows)), alpha_fraction, is_scan=True)
