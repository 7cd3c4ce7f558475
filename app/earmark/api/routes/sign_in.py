"""Routes with which the console signs staff in and out. They need no key, and are not part of the public API."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from earmark.access import staff
from earmark.access.oidc_settings import OidcSettings
from earmark.api.dependencies import AppStateDependency
from earmark.base.errors import ApiError, ErrorCode
from earmark.schemas.access import IdentityProvider, NewSession, SignInAttempt, SignInCallback, SignInRequest


async def _disable_caching(response: Response) -> None:
    response.headers["Cache-Control"] = "no-store"


async def _require_provider(state: AppStateDependency) -> None:
    if not state.get_component(OidcSettings).issuer:
        raise ApiError(ErrorCode.NOT_FOUND, "Staff sign-in is off, because EARMARK_OIDC_ISSUER is not set.")


router = APIRouter(prefix="/auth", include_in_schema=False, dependencies=[Depends(_disable_caching)])


@router.get("/provider")
async def get_identity_provider(state: AppStateDependency) -> IdentityProvider:
    settings = state.get_component(OidcSettings)
    return IdentityProvider(name=settings.provider_name if settings.issuer else None)


@router.post("/attempts", dependencies=[Depends(_require_provider)])
async def begin_sign_in(state: AppStateDependency, request: SignInRequest) -> SignInAttempt:
    from earmark.access import oidc  # Authlib is loaded only where sign-in is configured

    return await oidc.begin_sign_in(state, reauthenticate=request.reauthenticate)


@router.post("/sessions", dependencies=[Depends(_require_provider)])
async def complete_sign_in(state: AppStateDependency, callback: SignInCallback) -> NewSession:
    from earmark.access import oidc

    return await run_in_threadpool(staff.create_session, state, await oidc.fetch_identity(state, callback))


@router.delete("/sessions", status_code=204)
def sign_out(
    state: AppStateDependency, authorization: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
) -> None:
    """Validate the token here, so that a person who has reached their rate limit can still sign out."""
    staff.sign_out(state, authorization.credentials)
