"""Each cluster's cross-products, from which least squares can be refitted without the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Coded, Gram, level_sums, times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.families.loss import Scores
from betahat.solvers.absorb.absorbing import LevelEquations, Tabulation, tabulate
from betahat.vcov.cluster_sums import nested_effects
from betahat.vcov.jackknife import products_by


@dataclass(frozen=True, eq=False)
class ClusterProducts:
    """Weighted sums over each cluster, of the working columns X and the residuals u.

    D holds the indicators of the fixed effects that cross clusters. Those nested in clusters add
    nothing, since X and u sum to zero in each of their levels.
    """

    unit: float  # of the residuals
    scores: Floats  # X'u, as (clusters, columns)
    products: Floats  # X'X, as (clusters, columns, columns)
    by_level: Floats  # D'[X, u], as (clusters, levels, columns + 1)
    level_products: Floats  # D'D over all clusters, less what the nested effects explain
    level_weights: Floats  # the diagonal of D'D itself


class Summed(NamedTuple):
    """What a block adds to `ClusterProducts`."""

    products: tuple[GroupSums, ...]  # X'X and the total weight, unless the pass has them apart
    by_level: tuple[GroupSums, ...]
    levels: Tabulation | None


@dataclass(frozen=True, eq=False)
class ProductsPlan:
    """How to collect `ClusterProducts` during the pass that sums the scores."""

    n_clusters: int
    n_rows: int
    sizes: list[int]  # of the absorbed factors
    nested: list[int]  # the places among them of those that lie within clusters
    crossing: list[int]

    @classmethod
    def of(cls, rows: Rows, clusters: Grouping, rank: int) -> "ProductsPlan | None":
        """Plan the sums; None past the limits, which keep them a small part of the fit."""
        if len(clusters) > limits.WILD_CLUSTERS or not 0 < rank <= limits.WILD_COLUMNS:
            return None
        absorbed = rows.design.absorbed
        finer = [factor.name for factor in absorbed if len(factor) >= len(clusters)]
        sizes, marks = list(map(len, absorbed)), nested_effects(rows, clusters, finer)
        n_nested = sum(compress(sizes, marks))
        n_crossing = sum(sizes) - n_nested
        held = len(clusters) * (rank + 1) * (rank + n_crossing) + n_crossing**2
        if held > limits.WILD_VALUES or n_nested * n_crossing > limits.WILD_EFFECT_PAIRS:
            return None
        nested = list(compress(range(len(sizes)), marks))
        crossing = [place for place, is_nested in enumerate(marks) if not is_nested]
        return cls(len(clusters), rows.census.n_rows, sizes, nested, crossing)

    def summarize(self, block: Block, codes: Ints, scores: Scores, *, has_products: bool) -> Summed:
        """Sum a block of working columns, but for X'X if the pass `has_products` already."""
        products: tuple[GroupSums, ...] = ()
        weights = times(scores.information, block.counts)
        assert weights is not None
        if not has_products:
            products = (
                GroupSums.by(codes, self.n_clusters, partial(_products, block, block.total_weight)),
                GroupSums.of(codes, self.n_clusters, weights[None]),
            )
        if not self.crossing:
            return Summed(products, (), None)

        def add_up(cells: Ints, n_cells: int) -> Floats:
            residuals = level_sums(cells, n_cells, block.counts, scores.equations)
            return np.hstack([block.group_sums(cells, n_cells, weights), residuals])

        by_level = tuple(
            GroupSums.by(codes * np.intp(size) + block.absorbed[at], self.n_clusters * size, add_up)
            for at, size in enumerate(self.sizes)
            if at in self.crossing
        )
        levels = tabulate(block.absorbed, self.sizes, block.ones[None], weights, self.n_rows)
        return Summed(products, by_level, levels)

    def finish(
        self, summed: Summed, scores: Floats, grams: dict[int, Gram] | None, unit: float
    ) -> ClusterProducts:
        """Put together the sums of all blocks, the clusters' scores, and any X'X found apart."""
        count, rank = scores.shape
        products = summed.products[0].total() if summed.products else np.zeros((count, rank**2))
        for cluster, gram in (grams or {}).items():
            products[cluster] = gram.matrix().ravel()
        tables = [own.total().reshape(count, -1, rank + 1) for own in summed.by_level]
        by_level = np.hstack([np.empty((count, 0, rank + 1)), *tables])
        levels = np.empty((0, 0)), np.empty(0)
        if summed.levels:
            levels = _less_nested(LevelEquations.of(summed.levels)[0], self.nested, self.crossing)
        return ClusterProducts(unit, scores, products.reshape(count, rank, rank), by_level, *levels)


def _products(block: Block, weights: Floats | None, groups: Ints, n_groups: int) -> Floats:
    """Return each group's X'X, as (groups, columns × columns), without writing out factors."""

    def of_dense(columns: Floats) -> Floats:
        rooted = columns if weights is None else columns * np.sqrt(weights)
        return products_by(groups, n_groups, rooted)

    factors = [part for part in block.coded if isinstance(part, Coded)]
    if not factors or len(factors) < len(block.coded):
        return of_dense(block.to_dense())
    side, dense = block.width + 1, block.places
    result = np.zeros((n_groups, side, side))
    result[:, dense[:, None], dense] = of_dense(block.dense).reshape(n_groups, len(dense), -1)
    for part in factors:
        cells, count = groups * np.intp(len(part.places)) + part.codes, len(part.places)
        sums = level_sums(cells, n_groups * count, times(weights, part.values), block.dense)
        sums = sums.reshape(n_groups, count, -1)
        result[:, part.places[:, None], dense] = result[:, dense, part.places[:, None]] = sums
    starts = groups * np.intp(side**2)
    for left, right in product(factors, repeat=2):
        cells = starts + (left.places * side).take(left.codes) + right.places.take(right.codes)
        values = times(weights, left.values, right.values)
        np.add.at(result.ravel(), cells, 1.0 if values is None else values)
    return result[:, :-1, :-1].reshape(n_groups, -1)


def _less_nested(
    equations: LevelEquations, nested: Sequence[int], crossing: Sequence[int]
) -> tuple[Floats, Floats]:
    """Return `ClusterProducts.level_products` and `level_weights`."""
    from scipy import sparse

    weights, tables = equations.level_weights, equations.tables

    def with_crossing(i: int) -> "sparse.csc_array":
        own = (sparse.diags_array(weights[i]) if i == j else tables[i, j] for j in crossing)
        return sparse.hstack(list(map(sparse.csc_array, own)), format="csc")

    products = np.vstack([with_crossing(i).toarray() for i in crossing])
    squares = products.diagonal().copy()
    if nested:
        pairs = ((i, j) for i in nested for j in nested if i != j)
        inner = LevelEquations(
            tuple(weights[i] for i in nested),
            {(nested.index(i), nested.index(j)): tables[i, j] for i, j in pairs},
        )
        sums = list(map(with_crossing, nested))
        step = max(1, tuning.ABSORB_CELLS_AT_ONCE // sum(own.shape[0] for own in sums))
        for run in (slice(start, start + step) for start in range(0, len(squares), step)):
            effects = inner.solve(tuple(own[:, run].toarray() for own in sums), squares[run])
            products[:, run] -= sum(own.T @ x for own, x in zip(sums, effects, strict=True))
    return products, squares
