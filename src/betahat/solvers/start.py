"""Where the search for a likelihood's maximum begins: working columns, and a first guess."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times
from betahat.families.loss import Likelihood, Objective
from betahat.linalg.cholesky import OrderedCholesky
from betahat.solvers.basis import Basis, Span, find_basis
from betahat.solvers.cholesky_steps import Cholesky, Refresh
from betahat.solvers.newton import minimize_one

# A sample's coefficients that run off are followed until about this many events are expected where
# it has none. For each one that the other rows have, their step back is at least its reciprocal.
_SAMPLE_STALL = 0.03
_STEP_BACK = 10  # where they have none either, the step is about one


class Start(NamedTuple):
    """A first guess at the parameters."""

    basis: Basis
    parameters: Floats  # of the working columns
    scales: Floats  # the size of each parameter's column, as an effect on the linear predictor
    sizes: Floats  # the root mean square of each of the design's columns
    curvature: OrderedCholesky | None  # a stand-in for the Hessian, if one came free


def first_guess(rows: Rows, likelihood: Likelihood, constants: Floats, *, sample: bool) -> Start:
    """Start from the null model, or with `sample` from a rough fit to a sample of many rows.

    `constants` are the null model's parameters: each equation's constant, then any extra ones.
    """
    design, (n_equations, n_extra) = rows.design, likelihood.shape
    some, span = sample_and_span(rows, sample=sample and not likelihood.is_restricted)
    basis = span.basis
    coef = np.outer(constants[:n_equations], nearest_constant(some or rows, span))
    parameters = np.append(coef, constants[n_equations:])
    scales = np.append(np.tile(column_scales(design, span), n_equations), np.ones(n_extra))
    scales /= likelihood.eta_unit

    curvature = None
    if (information := likelihood.typical_information(constants)) is not None:
        # Where all rows have one mean, the Hessian is a multiple of the cross-products.
        curvature = span.orthogonal.times(information)
    if likelihood.is_restricted:
        _require_possible(Objective(basis.view(rows).reduce, likelihood), parameters)
    if some:
        n_kept = min(_held_values(rows) // 2, tuning.CACHED_BLOCK_VALUES)  # beside the rows as read
        objective = Objective(basis.view(some).cached_reduce(n_kept), likelihood)
        solver = solver_for(likelihood, "when_stale", curvature, scales)
        rough = minimize_one(
            objective,
            solver,
            parameters,
            scales,
            convex=likelihood.is_convex,
            tolerance=1e-2,
            stall=_SAMPLE_STALL,
        )
        if rough.converged:
            parameters, curvature = rough.coef, solver.factors[0]
        elif likelihood.is_convex and rough.history:
            # The sample is separated, though all the rows may not be. From the null model either
            # case takes many passes, so keep the coefficients that all the rows bear out.
            whole = Objective(basis.view(rows).reduce, likelihood)(rough.coef, False)
            steps = solver.factors[0].solve(whole.gradient) * scales
            mixed = np.where(np.abs(steps) < _STEP_BACK, rough.coef, parameters)
            if np.isfinite(whole.loss) and objective(mixed, False).loss < rough.history[0].loss:
                parameters, curvature = mixed, None
    return Start(
        basis, parameters, scales, np.sqrt(span.gram.diagonal() / span.total_weight), curvature
    )


def sample_and_span(
    rows: Rows, *, sample: bool, roots: Sequence[Floats] = ()
) -> tuple[Rows | None, Span]:
    """Return a sample to start from, if that is asked for and worthwhile, and `find_basis`."""
    n_rows, width = rows.census.n_rows, rows.design.width
    # The steps from a sample's Hessian converge at a rate set by its rows for each column.
    most = min(tuning.START_MOST_ROWS, tuning.START_MOST_ROWS_A_COLUMN * width)
    share = min(int(tuning.START_SHARE * n_rows), most)
    size = max(tuning.START_FEWEST_ROWS, share, tuning.START_ROWS_A_COLUMN * width)
    worthwhile = n_rows > 4 * size and width <= tuning.START_MOST_COLUMNS
    size = min(size, _held_values(rows) // rows.design.values_a_row)
    some = rows.sample(size) if sample and worthwhile else None
    span = find_basis(some or rows, roots=roots)
    # Columns that are independent in a sample are so in all the rows, but not the other way.
    if some and not span.basis.is_plain:
        span = find_basis(rows, roots=roots)
    return some, span


def _held_values(rows: Rows) -> int:
    """Return how many numbers a sample may take up."""
    n_values = rows.census.n_rows * rows.design.values_a_row
    return tuning.START_HELD_VALUES + int(tuning.START_HELD_SHARE * n_values)


def solver_for(
    likelihood: Likelihood,
    refresh: Refresh,
    curvature: OrderedCholesky | None,
    scales: Floats,
    free: Bools | None = None,
) -> Cholesky:
    """Return the step solver for one fit, given any stand-in for its first Hessian."""
    return Cholesky(
        refresh,
        [curvature] if curvature else [],
        free=None if free is None else free[None],
        exact=likelihood.is_exact,
        local_scales=None if likelihood.is_convex else scales,
    )


def nearest_constant(rows: Rows, span: Span) -> Floats:
    """Return the working coefficients whose linear predictor is nearest to one in every row."""
    if unit := rows.design.layout.unit:
        return (span.basis.kept < len(unit)).astype(np.float64)

    def column_sums(block: Block) -> Floats:
        weights = times(block.total_weight, block.trials)
        return block.tdot(block.ones if weights is None else weights)

    return span.orthogonal.solve(span.basis.view(rows).reduce(column_sums))


def _require_possible(objective: Objective, parameters: Floats) -> None:
    if not np.isfinite(objective(parameters, False).loss):
        raise ConvergenceError(
            "No starting point gives every row a mean that the family allows. Keep the intercept, "
            "or use the family's default link."
        )


def column_scales(design: Encoding, span: Span) -> Floats:
    """Return each working column's typical size; an indicator's is one, however rare it is."""
    basis = span.basis
    scales = np.sqrt(span.gram.diagonal() / span.total_weight)
    for item in design.layout.terms:
        if all(item.n_levels):
            scales[item.columns] = 1.0
    scales = scales[basis.kept]
    scales[basis.replaced] = np.sqrt(span.orthogonal.squares[basis.replaced] / span.total_weight)
    return scales
