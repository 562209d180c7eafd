"""Any library's vector as a column."""

import sys
from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache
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


def is_a(value: Any, library: str, *classes: str) -> bool:
    """Test for a library's classes without importing it."""
    return _derives_from(value.__class__, library, *classes)


@lru_cache(maxsize=1_024)
def _derives_from(cls: type, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and any(issubclass(cls, getattr(module, c, ())) for c in classes)


def is_scalar(value: Any) -> bool:
    """Whether something is one value, and not a vector of them."""
    return not value.ndim if isinstance(value, np.ndarray) else is_scalar_type(value.__class__)


@lru_cache(maxsize=256)
def is_scalar_type(cls: type) -> bool:
    """Whether everything of a class is one value."""
    return issubclass(cls, str | bytes | np.generic) or not issubclass(cls, Iterable)


def column_of(values: object, name: str) -> tuple[Column, Field]:
    """Convert a list, a NumPy or Arrow array, or a pandas or Polars series.

    `name` is what a refusal calls it.
    """
    column = stored(values, name)
    return column.whole(), column.field


def stored(values: Any, name: str) -> Stored:
    """Hold a vector or matrix of any library. A scalar is one row."""
    return _converter(values.__class__)(values, name)


@lru_cache(maxsize=256)
def _converter(cls: Any) -> Callable[[Any, str], Stored]:
    """Choose how a class of vector is held. On a few rows, choosing takes longer than doing it."""
    if issubclass(cls, np.ndarray):
        return stored_numpy
    if _derives_from(cls, "scipy.sparse", "sparray", "spmatrix"):
        return _stored_sparse
    if _derives_from(cls, "polars", "Series"):
        return _stored_polars
    if _derives_from(cls, "pandas", "Series", "Index"):
        return _stored_series
    if _derives_from(cls, "pandas.api.extensions", "ExtensionArray"):
        return _stored_pandas
    if _derives_from(cls, "pyarrow", "Array", "ChunkedArray"):
        from betahat.sources.frames.arrow_columns import stored_arrow

        return stored_arrow
    if is_scalar_type(cls):
        return lambda value, name: stored_objects([value], name)
    return _stored_list if cls is list else _stored_sequence


def _stored_sequence(values: Any, name: str) -> Stored:
    if hasattr(values, "__array__"):
        return stored(np.asarray(values), name)
    if isinstance(values, Mapping | Set) or not hasattr(values, "__len__"):
        raise DataError(f"Give {name!r} as a list or an array, not a {type(values).__name__}.")
    return _stored_list(list(values), name)


def _stored_list(values: list[Any], name: str) -> Stored:
    if values and isinstance(values[0], (list, tuple, np.ndarray)):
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


def _stored_series(series: Any, name: str) -> Stored:
    return stored(series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array, name)


def _stored_pandas(array: Any, name: str) -> Stored:
    pandas = sys.modules["pandas"]
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return stored(array.__arrow_array__(), name)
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
    polars, dtype = sys.modules["polars"], series.dtype
    if isinstance(dtype, (polars.Int128, polars.UInt128, polars.Object)):
        return stored_objects(series.to_list(), name)
    if dtype.is_float() or dtype.is_integer():
        if series.n_chunks() == 1 and not series.has_nulls():
            return stored_numpy(series.to_numpy(), name)
    elif isinstance(dtype, polars.Array) and dtype.inner.is_numeric():
        return stored_numpy(series.to_numpy(), name)
    elif dtype.is_nested():
        raise unsupported(name, dtype)
    import pyarrow as pa

    return stored(pa.chunked_array(series), name)
