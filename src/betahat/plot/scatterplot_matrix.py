"""Every pair of some numeric variables: their points, and their correlation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, counted, listing, warn
from betahat.base.keywords import checks_keywords
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.expressions import field_of
from betahat.design.learn.opening import opened
from betahat.design.plan import expand, inputs_of
from betahat.formula import Expr, columns_of, parse_variables
from betahat.plot import canvas
from betahat.plot.classes import draw_points
from betahat.plot.predictors import Predictor
from betahat.plot.responses import MOST_PANELS
from betahat.plot.sampling import Sample, take_sample
from betahat.sources import as_source

_BINS = 20
_SIDE, _LEAST_PANEL = 7.5, 1.15  # in inches
_LARGEST_PANEL = 2.4


@checks_keywords
def pairs(formula: str, data: object, *, axes: object = None) -> Figure:
    """Draw a scatterplot matrix: points below the diagonal, and correlations above it.

    The diagonal has each variable's histogram. Correlations and histograms are of all the rows
    that have every variable. The points are a sample if those rows are many.

    Parameters
    ----------
    formula : str
        Such as ``"~ mpg + log(weight) + year"``, or ``"~ ."`` for every column. Up to 12 numeric
        variables are drawn. A numeric response is the first of them, and any other response
        colours the points.
    data : frame, dict, path or source
        The rows.
    axes : array of matplotlib.axes.Axes, optional
        A square grid, with a row for each variable; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.plot.pairs("~ mpg + weight", "example:auto").axes[1].texts[0].get_text()
    '−0.83'
    """
    canvas.require(formula, str, "pairs", 'a formula such as "~ a + b + c"')
    with _numeric_rows(formula, data) as (rows, exprs, left_out):
        design = rows.design
        known = {variable.expr: variable for variable in (design.response, *design.variables)}

        def measure(block: Block) -> Floats:
            return np.array([known[x].values(block.batch, design.state) for x in exprs], float)

        sample = take_sample(rows, measure)
        edges = [_bin_edges(values) for values in sample.values]
        # Sums about the sample's mean, in units of its range, do not cancel.
        ranges = np.ptp(sample.values, axis=1, keepdims=True)
        centres = sample.values.mean(axis=1, keepdims=True)
        units = np.where(ranges > 0, ranges, np.inf)

        def sums(block: Block) -> tuple[Floats, Floats, Floats]:
            values = measure(block)
            scaled = (values - centres) / units
            counts = [np.histogram(own, cuts)[0] for own, cuts in zip(values, edges, strict=True)]
            return scaled.sum(axis=1), scaled @ scaled.T, np.array(counts, float)

        (totals, products, counts), n_rows = rows.reduce(sums), rows.census.n_rows
        dates = [field_of(expr, rows.table.fields).kind == "date" for expr in exprs]
    products = products - np.outer(totals, totals) / n_rows
    with np.errstate(invalid="ignore"):  # a constant has no correlation
        correlations = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))

    size = len(exprs)
    side = float(np.clip(_SIDE / size, _LEAST_PANEL, _LARGEST_PANEL))
    cells = canvas.panels(axes, size * size, (side, side), size)
    names = canvas.texts([expr.text for expr in exprs], 36)
    variables = [Predictor(x, x, None, False, date) for x, date in zip(names, dates, strict=True)]
    entries = []
    for (row, column), ax in zip(product(range(size), repeat=2), cells, strict=True):
        if row < column:
            _write_correlation(ax, correlations[row, column])
            continue
        if row == column:
            ax.stairs(counts[row], edges[row], fill=True, color=canvas.GREY, alpha=0.5)
            ax.spines["left"].set_visible(False)
            ax.set_ylim(0, 1.35 * counts[row].max())
            top: dict[str, Any] = {"transform": ax.transAxes, "ha": "center", "va": "top"}
            ax.text(0.5, 1, fill(names[row], int(11 * side)), size="small", **top, **canvas.PLAIN)
        else:
            pair = replace(sample, values=sample.values[[column, row]])
            entries = _draw_pair(ax, pair, design.classes if design.n_classes else ())
            ax.set_ylim(_limits(edges[row]))
        ax.set_xlim(_limits(edges[column]))
        across, up = variables[column], variables[row]
        _label(ax, across if row == size - 1 else None, up if row > column == 0 else None, side)
    if entries:
        canvas.legend(cells[size - 1], entries, design.response.expr.text, beside=True)
    pooled = " of all classes" * bool(entries)
    notes = [
        f"Pearson's correlations, over {counted(n_rows, 'row')}{pooled}.",
        sample.note,
        f"Left out, as they are not single numbers: {listing(left_out)}." if left_out else "",
    ]
    caption = fill(canvas.text(" ".join(filter(None, notes)), 400), int(14 * side * size))
    cells[0].figure.supxlabel(caption, fontsize="small", color=canvas.GREY, **canvas.PLAIN)
    return cells[0].figure.figure


@contextmanager
def _numeric_rows(formula: str, data: object) -> Iterator[tuple[Rows, list[Expr], list[str]]]:
    """Give the rows, the variables to draw, and the names of those that are not numbers."""
    source, parsed = as_source(data), parse_variables(formula)
    parsed.require_no_effects("plot.pairs")
    response = [parsed.response] if columns_of(parsed.response) else []
    named = list(dict.fromkeys([*response, *inputs_of(expand(parsed, source, ())[0])]))
    _require_two(named)
    with opened(_formula_of(named), source, Roles()) as table:
        fields = {expr: field_of(expr, table.fields) for expr in named}
        exprs = [x for x, own in fields.items() if own.kind in ("number", "date") and not own.width]
        _require_two(exprs)
        classes = [expr for expr in response if expr not in exprs]
        left_out = [expr.text for expr in named if expr not in (*classes, *exprs)]
        if len(exprs) > MOST_PANELS:
            warn(f"Drew {MOST_PANELS} of {len(exprs):,} variables. Name others in the formula.")
            exprs = exprs[:MOST_PANELS]
        drawn = _formula_of([*classes, *exprs])
        with prepare(drawn, table, response="classes" if classes else "number") as rows:
            yield rows, exprs, left_out


def _require_two(exprs: Sequence[Expr]) -> None:
    if len(exprs) < 2:
        raise BetahatError(
            'plot.pairs needs two or more numeric variables, as in "~ a + b". To draw a number '
            "against a factor, use plot.distributions."
        )


def _formula_of(exprs: Sequence[Expr]) -> str:
    """Write a formula that reads the variables, with the first as its response."""
    return f"{exprs[0].source} ~ {' + '.join(expr.source for expr in exprs[1:])}"


def _bin_edges(values: Floats) -> Floats:
    low, high = values.min(), values.max()
    margin = 0.0 if high > low else max(abs(low), 1.0) / 2
    return np.linspace(low - margin, high + margin, _BINS + 1)


def _limits(edges: Floats) -> tuple[float, float]:
    margin = 0.05 * (edges[-1] - edges[0])
    return edges[0] - margin, edges[-1] + margin


def _write_correlation(ax: Axes, r: float) -> None:
    """Write a correlation on a cell that is shaded by its sign and strength."""
    words = "constant" if np.isnan(r) else f"{r:z.2f}".replace("-", "−")
    ax.text(0.5, 0.5, words, transform=ax.transAxes, ha="center", va="center", fontsize="large")
    strength = float(min(abs(np.nan_to_num(r)), 1.0))
    ax.set_facecolor((canvas.ORANGE if r < 0 else canvas.BLUE, 0.45 * strength))
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)


def _draw_pair(ax: Axes, pair: Sample, classes: Sequence[Any]) -> list[tuple[Any, str]]:
    """Draw one cell's points, and return the entries of any legend."""
    entries = draw_points(ax, pair, classes) if classes else []
    if not classes:
        ax.scatter(*pair.values, color=canvas.BLUE, **canvas.dots(len(pair.block)))
    for points in ax.collections:
        points.set(sizes=[7 if len(pair.block) <= 500 else 3], rasterized=len(pair.block) > 500)
    return entries


def _label(ax: Axes, across: Predictor | None, up: Predictor | None, side: float) -> None:
    """Give ticks and a name only to the axes along the edges of the matrix."""
    for axis, variable in ((ax.xaxis, across), (ax.yaxis, up)):
        if variable is None:
            axis.set_ticks([])
            continue
        axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        variable.mark(axis)
        axis.set_tick_params(labelsize="x-small", labelrotation=45 * (variable.date and not up))
        axis.set_label_text(fill(variable.name, int(11 * side)), fontsize="small", **canvas.PLAIN)
