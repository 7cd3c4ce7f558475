"""The one handler of a live call: it runs the task that the call's options name, and follows their changes."""

from earmark.schemas.streaming import LiveEnrollment, LiveResult
from earmark.state.app_state import AppState
from earmark.streaming.context import CallContext, StreamPosition
from earmark.streaming.enrollment_task import EnrollmentTask
from earmark.streaming.group_models import GroupModelLoader
from earmark.streaming.options import CallOptions, CallSession
from earmark.streaming.recognition_task import RecognitionTask
from earmark.streaming.screening import CallScreener
from earmark_core.arrays import Floats


class CallHandler:
    """Its coroutines must not run concurrently. They run each blocking step in a thread, and survive an outage."""

    def __init__(self, state: AppState, call_session: CallSession, options: CallOptions) -> None:
        self.call_session = call_session
        self._context = CallContext(state, call_session, options)
        self.step_runner = self._context.step_runner
        self._model_loader, screener = GroupModelLoader(state, call_session.group), CallScreener(self._context)
        self._recognition_task = RecognitionTask(self._context, screener, self._model_loader)
        self._enrollment_task = EnrollmentTask(self._context, screener)

    @property
    def options(self) -> CallOptions:
        return self._context.options

    @property
    def is_match(self) -> bool:
        evaluation = self._recognition_task.evaluation
        return bool(evaluation and evaluation.is_match)

    @property
    def is_due(self) -> bool:
        evaluation = self._recognition_task.evaluation
        consumer = self._enrollment_task.enrollment or (evaluation and evaluation.schedule)
        return self._context.history.is_due or bool(consumer and consumer.is_due)

    @property
    def is_done(self) -> bool:
        return self._enrollment_task.is_done

    def set_overloaded(self, *, is_overloaded: bool, has_hung_up: bool) -> None:
        """Under overload, the call is scored less often."""
        self._context.history.set_overloaded(is_overloaded=is_overloaded)
        if evaluation := self._recognition_task.evaluation:
            evaluation.set_overloaded(is_overloaded=is_overloaded, has_hung_up=has_hung_up)

    def add_samples(self, samples: Floats) -> None:
        self._context.history.add_samples(samples)
        if enrollment := self._enrollment_task.enrollment:
            enrollment.add_samples(samples)
        elif evaluation := self._recognition_task.evaluation:
            evaluation.schedule.add_samples(samples)

    async def start_call(self, position: StreamPosition) -> LiveResult | LiveEnrollment | None:
        """Start the call's task, and return a message if it cannot proceed yet."""
        await self._start_task()
        if self._enrollment_task.enrollment:
            await self._enrollment_task.check_consent()
        is_blocked = (self._recognition_task.evaluation or self._enrollment_task).blocking_reason
        return await self.process_audio(position, must_report=True) if is_blocked or self.options.revision else None

    async def apply_options(self, options: CallOptions, position: StreamPosition) -> LiveResult | LiveEnrollment | None:
        """Apply `options` to the speech already received, and return the result."""
        recognition_task, enrollment_task = self._recognition_task, self._enrollment_task
        is_changed = options.get_evaluation_key() != self.options.get_evaluation_key()
        is_claim = is_changed or options.claim_count > self.options.claim_count
        # More speech cannot change the outcome of a failed task, so the same claim starts it again.
        is_repeated = is_claim and (recognition_task.has_failed or enrollment_task.has_failed)
        if is_changed or is_repeated:
            await self.finalize_evaluation()
        self._context.options = options
        recognition_task.follows_voices |= is_claim
        enrollment_task.is_enrollment_call &= options.task == "enrol"
        if is_changed or is_repeated:
            await self._start_task(is_repeated=not is_changed)
        elif evaluation := recognition_task.evaluation:
            evaluation.query = options.request.to_engine_query()
        if enrollment_task.enrollment:
            await enrollment_task.apply_options()
        return await self.process_audio(position, must_report=True)

    async def process_audio(
        self, position: StreamPosition, *, must_report: bool = False
    ) -> LiveResult | LiveEnrollment | None:
        """Process the audio that is due, and return a message if there is news or the call has ended."""
        task = self._enrollment_task if self._enrollment_task.enrollment else self._recognition_task
        return await task.process_audio(position, must_report=must_report or position.ended_by is not None)

    async def finalize_evaluation(self) -> None:
        await self._recognition_task.finalize_evaluation()

    async def _start_task(self, *, is_repeated: bool = False) -> None:
        """Start the task on the current voice's speech. A repeated claim skips the speech that rejected it."""
        context, recognition_task = self._context, self._recognition_task
        self.step_runner.may_enroll |= self.options.task == "enrol"
        recognition_task.stop_evaluation()
        self._enrollment_task.stop_enrollment()
        models = await context.run(self._model_loader.load_models, self.options)
        has_voice_changed = False
        if self.options.revision:
            await context.run(context.history.flush_window)
            has_voice_changed = await context.run_scoring(recognition_task.detect_new_voice, models)
        if self.options.task == "enrol":
            await context.run(self._enrollment_task.start_enrollment, models.group)
        else:
            skips_rejected_speech = is_repeated and not has_voice_changed
            await context.run(recognition_task.start_evaluation, models, skips_rejected_speech=skips_rejected_speech)
