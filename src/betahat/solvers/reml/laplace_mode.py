"""The conditional mode: the effects that minimise the penalised deviance, a pass for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.rows import Reduce
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers import newton
from betahat.solvers.reml.laplace_terms import weighted_terms, working_response
from betahat.solvers.reml.parameters import Parameters, consecutive
from betahat.solvers.reml.products import Products, ProductSums
from betahat.solvers.reml.search import IMPOSSIBLE, Evaluation
from betahat.solvers.reml.structure import FactorRows, Structure
from betahat.solvers.reml.system import System


class Effects(NamedTuple):
    """Coefficients of all the columns, in the order that `System.solve` gives them."""

    random: Floats
    fixed: Floats
    dual: Floats  # the random effects times their precision, which is finite at a zero variance

    def predictor(self, structure: Structure, z: Sequence[FactorRows], block: Block) -> Floats:
        """Return each row's η, with its offset."""
        eta = block.dot(self.fixed)
        if structure.size:
            eta += structure.dot(z, self.random)
        if block.offset is not None:
            eta += block.offset
        return eta


@dataclass(frozen=True, eq=False)
class Problem:
    """A likelihood on rows in working columns, with its random effects and penalties."""

    reduce: Reduce
    likelihood: FamilyLikelihood
    structure: Structure
    parameters: Parameters
    scales: Floats  # the size of each working column
    unit: float  # a row's loss that would count as large
    # From 0 to 1, where each effect has so many rows that the weights hardly move with the mode.
    largeness: float

    @property
    def mode_step(self) -> float:
        """The length of step at which a mode has been found."""
        return max(tolerances.MODE_STEP, self.largeness * tolerances.MODE_STEP_WHEN_LARGE)


class WorkingModel(NamedTuple):
    """The weighted least squares problem that matches the likelihood near some effects."""

    effects: Effects
    deviance: float
    products: Products
    random: Floats  # the weighted products of Z with the working response
    fixed: Floats  # and of X

    @classmethod
    def at(cls, problem: Problem, effects: Effects) -> "WorkingModel":
        """Make one with the expected information, in a pass."""
        structure = problem.structure
        summarize = partial(_working_sums, structure, problem.likelihood, effects)
        loss, sums, random, fixed = problem.reduce(summarize)
        return cls(effects, 2 * loss, sums.total(structure), structure.flat(random), fixed)

    def solved(self, system: System, fixed: Floats | None = None) -> Effects:
        """Return its solution under some variances, and with any `fixed` effects held."""
        found = Effects(*system.solve(self.random, self.fixed))
        if fixed is None:
            return found
        held = self.fixed + system.information @ (fixed - found.fixed)
        return Effects(*system.solve(self.random, held))._replace(fixed=fixed)

    def criterion(self, parameters: Parameters, dispersion: float, point: Floats) -> Evaluation:
        """Return its REML criterion, less a constant. This takes no pass."""
        try:
            system = System.of(self.products, parameters, point)
        except np.linalg.LinAlgError:
            return IMPOSSIBLE
        random, fixed, dual = self.solved(system)
        explained = (random @ self.random + fixed @ self.fixed) / dispersion
        derivatives = system.derivatives(True, dual, fixed, dispersion)
        value = system.log_determinant(True) - explained
        state, slopes = (replace(system), fixed), parameters.chain(point, derivatives)
        return Evaluation(float(value), *slopes, derivatives, state, not parameters.terms)


def _working_sums(
    structure: Structure, likelihood: FamilyLikelihood, effects: Effects, block: Block
) -> tuple[float, ProductSums, Any, Floats]:
    z, outcomes = structure.columns(block), likelihood.outcomes(block)
    eta = effects.predictor(structure, z, block)
    terms = weighted_terms(likelihood.family, outcomes, eta, observed=False)
    working, sums = (
        working_response(outcomes, eta, terms),
        ProductSums.of(structure, z, block, terms.information),
    )
    return terms.loss, sums, structure.tdot(z, working), block.tdot(working)


class Mode(NamedTuple):
    """A mode, and the penalised Hessian one short step before it."""

    effects: Effects
    system: System


