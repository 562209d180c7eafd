"""The weighted cross-products of random and fixed columns, which one pass gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.design import Block
from betahat.design.block import Gram, level_sums, times
from betahat.design.group_sums import GroupSums, SparseTable
from betahat.solvers.reml.levels import apply, by_level, pair_table
from betahat.solvers.reml.parameters import triangle
from betahat.solvers.reml.structure import FactorRows, Structure


@dataclass(frozen=True, eq=False)
class Products:
    """[Z X]'W[Z X], by factor. Levels are along the last axis."""

    structure: Structure
    gram: Floats  # X'WX
    own: tuple[Floats, ...]  # (k, k, levels): a level's effects with each other
    fixed: tuple[Floats, ...]  # (columns of X, k, levels)
    later: tuple[Any, ...]  # sparse, with the effects of all later factors; not for the last
    # Where the first factor dwarfs the errors, eliminating it would cancel their digits. X is then
    # also split into its fit on that factor's columns, level by level, and what that leaves.
    means: Floats | None = None  # (columns of X, k, levels): that fit's coefficients
    within: "Products | None" = None  # with the residuals in place of X

    def split_response(self) -> tuple["Products", Floats, Floats]:
        """Take the last column of X as y. Return the rest, Z'Wy, and [X y]'Wy."""
        random = np.concatenate([np.empty(0), *(own[-1].ravel() for own in self.fixed)])
        fixed = tuple(own[:-1] for own in self.fixed)
        return replace(self, gram=self.gram[:-1, :-1], fixed=fixed), random, self.gram[-1]

    def level_means(self) -> Floats:
        """Fit the columns of X by least squares within each level of the first factor."""
        inverses = np.linalg.pinv(self.own[0].T, tolerances.LEVEL_RANK, hermitian=True)
        return apply(np.asarray(inverses.T), self.fixed[0])

    @cached_property
    def sizes(self) -> tuple[Floats, ...]:
        """How much the rows say of each level of each factor."""
        return tuple(own.trace() for own in self.own)

    @cached_property
    def pairs(self) -> Any:
        """The `pair_table` of the first factor, if the others are all crossed with it."""
        is_crossed = self.structure.n_chained == 1 and self.later
        return pair_table(self.later[0], len(self.own[0])) if is_crossed else None

    @cached_property
    def dense(self) -> Floats:
        """The products of the factors outside the chain, and of X, as one matrix."""
        structure = self.structure
        n_random = sum(factor.size for factor in structure.factors[structure.n_chained :])
        matrix = np.zeros((n_random + len(self.gram),) * 2)
        matrix[n_random:, n_random:] = self.gram
        start = 0
        for index in range(structure.n_chained, len(structure.factors)):
            stop = start + structure.factors[index].size
            matrix[start:stop, start:stop] = by_level(self.own[index]).toarray()
            if stop < n_random:
                matrix[stop:n_random, start:stop] = self.later[index].T.toarray()
            matrix[n_random:, start:stop] = self.fixed[index].reshape(-1, stop - start)
            matrix[start:stop, stop:] = matrix[stop:, start:stop].T
            start = stop
        return matrix


class ProductSums(NamedTuple):
    """The `Products` of some rows, in a form that merges."""

    gram: Gram
    levels: tuple[GroupSums, ...]
    later: tuple[SparseTable, ...]

    @classmethod
    def of(
        cls, structure: Structure, z: Sequence[FactorRows], block: Block, weights: Floats | None
    ) -> "ProductSums":
        """Summarise a block, whose columns are X."""
        levels = tuple(
            GroupSums.by(own.codes, factor.n_levels, partial(_level_products, own, block, weights))
            for own, factor in zip(z, structure.factors, strict=True)
        )
        later = tuple(_with_later(structure, z, index, weights) for index in range(len(z) - 1))
        return cls(block.gram(weights), levels, later)

    def total(self, structure: Structure) -> Products:
        """Arrange the sums over all rows."""
        own, fixed = [], []
        for sums, (_, n_levels, k) in zip(self.levels, structure.factors, strict=True):
            by_column, n_fixed = sums.total().T, k * self.gram.width
            across = by_column[:n_fixed].reshape(k, self.gram.width, n_levels)
            fixed.append(np.ascontiguousarray(across.swapaxes(0, 1)))
            own.append(np.empty((k, k, n_levels)))
            own[-1][triangle(k)] = own[-1][triangle(k)[::-1]] = by_column[n_fixed:]
        later = tuple(table.total() for table in self.later)
        return Products(structure, self.gram.matrix(), tuple(own), tuple(fixed), later)


def entries(structure: Structure, z: Sequence[FactorRows], first: int) -> list[tuple[Ints, Any]]:
    """Return each row's column and value in Z, for every effect of the factors from `first` on."""
    found: list[tuple[Ints, Any]] = []
    start = 0
    for own, factor in zip(z[first:], structure.factors[first:], strict=True):
        for values in own.each_effect:
            found.append((own.codes + np.intp(start), values))
            start += factor.n_levels
    return found


def _level_products(
    z: FactorRows, block: Block, weights: Floats | None, codes: Ints, n_levels: int
) -> Floats:
    """Sum each effect's products with X, then those with the effects up to it."""
    weighted = [times(weights, values) for values in z.each_effect]
    values = block.ones[None] if z.values is None else z.values
    sums = [block.group_sums(codes, n_levels, own) for own in weighted if block.width]
    sums += [level_sums(codes, n_levels, own, values[: i + 1]) for i, own in enumerate(weighted)]
    return np.hstack(sums)


def _with_later(
    structure: Structure, z: Sequence[FactorRows], index: int, weights: Floats | None
) -> SparseTable:
    factor, ones = structure.factors[index], np.ones(len(z[index].codes))
    pairs = product(entries(structure, z, index)[: factor.width], entries(structure, z, index + 1))
    cells: Any = tuple(
        (left, right, times(ones, weights, left_values, right_values))
        for (left, left_values), (right, right_values) in pairs
    )
    return SparseTable((factor.size, structure.size - structure.spans[index].stop), cells)
