"""Laplace's approximation to −2 log likelihood, and its gradient.

It is the penalised deviance at the mode plus the log determinant of the Hessian there. The weights
in that Hessian move with the mode, which adds to the gradient a term in each row's leverage times
the slope of its weight.

A point of the search is the variance parameters; then, unless they are integrated out, the fixed
effects; then the log of any dispersion or of the negative binomial's θ.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers.reml.laplace_mode import Effects, Mode, Problem, WorkingModel, find_mode
from betahat.solvers.reml.laplace_terms import (
    ThetaSlopes,
    information_slope,
    saturated,
    weighted_terms,
    working_response,
)
from betahat.solvers.reml.parameters import Derivatives
from betahat.solvers.reml.products import ProductSums
from betahat.solvers.reml.search import IMPOSSIBLE, Evaluation, scaled_axes
from betahat.solvers.reml.structure import Structure
from betahat.solvers.reml.system import System


@dataclass(eq=False)
class Criterion:
    """The function that the search minimises. Each evaluation starts from the last one's mode."""

    problem: Problem
    restricted: bool  # whether the fixed effects are integrated out too
    near: WorkingModel
    axes: Floats  # (fixed effects, their coordinates in the search)
    saturated: float = 0.0  # the log likelihood at means equal to the responses, if it is constant

    def __call__(self, point: Floats) -> Evaluation:
        problem, size = self.problem_at(point), self.problem.parameters.size
        fixed = None if self.restricted else self.axes @ point[size : size + len(self.axes.T)]
        with np.errstate(all="ignore"):
            try:
                system = System.of(self.near.products, problem.parameters, point)
                start, joint = self.near.solved(system, fixed), self.restricted
                if mode := find_mode(problem, point, start, joint=joint):
                    return self._at_mode(problem, point, mode)
            except np.linalg.LinAlgError:
                pass  # the weights of a likelihood that is not concave can be negative
        return IMPOSSIBLE

    @property
    def largest_log_theta(self) -> float:
        """Past this the criterion is taken as flat, since rounding would hide its slope."""
        mean = max(self.problem.likelihood.typical_mean, 1.0)
        return float(np.log(mean / tolerances.LEAST_OVERDISPERSION))

    def fixed_covariance(self, hessian: Floats) -> Floats:
        """Return the covariance of the fixed effects, allowing for all the other estimates."""
        values, axes = scaled_axes(hessian)
        size, is_curved = self.problem.parameters.size, values > tolerances.REML_FLAT
        own = self.axes @ axes[size : size + len(self.axes.T), is_curved]
        return np.asarray(2 * own / values[is_curved] @ own.T)

    def problem_at(self, point: Floats) -> Problem:
        """Give the family the θ of a point, if it has one."""
        likelihood = self.problem.likelihood
        if not likelihood.family.estimates_parameter:
            return self.problem
        family = replace(
            likelihood.family, parameter=float(np.exp(min(point[-1], self.largest_log_theta)))
        )
        return replace(self.problem, likelihood=replace(likelihood, family=family))

    def dispersion_at(self, point: Floats) -> float:
        """Return the dispersion of a point."""
        return (
            float(np.exp(point[-1])) if self.problem.likelihood.family.estimates_dispersion else 1.0
        )

    def _at_mode(self, problem: Problem, point: Floats, mode: Mode) -> Evaluation:
        structure, parameters, family = (
            problem.structure,
            problem.parameters,
            problem.likelihood.family,
        )
        restricted, at, dispersion = self.restricted, mode.effects, self.dispersion_at(point)
        sums: _Sums = problem.reduce(
            partial(_sums, structure, problem.likelihood, at, mode.system, restricted, dispersion)
        )
        products = mode.products if sums.products is None else sums.products.total(structure)
        system = mode.system if restricted else System.of(products, parameters, point)
        (working, tilt, *of_theta), fixed_sums = map(structure.flat, sums.random), sums.fixed
        near = WorkingModel(at, sums.deviance, products, working, fixed_sums[0])

        # How the log determinant pulls on the effects, and so on all that moves them.
        pulled = Effects(*system.solve_with_dual(tilt, fixed_sums[1]))
        value = system.log_determinant(restricted)
        if restricted:
            value += tilt @ mode.step.random + fixed_sums[1] @ mode.step.fixed
        else:
            fixed_gradient = system.information @ pulled.fixed - 2 * fixed_sums[2] / dispersion
            pulled = near._replace(random=tilt, fixed=fixed_sums[1]).solved(system, 0 * at.fixed)
        penalized = (
            sums.deviance + at.dual @ at.random + at.fixed @ parameters.penalty(point) @ at.fixed
        ) / dispersion
        value += penalized - 2 * (self.saturated + sums.saturated[1])
        n_flat = parameters.unpenalized * restricted
        value -= n_flat * np.log(2 * np.pi * dispersion)

        size, gradient, curvature = parameters.size, np.zeros(len(point)), np.eye(len(point))
        derivatives = system.derivatives(restricted, at.dual, at.fixed, dispersion)
        derivatives = _with_moving_weights(derivatives, system, pulled, at)
        gradient[:size], curvature[:size, :size] = parameters.chain(point, derivatives)
        if not restricted:
            own = slice(size, size + len(self.axes.T))
            gradient[own] = fixed_gradient @ self.axes
            curvature[own, own] = 2 * self.axes.T @ system.information @ self.axes / dispersion
        if family.estimates_dispersion:
            rise = (sums.saturated[2] - sums.saturated[0]) / tolerances.NUISANCE_DIFFERENCE
            gradient[-1] = -rise - penalized - n_flat
            curvature[-1, -1] = max(penalized, -rise)
            across = parameters.bilinear(point, at.dual, at.dual, at.fixed, at.fixed) / dispersion
            curvature[-1, :size] = curvature[:size, -1] = across
        elif family.estimates_parameter and point[-1] < self.largest_log_theta:
            moved = pulled.random @ of_theta[0] + pulled.fixed @ fixed_sums[3]
            gradient[-1], curvature[-1, -1] = sums.theta[0] + moved, sums.theta[1]
        if not np.isfinite(value + gradient.sum()):
            raise np.linalg.LinAlgError
        self.near = near
        return Evaluation(float(value), gradient, curvature, derivatives, near)


