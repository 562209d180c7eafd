"""Parquet and Arrow files, alone or as the pieces of one table."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow import csv, parquet

from betahat.errors import DataError, counted
from betahat.sources import spool
from betahat.sources.arrow_columns import arrow_batch, cast_to, with_pandas_order
from betahat.sources.batch import Batch, Kind, concatenate
from betahat.sources.paths import File
from betahat.sources.streams import Scanned, no_rows, part_rows, with_declared
from betahat.sources.table import Parts, Table

_FAULTS = (pa.ArrowException, OSError)
_CODE = re.compile(r"0\d+|\d+\.\d+0")  # no writer spells a number as 007 or 1.10
_READ_BUFFER = 1 << 16
_LOOK_AHEAD = 8  # parts, which threads may ask for slightly out of order
# In nanoseconds, Spark's timestamps past 2262 would wrap around.
_parquet_file = partial(parquet.ParquetFile, coerce_int96_timestamp_unit="us")


@dataclass(frozen=True, eq=False)
class _Member:
    """One file of the table."""

    file: File
    schema: pa.Schema
    groups: Sequence[int] | None  # the rows in each Parquet row group; None for an Arrow file
    constants: Mapping[str, pa.Scalar]  # from the names of its folders

    def type_of(self, name: str) -> pa.DataType | None:
        if places := self.schema.get_all_field_indices(name):
            return self.schema.field(places[0]).type
        return self.constants[name].type if name in self.constants else None

    def batches(self, wanted: pa.Schema, groups: range | None = None) -> Iterator[pa.RecordBatch]:
        """Yield rows with exactly the `wanted` columns and types."""
        names = [name for name in wanted.names if self.schema.get_all_field_indices(name)]
        with _opened(self.file) as stream:
            if self.groups is None:
                found = _arrow_batches(stream, self.schema, names)
            else:
                # Unbuffered, Arrow would read a whole row group at once, however large.
                reader = _parquet_file(stream, buffer_size=_READ_BUFFER, pre_buffer=False)
                found = reader.iter_batches(part_rows(len(wanted)), groups, names)
            for rows in found:
                yield pa.record_batch([self._column(rows, f) for f in wanted], schema=wanted)

    def _column(self, rows: pa.RecordBatch, field: pa.Field) -> pa.Array:
        if places := rows.schema.get_all_field_indices(field.name):
            column = rows.column(places[0])
        elif field.name in self.constants:
            column = pa.repeat(self.constants[field.name], rows.num_rows)
        else:
            return pa.nulls(rows.num_rows, field.type)
        return cast_to(column, field.type)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.watched(*_FAULTS), pa.OSFile(file.path) if file.path else file.reopen() as stream:
        yield stream


def _arrow_reader(stream: Any, places: list[int] | None = None) -> Any:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=places)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)


def _arrow_batches(stream: Any, schema: pa.Schema, names: list[str]) -> Iterator[pa.RecordBatch]:
    reader = _arrow_reader(stream, [schema.names.index(name) for name in names])
    if isinstance(reader, pa.RecordBatchReader):
        yield from reader
    else:
        yield from map(reader.get_batch, range(reader.num_record_batches))


class ColumnarSource(Scanned):
    """Files whose columns are matched by name, and may differ in order, width and presence."""

    loose_names = True

    def __init__(self, files: Sequence[File], is_parquet: bool) -> None:
        keys = _partition_columns(files)
        self._members = [
            _member(file, is_parquet, {key: values[place] for key, values in keys.items()})
            for place, file in enumerate(files)
        ]
        first = self._members[0].schema.names
        later = dict.fromkeys([*(n for m in self._members[1:] for n in m.schema.names), *keys])
        names = [*first, *(name for name in later if name not in first)]
        self._types = {
            name: _common_type([m.type_of(name) for m in self._members]) for name in names
        }
        schema = pa.schema([(name, self._types[name] or pa.string()) for name in names])
        super().__init__(schema.with_metadata(self._members[0].schema.metadata or {}), self._scan)

    def _wanted(self, places: Sequence[int]) -> pa.Schema:
        return pa.schema([self.schema.field(place) for place in places], self.schema.metadata)

    def _scan(self, places: Sequence[int]) -> Iterator[pa.RecordBatch]:
        wanted = self._wanted(places)
        return (rows for member in self._members for rows in member.batches(wanted))

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        notes = tuple(note for own in columns.values() for note in self._check(own))
        n_rows = sum(sum(member.groups or ()) for member in self._members)
        fields = self.fields(columns)
        as_expected = all(expect.get(name, f.kind) == f.kind for name, f in fields.items())
        if 8 * n_rows * len(columns) <= spool.MEMORY_BYTES or not as_expected:
            return replace(super().read(columns, expect), notes=notes)
        # Parquet is quick to decode, so a large table is read again on each pass.
        wanted = self._wanted(self.places(columns))
        if any(pa.types.is_dictionary(field.type) for field in wanted):
            top = next(self._scan(self.places(columns)), no_rows(wanted))
            fields = with_declared(fields, columns, top)
        cursor = _Cursor(self._members, wanted, columns)
        loaders = [partial(cursor.load, part) for part in range(len(cursor.parts))]
        return Table(fields, Parts(loaders, n_rows, in_memory=False), cursor.close, notes=notes)

    def _check(self, name: str) -> list[str]:
        """Refuse a column whose type differs between files, and report one that some lack."""
        holders = {member.type_of(name): member.file.name for member in self._members}
        if self._types[name] is None:
            types = [f"{dtype} in {file}" for dtype, file in holders.items() if dtype is not None]
            raise DataError(f"Column {name!r} is {' but '.join(types)}. Save it with one type.")
        if lacking := sum(member.type_of(name) is None for member in self._members):
            files = counted(lacking, "file")
            return [f"Column {name!r} is missing from {files}, such as {holders[None]}."]
        return []


def _member(file: File, is_parquet: bool, constants: Mapping[str, pa.Scalar]) -> _Member:
    with _opened(file) as stream:
        if not is_parquet:
            return _Member(file, with_pandas_order(_arrow_reader(stream).schema), None, constants)
        reader = _parquet_file(stream)
        groups = [reader.metadata.row_group(g).num_rows for g in range(reader.num_row_groups)]
        return _Member(file, with_pandas_order(reader.schema_arrow), groups, constants)


def _partition_columns(files: Sequence[File]) -> dict[str, pa.ChunkedArray]:
    """Type the values in folder names, with a row for each file."""
    columns = {}
    for key in dict.fromkeys(key for file in files for key in file.partition):
        values = [file.partition.get(key, "").replace('"', '""') for file in files]
        text = "".join(f'"{value}"\n' for value in values).encode()
        options = csv.ConvertOptions(
            column_types={key: pa.string()} if any(map(_CODE.fullmatch, values)) else {},
            null_values=["", "__HIVE_DEFAULT_PARTITION__"],
            strings_can_be_null=True,
        )
        table = csv.read_csv(pa.py_buffer(text), csv.ReadOptions(column_names=[key]), None, options)
        columns[key] = table.column(0)
    return columns


def _common_type(types: Sequence[pa.DataType | None]) -> pa.DataType | None:
    distinct = {dtype for dtype in types if dtype is not None and dtype != pa.null()}
    if len(distinct) < 2:
        return next(iter(distinct), pa.null())
    plain = [dtype.value_type if pa.types.is_dictionary(dtype) else dtype for dtype in distinct]
    plain = [pa.large_string() if dtype == pa.string_view() else dtype for dtype in plain]
    try:
        schemas = [pa.schema([("column", dtype)]) for dtype in plain]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
    return pa.float64() if pa.types.is_floating(common) else common


@dataclass(frozen=True, eq=False)
class _Part:
    """A run of rows. Reading can start only where a stretch of row groups does."""

    member: _Member
    groups: range
    rows: range
    first_part: int  # of its stretch


class _Cursor:
    """Serves numbered parts of Parquet files, though a row group can only be read in order."""

    def __init__(
        self, members: Sequence[_Member], wanted: pa.Schema, columns: Mapping[str, str]
    ) -> None:
        self.parts = _cut(members, part_rows(len(wanted)))
        self._wanted, self._columns = wanted, columns
        self._lock = threading.Lock()
        self.close()

    def close(self) -> None:
        self._next = 0
        self._stream: Iterator[list[pa.RecordBatch]] | None = None
        self._passed: dict[int, list[pa.RecordBatch]] = {}

    def load(self, number: int) -> Batch:
        part = self.parts[number]
        with part.member.file.watched(), self._lock:
            try:
                pieces = self._passed.pop(number, None) or self._advance_to(number)
            except BaseException:
                self.close()
                raise
        joined = concatenate([arrow_batch(rows, self._columns, 0) for rows in pieces])
        return Batch(joined.columns, part.rows)

    def _advance_to(self, number: int) -> list[pa.RecordBatch]:
        start = self.parts[number].first_part
        # Skip ahead, unless that abandons a stretch whose end another thread is about to want.
        midway = self._next < start and self.parts[self._next].first_part < self._next
        near = self._next >= start or (midway and number - self._next < _LOOK_AHEAD)
        if self._stream is None or number < self._next or not near:
            self._next, self._stream = start, self._read_from(start)
        while True:
            pieces = next(self._stream)
            self._next += 1
            if self._next > number:
                return pieces
            self._passed[self._next - 1] = pieces
            if len(self._passed) > _LOOK_AHEAD:
                del self._passed[next(iter(self._passed))]

    def _read_from(self, start: int) -> Iterator[list[pa.RecordBatch]]:
        for number, part in enumerate(self.parts[start:], start):
            if part.first_part == number:
                batches = part.member.batches(self._wanted, part.groups)
                rows = no_rows(self._wanted)
            pieces, needed = [], len(part.rows)
            while needed:
                rows = rows if rows.num_rows else next(batches, None)
                if rows is None:
                    raise DataError(f"{part.member.file.name} has fewer rows than it claims.")
                pieces.append(rows.slice(0, needed))
                rows, needed = rows.slice(len(pieces[-1])), needed - len(pieces[-1])
            yield pieces


def _cut(members: Sequence[_Member], size: int) -> list[_Part]:
    """Join small row groups and split large ones, into parts of up to `size` rows."""
    parts: list[_Part] = []
    for member in members:
        ends = list(accumulate(member.groups or (), initial=parts[-1].rows.stop if parts else 0))
        first = 0
        for stop in range(1, len(ends)):
            if stop + 1 == len(ends) or ends[stop + 1] - ends[first] > size:
                rows, groups, number = (
                    range(ends[first], ends[stop]),
                    range(first, stop),
                    len(parts),
                )
                starts = range(0, len(rows), size)
                parts += [_Part(member, groups, rows[at : at + size], number) for at in starts]
                first = stop
    return parts
