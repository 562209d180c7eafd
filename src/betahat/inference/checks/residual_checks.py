"""The checks that look at residuals: unequal variance, outliers and influential rows.

A sample cuts the axes into thirds and sets a resistant scale. The tests themselves use every row.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.display import number
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.design import Block, Rows
from betahat.inference.checks.count_checks import count_checks
from betahat.inference.checks.findings import ALPHA, MODEL_THE_VARIANCE, Finding, takes_vcov
from betahat.inference.checks.levene import CAPPED_AT, levene
from betahat.inference.checks.residual_terms import (
    FEWEST_DF,
    SAMPLE_ROWS,
    Axes,
    Equation,
    ResponseKind,
    counts_of,
    estimates_scale,
    is_interior,
    sampled,
    sampling_weights,
    totals_by_cluster,
    weighted_quantiles,
)
from betahat.inference.checks.serial_correlation import serial_correlation
from betahat.inference.checks.shapes import shape_checks
from betahat.results.linear_model import LinearModel
from betahat.sources.batch import row_name
from betahat.vcov.wald import critical_value, two_sided_p

# The resistant scale comes from this quantile of the residuals' sizes, as if from half the rows.
_RESISTANT_SHARE = 0.8
_RESISTANT_EFFICIENCY = 0.5
_LEAST_OUTLIER = 2.5
_LARGE_COOKS = 1.0
_ALLOWANCE_FOR_TAILS = 2.0
_MOST_KEPT, _MOST_NAMED = 100, 5
# The t distributions that are tried, from nearly normal down to 3 degrees of freedom.
_DF = 1 / np.linspace(1e-3, 1 / 3, 34)[:, None]
_SCALES = np.geomspace(0.4, 1.3, 120)
_BINS = 64
# Falls in the log likelihood: one that rejects normal tails at 1%, and one that is still plausible.
_REJECTED, _PLAUSIBLE = 2.7, 2.0


@dataclass(frozen=True, eq=False)
class _Flagged:
    """How many rows were marked, and the worst of them."""

    count: float
    rows: Ints
    sizes: Floats

    @classmethod
    def of(cls, count: float, rows: Ints, sizes: Floats) -> "_Flagged":
        order = np.lexsort((rows, -sizes))[:_MOST_KEPT]
        return cls(count, rows[order], sizes[order])

    def merge(self, other: "_Flagged") -> "_Flagged":
        rows, sizes = np.append(self.rows, other.rows), np.append(self.sizes, other.sizes)
        return _Flagged.of(self.count + other.count, rows, sizes)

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


class _Tails(NamedTuple):
    """Sizes that the residuals' own tails are unlikely to pass."""

    reach: float = 0.0  # by the likeliest tails; zero unless they are clearly heavier than normal
    farthest: float = 0.0  # by the heaviest tails that are plausible


class _UnusualRows(NamedTuple):
    outliers: _Flagged
    influential: _Flagged
    weighty: _Flagged  # influential too, but with responses that the other rows make plausible
    n_in_tails: float  # too far out for normal errors, but not for the tails that were fitted


def residual_checks(
    model: LinearModel, rows: Rows, notes: list[str], *, patterns: bool = True
) -> dict[str, list[Finding]]:
    """Return the findings of each kind that applies, adding to `notes` what was passed over.

    Without `patterns`, curvature and serial correlation are left out.
    """
    exact = model.has("deviance") and model.deviance <= 1e-20 * model.null_deviance
    exact &= estimates_scale(model)
    if model.df_residual < FEWEST_DF or exact or not model.rank:
        notes.append("The residuals are too few, or too near zero, to be checked.")
        return {}
    if not np.isfinite(model.wald.inverse_information).all():
        notes.append("The maximum is on the boundary, where the residuals cannot be checked.")
        return {}
    equation, axes = Equation.of(model), Axes.of(model.design, notes)
    response = ResponseKind.of(rows)
    # A model with a choice of links needs no transform.
    response = response._replace(can_log=response.can_log and not model.has_option("link"))
    rows = rows.reserve(8 * (len(axes.names) + 1))
    if _is_discrete(model):
        scale, found = 1.0, _discrete_checks(model, rows)
    else:
        scale, found = _continuous_checks(model, rows, axes, response, notes)
    if not (scale and patterns):
        return found
    found = shape_checks(model, rows, equation, axes, response) | found
    if model.wald.errors.startswith("HAC"):
        return found
    return found | serial_correlation(equation, rows, axes, notes)


