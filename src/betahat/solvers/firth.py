"""Firth's penalised logistic likelihood, whose estimates are finite and less biased."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.families.loss import Likelihood, Objective
from betahat.linalg.cholesky import orthogonalize
from betahat.solvers.maximum_likelihood import Maximum, maximize, unsettled
from betahat.solvers.newton import Descent, Point, minimize
from betahat.solvers.start import first_guess

# Coefficients that are tried at their value on another peak, the furthest apart first.
_MOST_CROSSINGS = 20


def maximize_firth(rows: Rows, likelihood: Likelihood, constants: Floats) -> Maximum:
    """Maximise the likelihood times Jeffreys' prior. The loss returned has no penalty.

    The prior rewards leaving a row that is far out in doubt, which raises a second peak at a slope
    near zero. That peak is reached from the null model, and the other from maximum likelihood.
    """
    start = first_guess(rows, likelihood, constants, sample=False)
    basis, guesses = start.basis, [start.parameters]
    with suppress(ConvergenceError):
        plain = maximize(rows, likelihood, constants)
        if np.array_equal(plain.basis.kept, basis.kept):
            basis, guesses = plain.basis, [*guesses, plain.parameters]
    objective = Objective(basis.view(rows).cached_reduce(), likelihood)
    climb = partial(minimize, partial(penalized, objective), scales=start.scales, exact=False)
    end = _highest_peak(climb, guesses)
    loss, _, information, _ = objective(end.coef, True)
    assert information is not None
    found = Maximum(start, basis, end.coef, orthogonalize(information), loss)
    return replace(found, history=tuple(end.history))


def _highest_peak(climb: Callable[[Floats], Descent], starts: Sequence[Floats]) -> Descent:
    """Climb from each start. If the peaks differ, also climb from mixtures of the two."""
    ends = [climb(start) for start in starts]
    peaks = sorted((end for end in ends if end.converged), key=lambda end: end.loss)
    if not peaks:
        raise unsettled()
    best, other = peaks[0], peaks[-1]
    errors = np.sqrt([peak.curvature.inverse().diagonal() for peak in (best, other)]).min(axis=0)
    gaps = np.abs(best.coef - other.coef) / errors
    for place in np.argsort(-gaps)[: min(np.count_nonzero(gaps > 1), _MOST_CROSSINGS)]:
        start = best.coef.copy()
        start[place] = other.coef[place]
        if (end := climb(start)).converged and end.loss < best.loss - 1e-9:
            best = end
    return best


def penalized(objective: Objective, coef: Floats, _: bool = True) -> Point:
    """Return the penalised loss and gradient, and an approximation to the Hessian."""
    loss, gradient, information = objective(coef, True)[:3]
    assert information is not None
    factored, likelihood = orthogonalize(information), objective.likelihood
    if not factored.independent.all():
        return Point(np.inf, gradient, information)
    inverse = factored.inverse()

    def adjustment(block: Block) -> tuple[Floats, Gram]:
        # The penalty acts as half a success and half a failure for each unit of leverage.
        failure, success = likelihood.probabilities(block, coef[None], None)
        weights = likelihood.scores(block, coef, None).information
        leverage = times(block.quadratic(inverse), weights, block.counts)
        assert leverage is not None
        stiffness = np.abs(leverage) * success * failure
        return block.tdot(leverage * (success - 0.5)), block.gram(stiffness)

    pull, stiffness = objective.reduce(adjustment)
    penalty = -float(np.log(factored.squares).sum()) / 2
    return Point(loss + penalty, gradient + pull, information + stiffness.matrix())
