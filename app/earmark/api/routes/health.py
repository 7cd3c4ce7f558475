"""Liveness and readiness probes."""

from fastapi import APIRouter
from sqlalchemy import select

from earmark.api.dependencies import AppStateDependency
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.migration import get_schema_error
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion
from earmark.engines.methods import NETWORK_NAMES
from earmark.engines.networks import format_missing_model_message, read_current_digests
from earmark.engines.training_config import build_training_config
from earmark.schemas.groups import GroupSettings
from earmark.schemas.status import Alive, Ready

router = APIRouter(tags=["health"])


@router.get("/healthz", name="alive")
async def check_liveness() -> Alive:
    """Check that the process is running."""
    return Alive()


@router.get("/readyz", name="ready")
def check_readiness(state: AppStateDependency) -> Ready:
    """Check that the database is reachable and migrated, and that this process has the models that groups require."""
    if state.shutdown_event.is_set():
        raise ApiError(ErrorCode.STOPPING, "The service is shutting down.")
    if schema_error := get_schema_error(state.database):
        raise ApiError(ErrorCode.NOT_MIGRATED, schema_error)
    with state.database.read() as session:
        digests = read_current_digests(session)
        for name in NETWORK_NAMES:
            digest_expression = ModelVersion.recipe["methods", name, "features", "digest"].as_string()
            active_digests_query = select(digest_expression).join(Group, Group.version_id == ModelVersion.id).distinct()
            for digest in filter(None, [digests.get(name), *session.scalars(active_digests_query)]):
                if not state.extractors.has_model(name, digest):
                    raise ApiError(ErrorCode.MODEL_MISSING, format_missing_model_message(name, digest))
    training_config = build_training_config(GroupSettings(classifiers=[]), digests)
    return Ready(engine=training_config.engine, notice=state.engine_notice.text)
