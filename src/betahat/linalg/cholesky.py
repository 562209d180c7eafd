"""Form the cross-products of columns, and orthogonalise them in order from those alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from scipy.linalg import lapack

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.blas import has_small_matrix_kernels
from betahat.linalg.inverse import Inverse, Levels
from betahat.linalg.strided import empty_columns

# Given combinations of the columns (p, k) and the columns they lead with (k,), the length that
# rounding in the data alone could give each.
Tolerance: TypeAlias = Callable[[Floats, Ints], Floats]
# Given the places, combinations and squares of some residuals: their amplification, and which are
# aliased.
_Judge: TypeAlias = Callable[[Ints, Floats, Floats], tuple[Floats, Bools]]


@dataclass(frozen=True, eq=False)
class OrderedCholesky:
    """Each column's residual on the independent columns before it."""

    core: Floats  # the rows of `combinations` that are not those of `levels`
    squares: Floats  # the residuals' squared lengths
    amplification: Floats  # of rounding errors in the cross-products, for each residual
    independent: Bools  # used to explain later columns
    aliased: Bools  # the residual is within the tolerance
    levels: Levels | None = None  # with no variance or slopes for those that are not independent

    @cached_property
    def combinations(self) -> Floats:
        """Unit upper triangular: X @ combinations[:, j] is column j's residual."""
        return self.combinations_of(np.arange(len(self.squares))) if self.levels else self.core

    def combinations_of(self, columns: Ints) -> Floats:
        """Return some columns of `combinations`, without writing out the rest."""
        if not self.levels:
            return self.core[:, columns]
        whole = self.levels.extend(self.core[:, columns])
        for combination, column in zip(whole.T, columns, strict=True):
            combination[column], combination[column + 1 :] = 1.0, 0.0
        return whole

    @property
    def explaining_last(self) -> Floats:
        """The last column of `combinations`, which for a response is minus the estimates."""
        if not self.levels:
            return self.core[:, -1].copy()
        return self.combinations_of(np.array([len(self.squares) - 1]))[:, 0]

    def select(self, columns: Ints) -> "OrderedCholesky":
        """Keep some columns, in order, which must include every independent one."""
        if len(columns) == len(self.squares):
            return self
        squares, amplification = self.squares[columns], self.amplification[columns]
        independent, aliased = self.independent[columns], self.aliased[columns]
        rows, levels = columns, self.levels
        if levels:
            rows = np.flatnonzero(np.isin(levels.others, columns))
            own = np.isin(levels.places, columns)
            places = np.searchsorted(columns, levels.places[own])
            levels = Levels(places, levels.variances[own], levels.slopes[np.ix_(own, rows)])
        leading = not len(columns) or columns[-1] == len(columns) - 1
        core = self.core[: len(rows), : len(columns)] if leading else self.core[rows][:, columns]
        return OrderedCholesky(core, squares, amplification, independent, aliased, levels)

    def times(self, factor: float) -> "OrderedCholesky":
        """Return the factorisation of a multiple of the cross-products."""
        levels = self.levels and self.levels.times(1 / factor)
        return replace(self, squares=self.squares * factor, levels=levels)

    def _precisions(self) -> Floats:
        return self.independent / np.where(self.independent, self.squares, 1.0)

    def solve(self, right: Floats) -> Floats:
        """Solve the normal equations, giving zero to columns that are not independent."""
        if self.levels:
            return self.compact_inverse @ right
        return self.core @ (self._precisions() * (right @ self.core))

    @cached_property
    def compact_inverse(self) -> Inverse:
        """The inverse of the cross-products, with zeros for columns that are not independent."""
        root = self.core * np.sqrt(self._precisions())
        if self.levels or not len(root):
            return Inverse(root @ root.T, self.levels)
        upper: Floats = lapack.dlauum(root, overwrite_c=True)[0]
        inverse = upper + upper.T
        inverse.flat[:: len(root) + 1] = upper.diagonal()
        return Inverse(inverse)

    def inverse(self) -> Floats:
        """Write out `compact_inverse`."""
        return self.compact_inverse.matrix()


