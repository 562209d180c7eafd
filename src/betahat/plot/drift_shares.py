"""The shares of training rows and of new rows, side by side."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from betahat.assess.drift import Drift
from betahat.base.errors import BetahatError
from betahat.base.keywords import at_most, checks_keywords
from betahat.plot import canvas

_USUAL_PANELS, _MOST_PANELS, _MOST_BARS = 6, 24, 12


@checks_keywords
def drift(
    result: Drift, columns: str | Sequence[str] | None = None, *, axes: object = None
) -> Figure:
    """Draw each bin's share of the training rows and of the new rows, in a panel for each column.

    Parameters
    ----------
    result : Drift
        From `drift`.
    columns : str or list of str, optional
        As named in its `tidy`. By default the six that moved most.
    axes : list of matplotlib.axes.Axes, optional
        Where to draw, one for each panel; by default a new figure.
    """
    table = canvas.require(result, Drift, "drift", "the result of bh.drift").tidy_columns()
    if columns is None:
        most_moved = np.argsort(-np.nan_to_num(table["psi"]), kind="stable")[:_USUAL_PANELS]
        columns = [table["column"][place] for place in sorted(most_moved)]
    names = list(columns) if isinstance(columns, list | tuple) else [str(columns)]
    if not names:
        raise BetahatError("plot.drift was given no columns. Name some, or leave columns out.")
    at_most(_MOST_PANELS, "plot.drift", names)
    tables = [result.bin_columns(name) for name in names]
    drawn = canvas.panels(axes, len(names), (4.6, 3.9))
    for ax, name, bins in zip(drawn, names, tables, strict=True):
        then, now = np.nan_to_num([bins["training"], bins["new"]])
        shown = np.sort(np.argsort(-np.abs(now - then), kind="stable")[:_MOST_BARS])
        places = np.arange(len(shown))
        before = ax.barh(places - 0.2, then[shown], 0.4, color=canvas.GREY, alpha=0.6)
        after = ax.barh(places + 0.2, now[shown], 0.4, color=canvas.BLUE)
        if len(shown):
            canvas.name_rows(ax, [bins["bin"][place] for place in shown])
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        if ax is drawn[0]:
            ax.margins(x=0.45)  # room for the legend
            canvas.legend(ax, [(before, "Training"), (after, "New")], loc="lower right")
        row = table["column"].index(name)
        verdict = f"Stability index {table['psi'][row]:.2f}: {table['drift'][row]}."
        left_out = f"The {len(shown)} of {len(then):,} levels that moved most."
        figure = canvas.finish(
            ax, name, "Share of rows", "", verdict, left_out * (len(shown) < len(then))
        )
    return figure
