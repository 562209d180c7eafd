"""Holding BLAS to one thread while the workers run."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from betahat.base.blas import blas_libraries
from betahat.base.workers import in_parallel
from betahat.engine.heap import widen_heap

T = TypeVar("T")

_lock = threading.Lock()
_holders: set[object] = set()
# The limits that the first holder found, of libraries whose limit may be for the whole process.
_shared_limits: dict[Any, int] = {}


def _set_limits(limits: dict[Any, int]) -> None:
    for library, limit in limits.items():
        library.set_num_threads(limit)
        # threadpoolctl heeds only the first thread to set a limit, until that thread lets go.
        if let_go := getattr(library, "clear_controlling_thread", None):
            let_go()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS's own threads from competing with ours.

    Some builds have one limit for the process, which the last holder to leave restores. Others,
    such as those on OpenMP, have one for each thread, which each holder restores for itself.
    """
    libraries, holder, found = blas_libraries(), object(), dict[Any, int]()
    try:  # from before the limit is set, so that Ctrl-C cannot leave it in place
        with _lock:
            found = {library: n for library in libraries if (n := library.get_num_threads()) != 1}
            if _holders:
                for library in found:  # the first holder's limit did not reach this thread
                    _shared_limits.pop(library, None)
            else:
                _shared_limits.update(found)
            _holders.add(holder)
            _set_limits(dict.fromkeys(found, 1))
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            _set_limits({each: n for each, n in found.items() if each not in _shared_limits})
            if not _holders:
                _restore_shared_limits()


def _restore_shared_limits() -> None:
    _set_limits(_shared_limits)
    _shared_limits.clear()


def _after_fork() -> None:
    """Forget the parent's holders, whose threads do not exist in the child."""
    global _lock, _holders
    _lock, _holders = threading.Lock(), set()
    _restore_shared_limits()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_in_order(tasks: Iterable[Callable[[], T]], in_flight: int) -> Iterator[T]:
    """Run tasks as `in_parallel` does, with BLAS on one thread in each worker."""
    widen_heap()
    with single_threaded_blas():
        yield from in_parallel((partial(_with_one_blas_thread, task) for task in tasks), in_flight)


def _with_one_blas_thread(task: Callable[[], T]) -> T:
    with single_threaded_blas():
        return task()
