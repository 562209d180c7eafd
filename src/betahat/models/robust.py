"""Huber and bisquare regression, which give less weight to rows far from the fit."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import DataError, listing, require_choice
from betahat.base.options import ErrorOptions, RegressionOptions, error_options
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.block import Gram, times, total
from betahat.families.loss import RowScores, Scores
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import refuse_classes
from betahat.results.construction import aliasing_alerts, fitted_to, one_equation, residual_alerts
from betahat.results.linear_fits import CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.model import Columns, Model
from betahat.results.parts import Parts
from betahat.results.sandwich_errors import needs_sandwich, refuse_leverage_kinds, with_errors
from betahat.solvers.basis import is_small, n_values
from betahat.solvers.least_squares import Solution, solve
from betahat.solvers.m_estimation import (
    BISQUARE,
    HUBER,
    Problem,
    Settled,
    bisquare,
    huber,
    settle,
    settle_quickly,
    times_root_weight,
)
from betahat.vcov.influence import influence
from betahat.vcov.wald import Wald

_PSI = {"huber": huber, "bisquare": bisquare}
_NO_SCALE = (
    "At least half the rows are fitted exactly, so the scale and the standard errors are zero, "
    "and any other rows get no weight."
)
_METHODS = {"huber": f"Huber, k = {HUBER}", "bisquare": f"Tukey's bisquare, c = {BISQUARE}"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustModel(LinearModel):
    """A linear model fitted by M-estimation; see `robust`."""

    offers = ("influence", "additive_errors", "robust_weights")

    sigma: float  # the scale: the median absolute residual over 0.6745
    rounding: float  # residuals within this count as zero when the scale is zero

    @property
    def title(self) -> str:
        return "Robust regression"

    @property
    def dispersion(self) -> float:
        return self.sigma**2

    def assumptions(self) -> dict[str, object]:
        return super().assumptions() | {"losses": self.options["psi"]}

    def weighted_residuals(self, block: Block) -> Floats:
        """Return (1, rows): the residuals times the roots of any precision weights."""
        residuals = self.residuals(block)
        return residuals if self.has_sampling_weights else times_root_weight(block, residuals)

    def row_weights(self, block: Block) -> Floats:
        """Return (1, rows): the weight, from 0 to 1, that each row gets for its residual."""
        residuals = self.weighted_residuals(block)
        if self.sigma:
            return _PSI[self.options["psi"]](residuals / self.sigma)[0]
        return np.heaviside(self.rounding - np.abs(residuals), 1.0)

    def scores(self, block: Block) -> Scores:
        precisions = block.ones if block.weights is None else block.weights
        pulls = precisions * self.residuals(block) * self.row_weights(block)
        return Scores(pulls, information=precisions)

    def influence(self, block: Block) -> list[Floats]:
        """Return `INFLUENCE`, with residuals over the robust scale and least squares' leverages.

        The scale already resists each row, so the studentised residual is the standardised one.
        Cook's distance is that of the weighted residual, which is all that pulls on the fit.
        """
        (residuals,), (weights,) = self.weighted_residuals(block), self.row_weights(block)
        spread = self.basis.apply(block).quadratic(self.wald.inverse_information)
        hat = times(spread, block.weights)
        with np.errstate(divide="ignore", invalid="ignore"):
            scaled = residuals / self.sigma if self.sigma else np.where(weights, 0, residuals / 0)
            pulls = (scaled * weights) ** 2 * hat
        hat, standard, _, cooks = influence(scaled, pulls, hat, self.rank, None)
        return [hat, standard, standard, cooks]

    def row_columns(self) -> list[Columns]:
        return [*Model.row_columns(self), Columns(["robust_weight"], self.row_weights, "weights")]

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"df_residual": self.df_residual, "sigma": self.sigma}

    def facts(self) -> list[tuple[str, str]]:
        return [*super().facts(), ("Method", _METHODS[self.options["psi"]])]

    def closing(self) -> list[tuple[str, str]]:
        return [("Scale", f"{number(self.sigma)} on {self.df_residual:,} degrees of freedom")]


@model_function
def robust(
    formula: str,
    data: object,
    *,
    psi: str = "huber",
    **options: Unpack[RegressionOptions],
) -> CoefficientFit:
    """Fit a linear model that resists outlying responses, as R's `MASS::rlm` does.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + year"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    psi : {"huber", "bisquare"}
        Huber's loss caps the pull of a far row. The bisquare gives such a row no weight at all.
    weights : str, optional
        A column of precisions: a row's variance is inversely proportional to its weight.
    vcov : {"classical", "HC0", "HC1", "HAC"}
        The HC kinds allow for unequal variances, and "HAC" for serial correlation too.
    cluster : str or sequence of str, optional
        One or more columns of groups, within which errors may be dependent.

    Returns
    -------
    CoefficientFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.robust("mpg ~ horsepower", "example:auto").coef.round(2).tolist()
    [39.49, -0.16]
    """
    require_choice("psi", psi, _PSI)
    refuse_leverage_kinds(options)
    with prepare(formula, data, Roles.of(options)) as rows:
        return CoefficientFit(fit_robust(rows, psi, options))


def fit_robust(rows: Rows, psi: str = "huber", errors: ErrorOptions | None = None) -> RobustModel:
    """Fit a robust regression to rows already prepared."""
    design = rows.design
    refuse_classes(rows, "robust", "logit")
    if rows.table.remote:  # one job then takes the place of one for each step
        rows = rows.cached()
    given, rows = rows, rows.map_blocks(_weights_as_counts) if design.roles.sampled else rows
    start = solve(rows)
    basis, nobs = start.span.basis, rows.census.nobs
    shift = design.response_centre * (np.arange(design.width) < len(design.layout.unit))
    problem = _problem(rows, start, psi)
    found = _estimate(rows, problem, start, basis.to_working(start.centred - shift))
    if psi == "bisquare" and not found.supported.all():
        names = [design.names[column] for column in basis.kept[~found.supported]]
        raise DataError(
            f"The rows that determine {listing(names)} disagree so much that all get a weight of "
            "zero. Use psi='huber', or merge rare levels."
        )

    alerts = aliasing_alerts(rows, basis)
    alerts += residual_alerts(nobs - basis.rank, not found.scale, _NO_SCALE)
    coef = basis.to_design(found.coef, design) + shift
    model = RobustModel(
        **fitted_to(rows, "robust", {"psi": psi, **error_options(errors)}, alerts),
        **one_equation(basis, coef, basis.to_design(found.coef) + shift),
        parts=Parts(
            wald=Wald.scaled(start.unscaled, nobs - basis.rank, _error_variance(problem, found))
        ),
        sigma=found.scale,
        rounding=tolerances.ROBUST_ON_SURFACE * problem.negligible(found.coef),
    )
    if not (found.scale and needs_sandwich(model)):
        return model
    return with_errors(model, basis.view(given), *_equations(model, problem, found))


register(Entry(robust, fit_robust, "numbers"))


def _weights_as_counts(block: Block) -> Block:
    """Let sampling weights multiply each row's loss, where precisions scale its residual."""
    return replace(block, weights=None, counts=block.total_weight)


