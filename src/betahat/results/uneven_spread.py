"""Whether the spread of a logged response's residuals varies too much for one smearing factor.

Rows are grouped by the fitted value, by each predictor, and by a regression of the residuals' sizes
on all of those. Where groups clearly differ in spread, each one's own factor is compared with that
of all. Levene's test says what is clear, so that chance and outliers refuse nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Design

MOST_ERROR, MOST_SHARE = 0.25, 0.1  # a factor may be so far off, in less than this share of rows
_SAMPLE_ROWS, _MOST_COLUMNS = 20_000, 50
_GOLDEN = np.uint32(2**32 * (5**0.5 - 1) / 2)
_MOST_BINS, _ROWS_A_BIN, _SMALLEST_GROUP = 20, 50, 15
_ALPHA = 2e-4  # the chance of finding a difference where there is none
_SHAPE_POINTS = 500
_LEAST_VARIANCE = 0.05  # under which no tenth of the rows can have so large a factor


class Residuals(NamedTuple):
    """Some rows' residuals, in natural logs, and what their spread may depend on."""

    errors: Floats
    counts: Floats
    weights: Floats
    numbers: Floats  # (columns, rows), the fitted values first
    factors: Ints  # likewise, as codes

    @classmethod
    def sampled(cls, design: Design, block: Block, fitted: Floats, errors: Floats) -> "Residuals":
        """Take a block's share of the sample."""
        turns = block.batch.row_numbers().astype(np.uint32) * _GOLDEN  # these wrap round
        rows = np.flatnonzero(
            (turns < _SAMPLE_ROWS / design.census.n_rows * 2**32) & ~np.isnan(errors)
        )
        numbers, factors = [fitted[None, rows]], list(block.groups)
        for variable in [own for own in design.variables if not own.sparse][:_MOST_COLUMNS]:
            values = variable.values(block.batch, design.state)
            if variable.levels:
                factors.append(values)
            else:
                numbers.append(np.atleast_2d(values[rows].T)[:_MOST_COLUMNS])
        counts, weights = (
            np.ones(len(rows)) if own is None else own[rows]
            for own in (block.counts, block.weights)
        )
        codes = np.array([own[rows] for own in factors], np.intp).reshape(len(factors), len(rows))
        return cls(errors[rows], counts, weights, np.vstack(numbers)[:_MOST_COLUMNS], codes)

    def merge(self, other: "Residuals") -> "Residuals":
        """Add other rows."""
        return Residuals._make(map(np.hstack, zip(self, other, strict=True)))


def is_uneven(found: Residuals) -> bool:
    """Whether one factor is off by more than `MOST_ERROR` for `MOST_SHARE` of the rows."""
    order = np.argsort(found.errors)  # once, for the medians of every grouping
    found = Residuals._make(own[..., order] for own in found)
    errors, mass = found.errors, found.counts * found.weights
    if len(errors) < 2 or _variance(errors, mass) < _LEAST_VARIANCE:
        return False
    # Uneven weights leave fewer rows' worth of evidence.
    mass = mass * (mass.sum() / (mass @ found.weights))
    alpha = _ALPHA / (len(found.numbers) + len(found.factors) + 1)
    return any(
        _share_off(errors, mass, own, alpha) > 0.999 * MOST_SHARE
        for own in _groupings(found, mass, alpha)
    )


def _groupings(found: Residuals, mass: Floats, alpha: float) -> Iterator[Ints]:
    levels = [_pooled(codes, mass) for codes in found.factors]
    yield from levels
    yield from (_binned(column, mass) for column in found.numbers)
    # Several predictors may each move the spread a little, and together a lot.
    marks = [own == np.unique(own)[:, None] for own in levels if own.max() < _MOST_BINS]
    columns = np.vstack([found.numbers, *marks])[: 2 * _MOST_COLUMNS]
    sizes = _sizes(found.errors - np.average(found.errors, weights=mass), mass)
    centred = np.vstack([columns, sizes])
    centred -= np.average(centred, axis=1, weights=mass)[:, None]
    centred /= np.where(np.ptp(centred, axis=1) > 0, np.ptp(centred, axis=1), 1.0)[:, None]
    products = (centred * mass) @ centred.T
    slopes, _, rank, _ = np.linalg.lstsq(products[:-1, :-1], products[-1, :-1], rcond=1e-10)
    if _is_clear(slopes @ products[-1, :-1], products[-1, -1], rank, mass.sum(), alpha):
        yield _binned(slopes @ centred[:-1], mass)


