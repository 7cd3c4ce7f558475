"""Limits how many live calls are scored at once, and detects overload from the time that they wait."""

import asyncio
import math
import time
from collections.abc import Callable

from earmark.base.executor import BoundedExecutor

MIN_CONCURRENCY = 2  # so that one step that waits for a database lock does not block all calls
# A longer wait indicates overload, if at least this many calls are waiting. A few may only be behind a slow query.
MAX_WAIT_S, MIN_WAITING_CALLS = 0.3, 4
OVERLOAD_DURATION_S = 15  # after such a wait


class ScoringQueue:
    """One instance per process: a FIFO queue in front of one slot per core.

    More threads would finish no sooner, and would take the CPU and the GIL from the event loop, which receives the
    audio and answers SIP.
    """

    def __init__(self) -> None:
        self._slots: asyncio.Semaphore | None = None
        self._n_waiting_calls = 0
        self._overloaded_until_s = -math.inf

    @property
    def is_overloaded(self) -> bool:
        return time.monotonic() < self._overloaded_until_s

    async def run_step[T](self, executor: BoundedExecutor, step: Callable[[], T]) -> T:
        self._slots = self._slots or asyncio.Semaphore(max(executor.max_concurrency - 1, MIN_CONCURRENCY))
        enqueued_s = time.monotonic()
        self._n_waiting_calls += 1
        try:
            await self._slots.acquire()
            if (now_s := time.monotonic()) - enqueued_s > MAX_WAIT_S and self._n_waiting_calls >= MIN_WAITING_CALLS:
                self._overloaded_until_s = now_s + OVERLOAD_DURATION_S
        finally:
            self._n_waiting_calls -= 1
        try:
            return await executor.run(step, bypass_queue=True)
        finally:
            self._slots.release()
