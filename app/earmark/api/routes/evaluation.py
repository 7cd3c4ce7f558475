"""Routes for group reports, labeled calls and error rates."""

from typing import Annotated

from fastapi import APIRouter, Query

from earmark.access.audit import add_audit_event, commit_audit_event
from earmark.api.authorization import depend_on_scope
from earmark.api.dependencies import AdminPrincipal, AppStateDependency, GroupName
from earmark.audio.upload import MultipleAudioUploads, read_waveforms
from earmark.evaluation import labeled_calls, report
from earmark.evaluation.trade_off import compute_trade_off
from earmark.evaluation.voice_map import build_voice_map
from earmark.groups.service import read_group
from earmark.schemas.evaluation import (
    Evaluation,
    EvaluationQuery,
    GroupReport,
    LabelledCalls,
    LabelQuery,
    TradeOff,
    TradeOffQuery,
    VoiceMap,
)

router = APIRouter(prefix="/groups/{group}", tags=["evaluation"], dependencies=[depend_on_scope("admin")])


@router.get("/report")
def get_report(
    state: AppStateDependency, group: GroupName, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> GroupReport:
    """Report weak enrollments, confusable speakers and training diagnostics."""
    return report.build_group_report(state, group, limit)


@router.get("/map")
async def get_map(
    state: AppStateDependency, group: GroupName, limit: Annotated[int, Query(ge=1, le=1000)] = 300
) -> VoiceMap:
    """Project the speakers to two dimensions, where nearby points tend to be similar voices.

    A group larger than `limit` is subsampled evenly by name.
    """
    return await state.executor.bulk.run(lambda: build_voice_map(state, group, limit))


@router.get("/trade-off")
async def get_trade_off(
    state: AppStateDependency, group: GroupName, query: Annotated[TradeOffQuery, Query()]
) -> TradeOff:
    """Estimate the false rejection rates of `verify` and `identify` at each false-match rate."""
    return await state.executor.bulk.run(lambda: compute_trade_off(state, group, query))


@router.post("/labelled-calls", status_code=201)
async def add_labelled_calls(
    state: AppStateDependency,
    principal: AdminPrincipal,
    group: GroupName,
    audio: MultipleAudioUploads,
    query: Annotated[LabelQuery, Query()],
) -> LabelledCalls:
    """Store real calls with a known speaker. They refine the calibration and are never enrolled."""

    def store_calls() -> LabelledCalls:
        result = labeled_calls.add_labeled_calls(state, group, read_waveforms(audio, query), query)
        commit_audit_event(state, principal, "add_labelled_calls", group, query.speaker)
        return result

    return await state.executor.bulk.run(store_calls)


@router.delete("/labelled-calls", status_code=204)
def erase_labelled_calls(state: AppStateDependency, principal: AdminPrincipal, group: GroupName) -> None:
    """Erase all labeled calls of the group."""
    group_id = read_group(state, group).id
    labeled_calls.erase_labeled_calls(state, group)
    with state.database.write() as session:
        add_audit_event(state, session, principal, "erase_labelled_calls", group, detail=str(group_id))


@router.get("/evaluation", name="evaluate")
async def evaluate_group(
    state: AppStateDependency, group: GroupName, query: Annotated[EvaluationQuery, Query()]
) -> Evaluation:
    """Measure the error rates of the current models on the labeled calls."""
    return await state.executor.bulk.run(lambda: labeled_calls.evaluate_group(state, group, query))
