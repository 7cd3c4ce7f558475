"""The scoring queue, and calls under overload, in this process."""

import asyncio
import threading
import uuid

import numpy as np
import pytest

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.executor import BoundedExecutor
from earmark.base.settings import Settings
from earmark.enrollment.enroll import enroll_speaker
from earmark.groups.service import configure_group, read_group
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import EnrollQuery
from earmark.schemas.streaming import CallRequest
from earmark.streaming import connection, scoring_queue
from earmark.streaming.recognition import Evaluation
from earmark.streaming.scoring_queue import ScoringQueue
from earmark.streaming.sessions import SessionManager
from earmark.training.job import train_group
from earmark_core.decision.sequential import DECISION_SCHEDULE, TextIndependentSchedule
from earmark_core.features.windows import WINDOW_SECONDS
from tests.app.streaming.test_connection import ScriptedTransport


class RecordingTransport(ScriptedTransport):
    """With `waits_for_result`, it hangs up only after the first result."""

    def __init__(self, *items, waits_for_result=False):
        super().__init__(*items)
        self.messages, self._waits_for_result, self._has_result = [], waits_for_result, asyncio.Event()

    async def receive_audio(self):
        if self._waits_for_result and not self._items:
            await asyncio.wait_for(self._has_result.wait(), 60)
        return await super().receive_audio()

    async def send_message(self, message):
        self.messages.append(message)
        self._has_result.set()


class BlockedTransport(RecordingTransport):
    """Its call cannot finish until `can_send` is set."""

    def __init__(self):
        super().__init__()
        self.is_sending, self.can_send = asyncio.Event(), asyncio.Event()

    async def send_message(self, message):
        self.is_sending.set()
        await self.can_send.wait()


@pytest.fixture(scope="module")
def group_name(context, voices):
    name, waveforms = uuid.uuid4().hex, [decode_audio(path.read_bytes()) for path in voices["alto"][:2]]
    configure_group(context, Principal(), name, GroupSettings(classifiers=[], false_match_rate=0.3))
    enroll_speaker(context, Principal(), name, "alto", waveforms, EnrollQuery())
    train_group(context, read_group(context, name).id)
    return name


def test_scoring_is_limited_to_the_cores_and_a_long_wait_is_overload(monkeypatch):
    monkeypatch.setattr(scoring_queue, "MAX_WAIT_S", 3600)
    executor, queue, can_finish = BoundedExecutor(Settings(cores=2, processes=1)), ScoringQueue(), threading.Event()

    async def run_steps():
        tasks = [asyncio.create_task(queue.run_step(executor, can_finish.wait)) for _ in range(10)]
        try:
            await asyncio.sleep(0)  # starts the tasks
            await executor.run(int, bypass_queue=True)  # another step is not blocked
            assert (executor.running_count, queue.is_overloaded) == (2, False)
            monkeypatch.setattr(scoring_queue, "MAX_WAIT_S", 0)
        finally:
            can_finish.set()
        await asyncio.gather(*tasks)
        assert queue.is_overloaded

    asyncio.run(run_steps())


def test_overload_postpones_the_tests_of_a_real_time_call_only(context, group_name, alto_pcm, monkeypatch):
    def stream_call(*, is_overloaded, max_real_time_speed, waits_for_result=True):
        monkeypatch.setattr(ScoringQueue, "is_overloaded", is_overloaded)
        monkeypatch.setattr(connection, "MAX_REAL_TIME_SPEED", max_real_time_speed)
        transport = RecordingTransport(alto_pcm, waits_for_result=waits_for_result)
        asyncio.run(SessionManager(context).serve_call(transport, Principal(), group_name, CallRequest()))
        assert (transport.outcome, transport.messages[-1].speaker) == ("end", "alto")
        assert transport.messages[-1].replay  # the audio is that of the enrollment
        return [message.speech_seconds for message in transport.messages]

    idle_seconds = stream_call(is_overloaded=False, max_real_time_speed=1e12)
    assert idle_seconds[0] < DECISION_SCHEDULE[1][0]
    assert stream_call(is_overloaded=True, max_real_time_speed=0) == idle_seconds
    overload_seconds = stream_call(is_overloaded=True, max_real_time_speed=1e12)
    assert overload_seconds[0] >= WINDOW_SECONDS
    assert len(overload_seconds) < len(idle_seconds)
    assert stream_call(is_overloaded=True, max_real_time_speed=1e12, waits_for_result=False)[0] > overload_seconds[0]


def test_a_match_is_rechecked_under_overload_until_the_hang_up(context, group_name, alto_pcm, monkeypatch):
    evaluations, run_test = [], Evaluation.run_test

    def record_evaluation(evaluation, *arguments):
        evaluations.append(evaluation)
        run_test(evaluation, *arguments)

    monkeypatch.setattr(Evaluation, "run_test", record_evaluation)
    asyncio.run(
        SessionManager(context).serve_call(RecordingTransport(alto_pcm), Principal(), group_name, CallRequest())
    )
    evaluation = evaluations[-1]
    assert evaluation.is_match
    samples = np.frombuffer(alto_pcm, "<i2").astype(np.float32) / 32768
    for has_hung_up in (False, True):
        evaluation.schedule = TextIndependentSchedule()
        evaluation.set_overloaded(is_overloaded=True, has_hung_up=has_hung_up)
        evaluation.schedule.add_samples(np.resize(samples, 8 * 8000))
        assert (evaluation.poll_test(ended=False) is None) == has_hung_up


def test_a_bounded_number_of_ended_calls_do_not_count_toward_the_limit(context, group_name, monkeypatch):
    monkeypatch.setattr(context.settings, "max_live_calls", 1)
    monkeypatch.setattr(connection, "SEND_TIMEOUT_S", 3600)

    async def run_calls():
        manager, transports, tasks = SessionManager(context), [BlockedTransport() for _ in range(3)], []
        for transport in transports:
            tasks.append(asyncio.create_task(manager.serve_call(transport, Principal(), group_name, CallRequest())))
            await asyncio.wait_for(transport.is_sending.wait(), 60)
        await manager.serve_call(rejected_transport := RecordingTransport(), Principal(), group_name, CallRequest())
        for transport in transports:
            transport.can_send.set()
        await asyncio.gather(*tasks)
        assert [transport.outcome for transport in transports] == ["end"] * 3
        assert isinstance(rejected_transport.outcome, ApiError)
        assert rejected_transport.outcome.code == ErrorCode.TOO_MANY_CALLS

    asyncio.run(run_calls())
