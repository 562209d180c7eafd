"""Arrow arrays as columns.

Buffers are read directly, because PyArrow's own conversions import pandas.
"""

from bisect import bisect_right
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from betahat.base import tuning
from betahat.base.arrays import Array, Bools, Ints
from betahat.sources.batch import Batch, Column, Field, Labels
from betahat.sources.frames.numpy_columns import (
    TEXT,
    encode_texts,
    in_days,
    plain_labels,
    unsupported,
    with_gaps,
)
from betahat.sources.frames.stored import BOOLEANS, Stored, ready

_NUMBERS = {
    pa.from_numpy_dtype(dtype): np.dtype(dtype)
    for dtype in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
}
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())


def arrow_field(dtype: pa.DataType, name: str) -> Field:
    """Describe a column by its type, or refuse it. Any declared order is in the values."""
    if dtype in _TEXTS:
        return TEXT
    if dtype in _NUMBERS:
        return Field("number", single=dtype in (pa.float32(), pa.float16()))
    if pa.types.is_dictionary(dtype):
        return Field("text", numbered=dtype.value_type in (*_NUMBERS, pa.bool_()))
    if pa.types.is_boolean(dtype):
        return Field("boolean")
    if pa.types.is_date(dtype) or pa.types.is_timestamp(dtype):
        return Field("date")
    if pa.types.is_decimal(dtype) or pa.types.is_duration(dtype) or pa.types.is_null(dtype):
        return Field("number", duration=pa.types.is_duration(dtype))
    if width := matrix_width(dtype):
        return replace(arrow_field(dtype.value_type, name), width=width)
    raise unsupported(name, dtype)


def matrix_width(dtype: pa.DataType) -> int:
    """Count the columns of a matrix, which Arrow holds as lists of one length; 0 for any other."""
    is_matrix = pa.types.is_fixed_size_list(dtype) and dtype.value_type in _NUMBERS
    return int(dtype.list_size) if is_matrix else 0


def index_columns(schema: pa.Schema) -> list[str]:
    """List the columns that were the index of a pandas or Dask frame."""
    named = (schema.pandas_metadata or {}).get("index_columns", ())
    unnamed = ("__index_level_", "__null_dask_index__")
    return [name for name in schema.names if name in named or name.startswith(unnamed)]


def with_pandas_order(schema: pa.Schema) -> pa.Schema:
    """Give the columns that were pandas categoricals a type that says so, and keeps their order."""
    columns = (schema.pandas_metadata or {}).get("columns", ())
    saved = {each.get("field_name") for each in columns if each.get("pandas_type") == "categorical"}
    for index, field in enumerate(schema if saved else ()):
        if field.name in saved and pa.types.is_dictionary(field.type):
            ordered = pa.dictionary(field.type.index_type, field.type.value_type, ordered=True)
            schema = schema.set(index, field.with_type(ordered))
    return with_categories(schema, saved)


def with_categories(schema: pa.Schema, names: Container[str]) -> pa.Schema:
    """Make categoricals again of the columns that Parquet gives back as plain numbers or dates.

    It does not keep the order of such levels.
    """
    for index, field in enumerate(schema if names else ()):
        if field.name in names and pa.types.is_primitive(field.type):
            schema = schema.set(index, field.with_type(pa.dictionary(pa.int32(), field.type)))
    return schema


def unordered_categoricals(schema: pa.Schema) -> set[str]:
    """Name the columns that `with_pandas_order` marks as ordered though pandas did not."""
    columns = (schema.pandas_metadata or {}).get("columns", ())
    return {
        column.get("field_name")
        for column in columns
        if (column.get("metadata") or {}).get("ordered") is False
    }


