"""A batch of rows, in the one form that every source produces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.levels import Label

Kind: TypeAlias = Literal["number", "date", "boolean", "text"]
Selection: TypeAlias = slice | Ints | Bools

# On a cluster, partition k numbers its rows from (k + 1) * PARTITION_STRIDE.
PARTITION_STRIDE = 1 << 40
EXACT_WHOLE = 2.0**53  # from here on, float64 skips whole numbers


@dataclass(frozen=True)
class Convention:
    """How a column was parsed from text. It applies to new rows too, where they are ambiguous."""

    missing: tuple[str, ...] | None = None  # in place of the usual spellings
    dates: str | None = None  # "dmy" or "mdy"
    decimal: str | None = None
    separator: str | None = None  # `decimal` applies only to files with the same one


class Use(NamedTuple):
    """What a model does with a column, for sources that have no types."""

    as_labels: bool = False  # it serves only as labels, so 2.1 and 2.10 stay distinct
    levels: Sequence[Label] = ()  # a cell that equals one of them is that level
    convention: Convention | None = None


@dataclass(frozen=True)
class Field:
    """What is known of a column before its rows are read."""

    kind: Kind  # "text" is anything categorical, whatever the type of its labels
    declared: tuple[Label, ...] = ()  # the order of levels, where the data declares one
    single: bool = False  # stored as float32, which limits how exact a collinearity can be
    width: int | None = None  # the columns of a 2-D array
    typed: bool = False  # typed into a text file or spreadsheet, so letter case is unreliable
    # A duration, in days. Only a note made at fitting needs this, so it is not saved.
    duration: bool = field(default=False, metadata={"saved": False})
    dated: bool = field(default=False, metadata={"saved": False})  # a factor made of dates
    # Whether `declared` ranks the levels from low to high, and does not merely list them.
    ordered: bool = field(default=False, metadata={"saved": False})
    convention: Convention | None = None
    # For numbers from Stata or SPSS: the few codes with labels, and those that mean "no answer".
    value_labels: tuple[Label, ...] = ()
    no_answers: tuple[float, ...] = ()
    sparse: bool = field(default=False, metadata={"saved": False})  # a SciPy matrix
    # A factor whose levels are numbers or labelled codes, and so can be compared with a number.
    numbered: bool = field(default=False, metadata={"saved": False})


@dataclass(frozen=True, eq=False)
class Labels:
    """A text or boolean column. Batches differ in their `labels`, and may list unused ones."""

    codes: Ints  # indices in `labels`; -1 is missing
    labels: Sequence[Label]
    typed: bool = False  # from a text file or spreadsheet, where yes and YES are one label

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, selection: Selection) -> "Labels":
        return Labels(self.codes[selection], self.labels, self.typed)

    def renamed(self, names: Iterable[Label | None]) -> "Labels":
        """Give each label a new name, merging those that become equal. None is missing."""
        names = list(names)
        if len(distinct := set(names)) == len(names) and None not in distinct:
            return Labels(self.codes, cast(list[Label], names))
        known: dict[Label, int] = {}
        return Labels(self.codes_in(known, names), list(known))

    def codes_in(self, known: dict[Label, int], names: Iterable[Label | None]) -> Ints:
        """Code the rows by a numbering that several columns share, adding new `names` to it."""
        lookup = [-1 if name is None else known.setdefault(name, len(known)) for name in names]
        return np.array([*lookup, -1], np.int32).take(self.codes)


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows of a `csr_array`, with the parts of the ndarray interface that a column needs."""

    matrix: Any
    ndim = 2
    dtype = np.dtype(np.float64)

    @classmethod
    def of(cls, values: Any) -> "SparseRows":
        """Hold a matrix of any format, or a 2-D array. The caller's own is never changed."""
        from scipy.sparse import csr_array

        if isinstance(values, SparseRows):
            return values
        matrix = csr_array(values, dtype=np.float64)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix)

    @classmethod
    def joined(cls, pieces: Any) -> "SparseRows":
        """Stack blocks of rows."""
        from scipy.sparse import vstack

        return cls(vstack([piece.matrix for piece in pieces], format="csr"))

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self), int(self.matrix.shape[1])

    @property
    def T(self) -> Floats:
        """The transpose as a dense array, for a function or an interaction."""
        return np.asarray(self.matrix.toarray().T)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def __getitem__(self, selection: Any) -> "SparseRows":
        return SparseRows(self.matrix[selection])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.matrix.toarray(), dtype)

    def __matmul__(self, vector: Floats) -> Floats:
        return np.asarray(self.matrix @ vector)

    def min(self) -> float:
        """Return the least value; NaN if any is missing."""
        return float(self.matrix.min())

    def max(self) -> float:
        """Return the greatest value."""
        return float(self.matrix.max())

    def rows_with(self, marked: Bools) -> Bools:
        """Mark the rows that hold any of the marked stored values."""
        rows = np.zeros(len(self), bool)
        rows[np.searchsorted(self.matrix.indptr, np.flatnonzero(marked), "right") - 1] = True
        return rows


