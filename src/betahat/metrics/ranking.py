"""Scores sorted within each class, and their rank statistics: AUC, KS and gains."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.workers import in_parallel
from betahat.metrics.arithmetic import UNWEIGHTED, RowWeights, ratio

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class UnsortedScores(NamedTuple):
    """The scores of one class and their weights, in pieces. Merging joins the lists."""

    pieces: list[Array]
    weights: list[RowWeights]

    def sort(self) -> "SortedScores":
        """Join the pieces in ascending order."""
        values = np.concatenate(self.pieces, dtype=np.float64)
        if self.weights[0].total is None:
            values.sort()
            return SortedScores(values)
        order, columns = np.argsort(values), zip(*self.weights, strict=True)
        weights = RowWeights(*(None if x[0] is None else np.concatenate(x) for x in columns))
        return SortedScores(values[order], weights.at(order))


class ClassScores(NamedTuple):
    """All that an exact ROC curve needs: 8 bytes a row, or 16 with counts."""

    negative: UnsortedScores
    positive: UnsortedScores

    def sort(self) -> tuple["SortedScores", "SortedScores"]:
        """Sort both classes, in parallel if they are large. Weights are scaled to a mean of one."""
        n_rows = sum(len(piece) for scores in self for piece in scores.pieces)
        negatives, positives = _both(UnsortedScores.sort, self.negative, self.positive, n_rows)
        if negatives.weights.sampling is None:
            return negatives, positives
        scale = (negatives.nobs + positives.nobs) / (negatives.size + positives.size)
        return negatives.rescaled(scale), positives.rescaled(scale)


def _both(work: Callable[[_In], _Out], one: _In, other: _In, n_rows: int) -> tuple[_Out, _Out]:
    if n_rows < tuning.RANKING_THREADED_ROWS:
        return work(one), work(other)
    first, second = in_parallel([partial(work, one), partial(work, other)], 2)
    return first, second


def class_scores(events: Bools, score: Array, weights: RowWeights = UNWEIGHTED) -> ClassScores:
    """Split scores, none of them NaN, by whether their row is of the positive class."""
    spans = [
        slice(start, start + tuning.RANKING_PIECE_ROWS)
        for start in range(0, max(1, len(score)), tuning.RANKING_PIECE_ROWS)
    ]

    def where(keep: Bools) -> UnsortedScores:
        own = UNWEIGHTED
        if weights.total is not None:
            keep = keep & (weights.total > 0)
            own = weights.at(np.flatnonzero(keep))
        return UnsortedScores([score[span].compress(keep[span]) for span in spans], [own])

    return ClassScores(where(~events), where(events))


@dataclass(frozen=True, eq=False)
class SortedScores:
    """One class's scores in ascending order. Rows are counted with their weights."""

    values: Floats
    weights: RowWeights = UNWEIGHTED

    @cached_property
    def size(self) -> float:
        """The number of rows, or their total weight."""
        return len(self.values) if self.weights.total is None else self._cumulative[-1].item()

    @property
    def nobs(self) -> int:
        """The number of rows, whatever their weights."""
        return self.weights.nobs(len(self.values))

    def rescaled(self, scale: float) -> "SortedScores":
        """Multiply the weights by `scale`."""
        scaled = (None if x is None else x * scale for x in self.weights)
        return SortedScores(self.values, RowWeights(*scaled))

    def at_most(self, thresholds: Floats) -> Array:
        """Count the rows that score no more than each threshold."""
        return self.before(np.searchsorted(self.values, thresholds, "right"))

    def under(self, thresholds: Floats) -> Array:
        """Count the rows that score less than each threshold."""
        return self.before(np.searchsorted(self.values, thresholds))

    def midranks(self, keys: Floats) -> Floats:
        """Count the rows under each of the ascending `keys`, ties counting half."""
        ranks = np.empty(len(keys))
        ends = np.searchsorted(
            self.values, keys[tuning.RANKING_WINDOW :: tuning.RANKING_WINDOW], "right"
        ).tolist()
        starts = np.searchsorted(self.values, keys[:: tuning.RANKING_WINDOW]).tolist()
        for i, (start, end) in enumerate(zip(starts, [*ends, len(self.values)], strict=False)):
            span = slice(i * tuning.RANKING_WINDOW, (i + 1) * tuning.RANKING_WINDOW)
            window, some = self.values[start:end], keys[span]
            under = window.searchsorted(some)
            ranks[span] = self.before(start + under)
            if len(window) and (window.take(under, mode="clip") == some).any():
                ranks[span] += self.before(start + window.searchsorted(some, "right"))
                ranks[span] /= 2
        return ranks

    def before(self, places: Ints) -> Array:
        """Count the rows before each of these places in `values`."""
        return places if self.weights.total is None else self._cumulative[places]

    @cached_property
    def _cumulative(self) -> Array:
        dtype = np.int64 if self.weights.sampling is None else np.float64
        return np.concatenate([[0], np.cumsum(np.asarray(self.weights.total, dtype))])


