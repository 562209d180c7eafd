"""How far the estimates move when each cluster is left out: exactly, or by one Newton step."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import LimitError
from betahat.design import Block, Rows
from betahat.design.block import level_sums, times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.families.loss import RowScores
from betahat.solvers.absorb.within import less_effects, project
from betahat.vcov.cluster_shares import ClusterShares, held_by_two
from betahat.vcov.cluster_sums import nested_effects, runs, sums_by


def jackknife_shifts(
    rows: Rows, scores: RowScores, clusters: Grouping, rank: int
) -> tuple[Floats, list[ClusterShares]]:
    """Return (clusters, rank) shifts, and what one or two clusters alone identify, if anything.

    What only one cluster informs is not moved by its loss.
    """
    nested = nested_effects(rows, clusters)
    sizes = [len(factor) for factor in rows.design.absorbed]
    width = rank + sum(size for size, inside in zip(sizes, nested, strict=True) if not inside)
    if len(clusters) * width**2 > limits.JACKKNIFE_PRODUCTS:
        raise LimitError(
            f"The jackknife of {len(clusters):,} clusters, with {width:,} coefficients and fixed "
            f"effects that cross them, is past the limit of {limits.JACKKNIFE_PRODUCTS:,} "
            "cross-products. It matters only with few clusters, so leave vcov out."
        )
    crossing = _crossing_effects(rows, scores, nested) if width > rank else None

    def summarize(block: Block) -> tuple[GroupSums, float]:
        found, columns = scores(block), block.toarray().T
        if crossing:
            columns = np.vstack([columns, crossing(block)])
        weights = times(found.information, block.counts)
        assert weights is not None

        def add_up(groups: Ints, n_groups: int) -> Floats:
            sums = level_sums(groups, n_groups, times(found.equations[0], block.counts), columns)
            return np.hstack([sums, products_by(groups, n_groups, columns * np.sqrt(weights))])

        return sums_by(clusters, block, add_up), float(weights.sum())

    summary, total_weight = rows.reserve(3 * width).reduce(summarize)
    sums, products = np.hsplit(summary.total(), [width])
    products = products.reshape(len(sums), width, width)
    whole = products.sum(axis=0)
    scales = np.sqrt(np.append(whole.diagonal()[:rank], np.full(width - rank, total_weight)))
    scales[scales == 0] = 1.0
    values, vectors = np.linalg.eigh(whole / np.outer(scales, scales))
    kept = values > 1e-13
    axes = vectors[:, kept] / np.sqrt(values[kept]) / scales[:, None]
    # Along these axes, the information in all the rows is the identity.
    shares = axes.T @ products @ axes
    shifts, lone = _without_each(shares, sums @ axes) @ axes[:rank].T, _identified_alone(shares)
    return shifts, [ClusterShares(axes[:rank], lone, lone[:0], np.arange(0))] if len(lone) else []


def _identified_alone(shares: Floats) -> Floats:
    """Return the directions of which nothing is known without some one or two clusters."""
    heavy = shares[np.einsum("gii->g", shares) > tolerances.WHOLE_CLUSTER_SHARE / 2]
    if np.linalg.eigvalsh(heavy).max(initial=0.0) <= tolerances.WHOLE_CLUSTER_SHARE / 2:
        return np.empty((0, shares.shape[1]))
    values, vectors = np.linalg.eigh(shares)
    kept = values > 1e-12
    directions = vectors.transpose(0, 2, 1)[kept] * np.sqrt(values[kept, None])
    return held_by_two(
        directions,
        np.unique(kept.nonzero()[0], return_inverse=True)[1],
        tolerances.WHOLE_CLUSTER_SHARE,
    )


def _without_each(shares: Floats, sums: Floats) -> Floats:
    """Solve (I − share) shift = sum for each cluster."""
    rest, shifts = np.eye(sums.shape[1]) - shares, np.empty_like(sums)
    light = np.einsum("gii->g", shares) < 0.9  # so that the rest cannot be singular
    shifts[light] = np.linalg.solve(rest[light], sums[light, :, None])[..., 0]
    values, vectors = np.linalg.eigh(rest[~light])
    along = np.einsum("gij,gi->gj", vectors, sums[~light])
    along /= np.where(values > tolerances.JACKKNIFE_NOTHING_LEFT, values, np.inf)
    shifts[~light] = np.einsum("gij,gj->gi", vectors, along)
    return shifts


def products_by(groups: Ints, n_groups: int, columns: Floats) -> Floats:
    """Return each group's cross-products of (k, rows) columns, as (groups, k × k)."""
    products = np.zeros((n_groups, len(columns), len(columns)))
    order, members = runs(groups)
    ordered = columns.take(order, axis=1)
    for group, run in members.items():
        own = ordered[:, run]
        np.matmul(own, own.T, out=products[group])
    return products.reshape(n_groups, -1)


def _crossing_effects(
    rows: Rows, scores: RowScores, nested: list[bool]
) -> Callable[[Block], Floats]:
    """Return what writes out the indicators of the effects that cross clusters, less the others.

    Nested effects go with their cluster. The others are estimated again without it.
    """
    factors = rows.design.absorbed
    inside = [place for place, is_inside in enumerate(nested) if is_inside]
    crossing = {place: len(factors[place]) for place in range(len(nested)) if not nested[place]}

    def indicators(block: Block) -> Floats:
        columns = [block.absorbed[at] == np.arange(size)[:, None] for at, size in crossing.items()]
        return np.vstack(columns, dtype=np.float64)

    def as_columns(block: Block) -> Block:
        dense, groups = np.vstack([block.ones, indicators(block)]), block.groups
        weights, own = scores(block).information, tuple(groups[at] for at in inside)
        return replace(block, dense=dense, weights=weights, groups=own)

    if not inside:
        return indicators
    shown = rows.map_blocks(as_columns, sum(crossing.values()))
    effects = project(shown, [len(factors[at]) for at in inside]).effects
    return lambda block: less_effects(
        indicators(block), effects, [block.absorbed[at] for at in inside]
    )
