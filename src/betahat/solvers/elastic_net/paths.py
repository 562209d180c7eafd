"""The order in which a path's problems are solved, and where each one starts.

| Tracer          | For                         | Passes over the rows                        |
|-----------------|-----------------------------|---------------------------------------------|
| `CrossProducts` | Tall least squares          | None beyond the first                       |
| `Waves`         | Other tall data             | Each serves many penalties and folds        |
| `Stepwise`      | Columns in memory           | Each serves every fold, at one penalty      |
| `Stacked`       | Few columns in memory       | Each serves every fold, at many penalties   |
| `RowSpace`      | A ridge on very few rows    | `Stepwise`, on no more columns than rows    |
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError
from betahat.solvers.elastic_net.active_set import (
    MOST_STACKED,
    Penalty,
    minimize_quadratic,
    minimize_quadratics,
)
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.data import Data, Solution, Weighting
from betahat.solvers.elastic_net.dense_hessian import Tabulated
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.proximal_newton import Problem, Request, minimize
from betahat.solvers.elastic_net.streamed import Streamed

# The violation that may be left, as a share of the root of the null deviance.
_TOLERANCE = 1e-10
# A fold's coefficients serve only for its error, which they move less the more rows it has.
_FOLD_TOLERANCE_A_ROW, _FOLD_TOLERANCES = 3e-12, (3e-9, 1e-6)
_LOOK_AHEAD = 25  # penalties
_ANCHOR_SPACING = 9
_HESSIAN_VALUES = 15_000_000  # in one wave
_SWAMPING = 1e4  # a column with this many times the rest's part in a kernel would round them away


class CrossProducts:
    """Least squares, in which each fold's path and error follow from cross-products alone."""

    def __init__(self, data: Streamed, weightings: Sequence[Weighting]) -> None:
        self._data, self._weightings, width = data, weightings, len(data.places)
        self._matrices = [Tabulated(own[:width, :width].copy()) for own in data.products]
        self._states = [(np.zeros(width), -own[-1, :width]) for own in data.products]

    def null_gradient(self) -> Floats:
        """Return the first set's gradient where all that is penalised is zero."""
        self._follow(0, np.array([np.inf]))
        return np.asarray(self._states[0][1])

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for each penalty in turn."""
        data, errors = self._data, []
        for training in range(1, len(self._states)):
            products = data.by_fold[data.trainings.held[training]]
            mixes = np.zeros((len(penalties), len(products)))  # the multiples that give a residual
            mixes[:, : len(data.places)], mixes[:, -1] = self._follow(training, penalties), -1.0
            squares = np.einsum("ij,ij->i", mixes @ products, mixes).clip(0.0)
            errors.append(squares / data.moments.held_mass[training])
        by_penalty = np.reshape(errors, (-1, len(penalties))).T
        return map(Solution, self._follow(0, penalties), by_penalty)

    def _follow(self, training: int, penalties: Floats) -> Floats:
        matrix, weighting = self._matrices[training], self._weightings[training]
        coef, gradient = self._states[training]
        path: list[Floats] = []
        tolerance = 1e-3 * _TOLERANCE * np.sqrt(self._data.products[training, -1, -1])
        is_lasso = not weighting.ridge.any()
        if training and not weighting.lasso.any() and len(coef) <= MOST_STACKED:
            return _all_at_once(matrix, coef, gradient, map(weighting.at, penalties), tolerance)
        while len(path) < len(penalties):
            before, penalty = np.count_nonzero(coef), weighting.at(penalties[len(path)])
            coef, gradient = minimize_quadratic(matrix, coef, gradient, penalty, tolerance)
            path.append(coef)
            if is_lasso and np.count_nonzero(coef) == before and len(path) < len(penalties):
                falls = penalties[len(path) - 1] - penalties[len(path) :]
                ahead = _straight_on(matrix, coef, gradient, penalty, weighting.lasso, falls)
                if len(ahead):
                    path += list(ahead)
                    coef, gradient = ahead[-1], gradient + matrix.times(ahead[-1] - coef)
        self._states[training] = coef, gradient
        return np.array(path)


def _all_at_once(
    matrix: Tabulated,
    coef: Floats,
    gradient: Floats,
    penalties: Iterable[Penalty],
    tolerance: float,
) -> Floats:
    """Solve a small quadratic under many ridges, from one start."""
    penalty = Penalty(*map(np.array, zip(*penalties, strict=True)))
    size, path = len(penalty.lasso), np.tile(coef, (len(penalty.lasso), 1))
    hessians, tolerances = np.tile(matrix.matrix, (size, 1, 1)), np.full(size, tolerance)
    for _ in range(2):  # the second mends the first's damping and rounding
        slopes = gradient + (path - coef) @ matrix.matrix
        path = minimize_quadratics(hessians, path, slopes, penalty, tolerances)[0]
    return path


def _straight_on(
    matrix: Tabulated, coef: Floats, gradient: Floats, penalty: Penalty, unit: Floats, falls: Floats
) -> Floats:
    """Follow a lasso's solution, a straight line, as its penalty falls and until a sign changes."""
    signs, active = np.sign(coef), (coef != 0) | (unit == 0) & (penalty.lasso == 0)
    direction = matrix.solve(active, penalty.ridge, unit * signs)
    falls = falls[:_LOOK_AHEAD, None]
    ahead, slopes = coef + falls * direction, gradient + falls * matrix.times(direction)
    holds = (ahead * signs * unit >= 0) & (
        active | (np.abs(slopes) <= penalty.lasso - falls * unit)
    )
    return np.asarray(ahead[np.logical_and.accumulate(holds.all(axis=1))])


