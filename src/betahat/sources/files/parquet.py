"""Parquet and Arrow files, alone or as the pieces of one table."""

import base64
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from betahat.base import tuning
from betahat.base.errors import DataError, counted
from betahat.base.workers import on_worker, worker_count
from betahat.sources.batch import Batch, Kind, concatenate
from betahat.sources.files.common_types import common_types, partition_columns
from betahat.sources.files.paths import File
from betahat.sources.files.spool import closing_on_error
from betahat.sources.files.streams import ArrowSource, dated, no_rows, part_rows, with_declared
from betahat.sources.frames.arrow_columns import (
    arrow_batch,
    checked_cast,
    unordered_categoricals,
    with_categories,
    with_pandas_order,
)
from betahat.sources.periods import frequency
from betahat.sources.table import LocalRows, Table

_ERRORS = (pa.ArrowException, OSError)
_parquet_file = partial(
    parquet.ParquetFile,
    # In nanoseconds, Spark's timestamps past 2262 would wrap around.
    coerce_int96_timestamp_unit="us",
    # Unbuffered, Arrow would read a whole row group at once, however large.
    buffer_size=tuning.PARQUET_BUFFER_BYTES,
    pre_buffer=False,
)


@dataclass(frozen=True, eq=False)
class _TableFile:
    """One file of the table."""

    file: File
    schema: pa.Schema
    groups: Sequence[int] | None  # the rows in each Parquet row group; None for an Arrow file
    constants: Mapping[str, pa.Array]  # from the names of its folders, each of one row

    def field_of(self, name: str) -> pa.Field | None:
        if indices := self.schema.get_all_field_indices(name):
            return self.schema.field(indices[0])
        return pa.field(name, self.constants[name].type) if name in self.constants else None

    def metadata(self) -> Any:
        """Read the description of a Parquet file's row groups."""
        with _opened(self.file) as stream:
            return _parquet_file(stream).metadata

    def batches(
        self, wanted: pa.Schema, metadata: Any = None, **choices: Any
    ) -> Iterator[pa.RecordBatch]:
        """Yield rows with exactly the `wanted` columns and types.

        A Parquet file may be given its `metadata`, and `choices` for Arrow's `iter_batches`.
        """
        names = self._stored(wanted)
        with _opened(self.file) as stream:
            if self.groups is None:
                found = _arrow_batches(stream, self.schema, names)
            else:
                read = _parquet_file(stream, metadata=metadata).iter_batches
                found = read(columns=names, **choices or {"batch_size": self.batch_rows(wanted)})
            for rows in found:
                yield pa.record_batch([self._column(rows, f) for f in wanted], schema=wanted)

    def batch_rows(self, wanted: pa.Schema) -> int:
        """Return how many rows of a Parquet file make a part, which is fewer if they are long."""
        names = self._stored(wanted)
        if all(pa.types.is_primitive(wanted.field(name).type) for name in names):
            return part_rows(len(wanted))
        with _opened(self.file) as stream:
            return part_rows(len(wanted), _row_bytes(_parquet_file(stream), names))

    def fits(self, field: pa.Field) -> bool:
        """Whether the type of `field` can hold every value that this file has in that column."""
        own = self.field_of(field.name)
        if own is None or own.type == field.type:
            return True
        try:
            for rows in self.batches(pa.schema([own])):
                checked_cast(rows.column(0), field.type)
        except pa.ArrowInvalid:
            return False
        return True

    def _stored(self, wanted: pa.Schema) -> list[str]:
        return [name for name in wanted.names if self.schema.get_all_field_indices(name)]

    def _column(self, rows: pa.RecordBatch, field: pa.Field) -> pa.Array:
        if indices := rows.schema.get_all_field_indices(field.name):
            column = rows.column(indices[0])
        elif field.name in self.constants:
            column = pa.repeat(self.constants[field.name][0], rows.num_rows)
        else:
            return pa.nulls(rows.num_rows, field.type)
        try:
            return checked_cast(column, field.type)
        except pa.ArrowException:
            raise DataError(
                f"Column {field.name!r} is {column.type} in {self.file.name}, which cannot be "
                "joined with its type in the other files. Save it with one type."
            ) from None


def _row_bytes(reader: Any, names: list[str]) -> int:
    """Estimate the size of a row in memory, in the row group where it is largest."""
    metadata, chosen = reader.metadata, set(names)
    paths = (reader.schema.column(index).path for index in range(metadata.num_columns))
    leaves = [k for k, path in enumerate(paths) if {path, path.partition(".")[0]} & chosen]
    sizes = [
        sum(group.column(leaf).total_uncompressed_size for leaf in leaves) // group.num_rows
        for group in map(metadata.row_group, range(metadata.num_row_groups))
        if group.num_rows
    ]
    # Those sizes count a repeated value once, so the first rows are measured too.
    top = next(reader.iter_batches(tuning.PARQUET_PROBE_ROWS, columns=names), None)
    if top:
        sizes.append(top.nbytes // top.num_rows)
    return int(max(sizes, default=0))


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.watched(*_ERRORS), pa.OSFile(file.path) if file.path else file.reopen() as stream:
        yield stream


def _arrow_reader(stream: Any, indices: list[int] | None = None) -> Any:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=indices)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)


