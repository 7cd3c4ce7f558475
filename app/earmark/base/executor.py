"""Thread pools for CPU-bound request work, with limited concurrency and bounded queues."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.metrics import OVERLOAD_REJECTIONS, QUEUE_DEPTH, time_stage
from earmark.base.priority import lower_thread_priority
from earmark.base.settings import Settings

QUEUE_TIMEOUT_S = 30
MIN_BULK_CONCURRENCY = 2  # so that one long upload does not block all enrollment
BULK_NICENESS = 5  # a third of a call's CPU share: a starved thread could hold the GIL or a database lock


def make_overloaded_error() -> ApiError:
    OVERLOAD_REJECTIONS.inc()
    return ApiError(ErrorCode.OVERLOADED, "The service is overloaded. Try again shortly.")


class _RequestQueue:
    """Threads with a concurrency limit, and a bounded queue in front of them."""

    def __init__(self, max_concurrency: int, queue_limit: int, thread_pool: ThreadPoolExecutor) -> None:
        self.waiting_count = self.running_count = 0
        self._queue_limit = queue_limit
        self._semaphore = asyncio.Semaphore(max_concurrency)
        self._thread_pool = thread_pool

    def check_capacity(self) -> None:
        """Raise `overloaded` if the queue is full."""
        if self.waiting_count >= self._queue_limit:
            raise make_overloaded_error()

    async def run[T](self, function: Callable[[], T], *, bypass_queue: bool = False) -> T:
        """Run `function` in the pool. Raise `overloaded` if the queue is full or `QUEUE_TIMEOUT_S` elapses.

        `bypass_queue` is for the next step of a live call in progress, which is never queued or rejected.
        """
        if bypass_queue:
            return await self._run_in_thread(function)
        await self._acquire_slot()
        try:
            return await self._run_in_thread(function)
        finally:
            self._semaphore.release()

    async def _acquire_slot(self) -> None:
        self.check_capacity()
        self.waiting_count += 1
        try:
            with QUEUE_DEPTH.track_inprogress(), time_stage("queue"):
                async with asyncio.timeout(QUEUE_TIMEOUT_S):
                    await self._semaphore.acquire()
        except TimeoutError:
            raise make_overloaded_error() from None
        finally:
            self.waiting_count -= 1

    async def _run_in_thread[T](self, function: Callable[[], T]) -> T:
        self.running_count += 1
        try:
            context = contextvars.copy_context()
            return await asyncio.get_running_loop().run_in_executor(self._thread_pool, context.run, function)
        finally:
            self.running_count -= 1


class BoundedExecutor(_RequestQueue):
    """One instance per process. Inexpensive routes use another thread pool, so health checks respond under load.

    `run` is for calls. `bulk.run` is for enrollment and other long requests: it has its own slots and queue, and
    threads of lower priority, so that a call never waits for them.
    """

    def __init__(self, settings: Settings) -> None:
        core_count = -(-settings.cores // settings.processes)
        # One more than this process's share of the cores, because requests also wait for database I/O.
        self.max_concurrency = core_count + 1
        self.queue_limit = settings.queue_limit
        # Half of the threads are reserved for `bypass_queue` work.
        thread_pool = ThreadPoolExecutor(2 * self.max_concurrency, "compute")
        super().__init__(self.max_concurrency, self.queue_limit, thread_pool)
        bulk_concurrency = max(core_count, MIN_BULK_CONCURRENCY)
        bulk_thread_pool = ThreadPoolExecutor(bulk_concurrency, "bulk", lower_thread_priority, (BULK_NICENESS,))
        self.bulk = _RequestQueue(bulk_concurrency, self.queue_limit, bulk_thread_pool)
