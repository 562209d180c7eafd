"""Typed rows that arrive in Arrow batches: Polars lazy frames and one-shot streams."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from betahat.base import tuning
from betahat.base.errors import DataError
from betahat.base.progress import track
from betahat.sources.batch import Field, Kind, is_missing
from betahat.sources.files.spool import Spool, TempFile, closing_on_error
from betahat.sources.frames.arrow_columns import (
    arrow_batch,
    arrow_field,
    index_columns,
    matrix_width,
    stored_arrow,
    unordered_categoricals,
)
from betahat.sources.frames.stored import missing_column
from betahat.sources.periods import as_dates, dated_type, frequency
from betahat.sources.table import Source, Table, table_of


@dataclass(eq=False, repr=False)
class ArrowSource(Source):
    """A source of Arrow batches, which `scan` yields from the first row on each call."""

    origin = "an Arrow stream"

    schema: pa.Schema
    scan: Callable[[Sequence[int]], Iterable[pa.RecordBatch]]  # takes the columns' indices

    def __post_init__(self) -> None:
        self.names = self.schema.names
        self.hidden = index_columns(self.schema)

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        fields = self.fields(columns)
        empty = {name for name, kind in expect.items() if name in fields}
        empty = {name for name in empty if fields[name].kind != expect[name]}
        spool = Spool()
        with closing_on_error(spool.close):
            for rows in track(self.scan(self.indices(columns)), None, "Reading"):
                for part in _slices(dated(rows)):
                    if not spool.n_rows:
                        fields = with_declared(fields, columns, part)
                    run = arrow_batch(part, columns).columns
                    empty = {name for name in empty if is_missing(run[name]).all()}
                    spool.add(run, part.num_rows)
        # A column that is all missing has no kind of its own.
        fields |= {name: Field(expect[name]) for name in empty}

        def finish(run: Mapping[str, Any]) -> Mapping[str, Any]:
            return {**run, **{name: missing_column(expect[name], len(run[name])) for name in empty}}

        if not spool.n_rows:
            used = pa.schema(map(self.schema.field, self.indices(columns)))
            batch = arrow_batch(dated(no_rows(used)), columns)
            return table_of(replace(batch, columns=finish(batch.columns)), fields)
        return Table(fields, spool.parts(finish), spool.close)

    def originals(self) -> Iterator[pa.RecordBatch]:
        rows = None
        for rows in self.scan(range(len(self.names))):
            step = part_rows(rows.num_columns, rows.nbytes // max(rows.num_rows, 1))
            yield from (rows.slice(start, step) for start in range(0, rows.num_rows or 1, step))
        if rows is None:
            yield no_rows(self.schema)

    def fields(self, columns: Mapping[str, str]) -> dict[str, Field]:
        """Describe columns by their types."""
        return {
            name: arrow_field(dated_type(self.schema.field(own)), name)
            for name, own in columns.items()
        }

    def indices(self, columns: Mapping[str, str]) -> list[int]:
        """Find the columns to scan. One is needed even to count rows."""
        return sorted({self.names.index(own) for own in columns.values()}) or [0]


class _Query(ArrowSource):
    """A lazy frame. Computed twice, it may give other rows or another order."""

    origin = "a Polars lazy frame"
    _copy: ArrowSource | None = None

    def in_fixed_order(self) -> Source:
        self._copy = self._copy or _copied(self.schema, self.originals())
        fixed = self._copy or self
        fixed.origin = self.origin
        return fixed


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    """Make an empty batch."""
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def with_declared(
    fields: Mapping[str, Field], columns: Mapping[str, str], rows: pa.RecordBatch
) -> dict[str, Field]:
    """Add the order of levels that the dictionaries in `rows` declare."""
    unordered, declared = unordered_categoricals(rows.schema), dict(fields)
    for name in (name for name in fields if fields[name].kind == "text"):
        field = stored_arrow(rows.column(columns[name]).slice(0, 0), name).field
        declared[name] = replace(field, ordered=False) if columns[name] in unordered else field
    return declared


def dated(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Turn any columns of periods into dates."""
    for index, field in enumerate(rows.schema):
        if frequency(field):
            rows = rows.set_column(index, field.name, as_dates(rows.column(index), field))
    return rows


def part_rows(n_columns: int, row_bytes: int = 0) -> int:
    """Return how many rows make a part: of numbers, or of `row_bytes` each if that is more."""
    return max(tuning.SPOOL_PART_BYTES // max(8 * max(n_columns, 4), row_bytes), 1)


def _n_columns(types: Iterable[pa.DataType]) -> int:
    return sum(matrix_width(dtype) or 1 for dtype in types)


def _slices(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    step = part_rows(_n_columns(rows.schema.types))
    return (rows.slice(start, step) for start in range(0, rows.num_rows, step))


def lazy_source(frame: Any) -> ArrowSource:
    """Stream a Polars lazy frame, computing only the columns asked for."""
    import polars as pl

    def refusal(error: Exception) -> DataError:
        return DataError(f"The lazy frame cannot be computed: {str(error).splitlines()[0]}")

    def scan(indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        try:
            chosen = frame.select(pl.nth(list(indices)))
            size = part_rows(_n_columns(schema.field(index).type for index in indices))
            for rows in chosen.collect_batches(chunk_size=size):
                yield from rows.to_arrow().to_batches()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise refusal(error) from None

    def for_arrow(dtype: Any) -> Any:
        """Replace 128-bit integers, which Arrow lacks, at any depth."""
        if isinstance(dtype, pl.Struct):
            return pl.Struct({field.name: for_arrow(field.dtype) for field in dtype.fields})
        if isinstance(dtype, pl.List):
            return pl.List(for_arrow(dtype.inner))
        if isinstance(dtype, pl.Array):
            return pl.Array(for_arrow(dtype.inner), dtype.size)
        return pl.Float64 if dtype in (pl.Int128, pl.UInt128) else dtype

    try:
        own = frame.collect_schema()
        frame = frame.cast({n: for_arrow(t) for n, t in own.items() if for_arrow(t) != t})
        schema = pl.DataFrame(schema=frame.collect_schema()).to_arrow().schema
        return _Query(schema, scan)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise refusal(error) from None


def stream_source(stream: Any) -> ArrowSource:
    """Copy a stream to a temporary file, since a second reading of it may give no rows."""
    try:
        reader = pa.RecordBatchReader.from_stream(stream)
        copy = _copied(reader.schema, reader)
    except (pa.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(
            f"The {type(stream).__name__} cannot be read as a table: {reason}"
        ) from None
    if copy is None:
        raise DataError(
            "The stream has no rows. If it was read before, wrap it once with "
            "data = bh.source(stream), which can be used many times."
        )
    return copy


def _copied(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> ArrowSource | None:
    """Keep batches in a temporary file. None if they have no rows."""
    temp, spans = TempFile(), []
    with closing_on_error(temp.close):
        for rows in track(batches, None, "Reading"):
            spans += [temp.append(_packed(part)) for part in _slices(rows)]

    def scan(indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        for span in spans:
            for rows in pa.ipc.open_stream(pa.py_buffer(temp.read(*span))):
                # Copied, so that columns kept in memory do not hold on to the others.
                yield pa.concat_batches([rows.select(list(indices))])

    return ArrowSource(schema, scan) if spans else None


def _packed(rows: pa.RecordBatch) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return memoryview(sink.getvalue())
