"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Concatenate, Self, Unpack, overload

import httpx
import tenacity

from earmark_client import operations, streaming
from earmark_client.encoding import read_audio_files
from earmark_client.endpoint import Endpoint
from earmark_client.errors import make_unreachable_error, parse_error_response
from earmark_client.options import CallUpdate, RecordFilter, StreamEnrolOptions, StreamOptions
from earmark_client.results import (
    CaseSummary,
    HeldRecording,
    Json,
    ListedVoice,
    LiveAnswer,
    LiveEnrolment,
    LiveMessage,
    Record,
    SpeakerSummary,
    Voiceprint,
)
from earmark_client.retry import RETRY_FOR_S, build_retry_policy
from earmark_client.steps import Operation, ReadFiles, SendRequest, Sleep, Step, copy_signature

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

type Frames[FrameT] = AsyncIterable[FrameT] | Iterable[FrameT]


def _make_method[**P, T](
    operation: Callable[P, Operation[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    async def call_operation(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run_operation(operation(*args, **kwargs))

    copy_signature(operation, call_operation)
    return call_operation


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. The tasks of one event loop may share it."""

    def __init__(self, url: str, key: str | None, timeout_s: float = 300, retry_for_s: float = RETRY_FOR_S) -> None:
        self._endpoint = Endpoint(url, key, timeout_s)
        self._retry_policy = build_retry_policy(retry_for_s)
        self._http_client = httpx.AsyncClient(**self._endpoint.build_http_options())

    ready = _make_method(operations.get_readiness)
    status = _make_method(operations.get_status)
    groups = _make_method(operations.list_groups)
    group = _make_method(operations.get_group)
    put_group = _make_method(operations.put_group)
    delete_group = _make_method(operations.delete_group)
    wait_until_trained = _make_method(operations.wait_until_trained)
    enrol = _make_method(operations.enroll_speaker)
    speaker = _make_method(operations.get_speaker)
    erase_speaker = _make_method(operations.erase_speaker)
    erase_recording = _make_method(operations.erase_recording)
    confirm_recording = _make_method(operations.confirm_recording)
    enrol_from_archive = _make_method(operations.enroll_from_archive)
    download_recording = _make_method(operations.download_recording)
    undo_voiceprint_updates = _make_method(operations.undo_voiceprint_updates)
    export_speaker = _make_method(operations.export_speaker)
    identify = _make_method(operations.identify_speaker)
    identify_batch = _make_method(operations.identify_batch)
    verify = _make_method(operations.verify_speaker)
    compare = _make_method(operations.compare_recordings)
    diarize = _make_method(operations.diarize_recording)
    register_call = _make_method(operations.register_call)
    call = _make_method(operations.get_call)
    update_call = _make_method(operations.update_call)
    case = _make_method(operations.get_case)
    set_case_status = _make_method(operations.set_case_status)
    add_case_to_watchlist = _make_method(operations.add_case_to_watchlist)
    failed_call = _make_method(operations.get_failed_call)
    erase_failed_call = _make_method(operations.erase_failed_call)
    add_call_to_watchlist = _make_method(operations.add_call_to_watchlist)
    search_voice = _make_method(operations.search_voice)
    search_similar_calls = _make_method(operations.search_similar_calls)
    erase_listed_voice = _make_method(operations.erase_listed_voice)
    set_webhook = _make_method(operations.set_webhook)
    delete_webhook = _make_method(operations.delete_webhook)
    get_answer = _make_method(operations.get_answer)
    mark_answer = _make_method(operations.mark_answer)
    unmark_answer = _make_method(operations.unmark_answer)
    summarize_answers = _make_method(operations.summarize_answers)
    export_answers = _make_method(operations.export_answers)
    create_key = _make_method(operations.create_key)
    keys = _make_method(operations.list_keys)
    revoke_key = _make_method(operations.revoke_key)
    request = _make_method(operations.request_json)

    def speakers(self, group: str, search: str | None = None) -> AsyncIterator[SpeakerSummary]:
        """Iterate over the group's speakers, or those whose name contains `search`."""
        return self._iterate_pages(operations.build_speakers_query(group, search))

    def cases(self, group: str, status: str | None = None, speaker: str | None = None) -> AsyncIterator[CaseSummary]:
        """Iterate over the group's fraud cases, newest first."""
        return self._iterate_pages(operations.build_cases_query(group, status, speaker))

    def failed_calls(self, group: str, speaker: str | None = None) -> AsyncIterator[Voiceprint]:
        """Iterate over the failed verifications whose voiceprints are retained, newest first."""
        return self._iterate_pages(operations.build_failed_calls_query(group, speaker))

    def listed_voices(self, watchlist: str) -> AsyncIterator[ListedVoice]:
        """Iterate over the cases and calls that were put on a watchlist."""
        return self._iterate_pages(operations.build_listed_voices_query(watchlist))

    def held_recordings(self, group: str) -> AsyncIterator[HeldRecording]:
        """Iterate over the recordings that wait for an admin, oldest first."""
        return self._iterate_pages(operations.build_held_recordings_query(group))

    def list_answers(self, group: str, **filters: Unpack[RecordFilter]) -> AsyncIterator[Record]:
        """Iterate over the decision records that match `filters`, newest first."""
        return self._iterate_pages(operations.build_answers_query(group, filters))

    def pages(self, path: str, field: str, **params: object) -> AsyncIterator[Any]:
        """Iterate over the items in `field` of every page of a paginated list."""
        return self._iterate_pages(operations.PageQuery(path, field, params))

    @overload
    def stream(
        self, group: str, frames: Frames[bytes], **options: Unpack[StreamOptions]
    ) -> AsyncGenerator[LiveAnswer]: ...

    @overload
    def stream(
        self, group: str, frames: Frames[bytes | CallUpdate], **options: Unpack[StreamOptions]
    ) -> AsyncGenerator[LiveMessage]: ...

    def stream(
        self, group: str, frames: Frames[bytes | CallUpdate], **options: Unpack[StreamOptions]
    ) -> AsyncGenerator[Any]:
        """Stream a live call, and yield its results as they arrive. The last result has `ended_by`.

        With `speaker` the caller is verified, and otherwise identified. A `CallUpdate` among the frames changes the
        call. It can add enrollment messages to the results, and an error message if the service rejects it.
        """
        return self._stream_frames(group, frames, options)

    def stream_enrolment(
        self, group: str, speaker: str, frames: Frames[bytes], **options: Unpack[StreamEnrolOptions]
    ) -> AsyncGenerator[LiveEnrolment]:
        """Enroll `speaker` from a live call, and yield its progress as it arrives."""
        return self._stream_frames(group, frames, streaming.build_enrollment_options(speaker, options))

    async def close(self) -> None:
        await self._http_client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_operation[T](self, operation: Operation[T]) -> T:
        step_result = None
        while True:
            try:
                step = operation.send(step_result)
            except StopIteration as stop:
                return stop.value
            step_result = await self._perform_step(step)

    async def _perform_step(self, step: Step) -> Any:
        match step:
            case SendRequest(allows_retry=True):
                return await tenacity.AsyncRetrying(**self._retry_policy)(self._send_request, step)
            case SendRequest():
                return await self._send_request(step)
            case ReadFiles(files):
                return await asyncio.to_thread(read_audio_files, files)
            case Sleep(duration_s):
                return await asyncio.sleep(duration_s)

    async def _send_request(self, step: SendRequest) -> httpx.Response:
        try:
            async with self._http_client.stream(step.method, step.path, **step.arguments) as response:
                if step.output is not None and response.is_success:
                    async for chunk in response.aiter_bytes():
                        await asyncio.to_thread(step.output.write, chunk)
                else:
                    await response.aread()
        except httpx.RequestError as error:
            raise make_unreachable_error(self._endpoint.url, error) from None
        if not response.is_success:
            raise parse_error_response(response)
        return response

    async def _iterate_pages(self, query: operations.PageQuery | None) -> AsyncIterator[Any]:
        while query:
            items, query = await self._run_operation(operations.fetch_page(query))
            for item in items:
                yield item

    async def _stream_frames(
        self, group: str, frames: Frames[bytes | CallUpdate], options: Mapping[str, object]
    ) -> AsyncGenerator[Any]:
        from websockets.asyncio.client import connect

        handshake = streaming.build_handshake(self._http_client, group, options)
        async with AsyncExitStack() as stack:
            with streaming.translate_socket_errors(handshake):
                socket = await stack.enter_async_context(connect(**self._endpoint.build_websocket_options(handshake)))
            sender = asyncio.create_task(_send_frames(socket, frames))
            stack.push_async_callback(_cancel_task, sender)
            while True:
                yield (message := await self._receive_message(socket, handshake, sender))
                if message.get("ended_by"):
                    return

    async def _receive_message(
        self, socket: ClientConnection, handshake: httpx.Request, sender: asyncio.Task[None]
    ) -> Json:
        receiver = asyncio.create_task(socket.recv())
        try:
            # The timeout starts after the last frame, because a call without speech produces no messages.
            await asyncio.wait([receiver, sender], return_when=asyncio.FIRST_COMPLETED)
            if sender.done():
                sender.result()  # propagates an exception from the application's frame iterator
            with streaming.translate_socket_errors(handshake):
                return streaming.parse_message(await asyncio.wait_for(receiver, self._endpoint.timeout_s))
        finally:
            await _cancel_task(receiver)


async def _send_frames(socket: ClientConnection, frames: Frames[bytes | CallUpdate]) -> None:
    from websockets.exceptions import ConnectionClosed

    # Only `send` is guarded: `frames` may read another WebSocket, whose ConnectionClosed must propagate.
    async for frame in _append_end_frame(frames):
        try:
            await socket.send(frame)
        except ConnectionClosed:  # the messages already received give the cause
            return
        await asyncio.sleep(0)  # `send` yields to the event loop only when the write buffer is full


async def _append_end_frame(frames: Frames[bytes | CallUpdate]) -> AsyncIterator[bytes | str]:
    if isinstance(frames, AsyncIterable):
        async for frame in frames:
            yield streaming.encode_frame(frame)
    else:
        for frame in frames:
            yield streaming.encode_frame(frame)
    yield streaming.END


async def _cancel_task(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
