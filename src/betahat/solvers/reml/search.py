"""The search for the variances and penalties that minimise a criterion, for every family.

A criterion gives its exact gradient and a rough Hessian. The first steps are Fisher scoring on the
covariances themselves, which crosses orders of magnitude at once. Then the Hessian is corrected
along the latest steps, as in BFGS. If that is slow or fails, BFGS goes on from a Hessian by
differences of the gradient. That costs two evaluations for each coordinate, so it is taken again
only after many steps, or one that fails.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError
from betahat.solvers.reml.parameters import Derivatives, Parameters, triangle


class Evaluation(NamedTuple):
    """A criterion, on the scale of -2 log likelihood, at a point."""

    value: float  # infinite where it cannot be computed, and then the rest is not read
    gradient: Floats
    curvature: Floats  # roughly the Hessian
    derivatives: Derivatives | None = None  # which allow Fisher scoring
    state: Any = None  # whatever the criterion wants back at the optimum
    is_hessian: bool = False  # whether `curvature` is exact, so that correcting it would only harm


Objective: TypeAlias = Callable[[Floats], Evaluation]
IMPOSSIBLE = Evaluation(np.inf, np.empty(0), np.empty((0, 0)))


class Optimum(NamedTuple):
    """Where the search is, or where it ended."""

    point: Floats
    evaluation: Evaluation
    iterations: int


class _Secant(NamedTuple):
    step: Floats
    change: Floats  # of the gradient, over the curvature that the criterion gave along the step


def minimize(
    objective: Objective, parameters: Parameters, start: Floats, tolerance: float | None = None
) -> Optimum:
    """Search until a step would lower the criterion by less than `tolerance`.

    Coordinates past those of `parameters` are unbounded.
    """
    objective, tolerance = _impatient(objective), tolerance or tolerances.REML_DECREASE
    free = np.full(len(start) - parameters.size, np.inf)
    bounds = np.append(parameters.lower, -free), np.append(parameters.upper, free)
    at = Optimum(start, objective(start), 0)
    if not np.isfinite(at.evaluation.value):
        raise ConvergenceError(
            "The likelihood cannot be computed at the starting values. Rescale the response or "
            "the weights, or try another link."
        )
    secants: list[_Secant] = []
    is_scoring = bool(parameters.terms) and at.evaluation.derivatives is not None
    differenced: Floats | None = None
    has_failed, has_stalled, least, n_stalls = False, False, np.inf, 0
    for iteration in range(tolerances.MOST_REML_STEPS):
        point, here, _ = at
        is_due = iteration > 0 and iteration % tolerances.REML_SECANT_STEPS == 0
        if is_exact := has_failed or is_due:
            differenced, secants = hessian(objective, at), []
        curvature = here.curvature if differenced is None else differenced
        is_held = np.where(here.gradient > 0, point <= bounds[0], point >= bounds[1])
        # A penalty that the rows say nothing of, as for a level of two, would follow rounding.
        slopes = np.maximum(np.abs(here.gradient), np.abs(here.curvature.diagonal()))
        is_held[parameters.penalties] |= slopes[parameters.penalties] < tolerances.FLAT_PENALTY
        step = _newton_step(curvature, here.gradient, ~is_held, secants)
        if here.gradient @ step > 0:  # rounding has spoiled the corrections, so this is no end
            step = _newton_step(curvature, here.gradient, ~is_held, secants := [])
        decrease = -float(here.gradient @ step) / 2
        # Rounding in the gradient sets a floor, below which steps stop shrinking.
        n_stalls = n_stalls + 1 if tolerances.REML_STALL > decrease > 0.7 * least else 0
        least = min(least, decrease)
        if n_stalls > 2 and secants and not has_stalled:  # the corrections may be what is at fault
            has_stalled, secants, least, n_stalls = True, [], np.inf, 0
            continue
        moved = None
        is_settled = decrease < tolerances.REML_SETTLED and _is_settled(
            parameters, at, step, tolerance
        )
        if decrease < tolerance or is_settled or n_stalls > 2:
            if (moved := _off_saddle(objective, parameters, at, curvature)) is None:
                break
            secants, least, is_scoring = [], np.inf, False
        elif is_scoring:
            moved, is_scoring = _score(objective, parameters, at, ~is_held, bounds)
        step = _hastened(parameters, here.gradient, step)
        moved = moved or _line_search(objective, at, _capped(parameters, point, step), bounds)
        has_failed = moved is None
        if moved is not None:
            secants, at = _with_secant(secants, at, moved, differenced), moved
        elif decrease < tolerances.REML_STALL or (is_exact and decrease < tolerances.REML_ROUGH):
            break
        elif is_exact:
            raise _no_convergence()
    else:
        if least > tolerances.REML_ROUGH:
            raise _no_convergence()
    return _onto_boundary(objective, parameters, at, tolerance)


def _impatient(objective: Objective) -> Objective:
    """End a search that keeps meeting impossible points, as it is crawling along a boundary."""
    n_impossible = 0

    def evaluate(point: Floats) -> Evaluation:
        nonlocal n_impossible
        found = objective(point)
        n_impossible += not np.isfinite(found.value)
        if n_impossible > tolerances.MOST_IMPOSSIBLE_POINTS:
            raise _no_convergence()
        return found

    return evaluate


def last_step(optimum: Optimum) -> Optimum:
    """Take a step that is too short to be worth the evaluation that would check it."""
    point, here, iterations = optimum
    step = _newton_step(here.curvature, here.gradient, np.ones(len(point), bool))
    step = step.clip(-1, 1)  # a penalty that is heading for infinity has hardly any curvature
    there = here._replace(value=here.value + float(here.gradient @ step) / 2)
    return Optimum(point + step, there, iterations + 1)


def hessian(objective: Objective, optimum: Optimum, stretch: Floats | float = 1.0) -> Floats:
    """Return the criterion's Hessian, by differences of its gradient."""
    slopes = differences(objective, optimum, lambda found: found.gradient, True, stretch)
    return (slopes + slopes.T) / 2


