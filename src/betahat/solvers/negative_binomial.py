"""Estimate the negative binomial's θ together with the coefficients, as `MASS::glm.nb` does.

The two are all but independent, so maximising over each in turn settles in a few rounds.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import weighted_sum
from betahat.design.rows import Reduce
from betahat.families.families import by_value
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers.maximum_likelihood import Optimum, best_of, unsettled

Means: TypeAlias = Callable[[Block], tuple[Floats, Floats | None]]
# Finds a likelihood's maximum, from that of a similar one if it is given.
Search: TypeAlias = Callable[[FamilyLikelihood, Optimum | None], Optimum]

T = TypeVar("T")

_SUSPECT_DISPERSION = 1.5  # Pearson's, above which a second peak is looked for


def maximize_with_theta(
    rows: Rows, likelihood: FamilyLikelihood, search: Search
) -> tuple[Optimum, Family, float]:
    """Return the maximum, the family with its θ, and the standard error of θ."""

    def refit(near: _Peak | None, theta: float) -> _Peak:
        own = replace(likelihood, family=replace(likelihood.family, parameter=theta))
        return _Peak(search(own, near and replace(near.found, curvature=None)), own)

    def climb(start: _Peak, theta: float | None = None) -> _Peak | None:
        end = alternate(start, lambda own: (own.reduce(rows), own.means), refit, theta)
        return end and end[0]._replace(theta_std_error=end[1])

    peak = refit(None, np.inf)
    peak = climb(peak) or peak
    # A few large counts that Poisson's fit passes through can make a false peak at a large θ. The
    # other rows then vary more than it allows.
    pearson, total_weight = peak.total(rows, _pearson)
    share_of_df = 1 - peak.found.basis.rank / rows.census.nobs
    if pearson > _SUSPECT_DISPERSION * share_of_df * total_weight > 0:
        low = min(1.0, peak.likelihood.family.parameter / 10)
        restarts = [lambda: climb(refit(peak, low), low)]
        peak = best_of(peak, restarts, lambda own: own.found.loss - own.total(rows, _saturated)[0])
    return peak.found, peak.likelihood.family, peak.theta_std_error


class _Peak(NamedTuple):
    """The best coefficients for the θ in `likelihood`."""

    found: Optimum
    likelihood: FamilyLikelihood
    theta_std_error: float = np.nan

    @property
    def means(self) -> Means:
        """What gives a block's means and weights, small enough to send to a cluster."""
        likelihood, parameters, limit = self.likelihood, self.found.parameters, self.found.limit
        return lambda block: (
            likelihood.family.mean(likelihood.eta(block, parameters, limit)),
            likelihood.outcomes(block).total_weight,
        )

    def reduce(self, rows: Rows) -> Reduce:
        return self.found.working(rows).cached_reduce()

    def total(self, rows: Rows, summarize: Callable[[Family, Means, Block], Floats]) -> Floats:
        own = partial(summarize, self.likelihood.family, self.means)
        return self.found.working(rows).reduce(own)


def alternate(
    fit: T,
    means_of: Callable[[T], tuple[Reduce, Means]],
    refit: Callable[[T, float], T],
    theta: float | None = None,
) -> tuple[T, float] | None:
    """Maximise over θ and the coefficients in turn, from a fit and any guess at θ.

    Return the last fit and the standard error of its θ, or None if θ runs off to infinity.
    """
    reduce, means = means_of(fit)
    excess, squares, total = reduce(partial(_moments, means))
    if theta is None and excess <= tolerances.THETA_LEAST_EXCESS * total:
        return None
    theta, typical = theta or squares / excess, squares / total
    for n_rounds in range(tolerances.THETA_MOST_ROUNDS):
        before = theta
        theta, information = _best_theta(reduce, means, theta, typical)
        if np.isinf(theta):
            return None
        if n_rounds and abs(np.log(theta / before)) < tolerances.THETA_STEP * max(
            1.0, theta / typical
        ):
            # With no information, it has stalled where the slope is only rounding.
            return (fit, float(1 / np.sqrt(information))) if information > 0 else None
        fit = refit(fit, theta)
        reduce, means = means_of(fit)
    raise unsettled()


def _best_theta(reduce: Reduce, means: Means, theta: float, typical: float) -> tuple[float, float]:
    """Take Newton steps in log θ with the means held still. Return θ and its information.

    θ is infinite once it dwarfs the `typical` mean.
    """
    for _ in range(tolerances.THETA_MOST_STEPS):
        score, information = reduce(partial(_derivatives, means, theta))
        curvature = theta * information - score
        step = float(np.clip(score / curvature, -1, 1) if curvature > 0 else np.sign(score))
        theta *= np.exp(step)
        if typical / theta < tolerances.THETA_LEAST_EXCESS / 10:
            return np.inf, 0.0
        if step**2 < tolerances.THETA_STEP:  # the next would be about as small as this one's square
            break
    return float(theta), information


def _moments(means: Means, block: Block) -> Floats:
    """Sum the variance beyond Poisson's, the squared means, and the means."""
    mean, total_weight = means(block)
    sums: Floats = weighted_sum(
        np.array([(block.y - mean) ** 2 - block.y, mean**2, mean]), total_weight
    )
    return sums


def _pearson(family: Family, means: Means, block: Block) -> Floats:
    """Sum the squared Pearson residuals, and the weights."""
    mean, total_weight = means(block)
    squares = (block.y - mean) ** 2 / np.maximum(family.variance(mean), np.finfo(float).tiny)
    sums: Floats = weighted_sum(np.array([squares, np.ones(len(block))]), total_weight)
    return sums


def _saturated(family: Family, means: Means, block: Block) -> Floats:
    """Sum the log likelihood at means equal to the counts."""
    return np.array([family.saturated(block.y, means(block)[1], 1.0).sum()])


def _derivatives(means: Means, theta: float, block: Block) -> Floats:
    """Sum the score and the observed information of θ."""
    mean, total_weight = means(block)
    sums: Floats = weighted_sum(theta_terms(block.y, mean, theta), total_weight)
    return sums


def theta_terms(y: Floats, mean: Floats, theta: float) -> Floats:
    """Return each row's score and observed information of θ, as (2, rows)."""
    inverse = 1 / (mean + theta)
    excess = (y - mean) * inverse
    first = by_value(lambda k: special.digamma(k + theta) - special.digamma(theta), y)
    second = by_value(lambda k: special.zeta(2, theta) - special.zeta(2, k + theta), y)
    score = first - np.log1p(mean / theta) - excess
    information = second - (mean / theta + excess) * inverse
    return np.array([score, information])
