"""The checks that look at residuals: unequal variance, outliers and influential rows.

A sample places the knots and sets a resistant scale. The tests themselves use every row.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.display import number
from betahat.errors import counted
from betahat.inference.curvature import curvature
from betahat.inference.findings import ALPHA, Finding
from betahat.inference.residual_terms import (
    MOST_AXES,
    Axes,
    Checkable,
    influence,
    scores,
    totals_by_cluster,
    weighted_quantiles,
)
from betahat.levels import label_text
from betahat.models.coefficients import critical_value, two_sided_p
from betahat.models.fit import Fit
from betahat.models.log_odds.logistic import LogitFit
from betahat.models.regression.least_squares import LeastSquaresFit
from betahat.models.regression.robust_regression import RobustFit
from betahat.sources.batch import row_name

_SAMPLE_ROWS = 10_000
_FEWEST_DF = 5
# The resistant scale comes from this quantile of the residuals' sizes, as if from half the rows.
_RESISTANT_SHARE = 0.8
_RESISTANT_EFFICIENCY = 0.5
_LEAST_OUTLIER = 2.5
# The standard deviation, across groups, of the residuals' mean size, over the overall mean.
_LARGE_SPREAD = 0.15
_CAPPED_AT = 4.0
_SMALLEST_GROUP = 8
_LARGE_DISPERSION = 1.5
_MOST_KEPT, _MOST_NAMED = 100, 5


@dataclass(frozen=True, eq=False)
class _Worst:
    """How many rows were marked, and the worst of them."""

    count: float
    rows: Ints
    sizes: Floats

    @classmethod
    def of(cls, count: float, rows: Ints, sizes: Floats) -> "_Worst":
        order = np.lexsort((rows, -sizes))[:_MOST_KEPT]
        return cls(count, rows[order], sizes[order])

    def merge(self, other: "_Worst") -> "_Worst":
        rows, sizes = np.append(self.rows, other.rows), np.append(self.sizes, other.sizes)
        return _Worst.of(self.count + other.count, rows, sizes)

    def finding(self, kind: str, what: str, advice: str) -> list[Finding]:
        if not self.count:
            return []
        rows = tuple(self.rows.tolist())
        named = ", ".join(map(row_name, rows[:_MOST_NAMED])) + " and others" * bool(
            rows[_MOST_NAMED:]
        )
        return [
            Finding(kind, f"Found {counted(self.count, 'row')} {what}: {named}.", advice, rows=rows)
        ]


class _Seen(NamedTuple):
    outliers: _Worst
    influential: _Worst
    # For each axis and factor: the rows, the sum of the residuals' sizes and its square, by group.
    groups: tuple[Floats, ...]
    pearson: float


def residual_checks(fit: Fit, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind that applies, adding to `notes` what was passed over."""
    if not isinstance(fit, Checkable):
        return {}
    exact = isinstance(fit, LeastSquaresFit) and fit.rss <= 1e-20 * fit.tss
    if fit.df_residual < _FEWEST_DF or exact or not fit.rank:
        notes.append("The residuals are too few, or too near zero, to be checked.")
        return {}
    axes = Axes.of(fit.design)
    if len(axes.names) == MOST_AXES:
        notes.append(f"Residuals were examined along the first {MOST_AXES} predictors only.")
    rows = rows.holding(8 * (len(axes.names) + 1))
    knots, cuts, scale = _landmarks(fit, rows, axes)
    seen = rows.reduce(partial(_look, fit, axes, cuts, scale))
    found: dict[str, list[Finding]] = {}
    if scale and np.isfinite(fit.unscaled).all():
        found["curvature"] = curvature(fit, rows, axes, knots)
    if not isinstance(fit, LogitFit):
        found["unequal_variance"] = _unequal_variance(fit, rows, axes, seen.groups, scale)
    elif fit.design.roles.trials:
        found["unequal_variance"] = _overdispersion(fit, seen.pearson)

    advice = {
        "ols": "If there are none, compare with robust, or transform the response.",
        "logit": "If there are none, a term may be missing.",
        "robust": "The fit already gives such rows little weight.",
    }[fit.model]
    found["outliers"] = seen.outliers.finding(
        "outliers", "far from the fit", f"Look for recording errors. {advice}"
    )
    largest = number(seen.influential.sizes.max(initial=0), 2)
    found["influential_rows"] = seen.influential.finding(
        "influential_rows",
        f"pulling the estimates away from what the rest imply (Cook's distance up to {largest})",
        "Look for recording errors, and compare a fit without such rows.",
    )
    return found


