"""The settings of a model's predictors at which adjusted means are taken, as emmeans makes them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, DataError, LimitError, listing, quoted, suggestion
from betahat.base.keywords import as_list
from betahat.base.levels import Label, date_text, find_label
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times
from betahat.design.roles import amount
from betahat.design.variables import Variable
from betahat.formula import Call, Name, bind, columns_of, unwrapped
from betahat.inference.effects.average_predictions import column_levels
from betahat.inference.effects.held_factors import holding_factors, with_held
from betahat.inference.effects.nested_factors import Nest, find_nests
from betahat.inference.term_groups import inputs_of
from betahat.sources import Batch, Labels
from betahat.sources.batch import Column


class Axis(NamedTuple):
    """A predictor, and the values that it takes in the grid."""

    name: str
    column: str  # that the grid's design reads
    labels: tuple[Label, ...]
    values: Column  # one for each label


class Points(NamedTuple):
    """Combinations of some axes' values, each with a share in one of the means."""

    places: Mapping[str, Ints]  # on each axis, by column
    means: Ints  # in ascending order
    shares: Floats

    @classmethod
    def one_each(cls, places: Mapping[str, Ints], size: int) -> "Points":
        """Make each combination a mean of its own."""
        return cls(places, np.arange(size), np.ones(size))

    def take(self, rows: Ints) -> "Points":
        """Return some of them, which may repeat."""
        places = {column: own[rows] for column, own in self.places.items()}
        return Points(places, self.means[rows], self.shares[rows])

    def labels(self, axes: Sequence[Axis]) -> list[tuple[Label, ...]]:
        """List each one's labels on some axes."""
        columns = [(axis.labels, self.places[axis.column].tolist()) for axis in axes]
        return [tuple(own[at[row]] for own, at in columns) for row in range(len(self.means))]


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    """Every combination of the values of some axes. It is never written out whole.

    A nested factor is combined only with the levels that it is nested in.
    """

    design: Encoding  # reads factors such as cut(x) from columns of their own
    held: Mapping[str, Variable]  # what those columns hold
    axes: Mapping[str, Axis]  # by column
    nests: Mapping[str, Nest]  # likewise

    def find(self, name: str) -> Axis | None:
        """Return the axis of a column of the data, or of a factor as the formula writes it."""
        for column, axis in self.axes.items():
            expr = self.held[column].expr if column in self.held else None
            if expr and (name == expr.text or [name] == [*columns_of(expr)]):
                return axis
        return next((axis for axis in self.axes.values() if axis.name == name), None)

    def require(self, name: str) -> Axis:
        """Return the axis called `name`, or refuse."""
        if (axis := self.find(name)) is None:
            known = [axis.name for axis in self.axes.values()]
            raise BetahatError(
                f"The model has no predictor {name!r}.{suggestion(name, known)} It has "
                f"{listing(known, 12) or 'none'}."
            )
        return axis

    def headed(self, names: Iterable[str]) -> dict[str, Axis]:
        """Return some axes by their headings. A column does not head the levels of `x == 0`."""
        axes = ((name, self.require(name)) for name in names)
        return {axis.name if name in self.design.fields else name: axis for name, axis in axes}

    def parents(self, columns: Collection[str]) -> list[Axis]:
        """List the other axes that any of these are nested in."""
        wanted = {name for own in self.nests.keys() & columns for name in self.nests[own].parents}
        return [axis for name, axis in self.axes.items() if name in wanted and name not in columns]

    def cells(self, shown: Sequence[Axis]) -> Points:
        """List the combinations of some axes, the first fastest. They include their `parents`."""
        points = self._cross(Points.one_each({}, 1), shown, keep_empty=False)
        if not len(points.means):
            raise BetahatError(
                "None of the levels in at= occur together, as one factor is nested in another. "
                "Choose levels that do."
            )
        order = np.lexsort([points.means, *(points.places[axis.column] for axis in shown)])
        return Points.one_each(points.take(order).places, len(order))

    def points(
        self, cells: Points, averaged: Sequence[Axis], size: int
    ) -> Iterator[tuple[Points, Batch]]:
        """Yield the points that balance each cell over some axes. Others stay at one value."""
        nested = [axis.column for axis in averaged if axis.column in self.nests]
        joined = [*map(self.axes.__getitem__, nested), *self.parents(nested)]
        joined = [axis for axis in joined if axis.column not in cells.places]
        table = self._cross(cells, joined, keep_empty=True)
        crossed = [axis for axis in averaged if axis.column not in table.places]
        n_crossed = n_combinations(crossed)
        n_points = len(table.means) * n_crossed
        _require_few(n_points, [*map(self.axes.__getitem__, table.places), *crossed])
        for start in range(0, n_points, size):
            numbers = np.arange(start, min(start + size, n_points))
            some, first = table.take(numbers // n_crossed), np.zeros(len(numbers), np.intp)
            places = {**some.places, **{x.column: own for x, own in _unravel(crossed, numbers)}}
            columns = {c: axis.values[places.get(c, first)] for c, axis in self.axes.items()}
            yield Points(places, some.means, some.shares / n_crossed), Batch(columns, numbers)

    def _cross(self, points: Points, axes: Sequence[Axis], *, keep_empty: bool) -> Points:
        """Cross the points with each axis in turn, parents first, dividing their shares evenly.

        A point may have no level of a nested factor. `keep_empty` then gives it all of them, so
        that its mean is found not to be estimable.
        """
        crossed = Nest((), {})
        for axis in sorted(
            axes, key=lambda axis: len(self.nests.get(axis.column, crossed).parents)
        ):
            nest, every = self.nests.get(axis.column, crossed), list(range(len(axis.labels)))
            place_of = dict(zip(axis.labels, every, strict=True))
            within = {
                key: sorted(place_of[label] for label in own if label in place_of)
                for key, own in nest.levels.items()
            }
            otherwise = every if keep_empty or nest is crossed else []
            keys = points.labels([self.axes[name] for name in nest.parents])
            places = [within.get(key) or otherwise for key in keys]
            sizes = np.array(list(map(len, places)), np.intp)
            _require_few(int(sizes.sum()), [*map(self.axes.__getitem__, points.places), axis])
            rows = np.repeat(np.arange(len(sizes)), sizes)
            known, means, shares = points.take(rows)
            own = np.fromiter(chain.from_iterable(places), np.intp)
            points = Points({**known, axis.column: own}, means, shares / sizes[rows])
        return points

    def encode(self, batch: Batch) -> Block:
        """Encode points of the grid."""
        try:
            return self.design.encode(batch, response=False)
        except DataError as error:
            raise DataError(
                f"{error} The rows here are the settings at which means are taken: choose others "
                "with at=."
            ) from error

    def with_held(self, batch: Batch) -> Batch:
        """Add to rows of the data the columns that the grid's design reads."""
        return with_held(batch, self.held, self.design.state)

    def is_single_column(self, column: str) -> bool:
        """Whether an axis is a factor or a number, and not a 2-D array."""
        values = self.axes[column].values
        return isinstance(values, Labels) or np.ndim(values) == 1

    def places(self, batch: Batch, axes: Iterable[Axis]) -> dict[str, Ints]:
        """Find each row's place on some axes, by column; -1 where it has none."""
        columns = self.with_held(batch).columns
        return {axis.column: _places_on(axis, columns[axis.column]) for axis in axes}

    def balanced_rows(self, cells: Points) -> Block:
        """Return, for each cell, the design's row averaged over the other axes.

        A term is averaged over only the axes that it reads, so factors that do not interact cost
        the sum of their levels and not the product.
        """
        design, n_cells = self.design, len(cells.means)
        others = [x for c, x in self.axes.items() if c not in cells.places and len(x.labels) > 1]
        width = design.width
        # The offset goes after the design's columns.
        reads = [(range(int(design.intercept)), ()), (range(width, width + 1), design.offsets)]
        for item in design.layout.terms:
            reads.append(
                (item.columns, tuple(design.variables[i].expr for i in item.term.variables))
            )
        by_axes: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for places, exprs in reads:
            names = {name for expr in exprs for name in columns_of(expr)}
            by_axes[tuple(axis.column for axis in others if axis.column in names)] += places
        averages = np.zeros((width + 2, n_cells))
        averages[0] = 1.0
        for key, own in by_axes.items():
            averaged, chosen = [self.axes[name] for name in key], np.array(own, np.intp)
            for points, batch in self.points(cells, averaged, design.block_rows):
                block = self.encode(batch)
                offset = np.zeros(len(block)) if block.offset is None else block.offset
                block = block.with_columns(offset[None]).select(chosen)
                averages[1 + chosen] += block.group_sums(points.means, n_cells, points.shares).T
        places_stored = np.append(width, np.arange(width))
        no_batch = Batch({}, range(n_cells))
        return Block(averages[:-1], places_stored, (), width, no_batch, np.empty(0), averages[-1])

    def others(self, shown: Sequence[Axis]) -> list[Axis]:
        """List the axes that are not among `shown`."""
        columns = {axis.column for axis in shown}
        return [axis for column, axis in self.axes.items() if column not in columns]


def n_combinations(axes: Sequence[Axis]) -> int:
    """Count the combinations of some axes' values."""
    return prod(len(axis.labels) for axis in axes)


def combinations(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """List each combination as places on the axes, the first fastest."""
    sizes = [len(axis.labels) for axis in reversed(axes)]
    return [places[::-1] for places in np.ndindex(*sizes)]


def _require_few(n_points: int, axes: Sequence[Axis]) -> None:
    if n_points > limits.GRID_POINTS:
        raise LimitError(
            f"Balancing needs all {n_points:,} combinations of "
            f"{listing(axis.name for axis in axes)}, past the limit of {limits.GRID_POINTS:,}. Fix "
            "some with at=, or use average='observed'."
        )


def _unravel(axes: Sequence[Axis], numbers: Ints) -> Iterator[tuple[Axis, Ints]]:
    for axis in axes:
        numbers, places = np.divmod(numbers, len(axis.labels))
        yield axis, places


def reference_grid(
    rows: Rows, at: Mapping[str, object], *, nested: bool, is_aliased: bool
) -> ReferenceGrid:
    """Take factors and two-valued numbers at every level, and other numbers at their means.

    `at` gives other values for any of them. `nested` looks for nested factors.
    """
    design = rows.design
    exprs = [*(variable.expr for variable in design.variables), *design.offsets]
    readers = [name for expr in exprs for name in columns_of(expr)]
    # A factor whose column another variable also reads is set through that column.
    factors = [
        variable
        for variable in design.variables
        if variable.levels
        and all(readers.count(name) == 1 for name in columns_of(variable.expr))
        and (_source(variable) or at.keys().isdisjoint(columns_of(variable.expr)))
    ]
    holding, held = holding_factors(design, factors, steps=False)
    exprs = [*(variable.expr for variable in holding.variables), *holding.offsets]
    columns = list(dict.fromkeys(name for expr in exprs for name in columns_of(expr)))
    labelled = {_source(variable) for variable in design.variables if variable.levels}
    numbers = [
        name
        for name in columns
        if name not in held and design.fields[name].kind in ("number", "date")
    ]
    typical = _typical_values(rows, [name for name in numbers if name not in at.keys() | labelled])
    axes = {}
    for column in columns:
        if column in held:
            axes[column] = _factor_axis(_name(held[column]), column, held[column].levels or ())
        elif column not in numbers:
            axes[column] = _factor_axis(column, column, column_levels(rows, column))
        elif column in typical:
            axes[column] = _number_axis(design, column, typical[column])
        else:
            values = at[column] if column in at else column_levels(rows, column)
            axes[column] = _number_axis(design, column, _numbers(design, column, values))
    grid = ReferenceGrid(holding, held, axes, {})
    if nested:
        grid = replace(grid, nests=_nests(rows, grid, is_aliased))
    for name in at.keys() - numbers:
        axis = grid.require(name)
        places = (
            find_label(label, axis.labels, f"at[{name!r}]") for label in _list(name, at[name])
        )
        chosen = [axis.labels[place] for place in dict.fromkeys(places)]
        axes[axis.column] = _factor_axis(axis.name, axis.column, chosen)
    return grid


def _nests(rows: Rows, grid: ReferenceGrid, is_aliased: bool) -> dict[str, Nest]:
    axes = {column: axis for column, axis in grid.axes.items() if len(axis.labels) > 1}
    codes = partial(grid.places, axes=list(axes.values()))
    levels = {column: axis.labels for column, axis in axes.items()}
    terms = [set(inputs_of(grid.design, item)) for item in grid.design.layout.terms]
    return find_nests(rows, levels, codes, terms, is_aliased)


def _places_on(axis: Axis, column: Column) -> Ints:
    """Find each value's place on an axis; -1 where it has none."""
    if isinstance(axis.values, Labels):
        return Variable(Name(axis.column), axis.labels).own_codes(column)
    order, numbers = np.argsort(axis.values), np.asarray(column, np.float64)
    places = order.take(np.searchsorted(axis.values[order], numbers), mode="clip")
    return np.where(axis.values[places] == numbers, places, -1)


def _source(variable: Variable) -> str | None:
    """Name the column whose values are a factor's levels, as `x` for `C(x)`."""
    return inner.name if isinstance(inner := unwrapped(variable.expr), Name) else None


def _name(variable: Variable) -> str:
    """Call a factor by its column, if its levels are that column's values or bands of them."""
    inner = unwrapped(variable.expr)
    if isinstance(inner, Call) and inner.function == "cut":
        inner = bind(inner).operands[0]
    return inner.name if isinstance(inner, Name) else variable.expr.text


def _factor_axis(name: str, column: str, levels: Sequence[Label]) -> Axis:
    return Axis(name, column, tuple(levels), Labels(np.arange(len(levels)), levels))


def _number_axis(design: Encoding, name: str, values: Floats) -> Axis:
    labels: list[Label] = ["its means"] if values.ndim > 1 else values.tolist()
    if design.fields[name].kind == "date":
        labels = [date_text(days) for days in values.tolist()]
    elif values.ndim == 1 and (values == np.round(values)).all() and np.abs(values).max() < 2**53:
        labels = values.astype(np.int64).tolist()
    return Axis(name, name, tuple(labels), values)


def _list(name: str, given: object) -> list[Any]:
    values = as_list(given, f"at[{name!r}]")
    if not values:
        raise BetahatError(f"at[{name!r}] is empty. Give a value, or a list of them.")
    return values


def _numbers(design: Encoding, name: str, given: object) -> Floats:
    """Read the values that `at` gives a number or a date."""
    field, listed = design.fields[name], _list(name, given)
    if field.width:
        raise BetahatError(f"at cannot set {name!r}, which is a matrix. Fit its columns by name.")
    refusal = DataError(
        f"at[{name!r}] must be one or more finite {field.kind}s, not {quoted(given)}."
    )
    # NumPy would take a number, such as a year, for microseconds since 1970.
    if field.kind == "date" and any(isinstance(value, Real) for value in listed):
        raise DataError(f"{refusal} Write one as in '2020-01-31'.")
    try:
        if field.kind == "date":
            elapsed = np.array(listed, "datetime64[us]") - np.datetime64(0, "us")
            values = elapsed / np.timedelta64(1, "D")
        else:
            values = np.array(listed, np.float64)
    except (TypeError, ValueError) as error:
        raise refusal from error
    if values.ndim != 1 or not np.isfinite(values).all():
        raise refusal
    return np.array(list(dict.fromkeys(values.tolist())))


def _typical_values(rows: Rows, names: Sequence[str]) -> dict[str, Floats]:
    """Return each number's mean, or its values if it takes only two."""
    ranges, roles = rows.design.ranges, rows.design.roles
    amounts = roles.counts, roles.weights if roles.sampled else None

    def summarize(batch: Batch) -> tuple[Floats, ...]:
        counts = times(*(amount(batch, name) for name in amounts))
        counts = np.ones(len(batch)) if counts is None else counts
        sums = []
        for name in names:
            column, (low, high) = np.asarray(batch.columns[name], np.float64), ranges[name]
            known, between = ~np.isnan(column), (low < column) & (column < high)
            above = np.where(known, column - low, 0.0)
            sums.append(
                np.array(
                    [counts @ above, counts @ known, counts @ between, counts @ (column == low)]
                )
            )
        return tuple(sums)

    typical = {}
    found = rows.reduce_batches(summarize) if names else ()
    for name, (above, count, between, lowest) in zip(names, found, strict=True):
        low, high = ranges[name]
        mean = low + above / count
        # Rows that all lie at one end say nothing of the training values, unless those are 0 and 1.
        is_two_valued = (
            mean.ndim == 0 and not between and (0 < lowest < count or (low, high) == (0, 1))
        )
        typical[name] = np.array([low, high] if is_two_valued else [mean])
    return typical
