"""Where each term's columns go: their names and order as in R, and how a block stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import LimitError, counted
from betahat.design.block import Coded, SparseColumns
from betahat.design.variables import Variable
from betahat.sources.batch import SparseRows


class Term(NamedTuple):
    """A product of variables. `full` marks the factors that keep their baseline's column."""

    variables: tuple[int, ...]
    full: tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    """A term, with its columns in the design."""

    name: str
    columns: range
    term: Term
    variables: tuple[Variable, ...]  # its own
    n_levels: tuple[int, ...]  # for each variable that is coded as indicators; else 0
    n_summed: tuple[int, ...]  # the levels of each variable whose contrasts sum to zero; else 0

    @cached_property
    def column_names(self) -> list[str]:
        """The names of its columns. The first variable varies fastest."""
        own = zip(self.variables, self.term.full, strict=True)
        choices = [
            v.contrast_names() if v.levels and not full else v.column_names() for v, full in own
        ]
        if len(choices) == 1:
            return choices[0]
        return [":".join(reversed(chosen)) for chosen in product(*reversed(choices))]

    @cached_property
    def contrasts(self) -> Floats | None:
        """If it is one small factor, its columns at each level and then at an unseen one."""
        (first, *others), n_columns = self.variables, len(self.columns)
        if others or not first.levels or n_columns > tuning.WRITTEN_INDICATORS:
            return None
        return self.to_dense({self.term.variables[0]: np.r_[: len(first.levels), -1]})

    def to_dense(self, values: Sequence[Array] | Mapping[int, Array]) -> Floats:
        """Return the term's columns as (columns, rows)."""
        parts = []
        sizes = zip(self.variables, self.n_levels, self.n_summed, strict=True)
        for index, full, (variable, size, summed) in zip(
            self.term.variables, self.term.full, sizes, strict=True
        ):
            own = values[index]
            if summed:
                parts.append(variable.zero_sum_columns(own))
            else:
                parts.append(_indicators(own, size, full) if size else own.T)
        return _products(parts)


@dataclass(frozen=True, eq=False)
class CodedTerm:
    """A term stored as the code of its factors' cell, times each product of its numbers."""

    factors: tuple[tuple[int, int], ...]  # each factor's variable and number of levels
    numbers: tuple[int, ...]
    places: Ints  # (products of numbers, cells)
    takes_unseen: bool  # so that a code may be -1

    def parts(self, values: Sequence[Array], cells: dict[object, Ints]) -> list[Coded]:
        """Encode the term. Terms with the same factors share their codes through `cells`."""
        if self.factors not in cells:
            codes = values[self.factors[-1][0]]
            for index, size in reversed(self.factors[:-1]):
                codes = codes * size + values[index]
            cells[self.factors] = codes
        codes = cells[self.factors]
        numbers: Any = [values[index].T for index in self.numbers]
        if self.takes_unseen and min(values[index].min() for index, _ in self.factors) < 0:
            numbers.append(np.all([values[index] >= 0 for index, _ in self.factors], axis=0))
            codes = codes * numbers[-1]
        if not numbers:
            return [Coded(codes, None, self.places[0], self.factors)]
        pairs = zip(_products(numbers), self.places, strict=True)
        return [Coded(codes, row, places, self.factors) for row, places in pairs]


@dataclass(frozen=True, eq=False)
class SparseTerm:
    """A term that is one sparse matrix."""

    variable: int
    places: Ints  # (1, columns)

    def parts(self, values: Sequence[Array], cells: dict[object, Ints]) -> list[SparseColumns]:
        """Encode the term."""
        return [SparseColumns(SparseRows.of(values[self.variable]).matrix, self.places[0])]


@dataclass(frozen=True, eq=False)
class Layout:
    """The columns of a design."""

    width: int
    terms: list[Placed]
    dense: list[tuple[Placed, int]]  # each with its first row in a block's `dense`
    coded: list[CodedTerm | SparseTerm]
    places: Ints  # of the rows of `dense`: ones, the dense terms, then any numeric response
    unit: range  # leading columns that add up to one in every row, so that others can be centred

    @property
    def constant(self) -> range:
        """Columns that add up to one in every row, wherever they stand; none if there are none."""
        whole = (item.columns for item in self.terms if all(item.n_levels) and all(item.term.full))
        return self.unit or next(whole, range(0))


