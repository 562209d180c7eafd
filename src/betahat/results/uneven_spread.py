"""Whether the spread of a logged response's residuals varies too much for one smearing factor.

Rows are grouped by the fitted value, by each predictor, and by a regression of the residuals' sizes
on all of those. Where groups clearly differ in spread, each one's own factor is compared with that
of all. Levene's test says what is clear, so that chance and outliers refuse nothing. The numeric
columns are first screened together, on a pilot sample, and most fits need no more than that.
"""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Encoding

MOST_ERROR, MOST_SHARE = 0.25, 0.1  # a factor may be so far off, in less than this share of rows
_SAMPLE_ROWS, _MOST_COLUMNS = 20_000, 50
_GOLDEN = np.uint32(2**32 * (5**0.5 - 1) / 2)
_MOST_BINS, _ROWS_A_BIN, _SMALLEST_GROUP = 20, 50, 15
_ALPHA = 2e-4  # the chance of finding a difference where there is none
# The screen lets through far more than the full test does.
_SCREEN_ALPHA, _SCREEN_RATIO = 0.05, 1.2
_PILOT_ROWS, _PILOT_SENSITIVITY = 2_000, 0.35
_SHAPE_POINTS = 500
_LEAST_VARIANCE = 0.05  # under which no tenth of the rows can have so large a factor


class Residuals(NamedTuple):
    """Some rows' residuals, in natural logs, and what their spread may depend on."""

    errors: Floats
    counts: Floats
    weights: Floats
    numbers: list[Floats]  # the fitted values first
    factors: list[Ints]  # as codes

    @classmethod
    def sampled(
        cls, design: Encoding, n_rows: int, block: Block, fitted: Floats, errors: Floats
    ) -> "Residuals":
        """Take a block's share of the sample."""
        share = _SAMPLE_ROWS / n_rows
        chosen = _in_sample(block.batch.row_numbers(), share) & ~np.isnan(errors)
        numbers, factors = [fitted], list(block.absorbed)
        for variable in [own for own in design.variables if not own.sparse][:_MOST_COLUMNS]:
            values = variable.values(block.batch, design.state)
            if variable.levels:
                factors.append(values)
            else:
                numbers += list(np.atleast_2d(values.T)[:_MOST_COLUMNS])
        counts, weights = (
            np.ones(len(block)) if own is None else own for own in (block.counts, block.weights)
        )
        every = cls(errors, counts, weights, numbers[:_MOST_COLUMNS], factors)
        return every if chosen.all() else every.take(np.flatnonzero(chosen))

    def take(self, rows: Ints) -> "Residuals":
        """Return some rows."""
        errors, counts, weights = (own[rows] for own in self[:3])
        numbers, factors = [x[rows] for x in self.numbers], [x[rows] for x in self.factors]
        return Residuals(errors, counts, weights, numbers, factors)

    def merge(self, other: "Residuals") -> "Residuals":
        """Add other rows."""
        errors, counts, weights = map(np.append, self[:3], other[:3])
        numbers = list(map(np.append, self.numbers, other.numbers))
        factors = list(map(np.append, self.factors, other.factors))
        return Residuals(errors, counts, weights, numbers, factors)

    @property
    def evidence(self) -> Floats:
        """Each row's weight, scaled to add up to the effective sample size."""
        weights = self.counts * self.weights
        return np.asarray(weights * (weights.sum() / (weights @ self.weights)))


def _in_sample(row_numbers: Ints, share: float) -> Bools:
    """Mark a share of the rows, evenly spread and with no period."""
    return row_numbers.astype(np.uint32) * _GOLDEN < share * 2**32  # the products wrap round


def is_uneven(found: Residuals) -> bool:
    """Whether one factor is off by more than `MOST_ERROR` for `MOST_SHARE` of the rows."""
    errors = found.errors
    if len(errors) < 2 or _variance(errors, weights := found.evidence) < _LEAST_VARIANCE:
        return False
    alpha = _ALPHA / (len(found.numbers) + len(found.factors) + 1)
    order = None
    for groups in _groupings(found, weights, alpha):
        order = np.argsort(errors) if order is None else order  # once, for all their medians
        if _share_off(errors[order], weights[order], groups[order], alpha) > 0.999 * MOST_SHARE:
            return True
    return False