def _discrete_checks(model: LinearModel, rows: Rows) -> dict[str, list[Finding]]:
    """Check classes, counts, or amounts with exact zeros."""
    found, dispersion = count_checks(model, rows)
    # A mean and a variance alone do not say how far out a count may lie.
    tails_unknown = dispersion > 1 or (
        model.family.estimates_dispersion and not model.design.n_classes
    )

    def look(block: Block) -> _UnusualRows:
        hat, standard, student, cooks = model.influence(block)
        if tails_unknown:
            student = student / _ALLOWANCE_FOR_TAILS
        elif model.family.counts_events:
            student = standard  # the studentised residual is skewed where means are small
        # A large sampling weight makes a row's outcome no less likely.
        unit = np.sqrt(dispersion * sampling_weights(model, block))
        measures = [hat, standard / unit, student / unit, cooks / dispersion]
        return _find_unusual(model, 1.0, _Tails(), block, measures)

    advice = "The model all but rules out their outcomes, so a term may be missing."
    found |= _unusual_rows(rows.reduce(look), advice)
    if tails_unknown:
        del found["outliers"]
    return found


def _continuous_checks(
    model: LinearModel, rows: Rows, axes: Axes, response: ResponseKind, notes: list[str]
) -> tuple[float, dict[str, list[Finding]]]:
    """Check residuals that should be near normal. Also return their resistant scale."""
    cuts, scale, tails = _sample_summary(model, rows, axes)
    # Every event of a rare outcome is far from such a fit.
    if response.events:
        if model.wald.is_classical:
            has_penalized_terms = model.design.smooths or model.design.random
            other = "family='binomial'" if has_penalized_terms else "ols with vcov='HC3', or logit"
            notes.append(
                "The response takes two values, so its variance changes with its mean, which these "
                f"standard errors ignore. Use {other}."
            )
        return scale, {}
    seen, groups = rows.reduce(partial(_summarize_block, model, axes, cuts, scale, tails))
    if seen.n_in_tails:
        harm = ", so prediction intervals at high levels are too narrow" * model.is_least_squares
        notes.append(
            f"The residuals have heavier tails than the normal{harm}. Rows that such tails explain "
            "are not counted as outliers."
        )
    advice = _outlier_advice(model, tails, seen.outliers.sizes.max(initial=0))
    unequal = _unequal_variance(model, rows, axes, groups, scale, response)
    return scale, {"unequal_variance": unequal} | _unusual_rows(seen, advice)


def _is_discrete(model: LinearModel) -> bool:
    """Whether the response has values that recur exactly, which keeps residuals far from normal."""
    if (family := model.parts.family) is None:
        return False
    return bool(np.isfinite(family.means[0]) and family.responses[1](np.zeros(1)).all())


def _unusual_rows(seen: _UnusualRows, advice: str) -> dict[str, list[Finding]]:
    def size(rows: _Flagged) -> str:
        return f"(Cook's distance up to {number(rows.sizes.max(initial=0), 2)})"

    discordant = seen.influential.finding(
        "influential_rows",
        f"pulling the estimates away from what the rest imply {size(seen.influential)}",
        "Look at their values, and compare a fit without such rows.",
    )
    weighty = seen.weighty.finding(
        "influential_rows",
        f"on which the estimates rest heavily {size(seen.weighty)}",
        "That is no sign of an error, but an error there would matter, so confirm the values.",
    )
    return {
        "outliers": seen.outliers.finding("outliers", "far from the fit", advice),
        "influential_rows": discordant + weighty,
    }


def _outlier_advice(model: LinearModel, tails: _Tails, largest: float) -> str:
    cause = "Look for recording errors." if largest > tails.farthest else "Heavy tails may be why."
    if model.has("robust_weights"):
        return f"{cause} The fit already gives such rows little weight."
    if model.has_option("family"):
        return f"{cause} Compare a fit without them, or with another family=."
    return f"{cause} Compare with robust, or transform the response."


