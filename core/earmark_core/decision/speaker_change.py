"""Detection of a second speaker among the windows of a call, for both uploads and live calls.

A partition of the windows is evidence of two speakers if the parts' embeddings differ by more than their variance
explains, and if only one part resembles the enrolled speaker. A change of handset meets only the first condition, and
a poor enrollment only makes both parts score low.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy import special

from earmark_core.arrays import Bools, Floats, Frames
from earmark_core.decision.recognizer import Recognizer
from earmark_core.features.utterance import FeatureExtractor, Utterance
from earmark_core.features.windows import WINDOW_SECONDS, get_windows
from earmark_core.network.first_pass import VoiceTracker, get_first_pass_encoder

PRIOR_VARIANCE = 0.25  # of a window's embedding; it has the weight of one window
MIN_VARIANCE = 0.15  # looped or synthetic speech has almost no variance
MAX_LLR = 15.0
MAX_GAP_LLR = 3.0  # a part's mean log-likelihood ratio is clipped to this magnitude in the gap between the parts
LLR_GAP_WEIGHT = 0.3
LLR_SUPPORT_WEIGHT = 0.6  # of the lower of the two means, if it is positive
BASE_THRESHOLD = 1.6
RUN_LENGTHS = (1, 2, 3, 4, 6, 9, 14)  # in windows
LIVE_HISTORY_WINDOWS = 20
MIN_LIVE_CHANGE_WINDOWS = 2  # a single window is tested once the next shows whether its voice continues
MAX_CUSUM_INCREMENT = 2.5  # in log odds
BASE_CUSUM_THRESHOLD = 3.0
MIN_CONFIRMING_LLR = 2.5  # a window with two voices often exceeds 1
MAX_SKIPPED_WINDOWS = 7  # consecutive; bounds the delay for a voice that the first pass confuses with the speaker's
MAX_OVERLOAD_SKIPPED_WINDOWS = 15


@dataclass(frozen=True)
class WindowStatistics:
    """What the test uses of one window.

    Attributes
    ----------
    embedding : ndarray of shape (n_features,)
        Of unit L2 norm.
    seconds : float
        Net speech duration.
    llr : float
        Log-likelihood ratio of the enrolled speaker against an impostor; 0 if there is no such speaker.
    """

    embedding: Floats
    seconds: float
    llr: float


def measure_window(window: Utterance, recognizer: Recognizer, speaker_index: int | None) -> WindowStatistics:
    """Embed and score one window. The embedding is cached in `window`.

    Parameters
    ----------
    window : Utterance
    recognizer : Recognizer
        An embedding network alone.
    speaker_index : int, optional
        The enrolled speaker whom the call may match.
    """
    llr = 0.0
    if speaker_index is not None:
        # The prior odds of a claim are even, so the logit of its posterior is the log-likelihood ratio.
        posterior = recognizer.run_interim_test(window, 0.5, speaker_index).probabilities[0]
        llr = float(np.clip(special.logit(posterior), -MAX_LLR, MAX_LLR))
    return WindowStatistics(window.get_features(get_embedder(recognizer))[0], window.seconds, llr)


def get_embedder(recognizer: Recognizer) -> FeatureExtractor:
    """Return the extractor of `recognizer`, which is an embedding network alone."""
    return recognizer.subsystems[0].config.extractor


def compute_change_margins(windows: list[WindowStatistics], partitions: Bools, n_call_windows: int) -> Floats:
    """Compute by how much each partition's evidence of two speakers exceeds its threshold.

    Parameters
    ----------
    windows : list of WindowStatistics
    partitions : ndarray of shape (n_partitions, n_windows)
        Each row is True for the windows of one part. Neither part is empty.
    n_call_windows : int
        Number of windows in the whole call. The threshold rises with it as the maximum of that many chance
        deviations does, so that a long call has no more false alarms than a short one.

    Returns
    -------
    margins : ndarray of shape (n_partitions,)
        In units of the variance of a window's embedding. A positive value indicates two speakers.
    """
    embeddings = _stack_embeddings(windows)
    parts = np.stack([partitions, ~partitions])
    weights = parts * np.array([window.seconds / WINDOW_SECONDS for window in windows])
    counts, sizes = parts.sum(axis=2), weights.sum(axis=2)
    means = weights @ embeddings / sizes[..., None]
    scatters = sizes * (1 - np.sum(means**2, axis=2))  # because embeddings have unit norm
    variance = np.maximum((scatters.sum(axis=0) + PRIOR_VARIANCE) / (len(windows) - 1), MIN_VARIANCE)
    # Each part has its own variance, so that a run of unrelated noises is not a speaker.
    squared_errors = (scatters + variance) / counts / sizes
    fisher_ratios = (np.sum((means[0] - means[1]) ** 2, axis=1) - squared_errors.sum(axis=0)) / variance
    low_llrs, high_llrs = np.sort(weights @ [window.llr for window in windows] / sizes, axis=0)
    llr_gaps = high_llrs.clip(-MAX_GAP_LLR, MAX_GAP_LLR) - low_llrs.clip(-MAX_GAP_LLR, MAX_GAP_LLR)
    evidence = fisher_ratios + LLR_GAP_WEIGHT * llr_gaps - LLR_SUPPORT_WEIGHT * low_llrs.clip(0)
    sampling_errors = np.sqrt(np.log(n_call_windows) * np.sum(1 / sizes**2, axis=0))
    return evidence - BASE_THRESHOLD - sampling_errors


def find_second_speaker(windows: list[WindowStatistics]) -> Bools | None:
    """Search a whole recording for a second speaker, in one run of windows or interleaved with the first.

    Parameters
    ----------
    windows : list of WindowStatistics
        At least two, in order.

    Returns
    -------
    is_second : ndarray of shape (n_windows,) or None
        True for the windows of one of the two speakers. None if there is only one speaker.
    """
    embeddings = _stack_embeddings(windows)
    partitions = _list_partitions(embeddings)
    margins = compute_change_margins(windows, partitions, len(windows))
    if margins.max() <= 0:
        return None
    is_second = partitions[margins.argmax()]
    # The best run need not contain all of the speaker's windows.
    distances = [np.linalg.norm(embeddings - embeddings[part].mean(axis=0), axis=1) for part in (is_second, ~is_second)]
    return distances[0] < distances[1] if 0 < np.sum(distances[0] < distances[1]) < len(windows) else is_second


def _stack_embeddings(windows: list[WindowStatistics]) -> Frames:
    return np.array([window.embedding for window in windows])


def _list_partitions(embeddings: Frames) -> Bools:
    """Return runs of `RUN_LENGTHS` at every offset, all prefixes, and all splits along the first principal axis."""
    n_windows = len(embeddings)
    indices = np.arange(n_windows)
    offsets = indices - indices[:, None]
    run_lengths = [length for length in RUN_LENGTHS if length < n_windows]
    runs = [((offsets >= 0) & (offsets < length))[1 : n_windows - length] for length in run_lengths]
    centered = embeddings - embeddings.mean(axis=0)
    ranks = np.linalg.eigh(centered @ centered.T)[1][:, -1].argsort().argsort()
    return np.concatenate([*runs, indices < indices[1:, None], ranks < indices[1:, None]])


class SpeakerChangeDetector:
    """Tests, after each window of a live call, whether the latest windows are of another speaker than the earlier ones.

    A call can match on too little speech to compare later windows with, so Page's cumulative sum (CUSUM) of the
    evidence against the enrolled speaker also detects a change. Its threshold is logarithmic in the number of windows.

    If the network has a first-pass encoder, it skips the windows in which that encoder finds the confirmed voice.

    Parameters
    ----------
    matched_speech : Utterance
        The speech that matched the speaker.
    is_text_dependent : bool
        Disables the CUSUM test, because a model of a passphrase is not calibrated for other words.
    """

    def __init__(self, matched_speech: Utterance, *, is_text_dependent: bool = False) -> None:
        self._is_text_dependent = is_text_dependent
        self._matched_windows = get_windows(matched_speech)
        self._embedder: FeatureExtractor | None = None
        self._matched_statistics: list[WindowStatistics] = []
        self._history: deque[WindowStatistics] = deque(maxlen=LIVE_HISTORY_WINDOWS)
        self._n_call_windows = len(self._matched_windows)
        self._tracker: VoiceTracker | None = None
        self._skipped_windows: list[Utterance] = []  # since the latest window in `_history`

    def add_window(
        self, window: Utterance, recognizer: Recognizer, speaker_index: int, *, is_overloaded: bool = False
    ) -> int:
        """Return the number of windows since a change of speaker, including `window`, or 0 if there was no change.

        Parameters
        ----------
        window : Utterance
        recognizer : Recognizer
            An embedding network alone.
        speaker_index : int
            The matched speaker.
        is_overloaded : bool
            If so, more consecutive windows may be skipped. The first pass still checks each.
        """
        if (embedder := get_embedder(recognizer)) != self._embedder:  # embeddings of two networks are not comparable
            self._embedder = embedder
            self._matched_statistics = [measure_window(w, recognizer, speaker_index) for w in self._matched_windows]
            self._history.clear()
            encoder = get_first_pass_encoder(embedder)
            self._tracker = VoiceTracker(encoder, self._matched_windows) if encoder else None
        self._n_call_windows += 1
        max_skipped_windows = MAX_OVERLOAD_SKIPPED_WINDOWS if is_overloaded else MAX_SKIPPED_WINDOWS
        if self._tracker and self._can_skip_window(max_skipped_windows) and self._tracker.is_same_voice(window):
            self._tracker.add_window(window, is_confirmed=False)
            self._skipped_windows.append(window)
            return 0
        statistics = measure_window(window, recognizer, speaker_index)
        if statistics.llr < MIN_CONFIRMING_LLR:  # a change may have begun in the previous window
            self._history.extend(measure_window(w, recognizer, speaker_index) for w in self._skipped_windows[-1:])
        elif self._tracker:
            self._tracker.add_window(window, is_confirmed=True)
        self._skipped_windows.clear()
        self._history.append(statistics)
        return self._count_windows_since_change()

    def _can_skip_window(self, max_skipped_windows: int) -> bool:
        is_confirmed = not self._history or self._history[-1].llr >= MIN_CONFIRMING_LLR
        return is_confirmed and len(self._skipped_windows) < max_skipped_windows

    def _count_windows_since_change(self) -> int:
        run_lengths = np.arange(MIN_LIVE_CHANGE_WINDOWS, len(self._history) + 1)
        if not len(run_lengths):
            return 0
        windows = [*self._matched_statistics, *self._history]
        partitions = np.arange(len(windows))[::-1] < run_lengths[:, None]
        margins = compute_change_margins(windows, partitions, self._n_call_windows)
        if margins.max() <= 0 and not self._is_text_dependent:
            cusums = partitions @ np.minimum([-statistics.llr for statistics in windows], MAX_CUSUM_INCREMENT)
            margins = cusums - BASE_CUSUM_THRESHOLD - np.log(self._n_call_windows)
        if margins.max() > 0:
            return int(run_lengths[margins.argmax()])
        return 2 if self._has_interjection(windows) else 0

    def _has_interjection(self, windows: list[WindowStatistics]) -> bool:
        """Return whether the last window but one, alone, is another speaker's."""
        if self._is_text_dependent or windows[-2].llr >= 0:
            return False
        partition = np.arange(len(windows)) == len(windows) - 2
        return bool(compute_change_margins(windows, partition[None], self._n_call_windows)[0] > 0)
