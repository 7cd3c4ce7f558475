"""Runs the SIPREC listener for the lifetime of the application. Include this router after the streaming router."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from earmark.streaming.siprec.listener import serve_siprec
from earmark.streaming.siprec.settings import read_siprec_settings


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with serve_siprec(read_siprec_settings(), app.state.app_state, app.state.session_manager):
        yield


router = APIRouter(lifespan=_manage_lifespan)
