"""Sums over rows that tell one set of rows from another, whatever their order and batching.

Responses and weights are hashed exactly. Hashing every predictor would take longer than a fit, so
each is multiplied by the row's hash, and by the next predictor, and those sums are compared to
within rounding. A shuffled or altered column changes them.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Floats
from betahat.base.errors import listing
from betahat.base.levels import Label, label_text, loose_text
from betahat.sources.batch import Batch, Column, Labels

_STIR = np.uint64(0x9E3779B97F4A7C15)
_FIRST_SHIFT, _SECOND_SHIFT = np.uint64(32), np.uint64(29)
_SPARE_BITS = np.uint64(12)  # a float's sign and exponent
_BITS_OF_ONE = np.uint64(0x3FF << 52)
_ID = "| "  # before the name of an absorbed column
_ID_MODULUS = 10_007  # ids are summed by their remainders, so that every digit counts


class Checksum(NamedTuple):
    """A sum of products, and how much of it may be rounding."""

    total: float
    rounding: float


# By one predictor, for its product with the hash, or by two, for their product with each other.
Checksums: TypeAlias = Mapping[tuple[str, ...], Checksum]


class Bounds(NamedTuple):
    """What limits the rounding in a column's sums."""

    name: str
    size: float  # no value is larger
    precision: float  # relative

    @classmethod
    def of(cls, name: str, column: Column, low: float, high: float) -> "Bounds":
        """Take a column whose numbers lie in this range."""
        is_single = not isinstance(column, Labels) and column.dtype.char == "f"
        return cls(
            name,
            max(-low, high),
            tolerances.REREAD_SINGLE_ROUNDING if is_single else tolerances.REREAD_ROUNDING,
        )


def row_hashes(batch: Batch, names: Sequence[str]) -> Array:
    """Hash each row's values in the columns `names`."""
    hashes: Array = np.zeros(len(batch), np.uint64)
    spare = np.empty_like(hashes)
    for name in names:
        column = batch.columns[name]
        if isinstance(column, Labels):
            codes = (_crc(label_text(label)) for label in column.labels)
            np.fromiter(codes, np.uint64).take(column.codes, out=spare, mode="wrap")
        else:
            np.add(column, 0.0, out=spare.view(np.float64), dtype=np.float64)  # -0.0 becomes 0.0
        hashes ^= spare
        hashes ^= np.right_shift(hashes, _FIRST_SHIFT, out=spare)
        hashes *= _STIR
        hashes ^= np.right_shift(hashes, _SECOND_SHIFT, out=spare)
    return hashes


class ChecksumBuilder:
    """Sums the products of a batch's predictors, given a few at a time in the order of their names.

    Only where responses are tied, as classes are, can a predictor be shuffled without parting it
    from its hash, so only then are predictors multiplied by each other.
    """

    def __init__(self, hashes: Array, counts: Floats | None, tied_responses: bool) -> None:
        self.sums: dict[tuple[str, ...], Checksum] = {}
        hashed = ((hashes >> _SPARE_BITS) | _BITS_OF_ONE).view(np.float64)  # from 1 to 2
        self._hashed = hashed if counts is None else hashed * counts
        self._counts, self._tied_responses = counts, tied_responses
        self._nobs = len(hashes) if counts is None else float(counts.sum())
        self._earlier: tuple[Bounds, Floats] | None = None

    def add(self, columns: Floats, bounds: Sequence[Bounds]) -> None:
        """Take (columns, rows) of numbers."""
        for own, total in zip(bounds, np.dot(columns, self._hashed).tolist(), strict=True):
            self.sums[own.name,] = Checksum(total, 2 * self._nobs * own.size * own.precision)
        for own, column in zip(bounds, columns, strict=True) if self._tied_responses else ():
            other, earlier = self._earlier or (own, column)
            total = float(
                np.dot(earlier if self._counts is None else earlier * self._counts, column)
            )
            rounding = self._nobs * other.size * own.size * (other.precision + own.precision)
            self.sums[other.name, own.name] = Checksum(total, rounding)
            self._earlier = own, column

    def add_ids(self, name: str, column: Column) -> None:
        """Take a column of groups with no gaps."""
        if isinstance(column, Labels):
            remainders = _remainders(tuple(column.labels)).take(column.codes)
        else:
            remainders = np.fmod(column, np.uint16(_ID_MODULUS)).astype(np.float64, copy=False)
        self.add(
            remainders[None],
            [Bounds(_ID + name, float(np.abs(remainders).max()), tolerances.REREAD_ROUNDING)],
        )


def unsummed(checksums: Checksums, names: Sequence[str]) -> list[str]:
    """List those of some columns that have no checksum, as in a model file of an early format."""
    return [name for name in names if (name,) not in checksums and (_ID + name,) not in checksums]


def difference(then: Checksums, now: Checksums) -> str | None:
    """Say which columns are not as they were, going by the sums that both have."""
    if then == now:
        return None
    failed = [
        key
        for key in then.keys() & now.keys()
        if abs(then[key].total - now[key].total) > max(then[key].rounding, now[key].rounding)
    ]
    # A pair that fails may hold an innocent column, so it is named only if no single one fails.
    singles = [key for key in failed if len(key) == 1]
    names = sorted({name for key in singles or failed for name in key})
    if predictors := [name for name in names if not name.startswith(_ID)]:
        return f"the values of {listing(predictors)} differ"
    ids = [name.removeprefix(_ID) for name in names]
    return f"some rows are in other levels of {listing(ids)}" if ids else None


def summable(column: Column) -> Floats:
    """Give one number for each row of any column; NaN where it is missing."""
    if isinstance(column, Labels):
        numbered = (
            _cached_numbers
            if len(column.labels) <= tuning.CHECKSUM_CACHED_LABELS
            else _label_numbers
        )
        return numbered(tuple(column.labels)).take(column.codes)
    if column.ndim == 2:
        shares = np.sqrt(np.arange(2.0, column.shape[1] + 2))
        column = column @ (shares / shares.sum())
    return np.asarray(column, np.float64)


def _label_numbers(labels: tuple[Label, ...]) -> Floats:
    return np.append(np.fromiter(map(_as_number, labels), np.float64), np.nan)  # for the code -1


_cached_numbers = lru_cache(maxsize=16)(_label_numbers)  # a frame's batches share their labels


def _as_number(label: Label) -> float:
    """Give a label a number; its own if it has one, as codes may come as text or as numbers."""
    if not isinstance(label, str):
        return float(label)
    if label[-1:].isdigit() and not label[0].isalpha():
        with suppress(ValueError):
            if math.isfinite(number := float(label)):
                return number
    return _crc(loose_text(label)) / 2**32


@lru_cache(maxsize=2)
def _remainders(labels: tuple[Label, ...]) -> Floats:
    return np.fromiter(map(_remainder, labels), np.float64)


def _remainder(label: Label) -> float:
    """Return what `add_ids` would take for a label that came as a number."""
    if str(label).removeprefix("-").isdecimal():
        whole = int(label)
        return math.copysign(abs(whole) % _ID_MODULUS, -1 if whole < 0 else 1)
    return math.fmod(_as_number(label), _ID_MODULUS)


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
