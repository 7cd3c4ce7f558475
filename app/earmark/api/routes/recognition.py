"""Routes for identification, verification, fusion, comparison and transcoding."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, File, Header, Query, Response, UploadFile

from earmark.api.dependencies import AppStateDependency, GroupName, IdentifyPrincipal, SpeakerName
from earmark.api.routes.speakers import BINARY_CONTENT
from earmark.audio.transcode import encode_mono_wav
from earmark.audio.upload import SingleAudioUpload, read_waveforms, take_upload_bytes
from earmark.diarization.blocks import read_blocks
from earmark.fraud.synthetic_speech import check_comparison
from earmark.pipeline import fusion
from earmark.pipeline.checks import RecognitionRequest
from earmark.pipeline.uploads import decide_with_engine, recognize_upload
from earmark.recognition.comparison import compare_utterances
from earmark.schemas.recognition import (
    Answer,
    AudioQuery,
    CompareQuery,
    Comparison,
    EngineQuery,
    FusedAnswer,
    FusedScores,
    FuseQuery,
    FuseScores,
)

WAV_MEDIA_TYPE = "audio/wav"

router = APIRouter(tags=["recognition"])
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="Marks a request with the same key and audio as a retry, not a replay"),
]


@router.post("/groups/{group}/identify", name="identify")
async def identify_speaker(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    group: GroupName,
    audio: SingleAudioUpload,
    query: Annotated[EngineQuery, Query()],
) -> Answer:
    """Identify which of the group's speakers, if any, is in the audio. The audio is not retained."""
    request = RecognitionRequest(principal, group, query, "identify")
    decide = partial(decide_with_engine, query)
    return await state.executor.run(lambda: recognize_upload(state, request, audio[0], decide))


@router.post("/groups/{group}/speakers/{speaker}/verify", name="verify")
async def verify_speaker(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    group: GroupName,
    speaker: SpeakerName,
    audio: SingleAudioUpload,
    query: Annotated[EngineQuery, Query()],
    idempotency_key: IdempotencyKey = None,
) -> Answer:
    """Verify that the audio is of the claimed speaker. It is retained only under `update_voiceprints`."""
    request = RecognitionRequest(principal, group, query, "verify", speaker)
    decide = partial(decide_with_engine, query)
    return await state.executor.run(lambda: recognize_upload(state, request, audio[0], decide, idempotency_key))


@router.post("/groups/{group}/fuse", name="fuse")
async def fuse_classifiers(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    group: GroupName,
    audio: SingleAudioUpload,
    query: Annotated[FuseQuery, Query()],
) -> FusedAnswer:
    """Identify the speaker by fusing several of the group's classifiers, and report each classifier's result."""
    request = RecognitionRequest(principal, group, query, "fuse")
    decide = partial(fusion.decide_with_fusion, query)
    return await state.executor.run(lambda: recognize_upload(state, request, audio[0], decide))


@router.post("/fuse")
async def fuse_scores(state: AppStateDependency, _: IdentifyPrincipal, request: FuseScores) -> FusedScores:
    """Fuse scores from your own classifiers. This ranks speakers (closed set) and cannot reject impostors."""
    return await state.executor.run(lambda: fusion.fuse_scores(request))


@router.post("/compare", name="compare")
async def compare_recordings(
    state: AppStateDependency,
    principal: IdentifyPrincipal,
    audio: Annotated[list[UploadFile], File(min_length=2, max_length=2, description="Two recordings")],
    query: Annotated[CompareQuery, Query()],
) -> Comparison:
    """Decide whether two recordings are of the same speaker. Nothing is stored."""
    principal.check_false_match_rate(CompareQuery().false_match_rate, query.false_match_rate)

    def process_request() -> Comparison:
        first_utterance, second_utterance = (waveform.get_utterance() for waveform in read_waveforms(audio, query))
        comparison = compare_utterances(state, first_utterance, second_utterance, query)
        return check_comparison(state, comparison, [first_utterance, second_utterance])

    comparison = await state.executor.run(process_request)
    if principal.can_view_scores:
        return comparison
    return comparison.model_copy(update={"score": None, "probability": None})


@router.post(
    "/transcode",
    response_class=Response,
    responses={200: {"content": {WAV_MEDIA_TYPE: BINARY_CONTENT, "application/octet-stream": BINARY_CONTENT}}},
)
async def transcode_audio(
    state: AppStateDependency, _: IdentifyPrincipal, audio: SingleAudioUpload, query: Annotated[AudioQuery, Query()]
) -> Response:
    """Convert up to two hours of audio to a mono WAV file with the time axis of `diarize`. Nothing is stored.

    The file has a 44-byte header and 16-bit samples at 8 kHz. Channels are mixed, unless `channel` selects one.
    """

    def process_request() -> memoryview:
        blocks = read_blocks(take_upload_bytes(audio[0]), query)
        return encode_mono_wav([waveform.samples for waveform in block.values()] for block in blocks)

    content = await state.executor.bulk.run(process_request)
    return Response(content, headers={"Cache-Control": "no-store"}, media_type=WAV_MEDIA_TYPE)
