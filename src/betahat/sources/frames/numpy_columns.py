"""NumPy arrays and lists of Python values as columns."""

import datetime as dt
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError
from betahat.base.levels import Label
from betahat.sources.batch import Field, Labels, has_long_integers, join_columns
from betahat.sources.frames.stored import BOOLEANS, Stored, ready

_NUMBER, _SINGLE, _DATE = Field("number"), Field("number", single=True), Field("date")
TEXT, _BOOLEAN = Field("text"), Field("boolean")
_DURATION = Field("number", duration=True)
_DAY = dt.timedelta(days=1)

# What a Python value may be. A bool is an Integral and so is a timedelta64, so the order matters.
_SORTS: dict[str, type | tuple[type, ...]] = {
    "text": str,
    "booleans": (bool, np.bool_),
    "durations": (dt.timedelta, np.timedelta64),
    "numbers": (Real, Decimal),
    "dates": (dt.date, np.datetime64),
}


def unsupported(name: str, dtype: object) -> DataError:
    """Make the refusal of a column's type."""
    return DataError(
        f"Column {name!r} holds values of type {dtype}, which a model cannot use. "
        "Convert it to numbers, text, booleans or dates, or leave it out."
    )


def stored_numpy(values: Array, name: str) -> Stored:
    """Hold an array of one dimension, or of numbers in two."""
    if not values.ndim:
        values = values.reshape(1)
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        return stored_masked(values.data, np.ma.getmaskarray(values), name)
    if values.ndim > 1:
        return _stored_matrix(np.asarray(values), name)
    kind = values.dtype.kind
    if kind in "fiu":
        field = _SINGLE if kind == "f" and values.itemsize < 8 else _NUMBER
        is_usual = values.dtype.isnative and values.itemsize <= 8
        if is_usual and values.strides[0] <= tuning.FRAME_LONGEST_STRIDE:
            return ready(values, field)
        dtype = values.dtype if is_usual else np.dtype(float)
        return Stored(field, len(values), lambda a, b: values[a:b].astype(dtype), copies=True)
    if kind == "b":
        return ready(Labels(values.view(np.int8), BOOLEANS), _BOOLEAN)
    if kind in "mM":
        field = _DATE if kind == "M" else _DURATION
        return Stored(field, len(values), lambda a, b: in_days(values[a:b]), copies=True)
    if kind in "OUT":
        return stored_objects(values.tolist(), name)
    raise unsupported(name, values.dtype)


def stored_masked(values: Array, missing: Array, name: str) -> Stored:
    """Hold an array whose missing values are marked in another."""
    if values.dtype == object and values.ndim == 1:
        return stored_numpy(np.where(missing, np.array(None), values), name)
    plain = stored_numpy(values, name)
    if not missing.any():
        return plain
    if plain.field.kind in ("text", "boolean"):
        labels = plain.whole()
        assert isinstance(labels, Labels)
        return ready(Labels(np.where(missing, -1, labels.codes), labels.labels), plain.field)

    def cut(start: int, stop: int) -> Array:
        return with_gaps(np.asarray(plain.cut(start, stop)), missing[start:stop])

    return Stored(plain.field, plain.length, cut, copies=True)


def integer_array(values: Sequence[int]) -> Array | None:
    """Hold integers in 64 bits, if they fit. NumPy would make floats of 1 beside 2**63."""
    for dtype in (np.int64, np.uint64):
        with suppress(OverflowError):
            return np.array(values, dtype)
    return None


def with_gaps(values: Array, missing: Array) -> Array:
    """Put NaN where numbers are missing, keeping every digit of long integers such as ids."""
    filled = np.where(missing, np.nan, values)
    if values.dtype.kind in "iu" and values.itemsize == 8 and has_long_integers(filled):
        return np.where(missing, np.nan, values.astype(np.longdouble))
    return filled


def _stored_matrix(values: Array, name: str) -> Stored:
    if values.ndim > 2 or not values.shape[1]:
        raise DataError(f"Column {name!r} has shape {values.shape}. Give a vector or a matrix.")
    if values.dtype == object:
        cells = stored_objects(values.ravel().tolist(), name)
        if cells.field.kind == "number":
            values = np.asarray(cells.whole()).reshape(values.shape)
    if values.dtype.kind not in "fiub":
        raise DataError(f"The matrix {name!r} must hold numbers. Give other columns one by one.")
    single = values.dtype.kind == "f" and values.itemsize < 8
    field = Field("number", single=single, width=values.shape[1])
    return ready(values.view(np.int8) if values.dtype == bool else values, field)


