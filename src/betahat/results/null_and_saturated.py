"""The null and saturated models, against which a generalised linear fit is measured."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from betahat.base.errors import ConvergenceError
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times, total
from betahat.design.subsets import without_terms
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Objective
from betahat.families.response import (
    ResponseTotals,
    first_constant,
    tally_response,
)
from betahat.results.linear_model import LinearModel
from betahat.solvers.firth import maximize_firth
from betahat.solvers.maximum_likelihood import maximize

# A sum over the rows, or what gives a block's share of it.
_Sum: TypeAlias = float | Callable[[Block], float]


def null_loss_and_log_likelihood(
    rows: Rows,
    solving: FamilyLikelihood,
    likelihood: FamilyLikelihood | None,
    tally: ResponseTotals,
    deviance: float,
    firth: bool,
) -> tuple[float, float]:
    """Return the null model's loss under `solving`, and the fit's log `likelihood` or else NaN."""
    plain = without_terms(rows)
    saturated: _Sum = np.nan
    shortfall = 0.0
    if likelihood and likelihood.family.has_likelihood:
        saturated, shortfall = _log_likelihood(plain, likelihood, tally, deviance)
    null = _null_loss(rows.design, plain, solving, tally, firth)
    null_loss, highest = _in_one_pass(plain, null, saturated)
    return null_loss, highest - shortfall


def log_likelihood_by_deviance(rows: Rows, model: LinearModel) -> Callable[[float], float]:
    """Return what gives the log likelihood of the same model on other terms, from its deviance."""
    if not (model.has("family") and model.family.estimates_dispersion):
        return lambda deviance: model.mle.log_likelihood + (model.deviance - deviance) / 2
    plain, likelihood = without_terms(rows), model.family_likelihood
    tally = tally_response(plain, likelihood, whole_counts=False)

    def at(deviance: float) -> float:
        saturated, shortfall = _log_likelihood(plain, likelihood, tally, deviance)
        return _in_one_pass(plain, saturated)[0] - shortfall

    return at


def takes_weights_as_copies(model: LinearModel) -> bool:
    """Whether the likelihood, unlike the fit, takes weights as copies, as R's gamma does."""
    has_dispersion = model.has("family") and model.family.estimates_dispersion
    return bool(model.design.roles.weights) and has_dispersion and not model.has("normal_errors")


def mean_copies(rows: Rows, model: LinearModel) -> float:
    """Return how many rows the likelihood takes a row for, on average, by its precision."""
    if not takes_weights_as_copies(model):
        return 1.0
    tally = tally_response(without_terms(rows), model.family_likelihood, whole_counts=False)
    return tally.total_weight / rows.census.nobs


def _in_one_pass(plain: Rows, *sums: _Sum) -> list[float]:
    shares = [each for each in sums if callable(each)]
    found = iter(plain.reduce(lambda block: tuple(f(block) for f in shares)) if shares else ())
    return [next(found) if callable(each) else each for each in sums]


def _null_loss(
    design: Encoding, plain: Rows, likelihood: FamilyLikelihood, tally: ResponseTotals, firth: bool
) -> _Sum:
    """Return the loss with no terms but any intercept and offsets."""
    family = likelihood.family
    has_constant = design.intercept or bool(design.absorbed)
    if design.offsets and has_constant:
        solve = maximize_firth if firth else maximize
        with suppress(ConvergenceError):
            return solve(plain, likelihood, first_constant(plain, likelihood, tally)).loss
        return np.nan
    if not has_constant:
        loss = Objective(plain.reduce, likelihood)(np.zeros(1), False).loss
        return loss if np.isfinite(loss) else np.nan
    scale = likelihood.weight_scale
    mean = np.array([(tally.total * scale + firth / 2) / (tally.total_weight * scale + firth)])
    if design.n_classes:
        sizes = np.array([tally.total_weight - tally.total, tally.total]) * scale
        return total(family.half_deviance(np.array([False, True]), mean), sizes)

    def loss_at_mean(block: Block) -> float:
        halves = family.half_deviance(likelihood.response(block), mean)
        return total(halves, times(likelihood.weights(block), block.counts))

    return loss_at_mean


def _log_likelihood(
    plain: Rows, likelihood: FamilyLikelihood, tally: ResponseTotals, deviance: float
) -> tuple[_Sum, float]:
    """Return the saturated model's log likelihood, and how far the fit's falls short of it."""
    design, family = plain.design, likelihood.family
    if design.n_classes:
        return 0.0, deviance / 2
    dispersion = family.fitted_dispersion(deviance, plain.census.nobs, tally.total_weight)
    if not dispersion:
        return np.inf, 0.0

    def saturated(block: Block) -> float:
        y, weights = likelihood.response(block), likelihood.weights(block)
        return total(family.saturated(y, weights, dispersion), block.counts)

    return saturated, deviance / (2 * dispersion)
