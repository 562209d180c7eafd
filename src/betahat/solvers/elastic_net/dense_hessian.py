"""A quadratic whose matrix is written out, and solved by a factor that is kept up to date."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.solvers.elastic_net.active_set import Penalty


class UpdatedCholesky:
    """The upper triangle R for which R'R is a positive definite matrix on the columns `order`."""

    def __init__(self) -> None:
        self.order: Ints = np.arange(0)
        # R is the top left corner, which LAPACK reads in place. The rest is room to grow.
        self._room = np.zeros((0, 0), order="F")

    def clear(self) -> None:
        """Forget every column."""
        self.order = self.order[:0]

    def append(self, columns: Ints, products: Floats) -> bool:
        """Add columns, given their (old + new, new) products; False if that is not definite."""
        old, size = len(self.order), len(products)
        if size > len(self._room):
            room = np.zeros((size + size // 2,) * 2, order="F")
            room[:old, :old] = self._room[:old, :old]
            self._room = room
        corner = products[old:]
        if old:
            side = lapack.dtrtrs(self._room[:, :old], products[:old], trans=1)[0]
            self._room[:old, old:size] = side
            corner = corner - side.T @ side
        triangle, failed = lapack.dpotrf(corner.T)
        if not failed:
            self._room[old:size, old:size] = triangle
            self.order = np.concatenate([self.order, columns])
        return not failed

    def keep(self, kept: Bools) -> None:
        """Remove the columns of `order` that are not marked. Later ones cost less."""
        first, size, room = int(kept.argmin()), len(kept), self._room
        later = first + np.flatnonzero(kept[first:])
        if len(later):
            end, columns = first + len(later), room.T[later, :size]
            gone = first + np.flatnonzero(~kept[first:])
            # Below its diagonal, the room holds whatever was there before.
            rows = columns[:, gone] * (gone < later[:, None])
            triangle = columns.take(later, axis=1).T
            panel = min(tuning.REFLECTION_PANEL, len(later))
            room[:first, first:end] = columns[:, :first].T
            room[first:end, first:end] = lapack.dtpqrt(0, panel, triangle, rows.T, 1, 1)[0]
        self.order = self.order[kept]

    def solve(self, right: Floats) -> Floats:
        """Return x for which R'R x is `right`."""
        triangle = self._room[:, : len(self.order)]
        solution: Floats = lapack.dtrtrs(triangle, lapack.dtrtrs(triangle, right, trans=1)[0])[0]
        return solution


class _Spectrum(NamedTuple):
    """Vectors V for which V'(H + ridge)V is the identity, and V' ridge V is diagonal."""

    ridge_total: float
    shares: Floats  # that diagonal
    vectors: Floats

    def solve(self, ridge: Floats, right: Floats) -> Floats:
        multiple = ridge.sum() / self.ridge_total
        rotated = right @ self.vectors
        return np.asarray(self.vectors @ (rotated / (1 - self.shares + multiple * self.shares)))


class DenseHessian:
    """A `Quadratic`. From one solution to the next, the ridge may change only by a multiple."""

    is_direct = True

    def __init__(self, matrix: Floats) -> None:
        self._factor = UpdatedCholesky()
        self._ridge = np.zeros(len(matrix))  # that the factor includes
        self._n_refactorings = 0  # for another ridge, since the active columns last changed
        self._spectrum: _Spectrum | None = None
        self.enlarge(matrix)

    def enlarge(self, matrix: Floats) -> None:
        """Take a matrix that has the present one as its top left corner."""
        self.matrix, diagonal = matrix, matrix.diagonal()
        self.sizes = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))

    def focus(
        self, coef: Floats, gradient: Floats, penalty: Penalty
    ) -> tuple[slice, "DenseHessian"]:
        """Do as `WorkingSet.focus`, where every coefficient may move."""
        return slice(None), self

    def times(self, vector: Floats) -> Floats:
        """Return H @ vector."""
        return self.matrix @ vector

    def solve(self, active: Bools, ridge: Floats, right: Floats) -> Floats:
        """Solve (H + diag(ridge)) x = right among the active coefficients; the rest are zero."""
        factor, solution = self._factor, np.zeros(len(right))
        order = factor.order
        kept = active[order]
        n_kept, n_active = np.count_nonzero(kept), np.count_nonzero(active)
        if not n_active:
            return solution
        if not (is_unchanged := n_kept == n_active == len(order)):
            self._n_refactorings, self._spectrum = 0, None
        if ridge is not self._ridge and (ridge[order] != self._ridge[order]).any():
            self._n_refactorings += int(is_unchanged)  # a spectrum serves only its own columns
            if self._n_refactorings == tuning.RIDGE_REFACTORINGS:
                self._spectrum = self._decomposed(order, ridge[order])
            if self._spectrum:
                solution[order] = self._spectrum.solve(ridge[order], right[order])
                return solution
            factor.clear()
        elif n_kept < len(order):
            factor.keep(kept)
        self._ridge = ridge
        if len(factor.order) < n_active:
            self._extend(active)
        solution[factor.order] = factor.solve(right[factor.order])
        return solution

    def _extend(self, active: Bools) -> None:
        factor, damping = self._factor, tolerances.ACTIVE_SET_DAMPING
        while damping < 1:
            missing = active.copy()
            missing[factor.order] = False
            new = missing.nonzero()[0]
            if factor.append(new, self._products(factor.order, new, self._ridge[new], damping)):
                return
            damping *= 100
            factor.clear()
        raise ConvergenceError(
            "The penalised fit ran out of precision. If classes may be separated, use a penalty "
            "above 0; otherwise rescale the columns or the response."
        )

    def _products(self, old: Ints, new: Ints, ridge: Floats, damping: float) -> Floats:
        """Return H[old + new, new], with the ridge and the damping on its diagonal."""
        rows = self.matrix[new].take(np.concatenate([old, new]), axis=1)
        rows.ravel()[len(old) :: rows.shape[1] + 1] += ridge + damping * self.sizes[new] ** 2
        return rows.T

    def _decomposed(self, order: Ints, ridge: Floats) -> _Spectrum | None:
        matrix = self._products(order[:0], order, ridge, tolerances.ACTIVE_SET_DAMPING)
        try:
            shares, vectors = linalg.eigh(np.diag(ridge), matrix, check_finite=False)
        except linalg.LinAlgError:
            return None
        spectrum = _Spectrum(
            float(ridge.sum()), shares.clip(0.0, 1 - tolerances.ACTIVE_SET_DAMPING), vectors
        )
        return spectrum if ridge.any() else None
