"""Routes for speakers and their recordings."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import select

from earmark.access.audit import commit_audit_event
from earmark.access.throttle import reset_throttle
from earmark.api.dependencies import (
    AdminPrincipal,
    AppStateDependency,
    EnrollPrincipal,
    GroupName,
    Pagination,
    SpeakerName,
)
from earmark.audio.upload import MultipleAudioUploads, read_waveforms
from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.speakers import Speaker, build_name_filter
from earmark.enrollment import archive, enroll, review
from earmark.enrollment import speakers as service
from earmark.groups.service import wait_until_trained
from earmark.schemas.groups import Name
from earmark.schemas.speakers import (
    ArchiveEnrollment,
    ArchiveQuery,
    Enrolled,
    EnrollQuery,
    RecordingState,
    SpeakerPage,
    SpeakerState,
    Terms,
)
from earmark.state.app_state import AppState
from earmark.training import opt_outs

FLAC_MEDIA_TYPE = "audio/flac"
BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}

router = APIRouter(prefix="/groups/{group}/speakers", tags=["speakers"])


@router.post("/{speaker}/recordings", status_code=201, name="enrol")
async def enroll_speaker(
    state: AppStateDependency,
    principal: EnrollPrincipal,
    group: GroupName,
    speaker: SpeakerName,
    audio: MultipleAudioUploads,
    query: Annotated[EnrollQuery, Query()],
) -> Enrolled:
    """Store a speaker's recordings atomically, creating the speaker and the group if necessary."""
    if query.dry_run:  # it would test voices against the speaker without the limit on held recordings
        principal.require_scope("admin", group)
    response = await state.executor.bulk.run(
        lambda: enroll.enroll_speaker(
            state, principal, group, speaker, read_waveforms(audio, query), query, dry_run=query.dry_run
        )
    )
    if query.wait and not query.dry_run:
        await _wait_for_enrollment(state, group, response)
    return response


@router.post("/{speaker}/archive")
async def enroll_from_archive(
    state: AppStateDependency,
    principal: AdminPrincipal,
    group: GroupName,
    speaker: SpeakerName,
    audio: archive.ArchiveUploads,
    query: Annotated[ArchiveQuery, Query()],
) -> ArchiveEnrollment:
    """Enroll the voice that a customer's mono calls share, without agents and prompts. A call without it is held."""
    response = await state.executor.bulk.run(
        lambda: archive.enroll_from_archive(state, principal, group, speaker, read_waveforms(audio, query), query)
    )
    if response.enrolled and query.wait and not query.dry_run:
        await _wait_for_enrollment(state, group, response.enrolled)
    return response


async def _wait_for_enrollment(state: AppState, group: str, enrolled: Enrolled) -> None:
    if enrolled.speech_seconds:
        group_row = await wait_until_trained(state, group, enrolled.revision)
        enrolled.trained = group_row.trained_revision >= enrolled.revision


@router.get("")
def list_speakers(
    state: AppStateDependency,
    _: EnrollPrincipal,
    group: GroupName,
    pagination: Pagination,
    search: Annotated[Name | None, Query(description="A substring of the name, ignoring case and accents")] = None,
) -> SpeakerPage:
    """List the group's speakers, ordered by name."""
    statement = select(Speaker).where(build_unexpired_filter())
    if search:
        statement = statement.where(build_name_filter(search))
    with state.database.read() as session:
        group_row = require_group(session, group)
        speakers, next_cursor = pagination.fetch_page(session, statement.filter_by(group_id=group_row.id), Speaker.name)
        summaries = [
            service.build_speaker_summary(group_row, speaker, recordings)
            for speaker, recordings in service.load_recordings_by_speaker(session, speakers)
        ]
    return SpeakerPage(speakers=summaries, next=next_cursor)


@router.get("/{speaker}")
def get_speaker(
    state: AppStateDependency,
    principal: EnrollPrincipal,
    group: GroupName,
    speaker: SpeakerName,
    fit_models: Annotated[
        bool, Query(description="False is faster in a large group, but may leave `subspace_weights` empty")
    ] = True,
) -> SpeakerState:
    """Get a speaker and their recordings."""
    return service.describe_speaker(state, group, speaker, show_uploader=principal.is_admin, fit_models=fit_models)


@router.patch("/{speaker}")
def change_terms(
    state: AppStateDependency, principal: EnrollPrincipal, group: GroupName, speaker: SpeakerName, terms: Terms
) -> SpeakerState:
    """Update a speaker's consent or expiry. Null clears a field."""
    service.change_terms(state, principal, group, speaker, terms)
    return service.describe_speaker(state, group, speaker, show_uploader=principal.is_admin)


@router.delete("/{speaker}", status_code=204)
def erase_speaker(
    state: AppStateDependency,
    principal: AdminPrincipal,
    group: GroupName,
    speaker: SpeakerName,
    opt_out: Annotated[bool, Query(description="Also reject future enrollments of this name")] = False,
) -> None:
    """Erase a speaker's recordings and models. No subsequent result names the speaker."""
    (opt_outs.opt_out_speaker if opt_out else service.erase_speaker)(state, principal, group, speaker)


@router.delete("/{speaker}/throttle", status_code=204)
def lift_speakers_throttle(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName
) -> None:
    """Reset the count of failed verifications of this speaker, which ends any throttling."""
    reset_throttle(state, group, speaker)
    commit_audit_event(state, principal, "lift_throttle", group, speaker)


@router.delete("/{speaker}/recordings/{recording}", status_code=204)
def erase_recording(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName, recording: Id
) -> None:
    """Erase one recording. The speaker is excluded from results until retrained on the remaining recordings."""
    service.erase_recording(state, principal, group, speaker, recording)


@router.get(
    "/{speaker}/recordings/{recording}/audio",
    response_class=Response,
    responses={200: {"content": {FLAC_MEDIA_TYPE: BINARY_CONTENT, "application/octet-stream": BINARY_CONTENT}}},
)
def get_recording_audio(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName, recording: Id
) -> Response:
    """Download a recording as FLAC. The audit log records the access."""
    audio = review.read_recording_audio(state, principal, group, speaker, recording)
    return Response(audio, headers={"Cache-Control": "no-store"}, media_type=FLAC_MEDIA_TYPE)


@router.post("/{speaker}/recordings/{recording}/confirm")
def confirm_recording(
    state: AppStateDependency, principal: AdminPrincipal, group: GroupName, speaker: SpeakerName, recording: Id
) -> RecordingState:
    """Release a held recording for training, after you have verified out of band that it is the speaker's.

    The flags that question whose voice it is move to `confirmed_flags`, also if the recording is not held.
    """
    return service.confirm_recording(state, principal, group, speaker, recording)