def _landmarks(fit: Checkable, rows: Rows, axes: Axes) -> tuple[Floats, Floats, float]:
    """Return each axis's knots, its cuts into thirds, and the standardised residuals' scale."""

    def gather(block: Block) -> list[Floats]:
        _, information, counts = scores(fit, block)
        sizes = np.abs(influence(fit, block)[1])
        return [np.vstack([sizes, counts, information * counts, axes.values(fit, block)])]

    sizes, counts, weights, *values = np.hstack(rows.sample(_SAMPLE_ROWS).reduce(gather))
    knots, cuts = np.tile([-np.inf, np.inf], (len(values), 1)), np.empty((len(values), 2))
    for axis, own in enumerate(values):
        inside = (own > own.min()) & (own < own.max())
        cuts[axis] = own.min()
        if inside.any():
            knots[axis] = weighted_quantiles(own[inside], weights[inside], [1 / 3, 2 / 3])
            cuts[axis] = weighted_quantiles(own, counts, [1 / 3, 2 / 3])
    known = ~np.isnan(sizes)
    if isinstance(fit, LogitFit) or not known.any():
        return knots, cuts, float(weights.any())
    typical = weighted_quantiles(sizes[known], counts[known], [_RESISTANT_SHARE])[0]
    scale = typical / critical_value(_RESISTANT_SHARE, np.inf)
    return knots, cuts, float(scale) if np.isfinite(scale) else 0.0


def _look(fit: Checkable, axes: Axes, cuts: Floats, scale: float, block: Block) -> _Seen:
    hat, standard, student, cooks = influence(fit, block)
    sizes, student = np.abs(standard), np.abs(student)
    counts = np.ones(len(block)) if block.counts is None else block.counts
    swaying = cooks * fit.rank >= 1  # some mix of the estimates moves by a standard error
    # Any extreme predictor sways a fit, so that alone is no fault.
    swaying[swaying] = _disagrees(fit, student[swaying], hat[swaying])

    def worst(marked: Bools, by: Floats) -> _Worst:
        return _Worst.of(float(counts @ marked), block.batch.row_numbers()[marked], by[marked])

    marked = worst(_outlying(fit, sizes, student, scale), sizes), worst(swaying, cooks)
    if isinstance(fit, LogitFit):
        with np.errstate(over="ignore"):
            return _Seen(*marked, (), float(counts @ fit.both_residuals(block).pearson ** 2))
    moments = _moments(block, sizes, scale)
    values, design = axes.values(fit, block), fit.design
    groups = [(codes, 3) for codes in np.add(values > cuts[:, :1], values > cuts[:, 1:], dtype=int)]
    groups += [
        (v.values(block.batch, design.state), len(v.levels)) for v in design.variables if v.levels
    ]
    sums = (
        np.array([np.bincount(codes, m, size) for m in moments], float) for codes, size in groups
    )
    return _Seen(*marked, tuple(sums), 0.0)


def _moments(block: Block, sizes: Floats, scale: float) -> Floats:
    """Return the zeroth, first and second powers of the residuals' sizes, times the counts."""
    known = ~np.isnan(sizes)
    capped = np.minimum(np.where(known, sizes, 0.0), _CAPPED_AT * scale)
    powers = np.array([known, capped, capped**2])
    return powers if block.counts is None else powers * block.counts


def _design_effect(fit: Checkable, rows: Rows, scale: float) -> tuple[float, float]:
    """Return how many times clusters swell the variance of a mean size, and the df they leave."""
    if not fit.design.roles.cluster:
        return 1.0, np.inf
    counts, totals, squares = totals_by_cluster(
        rows, lambda block: _moments(block, np.abs(influence(fit, block)[1]), scale)
    )
    mean = totals.sum() / counts.sum()
    between, overall = ((totals - mean * counts) ** 2).sum(), (squares - mean * totals).sum()
    return (max(between / overall, 1.0) if overall > 0 else 1.0), len(counts) - 1


def _resistant_df(fit: Checkable) -> float:
    return _RESISTANT_EFFICIENCY * fit.df_residual


