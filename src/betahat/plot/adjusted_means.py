"""Adjusted means with their intervals."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.base.errors import LimitError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.inference.effects.means import Means
from betahat.plot import canvas

MOST_POINTS = 500


@checks_keywords
def means(result: Means, *, level: float = 0.95, ax: Axes | None = None) -> Figure:
    """Draw the result of `bh.means`: the first factor along the axis, and the rest as series.

    Parameters
    ----------
    result : Means
        From `bh.means`.
    level : float
        Of the intervals. They are for each mean: judge differences by `pairs`, not by overlap.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, Means, "means", "the result of bh.means(fit, data, factor)")
    table = result.tidy(level)
    if len(table) > MOST_POINTS:
        raise LimitError(
            f"plot.means draws up to {MOST_POINTS} means, not {len(table):,}. Choose some with at=."
        )
    names = table.columns[: table.columns.index("estimate")]
    keys = [row[: len(names)] or ("All rows",) for row in table.rows()]
    levels = list(dict.fromkeys(key[0] for key in keys))
    series = list(dict.fromkeys(key[1:] for key in keys))
    is_number = len(levels) > 2 and table.dtypes[0].is_numeric()
    places = np.array([key[0] if is_number else levels.index(key[0]) for key in keys], float)
    gap = np.diff(np.unique(places)).min() if len(levels) > 1 else 1.0
    values = table.select("estimate", "conf_low", "conf_high").to_numpy().T
    values = np.where(np.isfinite(values), values, np.nan)

    ax, entries = canvas.panel(ax, canvas.columns_size(0 if is_number else len(levels))), []
    for index, (own, colour) in enumerate(zip(series, canvas.palette(len(series)), strict=True)):
        rows = np.flatnonzero([key[1:] == own for key in keys])
        rows = rows[np.argsort(places[rows])]
        along = places[rows] + (index - (len(series) - 1) / 2) * gap * 0.3 / len(series)
        estimate, low, high = values[:, rows]
        ax.vlines(along, low, high, color=colour, linewidth=1.8)
        # Lines between levels serve only to show whether series are parallel.
        width = 0.8 if is_number or len(series) > 1 else 0.0
        (line,) = ax.plot(along, estimate, color=colour, marker=canvas.marker(index), lw=width)
        entries.append((line, ", ".join(map(label_text, own))))
    if not is_number:
        canvas.name_ticks(ax.xaxis, levels)
        ax.set_xlim(-0.5, len(levels) - 0.5)
    if len(series) > 1:
        canvas.legend(ax, entries, ", ".join(names[1:]), beside=True)
    note = f"{level * 100:g}% intervals."
    if n_lost := int(np.isnan(values[0]).sum()):
        note += f" Not determined by the data: {n_lost} of {len(table)}."
    outcome = result.outcome.removeprefix("the ")
    return canvas.finish(ax, "Adjusted means", names[0] if names else "", outcome, note)
