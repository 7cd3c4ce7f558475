"""The route for batch identification."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query

from earmark.access.rate_limits import RateLimiter
from earmark.api.dependencies import AppStateDependency, GroupName, IdentifyPrincipal
from earmark.audio.upload import MultipleAudioUploads
from earmark.base.errors import ApiError
from earmark.pipeline.checks import RecognitionRequest
from earmark.pipeline.uploads import decide_with_engine, recognize_upload
from earmark.schemas.recognition import Batch, EngineQuery, FileError, FileResult

router = APIRouter(tags=["recognition"])


@router.post("/groups/{group}/identify-batch")
async def identify_batch(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    group: GroupName,
    audio: MultipleAudioUploads,
    query: Annotated[EngineQuery, Query()],
) -> Batch:
    """Identify the speaker in each of up to 100 files. An error in one file does not affect the others."""
    request = RecognitionRequest(principal, group, query, "identify")
    decide = partial(decide_with_engine, query)
    file_results: list[FileResult] = []
    for upload in audio:  # each file is queued separately, so that a batch does not starve single requests
        file_result = FileResult(file=upload.filename or "")
        try:
            if file_results:  # each file consumes a token; AuthMiddleware has consumed the first
                await state.get_component(RateLimiter).consume_token(state.database, principal)
            file_result.answer = await state.executor.bulk.run(
                partial(recognize_upload, state, request, upload, decide)
            )
        except ApiError as api_error:
            if api_error.status in (401, 403, 404, 409):  # these apply to the group, and so to every file
                raise
            file_result.error = FileError(code=api_error.code, detail=api_error.detail)
        file_results.append(file_result)
    return Batch(results=file_results)
