"""Sums by cluster, what is nested in clusters, and how many each coefficient really rests on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from betahat.arrays import Floats, Ints
from betahat.design import Block, Design, Rows
from betahat.design.block import level_sums
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping, learn_groupings
from betahat.design.layout import Placed
from betahat.models.basis import Basis
from betahat.sources import Batch

# Past this many rows times columns, a factor's partial leverages ignore the other terms.
_MOST_EXACT_VALUES = 20_000_000
_FEW_LEVELS = 50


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
    def of(cls, design: Design, basis: Basis, inverse: Floats) -> "PartialLeverages":
        """Plan the sums, given the inverse of the working columns' weighted cross-products."""
        most = max(_FEW_LEVELS, _MOST_EXACT_VALUES / design.census.n_rows)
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
