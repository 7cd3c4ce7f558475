"""The evaluation's scoring tool, and CPU and memory usage of processes."""

import importlib.util
import os
import platform
from functools import cache
from pathlib import Path
from types import ModuleType

import psutil

from tests.harness.corpus import SHARED_DIRECTORY
from tests.harness.memory import get_peak_memory_mb as get_peak_memory_mb


@cache
def load_score_tool() -> ModuleType:
    """Import `shared/tools/score.py`."""
    spec = importlib.util.spec_from_file_location("score", SHARED_DIRECTORY / "tools/score.py")
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def get_cpu_seconds(pid: int) -> float:
    """Return the user and system time of process `pid` and its children."""
    process = psutil.Process(pid)
    return sum(sum(tree_process.cpu_times()[:2]) for tree_process in [process, *process.children()])


def describe_machine() -> str:
    name = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(":\t ")
    return f"{len(os.sched_getaffinity(0))} cores of {name or platform.machine()}"
