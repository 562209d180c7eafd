"""Solve for M-estimates whose scale is the median absolute residual.

Reweighted least squares from the least squares start defines the answer. It is slow to finish, so
from points on its path a quicker iteration is tried, which needs no cross-products and one pass a
step. A try that fails is forgotten, and the path goes on from where it was.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import sqrt
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block
from betahat.design.block import Gram, times, total
from betahat.design.rows import Reduce
from betahat.engine.quantiles import median
from betahat.linalg.cholesky import orthogonalize
from betahat.solvers.least_squares import target

# Given residuals over the scale u, the weights psi(u) / u and the slopes psi'(u).
Psi: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]

HUBER, BISQUARE = 1.345, 4.685
_NORMAL_MEDIAN = 0.6745
_ROUNDING = 16 * float(np.finfo(float).eps)
_MOST_QUICK_STEPS = 30
# The exact median of many rows takes further passes, which a scale that is still moving can spare.
_ROUGH_SHARE = 1e-3  # of how far it may have moved
_LEAST_ROUGH_REACH = 5e-5  # in scales
_MOST_ROUGH_STEPS = 10  # a longer path may lead to an exact fit, which shows in the scale's digits


def huber(u: Floats) -> tuple[Floats, Floats]:
    """Return Huber's weights and slopes."""
    sizes = np.abs(u)
    return HUBER / np.maximum(sizes, HUBER), (sizes <= HUBER).astype(np.float64)


def bisquare(u: Floats) -> tuple[Floats, Floats]:
    """Return Tukey's weights and slopes."""
    room = 1 - np.minimum(np.abs(u) / BISQUARE, 1.0) ** 2
    return room**2, room * (5 * room - 4)


class Settled(NamedTuple):
    """A solution."""

    coef: Floats
    scale: float  # zero if most rows are fitted exactly
    supported: Bools  # the columns that the rows with any weight determine


@dataclass(frozen=True, eq=False)
class Problem:
    """Rows in working columns, with `centre` taken from the response.

    Weights are precisions: each row, and so its residual, is multiplied by the root of its weight.
    """

    reduce: Reduce
    psi: Psi
    centre: float
    mean_products: Floats  # the columns' weighted cross-products over `nobs`
    nobs: float
    mean_weight: float

    def residuals(self, coef: Floats) -> Callable[[Block], Floats]:
        """Return what computes a block's residuals, fit to be sent to a cluster."""
        return partial(_residuals, self.centre, coef)

    def length(self, step: Floats) -> float:
        """Return the root mean square by which a step moves the fitted values."""
        return float(np.sqrt(abs(step @ self.mean_products @ step)))

    def rounding(self, coef: Floats) -> float:
        """Return the size of the rounding in a fitted value, `centre` aside."""
        return _ROUNDING * float(np.abs(coef) @ np.sqrt(self.mean_products.diagonal()))

    def negligible(self, coef: Floats) -> float:
        """Return the scale below which residuals are only rounding."""
        return 4 * self.rounding(coef) + _ROUNDING * abs(self.centre) * sqrt(self.mean_weight) / 8


def settle_quickly(
    problem: Problem, sample: Problem | None, coef: Floats, unscaled: Floats, tolerance: float
) -> Settled | None:
    """Solve a convex problem without following the path, first on any sample; None on failure.

    `coef` is least squares, and `unscaled` the inverse of its cross-products.
    """
    inverse, scale = unscaled * problem.nobs, _scale(sample or problem, coef)[0]
    if scale <= problem.negligible(coef):
        return None
    if sample:
        coef, scale = _anderson(sample, coef, scale, inverse, 0.0, 1e-3) or (coef, scale)
    found = _anderson(problem, coef, scale, inverse, 0.03, tolerance)
    return Settled(*found, np.ones(len(coef), bool)) if found else None


def settle(problem: Problem, coef: Floats, next_try: float, tolerance: float) -> Settled:
    """Follow the path from least squares until a step is shorter than `tolerance` scales.

    The quick iteration is first tried once a step is shorter than `next_try` scales.
    """
    supported, shrinkage = np.ones(len(coef), bool), np.nan
    scale = first_scale = _scale(problem, coef, precision=_ROUGH_SHARE)[0]
    for n_steps in range(limits.ROBUST_STEPS):
        if scale <= problem.negligible(coef):
            return Settled(coef, 0.0, supported)
        # Coefficients on their way to zero take their rounding with them, so zero is tried apart.
        if scale < _ROUNDING * first_scale and not _scale(problem, 0 * coef)[0]:
            return Settled(np.zeros(len(coef)), 0.0, supported)
        gram, pull, total_weight = problem.reduce(
            partial(_reweighted, problem.psi, problem.residuals(coef), scale)
        )
        factored = orthogonalize(gram.matrix())
        step, supported = factored.solve(pull), factored.independent
        coef, moved, before = coef + step, problem.length(step), scale
        precision = _precision(before, 2 * moved) if n_steps < _MOST_ROUGH_STEPS else 0.0
        scale, _ = _scale(problem, coef, before, 2 * moved, precision)
        if moved <= tolerance * scale + problem.rounding(coef):
            return Settled(coef, scale if scale > problem.negligible(coef) else 0.0, supported)
        if moved < next_try * scale:
            found = _anderson(
                problem, coef, scale, factored.inverse() * total_weight, moved / scale, tolerance
            )
            # A solution behind the path is one that it is leaving.
            if found and (found[0] - coef) @ problem.mean_products @ step > 0:
                return Settled(*found, supported)
            next_try = moved / scale / 10
        ratio, earlier, shrinkage = scale / before, shrinkage, scale / before
        if abs(ratio - earlier) < 1e-6 * (1 - ratio):
            # The scale falls by a constant factor on its way to an exact fit. Skip most of the way.
            ahead, shrinkage = coef + 0.99 * ratio / (1 - ratio) * step, np.nan
            if (smaller := _scale(problem, ahead)[0]) < scale / 10:
                coef, scale = ahead, smaller
    raise ConvergenceError(
        f"The robust fit did not settle in {limits.ROBUST_STEPS:,} steps, as happens when nearly "
        "half the rows follow another pattern, or rows are few. Try the other psi, or fewer terms."
    )


