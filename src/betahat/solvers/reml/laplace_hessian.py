"""The Hessian of Laplace's criterion, from which the covariance of the fixed effects comes.

Differences of the gradient take two passes for each coordinate. With one grouping factor, the
block of the fixed effects has a closed form, and takes one pass in all.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.design.group_sums import GroupSums
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.linalg.cholesky import symmetric_product
from betahat.solvers.reml import search
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_mode import Effects
from betahat.solvers.reml.laplace_terms import information_derivatives
from betahat.solvers.reml.system import System


def hessian(criterion: Criterion, optimum: search.Optimum) -> Floats:
    """Return the Hessian of a criterion that has the fixed effects among its coordinates."""

    def nearby(point: Floats) -> search.Evaluation:
        # From one start, the modes on either side are missed alike, which cancels in a difference.
        return replace(criterion, near=optimum.evaluation.state.near)(point)

    if len(criterion.problem.structure.factors) > 1 or not criterion.axes.size:
        return search.hessian(nearby, optimum, _stretch(criterion, optimum))
    point, fixed = optimum.point, criterion.fixed_coordinates
    others = np.delete(np.arange(len(point)), fixed)
    here, result = optimum.evaluation, np.zeros((len(point), len(point)))

    def with_fixed_held(values: Floats) -> search.Evaluation:
        return nearby(np.insert(values, fixed.start, point[fixed]))

    rough = here._replace(curvature=here.curvature[np.ix_(others, others)])
    at = search.Optimum(point[others], rough, 0)
    result[others] = search.differences(with_fixed_held, at, lambda own: own.gradient, True)
    result[fixed, others] = result[others, fixed].T
    curved = criterion.axes.T @ _of_log_determinant(criterion, optimum) @ criterion.axes
    result[fixed, fixed] = here.curvature[fixed, fixed] + curved
    return (result + result.T) / 2


def fixed_covariance(criterion: Criterion, hessian: Floats) -> Floats:
    """Return the covariance of the fixed effects, allowing for all the other estimates."""
    own = criterion.fixed_coordinates
    return np.asarray(criterion.axes @ search.covariance(hessian)[own, own] @ criterion.axes.T)


def _stretch(criterion: Criterion, optimum: search.Optimum) -> Floats:
    """Lengthen the fixed effects' steps by the cube root of their rounding, as is best.

    It grows with the information that the random effects take from them. Levels that are so well
    known also leave the criterion all but quadratic in the fixed effects.
    """
    system, stretch = optimum.evaluation.state.system, np.ones(len(optimum.point))
    lost = np.max(system.products.gram.diagonal() / system.information.diagonal(), initial=1.0)
    stretch[criterion.fixed_coordinates] = min(np.cbrt(lost), tolerances.LONGEST_STRETCH)
    return stretch


def _of_log_determinant(criterion: Criterion, optimum: search.Optimum) -> Floats:
    """Differentiate the log determinant twice in the fixed effects, as the mode moves with them."""
    problem = criterion.problem_at(optimum.point)
    near, system, pulled, _ = optimum.evaluation.state
    variance = system.stages[0].variance
    k, _, n_levels = variance.shape
    moves = system.sensitivities().reshape(-1, k, n_levels)
    summarize = partial(_sums, problem.likelihood, system, near.effects, pulled.random, moves)
    gram, slopes = problem.reduce(summarize)
    # Each level's information changes by these shares of itself, as a fixed effect moves.
    changes = slopes.total().T.reshape(k, k, len(moves), n_levels)
    shares = np.einsum("ijl,jkpl->pikl", variance, changes)
    return np.asarray(gram - np.tensordot(shares, shares.swapaxes(1, 2), ((1, 2, 3), (1, 2, 3))))


def _sums(
    likelihood: FamilyLikelihood,
    system: System,
    at: Effects,
    pulled: Floats,
    moves: Floats,
    block: Block,
) -> tuple[Floats, GroupSums]:
    structure = system.products.structure
    z = structure.columns(block)
    codes, values = z[0].codes, z[0].times(block.ones)
    eta = at.predictor(structure, z, block)
    slope, bend = information_derivatives(likelihood.family, likelihood.outcomes(block), eta)
    along = block.to_dense() + np.einsum("pin,in->pn", moves.take(codes, axis=2), values)  # of η
    weights = bend * system.leverages(z, block, False) - slope * structure.dot(z, pulled)
    cubes = ((values[:, None] * values * slope)[:, :, None] * along).reshape(-1, len(block))
    return symmetric_product(along, weights), GroupSums.of(codes, moves.shape[-1], cubes)
