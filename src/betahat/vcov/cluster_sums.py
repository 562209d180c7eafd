"""Sums by cluster, what is nested in clusters, and how many each coefficient really rests on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Gram, level_sums
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.design.layout import Placed
from betahat.design.learn.groups import learn_groupings
from betahat.linalg.cholesky import symmetric_product
from betahat.solvers.basis import Basis
from betahat.sources import Batch
from betahat.vcov.cluster_shares import NO_TEST, ClusterShares
from betahat.vcov.strata import cluster_deviations, row_products

# Past this many rows times columns, a factor's partial leverages ignore the other terms.
_MOST_EXACT_VALUES = 20_000_000
_FEW_LEVELS = 50
_LIGHT = 0.05  # a share of the information that is too small to keep
# Past these columns, or cross-products of heavy clusters, only coefficients are judged.
_MOST_COLUMNS, _MOST_PRODUCTS = 400, 70_000_000
_LEVELS_SAMPLED = 500


def clusterings(rows: Rows) -> tuple[Grouping, ...]:
    """Group the rows by each column of clusters, then by each combination of those columns."""
    design, names = rows.design, rows.design.roles.clusters
    terms = [term for size in range(len(names)) for term in combinations(names, size + 1)]
    keys = design.keys
    if design.sample and (strata := design.sample.strata):
        keys = {**keys, strata.name: strata}
    return learn_groupings(rows.table, [design.roles.cluster_columns(*x) for x in terms], keys)


def sums_by(clusters: Grouping, block: Block, add_up: Callable[[Ints, int], Floats]) -> GroupSums:
    """Summarise a block by the row of totals that `add_up(groups, n_groups)` gives each cluster."""
    return GroupSums.by(clusters.codes(block.batch), len(clusters), add_up)


def cluster_sums(rows: Rows, add_up: Callable[[Block, Ints, int], Floats]) -> Floats:
    """Give a row of totals for each cluster, from `add_up(block, groups, n_groups)`.

    Of several columns of clusters, the one with the fewest is used.
    """
    roles = rows.design.roles
    columns = [roles.cluster_columns(name) for name in roles.clusters]
    clusters = min(learn_groupings(rows.table, columns, {}), key=len)
    return rows.reduce(lambda block: sums_by(clusters, block, partial(add_up, block))).total()


def nested_effects(
    rows: Rows, clusters: Grouping, among: Collection[str] | None = None
) -> list[bool]:
    """Mark the absorbed factors each of whose levels lies within one cluster.

    If the others are known to cross clusters, only those named in `among` take a pass.
    """
    return [
        set(clusters.columns) <= set(factor.columns)
        or (
            (among is None or factor.name in among)
            and is_nested(rows, factor.codes, len(factor), clusters)
        )
        for factor in rows.design.absorbed
    ]


def is_nested(
    rows: Rows, codes: Callable[[Batch], Ints], n_levels: int, clusters: Grouping
) -> bool:
    """Whether each level of a factor lies within one cluster."""
    # Give each cluster a random mark, and see whether the marks vary within any level.
    marks = np.random.default_rng(0).random(len(clusters))

    def moments(batch: Batch) -> GroupSums:
        own = marks.take(clusters.codes(batch))
        return GroupSums.of(codes(batch), n_levels, np.array([np.ones(len(own)), own, own * own]))

    counts, sums, squares = rows.reduce_batches(moments).total().T
    return bool((squares * counts - sums**2 <= 1e-11 * counts**2).all())


def clusters_by_level(
    rows: Rows, codes: Callable[[Batch], Ints], n_levels: int, clusters: Grouping
) -> Ints:
    """Count the clusters that each level of a factor meets; of many levels, an even sample."""
    sampled = np.arange(n_levels) % (n_levels // _LEVELS_SAMPLED + 1) == 0
    n_clusters = len(clusters)
    kind = np.int32 if n_levels * n_clusters < 2**31 else np.int64  # which sorts twice as fast

    def cells(batch: Batch) -> list[Ints]:
        met = (levels := codes(batch)) * np.intp(n_clusters) + clusters.codes(batch)
        return [_distinct(met.compress(sampled.take(levels)).astype(kind))]

    met = _distinct(np.concatenate(rows.reduce_batches(cells)))
    return np.unique(met // n_clusters, return_counts=True)[1]


def _distinct(values: Ints) -> Ints:
    """Return what `np.unique` does, several times as fast, since that hashes."""
    values = np.sort(values)
    return np.append(values[:1], values[1:].compress(values[1:] != values[:-1]))


def runs(groups: Ints) -> tuple[Ints, dict[int, slice]]:
    """Return the order that sorts rows by group, and each group's run of rows in that order."""
    narrow = groups.astype(np.min_scalar_type(groups.max()))  # NumPy sorts short integers by radix
    order = np.argsort(narrow, kind="stable")
    ordered = groups[order]
    edges = np.flatnonzero(np.diff(ordered, prepend=-1, append=-1)).tolist()
    return order, {int(ordered[start]): slice(start, stop) for start, stop in pairwise(edges)}


