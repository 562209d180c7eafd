"""How the training rows were spread over each input and the score, with no one row on show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.soundness import require

FEWEST_IN_BIN = 10  # rows
FEWEST_SUMMED = 5  # rows, for their exposure to be shown
_DECILES = np.arange(1, 10) / 10
_LEEWAY = 0.01  # the share of rows by which an edge may move each way, to be a round number
_LEAST_LEEWAY = 2.5  # and the number of rows


class Tally(NamedTuple):
    """The rows in each level of a factor, or in each bin of a number."""

    counts: tuple[float, ...]  # each row as often as its count
    edges: tuple[float, ...] = ()  # between the bins, each of which includes its upper edge
    exposures: tuple[float, ...] | None = None  # NaN where too few rows would be summed
    n_missing: float = 0.0  # dropped or filled in, and in none of the `counts`
    median: float | None = None  # of an input, rounded; too few or too alike values have no edges


@dataclass(frozen=True)
class Profile:
    """What a fit remembers of the spread of its rows, for rating tables and checks of drift."""

    factors: Mapping[str, Tally]  # by variable, in the order of its levels
    numbers: Mapping[str, Tally]  # by column
    groups: Mapping[str, Tally]  # by column of a group term, if it has few values
    scores: Mapping[str, Tally]  # without any offset
    exposure: str | None = None  # what the exposures sum
    n_sampled: int | None = None  # the rows from which all but `factors` are scaled up, if not all

    def require_sound(self, n_levels: Mapping[str, int], n_values: Mapping[str, int]) -> None:
        """Check a profile from a file, given the sizes of its design's factors and groups."""
        sized = [
            (own, len(own.edges) + 1) for own in (*self.numbers.values(), *self.scores.values())
        ]
        sized += [(own, n_levels.get(name, len(own.counts))) for name, own in self.factors.items()]
        sized += [(own, n_values.get(name, len(own.counts))) for name, own in self.groups.items()]
        require((self.n_sampled or 1) > 0, "its profile is of no rows")
        for own, size in sized:
            sound = len(own.counts) == len(own.exposures or own.counts) == size
            sound &= all(0 <= count < np.inf for count in (*own.counts, own.n_missing))
            sound &= bool(np.isfinite(own.edges).all() and (np.diff(own.edges) > 0).all())
            sound &= math.isfinite(own.median or 0.0)
            require(sound, "its profile of the training rows is malformed")


def bins_of(values: Array, edges: Sequence[float]) -> Ints:
    """Find each value's bin. One that is an edge but for rounding, as in float32, counts as it."""
    cuts = np.asarray(edges, np.float64)
    slack = np.minimum(1e-6 * np.abs(cuts), 1e-3 * np.diff(cuts).min(initial=np.inf))
    return np.searchsorted(cuts + slack, values)


def rounded_deciles(values: Floats, counts: Floats) -> tuple[float, ...]:
    """Return a round number near each decile, leaving out any that would make a bin of few rows.

    A value so common that it is a decile gets a bin to itself.
    """
    order = np.argsort(values)
    values, totals = values[order], np.cumsum(counts[order])
    if not len(values) or totals[-1] < 2 * FEWEST_IN_BIN:
        return ()

    def value_at(rank: float) -> float:
        return float(values[min(int(np.searchsorted(totals, rank)), len(values) - 1)])

    leeway, candidates = max(_LEEWAY * totals[-1], _LEAST_LEEWAY), set()
    for rank in _DECILES * totals[-1]:
        low, high = value_at(rank - leeway), value_at(rank + leeway)
        if math.isfinite(high - low):
            candidates.add(_roundest(low, high))
        if low == high and (first := int(np.searchsorted(values, low))):
            below = value_at(totals[first - 1] - leeway), float(values[first - 1])
            if math.isfinite(below[0]):
                candidates.add(_roundest(*below))
    edges = sorted(candidates)
    up_to = np.cumsum(np.bincount(bins_of(values, edges), counts[order], len(edges) + 1))
    kept, last = [], 0.0
    for edge, total in zip(edges, up_to, strict=False):
        if min(total - last, totals[-1] - total) >= FEWEST_IN_BIN:
            kept.append(edge)
            last = total
    return tuple(kept)


def rounded_median(values: Floats, counts: Floats) -> float | None:
    """Return a round number near the median of the values that are present, if any are."""
    present = np.isfinite(values)
    if not (total := counts[present].sum()):
        return None
    leeway = min(max(_LEEWAY, _LEAST_LEEWAY / total), 0.5)
    shares = [0.5 - leeway, 0.5 + leeway]
    ends = np.quantile(values[present], shares, weights=counts[present], method="inverted_cdf")
    return _roundest(*ends.tolist())


def _roundest(low: float, high: float) -> float:
    """Return the number with the fewest digits from `low` to `high`, nearest their middle."""
    if low <= 0 <= high:
        return 0.0
    slack = 1e-7 * abs(low) if low == high == float(np.float32(low)) and low % 1 else 0.0
    rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 13))
    return next((x for x in rounded if low - slack <= x <= high + slack), float(f"{high:.12g}"))


def without_small_sums(exposures: Array, counts: Array) -> tuple[float, ...]:
    """Withhold the sums over few rows, and enough others that the total does not give them away."""
    order = np.argsort(counts, kind="stable")
    n_hidden = np.count_nonzero(counts < FEWEST_SUMMED)
    if 0 < counts[order[:n_hidden]].sum() < FEWEST_SUMMED:
        n_hidden += 1
    shown = np.array(exposures, np.float64)
    shown[order[:n_hidden]] = np.nan
    return tuple(np.where(counts > 0, shown, 0.0).tolist())
