"""Configuration of glibc's allocator."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MMAP_THRESHOLD_BYTES = 8 * 2**20  # exceeds the arrays of a call, for which mapping memory would cost page faults
TRIM_THRESHOLD_BYTES = 32 * 2**20


def configure_allocator() -> None:
    """Return large arrays to the system when they are freed.

    By default glibc raises its threshold to 32 MiB, and each thread's arena then retains the arrays of a long upload.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
