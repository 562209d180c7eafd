"""The variance of a survey's totals, from how its sampling units differ within strata.

Units are taken as drawn with replacement. One with no row in the fit has a total of zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, listing
from betahat.base.levels import label_text
from betahat.design import Block, Encoding, Rows
from betahat.design.block import level_sums
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping


class Strata(NamedTuple):
    """The number of sampling units in each stratum."""

    drawn: Floats  # in the whole sample
    used: Floats  # with a row in the fit

    @classmethod
    def of(cls, design: Encoding, used: Floats) -> "Strata":
        """Refuse a stratum of the fit in which only one unit was drawn."""
        sample, roles = design.sample, design.roles
        drawn = used if sample is None else np.maximum(sample.n_units, used)
        lonely = np.flatnonzero((drawn <= 1) & (used > 0))
        if len(lonely) and sample and sample.strata:
            labels = sample.strata.variable.levels or ()
            names = listing(label_text(labels[place]) for place in lonely)
            raise DataError(
                f"In strata={roles.strata!r}, there is only one "
                f"{'cluster' if roles.cluster else 'row'} in {names}, so sampling variation cannot "
                "be estimated there. Merge each such stratum with a similar one. If rows were "
                "filtered out, pass the whole sample, as bh.source(data, where=...)."
            )
        return cls(drawn, used)

    @property
    def n_used(self) -> int:
        """The number of strata with a row in the fit."""
        return int(np.count_nonzero(self.used))

    @property
    def df(self) -> float:
        """The design's degrees of freedom: the fit's units, less their strata."""
        return float(self.used.sum() - self.n_used)

    @property
    def corrections(self) -> Floats:
        """Each stratum's n/(n − 1)."""
        return np.asarray(self.drawn / np.where(self.drawn > 1, self.drawn - 1, 1.0))

    def means(self, totals: Floats) -> Floats:
        """Turn (strata, k) totals into means over all the units drawn."""
        return totals / np.maximum(self.drawn, 1.0)[:, None]


def cluster_deviations(design: Encoding, clusters: Grouping, sums: Floats) -> tuple[Floats, Strata]:
    """Turn (clusters, k) sums into rows whose cross-products are the variance of their total."""
    codes = clusters.key_codes()[0] if design.roles.strata else np.zeros(len(sums), np.intp)
    n_strata = len(clusters.keys[0]) if design.roles.strata else 1
    strata = Strata.of(design, np.bincount(codes, minlength=n_strata).astype(np.float64))
    means = strata.means(level_sums(codes, n_strata, None, sums.T))
    roots = np.sqrt(strata.corrections)[:, None]
    absent = means * np.sqrt(strata.drawn - strata.used)[:, None]
    return np.vstack([(sums - means[codes]) * roots[codes], absent * roots]), strata


def row_products(
    rows: Rows,
    add_up: Callable[[Block, Ints, int], Floats],
    products: Callable[[Callable[[Block], Floats]], Floats],
) -> tuple[Floats, Strata]:
    """Return the variance of a total where each row is a sampling unit.

    `add_up(block, groups, n_groups)` sums the rows' terms by group. `products(multiples)` sums
    their outer products, with the terms of each row multiplied first.
    """
    design, sample = rows.design, rows.design.sample
    n_strata = len(sample.n_units) if sample else 1

    def codes(block: Block) -> Ints:
        return sample.codes(block.batch) if sample else np.zeros(len(block), np.intp)

    def summarize(block: Block) -> tuple[GroupSums, GroupSums]:
        own = codes(block)
        sizes = GroupSums.of(own, n_strata, block.ones[None], block.counts)
        return sizes, GroupSums.by(own, n_strata, lambda *groups: add_up(block, *groups))

    sizes, totals = (own.total() for own in rows.reduce(summarize))
    strata = Strata.of(design, sizes[:, 0])
    roots = np.sqrt(strata.corrections)
    between = (strata.means(totals).T * strata.corrections) @ totals
    return products(lambda block: roots.take(codes(block))) - between, strata
