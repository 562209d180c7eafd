"""A penalised fit's coefficients and cross-validated error, along its penalties."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.models.penalized.records import PenalizedModel
from betahat.plot import canvas
from betahat.results.fit import Fit

_WANTED = "a fit from ridge, lasso or elastic_net"
_MOST_NAMED = 8
_MOST_LINES = 200


@checks_keywords
def path(fit: Fit, *, ax: Axes | None = None) -> Figure:
    """Draw each slope of a penalised fit, per standard deviation of its column, along the penalty.

    The eight that are largest at the fit's own penalty are named, and up to 200 are drawn.
    """
    model = canvas.require_model(fit, PenalizedModel, "path", _WANTED)
    penalties, places = model.profiles.penalties, model.profiles.places
    if len(penalties) < 2:
        raise BetahatError(
            f"This {model.name} had only one penalty, so it has no path. Leave penalty out, or "
            "give a list."
        )
    is_slope = np.isin(places, model.slopes)
    places = places[is_slope]
    slopes = model.profiles.coef[:, is_slope] * model.spreads[places % model.design.width]
    order = np.lexsort((-np.abs(slopes).max(axis=0), -np.abs(model.standardized[places])))
    named, rest = order[:_MOST_NAMED], order[_MOST_NAMED:_MOST_LINES]

    ax, entries = canvas.panel(ax, (7.0, 4.2)), list[tuple[Any, str]]()
    _penalty_axis(ax, penalties)
    ax.axhline(0, **canvas.GUIDE)
    lines = [np.column_stack([penalties, slopes[:, k]]) for k in rest]
    ax.add_collection(LineCollection(lines, colors=canvas.GREY, linewidths=0.5, alpha=0.4))
    columns = model.name_columns(places[named]).values()
    names = ["/".join(map(label_text, parts)) for parts in zip(*columns, strict=True)]
    for k, name, stroke in zip(named, names, canvas.strokes(len(named)), strict=True):
        entries.append((ax.plot(penalties, slopes[:, k], **stroke)[0], name))
    entries.append((ax.axvline(model.penalty, color="black", linewidth=0.8), "Chosen penalty"))
    canvas.legend(ax, entries, beside=True)
    note = (
        f"Of {len(order):,} slopes, the {_MOST_LINES} largest." if order[_MOST_LINES:].size else ""
    )
    return canvas.finish(ax, "Coefficient path", "Penalty", "Slope per standard deviation", note)


@checks_keywords
def tuning(fit: Fit, *, ax: Axes | None = None) -> Figure:
    """Draw a penalised fit's cross-validated error at each penalty, and mark the one chosen."""
    model = canvas.require_model(fit, PenalizedModel, "tuning", _WANTED)
    curve = model.tuning_columns()
    penalties, n_nonzero = curve["penalty"], curve["n_nonzero"]
    errors = np.where(np.isfinite(curve["estimate"]), curve["estimate"], np.nan)
    low, high = errors - curve["std_error"], errors + curve["std_error"]

    ax = canvas.panel(ax)
    _penalty_axis(ax, penalties)
    ax.fill_between(penalties, low, high, color=canvas.BLUE, alpha=0.2, linewidth=0)
    (line,) = ax.plot(penalties, errors, "o-", color=canvas.BLUE, markersize=2.5)
    entries: list[tuple[Any, str]] = [(line, "Out-of-fold rows, ± 1 SE")]
    best = int(np.nanargmin(errors))
    one_se = int(np.argmax(errors <= np.fmax(high[best], errors[best])))
    choices = [("Least error", best, "*", 12), ("Largest within 1 SE", one_se, "s", 9)]
    for name, k, shape, size in choices:
        (mark,) = ax.plot(penalties[k], errors[k], shape, ms=size, mfc="none", color="black")
        entries.append((mark, f"{name}: {penalties[k]:.3g} ({n_nonzero[k]:,} nonzero)"))
    entries.append((ax.axvline(model.penalty, color="black", linewidth=0.8), "Chosen penalty"))
    canvas.legend(ax, entries)
    return canvas.finish(ax, "Choosing the penalty", "Penalty", model.error_name.capitalize())


def _penalty_axis(ax: Axes, penalties: Floats) -> None:
    """Use a log axis, with a place for a penalty of zero if there is one."""
    if penalties.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min())