def checked_cast(column: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Convert a column, which may round a value but raises rather than let one overflow."""
    if column.type == dtype:
        return column
    from pyarrow import compute

    if pa.types.is_dictionary(dtype) and not pa.types.is_dictionary(column.type):
        column = checked_cast(column, dtype.value_type).dictionary_encode()
    options = compute.CastOptions(dtype, allow_time_truncate=True, allow_float_truncate=True)
    return compute.cast(column, options=options)


def arrow_column(array: pa.Array) -> Column:
    """Convert an array of a type that `arrow_field` accepts. Numbers without nulls are views."""
    dtype = array.type
    if dtype in _NUMBERS:
        values = _values(array, _NUMBERS[dtype])
        if not array.null_count:
            return values
        return with_gaps(values, ~_present(array))
    if dtype in _TEXTS:
        return arrow_column(array.dictionary_encode())
    if pa.types.is_dictionary(dtype):
        return _labels(dictionary_codes(array.indices), array.dictionary)
    if pa.types.is_boolean(dtype):
        codes = _bits(array, 1).view(np.int8)
        return Labels(np.where(_present(array), codes, -1) if array.null_count else codes, BOOLEANS)
    if width := matrix_width(dtype):
        cells = array.values.slice(array.offset * width, len(array) * width)
        matrix = np.asarray(arrow_column(cells)).reshape(-1, width)
        return with_gaps(matrix, ~_present(array)[:, None]) if array.null_count else matrix
    if pa.types.is_null(dtype):
        return np.full(len(array), np.nan)
    if pa.types.is_decimal(dtype):
        if not dtype.scale and dtype.precision > 15:  # as databases hold ids
            with suppress(pa.ArrowInvalid):
                return arrow_column(array.cast(pa.string()).cast(pa.int64()))
        # Through text, since the direct cast is not correctly rounded.
        return arrow_column(array.cast(pa.string()).cast(pa.float64()))
    unit = "D" if dtype == pa.date32() else "ms" if dtype == pa.date64() else dtype.unit
    ticks = _values(array, np.dtype(f"i{dtype.byte_width}"))
    days = in_days(ticks.astype(f"m8[{unit}]"))
    return np.where(_present(array), days, np.nan) if array.null_count else days


def arrow_batch(rows: pa.RecordBatch, columns: Mapping[str, str]) -> Batch:
    """Convert `columns`, which maps the name each will go by to its name in `rows`."""
    converted = {name: arrow_column(rows.column(own)) for name, own in columns.items()}
    return Batch(converted, range(rows.num_rows))


def stored_arrow(array: pa.Array | pa.ChunkedArray, name: str) -> Stored:
    """Hold an array: labels are encoded once, and numbers are converted as they are cut."""
    field = arrow_field(array.type, name)
    if field.kind == "text":
        labels = _all_labels(array)
        if pa.types.is_dictionary(array.type) and array.type.ordered:
            field = replace(field, declared=tuple(labels.labels), ordered=True)
        return ready(labels, field)
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    chunks = [chunk for chunk in chunks if len(chunk)] or [pa.nulls(0, array.type)]
    starts = [0, *accumulate(map(len, chunks[:-1]))]

    def cut(start: int, stop: int) -> Column:
        first = bisect_right(starts, start) - 1
        last = max(bisect_right(starts, stop - 1) - 1, first)
        run = chunks[first] if first == last else pa.concat_arrays(chunks[first : last + 1])
        return arrow_column(run.slice(start - starts[first], stop - start))

    copies = array.type not in _NUMBERS or array.null_count > 0
    return Stored(field, len(array), cut, copies, starts[1:])


def _all_labels(array: pa.Array | pa.ChunkedArray) -> Labels:
    if len(array) < tuning.PYTHON_CODED_TEXTS and array.type in _TEXTS:
        return encode_texts(array.to_pylist())
    coded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    if isinstance(coded, pa.Array):
        return _labels(dictionary_codes(coded.indices), coded.dictionary)
    pieces: list[Labels] = []
    for index, chunk in enumerate(coded.chunks):
        if index and chunk.dictionary.equals(coded.chunk(index - 1).dictionary):
            pieces.append(Labels(dictionary_codes(chunk.indices), pieces[-1].labels))
        else:
            pieces.append(Labels(dictionary_codes(chunk.indices), _listed(chunk.dictionary)))
    return plain_labels(pieces)


def _labels(codes: Ints, dictionary: pa.Array) -> Labels:
    return plain_labels([Labels(codes, _listed(dictionary))])


def _listed(dictionary: pa.Array) -> list[Any]:
    is_single = dictionary.type == pa.float32() and not dictionary.null_count
    return list(_values(dictionary, np.dtype("f4"))) if is_single else dictionary.to_pylist()


def text_array(texts: Iterable[str]) -> pa.Array:
    """Make an Arrow array of Python strings."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers).cast(pa.string())


def dictionary_codes(indices: pa.Array) -> Ints:
    """Return the indices of a dictionary array, with -1 for null."""
    codes = _values(indices, _NUMBERS[indices.type])
    if codes.dtype.kind == "u":
        codes = codes.astype(np.int32)
    return np.where(_present(indices), codes, -1) if indices.null_count else codes


def _values(array: pa.Array, dtype: np.dtype[Any]) -> Array:
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _present(array: pa.Array) -> Bools:
    return _bits(array, 0)


def _bits(array: pa.Array, buffer: int) -> Bools:
    if not len(array):
        return np.empty(0, bool)
    skipped, spare = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=skipped)
    return np.unpackbits(packed, count=spare + len(array), bitorder="little")[spare:].view(bool)
