"""Find out exactly which coefficients of a model for classes or counts have no finite estimate.

A cell is a row together with a class it does not belong to. A direction separates if it lowers
some cells' probabilities and raises none. Only cells that are already fitted almost perfectly can
be lowered, so the direction lies in the null space of all the others. Within that small space the
direction of widest margin is found from the few cells nearest the boundary, adding more until no
cell is nearer. Margins are measured against the spread of the log odds, so that the result does
not depend on units, centring or the order of the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import times
from betahat.design.rows import Reduce
from betahat.families.loss import Likelihood, SeparatingDirection, with_baseline
from betahat.families.softmax import softmax_information
from betahat.linalg.cholesky import orthogonalize

# Past this many directions the widest margin is slow to find, and any that separates will do.
_FEW_DIRECTIONS = 150
_MOST_WORK = 2e9  # multiplications spent on telling ±inf from NaN


@dataclass(frozen=True, eq=False)
class Cells:
    """The distinct cells of least margin, as rows in the coordinates of the null space."""

    rows: Floats
    margins: Floats
    keys: Floats  # equal for equal rows
    most: int

    @classmethod
    def of(cls, rows: Floats, margins: Floats, keys: Floats, most: int) -> "Cells":
        """Keep the `most` distinct ones of least margin."""
        best = _least_distinct(margins, keys, most)
        return cls(rows[best], margins[best], keys[best], most)

    def merge(self, other: "Cells") -> "Cells":
        """Choose among the cells of other rows too."""
        margins, keys = np.append(self.margins, other.margins), np.append(self.keys, other.keys)
        return Cells.of(np.vstack([self.rows, other.rows]), margins, keys, self.most)


def _least_distinct(margins: Floats, keys: Floats, most: int) -> Ints:
    distinct = np.unique(keys.round(10), return_index=True)[1]
    return distinct[np.argsort(margins[distinct], kind="stable")[:most]]


@dataclass(frozen=True, eq=False)
class _Space:
    """Directions that may separate, and the means to ask the rows about them."""

    reduce: Reduce
    likelihood: Likelihood
    axes: Floats  # (equations, columns, directions)
    tied: float  # a margin this small is rounding

    @property
    def most(self) -> int:
        return 200 + 4 * int(self.axes.shape[-1])

    def nearest(self, directions: Sequence[Floats]) -> tuple[Cells, ...]:
        """For each direction, find the cells of least margin among those this space can move."""
        ask = partial(_nearest, self.likelihood, self.axes, directions, self.most, self.tied)
        return tuple(self.reduce(ask)) if directions else ()


def _nearest(
    likelihood: Likelihood,
    axes: Floats,
    directions: Sequence[Floats],
    most: int,
    tied: float,
    block: Block,
) -> tuple[Cells, ...]:
    own = likelihood.seen(block).argmax(axis=0)

    def margins(direction: Floats) -> Floats:
        scores = with_baseline(block.dot(axes @ direction))
        return np.asarray(scores[own, np.arange(len(block))] - scores).ravel()

    # A random direction moves every cell that can move, and tells unequal cells apart.
    keys = margins(np.random.default_rng(0).standard_normal((axes.shape[-1],)))
    movable = np.flatnonzero(np.abs(keys) > tied)
    keys, found = keys[movable], []
    with_zeros = np.concatenate([np.zeros((1, *axes.shape[1:])), axes])
    for direction in directions:
        sizes = margins(direction)[movable]
        best = _least_distinct(sizes, keys, most)
        other, rows = np.divmod(movable[best], len(block))
        columns, cells = block.toarray(rows), np.zeros((len(best), axes.shape[-1]))
        for classes, sign in ((own[rows], 1), (other, -1)):
            for k in np.unique(classes[classes > 0]):
                cells[classes == k] += sign * (columns[classes == k] @ with_zeros[k])
        found.append(Cells(cells, sizes[best], keys[best], most))
    return tuple(found)


class Separation(NamedTuple):
    """A separating direction in working columns, and what it leaves to be estimated."""

    limit: SeparatingDirection
    open_direction: SeparatingDirection  # see `LinearModel`
    free: Bools  # the coefficients to go on estimating; the rest stay at zero
    start: Floats  # the same fit of the other rows, with only those coefficients
    pairs: Ints  # (classes, classes): rows of the first class that rule out the second
    n_rows: int
    limits: Callable[[Floats], Floats]  # where linear functions of the coefficients go
    # Removes from coefficients what only the separated rows feel, whatever the columns' coding.
    least: Callable[[Floats], Floats] = np.asarray


def find_separation(
    reduce: Reduce,
    likelihood: Likelihood,
    coef: Floats,
    limit: SeparatingDirection | None,
    noise: Floats,
) -> Separation | None:
    """Look for separation, given (equations, columns) coefficients that are running off.

    `noise` is the rounding in a value of each column, which a mix has even where it should be zero.
    """
    noise = np.tile(noise, len(coef))

    def unsuspected(block: Block) -> Bools:
        return likelihood.possible(block, coef, limit)

    null, _ = _null_space(reduce, unsuspected, noise)
    if not null.shape[1]:
        return None
    everything, total_weight = _mixing(
        reduce, lambda block: np.ones((len(coef) + 1, len(block)), bool)
    )
    metric = everything / total_weight
    axes = _orthonormal(null, metric)
    guess = axes.T @ metric @ coef.ravel()
    tied = max(tolerances.SEPARATION_MARGIN, float(np.linalg.norm(noise @ np.abs(axes))))
    found = _widest_margin(_Space(reduce, likelihood, axes.reshape(*coef.shape, -1), tied), guess)
    if found is None:
        return None
    space, cells, direction, margin = found
    wider = SeparatingDirection(space.axes @ direction, min(margin / 4, max(1e-7, 4 * tied)))

    def count(block: Block) -> tuple[Ints, int]:
        excluded = wider.excluded(block)
        pairs = likelihood.seen(block).astype(np.float64) @ excluded.T
        return pairs.astype(np.int64), int(excluded.any(axis=0).sum())

    null, fixed = _null_space(reduce, lambda block: ~wider.excluded(block), noise)
    start = coef.ravel() - null @ coef.ravel()[fixed]
    limits = partial(_limits, space, cells, direction, orthogonalize(metric).inverse())
    pairs, n_rows = reduce(count)
    axes = _orthonormal(null, metric)
    # A random mix moves whatever any of the axes does.
    drawn = axes @ np.random.default_rng(0).standard_normal(null.shape[1]) / null.shape[1] ** 0.5
    rounding = max(tolerances.SEPARATION_SAME_DIRECTION, 10 * float(noise @ np.abs(drawn)))
    left = sparing(reduce, wider, SeparatingDirection(drawn.reshape(coef.shape), rounding))
    return Separation(
        wider, left, ~fixed, start, pairs, n_rows, limits, lambda x: x - axes @ (x @ metric @ axes)
    )


def _orthonormal(null: Floats, metric: Floats) -> Floats:
    upper = linalg.cholesky(null.T @ metric @ null)
    return np.asarray(linalg.solve_triangular(upper, null.T, trans="T").T)


def sparing(
    reduce: Reduce, limit: SeparatingDirection, drawn: SeparatingDirection
) -> SeparatingDirection:
    """Raise an open direction's tolerance until it is well past the shift of any training row."""
    squares = reduce(lambda block: float(np.square(limit.shifts(drawn, block)).sum()))
    return replace(drawn, tolerance=max(drawn.tolerance, 10 * squares**0.5))


