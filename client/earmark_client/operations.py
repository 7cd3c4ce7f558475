"""The HTTP operations, without I/O: each is a generator that yields steps, receives their results and returns its own.

`Client` and `AsyncClient` expose each operation as a method with the same parameters and docstring.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Literal, Unpack

import httpx

from earmark_client.encoding import build_path, omit_none
from earmark_client.errors import ServiceError, get_media_type, parse_error_response
from earmark_client.options import (
    ArchiveOptions,
    Audio,
    CallOptions,
    CallUpdate,
    CompareOptions,
    DiariseOptions,
    EnrolOptions,
    GroupSettings,
    ListingOptions,
    RecordFilter,
    RegisterOptions,
    VoiceSearchOptions,
)
from earmark_client.results import (
    Answer,
    ArchiveEnrollment,
    BatchResult,
    Call,
    Case,
    Comparison,
    Diarisation,
    Enrolled,
    Group,
    Json,
    ListedVoice,
    Mark,
    Readiness,
    Record,
    RecordSummary,
    Registered,
    Speaker,
    Voiceprint,
    VoiceSearchResult,
)
from earmark_client.steps import Operation, ReadFiles, SendRequest, Sleep

POLL_S = 1

GROUP_PATH = "/v1/groups/{group}"
SPEAKER_PATH = GROUP_PATH + "/speakers/{speaker}"
ANSWER_PATH = GROUP_PATH + "/answers/{answer}"
CASE_PATH = GROUP_PATH + "/cases/{case}"
FAILED_CALL_PATH = GROUP_PATH + "/failed-calls/{call}"
RECORDING_PATH = SPEAKER_PATH + "/recordings/{recording}"


@dataclass(frozen=True)
class PageQuery:
    """One page of a paginated list, whose items are in the response's `field`."""

    path: str
    field: str
    params: Mapping[str, object]


def request_json(method: str, path: str, **request: Any) -> Operation[Any]:
    """Send any request, with httpx's keyword arguments. Return its JSON body, or None for status 204."""
    return _parse_json((yield SendRequest(method, path, request)))


def fetch_page(query: PageQuery) -> Operation[tuple[list[Any], PageQuery | None]]:
    """Return a page's items, and the query for the next page if there is one."""
    page = yield from request_json("GET", query.path, params=omit_none(query.params))
    next_query = replace(query, params={**query.params, "after": page["next"]}) if page["next"] else None
    return page[query.field], next_query


def get_readiness() -> Operation[Readiness]:
    """Check that the service is ready, without retries."""
    return _parse_json((yield SendRequest("GET", "/readyz", allows_retry=False)))


def get_status() -> Operation[Json]:
    """Return the deployment's workers, training backlog and latencies."""
    return request_json("GET", "/v1/status")


def list_groups() -> Operation[list[Group]]:
    """Return the groups that the key may use."""
    groups: list[Group] = []
    query: PageQuery | None = PageQuery("/v1/groups", "groups", {})
    while query:
        items, query = yield from fetch_page(query)
        groups += items
    return groups


def get_group(group: str) -> Operation[Group]:
    return request_json("GET", build_path(GROUP_PATH, group=group))


def put_group(group: str, **settings: Unpack[GroupSettings]) -> Operation[Group]:
    """Create a group, or change the given settings."""
    return request_json("PUT", build_path(GROUP_PATH, group=group), json=omit_none(settings))


def delete_group(group: str) -> Operation[None]:
    """Erase a group with its speakers, recordings and models."""
    yield from request_json("DELETE", build_path(GROUP_PATH, group=group))


def wait_until_trained(group: str) -> Operation[Group]:
    """Wait, with no timeout, until all changes so far are trained. Raises `training_failed` if training fails."""
    state = yield from get_group(group)
    revision = state["revision"]
    while state["trained_revision"] < revision:
        state = yield from request_json("GET", build_path(GROUP_PATH, group=group), params={"wait": True})
        if state["trained_revision"] < revision and state["training_error"]:
            raise ServiceError(200, "training_failed", state["training_error"])
    return state