def _groupings(found: Residuals, weights: Floats, alpha: float) -> Iterator[Ints]:
    yield from (_pooled(codes, weights) for codes in found.factors)
    pilot = _pilot(found, weights)
    yield from (_binned(column, weights) for column in compress(found.numbers, _screen(pilot)))
    # Several predictors may each move the spread a little, and together a lot.
    if _regress_sizes(pilot)[1] < _SCREEN_ALPHA:
        fitted, p_value = _regress_sizes(found)
        if p_value < alpha:
            yield _binned(fitted, weights)


def _pilot(found: Residuals, weights: Floats) -> Residuals:
    """Take enough rows to show any difference in spread that is large enough to matter."""
    errors = found.errors
    # The slope of the log factor in the log spread, which for normal errors is their variance.
    sensitivity = _mean(errors, weights * np.exp(errors - errors.max())) - _mean(errors, weights)
    n_needed = _PILOT_ROWS * max(1.0, float(sensitivity) / _PILOT_SENSITIVITY) ** 2
    share = n_needed * (weights @ weights) / weights.sum() ** 2
    chosen = _in_sample(np.arange(len(errors)), share)
    return found if chosen.all() else found.take(np.flatnonzero(chosen))


def _screen(found: Residuals) -> Bools:
    """Mark the numeric columns along which the spread may differ, significantly and by enough.

    Each is cut into runs of equally many rows, and all runs share one median.
    """
    errors, weights = found.errors, found.evidence
    shape = _quantiles(errors, weights)
    sizes = _sizes(errors - shape[_SHAPE_POINTS // 2], weights)
    n_runs, ranked = min(_MOST_BINS, len(errors)), np.argsort(found.numbers)
    starts = np.arange(n_runs) * len(errors) // n_runs
    totals, sums = (np.add.reduceat(x.take(ranked), starts, 1) for x in (weights, weights * sizes))
    mean_size, spreads = _mean(sizes, weights), sums / totals
    between = np.sum(totals * (spreads - mean_size) ** 2, axis=1) / weights.sum()
    explained = between / (_variance(sizes, weights) or np.inf)
    suspect = _p_value(explained, n_runs - 1, weights.sum()) < _SCREEN_ALPHA
    if suspect.any():
        scales = np.array([spreads.min(axis=1), spreads.max(axis=1)]) / mean_size
        least, most = _log_factors(scales, shape - _mean(errors, weights))
        suspect &= most - least > np.log(_SCREEN_RATIO)
    return suspect


def _regress_sizes(found: Residuals) -> tuple[Floats, float]:
    """Regress the residuals' sizes on all the predictors. Give the fitted values and p-value."""
    weights = found.evidence
    levels = (_pooled(codes, weights) for codes in found.factors)
    marks = [own == np.arange(own.max() + 1)[:, None] for own in levels if own.max() < _MOST_BINS]
    sizes = _sizes(found.errors - _mean(found.errors, weights), weights)
    centred = np.vstack([sizes, *found.numbers, *marks])[: 1 + 2 * _MOST_COLUMNS]
    centred -= centred[:, :1].copy()  # so that a constant column is exactly zero
    centred -= _mean(centred, weights)[:, None]
    products = (centred * weights) @ centred.T
    norms = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1.0))
    products /= np.outer(norms, norms)
    slopes, _, rank, _ = np.linalg.lstsq(products[1:, 1:], products[0, 1:], rcond=1e-10)
    p_value = _p_value(slopes @ products[0, 1:], int(rank), weights.sum())
    return slopes / norms[1:] @ centred[1:], float(p_value)


