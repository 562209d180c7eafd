"""A response against its predictors, with no fit; and whether it is classes or a measurement."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, warn
from betahat.base.keywords import as_list
from betahat.base.levels import Label
from betahat.design import Roles, Rows, prepare
from betahat.design.expressions import field_of
from betahat.design.learn.opening import opened
from betahat.formula import parse
from betahat.plot import canvas
from betahat.plot.predictors import Predictor, find_predictor, predictors_of
from betahat.plot.sampling import Sample, take_sample
from betahat.sources import Batch

MOST_PANELS = 12
_MOST_CODES, _ROWS_A_CODE = 10, 5  # more values, or fewer rows for each, are a measurement's
_PANEL_SIZE = (4.2, 3.5)


@contextmanager
def rows_of_formula(formula: str, data: object, *, in_plane: bool = False) -> Iterator[Rows]:
    """Prepare rows whose response is classes, unless it is a measurement.

    Classes that would be drawn `in_plane` need two numeric predictors. Without those, a count or
    score is drawn as the number that it is.
    """
    with opened(formula, data, Roles()) as table:
        if field_of(parse(formula).response, table.fields).kind in ("number", "date"):
            with prepare(formula, table) as rows:
                n_numeric = sum(not each.discrete for each in predictors_of(rows.design))
                if _is_measurement(rows, 2 if in_plane and n_numeric < 2 else _MOST_CODES):
                    yield rows
                    return
        with prepare(formula, table, response="classes") as rows:
            yield rows


def _is_measurement(rows: Rows, most_codes: int) -> bool:
    """Whether a number is more than codes: two values, or a few whole ones that each recur."""
    design = rows.design

    def some_values(batch: Batch) -> list[float]:
        return list(np.unique(design.outcome(batch))[: _MOST_CODES + 1])

    values = np.unique(rows.reduce_batches(some_values))
    most = min(most_codes, rows.census.n_rows / _ROWS_A_CODE)
    return len(values) > 2 and bool(len(values) > most or (values % 1).any())


def chosen_predictors(known: list[Predictor], columns: object, option: str) -> list[Predictor]:
    """Return the predictors that were named through `option`, or else the first few."""
    chosen = known
    if columns is not None:
        names = as_list(columns, option, canvas.MOST_DRAWN)
        chosen = [find_predictor(known, name, option) for name in names]
    elif len(known) > MOST_PANELS:
        warn(f"Drew {MOST_PANELS} of {len(known):,} predictors. Name others with {option}=.")
        chosen = known[:MOST_PANELS]
    if not chosen:
        raise BetahatError("There is no predictor to draw. Add a term, or name a column.")
    return chosen


def against_predictors(rows: Rows, chosen: Sequence[Predictor], axes: object) -> Figure:
    """Draw a numeric response against each predictor: points for numbers, boxes for factors."""
    numeric = [each for each in chosen if not each.discrete]
    sample = take_sample(rows, lambda b: [b.y, *(each.numbers(b.batch) for each in numeric)])
    levels: Mapping[Predictor, Sequence[Label]] = {x: x.levels(rows) for x in chosen if x.discrete}
    response, batch, ys = response_axis(rows), sample.block.batch, sample.values[0]
    size = _PANEL_SIZE if len(chosen) > 1 else canvas.SIZE
    drawn = canvas.panels(axes, len(chosen), size)
    for each, ax in zip(chosen, drawn, strict=True):
        if each.discrete:
            colours = [canvas.BLUE] * len(levels[each])
            draw_boxes(ax, sample, ys, each.codes(batch, levels[each]), colours, upright=True)
            canvas.name_ticks(ax.xaxis, list(map(each.written, levels[each])))
        else:
            ax.scatter(each.numbers(batch), ys, color=canvas.BLUE, **canvas.dots(len(ys)))
            each.mark(ax.xaxis)
        response.mark(ax.yaxis)
        title, note = f"{response.name} against {each.name}", sample.note * (ax is drawn[0])
        figure = canvas.finish(ax, title, each.name, response.name, note)
    return figure


def response_axis(rows: Rows) -> Predictor:
    """Describe a numeric response as a predictor is, to name and mark an axis."""
    expr = rows.design.response.expr
    is_date = field_of(expr, rows.table.fields).kind == "date"
    return Predictor(expr.text, expr.text, None, discrete=False, date=is_date)


def draw_boxes(
    ax: Axes, sample: Sample, values: Floats, codes: Ints, colours: Sequence[str], *, upright: bool
) -> None:
    """Draw a box plot of the values that have each code."""
    present, boxes, outliers = np.unique(codes), [], []
    for code in present.tolist():
        own = values[codes == code]
        low, middle, high = sample.quantiles(values, [0.25, 0.5, 0.75], codes == code)
        near = np.abs(own - (low + high) / 2) <= 2 * (high - low)  # Tukey's fences
        boxes.append((own[near].min(), low, middle, high, own[near].max()))
        outliers.append(np.unique(own[~near]))
    # Each part is drawn for all boxes at once, since every artist is slow to lay out.
    least, low, middle, high, most = np.array(boxes).T
    palette = to_rgba_array(colours)
    along, across = (ax.vlines, ax.hlines) if upright else (ax.hlines, ax.vlines)
    along(present, least, most, color=palette[present], linewidth=1)
    bars = ax.bar if upright else ax.barh
    bars(present, high - low, 0.55, low, color=palette[present], alpha=0.55)
    across(middle, present - 0.275, present + 0.275, color="black", linewidth=1.5)
    far, ends = present.repeat(list(map(len, outliers))), np.concatenate(outliers)
    xs, ys = (far, ends) if upright else (ends, far)
    ax.scatter(xs, ys, color=palette[far], s=9, alpha=0.5, linewidths=0)
    ax.use_sticky_edges = False
