"""Sums by cluster, and how many clusters each coefficient really rests on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import Array, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Coded, level_sums, times
from betahat.design.learning import levels_of
from betahat.design.variables import Variable
from betahat.formula import Name
from betahat.models.basis import Basis
from betahat.sources import Field, Labels

# Past this many rows times columns, a factor's partial leverages ignore the other terms.
_MOST_EXACT_VALUES = 20_000_000
_FEW_LEVELS = 50


@dataclass(frozen=True, eq=False)
class _Totals:
    """Sums by cluster, in pieces that are added up once they outgrow the first."""

    pieces: tuple[tuple[Array, Floats], ...]

    def merge(self, other: "_Totals") -> "_Totals":
        pieces = self.pieces + other.pieces
        first, *rest = (len(keys) for keys, _ in pieces)
        return _Totals(pieces).added() if sum(rest) > max(first, 50_000) else _Totals(pieces)

    def added(self) -> "_Totals":
        keys = np.unique(np.concatenate([keys for keys, _ in self.pieces]))
        totals = np.zeros((len(keys), self.pieces[0][1].shape[1]))
        for own, sums in self.pieces:
            totals[np.searchsorted(keys, own)] += sums
        return _Totals(((keys, totals),))


def cluster_sums(rows: Rows, add_up: Callable[[Block, Ints, int], Floats]) -> Floats:
    """Give a row of totals for each cluster, from `add_up(block, groups, n_groups)`."""
    name = rows.design.roles.cluster
    assert name is not None
    variable = Variable(Name(name))
    if rows.table.fields[name].kind in ("text", "boolean"):
        variable = Variable(variable.expr, levels_of(rows, name, Field("text")))

    def summarize(block: Block) -> _Totals:
        column = block.batch.columns[name]
        values = variable.codes(column) if isinstance(column, Labels) else column
        keys, groups = np.unique(values, return_inverse=True)
        return _Totals(((keys, add_up(block, groups, len(keys))),))

    return rows.reduce(summarize).added().pieces[0][1]


def effective_clusters(
    rows: Rows, basis: Basis, inverse: Floats, weigh: Callable[[Block], Floats | None]
) -> Floats:
    """Return, for each of the design's columns, the number of equal clusters that it rests on.

    An estimate is a weighted sum of the responses. A cluster's share of those weights' squares is
    its partial leverage, and the result is one over the sum of
    the squared shares. `rows` are in working columns, and `inverse` inverts their cross-products
    under the weights that `weigh` gives. NaN marks a column with no estimate.
    """
    design = rows.design
    large = [
        item
        for item in design.layout.terms
        if any(item.n_levels)
        and len(item.columns) > max(_FEW_LEVELS, _MOST_EXACT_VALUES / design.census.n_rows)
    ]
    exact = np.setdiff1d(basis.kept, [column for item in large for column in item.columns])
    directions = basis.to_design(inverse, design).T[exact]
    directions /= np.abs(directions).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)

    def add_up(block: Block, groups: Ints, n_groups: int) -> Floats:
        weights = times(weigh(block), block.counts)
        sums = [level_sums(groups, n_groups, weights, np.square(block.dot(directions)))]
        if large:
            sums.append(level_sums(groups, n_groups, weights, block.dense[:1]))
            sums.append(_squared(block).group_sums(groups, n_groups, weights))
        return np.hstack(sums)

    held = rows.holding(len(exact) + bool(large) * design.width)
    exact_sums, sizes, squares = np.hsplit(cluster_sums(held, add_up), [len(exact), len(exact) + 1])
    effective = np.full(design.width, np.nan)
    effective[exact] = _effective_number(exact_sums)
    for item in large:
        working = np.flatnonzero(np.isin(basis.kept, item.columns))
        leverages = _precision_shares(squares[:, working])
        if item.n_levels == (len(item.columns) + 1,):  # each level is compared with the baseline
            baseline = sizes - squares[:, working].sum(axis=1, keepdims=True)
            leverages += _precision_shares(np.where(baseline > 1e-9 * sizes, baseline, 0.0))
        effective[basis.kept[working]] = _effective_number(leverages)
    return effective


def _squared(block: Block) -> Block:
    coded = tuple(Coded(c.codes, times(c.values, c.values), c.places) for c in block.coded)
    return replace(block, dense=np.square(block.dense), coded=coded)


def _precision_shares(squares: Floats) -> Floats:
    """Return what each cluster adds to the variance of a mean over (clusters, levels) of rows."""
    totals = squares.sum(axis=0)
    return np.asarray(squares / np.where(totals > 0, totals, np.inf) ** 2)


@np.errstate(invalid="ignore", divide="ignore")
def _effective_number(leverages: Floats) -> Floats:
    return np.asarray(1 / np.square(leverages / leverages.sum(axis=0)).sum(axis=0))
