"""Choose among planes of equal pinball loss: the one with the least sum of squared residuals.

That plane is unique, and depends neither on the order of the rows nor on the coding of the columns.
The solutions are the planes that stay on a vertex's firm rows, and take no other row across.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Block
from betahat.design.rows import Reduce
from betahat.solvers.quantile.problem import Held, Plane, Problem
from betahat.solvers.quantile.search import Optimum


@dataclass(frozen=True, eq=False)
class _Walls:
    """Bounds on a move z among the solutions: `normals @ z <= room`."""

    normals: Floats
    room: Floats
    times: Floats  # the share of some move at which each is met

    def merge(self, other: "_Walls") -> "_Walls":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Walls(*map(np.concatenate, pairs)).first()

    def first(self) -> "_Walls":
        """Keep those that are met soonest."""
        kept = self.times.argsort()[: tuning.QUANTILE_NEAR_ROWS]
        return _Walls(self.normals[kept], self.room[kept], self.times[kept])


@dataclass(frozen=True, eq=False)
class _Face:
    """The solutions: `corner`, plus a move along `axes` that no row bars."""

    problem: Problem
    corner: Floats
    axes: Floats  # (columns, directions), orthonormal once whitened
    plane: Plane

    def walls(self, held: Held, sides: Floats, move: Floats) -> _Walls:
        """Return the first rows that a move would take across."""
        scales = sides / held.lengths
        room = np.maximum(scales * (held.y - held.x.dot(self.corner)), 0.0)
        advance = scales * held.x.dot(self.axes @ move)
        met = np.flatnonzero(advance > room + tolerances.QUANTILE_PARALLEL * np.linalg.norm(move))
        met = met[(room[met] / advance[met]).argsort()[: tuning.QUANTILE_NEAR_ROWS]]
        normals = held.x.take(met).dot(self.axes.T).T * scales[met, None]
        return _Walls(normals, room[met], room[met] / advance[met])

    def walls_in(self, held: Floats, move: Floats, block: Block) -> _Walls:
        """Do as `walls` for a block. It skips the rows already `held`, known by their jitter."""
        seen = self.problem.see(block)
        sides = np.where(self.plane.residuals(seen, block.dot) < 0, -1.0, 1.0)
        crossed = np.flatnonzero(sides * (seen.y - block.dot(self.corner + self.axes @ move)) < 0)
        crossed = crossed[~np.isin(seen.jitter[crossed], held)]
        return self.walls(seen.hold(crossed), sides[crossed], move)


def chosen_solution(
    problem: Problem, reduce: Reduce, optimum: Optimum, *, judge: bool
) -> tuple[Floats, bool]:
    """Return the coefficients; and with `judge`, whether any others have the same loss."""
    held, vertex = optimum.held, optimum.vertex
    through, y = held.x.take(vertex.through), held.y[vertex.through]
    factors = linalg.lu_factor(through.toarray())
    corner = linalg.lu_solve(factors, y)
    corner += linalg.lu_solve(factors, y - through.dot(corner))
    if not vertex.loose.any():
        return corner, False
    firm = through.dot(problem.whiten.T).T[~vertex.loose]
    whitened = linalg.qr(firm.T)[0][:, len(firm) :]
    face = _Face(problem, corner, problem.whiten @ whitened, optimum.plane)
    nearest = partial(_nearest, face, reduce, optimum)
    move = nearest(np.linalg.solve(problem.whiten, problem.least_squares - corner) @ whitened)
    coef = corner + face.axes @ move
    if not judge:
        return coef, False
    # If there is room to move at all, there is some along any one line or against it.
    line = np.random.default_rng(0).normal(size=len(move))
    line *= problem.typical / problem.length(line)
    least = 1e2 * tolerances.QUANTILE_JITTER * problem.typical
    has_room = (problem.length(nearest(way * line)) > least for way in (1, -1))
    return coef, problem.length(move) > least or any(has_room)


def _nearest(face: _Face, reduce: Reduce, optimum: Optimum, aim: Floats) -> Floats:
    """Return the allowed move nearest to `aim`, adding the rows that bar it as they are found."""
    held, vertex = optimum.held, optimum.vertex
    normals, room, move = np.empty((0, len(aim))), np.empty(0), aim
    for _ in range(limits.QUANTILE_PASSES + len(aim)):
        if np.linalg.norm(move) <= tolerances.QUANTILE_SUM_ROUNDING * np.linalg.norm(aim):
            return np.zeros(len(aim))
        found = face.walls(held, vertex.sides, move)
        if not (len(found.room) or optimum.is_complete):
            found = reduce(partial(face.walls_in, held.jitter, move))
        if not len(found.room):
            return move
        normals, room = np.vstack([normals, found.normals]), np.append(room, found.room)
        before, move = move, _project(aim, normals, room)
        if np.linalg.norm(move - before) <= tolerances.QUANTILE_SUM_ROUNDING * np.linalg.norm(aim):
            return move
    raise ConvergenceError(
        "The quantile fit has many solutions, and could not choose one. Change tau slightly."
    )


def _project(aim: Floats, normals: Floats, room: Floats) -> Floats:
    """Project on `normals @ z <= room`. Non-negative least squares tells which bounds hold it."""
    from scipy.optimize import nnls

    system = np.vstack([-normals.T, (normals @ aim - room) / np.linalg.norm(aim)])
    active = nnls(system, np.eye(len(system))[-1], maxiter=30 * sum(system.shape))[0] > 0
    left, sizes, right = np.linalg.svd(normals[active])
    rank = np.count_nonzero(sizes > tolerances.QUANTILE_PARALLEL)
    onto = (room[active] @ left[:, :rank] / sizes[:rank]) @ right[:rank]
    return np.asarray(onto + right[rank:] @ aim @ right[rank:])
