"""What a worker does with its rows, whichever engine runs it.

Errors are returned as values, since an engine would retry, log and wrap one that was raised.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import BetahatError, DataError
from betahat.base.levels import Label
from betahat.sources.batch import PARTITION_STRIDE, Batch, Column, Field, Kind, Labels, is_missing
from betahat.sources.frames.in_memory import frame_source
from betahat.sources.table import Table

T = TypeVar("T")
Merge: TypeAlias = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class Contents:
    """The column types and the checksum of some rows."""

    fields: Mapping[str, Field]  # leaves out columns with no value, whose type says nothing
    checksum: int

    def merge(self, other: "Contents") -> "Contents":
        """Combine with the description of other rows, refusing a column that differs in kind."""
        fields = dict(self.fields)
        for name, field in other.fields.items():
            known = fields.setdefault(name, field)
            if known.kind != field.kind:
                raise DataError(
                    f"Column {name!r} is of type {known.kind} in one partition and {field.kind} "
                    "in another. Convert it to one type."
                )
            declared = _common_order(known.declared, field.declared)
            fields[name] = replace(
                known,
                declared=declared,
                ordered=known.ordered and field.ordered and bool(declared),
                single=known.single or field.single,
            )
        return Contents(fields, self.checksum + other.checksum)


_NO_CONTENTS = Contents({}, 0)


def _common_order(left: tuple[Label, ...], right: tuple[Label, ...]) -> tuple[Label, ...]:
    """Return the order of levels that both declare. Partitions that disagree declare none."""
    shorter, longer = sorted((left, right), key=len)
    remaining = iter(longer)
    return longer if shorter and all(label in remaining for label in shorter) else ()


@dataclass(frozen=True, eq=False)
class Piece:
    """Some or all of one partition's rows, converted for passes."""

    batches: Sequence[Batch]
    contents: Contents | BetahatError

    def __sizeof__(self) -> int:
        # Dask uses this to decide whether to move a piece, or to spill it to disk.
        return sum(_numbers(c).nbytes for batch in self.batches for c in batch.columns.values())


class PassResult(NamedTuple):
    """A summary, and the checksum of the rows that it covers."""

    summary: Any
    checksum: int


def catch_error(function: Callable[..., T], *arguments: Any) -> T | BetahatError:
    """Call a function, returning any `BetahatError` instead of raising it."""
    try:
        return function(*arguments)
    except BetahatError as error:
        return error.with_traceback(None)


def or_raise(value: T | BetahatError) -> T:
    """Return a value, or raise it if it is an error."""
    if isinstance(value, BetahatError):
        raise value
    return value


def first_row(partition: int) -> int:
    """Return the number of a partition's first row."""
    return (partition + 1) * PARTITION_STRIDE


def open_local(
    frame: Any, columns: Mapping[str, str], expect: Mapping[str, Kind], start: int = 0
) -> Table:
    """Open a pandas or Arrow table, numbering its rows from `start`."""
    source = frame_source(frame)
    assert source is not None
    table = source.read(columns, expect)

    def renumbered(batch: Batch) -> Batch:
        first = start + (int(batch.rows[0]) if len(batch) else 0)
        return Batch(batch.columns, range(first, first + len(batch)))

    return replace(table, store=table.local.map(renumbered))


def convert(frame: Any, columns: Mapping[str, str], start: int) -> Piece:
    """Convert a pandas or Arrow table whose first row has the number `start`."""
    table = catch_error(open_local, frame, columns, {}, start)
    if isinstance(table, BetahatError):
        return Piece([], table)
    batches = [
        Batch({name: _compact(column) for name, column in batch.columns.items()}, batch.rows)
        for batch in filter(len, table.local.batches())
    ]
    fields = {
        name: field
        for name, field in table.fields.items()
        if any(_has_value(batch.columns[name]) for batch in batches)
    }
    return Piece(batches, Contents(fields, sum(map(_checksum, batches))))


def summarize(work: Callable[[Iterable[Batch]], Any], pieces: Iterable[Piece]) -> Any:
    """Run a pass on one partition, giving a `PassResult` or an error."""
    checksums = []

    def batches() -> Iterator[Batch]:
        for piece in pieces:
            checksums.append(or_raise(piece.contents).checksum)
            yield from piece.batches

    def result(rows: Iterator[Batch]) -> PassResult:
        summary = work(rows)
        deque(rows, maxlen=0)  # a pass may stop early, but the checksum is of every piece
        return PassResult(summary, sum(checksums))

    return catch_error(result, batches())


def combine(
    merge: Merge, results: Iterable[PassResult | BetahatError]
) -> PassResult | BetahatError:
    """Merge results in their order, or return the first error among them."""

    def join(left: PassResult, right: PassResult | BetahatError) -> PassResult:
        summary, checksum = or_raise(right)
        return PassResult(merge(left.summary, summary), left.checksum + checksum)

    return catch_error(fold, join, results, PassResult(None, 0))


def gather(contents: Iterable[Contents | BetahatError]) -> Contents | BetahatError:
    """Merge descriptions of rows, or return the first error among them."""
    return catch_error(fold, Contents.merge, map(or_raise, contents), _NO_CONTENTS)


def _numbers(column: Column) -> Array:
    return column.codes if isinstance(column, Labels) else column


def _compact(column: Column) -> Column:
    if isinstance(column, Labels):
        return Labels(np.ascontiguousarray(column.codes), column.labels)
    return np.ascontiguousarray(column)


def _has_value(column: Column) -> bool:
    return not (is_missing(column[:1]).all() and is_missing(column).all())


def _checksum(batch: Batch) -> int:
    """Hash the values and their indices, since samples and random folds go by a row's number."""
    checksum = zlib.crc32(str(batch.rows[0]).encode())
    for column in batch.columns.values():
        checksum = zlib.crc32(_numbers(column).data, checksum)
        if isinstance(column, Labels):
            checksum = zlib.crc32(ascii(column.labels).encode(), checksum)
    return checksum
