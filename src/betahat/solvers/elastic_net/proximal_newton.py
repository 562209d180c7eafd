"""Newton steps under an elastic net: each minimises the penalty plus a quadratic model of the loss.

The model's gradient is always fresh. Its Hessian is kept for as long as it serves, since it sets
only the speed.
"""

from functools import partial
from typing import Any

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.engine.threads import run_in_order
from betahat.solvers.elastic_net.active_set import (
    Penalty,
    minimize_quadratic,
    minimize_quadratics,
    worst_violation,
)
from betahat.solvers.elastic_net.dense_hessian import DenseHessian
from betahat.solvers.elastic_net.working_set import WorkingSet
from betahat.solvers.newton import Steps, StepSolver

# A Hessian is renewed when the lengths of the steps since have added up to this,
_MOST_DRIFT = 0.035
# or when a step is more than this share of the one before.
_SLOWEST_RATE = 0.2
_FORCING = 0.01  # the share of the violation that an iterative solver may leave
_ROUGHEST = 0.1  # and the most that it may, for a ridge


class ActiveSet(StepSolver):
    """Solves for one problem at a time, and keeps its factor from one penalty to the next.

    `hessians` are matrices, or `WorkingSet`s; None for a problem that has yet to get one.
    """

    most_steps = 500

    def __init__(self, hessians: Any, is_constant: bool = False) -> None:
        self.hessians, self.is_constant = self._prepared(hessians), is_constant
        self.has_hessians = hessians[0] is not None
        self._drift = np.zeros(len(hessians))

    def pose(self, penalty: Penalty, tolerances: Floats, unit: float) -> None:
        """Set each problem's penalty and tolerance, and a loss that counts as large."""
        self._penalty, self._root_unit = penalty, unit**0.5
        self._aims = tolerances * self._root_unit

    def penalty(self, problems: Ints, coef: Floats) -> Floats:
        is_all = len(problems) == len(self._aims)  # which spares a copy
        return (self._penalty if is_all else self._penalty.of(problems)).at(coef)

    def renew(self, problems: Ints, hessians: Any) -> None:
        for problem, hessian in zip(problems.tolist(), self._prepared(hessians), strict=True):
            if isinstance(earlier := self.hessians[problem], WorkingSet):
                hessian.preconditioner = earlier.preconditioner
            self.hessians[problem] = hessian
        self.has_hessians, self._drift[problems] = True, 0.0

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> Steps:
        steps, decrements = self._steps(problems, coef, gradient)
        self._drift[problems] += np.sqrt(decrements) / self._root_unit
        return Steps(steps, decrements)

    def is_stale(self, problems: Ints, lengths: Floats, rates: Floats) -> Bools:
        return (self._drift[problems] > _MOST_DRIFT) | (rates > _SLOWEST_RATE)

    def matrices(self) -> Floats:
        """Return the latest Hessians as a stack, if they are written out."""
        return np.array([hessian.matrix for hessian in self.hessians])

    def _prepared(self, hessians: Any) -> Any:
        return [DenseHessian(own) if isinstance(own, np.ndarray) else own for own in hessians]

    def _steps(self, problems: Ints, coef: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        steps, numbers = np.zeros(coef.shape), problems.tolist()
        every = zip(numbers, coef, gradient, steps, strict=True)
        tasks = [partial(self._step, *own) for own in every]
        # Threads help only where the work is products with large matrices.
        if len(tasks) > 1 and not all(self.hessians[problem].is_direct for problem in numbers):
            return steps, np.array(list(run_in_order(tasks, len(tasks))))
        return steps, np.array([task() for task in tasks])

    def _step(self, problem: int, coef: Floats, gradient: Floats, step: Floats) -> float:
        """Fill in one problem's `step`, which stays zero at a solution. Return its decrement."""
        hessian, penalty = self.hessians[problem], self._penalty.of(problem)
        violation = worst_violation(coef, gradient, penalty, hessian.sizes)
        aim = self._aims[problem]
        if violation <= aim:
            return 0.0
        places, matrix = hessian.focus(coef, gradient, penalty)
        own, aim = penalty.of(places), aim / 10
        if not matrix.is_direct:  # whose Hessian costs nothing to renew
            self._drift[problem] = np.inf
            if own.is_smooth:
                # With no signs to settle, one system is solved, as finely as the model is good.
                useful = 0.0 if self.is_constant else (violation / self._root_unit) ** 0.75
                forcing = min(max(useful, aim / violation), _ROUGHEST)
                pull = -gradient[places] - own.ridge * coef[places]
                step[places] = move = matrix.solve(own.lasso == 0, own.ridge, pull, forcing)
                return abs(float(move @ pull))
            aim = max(aim, violation * _FORCING)
        found, slope = minimize_quadratic(matrix, coef[places], gradient[places], own, aim)
        step[places] = move = found - coef[places]
        return abs(float(move @ (slope - gradient[places] + own.ridge * move)))


class StackedActiveSet(ActiveSet):
    """Solves for many problems of few coefficients at once, which spares the interpreter."""

    def renew(self, problems: Ints, hessians: Floats) -> None:
        self.hessians[problems], self._drift[problems] = hessians, 0.0

    def matrices(self) -> Floats:
        return np.asarray(self.hessians)

    def _prepared(self, hessians: Floats) -> Floats:
        return hessians

    def _steps(self, problems: Ints, coef: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        hessians, aims = self.hessians[problems], self._aims[problems]
        penalty = self._penalty.of(problems)
        found, violations = minimize_quadratics(hessians, coef, gradient, penalty, aims / 10)
        steps = (found - coef) * (violations > aims)[:, None]
        changes = (hessians @ steps[..., None])[..., 0] + penalty.ridge * steps
        return steps, np.abs(np.vecdot(steps, changes))
