"""Minimise a smooth loss by Newton's method, reusing a Hessian while that is cheaper."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from betahat.base.arrays import Floats
from betahat.linalg.cholesky import Orthogonal, orthogonalize

# When to compute the Hessian: at every point, when an old one stops serving, only at the end,
# or, if it is the same everywhere, only at the start.
Refresh: TypeAlias = Literal["always", "thrifty", "last", "first"]

_MOST_HALVINGS = 50
_MEMORY = 30
_MOST_GRADIENT_STEPS = 500
_MOST_HESSIANS = 150


class Point(NamedTuple):
    """The loss, its gradient, and its Hessian if that was asked for."""

    loss: float
    gradient: Floats
    hessian: Floats | None
    pearson: float = np.nan  # see `Derivatives`


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration, as the fit's history shows it."""

    loss: float
    decrement: float  # g' H⁻¹ g, about twice the loss still to be shed
    newton: bool  # whether it had a Hessian for this point
    coef: Floats | None = None  # the solver's own parameters; in a finished fit, the user's

    def times(self, unit: float) -> "Step":
        """Return the step as it would be were the loss multiplied by `unit`."""
        return replace(self, loss=self.loss * unit, decrement=self.decrement * unit)


def moved(steps: Sequence[Step], move: Callable[[Floats], Floats]) -> tuple[Step, ...]:
    """Rewrite the steps' coefficients by a function of all of them, as (steps, coefficients)."""
    path = [step.coef for step in steps if step.coef is not None]
    if not path:
        return tuple(steps)
    return tuple(replace(s, coef=c) for s, c in zip(steps, move(np.array(path)), strict=True))


# Given the point evaluated last, the factored Hessian of the leading coefficients, once the others
# are eliminated, and the Newton step of all.
StepSolver: TypeAlias = Callable[[Point], tuple[Orthogonal, Floats]]


class Descent(NamedTuple):
    """Where a descent ended."""

    coef: Floats
    loss: float
    curvature: Orthogonal
    history: list[Step]
    converged: bool
    pearson: float = np.nan  # just before the last step


def minimize(
    evaluate: Callable[[Floats, bool], Point],
    coef: Floats,
    scales: Floats,
    *,
    refresh: Refresh = "always",
    curvature: Orthogonal | None = None,
    exact: bool = True,
    convex: bool = True,
    tolerance: float = 1e-8,
    stall: float = 0.0,
    solve: StepSolver | None = None,
) -> Descent:
    """Descend from `coef` until a Newton step changes nothing, or the descent stalls.

    Parameters
    ----------
    evaluate
        Gives the `Point` at some coefficients, with the Hessian if the second argument is true.
    scales
        The size of each column. A step's drift, its largest effect on a linear predictor through
        one column, has no units, and bounds how stale the last Hessian is.
    curvature
        A factored stand-in for the Hessian to begin with. Between Hessians, L-BFGS corrects it.
    exact
        False if `evaluate` only approximates the Hessian, which is then always corrected.
    convex
        False if the loss may level off far from its minimum. A long step could land there, lower
        the loss through other rows, and never find the way back, so steps are kept short.
    stall
        Give up when the decrement is below this and the steps have stopped shrinking, which is
        how estimates run off to infinity.
    solve
        Finds every step, where the whole Hessian is too large to factor, as with fixed effects.
        The history then leaves out the coefficients that it eliminates.
    """
    memory: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)
    history: list[Step] = []
    point = evaluate(coef, curvature is None or refresh == "first")
    last_drift, n_hessians = np.inf, 0
    while True:
        fresh = point.hessian is not None or refresh == "first"
        n_hessians += fresh
        if solve:
            curvature, step = solve(point)
        else:
            if point.hessian is not None:
                curvature = orthogonalize(point.hessian)
                if exact:
                    memory.clear()
            assert curvature is not None
            if not convex and np.abs(curvature.solve(point.gradient) * scales).max(initial=0) > 0.1:
                memory.clear()  # far from the minimum, past steps mislead
            step = -_corrected(curvature, memory, point.gradient, rescale=refresh == "last")
        decrement, shown = -float(step @ point.gradient), coef[: len(curvature.squares)].copy()
        history.append(Step(point.loss, decrement, fresh or refresh == "always", shown))
        drift = float(np.abs(step * scales).max(initial=0.0))
        size = 1 + float(np.abs(coef * scales).max(initial=0.0))
        # Huge coefficients cannot be pinned down more finely than their own rounding.
        enough = tolerance * max(1.0, size / 100)
        if fresh:
            regular = bool(curvature.independent.all())
            if regular and drift <= enough:
                loss = point.loss - decrement / 2
                return Descent(coef + step, loss, curvature, history, True, point.pearson)
            stuck = decrement < stall and (drift > last_drift / 2 or not regular)
            if stuck or drift <= enough or n_hessians >= _MOST_HESSIANS:
                break

        rate = drift if fresh else drift / last_drift if last_drift < np.inf else 0.1
        # With a margin, since a Hessian that comes one step too soon costs several steps.
        wanted = refresh == "always" or drift * rate <= 0.8 * enough
        if refresh == "thrifty":
            # A Hessian taken after only one step is soon out of date.
            wanted = wanted or (len(history) > 1 and max(drift, rate) > 0.3)
        elif refresh == "last":
            running_off = decrement < stall * 1e-4 and drift > 1e-2
            wanted = drift <= enough or running_off or len(history) > _MOST_GRADIENT_STEPS
            wanted = wanted or n_hessians > 0
        last_drift = drift
        longest = 10 * size if convex else 1 + size / 10
        step *= min(1.0, longest / drift) if drift else 1.0
        for _ in range(_MOST_HALVINGS):
            trial = evaluate(coef + step, wanted and refresh != "first")
            if trial.loss <= point.loss + 1e-11 * (1 + abs(point.loss)):
                break
            step /= 2
        else:
            break
        change = trial.gradient - point.gradient
        if step @ change > 0 and not solve:
            memory.append((step, change))
        coef, point = coef + step, trial
    return Descent(coef, point.loss, curvature, history, converged=False)


def _corrected(
    curvature: Orthogonal, memory: deque[tuple[Floats, Floats]], gradient: Floats, rescale: bool
) -> Floats:
    """Apply the inverse Hessian as recent steps have corrected it (the L-BFGS recursion)."""
    shares = []
    for step, change in reversed(memory):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    result = curvature.solve(gradient)
    if rescale and memory:
        step, change = memory[-1]
        result *= step @ change / (change @ curvature.solve(change))
    for (step, change), share in zip(memory, reversed(shares), strict=True):
        result += (share - change @ result / (step @ change)) * step
    return result
