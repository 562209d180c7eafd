"""Ordinary and weighted least squares."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from betahat import engine
from betahat.arrays import Floats
from betahat.design import Block, Roles, Rows, Scorer, Unseen, prepare
from betahat.design.block import times, total
from betahat.design.census import amount
from betahat.design.scoring import open_for
from betahat.display import number, p_text
from betahat.errors import DataError, warn
from betahat.linalg.cholesky import orthogonalize
from betahat.models.augmentation import Columns
from betahat.models.basis import Span, find_basis, is_small, joint_products
from betahat.models.linear.coefficients import (
    CoefficientFit,
    critical_value,
    information_criteria,
    scaled_covariance,
)
from betahat.models.linear.influence import INFLUENCE, linear_influence
from betahat.models.linear.sandwich import require_kind, sandwich
from betahat.models.solvers.refinement import refine
from betahat.sources import Batch, as_source

NO_RESIDUAL_DF = "There are no more rows than coefficients, so errors cannot be estimated."

# Large data is refined only where QR alone would leave fewer than about eleven digits.
_GROWTH_ACCEPTED = 1e5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquaresFit(CoefficientFit):
    """A linear model fitted by least squares; see `ols`."""

    model: ClassVar[str] = "ols"
    title: ClassVar[str] = "Least squares"

    unscaled: Floats  # the inverse of the working columns' cross-products
    rss: float
    tss: float  # about the mean if `has_constant`, else about zero
    has_constant: bool
    log_weights: float  # their sum, for the likelihood
    wald_f: float | None = None  # the overall test under robust errors

    @property
    def sigma(self) -> float:
        """The residual standard deviation."""
        return float(np.sqrt(self.rss / self.df_residual)) if self.df_residual > 0 else np.nan

    @property
    def design_covariance(self) -> Floats:
        return self.unscaled

    def row_columns(self) -> list[Columns]:
        return [*super().row_columns(), Columns(INFLUENCE, self.influence, "training")]

    def influence(self, block: Block) -> list[Floats]:
        """Return `INFLUENCE` for a block of training rows."""
        hat = self.basis.apply(block).quadratic(self.unscaled)
        scaled = self.residuals(block)[0] / (self.sigma or np.nan)
        if block.weights is not None:
            hat *= block.weights
            scaled *= np.sqrt(block.weights)
        return linear_influence(scaled, hat, self.rank, self.df_residual)

    def reproduces(self, rows: Rows) -> bool:
        def squares(block: Block) -> tuple[float, float]:
            return total(self.residuals(block)[0] ** 2, block.mass), total(block.y**2, block.mass)

        rss, size = rows.reduce(squares)
        rounding = 1e-6 * max(self.tss, self.rss) ** 0.5 + 1e-13 * size**0.5
        return bool(abs(rss**0.5 - self.rss**0.5) <= rounding)

    def intervals(self, data: object, kind: str | None, level: float, unseen: Unseen) -> Floats:
        if kind == "confidence":
            return super().intervals(data, kind, level, unseen)
        design, source = self.design, as_source(data)
        engine.require_local(source)
        multiple, weights = critical_value(level, self.test_df), design.roles.weights
        if weights and not source.find(weights):
            warn(
                f"The data has no column {weights!r}, so these prediction intervals are for rows "
                "of weight 1. Add the column to give each row its own variance."
            )
            weights = None

        def bounds(block: Block) -> Floats:
            return self.bounds(block, multiple, self.sigma**2 * _spreads(block.batch, weights))

        names = list(dict.fromkeys([*design.inputs, *filter(None, [weights])]))
        with open_for(design, source, names) as table:
            return Scorer(design, bounds, 3, unseen).gather(table)

    def statistics(self) -> dict[str, Any]:
        nobs, df = self.nobs, self.rank - self.has_constant
        rss, tss = np.float64(self.rss), np.float64(self.tss if df else self.rss)
        explained, variance = max(tss - rss, np.float64(0)), np.float64(self.sigma) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = explained / df / variance if self.wald_f is None else self.wald_f
            twice = self.log_weights - nobs * (np.log(2 * np.pi * rss / nobs) + 1)
            return super().statistics() | {
                "df_residual": self.df_residual,
                "r_squared": float(explained / tss),
                "adj_r_squared": float(1 - variance * (nobs - self.has_constant) / tss),
                "sigma": self.sigma,
                "statistic": float(statistic),
                "df": df,
                "p_value": float(special.fdtrc(df, self.test_df, statistic)),
                **information_criteria(float(twice / 2), self.rank + 1, nobs),
                "deviance": self.rss,
            }

    def closing(self) -> list[tuple[str, str]]:
        found = self.statistics()
        shown = {name: number(value) for name, value in found.items()}
        caveats = [] if self.has_constant else ["uncentred"]
        if self.design.offsets:
            caveats.append("less offset")
        lines = [
            ("Residual SD", f"{shown['sigma']} on {self.df_residual:,} degrees of freedom"),
            (
                f"R² ({', '.join(caveats)})" if caveats else "R²",
                f"{shown['r_squared']}, adjusted {shown['adj_r_squared']}",
            ),
        ]
        if found["df"]:
            test = f"{shown['statistic']} on {found['df']:,} and {self.test_df:,.15g} df"
            name = "F" if self.wald_f is None else "Wald F"
            lines.append((name, f"{test}, p {p_text(found['p_value'])}"))
        return [*lines, ("AIC, BIC", f"{shown['aic']}, {shown['bic']}")]


def ols(
    formula: str,
    data: object,
    *,
    weights: str | None = None,
    counts: str | None = None,
    vcov: str = "classical",
    cluster: str | None = None,
) -> LeastSquaresFit:
    """Fit a linear model by least squares, as R's `lm` does.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + poly(year, 2)"``. A response of two classes counts as 0 and 1.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    weights : str, optional
        A column of precisions: a row's variance is inversely proportional to its weight.
    counts : str, optional
        A column saying how many times each row occurred.
    vcov : {"classical", "HC0", "HC1", "HC2", "HC3"}
        The HC kinds allow for unequal variances.
    cluster : str, optional
        A column of groups, within which errors may be dependent.

    Returns
    -------
    LeastSquaresFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.ols("mpg ~ horsepower", "example:auto").coef.round(3).tolist()
    [39.936, -0.158]
    """
    require_kind(vcov, cluster)
    roles = Roles(weights, counts, cluster=cluster)
    with prepare(formula, data, roles, first_pass=joint_products) as rows:
        return fit_ols(rows, vcov)


class Solution(NamedTuple):
    """Least squares estimates for rows already prepared."""

    span: Span
    centred: Floats  # the coefficients of the centred columns
    coef: Floats  # the user's, with zero for aliased columns
    unscaled: Floats
    rss: float
    exact: bool  # the residuals are no more than rounding


def solve(rows: Rows) -> Solution:
    """Solve the least squares problem, spending passes on digits only where they are at risk."""
    design = rows.design
    span = find_basis(rows, response=True)
    found, basis = span.orthogonal, span.basis
    centred = -span.joint.to_design(found.combinations[:, -1])[:-1]
    centred[: len(design.layout.unit)] += design.response_centre
    coef, rss = design.uncentre(centred), float(found.squares[-1])
    own = found.select(np.arange(basis.rank))
    at_risk = span.growth > (1 if is_small(design) else _GROWTH_ACCEPTED)
    if at_risk and basis.rank:
        coef, rss = refine(rows, coef, basis.to_design(np.eye(basis.rank), design), own.solve)
    return Solution(span, centred, coef, own.inverse(), rss, bool(found.aliased[-1]))


def fit_ols(rows: Rows, vcov: str = "classical") -> LeastSquaresFit:
    """Fit least squares to rows already prepared."""
    design, solved = rows.design, solve(rows)
    basis = solved.span.basis
    df_residual = design.census.nobs - basis.rank
    rss = solved.rss if df_residual > 0 else 0.0
    constant, tss = _constant_and_total(rows, solved)
    alerts = basis.aliasing_notes(design)
    if df_residual <= 0:
        alerts.append(NO_RESIDUAL_DF)
    elif solved.exact:
        alerts.append("The fit is exact, so standard errors and tests reflect only rounding.")
    warn(*alerts)
    fit = LeastSquaresFit(
        design=design,
        options={**design.roles.named(), "vcov": vcov},
        notes=(*rows.notes, *alerts),
        coef=np.where(basis.aliased, np.nan, solved.coef + 0.0),
        centred=solved.centred[None],
        basis=basis,
        covariance=scaled_covariance(
            solved.unscaled, rss / df_residual if df_residual > 0 else np.nan
        ),
        test_df=df_residual,
        unscaled=solved.unscaled,
        rss=rss,
        tss=tss,
        has_constant=constant is not None,
        log_weights=rows.reduce_batches(partial(_log_weights, design.roles))
        if design.roles.weights
        else 0.0,
    )
    if df_residual > 0 and (vcov != "classical" or design.roles.cluster):
        return _with_robust_errors(fit, rows, vcov, constant)
    return fit


def target(block: Block) -> Floats:
    """Return the response less any offset."""
    return np.asarray(block.y if block.offset is None else block.y - block.offset)


def _spreads(batch: Batch, name: str | None) -> Floats | float:
    """Return each row's error variance as a multiple of sigma squared."""
    weights = amount(batch, name)
    if weights is None:
        return 1.0
    if (weights < 0).any():
        row = batch.row_name(int((weights < 0).argmax()))
        raise DataError(f"The weight {name!r} is negative in {row}. Correct the column.")
    with np.errstate(divide="ignore"):
        return np.asarray(1 / np.abs(weights))


