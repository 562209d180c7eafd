"""Estimate the negative binomial's θ together with the coefficients, as `MASS::glm.nb` does.

The two are all but independent, so maximising over each in turn settles in a few rounds.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special

from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block, Rows
from betahat.design.block import times, weighted_sum
from betahat.design.rows import Reduce
from betahat.families.families import by_value
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers.maximum_likelihood import Maximum, unsettled

Means: TypeAlias = Callable[[Block], tuple[Floats, Floats | None]]
# Finds a likelihood's maximum, from that of a similar one if it is given.
Search: TypeAlias = Callable[[FamilyLikelihood, Maximum | None], Maximum]

_MOST_ROUNDS = 200
_MOST_STEPS = 100
_SETTLED = 1e-8  # a change in log θ
# Where mean²/θ is less than this share of the variance, rounding hides the likelihood's slope.
_LEAST_EXCESS = 1e-7
_SUSPECT_DISPERSION = 1.5  # Pearson's, above which a second peak is looked for


def maximize_with_theta(
    rows: Rows, likelihood: FamilyLikelihood, search: Search
) -> tuple[Maximum, Family, float]:
    """Return the maximum, the family with its θ, and the standard error of θ."""
    poisson = _with_theta(likelihood, np.inf)
    peak = _Peak(search(poisson, None), poisson, np.nan)
    excess, squares, means = peak.total(rows, _moments)
    if excess > _LEAST_EXCESS * means:
        peak = _climb(rows, search, peak, squares / excess) or peak
    # A few large counts that Poisson's fit passes through can make a false peak at a large θ. The
    # other rows then vary more than it allows.
    pearson, mass = peak.total(rows, partial(_pearson, peak.likelihood.family))
    share_of_df = 1 - peak.found.basis.rank / rows.census.nobs
    if pearson > _SUSPECT_DISPERSION * share_of_df * mass > 0:
        with suppress(ConvergenceError):
            start = _with_theta(likelihood, min(1.0, peak.likelihood.family.parameter / 10))
            low = _Peak(search(start, replace(peak.found, curvature=None)), start, np.nan)
            other = _climb(rows, search, low, start.family.parameter)
            if other and other.height(rows) > peak.height(rows):
                peak = other
    return peak.found, peak.likelihood.family, peak.theta_std_error


class _Peak(NamedTuple):
    """The best coefficients for the θ in `likelihood`."""

    found: Maximum
    likelihood: FamilyLikelihood
    theta_std_error: float

    def total(self, rows: Rows, summarize: Callable[[Means, Block], Floats]) -> Floats:
        means = _means(self.likelihood, self.found)
        return self.found.working(rows).reduce(partial(summarize, means))

    def height(self, rows: Rows) -> float:
        """Return the log likelihood."""
        [saturated] = self.total(rows, partial(_saturated, self.likelihood.family))
        return float(saturated) - self.found.loss


def _with_theta(likelihood: FamilyLikelihood, theta: float) -> FamilyLikelihood:
    return replace(likelihood, family=replace(likelihood.family, parameter=theta))


def _climb(rows: Rows, search: Search, start: _Peak, theta: float) -> _Peak | None:
    """Maximise over θ and the coefficients in turn. None means that θ runs off to infinity."""
    found, likelihood = start.found, start.likelihood
    _, squares, means = start.total(rows, _moments)
    typical = squares / means
    for n_rounds in range(_MOST_ROUNDS):
        before = theta
        reduce = found.working(rows).cached_reduce()
        theta, information = _best_theta(reduce, _means(likelihood, found), theta, typical)
        if np.isinf(theta):
            return None
        if n_rounds and abs(np.log(theta / before)) < _SETTLED * max(1.0, theta / typical):
            if information <= 0:  # it stalled where the slope is only rounding
                return None
            return _Peak(found, likelihood, float(1 / np.sqrt(information)))
        likelihood = _with_theta(likelihood, theta)
        found = search(likelihood, replace(found, curvature=None))
    raise unsettled()


def theta_given(reduce: Reduce, means: Means) -> float:
    """Return the likeliest θ for some means; infinite if counts vary no more than Poisson's."""
    excess, squares, total = reduce(partial(_moments, means))
    if excess <= _LEAST_EXCESS * total:
        return np.inf
    return _best_theta(reduce, means, squares / excess, squares / total)[0]


def _best_theta(reduce: Reduce, means: Means, theta: float, typical: float) -> tuple[float, float]:
    """Take Newton steps in log θ with the means held still. Return θ and its information.

    θ is infinite once it dwarfs the `typical` mean.
    """
    for _ in range(_MOST_STEPS):
        score, information = reduce(partial(_derivatives, means, theta))
        curvature = theta * information - score
        step = float(np.clip(score / curvature, -1, 1) if curvature > 0 else np.sign(score))
        theta *= np.exp(step)
        if typical / theta < _LEAST_EXCESS / 10:
            return np.inf, 0.0
        if step**2 < _SETTLED:  # the next would be about as small as this one's square
            break
    return float(theta), information


def _means(likelihood: FamilyLikelihood, found: Maximum) -> Means:
    """Return what gives a block's means and weights, small enough to send to a cluster."""
    parameters, limit = found.parameters, found.limit

    def means(block: Block) -> tuple[Floats, Floats | None]:
        eta = likelihood.eta(block, parameters, limit)
        return likelihood.family.mean(eta), times(likelihood.weights(block), block.counts)

    return means


def _moments(means: Means, block: Block) -> Floats:
    """Sum the variance beyond Poisson's, the squared means, and the means."""
    mean, mass = means(block)
    sums: Floats = weighted_sum(np.array([(block.y - mean) ** 2 - block.y, mean**2, mean]), mass)
    return sums


def _pearson(family: Family, means: Means, block: Block) -> Floats:
    """Sum the squared Pearson residuals, and the weights."""
    mean, mass = means(block)
    squares = (block.y - mean) ** 2 / np.maximum(family.variance(mean), np.finfo(float).tiny)
    sums: Floats = weighted_sum(np.array([squares, np.ones(len(block))]), mass)
    return sums


def _saturated(family: Family, means: Means, block: Block) -> Floats:
    """Sum the log likelihood at means equal to the counts."""
    return np.array([family.saturated(block.y, means(block)[1], 1.0).sum()])


def _derivatives(means: Means, theta: float, block: Block) -> Floats:
    """Sum the score and the observed information of θ."""
    (mean, mass), y = means(block), block.y
    inverse = 1 / (mean + theta)
    excess = (y - mean) * inverse
    first = by_value(lambda k: special.digamma(k + theta) - special.digamma(theta), y)
    second = by_value(lambda k: special.zeta(2, theta) - special.zeta(2, k + theta), y)
    score = first - np.log1p(mean / theta) - excess
    information = second - (mean / theta + excess) * inverse
    sums: Floats = weighted_sum(np.array([score, information]), mass)
    return sums