def enroll_speaker(
    group: str, speaker: str, files: Sequence[Audio], **options: Unpack[EnrolOptions]
) -> Operation[Enrolled]:
    """Store up to 100 recordings atomically."""
    return _upload_audio(build_path(SPEAKER_PATH + "/recordings", group=group, speaker=speaker), files, options)


def enroll_from_archive(
    group: str, speaker: str, files: Sequence[Audio], **options: Unpack[ArchiveOptions]
) -> Operation[ArchiveEnrollment]:
    """Enroll the voice that up to 10 mono calls share, without agents and prompts."""
    return _upload_audio(build_path(SPEAKER_PATH + "/archive", group=group, speaker=speaker), files, options)


def build_held_recordings_query(group: str) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/held-recordings", group=group), "recordings", {})


def build_speakers_query(group: str, search: str | None) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/speakers", group=group), "speakers", {"search": search})


def get_speaker(group: str, speaker: str) -> Operation[Speaker]:
    return request_json("GET", build_path(SPEAKER_PATH, group=group, speaker=speaker))


def erase_speaker(group: str, speaker: str, *, opt_out: bool = False) -> Operation[None]:
    """Erase a speaker. With `opt_out`, the name cannot be enrolled again."""
    path = build_path(SPEAKER_PATH, group=group, speaker=speaker)
    yield from request_json("DELETE", path, params={"opt_out": opt_out})


def erase_recording(group: str, speaker: str, recording: str) -> Operation[None]:
    yield from request_json("DELETE", build_path(RECORDING_PATH, group=group, speaker=speaker, recording=recording))


def confirm_recording(group: str, speaker: str, recording: str) -> Operation[None]:
    """Release a held recording for training."""
    path = build_path(RECORDING_PATH + "/confirm", group=group, speaker=speaker, recording=recording)
    yield from request_json("POST", path)


def download_recording(group: str, speaker: str, recording: str) -> Operation[bytes]:
    """Return a recording as FLAC."""
    path = build_path(RECORDING_PATH + "/audio", group=group, speaker=speaker, recording=recording)
    return (yield SendRequest("GET", path)).content


def undo_voiceprint_updates(group: str, speaker: str | None = None, since: str | None = None) -> Operation[int]:
    """Erase the calls that `update_voiceprints` added, by default for every speaker. Return their number."""
    path, params = build_path(GROUP_PATH + "/voiceprint-updates", group=group), {"speaker": speaker, "since": since}
    return (yield from request_json("DELETE", path, params=omit_none(params)))["erased_recordings"]


def export_speaker(group: str, speaker: str) -> Operation[bytes]:
    """Return a ZIP archive of all data stored about a speaker."""
    response = yield SendRequest("GET", build_path(SPEAKER_PATH + "/export", group=group, speaker=speaker))
    return response.content


def identify_speaker(group: str, file: Audio, **options: Unpack[CallOptions]) -> Operation[Answer]:
    """Identify the speaker of `file` among the group's speakers."""
    return _upload_audio(build_path(GROUP_PATH + "/identify", group=group), [file], options)


def identify_batch(group: str, files: Sequence[Audio], **options: Unpack[CallOptions]) -> Operation[list[BatchResult]]:
    """Identify up to 100 files. Each has its own result or error."""
    batch = yield from _upload_audio(build_path(GROUP_PATH + "/identify-batch", group=group), files, options)
    return batch["results"]


def verify_speaker(
    group: str, speaker: str, file: Audio, idempotency_key: str | None = None, **options: Unpack[CallOptions]
) -> Operation[Answer]:
    """Verify a claimed identity. Resend the same audio with the same `idempotency_key`, or it counts as a replay."""
    path = build_path(SPEAKER_PATH + "/verify", group=group, speaker=speaker)
    return _upload_audio(path, [file], options, headers={"Idempotency-Key": idempotency_key or str(uuid.uuid4())})


