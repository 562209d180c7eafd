"""Convert between numbers, labels and truth values, keeping missing values missing."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats
from betahat.base.levels import Label, code_of, label_text, to_15_digits
from betahat.sources.batch import EXACT_WHOLE, Column, Labels, has_long_integers


def as_numbers(column: Column) -> Floats:
    """Give a column as float64, with true and false as 1 and 0."""
    if isinstance(column, Labels):
        return np.array([*column.labels, np.nan], dtype=np.float64).take(column.codes)
    return column.astype(np.float64, copy=False)


def exact_numbers(column: Column) -> Array:
    """Give a column as `as_numbers` does, but long integers as longdouble, which is exact."""
    if not isinstance(column, Labels):
        wide = column.dtype.kind in "iu" and column.itemsize == 8
        if column.dtype.type is np.longdouble or (wide and has_long_integers(column)):
            return column.astype(np.longdouble, copy=False)
    return as_numbers(column)


def literals(numbers: Sequence[float]) -> Array:
    """Make an array of a formula's numbers: longdouble if any is an int too long for float64."""
    return np.array(numbers, np.longdouble if int in map(type, numbers) else np.float64)


def spelled(column: Labels) -> Array:
    """Parse labels as numbers, using their codes if they are value labels; NaN for the rest."""
    return literals([*map(_spelled, column.labels), math.nan]).take(column.codes)


def _spelled(label: Label) -> float:
    value = code_of(label)
    try:
        number = float(value)
    except ValueError:
        return math.nan
    if EXACT_WHOLE <= abs(number) <= 2.0**64 and str(value).lstrip("-").isdecimal():
        return int(value)
    return number


def as_text(label: Label) -> str:
    """Write a label as R's as.character() does."""
    return str(label).upper() if isinstance(label, bool) else label_text(to_15_digits(label))


def at_precision_of(column: Array, constants: Array) -> Array:
    """Round constants as storing them in a column would, so that 0.2 equals float32's 0.2."""
    if column.dtype.kind != "f" or column.dtype == constants.dtype:
        return constants
    with np.errstate(all="ignore"):
        stored = constants.astype(column.dtype)
    return np.where(np.isfinite(stored) & (stored != 0), stored, constants)


def truth(holds: Array) -> Labels:
    """Label a mask as true or false."""
    return Labels(holds.astype(np.int8), (False, True))


def relabelled(column: Column, rename: Callable[[Label], Label | None]) -> Labels:
    """Treat values as labels and rename them, merging any that become equal. None is missing."""
    coded = as_labels(column)
    return coded.renamed(map(rename, coded.labels))


def whole_as_int(label: Label) -> Label:
    """Write 2.0 as 2."""
    return int(label) if isinstance(label, float) and label.is_integer() else label


def as_levels(column: Column) -> Labels:
    """Label values as R's factor() does, which merges numbers that agree to 15 digits."""
    coded = as_labels(column)
    has_fractions = not isinstance(column, Labels) and float in map(type, coded.labels)
    return relabelled(coded, to_15_digits) if has_fractions else coded


def single_labels(numbers: Sequence[float] | Array) -> list[Label]:
    """Label numbers as a float32 column would, which writes its 0.10000000149 as 0.1."""
    with np.errstate(over="ignore"):
        single = np.asarray(numbers, np.float32)
    written = np.where(single == np.rint(single), single, single.astype(str).astype(np.float64))
    return list(map(whole_as_int, written.tolist()))


def as_labels(column: Column) -> Labels:
    """Treat a column's values as labels. Whole numbers become ints, and NaN is missing."""
    if isinstance(column, Labels):
        return column
    if column.dtype == bool:
        return truth(column)
    low, high = (float(column.min()), float(column.max())) if len(column) else (0, np.inf)
    if high - low < tuning.COUNTED_RANGE and max(-low, high) < 2**53:
        whole = column.astype(np.intp)
        if column.dtype.kind != "f" or (whole == column).all():
            whole -= int(low)
            present = np.bincount(whole) > 0
            labels = (np.flatnonzero(present) + int(low)).tolist()
            return Labels(whole if present.all() else (present.cumsum() - 1).take(whole), labels)
    values, codes = np.unique(column, return_inverse=True)
    if len(values) and np.isnan(values[-1]):
        values, codes = values[:-1], np.where(codes == len(values) - 1, -1, codes)
    if values.dtype.type is np.longdouble:  # long integers with missing values
        return Labels(codes, [int(x) if x == np.floor(x) else float(x) for x in values])
    if values.dtype == np.float32:
        return Labels(codes, single_labels(values))
    return Labels(codes, [whole_as_int(value) for value in values.tolist()])
