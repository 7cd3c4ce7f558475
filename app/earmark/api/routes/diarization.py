"""Routes for diarization and its jobs."""

from itertools import chain
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from earmark.api.dependencies import AppStateDependency, GroupName, IdentifyPrincipal
from earmark.audio.upload import SingleAudioUpload, take_upload_bytes
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_group
from earmark.diarization import jobs
from earmark.diarization.blocks import AudioBlock, get_block_seconds, read_blocks
from earmark.diarization.rttm import format_rttm
from earmark.diarization.service import assign_speaker_names, diarize_blocks, get_optional_snapshot
from earmark.groups.service import lock_or_create_group
from earmark.schemas.diarization import Diarisation, DiarizeQuery, Format, Job
from earmark.state.app_state import AppState

router = APIRouter(prefix="/groups/{group}", tags=["conversations"])

DEFAULT_GROUP_NAME = "default"
MAX_SYNCHRONOUS_SECONDS = 301
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/plain": {"schema": {"type": "string"}}}},
    202: {"model": Job, "description": "The job has not finished"},
}


@router.post("/diarize", response_model=Diarisation, responses=RESPONSES, name="diarize")
async def diarize_recording(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    group: GroupName,
    audio: SingleAudioUpload,
    query: Annotated[DiarizeQuery, Query()],
) -> Response:
    """Determine who spoke when. The audio is not retained.

    A recording longer than five minutes, up to two hours, is processed as an asynchronous job.
    For a key that may enroll, the group `default` is created if it does not exist.
    """

    def process_request() -> Response:
        if principal.has_scope("enrol"):
            _create_default_group(state, group)
        group_rate = get_optional_snapshot(state, group)[0].settings["false_match_rate"]
        principal.check_false_match_rate(group_rate, query.false_match_rate)
        blocks = read_blocks(take_upload_bytes(audio[0]), query)
        buffered_blocks: list[AudioBlock] = []
        for block in blocks:
            buffered_blocks.append(block)
            if sum(map(get_block_seconds, buffered_blocks)) > MAX_SYNCHRONOUS_SECONDS:
                job = jobs.submit_job(state, principal, group, chain(buffered_blocks, blocks), query)
                job_path = f"diarizations/{job.id}" + ("?format=rttm" if query.format == "rttm" else "")
                headers = {"Location": f"/v1/groups/{quote(group)}/{job_path}"}
                return JSONResponse(job.model_dump(mode="json"), 202, headers)
        anonymous_result, identities = diarize_blocks(state, principal, group, buffered_blocks, query)
        names = {identity_index: name for identity_index, (_, name) in identities.items()}
        result = assign_speaker_names(principal, anonymous_result, names)
        if query.format == "rttm":
            return _build_rttm_response(result, query.reference)
        return JSONResponse(result.model_dump())

    return await state.executor.bulk.run(process_request)


@router.get("/diarizations/{job}", response_model=Job, responses=RESPONSES)
def get_diarization(
    state: AppStateDependency, principal: IdentifyPrincipal, group: GroupName, job: Id, format: Format = "json"
) -> Response:
    """Get a job's progress or result. With `format=rttm`, a failed job returns an error response."""
    job_response, reference = jobs.read_job(state, principal, group, job)
    if format == "json":
        return JSONResponse(job_response.model_dump(mode="json"))
    if job_response.error:
        raise ApiError(ErrorCode(job_response.error.code), job_response.error.detail, status=409)
    if job_response.result:
        return _build_rttm_response(job_response.result, reference)
    return JSONResponse(job_response.model_dump(mode="json"), 202)


@router.delete("/diarizations/{job}", status_code=204)
def delete_diarization(state: AppStateDependency, _: IdentifyPrincipal, group: GroupName, job: Id) -> None:
    """Cancel a job, or delete its result before it expires."""
    jobs.delete_job(state, group, job)


def _create_default_group(state: AppState, group_name: str) -> None:
    """Let a new installation diarize. Any other missing group is an error, since its name may be mistyped."""
    if group_name != DEFAULT_GROUP_NAME:
        return
    with state.database.read() as session:
        if find_group(session, group_name):
            return
    with state.database.write() as session:
        lock_or_create_group(session, group_name)


def _build_rttm_response(result: Diarisation, reference: str | None) -> Response:
    return PlainTextResponse(format_rttm(result.model_dump()["segments"], reference or "recording"))