class _Newton:
    """What the tracers that take Newton steps share. `start` has a finite loss."""

    def __init__(self, data: Data, weightings: Sequence[Weighting], start: Floats) -> None:
        self._data, self._weightings = data, weightings
        (point,) = data.evaluate([Request(0, start, True)])
        if not np.isfinite(point.loss):
            raise ConvergenceError(
                "With no slopes, some row has a mean that the family does not allow, so the "
                "penalised fit has no start. Keep the intercept, or use the log or logit link."
            )
        self._unit = float(np.sqrt(2 * point.loss)) or 1.0
        self._last = self._problem(0, np.inf, start)  # the first set's latest problem
        self._last.accept(point)

    def null_gradient(self) -> Floats:
        """Return the first set's gradient where all that is penalised is zero."""
        minimize(self._data.evaluate, [self._last])
        assert self._last.point is not None
        if self._last.coef is not self._last.point.coef:
            self._last.accept(*self._data.evaluate([self._last.request()]))
        return self._last.point.gradient

    def _problem(self, training: int, penalty: float, start: Floats) -> Problem:
        data, weighting, tolerance = self._data, self._weightings[training], _TOLERANCE
        if data.trainings.held[training] >= 0:
            tolerance = float(np.clip(_FOLD_TOLERANCE_A_ROW * data.n_rows, *_FOLD_TOLERANCES))
        coef = np.where(weighting.barred, 0.0, start)
        quadratic = data.loss.is_quadratic
        return Problem(training, weighting.at(penalty), coef, self._unit, tolerance, quadratic)

    def _continued(self, problem: Problem, penalty: float) -> Problem:
        """Change a problem's penalty, keeping its last point and Hessian."""
        changed = self._weightings[problem.training].at(penalty)
        return replace(problem, penalty=changed, violation=np.inf)


