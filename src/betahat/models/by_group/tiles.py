"""Rows rearranged so that one matrix product serves many groups.

A tile holds groups of nearly equal size as a rectangle, padded with rows that count for nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Encoding, Rows
from betahat.design.block import times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.engine.passes import reduce_each
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Outcomes
from betahat.results.grouped import runs_of
from betahat.sources import Batch


class Tile(NamedTuple):
    """Some groups' rows. Each array has the groups first and their rows last."""

    groups: Ints
    x: Floats  # (groups, columns, rows)
    y: Array  # as the family takes it; for least squares, less any offset
    offset: Floats | None
    weights: Floats | None  # of one copy of each row, its trials included
    trials: Floats | None
    counts: Floats | None  # zero in the padding
    total_weight: Floats | None

    @property
    def outcomes(self) -> Outcomes:
        """What a likelihood needs besides the linear predictors."""
        return Outcomes(self.y, self.total_weight, self.offset)

    def dot(self, coef: Floats) -> Floats:
        """Multiply each group's columns by its own row of `coef`, which has one for every group."""
        return (coef[self.groups, None] @ self.x)[:, 0]

    def tdot(self, values: Floats) -> Floats:
        """Multiply each group's columns by its own values, one for each row."""
        return (self.x @ values[..., None])[..., 0]

    def gram(self, weights: Floats) -> Floats:
        """Return each group's weighted cross-products."""
        return (self.x * weights[:, None]) @ self.x.mT

    def among(self, wanted: Bools) -> "Tile":
        """Leave out the groups that are not wanted, if that saves more than the copy costs."""
        kept = wanted[self.groups]
        if 2 * np.count_nonzero(kept) > len(kept):
            return self
        return Tile._make(None if values is None else values[kept] for values in self)

    def centred(self, centres: Floats) -> "Tile":
        """Subtract each group's centres of its columns, in place, and then of its response."""
        own = centres[self.groups, :, None]
        np.subtract(self.x, own[:, :-1], out=self.x)
        return self._replace(y=self.y - own[:, -1]) if own[:, -1].any() else self


def _rectangles(codes: Ints, width: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield each tile's groups, their sizes, and its rows. Padding repeats a group's last row."""
    order, groups, starts, sizes = runs_of(codes)
    classes = (np.log(sizes) / np.log(tuning.TILE_SIZE_RATIO)).astype(np.intp)
    for size_class in np.unique(classes):
        alike = np.flatnonzero(classes == size_class)
        step = max(1, tuning.TILE_VALUES // (width * int(sizes[alike].max())))
        for some in np.split(alike, range(step, len(alike), step)):
            within = np.minimum(np.arange(sizes[some].max()), sizes[some, None] - 1)
            yield groups[some], sizes[some], order.take(starts[some, None] + within)


def _tile(
    design: Encoding, likelihood: FamilyLikelihood, batch: Batch, rectangle: tuple[Ints, Ints, Ints]
) -> Tile:
    groups, sizes, rows = rectangle
    block = design.encode(batch[rows.ravel()])
    y, offset = likelihood.response(block), block.offset
    if likelihood.is_quadratic:
        y, offset = block.centred_response, None
    vectors = offset, likelihood.weights(block), block.trials, block.counts
    offset, weights, trials, counts = (x if x is None else x.reshape(rows.shape) for x in vectors)
    if sizes.min() < rows.shape[1]:
        counts = times(counts, (np.arange(rows.shape[1]) < sizes[:, None]).astype(np.float64))
    x = block.to_dense().reshape(design.width, *rows.shape).swapaxes(0, 1)
    return Tile(
        groups, x, y.reshape(rows.shape), offset, weights, trials, counts, times(weights, counts)
    )


@dataclass(frozen=True, eq=False)
class Tiles:
    """All the rows as tiles: held in memory, or else made again in each pass."""

    rows: Rows  # with no centres and no group terms
    grouping: Grouping
    likelihood: FamilyLikelihood
    held: list[Tile] | None = None
    centres: Floats | None = None

    def holding(self, batch: Batch) -> "Tiles":
        """Make the tiles once, given all the rows."""
        design = self.rows.design
        spare = set(self.grouping.columns).difference(design.fields)
        unkeyed = {name: column for name, column in batch.columns.items() if name not in spare}
        make = partial(_tile, design, self.likelihood, Batch(unkeyed, batch.row_numbers()))
        rectangles = list(_rectangles(self.grouping.codes(batch), design.width))
        return replace(self, held=reduce_each(rectangles, lambda own: [make(own)]))

    def centred(self, centres: Floats) -> "Tiles":
        """Centre each group's columns and response. This uses up any tiles that are held."""
        held = self.held and reduce_each(self.held, lambda tile: [tile.centred(centres)])
        return replace(self, held=held, centres=centres)

    def sums(self, summarize: Callable[[Tile], list[Floats]], wanted: Bools) -> Floats:
        """Add up some figures for each group, as (groups, figures). Only the `wanted` are right."""
        design, grouping, likelihood = self.rows.design, self.grouping, self.likelihood
        centres, n_groups = self.centres, len(wanted)

        def of_tile(tile: Tile) -> list[tuple[Any, Floats]]:
            if not len((tile := tile.among(wanted)).groups):
                return []
            with np.errstate(all="ignore"):  # a group that overflows is fitted alone
                figures = [own.reshape(len(own), -1) for own in summarize(tile)]
            return [(tile.groups, np.hstack(figures))]

        def of_batch(batch: Batch) -> tuple[GroupSums | None]:
            rectangles = _rectangles(grouping.codes(batch), design.width)
            tiles = (_tile(design, likelihood, batch, own) for own in rectangles)
            found = (of_tile(tile if centres is None else tile.centred(centres)) for tile in tiles)
            return (reduce(engine.merge, (GroupSums(n_groups, own) for own in found if own), None),)

        if self.held is None:
            size = min(design.block_rows, max(256, 8 * tuning.TILE_VALUES // design.width**2))
            (sums,) = self.rows.reduce_batches(of_batch, size)
            assert sums is not None
            return sums.total()
        pieces = reduce_each(self.held, of_tile)
        total = np.zeros((n_groups, pieces[0][1].shape[1]))
        for groups, figures in pieces:
            total[groups] = figures
        return total
