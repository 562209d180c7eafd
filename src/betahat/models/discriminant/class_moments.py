"""Each class's size, mean and scatter: all that the Gaussian classifiers need of the rows."""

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
    gaps, origins, ends, order = _by_class(block.dense, block.y, n_classes)
    gaps[0], origins[:, 0] = 1.0, 0.0
    scatter = np.zeros((n_classes, block.width, block.width))
    for code in np.flatnonzero(np.diff(ends)):
        own = slice(ends[code], ends[code + 1])
        coded = tuple(part.take(order[own]) for part in block.coded)
        counts = None if block.counts is None else block.counts[order[own]]
        scatter[code] = replace(block, dense=gaps[:, own], coded=coded).gram(counts).matrix()
    origins = replace(block, dense=origins.T, coded=()).toarray()
    sizes = scatter[:, 0, 0].copy()
    means = _ratio(scatter[:, 0], sizes[:, None])
    scatter -= _products("full", means, sizes)
    return ClassMoments("full", sizes, origins + means, scatter)


@_allow_overflow
def diagonal_moments(
    n_classes: int, columns: Floats, y: Ints, counts: Floats | None
) -> ClassMoments:
    """Summarise (columns, rows) with each class's sums of squares only."""
    gaps, origins, ends, order = _by_class(columns, y, n_classes)
    sizes = np.bincount(y, counts, n_classes).astype(np.float64)
    sums, squares = np.zeros((2, n_classes, len(gaps)))
    weights = np.ones(len(y)) if counts is None else counts[order]
    for code in np.flatnonzero(sizes):
        own = slice(ends[code], ends[code + 1])
        part = gaps[:, own]
        sums[code] = part @ weights[own]  # `dot` would first copy the slice
        squares[code] = np.square(part, out=part) @ weights[own]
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


def _by_class(columns: Floats, y: Ints, n_classes: int) -> tuple[Floats, Floats, Ints, Ints]:
    """Sort the rows by class, and subtract each class's first row where squares would cancel.

    So constants become zero. Returns the sorted columns, what was subtracted, the classes' bounds
    and the rows' order.
    """
    if n_classes == 1:
        return columns - columns[:, :1], columns[:, :1].T, np.array([0, len(y)]), np.arange(len(y))
    order = np.argsort(y.astype(np.int16), kind="stable")
    sizes = np.bincount(y, minlength=n_classes)
    ends = np.append(0, np.cumsum(sizes))
    gaps = columns.take(order, axis=1, mode="wrap")  # the quickest mode
    present, origins = np.flatnonzero(sizes), np.zeros((len(gaps), n_classes))
    n_probes = min(tuning.CLASS_PROBE_ROWS, len(y) // len(present))
    places = np.arange(n_probes)[:, None] * sizes[present] // n_probes
    probes = gaps.T[ends[present] + places]  # (probes, classes, columns)
    is_far = np.abs(probes.mean(axis=0)) > tolerances.CLASS_MEANS_NEAR * probes.std(axis=0)
    # Up to the last column that needs it, since a slice is changed in place.
    shifted = slice(1 + np.flatnonzero(is_far.any(axis=0)).max(initial=-1))
    origins[shifted, present] = probes[0, :, shifted].T
    with np.errstate():  # restores the buffer size on leaving
        np.setbufsize(tuning.NUMPY_BUFFER)
        for code in present:
            gaps[shifted, ends[code] : ends[code + 1]] -= origins[shifted, code, None]
    return gaps, origins.T, ends, order


def _products(kind: str, vectors: Floats, weights: Floats) -> Floats:
    """Return each class's weighted vector times itself, shaped as a scatter of this kind."""
    weighted = vectors * weights[:, None]
    if kind == "pooled":
        return weighted.T @ vectors
    return weighted * vectors if kind == "diagonal" else np.einsum("ki,kj->kij", weighted, vectors)


def _ratio(sums: Floats, sizes: Floats) -> Floats:
    return sums / np.where(sizes > 0, sizes, 1.0)
