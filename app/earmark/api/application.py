"""Assembly of the FastAPI application from its routers and middleware."""

import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.formparsers import MultiPartParser

from earmark.access.keys import AdminKey
from earmark.access.oidc_settings import read_oidc_settings
from earmark.api import problems
from earmark.api.console import routes as console
from earmark.api.middleware.auth import AuthMiddleware
from earmark.api.middleware.body_limit import BodyLimitMiddleware
from earmark.api.middleware.upload_budget import MAX_BUFFERED_BYTES, UploadBudgetMiddleware
from earmark.api.openapi import ERROR_RESPONSES, customize_openapi
from earmark.api.routes import (
    access,
    batch,
    cases,
    diarization,
    evaluation,
    groups,
    health,
    methods,
    monitoring,
    panel,
    privacy,
    recognition,
    records,
    sign_in,
    siprec,
    speakers,
    streaming,
    supervision,
    telephony,
)
from earmark.state.app_state import AppState
from earmark.worker.scheduler import run_scheduler
from earmark.worker.tasks import Role

# Starlette would spill uploads over 1 MiB to disk, unencrypted.
MultiPartParser.spool_max_size = MAX_BUFFERED_BYTES


def create_app(state: AppState, admin_key: AdminKey, role: Role) -> FastAPI:
    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        with run_scheduler(state, role):
            yield

    with warnings.catch_warnings():
        # From 0.173, FastAPI warns about arguments that fastapi-offline passes, which an operator cannot change.
        warnings.filterwarnings("ignore", "The `.*` parameter is deprecated", module="fastapi_offline")
        app = FastAPIOffline(
            title="Earmark",
            summary="Speaker identification that holds the false-match rate you state",
            version=version("earmark"),
            redoc_url=None,
            redirect_slashes=False,  # an empty speaker name must not be redirected to the group
            swagger_ui_parameters={"validatorUrl": None},
            lifespan=manage_lifespan,
            exception_handlers=problems.EXCEPTION_HANDLERS,
            responses=ERROR_RESPONSES,
            generate_unique_id_function=lambda route: route.name,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # paths contain speaker names
        )
    app.state.app_state = state
    read_oidc_settings()  # an invalid setting stops the start-up, not the first sign-in
    for route_module in (
        recognition,
        batch,
        streaming,
        telephony,
        diarization,
        speakers,
        groups,
        evaluation,
        methods,
        access,
        privacy,
        records,
        cases,
        supervision,
    ):
        app.include_router(route_module.router, prefix="/v1")
    app.include_router(siprec.router)
    app.include_router(sign_in.router)
    app.include_router(panel.router)
    app.include_router(health.router)
    app.include_router(console.router)
    app.include_router(monitoring.router)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(UploadBudgetMiddleware, state=state)
    app.add_middleware(AuthMiddleware, state=state, admin_key=admin_key)
    customize_openapi(app)
    return app
