"""Find the rows that one equation separates, with the help of absorbed fixed effects.

As in `separation`, the direction must leave alone every row that is not yet fitted almost
perfectly. There may be far too many such directions to list, so the estimates that are running off
are projected on them, by a regression on those rows. Any row that the result moves the wrong way
joins the regression, until none does. What is then left is a proof of separation. From it and a few
other such directions, `separation` then finds the one of widest margin.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import indicator_matrix
from betahat.families.loss import Likelihood, SeparatingDirection
from betahat.linalg.cholesky import OrderedCholesky, orthogonalize, symmetric_product
from betahat.solvers.absorb.absorbing import ByLevel
from betahat.solvers.absorb.within import (
    Projection,
    less_effects,
    project,
    with_columns,
    within_columns,
)
from betahat.solvers.basis import Basis
from betahat.solvers.separation import Cells, Separation, find_separation, sparing

# The search for a coefficient's sign uses this many separated rows, this many random directions
# of effects that cancel in the others, and coefficients up to this size.
_MOST_CELLS, _N_PROBES, _LARGEST = 5_000, 16, 1e5


@dataclass(frozen=True, eq=False)
class WithinColumns:
    """Working columns less a regression on the fixed effects, which keeps them small."""

    basis: Basis
    regression: ByLevel  # with one more column, which is not used

    def of(self, block: Block) -> Floats:
        """Return (columns, rows): ones, those columns, and one to overwrite."""
        return within_columns(self.basis, self.regression, block)

    def direction(self, slopes: Floats, effects: tuple[Floats, ...]) -> SeparatingDirection:
        """Express coefficients of those columns, and effects, in the design's columns."""
        pairs = zip(effects, self.regression, strict=True)
        own = tuple(np.append(values - fitted[:, :-1] @ slopes, 0.0) for values, fitted in pairs)
        return SeparatingDirection(
            self.basis.to_design(slopes)[None], tolerances.ABSORB_SEPARATION_TIED, own
        )


class _Regression(NamedTuple):
    """A regression, over some rows, of a direction's scores on the columns and effects."""

    projection: Projection
    orthogonal: OrderedCholesky  # of the columns less their effects, then the scores
    sizes: Floats  # the root mean square of each column, over all the rows
    n_left_out: int

    @property
    def null(self) -> Floats:
        """The mixes of columns that the effects explain in those rows, as (columns, mixes)."""
        held = np.flatnonzero(~self.orthogonal.independent[:-1])
        null = self.orthogonal.combinations_of(held)[:-1]
        return np.asarray(null / np.linalg.norm(null * self.sizes[:, None], axis=0))


class _Null(NamedTuple):
    """Directions that move only separated rows: mixes of columns, then effects that cancel."""

    slopes: Floats  # (columns, directions)
    effects: ByLevel  # to be subtracted

    @classmethod
    def of(cls, rows: Rows, limit: SeparatingDirection, fitted: _Regression) -> "_Null":
        null, regression = fitted.null, fitted.projection.effects
        cancelling = _cancelling_effects(rows, limit, [len(own) for own in regression])
        pairs = zip((own[:, :-1] @ null for own in regression), cancelling, strict=True)
        return cls(np.pad(null, [(0, 0), (0, _N_PROBES)]), tuple(map(np.hstack, pairs)))


def find_absorbed_separation(
    rows: Rows,
    likelihood: Likelihood,
    columns: WithinColumns,
    estimates: SeparatingDirection,
    guess: SeparatingDirection,
) -> Separation | None:
    """Look for separation near `guess`, in the rows that `estimates` fit almost perfectly.

    The limit found is in the design's columns, and the start is left empty.
    """
    keep = partial(_unsuspected, likelihood, estimates)
    if not rows.reduce(partial(_n_left_out, keep)):
        return None
    limit = guess
    for _ in range(tolerances.ABSORB_SEPARATION_MOST_ROUNDS):
        fitted = _regress(rows, columns, limit, keep)
        shares = fitted.orthogonal.explaining_last
        effects = tuple(-(own @ shares) for own in fitted.projection.effects)
        limit = added(limit, columns.direction(shares[:-1], effects))
        limit = replace(
            limit,
            tolerance=tolerances.ABSORB_SEPARATION_TIED
            + tolerances.ABSORB_SEPARATION_ROUNDING * fitted.projection.squares[-1] ** 0.5,
        )
        pairs = rows.reduce(partial(_count, likelihood, limit))
        n_rows = int(pairs[0, 1] + pairs[1, 0])
        if not n_rows:
            return None
        keep = partial(_not_separated, likelihood, limit)
        if n_rows == fitted.n_left_out and not pairs.trace():
            null, free = _Null.of(rows, limit, fitted), fitted.orthogonal.independent[:-1]
            limits = partial(_limits, rows, columns, limit, fitted, null)
            widest, left = _widest(rows, likelihood, columns, limit, null)
            return Separation(widest, left, free, np.empty(0), pairs, n_rows, limits)
    return None


