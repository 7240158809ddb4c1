"""Tuning glibc's allocator for a CPU model whose steps make and free large tensors."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGEST_HEAP_BLOCK_BYTES = 32 * 2**20  # the most that glibc allows
TRIM_THRESHOLD_BYTES = 160 * 2**20


def keep_freed_memory() -> None:
    """By default the heap shrinks after each step, and the next one spends a tenth of its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
