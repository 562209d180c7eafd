"""The curvature of a loss over columns in memory, formed only for the coefficients that may move.

Coefficients are numbered by equation, then by column.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.linalg.cholesky import symmetric_product
from betahat.solvers.elastic_net.active_set import Penalty, Quadratic
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.dense_hessian import DenseHessian

# A zero joins the working set when its gradient reaches this share of its penalty.
_NEARLY = 0.97
_FORCING = 0.03  # conjugate gradients stop at this share of the first residual
_MOST_ITERATIONS = 100


class Curvature(NamedTuple):
    """Each row's second derivatives in its linear predictors: diag(own) − shared shared'."""

    own: Floats  # (equations, rows)
    shared: Floats | None = None

    def times(self, moves: Floats) -> Floats:
        """Multiply each row's matrix by its column of (equations, rows)."""
        if self.shared is None:
            return self.own * moves
        return np.asarray(self.own * moves - self.shared * (self.shared * moves).sum(axis=0))

    def diagonal(self) -> Floats:
        """Return each row's diagonal, as (equations, rows)."""
        return self.own if self.shared is None else np.maximum(self.own - self.shared**2, 0.0)


class WorkingSet:
    """The Hessian X'WX, tabulated as coefficients join, or past a size never formed at all."""

    def __init__(self, columns: Columns, curvature: Curvature, sizes: Floats) -> None:
        self.columns, self.curvature, self.sizes = columns, curvature, sizes
        self._rows = np.flatnonzero(curvature.own.any(axis=0))  # the others are held out
        self._restart()

    def _restart(self) -> None:
        self.is_direct = True
        self._members: Ints = np.arange(0)
        self._values = np.empty((0, len(self._rows)))  # their columns, weighted; and room for more
        self._matrix = np.empty((0, 0))  # likewise
        self._tabulated = DenseHessian(self._matrix)

    def focus(self, coef: Floats, gradient: Floats, penalty: Penalty) -> tuple[Ints, Quadratic]:
        """Return the coefficients that may move from here, and the matrix among them."""
        wanted = (coef != 0) | (penalty.lasso == 0)
        near = np.flatnonzero((np.abs(gradient) > _NEARLY * penalty.lasso) & ~wanted)
        if len(near) > (most := max(tuning.FEWEST_JOINING, int(wanted.sum()))):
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
        if len(joining):
            self._join(joining)
        return self._members, self._tabulated

    def _can_tabulate(self, places: Ints) -> bool:
        n_sparse = int(np.sum(places % self.columns.width >= len(self.columns.dense)))
        return (
            len(places) <= tuning.TABULATED_COLUMNS
            and n_sparse * len(self._rows) <= tuning.TABULATED_SPARSE_VALUES
        )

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


class MatrixFreeHessian:
    """A `Quadratic` that is solved by conjugate gradients, through products with its columns."""

    is_direct = False

    def __init__(self, parts: list[Columns], curvature: Curvature) -> None:
        self._parts, self._curvature = parts, curvature
        ends = np.cumsum([part.width for part in parts]).tolist()
        self._spans = [slice(end - part.width, end) for part, end in zip(parts, ends, strict=True)]
        weighted = list(zip(parts, curvature.diagonal(), strict=True))
        diagonal = np.concatenate([part.sums_of_squares(weights) for part, weights in weighted])
        self.sizes = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
        # Dense columns are often correlated, so the preconditioner has their products in full.
        self._blocks = [
            (span.start, symmetric_product(part.dense, weights))
            for (part, weights), span in zip(weighted, self._spans, strict=True)
            if 1 < len(part.dense) <= tuning.PRECONDITIONED_COLUMNS
        ]

    def times(self, vector: Floats) -> Floats:
        """Return H @ vector."""
        pieces = zip(self._parts, self._spans, strict=True)
        moves = self._curvature.times(np.array([part.dot(vector[span]) for part, span in pieces]))
        return np.concatenate([part.tdot(x) for part, x in zip(self._parts, moves, strict=True)])

    def solve(self, active: Bools, ridge: Floats, right: Floats) -> Floats:
        """Roughly solve (H + diag(ridge)) x = right among the active coefficients."""
        from scipy.sparse.linalg import LinearOperator, cg

        # In units of each column's size, so that the residual weighs all columns alike.
        units = active / np.sqrt(self.sizes**2 + ridge)
        added = ridge * units**2 + tolerances.ACTIVE_SET_DAMPING
        inverses = []
        for start, block in self._blocks:
            span = slice(start, start + len(block))
            scaled = block * np.outer(units[span], units[span])
            np.fill_diagonal(scaled, 1 + 1e-8)
            inverses.append((span, linalg.inv(scaled, check_finite=False)))

        def multiply(vector: Floats) -> Floats:
            return np.asarray(units * self.times(units * vector) + added * vector)

        def precondition(vector: Floats) -> Floats:
            result = vector.copy()
            for span, inverse in inverses:
                result[span] = inverse @ vector[span]
            return result

        shape = (len(right), len(right))
        matrix, near = (LinearOperator(shape, f, dtype=float) for f in (multiply, precondition))
        solution = cg(matrix, units * right, rtol=_FORCING, maxiter=_MOST_ITERATIONS, M=near)[0]
        return np.asarray(units * solution)
