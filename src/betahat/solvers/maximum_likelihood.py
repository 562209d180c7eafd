"""Drive a likelihood to its maximum: finite, at infinity, or on the boundary of possible means."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError, LimitError
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Likelihood, Objective, SeparatingDirection
from betahat.linalg.cholesky import OrderedCholesky, orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.solvers.basis import Basis, find_basis
from betahat.solvers.cholesky_steps import Refresh
from betahat.solvers.newton import Step, minimize_one, moved
from betahat.solvers.separation import Separation, find_separation
from betahat.solvers.start import Start, first_guess, solver_for

# How a descent ended. "flat" is a maximum to within rounding, unless there is separation.
Outcome: TypeAlias = Literal["converged", "flat", "stalled"]


@dataclass(frozen=True, eq=False)
class Optimum:
    """Where a likelihood is greatest, or how far the search has come, in working columns."""

    # Decrements at which estimates that are still moving prompt a search for separation.
    stalls: ClassVar[tuple[float, ...]] = (1e-3, 1e-5, 1e-8, tolerances.FLAT_DECREMENT, 1e-14, 0.0)

    start: Start
    basis: Basis
    parameters: Floats
    curvature: OrderedCholesky | None  # of the free parameters
    loss: float = np.inf
    history: tuple[Step, ...] = ()
    separation: Separation | None = None
    n_on_boundary: int = 0
    pearson: float = np.nan  # Pearson's statistic before the last step, if the descent found it

    @classmethod
    def at(cls, start: Start) -> "Optimum":
        """Begin a search."""
        return cls(start, start.basis, start.parameters, start.curvature)

    @property
    def limit(self) -> SeparatingDirection | None:
        """The direction in which the estimates are infinite, if there is one."""
        return self.separation.limit if self.separation else None

    @property
    def free(self) -> Bools:
        """Which parameters the rows that are not separated determine."""
        return self.separation.free if self.separation else np.ones(len(self.parameters), bool)

    def working(self, rows: Rows) -> Rows:
        """Show rows in the columns that `parameters` multiply."""
        return self.basis.view(rows)

    def inverse_information(self) -> Inverse:
        """Invert the information, with zeros for the parameters that separation holds still."""
        assert self.curvature is not None
        if self.separation is None:
            return self.curvature.compact_inverse
        inverse = np.zeros((len(self.parameters),) * 2)
        inverse[np.ix_(self.free, self.free)] = self.curvature.inverse()
        return Inverse(inverse)

    def descend(
        self, rows: Rows, likelihood: Any, refresh: Refresh, stall: float
    ) -> tuple[Self, Outcome]:
        """Move the free parameters until they settle or stall, in better columns if need be."""
        objective = Objective(self.working(rows).cached_reduce(), likelihood, self.limit)
        scales, free = self.start.scales, self.free if self.separation else None
        solver = solver_for(likelihood, refresh, self.curvature, scales, free)
        end = minimize_one(
            objective,
            solver,
            self.parameters,
            scales,
            tolerance=_step_tolerance(rows, likelihood),
            convex=likelihood.is_convex,
            stall=stall,
        )
        steps = end.history
        if refresh == "always":
            steps = tuple(step if step.newton else replace(step, newton=True) for step in steps)
        found = replace(
            self,
            parameters=end.coef,
            curvature=None,
            loss=end.loss,
            history=(*self.history, *steps),
            pearson=end.pearson if end.converged else np.nan,
        )
        strained = (
            not end.converged
            or solver.factors[0].amplification.max(initial=0) > tolerances.HESSIAN_AMPLIFICATION
        )
        if strained and stall and (closer := _refocused(rows, likelihood, found, stall)):
            return closer.descend(rows, likelihood, refresh, stall)
        if end.converged:
            return replace(found, curvature=solver.factors[0]), "converged"
        flat = _plateau(objective, found) if stall <= tolerances.FLAT_DECREMENT else None
        return replace(found, curvature=flat), "flat" if flat else "stalled"

    def separations(self, rows: Rows, likelihood: Likelihood) -> Iterable[Separation | None]:
        """Look for separation, in as many ways as there are, near estimates that have stalled."""
        (n_equations, n_extra), reduce = likelihood.shape, self.working(rows).cached_reduce()
        noise = np.append(self.basis.noise(self.start.sizes), np.zeros(n_extra))

        def over_cells(summarize: Any) -> Any:
            return reduce(lambda block: summarize(likelihood.cells(block)))

        coef = self.parameters.reshape(n_equations, -1)
        yield find_separation(over_cells, likelihood, coef, self.limit, noise)


M = TypeVar("M", bound=Optimum)
T = TypeVar("T")


def maximize(
    rows: Rows, likelihood: Likelihood, constants: Floats, solver: str = "newton"
) -> Optimum:
    """Maximise a likelihood, given the parameters of its null model."""
    width, n_equations = rows.design.width, likelihood.shape[0]
    if n_equations * width > limits.COEFFICIENTS:
        raise LimitError(
            f"{n_equations + 1:,} classes and {width:,} columns are past the limit of "
            f"{limits.COEFFICIENTS:,} coefficients. Is a column an ID? Merge classes or drop terms."
        )
    held = rows.reserve(likelihood.numbers_held(width))
    start = first_guess(held, likelihood, constants, sample=solver == "newton")
    return resume(rows, likelihood, Optimum.at(start), solver)


def resume(rows: Rows, likelihood: Likelihood, found: M, solver: str = "newton") -> M:
    """Go on to the maximum from a start, or from that of a similar likelihood."""
    rows = rows.reserve(likelihood.numbers_held(rows.design.width))
    if likelihood.barriers():
        found = _approach_boundary(rows, likelihood, found)
        if found.n_on_boundary:
            return found
    design, n_rows = rows.design, rows.census.n_rows
    # Reading a file, or a pass over few rows, costs more than a Hessian.
    refresh: Refresh = "always"
    if solver == "gradient":
        refresh = "last"  # the cross-products free descent from the columns' units
    elif isinstance(likelihood, FamilyLikelihood) and likelihood.family.has_constant_information:
        refresh = "first"
    elif rows.in_memory and (
        n_rows > design.block_rows or n_rows * design.width**2 > tuning.DEAR_HESSIAN_PRODUCTS
    ):
        refresh = "when_stale"
    return _settle(rows, likelihood, found, refresh)


def best_of(
    first: T,
    restarts: Iterable[Callable[[], T | None]],
    loss: Callable[[T], float],
    margin: float = 0.0,
) -> T:
    """Return the fit of least loss, for a likelihood that may have several peaks.

    A restart that gives None, fails to converge or meets indefinite information is passed over,
    and so is one that does not improve on the best so far by `margin`.
    """
    best = first
    for restart in restarts:
        with suppress(ConvergenceError, np.linalg.LinAlgError):
            other = restart()
            if other is not None and loss(other) < loss(best) - margin:
                best = other
    return best


def _approach_boundary(rows: Rows, likelihood: Likelihood, found: M) -> M:
    """Follow the maxima under ever weaker barriers, and count the rows left on the boundary."""
    first, *weaker = likelihood.barriers()
    found = _settle(rows, first, replace(found, curvature=None), "always")
    for barrier in weaker:
        try:
            found = _settle(rows, barrier, replace(found, curvature=None), "always")
        except ConvergenceError:
            break  # rounding allows no closer approach
    parameters, limit = found.parameters, found.limit

    def look(block: Block) -> tuple[int, float]:
        loss = likelihood.derivatives(block, parameters, limit, False).loss
        return likelihood.n_on_boundary(block, parameters, limit), loss

    n_on_boundary, loss = found.working(rows).reduce(look)
    loss = loss if np.isfinite(loss) else found.loss
    return replace(found, n_on_boundary=n_on_boundary, loss=loss)


def _settle(rows: Rows, likelihood: Likelihood, found: M, refresh: Refresh) -> M:
    """Take Newton steps. Each time they stall, set aside any further rows that are separated."""
    stalls = list(found.stalls)
    while stalls:
        found, outcome = found.descend(rows, likelihood, refresh, stalls[0])
        if outcome == "converged":
            return found
        n_known = found.separation.pairs.sum() if found.separation else 0
        tries = found.separations(rows, likelihood)
        if wider := next((own for own in tries if own and own.pairs.sum() > n_known), None):
            found = replace(found, parameters=wider.start, curvature=None, separation=wider)
        elif outcome == "flat":
            return found
        else:
            del stalls[0]
    raise unsettled()


def _step_tolerance(rows: Rows, likelihood: Likelihood) -> float:
    is_large = rows.census.n_rows > tolerances.LARGE_FIT_ROWS
    if is_large and likelihood.is_exact and not likelihood.is_restricted:
        return tolerances.NEWTON_STEP_WHEN_LARGE
    return tolerances.NEWTON_STEP


def _plateau(objective: Objective, found: Optimum) -> OrderedCholesky | None:
    """Return the curvature, if this is a finite maximum that is flat to within rounding.

    A cutpoint between classes that lie far apart is one. A little is added to the Hessian's
    diagonal, which gives the flat direction a huge standard error and leaves the others theirs.
    """
    likelihood, free = objective.likelihood, found.free
    if not likelihood.is_convex or likelihood.is_restricted:
        return None
    point = objective(found.parameters, True)
    gradient, hessian = point.gradient[free], point.hessian[np.ix_(free, free)]
    curvature = orthogonalize(hessian + tolerances.SINGULAR_RIDGE * np.diag(hessian.diagonal()))
    is_flat = (
        curvature.independent.all()
        and gradient @ curvature.solve(gradient) < tolerances.FLAT_DECREMENT
    )
    return curvature if is_flat else None


def _refocused(rows: Rows, likelihood: Likelihood, found: M, stall: float) -> M | None:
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
        if stall <= tolerances.FLAT_DECREMENT and n_equations == 1:
            information = likelihood.scores(block, centred.ravel(), None).information
            if information is not None:
                return replace(block, weights=information, trials=None)
        n_possible = likelihood.possible(block, centred, None).sum(axis=0)
        return replace(block, weights=(n_possible > 1).astype(np.float64))

    doubtful = rows.map_blocks(in_doubt)
    gram = basis.view(doubtful).reduce(lambda b: b.gram(times(b.total_weight, b.trials))).matrix()
    if (
        not gram.diagonal().all()
        or orthogonalize(gram).amplification.max() < tolerances.HESSIAN_AMPLIFICATION
    ):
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
