"""The two ways of averaging predictions over a reference grid: balanced, and over the rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import itemgetter

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import LimitError
from betahat.base.levels import Label
from betahat.design import Rows
from betahat.families.links import IDENTITY
from betahat.families.loss import SeparatingDirection, row_sizes
from betahat.inference.effects.average_predictions import (
    average_by,
    batch_rows,
    column_levels,
    estimates_and_gradients,
    means_and_slopes,
    n_gradients,
    prediction_sums,
)
from betahat.inference.effects.each_level import EachLevel
from betahat.inference.effects.estimates import Estimates
from betahat.inference.effects.level_shares import level_shares, require_few_averages
from betahat.inference.effects.reference_grid import (
    Axis,
    Points,
    ReferenceGrid,
    combinations,
    n_combinations,
)
from betahat.linalg.matrices import as_dense, stack_rows
from betahat.results.absorbed import EffectSums, sums_by_level
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch


def balanced_means(
    model: LinearModel, grid: ReferenceGrid, cells: Points, others: Sequence[Axis]
) -> Estimates:
    """Average over the `others` with equal weights."""
    if not model.mean_labels:
        return Estimates.of_rows(model, grid.balanced_rows(cells))
    # Probabilities of several classes have no one link, so emmeans averages them as they are.
    sums = np.zeros((len(cells.means), len(model.mean_labels), 1 + n_gradients(model)))
    for points, batch in grid.points(cells, others, batch_rows(model)):
        for cell in range(points.means[0], points.means[-1] + 1):
            own = points.means == cell
            sums[cell] += prediction_sums(model, grid.encode(batch[own]), points.shares[own])
    return _from_averages(model, sums)


def balanced_over_effects(
    model: LinearModel, grid: ReferenceGrid, cells: Points, training: Rows
) -> tuple[Estimates, str]:
    """Add to balanced means an average of the fixed effects, and say which.

    It is the first of `level_shares` that leaves the most means estimable.
    """
    assert model.effects
    grid = replace(grid, design=replace(grid.design, groups=()))
    found, null = Estimates.of_rows(model, grid.balanced_rows(cells)), model.effects.null
    tried = []
    for each in level_shares(model, grid, cells, training):
        product = found.non_estimability + (each.shares @ np.concatenate(null))[each.of_mean]
        tried.append((np.count_nonzero(np.abs(product) > 1), product, each))
        if not tried[-1][0]:
            break
    _, non_estimability, (shares, of_mean, description) = min(tried, key=itemgetter(0))

    def speeds(along: SeparatingDirection | None) -> Floats | float:
        if along is None:
            return 0.0
        moves: Floats = shares @ np.concatenate([own[:-1] for own in along.effects])
        return moves[of_mean] / along.tolerance

    averages = shares @ np.nan_to_num(np.concatenate(model.effects.values))
    values = found.values + averages[of_mean]
    found = replace(
        found,
        values=values,
        gradients=np.hstack([found.gradients, np.eye(len(shares))[of_mean]]),
        non_estimability=non_estimability,
        separation=found.separation + speeds(model.limit),
        openness=found.openness + speeds(model.open_direction),
        effects=EffectSums.of(model, training, shares),
        size=row_sizes(values),
    )
    return found, description


def observed_means(
    model: LinearModel,
    rows: Rows,
    grid: ReferenceGrid,
    shown: Sequence[Axis],
    others: Sequence[Axis],
    subgroups: Sequence[str],
    training: Rows | None,
) -> tuple[list[tuple[Label, ...]], Estimates]:
    """Average over the rows, and over any values that `others` are given."""
    if model.effects:
        sizes = (len(column_levels(rows, name, limits.EFFECT_GROUPS)) for name in subgroups)
        require_few_averages(model, n_combinations(shown) * prod(sizes))
    total = partial(_sums_at, model, grid, shown, others, _each_level(model, grid, shown))
    require_few = partial(_require_few, n_combinations(shown) * (len(model.mean_labels) or 1))
    labels, by_group = average_by(model, rows, subgroups, total, require_few)
    averages = stack_rows(by_group)
    if not (model.effects and training):
        return labels, _from_averages(model, averages)
    # Each mean has its own weighted sum of the effects.
    sums, weights = np.hsplit(averages[:, 0], [1 + model.rank])
    values, gradients = estimates_and_gradients(model, sums)
    if model.link is IDENTITY:
        values = values + weights @ np.nan_to_num(np.concatenate(model.effects.values))
    found = Estimates.of_means(model, values, np.hstack([gradients, np.eye(len(sums))]))
    return labels, replace(found, effects=EffectSums.of(model, training, np.nan_to_num(weights)))


def _each_level(model: LinearModel, grid: ReferenceGrid, shown: Sequence[Axis]) -> EachLevel | None:
    """Return the factor with the most levels, if the means are at all of them in their order."""
    axis = max(shown, key=lambda axis: len(axis.labels), default=None)
    if axis is None or model.effects:
        return None
    factor = EachLevel(model, grid.design, axis.column)
    return factor if factor.levels == tuple(axis.labels) else None


def _sums_at(
    model: LinearModel,
    grid: ReferenceGrid,
    shown: Sequence[Axis],
    others: Sequence[Axis],
    factor: EachLevel | None,
    batch: Batch,
    weights: Floats,
) -> Floats:
    """Sum predictions with each combination set in every row, as (cells, means, 1 + parameters).

    The parameters end with any fixed effects.
    """
    columns, axes, n_cells = grid.with_held(batch).columns, [*shown, *others], n_combinations(shown)
    size = 1 + n_gradients(model)
    n_levels = sum(map(len, model.design.absorbed))
    sums = np.zeros((n_cells, len(model.mean_labels) or 1, size + n_levels))
    factor = factor if factor and factor.suits(grid.with_held(batch)) else None
    own = [axis.column for axis in axes].index(factor.column) if factor else 0
    stride = n_combinations(axes[:own])  # from a cell to the next level's
    for index, places in enumerate(combinations(axes)):
        if factor and places[own]:
            continue
        pairs, cell = zip(axes, places, strict=True), index % n_cells
        filled = {axis.column: axis.values[np.full(len(batch), place)] for axis, place in pairs}
        changed = Batch({**columns, **filled}, batch.rows)
        if factor:
            cells = slice(cell, cell + stride * len(factor.levels), stride)
            sums[cells, 0] += as_dense(factor.sums(changed, weights))
            continue
        block = grid.encode(changed)
        sums[cell, :, :size] += prediction_sums(model, block, weights)
        if model.effects:
            slopes = weights * means_and_slopes(model, model.eta(block))[1]
            sums[cell, 0, size:] += np.concatenate(sums_by_level(model, block, slopes))
    return sums / n_combinations(others)


def _from_averages(model: LinearModel, averages: Floats) -> Estimates:
    """Read averages of `prediction_sums` for each cell, and put them in order of class."""
    by_class = averages.transpose(1, 0, 2).reshape(-1, averages.shape[-1])
    return Estimates.of_means(model, *estimates_and_gradients(model, by_class))


def require_few_means(model: LinearModel, n_cells: int) -> None:
    """Refuse more means than a result may hold."""
    _require_few(n_cells, len(model.mean_labels) or 1)


def _require_few(a_group: int, n_groups: int) -> None:
    if (n_means := a_group * n_groups) > limits.MEANS:
        raise LimitError(
            f"That makes {n_means:,} means, past the limit of {limits.MEANS:,}. Name fewer "
            "factors, or choose levels with at=."
        )