def _disagrees(fit: Checkable, student: Floats, hat: Floats) -> Bools:
    """Mark the rows, among a few that sway the fit, whose outcome the others would not predict."""
    if isinstance(fit, LogitFit):
        return np.asarray(student**2 > -2 * np.log(ALPHA / fit.rank))
    df = _resistant_df(fit) / 2 if isinstance(fit, RobustFit) else fit.df_residual - 1
    # Each row's share of the false alarms is its share of the leverage.
    return np.asarray(two_sided_p(student, df) < ALPHA * hat / fit.rank)


def _outlying(fit: Checkable, sizes: Floats, student: Floats, scale: float) -> Bools:
    alpha = ALPHA / 2 / fit.nobs
    if isinstance(fit, LogitFit):
        # Chernoff's bound, since the residuals of a few trials are far from normal.
        return np.asarray(sizes**2 > -2 * np.log(alpha))
    # Several outliers hide each other by swelling sigma, but not the resistant scale.
    limit = -special.stdtrit(_resistant_df(fit), alpha / 2) * scale
    outlying = sizes > max(limit, _LEAST_OUTLIER)
    if isinstance(fit, LeastSquaresFit):
        outlying |= student > -special.stdtrit(fit.df_residual - 1, alpha / 2)
    return np.asarray(outlying)


def _unequal_variance(
    fit: Checkable, rows: Rows, axes: Axes, groups: tuple[Floats, ...], scale: float
) -> list[Finding]:
    """Compare the residuals' mean size across groups, as Levene's test does, and name the worst."""
    factors = [variable for variable in fit.design.variables if variable.levels]
    names = [*axes.names, None, *(variable.expr.text for variable in factors)]
    thirds = ["low", "middle", "high"]
    labels = [thirds] * (len(axes.names) + 1)
    labels += [[repr(label_text(level)) for level in v.levels or ()] for v in factors]
    swelling, df_clusters = _design_effect(fit, rows, scale)
    found = []
    for name, own_labels, sums in zip(names, labels, groups, strict=True):
        kept = np.flatnonzero(sums[0] >= _SMALLEST_GROUP)
        sizes, totals, squares = sums[:, kept]
        if len(kept) < 2 or not totals.any():
            continue
        means, mean = totals / sizes, totals.sum() / sizes.sum()
        df, df_within = len(kept) - 1, sizes.sum() - len(kept)
        between = sizes @ (means - mean) ** 2
        within = max((squares - totals * means).sum() / df_within, 1e-12 * mean**2)
        effect = np.sqrt(max(between - df * within, 0) / sizes.sum()) / mean
        p = special.fdtrc(df, min(df_within, df_clusters), between / df / within / swelling)
        if p < ALPHA / len(groups) and effect >= _LARGE_SPREAD:
            wide, narrow = (own_labels[kept[place]] for place in (means.argmax(), means.argmin()))
            ratio = means.max() / max(means.min(), 1e-3 * mean)
            # A column is a more useful name than the fitted values, unless it says much less.
            found.append((effect * (1 if name else 0.8), name, ratio, wide, narrow))
    if not found:
        return []
    _, name, ratio, wide, narrow = max(found, key=lambda item: item[0])
    message = (
        f"The variance is unequal: residuals are {number(ratio, 2)} times as large where "
        f"{repr(name) if name else 'the fitted value'} is {wide} as where it is {narrow}."
    )
    advice = "Try vcov='HC3' for the standard errors, weights, or a log of the response."
    if isinstance(fit, RobustFit):
        advice = "The standard errors assume otherwise. Try bootstrap, or a log of the response."
    elif fit.errors != "classical":
        advice = "The standard errors allow for it, but prediction intervals do not. Try weights."
    return [Finding("unequal_variance", message, advice, (name,) if name else ())]


def _overdispersion(fit: LogitFit, pearson: float) -> list[Finding]:
    """Compare the spread with the binomial's, by both Pearson's statistic and the deviance."""
    df = fit.df_residual
    spread = min(pearson, fit.deviance)
    if fit.errors != "classical" or spread < _LARGE_DISPERSION * df:
        return []
    if special.chdtrc(df, spread) >= ALPHA:
        return []
    name = fit.design.response.expr.text
    message = f"The variance of {name!r} is {number(pearson / df, 2)} times the binomial's."
    advice = "The standard errors are too small. Try vcov='HC3', or look for a missing term."
    return [Finding("unequal_variance", message, advice, (name,))]
