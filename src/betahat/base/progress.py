"""A progress bar for long jobs on a terminal.

There is one bar. It names the outermost public call, and counts the outermost loop in it.
"""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, TypeVar

T = TypeVar("T")

DELAY_SECONDS = 0.5
CALL_DELAY_SECONDS = 2.0  # longer, as a first call may spend a second on imports
_REFRESH_SECONDS = 0.1


@dataclass
class _Work:
    description: str
    due: float  # when it has run for long enough to be shown
    total: int | None = None
    done: int = 0
    finished: threading.Event = field(default_factory=threading.Event)
    drawing: threading.Lock = field(default_factory=threading.Lock)


_running: dict[str, _Work] = {}  # the outer one first
_watching = threading.Lock()


def track(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, showing a progress bar on a terminal if they take over `DELAY_SECONDS`."""
    if not _on_terminal():
        yield from items
        return
    with _registered("loop", work := _Work(description, time.monotonic() + DELAY_SECONDS, total)):
        for item in items:
            yield item
            work.done += 1


def calling(name: str) -> AbstractContextManager[None]:
    """Show that a call is at work, as a search or a run of short passes has no loop to count."""
    if "call" in _running or not _on_terminal():
        return nullcontext()
    return _registered("call", _Work(f"Running {name}", time.monotonic() + CALL_DELAY_SECONDS))


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # absent, closed, or replaced by a logger
        return False


@contextmanager
def _registered(kind: Literal["call", "loop"], work: _Work) -> Iterator[None]:
    """Have some work watched, unless other work of its kind is, nested or concurrent."""
    try:
        if _running.setdefault(kind, work) is work:
            _start_watching()
        yield
    finally:
        work.finished.set()
        if _running.get(kind) is work:
            del _running[kind]
        with work.drawing:  # so the bar is gone before anything else is printed
            pass


def _start_watching() -> None:
    """Start the one thread that draws. A loop of quick calls shares it, and so stays quick."""
    if _watching.acquire(blocking=False):
        try:
            threading.Thread(target=_watch, daemon=True).start()
        except RuntimeError:  # no thread can start once the interpreter is shutting down
            _watching.release()


def _watch() -> None:
    try:
        while works := list(_running.values()):
            if any(work.due <= time.monotonic() for work in works):
                with works[0].drawing:
                    if not works[0].finished.is_set():
                        _show(works[0])
            time.sleep(_REFRESH_SECONDS)
    finally:
        _watching.release()
    if _running:  # which began just as this thread was ending
        _start_watching()


def _show(outer: _Work) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # results may be streaming there
    ) as bar:
        bar.add_task(outer.description, total=outer.total, completed=outer.done)
        task = bar.tasks[0]  # `update` could not take its total away again
        while not outer.finished.wait(_REFRESH_SECONDS):
            loop = _running.get("loop", outer)
            work = loop if loop.due <= time.monotonic() else outer
            task.description, task.total, task.completed = work.description, work.total, work.done
