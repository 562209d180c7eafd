"""Minimise a batch of losses by Newton's method, in passes that they all share.

Folds, submodels, the penalties of a path and groups of rows are each such a batch, and an ordinary
fit is a batch of one. Arrays have a row for each problem. A `StepSolver` holds the Hessians and
finds the steps. This module halves those that overshoot, and says when each problem is done.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.families.loss import Point


class Points(NamedTuple):
    """The losses and gradients of some problems, and the Hessians that were asked for."""

    loss: Floats  # infinite where a mean is out of range
    gradient: Floats
    hessians: Any = ()  # a list or a stack, in the form that the step solver takes


# Makes one pass, given the numbers of some problems, their coefficients, and which need a Hessian.
Evaluate: TypeAlias = Callable[[Ints, Floats, Bools], Points]


class Steps(NamedTuple):
    """Newton steps, each to the minimum of a quadratic model of its loss."""

    steps: Floats
    decrements: Floats  # step' H step, about twice the loss still to be shed
    regular: Bools | bool = True  # whether the Hessian has full rank


class StepSolver:
    """Holds each problem's Hessian, and solves for its step."""

    has_hessians = False  # whether it can take a first step without one from `evaluate`
    is_constant = False  # whether the Hessians are the same at any coefficients
    most_steps = 200

    def renew(self, problems: Ints, hessians: Any) -> None:
        """Take the Hessians at the points from which the next steps start."""
        raise NotImplementedError

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> Steps:
        """Find the steps."""
        raise NotImplementedError

    def is_stale(self, problems: Ints, lengths: Floats, rates: Floats) -> Bools:
        """Mark the Hessians to renew, after steps that are `rates` times as long as the last.

        A rate is NaN for a first step, and infinite for one that overshot.
        """
        return np.ones(len(problems), bool)

    def penalty(self, problems: Ints, coef: Floats) -> Floats | float:
        """Return any penalty that `solve` allows for and `evaluate` leaves out, such as a lasso."""
        return 0.0


class Minima(NamedTuple):
    """Where each problem's descent ended."""

    coef: Floats
    loss: Floats  # infinite if the start is impossible
    decrement: Floats
    converged: Bools
    last_coef: Floats  # before the last step, which is too short to be worth a pass
    last_points: Points  # there


def minimize(
    evaluate: Evaluate,
    solver: StepSolver,
    start: Floats,
    scales: Floats | None,
    *,
    penalty: Floats | None = None,
    first: Points | None = None,
    tolerance: Floats | float = tolerances.NEWTON_STEP,
    final_hessian: bool = True,
    convex: bool = True,
    stall: float = 0.0,
    unit: float = 1.0,
    watch: Callable[[Floats, Floats, Floats, Bools], None] | None = None,
) -> Minima:
    """Descend from each row of `start` until its step is shorter than `tolerance`, or it fails.

    Parameters
    ----------
    scales
        The size of each column, for all problems or for each. A step's length is its largest
        effect on a linear predictor through one column. With None, for coefficients that need not
        be unique, it is the root of the decrement.
    penalty
        A matrix S, for all problems or for each, that adds coef' S coef / 2 to the loss.
    first
        The points at `start`, with any `penalty`, if they are known and the solver has Hessians.
    final_hessian
        Whether the last step must have a fresh Hessian, as standard errors need. If not, a problem
        is done once the rate of convergence shows that its next step would be short enough.
    convex
        False if the loss may level off far from its minimum. A long step could land there, lower
        the loss through other rows, and never find the way back, so steps are kept short.
    stall
        Give up when the decrement is below this and the steps have stopped shrinking, which is
        how separation shows.
    unit
        A loss that counts as large, in which `stall` and the decrement's root are measured.
    watch
        Is shown each iteration's coefficients, losses and decrements, and which had a new Hessian.
    """
    if penalty is not None:
        evaluate = partial(_with_penalty, evaluate, penalty)
    size = len(start)
    coef, steps, gradient = start.copy(), np.zeros(start.shape), np.zeros(start.shape)
    loss, decrement = np.full((2, size), np.inf)
    ceiling = np.full(size, np.finfo(float).max)  # the highest objective that a step may lead to
    length, tolerance = np.full(size, np.nan), np.full(size, tolerance)
    n_steps, n_halvings = np.zeros((2, size), np.intp)
    is_live, converged = np.ones(size, bool), np.zeros(size, bool)
    curved = np.full(size, not solver.has_hessians)

    def try_steps(live: Ints, known: Points | None) -> Ints:
        """Move the problems whose objective falls, and return them. Halve the others' steps."""
        trial, asked = coef[live] + steps[live], curved[live]
        losses, gradients, hessians = known or evaluate(live, trial, asked)
        value = losses + solver.penalty(live, trial)
        if np.count_nonzero(fell := value <= ceiling[live]) < len(live):
            worse, hessians = live[~fell], _chosen(hessians, fell[asked])
            steps[worse] /= 2
            n_halvings[worse] += 1
            is_live[worse] = (n_steps[worse] > 0) & (n_halvings[worse] < tolerances.MOST_HALVINGS)
            if not solver.is_constant:
                curved[worse] |= solver.is_stale(worse, length[worse], np.full(len(worse), np.inf))
            live, asked, trial = live[fell], asked[fell], trial[fell]
            losses, gradients, value = losses[fell], gradients[fell], value[fell]
        coef[live], loss[live], gradient[live], n_halvings[live] = trial, losses, gradients, 0
        ceiling[live] = value + tolerances.LOSS_ROUNDING * (unit + np.abs(value))
        if len(hessians):
            solver.renew(live[asked], hessians)
        return live

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def plan_steps(live: Ints) -> None:
        """Find the next steps, and retire the problems that have converged or failed."""
        at, fresh, enough = coef[live], curved[live] | solver.is_constant, tolerance[live]
        step, decrements, regular = solver.solve(live, at, gradient[live])
        if watch:
            watch(at, loss[live], decrements, fresh)
        if scales is None:
            lengths = np.sqrt(decrements / unit)
            # Rows that are fitted exactly have no curvature, and let a step go beyond any halving.
            most = tolerances.NEWTON_MOST_FALL * (unit + np.abs(ceiling[live]))
            if (decrements > most).any():
                step *= np.minimum(1.0, most / decrements)[:, None]
        else:
            own = scales if scales.ndim == 1 else scales[live]
            lengths = np.abs(step * own).max(axis=1, initial=0.0)
            reach = 1 + np.abs(at * own).max(axis=1, initial=0.0)
            # Huge coefficients cannot be pinned down more finely than their own rounding.
            enough *= np.maximum(1.0, reach / 100)
            step *= np.minimum(1.0, (10 * reach if convex else 1 + reach / 10) / lengths)[:, None]
        rates = lengths / length[live]
        stale = solver.is_stale(live, lengths, rates)
        if final_hessian:
            is_short = fresh & (lengths <= enough)
            # With a margin, since a Hessian that comes one step too soon costs several steps.
            stale |= lengths * np.where(fresh, lengths, rates) <= 0.8 * enough
            stale |= lengths <= enough
        else:
            is_short = (
                lengths * np.fmin(np.maximum(rates, tolerances.NEWTON_FASTEST_RATE), 1.0) <= enough
            )
        stuck = fresh & (decrements < stall * unit) & ((rates > 0.5) | np.logical_not(regular))
        steps[live], decrement[live], length[live] = step, decrements, lengths
        curved[live], converged[live] = stale & (not solver.is_constant), is_short & regular
        n_steps[live] = taken = n_steps[live] + 1
        is_live[live] = ~(is_short | stuck) & (taken < solver.most_steps) & np.isfinite(lengths)

    while len(live := is_live.nonzero()[0]):
        if len(moved := try_steps(live, first)):
            plan_steps(moved)
        first = None
    ends = np.where(converged[:, None], coef + steps, coef)
    least = loss - np.where(converged, decrement / 2, 0.0)
    return Minima(ends, least, decrement, converged, coef, Points(loss, gradient))


