"""Fit a generalised linear model: find the maximum, and make a model of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.design import Block, Rows
from betahat.design.block import Gram, times, total
from betahat.design.subsets import without_terms
from betahat.families.families import Gaussian, NegativeBinomial
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import INVERSE
from betahat.families.loss import Objective
from betahat.families.response import (
    ResponseTotals,
    at_ends,
    event_of,
    first_constant,
    with_response,
)
from betahat.linalg.cholesky import orthogonalize
from betahat.models.glm.conditional_logit import (
    ConditionalOptimum,
    finished_conditional,
    maximize_conditional,
)
from betahat.models.glm.records import BinomialModel, GlmModel
from betahat.results.construction import fitted_to
from betahat.results.maximum_likelihood import at_maximum, finished
from betahat.results.model import as_classifier
from betahat.results.null_and_saturated import null_loss_and_log_likelihood
from betahat.results.overdispersion import with_overdispersion_note
from betahat.results.parts import Deviance, MaximumLikelihood, Parts
from betahat.solvers.absorb.absorbed_glm import AbsorbedOptimum, maximize_absorbed
from betahat.solvers.absorb.fixed_effects import pruned
from betahat.solvers.firth import maximize_firth
from betahat.solvers.maximum_likelihood import Optimum, best_of, maximize, resume
from betahat.solvers.negative_binomial import maximize_with_theta
from betahat.vcov.wald import EXACT_FIT, NO_RESIDUAL_DF, Wald

_ABSURD = 100  # a fitted mean, as a multiple of the largest response


class _PositiveGaussian(Gaussian):
    """Keeps a step from jumping the inverse link's pole, beyond which a row's mean is trapped."""

    means = (0.0, np.inf)


def fit_generalized(
    rows: Rows,
    name: str,
    family: Family,
    options: dict[str, Any],
    *,
    whole_counts: bool = False,
) -> GlmModel:
    """Fit a generalised linear model to rows already prepared.

    `options` may hold `positive`, `firth`, `solver`, `vcov` and `lags`. With `whole_counts`, a
    response whose variance the family fixes must count something.
    """
    event = event_of(rows, options.get("positive"))
    likelihood = FamilyLikelihood(family, event)
    if rows.design.absorbed:
        _require_plain_newton(options)
        rows = pruned(rows, partial(at_ends, likelihood))
    if rows.design.conditional:
        rows = rows.cached(always=True)
    design, plain = rows.design, without_terms(rows)
    likelihood, tally = with_response(plain, likelihood, whole_counts=whole_counts)
    is_binary = family.counts_events and not tally.n_not_binary
    sampling = (event is not None or is_binary) and design.roles.weights is not None
    sampling |= design.roles.sampled
    scale = rows.census.nobs / tally.weight if sampling else 1.0
    likelihood = replace(likelihood, weight_scale=scale)
    # The solver's tolerances take the loss to be a log likelihood, so its units are divided out.
    unit = _rough_dispersion(family, tally, likelihood.typical_mean, rows.census.nobs) * scale
    unit = unit if family.estimates_dispersion else 1.0
    solving = replace(likelihood, weight_scale=scale / unit)
    found, family, theta_std_error = _maximize(rows, plain, solving, tally, options)
    if family is not likelihood.family:
        likelihood, solving = replace(likelihood, family=family), replace(solving, family=family)

    deviance, firth = max(2 * found.loss, 0.0) * unit, bool(options.get("firth"))
    if isinstance(found, ConditionalOptimum):
        null_loss, log_likelihood = found.null_loss, np.nan if sampling else -found.loss
    else:
        null_loss, log_likelihood = null_loss_and_log_likelihood(
            rows, solving, None if sampling else likelihood, tally, deviance, firth
        )
    if theta_std_error is not None and design.roles.is_survey:
        theta_std_error = np.nan  # the likelihood's curvature knows nothing of the design
    steps = tuple(step.times(unit) for step in found.history)
    model = GlmModel(
        **fitted_to(rows, name, options),
        **at_maximum(found),
        parts=Parts(
            family=family,
            wald=Wald(found.inverse_information().times(1 / unit), np.inf),
            deviance=Deviance(deviance, 2 * unit * null_loss),
            mle=MaximumLikelihood(log_likelihood, steps, scale, firth),
            effects=found.fixed_effects() if isinstance(found, AbsorbedOptimum) else None,
        ),
        theta_std_error=theta_std_error,
        is_binary=is_binary,
    )
    if event is not None:
        model = as_classifier(model, BinomialModel, event)
    if family.estimates_dispersion:
        model = _with_dispersion(model, rows, found.pearson * unit)
        if model.dispersion < tolerances.EXACT_FIT_DISPERSION * unit / scale:
            model = model.with_warning(EXACT_FIT)
    elif design.absorbed and not design.conditional:
        model = _with_fixests_correction(model)
    if theta_std_error is not None and np.isinf(family.parameter):
        model = model.with_warning(
            "The counts vary no more than Poisson's, so theta is infinite and the fit is Poisson."
        )
    if not family.is_convex:
        model = _with_plateau_note(model, rows)
    if design.conditional:
        model = finished_conditional(model, found, rows)
    else:
        model = finished(model, found, rows, GlmModel.separation_note)
    return model if is_binary else with_overdispersion_note(model, rows, found.pearson)


def _require_plain_newton(options: dict[str, Any]) -> None:
    if options.get("firth") or options.get("solver", "newton") != "newton":
        option = "firth=True" if options.get("firth") else "solver='gradient'"
        raise BetahatError(
            f"{option} cannot absorb fixed effects. Leave it out, or give the factors as terms."
        )


def _with_plateau_note(model: GlmModel, rows: Rows) -> GlmModel:
    """Warn where the best fit gives up on some rows, whose loss is no worse at any larger mean."""
    largest = rows.reduce(lambda block: [(model.mean(block).max(), np.abs(block.y).max())])
    mean, y = np.max(largest, axis=0)
    if not mean > _ABSURD * y:
        return model
    return model.with_warning(
        f"Fitted means reach {mean:.3g}, though no response is over {y:.3g}, as the "
        f"{model.family.name} family hardly penalises too large a mean. Do not rely on this fit: "
        "take logs of skewed predictors, or use family='gamma'.",
        kind="plateau",
    )


def _with_fixests_correction(model: GlmModel) -> GlmModel:
    """Multiply the classical covariance by (n − 1)/(n − k), where k counts the fixed effects.

    An estimated dispersion has allowed for those already.
    """
    wald, df = model.wald, model.df_residual
    scale = wald.scale * ((model.nobs - 1) / df if df > 0 else np.nan)
    return model.with_wald(replace(wald, scale=scale))


def _rough_dispersion(family: Family, tally: ResponseTotals, typical: float, nobs: float) -> float:
    """Return the dispersion of the null model, to within an order of magnitude."""
    spread = max(tally.squares - tally.total * tally.mean, 1e-14 * tally.total_weight * typical**2)
    return float(spread / nobs / family.variance(np.array(typical)))


def _maximize(
    rows: Rows,
    plain: Rows,
    likelihood: FamilyLikelihood,
    tally: ResponseTotals,
    options: dict[str, Any],
) -> tuple[Optimum, Family, float | None]:
    """Return the maximum, the family there, and the standard error of any θ."""
    family, design = likelihood.family, rows.design
    can_stay_positive = (design.intercept or design.absorbed) and not tally.n_negative
    if isinstance(family, Gaussian) and family.link is INVERSE and can_stay_positive:
        likelihood = replace(likelihood, family=_PositiveGaussian(INVERSE))
    constant = first_constant(plain, likelihood, tally)

    def search(own: FamilyLikelihood, near: Optimum | None = None) -> Optimum:
        if near:
            return resume(rows, own, near)
        if rows.design.absorbed:
            return maximize_absorbed(rows, own, constant)
        return maximize(rows, own, constant, options.get("solver", "newton"))

    if isinstance(likelihood.family, NegativeBinomial):
        return maximize_with_theta(rows, likelihood, search)
    if options.get("firth"):
        return maximize_firth(rows, likelihood, constant), likelihood.family, None
    if design.conditional:
        unconditional = maximize_absorbed(rows, likelihood, constant)
        return maximize_conditional(rows, likelihood, unconditional), family, None
    found = search(likelihood)
    if _may_have_two_peaks(likelihood):
        found = _higher_peak(rows, likelihood, found, constant)
    return found, family, None


def _with_dispersion(model: GlmModel, rows: Rows, pearson: float) -> GlmModel:
    """Scale the covariance by Pearson's estimate of the dispersion.

    `pearson` is the statistic before the last step, or NaN. It may spare a large fit a pass.
    """
    df, dispersion = model.df_residual, np.nan
    if df > 0:
        is_settled = (
            rows.census.n_rows > tolerances.LARGE_FIT_ROWS
            and np.isfinite(pearson)
            and model.mle.steps[-1].decrement < tolerances.PEARSON_DECREMENT * pearson
        )
        dispersion = (pearson if is_settled else rows.reduce(partial(_pearson_squares, model))) / df
    else:
        model = model.with_warning(NO_RESIDUAL_DF)
    wald = Wald.scaled(model.wald.inverse, df, dispersion)
    return replace(model.with_wald(wald), pearson_dispersion=dispersion)


def _pearson_squares(model: GlmModel, block: Block) -> float:
    return total(np.nan_to_num(model.both_residuals(block).pearson) ** 2, block.counts)


def _may_have_two_peaks(likelihood: FamilyLikelihood) -> bool:
    """Whether the link can reach a mean of zero, which no measured response has."""
    family = likelihood.family
    return bool(family.boundary) and family.estimates_dispersion and not likelihood.meets_boundary


def _higher_peak(
    rows: Rows, likelihood: FamilyLikelihood, found: Optimum, constant: Floats
) -> Optimum:
    """Climb again from one step of weighted least squares, and return the better maximum.

    From the null model, a few rows that lie far out can hold a slope near zero. R starts from means
    equal to the responses, where the smallest weigh most, and so can reach another peak.
    """
    restart: Callable[[], Optimum] = partial(_from_responses, rows, likelihood, found)
    if rows.design.absorbed:
        restart = partial(maximize_absorbed, rows, likelihood, constant, shrinkage=0.0)
    return best_of(found, [restart], attrgetter("loss"), tolerances.TIED_PEAKS * found.loss)


def _from_responses(rows: Rows, likelihood: FamilyLikelihood, found: Optimum) -> Optimum:
    """Return the maximum from that step, or the one `found` if the step's means are impossible."""
    working, family = found.working(rows), likelihood.family

    def products(block: Block) -> tuple[Gram, Floats]:
        y = likelihood.response(block)
        eta = family.link.apply(y)
        weights = family.terms(y, eta.copy()).information
        weights = times(weights, times(likelihood.weights(block), block.counts))
        target = eta if block.offset is None else eta - block.offset
        return block.gram(weights), block.tdot(target * weights)

    with np.errstate(all="ignore"):
        gram, pulls = working.reduce(products)
        start = orthogonalize(np.nan_to_num(gram.matrix())).solve(pulls)
    if not np.isfinite(Objective(working.reduce, likelihood)(start, False).loss):
        return found
    return resume(rows, likelihood, replace(found, parameters=start, curvature=None, history=()))
