"""The curvature of a loss over columns in memory, formed only for the coefficients that may move.

Coefficients are numbered by equation, then by column.
"""

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.solvers.elastic_net.active_set import Penalty, Quadratic
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.dense_hessian import DenseHessian
from betahat.solvers.elastic_net.matrix_free import Curvature, MatrixFreeHessian, Preconditioner

# A zero joins the working set when its gradient reaches this share of its penalty.
_NEARLY = 0.97


class WorkingSet:
    """The Hessian X'WX, tabulated as coefficients join, or past a size never formed at all."""

    def __init__(self, columns: Columns, curvature: Curvature, sizes: Floats) -> None:
        self.columns, self.curvature, self.sizes = columns, curvature, sizes
        self._rows = np.flatnonzero(curvature.own.any(axis=0))  # the others are held out
        # Of all the columns. The next Hessian of the same problem may take it over.
        self.preconditioner: Preconditioner | None = None
        self._restart()

    def _restart(self) -> None:
        self.is_direct = True
        self._members: Ints = np.arange(0)
        self._values = np.empty((0, len(self._rows)))  # their columns, weighted; and room for more
        self._matrix = np.empty((0, 0))  # likewise
        self._tabulated = DenseHessian(self._matrix)

    def focus(
        self, coef: Floats, gradient: Floats, penalty: Penalty
    ) -> tuple[Ints | slice, Quadratic]:
        """Return the coefficients that may move from here, and the matrix among them."""
        wanted, n_equations = (coef != 0) | (penalty.lasso == 0), len(self.curvature.own)
        n_wanted = np.count_nonzero(wanted)
        if 2 * n_wanted > len(coef) and self._is_iterated(wanted, penalty):
            self.is_direct = False  # and leaving the others out is not worth a copy
            whole = MatrixFreeHessian(
                [self.columns] * n_equations, self.curvature, self.preconditioner
            )
            self.preconditioner = whole.preconditioner
            return slice(None), whole
        near = np.flatnonzero((np.abs(gradient) > _NEARLY * penalty.lasso) & ~wanted)
        if len(near) > (most := max(tuning.FEWEST_JOINING, int(n_wanted))):
            near = near[np.argpartition(-np.abs(gradient[near]) / penalty.lasso[near], most)[:most]]
        wanted[near] = True
        places = np.flatnonzero(wanted)
        wanted[self._members] = False
        joining = np.flatnonzero(wanted)
        if not self._can_tabulate(np.concatenate([self._members, joining])):
            self._restart()
            joining = places
        if not self._can_tabulate(places):
            self.is_direct = False
            return places, MatrixFreeHessian(self._by_equation(places), self.curvature)
        self.is_direct = True
        if len(joining):
            self._join(joining)
        return self._members, self._tabulated

    def _is_iterated(self, wanted: Bools, penalty: Penalty) -> bool:
        """Whether a table cannot be made, or would cost a ridge more than conjugate gradients."""
        n_products = int(np.count_nonzero(wanted)) ** 2 * len(self._rows)
        n_values = self.columns.n_values * len(self.curvature.own)
        is_ridge = penalty.is_smooth and penalty.ridge.any()
        if is_ridge and n_products > tuning.RIDGE_PRODUCTS_A_VALUE * n_values:
            return True
        return not self._can_tabulate(np.flatnonzero(wanted))

    def _can_tabulate(self, places: Ints) -> bool:
        if len(places) > tuning.TABULATED_COLUMNS:
            return False
        n_sparse = int(np.sum(places % self.columns.width >= len(self.columns.dense)))
        return n_sparse * len(self._rows) <= tuning.TABULATED_SPARSE_VALUES

    def _by_equation(self, places: Ints) -> list[Columns]:
        equations, columns = np.divmod(places, self.columns.width)
        return [self.columns.take(columns[equations == k]) for k in range(len(self.curvature.own))]

    def _join(self, joining: Ints) -> None:
        (own, shared), rows, old = self.curvature, self._rows, len(self._members)
        self._members = np.concatenate([self._members, joining])
        size, equations = len(self._members), self._members // self.columns.width
        if size > len(self._matrix):
            room = min(size + size // 2, len(self.sizes))
            values, matrix = np.empty((room, len(rows))), np.empty((room, room))
            values[:old], matrix[:old, :old] = self._values[:old], self._matrix[:old, :old]
            self._values, self._matrix = values, matrix
        values, roots, start = self._values[:size], np.sqrt(own[:, rows]), old
        for part, root in zip(self._by_equation(joining), roots, strict=True):
            written = part.toarray().take(rows, axis=1)
            np.multiply(written, root, out=values[start : start + part.width])
            start += part.width
        products = np.dot(values[old:], values.T)
        if shared is not None:
            across = values * (shared[:, rows] / np.where(roots > 0, roots, 1.0))[equations]
            products *= equations[old:, None] == equations
            products -= np.dot(across[old:], across.T)
        self._matrix[old:size, :size], self._matrix[:old, old:size] = products, products[:, :old].T
        self._tabulated.enlarge(self._matrix[:size, :size])