def _chosen(hessians: Any, marks: Bools) -> Any:
    return hessians[marks] if isinstance(hessians, np.ndarray) else list(compress(hessians, marks))


def _with_penalty(
    evaluate: Evaluate, penalty: Floats, problems: Ints, coef: Floats, curved: Bools
) -> Points:
    loss, gradient, hessians = evaluate(problems, coef, curved)
    is_shared = penalty.ndim == 2
    slopes = coef @ penalty if is_shared else np.einsum("ijk,ik->ij", penalty[problems], coef)
    if len(hessians):
        hessians = np.asarray(hessians) + (penalty if is_shared else penalty[problems[curved]])
    return Points(loss + (slopes * coef).sum(axis=1) / 2, gradient + slopes, hessians)


def gathered(points: Sequence[Point], curved: Bools) -> Points:
    """Join the points of several problems, of which those that are `curved` have Hessians."""
    losses, gradients, hessians, _ = zip(*points, strict=True)
    return Points(np.array(losses), np.array(gradients), list(compress(hessians, curved)))


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration, as the fit's history shows it."""

    loss: float
    decrement: float
    newton: bool  # whether it had a Hessian for this point
    coef: Floats | None = None  # the solver's own parameters; in a finished fit, the user's

    def times(self, unit: float) -> "Step":
        """Return the step as it would be were the loss multiplied by `unit`."""
        return Step(self.loss * unit, self.decrement * unit, self.newton, self.coef)


def moved(steps: Sequence[Step], move: Callable[[Floats], Floats]) -> tuple[Step, ...]:
    """Rewrite the steps' coefficients by a function of all of them, as (steps, coefficients)."""
    path = [step.coef for step in steps if step.coef is not None]
    if not path:
        return tuple(steps)
    pairs = zip(steps, move(np.array(path)), strict=True)
    return tuple(Step(step.loss, step.decrement, step.newton, coef) for step, coef in pairs)


class Descent(NamedTuple):
    """Where a single problem's descent ended, and the way there."""

    coef: Floats
    loss: float
    decrement: float
    converged: bool
    history: tuple[Step, ...]
    pearson: float  # if it converged, that of its last `Point`


def minimize_one(
    objective: Callable[[Floats, bool], Point],
    solver: StepSolver,
    start: Floats,
    scales: Floats,
    n_shown: int | None = None,
    **options: Any,
) -> Descent:
    """Do as `minimize` for one problem, and keep a history of its first `n_shown` coefficients."""
    history: list[Step] = []
    pearson = np.nan

    def evaluate(_: Ints, coef: Floats, curved: Bools) -> Points:
        nonlocal pearson
        point = objective(coef[0], bool(curved[0]))
        pearson = point.pearson
        return gathered([point], curved)

    def watch(coef: Floats, loss: Floats, decrement: Floats, fresh: Bools) -> None:
        shown = coef[0, :n_shown].copy()
        history.append(Step(loss.item(), decrement.item(), fresh.item(), shown))

    end = minimize(evaluate, solver, start[None], scales, watch=watch, **options)
    loss, decrement, converged = end.loss.item(), end.decrement.item(), end.converged.item()
    return Descent(end.coef[0], loss, decrement, converged, tuple(history), pearson)
