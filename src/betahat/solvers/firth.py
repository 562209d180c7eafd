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
from betahat.solvers.separation import Cells
from betahat.solvers.start import first_guess

# Rows that are tried at their log odds on another peak, and those among which they are chosen.
_MOST_CROSSINGS, _CANDIDATES = 20, 200
_MOST_DOUBTED = 6  # rows that are tried with no leverage, from each peak


class _Peak(NamedTuple):
    end: Descent
    covariance: Floats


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
            basis, coef = plain.basis, plain.parameters
            guesses.append(plain.separation.least(coef) if plain.separation else coef)
    objective = Objective(basis.view(rows).cached_reduce(), likelihood)

    def climb(coef: Floats) -> _Peak | None:
        solver = Cholesky(exact=False)
        end = minimize_one(partial(penalized, objective), solver, coef, start.scales)
        return _Peak(end, solver.factors[0].inverse()) if end.converged else None

    end = _highest_peak(objective, climb, guesses)
    loss, _, information, _ = objective(end.coef, True)
    return Optimum(start, basis, end.coef, orthogonalize(information), loss, end.history)


def _highest_peak(
    objective: Objective, climb: Callable[[Floats], _Peak | None], starts: Sequence[Floats]
) -> Descent:
    """Climb from each start. If the peaks differ, also climb from starts that move one row."""
    peaks = sorted(filter(None, map(climb, starts)), key=_loss)
    if not peaks:
        raise unsettled()
    best, other = peaks[0], peaks[-1]
    if (np.abs(other.end.coef - best.end.coef) <= 1e-3 * best.covariance.diagonal() ** 0.5).all():
        return best.end
    for row, move in _crossings(objective, best, other):
        start = best.end.coef + move * (row @ (other.end.coef - best.end.coef))
        best = best_of(best, [partial(climb, start)], _loss, 1e-9)
    # Both peaks may leave a row in doubt that a higher one does not.
    for _ in range(_MOST_CROSSINGS):
        starts = list(_without_doubt(objective, best.end.coef))
        last, best = best, best_of(best, [partial(climb, own) for own in starts], _loss, 1e-9)
        if best is last:
            break
    return best.end


def _crossings(objective: Objective, best: _Peak, other: _Peak) -> list[tuple[Floats, Floats]]:
    """Return the rows that two peaks dispute most, each with a move of its log odds alone.

    Unlike single coefficients, these do not depend on the coding.
    """
    apart = other.end.coef - best.end.coef

    def disputed(block: Block) -> Cells:
        variances = np.minimum(block.quadratic(best.covariance), block.quadratic(other.covariance))
        gaps = np.abs(block.dot(apart)) / np.sqrt(np.where(variances > 0, variances, np.inf))
        chosen = np.unique(gaps.round(10), return_index=True)[1][-_CANDIDATES:]
        return Cells.of(block.toarray(chosen), -gaps[chosen], gaps[chosen], _CANDIDATES)

    cells = objective.reduce(disputed)
    rows, spread = cells.rows[cells.margins < -1], best.covariance + other.covariance
    # A row that those before it mostly explain cannot be moved without them.
    distinct = orthogonalize(rows @ spread @ rows.T, 0, lambda _, at: np.full(len(at), 0.5))
    rows = rows[distinct.independent][:_MOST_CROSSINGS]
    pulls = rows @ spread
    return list(zip(rows, np.linalg.solve(pulls @ rows.T, pulls), strict=True))


def _without_doubt(objective: Objective, coef: Floats) -> Floats:
    """Return a start for each row of high leverage, at which it is too certain to have any."""
    inverse = orthogonalize(objective(coef, True).hessian).inverse()

    def doubted(block: Block) -> Cells:
        variances = block.quadratic(inverse)
        leverage = times(variances, objective.likelihood.scores(block, coef, None).information)
        if block.trials is not None:  # so that the search is that of the trials as rows
            leverage = leverage / np.maximum(block.trials, 1)
        # Two equal rows share a leverage near one. A row with a coefficient of its own keeps it.
        (chosen,) = np.nonzero((leverage > 0.4) & (leverage < 1 - 1e-9))
        variances, leverage = variances[chosen], leverage[chosen]
        without_it = np.log(variances / (1 - leverage))
        moves = np.copysign(without_it + 5, block.dot(coef)[chosen]) / variances
        starts = coef + moves[:, None] * (block.toarray(chosen) @ inverse)
        return Cells.of(starts, -without_it, without_it, _MOST_DOUBTED)

    return np.asarray(objective.reduce(doubted).rows)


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
