"""Random effects by level, with their intervals: the caterpillar plot."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import require_choice, warn
from betahat.base.keywords import checks_keywords
from betahat.plot import canvas
from betahat.plot.estimates import MOST_POINTS
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.vcov.wald import critical_value

_MOST_PANELS = 12
MOST_NAMED_LEVELS = 40


@checks_keywords
def random_effects(
    fit: Fit, group: str | None = None, *, level: float = 0.95, axes: object = None
) -> Figure:
    """Draw each group's random effects with their intervals, in a panel for each effect.

    Levels are sorted by their first effect, and keep that order in the panels of the others.

    Parameters
    ----------
    fit : Fit
        From `mixed`, or from `gam` with a random term.
    group : str, optional
        One grouping, as named in `fit.variances()`; by default all.
    level : float
        Of the intervals, which take the variances and fixed effects as known.
    axes : list of matplotlib.axes.Axes, optional
        Where to draw, one for each panel; by default a new figure.
    """
    model = linear_model_of(fit, "plot.random_effects", "random", absorbed=True)
    multiple = critical_value(level, np.inf)
    assert model.parts.random
    table = pl.DataFrame(model.parts.random.effect_columns(model.design))
    if group is not None:
        require_choice("group", group, table["group"].unique(maintain_order=True).to_list())
        table = table.filter(group=group)
    effects = table.partition_by("group", "term")
    if len(effects) > _MOST_PANELS:
        warn(f"Drew {_MOST_PANELS} of {len(effects):,} effects. fit.random_effects() has them all.")
        effects = effects[:_MOST_PANELS]
    named = [len(effect) for effect in effects if len(effect) <= MOST_NAMED_LEVELS]
    size = 4.6, max(3.7, 1.5 + 0.16 * max(named, default=0))
    drawn = canvas.panels(axes, len(effects), size)
    orders: dict[str, tuple[str, Ints]] = {}
    for ax, effect in zip(drawn, effects, strict=True):
        grouping, name = effect["group"][0], effect["term"][0]
        estimates = effect["estimate"].to_numpy()
        if grouping not in orders:
            orders[grouping] = name, np.argsort(-estimates, kind="stable")
        first, order = orders[grouping]
        _draw_levels(
            ax, effect["level"], order, estimates, multiple * effect["std_error"].to_numpy()
        )
        figure = canvas.finish(
            ax,
            f"{name} by {grouping}",
            f"Random effect, with {level * 100:g}% interval",
            f"Rank by {first}" * (len(order) > MOST_NAMED_LEVELS),
            "Its variance is estimated as zero." * (not estimates.any()),
            f"{MOST_POINTS} of {len(order):,} levels, evenly by rank." * (len(order) > MOST_POINTS),
        )
    return figure


def _draw_levels(
    ax: Axes, levels: pl.Series, order: Ints, estimates: Floats, margins: Floats
) -> None:
    """Draw the levels in `order` from the top: by name if they are few, and otherwise by rank."""
    is_named = len(order) <= MOST_NAMED_LEVELS
    ranks = np.linspace(0, len(order) - 1, min(len(order), MOST_POINTS)).round().astype(np.intp)
    values, margins = estimates[order[ranks]], margins[order[ranks]]
    places, width, alpha = (ranks, 1.8, 1.0) if is_named else (ranks + 1, 0.8, 0.35)
    ax.axvline(0, **canvas.GUIDE)
    ax.hlines(places, values - margins, values + margins, canvas.BLUE, lw=width, alpha=alpha)
    ax.plot(values, places, "o", color=canvas.BLUE, markersize=5 if is_named else 2)
    if is_named:
        canvas.name_rows(ax, levels.gather(order).to_list())
    else:
        ax.invert_yaxis()
