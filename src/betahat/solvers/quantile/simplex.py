"""The simplex method for the pinball loss, with the long steps of Barrodale and Roberts.

A vertex is a plane through as many rows as it has coefficients. A step releases one of them, and
moves past other rows for as long as the loss falls. The row at which it stops takes the place.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dger

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.engine.threads import single_threaded_blas


class Vertex(NamedTuple):
    """A plane of least loss."""

    step: Floats  # from the plane whose residuals were given
    through: Ints  # the rows that it passes through
    loose: Bools  # those of them that can be released at no cost
    sides: Floats  # 1 for each row that counts as above it, and -1 below


class UnitRows(NamedTuple):
    """Rows of unit length, whose columns are uncorrelated."""

    weights: Floats
    take: Callable[[Ints], Floats]  # gives `x[rows]`
    along: Callable[[Floats], Floats]  # gives `x @ v`
    total: Callable[[Floats, Ints | slice], Floats]  # gives `v @ x[rows]`
    axes: Floats  # (columns, columns), rows that stand in for those of a vertex until released


@single_threaded_blas()  # or NumPy's threads and SciPy's would fight at every pivot
def best_vertex(
    rows: UnitRows,
    residuals: Floats,
    tau: float,
    *,
    pull: Floats | None = None,
    start: Ints | None = None,
) -> Vertex | None:
    """Minimise the loss; None if it has no minimum, as may happen to a sample with a `pull`.

    `pull` is minus the gradient at these residuals, if it is that of more rows than these.
    `start` may be the rows of a vertex, which saves a pivot for each. There, -1 - j is axis j.
    """
    (weights, take, along, total, axes), width = rows, len(rows.axes)
    sides = np.where(residuals < 0, -1.0, 1.0)
    slopes = weights * (tau - (sides < 0))
    through, corner, edges = np.full(width, -1), np.eye(width), np.eye(width)
    step, residuals = np.zeros(width), residuals.copy()
    if start is not None:
        through, is_row = start.copy(), start >= 0
        corner[is_row], corner[~is_row] = take(start[is_row]), axes[-1 - start[~is_row]]
        edges[:] = np.linalg.inv(corner)
        step = edges @ np.where(is_row, residuals[start * is_row], 0.0)
        residuals -= along(step)
        sides = np.where(residuals < 0, -1.0, 1.0)
        sides[start[is_row]] = residuals[start[is_row]] = 0.0
    now = weights * np.abs(sides) * (tau - (sides < 0))
    pull = total(now, slice(None)) if pull is None else pull + total(now - slopes, slice(None))
    rounding = tolerances.QUANTILE_SUM_ROUNDING * weights.sum()
    for count in range(1, limits.QUANTILE_PIVOTS_A_COLUMN * (width + 1)):
        own = np.where(through < 0, 0.0, weights[through])
        lengths = np.sqrt(np.einsum("ij,ij->j", edges, edges))
        duals = -pull @ edges
        rising, falling = own * tau - duals, duals - own * (tau - 1)
        slopes = np.minimum(rising, falling) / lengths
        flat = rounding * min(tau, 1 - tau) + tolerances.QUANTILE_FLAT * own / lengths
        wanted = (through < 0) if through.min(initial=0) < 0 else slopes < -flat
        if not wanted.any():
            sides[through] = np.where(rising < falling, 1.0, -1.0)
            return Vertex(step, through, slopes <= flat, sides)
        j = int(np.where(wanted, slopes, np.inf).argmin())
        side = 1.0 if rising[j] < falling[j] else -1.0
        direction = edges[:, j] * (-side / lengths[j])
        moves = along(direction)
        passed = _rows_passed(residuals, moves, sides, weights, -slopes[j] - flat[j])
        if passed is None:
            return None
        row = passed[-1]
        distance = max(residuals[row] / moves[row], 0.0)
        step += distance * direction
        residuals -= distance * moves
        pull -= total(weights[passed] * sides[passed], passed)
        sides[passed] *= -1
        (entering,) = take(passed[-1:])
        pull -= entering * (weights[row] * (tau - (sides[row] < 0)))
        if through[j] >= 0:
            pull += corner[j] * (own[j] * (tau - (side < 0)))
            sides[through[j]] = side
        through[j], corner[j], sides[row], residuals[row] = row, entering, 0.0, 0.0
        shares = corner[j] @ edges
        edge = edges[:, j] / shares[j]
        dger(-1.0, shares, edge, a=edges.T, overwrite_a=True)  # edges -= outer(edge, shares)
        edges[:, j] = edge
        if count % (width + 1) == 0 or abs(shares[j]) < 1e-3 * lengths[j]:  # rounding builds up
            edges[:] = np.linalg.inv(corner)
    return None


def _rows_passed(
    residuals: Floats, moves: Floats, sides: Floats, weights: Floats, descent: float
) -> Ints | None:
    """List the rows that a moving plane meets, up to the one that uses up its rate of `descent`."""
    ahead = np.flatnonzero(moves * sides > tolerances.QUANTILE_PARALLEL)
    times, most = residuals[ahead] / moves[ahead], tuning.QUANTILE_SORTED_ROWS
    while True:
        first = np.argpartition(times, most)[:most] if most < len(ahead) else np.arange(len(ahead))
        met = ahead[first[times[first].argsort()]]
        last = np.cumsum(weights[met] * np.abs(moves[met])).searchsorted(descent)
        if last < len(met):
            return met[: last + 1]
        if most >= len(ahead):
            return None
        most *= 16
