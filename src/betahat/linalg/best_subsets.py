"""The least squares model of each rank with the least RSS, by branch and bound.

A node is a model some of whose columns are still undecided. It has two children, which keep and
drop the undecided column that matters most. Dropping never lowers the RSS, so a node is abandoned
once no model beneath it can beat the best known of its rank. Nodes of one depth have arrays of one
shape, and are worked on together.

A node holds its undecided columns' rows of the pseudoinverse. Dropping a column projects its row
out of the others, as in modified Gram-Schmidt, so the condition number is never squared. Beside
each row is that column's row of the null space: while this is not zero the column is aliased, and
dropping it costs neither fit nor rank. Sets of terms are held as the bits of an integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import LimitError


class _Nodes(NamedTuple):
    """Models with equally many undecided columns. The first axis of each array is the model."""

    rows: Floats  # for each undecided column, its rows of the pseudoinverse and the null space
    terms: Ints  # the term of each such column
    costs: Floats  # what dropping it alone would add to the RSS
    effects: Floats  # what the model explains of the response, in the pseudoinverse's coordinates
    rss: Floats
    rank: Ints
    kept: Ints  # the terms that every model beneath has
    dropped: Ints  # those that none has, though some of their columns may not have gone yet

    def take(self, which: Bools | Ints | slice) -> "_Nodes":
        return _Nodes._make(values[which] for values in self)

    def among(self, terms: Ints) -> Bools:
        """Mark the undecided columns that belong to each model's set of `terms`."""
        return np.asarray(terms[:, None] >> self.terms & 1, bool)


@dataclass(eq=False)
class _Search:
    needs: Ints  # for each term, itself and those that a model must have with it
    needed_by: Ints
    tie: float  # sums of squares that differ by less are equal
    least: Floats  # the least RSS so far of each rank
    dropped: Ints  # the terms that its model lacks

    def record(self, nodes: _Nodes) -> None:
        """Note any model of whole terms that is the best yet. Ties go to the earlier terms."""
        near = nodes.rss <= self.least[nodes.rank] + self.tie
        found = np.flatnonzero(near & ~nodes.among(nodes.dropped).any(axis=1))
        np.minimum.at(least := self.least.copy(), nodes.rank[found], nodes.rss[found])
        found = found[nodes.rss[found] <= least[nodes.rank[found]] + self.tie]
        self.dropped[least + self.tie < self.least] = 0
        np.maximum.at(self.dropped, nodes.rank[found], nodes.dropped[found])
        self.least = least

    def promising(self, nodes: _Nodes) -> Bools:
        """Mark the nodes beneath which some model may be as good as any of its rank or less."""
        to_beat = np.minimum.accumulate(self.least)
        to_beat = np.where(to_beat > self.tie, to_beat + self.tie, -1.0)  # exact fits all tie
        ranks = (nodes.rank[:, None] - np.arange(1 + nodes.terms.shape[1])).clip(0)
        room = to_beat[ranks] - nodes.rss[:, None]
        # To lose d of its rank a model drops d columns or more, so one that costs the d-th least.
        stays = nodes.among(nodes.kept)
        is_open = np.sort(np.where(stays, np.inf, nodes.costs)) < room[:, 1:]
        some = np.flatnonzero(is_open.any(axis=1))
        shares = _shares(nodes.rows[some], nodes.effects[some], stays[some])
        is_open[some] &= np.sort(shares).cumsum(axis=1) < room[some, 1:]
        return np.asarray(is_open.any(axis=1) | (room[:, 0] > 0))

    def split(self, nodes: _Nodes, priority: Floats) -> tuple[_Nodes, Floats, Ints]:
        """Take out each node's next column, in place. Return the rest, and its row and term."""
        at = (
            np.arange(len(priority)),
            np.where(nodes.among(nodes.dropped), np.inf, priority).argmax(1),
        )
        row, term = nodes.rows[at], nodes.terms[at]
        for values in nodes[:3]:
            values[at] = values[:, -1]
        rows, terms, costs = nodes.rows[:, :-1], nodes.terms[:, :-1], nodes.costs[:, :-1]
        return nodes._replace(rows=rows, terms=terms, costs=costs), row, term

    def drop(self, nodes: _Nodes, row: Floats, term: Ints) -> _Nodes:
        """Refit each model without the column that `split` took out, and record the results."""
        size = nodes.effects.shape[1]
        is_aliased = _aliased(row[:, size:])
        direction = row * ((np.arange(row.shape[1]) >= size) == is_aliased[:, None])
        direction /= np.einsum("ij,ij->i", direction, direction)[:, None]
        row[~is_aliased, size:] = 0.0
        rows = np.einsum("ij,ik->ijk", np.einsum("ijk,ik->ij", nodes.rows, direction), row)
        np.subtract(nodes.rows, rows, out=rows)
        lost = np.einsum("ij,ij->i", nodes.effects, direction[:, :size])[:, None] * row[:, :size]
        effects = nodes.effects - lost
        smaller = _Nodes(
            rows,
            nodes.terms.copy(),
            _costs(rows, effects),
            effects,
            nodes.rss + np.einsum("ij,ij->i", lost, lost),
            nodes.rank - ~is_aliased,
            nodes.kept,
            nodes.dropped | self.needed_by[term],
        )
        self.record(smaller)
        return smaller

    def eliminate_backward(self, root: _Nodes) -> None:
        """Find good models to beat: drop each column in turn, and then always the cheapest."""
        n_columns = root.terms.shape[1]
        nodes, priority = root.take(np.zeros(n_columns, np.intp)), np.eye(n_columns)
        for _ in range(n_columns):
            nodes = self.drop(*self.split(nodes, priority))
            priority = -nodes.costs

    def branch_and_bound(self, root: _Nodes) -> None:
        """Visit every node that is promising, the deepest first, in batches of bounded size."""
        pending, work = [root], 0
        while pending:
            nodes = pending.pop()
            if not nodes.terms.size:
                continue
            if (work := work + nodes.rows.size) > limits.BEST_SUBSETS_WORK:
                raise LimitError(
                    "So many subsets fit about equally well that the search passed its limit of "
                    "work. Offer fewer terms, fix some with keep=, or use direction='both'."
                )
            rest, row, term = self.split(
                nodes, np.where(nodes.among(nodes.kept), np.inf, nodes.costs)
            )
            may_keep, may_drop = (terms >> term & 1 == 0 for terms in (rest.dropped, rest.kept))
            some = slice(None) if may_drop.all() else may_drop
            without = self.drop(rest.take(some), row[some], term[some])
            within = rest._replace(kept=rest.kept | self.needs[term])
            children = (
                within.take(may_keep & self.promising(within)),
                without.take(self.promising(without)),
            )
            if children[0].terms.size + children[1].terms.size == 0:
                continue
            if children[0].rows.size + children[1].rows.size > tuning.BEST_SUBSETS_VALUES:
                pending += reversed(children)
            else:
                pending.append(_Nodes._make(map(np.concatenate, zip(*children, strict=True))))


