"""The exact median of a column with gaps, in two passes that sort next to nothing.

A sample brackets the median. The second pass counts the values below the bracket and keeps the few
inside it. If the bracket misses or holds too many, the general method of `quantiles` takes over.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.engine.quantiles import Learner, quantiles
from betahat.sources.batch import Batch

_STANDARD_ERRORS = 4  # on each side of the sample's median
_KEPT_PER_SAMPLED = 16


class Median(NamedTuple):
    """A median, which is NaN if every value is missing, and how many are missing."""

    value: float
    n_missing: int


@dataclass(frozen=True, eq=False)
class _Sample:
    """Every `stride`-th value, thinned so that at most `room` are held."""

    values: Floats
    stride: int
    room: int

    @classmethod
    def of(cls, values: Floats, stride: int, room: int) -> "_Sample":
        thinning = max(1, -(-len(values) // room))
        return cls(values[::thinning].copy(), stride * thinning, room)

    def merge(self, other: "_Sample") -> "_Sample":
        stride = max(self.stride, other.stride)
        parts = [part.values[:: round(stride / part.stride)] for part in (self, other)]
        return _Sample.of(np.concatenate(parts), stride, self.room)


@dataclass(frozen=True, eq=False)
class _Inside:
    """How many values lie in the bracket, and while they fit in `room`, which they are."""

    size: int
    pieces: tuple[Floats, ...]
    room: int

    def merge(self, other: "_Inside") -> "_Inside":
        size = self.size + other.size
        return _Inside(size, self.pieces + other.pieces if size <= self.room else (), self.room)


def learn_median(
    read: Callable[[Batch], Floats], n_rows: int, sample_size: int, has_counts: bool
) -> Learner[Median]:
    """Learn the median of what `read` gives, given about how many rows there are, or else 0."""
    stride = max(1, n_rows // sample_size) | 1  # odd, since data often comes in pairs
    sample = yield partial(_sample, read, stride, 2 * sample_size)
    present = np.sort(sample.values[~np.isnan(sample.values)])
    size = len(present)
    if sample.stride == 1 and not (has_counts and size):
        middle = present[[(size - 1) // 2, size // 2]] if size else np.array([np.nan])
        return Median(_halfway(middle), len(sample.values) - size)

    reach = int(_STANDARD_ERRORS * size**0.5 / 2) + 1
    low = present[size // 2 - reach] if size // 2 >= reach else -np.inf
    high = present[size // 2 + reach] if size // 2 + reach < size else np.inf
    room = 0 if low == high or has_counts else _KEPT_PER_SAMPLED * sample_size
    n_missing, n_present, n_below, inside = yield partial(_bracket, read, low, high, room)
    if not n_present:
        return Median(np.nan, n_missing)
    ranks = np.array([(n_present - 1) // 2, n_present // 2]) - n_below
    if not has_counts and ranks[0] >= 0 and ranks[1] < inside.size:
        if low == high:
            return Median(float(low), n_missing)
        if inside.size <= room:
            middle = np.partition(np.concatenate(inside.pieces), ranks)[ranks]
            return Median(_halfway(middle), n_missing)
    (median,) = yield from quantiles(partial(_present, read), [0.5])
    return Median(float(median), n_missing)


def _halfway(middle: Floats) -> float:
    below, above = float(middle[0]), float(middle[-1])
    return below if below == above else below / 2 + above / 2


def _sample(
    read: Callable[[Batch], Floats], stride: int, room: int, batch: Batch, counts: Floats | None
) -> _Sample:
    return _Sample.of(read(batch)[::stride], stride, room)


def _bracket(
    read: Callable[[Batch], Floats],
    low: float,
    high: float,
    room: int,
    batch: Batch,
    counts: Floats | None,
) -> tuple[int, int, int, _Inside]:
    values = read(batch)
    n_missing, below = int(np.count_nonzero(np.isnan(values))), values < low
    within = (values <= high) ^ below
    size = int(np.count_nonzero(within))
    pieces = (values.compress(within),) if size <= room else ()
    n_below = int(np.count_nonzero(below))
    return n_missing, len(values) - n_missing, n_below, _Inside(size, pieces, room)


def _present(
    read: Callable[[Batch], Floats], batch: Batch, counts: Floats | None
) -> tuple[Floats, Floats | None]:
    values = read(batch)
    present = ~np.isnan(values)
    return values[present], None if counts is None else counts[present]
