"""Estimate the negative binomial's θ together with the coefficients, as `MASS::glm.nb` does.

The two are all but independent, so maximising over each in turn settles in a few rounds.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import special

from betahat.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.design.rows import Reduce
from betahat.models.linear.families import Family, by_value, weighted_sum
from betahat.models.linear.family_likelihood import FamilyLikelihood
from betahat.models.solvers.maximum_likelihood import Maximum, unsettled

Means: TypeAlias = Callable[[Block], tuple[Floats, Floats | None]]
# Finds a likelihood's maximum, from that of a similar one if it is given.
Search: TypeAlias = Callable[[FamilyLikelihood, Maximum | None], Maximum]

_MOST_ROUNDS = 200
_MOST_STEPS = 100
_SETTLED = 1e-8  # a change in log θ
# Where mean²/θ is less than this share of the variance, rounding hides the likelihood's slope.
_LEAST_EXCESS = 1e-7


def maximize_with_theta(
    rows: Rows, likelihood: FamilyLikelihood, search: Search
) -> tuple[Maximum, Family, float]:
    """Return the maximum, the family with its θ, and the standard error of θ."""

    def with_theta(theta: float) -> FamilyLikelihood:
        return replace(likelihood, family=replace(likelihood.family, parameter=theta))

    poisson = with_theta(np.inf)
    found = search(poisson, None)
    excess, squares, means = found.working(rows).reduce(partial(_moments, _means(poisson, found)))
    if excess <= _LEAST_EXCESS * means:
        return found, poisson.family, np.nan
    theta = squares / excess
    for n_rounds in range(_MOST_ROUNDS):
        before = theta
        reduce = found.working(rows).replayer()
        theta, information = _best_theta(reduce, _means(poisson, found), theta)
        if n_rounds and abs(np.log(theta / before)) < _SETTLED * max(1.0, theta * means / squares):
            return found, with_theta(before).family, float(1 / np.sqrt(information))
        found = search(with_theta(theta), replace(found, curvature=None))
    raise unsettled()


def theta_given(reduce: Reduce, means: Means) -> float:
    """Return the likeliest θ for some means; infinite if counts vary no more than Poisson's."""
    excess, squares, total = reduce(partial(_moments, means))
    if excess <= _LEAST_EXCESS * total:
        return np.inf
    return _best_theta(reduce, means, squares / excess)[0]


def _best_theta(reduce: Reduce, means: Means, theta: float) -> tuple[float, float]:
    """Take Newton steps in log θ with the means held still. Return θ and its information."""
    for _ in range(_MOST_STEPS):
        score, information = reduce(partial(_derivatives, means, theta))
        curvature = theta * information - score
        step = float(np.clip(score / curvature, -1, 1) if curvature > 0 else np.sign(score))
        theta *= np.exp(step)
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
