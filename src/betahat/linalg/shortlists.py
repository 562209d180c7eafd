"""Ways to shortlist the points nearest a query: a k-d tree, and brute force by matrix products.

A shortlist is approximate, but comes with a lower bound on the squared distance of every point that
it leaves out. `search` measures the listed points, and asks for more where that bound is too low.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats, Ints

MISMATCH = 2.0  # the squared distance between the indicators of two levels

_WORD = 8  # booleans that are tested at once, as one 64-bit integer
_LEVEL_SPACING = 8.0  # between levels in a tree: so wide that a query's own level comes first
_GRID_BITS = 16  # NumPy sorts keys this short by radix


@dataclass(frozen=True, eq=False)
class PointSet:
    """Rows of numbers, (n, d), and of factor codes, (n, f)."""

    numbers: Floats
    codes: Ints

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Ints) -> "PointSet":
        """Copy some rows."""
        return PointSet(self.numbers.take(rows, axis=0), self.codes.take(rows, axis=0))


# Given queries and a width, returns the (queries, width) points listed, and the lower bounds.
Shortlist: TypeAlias = Callable[[PointSet, int], tuple[Ints, Floats]]


@dataclass(frozen=True, eq=False)
class KdTree:
    """A k-d tree. With factors, it is exact only among points with all the query's levels."""

    tree: Any
    order: Ints

    @classmethod
    def of(cls, points: PointSet) -> "KdTree":
        """Build the tree."""
        from scipy.spatial import cKDTree

        order = spatial_order(points)
        coordinates = _coordinates(points.take(order))
        return cls(cKDTree(coordinates, 32, balanced_tree=False, compact_nodes=False), order)

    def shortlist(self, queries: PointSet, width: int) -> tuple[Ints, Floats]:
        """List the `width` nearest points, 2 or more. It is fastest in `spatial_order`."""
        listed, lower_bound = self.nearest(queries, width)
        return listed, np.minimum(lower_bound, MISMATCH) if queries.codes.size else lower_bound

    def nearest(self, queries: PointSet, width: int) -> tuple[Ints, Floats]:
        """Shortlist, with a lower bound that holds only for points of the query's own levels."""
        distances, places = self.tree.query(_coordinates(queries), width)
        return self.order.take(places), distances[:, -1] ** 2


