"""The order in which a path's problems are solved, and where each one starts.

| Path solver     | For                           | Passes over the rows                        |
|-----------------|-------------------------------|---------------------------------------------|
| `CrossProducts` | Tall least squares            | None beyond the first                       |
| `BatchedPath`   | Other tall data; few columns  | Each serves many penalties and folds        |
| `WarmStartPath` | Columns in memory             | Each serves every fold, at one penalty      |
| `KernelRidge`   | A ridge on very few rows      | As that, on no more columns than rows       |
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.solvers.elastic_net.active_set import Penalty, minimize_quadratic, minimize_quadratics
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.data import Data, PenaltyFactors
from betahat.solvers.elastic_net.dense_hessian import DenseHessian
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.proximal_newton import ActiveSet, StackedActiveSet
from betahat.solvers.elastic_net.streamed import Streamed
from betahat.solvers.elastic_net.ties import Ties
from betahat.solvers.newton import Minima, Points, minimize

_FIRST_SET = np.zeros(1, np.intp)


class Solution(NamedTuple):
    """What is found for one penalty."""

    coef: Floats  # of the first training set
    errors: Floats  # of each set that leaves out a fold


class PathSolver(Protocol):
    """Solves every training set's problem along a path."""

    def null_gradient(self) -> Floats:
        """Return the first set's gradient where all that is penalised is zero."""

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for each penalty in turn. A later call goes on from where this one ends."""


class CrossProducts:
    """Least squares, in which each fold's path and error follow from cross-products alone."""

    def __init__(self, data: Streamed, factors: PenaltyFactors, ties: Ties | None) -> None:
        self._data, self._factors, self._ties, width = data, factors, ties, len(data.places)
        self._matrices = [DenseHessian(own[:width, :width].copy()) for own in data.products]
        self._states = [(np.zeros(width), -own[-1, :width]) for own in data.products]

    def null_gradient(self) -> Floats:
        self._follow(0, np.array([np.inf]))
        return np.asarray(self._states[0][1])

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        data, errors = self._data, []
        for training in range(1, len(self._states)):
            products = data.by_fold[data.trainings.held[training]]
            mixes = np.zeros((len(penalties), len(products)))  # the multiples that give a residual
            mixes[:, : len(data.places)], mixes[:, -1] = self._settled(training, penalties), -1.0
            squares = np.einsum("ij,ij->i", mixes @ products, mixes).clip(0.0)
            errors.append(squares / data.moments.held_weight[training])
        by_penalty = np.reshape(errors, (-1, len(penalties))).T
        return map(Solution, self._settled(0, penalties), by_penalty)

    def _settled(self, training: int, penalties: Floats) -> Floats:
        path, products = self._follow(training, penalties), self._data.products[training]
        if self._ties is None:
            return path
        width = path.shape[1]
        return self._ties.settle(
            np.full(len(path), training),
            penalties,
            path,
            lambda _, coef: coef @ products[:width, :width] - products[-1, :width],
        )

    def _follow(self, training: int, penalties: Floats) -> Floats:
        matrix, factors = self._matrices[training], self._factors
        coef, gradient = self._states[training]
        path: list[Floats] = []
        tolerance = 1e-3 * tolerances.PATH_STEP * np.sqrt(self._data.products[training, -1, -1])
        unit, is_lasso = factors.lasso[training], not factors.ridge[training].any()
        if training and not unit.any() and len(coef) <= tuning.STACKED_COEFFICIENTS:
            return _stacked_ridges(
                matrix, coef, gradient, factors.at(training, penalties), tolerance
            )
        while len(path) < len(penalties):
            before, penalty = np.count_nonzero(coef), factors.at(training, penalties[len(path)])
            coef, gradient = minimize_quadratic(matrix, coef, gradient, penalty, tolerance)
            path.append(coef)
            if is_lasso and np.count_nonzero(coef) == before and len(path) < len(penalties):
                falls = penalties[len(path) - 1] - penalties[len(path) :]
                ahead = _linear_segment(matrix, coef, gradient, penalty, unit, falls)
                if len(ahead):
                    path += list(ahead)
                    coef, gradient = ahead[-1], gradient + matrix.times(ahead[-1] - coef)
        self._states[training] = coef, gradient
        return np.array(path)


