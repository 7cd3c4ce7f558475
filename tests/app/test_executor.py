import asyncio
import os
import sys
import threading

import pytest

from earmark.base.errors import ApiError
from earmark.base.executor import BoundedExecutor
from earmark.base.settings import Settings


def test_a_call_runs_while_bulk_requests_fill_their_slots_and_queue():
    async def run_requests():
        executor, release_event = BoundedExecutor(Settings(cores=2, queue_limit=3)), threading.Event()
        bulk_tasks = [asyncio.create_task(executor.bulk.run(release_event.wait)) for _ in range(5)]
        try:
            await asyncio.sleep(0)
            assert (executor.bulk.running_count, executor.bulk.waiting_count) == (2, 3)
            with pytest.raises(ApiError, match="overloaded"):
                await executor.bulk.run(release_event.wait)
            assert await executor.run(lambda: "result") == "result"
        finally:
            release_event.set()
        assert await asyncio.gather(*bulk_tasks) == [True] * 5

    asyncio.run(run_requests())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority per thread")
def test_only_bulk_threads_have_a_lower_priority():
    def get_niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    executor, initial_niceness = BoundedExecutor(Settings()), get_niceness()
    assert asyncio.run(executor.bulk.run(get_niceness)) > initial_niceness
    assert asyncio.run(executor.run(get_niceness)) == get_niceness() == initial_niceness
