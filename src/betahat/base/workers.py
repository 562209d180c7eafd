"""The worker threads, of which there are as many as this process is allowed cores."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

T = TypeVar("T")

_on_worker = ContextVar("on_worker", default=False)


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
def _pool(n_threads: int) -> Executor:
    # Imported late, since the import itself fails once the main thread has ended.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(n_threads, "betahat")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the threads


def on_worker() -> bool:
    """Whether this is one of several tasks that run side by side."""
    return _on_worker.get()


def in_parallel(tasks: Iterable[Callable[[], T]], in_flight: int) -> Iterator[T]:
    """Run tasks on the workers, at most `in_flight` at a time, and yield results in order.

    The caller is one of the workers. If it only waited, it would be woken for every result, and
    would take a core and the interpreter lock from one of the others.
    """
    n_workers = worker_count()
    if n_workers == 1 or on_worker():
        yield from (task() for task in tasks)
        return
    pending: deque[_Job[T]] = deque()
    try:
        for task in tasks:
            pending.append(job := _Job(task))
            # Python stops every pool when the main thread ends, though other threads may go on.
            with suppress(RuntimeError):
                _pool(n_workers - 1).submit(job.run)
            if len(pending) >= in_flight:
                yield _next_result(pending)
        while pending:
            yield _next_result(pending)
    finally:
        for job in pending:
            job.task = None
        for job in pending:
            job.wait()


class _Job(Generic[T]):
    """A task for the first thread that comes to it.

    A future would not do: Ctrl-C within its methods can leave it locked, and its thread stuck.
    """

    def __init__(self, task: Callable[[], T]) -> None:
        self.task: Callable[[], T] | None = task  # until it is begun
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        self._running = threading.Lock()

    def run(self) -> None:
        if self.task is None:
            return
        with self._running:
            task, self.task = self.task, None
            try:
                if task is not None:
                    self.results.append(_as_worker(task))
            except BaseException as error:
                self.errors.append(error)
                if not isinstance(error, Exception):  # others wait, as an earlier one comes first
                    raise

    def wait(self) -> None:
        with self._running:
            pass


def _next_result(pending: deque[_Job[T]]) -> T:
    """Return the first task's result. Until it is ready, run those that no thread has begun."""
    first = pending[0]
    for job in pending:
        if not (first.results or first.errors):
            job.run()
    first.wait()
    pending.popleft()
    if first.errors:
        raise first.errors.pop()
    return first.results.pop()


def _as_worker(task: Callable[[], T]) -> T:
    """Run a task with none of the caller's context, so that any thread runs it alike."""
    context = Context()
    context.run(_on_worker.set, True)
    return context.run(task)
