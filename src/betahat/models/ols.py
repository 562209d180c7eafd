"""Ordinary and weighted least squares."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.display import described_test, number
from betahat.base.options import ErrorOptions, GroupedOptions, error_options
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.block import total
from betahat.design.roles import amount
from betahat.families.families import Gaussian
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import IDENTITY
from betahat.models.by_group.fitting import fit_by_group
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.resampling.interfaces import FoldFits, Partition, Refit
from betahat.resampling.shortcuts.fold_solvers import least_squares_by_fold, leave_one_out_errors
from betahat.resampling.shortcuts.subset_scores import least_squares_scorer, least_squares_subsets
from betahat.results.absorbed import with_absorbed_leverages
from betahat.results.construction import aliasing_alerts, fitted_to, one_equation, residual_alerts
from betahat.results.grouped_fit import GroupedFit
from betahat.results.influence import family_influence
from betahat.results.linear_fits import CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Deviance, Parts
from betahat.results.sandwich_errors import with_errors
from betahat.results.summaries import information_criteria
from betahat.solvers.absorb.fixed_effects import FixedEffects, pruned
from betahat.solvers.absorb.within import absorb
from betahat.solvers.basis import Basis, joint_products
from betahat.solvers.least_squares import Solution, solve, target
from betahat.sources import Batch
from betahat.vcov.wald import EXACT_FIT, ONLY_ROUNDING, Wald, wald_statistic

_FAMILY = Gaussian(IDENTITY)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquaresModel(LinearModel):
    """A linear model fitted by least squares; see `ols`."""

    offers = ("influence",)

    # The null deviance is about the mean if `has_constant`, and otherwise about zero.
    has_constant: bool
    log_weights: float  # their sum, for the likelihood
    wald_f: float | None = None  # the overall test under robust errors
    within_deviance: float = np.nan  # with absorbed fixed effects and no other terms

    @property
    def title(self) -> str:
        return "Least squares"

    @property
    def dispersion(self) -> float:
        return self.deviance / df if (df := self.df_residual) > 0 else np.nan

    @property
    def sigma(self) -> float:
        """The residual standard deviation."""
        return float(np.sqrt(self.dispersion))

    def influence(self, block: Block) -> list[Floats]:
        return family_influence(self, block)

    def with_influence(self, rows: Rows) -> LinearModel:
        return with_absorbed_leverages(self, rows)

    def statistics(self) -> dict[str, Any]:
        nobs, size = self.nobs, self.rank + (self.effects.n_parameters if self.effects else 0)
        df = self.rank if self.effects else self.rank - self.has_constant
        rss, tss = (
            np.float64(self.deviance),
            np.float64(self.null_deviance if size > self.has_constant else self.deviance),
        )
        explained, variance = max(tss - rss, np.float64(0)), np.float64(self.sigma) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            tested, within = explained, {}
            if self.effects:  # the overall test is of the other terms, given the effects
                tested = np.maximum(self.within_deviance - rss, 0.0)
                within = {"within_r_squared": float(tested / self.within_deviance)}
            statistic = tested / df / variance if self.wald_f is None else self.wald_f
            # With no terms, rounding would leave it a little off zero.
            left = variance * (nobs - self.has_constant) if size > self.has_constant else rss
            twice = self.log_weights - nobs * (np.log(2 * np.pi * rss / nobs) + 1)
            return super().statistics() | {
                "df_residual": self.df_residual,
                "r_squared": float(explained / tss),
                "adj_r_squared": float(1 - left / tss),
                **within,
                "sigma": self.sigma,
                "statistic": float(statistic),
                "df": df,
                "p_value": float(special.fdtrc(df, self.wald.df_denominator(df), statistic)),
                **information_criteria(float(twice / 2), size + 1, nobs),
                "deviance": self.deviance,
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
        if self.effects:
            lines.append(("Within R²", shown["within_r_squared"]))
        if found["df"]:
            test = described_test(
                found["statistic"],
                found["df"],
                self.wald.df_denominator(found["df"]),
                found["p_value"],
            )
            lines.append(("F" if self.wald_f is None else "Wald F", test))
        if self.has_sampling_weights:
            return lines
        return [*lines, ("AIC, BIC", f"{shown['aic']}, {shown['bic']}")]


@model_function
def ols(
    formula: str,
    data: object,
    **options: Unpack[GroupedOptions],
) -> CoefficientFit | GroupedFit:
    """Fit a linear model by least squares, as R's `lm` does.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + poly(year, 2)"``. A response of two classes counts as 0 and 1.
        Fixed effects follow a bar, as in ``"y ~ x | firm + year"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    weights : str, optional
        A column of precisions: a row's variance is inversely proportional to its weight.

    Returns
    -------
    CoefficientFit
        With `by`, a `GroupedFit`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.ols("mpg ~ horsepower", "example:auto").coef.round(3).tolist()
    [39.936, -0.158]
    """
    with prepare(formula, data, Roles.of(options), first_pass=joint_products, absorbs=True) as rows:
        if rows.design.roles.by:
            fit_rows = partial(fit_ols, errors=options)
            return fit_by_group(rows, fit_rows, FamilyLikelihood(_FAMILY), options, is_ols=True)
        return CoefficientFit(fit_ols(rows, options))


def fit_ols(rows: Rows, errors: ErrorOptions | None = None) -> LeastSquaresModel:
    """Fit least squares to rows already prepared."""
    effects, constant, shown, within_deviance = None, None, rows, np.nan
    if rows.design.absorbed:
        rows = pruned(rows)
        absorbed = absorb(rows)
        solved, shown, tss = absorbed.solution, absorbed.within, absorbed.total_squares
        effects = FixedEffects.of(absorbed, rows.design.response_centre)
        within_deviance = float(solved.span.gram[-1, -1])
    else:
        solved = solve(rows)
        constant, tss = _constant_and_total(rows, solved)
    design, basis = rows.design, solved.span.basis
    df_residual = rows.census.nobs - basis.rank - (effects.n_parameters if effects else 0)
    # Effects that repeat each other are all counted, so residuals may be left with no df.
    rss = solved.rss if df_residual > 0 or effects else 0.0
    alerts = aliasing_alerts(rows, basis) + residual_alerts(df_residual, solved.exact, EXACT_FIT)
    variance = rss / df_residual if df_residual > 0 else np.nan
    model = LeastSquaresModel(
        **fitted_to(rows, "ols", error_options(errors), alerts),
        **one_equation(basis, solved.coef, solved.centred),
        parts=Parts(
            family=_FAMILY,
            wald=Wald.scaled(solved.unscaled, df_residual, variance),
            deviance=Deviance(rss, tss, is_squares=True),
            effects=effects,
        ),
        within_deviance=within_deviance,
        has_constant=constant is not None or effects is not None,
        log_weights=rows.reduce_batches(partial(_log_weights, design.roles))
        if design.roles.weights
        else 0.0,
    )
    model = with_errors(model, basis.view(shown))
    if model.wald.is_classical:
        return model
    wald_f = _wald_f(model, constant)
    is_explained = max(model.wald.untestable, default=-1) >= design.intercept
    if np.isnan(wald_f) and model.covariance.has_zero_variances and not is_explained:
        note = "No joint test of all terms: the robust variance of some contrast is "
        model = model.with_warning(note + ONLY_ROUNDING, "zero_joint_variance")
    return replace(model, wald_f=wald_f)


def _by_fold(rows: Rows, folds: Partition, refit: Refit) -> FoldFits:
    zeros = np.zeros(rows.design.width)
    model = LinearModel(
        **fitted_to(rows, "ols", {}), **one_equation(Basis.plain(len(zeros)), zeros, zeros)
    )
    return FoldFits(model, least_squares_by_fold(rows, folds))


register(
    Entry(
        ols,
        fit_ols,
        "numbers",
        solve_folds=_by_fold,
        leave_one_out=leave_one_out_errors,
        score_subsets=least_squares_scorer,
        best_subsets=least_squares_subsets,
    )
)


def _log_weights(roles: Roles, batch: Batch) -> float:
    if roles.sampled:  # then there is no likelihood
        return np.nan
    weights = amount(batch, roles.weights)
    return 0.0 if weights is None else total(np.log(weights), amount(batch, roles.counts))


def _constant_and_total(rows: Rows, solved: Solution) -> tuple[Floats | None, float]:
    """Return the working coefficients that give a constant, if any do, and the total squares."""
    span = solved.span
    gram, weight = span.gram, span.total_weight
    if unit := len(rows.design.layout.unit):
        mean = gram[:unit, -1].sum() / weight
        tss = gram[-1, -1] - mean**2 * weight
        # Where a few heavy rows hold the mean off centre, that subtraction loses its digits.
        if tss < gram[-1, -1] / tolerances.REFINED_GROWTH:
            tss = _squares_about(rows, rows.design.response_centre + mean, weight)
        return (span.basis.kept < unit).astype(np.float64), max(float(tss), 0.0)

    # The user's own columns may still add up to a constant.
    def sums(block: Block) -> tuple[Floats, float]:
        weights = block.ones if block.total_weight is None else block.total_weight
        return block.tdot(weights), float(weights @ target(block))

    working = span.basis.view(rows)
    column_sums, response_sum = working.reduce(sums)
    constant = solved.unscaled @ column_sums

    def squares(block: Block) -> tuple[float, float]:
        spread = target(block) - response_sum / weight
        misfit = 1 - block.dot(constant)
        return total(misfit**2, block.total_weight), total(spread**2, block.total_weight)

    if constant @ column_sums > weight * (1 - 1e-6):
        left, tss = working.reduce(squares)
        if left < weight * 1e-20:
            return constant, tss
    return None, float(gram[-1, -1])


def _squares_about(rows: Rows, mean: float, weight: float) -> float:
    """Return the response's sum of squares about its mean, given that to within rounding."""

    def moments(block: Block) -> tuple[float, float]:
        spread = target(block) - mean
        return total(spread, block.total_weight), total(spread**2, block.total_weight)

    excess, squares = rows.reduce(moments)
    return squares - excess / weight * excess


def _wald_f(model: LeastSquaresModel, constant: Floats | None) -> float:
    """Test every direction but the constant's."""
    wald, unit = model.wald, model.sigma or 1.0
    if wald.df_denominator(model.rank - (constant is not None)) <= 0:  # too few clusters
        return np.nan
    slopes, covariance, contrasts = (
        model.working / unit,
        wald.covariance / unit**2,
        np.eye(model.rank),
    )
    if constant is not None:
        pivot = int((np.abs(constant) / np.sqrt(wald.inverse.diagonal())).argmax())

        def without_constant(values: Floats) -> Floats:
            shares = np.multiply.outer(constant / constant[pivot], values[pivot])
            return np.asarray(np.delete(values - shares, pivot, axis=0))

        slopes = without_constant(slopes)
        covariance = without_constant(without_constant(covariance).T)
        contrasts = without_constant(contrasts)
    if model.covariance.is_untestable_jointly(contrasts):
        return np.nan
    return wald_statistic(slopes, covariance) / wald.divisor(max(len(slopes), 1))