def _pooled(codes: Ints, weights: Floats) -> Ints:
    """Number the codes that occur from zero, with the rare ones together."""
    totals = np.bincount(codes, weights)
    is_common = totals >= _SMALLEST_GROUP
    has_rare = totals[~is_common].any()
    return np.where(is_common, is_common.cumsum() - 1 + has_rare, 0)[codes]


def _binned(values: Floats, weights: Floats) -> Ints:
    """Cut values into groups of about equal weight, unless they are few. Ties stay together."""
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > _MOST_BINS:
        shares = np.bincount(codes, weights) / weights.sum()
        n_bins = np.clip(weights.sum() // _ROWS_A_BIN, 2, _MOST_BINS)
        codes = (n_bins * (shares.cumsum() - shares / 2)).astype(np.intp)[codes]
    return _pooled(codes, weights)


def _share_off(errors: Floats, weights: Floats, groups: Ints, alpha: float) -> float:
    """Return the share of rows whose group's own factor is far from that of all the groups."""
    totals = np.asarray(np.bincount(groups, weights), np.float64)

    def means(values: Floats) -> Floats:
        return np.asarray(np.bincount(groups, weights * values) / totals)

    errors = errors - means(errors)[groups]  # lack of fit would be no better under a link
    # About medians, as Brown and Forsythe do: about means, skew alone passes for uneven spread.
    sizes = _sizes(errors - _medians(errors, weights, groups)[groups], weights)
    explained = _variance(means(sizes), totals) / (_variance(sizes, weights) or np.inf)
    if not _p_value(explained, len(totals) - 1, weights.sum()) < alpha:
        return 0.0
    # A group's own mean of exp(error) is noisy, so all share one shape and differ only in scale.
    spreads = means(np.abs(errors))
    scaled = errors / np.where(spreads > 0, spreads, np.inf)[groups]
    logs = _log_factors(spreads, _quantiles(scaled, weights))
    excess = special.logsumexp(logs, b=totals / totals.sum()) - logs
    is_off = (excess > np.log1p(MOST_ERROR)) | (excess < np.log1p(-MOST_ERROR))
    return float(totals[is_off].sum() / totals.sum())


def _quantiles(values: Floats, weights: Floats) -> Floats:
    """Return evenly spaced weighted quantiles."""
    order = np.argsort(values)
    places = (np.arange(_SHAPE_POINTS) + 0.5) / _SHAPE_POINTS * weights.sum()
    return np.asarray(values[order[np.searchsorted(weights[order].cumsum(), places)]])


def _log_factors(scales: Floats, shape: Floats) -> Floats:
    """Return each log smearing factor, plus a constant, for errors of one ascending shape."""
    terms = np.exp(np.multiply.outer(scales, shape - shape[-1]))
    return np.asarray(scales * shape[-1] + np.log(terms.sum(axis=-1)))


def _medians(values: Floats, weights: Floats, groups: Ints) -> Floats:
    """Return the weighted median of each group's ascending values, midway where two share it."""
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    totals = np.bincount(groups, weights)
    middles = totals.cumsum() - totals / 2 + np.outer([-1e-9, 1e-9], totals)
    return np.asarray(values[order[np.searchsorted(weights[order].cumsum(), middles)]].mean(axis=0))


def _sizes(errors: Floats, weights: Floats) -> Floats:
    return np.asarray(np.minimum(np.abs(errors), 4 * np.sqrt(_variance(errors, weights))))


def _mean(values: Floats, weights: Floats) -> Floats:
    return np.asarray(values @ weights / weights.sum())


def _variance(values: Floats, weights: Floats) -> float:
    return float(_mean((values - _mean(values, weights)) ** 2, weights))


def _p_value(explained: Floats | float, df: int, n_rows: float) -> Floats:
    """Test a share of the variance explained, by F. Too few rows give NaN."""
    if not 0 < df < n_rows - 1:
        return np.full(np.shape(explained), np.nan)
    return np.asarray(special.betainc((n_rows - df - 1) / 2, df / 2, np.clip(1 - explained, 0, 1)))
