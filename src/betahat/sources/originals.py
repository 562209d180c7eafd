"""Copy all of a source's columns in bounded memory, to be written out beside predictions."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa

from betahat.base.errors import DataError
from betahat.sources.batch import Field
from betahat.sources.csv.reader import TextSource
from betahat.sources.csv.spellings import Shapes, matches
from betahat.sources.frames.periods import as_text
from betahat.sources.subset import Subset
from betahat.sources.table import Source

# Codes such as 007, +14155550100, 12E3 and 1234-, and those with more digits than a float holds.
_CODE = r"^\s*(?:0\d|(?:-?\d{16,}|\+\d{7,}|\d+[eE]\d+|\d+-)\s*$)"
# A number as programs write one, with no more digits than a float holds: not 1.10, +1 or 1,000.
_PLAIN_NUMBER = r"^(?:-?(?:0|[1-9]\d{0,14})(?:\.0|\.\d*[1-9])?|-?[1-9](?:\.\d+)?e[-+]\d+)?$"
_TOO_MANY_DIGITS = r"^[-0.]*[1-9](?:\.?\d){17}"
_WHOLE_NUMBERS = (r"^-?\d+$", r"^-?\d+\.0$")  # 2 and 2.0, which one column must keep apart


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


def typed_originals(source: Source, used: Mapping[str, Field]) -> Iterator[pa.RecordBatch]:
    """Yield a source's `originals` under distinct names, with a text file's numbers as numbers.

    A column is converted if the model `used` it as numbers, or if converting it loses nothing.
    """
    if isinstance(source, Subset):
        yield from source.filter_batches(typed_originals(source.whole.in_fixed_order(), used))
        return
    names: list[str] = []
    for name in source.names:
        while name in names:
            name += "_"
        names.append(name)
    renamed = source.originals()
    if names != list(source.names):
        renamed = (_renamed(batch, names) for batch in renamed)
    if not isinstance(source, TextSource):
        yield from renamed
        return
    distinct = [name for name in names if source.names.count(name) == 1]
    numbers = {own for n, field in used.items() if field.kind == "number" for own in source.find(n)}
    with source.read_leniently(_convertible(renamed, distinct, numbers)) as table:
        numeric = {name for name, field in table.fields.items() if field.kind == "number"}
        for batch, read in side_by_side(source.originals(), table.local.batches()):
            columns = [
                pl.Series(read.columns[name], nan_to_null=True).to_arrow()
                if name in numeric
                else column
                for name, column in zip(names, batch.columns, strict=True)
            ]
            yield pa.record_batch(columns, names=names)


def _renamed(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    fields = [field.with_name(name) for field, name in zip(batch.schema, names, strict=True)]
    return pa.record_batch(batch.columns, schema=pa.schema(fields, batch.schema.metadata))


def _convertible(
    batches: Iterable[pa.RecordBatch], names: list[str], numbers: Collection[str]
) -> list[str]:
    """Choose the columns of text that may be read as numbers."""

    def allows(shapes: pa.Array, name: str) -> bool:
        if name in numbers:
            return not matches(shapes, _CODE).any()
        return bool((matches(shapes, _PLAIN_NUMBER) & ~matches(shapes, _TOO_MANY_DIGITS)).all())

    absent = {name: {r"\d", *_WHOLE_NUMBERS} for name in names}
    for batch in batches:
        shapes = {name: Shapes.of(batch[name].drop_null()).distinct for name in names}
        names = [name for name in names if allows(shapes[name], name)]
        for name in names:
            absent[name] = {
                regex for regex in absent[name] if not matches(shapes[name], regex).any()
            }
    # A column needs a digit somewhere, and an unused one must not have both 2 and 2.0.
    return [
        name for name in names if r"\d" not in absent[name] and (name in numbers or absent[name])
    ]
