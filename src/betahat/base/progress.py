"""A progress bar for long jobs on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

DELAY_SECONDS = 0.5
_REFRESH_SECONDS = 0.1

_bar_in_use = threading.Lock()


def track(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, showing a progress bar on a terminal if they take over `DELAY_SECONDS`.

    Only the outermost of nested or concurrent loops shows one.
    """
    if not _on_terminal() or not _bar_in_use.acquire(blocking=False):
        yield from items
        return
    done, finished = 0, threading.Event()
    # On a thread of its own, so that it shows even while the first item is still being worked on.
    bar = threading.Thread(
        target=_show, args=(description, total, lambda: done, finished), daemon=True
    )
    try:
        with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
            bar.start()
        for item in items:
            yield item
            done += 1
    finally:
        finished.set()
        if bar.is_alive():
            bar.join()
        _bar_in_use.release()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # absent, closed, or replaced by a logger
        return False


def _show(
    description: str, total: int | None, done: Callable[[], int], finished: threading.Event
) -> None:
    if finished.wait(DELAY_SECONDS):
        return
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
        task = bar.add_task(description, total=total, completed=done())
        while not finished.wait(_REFRESH_SECONDS):
            bar.update(task, completed=done())
