"""The criteria by which terms were selected."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from betahat.assess.best_subsets import CRITERIA
from betahat.assess.selection import Selection
from betahat.base.keywords import checks_keywords
from betahat.plot import canvas


@checks_keywords
def selection(path: Selection, *, axes: object = None) -> Figure:
    """Draw Cp, BIC and adjusted R² against the size of the best subsets, and mark the best of each.

    A stepwise search gets one panel, of its criterion at each step.

    Parameters
    ----------
    path : Selection
        From `selection_path`.
    axes : list of matplotlib.axes.Axes, optional
        One for each panel; by default a new figure. A search by AIC draws that in place of Cp.
    """
    canvas.require(path, Selection, "selection", "the result of bh.selection_path")
    table, shown = path.tidy(), path._shown_criteria()
    along, label = "step", "Step"
    if path.subsets:
        along, label = "size", "Coefficients, apart from the intercept"
    panels: list[Axes] = canvas.panels(axes, len(shown), (4.2, 3.6))
    for ax, name in zip(panels, shown, strict=True):
        x, y = table[along].to_numpy(), table[name].to_numpy()
        best = path._best_row(name)
        ax.plot(x, y, "o-", color=canvas.BLUE, markersize=3.5)
        (mark,) = ax.plot(x[best], y[best], "k*", ms=13, mfc="none")
        canvas.legend(ax, [(mark, f"Best: {along} {x[best]}")])
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        words = CRITERIA[name][0].upper() + CRITERIA[name][1:]
        title = f"{words} of the best subsets" if path.subsets else f"{words} at each step"
        figure = canvas.finish(ax, title, label, words)
    return figure
