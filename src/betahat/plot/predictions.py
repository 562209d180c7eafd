"""What a fit predicts along one predictor, over the data."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.arrays import Array, Floats, Ints
from betahat.design import Block, Rows, Unseen
from betahat.errors import BetahatError, DataError, require_share
from betahat.keywords import checks_keywords
from betahat.levels import Label, label_text, positive_index
from betahat.models.fit import Fit
from betahat.models.linear.single_equation import SingleEquationModel
from betahat.models.linear.wald import critical_value
from betahat.models.model import ClassModel, Model
from betahat.plot import canvas
from betahat.plot.predictors import (
    Predictor,
    column_of,
    find_predictor,
    held_note,
    made_up,
    predictors_of,
    typical_values,
)
from betahat.plot.sampling import Sample, rows_of, take_sample

_POINTS = 200
_MOST_GROUPS = 12
_MOST_GROUPS_UNASKED = 6


class _Trace(NamedTuple):
    """One curve: its name, its values, and (low, high) for each band."""

    name: str
    values: Floats
    bands: list[Floats]


@checks_keywords
def fitted(
    fit: Fit,
    data: object,
    x: str | None = None,
    *,
    by: str | Literal[False] | None = None,
    level: float = 0.95,
    unseen: Unseen = "error",
    ax: Axes | None = None,
) -> Figure:
    """Draw the fitted line or probability curve along one predictor, over the data.

    Other predictors are held at their median or commonest level. `ols`, `robust` and `logit` get
    a confidence band, and unweighted `ols` a prediction band too. With more than two classes
    there is a curve for each.

    Parameters
    ----------
    fit : Fit
        Any fitted model.
    data : frame, dict, path or source
        Rows with their responses.
    x : str, optional
        A column that the model predicts from; by default the first numeric one.
    by : str or False, optional
        Another, which gets a curve for each level, or for a number's 10th, 50th and 90th
        percentiles. By default, the first factor with up to six levels.
    level : float
        Of the bands.
    unseen : {"error", "missing"}
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance + student", "example:default")
    >>> bh.plot.fitted(fit, "example:default").axes[0].get_xlabel()
    'balance'
    """
    model = canvas.require_model(fit, Model, "fitted", "a fitted model")
    require_share("level", level)
    known = predictors_of(model.design)
    if not known:
        raise BetahatError("The model has no predictor to draw along. Add a term.")
    along = min(known, key=lambda p: p.discrete) if x is None else find_predictor(known, x, "x")
    with rows_of(model, data, unseen) as rows:
        sample = take_sample(
            rows, lambda b: [b.y] if along.discrete else [b.y, along.numbers(b.batch)]
        )
        levels = along.levels(rows) if along.discrete else ()
        crowded = by is None and len(levels) > _MOST_GROUPS
        group, groups = _grouping(model, rows, sample, along, False if crowded else by)
    batch, held = sample.block.batch, typical_values(model.design, sample)
    if along.discrete:
        grid, xs = np.arange(len(levels)), along.codes(batch, levels).astype(float)
        column = column_of(levels, grid, batch.columns[along.column])
    else:
        xs = sample.values[1]
        # Quantiles give detail where the rows are, when a few lie far out.
        dense = sample.quantiles(xs, np.linspace(0, 1, 50))
        column = grid = np.union1d(np.linspace(xs.min(), xs.max(), _POINTS), dense)
    traces = []
    for place in [held | {group: value} for value in groups] if group else [held]:
        found = _traces(model, made_up(model.design, sample, place, {along: column}), level)
        if group:
            value = place[group]
            name = label_text(value) if group.discrete else group.written(float(value))
            found = [found[0]._replace(name=name)]
        traces += found
    if len(grid) > 1 and all(np.isfinite(trace.values).sum() < 2 for trace in traces):
        raise DataError(
            f"The fit cannot predict along {along.name!r} alone, as it is collinear with other "
            "terms. Drop the terms that have no estimate."
        )

    ax = canvas.panel(ax)
    shifts = np.zeros(len(traces))
    if along.discrete:
        shifts = (np.arange(len(traces)) - (len(traces) - 1) / 2) * 0.7 / len(traces)
        xs += np.random.default_rng(0).uniform(-0.22, 0.22, len(xs)) / len(traces)
        canvas.name_ticks(ax.xaxis, levels)
    else:
        along.mark(ax.xaxis)
    owners = group.codes(batch, groups) if group and group.discrete else None
    many = isinstance(model, ClassModel) and len(model.classes) > 2
    _draw_rows(ax, model, sample, xs, sample.block.y if many else owners, shifts)
    entries = _draw_traces(ax, grid, traces, shifts if along.discrete else None)
    if len(entries) > 1:
        title = group.name if group else model.design.response.expr.text
        canvas.legend(ax, entries, title, beside=along.discrete)
    kinds = ["confidence", "confidence (dark) and prediction (light)"]
    bands = len(traces[0].bands)
    return canvas.finish(
        ax,
        model.title,
        along.name,
        outcome_name(model),
        f"{level * 100:g}% {kinds[bands - 1]} intervals." if bands else "",
        held_note(held, [along, group]),
        sample.note,
    )


def outcome_name(model: Model) -> str:
    """Name what a fit predicts."""
    design = model.design
    name, levels = design.response.expr.text, design.response.levels
    if isinstance(model, ClassModel):
        if design.roles.trials:
            return f"{name} / {design.roles.trials}"
        if model.positive is None:
            return "Probability"
        return f"Probability of {name} = {label_text(model.positive)}"
    if levels:
        return f"Share with {name} = {label_text(levels[positive_index(levels)])}"
    return name


def _grouping(
    model: Model, rows: Rows, sample: Sample, along: Predictor, by: object
) -> tuple[Predictor | None, Sequence[Label]]:
    """Choose the predictor that has a curve for each of some values."""
    others = [each for each in predictors_of(model.design) if each != along]
    if by is False:
        return None, ()
    if isinstance(model, ClassModel) and len(model.classes) > 2:
        if by is not None:
            raise BetahatError("With more than two classes each has a curve, so leave by= out.")
        return None, ()
    if by is None:
        found = ((each, each.levels(rows)) for each in others if each.discrete)
        return next((pair for pair in found if len(pair[1]) <= _MOST_GROUPS_UNASKED), (None, ()))
    group = find_predictor(others, by, "by")
    if not group.discrete:
        values = sample.quantiles(group.numbers(sample.block.batch), [0.1, 0.5, 0.9])
        return group, np.unique(values).tolist()
    if len(levels := group.levels(rows)) > _MOST_GROUPS:
        raise BetahatError(
            f"{by!r} has {len(levels):,} levels, and more than {_MOST_GROUPS} curves cannot be "
            "told apart. Pass it as x, or pass fewer rows."
        )
    return group, levels


def _traces(model: Model, block: Block, level: float) -> list[_Trace]:
    scores = model.score(block)
    if isinstance(model, ClassModel):
        if len(scores) > 2:
            return [
                _Trace(label_text(c), p, []) for c, p in zip(model.classes, scores, strict=True)
            ]
        scores = scores[model.event, None]
    bands = []
    if isinstance(model, SingleEquationModel) and model.inference:
        multiple, design = critical_value(level, model.wald.df), model.design
        bands.append(model.bounds(block, multiple)[1:])
        if model.is_least_squares and not (design.roles.weights or design.response.levels):
            bands.append(model.bounds(block, multiple, model.dispersion)[1:])
    return [_Trace("", scores[0], [band for band in bands if np.isfinite(band).any()])]


def _draw_rows(
    ax: Axes, model: Model, sample: Sample, xs: Floats, owners: Ints | None, shifts: Floats
) -> None:
    """Draw the data: points, or for classes ticks outside the range of probabilities."""
    block, style = sample.block, canvas.dots(len(xs))
    colours: Any = canvas.GREY
    if owners is not None:
        colours, xs = np.array(canvas.palette(len(shifts)))[owners], xs + shifts[owners]
    if not isinstance(model, ClassModel) or block.trials is not None:
        ys = block.y if block.trials is None else block.y / block.trials
        ax.scatter(xs, ys, c=colours, **style | {"alpha": style["alpha"] * 0.5})
        return
    # Each group has its own strip of ticks, so that none hides another.
    strip = 0.0 if owners is None else owners / len(shifts) * 0.04 * min(len(shifts), 4)
    above = (block.y == model.event) & (len(model.classes) == 2)
    ys = np.where(above, 1.04 + strip, -0.04 - strip)
    ax.scatter(xs, ys, c=colours, marker="|", s=26, linewidths=0.7, alpha=style["alpha"])
    ax.set_yticks(np.linspace(0, 1, 6))


def _draw_traces(
    ax: Axes, grid: Array, traces: Sequence[_Trace], shifts: Floats | None
) -> list[tuple[Any, str]]:
    entries, scale = [], 1.0 if len(grid) * len(traces) <= 24 else 0.5
    for place, (trace, stroke) in enumerate(zip(traces, canvas.strokes(len(traces)), strict=True)):
        colour = stroke["color"]
        if shifts is None:
            (line,) = ax.plot(grid, trace.values, linewidth=2, **stroke)
            for (low, high), alpha in zip(trace.bands, (0.25, 0.08), strict=False):
                ax.fill_between(grid, low, high, color=colour, alpha=alpha, linewidth=0)
        else:
            at = grid + shifts[place]
            (line,) = ax.plot(
                at, trace.values, canvas.marker(place), color=colour, mec="black", ms=7 * scale
            )
            for (low, high), alpha in zip(trace.bands, (1.0, 0.2), strict=False):
                ax.vlines(
                    at, low, high, color="black", alpha=alpha, linewidth=2 * scale, zorder=1.5
                )
        entries.append((line, trace.name))
    return entries
