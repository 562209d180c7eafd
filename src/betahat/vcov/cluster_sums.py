"""Sums by cluster, what is nested in clusters, and how many each coefficient really rests on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Gram, level_sums
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping, learn_groupings
from betahat.design.layout import Placed
from betahat.solvers.basis import Basis
from betahat.sources import Batch
from betahat.vcov.cluster_shares import NO_TEST, WHOLE, ClusterShares

# Past this many rows times columns, a factor's partial leverages ignore the other terms.
_MOST_EXACT_VALUES = 20_000_000
_FEW_LEVELS = 50
_LIGHT = 0.05  # a share of the information that is too small to keep
# Past these columns, or cross-products of heavy clusters, only coefficients are judged.
_MOST_COLUMNS, _MOST_PRODUCTS = 400, 70_000_000
_LEVELS_SAMPLED = 2_000


def clusterings(rows: Rows) -> tuple[Grouping, ...]:
    """Group the rows by each column of clusters, then by each combination of those columns."""
    names = rows.design.roles.clusters
    terms = [term for size in range(len(names)) for term in combinations(names, size + 1)]
    return learn_groupings(rows.table, terms, rows.design.keys)


def sums_by(clusters: Grouping, block: Block, add_up: Callable[[Ints, int], Floats]) -> GroupSums:
    """Summarise a block by the row of totals that `add_up(groups, n_groups)` gives each cluster."""
    return GroupSums.by(clusters.codes(block.batch), len(clusters), add_up)


def cluster_sums(rows: Rows, add_up: Callable[[Block, Ints, int], Floats]) -> Floats:
    """Give a row of totals for each cluster, from `add_up(block, groups, n_groups)`.

    Of several columns of clusters, the one with the fewest is used.
    """
    columns = [[name] for name in rows.design.roles.clusters]
    clusters = min(learn_groupings(rows.table, columns, {}), key=len)
    return rows.reduce(lambda block: sums_by(clusters, block, partial(add_up, block))).total()


def nested_effects(rows: Rows, clusters: Grouping, n_clusters: int = 0) -> list[bool]:
    """Mark the absorbed factors each of whose levels lies within one cluster.

    If it is known, the number of clusters that have rows spares a look at coarser factors.
    """
    return [
        set(clusters.columns) <= set(factor.columns)
        or (len(factor) >= n_clusters and is_nested(rows, factor.codes, len(factor), clusters))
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
    step = n_levels // _LEVELS_SAMPLED + 1

    def cells(batch: Batch) -> list[Ints]:
        levels = codes(batch).astype(np.intp, copy=False)
        return [distinct((levels * len(clusters) + clusters.codes(batch))[levels % step == 0])]

    def distinct(values: Ints) -> Ints:  # several times as fast as np.unique, which hashes
        values = np.sort(values)
        return np.asarray(values[np.diff(values, prepend=-1) > 0])

    met = distinct(np.concatenate(rows.reduce_batches(cells)))
    return np.unique(met // len(clusters), return_counts=True)[1]


def members(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each group that occurs, with its rows."""
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=True)


def heavy_clusters(
    rows: Rows,
    weigh: Callable[[Block], Floats | None],
    inverse: Floats,
    groupings: Sequence[Grouping],
    leverages: Sequence[Floats],
) -> tuple[ClusterShares, ...] | None:
    """Find the shares of clusters that could dominate a contrast; None if that is too much work.

    No partial leverage is over its cluster's total in `leverages`, so most fits need no pass.
    """
    found = []
    for clusters, totals in zip(groupings, leverages, strict=True):
        if totals.max() <= 1 / NO_TEST:
            continue
        chosen = totals > _LIGHT
        if len(inverse) > _MOST_COLUMNS or chosen.sum() * inverse.size > _MOST_PRODUCTS:
            return None
        products = rows.reduce(partial(_products_within, clusters, chosen, weigh))
        axes = matrix_root(inverse).T
        heavy, largest = [], 0.0
        for cluster in sorted(products):
            own = matrix_root(products[cluster].matrix()) @ axes
            shares, mixes = np.linalg.eigh(own @ own.T)
            if shares.max(initial=0.0) > _LIGHT:
                heavy.append(mixes[:, shares > _LIGHT].T @ own)
                largest = max(largest, shares[-1])
        if largest > 1 / NO_TEST:
            owners = np.arange(len(heavy)).repeat(list(map(len, heavy)))
            directions = np.vstack(heavy)
            # What one cluster alone informs is fitted exactly, and leaves no residual to see.
            lone = directions[np.square(directions).sum(axis=1) > WHOLE]
            found.append(ClusterShares(axes, lone, directions, owners))
    return tuple(found)


def _products_within(
    clusters: Grouping, chosen: Bools, weigh: Callable[[Block], Floats | None], block: Block
) -> dict[int, Gram]:
    codes, weights = clusters.codes(block.batch), weigh(block)
    wanted = np.flatnonzero(chosen[codes])
    return {
        cluster: block.take(wanted[own]).gram(None if weights is None else weights[wanted[own]])
        for cluster, own in (members(codes[wanted]) if len(wanted) else ())
    }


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
    exact: Ints  # the columns that are not those of a large factor
    directions: Floats  # (exact, working columns): a row times these is its weight in each estimate
    large: Sequence[Placed]

    @classmethod
    def of(cls, rows: Rows, basis: Basis, inverse: Floats) -> "PartialLeverages":
        """Plan the sums, given the inverse of the working columns' weighted cross-products."""
        design, most = rows.design, max(_FEW_LEVELS, _MOST_EXACT_VALUES / rows.census.n_rows)
        # Less their fixed effects, a factor's columns are indicators no longer.
        coded = [] if design.absorbed else [t for t in design.layout.terms if any(t.n_levels)]
        large = [item for item in coded if len(item.columns) > most]
        exact = np.setdiff1d(basis.kept, [column for item in large for column in item.columns])
        directions = basis.to_design(inverse, design).T[exact]
        directions /= np.abs(directions).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
        return cls(basis, exact, directions, large)

    @property
    def numbers_held(self) -> int:
        """How many numbers `add_up` holds for each row."""
        return len(self.exact) + (self.basis.width if self.large else 0)

    def of_rows(self, block: Block) -> Floats:
        """Return (exact, rows): the square of each row's part in each estimate, before weights."""
        return np.square(block.dot(self.directions))

    def add_up(self, block: Block, weights: Floats | None, groups: Ints, n_groups: int) -> Floats:
        """Sum by cluster over a block of working columns."""
        sums = level_sums(groups, n_groups, weights, self.of_rows(block))
        if not self.large:
            return sums
        sizes = level_sums(groups, n_groups, weights, block.dense[:1])
        return np.hstack([sums, sizes, _squared(block).group_sums(groups, n_groups, weights)])

    def effective_numbers(self, sums: Floats) -> Floats:
        """Return the number of clusters for each column; NaN for one with no estimate."""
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


def _squared(block: Block) -> Block:
    coded = tuple(part.squared() for part in block.coded)
    return replace(block, dense=np.square(block.dense), coded=coded)


def _precision_shares(squares: Floats) -> Floats:
    """Return what each cluster adds to the variance of a mean over (clusters, levels) of rows."""
    totals = squares.sum(axis=0)
    return np.asarray(squares / np.where(totals > 0, totals, np.inf) ** 2)


@np.errstate(invalid="ignore", divide="ignore")
def _effective_number(leverages: Floats) -> Floats:
    return np.asarray(1 / np.square(leverages / leverages.sum(axis=0)).sum(axis=0))