def _with_moving_weights(
    held: Derivatives, system: System, pulled: Effects, at: Effects
) -> Derivatives:
    """Add to derivatives at fixed weights what comes of the weights' moving with the mode."""
    gradients, spans = [], system.products.structure.spans
    for gradient, span in zip(held.gradients, spans, strict=True):
        left, right = (own.dual[span].reshape(len(gradient), -1) for own in (pulled, at))
        gradients.append(gradient + (left @ right.T + right @ left.T) / 2)
    roots = system.parameters.scaled_roots(system.point)
    shifts = np.array([(root @ pulled.fixed) @ (root @ at.fixed) for root in roots])
    return held._replace(
        gradients=tuple(gradients), penalty_gradient=held.penalty_gradient - shifts
    )


class _Sums(NamedTuple):
    """What one pass at the mode gathers."""

    deviance: float
    products: ProductSums | None  # unless the mode's own hold the fixed effects already
    # Products with the working response; with leverage times the weight's slope; for the fixed
    # effects alone, with the score; and with any slope of the score in θ.
    random: tuple[Any, ...]
    fixed: Floats
    saturated: Floats  # just below, at and above the dispersion; zeros if it is constant
    theta: Floats  # the criterion's slope in log θ with the effects held, and about its curvature


@np.errstate(all="ignore")
def _sums(
    structure: Structure,
    likelihood: FamilyLikelihood,
    at: Effects,
    system: System,
    restricted: bool,
    dispersion: float,
    block: Block,
) -> _Sums:
    family, outcomes, z = likelihood.family, likelihood.outcomes(block), structure.columns(block)
    eta = at.predictor(structure, z, block)
    loss, score, weights = terms = weighted_terms(family, outcomes, eta, observed=True)
    leverages = system.leverages(z, block, restricted)
    working = working_response(outcomes, eta, terms)
    vectors = [working, leverages * information_slope(family, outcomes, eta, terms)]
    peaks, theta, of_theta = np.zeros(3), np.zeros(2), []
    if family.estimates_dispersion:
        nearby = dispersion * np.exp(tolerances.NUISANCE_DIFFERENCE * np.array([-1, 0, 1]))
        peaks += [saturated(likelihood, own, block) for own in nearby]
    elif family.estimates_parameter:
        peaks += saturated(likelihood, 1.0, block)
        slopes = ThetaSlopes.of(family, outcomes, eta)
        theta[0] = leverages @ slopes.information - 2 * slopes.log_likelihood
        theta[1], of_theta = 2 * slopes.curvature, [slopes.score]
    return _Sums(
        2 * loss,
        None if restricted else ProductSums.of(structure, z, block, weights),
        tuple(structure.tdot(z, own) for own in (*vectors, *of_theta)),
        block.tdot(np.array([*vectors, score, *of_theta])),
        peaks,
        theta,
    )
