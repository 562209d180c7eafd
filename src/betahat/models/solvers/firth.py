"""Firth's penalised likelihood, whose estimates are finite and less biased."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import special

from betahat.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.design.rows import Reduce
from betahat.errors import ConvergenceError
from betahat.linalg.cholesky import orthogonalize
from betahat.models.basis import find_basis
from betahat.models.solvers.likelihood import Likelihood
from betahat.models.solvers.maximum_likelihood import (
    Estimate,
    column_scales,
    estimate,
    null_start,
    point,
    unsettled,
)
from betahat.models.solvers.newton import Descent, Point, minimize

# Coefficients that are tried at their value on another peak, the furthest apart first.
_MOST_CROSSINGS = 20


def estimate_firth(rows: Rows, likelihood: Likelihood, null_coef: Floats) -> Estimate:
    """Maximise the likelihood times Jeffreys' prior. The loss returned has no penalty.

    The prior rewards leaving a row that is far out in doubt, which raises a second peak at a slope
    near zero. That peak is reached from the null model, and the other from maximum likelihood.
    """
    span = find_basis(rows)
    basis, scales = span.basis, column_scales(rows.design, span)
    starts = [null_start(rows.design, basis, null_coef)[0]]
    with suppress(ConvergenceError):
        plain = estimate(rows, likelihood, null_coef)
        if np.array_equal(plain.basis.kept, basis.kept):
            basis, starts = plain.basis, [*starts, plain.working[0]]
    reduce = basis.view(rows).replayer()
    climb = partial(minimize, partial(penalized, reduce, likelihood), scales=scales, exact=False)
    end = _highest_peak(climb, starts)
    loss, _, information = point(reduce, likelihood, (1, basis.rank), None, None, end.coef, True)
    assert information is not None
    covariance = orthogonalize(information).inverse()
    return Estimate(basis, end.coef[None], covariance, loss, end.history)


def _highest_peak(climb: Callable[[Floats], Descent], starts: Sequence[Floats]) -> Descent:
    """Climb from each start. If the peaks differ, also climb from mixtures of the two."""
    ends = [climb(start) for start in starts]
    peaks = sorted((end for end in ends if end.converged), key=lambda end: end.loss)
    if not peaks:
        raise unsettled(ends[0])
    best, other = peaks[0], peaks[-1]
    errors = np.sqrt([peak.curvature.inverse().diagonal() for peak in (best, other)]).min(axis=0)
    gaps = np.abs(best.coef - other.coef) / errors
    for place in np.argsort(-gaps)[: min(np.count_nonzero(gaps > 1), _MOST_CROSSINGS)]:
        start = best.coef.copy()
        start[place] = other.coef[place]
        if (end := climb(start)).converged and end.loss < best.loss - 1e-9:
            best = end
    return best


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
