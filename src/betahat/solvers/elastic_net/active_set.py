"""Minimise a quadratic plus an elastic net penalty exactly, by an active set.

With the signs of the nonzero coefficients held, the problem is a linear system. Each round admits
the zeros that most want to move, solves that system, and stops short where a sign would change.
The objective falls in every round, so no set of signs comes back.
"""

from typing import NamedTuple, Protocol

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import ConvergenceError

PROHIBITIVE = 1e150  # a lasso that holds its coefficient at zero


class Penalty(NamedTuple):
    """The sum of lasso * |coef| + ridge * coef² / 2, with both weights for each coefficient."""

    lasso: Floats
    ridge: Floats

    @property
    def is_smooth(self) -> bool:
        """Whether the lasso does no more than hold some coefficients at zero."""
        return bool(((self.lasso == 0) | (self.lasso == PROHIBITIVE)).all())

    def of(self, places: Ints | int | slice) -> "Penalty":
        """Return that of some coefficients; or from a stack, that of some problems."""
        return Penalty(self.lasso[places], self.ridge[places])

    def at(self, coef: Floats) -> Floats:
        """Return the penalty's value, for each problem of a stack."""
        return np.asarray(
            np.vecdot(self.lasso, np.abs(coef)) + np.vecdot(self.ridge * coef, coef) / 2
        )


class Quadratic(Protocol):
    """A positive semi-definite matrix H, however it is held."""

    sizes: Floats  # about the square roots of its diagonal, and positive
    is_direct: bool  # whether `solve` is exact

    def times(self, vector: Floats) -> Floats:
        """Return H @ vector."""

    def solve(self, active: Bools, ridge: Floats, right: Floats) -> Floats:
        """Solve (H + diag(ridge)) x = right among the active coefficients; the rest are zero."""


def worst_violation(coef: Floats, gradient: Floats, penalty: Penalty, sizes: Floats) -> float:
    """Return the furthest that a slope is from its optimality condition, over its column's size."""
    if not penalty.lasso @ np.abs(coef):  # as in a ridge, no sign matters
        excess = np.abs(gradient + penalty.ridge * coef) - penalty.lasso
        return float((excess / sizes).max(initial=0.0))
    marks = (coef != 0) | (np.abs(gradient) > penalty.lasso)
    suspects = slice(None) if 2 * np.count_nonzero(marks) > len(marks) else marks.nonzero()[0]
    coef, lasso = coef[suspects], penalty.lasso[suspects]
    slope = gradient[suspects] + penalty.ridge[suspects] * coef + lasso * np.sign(coef)
    return float(((np.abs(slope) - lasso * (coef == 0)) / sizes[suspects]).max(initial=0.0))


def minimize_quadratic(
    matrix: Quadratic, coef: Floats, gradient: Floats, penalty: Penalty, tolerance: float
) -> tuple[Floats, Floats]:
    """Return the minimum and the quadratic's gradient there, given its gradient at `coef`.

    It is reached when no violation exceeds `tolerance` times its column's size.
    """
    (lasso, ridge), sizes = penalty, matrix.sizes
    smooth, may_admit, last_worst = lasso == 0, True, np.inf
    tolerance += tolerances.ACTIVE_SET_ZERO_SLOPE * float(sizes @ np.abs(coef))
    for _ in range(limits.ACTIVE_SET_ROUNDS):
        signs, zero = np.sign(coef), coef == 0
        slope = gradient + ridge * coef + lasso * signs
        excess = (np.abs(slope) - lasso * zero) / sizes
        if (worst := excess.max(initial=0.0)) <= tolerance:
            return coef, gradient
        active = smooth | ~zero
        entering = ((excess > tolerance) & ~active).nonzero()[0]
        if not len(entering):
            if worst > last_worst / 2 and matrix.is_direct:  # only rounding is left
                return coef, gradient
            last_worst = worst
        elif may_admit or not active.any():
            most = max(
                tuning.FEWEST_ADMITTED, np.count_nonzero(active) // (4 if matrix.is_direct else 1)
            )
            entering = entering[np.argsort(-excess[entering])[:most]]
            signs[entering] = -np.sign(slope[entering])
            slope[entering] += lasso[entering] * signs[entering]
            active[entering], last_worst = True, np.inf
        signs[smooth] = 0.0
        step = _step(matrix, active, zero, signs, ridge, slope)
        crossing = ((coef + step) * signs < 0).nonzero()[0]
        may_admit = not len(crossing)
        if len(crossing):
            step, change = _shortened(matrix, coef, step, crossing, ridge, slope)
            # Iterations are dear, so they need not settle first unless the step was cut short.
            went_far = len(crossing) > 1 and not (coef + step)[crossing].any()
            may_admit = went_far and not matrix.is_direct
            last_worst = np.inf
        else:
            change = matrix.times(step)
        coef, gradient = coef + step, gradient + change
    raise ConvergenceError(
        "The penalised fit did not settle. Use a larger penalty, or a smaller mix."
    )


