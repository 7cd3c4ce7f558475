"""Sequential decisions on a live call: interim test schedules with alpha spending, and the budget they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from earmark_core.arrays import Floats
from earmark_core.decision.alpha_spending import SpendingStep, compute_nominal_rate
from earmark_core.decision.recognizer import RecognitionResult, Recognizer
from earmark_core.decision.speech_buffer import SpeechBuffer
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import WINDOW_SECONDS, get_windows, reuse_windows

# Each interim test can accept an impostor, so the fractions of the false match rate (alpha) sum to 1.
DECISION_SCHEDULE = ((1.5, 0.1), (2.5, 0.2), (4.0, 0.15), (8.0, 0.2), (15.0, 0.35))  # (net speech seconds, fraction)
ATTEMPT_ALPHA_FRACTIONS = (0.6, 0.25, 0.15)  # one for each passphrase attempt
MIN_REJECT_SECONDS = 8.0
FIRST_EVALUATION_FRACTION = 0.8  # of the call's rate; the rest is reserved for a change of claim
LATER_EVALUATION_FRACTION = 0.5  # of the unspent rate


@dataclass(frozen=True)
class InterimTest:
    """One scheduled test of a live call.

    Attributes
    ----------
    speech : Utterance
        The audio to test.
    alpha_fraction : float
        The fraction of the call's false match rate that this test spends.
    can_reject : bool
        Whether a rejection may be final although more speech could be used.
    can_use_more_speech : bool
        Whether the schedule would have a later test if the call continued.
    is_new_attempt : bool
        False if this test extends or repeats an earlier one.
    earlier_steps : tuple of SpendingStep
        The earlier tests on the start of `speech`, with which this one is correlated.
    """

    speech: Utterance
    alpha_fraction: float
    can_reject: bool
    can_use_more_speech: bool
    is_new_attempt: bool
    earlier_steps: tuple[SpendingStep, ...] = ()

    def decide_identity(
        self, recognizer: Recognizer, false_match_rate: float, claimed_index: int | None = None
    ) -> RecognitionResult:
        """Run the test. `match` and `unknown` are final; `inconclusive` means that a later test may still match.

        Parameters
        ----------
        recognizer : Recognizer
        false_match_rate : float
            The rate of the whole call.
        claimed_index : int, optional
            The speaker to verify. By default all speakers are searched.
        """
        steps = [*self.earlier_steps, SpendingStep(self.speech.seconds, self.alpha_fraction)]
        nominal_rate = compute_nominal_rate(steps, false_match_rate, count_candidates(recognizer, claimed_index))
        result = recognizer.decide_identity(self.speech, nominal_rate, claimed_index)
        if result.reason == "more_speech" and not self.can_use_more_speech:
            return replace(result, decision="unknown", reason=None)
        if result.decision != "unknown" or not self.can_use_more_speech:
            return result
        if self.can_reject:
            # An early rejection must also hold at the full rate, not only at this test's fraction of it.
            full_rate_result = recognizer.decide_identity(self.speech, false_match_rate, claimed_index)
            if full_rate_result.decision == "unknown":
                return result
        return replace(result, decision="inconclusive", reason=result.reason or "more_speech")


def count_candidates(recognizer: Recognizer, claimed_index: int | None) -> int:
    """Return the number of speakers that a test searches."""
    if claimed_index is not None:
        return 1
    return recognizer.gallery_size or max(1, len(recognizer.subsystems[0].model.speakers))


class TextIndependentSchedule:
    """Tests all accumulated speech at each duration in `DECISION_SCHEDULE`. Each window is embedded once."""

    def __init__(self) -> None:
        self._min_interval_seconds = 0.0
        self._buffer = SpeechBuffer()
        self._pending_tests = list(DECISION_SCHEDULE)
        self._steps: list[SpendingStep] = []
        self._windows: Sequence[Utterance] = ()  # of the latest test

    def set_overloaded(self, *, is_overloaded: bool, needs_decision: bool) -> None:
        """Postpone tests under overload. A postponed test spends the fractions of all durations that it has passed.

        Parameters
        ----------
        is_overloaded : bool
            If so, each test waits for a whole new window, so that no speech is embedded twice.
        needs_decision : bool
            Whether a test can still make or withdraw a match. If not, overload leaves only the last test.
        """
        self._buffer.is_overloaded = is_overloaded
        self._min_interval_seconds = (WINDOW_SECONDS if needs_decision else math.inf) if is_overloaded else 0

    def add_samples(self, samples: Floats) -> None:
        """Buffer `samples`, of shape (n_samples,) at `RATE_HZ`, unless the schedule is complete."""
        if self._pending_tests:
            self._buffer.add_samples(samples)

    @property
    def is_due(self) -> bool:
        """Whether enough audio has arrived to call `poll_interim_test`."""
        return bool(self._pending_tests) and self._buffer.may_contain_speech(self._get_next_test_seconds())

    def poll_interim_test(self, *, ended: bool) -> InterimTest | None:
        """Return the next interim test, or None if none is due.

        Parameters
        ----------
        ended : bool
            Whether the call has ended. If so, the test receives all of the unspent rate.
        """
        if not self._pending_tests:
            return None
        min_seconds = self._get_next_test_seconds()
        utterance = self._buffer.get_remaining_speech() if ended else self._buffer.poll_speech(min_seconds)
        if not utterance:
            return None
        utterance = reuse_windows(utterance, self._windows)
        due_fractions = [fraction for seconds, fraction in self._pending_tests if ended or seconds <= utterance.seconds]
        del self._pending_tests[: len(due_fractions)]
        self._windows = get_windows(utterance) if self._pending_tests and utterance.seconds >= WINDOW_SECONDS else ()
        if not self._pending_tests:
            self._buffer.drain_samples()
        self._steps.append(SpendingStep(utterance.seconds, sum(due_fractions)))
        return InterimTest(
            utterance,
            sum(due_fractions),
            can_reject=ended or utterance.seconds >= MIN_REJECT_SECONDS,
            can_use_more_speech=utterance.seconds < DECISION_SCHEDULE[-1][0],
            is_new_attempt=len(self._steps) == 1,
            earlier_steps=tuple(self._steps[:-1]),
        )

    def _get_next_test_seconds(self) -> float:
        earliest_seconds = (self._steps[-1].seconds if self._steps else 0) + self._min_interval_seconds
        return min(max(self._pending_tests[0][0], earliest_seconds), DECISION_SCHEDULE[-1][0])


class TextDependentSchedule:
    """Tests each pause-delimited utterance separately, as one passphrase attempt."""

    def __init__(self) -> None:
        self._buffer = SpeechBuffer()
        self._alpha_fractions = list(ATTEMPT_ALPHA_FRACTIONS)
        self._latest_test: InterimTest | None = None

    def add_samples(self, samples: Floats) -> None:
        """Buffer `samples`, of shape (n_samples,) at `RATE_HZ`, unless no attempt remains."""
        if self._alpha_fractions:
            self._buffer.add_samples(samples)

    @property
    def is_due(self) -> bool:
        """Whether enough audio has arrived to call `poll_interim_test`."""
        return bool(self._alpha_fractions) and self._buffer.may_contain_utterance()

    def poll_interim_test(self, *, ended: bool) -> InterimTest | None:
        """Return the next interim test, or None if none is due.

        Parameters
        ----------
        ended : bool
            Whether the call has ended. If so, the test receives all of the unspent rate.
        """
        if not self._alpha_fractions:
            return None
        utterance = self._buffer.get_remaining_speech() if ended else self._buffer.poll_utterance()
        is_new_attempt = utterance is not None
        if utterance:
            self._buffer.drain_samples()
            alpha_fraction = self._alpha_fractions.pop(0)
        elif ended and self._latest_test:
            # Repeating a test at a higher rate subsumes it, so its fraction is spent only once.
            utterance = self._latest_test.speech
            alpha_fraction = self._latest_test.alpha_fraction
        else:
            return None
        can_use_more_speech = bool(self._alpha_fractions)
        if ended:
            alpha_fraction += sum(self._alpha_fractions)
            self._alpha_fractions.clear()
        self._latest_test = InterimTest(utterance, alpha_fraction, ended, can_use_more_speech, is_new_attempt)
        return self._latest_test


class AlphaBudget:
    """Divides a call's false match rate among its evaluations, each of which runs a schedule for one claim.

    The tests spend at most the whole rate, however often the claim or the voice changes.
    """

    def __init__(self) -> None:
        self._unspent_fraction = 1.0
        self._evaluation_fraction = self._reserved_fraction = 0.0

    def start_evaluation(self) -> None:
        """Allocate the fraction of the rate that the next schedule divides among its tests."""
        is_first = self._unspent_fraction == 1
        fraction = FIRST_EVALUATION_FRACTION if is_first else LATER_EVALUATION_FRACTION
        self._evaluation_fraction = fraction * self._unspent_fraction
        self._reserved_fraction = self._unspent_fraction - self._evaluation_fraction

    def spend_fraction(self, test: InterimTest, *, ended: bool) -> InterimTest:
        """Return `test` with its `alpha_fraction` converted from the schedule's rate to the call's.

        Parameters
        ----------
        test : InterimTest
        ended : bool
            Whether the call has ended. If so, no evaluation can follow, and the test also receives the reserve.
        """
        alpha_fraction = self._evaluation_fraction * test.alpha_fraction + (self._reserved_fraction if ended else 0)
        self._unspent_fraction -= alpha_fraction
        earlier_steps = tuple(
            SpendingStep(seconds, self._evaluation_fraction * fraction) for seconds, fraction in test.earlier_steps
        )
        return replace(test, alpha_fraction=alpha_fraction, earlier_steps=earlier_steps)
