"""Low-priority processes for large training jobs.

Threads would share the GIL with each other and with the process's calls. The processes exist only while there is work,
and use neither the database nor the encryption keys.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from earmark.engines.networks import ExtractorRegistry
from earmark.state.app_state import AppState

NICENESS = 10
IDLE_TIMEOUT_S = 20
# If this process is killed, the tracker process removes its semaphores, with a warning that is not a JSON log line.
RESOURCE_TRACKER_FILTER = "ignore:resource_tracker:UserWarning"
MAX_WINDOWS_PROCESSES = 61  # a limit of `ProcessPoolExecutor`

type PoolFunction[ItemT, ResultT] = Callable[[ExtractorRegistry, ItemT], ResultT]


class PoolStoppedError(Exception):
    """The work was abandoned because this process is shutting down."""


class TrainingPool:
    """At most one process per core, shared by this process's training threads."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._lock = threading.Lock()
        self._terminated_executor: ProcessPoolExecutor | None = None
        self._user_count = 0
        self._last_used_at = 0.0

    def map_items[ItemT, ResultT](
        self, state: AppState, function: PoolFunction[ItemT, ResultT], items: Iterable[ItemT], *, is_bulk: bool
    ) -> list[ResultT]:
        """Apply `function` to `items`, which are consumed lazily.

        Work that is not bulk neither starts the processes nor waits for them: unless they are running and unused, it
        runs in the calling thread.
        """
        process_count = min(state.settings.cores, MAX_WINDOWS_PROCESSES) if os.name == "nt" else state.settings.cores
        with self._lock:
            if is_bulk and not self._executor and not multiprocessing.current_process().daemon:
                if RESOURCE_TRACKER_FILTER not in sys.warnoptions:
                    sys.warnoptions.append(RESOURCE_TRACKER_FILTER)
                context = multiprocessing.get_context("spawn")
                self._executor = ProcessPoolExecutor(process_count, context, _initialize_process)
            if executor := self._executor if is_bulk or not self._user_count else None:
                self._user_count += 1
        if not executor:
            return [function(state.extractors, item) for item in items]
        try:
            call_function = partial(_call_function, state.settings.models_dir, function)
            return list(executor.map(call_function, items, buffersize=2 * process_count))
        except (RuntimeError, CancelledError) as error:
            with self._lock:
                if executor is self._terminated_executor:
                    raise PoolStoppedError from None
                if isinstance(error, BrokenProcessPool) and executor is self._executor:
                    self._executor = None  # a process was killed; the next call starts new ones
            raise
        finally:
            with self._lock:
                self._user_count -= 1
                self._last_used_at = time.monotonic()

    def stop_if_idle(self) -> None:
        with self._lock:
            if self._executor and not self._user_count and time.monotonic() - self._last_used_at > IDLE_TIMEOUT_S:
                self._executor.shutdown()
                self._executor = None

    def terminate_processes(self) -> None:
        """Abandon the work in progress, for which the interpreter would otherwise wait at exit."""
        with self._lock:
            if self._executor:
                self._executor.terminate_workers()
                self._terminated_executor, self._executor = self._executor, None


def _initialize_process() -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group; the parent handles it
    threading.Thread(target=exit_with_parent, daemon=True).start()
    threadpool_limits(1)
    if hasattr(os, "nice"):
        os.nice(NICENESS)


_get_extractors = cache(ExtractorRegistry)


def _call_function[ItemT, ResultT](models_dir: Path, function: PoolFunction[ItemT, ResultT], item: ItemT) -> ResultT:
    return function(_get_extractors(models_dir), item)
