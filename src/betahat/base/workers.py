"""The worker threads, of which there are as many as this process is allowed cores."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TypeVar

T = TypeVar("T")

_THREAD_NAME = "betahat"


def worker_count() -> int:
    """Return the number of cores that affinity, a cgroup's quota and OMP_NUM_THREADS allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1, *cpu_quotas()]
    # The variable may be a list, with a count for each level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        limits.append(int(asked))
    return min(limits)


@cache
def cpu_quotas(root: str = "/") -> list[int]:
    """List the quotas of this process's cgroups and of those above them, in whole cores."""
    try:
        memberships = Path(root, "proc/self/cgroup").read_bytes().splitlines()
    except OSError:
        return []
    quotas = []
    for membership in memberships:
        _, controllers, path = os.fsdecode(membership).split(":", 2)
        if not controllers:  # version 2
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container sees only some of these groups, and "max" or -1 means no quota.
            with suppress(OSError, ValueError):
                text = " ".join(Path(root, mount, group, name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


@cache
def _pool(n_workers: int) -> Executor:
    # Imported late, since the import itself fails once the main thread has ended.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(n_workers, _THREAD_NAME)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the threads


def on_worker() -> bool:
    """Whether this thread is one of the workers."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


def in_parallel(tasks: Iterable[Callable[[], T]], in_flight: int) -> Iterator[T]:
    """Run tasks on the workers, at most `in_flight` at a time, and yield results in order."""
    n_workers = worker_count()
    # A worker that waited for other workers could wait for ever.
    if n_workers == 1 or on_worker():
        yield from (task() for task in tasks)
        return
    pending: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending.append(_start(task, n_workers))
            if len(pending) >= in_flight:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def _start(task: Callable[[], T], n_workers: int) -> Future[T]:
    # Python stops every pool when the main thread ends, though other threads may go on.
    with suppress(RuntimeError):
        return _pool(n_workers).submit(task)
    done: Future[T] = Future()
    done.set_result(task())
    return done
