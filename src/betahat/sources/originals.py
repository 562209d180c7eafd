"""Batches of all of a source's columns, to be looked at or written out beside predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa

from betahat.base.errors import DataError
from betahat.base.levels import order_labels
from betahat.sources.batch import Field
from betahat.sources.periods import as_text


def side_by_side(
    batches: Iterable[pa.RecordBatch], pieces: Iterator[Any]
) -> Iterator[tuple[pa.RecordBatch, Any]]:
    """Zip two sequences of the same rows that are cut at different points.

    `pieces` has at least one item, and each can be sliced.
    """
    changed = DataError("The data changed while it was in use. Run again once it is complete.")
    piece = next(pieces)
    for batch in batches:
        while len(batch) > len(piece):
            if len(piece):
                yield batch[: len(piece)], piece
            batch, piece = batch[len(piece) :], next(pieces, None)
            if piece is None:
                raise changed
        yield batch, piece[: len(batch)]
        piece = piece[len(batch) :]
    if len(piece) or any(map(len, pieces)):
        raise changed


def as_series(column: pa.Array | pa.ChunkedArray, field: pa.Field) -> pl.Series:
    """Convert a column to its type in Polars, or the nearest one, or else to Python objects."""
    column = as_text(column, field)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    dtype = column.type
    if pa.types.is_run_end_encoded(dtype):
        from pyarrow import compute

        return as_series(compute.run_end_decode(column), field.with_type(dtype.value_type))
    if pa.types.is_decimal256(dtype):
        column = column.cast(pa.string())
    elif pa.types.is_timestamp(dtype) and dtype.tz and not _is_zone_name(dtype):
        column = column.cast(pa.timestamp(dtype.unit, "UTC"))  # the same instants
    if not _has_decimal256(column.type):  # on which Polars panics
        with suppress(pl.exceptions.PolarsError):
            return pl.Series(column)
    try:
        return pl.Series(column.to_pylist(), dtype=pl.Object)
    except pa.ArrowException:
        raise DataError(
            f"Column {field.name!r} holds {field.type}, which cannot be copied. Correct any time "
            "zone in it, or leave the column out."
        ) from None


def _is_zone_name(dtype: pa.TimestampType) -> bool:
    """Whether a timestamp's zone is a name that Polars knows, and not an offset or a mistake."""
    try:
        pl.Series(pa.nulls(0, dtype))
    except pl.exceptions.PolarsError:
        return False
    return not dtype.tz.startswith(("+", "-"))


def _has_decimal256(dtype: pa.DataType) -> bool:
    inner = (dtype.field(index).type for index in range(dtype.num_fields))
    return pa.types.is_decimal256(dtype) or any(map(_has_decimal256, inner))


def polars_frame(batches: Iterable[pa.RecordBatch], n_rows: int | None = None) -> pl.DataFrame:
    """Join one or more batches, or read only as many as hold the first `n_rows`."""
    taken, n_read = [], 0
    for batch in batches:
        taken.append(batch)
        n_read += len(batch)
        if n_rows is not None and n_read >= n_rows:
            break
    table = pa.Table.from_batches(taken).slice(0, n_rows)
    return pl.DataFrame({field.name: as_series(table[field.name], field) for field in table.schema})


def with_level_order(frame: pl.DataFrame, fields: Mapping[str, Field]) -> pl.DataFrame:
    """Make an enum of each column that declares an order of levels, and so a baseline."""
    for name, field in fields.items():
        if declared := list(map(str, field.declared)):
            labels = frame[name].cast(pl.String)
            levels = order_labels({*declared, *labels.drop_nulls().unique()}, declared)
            frame = frame.with_columns(labels.cast(pl.Enum(list(map(str, levels)))))
    return frame


def distinct_names(names: Iterable[str]) -> list[str]:
    """Add underscores to a name that has come before."""
    distinct: dict[str, None] = {}
    for name in names:
        while name in distinct:
            name += "_"
        distinct[name] = None
    return list(distinct)


def renamed(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    """Give a batch's columns other names, keeping their metadata."""
    fields = [field.with_name(name) for field, name in zip(batch.schema, names, strict=True)]
    return pa.record_batch(batch.columns, schema=pa.schema(fields, batch.schema.metadata))