class ClusterLeverages(NamedTuple):
    """How much of the information the clusters of one column hold."""

    totals: Floats  # the sum of each cluster's rows' leverages
    effective: Floats  # the number of equal clusters that each column rests on; NaN if aliased
    products: dict[int, Gram] | None = None  # each cluster's cross-products, if they were needed


def heavy_clusters(
    rows: Rows,
    weigh: Callable[[Block], Floats | None],
    inverse: Floats,
    groupings: Sequence[Grouping],
    leverages: Sequence[ClusterLeverages],
) -> tuple[ClusterShares, ...] | None:
    """Find the shares of clusters that could dominate a contrast; None if that is too much work.

    No partial leverage is over its cluster's total leverage, so most fits need no pass.
    """
    found = []
    for clusters, (totals, _, products) in zip(groupings, leverages, strict=True):
        if totals.max() <= 1 / NO_TEST:
            continue
        if products is None:
            chosen = totals > _LIGHT
            if not _can_hold_products(chosen.sum(), len(inverse)):
                return None
            products = rows.reduce(partial(_chosen_products, clusters, chosen, weigh))
        if shares := _shares([products[cluster] for cluster in sorted(products)], inverse):
            found.append(shares)
    return tuple(found)


def _shares(products: Sequence[Gram], inverse: Floats) -> ClusterShares | None:
    """Return the heavy directions of some clusters, if any could dominate a contrast."""
    axes, heavy, largest = matrix_root(inverse).T, [], 0.0
    # The Frobenius norm bounds the largest eigenvalue, and costs far less.
    if all(np.linalg.norm(axes.T @ own.matrix() @ axes) <= 1 / NO_TEST for own in products):
        return None
    for gram in products:
        own = matrix_root(gram.matrix()) @ axes
        shares, mixes = np.linalg.eigh(own @ own.T)
        if shares.max(initial=0.0) > _LIGHT:
            heavy.append(mixes[:, shares > _LIGHT].T @ own)
            largest = max(largest, shares[-1])
    if largest <= 1 / NO_TEST:
        return None
    owners, directions = np.arange(len(heavy)).repeat(list(map(len, heavy))), np.vstack(heavy)
    # What one cluster alone informs is fitted exactly, and leaves no residual to see.
    lone = directions[np.square(directions).sum(axis=1) > tolerances.WHOLE_CLUSTER_SHARE]
    return ClusterShares(axes, lone, directions, owners)


def _can_hold_products(n_clusters: int, width: int) -> bool:
    return width <= _MOST_COLUMNS and n_clusters * width**2 <= _MOST_PRODUCTS


def products_within(
    block: Block, weights: Floats | None, codes: Ints, rows: Ints | None = None
) -> dict[int, Gram]:
    """Return each cluster's weighted cross-products, over a block or some of its rows."""
    order, clusters = runs(codes if rows is None else codes[rows])
    # One gather of all the rows is several times as quick as one for each cluster.
    ordered = replace(block, weights=weights).take(order if rows is None else rows[order])
    parts = map(ordered.take, clusters.values())
    return {key: part.gram(part.weights) for key, part in zip(clusters, parts, strict=True)}


def _chosen_products(
    clusters: Grouping, chosen: Bools, weigh: Callable[[Block], Floats | None], block: Block
) -> dict[int, Gram]:
    codes = clusters.codes(block.batch)
    wanted = np.flatnonzero(chosen[codes])
    return products_within(block, weigh(block), codes, wanted) if len(wanted) else {}


def matrix_root(matrix: Floats) -> Floats:
    """Return as few rows R as give R' R = matrix. Columns of zeros cost nothing."""
    used = np.flatnonzero(matrix.diagonal() > 0)
    scales = np.sqrt(matrix.diagonal()[used])
    values, vectors = np.linalg.eigh(matrix[np.ix_(used, used)] / np.outer(scales, scales))
    kept = values > 1e-13
    root = np.zeros((kept.sum(), len(matrix)))
    root[:, used] = (vectors[:, kept] * np.sqrt(values[kept])).T * scales
    return root


