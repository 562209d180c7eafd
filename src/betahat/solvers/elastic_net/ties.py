"""Of a lasso's equal minima, choose the one whose slopes have the least sum of squares.

Indicators of factors add up to one another and cost the same, so an effect can often move among
them at no cost. That changes no training row's fit, but it does change the prediction for a
combination of levels that has no rows. The choice made here is the limit of an elastic net as its
mix rises to one, and so depends on neither the solver nor the labels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.solvers.elastic_net.data import Data, PenaltyFactors

MOST_CROSSED = 1_000  # coefficients beside the largest term's, past which ties are left as they are


class Ties:
    """The ties among some `columns`, of which those that are `disjoint` share no row.

    The fit to all rows is left alone if the columns are within `n_simple` of full rank.
    """

    def __init__(
        self, data: Data, factors: PenaltyFactors, columns: Ints, disjoint: Bools, n_simple: int
    ) -> None:
        self._factors, self._disjoint = factors, disjoint
        self._n_equations, n_sets = data.likelihood.shape[0], len(factors.lasso)
        self._places = np.arange(factors.lasso.shape[1]).reshape(self._n_equations, -1)[:, columns]
        self._latest: dict[int, tuple[Bools, Floats]] = {}  # each set's movable marks and moves
        self._is_tied = np.zeros(n_sets, bool)
        if np.count_nonzero(~disjoint) <= MOST_CROSSED:
            self._products = [data.products_of(training, columns) for training in range(n_sets)]
            # A fold is fitted only for its error, which ties change only if it has lost rank.
            ranks = np.array([self._rank(training) for training in range(n_sets)])
            self._is_tied = ranks < ranks[0]
            self._is_tied[0] = len(columns) - ranks[0] > n_simple

    def settle(
        self,
        trainings: Ints,
        penalties: Floats | float,
        coef: Floats,
        gradients: Callable[[Ints, Floats], Floats],
    ) -> Floats:
        """Return the chosen minima, given any, and what finds gradients on training sets."""
        if not len(tied := np.flatnonzero(self._is_tied[trainings])):
            return coef
        coef, places = coef.copy(), self._places.ravel()
        penalties = np.broadcast_to(penalties, len(coef))
        for problem, gradient in zip(tied, gradients(trainings[tied], coef[tied]), strict=True):
            training, own, slopes = trainings[problem], coef[problem, places], gradient[places]
            charges = self._factors.lasso[training, places] * penalties[problem]
            # Every minimum has the same gradient, and is zero where that is short of the penalty.
            movable = (own != 0) | (np.abs(slopes) >= (1 - tolerances.TIED_SLOPE) * charges)
            movable &= ~self._factors.barred[training, places]
            if (moves := self._moves(training, movable)).size:
                signs = np.where(own != 0, np.sign(own), -np.sign(slopes))
                coef[problem, places[movable]] = _least_norm(
                    own[movable], (signs * charges)[movable], moves
                )
        return coef

    def _rank(self, training: int) -> int:
        products = self._products[training]
        used = np.flatnonzero(products.diagonal() > 0)
        apart, rest = used[self._disjoint[used]], used[~self._disjoint[used]]
        side = products[:, rest]  # which stays sparse, as a large factor's levels are its rows
        left = _eliminated(products.diagonal()[apart], side[apart], side[rest].toarray())
        return len(apart) + int(np.sum(np.linalg.eigvalsh(left) >= tolerances.TIED_ROUNDING))

    def _moves(self, training: int, movable: Bools) -> Floats:
        """Return, as columns, the moves of some coefficients that change no row's fit."""
        if training in self._latest and np.array_equal(self._latest[training][0], movable):
            return self._latest[training][1]
        products, n = self._products[training], self._n_equations
        equations, columns = np.divmod(np.flatnonzero(movable), len(self._disjoint))
        apart = self._disjoint[columns] & (equations == 0)
        moves = np.empty((len(columns), 0))
        if 0 < np.count_nonzero(~apart) <= MOST_CROSSED:
            # With several classes, only the differences between their equations are fitted.
            mixing = np.eye(n) - (n > 1) / n
            side = products[columns][:, columns[~apart]].toarray()
            side *= mixing[np.ix_(equations, equations[~apart])]
            diagonal = products.diagonal()[columns[apart]] * mixing[0, 0]
            moves = _null_space(diagonal, side[apart], side[~apart])
            moves = moves[np.argsort(np.argsort(~apart, kind="stable"))]
        self._latest[training] = movable, moves
        return moves


def _eliminated(diagonal: Floats, side: Any, corner: Floats) -> Floats:
    """Return the Schur complement of the diagonal in `_null_space`, in units of the corner's."""
    sizes = np.sqrt(corner.diagonal())
    return np.asarray((corner - side.T @ (side * (1 / diagonal[:, None]))) / np.outer(sizes, sizes))


def _null_space(diagonal: Floats, side: Floats, corner: Floats) -> Floats:
    """Return that of the semi-definite matrix [[diag(diagonal), side], [side', corner]]."""
    values, vectors = np.linalg.eigh(_eliminated(diagonal, side, corner))
    rest = vectors[:, values < tolerances.TIED_ROUNDING] / np.sqrt(corner.diagonal())[:, None]
    return np.vstack([-side @ rest / diagonal[:, None], rest])


def _least_norm(coef: Floats, charges: Floats, moves: Floats) -> Floats:
    """Minimise the squares of charges * coef by `moves`, keeping their signs and their total."""
    from scipy.optimize import nnls

    if not (largest := (charges * coef).max()):
        return coef
    charges = charges / largest
    costs, rounding = charges * coef, tolerances.TIED_ROUNDING
    moves = np.linalg.qr(moves)[0]
    left, sizes, right = np.linalg.svd(charges[:, None] * moves, full_matrices=False)
    counts = sizes > rounding**0.5 * np.abs(charges).max()  # others move only free coefficients
    moves, changes = moves @ right[counts].T / sizes[counts], left[:, counts]
    if np.abs(totals := changes.sum(axis=0)).max(initial=0.0) > rounding**0.5:
        level = linalg.null_space(totals[None])
        moves, changes = moves @ level, changes @ level
    step = -costs @ changes
    shortfalls = -(costs + changes @ step) - rounding / 10
    if (shortfalls > 0).any():
        # The shortest further step that mends them is the residual of a non-negative regression.
        system: Any = np.vstack([changes.T, shortfalls])
        target = np.eye(len(system))[-1]
        residual = system @ nnls(system, target, maxiter=30 * len(coef))[0] - target
        step -= residual[:-1] / residual[-1]
    coef = coef + moves @ step
    return np.where((charges != 0) & (charges * coef < 100 * rounding), 0.0, coef)
