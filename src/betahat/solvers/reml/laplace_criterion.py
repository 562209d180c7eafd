"""Laplace's approximation to −2 log likelihood, and its gradient.

It is the penalised deviance at the mode plus the log determinant of the Hessian there. The weights
in that Hessian move with the mode, which adds to the gradient a term in each row's leverage times
the slope of its weight.

A point of the search is the variance parameters; then, unless they are integrated out, the fixed
effects; then the log of any dispersion or of the negative binomial's θ.
"""

from collections.abc import Iterator
from contextlib import suppress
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
from betahat.solvers.reml.search import IMPOSSIBLE, Evaluation
from betahat.solvers.reml.structure import Structure
from betahat.solvers.reml.system import System


class AtMode(NamedTuple):
    """The state of an evaluation."""

    near: WorkingModel
    system: System  # of the working model
    pulled: Effects  # how the log determinant moves with each score
    tilt: Floats  # and with each fixed effect

    def nearby(self, dispersion: float, point: Floats) -> Evaluation:
        """Evaluate other penalties of smooths alone, less a constant, with no pass.

        This is the working model's criterion, tilted to have the slopes of Laplace's at the mode.
        """
        found = self.near.criterion(self.system.parameters, dispersion, point)
        if found is IMPOSSIBLE:
            return found
        system, fixed = found.state
        pulled = system.solve(np.empty(0), self.tilt)[1]
        return found._replace(
            value=found.value + self.tilt @ fixed,
            gradient=found.gradient - system.parameters.penalty_products(point, pulled, fixed),
            is_hessian=False,
        )


@dataclass(eq=False)
class Criterion:
    """The function that the search minimises. Each evaluation starts from the last one's mode."""

    problem: Problem
    restricted: bool  # whether the fixed effects are integrated out too
    null: Effects  # of a constant mean
    near: WorkingModel
    axes: Floats  # (fixed effects, their coordinates in the search)
    saturated: float = 0.0  # the log likelihood at means equal to the responses, if it is constant

    def __call__(self, point: Floats) -> Evaluation:
        """Evaluate a point. The state is an `AtMode`."""
        problem = self.problem_at(point)
        # The weights of a likelihood that is not concave can leave a system indefinite.
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            for start in self._starts(problem, point):
                if mode := find_mode(problem, point, start, joint=self.restricted):
                    return self._at_mode(problem, point, mode)
        return IMPOSSIBLE

    def _starts(self, problem: Problem, point: Floats) -> Iterator[Effects]:
        """Yield the mode that the last one predicts; and should that fail, one found afresh."""
        fixed = None if self.restricted else self.axes @ point[self.fixed_coordinates]
        with suppress(np.linalg.LinAlgError):
            yield self.near.solved(System.of(self.near.products, problem.parameters, point), fixed)
        null = self.null if fixed is None else self.null._replace(fixed=fixed)
        if rough := find_mode(problem, point, null, joint=self.restricted, rough=True):
            yield rough.effects

    @property
    def largest_log_theta(self) -> float:
        """Past this the criterion is taken as flat, since rounding would hide its slope."""
        mean = max(self.problem.likelihood.typical_mean, 1.0)
        return float(np.log(mean / tolerances.LEAST_OVERDISPERSION))

    @property
    def fixed_coordinates(self) -> slice:
        """The place of the fixed effects in a point."""
        return slice(size := self.problem.parameters.size, size + self.axes.shape[1])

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
        structure, parameters, likelihood = (
            problem.structure,
            problem.parameters,
            problem.likelihood,
        )
        restricted, at, dispersion = self.restricted, mode.effects, self.dispersion_at(point)
        sums: _Sums = problem.reduce(
            partial(_sums, structure, likelihood, mode, restricted, dispersion)
        )
        working, tilt, score, *random_in_theta = map(structure.flat, sums.random)
        fixed_working, fixed_tilt, fixed_score, *fixed_in_theta = sums.fixed
        near = WorkingModel(
            at, sums.deviance, sums.products.total(structure), working, fixed_working
        )
        system = System.of(near.products, parameters, point)

        roughness = parameters.penalty_products(point, at.fixed, at.fixed).sum()
        penalized = (sums.deviance + at.dual @ at.random + roughness) / dispersion
        n_flat = parameters.unpenalized * restricted  # the coefficients with a flat prior
        value = penalized + system.log_determinant(restricted)
        value -= 2 * (self.saturated + sums.saturated[1]) + n_flat * np.log(2 * np.pi * dispersion)

        size, gradient, curvature = parameters.size, np.zeros(len(point)), np.eye(len(point))
        # Whatever moves the scores moves the log determinant by this much for each unit.
        pulled = Effects(*system.solve(tilt, fixed_tilt))
        if not restricted:
            own, information = self.fixed_coordinates, system.information
            # Large weights magnify the mode's rounding in the scores. It cancels in Newton's step.
            step = Effects(*system.solve(score - at.dual, fixed_score))
            gradient[own] = information @ (pulled.fixed - 2 * step.fixed / dispersion) @ self.axes
            curvature[own, own] = 2 * self.axes.T @ information @ self.axes / dispersion
            pulled = near._replace(random=tilt, fixed=fixed_tilt).solved(system, 0 * at.fixed)
        derivatives = system.derivatives(restricted, at.dual, at.fixed, dispersion)
        derivatives = _with_moving_weights(derivatives, system, pulled, at)
        gradient[:size], curvature[:size, :size] = parameters.chain(point, derivatives)
        if likelihood.family.estimates_dispersion:
            fall = (sums.saturated[0] - sums.saturated[2]) / tolerances.NUISANCE_DIFFERENCE
            gradient[-1], curvature[-1, -1] = fall - penalized - n_flat, max(penalized, fall)
            across = parameters.fall_in_squares(point, at.dual, at.fixed) / dispersion
            curvature[-1, :size] = curvature[:size, -1] = across
        elif likelihood.family.estimates_parameter and point[-1] < self.largest_log_theta:
            moved = pulled.random @ random_in_theta[0] + pulled.fixed @ fixed_in_theta[0]
            gradient[-1], curvature[-1, -1] = sums.theta[0] + moved, sums.theta[1]
        if not np.isfinite(value + gradient.sum()):
            return IMPOSSIBLE
        self.near = near
        state = AtMode(near, replace(system), pulled, fixed_tilt)  # without the large inverses
        return Evaluation(float(value), gradient, curvature, derivatives, state)


