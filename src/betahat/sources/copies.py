"""Replay every column of a source in bounded memory, beside values computed from its rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from betahat.errors import DataError
from betahat.sources.table import Parts, Source
from betahat.sources.text.reader import TextSource
from betahat.sources.text.spellings import matches

# Codes such as 007, +14155550100, 12E3 and 1234-, and those with more digits than a float holds.
_CODE = r"^\s*(?:0\d|(?:\d{16,}|\+\d{7,}|\d+[eE]\d+|\d+-)\s*$)"


def side_by_side(
    batches: Iterable[pa.RecordBatch], pieces: Iterator[Any]
) -> Iterator[tuple[pa.RecordBatch, Any]]:
    """Pair up two cuts of the same rows. There is at least one piece, and all can be sliced."""
    changed = DataError("The data changed while it was in use. Run again once it is complete.")
    held = next(pieces)
    for batch in batches:
        while len(batch) > len(held):
            if len(held):
                yield batch[: len(held)], held
            batch, held = batch[len(held) :], next(pieces, None)
            if held is None:
                raise changed
        yield batch, held[: len(batch)]
        held = held[len(batch) :]
    if len(held) or any(map(len, pieces)):
        raise changed


def as_series(column: pa.Array | pa.ChunkedArray) -> pl.Series:
    """Convert a column, of a type that Polars has or else of the nearest one."""
    dtype = column.type
    if isinstance(dtype, pa.BaseExtensionType):
        column = column.cast(dtype.storage_type)
    elif pa.types.is_decimal256(dtype):
        column = column.cast(pa.string())
    elif pa.types.is_timestamp(dtype) and (dtype.tz or "").startswith(("+", "-")):
        column = column.cast(pa.timestamp(dtype.unit, "UTC"))
    return pl.Series(column)


def typed_originals(source: Source) -> Iterator[pa.RecordBatch]:
    """Yield a source's `originals` under distinct names, with a text file's numbers as numbers."""
    names: list[str] = []
    for name in source.names:
        while name in names:
            name += "_"
        names.append(name)
    renamed = source.originals()
    if names != list(source.names):
        renamed = (batch.rename_columns(names) for batch in renamed)
    if not isinstance(source, TextSource):
        yield from renamed
        return
    wanted = [name for name in names if source.names.count(name) == 1]
    with_digits: set[str] = set()
    for batch in renamed:
        wanted = [name for name in wanted if not matches(batch[name], _CODE).any()]
        with_digits |= {n for n in set(wanted) - with_digits if matches(batch[n], r"\d").any()}
    with source.read_leniently([name for name in wanted if name in with_digits]) as table:
        assert isinstance(table.store, Parts)
        numeric = {name for name, field in table.fields.items() if field.kind == "number"}
        parts = (load() for load in table.store.loaders)
        for batch, read in side_by_side(source.originals(), parts):
            columns = [
                pl.Series(read.columns[name], nan_to_null=True).to_arrow()
                if name in numeric
                else column
                for name, column in zip(names, batch.columns, strict=True)
            ]
            yield pa.record_batch(columns, names=names)