def in_days(times: Array) -> Floats:
    """Measure durations, or dates since 1970, in days. The unit they came in leaves no trace."""
    if np.datetime_data(times.dtype)[0] in ("Y", "M", "generic"):
        times = times.astype(f"{times.dtype.kind}8[s]")
    if times.dtype.kind == "M":
        times = times - np.datetime64(0, "D")
    day = np.timedelta64(1, "D")
    with np.errstate(invalid="ignore"):
        whole, rest = np.divmod(times, day)
    days: Floats = whole + rest / day
    return days


def stored_objects(values: Sequence[Any], name: str) -> Stored:
    """Hold Python values, which must be all of one sort or missing."""
    types = set(map(type, values))
    if types == {float}:
        return ready(np.array(values), _NUMBER)
    if types == {int} and (whole := integer_array(values)) is not None:
        return ready(whole, _NUMBER)
    if {_sort(kind) for kind in types if not _marks_missing(kind)} == {"text"}:
        return ready(encode_texts(values), TEXT)
    values = [None if _is_missing(value) else value for value in values]
    types = set(map(type, values))
    examples = {_sort(kind): kind for kind in types if kind is not type(None)}
    if None in examples:
        raise unsupported(name, examples[None].__name__)
    if len(examples) > 1 and examples.keys() != {"numbers", "booleans"}:
        raise _mixture(values, name)
    if "text" in examples:
        return ready(encode_texts(values), TEXT)
    if examples.keys() == {"booleans"}:
        codes = np.array([-1 if value is None else value for value in values], np.int8)
        return ready(Labels(codes, BOOLEANS), _BOOLEAN)
    if examples.keys() & {"dates", "durations"}:
        days = np.array([_days(value) for value in values], float)
        return ready(days, _DATE if "dates" in examples else _DURATION)
    if examples and all(issubclass(kind, Integral) for kind in types - {type(None)}):
        whole = integer_array([int(value or 0) for value in values])
        if whole is not None:
            if type(None) in types:
                whole = with_gaps(whole, np.array([value is None for value in values]))
            return ready(whole, _NUMBER)
    try:
        return ready(np.array(values, float), _SINGLE if np.float32 in types else _NUMBER)
    except OverflowError:
        raise DataError(f"Column {name!r} holds a number too large to use. Rescale it.") from None


@lru_cache(maxsize=256)
def _sort(kind: type) -> str | None:
    return next((sort for sort, types in _SORTS.items() if issubclass(kind, types)), None)


def _marks_missing(kind: type) -> bool:
    return kind.__name__ in ("NoneType", "NAType", "NaTType", "MaskedConstant")


def _is_missing(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return _marks_missing(type(value))


def _mixture(values: Sequence[Any], name: str) -> DataError:
    firsts: dict[str | None, str] = {}
    for row, value in enumerate(values, 1):
        if value is not None:
            firsts.setdefault(_sort(value.__class__), f"{value!r} in row {row}")
            if len(firsts) == 2:
                break
    mixed = " with ".join(f"{sort} ({example})" for sort, example in firsts.items())
    return DataError(f"Column {name!r} mixes {mixed}. Correct it, or convert it to one type.")


def _days(value: Any) -> float:
    if value is None:
        return np.nan
    if isinstance(value, np.generic):
        return float(in_days(np.array([value]))[0])
    if isinstance(value, dt.datetime):
        value = value - dt.datetime(1970, 1, 1, tzinfo=dt.UTC if value.tzinfo else None)
    elif isinstance(value, dt.date):
        value = value - dt.date(1970, 1, 1)
    return float(value.days + value % _DAY / _DAY)


def encode_texts(values: Sequence[Any]) -> Labels:
    """Code Python strings, among which any missing value may stand."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(indices.__getitem__, values), np.int32, len(values))
    return plain_labels([Labels(codes, list(indices))])


def plain_labels(pieces: Sequence[Labels]) -> Labels:
    """Join pieces whose labels may be any values, leaving distinct, plain ones."""
    if not pieces:
        return Labels(np.empty(0, np.int32), ())
    joined = join_columns(pieces)
    assert isinstance(joined, Labels)
    labels = joined.labels
    if set(map(type, labels)) <= {str} and len(set(labels)) == len(labels):
        return joined
    return joined.renamed(None if _is_missing(label) else _plain(label) for label in labels)


def _plain(label: Any) -> Label:
    if isinstance(label, np.float32) and not label.is_integer():
        return float(str(label))  # so that 0.1 is labelled 0.1
    if isinstance(label, np.number | np.bool_):
        label = label.item()
    return label if type(label) in (str, int, float, bool) else str(label)
