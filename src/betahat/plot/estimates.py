"""Coefficients and adjusted means, with their intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, LimitError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.families.links import IDENTITY, LOG, LOGIT
from betahat.inference.confidence import ConfidenceRegion
from betahat.inference.confounding import Confounding
from betahat.inference.effects.means import Means
from betahat.plot import canvas, overlays
from betahat.plot.outcomes import baseline, has_cutpoints, outcome_name
from betahat.results.fit import Fit
from betahat.results.hypotheses import find_coefficients
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.results.wald_tests import ratios_if_asked
from betahat.vcov.wald import critical_value

MOST_TERMS = 30
LARGEST_RATIO = 1e43  # an axis of ratios goes no further
MOST_POINTS = 500
_BESIDE = "estimate"  # marks the numbers written beside the axes


@checks_keywords
def coefficients(
    fit: Fit,
    terms: str | Sequence[str] | None = None,
    *,
    exponentiate: bool = False,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """Draw coefficients or their ratios, with intervals. One that is not finite says why.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients.
    terms : str or list of str, optional
        Names from `fit.terms`, or of terms such as a factor, for all their coefficients. By default
        all but the intercept or cutpoints; of more than 30, those that are most standard errors
        from zero, or furthest from it if the fit has no standard errors.
    exponentiate : bool
        Draw odds, rate or risk ratios, or whichever the link gives, on a log axis.
    level : float
        Of the intervals.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = linear_model_of(fit, "plot.coefficients", absorbed=True)
    table, cut = ratios_if_asked(model, model.tidy_columns(level), exponentiate), ""
    blank = np.full(len(model.coef), np.nan)  # for a fit without standard errors
    if terms is None:
        skipped = model.design.intercept and model.design.width > 1
        places = model.places(range(skipped, model.design.width))
        places = places[~np.isin(places, model.design.smooth_columns)]
        strength = np.abs(table.get("statistic", model.coef))
        strength[np.isinf(model.coef)] = np.inf
        how_far = "most standard errors" if model.has("wald") else "furthest"
        strongest, cut = _strongest(strength[places], f"are {how_far} from zero")
        places = places[strongest]
    else:
        groups = {x.name: model.places(x.columns).tolist() for x in model.design.layout.terms}
        places = find_coefficients(terms, model.terms, groups)
    if not len(places):
        raise BetahatError("There is no coefficient to draw. Add a term, or name one.")
    values = np.array(
        [table.get(name, blank)[places] for name in ("estimate", "conf_low", "conf_high")]
    )
    if exponentiate:
        values = values.clip(1 / LARGEST_RATIO, LARGEST_RATIO)
        values[:, ~np.isfinite(model.coef[places])] = np.nan

    ax, names, aliased = canvas.panel(ax, canvas.rows_size(len(places))), model.terms, model.aliased
    ax.axvline(float(exponentiate), **canvas.GUIDE)
    own, every = overlays.shared_rows(ax, [names[place] for place in places])
    n_earlier, (stroke,) = len(overlays.layers(ax)), overlays.next_strokes(ax, 1)
    rows = np.array(own) + 0.5 * n_earlier / (n_earlier + 2)  # always nearest to their own names
    points = intervals(ax, rows, values, stroke["color"], canvas.marker(n_earlier))
    for row, place, estimate in zip(rows, places, values[0], strict=True):
        if not np.isfinite(value := model.coef[place]):
            sign = "" if np.isnan(value) else ": +∞" if value > 0 else ": −∞"
            remark(ax, row, "no estimate: collinear" if aliased[place] else f"separated{sign}")
        else:
            _write_beside(ax, row, estimate)
    if n_earlier:  # a row has room for one number
        for words in [words for words in ax.texts if words.get_gid() == _BESIDE]:
            words.remove()
    if exponentiate:
        ratio_axis(ax.xaxis)
    canvas.name_rows(ax, every)
    title, unit = captions(model, exponentiate)
    units = "Each is per unit of its own term, so sizes are not comparable."
    if _share_a_unit(model, places):
        units = ""
    along = f"{unit}, with {level * 100:g}% interval" if model.has("wald") else unit
    layer = overlays.Layer.of(model, "", [units, cut, *model.caveats], (along, title))
    overlays.add(ax, layer, [(points, "")])
    along, title = overlays.labels(ax)  # the title names the outcome, as the y axis cannot
    return canvas.finish(ax, title, along, "", *overlays.notes(ax))


