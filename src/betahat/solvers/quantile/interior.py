"""A start for the simplex method, from Mehrotra's interior point method on the dual problem.

The simplex method takes a few pivots for each column. This takes about a dozen weighted least
squares fits however many there are, and in those a large factor costs little. It decides nothing:
from a poor start, the simplex method only takes longer.
"""

import numpy as np
from scipy.linalg import lapack

from betahat.base import tuning
from betahat.base.arrays import Floats, Ints
from betahat.design import Block
from betahat.design.block import Coded
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse, Levels

_GAP = 1e-9  # of the loss at the start, at which the rows that the solution is on stand out
_TO_BOUNDARY = 0.99995
_SIDES = np.array([[1.0], [-1.0]])


def near_solution(
    x: Block, residuals: Floats, weights: Floats, tau: float, pull: Floats
) -> tuple[Floats, Floats]:
    """Return a step to near the least loss, and how firmly each row holds the plane there.

    `pull` is what rows other than these add to minus the gradient.
    """
    # Each row's weight is split between the two sides of the plane, as its residual is.
    shares, step = np.outer([1 - tau, tau], weights), np.zeros(x.width)
    margin = np.abs(residuals).mean() / 10
    parts = np.maximum([-residuals, residuals], 0.0) + margin
    wanted, firmness = x.tdot(shares[0]) - pull, np.ones(len(x))
    first = gap = float(np.vdot(shares, parts))
    for _ in range(tuning.QUANTILE_GUIDE_STEPS):
        if not _GAP * first < gap < first / _GAP:  # it grows if the loss has no minimum
            break
        ratios = parts / shares
        firmness = 1 / (ratios[0] + ratios[1])
        inverse = _inverse(x, firmness)
        short = wanted - x.tdot(shares[0])
        # Newton's step to the solution itself shows how far to aim, and its own curvature.
        aims = -parts
        for is_trial in (True, False):
            left = aims[0] - aims[1]
            move = inverse @ (x.tdot(firmness * left) - short)
            shifts = firmness * (left - x.dot(move)) * _SIDES
            changes = aims - ratios * shifts
            reach, stride = _longest(shares, shifts), _longest(parts, changes)
            after = shares + reach * shifts, parts + stride * changes
            if is_trial:
                mean = (np.vdot(*after) / gap) ** 3 * gap / parts.size
                aims += (mean - shifts * changes) / shares
        (shares, parts), gap = after, float(np.vdot(*after))
        step += stride * move
    return step, firmness


def _inverse(x: Block, weights: Floats) -> Inverse:
    """Invert the weighted cross-products, taking the largest factor first."""
    gram, factors = x.gram(weights).matrix(), [p.places for p in x.coded if isinstance(p, Coded)]
    places = np.sort(max(factors, key=len, default=np.arange(0)))
    places = places[places < x.width]
    places = places[gram.diagonal()[places] > 0]
    others, variances = np.delete(np.arange(x.width), places), 1 / gram.diagonal()[places]
    across = gram[np.ix_(places, others)]
    slopes = across * variances[:, None]
    core = orthogonalize(gram[np.ix_(others, others)] - across.T @ slopes).inverse()
    return Inverse(core, Levels(places, variances, slopes))


def _longest(values: Floats, changes: Floats) -> float:
    """Return the share of some changes, up to all, that keeps the values positive."""
    return float(_TO_BOUNDARY / max(-(changes / values).min(), _TO_BOUNDARY))


def firmest_rows(x: Block, lengths: Floats, firmness: Floats, axes: Floats) -> Ints:
    """Choose a row for each column, the firmest that are independent, by Gaussian elimination.

    Where the candidates lack a direction, the axis of column j stands in, as -1 - j. `lengths`
    and `axes` are those of the rows and the axes, once whitened.
    """
    leverages = firmness * x.quadratic(_inverse(x, firmness).matrix())
    rows = np.argsort(-leverages)[: 2 * x.width]
    sizes = np.empty(len(rows))
    sizes[firmness[rows].argsort()] = np.geomspace(1e-5, 1.0, len(rows))
    candidates = np.zeros((len(rows) + x.width, x.width), order="F")
    candidates[: len(rows)] = x.toarray(rows) * (sizes / lengths[rows])[:, None]
    np.fill_diagonal(candidates[len(rows) :], 1e-9 / axes)
    order = np.append(rows, -1 - np.arange(x.width))
    for place, other in enumerate(lapack.dgetrf(candidates, overwrite_a=True)[1]):
        order[place], order[other] = order[other], order[place]
    return order[: x.width]
