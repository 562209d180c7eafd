"""Adding columns of results to the caller's kind of table."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError, counted, listing
from betahat.sources.batch import Field
from betahat.sources.dispatch import as_source
from betahat.sources.frames.columns import is_a
from betahat.sources.frames.in_memory import pandas_names


def with_columns(
    data: Any, added: Mapping[str, Array], used: Mapping[str, Field] | None = None
) -> Any:
    """Return a new table of the same kind with `added`, whose names must be new, at the right.

    Files, examples, streams and sources give a Polars frame. In arrays of objects, None is missing.
    `used` describes a model's columns, whose numbers in a text file may be spelled in any way.
    """
    if is_a(data, "pandas", "DataFrame"):
        _require_rows(len(data), added)
        return _extended_pandas(data, added)
    if isinstance(data, Mapping):
        return {**data, **added}
    if is_a(data, "pyarrow", "Table", "RecordBatch"):
        import pyarrow as pa

        _require_rows(data.num_rows, added)
        for name, values in added.items():
            data = data.append_column(name, pa.array(values, from_pandas=True))
        return data

    import polars as pl

    from betahat.sources.originals import polars_frame

    frame = data
    if not isinstance(data, pl.DataFrame):
        frame = polars_frame(as_source(data).typed_originals(used or {}))
    _require_rows(frame.height, added)
    columns = [
        pl.Series(name, values.tolist() if values.dtype == object else values, nan_to_null=True)
        for name, values in added.items()
    ]
    return frame.hstack(columns) if frame.width else pl.DataFrame(columns)


def _extended_pandas(frame: Any, added: Mapping[str, Array]) -> Any:
    """Join the columns as blocks, since adding each takes longer than scoring a few rows."""
    import pandas as pd

    parts, header = [frame], frame.columns
    for _, run in groupby(added, lambda name: added[name].dtype):
        block = np.array([added[name] for name in run]).T
        parts.append(pd.DataFrame(block, frame.index, copy=False))
    joined, levels = pd.concat(parts, axis=1, ignore_index=True), tuple(header.names)
    if isinstance(header.dtype, pd.StringDtype):
        joined.columns = _header((*pandas_names(frame), *added), levels, header.dtype).view()
    else:
        joined.columns = header.append(_header(tuple(added), levels))
    return joined.__finalize__(frame)  # which keeps its attrs and flags


@lru_cache(maxsize=64)
def _header(names: tuple[str, ...], levels: tuple[Hashable, ...], dtype: Any = None) -> Any:
    """Make the index of some columns, for a frame whose columns have these levels."""
    import pandas as pd

    if n_below := len(levels) - 1:
        return pd.MultiIndex.from_tuples([(name, *[""] * n_below) for name in names], names=levels)
    return pd.Index(names, dtype, name=levels[0])


def _require_rows(n_rows: int, added: Mapping[str, Array]) -> None:
    if any(len(values) != n_rows for values in added.values()):
        raise DataError(
            f"The data now has {counted(n_rows, 'row')}, not as many as when {listing(added)} "
            "were computed. Run again on data that does not change."
        )
