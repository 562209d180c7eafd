"""Firth's penalised logistic likelihood, whose estimates are finite and less biased."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.families.loss import Likelihood, Objective, Point
from betahat.linalg.cholesky import orthogonalize
from betahat.solvers.cholesky_steps import Cholesky
from betahat.solvers.maximum_likelihood import Optimum, best_of, maximize, unsettled
from betahat.solvers.newton import Descent, minimize_one
from betahat.solvers.start import first_guess

# Coefficients that are tried at their value on another peak, the furthest apart first.
_MOST_CROSSINGS = 20


class _Peak(NamedTuple):
    end: Descent
    variances: Floats


def maximize_firth(rows: Rows, likelihood: Likelihood, constants: Floats) -> Optimum:
    """Maximise the likelihood times Jeffreys' prior. The loss returned has no penalty.

    The prior rewards leaving a row that is far out in doubt, which raises a second peak at a slope
    near zero. That peak is reached from the null model, and the other from maximum likelihood.
    """
    start = first_guess(rows, likelihood, constants, sample=False)
    basis, guesses = start.basis, [start.parameters]
    with suppress(ConvergenceError):
        plain = maximize(rows, likelihood, constants)
        if np.array_equal(plain.basis.kept, basis.kept):
            least = plain.separation.least if plain.separation else np.asarray
            basis, guesses = plain.basis, [*guesses, least(plain.parameters)]
    objective = Objective(basis.view(rows).cached_reduce(), likelihood)

    def climb(coef: Floats) -> _Peak | None:
        solver = Cholesky(exact=False)
        end = minimize_one(partial(penalized, objective), solver, coef, start.scales)
        return _Peak(end, solver.factors[0].inverse().diagonal()) if end.converged else None

    end = _highest_peak(climb, guesses)
    loss, _, information, _ = objective(end.coef, True)
    return Optimum(start, basis, end.coef, orthogonalize(information), loss, end.history)


def _highest_peak(climb: Callable[[Floats], _Peak | None], starts: Sequence[Floats]) -> Descent:
    """Climb from each start. If the peaks differ, also climb from mixtures of the two."""
    peaks = sorted(filter(None, map(climb, starts)), key=_loss)
    if not peaks:
        raise unsettled()
    best, other = peaks[0], peaks[-1]
    gaps = (
        np.abs(best.end.coef - other.end.coef) / np.minimum(best.variances, other.variances) ** 0.5
    )
    for place in np.argsort(-gaps)[: min(np.count_nonzero(gaps > 1), _MOST_CROSSINGS)]:
        start = np.where(np.arange(len(gaps)) == place, other.end.coef, best.end.coef)
        best = best_of(best, [partial(climb, start)], _loss, 1e-9)
    return best.end


def _loss(peak: _Peak) -> float:
    return peak.end.loss


def penalized(objective: Objective, coef: Floats, _: bool = True) -> Point:
    """Return the penalised loss and gradient, and an approximation to the Hessian."""
    loss, gradient, information, _pearson = objective(coef, True)
    factored, likelihood = orthogonalize(information), objective.likelihood
    if not factored.independent.all():
        return Point(np.inf, gradient, information)
    inverse = factored.inverse()

    def adjustment(block: Block) -> tuple[Floats, Gram]:
        # The penalty acts as half a success and half a failure for each unit of leverage.
        failure, success = likelihood.probabilities(block, coef[None], None)
        weights = likelihood.scores(block, coef, None).information
        leverage = times(block.quadratic(inverse), weights, block.counts)
        stiffness = np.abs(leverage) * success * failure
        return block.tdot(leverage * (success - 0.5)), block.gram(stiffness)

    pull, stiffness = objective.reduce(adjustment)
    penalty = -float(np.log(factored.squares).sum()) / 2
    return Point(loss + penalty, gradient + pull, information + stiffness.matrix())
