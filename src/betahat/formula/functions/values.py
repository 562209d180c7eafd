"""Convert between numbers, labels and truth values, keeping missing values missing."""

from collections.abc import Callable

import numpy as np

from betahat.arrays import Array, Floats
from betahat.levels import Label
from betahat.sources.batch import Column, Labels

_WIDEST_COUNTED_RANGE = 1 << 16


def as_numbers(column: Column) -> Floats:
    """Give a column as float64, with true and false as 1 and 0."""
    if isinstance(column, Labels):
        return np.array([*column.labels, np.nan], dtype=np.float64).take(column.codes)
    return column.astype(np.float64, copy=False)


def truth(holds: Array) -> Labels:
    """Label a mask as true or false."""
    return Labels(holds.astype(np.int8), (False, True))


def recode(
    column: Labels, rename: Callable[[Label], Label | None], places: dict[Label, int]
) -> Labels:
    """Rename labels, merging those that become alike and adding new ones to `places`.

    A label renamed to None becomes missing.
    """
    names = map(rename, column.labels)
    lookup = [-1 if name is None else places.setdefault(name, len(places)) for name in names]
    return Labels(np.array([*lookup, -1]).take(column.codes), list(places))


def whole_as_int(label: Label) -> Label:
    """Write 2.0 as 2."""
    return int(label) if isinstance(label, float) and label.is_integer() else label


def as_labels(column: Column) -> Labels:
    """Treat a column's values as labels. Whole numbers become ints, and NaN is missing."""
    if isinstance(column, Labels):
        return column
    if column.dtype == bool:
        return truth(column)
    low, high = (float(column.min()), float(column.max())) if len(column) else (0, np.inf)
    if high - low < _WIDEST_COUNTED_RANGE and max(-low, high) < 2**53:
        whole = column.astype(np.intp)
        if column.dtype.kind != "f" or (whole == column).all():
            whole -= int(low)
            present = np.bincount(whole) > 0
            labels = (np.flatnonzero(present) + int(low)).tolist()
            return Labels(whole if present.all() else (present.cumsum() - 1).take(whole), labels)
    values, codes = np.unique(column, return_inverse=True)
    if len(values) and np.isnan(values[-1]):
        values, codes = values[:-1], np.where(codes == len(values) - 1, -1, codes)
    if values.dtype.type is np.longdouble:  # long integers that had gaps
        return Labels(codes, [int(x) if x == np.floor(x) else float(x) for x in values])
    if values.dtype == np.float32:  # so that 0.1 is labelled 0.1
        values = np.where(values == np.rint(values), values, values.astype(str).astype(np.float64))
    return Labels(codes, [whole_as_int(value) for value in values.tolist()])