def _anderson(
    problem: Problem, coef: Floats, scale: float, inverse: Floats, stride: float, tolerance: float
) -> tuple[Floats, float] | None:
    """Take Newton steps with a fixed Hessian and Anderson's mixing; None if they do not settle.

    `inverse` inverts the mean cross-products, and `stride` is the last step's length in scales.
    """
    steps: list[Floats] = []
    ends: list[Floats] = []
    reach, shortest = stride * scale, np.inf
    for _ in range(_MOST_QUICK_STEPS):
        pulls, precision = partial(_pulls, problem.psi, scale), _precision(scale, reach)
        found, (pull, slope) = _scale(problem, coef, scale, reach, precision, pulls)
        if found <= problem.negligible(coef) or slope <= 0:
            return None
        if not steps:
            inverse = inverse / slope
        # The pass had to guess the scale, so its gradient is corrected to first order.
        step = inverse @ (scale * pull[0] + (found - scale) * pull[1])
        moved, enough = problem.length(step), tolerance * found + problem.rounding(coef)
        if moved <= enough and (found - scale) ** 2 <= enough * found and not precision:
            return coef + step, found
        if moved > 10 * shortest:
            return None
        steps = [*steps[-tuning.ROBUST_REMEMBERED_STEPS :], step]
        ends = [*ends[-tuning.ROBUST_REMEMBERED_STEPS :], np.append(coef + step, found)]
        mixed = _mix(np.array(steps), np.array(ends), problem.mean_products)
        reach = 2 * problem.length(mixed[:-1] - coef) + abs(mixed[-1] - found) + 1e-5 * found
        coef, scale, shortest = mixed[:-1], max(float(mixed[-1]), found / 10), min(shortest, moved)
    return None


def _mix(steps: Floats, ends: Floats, metric: Floats) -> Floats:
    """Combine the ends of recent steps in the shares that make the combined step shortest."""
    if len(steps) == 1:
        return np.asarray(ends[0])
    changes = np.diff(steps, axis=0)[::-1]
    weighted = changes @ metric
    shares = orthogonalize(weighted @ changes.T).solve(weighted @ steps[-1])
    return np.asarray(ends[-1] - shares @ np.diff(ends, axis=0)[::-1])


def _precision(scale: float, reach: float) -> float:
    """Return the relative error to allow in a scale that may have moved by `reach`."""
    return _ROUGH_SHARE * min(reach / scale, 1.0) if reach > _LEAST_ROUGH_REACH * scale else 0.0


def _scale(
    problem: Problem,
    coef: Floats,
    guess: float = 0.0,
    reach: float = np.inf,
    precision: float = 0.0,
    also: Callable[[Block, Floats], Any] | None = None,
) -> tuple[float, Any]:
    """Return the scale, to a relative `precision`, and the sum of `also` from the first pass.

    One pass is enough if the scale is within `reach` of `guess`, and few rows are.
    """
    residuals, extra = problem.residuals(coef), None
    near = (guess - reach) * _NORMAL_MEDIAN, (guess + reach) * _NORMAL_MEDIAN
    learner = median(
        lambda sizes, counts: (sizes, counts), near, tuning.ROBUST_BRACKET_CELLS, precision
    )
    answer = None
    while True:
        try:
            question = learner.send(answer)
        except StopIteration as finished:
            return finished.value / _NORMAL_MEDIAN, extra
        answer, summed = problem.reduce(partial(_ask, residuals, question, also))
        extra, also = summed if also else extra, None


def _residuals(centre: float, coef: Floats, block: Block) -> Floats:
    return times_root_weight(block, target(block) - centre - block.dot(coef))


def times_root_weight(block: Block, values: Floats) -> Floats:
    """Multiply each row's values by the root of its weight."""
    return values if block.weights is None else values * np.sqrt(block.weights)


def _ask(
    residuals: Callable[[Block], Floats],
    question: Callable[..., Any],
    also: Callable[[Block, Floats], Any] | None,
    block: Block,
) -> tuple[Any, Any]:
    values = residuals(block)
    return question(np.abs(values), block.counts), also(block, values) if also else None


def _pulls(psi: Psi, scale: float, block: Block, residuals: Floats) -> tuple[Floats, float]:
    """Sum X' psi, the derivative of scale * X' psi in the scale, and the slopes."""
    u = residuals / scale
    weights, slopes = psi(u)
    vectors = np.array([weights, weights - slopes])
    vectors *= times(times_root_weight(block, u), block.counts)
    return block.tdot(vectors), total(slopes, block.counts)


def _reweighted(
    psi: Psi, residuals: Callable[[Block], Floats], scale: float, block: Block
) -> tuple[Gram, Floats, float]:
    values = residuals(block)
    weights = times(psi(values / scale)[0], block.counts)
    pull = block.tdot(weights * times_root_weight(block, values))
    return block.gram(times(weights, block.weights)), pull, float(weights.sum())