@checks_keywords
def confounding(result: Confounding, *, level: float = 0.95, ax: Axes | None = None) -> Figure:
    """Draw each crude estimate above its adjusted one.

    Terms have different units, so each pair is drawn in its adjusted standard errors.

    Parameters
    ----------
    result : Confounding
        From `bh.confounding`.
    level : float
        The confidence level of the intervals.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, Confounding, "confounding", "the result of bh.confounding(fit, data)")
    multiple = critical_value(level, np.inf)
    if not result.terms:
        raise BetahatError("The model has no terms to compare. Add some.")
    unit = np.where(result.adjusted_std_error > 0, result.adjusted_std_error, np.nan)
    with np.errstate(invalid="ignore"):  # under separation both may be infinite
        places, cut = _strongest(np.abs(result.crude - result.adjusted) / unit, "move most")
    ax, rows = canvas.panel(ax, canvas.rows_size(2 * len(places))), np.arange(len(places))
    ax.axvline(0, **canvas.GUIDE)
    pairs = [
        ("Crude", result.crude, result.crude_std_error, -0.17, canvas.ORANGE, "^"),
        ("Adjusted", result.adjusted, result.adjusted_std_error, 0.17, canvas.BLUE, "o"),
    ]
    entries = []
    for name, estimate, error, shift, colour, shape in pairs:
        values = (estimate + np.outer([0, -multiple, multiple], error))[:, places] / unit[places]
        entries.append((intervals(ax, rows + shift, values, colour, shape), name))
        for row, value, end in zip(rows + shift, estimate[places], values[2], strict=True):
            if np.isfinite(end):
                ax.annotate(f"  {value:.3g}", (end, row), va="center", fontsize="small")
    for row in np.flatnonzero(~np.isfinite(unit[places])).tolist():
        remark(ax, row, "no finite adjusted estimate")
    ax.margins(x=0.18)
    owners = [f"{label_text(label)}/" for label in result.classes] or [""] * len(result.terms)
    canvas.name_rows(ax, [owners[place] + result.terms[place] for place in places])
    canvas.legend(ax, entries, beside=True)
    note = f"{level * 100:g}% intervals. The numbers are the coefficients."
    along = "Estimate, in adjusted standard errors"
    return canvas.finish(ax, "Alone, and adjusted for the other terms", along, "", note, cut)


@checks_keywords
def confidence_region(result: ConfidenceRegion, *, ax: Axes | None = None) -> Figure:
    """Draw the ellipse from `bh.confidence_region`, with the estimate and any zero in view.

    Parameters
    ----------
    result : ConfidenceRegion
        From `bh.confidence_region`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    wanted = "the result of bh.confidence_region(fit, a, b)"
    canvas.require(result, ConfidenceRegion, "confidence_region", wanted)
    ax, edge = canvas.panel(ax, (5.4, 4.6)), [column.to_numpy() for column in result.tidy()]
    ax.fill(*edge, color=canvas.BLUE, alpha=0.2, linewidth=0)
    ax.plot(*edge, color=canvas.BLUE)
    ax.plot(*result.estimate, "o", color="black")
    for (low, high), draw in [(ax.get_xlim(), ax.axvline), (ax.get_ylim(), ax.axhline)]:
        if low < 0 < high:
            draw(0, **canvas.GUIDE)
    title = f"{100 * result.level:g}% joint confidence region"
    across, up = (f"Coefficient of {term}" for term in result.terms)
    return canvas.finish(ax, title, across, up, "The point is the estimate.", *result.notes)


def changes(
    labels: Sequence[str], values: Floats, scale: str, is_ratio: bool, *, ax: Axes | None = None
) -> Figure:
    """Draw the (estimate, low, high) differences or ratios that go with some named changes."""
    ax = canvas.panel(ax, canvas.rows_size(len(labels)))
    ax.axvline(float(is_ratio), **canvas.GUIDE)
    drawn = values.clip(1 / LARGEST_RATIO, LARGEST_RATIO) if is_ratio else values
    intervals(ax, np.arange(len(labels)), drawn, canvas.BLUE, "o")
    for row, value in enumerate(values[0]):
        _write_beside(ax, row, value, 3)
    if is_ratio:
        ratio_axis(ax.xaxis)
    canvas.name_rows(ax, labels)
    note = "Bars are 95% intervals." if np.isfinite(values[1]).any() else ""
    return canvas.finish(ax, "What goes with each change", scale, "", note)


def _write_beside(ax: Axes, row: float, value: float, digits: int = 4) -> None:
    shown = f"{value:,.0f}" if 1000 <= abs(value) < 1e10 else f"{value:#.{digits}g}"
    at = ax.get_yaxis_transform()
    ax.text(
        1, row, f" {shown.removesuffix('.')}", transform=at, va="center", size="small", gid=_BESIDE
    )


def _share_a_unit(model: LinearModel, places: Ints) -> bool:
    """Whether the coefficients are all for levels of factors, or all slopes of the same number."""
    design = model.design
    numbers = {
        frozenset(index for index in item.term.variables if not design.variables[index].levels)
        for item in design.layout.terms
        if np.isin(model.places(item.columns), places).any()
    }
    return len(numbers) <= 1 and not any(design.variables[i].width for own in numbers for i in own)