def _stacked_ridges(
    matrix: DenseHessian, coef: Floats, gradient: Floats, penalty: Penalty, tolerance: float
) -> Floats:
    """Solve a small quadratic under a stack of ridges, from one start."""
    size, path = len(penalty.lasso), np.tile(coef, (len(penalty.lasso), 1))
    hessians, allowed = np.tile(matrix.matrix, (size, 1, 1)), np.full(size, tolerance)
    for _ in range(2):  # the second mends the first's damping and rounding
        slopes = gradient + (path - coef) @ matrix.matrix
        path = minimize_quadratics(hessians, path, slopes, penalty, allowed)[0]
    return path


def _linear_segment(
    matrix: DenseHessian,
    coef: Floats,
    gradient: Floats,
    penalty: Penalty,
    unit: Floats,
    falls: Floats,
) -> Floats:
    """Follow a lasso's solution, a straight line, as its penalty falls and until a sign changes."""
    signs, active = np.sign(coef), (coef != 0) | (unit == 0) & (penalty.lasso == 0)
    direction = matrix.solve(active, penalty.ridge, unit * signs)
    falls = falls[: tuning.PATH_LOOK_AHEAD, None]
    ahead, slopes = coef + falls * direction, gradient + falls * matrix.times(direction)
    holds = (ahead * signs * unit >= 0) & (
        active | (np.abs(slopes) <= penalty.lasso - falls * unit)
    )
    return np.asarray(ahead[np.logical_and.accumulate(holds.all(axis=1))])


class _NewtonPath:
    """What the path solvers that take Newton steps share. `start` has a finite loss."""

    def __init__(
        self, data: Data, factors: PenaltyFactors, start: Floats, ties: Ties | None = None
    ) -> None:
        self._data, self._factors, self._start, self._ties = data, factors, start, ties
        self._solved: dict[float, Floats] = {}  # a ridge's latest solutions, by log penalty
        # The latest point of the first set, or of all of them, and the solver that reached it.
        self._coef = np.where(factors.barred[:1], 0.0, start)
        loss, gradient, hessians = data.evaluate(_FIRST_SET, self._coef, np.ones(1, bool))
        if not np.isfinite(loss[0]):
            raise ConvergenceError(
                "With no slopes, some row has a mean that the family does not allow, so the "
                "penalised fit has no start. Keep the intercept, or use the log or logit link."
            )
        self._points: Points | None = Points(loss, gradient)
        self._solver = ActiveSet(hessians, data.likelihood.is_quadratic)
        self._unit = 2 * float(loss[0]) or 1.0

    def null_gradient(self) -> Floats:
        ends = self._solve(self._solver, _FIRST_SET, np.inf, self._coef, self._points)
        self._coef, self._points = ends.coef, ends.last_points
        if not np.array_equal(ends.coef, ends.last_coef):
            self._points = self._data.evaluate(_FIRST_SET, ends.coef, np.zeros(1, bool))
        return np.asarray(self._points.gradient[0])

    def _solve(
        self,
        solver: ActiveSet,
        trainings: Ints,
        penalties: Floats | float,
        start: Floats,
        first: Points | None = None,
    ) -> Minima:
        """Solve a batch of problems, each of which is a training set under a penalty."""
        data = self._data
        least, most = tolerances.PATH_FOLD_STEP_RANGE
        # Iterating over many columns is as dear as a pass over many rows.
        size = data.n_rows * max(start.shape[1] / 100, 1)
        for_folds = min(max(tolerances.PATH_FOLD_STEP_A_ROW * size, least), most)
        allowed = np.where(data.trainings.held[trainings] < 0, tolerances.PATH_STEP, for_folds)
        solver.pose(self._factors.at(trainings, penalties), allowed, self._unit)
        ends = minimize(
            lambda problems, coef, curved: data.evaluate(trainings[problems], coef, curved),
            solver,
            start,
            None,
            first=first,
            tolerance=allowed,
            final_hessian=False,
            stall=tolerances.PATH_STALLED**2,
            unit=self._unit,
        )
        if not (ends.converged | (ends.decrement < tolerances.PATH_ROUNDING**2 * self._unit)).all():
            raise ConvergenceError(
                "The penalised fit did not settle. Use a larger penalty, fewer unpenalized terms "
                "or the family's default link."
            )
        return ends

    def _settled(self, trainings: Ints, penalties: Floats | float, coef: Floats) -> Floats:
        def gradients(own: Ints, at: Floats) -> Floats:
            return self._data.evaluate(own, at, np.zeros(len(own), bool)).gradient

        return self._ties.settle(trainings, penalties, coef, gradients) if self._ties else coef