def _pooled(values: Ints, mass: Floats) -> Ints:
    """Number the distinct values, with the rare ones together."""
    codes = np.unique(values, return_inverse=True)[1]
    is_rare = np.bincount(codes, mass) < _SMALLEST_GROUP
    return np.unique(np.where(is_rare[codes], -1, codes), return_inverse=True)[1]


def _binned(values: Floats, mass: Floats) -> Ints:
    """Cut values into groups of about equal weight, unless they are few. Ties stay together."""
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > _MOST_BINS:
        shares = np.bincount(codes, mass) / mass.sum()
        n_bins = np.clip(mass.sum() // _ROWS_A_BIN, 2, _MOST_BINS)
        codes = (n_bins * (shares.cumsum() - shares / 2)).astype(np.intp)[codes]
    return _pooled(codes, mass)


def _share_off(errors: Floats, mass: Floats, groups: Ints, alpha: float) -> float:
    """Return the share of rows whose group's own factor is far from that of all the groups."""
    totals = np.asarray(np.bincount(groups, mass), np.float64)

    def means(values: Floats) -> Floats:
        return np.asarray(np.bincount(groups, mass * values) / totals)

    errors = errors - means(errors)[groups]  # lack of fit would be no better under a link
    # About medians, as Brown and Forsythe do: about means, skew alone passes for uneven spread.
    sizes = _sizes(errors - _medians(errors, mass, groups)[groups], mass)
    between, total = _variance(means(sizes), totals), _variance(sizes, mass)
    if not _is_clear(between, total, len(totals) - 1, mass.sum(), alpha):
        return 0.0
    # A group's own mean of exp(error) is noisy, so all share one shape and differ only in scale.
    spreads = means(np.abs(errors))
    scaled = errors / np.where(spreads > 0, spreads, np.inf)[groups]
    order, places = np.argsort(scaled), (np.arange(_SHAPE_POINTS) + 0.5) / _SHAPE_POINTS
    shape = scaled[order[np.searchsorted(mass[order].cumsum(), places * mass.sum())]]
    logs = special.logsumexp(np.outer(spreads, shape), axis=1)
    excess = special.logsumexp(logs, b=totals / totals.sum()) - logs
    is_off = (excess > np.log1p(MOST_ERROR)) | (excess < np.log1p(-MOST_ERROR))
    return float(totals[is_off].sum() / totals.sum())


def _medians(values: Floats, mass: Floats, groups: Ints) -> Floats:
    """Return the weighted median of each group's ascending values, midway where two share it."""
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    totals = np.bincount(groups, mass)
    middles = totals.cumsum() - totals / 2 + np.outer([-1e-9, 1e-9], totals)
    return np.asarray(values[order[np.searchsorted(mass[order].cumsum(), middles)]].mean(axis=0))


def _sizes(errors: Floats, mass: Floats) -> Floats:
    return np.asarray(np.minimum(np.abs(errors), 4 * np.sqrt(_variance(errors, mass))))


def _variance(values: Floats, mass: Floats) -> float:
    return float(np.average((values - np.average(values, weights=mass)) ** 2, weights=mass))


def _is_clear(explained: float, total: float, df: int, n_rows: float, alpha: float) -> bool:
    """Test a share of the variance explained, by F."""
    if not (total > 0 and 0 < df < n_rows - 1):
        return False
    unexplained = np.clip(1 - explained / total, 0, 1)
    return bool(special.betainc((n_rows - df - 1) / 2, df / 2, unexplained) < alpha)
