"""Rows counted and drawn by their class."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError
from betahat.base.levels import Label, label_text
from betahat.design import Block, Rows
from betahat.plot import canvas
from betahat.plot.sampling import Sample


def classes_of(rows: Rows) -> Sequence[Label]:
    """Return the rows' classes, refusing counts of trials."""
    if not rows.design.class_totals:
        raise DataError("This plot needs one class a row, not counts of trials. Use plot.fitted.")
    return rows.design.response.levels or ()


def class_shares(rows: Rows, width: int, cells: Callable[[Block], Ints]) -> Floats:
    """Return the share of each class's rows in each of `width` cells; cell -1 is left out."""
    shape = len(rows.design.class_totals), width + 1

    def count(block: Block) -> Floats:
        places = block.y * shape[1] + cells(block) + 1
        return np.bincount(places, block.counts, shape[0] * shape[1]).astype(np.float64)

    table = rows.reduce(count).reshape(shape)[:, 1:]
    totals = table.sum(axis=1, keepdims=True)
    return np.asarray(table / np.where(totals > 0, totals, 1))


def histograms(rows: Rows, places: Callable[[Block], Floats], edges: Floats) -> Floats:
    """Return the share of each class's rows between each pair of edges."""

    def bins(block: Block) -> Ints:
        values = places(block)[0]
        return np.where(np.isnan(values), -1, np.searchsorted(edges[1:-1], values))

    return class_shares(rows, len(edges) - 1, bins)


def draw_points(ax: Axes, sample: Sample, classes: Sequence[Label]) -> list[tuple[Any, str]]:
    """Scatter a sample's two measures by class, and return the entries of a legend."""
    codes, entries = sample.block.y, []
    for code, (label, colour) in enumerate(zip(classes, canvas.palette(len(classes)), strict=True)):
        own, shape = sample.values[:, codes == code], canvas.marker(code)
        # Rare classes go on top.
        above = 3 - own.shape[1] / len(codes)
        ax.scatter(*own, color=colour, marker=shape, zorder=above, **canvas.dots(own.shape[1]))
        entries.append((Line2D([], [], color=colour, marker=shape, ls=""), label_text(label)))
    return entries