def compare_recordings(first: Audio, second: Audio, **options: Unpack[CompareOptions]) -> Operation[Comparison]:
    """Decide whether two recordings have the same speaker."""
    return _upload_audio("/v1/compare", [first, second], options)


def diarize_recording(
    group: str, file: Audio, on_progress: Callable[[float], None] | None = None, **options: Unpack[DiariseOptions]
) -> Operation[Diarisation]:
    """Diarize a recording. A long one becomes a job, which is polled; `on_progress` receives values from 0 to 1."""
    job = yield from _upload_audio(build_path(GROUP_PATH + "/diarize", group=group), [file], options)
    if "segments" in job:
        return job
    job_path = build_path(GROUP_PATH + "/diarizations/{job}", group=group, job=job["id"])
    while job["state"] not in ("done", "failed"):
        if on_progress:
            on_progress(job["progress"])
        yield Sleep(POLL_S)
        job = yield from request_json("GET", job_path)
    if job["error"]:
        raise ServiceError(200, job["error"]["code"], job["error"]["detail"])
    return job["result"]


def register_call(group: str, **options: Unpack[RegisterOptions]) -> Operation[Registered]:
    """Create a token with which a browser, Twilio or Asterisk can stream one call."""
    return request_json("POST", build_path(GROUP_PATH + "/calls", group=group), json=omit_none(options))


def get_call(group: str, call_id: str) -> Operation[Call]:
    """Return a live call's state and latest result."""
    return request_json("GET", build_path(GROUP_PATH + "/calls/{call_id}", group=group, call_id=call_id))


def update_call(group: str, call_id: str, **changes: Unpack[CallUpdate]) -> Operation[Call]:
    """Change a live call's claim, task, consent or other options, and return its result for the speech so far."""
    path = build_path(GROUP_PATH + "/calls/{call_id}", group=group, call_id=call_id)
    return request_json("PATCH", path, json=dict(changes))


def build_cases_query(group: str, status: str | None, speaker: str | None) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/cases", group=group), "cases", {"status": status, "speaker": speaker})


def get_case(group: str, case: str) -> Operation[Case]:
    """Return a fraud case with its failed calls and enrollments."""
    return request_json("GET", build_path(CASE_PATH, group=group, case=case))


def set_case_status(group: str, case: str, status: Literal["open", "confirmed", "dismissed"]) -> Operation[Case]:
    return request_json("PATCH", build_path(CASE_PATH, group=group, case=case), json={"status": status})


def add_case_to_watchlist(group: str, case: str, **options: Unpack[ListingOptions]) -> Operation[ListedVoice]:
    """Copy a case's voiceprints to one of the group's watchlists."""
    return request_json("POST", build_path(CASE_PATH + "/watchlist", group=group, case=case), json=omit_none(options))


def build_failed_calls_query(group: str, speaker: str | None) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/failed-calls", group=group), "calls", {"speaker": speaker})


def get_failed_call(group: str, call: str) -> Operation[Voiceprint]:
    """Return a retained failed call. `call` is its ID, or the ID of its last answer."""
    return request_json("GET", build_path(FAILED_CALL_PATH, group=group, call=call))


def erase_failed_call(group: str, call: str) -> Operation[None]:
    """Erase a failed call's voiceprint, and its copies on watchlists."""
    yield from request_json("DELETE", build_path(FAILED_CALL_PATH, group=group, call=call))


def add_call_to_watchlist(group: str, call: str, **options: Unpack[ListingOptions]) -> Operation[ListedVoice]:
    """Copy a failed call's voiceprint to one of the group's watchlists."""
    path = build_path(FAILED_CALL_PATH + "/watchlist", group=group, call=call)
    return request_json("POST", path, json=omit_none(options))


