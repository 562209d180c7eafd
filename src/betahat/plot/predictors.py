"""The user's own columns as axes, and synthetic rows that vary some while holding the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.bands import in_reading_order
from betahat.base.display import number
from betahat.base.errors import BetahatError, listing, suggestion
from betahat.base.levels import MISSING_LEVEL, Label, date_text, label_text, order_labels
from betahat.design import Block, Encoding, Rows
from betahat.design.missing.filling import with_label
from betahat.formula import Call, Name, columns_of
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import walk
from betahat.plot.canvas import text
from betahat.plot.sampling import Sample
from betahat.results.model import Model
from betahat.sources import Batch, Labels
from betahat.sources.batch import Column, SparseRows

_MOST_HELD_NAMED = 4
_POINTS = 200  # along a curve


@dataclass(frozen=True)
class Predictor:
    """A column of the data that a model reads, or one column of a 2-D array."""

    name: str
    column: str
    place: int | None
    discrete: bool
    date: bool
    is_offset: bool = False  # only an offset reads it, so it has no coefficient

    def numbers(self, batch: Batch) -> Floats:
        """Return the values of a numeric predictor."""
        return numbers_in(batch.columns[self.column], self.place)

    def labels(self, batch: Batch) -> Labels:
        """Return the values of a discrete predictor, with a level for those that are missing."""
        return with_label(batch.columns[self.column], MISSING_LEVEL)

    def value(self, batch: Batch, row: int) -> Label:
        """Return one row's number or level."""
        if not self.discrete:
            return float(self.numbers(batch)[row])
        coded = self.labels(batch)
        return coded.labels[int(coded.codes[row])]

    def codes(self, batch: Batch, levels: Sequence[Label]) -> Ints:
        """Return each row's place in `levels`, or -1."""
        coded, places = self.labels(batch), {x: k for k, x in enumerate(levels)}
        return np.array([places.get(label, -1) for label in coded.labels])[coded.codes]

    def levels(self, rows: Rows) -> tuple[Label, ...]:
        """Find every level in a pass, since a sample misses the rare ones."""

        def present(batch: Batch) -> Counter[Label]:
            coded = self.labels(batch)
            return Counter(coded.labels[int(k)] for k in np.flatnonzero(np.bincount(coded.codes)))

        found = set(rows.reduce_batches(present))
        ordered = order_labels(found - {MISSING_LEVEL}, rows.design.fields[self.column].declared)
        ordered = in_reading_order(ordered)
        return (*ordered, MISSING_LEVEL) if MISSING_LEVEL in found else ordered

    def percentiles(self, sample: Sample) -> list[float]:
        """Return the distinct ones among a number's 10th, 50th and 90th percentiles."""
        values = sample.quantiles(self.numbers(sample.block.batch), [0.1, 0.5, 0.9])
        return list(np.unique(values).tolist())

    def written(self, value: Label) -> str:
        """Write one of its levels or numbers."""
        if self.discrete:
            return date_text(float(value)) if self.date else label_text(value)
        return str(np.datetime64(int(value), "D")) if self.date else number(float(value), 4)

    def mark(self, axis: Axis) -> None:
        """Show dates as dates."""
        if self.date:
            locator = AutoDateLocator(maxticks=8)  # type: ignore[no-untyped-call]
            axis.set_major_locator(locator)
            axis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def numbers_in(values: Any, place: int | None) -> Floats:
    """Return a column of numbers, or the one at `place` in a matrix, which may be sparse."""
    if isinstance(values, SparseRows):
        return np.asarray(values.matrix[:, [place]].toarray().ravel())
    return np.asarray(values if place is None else values[:, place], np.float64)


def predictors_of(design: Encoding, *, absorbed: bool = False) -> list[Predictor]:
    """List a design's predictors, in the formula's order, and then the columns of its offsets.

    Columns whose effects are absorbed are left out. With `absorbed`, those that terms also read
    are listed instead.
    """
    as_factors = {
        node.args[0].name
        for variable in design.variables
        for node in walk(variable.expr)
        if isinstance(node, Call) and node.function in FACTOR_FUNCTIONS
        if isinstance(node.args[0], Name)
    }
    in_terms = {name for variable in design.variables for name in columns_of(variable.expr)}
    found = []
    wanted = in_terms & set(design.keys) if absorbed else set(design.inputs) - set(design.keys)
    for name in (name for name in design.inputs if name in wanted):
        field = design.fields[name]
        if field.width is None:
            discrete = field.kind in ("text", "boolean") or name in as_factors
            date, is_offset = field.kind == "date", name not in in_terms
            found.append(Predictor(name, name, None, discrete, date, is_offset))
        else:
            found += [
                Predictor(f"{name}[{k + 1}]", name, k, False, False) for k in range(field.width)
            ]
    return found


