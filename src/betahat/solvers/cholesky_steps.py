"""Newton steps from Hessians that are written out: factored one by one, or as a stack."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.linalg.cholesky import OrderedCholesky, invert_stack, orthogonalize
from betahat.solvers.newton import Steps, StepSolver

# When to compute a Hessian: at every point; when the old one stops serving; only near the end,
# which is L-BFGS; or, if it is constant, only at the start.
Refresh: TypeAlias = Literal["always", "when_stale", "last", "first"]

_STALE = 0.3  # a step this long, or this share of the one before, outdates a Hessian
# A step this long, with a decrement this small, suggests separation, which needs true Hessians.
_RUNNING_OFF = 1e-2, 1e-7


class Cholesky(StepSolver):
    """Factors each problem's Hessian in turn. Between Hessians, L-BFGS corrects the last.

    Parameters
    ----------
    factors
        For each problem, a factored stand-in for the Hessian to begin with.
    free
        Marks, for each problem, the coefficients that may move. `factors` have only those.
    exact
        False if the Hessians are only approximate, and so are always corrected.
    local_scales
        For a loss that is not convex, the columns' scales. Corrections are then made only near
        the minimum, since far from it past steps mislead.
    """

    def __init__(
        self,
        refresh: Refresh = "always",
        factors: Sequence[OrderedCholesky] = (),
        *,
        free: Bools | None = None,
        exact: bool = True,
        local_scales: Floats | None = None,
    ) -> None:
        self.factors, self.is_constant = dict(enumerate(factors)), refresh == "first"
        self.has_hessians = bool(factors) and not self.is_constant
        self.most_steps += tolerances.MOST_GRADIENT_STEPS * (refresh == "last")
        self._refresh, self._free, self._exact, self._scales = refresh, free, exact, local_scales
        # Each problem's recent steps, with the changes that they made in its gradient.
        self._memory: dict[int, deque[tuple[Floats, Floats]]] = defaultdict(
            lambda: deque(maxlen=tuning.QUASI_NEWTON_MEMORY)
        )
        self._last: dict[int, tuple[Floats, Floats]] = {}
        self._n_steps, self._decrements, self._has_renewed = 0, np.full(1, np.inf), False

    def renew(self, problems: Ints, hessians: Iterable[Floats]) -> None:
        self._has_renewed = True
        for problem, hessian in zip(problems.tolist(), hessians, strict=True):
            own = self._moving(problem)
            self.factors[problem] = orthogonalize(hessian[own][:, own])
            if self._exact:
                self._memory.pop(problem, None)
                self._last.pop(problem, None)

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> Steps:
        steps, regular = np.zeros(coef.shape), np.empty(len(coef), bool)
        for row, problem in enumerate(problems.tolist()):
            own = self._moving(problem)
            steps[row, own] = -self._corrected(problem, coef[row, own], gradient[row, own])
            regular[row] = self.factors[problem].independent.all()
        self._n_steps, self._decrements = self._n_steps + 1, -np.vecdot(steps, gradient)
        return Steps(steps, self._decrements, regular)

    def is_stale(self, problems: Ints, lengths: Floats, rates: Floats) -> Bools:
        if self._refresh == "when_stale":
            # The rate of a first step is NaN, so its length alone does not outdate a Hessian.
            return np.asarray(np.maximum(lengths, rates) > _STALE)
        if self._refresh == "last" and not self._has_renewed:
            running_off = (lengths > _RUNNING_OFF[0]) & (self._decrements < _RUNNING_OFF[1])
            return running_off | (self._n_steps > tolerances.MOST_GRADIENT_STEPS)
        return super().is_stale(problems, lengths, rates)

    def _moving(self, problem: int) -> Any:
        return slice(None) if self._free is None else self._free[problem]

    def _corrected(self, problem: int, coef: Floats, gradient: Floats) -> Floats:
        """Apply the inverse Hessian as recent steps have corrected it (the L-BFGS recursion)."""
        factor, memory, last = self.factors[problem], self._memory[problem], self._last.get(problem)
        self._last[problem] = coef, gradient
        if last and (step := coef - last[0]) @ (change := gradient - last[1]) > 0:
            memory.append((step, change))
        if memory and self._scales is not None:
            scales = self._scales[self._moving(problem)]
            if np.abs(factor.solve(gradient) * scales).max(initial=0) > 0.1:
                memory.clear()
        shares = []
        for step, change in reversed(memory):
            shares.append(step @ gradient / (step @ change))
            gradient = gradient - shares[-1] * change
        result = factor.solve(gradient)
        if memory and self._refresh == "last":
            step, change = memory[-1]
            result *= step @ change / (change @ factor.solve(change))
        for (step, change), share in zip(memory, reversed(shares), strict=True):
            result += (share - change @ result / (step @ change)) * step
        return result


class StackedCholesky(StepSolver):
    """Inverts the Hessians of thousands of small problems at once, at every step.

    `free` marks, as (problems, coefficients), those that may move. With `hold_aliased`, it loses
    the columns that earlier ones explain in the first Hessian. Afterwards, `inverses` holds the
    last inverses, and `independent` is false for any free column that earlier ones explain.
    """

    def __init__(self, free: Bools, *, hold_aliased: bool = False) -> None:
        self.free, self.independent = free.copy(), free.copy()
        self._may_narrow = np.full(len(free), hold_aliased)
        self.inverses = np.zeros((*free.shape, free.shape[1]))

    def renew(self, problems: Ints, hessians: Floats) -> None:
        found = invert_stack(hessians, self.free[problems])
        self.inverses[problems], self.independent[problems] = found
        new = problems[self._may_narrow[problems]]
        self.free[new], self._may_narrow[new] = self.independent[new], False

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> Steps:
        steps = -np.einsum("ijk,ik->ij", self.inverses[problems], gradient)
        regular = (self.independent[problems] == self.free[problems]).all(axis=1)
        return Steps(steps, -np.vecdot(steps, gradient), regular)
