"""Drive a likelihood to its maximum: finite, at infinity, or on the boundary of possible means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError, LimitError
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.design.layout import MAX_COEFFICIENTS
from betahat.design.rows import Reduce
from betahat.families.loss import Likelihood, Limit, Objective
from betahat.linalg.cholesky import Orthogonal, orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.solvers.basis import Basis, find_basis
from betahat.solvers.newton import Descent, Refresh, Step, minimize, moved
from betahat.solvers.separation import Separation, find_separation
from betahat.solvers.start import Start, first_guess

# Decrements at which estimates that are still moving prompt a search for separation.
_STALLS = (1e-3, 1e-5, 1e-8, 1e-11, 1e-14, 0.0)
FLAT = 1e-11  # a decrement at which, with no separation, the maximum has been reached
_RIDGE = 1e-10  # as a share of the Hessian's diagonal
# Past this amplification of rounding in the Hessian, standard errors have under nine digits.
_STRAINED = 1e7
# How far the last step may move a linear predictor. The estimates take that step, but the Hessian
# is from before it. Each digit of the errors past the sixth would cost large data another pass.
_TOLERANCE, _TOLERANCE_WHEN_LARGE = 1e-8, 1e-6
_SLACK_WHEN_EXACT = 4  # a step by the true Hessian still leaves only rounding in the estimates
LARGE_ROWS = 250_000
_DEAR_HESSIAN = 10_000_000  # products, past which a Hessian costs several gradients


@dataclass(frozen=True, eq=False)
class Maximum:
    """Where a likelihood is greatest, or how far the search has come, in working columns."""

    start: Start
    basis: Basis
    parameters: Floats
    curvature: Orthogonal | None  # of the free parameters
    loss: float = np.inf
    history: tuple[Step, ...] = ()
    separation: Separation | None = None
    n_on_boundary: int = 0
    pearson: float = np.nan  # on large data, Pearson's statistic from the last pass, to six digits

    @classmethod
    def at(cls, start: Start) -> "Maximum":
        """Begin a search."""
        return cls(start, start.basis, start.parameters, start.curvature)

    @property
    def limit(self) -> Limit | None:
        """The direction in which the estimates are infinite, if there is one."""
        return self.separation.limit if self.separation else None

    @property
    def is_finite(self) -> bool:
        """Whether `limits` are all zero."""
        return self.separation is None

    def working(self, rows: Rows) -> Rows:
        """Show rows in the columns that `parameters` multiply."""
        return self.basis.view(rows)

    def limits(self, contrasts: Floats) -> Floats:
        """Return, for each row of `contrasts`, zero if it is finite, and otherwise its limit."""
        return self.separation.limits(contrasts) if self.separation else np.zeros(len(contrasts))

    def inverse_information(self) -> Inverse:
        """Invert the information, with zeros for the parameters that separation holds still."""
        assert self.curvature is not None
        if self.separation is None:
            return self.curvature.compact_inverse
        inverse, free = np.zeros((len(self.parameters),) * 2), self.separation.free
        inverse[np.ix_(free, free)] = self.curvature.inverse()
        return Inverse(inverse)


M = TypeVar("M", bound=Maximum)
L = TypeVar("L", bound=Likelihood)


def maximize(
    rows: Rows, likelihood: Likelihood, constants: Floats, solver: str = "newton"
) -> Maximum:
    """Maximise a likelihood, given the parameters of its null model."""
    width, n_equations = rows.design.width, likelihood.shape[0]
    if n_equations * width > MAX_COEFFICIENTS:
        raise LimitError(
            f"{n_equations + 1:,} classes and {width:,} columns are past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients. Is a column an ID? Merge classes or drop terms."
        )
    held = rows.reserve(likelihood.numbers_held(width))
    start = first_guess(held, likelihood, constants, sample=solver == "newton")
    return resume(rows, likelihood, Maximum.at(start), solver)


def resume(rows: Rows, likelihood: Likelihood, found: Maximum, solver: str = "newton") -> Maximum:
    """Go on to the maximum from a start, or from that of a similar likelihood."""
    rows = rows.reserve(likelihood.numbers_held(rows.design.width))
    if likelihood.barriers():
        found = approach_boundary(rows, likelihood, found, partial(_descend, refresh="always"))
        if found.n_on_boundary:
            return found
    design, n_rows = rows.design, rows.census.n_rows
    # Reading a file, or a pass over few rows, costs more than a Hessian.
    refresh: Refresh = "always"
    if solver == "gradient":
        refresh = "last"  # the cross-products free descent from the columns' units
    elif likelihood.has_constant_information:
        refresh = "first"
    elif rows.in_memory and (
        n_rows > design.block_rows or n_rows * design.width**2 > _DEAR_HESSIAN
    ):
        refresh = "thrifty"
    return _descend(rows, likelihood, found, refresh)


def approach_boundary(rows: Rows, likelihood: L, found: M, descend: Callable[[Rows, L, M], M]) -> M:
    """Follow the maxima under ever weaker barriers, and count the rows left on the boundary."""
    first, *weaker = likelihood.barriers()
    found = descend(rows, first, replace(found, curvature=None))
    for barrier in weaker:
        try:
            found = descend(rows, barrier, replace(found, curvature=None))
        except ConvergenceError:
            break  # rounding allows no closer approach
    parameters, limit = found.parameters, found.limit

    def look(block: Block) -> tuple[int, float]:
        loss = likelihood.derivatives(block, parameters, limit, False).loss
        return likelihood.n_on_boundary(block, parameters, limit), loss

    n_on_boundary, loss = found.working(rows).reduce(look)
    loss = loss if np.isfinite(loss) else found.loss
    return replace(found, n_on_boundary=n_on_boundary, loss=loss)


def _is_large(rows: Rows, likelihood: Likelihood) -> bool:
    return rows.census.n_rows > LARGE_ROWS and not likelihood.is_restricted


def step_tolerance(rows: Rows, likelihood: Likelihood) -> float:
    """Return how far the last step of a descent may move a linear predictor."""
    if not _is_large(rows, likelihood):
        return _TOLERANCE
    return _TOLERANCE_WHEN_LARGE * (_SLACK_WHEN_EXACT if likelihood.is_exact else 1)


def _descend(rows: Rows, likelihood: Likelihood, found: Maximum, refresh: Refresh) -> Maximum:
    """Take Newton steps. Each time they stall, look for better columns, then for separation."""
    reduce = found.basis.view(rows).cached_reduce()
    is_large, tolerance = _is_large(rows, likelihood), step_tolerance(rows, likelihood)
    for stall in _STALLS:
        search = partial(minimize, refresh=refresh, tolerance=tolerance, stall=stall)
        found, end = _step(reduce, likelihood, found, search)
        strained = not end.converged or end.curvature.amplification.max(initial=0) > _STRAINED
        if strained and stall and (closer := _refocused(rows, likelihood, found, stall)):
            found, reduce = closer, closer.basis.view(rows).cached_reduce()
        elif end.converged:
            # In a fit that is all but exact, the last step takes away much of Pearson's statistic.
            settled = is_large and end.history[-1].decrement < 1e-8 * end.pearson
            return replace(
                found, curvature=end.curvature, pearson=end.pearson if settled else np.nan
            )
        elif separation := _separation(reduce, likelihood, found):
            found = replace(found, parameters=separation.start, separation=separation)
        elif stall <= FLAT and (curvature := _plateau(reduce, likelihood, found)):
            return replace(found, curvature=curvature)
    raise unsettled()


def _plateau(reduce: Reduce, likelihood: Likelihood, found: Maximum) -> Orthogonal | None:
    """Return the curvature, if this is a finite maximum that is flat to within rounding.

    A cutpoint between classes that lie far apart is one. A little is added to the Hessian's
    diagonal, which gives the flat direction a huge standard error and leaves the others theirs.
    """
    if not likelihood.is_convex or not likelihood.is_exact or likelihood.is_restricted:
        return None
    free = found.separation.free if found.separation else None
    parameters = found.parameters if free is None else found.parameters[free]
    point = Objective(reduce, likelihood, found.limit, free)(parameters, True)
    gradient, hessian = point.gradient, point.hessian
    assert hessian is not None
    curvature = orthogonalize(hessian + _RIDGE * np.diag(hessian.diagonal()))
    is_flat = curvature.independent.all() and gradient @ curvature.solve(gradient) < FLAT
    return curvature if is_flat else None


def _step(
    reduce: Reduce, likelihood: Likelihood, found: Maximum, search: Callable[..., Descent]
) -> tuple[Maximum, Descent]:
    """Move the free parameters until they settle or stall."""
    free = found.separation.free if found.separation else None
    moving: Any = slice(None) if free is None else free
    parameters = found.parameters.copy()
    end = search(
        Objective(reduce, likelihood, found.limit, free),
        parameters[moving],
        found.start.scales[moving],
        curvature=found.curvature,
        exact=likelihood.is_exact,
        convex=likelihood.is_convex,
    )
    parameters[moving] = end.coef
    history = (*found.history, *with_held(end.history, parameters, moving))
    return replace(
        found, parameters=parameters, curvature=None, loss=end.loss, history=history
    ), end


def with_held(steps: list[Step], parameters: Floats, moving: Bools | slice) -> tuple[Step, ...]:
    """Fill out steps of the `moving` parameters with the others."""

    def whole(path: Floats) -> Floats:
        filled = np.tile(parameters, (len(path), 1))
        filled[:, moving] = path
        return filled

    return moved(steps, whole)


def _separation(reduce: Reduce, likelihood: Likelihood, found: Maximum) -> Separation | None:
    n_equations, n_extra = likelihood.shape
    noise = np.append(found.basis.noise(found.start.sizes), np.zeros(n_extra))

    def over_cells(summarize: Any) -> Any:
        return reduce(lambda block: summarize(likelihood.cells(block)))

    coef = found.parameters.reshape(n_equations, -1)
    return find_separation(over_cells, likelihood, coef, found.limit, noise)


def _refocused(rows: Rows, likelihood: Likelihood, found: Maximum, stall: float) -> Maximum | None:
    """Change to working columns for the rows still in doubt, if the first cannot tell them apart.

    Only those rows carry information, and a steep transition far from the columns' centres leaves
    them so nearly collinear that it would pass for separation. Once the loss is flat, rows are
    weighed by their information instead, which under the inverse link can span many powers of ten.
    """
    basis, (n_equations, n_extra) = found.basis, likelihood.shape
    if found.separation or n_extra or basis is not found.start.basis:
        return None
    centred = basis.to_design(found.parameters.reshape(n_equations, -1))

    def in_doubt(block: Block) -> Block:
        if stall <= FLAT and n_equations == 1:
            information = likelihood.scores(block, centred.ravel(), None).information
            if information is not None:
                return replace(block, weights=information, trials=None)
        n_possible = likelihood.possible(block, centred, None).sum(axis=0)
        return replace(block, weights=(n_possible > 1).astype(np.float64))

    doubtful = rows.map_blocks(in_doubt)
    gram = basis.view(doubtful).reduce(lambda b: b.gram(times(b.mass, b.trials))).matrix()
    if not gram.diagonal().all() or orthogonalize(gram).amplification.max() < _STRAINED:
        return None
    closer = replace(find_basis(doubtful).basis, null_vector=basis.null_vector)
    if not np.array_equal(closer.kept, basis.kept):
        return None

    def in_closer(path: Floats) -> Floats:
        by_equation = path.reshape(len(path), n_equations, -1)
        return closer.to_working(basis.to_design(by_equation)).reshape(path.shape)

    parameters, history = closer.to_working(centred).ravel(), moved(found.history, in_closer)
    return replace(found, basis=closer, parameters=parameters, history=history)


def unsettled() -> ConvergenceError:
    """Return the refusal for a descent that did not converge."""
    return ConvergenceError(
        "The fit did not converge. Outcomes may be all but separated, a column may have extreme "
        "values, or the link may not suit the data. Check for outliers, drop terms, or for two "
        "classes try logit with firth=True."
    )