def symmetric_product(
    columns: Floats, weights: Floats | None = None, *, tiles: bool = True
) -> Floats:
    """Return the weighted cross-products of (k, rows) columns.

    Without `tiles` it takes more work but fewer calls, which suits a worker that makes many.
    """
    if tiles and _suits_tiles(columns):
        return _tiled_product(columns, weights)
    if weights is None:
        # Unlike `@`, `dot` always releases the interpreter lock. But it would copy a slice of the
        # rows twice, and then not see the symmetry.
        return np.asarray((np.dot if columns.flags.forc else np.matmul)(columns, columns.T))
    if weights.min(initial=0) < 0:  # as a likelihood's observed information can be
        return np.asarray(np.dot(columns * weights, columns.T))
    roots = np.sqrt(weights)
    step = max(tuning.WEIGHTED_PRODUCT_ROWS, tuning.WEIGHTED_PRODUCT_VALUES // len(columns))
    if len(roots) <= step:
        return symmetric_product(columns * roots)
    runs = (slice(start, start + step) for start in range(0, len(roots), step))
    return np.asarray(sum(symmetric_product(columns[:, run] * roots[run]) for run in runs))


def _suits_tiles(columns: Floats) -> bool:
    return (
        columns.shape[1] >= tuning.PRODUCT_FEWEST_TILES * tuning.PRODUCT_TILE_ROWS
        and tuning.PRODUCT_PANEL < len(columns) <= tuning.PRODUCT_TILED_COLUMNS
        and columns.strides[1] == columns.itemsize
        and has_small_matrix_kernels()
    )


def _tiled_product(columns: Floats, weights: Floats | None) -> Floats:
    """Sum the products of short runs of rows, for a panel of the lower triangle at a time.

    With few columns, BLAS's symmetric product spends half its time packing them. Only the panel is
    weighted, so the copy stays in cache.
    """
    (size, n_rows), panel = columns.shape, tuning.PRODUCT_PANEL
    n_tiles = n_rows // tuning.PRODUCT_TILE_ROWS
    n_tiled = n_tiles * tuning.PRODUCT_TILE_ROWS

    def in_tiles(some: Floats) -> Floats:
        return some[:, :n_tiled].reshape(len(some), n_tiles, -1).swapaxes(0, 1)

    tiles, products = in_tiles(columns).mT, np.zeros((n_tiles, size, size))
    weighted = None if weights is None else empty_columns(panel, n_tiled)
    for start in range(0, size, panel):
        # NumPy would send a panel times itself to the symmetric product, so the first is widened.
        own, earlier = slice(start, start + panel), slice(max(start, 1) + panel)
        left = columns[own, :n_tiled]
        if weights is not None and weighted is not None:
            left = np.multiply(left, weights[:n_tiled], weighted[: len(left)])
        np.matmul(in_tiles(left), tiles[..., earlier], out=products[:, own, earlier])
    rest = columns[:, n_tiled:]
    lower = products.sum(axis=0) + (rest if weights is None else rest * weights[n_tiled:]) @ rest.T
    return np.asarray(np.where(np.tri(size, dtype=bool), lower, lower.T))


def orthogonalize(
    gram: Floats, n_targets: int = 0, tolerance: Tolerance | None = None
) -> OrderedCholesky:
    """Factor cross-products, passing over columns that the earlier ones explain.

    The last `n_targets` columns are explained by the others and never by each other.
    """
    lengths = np.sqrt(np.abs(gram.diagonal()))
    scales = np.where(lengths > 0.0, lengths, 1.0)

    def judge(columns: Ints, combinations: Floats, squares: Floats) -> tuple[Floats, Bools]:
        floor = np.vecdot(combinations.T, combinations.T) / tolerances.UNRESOLVED_AMPLIFICATION
        # An unresolved residual is only known to be below the floor.
        bound = np.maximum(squares, floor)
        amplification = tolerances.UNRESOLVED_AMPLIFICATION * (floor / bound)
        limit: Floats | float = 0.0
        if tolerance:
            limit = tolerance(combinations / scales[:, None], columns) * scales[columns]
        return amplification, np.sqrt(bound) * lengths[columns] <= limit

    eligible, apart = np.arange(len(gram)) < len(gram) - n_targets, _orthogonal_columns(gram)
    found = None if len(apart) else _all_at_once(gram / scales / scales[:, None], eligible, judge)
    found = found or _in_panels(gram, scales, eligible, judge, apart)
    core, levels, own = found.core, found.levels, scales
    if levels:
        own, norms = scales[levels.others], scales[apart]
        levels = Levels(apart, levels.variances / norms**2, levels.slopes * own / norms[:, None])
    core *= scales
    core /= own[:, None]
    squares = np.maximum(found.squares, 0.0) * lengths**2
    return OrderedCholesky(
        core, squares, found.amplification, found.independent, found.aliased, levels
    )


def invert_stack(grams: Floats, free: Bools) -> tuple[Floats, Bools]:
    """Invert many small cross-products on their `free` columns, and mark the independent ones.

    As in `orthogonalize`, a column that earlier ones explain is passed over, and gets zeros. The
    sweep operator takes each column in turn, with the stack along the last axis for speed.
    """
    swept, independent = np.moveaxis(grams, 0, -1).copy(), free.T.copy()
    for k, square in enumerate(grams.diagonal(axis1=1, axis2=2).T):
        independent[k] &= swept[k, k] * tolerances.UNRESOLVED_AMPLIFICATION > square
        precision = independent[k] / np.where(independent[k], swept[k, k], 1.0)
        shares = swept[k] * precision
        swept -= swept[k, :, None] * shares
        swept[k] = swept[:, k] = shares
        swept[k, k] = -precision
    return -np.moveaxis(swept, -1, 0), independent.T


def _orthogonal_columns(gram: Floats) -> Ints:
    """Find columns that do not meet each other, if they are many and at least half of all."""
    size, chosen = len(gram), []
    if size > tuning.ELIMINATED_LEVELS and (gram[:: size // 8 + 1] == 0).mean() > 1 / 5:
        blocked = ~(gram.diagonal() > 0)
        for column in np.argsort([np.count_nonzero(row != 0) for row in gram], kind="stable"):
            if not blocked[column]:
                chosen.append(column)
                blocked |= gram[column] != 0
    are_many = len(chosen) >= max(tuning.ELIMINATED_LEVELS, size / 2)
    return np.array(sorted(chosen) if are_many else [], np.intp)


def _all_at_once(gram: Floats, eligible: Bools, judge: _Judge) -> OrderedCholesky | None:
    """Factor every column; None if one would have to be passed over."""
    if not (lead := np.count_nonzero(eligible)):
        return None
    upper, failed = lapack.dpotrf(gram[:lead, :lead].T)
    if failed or min(upper.diagonal().tolist()) ** 2 * tolerances.UNRESOLVED_AMPLIFICATION < 1:
        return None
    root = lapack.dtrtri(upper, overwrite_c=True)[0]
    pivots = 1.0 / root.diagonal()
    combinations = np.eye(len(gram), order="F")
    combinations[:lead, :lead] = root * pivots
    explained = root.T.dot(gram[:lead, lead:])
    combinations[:lead, lead:] = -root.dot(explained)
    left = gram.diagonal()[lead:] - np.vecdot(explained.T, explained.T)
    squares = np.concatenate([pivots**2, left])
    amplification, aliased = judge(np.arange(len(gram)), combinations, squares)
    if np.count_nonzero((aliased | (amplification >= tolerances.UNRESOLVED_AMPLIFICATION))[:lead]):
        return None
    independent = eligible & (amplification < tolerances.UNRESOLVED_AMPLIFICATION)  # and not NaN
    return OrderedCholesky(combinations, squares, amplification, independent, aliased)


def _one_by_one(gram: Floats, eligible: Bools, judge: _Judge) -> OrderedCholesky:
    """Do Gram-Schmidt on a few columns, overwriting their cross-products."""
    size = len(gram)
    mixes, amplification = np.eye(size, order="F"), np.zeros(size)
    independent, aliased = eligible.copy(), np.zeros(size, bool)
    for at in range(size):
        here, later = np.array([at]), slice(at + 1, size)
        amplification[here], aliased[here] = judge(here, mixes[:, here], gram[at, here])
        independent[at] &= (
            not aliased[at] and amplification[at] < tolerances.UNRESOLVED_AMPLIFICATION
        )
        if independent[at]:
            shares = gram[at, later] / gram[at, at]
            mixes[:, later] -= np.outer(mixes[:, at], shares)
            gram[later, later] -= np.outer(gram[at, later], shares)
    return OrderedCholesky(mixes, gram.diagonal(), amplification, independent, aliased)


def _in_panels(
    gram: Floats, scales: Floats, eligible: Bools, judge: _Judge, apart: Ints
) -> OrderedCholesky:
    """Factor the scaled cross-products a few columns at a time, mostly by matrix products.

    The columns `apart` are orthogonal, so a residual's shares of them follow from its shares of
    the k others. Only those are kept, and the work is kp² in place of p³.
    """
    size, others = len(gram), np.delete(np.arange(len(gram)), apart)
    core, root = (np.zeros((len(others), size), order="F") for _ in range(2))
    slopes = gram[np.ix_(apart, others)] / scales[others] / scales[apart, None]
    squares, amplification = np.zeros((2, size))
    independent, aliased = np.zeros((2, size), bool)

    def in_panel(residuals: Floats, start: int, at: Ints, mixes: Floats, left: Floats) -> Any:
        return judge(start + at, residuals @ mixes, left)

    for start in range(0, size, tuning.CHOLESKY_PANEL):
        stop = min(start + tuning.CHOLESKY_PANEL, size)
        panel, done, before = slice(start, stop), apart[apart < start], others[others < start]
        across = (gram[panel, :stop] / scales[:stop] / scales[panel, None]).T
        on_levels = across[done] * independent[done, None]
        lowered = slopes[: len(done), : len(before)] * independent[done, None]
        known = root[: len(before), :start]
        explained = known.T @ (across[before] - lowered.T @ on_levels)
        # Each of the panel's columns, less what those before the panel explain.
        residuals = np.eye(size, stop - start, -start)
        residuals[before] = -known @ explained
        residuals[done] = -on_levels - lowered @ residuals[before]
        left = across[start:] - on_levels.T @ on_levels - explained.T @ explained
        task = left, eligible[panel], partial(in_panel, residuals, start)
        found = _all_at_once(*task) or _one_by_one(*task)
        squares[panel], amplification[panel] = found.squares, found.amplification
        independent[panel], aliased[panel] = found.independent, found.aliased
        core[:, panel] = residuals[others] @ found.core
        root[:, panel] = core[:, panel] * np.sqrt(found._precisions())
    used = independent[apart]
    levels = Levels(apart, used * 1.0, slopes * used[:, None]) if len(apart) else None
    return OrderedCholesky(core, squares, amplification, independent, aliased, levels)
