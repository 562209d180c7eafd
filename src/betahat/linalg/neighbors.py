"""Exact nearest neighbours, with every tie.

Identical training rows are collapsed into one *point*, so a vote never lists them one by one.
Each query gets a shortlist, which is measured in float64. A query whose shortlist may have missed
a neighbour or a tie gets a longer one, until it is every point.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any, Literal

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.errors import DataError, counted
from betahat.linalg.shortlists import (
    MISMATCH,
    BruteForce,
    KdTree,
    KdTreePair,
    PointSet,
    Shortlist,
    spatial_order,
)

_EPS = float(np.finfo(np.float64).eps)
_LARGEST = 1e150  # squares of larger numbers overflow


@dataclass(frozen=True, eq=False)
class NeighborLists:
    """The neighbours of some queries. Entries `offsets[i]:offsets[i + 1]` belong to `queries[i]`.

    They run from the nearest, and exact ties come in an order that ignores the training rows'.
    """

    queries: Ints  # rows of the block that was searched
    offsets: Ints
    indices: Ints  # points; or training rows, from `NeighborIndex.query`
    counts: Ints  # the training rows that each entry stands for
    squared: Floats  # squared distances
    rounding: Floats  # how far rounding may have moved each of them

    def owners(self) -> Ints:
        """Return each entry's place in `queries`."""
        return np.repeat(np.arange(len(self.queries)), np.diff(self.offsets))

    def cut(self, k: int) -> "NeighborLists":
        """Return what a search for `k`, no more than the k searched for, would have found."""
        return self._where(self._within(k)[0])

    def total(self, values: Any) -> Floats:
        """Sum over each query's neighbours the `values` of `NeighborIndex.collapse`."""
        from scipy.sparse import csr_array, issparse

        entries = (np.ones(len(self.indices)), self.indices, self.offsets)
        sums = csr_array(entries, shape=(len(self.queries), values.shape[0])) @ values
        return np.asarray(sums.toarray() if issparse(sums) else sums)

    def _within(self, k: int) -> tuple[Bools, Floats]:
        """Mark the entries that may be as near as the k-th row, and bound that row's distance."""
        starts, sizes = self.offsets[:-1], np.diff(self.offsets)
        running = np.cumsum(self.counts)
        kth = np.searchsorted(running, running[starts] - self.counts[starts] + k)
        nearest = self.squared <= np.repeat(self.squared[kth], sizes)
        radius = np.maximum.reduceat((self.squared + self.rounding) * nearest, starts)
        return self.squared - self.rounding <= np.repeat(radius, sizes), radius

    def _where(self, keep: Bools) -> "NeighborLists":
        """Keep the marked entries, and the queries that have any."""
        sizes = np.add.reduceat(keep, self.offsets[:-1], dtype=np.intp)
        kept = np.flatnonzero(keep)
        entries: tuple[Array, ...] = (self.indices, self.counts, self.squared, self.rounding)
        return NeighborLists(
            self.queries[sizes > 0], _offsets(sizes[sizes > 0]), *(x.take(kept) for x in entries)
        )


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """Training rows ready for searching, from any number of threads. See `build_index`."""

    points: PointSet  # the distinct rows
    keys: Array  # a hash of each point
    counts: Ints  # the rows at each point
    rows: Ints  # the training rows, grouped by point
    magnitudes: Floats
    tree: KdTree | None
    total_counts: Ints  # the rows at each point, each as often as its count
    _built: dict[type, BruteForce | KdTreePair] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        # A lock cannot be pickled, and the rest is rebuilt on demand.
        kept = (self.points, self.keys, self.counts, self.rows, self.magnitudes, self.tree)
        return NeighborIndex, (*kept, self.total_counts)

    def collapse(self, values: Any) -> Any:
        """Sum `values`, a dense or sparse array with a row for each training row, by point."""
        from scipy.sparse import csr_array

        if (self.rows[1:] > self.rows[:-1]).all() and len(self.points) == len(self.rows):
            return values
        entries = (np.ones(len(self.rows)), self.rows, _offsets(self.counts))
        return csr_array(entries, shape=(len(self.points), len(self.rows))) @ values

    def search(self, numbers: Floats, codes: Ints | None, k: int) -> Iterator[NeighborLists]:
        """Find the points within each query's k-th distance, in pieces of bounded size.

        Each query is in exactly one piece. A code that no training row has mismatches them all.
        A tree is fastest on many queries at once, as they then share its leaves.
        """
        if k > len(self.rows) and k > (total := int(self.total_counts.sum())):
            raise DataError(f"k={k} is more than the {counted(total, 'training row')}. Lower k.")
        queries = _checked(numbers, codes)
        pending = spatial_order(queries) if self.tree and len(queries) else np.arange(len(queries))
        for prepare, width in self._attempts(k):
            if not len(pending):
                return
            shortlist, incomplete = prepare(), []
            step = max(1, tuning.KNN_PAIRS // width)
            for start in range(0, len(pending), step):
                rows = pending[start : start + step]
                some = queries.take(rows)
                found, is_complete = self._confirm(some, rows, *shortlist(some, width), k)
                incomplete.append(rows[~is_complete])
                if is_complete.any():
                    yield found
            pending = np.concatenate(incomplete)

    def query(self, numbers: Floats, codes: Ints | None, k: int) -> NeighborLists:
        """List every training row within each query's k-th distance, in the queries' order.

        The result is as long as the ties make it; `search` is the way to vote in bounded memory.
        """
        none = np.empty(0, np.intp)
        parts: list[tuple[Array, ...]] = [(none, none, np.empty(0), np.empty(0))]
        parts += [
            (found.queries[found.owners()], found.indices, found.squared, found.rounding)
            for found in self.search(numbers, codes, k)
        ]
        owners, points, squared, rounding = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        counts = self.counts[points[order]]
        entries = np.repeat(order, counts)
        within = np.arange(len(entries)) - np.repeat(_offsets(counts)[:-1], counts)
        return NeighborLists(
            np.arange(len(numbers)),
            _offsets(np.bincount(owners[entries], minlength=len(numbers))),
            self.rows[_offsets(self.counts)[points[entries]] + within],
            np.ones(len(entries), np.intp),
            squared[entries],
            rounding[entries],
        )

    def _attempts(self, k: int) -> Iterator[tuple[Callable[[], Shortlist], int]]:
        """Yield ways to shortlist, from the cheapest to the most certain, each with its width."""
        n_points, tree = len(self.points), self.tree
        width = k + 1
        if tree is not None:
            has_factors = bool(self.points.codes.size)
            # With factors, a longer list from the tree cannot reach other levels.
            longest = 8 * width if has_factors else max(width, n_points // 16)
            while width <= min(longest, n_points // 2):
                yield lambda: tree.shortlist, width
                if has_factors and self.points.numbers.size:
                    yield partial(self._cached, KdTreePair, KdTreePair.of, tree), 2 * width
                width *= 4
        dtype: type[np.floating[Any]] = np.float32
        width += 3 + k // 8
        while width <= n_points // 4:
            yield partial(self._cached, dtype, BruteForce.of, dtype), width
            dtype, width = np.float64, 8 * width
        yield lambda: _all_points, n_points

    def _cached(
        self, key: type, build: Callable[..., BruteForce | KdTreePair], setting: Any
    ) -> Shortlist:
        """Build a way to shortlist when a query first needs it."""
        with self._lock:
            if key not in self._built:
                self._built[key] = build(self.points, setting)
            return self._built[key].shortlist

    def _confirm(
        self, queries: PointSet, rows: Ints, listed: Ints, lower_bound: Floats, k: int
    ) -> tuple[NeighborLists, Bools]:
        """Find which queries' shortlists are certainly complete, and return their neighbours."""
        # The most that storing and standardising can have moved a difference in each column.
        noise = tolerances.TEXT_ROUNDING * (self.magnitudes + 2 * np.abs(queries.numbers))
        relative = _EPS * (queries.numbers.shape[1] + 8)
        squared, drift = self._measure(queries, listed, noise)
        disordered = np.unique((squared[:, 1:] <= squared[:, :-1]).nonzero()[0])
        order = np.lexsort((self.keys[listed[disordered]], squared[disordered]))
        for values in (listed, squared, drift):
            values[disordered] = np.take_along_axis(values[disordered], order, axis=1)
        found = NeighborLists(
            rows,
            np.arange(len(rows) + 1) * listed.shape[1],
            listed.ravel(),
            self.total_counts.take(listed.ravel()),
            squared.ravel(),
            (2 * drift + relative * squared).ravel(),
        )
        keep, radius = found._within(k)
        # A point at a squared distance x may be tied if x − rounding(x) ≤ radius. Solve for x.
        spread = np.sqrt(np.einsum("ij,ij->i", noise, noise))
        is_complete = lower_bound > (spread + np.sqrt(spread**2 + radius)) ** 2 * (1 + 4 * relative)
        return found._where(keep & np.repeat(is_complete, listed.shape[1])), is_complete

    def _measure(self, queries: PointSet, listed: Ints, noise: Floats) -> tuple[Floats, Floats]:
        """Return the squared distances to the listed points, and the sums of |difference|·noise."""
        squared, drift = np.empty(listed.shape), np.empty(listed.shape)
        pairs = max(1, tuning.KNN_DIFFERENCES // max(1, noise.shape[1] + queries.codes.shape[1]))
        step = max(1, pairs // listed.shape[1])
        for top in range(0, len(listed), step):
            rows = slice(top, top + step)
            for left in range(0, listed.shape[1], pairs):
                tile = rows, slice(left, left + pairs)
                near = self.points.take(listed[tile])
                gaps = np.subtract(near.numbers, queries.numbers[rows, None], out=near.numbers)
                squared[tile] = np.einsum("ijk,ijk->ij", gaps, gaps)
                drift[tile] = np.einsum("ijk,ik->ij", np.abs(gaps, out=gaps), noise[rows])
                if near.codes.size:
                    differs = near.codes != queries.codes[rows, None]
                    squared[tile] += MISMATCH * differs.sum(axis=2)
        return squared, drift


def build_index(
    numbers: Floats,
    codes: Ints | None = None,
    *,
    magnitudes: Floats | None = None,
    counts: Floats | None = None,
    method: Literal["auto", "tree", "scan"] = "auto",
) -> NeighborIndex:
    """Prepare training rows for exact neighbour searches.

    Parameters
    ----------
    numbers : (n, d) array
        Finite coordinates. The index may keep this array, and never writes to it.
    codes : (n, f) array, optional
        Factor codes from 0. Each factor that differs adds 2 to a squared distance.
    magnitudes : (d,) array, optional
        For standardised columns, |centre| / scale. It tells how much rounding they carry, and
        distances that differ by no more than that are ties.
    counts : (n,) array, optional
        How many times each row occurred, as whole numbers from 1.
    method
        How to shortlist. The answers are the same.
    """
    points = _checked(numbers, codes)
    if not len(points):
        raise DataError("There are no training rows to search for neighbours.")
    points, keys, sizes, rows = _distinct(points)
    total_counts = sizes
    if counts is not None:
        total_counts = np.add.reduceat(counts[rows].astype(np.intp), _offsets(sizes)[:-1])
    n_numbers, n_factors = points.numbers.shape[1], points.codes.shape[1]
    few = n_numbers <= tuning.KNN_TREE_COLUMNS and n_factors <= tuning.KNN_TREE_COLUMNS
    wants_tree = few if method == "auto" else method == "tree"
    tree = KdTree.of(points) if wants_tree and len(points) > 1 else None
    magnitudes = np.zeros(n_numbers) if magnitudes is None else np.abs(magnitudes)
    return NeighborIndex(points, keys, sizes, rows, magnitudes, tree, total_counts)


def _checked(numbers: Floats, codes: Ints | None) -> PointSet:
    numbers = np.ascontiguousarray(numbers, np.float64)
    if not -_LARGEST <= numbers.min(initial=0) <= numbers.max(initial=0) <= _LARGEST:
        raise DataError(
            f"Distances cannot be measured with values that are missing or beyond ±{_LARGEST:g}. "
            "Drop those rows or rescale the column."
        )
    if codes is None:
        codes = np.empty((len(numbers), 0), np.int32)
    return PointSet(numbers, np.ascontiguousarray(codes, np.int32))


def _distinct(points: PointSet) -> tuple[PointSet, Array, Ints, Ints]:
    """Return the distinct rows, their hashes and counts, and the row numbers grouped by them."""
    rng = np.random.default_rng(0)
    keys = np.zeros(len(points), np.uint64)
    for values in (points.numbers, points.codes):
        if values.size:
            words = values.view(np.uint32)
            keys += np.einsum(
                "ij,j->i", words, rng.integers(2**64, size=words.shape[1], dtype="u8")
            )
    ordered = np.sort(keys)
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    if not len(repeats):
        return points, keys, np.ones(len(points), np.intp), np.arange(len(points))
    rows = np.argsort(keys, kind="stable")
    is_first = np.ones(len(points), bool)
    for start in range(0, len(repeats), 8192):
        # Equal hashes almost always mean equal rows, but exactness needs the comparison.
        some = repeats[start : start + 8192]
        one, other = points.take(rows[some]), points.take(rows[some + 1])
        differs = np.hstack([one.numbers != other.numbers, one.codes != other.codes])
        is_first[some + 1] = differs.any(axis=1)
    firsts = np.flatnonzero(is_first)
    return points.take(rows[firsts]), ordered[firsts], np.diff(firsts, append=len(rows)), rows


def _all_points(queries: PointSet, width: int) -> tuple[Ints, Floats]:
    return np.tile(np.arange(width), (len(queries), 1)), np.full(len(queries), np.inf)


def _offsets(sizes: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(sizes)])
