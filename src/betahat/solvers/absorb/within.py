"""Least squares within fixed effects: take the effects out of each column, and fit what is left."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import LimitError
from betahat.design import Block, Encoding, Rows
from betahat.linalg.cholesky import symmetric_product
from betahat.solvers.absorb.absorbing import ByLevel, LevelEquations, Tabulation, tabulate
from betahat.solvers.basis import (
    Basis,
    Span,
    factor_if_plain,
    find_basis,
    is_small,
    require_no_overflow,
    single_noise,
)
from betahat.solvers.least_squares import Solution, solve

_PROBE_SIZE = 1e4  # so that rounding stays well below one, and chance seldom does


class Projection(NamedTuple):
    """The regression of some columns on the indicators of some factors."""

    effects: ByLevel
    level_weights: tuple[Floats, ...]  # the total weight of each level
    sums: Floats  # of each weighted column
    squares: Floats
    left: Floats  # the cross-products of the columns less their effects, found by subtraction
    # Effects that add up to zero in just those combinations of levels that the rows identify.
    null: tuple[Floats, ...]


class Absorbed(NamedTuple):
    """Least squares estimates within fixed effects."""

    solution: Solution
    projection: Projection  # of the design's columns, then the response
    within: Rows  # those columns, less their effects
    noise: Floats  # the length of the rounding that is left in each

    @property
    def effects(self) -> tuple[Floats, ...]:
        """The fixed effects that go with the centred columns and response."""
        coef = np.append(-self.solution.centred, 1.0)
        return tuple(own @ coef for own in self.projection.effects)

    @property
    def total_squares(self) -> float:
        """The response's sum of squares about its mean."""
        projection = self.projection
        explained = projection.sums[-1] ** 2 / self.solution.span.total_weight
        return max(float(projection.squares[-1] - explained), 0.0)

    @property
    def null(self) -> tuple[Floats, ...]:
        """The levels' part of the basis's `null_vector`, made for columns less their effects."""
        projection, null_vector = self.projection, self.solution.span.basis.null_vector
        if null_vector is None:
            return projection.null
        pairs = zip(projection.null, projection.effects, strict=True)
        return tuple(null - effects[:, :-1] @ null_vector for null, effects in pairs)


def absorb(rows: Rows) -> Absorbed:
    """Fit least squares with the design's fixed effects, to blocks that store their response."""
    design = rows.design
    sizes = [len(factor) for factor in design.absorbed]
    if sum(sizes) * design.width > limits.ABSORBED_EFFECT_VALUES:
        raise LimitError(
            f"{sum(sizes):,} fixed effects times {design.width:,} columns is past the limit of "
            f"{limits.ABSORBED_EFFECT_VALUES:,}. Move any large factor after the | too."
        )
    shown = rows.map_blocks(_with_dense_columns, design.width)
    projection = project(shown, sizes)
    within = shown.map_blocks(partial(_within, projection.effects))
    span = None if is_small(rows) else _span_by_subtraction(design, projection)
    # Rounding goes with the columns as they were, and taking out the effects leaves it behind.
    lengths = np.sqrt(projection.squares)
    noise = tolerances.ABSORBED_COLUMN * lengths + single_noise(
        design, lengths, float(projection.level_weights[0].sum())
    )
    solution = solve(within, span or find_basis(within, response=True, noise=noise))
    return Absorbed(solution, projection, within, noise)


def _span_by_subtraction(design: Encoding, projection: Projection) -> Span | None:
    """Factor the cross-products that the projection left, unless those have lost digits."""
    gram, total_weight = projection.left, float(projection.level_weights[0].sum())
    if not (gram.diagonal() * tolerances.ABSORB_AMPLIFICATION > projection.squares).all():
        return None
    found = factor_if_plain(design, gram, total_weight, response=True)
    cancellation = (projection.squares / gram.diagonal()).max()
    if found is None or found.amplification.max() * cancellation > tolerances.ABSORB_AMPLIFICATION:
        return None
    return Span(Basis.plain(design.width), found, Basis.plain(len(gram)), gram, total_weight, 1.0)


def project(rows: Rows, sizes: Sequence[int]) -> Projection:
    """Regress the stored columns that follow the ones on the indicators of each block's groups."""
    n_rows = rows.census.n_rows

    def summarize(block: Block) -> tuple[Tabulation, Floats]:
        with np.errstate(over="ignore", invalid="ignore"):  # refused once the pass is done
            products = symmetric_product(block.dense[1:], block.total_weight)
        return tabulate(block.absorbed, sizes, block.dense, block.total_weight, n_rows), products

    found, products = rows.reduce(summarize)
    require_no_overflow(squares := products.diagonal())
    equations, sums = LevelEquations.of(found)
    effects, null = _solve_with_probe(equations, sums, squares)
    left = products - explained_products(sums, effects)
    return Projection(effects, equations.level_weights, sums[0].sum(axis=0), squares, left, null)


def _solve_with_probe(
    equations: LevelEquations, sums: ByLevel, squares: Floats
) -> tuple[ByLevel, tuple[Floats, ...]]:
    """Solve, and also find a random vector of the equations' null space.

    That is the difference between random effects and those recovered from the column they make.
    """
    if len(sums) == 1:
        return equations.solve(sums, squares), (np.zeros(len(sums[0])),)
    rng = np.random.default_rng(0)
    probe = tuple(rng.normal(0.0, _PROBE_SIZE, (len(own), 1)) for own in sums)
    made = equations.times(probe)
    wider = tuple(map(np.hstack, zip(sums, made, strict=True)))
    solved = equations.solve(wider, np.append(squares, explained_products(made, probe)))
    null = tuple(given[:, 0] - own[:, -1] for given, own in zip(probe, solved, strict=True))
    return tuple(np.ascontiguousarray(own[:, :-1]) for own in solved), null


def explained_products(sums: ByLevel, effects: ByLevel) -> Floats:
    """Return the part of some columns' cross-products that their effects explain."""
    products = np.sum([left.T @ right for left, right in zip(sums, effects, strict=True)], axis=0)
    return np.asarray((products + products.T) / 2)


def less_effects(columns: Floats, effects: ByLevel, groups: Sequence[Ints]) -> Floats:
    """Subtract each row's effects from (k, rows) columns, in place."""
    first, *others = (own.take(codes, axis=0) for own, codes in zip(effects, groups, strict=True))
    for own in others:
        first += own
    columns -= first.T
    return columns


def within_columns(basis: Basis, regression: ByLevel, block: Block) -> Floats:
    """Return ones, then the working columns and zeros, each less its column of `regression`."""
    dense = np.vstack([block.ones, basis.apply(block).to_dense(), np.zeros(len(block))])
    less_effects(dense[1:], regression, block.absorbed)
    return dense


def with_columns(block: Block, dense: Floats) -> Block:
    """Give a block the stored columns `dense`: ones, then all of X, then one that X leaves out."""
    width = len(dense) - 2
    places = np.array([width, *range(width), width])
    return replace(block, dense=dense, places=places, coded=(), width=width)


def _with_dense_columns(block: Block) -> Block:
    if not block.coded and len(block.dense) == block.width + 2:
        return block
    return with_columns(block, np.vstack([block.ones, block.to_dense(), block.centred_response]))


def _within(effects: ByLevel, block: Block) -> Block:
    less_effects(block.dense[1:], effects, block.absorbed)
    return replace(block, y=block.centred_response, offset=None)
