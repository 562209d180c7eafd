"""Solve with the Hessian of a loss over columns in memory, by conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats
from betahat.linalg.cholesky import symmetric_product
from betahat.solvers.elastic_net.columns import Columns

_FORCING = 0.03  # conjugate gradients stop at this share of the first residual, unless told
_MOST_ITERATIONS = 300
_BLOCK_RIDGE = 1e-8  # the share of the diagonal that keeps the preconditioner definite
_LEAST_DIAGONAL = 0.01  # the least share of the diagonal that the preconditioner has
_MOST_CHANGE = 1.5  # the factor by which a row's curvature may leave that of the preconditioner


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


class MatrixFreeHessian:
    """A `Quadratic` that is solved by conjugate gradients, through products with its columns.

    `earlier` is a preconditioner of the same columns, which is kept if it still serves.
    """

    is_direct = False

    def __init__(
        self, parts: list[Columns], curvature: Curvature, earlier: "Preconditioner | None" = None
    ) -> None:
        self._parts, self._curvature, weights = parts, curvature, curvature.diagonal()
        ends = np.cumsum([part.width for part in parts]).tolist()
        self._spans = [slice(end - part.width, end) for part, end in zip(parts, ends, strict=True)]
        if earlier is None or not earlier.serves(weights):
            earlier = Preconditioner(parts, self._spans, weights)
        self.preconditioner, self.sizes = earlier, earlier.sizes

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
        added, precondition = self.preconditioner.for_system(active, ridge)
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
            solution = blas.daxpy(direction, solution, a=length)
            residual = blas.daxpy(change, residual, a=-length)
            scaled = precondition(residual)
            before, size = size, residual @ scaled
            direction = blas.daxpy(direction, scaled, a=size / before)
        return solution


class Preconditioner:
    """The parts of a Hessian that give a rough inverse. They set only the speed of a solution."""

    def __init__(self, parts: list[Columns], spans: list[slice], weights: Floats) -> None:
        self._weights, weighted = weights, list(zip(parts, spans, weights, strict=True))
        diagonal = np.concatenate([part.sums_of_squares(own) for part, _, own in weighted])
        self._squares = np.where(diagonal > 0, diagonal, 1.0)
        self.sizes = np.sqrt(self._squares)
        # Dense columns are often correlated, so their products are kept in full. So is every
        # column's product with the first, which centres them on an intercept.
        self._firsts = [
            (span, part.tdot(own * part.dense[0]))
            for part, span, own in weighted
            if len(part.dense)
        ]
        self._blocks = [
            (slice(span.start + 1, span.start + len(part.dense)), _centred(part.dense, own))
            for part, span, own in weighted
            if 2 < len(part.dense) <= tuning.PRECONDITIONED_COLUMNS
        ]
        self._latest: tuple[Bools, Floats, Floats, Callable[[Floats], Floats]] | None = None

    def serves(self, weights: Floats) -> bool:
        """Whether every row's curvature is near that from which this was made."""
        lower, higher = np.minimum(weights, self._weights), np.maximum(weights, self._weights)
        return bool((higher <= _MOST_CHANGE * lower).all())

    def for_system(self, active: Bools, ridge: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return the ridge with its damping, and a rough inverse that is zero where not active."""
        latest = self._latest
        if not (latest and (latest[0] == active).all() and (latest[1] == ridge).all()):
            damped = ridge + tolerances.ACTIVE_SET_DAMPING * self._squares
            latest = self._latest = (
                active.copy(),
                ridge.copy(),
                damped,
                self._inverse(active, ridge),
            )
        return latest[2:]

    def _inverse(self, active: Bools, ridge: Floats) -> Callable[[Floats], Floats]:
        squares, sweeps = self._squares.copy(), []
        floor = ridge + _BLOCK_RIDGE * squares
        for span, products in self._firsts:
            if active[span.start]:
                means = products * active[span] / (squares[span.start] + ridge[span.start])
                means[0] = 0.0
                squares[span] -= means * products
                sweeps.append((span, means))
        # With more columns than rows, most directions feel only the ridge, and a diagonal would
        # scatter their one eigenvalue.
        rows_a_column = self._weights.size / max(int(np.count_nonzero(active)), 1)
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
                blas.daxpy(means, centred, a=-vector[span.start], offy=span.start, n=len(means))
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
