"""The worker threads, and holding BLAS to one thread while they run."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from betahat.engine.heap import widen_heap

T = TypeVar("T")

_THREAD_NAME = "betahat"
_lock = threading.Lock()
_holders = 0
_blas_threads: list[int] = []


def worker_count() -> int:
    """Return the number of cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    widen_heap()
    return ThreadPoolExecutor(worker_count(), _THREAD_NAME)


@cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy brings its own BLAS, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(counts: list[int]) -> None:
    for library, count in zip(_blas_libraries(), counts, strict=True):
        library.set_num_threads(count)
        # threadpoolctl heeds only the first thread to set a limit, until that thread lets go.
        if let_go := getattr(library, "clear_controlling_thread", None):
            let_go()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS's own threads from competing with ours. The last holder to leave restores them."""
    global _holders
    with _lock:
        if not _holders:
            _blas_threads[:] = [library.get_num_threads() for library in _blas_libraries()]
            _set_blas_threads([1] * len(_blas_threads))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _set_blas_threads(_blas_threads)


def _after_fork() -> None:
    """Forget the parent's threads, which do not exist in the child."""
    global _lock, _holders
    _lock = threading.Lock()
    _pool.cache_clear()
    if _holders:
        _holders = 0
        _set_blas_threads(_blas_threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_in_order(tasks: Iterable[Callable[[], T]], in_flight: int) -> Iterator[T]:
    """Run tasks on the workers, at most `in_flight` at a time, and yield results in order."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        # A worker that waited for other workers could wait for ever.
        yield from (task() for task in tasks)
        return
    pending: deque[Future[T]] = deque()
    with single_threaded_blas():
        try:
            for task in tasks:
                pending.append(_pool().submit(task))
                if len(pending) >= in_flight:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])