def _mixing(reduce: Reduce, possible: Callable[[Block], Bools]) -> tuple[Floats, float]:
    """Return the Hessian when each row's possible classes have equal shares, and its weight."""

    def summarize(block: Block) -> tuple[Any, float]:
        marks, weights = possible(block), times(block.counts, block.trials)
        total_weight = len(block) if weights is None else weights.sum()
        # Powers of two add up exactly. The rounding of many thirds would blur the null space.
        shares = marks / np.exp2(np.log2(marks.sum(axis=0)).round())
        return softmax_information(block, shares, weights), float(total_weight)

    summary, total_weight = reduce(summarize)
    return summary.matrix(), total_weight


def _null_space(
    reduce: Reduce, possible: Callable[[Block], Bools], noise: Floats
) -> tuple[Floats, Bools]:
    """Return the directions that leave the odds among possible classes alone, and their pivots."""
    hessian, total_weight = _mixing(reduce, possible)
    found = orthogonalize(
        hessian, tolerance=lambda mixes, _: noise @ np.abs(mixes) * total_weight**0.5
    )
    return found.combinations[:, ~found.independent], ~found.independent


def _widest_margin(space: _Space, guess: Floats) -> tuple[_Space, Floats, Floats, float] | None:
    """Return the space that separates, the cells met, the best direction and its margin."""
    guess = guess / (np.linalg.norm(guess) or 1.0)
    closest = space.nearest([guess])[0]
    cells, asked = closest.rows, guess
    if len(guess) > _FEW_DIRECTIONS and len(cells) and closest.margins[0] > 100 * space.tied:
        return space, cells, guess, float(closest.margins[0])
    for _ in range(tolerances.SEPARATION_MOST_ROUNDS + space.axes.shape[-1]):
        if not len(cells):
            return None
        shares = _nearest_point(cells)
        leaning = cells[shares > space.tied / 10 * shares.max()]
        if np.linalg.norm(shares @ cells) < space.tied * shares.sum():
            # These cells pull against each other, so no separating direction moves any of them.
            rest = linalg.null_space(leaning, rcond=space.tied)
            if not rest.shape[1]:
                return None
            space = replace(space, axes=space.axes @ rest)
            cells, guess = cells @ rest, guess @ rest
            cells = cells[np.linalg.norm(cells, axis=1) > 10 * space.tied]
            cells = cells if len(cells) else space.nearest([guess])[0].rows
            continue
        direction = linalg.lstsq(leaning, np.ones(len(leaning)), 1e-12, lapack_driver="gelsy")[0]
        direction /= np.linalg.norm(direction)
        margin = float((cells @ direction).min())
        if not np.array_equal(direction, asked):  # with a single direction, the guess was right
            closest, asked = space.nearest([direction])[0], direction
        nearer = closest.margins < margin * (1 - 1e-6)
        if not nearer.any():
            return (space, cells, direction, margin) if margin > space.tied else None
        cells = np.vstack([cells, closest.rows[nearer]])
    return None


