"""Profile likelihood intervals for standard deviations and correlations.

Each is a function g of the search's coordinates. Whatever minimises the criterion plus a
quadratic in g lies on g's profile, and the quadratic's slope there is the profile's. So the usual
search traces it, and Newton's method finds where the signed root reaches its critical value.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, require_share
from betahat.solvers.reml import search
from betahat.solvers.reml.estimate import Surface
from betahat.solvers.reml.parameters import Derivatives, triangle
from betahat.solvers.reml.search import Evaluation

# Gives g, on a scale with no bounds, with its derivatives. It is not finite on a boundary.
Measure: TypeAlias = Callable[[Floats], Evaluation]


def variance_intervals(surface: Surface, level: float) -> tuple[list[Floats], Floats | None]:
    """Return intervals for each random term, and for the errors' standard deviation if it has one.

    A term's are (k, k, 2): standard deviations on the diagonal, and correlations off it. An end
    that cannot be traced is NaN.
    """
    require_share("level", level)
    ends = partial(_ends, surface, surface.objective(surface.point), special.ndtri(0.5 + level / 2))
    terms = []
    for index, term in enumerate(surface.parameters.terms):
        own = np.empty((term.width, term.width, 2))
        for i in range(term.width):
            own[i, i] = np.exp(ends(partial(_of_covariance, surface, index, i, i)))
            for j in range(i):
                # Where a variance may be zero, its correlations may be anything.
                is_free = own[i, i, 0] == 0 or own[j, j, 0] == 0
                measure = partial(_of_covariance, surface, index, i, j)
                own[i, j] = own[j, i] = (-1, 1) if is_free else np.tanh(ends(measure))
        terms.append(own)
    return terms, np.exp(ends(_log_sigma)) if surface.has_dispersion else None


def _log_sigma(point: Floats) -> Evaluation:
    n = len(point)
    return Evaluation(point[-1] / 2, np.eye(n)[-1] / 2, np.zeros((n, n)))


@np.errstate(divide="ignore", invalid="ignore")
def _of_covariance(surface: Surface, index: int, i: int, j: int, point: Floats) -> Evaluation:
    """Measure the log of a standard deviation, or Fisher's z of a correlation."""
    parameters, to_user = surface.parameters, surface.to_user[index]
    term, root = parameters.terms[index], to_user @ parameters.term_roots(point)[index]
    covariance = root @ root.T
    slopes = np.zeros(covariance.shape)
    if i == j:
        value, slopes[i, i] = np.log(covariance[i, i]) / 2, 0.5 / covariance[i, i]
    else:
        both = np.sqrt(covariance[i, i] * covariance[j, j])
        correlation = np.clip(covariance[i, j] / both, -1, 1)
        slopes[i, j] = slopes[j, i] = 0.5 / both
        slopes[[i, j], [i, j]] = -correlation / (2 * covariance.diagonal()[[i, j]])
        value, slopes = np.arctanh(correlation), slopes / (1 - correlation**2)
    gradients = tuple(np.zeros((k, k)) for k in parameters.widths)
    gradients[term.factor][term.effects, term.effects] = to_user.T @ slopes @ to_user
    flat, n = tuple(np.zeros((k,) * 4) for k in parameters.widths), len(parameters.roots)
    own = parameters.chain(point, Derivatives(gradients, flat, np.zeros(n), np.zeros((n, n))))
    gradient, curvature = (np.pad(part, (0, len(point) - parameters.size)) for part in own)
    if i == j and surface.has_dispersion:
        value, gradient[-1] = value + point[-1] / 2, 0.5
    return Evaluation(value, gradient, curvature)


def _ends(surface: Surface, best: Evaluation, critical: float, measure: Measure) -> Floats:
    parameters, start = surface.parameters, surface.point.copy()
    for term, place in zip(parameters.terms, parameters.places, strict=True):
        on_diagonal = place.start + np.flatnonzero(np.equal(*triangle(term.width)))
        least = 0.5 / np.sqrt(1 + np.abs(best.curvature.diagonal()[on_diagonal]))
        own = start[on_diagonal]  # moved off any boundary, where g is infinite
        start[on_diagonal] = np.where(np.abs(own) < least, np.copysign(least, own), own)
    trace = partial(_end, surface, best, critical, measure, start)
    return np.array([trace(-1), trace(1)])


def _end(
    surface: Surface, best: Evaluation, critical: float, measure: Measure, point: Floats, sign: int
) -> float:
    """Find one end. Within, g is multiplied by `sign`, so that the search is always upwards."""
    inner, outer = sign * measure(surface.point).value, np.inf
    first = measure(point)
    edge = sign * first.value + tolerances.PROFILE_LOG_RANGE
    if inner > edge:
        return sign * np.inf
    inner = -np.inf if np.isnan(inner) else inner
    values, axes = search.scaled_axes(best.curvature)
    variance = 2 * np.square(first.gradient @ axes) @ (1 / np.maximum(np.abs(values), 1e-6))
    rate = max(variance**-0.5, critical)  # of the signed root in g
    aim, expected = max(inner, sign * first.value) + critical / rate, critical
    for _ in range(tolerances.MOST_VARIANCE_PROFILE_STEPS):
        pull, stiffness = 2 * expected * rate, 4 * (rate + 1) ** 2
        held = partial(_held, surface, measure, sign * aim, sign * pull, stiffness)
        try:
            found = search.minimize(held, surface.parameters, point, tolerances.PROFILE_DECREASE)
        except ConvergenceError:
            break
        point, (value, at) = found.point, found.evaluation.state
        at, root = sign * at, np.sqrt(max(value - best.value, 1e-12))
        rate = max((pull - 2 * stiffness * (at - aim)) / (2 * root), 1e-3)
        step = (critical - root) / rate
        if abs(critical - root) < tolerances.PROFILE_MISS and abs(step) < 0.01:
            return float(sign * (at + step))
        inner, outer = (max(at, inner), outer) if root < critical else (inner, min(at, outer))
        if inner > edge:
            return sign * np.inf
        aim = at + np.clip(step, -1, 1)
        if not inner < aim < outer and np.isfinite(outer - inner):
            aim = (inner + outer) / 2
        expected = max(root + rate * (aim - at), 0.0)
    return np.nan


def _held(
    surface: Surface, measure: Measure, aim: float, pull: float, stiffness: float, point: Floats
) -> Evaluation:
    """Return the criterion less `pull` times g, with a spring that holds g near `aim`."""
    g = measure(point)
    if not np.isfinite(g.value) or not np.isfinite((own := surface.objective(point)).value):
        return search.IMPOSSIBLE
    miss = g.value - aim
    force = 2 * stiffness * miss - pull
    return Evaluation(
        own.value + (stiffness * miss - pull) * miss,
        own.gradient + force * g.gradient,
        own.curvature + force * g.curvature + 2 * stiffness * np.outer(g.gradient, g.gradient),
        state=(own.value, g.value),
    )