def _problem(rows: Rows, start: Solution, psi: str) -> Problem:
    design = rows.design
    basis, nobs = start.span.basis, rows.census.nobs
    working = basis.view(rows)
    if len(basis.replaced):
        products = working.reduce(lambda block: block.gram(block.total_weight)).matrix()
    else:
        products = start.span.gram[np.ix_(basis.kept, basis.kept)]
    return Problem(
        working.cached_reduce(),
        _PSI[psi],
        design.response_centre,
        products / nobs,
        nobs,
        start.span.total_weight / nobs,
    )


def _estimate(rows: Rows, problem: Problem, start: Solution, coef: Floats) -> Settled:
    """Leave the path from least squares late where it may choose among several solutions."""
    earliest, latest = tolerances.ROBUST_PATH_STEPS
    if is_small(rows):
        share = n_values(rows) / tolerances.SMALL_DATA_VALUES
        leaving = max(share * earliest, latest)
        return settle(problem, coef, leaving, tolerances.ROBUST_STEP_WHEN_SMALL)
    if problem.psi is huber:
        sample = None
        size = tuning.ROBUST_START_ROWS
        if rows.census.n_rows > 4 * size and size > tuning.ROBUST_START_ROWS_A_COLUMN * len(coef):
            some = start.span.basis.view(rows.sample(size))
            sample = replace(problem, reduce=some.cached_reduce())
        if found := settle_quickly(
            problem, sample, coef, start.unscaled.matrix(), tolerances.ROBUST_STEP
        ):
            return found
    return settle(problem, coef, earliest, tolerances.ROBUST_STEP)


def _error_variance(problem: Problem, found: Settled) -> float:
    """Return what stands in for the residual variance, with Huber's small-sample correction."""
    nobs, rank, scale = problem.nobs, len(found.coef), found.scale
    if nobs <= rank:
        return np.nan
    if not scale:
        return 0.0
    psi, residuals = problem.psi, problem.residuals(found.coef)

    def sums(block: Block) -> Floats:
        u = residuals(block) / scale
        weights, slopes = psi(u)
        return np.array([total(v, block.counts) for v in ((u * weights) ** 2, slopes, slopes**2)])

    squares, slope, slope_squares = problem.reduce(sums) / nobs
    correction = 1 + rank * (slope_squares / slope**2 - 1) / max(nobs - 1, 1)
    return float(squares * nobs / (nobs - rank) * (scale * correction / slope) ** 2)


def _equations(model: RobustModel, problem: Problem, found: Settled) -> tuple[RowScores, Inverse]:
    """Return the rows' scores and the inverse of their slope, for sandwich errors."""
    psi, residuals, scale = problem.psi, problem.residuals(found.coef), found.scale

    is_sampled = model.has_sampling_weights

    def scores(block: Block) -> Scores:
        own = residuals(_weights_as_counts(block) if is_sampled else block)
        pulls: Any = own * psi(own / scale)[0]
        pulls = times(pulls, block.weights) if is_sampled else times_root_weight(block, pulls)
        return Scores(pulls[None], information=block.weights)

    def slopes(block: Block) -> tuple[Gram, Gram]:
        own = times(psi(residuals(block) / scale)[1], block.total_weight)
        return block.gram(np.maximum(own, 0.0)), block.gram(np.maximum(-own, 0.0))

    rising, falling = problem.reduce(slopes)  # the bisquare's psi falls in its tails
    factored = orthogonalize(rising.matrix() - falling.matrix())
    if not factored.independent.all():
        names = [model.design.names[column] for column in model.basis.kept[~factored.independent]]
        raise DataError(
            f"Too few of the rows that determine {listing(names)} are near the fit to give "
            "sandwich errors. Merge rare levels with lump=, or use bootstrap."
        )
    return scores, Inverse(factored.inverse())
