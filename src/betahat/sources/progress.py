"""A progress bar for long jobs on a terminal."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

DELAY_SECONDS = 0.5

_bar_in_use = threading.Lock()


def track(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, with a passing bar on a terminal's stderr once they prove slow.

    Only the outermost of nested or concurrent loops shows one.
    """
    if not _on_terminal() or not _bar_in_use.acquire(blocking=False):
        yield from items
        return
    try:
        remaining = iter(items)
        due = time.monotonic() + DELAY_SECONDS
        for done, item in enumerate(remaining, 1):
            yield item
            if time.monotonic() > due and done != total:
                yield from _with_bar(remaining, done, total, description)
    finally:
        _bar_in_use.release()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # it is absent, closed, or a logger's stand-in
        return False


def _with_bar(items: Iterator[T], done: int, total: int | None, description: str) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # results may be streaming there
    ) as bar:
        task = bar.add_task(description, total=total, completed=done)
        for item in items:
            yield item
            bar.advance(task)
