"""Drive a logistic model of two or more classes to its estimates, finite or not."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import linalg, special

from betahat.arrays import Floats, Ints
from betahat.design import Block, Design, Rows
from betahat.design.block import times
from betahat.design.in_place import in_place
from betahat.design.layout import MAX_COEFFICIENTS
from betahat.design.rows import Reduce
from betahat.display import frame, number, p_text
from betahat.errors import ConvergenceError, LimitError, require_flag
from betahat.linalg.cholesky import Orthogonal, orthogonalize
from betahat.models.basis import Basis, Span, find_basis
from betahat.models.linear.coefficients import CoefficientFit, as_odds_ratios, information_criteria
from betahat.models.model import Classifier, softmax
from betahat.models.solvers.likelihood import (
    Likelihood,
    Limit,
    is_stacked,
    log_odds,
    probabilities,
)
from betahat.models.solvers.newton import Descent, Point, Refresh, Step, minimize
from betahat.models.solvers.separation import SUSPECT, Separation, find_separation

if TYPE_CHECKING:
    import polars as pl

_SAMPLE_ROWS = 30_000
_WIDEST_SAMPLED = 300
# Decrements at which estimates that are still moving prompt a search for separation.
_STALLS = (1e-3, 1e-5, 1e-8, 1e-11, 1e-14, 0.0)
# Past this amplification of rounding in the Hessian, standard errors have under nine digits.
_STRAINED = 1e7


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LikelihoodFit(CoefficientFit, Classifier):
    """What logistic and multinomial fits share."""

    class_to_equation: Ints  # each class's equation, counting from 1; the baseline has 0
    limit: Limit | None  # under separation, in the centred columns
    deviance: float
    null_deviance: float
    saturated: float  # the log likelihood of a perfect fit
    steps: tuple[Step, ...]

    @property
    def history(self) -> "pl.DataFrame":
        """The solver's iterations: `iteration`, `loss`, `decrement` and `method`.

        The loss is minus the log likelihood, without constants and with any penalty.
        """
        return frame(
            {
                "iteration": range(len(self.steps)),
                "loss": [step.loss for step in self.steps],
                "decrement": [step.decrement for step in self.steps],
                "method": ["newton" if step.newton else "gradient" for step in self.steps],
            }
        )

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return the coefficient table, with Wald intervals at `level`.

        With `exponentiate`, estimates and intervals are odds ratios; standard errors stay on the
        scale of log odds.
        """
        require_flag("exponentiate", exponentiate)
        columns = self.tidy_columns(level)
        return frame(as_odds_ratios(columns) if exponentiate else columns)

    def log_odds(self, block: Block) -> Floats:
        return log_odds(block, self.centred, self.limit)[self.class_to_equation]

    def score(self, block: Block) -> Floats:
        return self.basis.blank_undetermined(block, softmax(self.log_odds(block)))

    def statistics(self) -> dict[str, Any]:
        df = self.rank - self.design.intercept * len(self.centred)
        gain = max(self.null_deviance - self.deviance, 0.0) if df else np.nan
        return super().statistics() | {
            "df_residual": self.df_residual,
            "statistic": gain,
            "df": df,
            "p_value": float(special.chdtrc(df, gain)),
            **information_criteria(self.saturated - self.deviance / 2, self.rank, self.nobs),
            "deviance": self.deviance,
            "null_deviance": self.null_deviance,
        }

    def closing(self) -> list[tuple[str, str]]:
        found = self.statistics()
        left = f"{number(self.deviance)} on {self.df_residual:,} degrees of freedom"
        lines = [("Deviance", f"{left} (null {number(self.null_deviance)})")]
        if found["df"]:
            test = f"{number(found['statistic'])} on {found['df']:,} df"
            lines.append(("Likelihood ratio", f"{test}, p {p_text(found['p_value'])}"))
        return [*lines, ("AIC, BIC", f"{number(found['aic'])}, {number(found['bic'])}")]


