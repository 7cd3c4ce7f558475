"""Detection of a wrongly declared sample rate, from the speed of the speech."""

from functools import cache
from pathlib import Path

import numpy as np
import soxr
from safetensors.numpy import load_file

from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Bools, Floats
from earmark_core.features.playback_speed import FAST, SLOW, SpeedClassifier, compute_speed_features
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, RATE_HZ, VAD_FRAMES_PER_SECOND, Utterance
from earmark_core.features.vad import detect_voice_activity

WEIGHTS_PATH = Path(__file__).with_name("speed_classifier.safetensors")  # from scripts/train_speed_classifier.py
SUSPECT_LOG_ODDS, REJECT_LOG_ODDS = 2.0, 5.0
FULL_EVIDENCE_SECONDS = 1.5  # the log odds of less speech are reduced
ERROR_FACTORS = (2, 3, 6)  # the ratios of 8, 16 and 48 kHz
MAX_EXCERPT_SAMPLES = 10 * RATE_HZ
MIN_CORRECTED_SPEECH_FRACTION = 0.3
STREAM_STEP_SAMPLES, STREAM_WINDOW_SAMPLES = RATE_HZ, 4 * RATE_HZ
MAX_STREAM_VALIDATIONS = 15


@cache
def _load_classifier() -> SpeedClassifier:
    return SpeedClassifier(**load_file(WEIGHTS_PATH))


def _classify_speed(samples: Floats, is_candidate: Bools) -> tuple[bool, float]:
    """Return whether a wrong speed would be too fast, and its log odds against the natural speed."""
    if (seconds := np.count_nonzero(is_candidate) / VAD_FRAMES_PER_SECOND) < MIN_SPEECH_SECONDS:
        return False, -np.inf
    slow, fast = _load_classifier().compute_log_odds(compute_speed_features(samples, is_candidate))[[SLOW, FAST]]
    return bool(fast > slow), float(max(slow, fast) * min(1, seconds / FULL_EVIDENCE_SECONDS) ** 0.5)


def is_sample_rate_suspect(utterance: Utterance) -> bool:
    return _classify_speed(utterance.samples, utterance.is_speech)[1] > SUSPECT_LOG_ODDS


def validate_sample_rate(utterance: Utterance, declared_rate_hz: int, remedy: str | None = None) -> None:
    """Raise `misdeclared_audio` if `utterance` is speech at the wrong speed.

    Voice activity detection may reject such speech. It then counts only if it is detected at the corrected speed.
    """
    has_speech = utterance.seconds >= MIN_SPEECH_SECONDS
    is_candidate = utterance.is_speech if has_speech else np.ones_like(utterance.is_speech)
    is_fast, log_odds = _classify_speed(utterance.samples, is_candidate)
    if not log_odds > REJECT_LOG_ODDS:
        return
    speeds = [factor if is_fast else 1 / factor for factor in ERROR_FACTORS]
    speed = speeds[0] if has_speech else next((speed for speed in speeds if _has_speech_at(utterance, speed)), None)
    if speed:
        remedy = remedy or "Set `sample_rate` to the true rate, or correct the file's header."
        raise ApiError(
            ErrorCode.MISDECLARED_AUDIO,
            f"The speech is far too {'fast and high' if is_fast else 'slow and low'} at the declared sample rate of "
            f"{declared_rate_hz} Hz. The true sample rate may be {round(declared_rate_hz / speed)} Hz. {remedy}",
        )


def _has_speech_at(utterance: Utterance, speed: float) -> bool:
    excerpt = utterance.samples[: round(MAX_EXCERPT_SAMPLES / speed)]
    corrected = detect_voice_activity(soxr.resample(excerpt, 1, speed))
    return (
        corrected.seconds >= MIN_SPEECH_SECONDS and float(corrected.is_speech.mean()) >= MIN_CORRECTED_SPEECH_FRACTION
    )


class StreamRateValidator:
    """Validates the sample rate of a stream once a second, until enough speech has the natural speed."""

    def __init__(self, declared_rate_hz: int, remedy: str | None = None) -> None:
        self._declared_rate_hz, self._remedy = declared_rate_hz, remedy
        self._window: Floats = np.empty(0, np.float32)
        self._n_new_samples = 0
        self._n_remaining_validations = MAX_STREAM_VALIDATIONS
        self.is_suspect = self._has_failed_validation = False

    @property
    def is_done(self) -> bool:
        """Whether further samples are ignored."""
        return not self._n_remaining_validations

    def add_samples(self, samples: Floats, *, is_last: bool) -> None:
        """Append `samples` at `RATE_HZ`. Raises `misdeclared_audio` as `validate_sample_rate` does."""
        if not self._n_remaining_validations:
            return
        self._window = np.concatenate([self._window, samples])[-STREAM_WINDOW_SAMPLES:]
        self._n_new_samples += len(samples)
        if self._n_new_samples < STREAM_STEP_SAMPLES and not is_last:
            return
        self._n_new_samples = 0
        utterance = detect_voice_activity(self._window)
        try:
            validate_sample_rate(utterance, self._declared_rate_hz, self._remedy)
            self._has_failed_validation = False
        except ApiError:
            # One failure may be a misjudged first word, so the next window must confirm it.
            if is_last or self._has_failed_validation:
                raise
            self._has_failed_validation = True
        if utterance.seconds >= MIN_SPEECH_SECONDS:
            self.is_suspect = is_sample_rate_suspect(utterance)
            self._n_remaining_validations -= 1
        elif not utterance.seconds:  # a silent call would otherwise have each second analyzed four times
            self._window = self._window[-STREAM_STEP_SAMPLES // 2 :]
        if utterance.seconds >= FULL_EVIDENCE_SECONDS and not self.is_suspect:
            self._n_remaining_validations, self._window = 0, self._window[:0].copy()