def differences(
    objective: Objective,
    optimum: Optimum,
    read: Callable[[Evaluation], Floats],
    central: bool,
    stretch: Floats | float = 1.0,
) -> Floats:
    """Differentiate what `read` gives in each coordinate, by a small part of its standard error.

    Forward differences cost half as much as central ones, but match them only if the criterion is
    exact enough for a far shorter step. `stretch` lengthens the steps of central ones.
    """
    point, here, _ = optimum
    sizes = np.maximum(np.sqrt(np.abs(here.curvature.diagonal())), 1 / np.maximum(abs(point), 1))
    steps, middle = stretch * tolerances.REML_DIFFERENCE / sizes, read(here)
    if not central:
        steps = tolerances.REML_FORWARD_DIFFERENCE * np.maximum(1 / sizes, np.abs(point))

    def slope(index: int, step: float) -> Floats:
        there = objective(point + step * (np.arange(len(point)) == index))
        if not np.isfinite(there.value):
            raise _no_convergence()
        return (read(there) - middle) / step

    signs = (1, -1) if central else (1,)
    rows = [np.mean([slope(i, sign * h) for sign in signs], axis=0) for i, h in enumerate(steps)]
    return np.reshape(rows, (len(point), len(middle)))


def scaled_axes(curvature: Floats) -> tuple[Floats, Floats]:
    """Return values v and axes A with inverse A diag(1/v) A', whatever the coordinates' units."""
    sizes = np.sqrt(np.abs(curvature.diagonal()))
    sizes = np.maximum(sizes, tolerances.REML_LEAST_SCALE * (sizes.max(initial=0) or 1.0))
    values, axes = np.linalg.eigh(curvature / np.outer(sizes, sizes))
    return values, axes / sizes[:, None]


def covariance(hessian: Floats) -> Floats:
    """Return the covariance of the coordinates, holding any direction that is flat."""
    values, axes = scaled_axes(hessian)
    is_curved = values > tolerances.REML_FLAT
    return np.asarray(2 * axes[:, is_curved] / values[is_curved] @ axes[:, is_curved].T)


def _newton_step(
    curvature: Floats, gradient: Floats, free: Bools, secants: Sequence[_Secant] = ()
) -> Floats:
    """Step downhill in the free coordinates, taking negative curvature as positive."""
    values, axes = scaled_axes(curvature[np.ix_(free, free)])
    inverse = axes / np.maximum(np.abs(values), tolerances.REML_LEAST_CURVATURE) @ axes.T
    for step, relative in secants:
        moved, change = step[free], relative[free] * (step @ curvature @ step)
        if (product := moved @ change) > 0:
            keep = np.eye(len(moved)) - np.outer(moved, change) / product
            inverse = keep @ inverse @ keep.T + np.outer(moved, moved) / product
    result = np.zeros(len(gradient))
    result[free] = -inverse @ gradient[free]
    return result


def _is_settled(parameters: Parameters, at: Optimum, step: Floats, tolerance: float) -> bool:
    """Whether each move is negligible beside its standard error or, for a root, beside itself."""
    gains, own = step**2 * np.abs(at.evaluation.curvature.diagonal()), parameters.penalties.start
    is_negligible = gains < tolerance
    is_negligible[:own] |= step[:own] ** 2 < tolerance * at.point[:own] ** 2
    return bool(is_negligible.all())


def _with_secant(
    secants: list[_Secant], before: Optimum, after: Optimum, differenced: Floats | None
) -> list[_Secant]:
    """Add what a step shows of the Hessian at its end.

    Every step corrects a `differenced` Hessian. The criterion's own moves with the point, so only
    the latest steps correct that, and none over which it changed much.
    """
    step, old, new = after.point - before.point, before.evaluation, after.evaluation
    change = new.gradient - old.gradient
    if differenced is not None:
        size = step @ differenced @ step
        return [*secants, _Secant(step, change / size)] if size else secants
    if new.is_hessian:
        return []
    was, now = step @ old.curvature @ step, step @ new.curvature @ step
    change += (new.curvature - old.curvature) @ step / 2
    if not (0 < now / 1.5 < was < 1.5 * now and step @ change > now / 100):
        return secants
    return [*secants, _Secant(step, change / now)][-tolerances.REML_SECANTS :]


