"""The latest speech of a live call, in windows, so that a later claim or enrollment can use it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from earmark_core.arrays import Floats
from earmark_core.decision.speaker_change import WindowStatistics, find_second_speaker
from earmark_core.decision.speech_buffer import UTTERANCE_STEP_SECONDS, SpeechBuffer
from earmark_core.features.utterance import RATE_HZ, Utterance
from earmark_core.features.windows import WINDOW_SECONDS

MAX_SPEECH_SECONDS = 33.0
MAX_SAMPLES = 75 * RATE_HZ
MIN_COMPARED_SECONDS = WINDOW_SECONDS / 2  # the embedding of a shorter window does not show a change of speaker


@dataclass(frozen=True, eq=False)
class _Window:
    index: int  # in the whole call
    samples: Floats  # at their original level, unlike those of `speech`
    speech: Utterance


class SpeechHistory:
    """Splits a call into consecutive windows of `WINDOW_SECONDS` of net speech, and keeps the latest ones.

    Attributes
    ----------
    n_windows : int
        Number of windows in the whole call, which is the index of the next one.
    """

    def __init__(self) -> None:
        self._buffer = SpeechBuffer()
        self._windows: deque[_Window] = deque()
        self.n_windows = 0

    def add_samples(self, samples: Floats) -> None:
        """Buffer `samples`, of shape (n_samples,) at `RATE_HZ`."""
        self._buffer.add_samples(samples)

    def set_overloaded(self, *, is_overloaded: bool) -> None:
        """Poll less often under overload, so that windows are slightly longer."""
        self._buffer.is_overloaded = is_overloaded

    @property
    def is_due(self) -> bool:
        """Whether enough audio has arrived to call `poll_window`."""
        return self._buffer.may_contain_speech(WINDOW_SECONDS)

    def poll_window(self, *, ended: bool) -> Utterance | None:
        """Return the buffered audio as the next window if it has `WINDOW_SECONDS` of net speech; otherwise None.

        Parameters
        ----------
        ended : bool
            Whether the call has ended. If so, half of that duration suffices.
        """
        if window := self._buffer.poll_speech(MIN_COMPARED_SECONDS if ended else WINDOW_SECONDS):
            self._add_window(window)
        return window

    def flush_window(self) -> None:
        """End the current window early, if it has any speech."""
        if window := self._buffer.get_remaining_speech():
            self._add_window(window)

    def discard_windows(self, n_kept_windows: int = 0) -> None:
        """Discard all but the latest `n_kept_windows` windows."""
        while len(self._windows) > n_kept_windows:
            self._windows.popleft()

    def discard_previous_voice(self, measure_window: Callable[[Utterance], WindowStatistics]) -> bool:
        """Discard the windows before the latest change of speaker, and return whether there was a change."""
        windows = [window for window in self._windows if window.speech.seconds >= MIN_COMPARED_SECONDS]
        if len(windows) < 2:
            return False
        if (is_second := find_second_speaker([measure_window(window.speech) for window in windows])) is None:
            return False
        start = int(np.flatnonzero(is_second != is_second[-1])[-1]) + 1
        start += len(windows) - start > 2  # the first window may begin with the previous voice
        self.discard_windows(self.n_windows - windows[start].index)
        return True

    def get_samples(self, speech_seconds: float = MAX_SPEECH_SECONDS, start_index: int = 0) -> Floats:
        """Return the audio of the latest windows, of shape (n_samples,), at its original level.

        Parameters
        ----------
        speech_seconds : float
            Earlier windows are added until this net speech duration is reached.
        start_index : int
            The index of the earliest window to include.
        """
        chunks: list[Floats] = []
        for window in reversed(self._windows):
            if speech_seconds <= 0 or window.index < start_index:
                break
            chunks.insert(0, window.samples)
            speech_seconds -= window.speech.seconds
        return np.concatenate([np.empty(0, np.float32), *chunks])

    def _add_window(self, speech: Utterance) -> None:
        windows = self._windows
        windows.append(_Window(self.n_windows, self._buffer.drain_samples(), speech))
        self.n_windows += 1
        while len(windows) > 1 and (
            sum(window.speech.seconds for window in windows) > MAX_SPEECH_SECONDS
            or sum(len(window.samples) for window in windows) > MAX_SAMPLES
        ):
            windows.popleft()


def split_utterances(samples: Floats) -> tuple[list[Floats], Floats]:
    """Split `samples` at the pauses that end a passphrase.

    Returns
    -------
    utterances : list of ndarray of shape (n_samples,)
        The complete utterances, each with its pause.
    remainder : ndarray of shape (n_samples,)
        The start of an utterance that no pause has ended yet. Empty if it has no speech.
    """
    buffer, utterances = SpeechBuffer(), []
    step = round(UTTERANCE_STEP_SECONDS * RATE_HZ)
    for start in range(0, len(samples), step):
        buffer.add_samples(samples[start : start + step])
        if buffer.poll_utterance():
            utterances.append(buffer.drain_samples())
    return utterances, buffer.drain_samples() if buffer.speech_seconds else samples[:0]
