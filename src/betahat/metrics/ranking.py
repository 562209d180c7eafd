"""Scores sorted within each class, from which AUC, its variance and the ROC curve are counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.workers import in_parallel
from betahat.metrics.rates import ratio

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_PIECE = 1 << 17
_THREADED = 1 << 18
# Sorted keys are looked up this many at a time, in just the scores that they span.
_WINDOW = 8192


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of one class, in pieces. The mass is absent if every row counts once."""

    pieces: tuple[Array, ...]
    mass: tuple[Floats, ...] = ()  # each row's count times its weight
    weights: tuple[Floats, ...] = ()

    def merge(self, other: "Scores") -> "Scores":
        """Join two sets of rows, without copying them."""
        return Scores(
            self.pieces + other.pieces, self.mass + other.mass, self.weights + other.weights
        )

    def ranked(self) -> "Ranked":
        """Sort the scores."""
        values = np.concatenate(self.pieces, dtype=np.float64)
        if self.mass:
            order = np.argsort(values)
            weights = np.concatenate(self.weights)[order] if self.weights else None
            return Ranked(values[order], np.concatenate(self.mass)[order], weights)
        values.sort()
        return Ranked(values, None)


class ClassScores(NamedTuple):
    """All that an exact ROC curve needs: 8 bytes a row, or 16 with counts."""

    negative: Scores
    positive: Scores

    def ranked(self) -> tuple["Ranked", "Ranked"]:
        """Sort both classes, side by side if they are large. Weights get a mean of one."""
        n_rows = sum(len(piece) for scores in self for piece in scores.pieces)
        negatives, positives = _both(Scores.ranked, self.negative, self.positive, n_rows)
        if negatives.weights is None:
            return negatives, positives
        scale = (negatives.nobs + positives.nobs) / (negatives.size + positives.size)
        return negatives.times(scale), positives.times(scale)


def _both(work: Callable[[_In], _Out], one: _In, other: _In, n_rows: int) -> tuple[_Out, _Out]:
    if n_rows < _THREADED:
        return work(one), work(other)
    first, second = in_parallel([partial(work, one), partial(work, other)], 2)
    return first, second


def class_scores(
    events: Bools, score: Array, mass: Floats | None = None, weights: Floats | None = None
) -> ClassScores:
    """Split scores, none of them NaN, by whether their row is of the positive class."""
    spans = [slice(start, start + _PIECE) for start in range(0, max(1, len(score)), _PIECE)]

    def where(keep: Bools) -> Scores:
        if mass is not None:
            keep = keep & (mass > 0)
        return Scores(
            tuple(score[span].compress(keep[span]) for span in spans),
            *(() if x is None else (x.compress(keep),) for x in (mass, weights)),
        )

    return ClassScores(where(~events), where(events))


@dataclass(frozen=True, eq=False)
class Ranked:
    """One class's scores in rising order."""

    values: Floats
    mass: Floats | None
    weights: Floats | None = None

    @cached_property
    def size(self) -> float:
        """The number of rows, or their total weight."""
        return len(self.values) if self.mass is None else self._running[-1].item()

    @property
    def nobs(self) -> int:
        """The number of rows, whatever their weights."""
        return _nobs(len(self.values), self.mass, self.weights)

    def times(self, scale: float) -> "Ranked":
        """Multiply any weights by `scale`."""
        if self.mass is None or self.weights is None:
            return self
        return Ranked(self.values, self.mass * scale, self.weights * scale)

    def at_most(self, thresholds: Floats) -> Array:
        """Count the rows that score no more than each threshold."""
        return self._rows(np.searchsorted(self.values, thresholds, "right"))

    def under(self, thresholds: Floats) -> Array:
        """Count the rows that score less than each threshold."""
        return self._rows(np.searchsorted(self.values, thresholds))

    def running(self) -> Array:
        """Count the rows before each of `values`, and then all of them."""
        return self._rows(np.arange(len(self.values) + 1))

    def beaten_by(self, keys: Floats) -> Floats:
        """Count the rows under each of the rising `keys`, ties counting half."""
        beaten = np.empty(len(keys))
        ends = np.searchsorted(self.values, keys[_WINDOW::_WINDOW], "right").tolist()
        starts = np.searchsorted(self.values, keys[::_WINDOW]).tolist()
        for i, (start, end) in enumerate(zip(starts, [*ends, len(self.values)], strict=False)):
            span = slice(i * _WINDOW, (i + 1) * _WINDOW)
            window, some = self.values[start:end], keys[span]
            under = window.searchsorted(some)
            beaten[span] = self._rows(start + under)
            if len(window) and (window.take(under, mode="clip") == some).any():
                beaten[span] += self._rows(start + window.searchsorted(some, "right"))
                beaten[span] /= 2
        return beaten

    def _rows(self, places: Ints) -> Array:
        return places if self.mass is None else self._running[places]

    @cached_property
    def _running(self) -> Array:
        dtype = np.int64 if self.weights is None else np.float64
        return np.concatenate([[0], np.cumsum(np.asarray(self.mass, dtype))])


def area(negative: Ranked, positive: Ranked) -> float:
    """Return the share of pairs that the scores order rightly; NaN if a class has no rows."""
    pairs = negative.size * positive.size
    fewer, more = sorted([positive, negative], key=lambda ranked: len(ranked.values))

    def wins_of(span: slice) -> float:
        beaten = more.beaten_by(fewer.values[span])
        return float(beaten.sum() if fewer.mass is None else beaten @ fewer.mass[span])

    half = len(fewer.values) // 2
    wins = sum(_both(wins_of, slice(half), slice(half, None), len(fewer.values)))
    return float(ratio(wins if fewer is positive else pairs - wins, float(pairs)))


def variance_of_mean(values: Floats, mass: Floats | None, weights: Floats | None) -> float:
    """Return one class's part of DeLong's variance, given its placements; NaN for one row.

    With sampling weights it is the linearised variance of their weighted mean.
    """
    nobs, squares = (
        _nobs(len(values), mass, weights),
        (values - np.average(values, weights=mass)) ** 2,
    )
    if mass is not None and weights is not None:
        squares *= weights * (nobs / mass.sum())
    return float(np.average(squares, weights=mass) / (nobs - 1)) if nobs > 1 else np.nan


def _nobs(n_rows: int, mass: Floats | None, weights: Floats | None) -> int:
    if mass is None:
        return n_rows
    return round(float(mass.sum() if weights is None else (mass / weights).sum()))
