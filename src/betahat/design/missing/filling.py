"""What `impute=True` has learned: a value for each column's gaps, and the step that puts them in.

A filled batch keeps each column as it came, under another name. That is what `is.na` reads, and
what a fit to some of those rows learns from.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from betahat.base.arrays import Array
from betahat.base.levels import MISSING_LEVEL, Label
from betahat.design.expressions import UNFILLED, as_labels, unfilled
from betahat.formula import Call, Expr, Name, bind
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Batch, Column, Field, Labels, SparseRows
from betahat.sources.table import Table


@dataclass(frozen=True, eq=False)
class Filling:
    """What goes in the gaps of a model's columns.

    A number or boolean that serves only as a factor keeps its gaps, which its variable codes.
    """

    medians: Mapping[str, tuple[float, ...]]  # one for each column of a 2-D array
    labels: Mapping[str, Label]  # (missing); if taken as a number, the median one
    n_filled: Mapping[str, int]  # in the training rows, for every column that is imputed
    n_rows: int = 0  # among which those were counted

    @property
    def shares(self) -> dict[str, float]:
        """For each column, the share of training rows that lacked it, if that is known."""
        counts = self.n_filled.items() if self.n_rows > 0 else ()
        return {name: min(n / self.n_rows, 1.0) for name, n in counts}

    @property
    def indicators(self) -> dict[str, Call]:
        """For each column whose filled values look like any other, what marks them."""
        hidden = {*self.medians, *(n for n, x in self.labels.items() if x != MISSING_LEVEL)}
        return {
            name: Call("is.na", (Name(name),))
            for name, n in self.n_filled.items()
            if n and name in hidden
        }

    def fill(self, batch: Batch) -> Batch:
        """Fill the gaps, in place of any values that were put there before."""
        columns = dict(unfilled(batch).columns)
        for name, column in list(columns.items()):
            if name in self.medians:
                columns[name] = _with_numbers(column, self.medians[name])
            elif name in self.labels:
                columns[name] = with_label(column, self.labels[name])
            else:
                continue
            columns[UNFILLED + name] = column
        return Batch(columns, batch.rows)

    def table(self, table: Table, required: Collection[str]) -> Table:
        """Fill a table, apart from the columns in which a gap must still leave a row out."""
        medians = {name: x for name, x in self.medians.items() if name not in required}
        labels = {name: x for name, x in self.labels.items() if name not in required}
        return table.then(replace(self, medians=medians, labels=labels).fill)


def _with_numbers(column: Column, medians: tuple[float, ...]) -> Array:
    values = as_numbers(column) if isinstance(column, Labels) else column
    if isinstance(values, SparseRows) or values.dtype.kind != "f":
        return values
    if not (gaps := np.isnan(values)).any():
        return values
    if values.ndim == 2:
        return np.where(gaps, medians, values)
    filled = values.copy()
    filled[np.flatnonzero(gaps)] = medians[0]
    return filled


def computed_with(exprs: Iterable[Expr], fields: Mapping[str, Field]) -> set[str]:
    """Name the columns whose gaps need a value, and cannot be a level.

    Text is among them only if it is always converted to a number.
    """
    uses = [use for expr in exprs for use in column_uses(expr, fields)]
    labelled = {name for name, as_number in uses if not as_number and fields[name].kind == "text"}
    return {name for name, as_number in uses if as_number} - labelled


def column_uses(expr: Expr, fields: Mapping[str, Field]) -> Iterator[tuple[str, bool]]:
    """Yield the columns that need a value, and whether each is taken as a number."""
    if isinstance(expr, Name):
        if not fields[expr.name].sparse:  # what a sparse matrix leaves out is zero, not missing
            yield expr.name, fields[expr.name].kind in ("number", "date")
    elif isinstance(expr, Call) and not (call := bind(expr)).function.sees_gaps:
        for operand in call.operands:
            if not isinstance(operand, Name):
                yield from column_uses(operand, fields)
            elif fields[operand.name].kind == "text":
                yield operand.name, call.function.remembers is not None
            elif not fields[operand.name].sparse:
                yield operand.name, not call.function.as_labels


def with_label(column: Column, label: Label) -> Labels:
    """Take a column as labels, with `label` in its gaps."""
    coded = as_labels(column)
    if coded.codes.min(initial=0) >= 0:
        return coded
    labels = coded.labels if label in coded.labels else [*coded.labels, label]
    codes = coded.codes.astype(np.int32)
    codes[np.flatnonzero(codes < 0)] = labels.index(label)
    return Labels(codes, labels, coded.typed)
