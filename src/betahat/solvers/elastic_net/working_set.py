"""The curvature of a loss over columns in memory, formed only for the coefficients that may move.

Coefficients are numbered by equation, then by column.
"""

from collections.abc import Callable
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
_FORCING = 0.03  # conjugate gradients stop at this share of the first residual, unless told
_MOST_ITERATIONS = 300
_BLOCK_RIDGE = 1e-8  # the share of the diagonal that keeps the preconditioner definite
_LEAST_DIAGONAL = 0.01  # the least share of the diagonal that the preconditioner has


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

    def focus(
        self, coef: Floats, gradient: Floats, penalty: Penalty
    ) -> tuple[Ints | slice, Quadratic]:
        """Return the coefficients that may move from here, and the matrix among them."""
        wanted, n_equations = (coef != 0) | (penalty.lasso == 0), len(self.curvature.own)
        n_wanted = np.count_nonzero(wanted)
        if 2 * n_wanted > len(coef) and self._is_iterated(wanted, penalty):
            self.is_direct = False  # and leaving the others out is not worth a copy
            return slice(None), MatrixFreeHessian([self.columns] * n_equations, self.curvature)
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
        # It also has every column's product with the first, which centres them on an intercept.
        self._firsts = [
            (span, part.tdot(weights * part.dense[0]))
            for (part, weights), span in zip(weighted, self._spans, strict=True)
            if len(part.dense)
        ]
        self._blocks = [
            (slice(span.start + 1, span.start + len(part.dense)), _centred(part.dense, weights))
            for (part, weights), span in zip(weighted, self._spans, strict=True)
            if 2 < len(part.dense) <= tuning.PRECONDITIONED_COLUMNS
        ]

    def times(self, vector: Floats) -> Floats:
        """Return H @ vector."""
        pieces = zip(self._parts, self._spans, strict=True)
        moves = self._curvature.times(np.array([part.dot(vector[span]) for part, span in pieces]))
        products = [part.tdot(x) for part, x in zip(self._parts, moves, strict=True)]
        return products[0] if len(products) == 1 else np.concatenate(products)

    def solve(
        self, active: Bools, ridge: Floats, right: Floats, forcing: float = _FORCING
    ) -> Floats:
        """Roughly solve (H + diag(ridge)) x = right among the active coefficients."""
        added = ridge + tolerances.ACTIVE_SET_DAMPING * self.sizes**2
        precondition = self._preconditioner(active, ridge)
        solution, residual = np.zeros(len(right)), right * active
        direction = precondition(residual)
        size = residual @ direction
        enough = forcing**2 * size
        for _ in range(_MOST_ITERATIONS):
            if not size > enough:
                break
            change = self.times(direction)
            change += added * direction
            length = size / (direction @ change)
            solution += length * direction
            residual -= length * change
            scaled = precondition(residual)
            before, size = size, residual @ scaled
            direction *= size / before
            direction += scaled
        return solution

    def _preconditioner(self, active: Bools, ridge: Floats) -> Callable[[Floats], Floats]:
        """Return a rough inverse, which gives zero for the coefficients that are not active."""
        squares, sweeps = self.sizes**2, []
        floor = ridge + _BLOCK_RIDGE * squares
        for span, products in self._firsts:
            if active[span.start]:
                means = products * active[span] / (squares[span.start] + ridge[span.start])
                means[0] = 0.0
                squares[span] -= means * products
                sweeps.append((span, means))
        # With more columns than rows, most directions feel only the ridge, and a diagonal would
        # scatter their one eigenvalue.
        rows_a_column = self._curvature.own.size / max(int(np.count_nonzero(active)), 1)
        share = min(max(rows_a_column**2, _LEAST_DIAGONAL), 1.0)
        inverse = active / (np.where(ridge > 0, share, 1.0) * squares + floor)
        inverses = []
        for span, block in self._blocks:
            units = active[span] / np.sqrt(squares[span] + floor[span])
            scaled = block * np.outer(units, units)
            np.fill_diagonal(scaled, 1.0)
            inverses.append((span, linalg.inv(scaled, check_finite=False) * np.outer(units, units)))

        def precondition(vector: Floats) -> Floats:
            centred = vector.copy()
            for span, means in sweeps:
                centred[span] -= vector[span.start] * means
            result: Floats = centred * inverse
            for span, block in inverses:
                result[span] = block @ centred[span]
            for span, means in sweeps:
                result[span.start] -= means @ result[span]
            return result

        return precondition


def _centred(columns: Floats, weights: Floats) -> Floats:
    """Return the products of all but the first column, with the first taken out of them."""
    products = symmetric_product(columns, weights)
    across = products[0, 1:]
    return np.asarray(products[1:, 1:] - np.outer(across, across) / (products[0, 0] or 1.0))