def area_under_curve(negative: SortedScores, positive: SortedScores) -> float:
    """Return the share of pairs that the scores order rightly; NaN if a class has no rows."""
    pairs = negative.size * positive.size
    fewer, more = sorted([positive, negative], key=lambda scores: len(scores.values))

    def wins_of(span: slice) -> float:
        below, total = more.midranks(fewer.values[span]), fewer.weights.total
        return float(below.sum() if total is None else below @ total[span])

    half = len(fewer.values) // 2
    wins = sum(_both(wins_of, slice(half), slice(half, None), len(fewer.values)))
    return float(ratio(wins if fewer is positive else pairs - wins, float(pairs)))


def delong_variance(placements: Floats, weights: RowWeights) -> float:
    """Return one class's part of DeLong's variance; NaN for one row.

    With sampling weights it is the linearised variance of the placements' weighted mean.
    """
    nobs, (total, sampling) = weights.nobs(len(placements)), weights
    squares = (placements - np.average(placements, weights=total)) ** 2
    if total is not None and sampling is not None:
        squares *= sampling * (nobs / total.sum())
    return float(np.average(squares, weights=total) / (nobs - 1)) if nobs > 1 else np.nan


def ks_statistic(negatives: SortedScores, positives: SortedScores) -> float:
    """Return the widest gap between the two classes' distribution functions."""
    # The gap is widest just before or just after a step of either, so use the one with fewer.
    fewer, more = sorted([negatives, positives], key=lambda scores: len(scores.values))
    own = fewer.before(np.arange(len(fewer.values) + 1)) / fewer.size
    other = more.at_most(fewer.values) / more.size
    widest = max((own[1:] - other).max(), 0.0)
    # The gap before a step is at most `other - own[:-1]`, so few places need a second search.
    places = np.flatnonzero(other - own[:-1] > widest)
    return float((more.under(fewer.values[places]) / more.size - own[places]).max(initial=widest))


def gains_columns(negatives: SortedScores, positives: SortedScores, bins: int) -> dict[str, Any]:
    """Cut the rows into equal shares from the highest score down, and count each one's events.

    Tied rows that straddle a cut are divided in proportion, which averages over their orders.
    """
    size, shares = negatives.size + positives.size, np.arange(1, bins + 1) / bins
    below = size * np.arange(bins - 1, -1, -1) / bins
    # A cut between two rows belongs to the higher, even when weights have been rounded.
    cuts = _lowest_scores_above(negatives, positives, below + size * 1e-12)
    under, tied = positives.under(cuts), positives.at_most(cuts) - positives.under(cuts)
    all_under = under + negatives.under(cuts)
    all_tied = positives.at_most(cuts) + negatives.at_most(cuts) - all_under
    found = positives.size - under - tied * np.clip((below - all_under) / all_tied, 0, 1)
    events, gain = np.diff(found, prepend=0), found / positives.size
    return {
        "bin": np.arange(1, bins + 1),
        "share": shares,
        "min_score": cuts,
        "n": np.full(bins, size / bins),
        "events": events,
        "rate": events / (size / bins),
        "lift": events / (positives.size / bins),
        "gain": gain,
        "cumulative_lift": gain / shares,
    }


def _lowest_scores_above(negatives: SortedScores, positives: SortedScores, sizes: Floats) -> Floats:
    """Find the lowest score that more than each of `sizes` rows are at or under, by bisection."""
    found = np.full(len(sizes), np.inf)
    for side in (negatives, positives):
        low, high = np.zeros(len(sizes), np.intp), np.full(len(sizes), len(side.values))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            scores = side.values.take(middle, mode="clip")
            is_above = negatives.at_most(scores) + positives.at_most(scores) > sizes
            found = np.where(is_above, np.minimum(found, scores), found)
            high = np.where(is_open & is_above, middle, high)
            low = np.where(is_open & ~is_above, middle + 1, low)
    return found
