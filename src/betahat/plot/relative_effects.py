"""Effects relative to a reference: a period in an event study, or a value of a dose."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from betahat.base.arrays import Array, Floats
from betahat.base.errors import BetahatError, LimitError, listing, quoted, require_share
from betahat.base.keywords import as_list, checks_keywords
from betahat.base.levels import Label, label_text, order_labels
from betahat.design import Encoding, Unseen
from betahat.design.layout import Placed
from betahat.design.variables import Variable
from betahat.formula import columns_of, parse
from betahat.inference.term_groups import inputs_of
from betahat.plot import canvas, overlays
from betahat.plot.estimates import LARGEST_RATIO, MOST_POINTS, captions, ratio_axis
from betahat.plot.lines import Curve, draw_curves
from betahat.plot.predictors import find_predictor, predictors_of, synthetic_rows, typical_values
from betahat.plot.sampling import rows_of, take_sample
from betahat.plot.term_effects import (
    anchored,
    drift,
    effect_curves,
    effect_unit,
    level_range,
    panel_of,
    with_bands,
)
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.separated import leaves_open
from betahat.results.wald_tests import ratios_if_asked

_POINTS = 200
_RUG_MARKS = 200
_DAY = np.timedelta64(1, "D")


@checks_keywords
def event_study(
    fit: Fit,
    term: str,
    *,
    reference: Label | None = None,
    exponentiate: bool = False,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """Draw a treatment's effect in each period, with the reference period at zero.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients.
    term : str
        A factor of periods, or its product with a treatment, which is a number or has two levels.
        Its columns are enough: ``"treated:time"`` finds ``treated:C(time, ref=-1)``.
    reference : number or str, optional
        The period to compare with. By default the formula's ``ref=``; else -1, or the first level.
    exponentiate : bool
        Draw the ratios that the link gives, on a log axis.
    level : float
        Of the intervals, which hold for each period and not for all at once.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = linear_model_of(fit, "plot.event_study", absorbed=True)
    require_share("level", level)
    ratios_if_asked(model, {}, exponentiate)
    item = _find_term(model.design, term)
    time = max(reversed(item.variables), key=lambda x: (len(x.levels or ()), _has_reference(x)))
    periods, names = _periods(time), ", ".join(columns_of(time.expr))
    texts = list(map(label_text, periods))
    if reference is None:
        is_baseline = _has_reference(time) or "-1" not in texts
        reference = time.levels[0] if time.levels and is_baseline else -1
    if (reference := label_text(reference)) not in texts:
        raise BetahatError(f"reference={reference} is no period. Choose from {listing(texts)}.")
    base, columns = texts.index(reference), _treatment_columns(item, time, periods)
    curves = _period_effects(model, item, columns - columns[base], level)
    shown = np.isfinite([curve.values for curve in curves]).any(axis=0)
    if shown.sum() < 2:
        raise BetahatError(
            f"The data determines no period's effect relative to {names} = {reference}. Choose a "
            "reference with treated rows. If all units are treated in the end, add some that never "
            "are, or pool distant periods."
        )

    ax, places = canvas.panel(ax), np.arange(len(periods), dtype=float)
    with suppress(ValueError):
        places = np.array(texts, float)
    if np.array_equal(places, np.arange(len(periods))) or not np.isfinite(places).all():
        places = np.arange(len(periods), dtype=float)
        overlays.name_levels(ax, periods)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True))
        ax.ticklabel_format(axis="x", useOffset=False)
    gap = 0.4 * np.diff(places[shown]).min() / len(curves)
    shifts = (np.arange(len(curves)) - (len(curves) - 1) / 2) * gap
    _draw(ax, model, places, curves, shifts, places[base], exponentiate)
    notes = [f"The reference is {names} = {reference}."]
    for own in item.variables:
        if own is not time and own.levels:
            control, treated = map(label_text, own.levels)
            notes.append(f"{own.expr.text} = {treated} against {control}.")
    own_variables = set(item.term.variables)
    if wider := [
        x.name for x in model.design.layout.terms if own_variables < set(x.term.variables)
    ]:
        notes.append(f"Effects also depend on {listing(wider)}, here taken as zero.")
    if lost := [texts[place] for place in np.flatnonzero(~shown)]:
        notes.append(f"No estimate for {listing(lost)}.")
    if model.has("wald"):
        notes += [f"{level * 100:g}% intervals.", _no_interval_note(model, curves)]
    title = f"Event study: {captions(model, exponentiate)[0]}"
    return canvas.finish(ax, title, names, _unit(model, exponentiate), *notes, *model.caveats)