class WarmStartPath(_NewtonPath):
    """Goes from each penalty to the next, with all the training sets in step."""

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        data, barred = self._data, self._factors.barred
        every, judged = np.arange(len(barred)), np.flatnonzero(data.trainings.held >= 0)
        if len(self._coef) < len(every):
            self._coef = np.vstack([self._coef, np.where(barred[1:], 0.0, self._start)])
            self._solver = ActiveSet([None] * len(every), data.likelihood.is_quadratic)
            self._points = None
        for penalty in penalties.tolist():
            self._move_towards(penalty)
            ends = self._solve(self._solver, every, penalty, self._coef, self._points)
            self._coef, self._points = ends.last_coef, ends.last_points
            if penalty > 0 and not self._factors.lasso.any():
                room = max(tuning.PATH_KEPT_VALUES // ends.coef.size, 1)
                self._solved = dict([*self._solved.items(), (np.log(penalty), ends.coef)][-room:])
            coef = self._settled(every, penalty, ends.coef)
            errors = data.errors(judged, coef[judged]) if len(judged) else np.empty(0)
            yield Solution(coef[0], errors)

    def _move_towards(self, penalty: float) -> None:
        """Start a ridge on the curve through its nearest solutions, if that is an improvement."""
        if len(self._solved) < 2 or not penalty or not self._data.likelihood.is_convex:
            return
        place, every = np.log(penalty), np.arange(len(self._coef))
        nearest = sorted(self._solved, key=lambda own: abs(own - place))[:4]
        weights = lagrange_weights(np.array(nearest), np.array([place]))[0]
        guess = np.tensordot(weights, [self._solved[own] for own in nearest], 1)
        assert self._points is not None
        curved = np.array([not hessian.is_direct for hessian in self._solver.hessians])
        loss, gradient, hessians = self._data.evaluate(every, guess, curved)
        charge = self._factors.at(every, penalty).at
        if (loss + charge(guess) < self._points.loss + charge(self._coef)).all():
            self._coef, self._points = guess, Points(loss, gradient)
            self._solver.renew(every[curved], hessians)


def lagrange_weights(known: Array, wanted: Array) -> Floats:
    """Return (wanted, known) weights that give the polynomial through values at distinct points."""
    is_own = np.eye(len(known), dtype=bool)
    ratios = (wanted[:, None, None] - known) / np.where(is_own, 1.0, known[:, None] - known)
    return np.asarray(np.where(is_own, 1.0, ratios).prod(axis=2))


class BatchedPath(_NewtonPath):
    """Solves a few penalties on all rows, then those between them, then every fold.

    A later batch starts so near its solutions that it can borrow the Hessians of an earlier one.
    """

    _data: Streamed

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        n_sets, size = self._factors.lasso.shape
        room = (
            tuning.PATH_STACKED_VALUES
            if size <= tuning.STACKED_COEFFICIENTS
            else tuning.PATH_HESSIAN_VALUES
        )
        length = max(1, room // max(n_sets * size**2, 1))
        for run in np.split(penalties, range(length, len(penalties), length)):
            coef, hessians = self._on_all_rows(run)
            errors = self._on_folds(run, coef, hessians) if n_sets > 1 else np.empty((len(run), 0))
            yield from map(Solution, self._settled(np.zeros(len(run), np.intp), run, coef), errors)

    def _on_all_rows(self, penalties: Floats) -> tuple[Floats, Floats]:
        """Return the solutions, and Hessians near them."""
        places = np.arange(len(penalties))
        is_anchor = (places % tuning.PATH_ANCHOR_SPACING == 0) | (places == places[-1])
        anchors, between = places[is_anchor], places[~is_anchor]
        again = np.zeros(len(anchors), np.intp)
        assert self._points is not None
        solver = ActiveSet(self._solver.matrices()[again])
        first = Points(self._points.loss[again], self._points.gradient[again])
        ends = self._solve(solver, again, penalties[anchors], self._coef[again], first)
        self._coef, self._solver = ends.last_coef[-1:], ActiveSet(solver.hessians[-1:])
        self._points = Points(ends.last_points.loss[-1:], ends.last_points.gradient[-1:])
        shares = np.array([np.interp(places, anchors, own) for own in np.eye(len(anchors))]).T
        coef, hessians = shares @ ends.coef, np.tensordot(shares, solver.matrices(), 1)
        if len(between):
            # Where a lasso has several solutions, only `ActiveSet` treats equal columns alike.
            solver = self._solver_for(hessians[between], bool(self._factors.ridge.any()))
            coef[between] = self._solve(solver, 0 * between, penalties[between], coef[between]).coef
            hessians[between] = solver.matrices()
        return coef, hessians

    def _on_folds(self, penalties: Floats, coef: Floats, hessians: Floats) -> Floats:
        """Return (penalties, folds) errors, given the solutions on all rows."""
        data, n_folds = self._data, len(self._factors.lasso) - 1
        trainings, places = np.divmod(np.arange(n_folds * len(coef)), len(coef))
        trainings += 1
        start, first = coef[places], data.evaluate_by_fold(coef)
        barred = self._factors.barred[trainings] & (start != 0)
        if len(own := np.flatnonzero(barred.any(axis=1))):
            start[barred] = 0.0
            again = data.evaluate(trainings[own], start[own], np.zeros(len(own), bool))
            first.loss[own], first.gradient[own] = again.loss, again.gradient
        solver = self._solver_for(hessians[places], may_stack=True)
        ends = self._solve(solver, trainings, penalties[places], start, first)
        solved = self._settled(trainings, penalties[places], ends.coef)
        return data.errors(trainings, solved).reshape(n_folds, -1).T

    def _solver_for(self, hessians: Floats, may_stack: bool) -> ActiveSet:
        is_stacked = may_stack and hessians.shape[1] <= tuning.STACKED_COEFFICIENTS
        return StackedActiveSet(hessians) if is_stacked else ActiveSet(hessians)


class KernelRidge:
    """A ridge's coefficients combine the rows, so the n x n kernel holds all that it needs.

    Each training set scales the columns in its own way, and so has a kernel of its own.
    """

    def __init__(self, data: InMemory, factors: PenaltyFactors, start: Floats) -> None:
        self._data, self._factors, self._start = data, factors, start
        self._reduced = [_Reduced(data, k, factors, start) for k in range(len(factors.ridge))]

    def null_gradient(self) -> Floats:
        return WarmStartPath(self._data, self._factors, self._start).null_gradient()

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        for whole, *folds in zip(*(x.path.trace(penalties) for x in self._reduced), strict=True):
            errors = np.array([fold.errors[0] for fold in folds])
            yield Solution(self._reduced[0].to_columns(whole.coef), errors)


class _Reduced:
    """One training set's ridge, on a square root of its kernel and the columns kept out of that.

    Those are the free ones, and any so large beside their penalty as to swamp the others.
    """

    def __init__(
        self, data: InMemory, training: int, factors: PenaltyFactors, start: Floats
    ) -> None:
        self._columns, self._n_equations = data.columns, data.likelihood.shape[0]
        width = data.columns.width
        ridge, barred = factors.ridge[training, :width], factors.barred[training, :width]
        inverse = np.divide(1.0, ridge, np.zeros(len(ridge)), where=(ridge > 0) & ~barred)
        apart = ((ridge == 0) & ~barred) | _swamping(inverse * data.moments.squares[0], data.n_rows)
        self._apart, self._inverse = np.flatnonzero(apart), inverse * ~apart
        upper, pivots, rank, _ = lapack.dpstrf(data.columns.kernel(self._inverse))
        root, self._pivots = np.triu(upper[:rank]), pivots[:rank] - 1
        self._triangle = root[:, :rank] if training == 0 else None
        own = data.columns.take(self._apart).toarray()
        columns = Columns(np.vstack([own, root[:, np.argsort(pivots)]]))
        ridges = np.tile(np.append(ridge[apart], np.ones(rank)), (1, self._n_equations))
        reduced = PenaltyFactors(np.sqrt(ridges), 0 * ridges, ridges, np.zeros(ridges.shape, bool))
        first = np.pad(start.reshape(self._n_equations, -1)[:, self._apart], [(0, 0), (0, rank)])
        self.path = WarmStartPath(data.only(training, columns), reduced, first.ravel())

    def to_columns(self, reduced: Floats) -> Floats:
        """Return the coefficients of the design's columns."""
        apart, rest = np.hsplit(reduced.reshape(self._n_equations, -1), [len(self._apart)])
        multiples = np.zeros((self._n_equations, self._columns.n_rows))
        multiples[:, self._pivots] = solve_triangular(self._triangle, rest.T, check_finite=False).T
        coef: Floats = self._columns.tdot(multiples) * self._inverse
        coef[:, self._apart] = apart
        return coef.ravel()


def _swamping(parts: Floats, n_rows: int) -> Bools:
    """Mark the few columns whose parts in a kernel dwarf that of all but the largest together."""
    return np.asarray(parts > tolerances.KERNEL_SWAMPING * np.sort(parts)[:-n_rows].sum())
