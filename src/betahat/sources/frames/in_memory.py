"""Tables in memory: pandas, Polars and Arrow frames, dicts of arrays and lists of records."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.errors import DataError
from betahat.sources.batch import Kind
from betahat.sources.frames.columns import is_a, is_scalar, is_scalar_type, stored
from betahat.sources.frames.stored import as_expected, stored_table
from betahat.sources.table import Source, Table

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(eq=False, repr=False)
class Frame(Source):
    """Columns in memory, each fetched by its index only when it is asked for."""

    names: Sequence[str]
    fetch: Callable[[int], Any]
    n_rows: int | None = None  # a dict does not know
    hidden: Sequence[str] = ()
    unordered: Collection[str] = ()  # columns whose type ranks levels only to keep their order

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        held = {
            name: as_expected(stored(self.fetch(self.name_indices[own][0]), name), expect.get(name))
            for name, own in columns.items()
        }
        for name, own in columns.items():
            if own in self.unordered:
                held[name] = held[name]._replace(field=replace(held[name].field, ordered=False))
        n_rows = self.n_rows
        if n_rows is None and held:
            n_rows = next(iter(held.values())).length
        elif n_rows is None:
            n_rows = stored(self.fetch(0), self.names[0]).length if self.names else 0
        return stored_table(held, n_rows)

    def originals(self) -> "Iterator[pa.RecordBatch]":
        import pyarrow as pa

        columns = [_as_arrow(self.fetch(index), name) for index, name in enumerate(self.names)]
        try:
            table = pa.table(columns, names=list(self.names))
        except pa.ArrowException as error:
            raise DataError(f"The columns do not form an Arrow table: {error}") from None
        empty = [column.combine_chunks() for column in table.slice(0, 0).columns]
        yield from table.to_batches(1 << 16) or [pa.record_batch(empty, schema=table.schema)]


def _as_arrow(values: Any, name: str) -> Any:
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_a(values, "polars", "Series"):
        return values.to_arrow()
    remedy = "Convert it or leave it out, or use predict, which copies no columns."
    if is_a(values, "scipy.sparse", "sparray", "spmatrix"):
        raise DataError(f"The sparse matrix {name!r} cannot be copied to a frame. {remedy}")
    try:
        if getattr(values, "ndim", 0) > 1 or is_a(values, "polars", "DataFrame"):
            values = list(np.asarray(values))
        elif is_a(getattr(values, "dtype", None), "pandas", "SparseDtype"):
            values = np.asarray(values)
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Column {name!r} cannot be copied to a frame, whose columns each have one plain type "
            f"({error}). {remedy}"
        ) from None


def require_one_index(columns: Mapping[Any, Any]) -> None:
    """Refuse pandas series and frames that pandas would pair by label, and not by position."""
    indexes = [(k, x.index) for k, x in columns.items() if is_a(x, "pandas", "Series", "DataFrame")]
    for (name, index), (other, its_index) in pairwise(indexes):
        if len(index) == len(its_index) and not index.equals(its_index):
            raise DataError(
                f"{name!r} and {other!r} have different indexes. Put them in one DataFrame to "
                "pair rows by label, or pass each one's .to_numpy() to pair them by position."
            )


def _dict_source(columns: Mapping[Any, Any]) -> Frame:
    """Wrap a dict of columns, in which a scalar stands for that value in every row."""
    names, values = list(map(str, columns)), list(columns.values())
    if all(map(is_scalar_type, set(map(type, values)))):
        return Frame(names, values.__getitem__)
    vectors = {name: x for name, x in columns.items() if not is_scalar(x)}
    require_one_index(vectors)

    def fetch(index: int) -> Any:
        if not is_scalar(value := values[index]):
            return value
        n_rows = next((len(x) for x in vectors.values() if isinstance(x, Sized)), 1)
        return np.repeat(value, n_rows) if isinstance(value, np.ndarray) else [value] * n_rows

    return Frame(names, fetch)


def _records_source(records: Sequence[Any]) -> Frame:
    """Wrap a list of dicts, one for each row. A key that a row lacks is a missing value."""
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise DataError(
                f"Row {number} of the list is a {type(record).__name__}. Give a dict for every row."
            )
    keys = list(dict.fromkeys(chain.from_iterable(records)))

    def fetch(index: int) -> list[Any]:
        return [record.get(keys[index]) for record in records]

    return Frame(list(map(str, keys)), fetch, len(records))


def pandas_names(frame: Any) -> list[Any]:
    """List a pandas frame's columns. Arrow lists its own strings several times sooner."""
    names = frame.columns.values
    is_arrow = type(names).__name__ == "ArrowStringArray"
    if is_arrow and not (held := names.__arrow_array__()).null_count:
        return list(held.to_pylist())
    return list(frame.columns.tolist())


def frame_source(data: Any) -> Frame | None:
    """Wrap a table in memory, or return None for anything else."""
    if isinstance(data, Mapping):
        return _dict_source(data)
    if is_a(data, "pandas", "DataFrame"):
        # The public ways to a column build a Series, which on a few rows is a fifth of the work.
        fetch = getattr(data, "_get_column_array", lambda index: data.iloc[:, index])
        return Frame(list(map(str, pandas_names(data))), fetch, len(data))
    if is_a(data, "polars", "DataFrame"):
        return Frame(data.columns, data.to_series, data.height)
    if is_a(data, "pyarrow", "Table", "RecordBatch"):
        from betahat.sources.frames.arrow_columns import (
            checked_cast,
            index_columns,
            unordered_categoricals,
            with_pandas_order,
        )
        from betahat.sources.periods import as_dates

        schema = with_pandas_order(data.schema)

        def column(index: int) -> Any:
            field = schema.field(index)
            return as_dates(checked_cast(data.column(index), field.type), field)

        ranked = {f.name for f in data.schema if getattr(f.type, "ordered", False)}
        unordered = unordered_categoricals(schema) - ranked
        return Frame(schema.names, column, data.num_rows, index_columns(schema), unordered)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return _records_source(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return frame_source({name: data[name] for name in data.dtype.names})
    return None