def _nearest_point(cells: Floats) -> Floats:
    """Return the shares that mix the cells into the point of their hull nearest the origin."""
    lifted = np.vstack([cells.T, np.ones(len(cells))])
    target = np.append(np.zeros(cells.shape[1]), 1.0)
    shares, plain = _plain_fit(lifted, target[:, None])
    return shares[:, 0] if plain[0] else _nonnegative_fit(lifted, target)


def _plain_fit(matrix: Floats, targets: Floats) -> tuple[Floats, Bools]:
    """Solve least squares for each column of `targets`, and mark where no share is negative.

    With thousands of levels that lack events this is the non-negative solution, found far sooner.
    """
    if matrix.shape[1] > len(matrix):
        return np.zeros((matrix.shape[1], targets.shape[1])), np.zeros(targets.shape[1], bool)
    shares = linalg.lstsq(matrix, targets, 1e-12, lapack_driver="gelsy")[0]
    return shares, np.asarray((shares >= -1e-12 * np.abs(shares).max(axis=0)).all(axis=0))


def _nonnegative_fit(matrix: Floats, target: Floats) -> Floats:
    from scipy.optimize import nnls

    return np.asarray(nnls(matrix, target, maxiter=50 * max(matrix.shape) + 100)[0])


def _limits(
    space: _Space, cells: Floats, direction: Floats, spread: Floats, functions: Floats
) -> Floats:
    """For each row of `functions`: 0 if it stays finite, else ±inf, or NaN if the sign is open."""
    moves = functions @ space.axes.reshape(len(spread), -1)
    lengths = np.linalg.norm(moves, axis=1)
    furthest = np.sqrt(np.einsum("ij,ij->i", functions @ spread, functions))
    shares = lengths / np.where(furthest > 0, furthest, 1.0)
    endless = shares > min(10 * space.tied, shares.max() / 100)
    signs = np.sign(moves[endless] @ direction)
    targets = moves[endless] * (signs / lengths[endless])[:, None]
    result = np.zeros(len(functions))
    result[endless] = np.where(_never_negative(space, cells, targets) & (signs != 0), signs, np.nan)
    result[endless] *= np.inf
    return result


def _never_negative(space: _Space, cells: Floats, targets: Floats) -> Bools:
    """Mark the linear functions that are shown to be positive in every separating direction.

    That is so just if a function is a non-negative mix of cells. If it is no mix of the cells met,
    what is left over is a direction that makes it negative, which either separates too or shows
    more cells. Functions still undecided when the work allowed is spent are left unmarked.
    """
    shares, plain = _plain_fit(cells.T, targets.T)
    certain = plain & (
        np.linalg.norm(shares.T @ cells - targets, axis=1) < tolerances.SEPARATION_SAME_DIRECTION
    )
    # The usual case, a level without events, is a cell by itself.
    certain |= (targets @ cells.T / np.linalg.norm(cells, axis=1)).max(
        axis=1
    ) > 1 - tolerances.SEPARATION_SAME_DIRECTION**2
    pending, work = ~certain, 0.0
    while pending.any() and work < _MOST_WORK:
        witnesses, waiting = [], pending.copy()
        while waiting.any() and work < _MOST_WORK:
            index = int(waiting.argmax())
            mix = _nonnegative_fit(cells.T, targets[index])
            work += cells.size * (10.0 + np.count_nonzero(mix))
            left = mix @ cells - targets[index]
            if (size := np.linalg.norm(left)) < tolerances.SEPARATION_SAME_DIRECTION:
                certain[index], pending[index] = True, False
            else:
                witnesses.append(left / size)
                waiting &= targets @ witnesses[-1] > -tolerances.SEPARATION_SAME_DIRECTION
            waiting[index] = False
        work += _MOST_WORK / tolerances.SEPARATION_MOST_ROUNDS
        for witness, closest in zip(witnesses, space.nearest(witnesses), strict=True):
            against = closest.rows[closest.margins < -tolerances.SEPARATION_SAME_DIRECTION][:50]
            cells = np.vstack([cells, against])
            if not len(against):
                pending &= targets @ witness > -tolerances.SEPARATION_SAME_DIRECTION / 2
    return np.asarray(certain)