def _arrow_batches(stream: Any, schema: pa.Schema, names: list[str]) -> Iterator[pa.RecordBatch]:
    reader = _arrow_reader(stream, [schema.names.index(name) for name in names])
    if isinstance(reader, pa.RecordBatchReader):
        yield from reader
    else:
        yield from map(reader.get_batch, range(reader.num_record_batches))


class ColumnarSource(ArrowSource):
    """Files whose columns are matched by name, and may differ in order, width and presence."""

    loose_names = True

    def __init__(self, files: Sequence[File], is_parquet: bool) -> None:
        members = [_table_file(file, is_parquet) for file in files]
        keys = partition_columns(files, members[0].schema)
        self._members = [
            replace(member, constants={key: values.slice(index, 1) for key, values in keys.items()})
            for index, member in enumerate(members)
        ]
        first = self._members[0].schema.names
        later = dict.fromkeys([*(n for m in self._members[1:] for n in m.schema.names), *keys])
        names = [*first, *(name for name in later if name not in first)]
        self._candidates = {name: self._common_fields(name) for name in names}
        fields = [next(iter(self._candidates[n]), pa.field(n, pa.string())) for n in names]
        super().__init__(pa.schema(fields, self._members[0].schema.metadata), self._scan)

    def _common_fields(self, name: str) -> list[pa.Field]:
        """List the ways to hold a column of every file, the most exact first."""
        own = [field for member in self._members if (field := member.field_of(name)) is not None]
        typed = [field for field in own if not pa.types.is_null(field.type)] or own
        if len(set(map(frequency, typed))) > 1:
            return []
        types = common_types([field.type for field in typed])
        return [pa.field(name, dtype, metadata=typed[0].metadata) for dtype in types]

    def _wanted(self, indices: Sequence[int]) -> pa.Schema:
        return pa.schema(map(self._final_field, indices), self.schema.metadata)

    def _final_field(self, index: int) -> pa.Field:
        """Choose the first of the candidate types for a column in which no value overflows."""
        name = self.names[index]
        *exact, last = self._candidates[name] or [self.schema.field(index)]
        if exact:
            fitting = (field for field in exact if all(m.fits(field) for m in self._members))
            last = next(fitting, last)
            self._candidates[name] = [last]  # cached, since finding it read the whole column
        return last

    def _scan(self, indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        wanted = self._wanted(indices)
        return (rows for member in self._members for rows in member.batches(wanted))

    def originals(self) -> Iterator[pa.RecordBatch]:
        # Reading marks every pandas categorical as ordered, to keep its levels in their order.
        unordered = unordered_categoricals(self.schema)
        for rows in super().originals():
            for index, field in enumerate(rows.schema if unordered else ()):
                if field.name in unordered and pa.types.is_dictionary(field.type):
                    own = pa.dictionary(field.type.index_type, field.type.value_type)
                    rows = rows.set_column(index, field.with_type(own), rows[index].cast(own))
            yield rows

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        notes = tuple(note for own in columns.values() for note in self._check(own))
        n_rows = sum(sum(member.groups or ()) for member in self._members)
        fields = self.fields(columns)
        as_expected = all(expect.get(name, f.kind) == f.kind for name, f in fields.items())
        if 8 * n_rows * len(columns) <= tuning.SPOOL_MEMORY_BYTES or not as_expected:
            return replace(super().read(columns, expect), notes=notes)
        # Parquet is quick to decode, so a large table is read again on each pass.
        wanted = self._wanted(self.indices(columns))
        if any(pa.types.is_dictionary(field.type) for field in wanted):
            top = next(self._scan(self.indices(columns)), no_rows(wanted))
            fields = with_declared(fields, columns, top)
        runs = list(_plan_runs(self._members, wanted))
        loaders = [partial(run.load, k, columns) for run in runs for k in range(len(run.parts))]

        def close() -> None:
            for run in runs:
                run.close()

        return Table(fields, LocalRows(loaders, n_rows, in_memory=False), close, notes=notes)

    def _check(self, name: str) -> list[str]:
        """Refuse a column whose type differs between files, and report one that some lack."""
        fields = {member.file.name: member.field_of(name) for member in self._members}
        if not self._candidates[name]:
            holders = {_type_name(f): file for file, f in fields.items() if f is not None}
            types = [f"{dtype} in {file}" for dtype, file in holders.items() if dtype != "null"]
            raise DataError(f"Column {name!r} is {' but '.join(types)}. Save it with one type.")
        if lacking := [file for file, field in fields.items() if field is None]:
            files = counted(len(lacking), "file")
            return [f"Column {name!r} is missing from {files}, such as {lacking[-1]}."]
        return []


def _type_name(field: pa.Field) -> str:
    return f"period[{frequency(field)}]" if frequency(field) else str(field.type)


def _table_file(file: File, is_parquet: bool) -> _TableFile:
    with _opened(file) as stream:
        if not is_parquet:
            return _TableFile(file, with_pandas_order(_arrow_reader(stream).schema), None, {})
        reader = _parquet_file(stream)
        groups = [reader.metadata.row_group(g).num_rows for g in range(reader.num_row_groups)]
        schema = with_categories(with_pandas_order(reader.schema_arrow), _categoricals(reader))
        return _TableFile(file, schema, groups, {})


def _categoricals(reader: Any) -> set[str]:
    """Name the columns that were dictionaries in the Arrow table that a file was written from."""
    saved = (reader.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved))) if saved else ()
    return {field.name for field in schema if pa.types.is_dictionary(field.type)}


