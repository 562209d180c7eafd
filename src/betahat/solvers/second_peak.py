"""Look for a higher peak of a likelihood that is not concave, such as gamma's under the identity.

From the null model, a few rows that lie far out can hold a slope near zero. R starts from means
equal to the responses, where the smallest weigh most, and so can reach another peak.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Objective
from betahat.linalg.cholesky import orthogonalize
from betahat.solvers.absorb.absorbed_glm import maximize_absorbed
from betahat.solvers.maximum_likelihood import Maximum, best_of, resume

_SAME_LOSS = 1e-6


def may_have_two_peaks(likelihood: FamilyLikelihood) -> bool:
    """Whether the link can reach a mean of zero, which no measured response has."""
    family = likelihood.family
    return bool(family.boundary) and family.estimates_dispersion and not likelihood.meets_boundary


def higher_peak(
    rows: Rows, likelihood: FamilyLikelihood, found: Maximum, constant: Floats
) -> Maximum:
    """Climb again from one step of weighted least squares, and return the better maximum."""
    restart: Callable[[], Maximum] = partial(_from_responses, rows, likelihood, found)
    if rows.design.absorbed:
        restart = partial(maximize_absorbed, rows, likelihood, constant, shrinkage=0.0)
    return best_of(found, [restart], attrgetter("loss"), _SAME_LOSS * found.loss)


def _from_responses(rows: Rows, likelihood: FamilyLikelihood, found: Maximum) -> Maximum:
    """Return the maximum from that step, or the one `found` if the step's means are impossible."""
    working, family = found.working(rows), likelihood.family

    def products(block: Block) -> tuple[Gram, Floats]:
        y = likelihood.response(block)
        eta = family.link.apply(y)
        weights = family.terms(y, eta.copy()).information
        if (mass := times(likelihood.weights(block), block.counts)) is not None:
            weights = weights * mass
        target = eta if block.offset is None else eta - block.offset
        return block.gram(weights), block.tdot(target * weights)

    with np.errstate(all="ignore"):
        gram, pulls = working.reduce(products)
        start = orthogonalize(np.nan_to_num(gram.matrix())).solve(pulls)
    if not np.isfinite(Objective(working.reduce, likelihood)(start, False).loss):
        return found
    return resume(rows, likelihood, replace(found, parameters=start, curvature=None, history=()))
