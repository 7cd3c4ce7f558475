"""Runs the blocking steps of a live call, and repeats them while the database is unavailable."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import tenacity

from earmark.base.executor import BoundedExecutor
from earmark.db.outage import DATABASE_OUTAGE_ERRORS
from earmark.streaming.scoring_queue import ScoringQueue

log = logging.getLogger(__name__)

OUTAGE_TIMEOUT_S = 50
ENROLLMENT_OUTAGE_TIMEOUT_S = 4 * 3600  # a late decision is useless, but speech that is stored late is not
RETRY_DELAY_RANGE_S = (0.25, 1.0)


class StepRunner:
    """One instance per call. Set `may_enroll` once the call may hold speech to store, even during an outage."""

    def __init__(self, executor: BoundedExecutor, scoring_queue: ScoringQueue) -> None:
        self._executor, self._scoring_queue = executor, scoring_queue
        self.may_enroll = False

    async def run_step[T](self, step: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Run `step` in a thread. It must be safe to repeat after a database error."""
        return await self._retry_step(partial(self._executor.run, partial(step, *args, **kwargs), bypass_queue=True))

    async def run_scoring_step[T](self, step: Callable[..., T], /, *args: object) -> T:
        """Run `step`, which embeds speech or searches fingerprints, like `run_step` but through the scoring queue."""
        return await self._retry_step(partial(self._scoring_queue.run_step, self._executor, partial(step, *args)))

    async def _retry_step[T](self, run_once: Callable[[], Awaitable[T]]) -> T:
        try:
            return await run_once()
        except DATABASE_OUTAGE_ERRORS:
            log.warning("The database failed, so a live call buffers its audio for up to %d s", self._timeout_s)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(DATABASE_OUTAGE_ERRORS),
            wait=tenacity.wait_random(*RETRY_DELAY_RANGE_S),
            stop=lambda retry_state: (retry_state.seconds_since_start or 0) >= self._timeout_s,
            reraise=True,
        )
        return await retrying(run_once)

    @property
    def _timeout_s(self) -> float:
        return ENROLLMENT_OUTAGE_TIMEOUT_S if self.may_enroll else OUTAGE_TIMEOUT_S