def _sample_summary(model: LinearModel, rows: Rows, axes: Axes) -> tuple[Floats, float, _Tails]:
    """From a sample, return each axis's cuts into thirds, and the residuals' scale and tails."""
    equation = Equation.of(model)

    def columns(block: Block) -> list[Floats]:
        return [np.abs(model.influence(block)[1]), counts_of(block), axes.values(equation, block)]

    sizes, counts, *values = sampled(rows, columns)
    cuts = np.empty((len(values), 2))
    for axis, own in enumerate(values):
        varied = is_interior(own).any()
        cuts[axis] = weighted_quantiles(own, counts, [1 / 3, 2 / 3]) if varied else own.min()
    known = ~np.isnan(sizes)
    sizes, counts = sizes[known], counts[known]
    typical = weighted_quantiles(sizes, counts, [_RESISTANT_SHARE])[0] if known.any() else 0.0
    scale = float(typical / critical_value(_RESISTANT_SHARE, np.inf))
    if not 0 < scale < np.inf:
        return cuts, 0.0, _Tails()
    # The sample's counts add up to all the rows, which would overstate its likelihood.
    evidence = counts * min(1.0, SAMPLE_ROWS / counts.sum())
    limit = _outlier_limit(model, scale)
    return cuts, scale, _fit_tails(sizes, evidence, scale, limit, ALPHA / 2 / model.nobs)


def _find_unusual(
    model: LinearModel, scale: float, tails: _Tails, block: Block, influence: list[Floats]
) -> _UnusualRows:
    """Find a block's outlying and influential rows."""
    hat, standard, student, cooks = influence
    sizes, student = np.abs(standard), np.abs(student)
    counts = counts_of(block)
    # Some combination of the estimates moves by a standard error.
    influential = cooks * model.effective_df >= 1
    # High leverage alone is no fault, so the response must be discordant too.
    influential[influential] = _is_discordant(model, student[influential], hat[influential])
    # Unless the estimates rest on the row so much that, right or wrong, it should be looked at.
    # A large sampling weight does that by design, and the standard errors allow for it.
    weighty = (cooks > _LARGE_COOKS) & ~influential & (not model.has_sampling_weights)

    def worst(marked: Bools, by: Floats) -> _Flagged:
        return _Flagged.of(float(counts @ marked), block.batch.row_numbers()[marked], by[marked])

    outlying = sizes > _outlier_limit(model, scale)
    in_tails = outlying & (sizes < tails.reach)
    return _UnusualRows(
        worst(outlying & ~in_tails, sizes),
        worst(influential, cooks),
        worst(weighty, cooks),
        float(counts @ in_tails),
    )


def _summarize_block(
    model: LinearModel, axes: Axes, cuts: Floats, scale: float, tails: _Tails, block: Block
) -> tuple[_UnusualRows, tuple[Floats, ...]]:
    """Return a block's unusual rows, and the sums that `levene` takes for each axis and factor."""
    influence = model.influence(block)
    moments = _moments(block, np.abs(influence[1]), scale)
    values, design = axes.values(Equation.of(model), block), model.design
    groups = [(codes, 3) for codes in np.add(values > cuts[:, :1], values > cuts[:, 1:], dtype=int)]
    groups += [
        (v.values(block.batch, design.state), len(v.levels)) for v in design.variables if v.levels
    ]
    sums = (
        np.array([np.bincount(codes, m, size) for m in moments], float) for codes, size in groups
    )
    return _find_unusual(model, scale, tails, block, influence), tuple(sums)


def _moments(block: Block, sizes: Floats, scale: float) -> Floats:
    """Return the zeroth, first and second powers of the residuals' sizes, times the counts."""
    known = ~np.isnan(sizes)
    capped = np.minimum(np.where(known, sizes, 0.0), CAPPED_AT * scale)
    powers = np.array([known, capped, capped**2])
    return powers if block.counts is None else powers * block.counts


def _design_effect(model: LinearModel, rows: Rows, scale: float) -> tuple[float, float]:
    """Return the clusters' design effect on the mean absolute residual, and their df."""
    if not model.design.roles.cluster:
        return 1.0, np.inf
    counts, totals, squares = totals_by_cluster(
        rows, lambda block: _moments(block, np.abs(model.influence(block)[1]), scale)
    )
    mean = totals.sum() / counts.sum()
    between, overall = ((totals - mean * counts) ** 2).sum(), (squares - mean * totals).sum()
    return (max(between / overall, 1.0) if overall > 0 else 1.0), len(counts) - 1


