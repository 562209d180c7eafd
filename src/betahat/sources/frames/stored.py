"""Columns held in memory by any library, and how they are cut into batches."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from betahat.base import tuning
from betahat.base.errors import DataError, counted
from betahat.sources.batch import Batch, Column, Field, Kind, Labels, is_missing
from betahat.sources.table import LocalRows, Table, table_of

BOOLEANS = (False, True)


class Stored(NamedTuple):
    """A column from which any run of rows can be cut."""

    field: Field
    length: int
    cut: Callable[[int, int], Column]
    copies: bool = False  # whether a cut inside one chunk is a copy
    seams: Sequence[int] = ()  # the rows at which later chunks start

    def whole(self) -> Column:
        """Return every row."""
        return self.cut(0, self.length)


def ready(column: Column, field: Field) -> Stored:
    """Hold a column that needs no conversion."""
    return Stored(field, len(column), lambda start, stop: column[start:stop])


def missing_column(kind: Kind, length: int) -> Column:
    """Make a column of one kind in which every value is missing."""
    if kind in ("number", "date"):
        return np.full(length, np.nan)
    return Labels(np.full(length, -1, np.int8), BOOLEANS if kind == "boolean" else ())


def as_expected(column: Stored, kind: Kind | None) -> Stored:
    """Give a column that is all missing, and so has no kind of its own, the expected one."""
    if kind in (None, column.field.kind) or column.field.width is not None:
        return column
    if is_missing(column.cut(0, min(1, column.length))).all() and is_missing(column.whole()).all():
        return ready(missing_column(kind, column.length), Field(kind))
    return column


def stored_table(columns: Mapping[str, Stored], n_rows: int) -> Table:
    """Make a table of stored columns, without copying much of them at a time."""
    fields, n_joined = {}, 0  # how many values of a row are copied if all rows are cut at once
    for name, column in columns.items():
        fields[name] = column.field
        if column.copies or column.seams:
            n_joined += column.field.width or 1
        if column.length != n_rows:
            raise DataError(
                f"Column {name!r} has {counted(column.length, 'row')}, but "
                f"{next(iter(columns))!r} has {n_rows:,}. Columns must be equally long."
            )

    def load(start: int, stop: int) -> Batch:
        cuts = {name: column.cut(start, stop) for name, column in columns.items()}
        return Batch(cuts, range(start, stop))

    if n_joined * n_rows <= tuning.FRAME_PART_VALUES:
        return table_of(load(0, n_rows), fields)
    seams = sorted({seam for column in columns.values() for seam in column.seams})
    copied = sum(c.field.width or 1 for c in columns.values() if c.copies)
    longest = max(tuning.FRAME_PART_VALUES // copied, 1) if copied else n_rows
    edges = _edges([*seams, n_rows], max(tuning.FRAME_PART_VALUES // n_joined, 1), longest)
    loaders = [partial(load, start, stop) for start, stop in pairwise(edges)]
    in_memory = not copied and len(loaders) == len(seams) + 1
    return Table(fields, LocalRows(loaders, n_rows, in_memory))


def _edges(ends: Sequence[int], joined: int, longest: int) -> list[int]:
    """Cut at chunk ends, joining short chunks up to `joined` rows and splitting long ones."""
    edges = [0]
    for start, stop in pairwise([0, *ends]):
        if start > edges[-1] and (
            stop - start >= tuning.FRAME_SHORT_CHUNK or stop - edges[-1] > joined
        ):
            edges.append(start)
        if stop - start >= tuning.FRAME_SHORT_CHUNK or stop == ends[-1]:
            edges += [*range(edges[-1] + longest, stop, longest), stop]
    return edges
