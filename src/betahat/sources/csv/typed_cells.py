"""A text file's cells, with the columns that are read as numbers, dates or truths converted."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from betahat.base.levels import label_text
from betahat.sources.batch import Column, Labels
from betahat.sources.csv.spellings import Shapes, matches
from betahat.sources.originals import side_by_side
from betahat.sources.table import Table

# Codes such as 007, +14155550100, 12E3 and 1234-, and those with more digits than a float holds.
_CODE = r"^\s*(?:0\d|(?:-?\d{16,}|\+\d{7,}|\d+[eE]\d+|\d+-)\s*$)"
# A number as programs write one, with no more digits than a float holds: not 1.10, +1 or 1,000.
_PLAIN_NUMBER = r"^(?:-?(?:0|[1-9]\d{0,14})(?:\.0|\.\d*[1-9])?|-?[1-9](?:\.\d+)?e[-+]\d+)?$"
_TOO_MANY_DIGITS = r"^[-0.]*[1-9](?:\.?\d){17}"
_WHOLE_NUMBERS = (r"^-?\d+$", r"^-?\d+\.0$")  # 2 and 2.0, which one column must keep apart


def with_converted(
    cells: Iterable[pa.RecordBatch], names: Sequence[str], table: Table, only_numbers: bool
) -> Iterator[pa.RecordBatch]:
    """Put the columns of `table` in place of the cells that they were read from."""
    types = {
        name: _type_of(table, name)
        for name, field in table.fields.items()
        if field.kind == "number" or not only_numbers
    }
    for batch, read in side_by_side(cells, table.local.batches()):
        columns = [
            _as_arrow(read.columns[name], types[name]) if name in types else column
            for name, column in zip(names, batch.columns, strict=True)
        ]
        yield pa.record_batch(columns, names=names)


def _type_of(table: Table, name: str) -> pa.DataType | None:
    """Choose the type for a text file's column. Numbers keep their own."""
    if (kind := table.fields[name].kind) != "date":
        return {"text": pa.string(), "boolean": pa.bool_()}.get(kind)
    has_times = any((np.asarray(b.columns[name]) % 1 > 0).any() for b in table.local.batches())
    return pa.timestamp("us") if has_times else pa.date32()


def _as_arrow(column: Column, dtype: pa.DataType | None) -> pa.Array:
    if isinstance(column, Labels):
        labels = list(map(label_text, column.labels)) if dtype == pa.string() else column.labels
        return pa.array(labels, dtype).take(pa.array(column.codes, mask=column.codes < 0))
    if dtype is None:
        return pl.Series(column, nan_to_null=True).to_arrow()
    microseconds = pa.array(np.rint(column * 86_400e6), from_pandas=True).cast(pa.int64(), False)
    return microseconds.cast(pa.timestamp("us")).cast(dtype)


def convertible(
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