@lru_cache(maxsize=8)
def place_terms(
    variables: tuple[Variable, ...],
    terms: tuple[Term, ...],
    intercept: bool,
    most: int = limits.PENALIZED_COLUMNS,
) -> list[Placed]:
    """Give each term its columns, refusing more than `most` before any is made."""
    placed: list[Placed] = []
    width, limit = int(intercept), most + (intercept and most == limits.PENALIZED_COLUMNS)
    for term in terms:
        own = tuple(variables[index] for index in term.variables)
        n_levels = tuple(len(variable.levels or ()) for variable in own)
        size = prod(
            count - (not full) if count else variable.width or 1
            for variable, count, full in zip(own, n_levels, term.full, strict=True)
        )
        name = ":".join(variable.expr.text for variable in own)
        if width + size > limit or prod(filter(None, n_levels)) > limits.PENALIZED_COLUMNS:
            raise LimitError(
                f"The term {name!r} adds {counted(size, 'column')}, which takes the model past the "
                f"limit of {most:,} coefficients. Leave out ID columns, merge rare "
                f"levels or use fewer interactions.{remedy(most)}"
            )
        n_summed = tuple(
            count if count and not full and variable.sums_to_zero else 0
            for variable, count, full in zip(own, n_levels, term.full, strict=True)
        )
        n_levels = tuple(count - summed for count, summed in zip(n_levels, n_summed, strict=True))
        placed.append(Placed(name, range(width, width + size), term, own, n_levels, n_summed))
        width += size
    return placed


def remedy(most: int) -> str:
    """Name the models that take more than `most` coefficients, if there are any."""
    return (
        f" ridge and lasso take {limits.PENALIZED_COLUMNS:,}."
        if most < limits.PENALIZED_COLUMNS
        else ""
    )


@lru_cache(maxsize=4)  # copies of an encoding share their variables, as fits with equal levels do
def lay_out(
    variables: tuple[Variable, ...], terms: tuple[Term, ...], intercept: bool, stores_response: bool
) -> Layout:
    """Place the columns."""
    placed = place_terms(variables, terms, intercept)
    width = placed[-1].columns.stop if placed else int(intercept)
    places = [0 if intercept else width]
    dense = []
    coded: list[CodedTerm | SparseTerm] = []
    for item in placed:
        if (
            any(item.n_levels)
            and not any(item.n_summed)
            and len(item.columns) > tuning.WRITTEN_INDICATORS
        ):
            coded.append(_code(item, variables, width))
        elif [variables[index].sparse for index in item.term.variables] == [True]:
            columns = np.arange(item.columns.start, item.columns.stop)
            coded.append(SparseTerm(item.term.variables[0], columns[None]))
        elif item.columns:
            dense.append((item, len(places)))
            places += item.columns
    unit = range(int(intercept))
    if not intercept and placed and all(placed[0].n_levels) and all(placed[0].term.full):
        unit = placed[0].columns
    if stores_response:
        places.append(width)
    return Layout(width, placed, dense, coded, np.array(places), unit)


def _code(item: Placed, variables: Sequence[Variable], width: int) -> CodedTerm:
    indices, n_levels = item.term.variables, item.n_levels
    shape = [size or variables[i].width or 1 for i, size in zip(indices, n_levels, strict=True)]
    grid = np.full(shape, width)
    parts = zip(n_levels, item.term.full, strict=True)
    inside = grid[tuple(slice(bool(size) and not full, None) for size, full in parts)]
    inside[...] = np.reshape(item.columns, inside.shape, order="F")
    numbers = [axis for axis, size in enumerate(n_levels) if not size]
    factors = [axis for axis, size in enumerate(n_levels) if size]
    cells = prod(n_levels[axis] for axis in factors)
    return CodedTerm(
        tuple((indices[axis], n_levels[axis]) for axis in factors),
        tuple(indices[axis] for axis in numbers),
        grid.transpose(numbers + factors).reshape((-1, cells), order="F").copy(),
        any(variables[index].takes_unseen for index in indices),
    )


def _indicators(codes: Ints, size: int, full: bool) -> Array:
    """Return (columns, rows). Against a baseline, an unseen level is the mean of all levels."""
    marks = codes == np.arange(not full, size)[:, None]
    return marks if full or codes.min(initial=0) >= 0 else np.where(codes < 0, 1 / size, marks)


def _products(parts: Sequence[Array]) -> Floats:
    """Multiply every column of each part by every column of the others, the first fastest."""

    def cross(earlier: Floats, later: Floats) -> Floats:
        return (later[:, None] * earlier).reshape(-1, earlier.shape[1])

    return reduce(cross, [np.array(part, np.float64, copy=None, ndmin=2) for part in parts])
