"""How much each level of the absorbed factors counts in a balanced mean."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import LimitError
from betahat.design import Block, Rows
from betahat.design.block import level_sums
from betahat.inference.effects.reference_grid import Axis, Points, ReferenceGrid
from betahat.inference.term_groups import inputs_of
from betahat.results.absorbed import sums_by_level
from betahat.results.linear_model import LinearModel

AS_IN_ROWS = "as in the rows"


class LevelShares(NamedTuple):
    """Weighted averages of the fixed effects, and the one that each mean takes."""

    shares: Floats  # (averages, levels of every factor); a factor's add up to one
    of_mean: Ints
    description: str


def level_shares(
    model: LinearModel, grid: ReferenceGrid, cells: Points, rows: Rows
) -> Iterator[LevelShares]:
    """Yield ways to average the effects, the most balanced first. Not all need be estimable."""
    assert model.effects
    same = np.zeros(len(cells.means), np.intp)
    equal = np.concatenate([own / own.sum() for own in model.effects.kept])
    yield LevelShares(equal[None], same, "each level counts equally")
    if nested := _nested_shares(model, grid, cells, rows):
        yield nested
    sizes = rows.reduce(lambda block: sums_by_level(model, block, block.counts))
    yield LevelShares(np.concatenate([own / own.sum() for own in sizes])[None], same, AS_IN_ROWS)


def require_few_averages(model: LinearModel, n_averages: int) -> None:
    """Refuse more averages of the fixed effects than a result may hold."""
    n_levels = sum(map(len, model.design.absorbed))
    most = min(limits.MEANS_WITH_FIXED_EFFECTS, limits.MEANS_TIMES_EFFECTS // n_levels)
    if n_averages > most:
        raise LimitError(
            f"With {n_levels:,} fixed effects the limit is {most:,} means that each have their own "
            f"average effect, and that makes up to {n_averages:,}. Name fewer factors, or choose "
            "levels with at=."
        )


def _nested_shares(
    model: LinearModel, grid: ReferenceGrid, cells: Points, rows: Rows
) -> LevelShares | None:
    """Count levels equally within the predictors that they are nested in, as people are in sex."""
    assert model.effects
    aliased = (x for x in grid.design.layout.terms if model.basis.aliased[x.columns].any())
    columns = dict.fromkeys(name for item in aliased for name in inputs_of(grid.design, item))
    axes = [grid.axes[name] for name in columns if grid.is_single_column(name)]
    if not axes:
        return None

    def moments(block: Block) -> tuple[Floats, ...]:
        places = np.array(list(grid.places(block.batch, axes).values()), np.float64)
        powers = np.vstack([block.ones, places, places**2])
        factors = zip(block.absorbed, model.design.absorbed, strict=True)
        return tuple(level_sums(codes, len(own), None, powers) for codes, own in factors)

    by_group, groups, names = [], [], dict[str, None]()
    by_factor = rows.reserve(4 * len(axes)).reduce(moments)
    for sums, kept in zip(by_factor, model.effects.kept, strict=True):
        places, squares = np.hsplit(sums[kept, 1:] / sums[kept, :1], 2)
        # A number that is held at a value of its own, such as its mean, has no place in any row.
        is_parent = (squares == places**2).all(axis=0) & (places >= 0).any(axis=0)
        parents = [axes[k] for k in np.flatnonzero(is_parent)]
        names |= dict.fromkeys(axis.name for axis in parents)
        found, group, sizes = np.unique(
            places[:, is_parent], axis=0, return_inverse=True, return_counts=True
        )
        by_group.append(_group_shares(grid, cells, parents, found) / sizes)
        groups.append(group)
    if not names:
        return None
    by_mean = np.hstack(by_group)
    _, first, of_mean = np.unique(by_mean, axis=0, return_index=True, return_inverse=True)
    require_few_averages(model, len(first))
    is_kept = np.concatenate(model.effects.kept)
    shares = np.zeros((len(first), len(is_kept)))
    pairs = zip(by_group, groups, strict=True)
    shares[:, is_kept] = np.hstack([own[np.ix_(first, group)] for own, group in pairs])
    return LevelShares(shares, of_mean, f"each level counts equally within {' and '.join(names)}")


def _group_shares(
    grid: ReferenceGrid, cells: Points, parents: Sequence[Axis], groups: Floats
) -> Floats:
    """Return each group's share in each mean, given the groups' (groups, parents) places."""
    index = {tuple(places): k for k, places in enumerate(groups.tolist())}
    shares = np.zeros((len(cells.means), len(groups)))
    averaged = [axis for axis in parents if axis.column not in cells.places]
    for points, _ in grid.points(cells, averaged, grid.design.block_rows):
        for point, mean in enumerate(points.means):
            places = tuple(points.places[axis.column][point] for axis in parents)
            if places in index:
                shares[mean, index[places]] += points.shares[point]
    shares[~shares.any(axis=1)] = 1.0  # such a mean is then found not to be estimable
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))