def find_mode(
    problem: Problem, point: Floats, start: Effects, *, joint: bool, rough: bool = False
) -> Mode | None:
    """Descend in the random effects, and if `joint` the fixed ones too; None if that fails.

    A `rough` mode takes the expected information, which is safe far from the mode.
    """
    structure, likelihood = problem.structure, problem.likelihood
    solver = _PenalizedSteps(problem, point, start, joint)

    def evaluate(_: Ints, coef: Floats, curved: Bools) -> newton.Points:
        summarize = partial(_sums, structure, likelihood, solver.split(coef[0]), joint, not rough)
        loss, sums, random, fixed = problem.reduce(summarize)
        if not np.isfinite(loss):
            return newton.Points(np.array([np.inf]), np.zeros(coef.shape), [None])
        scores = np.concatenate([structure.flat(random), fixed, np.zeros(structure.size)])
        return newton.Points(np.array([loss]), -scores[None], [sums.total(structure)])

    share = tolerances.ROUGH_MODE_STEP / tolerances.ROUGH_RANDOM_STEP if rough else 1.0
    scales = np.concatenate(
        Effects(np.full(structure.size, share), problem.scales, np.zeros(structure.size))
    )
    try:
        end = newton.minimize(
            evaluate,
            solver,
            np.concatenate(start)[None],
            scales / likelihood.eta_unit,
            tolerance=tolerances.ROUGH_MODE_STEP if rough else problem.mode_step,
            convex=likelihood.is_convex,
            stall=tolerances.ROUGH_MODE_STALL * rough,
            unit=problem.unit,
        )
    except np.linalg.LinAlgError:
        return None
    if not end.converged[0]:
        return None
    return Mode(solver.split(end.coef[0]), solver.system)


@np.errstate(all="ignore")  # a step that overflows is halved
def _sums(
    structure: Structure,
    likelihood: FamilyLikelihood,
    effects: Effects,
    joint: bool,
    observed: bool,
    block: Block,
) -> tuple[float, ProductSums, Any, Floats]:
    """Sum the loss, the cross-products, and the scores of the random and the fixed effects."""
    z = structure.columns(block)
    eta = effects.predictor(structure, z, block)
    loss, score, weights = weighted_terms(
        likelihood.family, likelihood.outcomes(block), eta, observed
    )
    sums = ProductSums.of(
        structure, z, block if joint else block.constant().select(np.arange(0)), weights
    )
    fixed = block.tdot(score) if joint else np.zeros(block.width)
    return loss, sums, structure.tdot(z, score), fixed


class _PenalizedSteps(newton.StepSolver):
    """Newton's steps for one problem, whose coefficients are `Effects` laid end to end."""

    most_steps = 60
    system: System

    def __init__(self, problem: Problem, point: Floats, start: Effects, joint: bool) -> None:
        self.parameters, self.point, self.joint = problem.parameters, point, joint
        if not joint:
            self.parameters = replace(self.parameters, gram=np.empty((0, 0)))
        self.spans = consecutive([len(own) for own in start])
        # Squaring a large penalty's root would let its rounding reach the straight line.
        self.root = np.vstack(
            [np.empty((0, len(start.fixed))), *self.parameters.scaled_roots(point)]
        )

    def split(self, coef: Floats) -> Effects:
        return Effects(*(coef[span] for span in self.spans))

    def renew(self, problems: Ints, hessians: Any) -> None:
        self.system = System.of(hessians[0], self.parameters, self.point)

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> newton.Steps:
        at, scores = self.split(coef[0]), self.split(-gradient[0])
        pull = scores.random - at.dual
        fixed_pull = scores.fixed - self.root @ at.fixed @ self.root if self.joint else np.empty(0)
        random, fixed, dual = self.system.solve(pull, fixed_pull)
        step = np.concatenate([random, fixed if self.joint else np.zeros(len(at.fixed)), dual])
        return newton.Steps(step[None], np.array([random @ pull + fixed @ fixed_pull]))

    def penalty(self, problems: Ints, coef: Floats) -> float:
        at = self.split(coef[0])
        return float(at.dual @ at.random + np.square(self.root @ at.fixed).sum()) / 2
