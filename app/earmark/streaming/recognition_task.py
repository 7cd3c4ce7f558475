"""The recognition task of a live call: its successive evaluations, and what is reported."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from earmark.access.keys import refresh_principal
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.enrollment.speakers import change_terms
from earmark.recognition.comparison import get_default_subsystem_config
from earmark.schemas.recognition import Answer, Quality
from earmark.schemas.speakers import Terms
from earmark.schemas.streaming import CallResult, LiveResult
from earmark.streaming.context import CallContext, StreamPosition
from earmark.streaming.group_models import GroupModelLoader, GroupModels
from earmark.streaming.recognition import Evaluation
from earmark.streaming.screening import CallScreener
from earmark_core.decision.sequential import DECISION_SCHEDULE, AlphaBudget, InterimTest
from earmark_core.decision.speaker_change import WindowStatistics, measure_window
from earmark_core.decision.speech_history import split_utterances
from earmark_core.features.utterance import Utterance

log = logging.getLogger(__name__)

MAX_VOICE_RESTARTS = 5  # evaluations per call that a change of voice starts without an update
STORED_RESULT_FIELDS = ("decision", "reason", "replay", "synthetic", "speech_seconds")


class RecognitionTask:
    """One instance per call. `evaluation` is None while the call has another task."""

    def __init__(self, context: CallContext, screener: CallScreener, model_loader: GroupModelLoader) -> None:
        self._context, self._screener, self._model_loader = context, screener, model_loader
        self._run, self._run_scoring, self._history = context.run, context.run_scoring, context.history
        self.evaluation: Evaluation | None = None
        self.follows_voices = False  # whether a change of voice restarts an evaluation that has no match
        self._budgets = {"identify": AlphaBudget(), "verify": AlphaBudget()}
        self._n_voice_restarts = self._rejection_window_index = 0
        self._tested_speech: Utterance | None = None
        self._verified_speech: dict[Id | None, list[Utterance]] = {}  # of the previous verified evaluation
        self._recorded_terms: dict[str, Any] = {}

    @property
    def has_failed(self) -> bool:
        evaluation = self.evaluation
        return bool(evaluation and evaluation.is_decided and not (evaluation.is_match or evaluation.blocking_reason))

    def stop_evaluation(self) -> None:
        self.evaluation, self._recorded_terms = None, {}

    def start_evaluation(self, models: GroupModels, *, skips_rejected_speech: bool = False) -> None:
        """Start on the current voice's speech. It blocks."""
        options, pipeline = self._context.options, self._context.pipeline
        query, row_id = options.request.to_engine_query(), self._context.call_session.row_id
        claim = options.request.speaker
        pipeline.change_request(query, claim if models.snapshot else None, has_claim=claim is not None)
        evaluation = Evaluation(pipeline, query, row_id, models, self._budgets[options.task])
        start_index = self._rejection_window_index if skips_rejected_speech else 0
        samples = self._history.get_samples(DECISION_SCHEDULE[-1][0], start_index)
        if models.group.settings["mode"] == "passphrase":  # only the latest utterance counts as an attempt
            utterances, remainder = split_utterances(samples)
            samples = remainder if len(remainder) or not utterances else utterances[-1]
        if len(samples):
            evaluation.schedule.add_samples(samples)
        self.evaluation = evaluation

    async def finalize_evaluation(self) -> None:
        """Store the fingerprint of all speech that the current evaluation verified."""
        if (evaluation := self.evaluation) and evaluation.matched_utterances and not evaluation.result.replay:
            speech = [*self._verified_speech.get(evaluation.speaker_id, []), *evaluation.matched_utterances]
            await self._run_scoring(evaluation.extend_fingerprint, await self._context.read_group(), speech)
            self._verified_speech = {evaluation.speaker_id: evaluation.matched_utterances}

    def detect_new_voice(self, models: GroupModels) -> bool:
        """If the phone has changed hands, discard the previous voice's speech and return True. It blocks."""
        if snapshot := models.snapshot:
            speaker_index = snapshot.speaker_indices.get(self._context.options.request.speaker or "")
            recognizer = snapshot.embedding_recognizer

            def compute_statistics(window: Utterance) -> WindowStatistics:
                return measure_window(window, recognizer, speaker_index)
        else:

            def compute_statistics(window: Utterance) -> WindowStatistics:
                extractor = get_default_subsystem_config(self._context.state)[1].extractor
                return WindowStatistics(window.get_features(extractor)[0], window.seconds, llr=0.0)

        return self._history.discard_previous_voice(compute_statistics)

    async def process_audio(self, position: StreamPosition, *, must_report: bool) -> LiveResult | None:
        evaluation, ended = self.evaluation, position.ended_by is not None
        assert evaluation
        window, test = await self._run(self._poll_speech, evaluation, ended=ended)
        if not (window or test or must_report):
            return None
        models = await self._run(
            self._model_loader.load_models,
            self._context.options,
            is_scoring=not evaluation.blocking_reason,
            speaker_id=evaluation.speaker_id,
        )
        if await self._should_restart(evaluation, models, window):
            if window and evaluation.is_decided:
                await self._screener.scan_window(models.group, window)
            await self._run(self._history.flush_window)
            await self._run(self.start_evaluation, models)
            return await self.process_audio(position, must_report=True)
        if evaluation.blocking_reason and models.reason != evaluation.blocking_reason:
            evaluation.set_blocking_reason(models.reason)
            must_report = True
        if window:
            must_report |= await self._process_window(evaluation, models, window)
        if test:
            await self._process_test(evaluation, models, test)
        if evaluation.is_replay_check_due(ended=ended):
            await self._run_scoring(evaluation.check_windows_for_replay, models.group)
        return await self._run(self._report_result, evaluation, models, position) if test or must_report else None

    def _poll_speech(self, evaluation: Evaluation, *, ended: bool) -> tuple[Utterance | None, InterimTest | None]:
        window = self._history.poll_window(ended=ended) if ended or self._history.is_due else None
        if not (test := evaluation.poll_test(ended=ended)):
            return window, None
        if self._tested_speech and np.array_equal(self._tested_speech.samples, test.speech.samples):
            test = replace(test, speech=self._tested_speech)  # another claim on the same speech reuses its embeddings
        self._tested_speech = test.speech
        return window, test

    async def _should_restart(self, evaluation: Evaluation, models: GroupModels, window: Utterance | None) -> bool:
        """Return whether the claim has become verifiable, or another voice has taken over an updated call."""
        if evaluation.blocking_reason:
            if models.snapshot:
                await self._run_scoring(self.detect_new_voice, models)
            return models.snapshot is not None
        is_following = self.follows_voices and self._n_voice_restarts < MAX_VOICE_RESTARTS
        if not (window and is_following) or evaluation.matched_utterances or evaluation.result.replay:
            return False
        has_voice_changed = await self._run_scoring(self.detect_new_voice, models)
        self._n_voice_restarts += has_voice_changed
        return has_voice_changed

    async def _process_window(self, evaluation: Evaluation, models: GroupModels, window: Utterance) -> bool:
        """Check `window` for a change of speaker and against the watchlists. Return whether either check ran."""
        is_checked, n_new_speaker_windows = evaluation.is_decided and evaluation.is_match, 0
        if evaluation.is_decided:
            run_step = self._run_scoring if evaluation.is_match else self._run  # only a match is monitored
            n_new_speaker_windows = await run_step(evaluation.process_window, models, window)
        if n_new_speaker_windows:
            self._history.discard_windows(n_new_speaker_windows)
            self._rejection_window_index = self._history.n_windows
        # Until the first schedule ends, its tests cover the watchlists.
        if evaluation.is_decided or self._screener.screened_fraction > evaluation.schedule_fraction:
            is_checked |= await self._screener.scan_window(models.group, window, n_new_speaker_windows)
        return is_checked

    async def _process_test(self, evaluation: Evaluation, models: GroupModels, test: InterimTest) -> None:
        was_decided = evaluation.is_decided
        await self._run_scoring(evaluation.run_test, models, test)
        await self._screener.screen_speech(models.group, test.speech, evaluation.schedule_fraction)
        if evaluation.is_decided and not was_decided:
            await self._run(self._history.flush_window)  # later windows must not overlap the decision's speech
            self._rejection_window_index = self._history.n_windows

    def _report_result(self, evaluation: Evaluation, models: GroupModels, position: StreamPosition) -> LiveResult:
        context = self._context
        progress: dict[str, Any] = {
            "audio_seconds": position.audio_seconds,
            "ended_by": position.ended_by,
            "voice_changed": evaluation.voice_changed,
        }

        def save_result(result: Answer) -> None:
            fields = {name: getattr(result, name) for name in STORED_RESULT_FIELDS}
            if result.decision == "match":
                self._record_terms()
            context.save_result(CallResult(**fields, **progress, quality=quality), evaluation.speaker_id, position)

        result = evaluation.result
        quality = Quality.from_measurements(result.speech_seconds, result.quality.snr_db, position.defects)
        # The candidates of an earlier test may have been erased since.
        names = models.snapshot.speaker_indices if models.snapshot else {}
        candidates = [entry for entry in result.candidates if entry.speaker in names]
        result = result.model_copy(update={"candidates": candidates, "quality": quality})
        result = context.pipeline.finalize_result(result, is_final=position.ended_by is not None, persist=save_result)
        request = context.options.request
        return LiveResult(**dict(result), **progress, call_id=request.call_id, claimed_speaker=request.speaker)

    def _record_terms(self) -> None:
        """Record the consent of a speaker who was enrolled before the call, once the call has verified them."""
        state, call_session, options = self._context.state, self._context.call_session, self._context.options
        request = options.request
        if request.speaker and (terms := request.get_terms()) and terms != self._recorded_terms:
            principal = refresh_principal(state, options.enroller or call_session.principal)
            try:
                change_terms(state, principal, call_session.group, request.speaker, Terms(**terms))
            except ApiError as error:  # such as an earlier `expires_at`, which needs an admin key
                log.warning("The terms of a verified call were not recorded: %s", error.code)
            self._recorded_terms = terms
