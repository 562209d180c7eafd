"""Plots as images inside a page, drawn without pyplot and whatever the user's style."""

import base64
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

from betahat.base.errors import BetahatError
from betahat.plot.canvas import SIZE, columns_size

_SIZE = (5.2, 4.0)
_MOST_VECTOR_POINTS = 150

# Matplotlib's settings are global, so threads take turns to change and restore them. A fork waits
# for the lock too, so that the child starts with the user's settings.
_settings_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_settings_lock.acquire,
        after_in_parent=_settings_lock.release,
        after_in_child=_settings_lock.release,
    )


@dataclass(frozen=True)
class Picture:
    """An image, what it shows, and which rows it is from."""

    source: str
    description: str
    rows: str
    is_wide: bool


@dataclass(frozen=True)
class Gallery:
    """A section's pictures, and why any are missing. A refused plot does not stop a report."""

    rows: str  # which rows the pictures are from, unless one says otherwise
    pictures: list[Picture] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def add(
        self,
        draw: Callable[..., object],
        *args: object,
        lines: int = 0,
        columns: int = 0,
        rows: str = "",
        **options: object,
    ) -> None:
        """Add a plot that takes `ax`, with room for any named `lines` or `columns`."""
        size = (_SIZE[0], max(2.6, 1.7 + 0.24 * min(lines, 40))) if lines else _SIZE
        if columns_size(columns) != SIZE:
            size = columns_size(columns)
        with self._drawing(1, size, rows or self.rows) as (ax,):
            draw(*args, ax=ax, **options)

    def add_panels(
        self,
        draw: Callable[..., object],
        count: int,
        *args: object,
        lines: int = 0,
        **options: object,
    ) -> None:
        """Add a plot that takes `axes`, as separate pictures that a narrow screen can stack."""
        with self._drawing(count, (_SIZE[0], max(3.6, 1.5 + 0.18 * lines)), self.rows) as axes:
            draw(*args, axes=axes, **options)

    @contextmanager
    def _drawing(self, count: int, size: tuple[float, float], rows: str) -> Iterator[list[Axes]]:
        with _settings_lock, matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            # Text stays text, so the browser draws the letters that Matplotlib's font lacks.
            matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "betahat"})
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            axes = [Figure(size, layout="constrained").add_subplot() for _ in range(count)]
            try:
                yield axes
            except BetahatError as error:
                if (refusal := f"A plot is left out. {error}") not in self.refusals:
                    self.refusals.append(refusal)
            else:
                self.pictures.extend(_picture(ax, rows) for ax in axes)


def _picture(ax: Axes, rows: str) -> Picture:
    scatters = [each for each in ax.collections if isinstance(each, PathCollection)]
    if sum(np.size(each.get_offsets()) // 2 for each in scatters) > _MOST_VECTOR_POINTS:
        for each in scatters:
            each.set_rasterized(True)
    image = io.BytesIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    ax.figure.figure.savefig(image, format="svg", dpi=120, metadata=blank)
    names = " against ".join(filter(None, (ax.get_ylabel(), ax.get_xlabel())))
    description = f"{' '.join(ax.get_title('left').split())}: {names}"
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return Picture(source, description, rows, ax.figure.figure.get_figwidth() > _SIZE[0])