def _log_weights(roles: Roles, batch: Batch) -> float:
    weights = amount(batch, roles.weights)
    return 0.0 if weights is None else total(np.log(weights), amount(batch, roles.counts))


def _constant_and_total(rows: Rows, solved: Solution) -> tuple[Floats | None, float]:
    """Return the working coefficients that give a constant, if any do, and the total squares."""
    span = solved.span
    gram, mass = span.gram, span.mass
    if unit := len(rows.design.layout.unit):
        mean = gram[:unit, -1].sum() / mass
        tss = gram[-1, -1] - mean**2 * mass
        if tss < gram[-1, -1] / _GROWTH_ACCEPTED:  # a few heavy rows hold the mean off centre
            tss = _squares_about(rows, rows.design.response_centre + mean, mass)
        return (span.basis.kept < unit).astype(np.float64), max(float(tss), 0.0)

    # The user's own columns may still add up to a constant.
    def sums(block: Block) -> tuple[Floats, float]:
        weights = block.dense[0] if block.mass is None else block.mass
        return block.tdot(weights), float(weights @ target(block))

    working = span.basis.view(rows)
    column_sums, response_sum = working.reduce(sums)
    constant = solved.unscaled @ column_sums

    def squares(block: Block) -> tuple[float, float]:
        spread = target(block) - response_sum / mass
        return total((1 - block.dot(constant)) ** 2, block.mass), total(spread**2, block.mass)

    if constant @ column_sums > mass * (1 - 1e-6):
        left, tss = working.reduce(squares)
        if left < mass * 1e-20:
            return constant, tss
    return None, float(gram[-1, -1])


