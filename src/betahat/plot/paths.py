"""Coefficient paths: along the penalty of a penalised fit, and along a solver's iterations."""

from typing import Any, Protocol, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.design import Block
from betahat.models.penalized.records import penalized_model_of
from betahat.plot import canvas
from betahat.results.fit import Fit, model_of
from betahat.results.hypotheses import find_coefficients
from betahat.results.linear_model import LinearModel

_MOST_NAMED = 8
_MOST_LINES = 200
_MESH = 31
_MOST_MARKED = 40


@checks_keywords
def path(fit: Fit, *, ax: Axes | None = None) -> Figure:
    """Draw each slope of a penalised fit, per standard deviation of its column, along the penalty.

    The eight that are largest at the fit's own penalty are named, and up to 200 are drawn.

    Parameters
    ----------
    fit : Fit
        From `ridge`, `lasso` or `elastic_net`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = penalized_model_of(fit, "plot.path")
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
    title = f"Coefficient path of {model.name}"
    return canvas.finish(ax, title, "Penalty", "Slope per standard deviation", note)


class _Tuned(Protocol):
    """A model that has the part "tuning"."""

    error_name: str

    def tuning_columns(self) -> dict[str, Any]:
        """Return the values tried, first, with each one's `estimate` and `std_error`."""


@checks_keywords
def tuning(fit: Fit, *, ax: Axes | None = None) -> Figure:
    """Draw a fit's cross-validated error at each penalty or k, and mark the one chosen.

    Parameters
    ----------
    fit : Fit
        A fit that was tuned by cross-validation.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = cast("_Tuned", model_of(fit, "plot.tuning", "tuning"))
    curve = model.tuning_columns()
    setting, values = next(iter(curve.items()))
    errors = np.where(np.isfinite(curve["estimate"]), curve["estimate"], np.nan)
    low, high = errors - curve["std_error"], errors + curve["std_error"]

    ax = canvas.panel(ax)
    _penalty_axis(ax, values)
    ax.fill_between(values, low, high, color=canvas.BLUE, alpha=0.2, linewidth=0)
    (line,) = ax.plot(values, errors, "o-", color=canvas.BLUE, markersize=2.5)
    entries: list[tuple[Any, str]] = [(line, "Out-of-fold rows, ± 1 SE")]
    tied = np.flatnonzero(errors <= np.nanmin(errors) * (1 + tolerances.TIED_ERRORS))
    best = int(tied[np.argmax(values[tied] == getattr(fit, setting))])  # the chosen, or the first
    one_se = int(np.argmax(np.where(errors <= np.fmax(high[best], errors[best]), values, -1)))
    choices = [("Least error", best, "*", 12), ("Largest within 1 SE", one_se, "s", 9)]
    for name, k, shape, size in choices:
        (mark,) = ax.plot(values[k], errors[k], shape, ms=size, mfc="none", color="black")
        label = f"{values[k]}"
        if "n_nonzero" in curve:
            label = f"{values[k]:.3g} ({curve['n_nonzero'][k]:,} nonzero)"
        entries.append((mark, f"{name}: {label}"))
    chosen = ax.axvline(getattr(fit, setting), color="black", linewidth=0.8)
    canvas.legend(ax, [*entries, (chosen, f"Chosen {setting}")])
    title, across = (
        ("Choosing k", "Neighbours, k") if setting == "k" else ("Choosing the penalty", "Penalty")
    )
    return canvas.finish(ax, title, across, model.error_name.capitalize())


def _penalty_axis(ax: Axes, penalties: Floats) -> None:
    """Use a log axis, with a place for a penalty of zero if there is one."""
    if penalties.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min())


@checks_keywords
def descent(
    fits: object,
    data: object = None,
    x: str | None = None,
    y: str | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw each iteration's values of two coefficients, for one solver or several.

    Parameters
    ----------
    fits : Fit, or a list or dict of them
        Fits by maximum likelihood, such as one `logit` for each solver. A dict names them.
    data : frame, dict, path or source, optional
        The first fit's training rows, to draw contours of its loss. Any other coefficients are
        then held at their estimates.
    x, y : str, optional
        Names from `fit.terms`; by default the last two.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    models = canvas.named_models(fits, "descent", canvas.mle_model_of)
    first = next(iter(models.values()))
    spare = [term for term in first.terms if term not in (x, y)]
    if len(first.terms) < 2 or (x is not None and x == y):
        raise BetahatError("plot.descent needs two coefficients. For one, use plot.convergence.")
    y = spare.pop() if y is None else y
    names = [spare.pop() if x is None else x, y]
    paths = [_path(model, names) for model in models.values()]

    ax, entries = canvas.panel(ax, (6.0, 5.0)), list[tuple[Any, str]]()
    for name, path, stroke in zip(models, paths, canvas.strokes(len(paths)), strict=True):
        marks: dict[str, Any] = {
            "marker": canvas.marker(len(entries)),
            "markevery": slice(_MOST_MARKED),
        }
        (line,) = ax.plot(*path.T, markersize=4, **marks, **stroke)
        entries.append((line, f"{name}: {len(path) - 1:,} steps"))
    places = find_coefficients(names, first.terms)
    entries.append((ax.plot(*first.coef[places], "k*", markersize=11)[0], "Estimate"))
    note = ""
    if data is not None:
        ax.margins(0.15)
        _draw_loss(ax, first, data, places)
        held = ", with the other coefficients at their estimates" if len(first.coef) > 2 else ""
        note = f"Contours of the loss{held}."
    canvas.legend(ax, entries)
    across, up = (f"Coefficient of {name}" for name in names)
    return canvas.finish(ax, "The way to the maximum likelihood", across, up, note)


def _path(model: LinearModel, names: list[str]) -> Floats:
    if (path := model.mle.path) is None:
        raise BetahatError(
            "This fit kept no coefficients by iteration, as it has fixed effects or is from an "
            "older model file. Use plot.convergence."
        )
    return path[:, find_coefficients(names, model.terms)]


def _draw_loss(ax: Axes, model: LinearModel, data: object, places: Ints) -> None:
    if not model.has("family") or model.limit:
        raise BetahatError("Contours need one equation with finite estimates. Leave data out.")
    limits = ax.get_xlim(), ax.get_ylim()
    xs, ys = np.meshgrid(*(np.linspace(low, high, _MESH) for low, high in limits))
    points = np.tile(np.nan_to_num(model.coef), (xs.size, 1))
    points[:, places] = np.column_stack([xs.ravel(), ys.ravel()])
    points, likelihood = model.design.to_centred(points), model.likelihood

    def losses(block: Block) -> Floats:
        return np.array([likelihood.derivatives(block, at, None, False).loss for at in points])

    with model.training_rows(data) as rows:
        # The loss is nearly quadratic, so its square root has evenly spaced contours.
        heights = np.sqrt(np.maximum(rows.reduce(losses) - model.deviance / 2, 0.0))
    ax.contour(xs, ys, heights.reshape(xs.shape), 12, colors=canvas.GREY, linewidths=0.5, zorder=1)
