"""Minimise a smooth loss plus a penalty, for many problems in step, so that they share each pass.

A step minimises the penalty plus a quadratic model of the loss. The model's gradient is always
fresh. Its Hessian is kept for as long as it serves, since it sets only the speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.engine.threads import run_in_order
from betahat.solvers.elastic_net.active_set import (
    Penalty,
    Quadratic,
    minimize_quadratic,
    worst_violation,
)

_MOST_PASSES = 500
_MOST_HALVINGS = 40
_ROUNDING = 1e-12  # of a loss
# A Hessian is renewed when steps have added up to this, as a root of their share of the objective,
_MOST_DRIFT = 0.05
# or when a step leaves more than this share of the violation.
_SLOWEST_RATE = 0.2
_FORCING = 0.01  # the share of the violation that an iterative solver may leave
_STALLED = 1e-7  # below this, a violation that no step reduces is rounding


class Hessian(Protocol):
    """The curvature of a loss at some point."""

    sizes: Floats  # about the square roots of its diagonal, and positive
    is_direct: bool  # whether its last focus is solved exactly

    def focus(
        self, coef: Floats, gradient: Floats, penalty: Penalty
    ) -> tuple[Ints | slice, Quadratic]:
        """Return the coefficients that may move from here, and the matrix among them."""


class Point(NamedTuple):
    """A training set's mean loss at some coefficients, and its derivatives."""

    coef: Floats
    loss: float  # infinite if a mean is out of range
    gradient: Floats
    hessian: Hessian | None  # if it was asked for


class Request(NamedTuple):
    """A `Point` that is wanted."""

    training: int
    coef: Floats
    with_hessian: bool


Evaluate: TypeAlias = Callable[[Sequence[Request]], list[Point]]


@dataclass(eq=False)
class Problem:
    """One training set under one penalty, and how far its solution has come."""

    training: int
    penalty: Penalty
    coef: Floats  # the start, then the point to try next, and at last the solution
    unit: float  # the size of a large violation
    tolerance: float  # the share of that which may be left
    is_quadratic: bool = False
    hessian: Hessian | None = None
    point: Point | None = None  # the best so far
    drift: float = 0.0  # since the Hessian was made
    violation: float = np.inf  # before the last step
    n_halvings: int = 0

    def request(self) -> Request:
        """Ask for the next point."""
        stale = self.drift > _MOST_DRIFT and not self.is_quadratic
        return Request(self.training, self.coef, self.hessian is None or stale)

    def accept(self, point: Point) -> bool:
        """Move to a point if it is no worse; otherwise try half the step next."""
        if self.point is not None:
            before, now = self._objective(self.point), self._objective(point)
            if not now <= before + _ROUNDING * (before + self.unit**2):
                self.coef, self.drift = (self.point.coef + point.coef) / 2, np.inf
                self.n_halvings += 1
                return False
        self.point, self.n_halvings = point, 0
        if point.hessian is not None:
            self.hessian, self.drift = point.hessian, 0.0
        return True

    def step(self) -> bool:
        """Choose the next point. Return whether it is the solution, and need not be tried."""
        assert self.point is not None and self.hessian is not None
        (coef, _, gradient, _), penalty = self.point, self.penalty
        violation = worst_violation(coef, gradient, penalty, self.hessian.sizes) / self.unit
        rate = violation / self.violation if np.isfinite(self.violation) else np.nan
        self.coef, self.violation = coef, violation
        if violation <= self.tolerance or (violation < _STALLED and 1 <= rate < 2):
            return True
        places, matrix = self.hessian.focus(coef, gradient, penalty)
        aim = self.tolerance / 10
        if not matrix.is_direct:
            aim = max(aim, violation * _FORCING)
        own = Penalty(penalty.lasso[places], penalty.ridge[places])
        found, slope = minimize_quadratic(
            matrix, coef[places], gradient[places], own, aim * self.unit
        )
        self.coef = coef.copy()
        self.coef[places] = found
        squared = abs(float((found - coef[places]) @ (slope - gradient[places])))
        self.drift += np.sqrt(squared / (self._objective(self.point) or 1.0))
        if rate > _SLOWEST_RATE or not matrix.is_direct:
            self.drift = np.inf
        # The next violation would be about this one times the rate.
        return bool(violation * max(rate, _FORCING) <= self.tolerance and rate < 1)

    def _objective(self, point: Point) -> float:
        return point.loss + self.penalty.at(point.coef)


def minimize(evaluate: Evaluate, problems: Sequence[Problem]) -> None:
    """Solve problems in place. One that has a `point` takes its first step from there."""
    stepping = [problem for problem in problems if problem.point is not None]
    waiting = [problem for problem in problems if problem.point is None]
    for _ in range(_MOST_PASSES):
        waiting += [p for p, solved in zip(stepping, _steps(stepping), strict=True) if not solved]
        if not waiting:
            return
        points = evaluate([problem.request() for problem in waiting])
        accepted = [problem.accept(point) for problem, point in zip(waiting, points, strict=True)]
        stepping = [problem for problem, moved in zip(waiting, accepted, strict=True) if moved]
        waiting = [problem for problem, moved in zip(waiting, accepted, strict=True) if not moved]
        lost = (p.point is None or not np.isfinite(p.point.loss) for p in stepping)
        if any(lost) or any(problem.n_halvings > _MOST_HALVINGS for problem in waiting):
            break
    raise ConvergenceError(
        "The penalised fit did not settle. Use a larger penalty, fewer unpenalized terms or the "
        "family's default link."
    )


def _steps(problems: Sequence[Problem]) -> list[bool]:
    """Step each problem; on threads where the work is products with large matrices."""
    if len(problems) > 1 and any(p.hessian and not p.hessian.is_direct for p in problems):
        return list(run_in_order([partial(Problem.step, p) for p in problems], len(problems)))
    return [problem.step() for problem in problems]
