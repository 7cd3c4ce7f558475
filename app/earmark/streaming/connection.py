"""Connects a transport to a call's handler. Receiving, processing and sending are separate tasks."""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from pydantic import BaseModel

from earmark.access.keys import refresh_principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.schemas.messages import ErrorMessage
from earmark.schemas.streaming import CallUpdate
from earmark.state.app_state import AppState
from earmark.streaming.context import StreamPosition
from earmark.streaming.decoder import BLOCK_SECONDS
from earmark.streaming.handler import CallHandler
from earmark.streaming.options import CallOptions
from earmark.streaming.records import read_call_options, resume_lost_calls
from earmark.streaming.scoring_queue import ScoringQueue
from earmark.streaming.transport import SEND_TIMEOUT_S, AudioGap, StreamClosed, Transport
from earmark.streaming.updates import MAX_UPDATES, make_too_many_updates_error, update_call

log = logging.getLogger(__name__)

MAX_CALL_DURATION_S = 4 * 3600  # limits both wall time and audio duration
DRAIN_TIMEOUT_S = 5
MAX_QUEUED_BLOCKS = round(120 / BLOCK_SECONDS)
MAX_QUEUED_BYTES = 12 * 2**20  # 65 s of 32-bit audio at 48 kHz
MAX_UNSENT_MESSAGES = 64  # the oldest are discarded if the peer does not read
MIN_GAP_SECONDS = 0.001  # a shorter gap may have no samples, so no limit on duration would bound their number
MAX_REAL_TIME_SPEED = 1.5  # a faster sender is streaming a recording, and its results must not depend on the load
NO_GAP = AudioGap(0)


@dataclass(frozen=True)
class _Block:
    payload: bytes
    gap: AudioGap = NO_GAP  # follows the payload


@dataclass(frozen=True)
class _InvalidUpdate:
    error: ApiError


class _StoredUpdate:
    """The call's options have changed in the database."""


@dataclass(frozen=True)
class _QueueEntry:
    item: _Block | CallUpdate | _InvalidUpdate | _StoredUpdate | Exception | None  # None only wakes the consumer
    received_at: datetime = field(default_factory=get_utc_now)


