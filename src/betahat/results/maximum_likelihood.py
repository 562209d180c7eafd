"""Make a model from the maximum of a likelihood, and report on the part that it then has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import described_test, number
from betahat.base.errors import counted, warn
from betahat.design import Block, Rows
from betahat.design.imputation_notes import indicator_advice
from betahat.design.subsets import without_terms
from betahat.families.loss import SeparatingDirection
from betahat.linalg.inverse import Inverse
from betahat.results.construction import aliasing_alerts
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Deviance, MaximumLikelihood, Parts
from betahat.results.sandwich_errors import with_errors
from betahat.results.summaries import information_criteria
from betahat.results.wald_tests import wald_shares
from betahat.solvers.absorb.absorbed_glm import AbsorbedOptimum
from betahat.solvers.maximum_likelihood import Optimum
from betahat.solvers.newton import moved
from betahat.solvers.separation import Separation
from betahat.vcov.wald import Wald

M = TypeVar("M", bound=LinearModel)


def at_maximum(found: Optimum, n_equations: int = 1) -> dict[str, Any]:
    """Return the fields of a `LinearModel` at a maximum. `coef` is all NaN until `finished`."""

    def in_centred_columns(parameters: Floats) -> list[Floats]:
        coef, extra = np.hsplit(parameters.reshape(n_equations, -1), [found.basis.rank])
        return [found.basis.to_design(coef), extra]

    def stored(own: SeparatingDirection) -> SeparatingDirection:
        if isinstance(found, AbsorbedOptimum):
            return found.for_all_levels(own)
        return replace(own, direction=np.hstack(in_centred_columns(own.direction)))

    centred, extra = in_centred_columns(found.parameters)
    coef = np.full(centred.size + extra.size, np.nan)
    fields = {"coef": coef, "centred": centred, "basis": found.basis}
    if own := found.separation:
        return fields | {"limit": stored(own.limit), "open_direction": stored(own.open_direction)}
    return fields


def class_parts(found: Optimum, rows: Rows, null_loss: float, weight_scale: float) -> Parts:
    """Return the parts of a model whose loss is the log loss of several classes."""
    log_likelihood = np.nan if rows.design.roles.weights else -found.loss
    return Parts(
        wald=Wald(found.inverse_information(), np.inf),
        deviance=Deviance(max(2 * found.loss, 0.0), 2 * null_loss),
        mle=MaximumLikelihood(log_likelihood, found.history, weight_scale),
    )


def finished(
    model: M, found: Optimum, rows: Rows, separation_note: Callable[[M, Separation], str]
) -> M:
    """Work out the user's coefficients, warn of those that are not finite, and add any sandwich."""
    to_coef = model.coefficients.to_coef
    coef = np.where(model.aliased, np.nan, to_coef(found.parameters[None])[0])
    if found.separation:
        coef += found.separation.limits(model.contrasts)
    mle = replace(model.mle, steps=moved(model.mle.steps, to_coef))
    model = replace(model, coef=coef, parts=replace(model.parts, mle=mle))
    alerts = aliasing_alerts(rows, found.basis)
    if found.separation:
        advice = indicator_advice(model.design, model.coefficients.separated_terms)
        alerts += warn(separation_note(model, found.separation) + advice, kind="separation")
    if found.n_on_boundary:
        alerts += warn(
            f"The maximum is on the boundary: the {model.link.name} link takes the mean of "
            f"{counted(found.n_on_boundary, 'row')} to the end of its range. Standard errors do "
            "not apply there, and none is given. Use bootstrap, or the family's default link.",
            kind="boundary",
        )
        unknown = Inverse(np.full((model.rank, model.rank), np.nan))
        model = model.with_wald(replace(model.wald, inverse=unknown))
    return with_errors(replace(model, notes=(*model.notes, *alerts)), found.working(rows))


def class_weights(rows: Rows) -> tuple[Floats, float]:
    """Return each class's total weight with weights brought to a mean of one, and that factor."""
    design = rows.design
    totals = np.array(rows.census.class_totals)
    if not design.roles.weights:
        return totals, 1.0

    def weigh(block: Block) -> Floats:
        return np.asarray(np.bincount(block.y, block.total_weight, len(totals)), np.float64)

    weighted = without_terms(rows).reduce(weigh)
    scale = rows.census.nobs / float(weighted.sum())
    return weighted * scale, scale


def likelihood_statistics(model: LinearModel) -> dict[str, Any]:
    """Return the columns of `glance` that come from the likelihood and the deviance."""
    size, family = model.effective_df, model.parts.family
    if family and (family.estimates_dispersion or family.estimates_parameter):
        size += 1
    if model.effects and not model.design.conditional:
        size += model.effects.n_parameters
    return {
        "df_residual": model.df_residual,
        **_overall_test(model),
        **information_criteria(model.mle.log_likelihood, size, model.nobs),
        "deviance": model.deviance,
        "null_deviance": model.null_deviance,
    }


def likelihood_closing(model: LinearModel) -> list[tuple[str, str]]:
    """Return `likelihood_statistics` as the last lines of a summary."""
    found, wald = likelihood_statistics(model), model.wald
    left = f"{number(model.deviance)} on {model.df_residual:,} degrees of freedom"
    lines = [("Deviance", f"{left} (null {number(model.null_deviance)})")]
    if found["df"]:
        names = (
            ("F", "Wald F") if np.isfinite(wald.df) else ("Likelihood ratio", "Wald chi-squared")
        )
        df = found["df"], wald.df_denominator(found["df"])
        test = described_test(found["statistic"], *df, found["p_value"])
        lines.append((names[not _tests_by_null_deviance(model)], test))
    if not np.isnan(found["log_likelihood"]):
        lines.append(("AIC, BIC", f"{number(found['aic'])}, {number(found['bic'])}"))
    return lines


def _tests_by_null_deviance(model: LinearModel) -> bool:
    # The null deviance has no effects, unless they are conditioned away.
    return model.wald.is_classical and (not model.effects or model.design.conditional)


def _overall_test(model: LinearModel) -> dict[str, float]:
    """Test all terms against the null model."""
    slopes = ~model.aliased
    slopes[model.places(range(model.design.intercept))] = False
    df = int(slopes.sum())
    if _tests_by_null_deviance(model):
        with np.errstate(divide="ignore", invalid="ignore"):
            chi_squared = np.maximum(model.null_deviance - model.deviance, 0.0) / model.dispersion
    elif np.isfinite(model.coef[slopes]).all():
        chi_squared = wald_shares(model, model.contrasts[slopes]).sum()
    else:
        chi_squared = np.nan
    statistic, p_value = model.wald.test(chi_squared, df)
    return {"statistic": statistic, "df": df, "p_value": p_value}
