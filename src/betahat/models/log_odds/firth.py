"""Firth's penalised likelihood, whose estimates are finite and less biased."""

from functools import partial

import numpy as np
from scipy import special

from betahat.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.design.rows import Reduce
from betahat.linalg.cholesky import orthogonalize
from betahat.models.basis import find_basis
from betahat.models.log_odds.likelihood import Likelihood
from betahat.models.log_odds.maximum_likelihood import (
    Estimate,
    column_scales,
    null_start,
    point,
    unsettled,
)
from betahat.models.log_odds.newton import Point, minimize


def estimate_firth(rows: Rows, likelihood: Likelihood, null_coef: Floats) -> Estimate:
    """Maximise the likelihood times Jeffreys' prior. The loss returned has no penalty."""
    span = find_basis(rows)
    reduce = span.basis.view(rows).replayer()
    start = null_start(rows.design, span.basis, null_coef)[0]
    scales = column_scales(rows.design, span)
    end = minimize(partial(penalized, reduce, likelihood), start, scales, exact=False)
    if not end.converged:
        raise unsettled(end)
    loss, _, information = point(reduce, likelihood, (1, len(start)), None, None, end.coef, True)
    assert information is not None
    covariance = orthogonalize(information).inverse()
    return Estimate(span.basis, end.coef[None], covariance, loss, end.history)


def penalized(reduce: Reduce, likelihood: Likelihood, coef: Floats, _: bool = True) -> Point:
    """Return the penalised loss and gradient, and an approximation to the Hessian."""
    loss, gradient, information = point(reduce, likelihood, (1, len(coef)), None, None, coef, True)
    assert information is not None
    factored = orthogonalize(information)
    if not factored.independent.all():
        return Point(np.inf, gradient, information)
    inverse = factored.inverse()

    def adjustment(block: Block) -> tuple[Floats, Gram]:
        # The penalty acts as half a success and half a failure for each unit of leverage.
        eta = block.dot(coef) + (0.0 if block.offset is None else block.offset)
        chance = special.expit(eta)
        variance = chance * special.expit(-eta)
        leverage = times(block.quadratic(inverse), variance, block.counts, block.trials)
        assert leverage is not None
        return block.tdot(leverage * (chance - 0.5)), block.gram(np.abs(leverage) * variance)

    pull, stiffness = reduce(adjustment)
    penalty = -float(np.log(factored.squares).sum()) / 2
    return Point(loss + penalty, gradient + pull, information + stiffness.matrix())
