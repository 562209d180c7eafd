"""A progress bar for long jobs, on a terminal or in a notebook.

There is one bar. It names the outermost public call, and counts the outermost loop in it.
"""

import html
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar
from uuid import uuid4

T = TypeVar("T")

DELAY_SECONDS = 0.5
CALL_DELAY_SECONDS = 2.0  # longer, as a first call may spend a second on imports
_REFRESH_SECONDS = 0.1


@dataclass
class _Work:
    """Work that is watched within a `with` block, unless other work of its kind already is."""

    kind: Literal["call", "loop"]
    description: str
    total: int | None = None
    done: int = 0
    is_finished: bool = False
    started: float = field(default_factory=time.monotonic)
    drawing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_long(self) -> bool:
        delay = CALL_DELAY_SECONDS if self.kind == "call" else DELAY_SECONDS
        return time.monotonic() - self.started >= delay

    def __enter__(self) -> Self:
        if _running.setdefault(self.kind, self) is self:
            _start_watching()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_finished = True
        if _running.get(self.kind) is self:
            _running.pop(self.kind, None)
        # A traceback that is kept, as a notebook's is, would keep an interrupted loop open.
        if self.kind == "call" and (loop := _running.get("loop")) and loop.started >= self.started:
            loop.__exit__()
        with self.drawing:  # so the bar is gone before anything else is printed
            pass


_running: dict[str, _Work] = {}  # the outer one first
_watching = threading.Lock()


def track(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, showing a progress bar if they take over `DELAY_SECONDS`."""
    if not _is_watched():
        yield from items
        return
    with _Work("loop", description, total) as work:
        for item in items:
            yield item
            work.done += 1


def calling(name: str) -> AbstractContextManager[object]:
    """Show that a call is at work, as a search or a run of short passes has no loop to count."""
    if "call" in _running or not _is_watched():
        return nullcontext()
    return _Work("call", f"Running {name}")


def _notebook() -> Any:
    """Return IPython's shell if it serves a notebook, without importing it."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


def _is_watched() -> bool:
    try:
        return _notebook() is not None or sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # absent, closed, or replaced by a logger
        return False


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
            if any(work.is_long for work in works):
                with works[0].drawing:
                    if not works[0].is_finished:
                        (_show_in_notebook if _notebook() else _show_on_terminal)(works[0])
            time.sleep(_REFRESH_SECONDS)
    finally:
        _watching.release()
    if _running:  # which began just as this thread was ending
        _start_watching()


def _frames(outer: _Work) -> Iterator[_Work]:
    """Yield the work to draw at each refresh, until `outer` is finished."""
    while not outer.is_finished:
        loop = _running.get("loop", outer)
        yield loop if loop.is_long else outer
        time.sleep(_REFRESH_SECONDS)


def _show_in_notebook(outer: _Work) -> None:
    # rich would need ipywidgets here, but every notebook can replace a piece of HTML.
    publish, shown = _notebook().display_pub.publish, ""
    place = {"display_id": uuid4().hex}
    for work in _frames(outer):
        share = f' value="{work.done / work.total:.2f}"' if work.total else ""
        elapsed = timedelta(seconds=int(time.monotonic() - outer.started))
        bar = f"{html.escape(work.description)} <progress{share}></progress> {elapsed}"
        if bar != shown:
            publish({"text/html": bar}, transient=place, update=bool(shown))
            shown = bar
    if shown:
        publish({}, transient=place, update=True)


def _show_on_terminal(outer: _Work) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        get_time=time.monotonic,
        redirect_stdout=False,  # results may be streaming there
    ) as bar:
        bar.add_task(outer.description, total=outer.total, completed=outer.done)
        task = bar.tasks[0]  # `update` could not take its total away again
        task.start_time = outer.started
        for work in _frames(outer):
            task.description, task.total, task.completed = work.description, work.total, work.done
