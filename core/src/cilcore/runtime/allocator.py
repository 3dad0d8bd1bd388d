"""Configures glibc's allocator to reuse freed memory, in a process that cilcore owns.

By default glibc unmaps each large tensor's pages, and page-faults them in again for the next. That
costs up to a third of a training step. `mallopt` cannot be undone: it has no getter, and it
disables glibc's dynamic thresholds. So only the command line calls `tune_allocator`.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
_tuned_libc: ctypes.CDLL | None = None


def tune_allocator() -> None:
    """Reuse blocks of up to 32 MB (glibc's limit) and retain up to 512 MB, until process exit."""
    global _tuned_libc
    if platform.libc_ver()[0] == "glibc":
        _tuned_libc = ctypes.CDLL(None)
    _set_parameters({M_TRIM_THRESHOLD: 512 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536})


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Reuse blocks of any size within the context. It is a no-op before `tune_allocator`."""
    _set_parameters({M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0})
    try:
        yield
    finally:
        if _tuned_libc:
            tune_allocator()
            _tuned_libc.malloc_trim(0)


def _set_parameters(parameters: dict[int, int]) -> None:
    if _tuned_libc:
        for parameter, value in parameters.items():
            _tuned_libc.mallopt(parameter, value)
