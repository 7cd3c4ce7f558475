"""Buffering of the speech of a live call, in bounded memory."""

import numpy as np
from scipy import ndimage

from earmark_core.arrays import Floats
from earmark_core.features.utterance import (
    MIN_SPEECH_SECONDS,
    RATE_HZ,
    VAD_FRAME_SAMPLES,
    VAD_FRAMES_PER_SECOND,
    Utterance,
)
from earmark_core.features.vad import detect_voice_activity

CONTEXT_SAMPLES = RATE_HZ  # left context for voice activity detection, and the part of a long pause that is kept
MAX_STEP_SECONDS = 2.0
# Under overload, a poll waits for the audio that probably holds the missing speech, so that fewer polls fail.
OVERLOAD_SPEECH_FRACTION = 0.75
MIN_OVERLOAD_STEP_SECONDS, MAX_OVERLOAD_STEP_SECONDS = 1.0, 4.0
MAX_SAMPLES = 90 * RATE_HZ
MARGIN_VAD_FRAMES = 10
UTTERANCE_STEP_SECONDS = 0.5
UTTERANCE_PAUSE_VAD_FRAMES = 100
MAX_UTTERANCE_SECONDS = 10.0


class SpeechBuffer:
    """An audio buffer that defers voice activity detection until it is polled.

    Attributes
    ----------
    speech_seconds : float
        Approximate net speech duration at the last poll.
    is_overloaded : bool
        Whether `may_contain_speech` waits for longer steps, which need less voice activity detection.
    """

    def __init__(self) -> None:
        self._processed_samples: Floats = np.empty(0, np.float32)
        self._pending_chunks: list[Floats] = []
        self._n_pending_samples = 0
        self._in_pause = True
        self._detection: tuple[Floats, Utterance] | None = None  # the latest input and output of the detector
        self.speech_seconds = 0.0
        self.is_overloaded = False

    def add_samples(self, samples: Floats) -> None:
        """Append `samples`, of shape (n_samples,) at `RATE_HZ`, without processing them."""
        self._pending_chunks.append(samples)
        self._n_pending_samples += len(samples)

    def may_contain_speech(self, min_seconds: float) -> bool:
        """Return whether enough audio has arrived to poll for `min_seconds` of net speech."""
        step_seconds = min(min_seconds - self.speech_seconds, MAX_STEP_SECONDS)
        if self.is_overloaded:
            audio_seconds = (min_seconds - self.speech_seconds) / OVERLOAD_SPEECH_FRACTION
            step_seconds = min(max(audio_seconds, MIN_OVERLOAD_STEP_SECONDS), MAX_OVERLOAD_STEP_SECONDS)
        return self._n_pending_samples > 0 and self._n_pending_samples / RATE_HZ >= step_seconds

    def may_contain_utterance(self) -> bool:
        """Return whether enough audio has arrived to call `poll_utterance`."""
        return self._n_pending_samples / RATE_HZ >= UTTERANCE_STEP_SECONDS

    def poll_speech(self, min_seconds: float) -> Utterance | None:
        """Return the buffered audio if it has at least `min_seconds` of net speech, otherwise None."""
        self._process_pending()
        if self.speech_seconds < min_seconds:
            return None
        utterance = self._detect_all_speech()
        return utterance if utterance.seconds >= min_seconds else None

    def get_remaining_speech(self) -> Utterance | None:
        """Return the buffered audio at the end of a call, or None if it has less than `MIN_SPEECH_SECONDS`."""
        self._process_pending()
        utterance = self._detect_all_speech()
        return utterance if utterance.seconds >= MIN_SPEECH_SECONDS else None

    def poll_utterance(self) -> Utterance | None:
        """Return the buffered audio if it ends in a pause or reaches `MAX_UTTERANCE_SECONDS`, otherwise None."""
        self._process_pending()
        if not self.speech_seconds:
            return None
        utterance = self._detect_all_speech()
        if utterance.is_speech[-UTTERANCE_PAUSE_VAD_FRAMES:].any() and utterance.seconds < MAX_UTTERANCE_SECONDS:
            return None
        if utterance.seconds >= MIN_SPEECH_SECONDS:
            return utterance
        # Discard a sound that is too short for a word, such as a click or a breath.
        self._processed_samples = self._processed_samples[-CONTEXT_SAMPLES:]
        self.speech_seconds = 0.0
        return None

    def drain_samples(self) -> Floats:
        """Remove and return the samples up to the last poll, of shape (n_samples,), at their original level."""
        samples = self._processed_samples
        self._processed_samples, self._detection = np.empty(0, np.float32), None
        self.speech_seconds = 0.0
        return samples

    def _detect_all_speech(self) -> Utterance:
        utterance = self._detect_speech(self._processed_samples)
        self.speech_seconds = utterance.seconds
        return utterance

    def _detect_speech(self, samples: Floats) -> Utterance:
        if not self._detection or self._detection[0] is not samples:
            self._detection = samples, detect_voice_activity(samples)
        return self._detection[1]

    def _process_pending(self) -> None:
        n_new_vad_frames = self._n_pending_samples // VAD_FRAME_SAMPLES
        start = max(0, len(self._processed_samples) - CONTEXT_SAMPLES)
        samples = np.concatenate([self._processed_samples, *self._pending_chunks])
        self._pending_chunks = []
        self._n_pending_samples = 0

        is_speech = self._detect_speech(samples[start:] if start else samples).is_speech
        self.speech_seconds += int(is_speech[len(is_speech) - n_new_vad_frames :].sum()) / VAD_FRAMES_PER_SECOND
        was_in_pause = self._in_pause
        self._in_pause = not is_speech.any()
        # Two consecutive steps must be silent, because the end of a word is not detected in isolation.
        if was_in_pause and self._in_pause:
            # Without speech, no earlier audio is kept: spliced fragments of hold music can resemble a word.
            n_kept_samples = start if self.speech_seconds else 0
            samples = np.concatenate([samples[:n_kept_samples], samples[start:][-CONTEXT_SAMPLES:]])
        self._processed_samples = samples
        if len(samples) > MAX_SAMPLES:
            self._discard_non_speech()

    def _discard_non_speech(self) -> None:
        """Shrink a buffer that sparse words or a faint echo of the other party have filled."""
        is_speech = detect_voice_activity(self._processed_samples).is_speech
        is_near_speech = ndimage.maximum_filter1d(is_speech, 2 * MARGIN_VAD_FRAMES + 1)
        keep_mask = np.repeat(is_near_speech, VAD_FRAME_SAMPLES)
        kept_samples = self._processed_samples[: len(keep_mask)][keep_mask]
        self._processed_samples = kept_samples[-MAX_SAMPLES * 2 // 3 :]
        self._detect_all_speech()
