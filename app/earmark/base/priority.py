"""Scheduling priority of bulk work, which should use only the CPU time that calls leave."""

import os
import sys
import threading


def lower_thread_priority(niceness: int) -> None:
    """Add `niceness` to the calling thread's. Only Linux has a priority per thread, so elsewhere this does nothing."""
    if sys.platform == "linux":
        thread_id = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, thread_id) + niceness)