class CallConnection:
    def __init__(self, state: AppState, handler: CallHandler, transport: Transport) -> None:
        self._state, self.handler, self._transport = state, handler, transport
        self._run = handler.step_runner.run_step
        self._loop = asyncio.get_running_loop()
        self._deadline, self._deadline_reason = self._loop.time() + MAX_CALL_DURATION_S, "too_long"
        self._last_frame_time = self._loop.time()
        self._queue: asyncio.Queue[_QueueEntry] = asyncio.Queue()
        self._has_queue_space = asyncio.Event()
        self._current_entry: _QueueEntry | None = _QueueEntry(None)
        self._is_stored_update_queued = False
        self._n_queued_blocks = self._n_frame_updates = 0
        self._unsent_messages: deque[BaseModel | None] = deque(maxlen=MAX_UNSENT_MESSAGES)  # None ends the sending
        self._has_unsent_messages = asyncio.Event()
        self._scoring_queue = state.get_component(ScoringQueue)
        self._started_at = get_utc_now()
        self.has_input_ended = False

    @property
    def lag(self) -> timedelta:
        """How long ago the audio that is being processed was received."""
        return get_utc_now() - self._current_entry.received_at if self._current_entry else timedelta()

    def schedule_shutdown(self) -> None:
        self._deadline, self._deadline_reason = min(self._deadline, self._loop.time() + DRAIN_TIMEOUT_S), "shutdown"
        self._queue.put_nowait(_QueueEntry(None))

    def notify_stored_update(self) -> None:
        """Apply the call's stored options after the audio that was received before them."""
        if not self._is_stored_update_queued:
            self._is_stored_update_queued = True
            self._queue.put_nowait(_QueueEntry(_StoredUpdate()))

    async def run(self) -> str:
        """Process the call until it ends, and return its `ended_by` value."""
        receiver, sender = asyncio.create_task(self._receive_items()), asyncio.create_task(self._send_messages())
        try:
            try:
                self._send_message(await self.handler.start_call(self._get_position()))
                while True:
                    await self._process_entry(await self._get_entry())
            except StreamClosed as stream_closed:
                await self._finish_call(stream_closed.ended_by)
                return stream_closed.ended_by
        finally:
            receiver.cancel()
            self._unsent_messages.append(None)
            self._has_unsent_messages.set()
            await asyncio.wait([sender], timeout=SEND_TIMEOUT_S)
            sender.cancel()
            await asyncio.wait([receiver, sender])

    async def _receive_items(self) -> None:
        try:
            while True:
                item = await self._transport.receive_audio()
                self._last_frame_time = self._loop.time()
                if isinstance(item, bytes):
                    for payload in self._transport.decoder.split_blocks(item):
                        await self._enqueue_item(_Block(payload))
                elif isinstance(item, AudioGap):
                    if item.seconds >= MIN_GAP_SECONDS:
                        await self._enqueue_item(_Block(self._transport.decoder.take_block(), item))
                elif isinstance(item, ApiError):
                    await self._enqueue_item(_InvalidUpdate(item))
                else:
                    self.handler.step_runner.may_enroll |= bool(item.consent) or item.task == "enrol"
                    await self._enqueue_item(item)
        except Exception as error:  # the audio before it is still processed
            self.has_input_ended = True
            self._queue.put_nowait(_QueueEntry(error))

    async def _enqueue_item(self, item: _Block | CallUpdate | _InvalidUpdate) -> None:
        self._queue.put_nowait(_QueueEntry(item))
        self._n_queued_blocks += isinstance(item, _Block)
        while self._queue.qsize() >= min(MAX_QUEUED_BLOCKS, MAX_QUEUED_BYTES // self._transport.decoder.block_bytes):
            self._has_queue_space.clear()
            await self._has_queue_space.wait()
            self._last_frame_time = self._loop.time()

    async def _get_entry(self) -> _QueueEntry:
        self._current_entry = None if self._queue.empty() else self._current_entry
        while self._loop.time() < self._deadline:
            idle_deadline = self._last_frame_time + self._state.settings.live_idle_seconds
            if self._queue.empty() and self._loop.time() >= idle_deadline:
                raise StreamClosed("idle")
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(self._deadline, idle_deadline)):
                    entry = self._current_entry = await self._queue.get()
                    self._has_queue_space.set()
                    return entry
        raise StreamClosed(self._deadline_reason)

    async def _process_entry(self, entry: _QueueEntry) -> None:
        match entry.item:
            case _Block() as block:
                await self._process_block(block, entry.received_at)
            case _StoredUpdate():
                await self._apply_stored_options()
                self._is_stored_update_queued = False
            case CallUpdate() | _InvalidUpdate() as update:
                await self._process_update(update)
            case Exception() as error:
                raise error
        if self.handler.is_done:
            raise StreamClosed("enough_speech")

    async def _process_block(self, block: _Block, received_at: datetime) -> None:
        self._n_queued_blocks -= 1
        decoder = self._transport.decoder
        self.handler.add_samples(decoder.decode_block(block.payload, block.gap.seconds, is_loss=block.gap.is_loss))
        if decoder.is_validation_due:
            await self._state.executor.run(decoder.validate_audio, bypass_queue=True)
        is_real_time = decoder.audio_seconds <= MAX_REAL_TIME_SPEED * (received_at - self._started_at).total_seconds()
        is_overloaded = is_real_time and self._scoring_queue.is_overloaded
        self.handler.set_overloaded(is_overloaded=is_overloaded, has_hung_up=self.has_input_ended)
        if self.handler.is_due:
            self._send_message(await self.handler.process_audio(self._get_position()))
        else:
            await asyncio.sleep(0)  # a backlog must not block the event loop
        if decoder.audio_seconds >= MAX_CALL_DURATION_S:
            raise StreamClosed("too_long")

    async def _process_update(self, update: CallUpdate | _InvalidUpdate) -> None:
        self._n_frame_updates += 1
        if self._n_frame_updates > 2 * MAX_UPDATES:  # rejected updates cost database queries too
            raise make_too_many_updates_error()
        try:
            if isinstance(update, _InvalidUpdate):
                raise update.error
            options = await self._run(self._store_update, update)
        except ApiError as error:
            self._send_message(ErrorMessage.from_error(error, fatal=False))
        else:
            await self._apply_options(options)

    def _store_update(self, update: CallUpdate) -> CallOptions:
        call_session, call_id = self.handler.call_session, self.handler.options.request.call_id
        principal = refresh_principal(self._state, call_session.principal)
        resume_lost_calls(self._state, [call_session.row_id])
        return update_call(
            self._state, principal, call_session.group, call_id, update, uses_token=call_session.uses_token
        )

    async def _apply_stored_options(self) -> None:
        if options := await self._run(read_call_options, self._state, self.handler.call_session.row_id):
            await self._apply_options(options)

    async def _apply_options(self, options: CallOptions) -> None:
        if options.revision > self.handler.options.revision:
            self._send_message(await self.handler.apply_options(options, self._get_position()))

    async def _finish_call(self, ended_by: str) -> None:
        decoder = self._transport.decoder
        # If the call ends with a backlog, the decoder's buffer is not contiguous with the processed audio.
        payload = b"" if self._n_queued_blocks else decoder.take_block()
        self.handler.add_samples(decoder.decode_block(payload, is_last=True))
        await self._state.executor.run(partial(decoder.validate_audio, is_last=True), bypass_queue=True)
        await self._apply_stored_options()  # an update that preceded the hang-up may not have been polled yet
        self._send_message(await self.handler.process_audio(self._get_position(ended_by)))
        with suppress(ApiError):  # the speaker was erased concurrently
            await self.handler.finalize_evaluation()

    def _get_position(self, ended_by: str | None = None) -> StreamPosition:
        decoder = self._transport.decoder
        return StreamPosition(
            round(decoder.audio_seconds, 2), decoder.get_defects(), get_utc_now() - self.lag, ended_by
        )

    def _send_message(self, message: BaseModel | None) -> None:
        if message:
            self._unsent_messages.append(message)
            self._has_unsent_messages.set()

    async def _send_messages(self) -> None:
        try:
            while await self._has_unsent_messages.wait():
                self._has_unsent_messages.clear()
                while self._unsent_messages:
                    if (message := self._unsent_messages.popleft()) is None:
                        return
                    await self._transport.send_message(message)
        except StreamClosed:  # the receiver reports how the call ended, after the audio that it still has
            pass
        except Exception:
            log.exception("A live call's result could not be sent")