class Estimate(NamedTuple):
    """Where the likelihood is greatest, in working columns."""

    basis: Basis
    working: Floats  # (equations, columns)
    covariance: Floats
    loss: float
    history: list[Step]
    separation: Separation | None = None

    @property
    def limit(self) -> Limit | None:
        """The direction in which the estimates are infinite, if there is one."""
        return self.separation.limit if self.separation else None

    def fields(self, design: Design) -> dict[str, Any]:
        """Return what a `LikelihoodFit` keeps of this."""
        basis, limit = self.basis, self.limit
        coef: Floats = np.where(
            basis.aliased, np.nan, basis.to_design(self.working, design)
        ).ravel()
        if self.separation and limit:
            lifts = basis.to_design(np.eye(basis.rank), design).T
            coef += self.separation.limits(linalg.block_diag(*[lifts] * len(self.working)))
            limit = replace(limit, direction=basis.to_design(limit.direction))
        return {
            "design": design,
            "coef": coef,
            "centred": basis.to_design(self.working),
            "basis": basis,
            "covariance": self.covariance,
            "test_df": np.inf,
            "limit": limit,
            "steps": tuple(self.history),
        }


def estimate(
    rows: Rows, likelihood: Likelihood, null_coef: Floats, solver: str = "newton"
) -> Estimate:
    """Maximise the likelihood. `null_coef` is each equation's best constant."""
    design, n_equations = rows.design, len(null_coef)
    if n_equations * design.width > MAX_COEFFICIENTS:
        raise LimitError(
            f"{n_equations + 1:,} classes and {design.width:,} columns are past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients. Is a column an ID? Merge classes or drop terms."
        )
    stacked = is_stacked(n_equations + 1, design.width)
    rows = rows.holding(n_equations * (design.width if stacked else 3))
    size = max(_SAMPLE_ROWS, 200 * design.width)
    sampled = solver == "newton" and design.census.n_rows > 4 * size
    sample = rows.sample(size) if sampled and design.width <= _WIDEST_SAMPLED else None
    span = find_basis(sample or rows)
    # Columns that are independent in a sample are so in all the rows, but not the other way.
    if sample and not span.basis.is_plain:
        span = find_basis(rows)
    basis, scales = span.basis, np.tile(column_scales(design, span), n_equations)
    coef = null_start(design, basis, null_coef)

    known: Orthogonal | None = None
    if n_equations == 1:
        # Where all rows have one probability, the Hessian is a multiple of the cross-products.
        variance = special.expit(null_coef[0]) * special.expit(-null_coef[0])
        constant = design.layout.unit and not design.offsets
        squares = span.orthogonal.squares * (variance if constant else 0.25)
        known = replace(span.orthogonal, squares=squares)
    refresh: Refresh = "thrifty" if design.census.n_rows > design.block_rows else "always"
    if solver == "gradient":
        refresh = "last"  # the cross-products free descent from the columns' units
    elif not rows.in_memory:
        refresh = "always"  # reading costs more than the Hessian
    if sample:
        evaluate = partial(point, basis.view(sample).replayer(), likelihood, coef.shape, None, None)
        rough = minimize(
            evaluate,
            coef.ravel(),
            scales,
            refresh="thrifty",
            curvature=known,
            tolerance=1e-2,
            stall=1,
        )
        if rough.converged:
            coef, known = rough.coef.reshape(coef.shape), rough.curvature
    return descend(rows, likelihood, span, coef, scales, refresh, known)