def _widest(
    rows: Rows,
    likelihood: Likelihood,
    columns: WithinColumns,
    limit: SeparatingDirection,
    null: _Null,
) -> tuple[SeparatingDirection, SeparatingDirection]:
    """Return the direction of widest margin among mixes of `null` and `limit`, and an open one.

    `limit` itself has an arbitrary share of `null`, which would send open rows to a limit too.
    """
    width = null.slopes.shape[1] + 1

    def as_columns(block: Block) -> Block:
        moves = less_effects(null.slopes.T @ columns.of(block)[1:-1], null.effects, block.absorbed)
        moves = np.vstack([moves, limit.scores(block)]) * limit.excluded(block).any(axis=0)
        return with_columns(block, np.vstack([block.ones, moves, block.ones]))

    shown = rows.map_blocks(as_columns, 2 * (width + len(null.slopes)))
    rounding = np.append(np.full(width - 1, tolerances.ABSORBED_COLUMN), limit.tolerance)
    summary, n_rows = shown.reduce(lambda block: (block.gram(), len(block)))
    gram = summary.matrix()
    factored = orthogonalize(gram, 0, lambda mixes, _: rounding @ np.abs(mixes) * n_rows**0.5)
    kept = np.flatnonzero(factored.independent)
    known = SeparatingDirection(factored.solve(gram[-1])[None, kept], limit.tolerance)
    reduce = shown.map_blocks(partial(Block.select, columns=kept)).cached_reduce()
    found = find_separation(reduce, likelihood, known.direction, known, np.zeros(len(kept)))
    if found is None:  # the margin is too fine to widen
        return limit, limit

    def in_design(mix: SeparatingDirection, square: float) -> SeparatingDirection:
        shares = np.zeros(width)
        shares[kept] = mix.direction[0]
        shares *= np.sqrt(square / (shares @ gram @ shares))
        effects = tuple(-(own @ shares[:-1]) for own in null.effects)
        return added(columns.direction(null.slopes @ shares[:-1], effects), limit, shares[-1])

    widest = replace(in_design(found.limit, gram[-1, -1]), tolerance=limit.tolerance)
    return widest, sparing(rows.reduce, widest, in_design(found.open_direction, n_rows))


def added(
    limit: SeparatingDirection, other: SeparatingDirection, multiple: float = 1.0
) -> SeparatingDirection:
    """Add a multiple of one direction to another."""
    effects = tuple(a + multiple * b for a, b in zip(limit.effects, other.effects, strict=True))
    return SeparatingDirection(
        limit.direction + multiple * other.direction, limit.tolerance, effects
    )


def _unsuspected(likelihood: Likelihood, estimates: SeparatingDirection, block: Block) -> Bools:
    eta = estimates.scores(block)[0] + (0.0 if block.offset is None else block.offset)
    possible = likelihood.possible(replace(block, offset=eta), np.zeros((1, block.width)), None)
    return np.asarray(possible.all(axis=0))


def _not_separated(likelihood: Likelihood, limit: SeparatingDirection, block: Block) -> Bools:
    return np.asarray(~(limit.excluded(block) & ~likelihood.seen(block)).any(axis=0))


def _n_left_out(keep: Callable[[Block], Bools], block: Block) -> int:
    return int(np.count_nonzero(~keep(block)))


def _count(likelihood: Likelihood, limit: SeparatingDirection, block: Block) -> Ints:
    """Count the rows that rule out each outcome: on the diagonal, those in which it is seen."""
    excluded, seen = limit.excluded(block), likelihood.seen(block)
    wrong, right = (excluded & seen).sum(axis=1), (excluded & ~seen).sum(axis=1)
    return np.array([[wrong[0], right[1]], [right[0], wrong[1]]])


def _only(keep: Bools, dense: Floats, block: Block) -> Block:
    return replace(block, dense=dense, weights=keep.astype(np.float64), counts=None)