def _with_moving_weights(
    held: Derivatives, system: System, pulled: Effects, at: Effects
) -> Derivatives:
    """Add to derivatives at fixed weights what comes of the weights' moving with the mode."""
    gradients, spans = [], system.products.structure.spans
    for gradient, span in zip(held.gradients, spans, strict=True):
        left, right = (own.dual[span].reshape(len(gradient), -1) for own in (pulled, at))
        gradients.append(gradient + (left @ right.T + right @ left.T) / 2)
    shifts = system.parameters.penalty_products(system.point, pulled.fixed, at.fixed)
    return held._replace(
        gradients=tuple(gradients), penalty_gradient=held.penalty_gradient - shifts
    )


class _Sums(NamedTuple):
    """What one pass at the mode gathers."""

    deviance: float
    products: ProductSums
    # Products with the working response; with leverage times the weight's slope; with the score;
    # and with any slope of the score in θ.
    random: tuple[Any, ...]
    fixed: Floats
    saturated: Floats  # just below, at and above the dispersion; zeros if it is constant
    theta: Floats  # the criterion's slope in log θ with the effects held, and about its curvature


@np.errstate(all="ignore")
def _sums(
    structure: Structure,
    likelihood: FamilyLikelihood,
    mode: Mode,
    restricted: bool,
    dispersion: float,
    block: Block,
) -> _Sums:
    family, outcomes, z = likelihood.family, likelihood.outcomes(block), structure.columns(block)
    eta = mode.effects.predictor(structure, z, block)
    loss, score, weights = terms = weighted_terms(family, outcomes, eta, observed=True)
    leverages = mode.system.leverages(z, block, restricted)
    working = working_response(outcomes, eta, terms)
    vectors = [working, leverages * information_slope(family, outcomes, eta, terms), score]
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
        ProductSums.of(structure, z, block, weights),
        tuple(structure.tdot(z, own) for own in (*vectors, *of_theta)),
        block.tdot(np.array([*vectors, *of_theta])),
        peaks,
        theta,
    )