def _squares_about(rows: Rows, mean: float, mass: float) -> float:
    """Return the response's sum of squares about its mean, given that to within rounding."""

    def moments(block: Block) -> tuple[float, float]:
        spread = target(block) - mean
        return total(spread, block.mass), total(spread**2, block.mass)

    excess, squares = rows.reduce(moments)
    return squares - excess / mass * excess


def _with_robust_errors(
    fit: LeastSquaresFit, rows: Rows, vcov: str, constant: Floats | None
) -> LeastSquaresFit:
    working = fit.basis.to_working(fit.centred[0])
    unit = fit.sigma or 1.0  # keeps products of four of the user's numbers within range

    def terms(block: Block) -> tuple[Floats, Floats | None]:
        scores: Any = times((target(block) - block.dot(working)) / unit, block.weights)
        return scores, block.weights

    kind = "HC1" if vcov == "classical" else vcov
    found = sandwich(fit.basis.view(rows), fit.unscaled, terms, kind)
    slopes, covariance = working / unit, found.covariance
    if constant is not None:
        # Test every direction but the constant's, by taking out its largest column.
        pivot = int((np.abs(constant) / np.sqrt(fit.unscaled.diagonal())).argmax())

        def without_constant(values: Floats) -> Floats:
            shares = np.multiply.outer(constant / constant[pivot], values[pivot])
            return np.asarray(np.delete(values - shares, pivot, axis=0))

        slopes = without_constant(slopes)
        covariance = without_constant(without_constant(covariance).T)
    return replace(
        fit,
        covariance=found.covariance * unit**2,
        errors=found.name,
        notes=fit.notes + found.notes,
        test_df=found.n_clusters - 1 if found.n_clusters else fit.test_df,
        wald_f=_wald_statistic(slopes, covariance) / max(len(slopes), 1),
    )


def _wald_statistic(departures: Floats, covariance: Floats) -> float:
    """Return d' V⁻¹ d; NaN if V is singular, as with fewer clusters than departures."""
    if not len(departures) or not np.isfinite(covariance).all():
        return np.nan
    factored = orthogonalize(covariance)
    return float(departures @ factored.solve(departures)) if factored.independent.all() else np.nan
