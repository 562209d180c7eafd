"""Confirm that the columns which a stack passed over are combinations of earlier ones.

Cross-products cannot tell that from a near miss, so each combination is tried on the rows.
"""

from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design.block import weighted_sum
from betahat.linalg.cholesky import invert_stack
from betahat.models.by_group.tiles import Tile, Tiles


class Dependencies(NamedTuple):
    """One group's aliased columns."""

    combinations: Floats  # of the centred columns, each zero in every row: (aliased, columns)
    lengths: Floats  # of the centred columns
    total_weight: float


def exact_dependencies(
    tiles: Tiles, groups: Ints, aliased: Bools, total_weight: Floats
) -> dict[int, Dependencies]:
    """Find the dependencies of each group whose `aliased` columns are explained to rounding."""
    if not len(groups):
        return {}
    assert tiles.centres is not None
    width, places = aliased.shape[1], np.full(len(tiles.grouping), -1)
    places[groups] = np.arange(len(groups))

    def products(tile: Tile) -> list[Floats]:
        return [
            tile.gram(np.ones(tile.y.shape) if tile.total_weight is None else tile.total_weight)
        ]

    grams = tiles.sums(products, places >= 0)[groups].reshape(-1, width, width)
    slopes = np.tril(grams @ invert_stack(grams, ~aliased)[0], -1)
    combinations = (np.eye(width) - slopes) * aliased[..., None]
    lengths = np.sqrt(grams.diagonal(axis1=1, axis2=2))
    stored = np.hypot(lengths, tiles.centres[groups, :-1] * np.sqrt(total_weight)[:, None])
    stored[:, 0] *= not tiles.rows.design.intercept  # whose share depends on the centres
    rounding = np.abs(combinations) @ stored[..., None] * tolerances.STACKED_ROUNDING
    scaled = combinations / np.fmax(rounding, np.finfo(float).tiny)

    def misfit(tile: Tile) -> list[Floats]:
        squares = (scaled[places[tile.groups]] @ tile.x) ** 2
        return [weighted_sum(squares.sum(axis=1), tile.total_weight)]

    is_exact = tiles.sums(misfit, places >= 0)[groups, 0] < 1
    return {
        int(groups[k]): Dependencies(combinations[k, aliased[k]], lengths[k], total_weight[k])
        for k in np.flatnonzero(is_exact)
    }