def find_predictor(known: Sequence[Predictor], name: object, option: str) -> Predictor:
    """Return the predictor that a user named through `option`, or refuse."""
    names = [each.name for each in known]
    if not isinstance(name, str) or name not in names:
        raise BetahatError(
            f"{option}={name!r} is not a column that the model predicts from."
            f"{suggestion(str(name), names)} Choose from {listing(names) or 'none'}."
        )
    return known[names.index(name)]


def column_of(values: Sequence[Label], codes: Ints, like: Column) -> Column:
    """Make a column of `values[codes]`, of the same kind as another."""
    if isinstance(like, Labels):
        return Labels(codes, list(values))
    return np.array([np.nan if value == MISSING_LEVEL else value for value in values])[codes]


def grid_along(
    along: Predictor, levels: Sequence[Label], sample: Sample, also: Sequence[float] = ()
) -> tuple[Array, Column, Floats]:
    """Return the places at which to draw a curve, those as a column, and the rows' own places."""
    batch = sample.block.batch
    if along.discrete:
        grid = np.arange(len(levels))
        column = column_of(levels, grid, batch.columns[along.column])
        return grid, column, along.codes(batch, levels).astype(float)
    xs = along.numbers(batch)
    # Quantiles give detail where the rows are, when a few lie far out.
    dense = sample.quantiles(xs, np.linspace(0, 1, 50))
    points = np.unique([*np.linspace(xs.min(), xs.max(), _POINTS), *dense, *also])
    return points, points, xs


def typical_values(model: Model, sample: Sample) -> dict[Predictor, Label]:
    """Hold numbers at their medians and factors at their commonest levels.

    If the model cannot predict there, as that breaks a dependency among the columns, hold them at
    the real row that is nearest.
    """
    batch, found = sample.block.batch, dict[Predictor, Label]()
    distances = np.zeros(len(batch))
    for each in predictors_of(model.design):
        if each.discrete:
            coded = each.labels(batch)
            counts = np.bincount(coded.codes, sample.stands_for)
            # Break ties by the order of levels, since that of the labels follows the rows.
            tied = (coded.labels[code] for code in np.flatnonzero(counts == counts.max()).tolist())
            found[each] = order_labels(tied)[0]
            distances += coded.codes != list(coded.labels).index(found[each])
        else:
            values = each.numbers(batch)
            found[each] = median = float(sample.quantiles(values, 0.5))
            distances += np.abs(values - median) / (values.std() or 1.0)
    if not np.isnan(model.score(synthetic_rows(model.design, sample, found, {}))).any():
        return found
    row = int(np.where(np.isnan(model.score(sample.block)[0]), np.inf, distances).argmin())
    row = sample.anchor if model.design.absorbed else row
    return {each: each.value(batch, row) for each in found}


def synthetic_rows(
    design: Encoding,
    sample: Sample,
    held: Mapping[Predictor, Label],
    varied: Mapping[Predictor, Column],
) -> Block:
    """Encode rows in which the `varied` predictors have the given values, and the rest are held."""
    size, like = max(map(len, varied.values()), default=1), sample.block.batch.columns
    first = np.zeros(size, np.intp)
    columns = {name: like[name][first + sample.anchor] for name in design.keys}
    matrices: dict[str, list[Array]] = {}
    for each, value in held.items():
        column = varied[each] if each in varied else column_of([value], first, like[each.column])
        if each.place is None:
            columns[each.column] = column
        else:
            matrices.setdefault(each.column, []).append(np.asarray(column))
    columns |= {name: np.column_stack(parts) for name, parts in matrices.items()}
    return design.encode(Batch(columns, range(size)), response=False)


def held_note(held: Mapping[Predictor, Label], varied: Sequence[Predictor | None]) -> str:
    """Say where the predictors that are not drawn were held."""
    rest = {each: value for each, value in held.items() if each not in varied}
    if len(rest) > _MOST_HELD_NAMED:
        return f"The other {len(rest):,} predictors are held at typical values."
    places = [f"{text(each.name)} = {text(each.written(value))}" for each, value in rest.items()]
    return f"Predicted at {', '.join(places)}." if places else ""
