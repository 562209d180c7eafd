"""Keeping glibc from returning a block's memory to the system between one block and the next.

Otherwise every block's arrays can be mapped afresh, and page faults then cost more than the
arithmetic: a narrow Poisson fit, or a narrow fit in a Dask worker, takes up to three times as long.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from betahat.base import tuning

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_DEFAULT_MMAP_THRESHOLD = 128 << 10

_lock = threading.Lock()
_holders = 0


@cache
def widen_heap() -> None:
    """Free one large allocation, which makes glibc keep smaller ones in the heap."""
    np.empty(tuning.KEPT_HEAP_BYTES, np.uint8)


@contextmanager
def wide_heap() -> Iterator[None]:
    """Do as `widen_heap` even in a Dask worker, whose thresholds are fixed; then put them back."""
    global _holders
    widen_heap()
    if (fixed := _fixed_thresholds()) is None:
        yield
        return
    with _lock:
        _holders += 1
        _set_thresholds(2 * tuning.KEPT_HEAP_BYTES, tuning.KEPT_HEAP_BYTES)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _set_thresholds(*fixed)


@cache
def _fixed_thresholds() -> tuple[int, int] | None:
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mmap = os.environ.get("MALLOC_MMAP_THRESHOLD_", str(_DEFAULT_MMAP_THRESHOLD))
    return (int(trim), int(mmap)) if trim.isdecimal() and mmap.isdecimal() and _glibc() else None


@cache
def _glibc() -> Any:
    import ctypes

    is_glibc = "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ())
    return ctypes.CDLL(None) if is_glibc and hasattr(ctypes.CDLL(None), "mallopt") else None


def _after_fork() -> None:
    """Replace the lock, which a thread that the child lacks may have held."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _set_thresholds(trim: int, mmap: int) -> None:
    _glibc().mallopt(_TRIM_THRESHOLD, trim)
    _glibc().mallopt(_MMAP_THRESHOLD, mmap)