@dataclass(frozen=True, eq=False)
class KdTreePair:
    """For rare levels: the nearest points of a query's own levels, and the nearest of any."""

    with_levels: KdTree
    without: KdTree
    numbers: Floats

    @classmethod
    def of(cls, points: PointSet, with_levels: KdTree) -> "KdTreePair":
        """Build the second tree, of the numbers alone."""
        return cls(with_levels, KdTree.of(_without_levels(points)), points.numbers)

    def shortlist(self, queries: PointSet, width: int) -> tuple[Ints, Floats]:
        """List `width` distinct points, of which half are the nearest of the query's levels."""
        own, own_bound = self.with_levels.nearest(queries, width // 2)
        near, _ = self.without.nearest(_without_levels(queries), width)
        both = np.hstack([own, near])
        order = np.argsort(both, axis=1, kind="stable")
        is_new = np.empty(both.shape, bool)
        repeats = np.diff(np.take_along_axis(both, order, 1), axis=1, prepend=-1) == 0
        np.put_along_axis(is_new, order, ~repeats, 1)
        listed = both[is_new & (is_new.cumsum(axis=1) <= width)].reshape(-1, width)
        # Any point that is nearer in its numbers than the last one listed is listed too.
        gaps = self.numbers.take(listed[:, -1], axis=0) - queries.numbers
        return listed, np.minimum(own_bound, MISMATCH + np.einsum("ij,ij->i", gaps, gaps))


def _without_levels(points: PointSet) -> PointSet:
    return PointSet(points.numbers, points.codes[:, :0])


def _coordinates(points: PointSet) -> Floats:
    if not points.codes.size:
        return points.numbers
    return np.hstack([points.numbers, _LEVEL_SPACING * points.codes])


def spatial_order(points: PointSet) -> Ints:
    """Order rows along a Z-curve through a coarse grid, so that near ones are near in memory."""
    columns = _coordinates(points)[:, :_GRID_BITS]
    n_rows, n_columns = columns.shape
    bits = _GRID_BITS // n_columns
    steps = np.arange(2**bits, dtype=np.uint16)
    spaced = np.bitwise_or.reduce([(steps >> bit & 1) << bit * n_columns for bit in range(bits)])
    sample = np.sort(columns[:: max(1, n_rows // 1000)], axis=0)
    lows, highs = sample[len(sample) // 100], sample[-1 - len(sample) // 100]
    scales = steps[-1] / np.maximum(highs - lows, 1e-100)
    cells = np.zeros(n_rows, np.uint16)
    for start in range(0, n_rows, 16_384):
        rows = slice(start, start + 16_384)
        for j in range(n_columns):
            step = ((columns[rows, j] - lows[j]) * scales[j]).clip(0, steps[-1])
            cells[rows] |= spaced.take(step.astype(np.intp)) << j
    return np.argsort(cells, kind="stable")


@dataclass(frozen=True, eq=False)
class BruteForce:
    """Every point scored by |p|² − 2p·q, less a margin that covers the product's rounding.

    The margin is in proportion to each point's own |p|², so an outlier does not loosen the others'.
    """

    matrix: Array  # a row a point: centred numbers, indicators, then |p|² less its margin
    order: Ints  # shuffled, so that the first rows give a fair bound however the data is sorted
    centre: Floats
    as_indicators: dict[int, int]  # the number of levels of each factor held as indicators
    as_codes: dict[int, Ints]  # the codes of each other factor
    margin: float

    @classmethod
    def of(cls, points: PointSet, dtype: type[np.floating[Any]]) -> "BruteForce":
        """Prepare the points for products in `dtype`."""
        order = np.random.default_rng(0).permutation(len(points))
        order = np.pad(order, (0, -len(order) % _WORD))  # with rows that are never listed
        levels = dict(enumerate((points.codes.max(axis=0) + 1).tolist()))
        as_indicators = {j: count for j, count in levels.items() if count <= tuning.KNN_INDICATORS}
        as_codes = {j: points.codes[order, j] for j in levels if j not in as_indicators}
        columns = points.numbers.shape[1] + sum(as_indicators.values()) + 1
        margin = 2 * (columns + len(levels) + 8) * float(np.finfo(dtype).eps)
        centre = np.median(points.numbers[order[:1000]], axis=0)
        matrix = np.zeros((len(order), columns), dtype)
        scan = cls(matrix, order, centre, as_indicators, as_codes, margin)
        for start in range(0, len(order), 2048):
            rows = matrix[start : start + 2048]
            rows[:, -1] = scan._embed(points.take(order[start : start + 2048]), rows)
        matrix[len(points) :, -1] = np.finfo(dtype).max / 2
        return scan

    def _embed(self, points: PointSet, out: Array) -> Floats:
        """Fill all but the last column of `out`; return the squared lengths less their margin."""
        # Clipping prevents overflow, and only shortens distances, so lower bounds still hold.
        limit = float(np.finfo(out.dtype).max) ** 0.4
        centred = points.numbers - self.centre
        centred.clip(-limit, limit, out=centred)
        start = centred.shape[1]
        out[:, :start] = centred
        for factor, count in self.as_indicators.items():
            out[:, start : start + count] = points.codes[:, [factor]] == np.arange(count)
            start += count
        lengths: Floats = np.einsum("ij,ij->i", centred, centred)
        return lengths * (1 - self.margin)

    def shortlist(self, queries: PointSet, width: int) -> tuple[Ints, Floats]:
        """List the `width` points that score lowest."""
        left = np.ones((len(queries), self.matrix.shape[1]), self.matrix.dtype)
        lengths = self._embed(queries, left)
        left[:, :-1] *= -2
        parts = [
            self._lowest(
                left[at : at + tuning.KNN_TILE_QUERIES],
                queries.codes[at : at + tuning.KNN_TILE_QUERIES],
                width,
            )
            for at in range(0, len(queries), tuning.KNN_TILE_QUERIES)
        ]
        places, bounds = (np.concatenate(part) for part in zip(*parts, strict=True))
        mismatches = MISMATCH * queries.codes.shape[1] * (1 - self.margin)
        underflow = left.shape[1] * float(np.finfo(left.dtype).tiny)
        return self.order.take(places), lengths + bounds + (mismatches - underflow)

    def _score(self, left: Array, codes: Ints, start: int, out: Array) -> Array:
        span = slice(start, start + out.shape[1])
        np.matmul(left, self.matrix[span].T, out=out)
        for factor, known in self.as_codes.items():
            out.ravel()[np.flatnonzero(codes[:, [factor]] == known[span])] -= MISMATCH
        return out

    def _lowest(self, left: Array, codes: Ints, width: int) -> tuple[Ints, Array]:
        """Return the places of each query's lowest scores, and the highest of those scores."""
        n_queries, n_points = len(left), len(self.matrix)
        seen = min(n_points, _WORD * max(16, width // 2))
        scores = self._score(left, codes, 0, np.empty((n_queries, seen), left.dtype))
        scores, places = _keep_lowest(scores, np.broadcast_to(np.arange(seen), scores.shape), width)
        while seen < n_points:
            # Each round sees three times the points so far, so about 3 * width pass the bound.
            span = range(seen, min(n_points, 4 * seen), tuning.KNN_TILE_POINTS)
            hits = self._under(scores.max(axis=1, keepdims=True), left, codes, span)
            scores, places = _keep_lowest(*_with_hits(scores, places, *hits), width)
            seen = span.stop
        return places, scores.max(axis=1)

    def _under(
        self, bound: Array, left: Array, codes: Ints, span: range
    ) -> tuple[Ints, Ints, Array]:
        """Return the query, place and score of each pair in `span` that scores under `bound`."""
        buffer = np.empty(len(left) * tuning.KNN_TILE_POINTS, left.dtype)
        words, runs, sizes = [], [], []
        with np.errstate():  # restores the buffer size on leaving
            # With a buffer longer than a row, NumPy would copy `bound` out to the tile's size.
            np.setbufsize(tuning.KNN_TILE_POINTS // 2)
            for start in span:
                sizes.append(min(tuning.KNN_TILE_POINTS, span.stop - start))
                tile = buffer[: len(left) * sizes[-1]].reshape(len(left), -1)
                flags = self._score(left, codes, start, tile) < bound
                words.append((flags.view(np.uint64) != 0).ravel().nonzero()[0])
                runs.append(tile.reshape(-1, _WORD).take(words[-1], axis=0))
        found = [len(some) for some in words]
        owners, firsts = np.divmod(_WORD * np.concatenate(words), np.repeat(sizes, found))
        firsts += np.repeat(span, found)
        scores = np.concatenate(runs)
        hits = np.flatnonzero(scores < bound[owners])
        run = hits // _WORD
        return owners[run], firsts[run] + hits % _WORD, scores.take(hits)


def _keep_lowest(scores: Array, places: Ints, width: int) -> tuple[Array, Ints]:
    lowest = np.argpartition(scores, width - 1, axis=1)[:, :width]
    return np.take_along_axis(scores, lowest, 1), np.take_along_axis(places, lowest, 1)


def _with_hits(
    scores: Array, places: Ints, owners: Ints, hit_places: Ints, hit_scores: Array
) -> tuple[Array, Ints]:
    """Append hits to their queries' rows, padding with scores that are never kept."""
    order = np.argsort(owners.astype(np.uint16), kind="stable")
    counts = np.bincount(owners, minlength=len(scores))
    filled = np.arange(counts.max()) < counts[:, None]
    new_scores = np.full(filled.shape, np.inf, scores.dtype)
    new_places = np.zeros(filled.shape, np.intp)
    new_scores[filled], new_places[filled] = hit_scores[order], hit_places[order]
    return np.hstack([scores, new_scores]), np.hstack([places, new_places])
