"""Routes for what a supervisor monitors in a group."""

from typing import Annotated

from fastapi import APIRouter, Query

from earmark.api.dependencies import AnalystPrincipal, AppStateDependency, GroupName, GroupReaderPrincipal
from earmark.groups import supervision
from earmark.schemas.supervision import AcceptanceQuery, AcceptanceSeries, LiveCallList, LockoutList
from earmark.streaming import records

Limit = Annotated[int, Query(ge=1, le=1000)]

router = APIRouter(prefix="/groups/{group}", tags=["monitoring"])


@router.get("/calls")
def list_live_calls(
    state: AppStateDependency, _: AnalystPrincipal, group: GroupName, limit: Limit = 100
) -> LiveCallList:
    """List the calls that are in progress, on all replicas."""
    return records.list_live_calls(state, group, limit)


@router.get("/lockouts")
def list_lockouts(
    state: AppStateDependency, _: GroupReaderPrincipal, group: GroupName, limit: Limit = 100
) -> LockoutList:
    """List the speakers whose verification is throttled after repeated failures."""
    return supervision.list_lockouts(state, group, limit)


@router.get("/acceptance")
def get_acceptance(
    state: AppStateDependency, _: AnalystPrincipal, group: GroupName, query: Annotated[AcceptanceQuery, Query()]
) -> AcceptanceSeries:
    """Count the decisions in each of consecutive intervals, by default the last 24 hours."""
    return supervision.count_decisions_by_interval(state, group, query)
