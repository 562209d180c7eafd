"""Each class's size, mean and scatter: all that the Gaussian classifiers need of the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import Coded, SparseColumns
from betahat.solvers.basis import require_no_overflow

# Overflow is checked for once, in the merged moments.
_allow_overflow = np.errstate(over="ignore", invalid="ignore")


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """Moments of some columns by class. The scatter is about each class's own mean.

    Its shape is (columns, columns) when "pooled" over the classes, (classes, columns, columns)
    when "full", and (classes, columns) when "diagonal".
    """

    kind: Literal["pooled", "full", "diagonal"]
    sizes: Floats
    means: Floats  # (classes, columns); arbitrary for a class with no rows
    scatter: Floats

    @_allow_overflow
    def merge(self, other: "ClassMoments") -> "ClassMoments":
        """Add other rows, without cancellation however far apart their means are."""
        sizes = self.sizes + other.sizes
        shares = _ratio(other.sizes, sizes)
        gaps = other.means - self.means
        scatter = _products(self.kind, gaps, self.sizes * shares)
        scatter += self.scatter
        scatter += other.scatter
        means = np.where(self.sizes[:, None] > 0, self.means + shares[:, None] * gaps, other.means)
        return ClassMoments(self.kind, sizes, means, scatter)

    @property
    def df(self) -> float:
        """The pooled variance's divisor: the rows less the classes."""
        return float(self.sizes.sum() - np.count_nonzero(self.sizes))

    def require_finite(self) -> None:
        """Refuse columns whose squares overflowed."""
        require_no_overflow(self.scatter)

    def pooled_variances(self) -> Floats:
        """Return each column's variance within classes; zero if no class has a second row."""
        squares = self.scatter if self.kind == "diagonal" else self.scatter.diagonal(0, -2, -1)
        return np.asarray(np.atleast_2d(squares).sum(axis=0) / (self.df if self.df > 0 else np.inf))

    def between_variances(self) -> Floats:
        """Return the variance over all rows of each column's class mean."""
        shares = self.sizes / self.sizes.sum()
        gaps = self.means - self.means[shares.argmax()]
        return np.asarray(shares @ (gaps - shares @ gaps) ** 2)


@_allow_overflow
def pooled_moments(n_classes: int, block: Block) -> ClassMoments:
    """Summarise a block whose first column is the constant, leaving its factors as codes."""
    moments, squares = _pooled(n_classes, block)
    # The last entry is for the columns that the block leaves out.
    cancelled = np.append(
        moments.scatter.diagonal() < tolerances.CLASS_MEANS_LEAST_LEFT * squares, False
    )
    numeric = [part.places for part in block.coded if not _is_indicators(part)]
    if cancelled[np.concatenate([block.places[1:], *numeric])].any():
        shifted, origins = _from_class_origins(n_classes, block, cancelled)
        moments, _ = _pooled(n_classes, shifted)
        moments.means[:] += origins.toarray()
    return moments


def _from_class_origins(n_classes: int, block: Block, cancelled: Bools) -> tuple[Block, Block]:
    """Subtract from each row one row of its own class, and also return those origins.

    Of the sparse columns only the `cancelled` are shifted. They are nearly constant within each
    class, so shifting them fills in few zeros.
    """
    members = np.zeros(n_classes, np.intp)
    members[block.y] = np.arange(len(block))
    dense = block.dense[:, members]
    dense[0] = 0.0
    parts, origins = list(block.coded), []
    for index, part in enumerate(block.coded):
        if not _is_indicators(part) and cancelled[part.places].any():
            own = part.matrix[members].multiply(cancelled[part.places]).tocsr()
            own.eliminate_zeros()
            parts[index] = SparseColumns(part.matrix - own[block.y], part.places)
            origins.append(SparseColumns(own, part.places))
    shifted = replace(block, dense=block.dense - dense.take(block.y, axis=1), coded=tuple(parts))
    return shifted, replace(block, dense=dense, coded=tuple(origins))


def _is_indicators(part: Coded | SparseColumns) -> bool:
    return isinstance(part, Coded) and part.values is None


@_allow_overflow
def full_moments(n_classes: int, block: Block) -> ClassMoments:
    """Summarise a block whose first column is the constant, with a scatter matrix a class."""
    # Only indicators stay as codes, since numbers must be shifted by a row of their own class.
    if not (block.coded and all(map(_is_indicators, block.coded))):
        block = replace(block, dense=block.to_dense(), places=np.arange(block.width), coded=())
    origins = np.zeros((len(block.dense), n_classes))
    scatter = np.zeros((n_classes, block.width, block.width))
    for code, rows, gaps, origin in _by_class(block.dense, block.y, n_classes, n_kept=1):
        origins[:, code] = origin
        coded = tuple(part.take(rows) for part in block.coded)
        counts = None if block.counts is None else block.counts[rows]
        own = replace(block, dense=gaps, coded=coded)
        scatter[code] = own.gram(counts, tiles=n_classes <= 2).matrix()
    origins = replace(block, dense=origins, coded=()).toarray()
    sizes = scatter[:, 0, 0].copy()
    means = _ratio(scatter[:, 0], sizes[:, None])
    scatter -= _products("full", means, sizes)
    return ClassMoments("full", sizes, origins + means, scatter)