def _regress(
    rows: Rows, columns: WithinColumns, limit: SeparatingDirection, keep: Callable[[Block], Bools]
) -> _Regression:
    def with_scores(block: Block) -> Block:
        dense = columns.of(block)
        dense[-1] = limit.scores(block)[0]
        return _only(keep(block), dense, block)

    shown = rows.map_blocks(with_scores, 2 * columns.basis.rank)
    projection = project(shown, [len(own) for own in columns.regression])
    effects = projection.effects

    def products(block: Block) -> tuple[Floats, Floats, int, int]:
        assert block.weights is not None
        values = block.dense[1:]
        squares = np.einsum("ij,ij->i", values, values)
        left = symmetric_product(less_effects(values, effects, block.absorbed), block.weights)
        return left, squares, len(block), len(block) - int(block.weights.sum())

    left, squares, n_rows, n_left_out = shown.reduce(products)
    noise = tolerances.ABSORBED_COLUMN * np.sqrt(squares)
    orthogonal = orthogonalize(left, 1, lambda mixes, _: noise @ np.abs(mixes))
    return _Regression(projection, orthogonal, np.sqrt(squares[:-1] / n_rows), n_left_out)


def _limits(
    rows: Rows,
    columns: WithinColumns,
    limit: SeparatingDirection,
    fitted: _Regression,
    directions: _Null,
    contrasts: Floats,
) -> Floats:
    """For each row of `contrasts`: 0 if it stays finite, else ±inf, or NaN if the sign is open.

    The sign is open if the same rows can be separated with the contrast held at zero.
    """
    from scipy.optimize import linprog

    null = fitted.null
    lengths = np.linalg.norm(contrasts / fitted.sizes, axis=1, keepdims=True)
    moves = contrasts @ null / np.where(lengths > 0, lengths, 1.0)
    moves[np.abs(moves) < tolerances.ABSORB_SEPARATION_DETERMINED] = 0.0
    result = np.zeros(len(contrasts))
    if not moves.any():
        return result
    cells = _separated_cells(rows, columns, limit, fitted.projection, directions)
    signs = np.sign(contrasts @ columns.basis.to_working(limit.direction[0]))
    (n_cells, width), bounds = cells.shape, (-_LARGEST, _LARGEST)
    for place in np.flatnonzero(moves.any(axis=1)):
        still = np.pad(moves[place] / np.abs(moves[place]).max(), (0, width - null.shape[1]))
        found = linprog(np.zeros(width), -cells, -np.ones(n_cells), still[None], [0.0], bounds)
        is_infeasible = found.status == 2
        result[place] = signs[place] * np.inf if is_infeasible and signs[place] else np.nan
    return result


def _separated_cells(
    rows: Rows,
    columns: WithinColumns,
    limit: SeparatingDirection,
    projection: Projection,
    null: _Null,
) -> Any:
    """Return how the directions that move no other row move separated rows towards their outcomes.

    Those are `null`, and the effects of levels that have no other rows. The result is a sparse
    (cells, directions).
    """
    from scipy import sparse

    (slopes, effects), sizes = null, [len(own) for own in projection.level_weights]
    width = slopes.shape[1]
    key = np.random.default_rng(0).standard_normal(width + len(sizes) + 1)
    is_empty = [own == 0 for own in projection.level_weights]

    def nearest(block: Block) -> Cells:
        scores = limit.scores(block)[0]
        chosen = np.flatnonzero(np.abs(scores) > limit.tolerance)
        groups = [codes[chosen] for codes in block.absorbed]
        values = less_effects(slopes.T @ columns.of(block)[1:-1, chosen], effects, groups)
        levels = [np.where(e[codes], codes, -1) for e, codes in zip(is_empty, groups, strict=True)]
        cells = np.vstack([values.round(7), *levels, np.sign(scores[chosen])]).T
        return Cells.of(cells, np.abs(scores[chosen]), cells @ key, _MOST_CELLS)

    cells = rows.reserve(3 * (width + len(slopes))).reduce(nearest).rows
    signs = cells[:, -1]
    parts = [sparse.csr_array(cells[:, :width] * signs[:, None])]
    for codes in cells[:, width:-1].T:
        levels, places = np.unique(codes, return_inverse=True)
        parts.append(indicator_matrix(places, len(levels), signs * (codes >= 0)))
    return sparse.hstack(parts, format="csr")


def _cancelling_effects(rows: Rows, limit: SeparatingDirection, sizes: list[int]) -> ByLevel:
    """Return random effects, as (levels, probes), that add up to zero in the rows not separated."""
    rng = np.random.default_rng(0)
    probes = tuple(rng.standard_normal((size, _N_PROBES)) for size in sizes)

    def made(block: Block) -> Block:
        sums = less_effects(np.zeros((_N_PROBES, len(block))), probes, block.absorbed)
        keep = np.asarray(~limit.excluded(block).any(axis=0))
        return _only(keep, np.vstack([block.ones, -sums]), block)

    recovered = project(rows.map_blocks(made, 2 * _N_PROBES), sizes).effects
    return tuple(given - own for given, own in zip(probes, recovered, strict=True))
