"""Find the plane of least pinball loss, holding only some of the rows.

A pass sums the loss's exact gradient at a plane. It keeps every row near the plane, and a sample of
the others that thins with distance. The simplex method then minimises the loss that has this
gradient and these rows' kinks. Once a step passes no row that was left out, it is the solution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.design import Block
from betahat.design.rows import Reduce
from betahat.solvers.quantile.interior import firmest_rows, near_solution
from betahat.solvers.quantile.problem import Held, Plane, Problem
from betahat.solvers.quantile.simplex import UnitRows, Vertex, best_vertex

_THINNING = 4.0  # each band holds this many times the rows of the last, at a rate as much lower
_BANDS = 18
_CLOSE = 1e-7  # as a share of the response; an interior point is nearer, and the jitter far less
_SHORT_STEP = 1e-3  # as a share of the response, of which the rounding is well within the jitter


class Optimum(NamedTuple):
    """A solution, with the rows near it."""

    held: Held
    vertex: Vertex
    plane: Plane  # that of the jittered responses
    is_complete: bool  # all the rows are held


class _Probe(NamedTuple):
    """What a pass is to look at."""

    tau: float
    plane: Plane
    above: Floats  # the distances at which each band ends
    below: Floats


class _Look(NamedTuple):
    """What a pass saw."""

    pull: Floats
    held: list[Held]
    residuals: list[Floats]  # as the pass rounded them, so that their signs are those in `pull`


@dataclass
class _Search:
    """The progress of one quantile."""

    tau: float
    plane: Plane
    held: Held
    near: int  # how many rows to hold on each side before thinning
    stride: float = np.inf  # the length of the last step
    optimum: Optimum | None = None


def optima(
    problem: Problem, reduce: Reduce, taus: Sequence[float]
) -> tuple[Problem, list[Optimum]]:
    """Solve for each quantile. They share every pass."""
    near = max(tuning.QUANTILE_NEAR_ROWS, tuning.QUANTILE_NEAR_ROWS_A_COLUMN * problem.width)
    rate = tuning.QUANTILE_START_MULTIPLE * near / problem.n_rows
    rate = 1.0 if rate > 0.5 else rate
    problem, held = problem.scaled_to(Held.joined(reduce(partial(_sample, problem, rate))))
    plane, searches = Plane(*np.zeros((2, problem.width))), []
    rows, vertex = _simplex_rows(problem, held), None
    for tau in taus:
        start = vertex.through if vertex else None
        if problem.width >= tuning.QUANTILE_GUIDED_COLUMNS:
            step, start = _guided(problem, held, plane.residuals(held, held.x.dot), tau)
            plane = Plane(plane.coarse + step, plane.fine)
        for _ in range(1 + (rate == 1)):  # a second run sheds the rounding of a distant start
            residuals = plane.residuals(held, held.x.dot) / held.lengths
            if not (vertex := best_vertex(rows, residuals, tau, start=start)):
                break
            plane, start = problem.moved(plane, vertex.step), vertex.through
            if problem.length(vertex.step) < _SHORT_STEP * problem.typical:
                break
        optimum = Optimum(held, vertex, plane, True) if vertex and rate == 1 else None
        searches.append(_Search(tau, plane, held, near, optimum=optimum))
    for _ in range(limits.QUANTILE_PASSES):
        if not (active := [search for search in searches if not search.optimum]):
            return problem, [search.optimum for search in searches if search.optimum]
        probes = list(map(_probe, active))
        looks = reduce(partial(_look, problem, probes))
        for search, probe, look in zip(active, probes, looks, strict=True):
            _advance(problem, search, probe, look)
    raise ConvergenceError(
        f"The quantile fit did not settle in {limits.QUANTILE_PASSES} passes. Use fewer terms, or "
        "merge rare levels with lump=."
    )


def _simplex_rows(problem: Problem, held: Held) -> UnitRows:
    """Whiten some rows and scale them to unit length, using any zeros of factors."""
    whiten, weights = problem.whiten, held.weights * held.stands_for * held.lengths
    x, lengths = held.x, held.lengths
    axes = whiten / np.linalg.norm(whiten, axis=1, keepdims=True)
    if not problem.skips_zeros(x):
        unit = (x.dot(whiten.T) / lengths).T
        return UnitRows(weights, unit.__getitem__, unit.dot, lambda v, rows: v @ unit[rows], axes)

    def whitened(rows: Floats) -> Floats:
        used = np.flatnonzero(rows.any(axis=0))
        return rows[:, used] @ whiten[used]

    def take(rows: Ints) -> Floats:
        return whitened(x.toarray(rows) / lengths[rows, None])

    def total(values: Floats, rows: Ints | slice) -> Floats:
        return np.asarray(whitened(x.take(rows).tdot(values[None] / lengths[rows]))[0])

    return UnitRows(weights, take, lambda v: x.dot(whiten @ v) / lengths, total, axes)


def _guided(
    problem: Problem, held: Held, residuals: Floats, tau: float, pull: Floats | None = None
) -> tuple[Floats, Ints]:
    """Return a step to near the solution, and the rows that it is likely to pass through."""
    x, weights = held.x, held.weights * held.stands_for
    others = np.zeros(x.width) if pull is None else pull - x.tdot(weights * (tau - (residuals < 0)))
    step, firmness = near_solution(x, residuals, weights, tau, others)
    # Only their jitter tells tied rows apart, which shows once the other rows are drawn close.
    left, close = residuals - x.dot(step), _CLOSE * problem.typical
    if np.count_nonzero(np.abs(left) < close) > 2 * x.width:
        finer, firmness = near_solution(x, left.clip(-close, close), weights, tau, others)
        step += finer
    return step, firmest_rows(x, held.lengths, firmness, np.linalg.norm(problem.whiten, axis=1))


def _advance(problem: Problem, search: _Search, probe: _Probe, look: _Look) -> None:
    """Step to the minimum that a pass suggests. If steps do not shrink, hold more rows."""
    search.held = held = Held.joined(look.held)
    rows, residuals, start = _simplex_rows(problem, held), np.concatenate(look.residuals), None
    if problem.width >= tuning.QUANTILE_GUIDED_COLUMNS:
        start = _guided(problem, held, residuals, search.tau, look.pull)[1]
    pull = look.pull @ problem.whiten
    vertex = best_vertex(rows, residuals / held.lengths, search.tau, pull=pull, start=start)
    before, search.stride = search.stride, float(np.linalg.norm(vertex.step)) if vertex else np.inf
    if search.stride >= before / 2:
        search.near *= 2
    if vertex:
        search.plane = problem.moved(search.plane, vertex.step)
        # No row's distance changes by more than the step's length.
        if search.stride < min(probe.above[0], probe.below[0]):
            search.optimum = Optimum(held, vertex, search.plane, len(held.y) == problem.n_rows)


def _probe(search: _Search) -> _Probe:
    """Judge from the rows last held where the bands around the new plane end."""
    held = search.held
    distances = search.plane.residuals(held, held.x.dot) / held.lengths
    order = distances.argsort()
    distances, counts = distances[order], held.stands_for[order]
    zero, sizes = distances.searchsorted(0.0), search.near * _THINNING ** np.arange(_BANDS - 1)

    def ends(outwards: Floats, counts: Floats) -> Floats:
        places = np.append(counts.cumsum().searchsorted(sizes), len(counts))
        return np.asarray(np.append(outwards, np.inf)[places])

    above = ends(distances[zero:], counts[zero:])
    below = ends(-distances[:zero][::-1], counts[:zero][::-1])
    return _Probe(search.tau, search.plane, above, below)


def _sample(problem: Problem, rate: float, block: Block) -> list[Held]:
    seen = problem.see(block)
    chances = np.minimum(rate * problem.importance(seen), 1.0)
    chosen = np.flatnonzero(seen.draws < chances)
    return [seen.hold(chosen, chances[chosen])]


def _look(problem: Problem, probes: Sequence[_Probe], block: Block) -> tuple[_Look, ...]:
    seen = problem.see(block)
    importance = problem.importance(seen)
    # The farthest band in which each row would be kept.
    reach = (np.log(importance / seen.draws) / np.log(_THINNING)).astype(np.intp)
    planes = Plane._make(map(np.array, zip(*(probe.plane for probe in probes), strict=True)))
    residuals = planes.residuals(seen, block.dot)
    slopes = np.array([[probe.tau] for probe in probes]) - (residuals < 0)
    slopes *= seen.weights
    looks = []
    for probe, own, pull in zip(probes, residuals, block.tdot(slopes), strict=True):
        distances = own / seen.lengths
        kept = np.flatnonzero(
            (distances <= probe.above.take(reach, mode="clip"))
            & (distances >= (-probe.below).take(reach, mode="clip"))
        )
        near = distances[kept]
        bands = np.maximum(probe.above.searchsorted(near), probe.below.searchsorted(-near))
        held = seen.hold(kept, np.minimum(importance[kept] / _THINNING**bands, 1.0))
        looks.append(_Look(pull, [held], [own[kept]]))
    return tuple(looks)
