"""Routes for fraud cases, retained failed calls, voice search and listed voices."""

from typing import Annotated

from fastapi import APIRouter, Query

from earmark.api.dependencies import AdminPrincipal, AnalystPrincipal, AppStateDependency, GroupName, Pagination
from earmark.audio.upload import SingleAudioUpload, read_waveforms
from earmark.base.ids import Id
from earmark.fraud import cases, listed_voices, voice_search
from earmark.schemas.cases import (
    Case,
    CaseChange,
    CasePage,
    CaseStatus,
    FailedCallPage,
    ListedVoice,
    ListedVoicePage,
    ListingRequest,
    SearchOptions,
    Voiceprint,
    VoiceSearchQuery,
    VoiceSearchResult,
)
from earmark.schemas.groups import Name, SearchText

router = APIRouter(prefix="/groups/{group}", tags=["cases"])
Limit = Annotated[int, Query(ge=1, le=1000)]
Search = Annotated[SearchText | None, Query(description="Part of an account's name, in any case or accents")]
Cursor = Annotated[Id | None, Query(description="The previous page's `next`")]


@router.get("/cases")
def list_cases(
    state: AppStateDependency,
    _: AnalystPrincipal,
    group: GroupName,
    status: CaseStatus | None = None,
    speaker: Name | None = None,
    search: Search = None,
    limit: Limit = 100,
    after: Cursor = None,
) -> CasePage:
    """List the voices that tried, or are enrolled on, several accounts, newest first."""
    return cases.list_cases(state, group, status, speaker, limit, after, search)


@router.get("/cases/{case}")
def get_case(state: AppStateDependency, _: AnalystPrincipal, group: GroupName, case: Id) -> Case:
    """Get a case with its failed calls and enrollments."""
    return cases.read_case(state, group, case)


@router.patch("/cases/{case}")
def change_case(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, case: Id, change: CaseChange
) -> Case:
    """Confirm, dismiss or reopen a case."""
    return cases.set_case_status(state, principal, group, case, change.status)


@router.post("/cases/{case}/watchlist")
def add_case_to_watchlist(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, case: Id, request: ListingRequest
) -> ListedVoice:
    """Copy the case's voiceprints to one of the group's watchlists. It applies from the next call."""
    return listed_voices.add_case_to_watchlist(state, principal, group, case, request)


@router.get("/failed-calls")
def list_failed_calls(
    state: AppStateDependency,
    _: AnalystPrincipal,
    group: GroupName,
    speaker: Name | None = None,
    search: Search = None,
    limit: Limit = 100,
    after: Cursor = None,
) -> FailedCallPage:
    """List the failed verifications whose voiceprints are retained, newest first."""
    return cases.list_failed_calls(state, group, speaker, limit, after, search)


@router.get("/failed-calls/{call}")
def get_failed_call(state: AppStateDependency, _: AnalystPrincipal, group: GroupName, call: Id) -> Voiceprint:
    """Get a failed call by its ID, or by the ID of its last decision record."""
    return cases.read_failed_call(state, group, call)


@router.delete("/failed-calls/{call}", status_code=204)
def erase_failed_call(state: AppStateDependency, principal: AdminPrincipal, group: GroupName, call: Id) -> None:
    """Erase a failed call's voiceprint, and its copies on watchlists."""
    cases.erase_failed_call(state, principal, group, call)


@router.post("/failed-calls/{call}/watchlist")
def add_call_to_watchlist(
    state: AppStateDependency, principal: AnalystPrincipal, group: GroupName, call: Id, request: ListingRequest
) -> ListedVoice:
    """Copy the call's voiceprint to one of the group's watchlists. It applies from the next call."""
    return listed_voices.add_call_to_watchlist(state, principal, group, call, request)


@router.get("/failed-calls/{call}/similar")
async def search_similar_calls(
    state: AppStateDependency,
    principal: AnalystPrincipal,
    group: GroupName,
    call: Id,
    query: Annotated[SearchOptions, Query()],
) -> VoiceSearchResult:
    """Search the retained calls and enrollments for the voice of a failed call."""
    return await state.executor.bulk.run(lambda: voice_search.search_by_call(state, principal, group, call, query))


@router.post("/voice-search")
async def search_voice(
    state: AppStateDependency,
    principal: AnalystPrincipal,
    group: GroupName,
    audio: SingleAudioUpload,
    query: Annotated[VoiceSearchQuery, Query()],
) -> VoiceSearchResult:
    """Search the retained calls and enrollments for the voice in the audio. The audio is not retained."""

    def process_request() -> VoiceSearchResult:
        utterance = read_waveforms(audio, query)[0].get_utterance()
        return voice_search.search_by_audio(state, principal, group, utterance, query)

    return await state.executor.bulk.run(process_request)


@router.get("/listed-voices")
def list_listed_voices(
    state: AppStateDependency, _: AnalystPrincipal, group: GroupName, pagination: Pagination
) -> ListedVoicePage:
    """List the cases and calls that were put on this watchlist."""
    return listed_voices.read_listed_voices(state, group, pagination.limit, pagination.after)


@router.delete("/listed-voices/{name}", status_code=204)
def erase_listed_voice(state: AppStateDependency, principal: AdminPrincipal, group: GroupName, name: Name) -> None:
    """Remove a listed voice from this watchlist, and erase its voiceprints there."""
    listed_voices.erase_listed_voice(state, principal, group, name)