@dataclass(frozen=True, eq=False)
class PartialLeverages:
    """How to find the number of equal clusters that each of the design's columns rests on.

    An estimate is a weighted sum of the responses. A cluster's share of those weights' squares is
    its partial leverage, and the number is one over the sum of the squared shares.
    """

    basis: Basis
    inverse: Floats  # of the working columns' weighted cross-products
    exact: Ints  # the columns that are not those of a large factor
    directions: Floats  # (exact, working columns): a row times these is its weight in each estimate
    large: Sequence[Placed]

    @classmethod
    def of(cls, rows: Rows, basis: Basis, inverse: Floats) -> "PartialLeverages":
        """Plan the sums."""
        design, most = rows.design, max(_FEW_LEVELS, _MOST_EXACT_VALUES / rows.census.n_rows)
        # Less their fixed effects, a factor's columns are indicators no longer.
        coded = [] if design.absorbed else [t for t in design.layout.terms if any(t.n_levels)]
        large = [item for item in coded if len(item.columns) > most]
        exact = np.setdiff1d(basis.kept, [column for item in large for column in item.columns])
        directions = basis.to_design(inverse, design).T[exact]
        directions /= np.abs(directions).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
        return cls(basis, inverse, exact, directions, large)

    def needs_products(self, clusters: Grouping) -> bool:
        """Whether `heavy_clusters` is bound to need their cross-products, as they are so few."""
        width = len(self.inverse)
        return len(clusters) <= NO_TEST * width and _can_hold_products(len(clusters), width)

    def sum_rows(
        self, block: Block, weights: Floats | None, ways: Sequence[tuple[Ints, int]]
    ) -> tuple[GroupSums, ...]:
        """Sum over a block of working columns, for each way's codes and number of clusters."""
        by_row = np.empty((len(block), 1 + len(self.exact)))  # the layout that is quickest to sum
        step = max(tuning.LEVERAGE_RUN_VALUES // by_row.shape[1], len(self.inverse))
        for start in range(0, len(block), step):
            run = slice(start, start + step)
            some = block.take(run)
            by_row[run, 0] = some.quadratic(self.inverse)
            by_row[run, 1:] = np.square(some.dot(self.directions)).T

        def add_up(groups: Ints, n_groups: int) -> Floats:
            sums = level_sums(groups, n_groups, weights, by_row.T)
            if not self.large:
                return sums
            sizes = level_sums(groups, n_groups, weights, block.ones[None])
            return np.hstack([sums, sizes, block.squared().group_sums(groups, n_groups, weights)])

        return tuple(GroupSums.by(*way, add_up) for way in ways)

    def from_sums(self, sums: Floats) -> ClusterLeverages:
        """Find the leverages from the totals of `sum_rows`."""
        return ClusterLeverages(sums[:, 0], self._effective_numbers(sums[:, 1:]))

    def from_products(self, products: dict[int, Gram]) -> ClusterLeverages:
        """Find the leverages from each cluster's cross-products."""
        each = [self._sums_of(own.matrix()[None], own.total_weight) for own in products.values()]
        return self.from_sums(np.vstack(each))._replace(products=products)

    def from_matrices(self, matrices: Floats, weights: Floats) -> ClusterLeverages:
        """Do the same for (clusters, columns, columns) products and the clusters' weights."""
        return self.from_sums(self._sums_of(matrices, weights))

    def _sums_of(self, matrices: Floats, weights: Floats | float) -> Floats:
        """Return what `sum_rows` would."""
        totals = matrices.reshape(len(matrices), -1) @ self.inverse.ravel()
        exact = np.vecdot(self.directions @ matrices, self.directions)
        return np.column_stack([totals, exact, weights, matrices.diagonal(0, 1, 2)])

    def _effective_numbers(self, sums: Floats) -> Floats:
        n_exact, kept = len(self.exact), self.basis.kept
        exact_sums, sizes, squares = np.hsplit(sums, [n_exact, n_exact + 1])
        effective = np.full(self.basis.width, np.nan)
        effective[self.exact] = _effective_number(exact_sums)
        for item in self.large:
            working = np.flatnonzero(np.isin(kept, item.columns))
            leverages = _precision_shares(squares[:, working])
            if item.n_levels == (len(item.columns) + 1,):  # each is compared with the baseline
                baseline = sizes - squares[:, working].sum(axis=1, keepdims=True)
                leverages += _precision_shares(np.where(baseline > 1e-9 * sizes, baseline, 0.0))
            effective[kept[working]] = _effective_number(leverages)
        return effective


def _precision_shares(squares: Floats) -> Floats:
    """Return what each cluster adds to the variance of a mean over (clusters, levels) of rows."""
    totals = squares.sum(axis=0)
    return np.asarray(squares / np.where(totals > 0, totals, np.inf) ** 2)


@np.errstate(invalid="ignore", divide="ignore")
def _effective_number(leverages: Floats) -> Floats:
    return np.asarray(1 / np.square(leverages / leverages.sum(axis=0)).sum(axis=0))


def score_products(rows: Rows, scores: Callable[[Block], Floats]) -> Floats:
    """Sum the outer products of (k, rows) scores of single rows: by cluster, if there are any."""
    roles = rows.design.roles

    def add_up(block: Block, groups: Ints, n_groups: int) -> Floats:
        return level_sums(groups, n_groups, block.counts, scores(block))

    def products(multiples: Callable[[Block], Floats | float]) -> Floats:
        return rows.reduce(lambda b: symmetric_product(scores(b) * multiples(b), b.counts))

    if not roles.cluster:
        return row_products(rows, add_up, products)[0] if roles.strata else products(lambda _: 1.0)
    if roles.strata:
        (clusters,) = clusterings(rows)
        sums = rows.reduce(lambda b: sums_by(clusters, b, partial(add_up, b))).total()
        sums = cluster_deviations(rows.design, clusters, sums)[0]
    else:
        sums = cluster_sums(rows, add_up)
    return sums.T @ sums
