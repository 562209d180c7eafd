"""The checks that look at residuals: unequal variance, outliers and influential rows.

A sample cuts the axes into thirds and sets a resistant scale. The tests themselves use every row.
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
from betahat.inference.curvature import bend_sizes, curvature_findings
from betahat.inference.findings import ALPHA, Finding
from betahat.inference.heavy_tails import Tails, fit_tails
from betahat.inference.levene import CAPPED_AT, levene
from betahat.inference.residual_terms import (
    FEWEST_DF,
    SAMPLE_ROWS,
    Axes,
    Checkable,
    Equation,
    Response,
    influence,
    totals_by_cluster,
    weighted_quantiles,
)
from betahat.inference.serial_correlation import serial_correlation
from betahat.levels import label_text
from betahat.models.linear.coefficients import critical_value, two_sided_p
from betahat.models.logit import LogitFit
from betahat.models.ols import LeastSquaresFit
from betahat.models.robust import RobustFit
from betahat.sources.batch import row_name

# The resistant scale comes from this quantile of the residuals' sizes, as if from half the rows.
_RESISTANT_SHARE = 0.8
_RESISTANT_EFFICIENCY = 0.5
_LEAST_OUTLIER = 2.5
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
        named = ", ".join(map(row_name, rows[:_MOST_NAMED]))
        if len(rows) > _MOST_NAMED:
            named += " and others"
        return [
            Finding(kind, f"Found {counted(self.count, 'row')} {what}: {named}.", advice, rows=rows)
        ]


class _Seen(NamedTuple):
    outliers: _Worst
    influential: _Worst
    n_in_tails: float  # too far out for normal errors, but not for the tails that were fitted
    # For each axis and factor: the rows, the sum of the residuals' sizes and its square, by group.
    groups: tuple[Floats, ...]
    pearson: float


def residual_checks(fit: Checkable, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind that applies, adding to `notes` what was passed over."""
    exact = isinstance(fit, LeastSquaresFit) and fit.rss <= 1e-20 * fit.tss
    if fit.df_residual < FEWEST_DF or exact or not fit.rank:
        notes.append("The residuals are too few, or too near zero, to be checked.")
        return {}
    equation, axes, response = Equation.of(fit), Axes.of(fit.design, notes), Response.of(rows)
    rows = rows.holding(8 * (len(axes.names) + 1))
    cuts, scale, tails = _landmarks(fit, rows, axes)
    seen = rows.reduce(partial(_look, fit, axes, cuts, scale, tails))
    binomial = isinstance(fit, LogitFit)
    found: dict[str, list[Finding]] = {}
    if scale and np.isfinite(fit.unscaled).all():
        bends = bend_sizes(equation, rows, axes, ALPHA)
        found["curvature"] = curvature_findings(
            fit.design, axes, bends, response, log_odds=binomial
        )
    if not response.events:
        found["unequal_variance"] = _unequal_variance(fit, rows, axes, seen.groups, scale, response)
    elif isinstance(fit, LogitFit) and fit.design.roles.trials:
        found["unequal_variance"] = _overdispersion(fit, seen.pearson)

    # By least squares, every event of a rare outcome is far from the fit.
    if binomial or not response.events:
        found |= _unusual_rows(fit, response, tails, seen)
        if seen.n_in_tails:
            notes.append(
                "The residuals have heavier tails than the normal, so prediction intervals at high "
                "levels are too narrow. Rows that such tails explain are not counted as outliers."
            )
    elif fit.errors == "classical":
        notes.append(
            "The response takes two values, so its variance changes with its mean, which these "
            "standard errors ignore. Use ols with vcov='HC3', or logit."
        )
    if scale:
        found |= serial_correlation(equation, rows, axes, notes)
    return found


def _unusual_rows(
    fit: Checkable, response: Response, tails: Tails, seen: _Seen
) -> dict[str, list[Finding]]:
    advice = _outlier_advice(fit, response, tails, seen.outliers.sizes.max(initial=0))
    cooks = number(seen.influential.sizes.max(initial=0), 2)
    return {
        "outliers": seen.outliers.finding("outliers", "far from the fit", advice),
        "influential_rows": seen.influential.finding(
            "influential_rows",
            f"pulling the estimates away from what the rest imply (Cook's distance up to {cooks})",
            "Look at their values, and compare a fit without such rows.",
        ),
    }


def _outlier_advice(fit: Checkable, response: Response, tails: Tails, largest: float) -> str:
    if response.events:
        return "The model all but rules out their outcomes, so a term may be missing."
    cause = "Look for recording errors." if largest > tails.farthest else "Heavy tails may be why."
    if isinstance(fit, RobustFit):
        return f"{cause} The fit already gives such rows little weight."
    return f"{cause} Compare with robust, or transform the response."


