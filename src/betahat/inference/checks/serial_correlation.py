"""Whether each row's residual resembles that of the row before it."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.design import Block, Rows
from betahat.engine import merge
from betahat.inference.checks.findings import ALPHA, Finding, takes_vcov
from betahat.inference.checks.residual_terms import Axes, Equation
from betahat.vcov.wald import two_sided_p

_LARGE_CORRELATION = 0.15
# A column is sorted, perhaps within a few groups, if only this share of its steps go the other way.
_MOST_REVERSALS = 0.05


class _LagSums(NamedTuple):
    """Sums over pairs of neighbouring rows."""

    products: float  # of their Pearson residuals
    squared_products: float
    steps: Floats  # (2, columns): the rises and falls of the response, then of each predictor


class _Ends(NamedTuple):
    """A block's first and last rows, which pair with those of the blocks beside it."""

    row: int
    values: Floats


def serial_correlation(
    equation: Equation, rows: Rows, axes: Axes, notes: list[str]
) -> dict[str, list[Finding]]:
    """Test the residuals' correlation at lag one, unless the rows' order can say nothing of it."""
    design = rows.design
    # Clustered errors allow for it already, and a row with a count has no one place in the order.
    if design.roles.cluster or design.roles.counts:
        return {}
    pairs, squares, ends = rows.reduce(partial(_summarize, equation, axes))
    for before, after in pairwise(sorted(ends, key=lambda block: block.row)):
        pairs = merge(pairs, _lag_sums(np.column_stack([before.values[:, 1], after.values[:, 0]])))
    if not 0 < squares < np.inf:
        return {}
    n_rows = rows.census.n_rows
    n_steps = pairs.steps.sum(axis=0)
    in_order = pairs.steps.min(axis=0) <= np.maximum(_MOST_REVERSALS * n_steps, 1)
    # Sorting by the response correlates any residuals. A series that grows along with a predictor,
    # such as time, is in its natural order.
    if in_order[0] and not (in_order & (n_steps > n_rows / 2))[1:].any():
        notes.append("The rows are sorted by the response, so serial correlation goes unchecked.")
        return {}

    correlation = excess = pairs.products / squares
    if correlation < 0:
        # Fitting alone makes neighbours differ, by at most this (Durbin and Watson's bound).
        rank = equation.basis.rank
        excess = min(correlation + rank / (n_rows - rank), 0.0)
    # The second form allows for variances that change along the rows.
    error = max(n_rows**-0.5, pairs.squared_products**0.5 / squares)
    if abs(excess) < _LARGE_CORRELATION or two_sided_p(excess / error, np.inf) >= ALPHA:
        return {"serial_correlation": []}
    message = f"Residuals of neighbouring rows have a correlation of {number(correlation, 2)}."
    hac = "use vcov='HAC', or " if takes_vcov(design) else ""
    by_group = "give the group a random term" if design.smooths else "cluster by the group"
    advice = (
        f"The standard errors assume independent rows. If the rows are in order of time, {hac}add "
        f"lags or a trend. If they are sorted by a group or a predictor, {by_group} or add a term."
    )
    return {"serial_correlation": [Finding("serial_correlation", message, advice)]}


def _summarize(equation: Equation, axes: Axes, block: Block) -> tuple[_LagSums, float, list[_Ends]]:
    score, information, _ = equation.scores(block)
    pearson = score / np.sqrt(np.where(information > 0, information, np.inf))
    response = block.y if block.trials is None else block.y / block.trials
    values = np.vstack([pearson, response, axes.values(equation, block)[:-1]])
    ends = _Ends(int(block.batch.rows[0]), values[:, [0, -1]])
    return _lag_sums(values), float(pearson @ pearson), [ends]


def _lag_sums(values: Floats) -> _LagSums:
    """Sum over neighbours, given residuals, then the response and predictors, as (k, rows)."""
    before, after = values[:, :-1], values[:, 1:]
    products = before[0] * after[0]
    steps = np.array([(after[1:] > before[1:]).sum(axis=1), (after[1:] < before[1:]).sum(axis=1)])
    return _LagSums(float(products.sum()), float(products @ products), steps)
