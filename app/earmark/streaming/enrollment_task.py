"""The enrollment task of a live call: when its speech is stored, and what is reported."""

from typing import Any

from earmark.base.errors import ApiError, ErrorCode
from earmark.db.tables.groups import Group
from earmark.schemas.groups import GroupSettings
from earmark.schemas.streaming import CallResult, LiveEnrollment
from earmark.streaming.context import CallContext, StreamPosition
from earmark.streaming.enrollment import Enrollment
from earmark.streaming.screening import CallScreener

# These store an enrollment. Any other end cancels one if the call was opened to enroll.
HANG_UP_REASONS, INTERRUPTION_REASONS = ("end", "enough_speech"), ("shutdown", "too_long")


class EnrollmentTask:
    """One instance per call. `enrollment` is None while the call has another task."""

    def __init__(self, context: CallContext, screener: CallScreener) -> None:
        self._context, self._screener, self._run = context, screener, context.run
        self.enrollment: Enrollment | None = None
        self.blocking_reason: str | None = None
        self.is_enrollment_call = context.options.request.task == "enrol"  # such a call ends with its enrollment
        self._has_given_consent = False

    @property
    def is_done(self) -> bool:
        is_complete = bool(self.enrollment and self.enrollment.is_complete)
        return self.is_enrollment_call and is_complete and not self.blocking_reason

    @property
    def has_failed(self) -> bool:
        return self.blocking_reason not in (None, ErrorCode.CONSENT_REQUIRED)

    def stop_enrollment(self) -> None:
        self.enrollment = self.blocking_reason = None

    def start_enrollment(self, group: Group) -> None:
        """Start on the current voice's speech. It blocks."""
        context, speaker_name = self._context, self._context.options.request.speaker
        assert speaker_name
        enrollment = Enrollment(context.state, context.call_session, speaker_name, GroupSettings(**group.settings))
        if len(samples := context.history.get_samples()):
            enrollment.add_earlier_samples(samples)
        self.enrollment = enrollment

    async def check_consent(self) -> None:
        """Block the enrollment while required consent is missing, or after the call's consent was withdrawn."""
        assert self.enrollment
        has_consent = bool(self._context.options.request.consent)
        is_missing = not has_consent and (
            self._has_given_consent or await self._run(self.enrollment.is_consent_required)
        )
        self._has_given_consent |= has_consent
        self.blocking_reason = ErrorCode.CONSENT_REQUIRED.value if is_missing else None

    async def apply_options(self) -> None:
        """Store the speech so far, if the new options allow it. The rest of the call is added later."""
        await self.check_consent()
        enrollment = self.enrollment
        assert enrollment
        if not (self.is_enrollment_call or self.blocking_reason or enrollment.enrolled) and enrollment.has_min_speech():
            await self._run(enrollment.collect_speech, flush=True)
            await self._store_enrollment(enrollment, ended=False)

    async def process_audio(self, position: StreamPosition, *, must_report: bool) -> LiveEnrollment | None:
        enrollment, history, ended = self.enrollment, self._context.history, position.ended_by is not None
        assert enrollment
        window = await self._run(history.poll_window, ended=ended) if ended or history.is_due else None
        if window and not self.is_enrollment_call:
            must_report |= await self._screener.scan_window(await self._context.read_group(), window)
        if ended or enrollment.is_due:
            must_report |= await self._run(enrollment.collect_speech, flush=ended)
        is_hang_up = position.ended_by in HANG_UP_REASONS
        is_canceled = self.is_enrollment_call and position.ended_by not in INTERRUPTION_REASONS
        is_interrupted = ended and not is_canceled and enrollment.has_min_speech()
        is_complete = not (ended or self.is_enrollment_call) and enrollment.is_complete
        if (is_hang_up or is_interrupted or is_complete) and (
            enrollment.has_unstored_speech or not enrollment.enrolled
        ):
            await self._store_enrollment(enrollment, ended=ended)
        return await self._run(self._report_enrollment, enrollment, position) if must_report else None

    async def _store_enrollment(self, enrollment: Enrollment, *, ended: bool) -> None:
        """A failure ends a call that was opened to enroll. Any other call reports it as the reason, and continues."""
        context = self._context
        if self.blocking_reason:
            if self.is_enrollment_call and ended:
                raise ApiError(ErrorCode.CONSENT_REQUIRED, "The call ended without `consent`, so nothing was stored.")
            return
        if not self.is_enrollment_call and enrollment.latest_speech:
            await self._screener.screen_speech(await context.read_group(), enrollment.latest_speech, 1.0)
        if "hit" in context.pipeline.get_watchlist_statuses().values():
            self.blocking_reason = "on_watchlist"
            return
        try:
            await self._run(enrollment.store_speech, context.options)
        except ApiError as error:
            if self.is_enrollment_call or error.status >= 500:
                raise
            self.blocking_reason = error.code.value
        else:
            context.history.discard_windows()  # a later verification would find this speech to be a replay

    def _report_enrollment(self, enrollment: Enrollment, position: StreamPosition) -> LiveEnrollment:
        progress: dict[str, Any] = {
            "speech_seconds": enrollment.speech_seconds,
            "audio_seconds": position.audio_seconds,
            "ended_by": position.ended_by,
            "reason": self.blocking_reason,
        }
        context, enrolled, request = self._context, enrollment.enrolled, self._context.options.request
        recordings = {recording.id: list(recording.flags) for recording in enrolled.recordings} if enrolled else {}
        if recordings or position.ended_by or self.blocking_reason or context.options.revision:
            context.save_result(CallResult(**progress, recordings=recordings), enrollment.speaker_id, position)
        # The enrolling key may have had more rights than the call's.
        if enrolled and not context.call_session.principal.can_view_scores:
            for recording in enrolled.recordings:
                recording.sounds_like = None
        return LiveEnrollment(**progress, call_id=request.call_id, claimed_speaker=request.speaker, enrolled=enrolled)