def _landmarks(fit: Checkable, rows: Rows, axes: Axes) -> tuple[Floats, float, Tails]:
    """Return each axis's cuts into thirds, and the standardised residuals' scale and tails."""
    if isinstance(fit, LogitFit):
        return np.empty((0, 2)), 1.0, Tails()
    equation = Equation.of(fit)

    def gather(block: Block) -> list[Floats]:
        sizes, counts = np.abs(influence(fit, block)[1]), equation.scores(block).counts
        return [np.vstack([sizes, counts, axes.values(equation, block)])]

    sizes, counts, *values = np.hstack(rows.sample(SAMPLE_ROWS).reduce(gather))
    cuts = np.empty((len(values), 2))
    for axis, own in enumerate(values):
        varied = ((own > own.min()) & (own < own.max())).any()
        cuts[axis] = weighted_quantiles(own, counts, [1 / 3, 2 / 3]) if varied else own.min()
    known = ~np.isnan(sizes)
    sizes, counts = sizes[known], counts[known]
    typical = weighted_quantiles(sizes, counts, [_RESISTANT_SHARE])[0] if known.any() else 0.0
    scale = float(typical / critical_value(_RESISTANT_SHARE, np.inf))
    if not 0 < scale < np.inf:
        return cuts, 0.0, Tails()
    # The sample's counts stand for all rows, but it holds only its own share of the evidence.
    evidence = counts * min(1.0, SAMPLE_ROWS / counts.sum())
    return cuts, scale, fit_tails(sizes, evidence, scale, _limit(fit, scale), ALPHA / 2 / fit.nobs)


def _look(
    fit: Checkable, axes: Axes, cuts: Floats, scale: float, tails: Tails, block: Block
) -> _Seen:
    hat, standard, student, cooks = influence(fit, block)
    sizes, student = np.abs(standard), np.abs(student)
    counts = np.ones(len(block)) if block.counts is None else block.counts
    swaying = cooks * fit.rank >= 1  # some mix of the estimates moves by a standard error
    # Any extreme predictor sways a fit, so that alone is no fault.
    swaying[swaying] = _disagrees(fit, student[swaying], hat[swaying])

    def worst(marked: Bools, by: Floats) -> _Worst:
        return _Worst.of(float(counts @ marked), block.batch.row_numbers()[marked], by[marked])

    outlying = sizes > _limit(fit, scale)
    in_tails = outlying & (sizes < tails.reach)
    marked = worst(outlying & ~in_tails, sizes), worst(swaying, cooks), float(counts @ in_tails)
    if isinstance(fit, LogitFit):
        with np.errstate(over="ignore"):
            return _Seen(*marked, (), float(counts @ fit.both_residuals(block).pearson ** 2))
    moments = _moments(block, sizes, scale)
    values, design = axes.values(Equation.of(fit), block), fit.design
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
    capped = np.minimum(np.where(known, sizes, 0.0), CAPPED_AT * scale)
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


def _limit(fit: Checkable, scale: float) -> float:
    """Return the size of standardised residual that the model's own errors do not reach."""
    # Half of the false alarms go to each of the two tests below.
    alpha = ALPHA / 2 / fit.nobs
    if isinstance(fit, LogitFit):
        # Chernoff's bound, since the residuals of a few trials are far from normal.
        return float(np.sqrt(-2 * np.log(alpha)))
    # Several outliers hide each other by swelling sigma, but not the resistant scale.
    limit = max(-special.stdtrit(_resistant_df(fit), alpha / 2) * scale, _LEAST_OUTLIER)
    if isinstance(fit, LeastSquaresFit):
        # Where the studentised residual becomes significant.
        df, t = fit.df_residual, -special.stdtrit(fit.df_residual - 1, alpha / 2)
        limit = min(limit, t * np.sqrt(df / (df - 1 + t**2)))
    return float(limit)


def _unequal_variance(
    fit: Checkable,
    rows: Rows,
    axes: Axes,
    groups: tuple[Floats, ...],
    scale: float,
    response: Response,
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
        if spread := levene(sums, ALPHA / len(groups), swelling, df_clusters):
            # A column is a more useful name than the fitted values, unless it says much less.
            found.append((spread.effect * (1 if name else 0.8), name, spread, own_labels))
    if not found:
        return []
    _, name, spread, own_labels = max(found, key=lambda item: item[0])
    message = (
        f"The variance is unequal: residuals are {number(spread.ratio, 2)} times as large where "
        f"{repr(name) if name else 'the fitted value'} is {own_labels[spread.widest]} as where it "
        f"is {own_labels[spread.narrowest]}."
    )
    or_log = ", or a log of the response" if response.can_log else ""
    advice = f"Try vcov='HC3' for the standard errors, or weights{or_log}."
    if isinstance(fit, RobustFit):
        advice = f"The standard errors assume otherwise. Try bootstrap{or_log}."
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