def _aliased(null_rows: Floats) -> Bools:
    squares = np.einsum("...k,...k->...", null_rows, null_rows)
    return np.asarray(squares > tolerances.SUBSET_ALIASED**2)


def _coefficients(rows: Floats, effects: Floats) -> tuple[Floats, Floats]:
    """Return each column's coefficient and its unscaled variance, which is infinite if aliased."""
    inverse, null = rows[:, :, : effects.shape[1]], rows[:, :, effects.shape[1] :]
    variances = np.einsum("ijk,ijk->ij", inverse, inverse)
    if null.size:
        variances[_aliased(null)] = np.inf
    return np.einsum("ijk,ik->ij", inverse, effects), variances


def _costs(rows: Floats, effects: Floats) -> Floats:
    coef, variances = _coefficients(rows, effects)
    return np.asarray(coef**2 / variances)


def _shares(rows: Floats, effects: Floats, stays: Bools) -> Floats:
    """Give each column a share, such that dropping any set costs at least the sum of its shares.

    If v_j is the part of the fit that is lost with column j alone, and v their sum over the set,
    the set costs at least 2a Σ|v_j|² − a²|v|² for any a. Positive cross-products bound |v|².
    """
    coef, variances = _coefficients(rows, effects)
    steps = np.where(stays, 0.0, coef / variances)
    lost = rows[:, :, : effects.shape[1]] * steps[:, :, None]
    products = lost @ lost.transpose(0, 2, 1).copy()
    costs, overlaps = coef * steps, np.einsum("ijk->ij", np.maximum(products, 0.0, out=products))
    a = (costs.sum(axis=1) / overlaps.sum(axis=1).clip(np.finfo(float).tiny))[:, None]
    return np.where(stays, np.inf, a * (2 * costs - a * overlaps))


def best_subsets(
    columns: Floats, response: Floats, terms: Ints, needs: Sequence[set[int]], tolerance: float
) -> list[set[int]]:
    """Return the terms of the best model of each rank that fits better than every smaller one.

    Parameters
    ----------
    columns : (n, p) array
        Of length one or zero. Any rows with the cross-products of the data will do.
    response : (n,) array
    terms : (p,) array
        Each column's term, from 0 to 62, or -1 if every model has the column.
    needs : list of sets
        For each term, all the others that a model must have with it.
    tolerance : float
        Singular values up to this are zero.
    """
    left, singular, right = np.linalg.svd(columns)
    rank, is_free = np.count_nonzero(singular > tolerance), terms >= 0
    rows = np.hstack([right[:rank].T / singular[:rank], right[rank:].T])[None, is_free]
    effects, residuals = np.hsplit((response @ left)[None], [rank])
    rss, none = (residuals**2).sum(axis=1), np.zeros(1, np.int64)
    costs = _costs(rows, effects)
    root = _Nodes(rows, terms[None, is_free], costs, effects, rss, none + rank, none, none)
    implies = np.eye(len(needs), dtype=np.int64)
    for term, others in enumerate(needs):
        implies[term, list(others)] = 1
    bits = 1 << np.arange(len(needs), dtype=np.int64)
    exact = tolerances.SUBSET_EXACT_FIT**2 * float(response @ response)
    tie = max(tolerances.SUBSET_TIED * float(rss[0]), exact, np.finfo(float).tiny)
    least, dropped = np.full(rank + 1, np.inf), np.zeros(rank + 1, np.int64)
    search = _Search(implies @ bits, bits @ implies, tie, least, dropped)
    search.record(root)
    search.eliminate_backward(root)
    search.branch_and_bound(root)
    smaller = np.minimum.accumulate(np.append(np.inf, search.least[:-1]))
    return [
        set(np.flatnonzero(bits & lacking == 0).tolist())
        for lacking in search.dropped[search.least + tie < smaller]
    ]
