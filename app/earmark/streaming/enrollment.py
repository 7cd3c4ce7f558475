"""Enrollment of the caller on a live call."""

from earmark.access.keys import refresh_principal
from earmark.audio.conversion import ClippingMeter
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_speaker
from earmark.enrollment.enroll import enroll_speaker
from earmark.enrollment.quality_checks import RECOMMENDED_REPETITIONS
from earmark.groups.consent import has_consent
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Enrolled, EnrollQuery
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, CallSession
from earmark.streaming.records import make_speaker_erased_error, require_not_erased
from earmark_core.arrays import Floats
from earmark_core.decision.speech_buffer import SpeechBuffer
from earmark_core.decision.speech_history import split_utterances
from earmark_core.features.utterance import RATE_HZ, Utterance

TARGET_SPEECH_SECONDS = 30.0
PROGRESS_INTERVAL_SECONDS = 2.0
MIN_ADDITION_SECONDS = 2.0  # of a recording that follows the call's first one


class Enrollment:
    """Collects one speaker's speech and stores it. Each repetition of a passphrase is a separate recording.

    Its methods block. Those that use the database can be repeated after a database error.
    """

    def __init__(self, state: AppState, call_session: CallSession, speaker_name: str, settings: GroupSettings) -> None:
        self._state, self._call_session, self._speaker_name = state, call_session, speaker_name
        self._settings, self._is_text_dependent = settings, settings.mode == "passphrase"
        self._target_seconds = max(TARGET_SPEECH_SECONDS, settings.min_speech_seconds)
        self._speech_buffer = SpeechBuffer()
        self._waveforms: list[Waveform] = []  # complete, but not stored yet
        self._n_recordings = 0
        self._completed_seconds = self._buffered_seconds = 0.0
        self.latest_speech: Utterance | None = None
        self.enrolled: Enrolled | None = None
        self.speaker_id: Id | None = None

    @property
    def speech_seconds(self) -> float:
        return round(self._completed_seconds + self._buffered_seconds, 2)

    @property
    def is_complete(self) -> bool:
        if self._is_text_dependent:
            has_min_seconds = round(self._completed_seconds, 2) >= self._settings.min_speech_seconds
            return has_min_seconds and self._n_recordings >= RECOMMENDED_REPETITIONS
        return self._completed_seconds > self._target_seconds - MIN_ADDITION_SECONDS

    @property
    def has_unstored_speech(self) -> bool:
        return bool(self._waveforms)

    @property
    def is_due(self) -> bool:
        if self._is_text_dependent:
            return self._speech_buffer.may_contain_utterance()
        return self._speech_buffer.may_contain_speech(self._next_report_seconds)

    @property
    def _next_report_seconds(self) -> float:
        return min(self._buffered_seconds + PROGRESS_INTERVAL_SECONDS, self._target_seconds - self._completed_seconds)

    def add_samples(self, samples: Floats) -> None:
        if not self.is_complete:
            self._speech_buffer.add_samples(samples)

    def add_earlier_samples(self, samples: Floats) -> None:
        """Start with the audio that preceded the enrollment. Of a passphrase, only the latest repetitions count."""
        if self._is_text_dependent:
            utterances, samples = split_utterances(samples)
            for utterance_samples in utterances[-RECOMMENDED_REPETITIONS:]:
                self.add_samples(utterance_samples)
                self.collect_speech(flush=True)
        self.add_samples(samples)
        if not self._is_text_dependent and (speech := self._speech_buffer.get_remaining_speech()):
            self.latest_speech, self._buffered_seconds = speech, speech.seconds

    def has_min_speech(self) -> bool:
        """Return whether the speech so far suffices for a first recording."""
        min_seconds = max(self._settings.min_speech_seconds, MIN_ADDITION_SECONDS)
        return self.is_complete or (not self._is_text_dependent and self.speech_seconds >= min_seconds)

    def collect_speech(self, *, flush: bool) -> bool:
        """Poll the speech buffer, and return whether it had new speech. `flush` completes the current recording."""
        speech_buffer = self._speech_buffer
        if self.is_complete:
            return False
        if flush:
            speech = speech_buffer.get_remaining_speech()
        elif self._is_text_dependent:
            speech = speech_buffer.poll_utterance()
        else:
            speech = speech_buffer.poll_speech(self._next_report_seconds)
        if not speech or (flush and self.enrolled and speech.seconds < MIN_ADDITION_SECONDS):
            return False
        self.latest_speech, self._buffered_seconds = speech, speech.seconds
        if self._is_text_dependent or flush or self.speech_seconds >= self._target_seconds:
            samples = speech_buffer.drain_samples()
            clipping_meter = ClippingMeter()
            clipping_meter.add_samples(samples)
            self._waveforms.append(Waveform(samples, RATE_HZ, clipping_meter.clipped_fraction))
            self._completed_seconds, self._buffered_seconds = self._completed_seconds + speech.seconds, 0.0
            self._n_recordings += 1
        return True

    def is_consent_required(self) -> bool:
        """Return whether the group requires consent, and the speaker has given none before this call."""
        if not self._settings.require_consent:
            return False
        with self._state.database.read() as session:
            speaker = find_speaker(session, self._call_session.group, self._speaker_name)
            return not (speaker and has_consent(speaker))

    def store_speech(self, options: CallOptions) -> None:
        """Enroll the complete recordings. A repetition stores nothing more, because duplicates are detected."""
        state, call_session, name = self._state, self._call_session, self._speaker_name
        if not self._waveforms:
            raise ApiError(
                ErrorCode.INSUFFICIENT_SPEECH, "The call contained no speech; silence, noise and tones do not count."
            )
        require_not_erased(state, call_session.row_id, call_session.group, name)
        query = EnrollQuery(**options.request.get_terms(), reference=[options.request.call_id])
        principal = refresh_principal(state, options.enroller or call_session.principal)
        enrolled = enroll_speaker(state, principal, call_session.group, name, self._waveforms, query)
        with state.database.read() as session:
            speaker = find_speaker(session, call_session.group, name)
        if not speaker:
            raise make_speaker_erased_error()
        if self.enrolled:
            enrolled.recordings[:0] = self.enrolled.recordings
        self.enrolled, self.speaker_id, self._waveforms = enrolled, speaker.id, []
