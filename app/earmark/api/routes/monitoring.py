"""Routes for metrics and status."""

from importlib.metadata import version

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from earmark.api.authorization import depend_on_scope
from earmark.api.dependencies import AdminPrincipal, AppStateDependency
from earmark.api.exposition import render_metrics
from earmark.api.middleware.request_logging import RecentRequests
from earmark.api.status import compute_recent_latency, list_training_groups, read_deployment_stats
from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import build_training_config
from earmark.schemas.groups import GroupSettings
from earmark.schemas.status import QueueState, Status

router = APIRouter(tags=["monitoring"])


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[depend_on_scope("metrics")], name="metrics")
def get_metrics(state: AppStateDependency) -> PlainTextResponse:
    """Get metrics in the Prometheus text format."""
    return PlainTextResponse(render_metrics(state), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/status", name="status")
def get_status(state: AppStateDependency, principal: AdminPrincipal) -> Status:
    """Get the engine, recent latency, and the state of the queue, training and workers."""
    principal.require_scope("admin")
    with state.database.read() as session:
        stats, training_groups = read_deployment_stats(session), list_training_groups(session)
        training_config = build_training_config(GroupSettings(classifiers=[]), read_current_digests(session))
    executor = state.executor
    return Status(
        **dict(stats),
        version=version("earmark"),
        engine=training_config.engine,
        notice=state.engine_notice.text,
        database=state.database.engine.name,
        processes=state.settings.processes,
        training_groups=training_groups,
        queue=QueueState(
            running=executor.running_count + executor.bulk.running_count,
            waiting=executor.waiting_count + executor.bulk.waiting_count,
            limit=executor.queue_limit,
        ),
        latency=compute_recent_latency(state.get_component(RecentRequests)),
    )
