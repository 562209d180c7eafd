"""Multiplying by columns where they lie, for passes that need only `dot` and `tdot`.

Such a pass spends most of its time copying columns into blocks. Columns that are already one
matrix, as in an array or most pandas frames, need no copy. They are centred after each product,
which costs some digits, so this suits only steps that an ordinary pass will check.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from betahat.arrays import Bools, Floats, Ints
from betahat.design.block import Block
from betahat.design.frozen import Design
from betahat.design.rows import Rows
from betahat.formula import Name
from betahat.linalg.products import inner
from betahat.sources.batch import Batch
from betahat.sources.table import Parts

_FEWEST_COLUMNS = 8
_MOST_OFFSET = 1e4  # a column's centre, in units of its spread


@dataclass(frozen=True, eq=False, kw_only=True)
class _Borrowing(Block):
    """A block that does not store some columns of X, and borrows them for `dot` and `tdot`."""

    columns: Ints
    matrix: Floats  # (columns, rows), not centred
    centres: Floats

    def dot(self, coef: Floats, *, keep_ties: bool = False) -> Floats:
        own = coef[..., self.columns]
        result: Floats = own @ self.matrix
        result -= (own @ self.centres)[..., None]
        result += super().dot(coef)
        return result

    def tdot(self, vectors: Floats) -> Floats:
        result = super().tdot(vectors)
        shifts = np.multiply.outer(vectors.sum(axis=-1), self.centres)
        result[..., self.columns] = inner(vectors, self.matrix) - shifts
        return result


def in_place(rows: Rows, spreads: Floats) -> Rows | None:
    """Return rows whose blocks borrow columns, if enough can be. `spreads` has their sizes."""
    design, store = rows.design, rows.table.store
    if not (isinstance(store, Parts) and store.in_memory and len(store.loaders) == 1):
        return None
    if rows.table.steps or rows.views:
        return None
    whole, centres = store.loaders[0](), design.column_centres
    columns, matrix = _longest_run(design, whole, np.abs(centres) <= _MOST_OFFSET * spreads)
    numbered = isinstance(whole.rows, range) and whole.rows == range(len(whole))
    if len(columns) < _FEWEST_COLUMNS or not numbered:
        return None

    def borrow(block: Block) -> Block:
        start = block.batch.rows[0]
        part = matrix[:, start : start + len(block)]
        return _Borrowing(**vars(block), columns=columns, matrix=part, centres=centres[columns])

    return replace(rows, design=_without(design, columns)).through(borrow, len(columns))


def _longest_run(design: Design, batch: Batch, allowed: Bools) -> tuple[Ints, Floats]:
    """Find the most columns of the design that lie evenly spaced in one float64 array."""
    runs: list[tuple[list[int], Floats]] = [([], np.empty((0, 0)))]
    last = runs[0][1]
    for item, _ in design.layout.dense:
        expr = design.variables[item.term.variables[0]].expr
        if item.n_levels != (0,) or not isinstance(expr, Name) or not allowed[item.columns].all():
            continue
        values = np.atleast_2d(np.asarray(batch.columns[expr.name]).T)
        if values.dtype != np.float64:
            continue
        columns, matrix = runs[-1]
        if values.base is last.base and (joined := _joined(matrix, values)) is not None:
            runs[-1] = [*columns, *item.columns], joined
        else:
            runs.append((list(item.columns), values))
        last = values
    columns, matrix = max(runs, key=lambda run: len(run[0]))
    return np.array(columns, np.intp), matrix


def _joined(matrix: Floats, row: Floats) -> Floats | None:
    """View `matrix` with one more row, if `row` lies just where that would."""
    if len(row) > 1 or row.strides[1] != matrix.strides[1]:
        return None
    gap = row.ctypes.data - matrix[-1].ctypes.data
    if gap <= 0 or (len(matrix) > 1 and gap != matrix.strides[0]):
        return None
    shape, strides = (len(matrix) + 1, row.shape[1]), (gap, row.strides[1])
    return as_strided(matrix, shape, strides, writeable=False)


def _without(design: Design, columns: Ints) -> Design:
    """Return a design whose blocks do not store `columns`."""
    layout = design.layout
    stays = ~np.isin(layout.places, columns)
    moved = np.cumsum(stays) - 1
    rest = replace(design, centre=design.centre[stays] if len(design.centre) else design.centre)
    dense = [(item, int(moved[row])) for item, row in layout.dense if stays[row]]
    vars(rest)["layout"] = replace(layout, dense=dense, places=layout.places[stays])
    return rest
