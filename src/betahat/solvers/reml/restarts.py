"""Searches from other starts, since a criterion can have several minima.

However many rows and levels there are, one minimum can have small variances and another large ones:
a slope may differ within and between levels, or large levels may differ less than small ones do.
With few rows or levels there can also be minima at a correlation of one, and with any smooth bent.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import linalg

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, DataError
from betahat.base.progress import track
from betahat.solvers.reml.parameters import Parameters, triangle
from betahat.solvers.reml.products import Products
from betahat.solvers.reml.search import Evaluation, Objective, Optimum, minimize


def are_few(is_small: bool, products: Products) -> bool:
    """Whether there are so few rows or levels that more starts are worth a search."""
    return is_small or products.structure.size <= limits.RESTARTED_EFFECTS


def lowest(
    objective: Objective,
    parameters: Parameters,
    products: Products,
    origin: Floats,
    best: Optimum,
    tolerance: float | None,
    thorough: bool,
) -> tuple[Optimum, bool]:
    """Search again from other starts, and say whether every search came back to `best`.

    That was reached from `origin`, so unless they are `thorough`, a search near there is back too.
    """
    gain, first, n_elsewhere = tolerances.REML_ROUGH, best, 0
    ends = [first.point] if thorough else [first.point, origin]

    def is_back(point: Floats) -> bool:
        return any(is_near(parameters, products, point, end, tolerances.SAME_BASIN) for end in ends)

    def until_back(point: Floats) -> Evaluation:
        return first.evaluation if is_back(point) else objective(point)

    starts = list(_starts(parameters, first.evaluation, thorough))
    for start in track(starts, len(starts), "Searching from other starts"):
        n_elsewhere += 1
        # It may run off towards an exact fit, or to where the equations have no solution.
        with suppress(ConvergenceError, DataError, np.linalg.LinAlgError):
            other = minimize(until_back, parameters, start, gain)
            n_elsewhere -= is_back(other.point)
            if other.evaluation.value < best.evaluation.value - gain:
                best = minimize(objective, parameters, other.point, tolerance)
    return best, not n_elsewhere


def is_near(
    parameters: Parameters, products: Products, point: Floats, end: Floats, ratio: float
) -> bool:
    """Whether no level's fit has a variance over `ratio` times apart, and the penalties agree."""
    logs = parameters.penalties
    if not np.allclose(point[logs], end[logs], rtol=tolerances.SAME_PENALTY, atol=0):
        return False
    roots = zip(parameters.factor_roots(point), parameters.factor_roots(end), strict=True)
    for (root, other), sizes in zip(roots, products.sizes, strict=True):
        noise = np.eye(len(root)) / sizes.max()  # in the level that is known best
        ratios = linalg.eigvalsh(root @ root.T + noise, other @ other.T + noise)
        if ratios[0] * ratio < 1 or ratios[-1] > ratio:
            return False
    return True


def _starts(parameters: Parameters, found: Evaluation, thorough: bool) -> Iterator[Floats]:
    """Yield starts: variances large, small or correlated, and each smooth bent alone."""
    far, n_smooths = tolerances.LOG_PENALTY_STEP, len(parameters.roots)
    yield parameters.scaled_start(far)
    if thorough or n_smooths or _are_large_levels_alike(found):
        yield parameters.scaled_start(-far)
    if not thorough:
        return
    if n_levels := [term.n_levels for term in parameters.terms if term.width > 1]:
        # A search along the boundary itself finds more minima, but has no quick Fisher scoring.
        is_doubtful = min(n_levels) <= limits.BOUNDARY_START_LEVELS
        yield from _correlated(parameters, 0.0 if is_doubtful else 0.1)
    roots, stiff = parameters.start[: parameters.penalties.start], parameters.stiff
    for is_bent in np.eye(n_smooths, dtype=bool) if n_smooths > 1 else ():
        yield np.append(roots, np.where(is_bent, parameters.balanced - far, stiff))
        yield np.append(roots, stiff - 2 * far * is_bent)
    if n_smooths:
        yield np.append(roots, stiff - 2 * far)


def _are_large_levels_alike(found: Evaluation) -> bool:
    """Whether they differ less than the variances imply, so that smaller ones may be better."""
    assert found.derivatives is not None
    return any(
        np.linalg.eigvalsh(seen - tolerances.ALIKE_LEVELS * expected)[0] < 0
        for seen, expected in found.derivatives.spreads
    )


def _correlated(parameters: Parameters, slack: float) -> Iterator[Floats]:
    """Yield small variances with correlations of 1 and of -1, but for a `slack` in each slope."""
    for sign in (1, -1):
        start = parameters.scaled_start(-tolerances.LOG_PENALTY_STEP)
        for term, place in zip(parameters.terms, parameters.places, strict=True):
            rows, columns = triangle(term.width)
            root = np.where(columns, slack * (rows == columns), np.where(rows, sign, 1))
            start[place] = start[place][0] * root
        yield start