@_allow_overflow
def diagonal_moments(
    n_classes: int, columns: Floats, y: Ints, counts: Floats | None
) -> ClassMoments:
    """Summarise (columns, rows) with each class's sums of squares only."""
    sizes = np.bincount(y, counts, n_classes).astype(np.float64)
    origins, sums, squares = np.zeros((3, n_classes, len(columns)))
    for code, rows, gaps, origin in _by_class(columns, y, n_classes):
        weights = np.ones(len(rows)) if counts is None else counts[rows]
        origins[code], sums[code] = origin, gaps @ weights  # `dot` would first copy a slice
        squares[code] = np.square(gaps, out=gaps) @ weights
    means = _ratio(sums, sizes[:, None])
    return ClassMoments("diagonal", sizes, origins + means, np.maximum(squares - sums * means, 0))


def _pooled(n_classes: int, block: Block) -> tuple[ClassMoments, Floats]:
    """Return the moments, and the sums of squares from which the class means were removed."""
    if n_classes <= tuning.INDICATOR_SUM_CLASSES:
        members = block.y == np.arange(n_classes)[:, None]
        sums = block.tdot(members * (1.0 if block.counts is None else block.counts))
    else:
        sums = block.group_sums(block.y, n_classes, block.counts)
    sizes = sums[:, 0].copy()
    means = _ratio(sums, sizes[:, None])
    gram = block.gram(block.counts).matrix()
    return ClassMoments("pooled", sizes, means, gram - sums.T @ means), gram.diagonal()


def _by_class(
    columns: Floats, y: Ints, n_classes: int, n_kept: int = 0
) -> Iterator[tuple[int, Ints, Floats, Floats]]:
    """Yield each class that has rows: its code, those rows, their columns less an origin, and that.

    The first `n_kept` columns are never shifted. A few classes are gathered at a time, so that
    they are still in cache when they are used.
    """
    if n_classes == 1:
        origin = np.append(np.zeros(n_kept), columns[n_kept:, 0])
        yield 0, np.arange(len(y)), columns - origin[:, None], origin
        return
    order = np.argsort(y.astype(np.int16), kind="stable")
    sizes = np.bincount(y, minlength=n_classes)
    present, ends = np.flatnonzero(sizes), np.append(0, np.cumsum(sizes))
    n_probes = min(tuning.CLASS_PROBE_ROWS, len(y) // len(present))
    places = ends[present] + np.arange(n_probes)[:, None] * sizes[present] // n_probes
    origins, shifted = _origins(columns.T[order[places]], n_kept)
    first = last = 0
    for code, origin in zip(present.tolist(), origins, strict=True):
        start, stop = ends[code : code + 2]
        if stop > last:
            most = start + tuning.CLASS_GATHERED_VALUES // max(len(columns), 1)
            first, last = start, max(stop, ends[ends.searchsorted(most, "right") - 1])
            gathered = columns.take(order[first:last], axis=1, mode="wrap")  # the quickest mode
        gaps = gathered[:, start - first : stop - first]
        gaps[shifted] -= origin[shifted, None]
        yield code, order[start:stop], gaps, origin


def _origins(probes: Floats, n_kept: int) -> tuple[Floats, slice]:
    """Choose what to subtract from each class, given some of its (rows, classes, columns).

    That is one of its rows, so that constants become zero, up to the last column whose squares
    would otherwise cancel. Also returns those columns.
    """
    is_far = np.abs(probes.mean(axis=0)) > tolerances.CLASS_MEANS_NEAR * probes.std(axis=0)
    shifted = slice(n_kept, 1 + np.flatnonzero(is_far.any(axis=0)).max(initial=-1))
    origins = np.zeros(probes.shape[1:])
    origins[:, shifted] = probes[0, :, shifted]
    return origins, shifted


def _products(kind: str, vectors: Floats, weights: Floats) -> Floats:
    """Return each class's weighted vector times itself, shaped as a scatter of this kind."""
    weighted = vectors * weights[:, None]
    if kind == "pooled":
        return weighted.T @ vectors
    return weighted * vectors if kind == "diagonal" else np.einsum("ki,kj->kij", weighted, vectors)


def _ratio(sums: Floats, sizes: Floats) -> Floats:
    return sums / np.where(sizes > 0, sizes, 1.0)
