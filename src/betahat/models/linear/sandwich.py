"""Standard errors that allow for unequal variances, or for dependence within clusters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from betahat.arrays import Array, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.design.learning import levels_of
from betahat.design.variables import Variable
from betahat.errors import BetahatError, DataError, counted, require_choice, warn
from betahat.formula import Name
from betahat.models.linear.influence import FULL_LEVERAGE
from betahat.sources import Field, Labels

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3")

# For one copy of each row: what multiplies x in its score, and in its information (None for one).
RowTerms: TypeAlias = Callable[[Block], tuple[Floats, Floats | None]]


class Sandwich(NamedTuple):
    """A robust covariance matrix of the working coefficients."""

    covariance: Floats
    name: str
    n_clusters: int | None = None
    notes: tuple[str, ...] = ()


def require_kind(vcov: str, cluster: str | None) -> None:
    """Refuse an unknown kind of standard error, or one that clusters cannot have."""
    require_choice("vcov", vcov, KINDS)
    if cluster is not None and vcov in ("HC2", "HC3"):
        raise BetahatError(f"Clustered errors have no {vcov} form. Leave vcov out, or use HC1.")


def sandwich(rows: Rows, bread: Floats, terms: RowTerms, kind: str) -> Sandwich:
    """Estimate the covariance as R's sandwich package does, from rows in working columns."""
    design = rows.design
    nobs, rank = design.census.nobs, len(bread)
    correction = 1.0
    if kind == "HC1":
        correction = (nobs - bool(design.roles.cluster)) / (nobs - rank) if nobs > rank else np.nan
    if design.roles.cluster:
        sums = cluster_sums(rows.holding(design.width), partial(_score_sums, terms)) @ bread
        n_clusters = len(sums)
        if n_clusters < 2:
            raise DataError(
                f"cluster={design.roles.cluster!r} has one value, and clustered errors need at "
                "least two. Name another column, or use vcov='HC3'."
            )
        name = f"clustered by {design.roles.cluster} ({counted(n_clusters, 'cluster')}, {kind})"
        covariance = sums.T @ sums * (correction * n_clusters / (n_clusters - 1))
        return Sandwich(covariance, name, n_clusters)

    power = {"HC2": 1, "HC3": 2}.get(kind, 0)

    def meat(block: Block) -> tuple[Gram, int]:
        scores, weights = terms(block)
        squares, n_exact = scores**2, 0
        if power:
            leverage = block.quadratic(bread) * (1.0 if weights is None else weights)
            if leverage.max() > FULL_LEVERAGE:
                exact = leverage > FULL_LEVERAGE
                squares[exact], leverage[exact], n_exact = 0.0, 0.0, int(exact.sum())
            squares /= (1 - leverage) ** power
        return block.gram(times(squares, block.counts)), n_exact

    filling, n_exact = rows.reduce(meat)
    notes = []
    if n_exact:
        notes.append(
            f"{counted(n_exact, 'row')} with leverage 1 cannot show their variance, so {kind} "
            "errors are too small for the terms that rest on them. Merge levels that have one row."
        )
        warn(notes[0])
    return Sandwich(bread @ filling.matrix() @ bread * correction, kind, None, tuple(notes))


@dataclass(frozen=True, eq=False)
class _Totals:
    """Score sums by cluster, in pieces that are added up once they outgrow the first."""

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


def _score_sums(terms: RowTerms, block: Block, groups: Ints, n_groups: int) -> Floats:
    return block.group_sums(groups, n_groups, times(terms(block)[0], block.counts))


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
