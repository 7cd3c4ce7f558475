"""Routes that the agent panel calls with its token. They are outside /v1, whose routes take an API key."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security.utils import get_authorization_scheme_param

from earmark.api.dependencies import AppStateDependency
from earmark.base.admission import mark_authenticated
from earmark.schemas.panel import PanelConsent, PanelState
from earmark.streaming import panel


async def _authenticate_request(state: AppStateDependency, request: Request, response: Response) -> panel.PanelAccess:
    _, token = get_authorization_scheme_param(request.headers.get("authorization"))
    access = await run_in_threadpool(panel.authenticate_panel_token, state, token)
    mark_authenticated()
    response.headers["Cache-Control"] = "no-store"
    return access


PanelAccessDependency = Annotated[panel.PanelAccess, Depends(_authenticate_request)]

router = APIRouter(prefix="/panel", tags=["streaming"])


@router.get("/call")
def get_panel_call(state: AppStateDependency, access: PanelAccessDependency) -> PanelState:
    """Get the call of the panel token in `Authorization: Bearer TOKEN`."""
    return panel.read_panel_state(state, access)


@router.post("/consent")
def record_panel_consent(state: AppStateDependency, access: PanelAccessDependency, consent: PanelConsent) -> PanelState:
    """Record the consent of the claimed speaker of the panel token's call, and enroll them from the call."""
    return panel.record_panel_consent(state, access, consent)
