"""Orthogonalise columns, in their order, given only their cross-products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array, Bools, Floats, Ints

# Squaring leaves a pivot no digits once rounding is amplified this much.
UNRESOLVED = 1e12
_PANEL = 64
_LEADING = 96

# Given combinations of the columns (p, k) and the columns they lead with (k,), the length that
# rounding in the data alone could give each.
Tolerance: TypeAlias = Callable[[Floats, Ints], Floats]


@dataclass(frozen=True, eq=False)
class Orthogonal:
    """Each column's residual on the independent columns before it."""

    combinations: Floats  # unit upper triangular: X @ combinations[:, j] is column j's residual
    squares: Floats  # the residuals' squared lengths
    amplification: Floats  # of rounding errors in the cross-products, for each residual
    independent: Bools  # used to explain later columns
    aliased: Bools  # the residual is within the tolerance

    def select(self, columns: Ints) -> "Orthogonal":
        """Keep some columns, which must include every independent one."""
        if len(columns) == len(self.squares):
            return self
        vectors: tuple[Array, ...] = (
            self.squares,
            self.amplification,
            self.independent,
            self.aliased,
        )
        size = len(columns)
        leading = np.array_equal(columns, np.arange(size))
        combinations = (
            self.combinations[:size, :size]
            if leading
            else self.combinations[np.ix_(columns, columns)]
        )
        return Orthogonal(combinations, *(vector[columns] for vector in vectors))

    def _precisions(self) -> Floats:
        return self.independent / np.where(self.independent, self.squares, 1.0)

    def solve(self, right: Floats) -> Floats:
        """Solve the normal equations, giving zero to columns that are not independent."""
        return self.combinations @ (self._precisions() * (right @ self.combinations))

    def inverse(self) -> Floats:
        """Invert the cross-products, with zeros for columns that are not independent."""
        if not len(self.squares):
            return self.combinations
        root = self.combinations * np.sqrt(self._precisions())
        upper: Floats = lapack.dlauum(root, overwrite_c=True)[0]
        inverse = upper + upper.T
        np.fill_diagonal(inverse, upper.diagonal())
        return inverse


def orthogonalize(
    gram: Floats, n_targets: int = 0, tolerance: Tolerance | None = None
) -> Orthogonal:
    """Factor cross-products, passing over columns that the earlier ones explain.

    The last `n_targets` columns are explained by the others and never by each other.
    """
    lengths = np.sqrt(np.abs(gram.diagonal()))
    scales = np.where(lengths > 0, lengths, 1.0)
    scaled = gram / scales / scales[:, None]

    def judge(combinations: Floats, squares: Floats, columns: Ints) -> tuple[Floats, Bools]:
        floor = np.einsum("ij,ij->j", combinations, combinations) / UNRESOLVED
        # An unresolved residual is only known to be below the floor.
        bound = np.maximum(squares, floor)
        amplification = UNRESOLVED * (floor / bound)
        limit: Floats | float = 0.0
        if tolerance:
            limit = tolerance(combinations / scales[:, None], columns) * scales[columns]
        return amplification, np.sqrt(bound) * lengths[columns] <= limit

    size = len(gram)
    eligible = np.arange(size) < size - n_targets
    factored = _all_at_once(scaled, n_targets)
    if factored:
        amplification, aliased = judge(*factored, np.arange(size))
    if not factored or (eligible & (aliased | (amplification >= UNRESOLVED))).any():
        factored = _one_by_one(scaled, eligible, judge)
        amplification, aliased = judge(*factored, np.arange(size))
    combinations, squares = factored
    combinations *= scales
    combinations /= scales[:, None]
    independent = eligible & ~aliased & (amplification < UNRESOLVED)
    squares = np.maximum(squares, 0.0) * lengths**2
    return Orthogonal(combinations, squares, amplification, independent, aliased)


def _all_at_once(gram: Floats, n_targets: int) -> tuple[Floats, Floats] | None:
    """Factor every column; None if one would have to be passed over."""
    lead = len(gram) - n_targets
    if not lead:
        return None
    mostly_empty = lead > 4 * _LEADING and 4 * np.count_nonzero(gram[::8]) < gram[::8].size
    root = (_inverse_root_of_sparse if mostly_empty else _inverse_root)(gram[:lead, :lead])
    if root is None:
        return None
    pivots = 1 / root.diagonal()
    combinations = np.eye(len(gram), order="F")
    np.multiply(root, pivots, out=combinations[:lead, :lead])
    explained = root.T @ gram[:lead, lead:]
    combinations[:lead, lead:] = -root @ explained
    left = gram.diagonal()[lead:] - np.einsum("ij,ij->j", explained, explained)
    return combinations, np.concatenate([pivots**2, left])


def _inverse_root(gram: Floats) -> Floats | None:
    """Return the upper triangular W with W' G W = I; None if a pivot is not resolved."""
    upper, failed = lapack.dpotrf(gram.T)
    if failed or upper.diagonal().min() ** 2 * UNRESOLVED < 1:
        return None
    return np.asarray(lapack.dtrtri(upper, overwrite_c=True)[0])


def _inverse_root_of_sparse(gram: Floats) -> Floats | None:
    """Do as `_inverse_root`, in time p² rather than p³ for the levels of one large factor.

    Those meet only the leading columns, so regressing them on all earlier columns takes only the
    leading columns of the inverse so far.
    """
    size = len(gram)
    root, inverse = np.zeros((size, size), order="F"), np.zeros((size, _LEADING))
    for start in range(0, size, _LEADING):
        panel = slice(start, start + _LEADING)
        earlier = gram[:start, panel]
        if not start or earlier[_LEADING:].any():
            slopes = root[:start, :start] @ (root[:start, :start].T @ earlier)
        else:
            earlier = earlier[:_LEADING]
            slopes = inverse[:start] @ earlier
        own = _inverse_root(gram[panel, panel] - earlier.T @ slopes[: len(earlier)])
        if own is None:
            return None
        root[:start, panel], root[panel, panel] = -slopes @ own, own
        inverse[: panel.stop] += root[: panel.stop, panel] @ root[:_LEADING, panel].T
    return root


def _one_by_one(
    gram: Floats, eligible: Bools, judge: Callable[[Floats, Floats, Ints], tuple[Floats, Bools]]
) -> tuple[Floats, Floats]:
    """Gram-Schmidt in panels, so that nearly all the work is matrix products."""
    size = len(gram)
    combinations, squares, root = np.eye(size, order="F"), np.zeros(size), np.zeros((size, size))
    for start in range(0, size, _PANEL):
        stop = min(start + _PANEL, size)
        explained = root[:start, :start].T @ gram[:start, start:stop]
        combinations[:start, start:stop] = -root[:start, :start] @ explained
        left = gram[start:stop, start:stop] - explained.T @ explained
        for at, column in enumerate(range(start, stop)):
            square = squares[column] = left[at, at]
            here = np.array([column])
            amplification, aliased = judge(combinations[:, here], squares[here], here)
            if eligible[column] and not aliased[0] and amplification[0] < UNRESOLVED:
                mix, shares = combinations[:stop, column], left[at, at + 1 :] / square
                root[:stop, column] = mix / np.sqrt(square)
                combinations[:stop, column + 1 : stop] -= np.outer(mix, shares)
                left[at + 1 :, at + 1 :] -= np.outer(left[at, at + 1 :], shares)
    return combinations, squares