def _step(
    matrix: Quadratic, active: Bools, zero: Bools, signs: Floats, ridge: Floats, slope: Floats
) -> Floats:
    """Solve with the signs held, turning away any newcomer that would move against its own."""
    while True:
        step = matrix.solve(active, ridge, -slope)
        backward = (step * signs < 0) & zero
        if not matrix.is_direct or not backward.any():
            return step
        active = active & ~backward


def _shortened(
    matrix: Quadratic, coef: Floats, step: Floats, crossing: Ints, ridge: Floats, slope: Floats
) -> tuple[Floats, Floats]:
    """Return a move that lowers the objective and changes no sign, and H times that move.

    Coefficients stop at zero as they reach it. Letting them all do so may raise the objective;
    then half as many are tried, down to the first alone, which is sure to lower it.
    """
    reached = -coef[crossing] / step[crossing]
    lengths = np.append(np.sort(reached[reached > 0]), 1.0)
    place = len(lengths) - 1
    while True:
        move, stopped = lengths[place] * step, crossing[reached <= lengths[place]]
        move[stopped] = -coef[stopped]
        change = matrix.times(move)
        fall, curvature = -float(slope @ move), float(move @ (change + ridge * move))
        if fall > curvature / 2 or (not place and reached.all()):
            return move, change
        if not place:  # newcomers that stay at zero have bent the direction
            return move * (fall / curvature), change * (fall / curvature)
        place //= 2


@np.errstate(all="ignore")  # a problem that overflows never settles
def minimize_quadratics(
    hessians: Floats, coef: Floats, gradient: Floats, penalty: Penalty, allowed: Floats
) -> tuple[Floats, Floats]:
    """Solve a stack of small problems. Also return each one's worst violation at `coef`.

    Each round solves with the signs held, and stops where the first would change. After a whole
    step, the zero that most wants to move is admitted.
    """
    coef, gradient, (lasso, ridge), width = coef.copy(), gradient.copy(), penalty, coef.shape[1]
    squares = hessians.diagonal(0, 1, 2)
    squares = np.where(squares > tolerances.ACTIVE_SET_FLAT, squares, 1.0)
    live, may_admit, first = np.arange(len(coef)), np.zeros(len(coef), bool), None
    for _ in range(4 * width):
        at, charges, each = coef[live], lasso[live], np.arange(len(live))
        signs, active = np.sign(at) * (charges > 0), (at != 0) | (charges == 0)
        slope = gradient[live] + ridge[live] * at + charges * signs
        excess = (np.abs(slope) - charges * ~active) / np.sqrt(squares[live])
        first = excess.max(axis=1, initial=0.0) if first is None else first
        entering = np.where(active, 0.0, excess).argmax(axis=1)
        admits = may_admit & ~active[each, entering] & (excess[each, entering] > allowed[live])
        new = each[admits], entering[admits]
        active[new], signs[new] = True, -np.sign(slope[new])
        slope[new] += charges[new] * signs[new]
        going = admits | ~may_admit
        live, at, signs, active, slope = (x[going] for x in (live, at, signs, active, slope))
        if not len(live):
            break
        matrices = hessians[live] * (active[:, None] & active[:, :, None])
        matrices[:, range(width), range(width)] += (
            ridge[live] + tolerances.ACTIVE_SET_DAMPING * squares[live]
        )
        step = np.linalg.solve(matrices, -(slope * active)[..., None])[..., 0]
        reached = np.where((at + step) * signs < 0, -at / step, np.inf)
        lengths = reached.min(axis=1, initial=1.0, keepdims=True)
        step = np.where(reached == lengths, -at, step * lengths)
        coef[live] += step
        gradient[live] += (hessians[live] @ step[..., None])[..., 0]
        may_admit = lengths[:, 0] == 1
    assert first is not None
    return coef, first