def _score(
    objective: Objective,
    parameters: Parameters,
    at: Optimum,
    free: Bools,
    bounds: tuple[Floats, Floats],
) -> tuple[Optimum | None, bool]:
    """Take a step of Fisher scoring if it helps, and say whether another should follow."""
    point, here, iterations = at
    assert here.derivatives is not None
    information, own = here.curvature.copy(), slice(parameters.size)
    information[own, own] -= parameters.bend(here.derivatives)
    step = _newton_step(information, here.gradient, free)
    most = tolerances.LOG_PENALTY_STEP
    step[parameters.penalties] = step[parameters.penalties].clip(-most, most)
    moved, is_held = parameters.moved_linearly(point, step)
    there = objective(moved := moved.clip(*bounds))
    if not there.value < here.value:
        return None, False
    is_far = here.value - there.value > 1 and not (is_held and iterations > 1)
    return Optimum(moved, there, iterations + 1), is_far


def _hastened(parameters: Parameters, gradient: Floats, step: Floats) -> Floats:
    """Lengthen the steps of penalties that head for infinity, where Newton's are always one."""
    own, step = parameters.penalties, step.copy()
    is_tail = (gradient[own] < 0) & (gradient[own] > -tolerances.PENALTY_TAIL) & (step[own] > 0.8)
    step[own][is_tail] = tolerances.LOG_PENALTY_STEP
    return step


def _capped(parameters: Parameters, point: Floats, step: Floats) -> Floats:
    """Shorten a step that goes further than a quadratic can be trusted."""
    # The criterion is flat in a large log θ as in a large log penalty, so no step would come back.
    logs = step[parameters.penalties.start :]
    excess = np.abs(logs).max(initial=0) / tolerances.LOG_PENALTY_STEP
    for place in parameters.places:
        excess = max(excess, np.abs(step[place]).max() / (1 + 2 * np.abs(point[place]).max()))
    return np.asarray(step / max(excess, 1.0))


def _line_search(
    objective: Objective, at: Optimum, step: Floats, bounds: tuple[Floats, Floats]
) -> Optimum | None:
    point, here, iterations = at
    for _ in range(tolerances.MOST_REML_HALVINGS):
        there = objective(moved := (point + step).clip(*bounds))
        slope, rise = here.gradient @ (moved - point), there.value - here.value
        # A change in the criterion that rounding could hide still shows in its gradient.
        if max(-slope, abs(rise)) < tolerances.REML_STALL:
            rise = (slope + there.gradient @ (moved - point)) / 2
        if rise < min(slope, 0) / 100:
            return Optimum(moved, there, iterations + 1)
        step = step * (np.clip(slope / (2 * (slope - rise)), 0.1, 0.5) if rise > slope else 0.5)
    return None


def _off_saddle(
    objective: Objective, parameters: Parameters, at: Optimum, curvature: Floats
) -> Optimum | None:
    """Leave a root of zero, where the gradient always vanishes, if a variance should grow."""
    own = slice(parameters.penalties.start)
    values, axes = scaled_axes(curvature[own, own])
    if not len(values) or values[0] > -tolerances.REML_ROUGH:
        return None
    step = np.zeros(len(at.point))
    step[own] = axes[:, 0]
    for share in (0.3, 0.03):
        there = objective(moved := at.point + share * _capped(parameters, at.point, step))
        if there.value < at.evaluation.value - tolerances.REML_STALL:
            return Optimum(moved, there, at.iterations + 1)
    return None


def _onto_boundary(
    objective: Objective, parameters: Parameters, at: Optimum, tolerance: float
) -> Optimum:
    """Put on its bound each root or penalty that the search cannot tell from there."""
    point, here, iterations = at
    slack = max(100 * tolerance, tolerances.REML_STALL)
    is_tiny = (point**2 * np.abs(here.curvature.diagonal()) < slack) & (np.abs(point) < 0.01)
    moved = point.copy()
    for term, place in zip(parameters.terms, parameters.places, strict=True):
        rows, columns = triangle(term.width)
        own = is_tiny[place]
        moved[place][own & own[rows == columns][rows]] = 0.0
    logs = parameters.penalties
    slopes = np.maximum(np.abs(here.gradient), np.abs(here.curvature.diagonal()))[logs]
    is_straight = (point[logs] > parameters.stiff) & (slopes < tolerances.REML_STALL)
    moved[logs][is_straight] = parameters.upper[logs][is_straight]
    if (moved == point).all():
        return at
    there = objective(moved)
    return Optimum(moved, there, iterations) if there.value < here.value + slack else at


def _no_convergence() -> ConvergenceError:
    return ConvergenceError(
        "The search for the variances did not converge. The data may not tell the random terms or "
        "smooths apart from each other or from the errors: drop or simplify one."
    )
