"""The memory cap that the manual states for one process, and its measurement. Requires Linux."""

from pathlib import Path

MEMORY_CAP_MB = 1024


def get_peak_memory_mb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
