"""Curves with their bands: as lines along a number, or as points with bars along a factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from betahat.base.arrays import Array, Floats
from betahat.base.levels import Label
from betahat.plot import canvas, overlays
from betahat.plot.predictors import Predictor


class Curve(NamedTuple):
    """One curve: its name, its values, and (low, high) for each band."""

    name: str
    values: Floats
    bands: list[Floats]


def lay_out(
    ax: Axes, along: Predictor, levels: Sequence[Label], xs: Floats, n_curves: int
) -> tuple[Floats, Floats]:
    """Mark the x axis. Return the rows' places and the curves' shifts within a level."""
    if not along.discrete:
        along.mark(ax.xaxis)
        return xs, np.zeros(n_curves)
    overlays.name_levels(ax, list(map(along.written, levels)))
    jitter = np.random.default_rng(0).uniform(-0.22, 0.22, len(xs)) / n_curves
    return xs + jitter, (np.arange(n_curves) - (n_curves - 1) / 2) * 0.7 / n_curves


def draw_curves(
    ax: Axes, grid: Array, curves: Sequence[Curve], shifts: Floats | None
) -> list[tuple[Any, str]]:
    """Draw lines with bands, or at `shifts` points with bars, and return a legend's entries."""
    entries, scale = [], 1.0 if len(grid) * len(curves) <= 24 else 0.5
    strokes = overlays.next_strokes(ax, len(curves))
    nudge = overlays.NUDGE * len(overlays.layers(ax))
    for place, (curve, stroke) in enumerate(zip(curves, strokes, strict=True)):
        colour = stroke["color"]
        if shifts is None:
            (line,) = ax.plot(grid, curve.values, linewidth=2, **stroke)
            for (low, high), alpha in zip(curve.bands, (0.25, 0.08), strict=False):
                ax.fill_between(grid, low, high, color=colour, alpha=alpha, linewidth=0)
        else:
            at = grid + shifts[place] + nudge / len(curves)
            (line,) = ax.plot(
                at, curve.values, canvas.marker(place), color=colour, mec="black", ms=7 * scale
            )
            for (low, high), alpha in zip(curve.bands, (1.0, 0.2), strict=False):
                ax.vlines(
                    at, low, high, color="black", alpha=alpha, linewidth=2 * scale, zorder=1.5
                )
        entries.append((line, curve.name))
    return entries