# Numbers keep their own dtype and may be views of the caller's memory, so they are never written
# to. NaN is missing; long integers with missing values are held in longdouble, which keeps their
# digits. Dates are float64 days since 1970. A matrix is a 2-D array or a `SparseRows`.
Column: TypeAlias = Array | Labels


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of the columns in use, with each row's number in the source, from 0."""

    columns: Mapping[str, Column]
    rows: range | Ints

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Selection) -> "Batch":
        if isinstance(selection, slice):
            sliced = {name: column[selection] for name, column in self.columns.items()}
            return Batch(sliced, self.rows[selection])
        indices: Array = np.flatnonzero(selection) if selection.dtype == bool else selection
        taken = {name: _taken(column, indices) for name, column in self.columns.items()}
        return Batch(taken, self.row_numbers().take(indices))

    def labels(self, name: str) -> Labels:
        """Return a column that is known to hold labels."""
        column = self.columns[name]
        assert isinstance(column, Labels)
        return column

    def row_numbers(self) -> Ints:
        """Return `rows` as an array."""
        rows = self.rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def row_name(self, index: int) -> str:
        """Name the batch's row `index` for a message, counting from 1."""
        return row_name(int(self.rows[index]))


def _taken(column: Column, indices: Ints) -> Column:
    # `take` is a third quicker than indexing, but would first copy an array that is strided.
    if type(column) is np.ndarray and column.flags.c_contiguous:
        return column.take(indices, axis=0)
    return column[indices]


def row_name(row: int) -> str:
    """Name a row number for a message, counting from 1."""
    partition, within = divmod(row, PARTITION_STRIDE)
    return f"row {within + 1}" + (f" of partition {partition - 1}" if partition else "")


def is_missing(column: Column) -> Bools:
    """Mark the rows in which a column is missing."""
    if isinstance(column, Labels):
        return column.codes < 0
    if isinstance(column, SparseRows):
        return column.rows_with(np.isnan(column.matrix.data))
    missing: Bools = column != column
    return missing if missing.ndim == 1 else np.asarray(missing.any(axis=1))


def has_long_integers(values: Array) -> bool:
    """Whether some numbers are too large for float64 to tell from their neighbours."""
    low, high = (pick.reduce(values, None, initial=0) for pick in (np.fmin, np.fmax))
    return max(-float(low), float(high)) >= EXACT_WHOLE


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Join one or more batches, merging levels by label."""
    if len(batches) == 1:
        return batches[0]
    columns = {
        name: join_columns([b.columns[name] for b in batches]) for name in batches[0].columns
    }
    return Batch(columns, np.concatenate([batch.row_numbers() for batch in batches]))


def join_columns(pieces: Sequence[Column]) -> Column:
    """Join the pieces of one column, merging levels by label."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], SparseRows):
        return cast(Array, SparseRows.joined(pieces))
    if not isinstance(pieces[0], Labels):
        arrays = cast(Sequence[Array], pieces)
        try:
            return np.concatenate(arrays, casting="no")
        except TypeError:  # their types differ
            joined = np.concatenate(arrays)
        integers = [array for array in arrays if array.dtype.kind in "iu"]
        if joined.dtype == np.float64 and any(map(has_long_integers, integers)):
            return np.concatenate(arrays, dtype=np.longdouble)
        return joined
    coded = cast(Sequence[Labels], pieces)
    if all(piece.labels is coded[0].labels for piece in coded):
        return replace(coded[0], codes=np.concatenate([piece.codes for piece in coded]))
    known: dict[Label, int] = {}
    codes = [piece.codes_in(known, piece.labels) for piece in coded]
    return Labels(np.concatenate(codes), list(known), coded[0].typed)