def descend(
    rows: Rows,
    likelihood: Likelihood,
    span: Span,
    coef: Floats,
    scales: Floats,
    refresh: Refresh = "always",
    known: Orthogonal | None = None,
) -> Estimate:
    """Go from working coefficients to the maximum, taking the limit along any separation."""
    basis, thrifty = span.basis, refresh == "thrifty"
    reduce = basis.view(rows).replayer()
    quick = in_place(rows, scales[: basis.rank]) if thrifty and basis.is_plain else None
    separation: Separation | None = None
    history: list[Step] = []
    coef = coef.copy()
    free: Ints = np.arange(coef.size)
    flat = coef.reshape(-1)
    for stall in _STALLS:
        limit = separation.limit if separation else None
        moving = free if limit else None
        evaluate = partial(point, reduce, likelihood, coef.shape, limit, moving, quick=quick)
        end = minimize(
            evaluate, flat[free], scales[free], refresh=refresh, curvature=known, stall=stall
        )
        flat[free], known, quick = end.coef, None, None
        history += end.history
        strained = not end.converged or end.curvature.amplification.max(initial=0) > _STRAINED
        refocusing = strained and not separation and basis is span.basis and stall > 0
        if refocusing and (closer := _refocused(rows, likelihood, basis, coef)):
            coef[:] = closer.to_working(basis.to_design(coef))
            reduce, basis = closer.view(rows).replayer(), closer
            continue
        if end.converged:
            covariance = end.curvature.inverse()
            if separation:
                covariance, inverse = np.zeros((coef.size, coef.size)), covariance
                covariance[np.ix_(free, free)] = inverse
            return Estimate(basis, coef, covariance, end.loss, history, separation)
        noise = basis.noise(np.sqrt(span.gram.diagonal() / span.mass))
        if found := find_separation(reduce, likelihood, coef, limit, noise):
            separation, free = found, found.free
            flat[:] = found.start
    raise unsettled(end)


def _refocused(rows: Rows, likelihood: Likelihood, basis: Basis, coef: Floats) -> Basis | None:
    """Find working columns for the rows still in doubt, if `basis` cannot tell those rows apart.

    Only they carry information, and a steep transition far from the columns' centres leaves them
    so nearly collinear that it would pass for separation.
    """
    centred = basis.to_design(coef)

    def in_doubt(block: Block) -> Block:
        possible = likelihood.seen(block) | (probabilities(block, centred, None) > SUSPECT)
        return replace(block, weights=(possible.sum(axis=0) > 1).astype(np.float64))

    doubtful = rows.through(in_doubt)
    gram = basis.view(doubtful).reduce(lambda b: b.gram(times(b.mass, b.trials))).matrix()
    if not gram.diagonal().all() or orthogonalize(gram).amplification.max() < _STRAINED:
        return None
    closer = find_basis(doubtful).basis
    return (
        replace(closer, null_vector=basis.null_vector)
        if np.array_equal(closer.kept, basis.kept)
        else None
    )


def unsettled(end: Descent) -> ConvergenceError:
    """Return the refusal for a descent that did not converge."""
    return ConvergenceError(
        f"The fit did not converge (the deviance reached {2 * end.loss:.6g}). The classes may be "
        "all but separated, or a column may have extreme values. Check for outliers, drop terms, "
        "or for two classes try firth=True."
    )


def point(
    reduce: Reduce,
    likelihood: Likelihood,
    shape: tuple[int, ...],
    limit: Limit | None,
    free: Ints | None,
    coef: Floats,
    hessian: bool,
    quick: Rows | None = None,
) -> Point:
    """Evaluate the loss over all rows as a function of the `free` coefficients, or of all.

    `quick` is the same rows `in_place`, which serve when no Hessian is wanted.
    """
    if quick and not hessian:
        reduce = quick.reduce
    full = coef.reshape(shape) if free is None else np.zeros(shape)
    if free is not None:
        full.reshape(-1)[free] = coef
    loss, gradient, summary = reduce(lambda block: likelihood.terms(block, full, limit, hessian))
    matrix = summary.matrix() if hessian else None
    if free is None:
        return Point(loss, gradient, matrix)
    return Point(loss, gradient[free], None if matrix is None else matrix[np.ix_(free, free)])


def null_start(design: Design, basis: Basis, null_coef: Floats) -> Floats:
    """Return the working coefficients of equations that are constant."""
    return np.outer(null_coef, basis.kept < len(design.layout.unit))


def column_scales(design: Design, span: Span) -> Floats:
    """Return each working column's typical size; an indicator's is one, however rare it is."""
    basis = span.basis
    scales = np.sqrt(span.gram.diagonal() / span.mass)
    for item in design.layout.terms:
        if all(item.n_levels):
            scales[item.columns] = 1.0
    scales = scales[basis.kept]
    scales[basis.replaced] = np.sqrt(span.orthogonal.squares[basis.replaced] / span.mass)
    return scales