class Stepwise(_Newton):
    """Goes from each penalty to the next, with all the training sets in step."""

    def __init__(self, data: Data, weightings: Sequence[Weighting], start: Floats) -> None:
        super().__init__(data, weightings, start)
        self._others = [self._problem(k, np.inf, start) for k in range(1, len(weightings))]

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for each penalty in turn."""
        judged = np.flatnonzero(self._data.trainings.held >= 0).tolist()
        for penalty in penalties.tolist():
            problems = [self._continued(one, penalty) for one in (self._last, *self._others)]
            minimize(self._data.evaluate, problems)
            self._last, *self._others = problems
            coef = np.array([problems[training].coef for training in judged])
            yield Solution(self._last.coef, self._data.errors(judged, coef) if judged else coef)


class Waves(_Newton):
    """Solves a few penalties on all rows, then those between them, then every fold.

    A later wave starts so near its solutions that it can borrow the Hessians of an earlier one.
    """

    _data: Streamed

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for all the penalties, in runs whose Hessians fit in memory."""
        values = len(self._weightings) * len(self._last.coef) ** 2
        length = max(1, _HESSIAN_VALUES // max(values, 1))
        for start in range(0, len(penalties), length):
            yield from self._run(penalties[start : start + length].tolist())

    def _run(self, penalties: list[float]) -> Iterator[Solution]:
        data, n_folds = self._data, len(self._weightings) - 1
        whole = self._on_all_rows(penalties)
        self._last, errors = whole[-1], np.empty((len(whole), 0))
        if n_folds:
            folds = [
                _borrowing(self._problem(training, penalty, solved.coef), _matrix(solved))
                for penalty, solved in zip(penalties, whole, strict=True)
                for training in range(1, n_folds + 1)
            ]
            points = data.evaluate_by_fold(np.array([solved.coef for solved in whole]))
            for problem, point in zip(folds, points, strict=True):
                if np.array_equal(problem.coef, point.coef):
                    problem.accept(point)
            minimize(data.evaluate, folds)
            coef = np.array([problem.coef for problem in folds])
            errors = data.errors([problem.training for problem in folds], coef)
        return map(Solution, [solved.coef for solved in whole], errors.reshape(len(whole), n_folds))

    def _on_all_rows(self, penalties: list[float]) -> list[Problem]:
        last = len(penalties) - 1
        anchors = sorted({*range(0, last, _ANCHOR_SPACING), last})
        problems = {
            place: _borrowing(self._continued(self._last, penalties[place]), _matrix(self._last))
            for place in anchors
        }
        minimize(self._data.evaluate, list(problems.values()))
        between = {}
        for low, high in pairwise(anchors):
            left, right = problems[low], problems[high]
            for place in range(low + 1, high):
                share = (place - low) / (high - low)
                coef = (1 - share) * left.coef + share * right.coef
                matrix = (1 - share) * _matrix(left) + share * _matrix(right)
                between[place] = _borrowing(self._problem(0, penalties[place], coef), matrix)
        minimize(self._data.evaluate, list(between.values()))
        return [(problems | between)[place] for place in range(len(penalties))]


def _matrix(problem: Problem) -> Floats:
    assert isinstance(problem.hessian, Tabulated)
    return problem.hessian.matrix


def _borrowing(problem: Problem, matrix: Floats) -> Problem:
    problem.hessian = Tabulated(matrix)
    return problem


class RowSpace:
    """A ridge's coefficients combine the rows, so the n x n kernel holds all that it needs.

    Each training set scales the columns in its own way, and so has a kernel of its own.
    """

    def __init__(self, data: InMemory, weightings: Sequence[Weighting], start: Floats) -> None:
        self._data, self._weightings, self._start = data, weightings, start
        self._reduced = [_Reduced(data, k, own, start) for k, own in enumerate(weightings)]

    def null_gradient(self) -> Floats:
        """Return the first set's gradient where all that is penalised is zero."""
        return Stepwise(self._data, self._weightings[:1], self._start).null_gradient()

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for each penalty in turn."""
        for whole, *folds in zip(*(x.tracer.trace(penalties) for x in self._reduced), strict=True):
            errors = np.array([fold.errors[0] for fold in folds])
            yield Solution(self._reduced[0].to_columns(whole.coef), errors)


class _Reduced:
    """One training set's ridge, on a square root of its kernel and the columns kept out of that.

    Those are the free ones, and any so large beside their penalty as to swamp the others.
    """

    def __init__(self, data: InMemory, training: int, weighting: Weighting, start: Floats) -> None:
        self._columns, self._n_equations = data.columns, data.loss.n_equations
        width = data.columns.width
        ridge, barred = weighting.ridge[:width], weighting.barred[:width]
        inverse = np.divide(1.0, ridge, np.zeros(len(ridge)), where=(ridge > 0) & ~barred)
        apart = ((ridge == 0) & ~barred) | _swamping(inverse * data.moments.squares[0], data.n_rows)
        self._apart, self._inverse = np.flatnonzero(apart), inverse * ~apart
        upper, pivots, rank, _ = lapack.dpstrf(data.columns.kernel(self._inverse))
        root, self._pivots = np.triu(upper[:rank]), pivots[:rank] - 1
        self._triangle = root[:, :rank] if training == 0 else None
        own = data.columns.take(self._apart).toarray()
        columns = Columns(np.vstack([own, root[:, np.argsort(pivots)]]))
        ridges = np.tile(np.append(ridge[apart], np.ones(rank)), self._n_equations)
        reduced = Weighting(np.sqrt(ridges), 0 * ridges, ridges, np.zeros(len(ridges), bool))
        first = np.pad(start.reshape(self._n_equations, -1)[:, self._apart], [(0, 0), (0, rank)])
        self.tracer = Stepwise(data.only(training, columns), [reduced], first.ravel())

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
    return np.asarray(parts > _SWAMPING * np.sort(parts)[:-n_rows].sum())
