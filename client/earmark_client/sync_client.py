"""The blocking client."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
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
    from websockets.sync.client import ClientConnection


def _make_method[**P, T](operation: Callable[P, Operation[T]]) -> Callable[Concatenate[Client, P], T]:
    def call_operation(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run_operation(operation(*args, **kwargs))

    copy_signature(operation, call_operation)
    return call_operation


class Client:
    """A blocking client, which threads may share. Every failed request raises `ServiceError`.

    Args:
        url: The service's base URL, such as `http://127.0.0.1:8000`.
        key: An API key, or None for the routes that need none.
        timeout_s: The timeout of each read and write.
        retry_for_s: The time limit for retrying a request that gets status 429 or 503 with `Retry-After`.
    """

    def __init__(self, url: str, key: str | None, timeout_s: float = 300, retry_for_s: float = RETRY_FOR_S) -> None:
        self._endpoint = Endpoint(url, key, timeout_s)
        self._retry_policy = build_retry_policy(retry_for_s)
        self._http_client = httpx.Client(**self._endpoint.build_http_options())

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

    def speakers(self, group: str, search: str | None = None) -> Iterator[SpeakerSummary]:
        """Iterate over the group's speakers, or those whose name contains `search`."""
        return self._iterate_pages(operations.build_speakers_query(group, search))

    def cases(self, group: str, status: str | None = None, speaker: str | None = None) -> Iterator[CaseSummary]:
        """Iterate over the group's fraud cases, newest first."""
        return self._iterate_pages(operations.build_cases_query(group, status, speaker))

    def failed_calls(self, group: str, speaker: str | None = None) -> Iterator[Voiceprint]:
        """Iterate over the failed verifications whose voiceprints are retained, newest first."""
        return self._iterate_pages(operations.build_failed_calls_query(group, speaker))

    def listed_voices(self, watchlist: str) -> Iterator[ListedVoice]:
        """Iterate over the cases and calls that were put on a watchlist."""
        return self._iterate_pages(operations.build_listed_voices_query(watchlist))

    def held_recordings(self, group: str) -> Iterator[HeldRecording]:
        """Iterate over the recordings that wait for an admin, oldest first."""
        return self._iterate_pages(operations.build_held_recordings_query(group))

    def list_answers(self, group: str, **filters: Unpack[RecordFilter]) -> Iterator[Record]:
        """Iterate over the decision records that match `filters`, newest first."""
        return self._iterate_pages(operations.build_answers_query(group, filters))

    def pages(self, path: str, field: str, **params: object) -> Iterator[Any]:
        """Iterate over the items in `field` of every page of a paginated list."""
        return self._iterate_pages(operations.PageQuery(path, field, params))

    @overload
    def stream(
        self, group: str, frames: Iterable[bytes], **options: Unpack[StreamOptions]
    ) -> Generator[LiveAnswer]: ...

    @overload
    def stream(
        self, group: str, frames: Iterable[bytes | CallUpdate], **options: Unpack[StreamOptions]
    ) -> Generator[LiveMessage]: ...

    def stream(
        self, group: str, frames: Iterable[bytes | CallUpdate], **options: Unpack[StreamOptions]
    ) -> Generator[Any]:
        """Stream a live call, and yield its results between frames. The last result has `ended_by`.

        With `speaker` the caller is verified, and otherwise identified. A `CallUpdate` among the frames changes the
        call. It can add enrollment messages to the results, and an error message if the service rejects it.
        """
        return self._stream_frames(group, frames, options)

    def stream_enrolment(
        self, group: str, speaker: str, frames: Iterable[bytes], **options: Unpack[StreamEnrolOptions]
    ) -> Generator[LiveEnrolment]:
        """Enroll `speaker` from a live call, and yield its progress between frames."""
        return self._stream_frames(group, frames, streaming.build_enrollment_options(speaker, options))

    def close(self) -> None:
        self._http_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_operation[T](self, operation: Operation[T]) -> T:
        step_result = None
        while True:
            try:
                step = operation.send(step_result)
            except StopIteration as stop:
                return stop.value
            step_result = self._perform_step(step)

    def _perform_step(self, step: Step) -> Any:
        match step:
            case SendRequest(allows_retry=True):
                return tenacity.Retrying(**self._retry_policy)(self._send_request, step)
            case SendRequest():
                return self._send_request(step)
            case ReadFiles(files):
                return read_audio_files(files)
            case Sleep(duration_s):
                return time.sleep(duration_s)

    def _send_request(self, step: SendRequest) -> httpx.Response:
        try:
            with self._http_client.stream(step.method, step.path, **step.arguments) as response:
                if step.output is not None and response.is_success:
                    for chunk in response.iter_bytes():
                        step.output.write(chunk)
                else:
                    response.read()
        except httpx.RequestError as error:
            raise make_unreachable_error(self._endpoint.url, error) from None
        if not response.is_success:
            raise parse_error_response(response)
        return response

    def _iterate_pages(self, query: operations.PageQuery | None) -> Iterator[Any]:
        while query:
            items, query = self._run_operation(operations.fetch_page(query))
            yield from items

    def _stream_frames(
        self, group: str, frames: Iterable[bytes | CallUpdate], options: Mapping[str, object]
    ) -> Generator[Any]:
        from websockets.exceptions import ConnectionClosed
        from websockets.sync.client import connect

        handshake = streaming.build_handshake(self._http_client, group, options)
        with ExitStack() as stack:
            with streaming.translate_socket_errors(handshake):
                socket = stack.enter_context(connect(**self._endpoint.build_websocket_options(handshake)))
            outgoing_frames: Iterable[bytes | str] = chain(map(streaming.encode_frame, frames), [streaming.END])
            for frame in outgoing_frames:
                is_last_frame = frame is streaming.END
                try:
                    socket.send(frame)
                except ConnectionClosed:  # the messages already received give the cause
                    is_last_frame = True
                while message := self._receive_message(socket, handshake, block=is_last_frame):
                    yield message
                    if message.get("ended_by"):
                        return

    def _receive_message(self, socket: ClientConnection, handshake: httpx.Request, *, block: bool) -> Json | None:
        with streaming.translate_socket_errors(handshake):
            try:
                return streaming.parse_message(socket.recv(self._endpoint.timeout_s if block else 0))
            except TimeoutError:
                if block:
                    raise
                return None