class _Turn:
    """Lets one of several runs be open at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: _Run | None = None


class _Run:
    """Row groups that are read together. Their parts can only be read in order, from the first."""

    def __init__(
        self,
        file: File,
        read: Callable[[], Iterator[pa.RecordBatch]],
        parts: Sequence[range],
        turn: _Turn,
    ) -> None:
        self._file, self._read, self.parts, self._turn = file, read, parts, turn
        self.close()

    def close(self) -> None:
        self._stream: Iterator[list[pa.RecordBatch]] = iter(())
        self._next = len(self.parts)
        self._read_early: dict[int, list[pa.RecordBatch]] = {}

    def load(self, number: int, columns: Mapping[str, str]) -> Batch:
        with self._file.watched(), self._turn.lock:
            if number not in self._read_early:
                if number < self._next:
                    self._open()
                self._read_up_to(number + 1)
            pieces = self._read_early.pop(number)
        joined = concatenate([arrow_batch(dated(rows), columns) for rows in pieces])
        return Batch(joined.columns, self.parts[number])

    def _open(self) -> None:
        if (other := self._turn.holder) and other is not self:
            if len(other.parts) - other._next < tuning.PARQUET_LOOK_AHEAD:
                other._read_up_to(len(other.parts))  # since other threads are about to ask
            else:
                other.close()
        self.close()
        self._turn.holder = self
        self._next, self._stream = 0, _in_parts(self._read(), self.parts, self._file.name)

    def _read_up_to(self, stop: int) -> None:
        with closing_on_error(self.close):
            while self._next < stop:
                self._read_early[self._next] = next(self._stream)
                self._read_early.pop(self._next - tuning.PARQUET_LOOK_AHEAD, None)
                self._next += 1
        if self._next == len(self.parts):
            self._stream, self._turn.holder = iter(()), None  # which closes the file


def _in_parts(
    batches: Iterator[pa.RecordBatch], parts: Sequence[range], name: str
) -> Iterator[list[pa.RecordBatch]]:
    """Cut batches where parts end."""
    rows = None
    for part in parts:
        pieces, needed = [], len(part)
        while needed:
            rows = rows or next(batches, None)
            if rows is None:
                raise DataError(f"{name} has fewer rows than it claims.")
            pieces.append(rows.slice(0, needed))
            rows, needed = rows.slice(len(pieces[-1])), needed - len(pieces[-1])
        yield pieces


def _plan_runs(members: Sequence[_TableFile], wanted: pa.Schema) -> Iterator[_Run]:
    """Join small row groups and split large ones, into parts of the `wanted` columns."""
    # The description of every row group is slow to read for each run, and large to keep for all.
    described = lru_cache(tuning.PARTS_IN_FLIGHT)(_TableFile.metadata)

    def read(member: _TableFile, groups: range, parts: list[range]) -> Iterator[pa.RecordBatch]:
        # Where each core has a run of its own to read, Arrow's threads would only get in the way.
        is_busy = len(parts) == 1 and on_worker() and worker_count() <= tuning.PARTS_IN_FLIGHT
        choices = {"row_groups": groups, "batch_size": len(parts[0]), "use_threads": not is_busy}
        return member.batches(wanted, described(member), **choices)

    # An open run holds pages of every column, which in a long one can be far more than a part.
    ends, shared = [0], _Turn()
    for member in members:
        size = member.batch_rows(wanted)
        ends = list(accumulate(member.groups or (), initial=ends[-1]))
        first = 0
        for stop in range(1, len(ends)):
            if stop + 1 == len(ends) or ends[stop + 1] - ends[first] > size:
                rows, groups = range(ends[first], ends[stop]), range(first, stop)
                # Parts of one row group are read in turn, so one a little too long is kept whole.
                step = math.ceil(len(rows) / max(round(len(rows) / size), 1)) or size
                parts = [rows[at : at + step] for at in range(0, len(rows), step)]
                turn = shared if len(parts) > 1 else _Turn()
                yield _Run(member.file, partial(read, member, groups, parts), parts, turn)
                first = stop
