"""A client for Earmark's API, in one file that needs only httpx, tenacity and websockets."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote

import httpx
import tenacity

if TYPE_CHECKING:  # only streams need it, and it is slow to import
    from websockets.sync.client import ClientConnection

LOOPBACK = ("localhost", "127.0.0.1", "::1")
RETRY_FOR_S = 30
POLL_S = 1
END = '{"event": "end"}'

Audio = Path | str | bytes  # a file, or its contents
Decision = Literal["match", "unknown", "inconclusive"]
Json = dict[str, Any]


class ServiceError(Exception):
    """The problem's `code` and `detail`. `status` is None where no answer came."""

    def __init__(self, status: int | None, code: str, detail: str, retry_after_s: int | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.retry_after_s = status, code, detail, retry_after_s


class AudioOptions(TypedDict, total=False):
    channel: int | None
    encoding: str | None
    sample_rate: int | None


class _Question(TypedDict, total=False):
    engine: str | None
    false_match_rate: float | None
    top_k: int | None


class Terms(TypedDict, total=False):
    consent: str | None
    consented_at: str | None
    expires_at: str | None


class CallOptions(AudioOptions, _Question, total=False):
    leave_out: str | None
    reference: str | None
    evaluation: bool | None


class EnrolOptions(AudioOptions, Terms, total=False):
    leave_out: str | None
    reference: Sequence[str] | None  # one for all the files, or one for each
    wait: bool | None


class CompareOptions(AudioOptions, total=False):
    false_match_rate: float | None


class DiariseOptions(CompareOptions, total=False):
    speakers: int | None


class _LiveQuestion(_Question, total=False):
    call_id: str | None
    speaker: str | None


class StreamOptions(_LiveQuestion, AudioOptions, total=False):
    pass


class StreamEnrolOptions(AudioOptions, Terms, total=False):
    call_id: str | None


class RegisterOptions(_LiveQuestion, Terms, total=False):
    task: Literal["identify", "verify", "enrol"] | None


class GroupSettings(TypedDict, total=False):
    engine: str | None
    false_match_rate: float | None
    classifiers: list[str] | None
    parameters: dict[str, dict[str, Any]] | None
    mode: str | None
    watchlists: list[str] | None
    replays: Literal["refuse", "flag"] | None
    replay_days: int | None


class Readiness(TypedDict):
    engine: str
    notice: str | None


class Group(TypedDict):
    name: str
    engine: str
    false_match_rate: float
    speakers: int
    revision: int
    trained_revision: int
    training_error: str | None


class _StoredRecording(TypedDict):
    id: str
    held: bool
    reference: str | None
    flags: list[str]
    speech_seconds: float


class Recording(_StoredRecording):
    duplicate: bool
    sounds_like: str | None


class SpeakerSummary(TypedDict):
    speaker: str
    speech_seconds: float
    more_speech_seconds: float
    consent: str | None
    expires_at: str | None


class Speaker(SpeakerSummary):
    recordings: list[_StoredRecording]
    trained: bool


class Enrolled(SpeakerSummary):
    recordings: list[Recording]
    revision: int
    trained: bool


class Candidate(TypedDict):
    speaker: str
    score: float
    probability: float


class Watched(TypedDict):
    watchlist: str
    status: Literal["clear", "hit", "inconclusive", "unchecked"]
    speaker: str | None


class _Outcome(TypedDict):
    decision: Decision
    reason: str | None
    engine: str
    speech_seconds: float


class Answer(_Outcome):
    id: str
    speaker: str | None
    revision: int
    candidates: list[Candidate]
    replay: bool | None
    watchlists: list[Watched]


class Comparison(_Outcome):
    score: float | None
    probability: float | None


class Error(TypedDict):
    code: str
    detail: str


class BatchResult(TypedDict):
    file: str
    answer: Answer | None
    error: Error | None


class Segment(TypedDict):
    start: float
    end: float
    speaker: str
    channel: int


class Voice(TypedDict):
    speaker: str
    enrolled: bool
    speech_seconds: float


class Diarisation(TypedDict):
    seconds: float
    engine: str
    speakers: list[Voice]
    segments: list[Segment]


class _Progress(TypedDict):
    call_id: str
    audio_seconds: float
    ended_by: str | None


class LiveAnswer(Answer, _Progress):
    voice_changed: bool


class LiveEnrolment(_Progress):
    speech_seconds: float
    enrolled: Enrolled | None


class Registered(TypedDict):
    call_id: str
    token: str
    expires_at: str


class Call(_Progress):
    state: Literal["waiting", "live", "ended"]
    decision: Decision | None
    reason: str | None
    speaker: str | None
    voice_changed: bool
    replay: bool | None
    watchlists: dict[str, str]
    recordings: dict[str, list[str]]
    speech_seconds: float


class Client:
    """Options that are None are left to the service. Every failure of a call is a ServiceError.

    A busy service is asked again for up to `retry_for_s`. Threads may share a client.
    """

    def __init__(self, url: str, key: str | None, timeout_s: float = 300, retry_for_s: float = RETRY_FOR_S) -> None:
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServiceError(None, "unauthorized", "An API key is printable ASCII.")
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise ServiceError(None, "invalid_url", f"{url!r} is not a URL such as http://127.0.0.1:8000.")
        self._address, self._timeout_s, self._retry_for_s = base.netloc.decode(), timeout_s, retry_for_s
        self._authorization = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(
            base_url=base,
            headers=self._authorization,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10)),
            trust_env=base.host not in LOOPBACK,  # a proxy cannot reach this machine's loopback
        )

    def ready(self) -> Readiness:
        return self._json(self._once("GET", "/readyz"))

    def status(self) -> Json:
        return self.request("GET", "/v1/status")

    def groups(self) -> list[Group]:
        return list(self.pages("/v1/groups", "groups"))

    def group(self, group: str) -> Group:
        return self.request("GET", _path(group))

    def put_group(self, group: str, **settings: Unpack[GroupSettings]) -> Group:
        return self.request("PUT", _path(group), json=_given(settings))

    def delete_group(self, group: str) -> None:
        self.request("DELETE", _path(group))

    def wait_until_trained(self, group: str) -> Group:
        """Returns once every change made so far is usable, however long that takes, unless training fails."""
        state = self.group(group)
        revision = state["revision"]
        while state["trained_revision"] < revision:
            state = self.request("GET", _path(group), params={"wait": True})
            if state["trained_revision"] < revision and state["training_error"]:
                raise ServiceError(200, "training_failed", state["training_error"])
        return state

    def enrol(self, group: str, speaker: str, files: Sequence[Audio], **options: Unpack[EnrolOptions]) -> Enrolled:
        """All of the files or none, and at most 100."""
        return self._send(f"{_path(group, speaker)}/recordings", files, options)

    def speakers(self, group: str, search: str | None = None) -> Iterator[SpeakerSummary]:
        return self.pages(f"{_path(group)}/speakers", "speakers", search=search)

    def speaker(self, group: str, speaker: str) -> Speaker:
        return self.request("GET", _path(group, speaker))

    def erase_speaker(self, group: str, speaker: str, *, opt_out: bool = False) -> None:
        self.request("DELETE", _path(group, speaker), params={"opt_out": opt_out})

    def erase_recording(self, group: str, speaker: str, recording: str) -> None:
        self.request("DELETE", f"{_path(group, speaker)}/recordings/{_segment('recording', recording)}")

    def confirm_recording(self, group: str, speaker: str, recording: str) -> None:
        self.request("POST", f"{_path(group, speaker)}/recordings/{_segment('recording', recording)}/confirm")

    def export_speaker(self, group: str, speaker: str) -> bytes:
        """A ZIP file of all that is held on the person."""
        return self._retrying("GET", f"{_path(group, speaker)}/export").content

    def identify(self, group: str, file: Audio, **options: Unpack[CallOptions]) -> Answer:
        return self._send(f"{_path(group)}/identify", [file], options)

    def identify_batch(self, group: str, files: Sequence[Audio], **options: Unpack[CallOptions]) -> list[BatchResult]:
        """At most 100 files, each with an answer or an error of its own."""
        return self._send(f"{_path(group)}/identify-batch", files, options)["results"]

    def verify(
        self, group: str, speaker: str, file: Audio, idempotency_key: str | None = None, **options: Unpack[CallOptions]
    ) -> Answer:
        """If you may send the same audio again, give the same `idempotency_key`, or it counts as a replay."""
        headers = {"Idempotency-Key": idempotency_key or str(uuid.uuid4())}
        return self._send(f"{_path(group, speaker)}/verify", [file], options, headers=headers)

    def compare(self, first: Audio, second: Audio, **options: Unpack[CompareOptions]) -> Comparison:
        return self._send("/v1/compare", [first, second], options)

    def diarize(
        self,
        group: str,
        file: Audio,
        on_progress: Callable[[float], None] | None = None,
        **options: Unpack[DiariseOptions],
    ) -> Diarisation:
        """Waits for a long recording's job, whose progress runs from 0 to 1."""
        job = self._send(f"{_path(group)}/diarize", [file], options)
        if "segments" in job:
            return job
        while job["state"] not in ("done", "failed"):
            if on_progress:
                on_progress(job["progress"])
            time.sleep(POLL_S)
            job = self.request("GET", f"{_path(group)}/diarizations/{job['id']}")
        if job["error"]:
            raise ServiceError(200, job["error"]["code"], job["error"]["detail"])
        return job["result"]

    def stream(self, group: str, frames: Iterable[bytes], **options: Unpack[StreamOptions]) -> Iterator[LiveAnswer]:
        """Send a live call, and yield its answers between frames. A `speaker` is verified. The last has `ended_by`."""
        return self._stream(group, frames, options)

    def stream_enrolment(
        self, group: str, speaker: str, frames: Iterable[bytes], **options: Unpack[StreamEnrolOptions]
    ) -> Iterator[LiveEnrolment]:
        return self._stream(group, frames, {**options, "task": "enrol", "speaker": speaker})

    def register_call(self, group: str, **options: Unpack[RegisterOptions]) -> Registered:
        """A token with which a browser, Twilio or Asterisk can stream one call."""
        return self.request("POST", f"{_path(group)}/calls", json=_given(options))

    def call(self, group: str, call_id: str) -> Call:
        return self.request("GET", f"{_path(group)}/calls/{_segment('call_id', call_id)}")

    def set_webhook(self, group: str, url: str) -> str:
        """Returns the new signing secret."""
        return self.request("PUT", f"{_path(group)}/webhook", json={"url": url})["secret"]

    def delete_webhook(self, group: str) -> None:
        self.request("DELETE", f"{_path(group)}/webhook")

    def create_key(self, rights: Mapping[str, object]) -> Json:
        return self.request("POST", "/v1/keys", json=rights)

    def keys(self) -> list[Json]:
        return self.request("GET", "/v1/keys")["keys"]

    def revoke_key(self, key_id: str) -> None:
        self.request("DELETE", f"/v1/keys/{_segment('key_id', key_id)}")

    def request(self, method: str, path: str, **request: Any) -> Any:
        """Any other call of the API, with httpx's arguments."""
        return self._json(self._retrying(method, path, **request))

    def pages(self, path: str, field: str, **params: object) -> Iterator[Any]:
        """Every item of a paged list."""
        while True:
            page = self.request("GET", path, params=_given(params))
            yield from page[field]
            if not page["next"]:
                return
            params["after"] = page["next"]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, path: str, files: Sequence[Audio], options: Mapping[str, object], **request: Any) -> Any:
        if isinstance(files, str | bytes):
            raise TypeError("`files` is a list of files")
        audio = [("audio", _named(file)) for file in files]
        return self.request("POST", path, files=audio, params=_given(options), **request)

    def _retrying(self, method: str, path: str, **request: Any) -> httpx.Response:
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            wait=tenacity.wait_combine(_as_asked, tenacity.wait_random(0, 0.5)),
            stop=tenacity.stop_before_delay(self._retry_for_s),
            reraise=True,
        )
        return retry(self._once, method, path, **request)

    def _once(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            reply = self._http.request(method, path, **request)
        except httpx.RequestError as error:
            raise self._unreachable(error) from None
        if not reply.is_success:
            raise self._refusal(reply)
        return reply

    def _json(self, reply: httpx.Response) -> Any:
        if reply.status_code == 204:
            return None
        if _media_type(reply) != "application/json":
            raise self._refusal(reply)
        return reply.json()

    def _stream(self, group: str, frames: Iterable[bytes], options: Mapping[str, object]) -> Iterator[Any]:
        from websockets.exceptions import ConnectionClosed

        with ExitStack() as stack:
            socket = self._connect(stack, f"{_path(group)}/stream", options)
            sending: Iterable[bytes | str] = chain(frames, [END])
            for frame in sending:
                is_over = frame is END
                try:
                    socket.send(frame)
                except ConnectionClosed:  # what it sent before it closed says why
                    is_over = True
                while message := self._receive(socket, wait=is_over):
                    yield message
                    if message["ended_by"]:
                        return

    def _connect(self, stack: ExitStack, path: str, options: Mapping[str, object]) -> ClientConnection:
        from websockets.exceptions import InvalidStatus, WebSocketException
        from websockets.sync.client import connect

        url = "ws" + str(self._http.build_request("GET", path, params=_given(options)).url).removeprefix("http")
        proxy: Literal[True] | None = True if self._http.trust_env else None
        try:
            return stack.enter_context(
                connect(url, additional_headers=self._authorization, proxy=proxy, max_queue=None)
            )
        except InvalidStatus as error:
            refusal = error.response
            reply = httpx.Response(
                refusal.status_code, headers=[*refusal.headers.raw_items()], content=bytes(refusal.body)
            )
            raise self._refusal(reply) from None
        except (OSError, WebSocketException) as error:
            raise self._unreachable(error) from None

    def _receive(self, socket: ClientConnection, *, wait: bool) -> Json | None:
        from websockets.exceptions import ConnectionClosed

        try:
            message = json.loads(socket.recv(self._timeout_s if wait else 0))
        except (TimeoutError, ConnectionClosed) as error:
            if isinstance(error, TimeoutError) and not wait:
                return None
            raise self._unreachable(error) from None
        if message["event"] == "error":
            raise ServiceError(message["status"], message["code"], message["detail"])
        return message

    def _unreachable(self, error: Exception) -> ServiceError:
        return ServiceError(None, "unreachable", f"No answer from {self._address}: {error}.")

    def _refusal(self, reply: httpx.Response) -> ServiceError:
        wait = reply.headers.get("retry-after", "")
        wait_s = int(wait) if wait.isascii() and wait.isdigit() else None
        if _media_type(reply) == "application/problem+json":
            with suppress(ValueError, KeyError, TypeError):
                return ServiceError(reply.status_code, reply.json()["code"], reply.json()["detail"], wait_s)
        detail = f"{self._address} answered {reply.status_code} {reply.reason_phrase}, but not as Earmark does."
        return ServiceError(reply.status_code, "unexpected_answer", detail, wait_s)


def _is_passing(error: BaseException) -> bool:
    """A throttled speaker is an answer for the caller to hear, not a fault to wait out."""
    if not isinstance(error, ServiceError) or error.code == "speaker_throttled":
        return False
    return error.status in (429, 503) and error.retry_after_s is not None


def _as_asked(state: tenacity.RetryCallState) -> float:
    return getattr(state.outcome and state.outcome.exception(), "retry_after_s", 0)


def _media_type(reply: httpx.Response) -> str:
    return reply.headers.get("content-type", "").partition(";")[0]


def _named(file: Audio) -> tuple[str, bytes]:
    if isinstance(file, bytes):
        return "audio", file
    try:
        return os.fsencode(Path(file).name).decode(errors="replace"), Path(file).read_bytes()
    except OSError as error:
        raise ServiceError(None, "unreadable_file", f"The file cannot be read: {error.strerror}.") from None


def _given(options: Mapping[str, object]) -> Json:
    return {name: value for name, value in options.items() if value is not None}


def _path(group: str, speaker: str | None = None) -> str:
    path = f"/v1/groups/{_segment('group', group)}"
    return path if speaker is None else f"{path}/speakers/{_segment('speaker', speaker)}"


def _segment(kind: str, name: str) -> str:
    # The server decodes %2F before routing, so a slash would address something else.
    if not name or "/" in name or name.encode(errors="replace").decode() != name:
        raise ServiceError(None, "invalid_request", f"path.{kind}: {name!r} must be text without a slash")
    return quote(name, safe="").replace(".", "%2E")  # or ".." would be resolved as a path