@checks_keywords
def dose_response(
    fit: Fit,
    data: object,
    x: str,
    *,
    reference: float | str | date | None = None,
    exponentiate: bool | None = None,
    level: float = 0.95,
    unseen: Unseen = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw the odds, rate or risk at each value of a number, as a ratio to that at a reference.

    The curve sums every term that reads `x`: lines, powers, splines or smooths. Where `x` interacts
    with another predictor, there is a curve for each of its levels, relative to that level's own
    value at the reference.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients.
    data : frame, dict, path or source
        Rows with their responses. They give the range, and the marks along the bottom.
    x : str
        The column of doses.
    reference : float or date, optional
        The dose at which the ratio is one; by default the median.
    exponentiate : bool, optional
        Draw ratios on a log axis, or else differences on the link's scale. By default, ratios if
        the link gives any.
    level : float
        Of the band, which holds for each dose and not for the whole curve.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ ns(balance, df=3) + student", "example:default")
    >>> figure = bh.plot.dose_response(fit, "example:default", "balance", reference=1000)
    >>> figure.axes[0].get_ylabel()
    'Odds ratio'
    """
    whole = linear_model_of(fit, "plot.dose_response", absorbed=True)
    model = whole.population
    require_share("level", level)
    exponentiate = model.ratio is not None if exponentiate is None else exponentiate
    ratios_if_asked(model, {}, exponentiate)
    known = [each for each in predictors_of(model.design) if not each.is_offset]
    dose = find_predictor(known, x, "x")
    if dose.discrete:
        raise BetahatError(f"{x!r} is a factor, so it has no curve. Use plot.coefficients.")
    with rows_of(whole, data, unseen) as rows:
        sample = take_sample(rows, lambda block: dose.numbers(block.batch))
        panel = panel_of(model, rows, sample, dose, known)
    sample, by = anchored(model, sample), panel.by
    doses, held = dose.numbers(sample.block.batch), typical_values(model, sample)
    if reference is None:
        reference = float(sample.quantiles(doses, 0.5))
    elif dose.date and isinstance(reference, str | date):
        with suppress(ValueError):
            reference = float((np.datetime64(reference) - np.datetime64(0, "D")) / _DAY)
    if (
        not isinstance(reference, float | int | np.number)
        or not doses.min() <= reference <= doses.max()
    ):
        raise BetahatError(
            f"reference={quoted(reference)} is not within the range of {x!r}. Choose one from "
            f"{dose.written(doses.min())} to {dose.written(doses.max())}."
        )
    reference = float(reference)
    rug = sample.quantiles(doses, np.linspace(0, 1, _RUG_MARKS))
    grid = np.unique([*np.linspace(doses.min(), doses.max(), _POINTS), *rug, reference])
    owners, curves = panel.owners(sample), []
    for group, (name, place) in enumerate(panel.places(held)):
        along, base = (
            synthetic_rows(model.design, sample, place, {dose: values})
            for values in (grid, np.array([reference]))
        )
        low, high = level_range(doses, owners, group)
        hidden = (grid < low) | (grid > high) | np.isnan(model.linear(base)).any()
        if limit := model.limit:
            hidden |= (np.abs(drift(limit, along) - drift(limit, base)) > limit.tolerance).any(0)
        curves += effect_curves(model, name, along, hidden, base, np.ones(1), level)
    for curve in curves:
        if np.isfinite(curve.values).sum() < 2:  # the reference alone is no curve
            curve.values[:] = np.nan
    if not any(np.isfinite(curve.values).any() for curve in curves):
        raise BetahatError(
            f"{x!r} has no finite curve: it is collinear with other terms, or separates the "
            "outcomes. See the fit's notes."
        )

    ax = canvas.panel(ax)
    _draw(ax, model, grid, curves, None, reference, exponentiate, by.name if by else "")
    bottom = ax.get_xaxis_transform()
    ax.vlines(rug, 0, 0.025, transform=bottom, color=canvas.GREY, linewidth=0.5, alpha=0.6)
    dose.mark(ax.xaxis)

    notes = [
        f"The reference is {x} = {dose.written(reference)}.",
        f"{level * 100:g}% Wald band." if model.has("wald") else "",
        _no_interval_note(model, curves),
        panel.held_note(held, sample),
        "Marks show where the rows lie.",
    ]
    title = captions(model, exponentiate)[0]
    return canvas.finish(ax, title, x, _unit(model, exponentiate), *notes, *model.caveats)


def _no_interval_note(model: LinearModel, curves: Sequence[Curve]) -> str:
    """Say why some estimates have no interval, if any have none."""
    if not any((np.isfinite(x.values) & np.isnan(low)).any() for x in curves for low, _ in x.bands):
        return ""
    lack = "too few clusters" if model.covariance.has_clusters else "rows that do not vary"
    return f"Points with no interval rest on {lack}."


def _unit(model: LinearModel, exponentiate: bool) -> str:
    unit = str(model.ratio).capitalize() if exponentiate else effect_unit(model)
    return f"{unit}, at its {model.tau:g} quantile" if model.tau else unit


def _draw(
    ax: Axes,
    model: LinearModel,
    places: Array,
    curves: Sequence[Curve],
    shifts: Floats | None,
    reference: float,
    exponentiate: bool,
    heading: str = "",
) -> None:
    """Draw differences or their ratios, with guides that cross at the reference."""

    def scaled(values: Floats) -> Floats:
        most = np.log(LARGEST_RATIO)
        return np.exp(values.clip(-most, most)) if exponentiate else values

    curves = [Curve(x.name, scaled(x.values), list(map(scaled, x.bands))) for x in curves]
    ax.axhline(float(exponentiate), **canvas.GUIDE)
    ax.axvline(reference, **canvas.GUIDE)
    entries = draw_curves(ax, places, curves, shifts)
    ax.plot(reference, float(exponentiate), "o", color="white", mec="black", ms=7)
    overlays.add(ax, overlays.Layer.of(model), entries, heading)
    if exponentiate:
        ratio_axis(ax.yaxis)


def _has_reference(variable: Variable) -> bool:
    return variable.setting("ref") is not None


def _find_term(design: Encoding, term: str) -> Placed:
    """Find a term with a factor by its name, or else by the columns that it reads."""
    known = [item for item in design.layout.terms if any(x.levels for x in item.variables)]
    found = [item for item in known if item.name == term]
    if not found and isinstance(term, str):
        with suppress(BetahatError, ValueError):
            (wanted,) = parse(f"y ~ {term}").expand().terms
            reads = {name for expr in wanted for name in columns_of(expr)}
            found = [item for item in known if set(inputs_of(design, item)) == reads]
    if len(found) != 1:
        raise BetahatError(
            f"{term!r} does not name one term with a factor of periods, such as "
            f"treated:C(time, ref=-1). The fit has {listing([x.name for x in known]) or 'none'}."
        )
    return found[0]


def _periods(time: Variable) -> Sequence[Label]:
    """Put a factor's levels in order of time, since its baseline has been moved to the front."""
    levels = time.levels or ()
    if len(levels) > MOST_POINTS:
        raise LimitError(f"plot.event_study draws up to {MOST_POINTS} periods. Pool some.")
    with suppress(ValueError):  # numbers, and the intervals of `cut` by their upper ends
        return sorted(levels, key=lambda x: float(re.sub(r"^[(\[].*,|[)\]]$", "", label_text(x))))
    if not _has_reference(time):
        return levels
    if listed := time.setting("labels") or time.setting("levels"):
        return order_labels(levels, as_list(listed))
    if len({re.sub(r"\d", "0", label_text(level)) for level in levels}) == 1:  # as in 2015Q3
        return order_labels(levels)
    raise BetahatError(
        f"The fit does not say where {label_text(levels[0])!r} comes among the periods. Number "
        "them, or refit without ref= and give this plot reference=."
    )


def _treatment_columns(item: Placed, time: Variable, periods: Sequence[Label]) -> Floats:
    """Return (periods, columns): what treatment adds to a term's columns in each period."""
    if odd := [x for x in item.variables if x is not time and (x.width or len(x.levels or ()) > 2)]:
        raise BetahatError(
            f"An event study needs one treatment, but {odd[0].expr.text!r} has several columns. "
            "Use a number, or a factor of two levels."
        )
    codes = np.array([(time.levels or ()).index(period) for period in periods])
    total = np.zeros((len(periods), len(item.columns)))
    # Treated less untreated, in each variable but time. A number adds nothing at zero.
    states = [(1, 0) if x.levels and x is not time else (1,) for x in item.variables]
    for state in product(*states):
        values = {
            index: codes if own is time else np.full(len(codes), value)
            for index, own, value in zip(item.term.variables, item.variables, state, strict=True)
        }
        total += (-1) ** state.count(0) * item.to_dense(values).T
    return total


def _period_effects(model: LinearModel, item: Placed, changes: Floats, level: float) -> list[Curve]:
    """Estimate contrasts of a term's columns in each equation; NaN where they are not estimable."""
    whole = np.zeros((len(changes), model.design.width))
    whole[:, item.columns] = changes
    values, working = model.centred @ whole.T, model.basis.of_rows(whole)
    if (null := model.basis.null_vector) is not None:
        values[:, np.abs(whole @ null) > 1] = np.nan
    if limit := model.limit:
        # Where one class runs off, the odds between two that vanish may be anything.
        moves = np.abs(limit.direction[:, : whole.shape[1]] @ whole.T) > limit.tolerance
        values[:, moves.any(axis=0)] = np.nan
        values[leaves_open(model, whole)] = np.nan
    return with_bands(model, "", values, working, level)
