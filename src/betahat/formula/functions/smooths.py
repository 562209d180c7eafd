"""s(): cubic regression splines under a penalty on curvature, as mgcv's "cr" and "cc".

A spline is given by its values at the knots (Wood 2017, Generalized Additive Models, section 5.3).
Its columns are the combinations of those values whose curves sum to zero over the training rows.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, counted
from betahat.engine.quantiles import Learner, Values
from betahat.formula.functions.record import FLAG, Bound, Function, Learning, number, whole
from betahat.formula.functions.splines import ENDS, locate, piecewise, spline_span
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Column

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class SmoothBasis(NamedTuple):
    """What s() learns."""

    knots: Floats
    means: Floats  # over the rows, of each spline that is one at a knot and zero at the others

    @classmethod
    def restore(cls, numbers: Floats) -> "SmoothBasis":
        """Rebuild it from one flat array."""
        return cls(*np.array_split(numbers, 2))

    @property
    def cyclic(self) -> bool:
        """Whether the last knot is the first again, and so has no spline of its own."""
        return len(self.means) < len(self.knots)


class Splines(NamedTuple):
    """Some splines on the same knots."""

    pieces: Floats  # polynomials, as `piecewise` takes them
    root: Floats  # R, with R'R the penalty on their coefficients


def centred_splines(basis: SmoothBasis) -> Splines:
    """Return the columns of a smooth, and a root of their penalty that has full row rank."""
    return _centred(tuple(basis.knots.tolist()), tuple(basis.means.tolist()))


@lru_cache(maxsize=64)
def _centred(knots: tuple[float, ...], means: tuple[float, ...]) -> Splines:
    pieces, root = _cardinal_splines(np.array(knots), cyclic=len(means) < len(knots))
    centred = np.linalg.qr(np.array(means)[:, None], mode="complete").Q[:, 1:]
    return Splines(np.tensordot(centred.T, pieces, axes=1), np.linalg.qr(root @ centred).R)


def _cardinal_splines(knots: Floats, cyclic: bool) -> Splines:
    """Find, for each knot, the cubic spline that is one there and zero at the other knots."""
    size, gaps = len(knots), np.diff(knots) / (knots[-1] - knots[0])
    values = np.eye(size)
    if cyclic:
        values[-1, 0] = 1
        values = values[:, :-1]
    # Second derivatives are linear between knots. A natural spline's are zero at both ends.
    free = values if cyclic else values[:, 1:-1]
    overlaps = np.diag(np.r_[gaps, 0] + np.r_[0, gaps]) / 3
    overlaps += (np.diag(gaps, 1) + np.diag(gaps, -1)) / 6
    slopes = np.diff(values, axis=0) / gaps[:, None]
    bends = np.diff(slopes, axis=0, prepend=0, append=0)
    lower = np.linalg.cholesky(free.T @ overlaps @ free)
    root = np.linalg.solve(lower, free.T @ bends)
    second = (free @ np.linalg.solve(lower.T, root)).T

    pieces = np.zeros((values.shape[1], 4, size + 1))
    pieces[:, 0, 1:] = values.T
    pieces[:, 1, 1:-1] = slopes.T - gaps * (2 * second[:, :-1] + second[:, 1:]) / 6
    pieces[:, 2, 1:-1] = second[:, :-1] / 2
    pieces[:, 3, 1:-1] = np.diff(second) / (6 * gaps)
    # Beyond the knots, a spline goes on straight.
    pieces[:, :2, 0] = pieces[:, :2, 1]
    pieces[:, 1, -1] = slopes[-1] + gaps[-1] * (second[:, -2] + 2 * second[:, -1]) / 6
    return Splines(pieces, root / np.sqrt(np.linalg.norm(root.T @ root, 1)))


@dataclass(frozen=True, eq=False)
class _DistinctValues:
    """A column's range and distinct values, thinned by their hashes if there are too many.

    Which are kept depends only on the set of values, and not on the order or batches of the rows.
    """

    low: float
    high: float
    pieces: tuple[Floats, ...]  # which may hold repeats
    halvings: int = 0

    @classmethod
    def of(cls, values: Values, *rows: Any) -> "_DistinctValues | None":
        numbers = np.asarray(values(*rows)[0], np.float64) + 0.0  # one zero, and one hash for it
        return cls(numbers.min(), numbers.max(), (numbers,)) if len(numbers) else None

    def merge(self, other: "_DistinctValues") -> "_DistinctValues":
        halvings = max(self.halvings, other.halvings)
        pieces = tuple(
            piece if part.halvings == halvings else _thinned(piece, halvings)
            for part in (self, other)
            for piece in part.pieces
        )
        both = _DistinctValues(
            min(self.low, other.low), max(self.high, other.high), pieces, halvings
        )
        return both.settled() if sum(map(len, pieces)) > 2 * tolerances.KNOT_VALUES else both

    def settled(self) -> "_DistinctValues":
        """Gather the values in one piece, in order and few enough."""
        numbers, halvings = np.concatenate(self.pieces), self.halvings
        numbers.sort()
        numbers = numbers[np.append(True, numbers[1:] != numbers[:-1])]
        while len(numbers) > tolerances.KNOT_VALUES:
            halvings += 1
            numbers = _thinned(numbers, halvings)
        return _DistinctValues(self.low, self.high, (numbers,), halvings)


def _thinned(numbers: Floats, halvings: int) -> Floats:
    hashes = numbers.view(np.uint64)
    for _ in range(2):
        hashes = (hashes ^ (hashes >> 32)) * _GOLDEN
    return np.asarray(numbers[hashes >> (64 - halvings) == 0])


def _learn(call: Bound, values: Values) -> Learner[SmoothBasis]:
    """Learn the knots in one pass, and the splines' means in another."""
    found: _DistinctValues | None = yield partial(_DistinctValues.of, values)
    if found is None:
        raise DataError(f"There are no rows for {call.text} to learn from.")
    knots, cyclic = _knots(call, found.settled()), call.settings["cyclic"]
    sums = yield partial(_power_sums, values, knots)
    pieces = _cardinal_splines(knots, cyclic).pieces
    return SmoothBasis(knots, np.tensordot(pieces, sums, axes=2) / sums[0].sum())


