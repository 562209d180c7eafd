"""Any library's vector as a column."""

import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError
from betahat.sources.batch import Column, Field, Labels, SparseRows
from betahat.sources.frames.numpy_columns import (
    plain_labels,
    stored_masked,
    stored_numpy,
    stored_objects,
    unsupported,
    with_gaps,
)
from betahat.sources.frames.stored import Stored, ready


def is_a(value: object, library: str, *classes: str) -> bool:
    """Test for a library's classes without importing it."""
    module = sys.modules.get(library)
    return module is not None and any(isinstance(value, getattr(module, c, ())) for c in classes)


def is_lone(value: object) -> bool:
    """Whether something is one value, and not a vector of them."""
    if isinstance(value, np.ndarray):
        return not value.ndim
    return isinstance(value, str | bytes | np.generic) or not isinstance(value, Iterable)


def column_of(values: object, name: str) -> tuple[Column, Field]:
    """Convert a list, a NumPy or Arrow array, or a pandas or Polars series.

    `name` is what a refusal calls it.
    """
    column = stored(values, name)
    return column.whole(), column.field


def stored(values: Any, name: str) -> Stored:
    """Hold a vector or matrix of any library. A lone value is one row."""
    if isinstance(values, np.ndarray):
        return stored_numpy(values if values.ndim else values.reshape(1), name)
    if is_a(values, "scipy.sparse", "sparray", "spmatrix"):
        return _stored_sparse(values, name)
    if is_a(values, "polars", "Series"):
        return _stored_polars(values, name)
    if is_a(values, "pandas", "Series", "Index"):
        held_by_numpy = isinstance(values.dtype, np.dtype)
        return stored(values.to_numpy() if held_by_numpy else values.array, name)
    if is_a(values, "pandas.api.extensions", "ExtensionArray"):
        return _stored_pandas(values, name)
    if is_a(values, "pyarrow", "Array", "ChunkedArray"):
        return _stored_arrow(values, name)
    if is_lone(values):
        return stored_objects([values], name)
    if hasattr(values, "__array__"):
        return stored(np.asarray(values), name)
    if isinstance(values, Mapping | Set) or not hasattr(values, "__len__"):
        raise DataError(f"Give {name!r} as a list or an array, not a {type(values).__name__}.")
    values = list(values)
    if values and isinstance(values[0], list | tuple | np.ndarray):
        try:
            matrix = np.array(values)
        except ValueError:
            raise DataError(f"The rows of {name!r} must be equally long.") from None
        return stored_numpy(matrix, name)
    return stored_objects(values, name)


def _stored_sparse(values: Any, name: str) -> Stored:
    if values.ndim == 1:
        return stored_numpy(values.toarray(), name)
    if values.ndim > 2 or not values.shape[1] or values.dtype.kind not in "fiub":
        raise DataError(f"The sparse matrix {name!r} must have rows and columns of real numbers.")
    single = values.dtype == np.float32
    rows: Any = SparseRows.of(values)
    return ready(rows, Field("number", single=single, width=values.shape[1], sparse=True))


def _stored_arrow(array: Any, name: str) -> Stored:
    from betahat.sources.frames.arrow_columns import stored_arrow

    return stored_arrow(array, name)


def _stored_pandas(array: Any, name: str) -> Stored:
    pandas = sys.modules["pandas"]
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return _stored_arrow(array.__arrow_array__(), name)
    if isinstance(array, pandas.Categorical):
        levels = array.categories
        listed = list(levels.to_numpy()) if levels.dtype == np.float32 else levels.tolist()
        labels = plain_labels([Labels(array.codes, listed)])
        numbered = str not in map(type, labels.labels)
        field = Field("text", tuple(labels.labels), ordered=bool(array.ordered), numbered=numbered)
        return ready(labels, field)
    if isinstance(array, pandas.arrays.PeriodArray):
        array = array.to_timestamp()
    if isinstance(array, pandas.arrays.DatetimeArray) and array.tz is not None:
        array = array.tz_convert(None)
    if is_a(array, "pandas.arrays", "IntegerArray", "FloatingArray", "BooleanArray"):
        return _stored_nullable(array, name)
    return stored_numpy(np.asarray(array), name)


def _stored_nullable(array: Any, name: str) -> Stored:
    """Hold one of pandas' masked arrays. Numbers with gaps are copied only as they are cut."""

    dtype = array.dtype.numpy_dtype

    def values(part: Any) -> Array:
        return np.asarray(part.to_numpy(dtype, na_value=dtype.type(0)))

    def cut(start: int, stop: int) -> Array:
        return with_gaps(values(array[start:stop]), array[start:stop].isna())

    missing = array.isna()
    if dtype.kind == "b" or not missing.any():
        return stored_masked(values(array), missing, name)
    return Stored(stored_numpy(values(array[:0]), name).field, len(array), cut, copies=True)


def _stored_polars(series: Any, name: str) -> Stored:
    polars = sys.modules["polars"]
    dtype = series.dtype
    if dtype.is_integer() and str(dtype).endswith("128"):
        return stored_objects(series.to_list(), name)
    whole = series.n_chunks() == 1 and not series.has_nulls()
    if whole and (dtype.is_float() or dtype.is_integer()):
        return stored_numpy(series.to_numpy(), name)
    if dtype == polars.Object:
        return stored_objects(series.to_list(), name)
    if dtype == polars.Array and dtype.inner.is_numeric():
        return stored_numpy(series.to_numpy(), name)
    if dtype.is_nested():
        raise unsupported(name, dtype)
    import pyarrow as pa

    return _stored_arrow(pa.chunked_array(series), name)