def search_voice(group: str, file: Audio, **options: Unpack[VoiceSearchOptions]) -> Operation[VoiceSearchResult]:
    """Search the group's retained calls and enrollments for the voice in `file`."""
    return _upload_audio(build_path(GROUP_PATH + "/voice-search", group=group), [file], options)


def search_similar_calls(
    group: str, call: str, false_match_rate: float | None = None, limit: int | None = None
) -> Operation[VoiceSearchResult]:
    """Search the group's retained calls and enrollments for the voice of a failed call."""
    path = build_path(FAILED_CALL_PATH + "/similar", group=group, call=call)
    return request_json("GET", path, params=omit_none({"false_match_rate": false_match_rate, "limit": limit}))


def build_listed_voices_query(watchlist: str) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/listed-voices", group=watchlist), "voices", {})


def erase_listed_voice(watchlist: str, name: str) -> Operation[None]:
    """Remove a case or a call from a watchlist."""
    yield from request_json("DELETE", build_path(GROUP_PATH + "/listed-voices/{name}", group=watchlist, name=name))


def set_webhook(group: str, url: str) -> Operation[str]:
    """Set the group's webhook URL, and return its new signing secret."""
    webhook = yield from request_json("PUT", build_path(GROUP_PATH + "/webhook", group=group), json={"url": url})
    return webhook["secret"]


def delete_webhook(group: str) -> Operation[None]:
    yield from request_json("DELETE", build_path(GROUP_PATH + "/webhook", group=group))


def build_answers_query(group: str, filters: RecordFilter) -> PageQuery:
    return PageQuery(build_path(GROUP_PATH + "/answers", group=group), "answers", filters)


def get_answer(group: str, answer_id: str) -> Operation[Record]:
    """Return a decision record."""
    return request_json("GET", build_path(ANSWER_PATH, group=group, answer=answer_id))


def mark_answer(group: str, answer_id: str, mark: Mark) -> Operation[Record]:
    """Mark a decision's caller as confirmed `fraud` or `genuine`."""
    return request_json("PUT", build_path(ANSWER_PATH + "/mark", group=group, answer=answer_id), json={"mark": mark})


def unmark_answer(group: str, answer_id: str) -> Operation[None]:
    yield from request_json("DELETE", build_path(ANSWER_PATH + "/mark", group=group, answer=answer_id))


def summarize_answers(group: str, **filters: Unpack[RecordFilter]) -> Operation[RecordSummary]:
    """Count the decisions, reasons and confirmed errors of the records that match `filters`."""
    return request_json("GET", build_path(GROUP_PATH + "/answers/summary", group=group), params=omit_none(filters))


def export_answers(group: str, output: IO[bytes], **filters: Unpack[RecordFilter]) -> Operation[None]:
    """Stream the records that match `filters` to `output` as CSV. After a `ServiceError`, `output` is incomplete."""
    path = build_path(GROUP_PATH + "/answers/export", group=group)
    response = yield SendRequest("GET", path, {"params": omit_none(filters)}, output=output)
    if get_media_type(response) != "text/csv":
        raise parse_error_response(response)


def create_key(rights: Mapping[str, object]) -> Operation[Json]:
    """Create an API key. `rights` is the body of `POST /v1/keys`."""
    return request_json("POST", "/v1/keys", json=rights)


def list_keys() -> Operation[list[Json]]:
    return (yield from request_json("GET", "/v1/keys"))["keys"]


def revoke_key(key_id: str) -> Operation[None]:
    yield from request_json("DELETE", build_path("/v1/keys/{key_id}", key_id=key_id))


def _upload_audio(path: str, files: Sequence[Audio], options: Mapping[str, object], **request: Any) -> Operation[Any]:
    multipart_files = yield ReadFiles(files)
    return (yield from request_json("POST", path, files=multipart_files, params=omit_none(options), **request))


def _parse_json(response: httpx.Response) -> Any:
    if response.status_code == 204:
        return None
    if get_media_type(response) != "application/json":
        raise parse_error_response(response)
    return response.json()
