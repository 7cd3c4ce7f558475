"""The overhead of authentication and the decision record per request: `python -m benchmarks.access`."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.reporting import format_table, publish_results
from earmark.access.keys import AdminKey, create_key
from earmark.access.principals import Principal
from earmark.api.application import create_app
from earmark.api.middleware.auth import AuthMiddleware, get_route_rules
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables.speakers import Speaker
from earmark.groups.service import lock_or_create_group
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.schemas.access import KeyRequest
from earmark.schemas.recognition import Answer, Candidate, EngineQuery
from earmark.state.app_state import AppState, create_app_state, open_database
from earmark.worker.scheduler import run_scheduler
from earmark.worker.tasks import Role
from tests.harness.deployment import start_temporary_postgres

N_REQUESTS, REQUESTS_PER_SECOND = 300, 50


def _make_result() -> Answer:
    top_candidate = Candidate(speaker="ana", score=6, probability=1)
    return Answer(
        decision="match", reason=None, speaker="ana", engine="builtin", model="0" * 64, revision=1, speech_seconds=3,
        false_match_rate=0.01, lowest_supported_rate=0.01, candidates=[top_candidate],
    )  # fmt: skip


async def _measure_overhead(state: AppState) -> tuple[float, float, float]:
    """Return the median latency, mean latency and CPU time per request, in ms. CPU time includes background tasks."""
    key = create_key(state, Principal(), KeyRequest(name="ivr", scopes=["identify"], groups=["customers"])).key
    with state.database.write() as session:
        session.add(Speaker(group_id=lock_or_create_group(session, "customers").id, name="ana", revision=0))
    results, query = [_make_result() for _ in range(N_REQUESTS)], EngineQuery()

    async def handle_request(scope: Any, *_: object) -> None:
        request = RecognitionRequest(scope["state"]["principal"], "customers", query, "identify")
        RecognitionPipeline(state, request).finalize_result(results.pop())

    async def fail_on_rejection(*_: object) -> Any:
        raise RuntimeError("AuthMiddleware rejected the request.")

    app = create_app(state, AdminKey(""), Role.API)
    get_route_rules(app)  # fills the cache before the measurement
    middleware = AuthMiddleware(handle_request, state, AdminKey(""))
    headers = [(b"authorization", f"Bearer {key}".encode())]
    scope = {"type": "http", "method": "POST", "path": "/v1/groups/customers/identify", "app": app, "headers": headers}
    latencies_s = []
    cpu_start_s = time.process_time()
    with run_scheduler(state, Role.API):
        for _ in range(N_REQUESTS):
            start_time = time.perf_counter()
            await middleware(scope.copy(), fail_on_rejection, fail_on_rejection)
            latencies_s.append(time.perf_counter() - start_time)
            await asyncio.sleep(1 / REQUESTS_PER_SECOND)
    return (
        1000 * float(np.median(latencies_s)),
        1000 * float(np.mean(latencies_s)),
        1000 * (time.process_time() - cpu_start_s) / N_REQUESTS,
    )


def main() -> None:
    rows = []
    with start_temporary_postgres() as postgres, tempfile.TemporaryDirectory() as directory:
        for name, url in (("SQLite", None), ("Postgres", postgres.create_database())):
            values = {"data_dir": Path(directory), "database_url": url, "encryption_key": "k" * 43}
            settings = Settings.model_validate(values | {"embedding_model": "none"})
            run_migrations(open_database(settings))
            metrics = asyncio.run(_measure_overhead(create_app_state(settings)))
            rows.append([name, *metrics])
    publish_results("access-cost", format_table(["Database", "Median wait, ms", "Mean wait, ms", "CPU, ms"], rows))


if __name__ == "__main__":
    main()
