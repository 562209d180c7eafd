"""The rows that a fit's `Profile` is made from.

Making it would cost a small fit more than fitting does. So a fit only copies some rows' inputs,
and makes its profile when that is first needed. The copy is never saved or pickled.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Ints
from betahat.base.levels import Label
from betahat.design.expressions import UNFILLED
from betahat.formula import Expr
from betahat.sources.batch import Batch, Column, Field, Labels, SparseRows, concatenate

_GOLDEN = (5**0.5 + 1) / 2
_SAMPLED_SHARE = 0.3  # picking rows out costs several times what copying them all does


class ProfileSample(NamedTuple):
    """Some training rows without their responses, and each factor's totals over all the rows."""

    rows: Batch
    counts: Mapping[Expr, Mapping[Label, float]]
    exposure: Expr | None
    exposures: Mapping[Expr, Mapping[Label, float]]  # none if `rows` are sure to be all the rows


def sample_size(fields: Iterable[Field]) -> int:
    """Return the most rows to keep of these columns."""
    width = sum([tuning.SPARSE_VALUES_A_ROW if own.sparse else own.width or 1 for own in fields])
    fitting = max(tolerances.PROFILE_VALUES // (width or 1), tolerances.PROFILE_FEWEST_ROWS)
    return min(tolerances.PROFILE_ROWS, fitting)


@dataclass(eq=False, slots=True)
class StridedRows:
    """All the rows, or past `size` a sample, picked by row number so that batches do not matter.

    The stride is irrational, so as to keep step with no period in the data. It doubles as rows
    come, and the rows at each stride are among those at the one before.
    """

    batch: Batch
    stride: float
    size: int

    @classmethod
    def of(cls, batch: Batch, names: Sequence[str], size: int) -> "StridedRows":
        """Copy some rows of the columns `names`, and of those columns before they were filled."""
        columns = batch.columns
        if UNFILLED in "".join(columns):
            names = [*names, *(UNFILLED + name for name in names if UNFILLED + name in columns)]
        if len(batch) <= size:
            return cls(Batch({name: _copied(columns[name]) for name in names}, batch.rows), 1, size)
        return cls(Batch({name: columns[name] for name in names}, batch.rows), 1, size)._thinned()

    def merge(self, other: "StridedRows") -> "StridedRows":
        """Keep the rows of both at the longer stride, or at a longer still if they are too many."""
        stride = max(self.stride, other.stride)
        parts = [
            own.batch
            if own.stride == stride
            else _picked(own.batch, _at_stride(own.batch.rows, stride))
            for own in (self, other)
        ]
        both = StridedRows(concatenate(parts), stride, self.size)
        most = self.size if stride == 1 else _SAMPLED_SHARE * self.size
        return both._thinned() if len(both.batch) > most else both

    def _thinned(self) -> "StridedRows":
        stride = max(_GOLDEN, 2 * self.stride) if self.stride > 1 else _GOLDEN
        most = _SAMPLED_SHARE * self.size
        while len(self.batch) * self.stride / stride > 1.1 * most:
            stride *= 2
        while len(places := _at_stride(self.batch.rows, stride)) > most:
            stride *= 2
        return StridedRows(_picked(self.batch, places), stride, self.size)


def _at_stride(rows: range | Ints, stride: float) -> Ints:
    """Find the rows whose numbers are a multiple of `stride`, rounded down."""
    if not isinstance(rows, range) or rows.step != 1:
        numbers = np.asarray(rows)
        return np.flatnonzero(np.ceil(numbers / stride) * stride < numbers + 1)
    multiples = np.arange(np.ceil(rows.start / stride), rows.stop / stride) * stride
    return np.clip(multiples - rows.start, 0, len(rows) - 1, out=multiples).astype(np.intp)


def _picked(batch: Batch, places: Ints) -> Batch:
    """Do as `batch[places]`, without first listing the number of every row."""
    if not isinstance(rows := batch.rows, range):
        return batch[places]
    columns = {name: column[places] for name, column in batch.columns.items()}
    return Batch(columns, rows.start + rows.step * places)


def _copied(column: Column) -> Column:
    """Copy a column, which may be a view of the caller's data."""
    if isinstance(column, Labels):
        return Labels(column.codes.copy(), column.labels, column.typed)
    return column[np.arange(len(column))] if isinstance(column, SparseRows) else column.copy()
