"""Exact quantiles of any number of rows, in bounded memory and a few passes.

Floats are mapped to integers of the same order. A pass tallies them by as many leading bits as
fit in a summary, and the next looks only inside the cells that hold the wanted ranks.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError

_Learned = TypeVar("_Learned")

# Yields a question to put to every batch, is sent the merged answers, and returns what it learned.
Learner: TypeAlias = Generator[Callable[..., Any], Any, _Learned]
# Takes whatever a question is called with. Gives finite values, and how often each occurs.
Values: TypeAlias = Callable[..., tuple[Floats, Floats | None]]

_UNBOUNDED = -np.inf, np.inf
_SIGN = np.uint64(1 << 63)


@dataclass(frozen=True, eq=False)
class _Histogram:
    """The number of rows in each occupied cell. A cell is a key less its last `shift` bits.

    Until it is `totalled`, cells may be out of order and repeat, since sorting once is quicker.
    """

    cells: Array
    counts: Floats
    shift: int
    room: int

    def merge(self, other: "_Histogram") -> "_Histogram":
        shift = max(self.shift, other.shift)
        cells = np.concatenate([part.cells >> (shift - part.shift) for part in (self, other)])
        joined = _Histogram(cells, np.concatenate([self.counts, other.counts]), shift, self.room)
        return joined if len(cells) <= self.room else joined.totalled("stable")

    def totalled(self, kind: Literal["stable", "quicksort"] = "quicksort") -> "_Histogram":
        order = np.argsort(self.cells, kind=kind)
        return _histogram(self.cells[order], self.counts[order], self.shift, self.room)


def quantiles(
    values: Values,
    probabilities: Sequence[float] | Floats,
    first_cells: int | None = None,
    precision: float = 0.0,
    allow_empty: bool = False,
) -> Learner[Floats]:
    """Learn quantiles as R's default (type 7) defines them, with counts as repeated rows.

    One pass is enough for up to `first_cells` distinct values. With a `precision`, no pass is
    spent on a relative error that is smaller. With `allow_empty`, no values give NaN.
    """
    histogram = yield partial(_look, values, None, 0, first_cells or tuning.QUANTILE_FIRST_CELLS)
    if histogram is None:
        if allow_empty:
            return np.full(len(probabilities), np.nan)
        raise DataError("There are no rows to take quantiles of.")
    positions = max(histogram.counts.sum() - 1, 0) * np.asarray(probabilities, dtype=np.float64)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)])
    room = max(tuning.QUANTILE_LATER_CELLS, 16 * len(ranks))
    while True:
        histogram = histogram.totalled()
        ends = np.cumsum(histogram.counts)
        holders = np.searchsorted(ends, ranks, side="right").clip(max=len(ends) - 1)
        if (2.0**histogram.shift - 1) * np.finfo(float).eps <= precision:
            break
        kept, within = np.unique(holders, return_inverse=True)
        # From here on, ranks count only the rows in the cells that are kept.
        ranks = ranks - ends[holders] + np.cumsum(histogram.counts[kept])[within]
        histogram = yield partial(_look, values, histogram.cells[kept], histogram.shift, room)
        if histogram is None:
            raise DataError("The data changed between two passes over it.")
    below, above = np.split(_floats(histogram.cells[holders] << histogram.shift), 2)
    share = positions - np.floor(positions)
    with np.errstate(invalid="ignore"):  # `median` puts values at the infinities
        return np.where(below == above, below, (1 - share) * below + share * above)


def median(
    values: Values, bracket: tuple[float, float], first_cells: int, precision: float = 0.0
) -> Learner[float]:
    """Learn the median of the values that are not NaN, given a `bracket` that probably holds it.

    Values outside are only counted. So if it does hold the median, and up to `first_cells`
    distinct values, one pass is enough and sorts next to nothing.
    """
    for ends in dict.fromkeys([bracket, _UNBOUNDED]):
        inside = partial(_bracketed, values, *ends)
        (found,) = yield from quantiles(inside, [0.5], first_cells, precision, allow_empty=True)
        if np.isfinite(found):
            break
    return float(found)


def sampled_median(values: Values, n_rows: int, sample_size: int) -> Learner[float]:
    """Do as `median` with a bracket from a sample, given about how many rows there are, or 0."""
    stride, bracket = n_rows // sample_size | 1, _UNBOUNDED  # odd, since data often comes in pairs
    if stride > 1 or not n_rows:
        reach = tuning.MEDIAN_BRACKET_ERRORS / 2 / sample_size**0.5
        sample, shares = partial(_sampled, values, stride), [0.5 - reach, 0.5 + reach]
        low, high = yield from quantiles(sample, shares, precision=np.inf, allow_empty=True)
        bracket = (low, high) if low <= high else _UNBOUNDED
    return (yield from median(values, bracket, tuning.MEDIAN_KEPT_PER_SAMPLED * sample_size))


def _sampled(values: Values, stride: int, *rows: Any) -> tuple[Floats, Floats | None]:
    numbers, counts = (own if own is None else own[::stride] for own in values(*rows))
    return _bracketed(lambda: (numbers, counts), *_UNBOUNDED)


def _bracketed(values: Any, low: float, high: float, *rows: Any) -> tuple[Floats, Floats | None]:
    """Drop NaN, and move the values outside a bracket to the infinities."""
    numbers, counts = values(*rows)
    below, above = numbers < low, numbers > high
    inside = np.flatnonzero((numbers <= high) ^ below)
    if (low, high) == _UNBOUNDED:
        return numbers[inside], None if counts is None else counts[inside]
    if counts is None:
        kept, ends = np.ones(len(inside)), [np.count_nonzero(below), np.count_nonzero(above)]
    else:
        kept, ends = counts[inside], [counts @ below, counts @ above]
    return np.append(numbers[inside], _UNBOUNDED), np.append(kept, ends)


def _look(
    values: Values, cells: Array | None, shift: int, room: int, *rows: Any
) -> _Histogram | None:
    numbers, counts = values(*rows)
    keys = ordered_keys(numbers)
    if cells is not None:
        inside = np.flatnonzero(np.isin(keys >> shift, cells, kind="sort"))
        keys, counts = keys[inside], None if counts is None else counts[inside]
    if counts is not None and not counts.all():
        keys, counts = keys[counts > 0], counts[counts > 0]
    if counts is None and len(keys) > room:
        return _histogram(np.sort(keys), None, 0, room)
    found = _Histogram(keys, np.ones(len(keys)) if counts is None else counts, 0, room)
    return found.totalled() if len(keys) > room else found if len(keys) else None


def _histogram(cells: Array, counts: Floats | None, shift: int, room: int) -> _Histogram:
    """Total sorted cells, dropping the fewest last bits that leave at most `room` of them."""
    changes = cells[1:] ^ cells[:-1]
    dropped = bits_to_drop(changes, room)
    starts = np.concatenate([[0], np.flatnonzero(changes >= 1 << dropped) + 1])
    if counts is None:
        totals = np.diff(starts, append=len(cells)).astype(np.float64)
    else:
        totals = np.add.reduceat(counts, starts, dtype=np.float64)
    return _Histogram(cells[starts] >> dropped, totals, shift + dropped, room)


def bits_to_drop(changes: Array, room: int) -> int:
    """Count the last bits that sorted keys must lose to fit in `room`, given each XOR the next."""
    distinct = changes[changes != 0]
    return int(np.partition(distinct, -room)[-room]).bit_length() if len(distinct) >= room else 0


def ordered_keys(numbers: Floats) -> Array:
    """Map floats to unsigned integers in the same order."""
    bits = np.add(numbers, 0.0, dtype=np.float64).view(np.int64)  # adding 0 turns -0 into 0
    keys: Array = bits.view(np.uint64) ^ ((bits >> 63).view(np.uint64) | _SIGN)
    return keys


def _floats(keys: Array) -> Floats:
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