def captions(model: LinearModel, exponentiate: bool) -> tuple[str, str]:
    """Say what the coefficients are about, and what scale they are on."""
    name, link = model.design.response.expr.text, model.link
    title, unit = outcome_name(model), "coefficient" if link is IDENTITY else link.scale
    if model.equation_labels and model.equation_labels == model.mean_labels:  # no baseline
        title = f"Each class of {name}, relative to the others"
    elif model.equation_labels:
        title = f"Odds against {name} = {label_text(baseline(model))}"
    elif has_cutpoints(model):
        title = f"{'Odds of' if model.ratio else 'Shift towards'} a higher {name}"
        unit = unit if model.ratio else f"slope under the {link.name} link"
    elif link is LOGIT and has_classes(model):
        title = title.replace("Probability", "Odds", 1)
    elif link is LOG:
        unit = f"log {model.ratio}"
    return title, (str(model.ratio) if exponentiate else unit).capitalize()


def intervals(ax: Axes, rows: Array, values: Floats, colour: str, shape: str) -> Any:
    """Draw (estimate, low, high) on each row, and return the artist of the estimates."""
    estimate, low, high = np.where(np.isfinite(values), values, np.nan)
    arrow = {"arrowstyle": "->", "color": colour, "linewidth": 1.8, "shrinkA": 0, "shrinkB": 0}
    is_endless = np.isinf(values[1:]) & np.isfinite(estimate)
    for edge, place in np.argwhere(is_endless).tolist():
        row, across = rows[place], ax.get_yaxis_transform()
        ax.annotate("", (edge, row), (estimate[place], row), across, "data", arrow)
    ax.hlines(rows, *np.where(is_endless, estimate, [low, high]), color=colour, linewidth=1.8)
    return ax.plot(estimate, rows, shape, color=colour, markersize=5)[0]


def remark(ax: Axes, row: float, words: str) -> None:
    """Write on a row why it has no point."""
    style: dict[str, Any] = {"color": canvas.GREY, "fontsize": "small", "style": "italic"}
    ax.text(0.02, row, words, transform=ax.get_yaxis_transform(), va="center", **style)


def _strongest(strength: Floats, why: str) -> tuple[Ints, str]:
    """Choose as many places as can be read, in their own order, and say if some were left out."""
    places = np.sort(np.argsort(-strength, kind="stable")[:MOST_TERMS])
    cut = f"The {MOST_TERMS} of {len(strength):,} that {why}."
    return places, cut if len(places) < len(strength) else ""


def ratio_axis(axis: Axis) -> None:
    """Put an axis on a log scale, with plain numbers at its ticks."""
    ax, is_x = axis.axes, axis is axis.axes.xaxis
    (ax.set_xscale if is_x else ax.set_yscale)("log")
    low, high = ax.get_xlim() if is_x else ax.get_ylim()
    steps = (1.0,) if high > 300 * low else (1.0, 2.0, 5.0)
    axis.set_major_locator(
        LogLocator(subs=steps) if high > 8 * low else MaxNLocator(5 if is_x else 9, steps=[1, 2, 5])
    )
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))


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
    columns = ("estimate", "conf_low", "conf_high")
    values = np.array([table.get_column(x, default=np.full(len(table), np.nan)) for x in columns])
    values = np.where(np.isfinite(values), values, np.nan)

    ax, entries = canvas.panel(ax, canvas.columns_size(0 if is_number else len(levels))), []
    if not is_number:
        overlays.name_levels(ax, levels)
        ax.set_xlim(-0.5, len(levels) - 0.5)
    strokes = overlays.next_strokes(ax, len(series))
    places += gap * overlays.NUDGE * len(overlays.layers(ax)) / len(series)
    for index, (own, stroke) in enumerate(zip(series, strokes, strict=True)):
        colour = stroke["color"]
        rows = np.flatnonzero([key[1:] == own for key in keys])
        rows = rows[np.argsort(places[rows])]
        along = places[rows] + (index - (len(series) - 1) / 2) * gap * 0.3 / len(series)
        estimate, low, high = values[:, rows]
        ax.vlines(along, low, high, color=colour, linewidth=1.8)
        # Lines between levels serve only to show whether series are parallel.
        width = 0.8 if is_number or len(series) > 1 else 0.0
        (line,) = ax.plot(along, estimate, color=colour, marker=canvas.marker(index), lw=width)
        entries.append((line, ", ".join(map(label_text, own))))
    note = f"{level * 100:g}% intervals."
    if not np.isfinite(values[1]).any():
        note = "These means have no standard errors."
    if n_lost := int(np.isnan(values[0]).sum()):
        note += f" Not determined by the data: {n_lost} of {len(table)}."
    model = result._estimates.model
    labels = names[0] if names else "", result.outcome.removeprefix("the ")
    layer = overlays.Layer.of(model, "", [note, *model.caveats], labels)
    overlays.add(ax, layer, entries, ", ".join(names[1:]), beside=True)
    return canvas.finish(ax, "Adjusted means", *overlays.labels(ax), *overlays.notes(ax))