def _resistant_df(model: LinearModel) -> float:
    return _RESISTANT_EFFICIENCY * model.df_residual


def _is_discordant(model: LinearModel, student: Floats, hat: Floats) -> Bools:
    """Mark the influential rows whose response the other rows would not predict."""
    if _is_discrete(model):
        return np.asarray(student**2 > -2 * np.log(ALPHA / model.effective_df))
    df = _resistant_df(model) / 2 if model.has("robust_weights") else model.df_residual - 1
    # The significance level is divided among the rows by their leverage.
    return np.asarray(two_sided_p(student, df) < ALPHA * hat / model.effective_df)


def _outlier_limit(model: LinearModel, scale: float) -> float:
    """Return the size of standardised residual that the model's own errors do not reach."""
    # The significance level is divided among the rows, and between the two tests below.
    alpha = ALPHA / 2 / model.nobs
    if _is_discrete(model):
        # Chernoff's bound, since the residuals of small counts are far from normal.
        return float(np.sqrt(-2 * np.log(alpha)))
    # Several outliers mask each other by inflating sigma, but not the resistant scale.
    limit = max(-special.stdtrit(_resistant_df(model), alpha / 2) * scale, _LEAST_OUTLIER)
    if model.is_least_squares:
        # Where the studentised residual becomes significant.
        df, t = model.df_residual, -special.stdtrit(model.df_residual - 1, alpha / 2)
        limit = min(limit, t * np.sqrt(df / (df - 1 + t**2)))
    return float(limit)


def _unequal_variance(
    model: LinearModel,
    rows: Rows,
    axes: Axes,
    groups: tuple[Floats, ...],
    scale: float,
    response: ResponseKind,
) -> list[Finding]:
    """Compare the residuals' mean size across groups, as Levene's test does, and name the worst."""
    factors = [variable for variable in model.design.variables if variable.levels]
    names = [*axes.names, None, *(variable.expr.text for variable in factors)]
    thirds = ["low", "middle", "high"]
    labels = [thirds] * (len(axes.names) + 1)
    labels += [[repr(label_text(level)) for level in v.levels or ()] for v in factors]
    design_effect, df_clusters = _design_effect(model, rows, scale)
    found = []
    for name, own_labels, sums in zip(names, labels, groups, strict=True):
        if spread := levene(sums, ALPHA / len(groups), design_effect, df_clusters):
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
    if not takes_vcov(model.design) and model.wald.is_classical:
        advice = MODEL_THE_VARIANCE
    elif model.design.roles.is_survey and model.has("robust_weights"):
        advice = "The standard errors allow for it."
    elif model.has("robust_weights"):
        start = "Try vcov='HC1'" if model.wald.is_classical else "The standard errors allow for it"
        advice = f"{start}. The estimates may be more precise with weights{or_log}."
    elif model.has_option("family"):
        start = "Try vcov='HC3'" if model.wald.is_classical else "The standard errors allow for it"
        advice = f"{start}. Another family= may suit how the variance changes with the mean."
    elif not model.wald.is_classical:
        advice = "The standard errors allow for it, but prediction intervals do not."
        advice += "" if model.design.roles.is_survey else " Try weights."
    return [Finding("unequal_variance", message, advice, (name,) if name else ())]


def _fit_tails(sizes: Floats, counts: Floats, scale: float, limit: float, alpha: float) -> _Tails:
    """Fit a t distribution to the sizes below `limit`, and find what it passes with chance `alpha`.

    The larger sizes are left out, or outliers would make the tails heavy enough to mask them.
    """
    observed, edges = np.histogram(sizes, _BINS, (0, limit), weights=counts)
    middles, scales = (edges[:-1] + edges[1:]) / 2, scale * _SCALES
    df = _DF[..., None]
    log_densities = -(df + 1) / 2 * np.log1p((middles / scales[:, None]) ** 2 / df)
    log_likelihoods = special.log_softmax(log_densities, axis=-1) @ observed  # (df, scales)
    falls = log_likelihoods.max() - log_likelihoods
    reaches = -special.stdtrit(_DF, alpha / 2) * scales
    heavy = falls[0].min() > _REJECTED
    likeliest = float(reaches.flat[falls.argmin()]) if heavy else 0.0
    return _Tails(likeliest, float(reaches[falls <= _PLAUSIBLE].max()))