def _knots(call: Bound, found: _DistinctValues) -> Floats:
    """Place the knots at evenly spaced quantiles of the distinct values."""
    (distinct,), k, column = found.pieces, int(call.settings["k"]), call.operands[0]
    if len(distinct) < k:
        remedy = f"Write s({column.source}, k={len(distinct)})"
        if len(distinct) < _least_knots(call):
            remedy = f"Give {column.source} as an ordinary term"
        raise DataError(
            f"{call.text} has k = {k} knots, but {column.text} has only "
            f"{counted(len(distinct), 'distinct value')}. {remedy}."
        )
    low, high = sorted(call.settings["Boundary.knots"] or (found.low, found.high))
    if found.low < low or found.high > high:
        raise DataError(
            f"{call.text} has values from {found.low:g} to {found.high:g}, beyond its boundary "
            "knots. Widen Boundary.knots=."
        )
    inside = distinct[distinct.searchsorted(low, "right") : distinct.searchsorted(high)]
    places, ordered = np.linspace(0, len(inside) + 1, k), np.concatenate([[low], inside, [high]])
    below = places.astype(np.intp)
    start, end = ordered[below], ordered.take(below + 1, mode="clip")
    with np.errstate(all="ignore"):
        knots: Floats = start + (places - below) * (end - start)
        is_resolved = np.diff(knots).min() / (high - low) > tolerances.KNOT_GAP
    if not is_resolved:
        raise DataError(
            f"{call.text} cannot be computed: most values of {column.text} lie in a tiny part of "
            "its range. Correct the outliers, or smooth its logarithm."
        )
    return knots


def _power_sums(values: Values, knots: Floats, *rows: Any) -> Floats:
    """Sum the powers of the rows' distances from their knots, by power and piece."""
    numbers, counts = values(*rows)
    piece, distance = locate(knots, numbers)
    sums, power = np.empty((4, len(knots) + 1)), counts
    for row in sums:
        row[:] = np.bincount(piece, power, len(row))
        power = distance if power is None else power * distance
    return sums


def _columns(call: Bound, value: Column) -> Floats:
    numbers, knots = np.asarray(as_numbers(value), np.float64), call.learned.knots
    if call.learned.cyclic and (outside := (numbers < knots[0]) | (numbers > knots[-1])).any():
        wrapped = knots[0] + (numbers - knots[0]) % (knots[-1] - knots[0])
        numbers = np.where(outside, wrapped, numbers)
    return piecewise(knots, centred_splines(call.learned).pieces, numbers)


def _width(call: Bound) -> int:
    return int(call.settings["k"] - 1 - call.settings["cyclic"])


def _least_knots(call: Bound) -> int:
    return int(3 + call.settings["cyclic"])


def _problem(call: Bound) -> str | None:
    if call.settings["k"] < _least_knots(call):
        return f"In a cyclic s(), k must be at least {_least_knots(call)}."
    return None


SMOOTHS = {
    "s": Function(
        _columns,
        lambda call, field: replace(number(call, field), width=_width(call)),
        parameters={
            "k": whole(3, limits.SPLINE_COLUMNS, 10),
            "cyclic": FLAG,
            "Boundary.knots": ENDS,
        },
        problem=_problem,
        learning=Learning(_learn, SmoothBasis.restore),
        span=lambda call, width: spline_span(call, 0 if call.settings["cyclic"] else 1),
    )
}
