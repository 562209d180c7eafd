"""Whether the rows dropped for missing values differ from those kept, in what is known of them."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat import engine
from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats
from betahat.base.display import number
from betahat.base.errors import counted, listing
from betahat.base.levels import label_text
from betahat.design import Encoding
from betahat.design.census import Census, usable
from betahat.design.expressions import as_labels, evaluate
from betahat.design.missing.complete_cases import Completeness
from betahat.design.roles import amount
from betahat.design.variables import Variable
from betahat.formula import columns_of
from betahat.inference.checks.findings import ALPHA, MOST_NAMED, Finding
from betahat.sources import Batch, Labels, Table
from betahat.vcov.wald import two_sided_p

# In standard deviations of a column, or in log odds.
_LARGE_DIFFERENCE = 0.2
_LARGE_LOG_ODDS = 0.35

# The rows at each level of a factor, by its label and whether they were dropped.
_Totals = Counter[tuple[str, bool]]
_Sums = tuple[_Totals | Floats, tuple[_Totals, ...], tuple[Floats, ...]]  # see `_tally`


class _Difference(NamedTuple):
    p: float
    name: str
    words: str


def dropped_rows(design: Encoding, census: Census, table: Table) -> list[Finding]:
    """Compare the outcome and each predictor, given all the rows and their census."""
    response = design.response
    gaps = sorted(census.missing, key=lambda name: -census.missing[name])
    if not gaps:
        return []
    factors = [variable for variable in design.variables if variable.levels]
    sloped = {name for v in design.variables if not v.levels for name in columns_of(v.expr)}
    numbers = [name for name in design.inputs if name in sloped and name in census.ranges]
    centres = {name: np.array([sum(design.ranges[name]) / 2]) for name in numbers}

    def tally() -> _Sums:
        sums = engine.reduce(table, partial(_tally, design, gaps, factors, centres))
        assert sums is not None
        return sums

    outcome, totals, moments = tally()
    if any(design.fields[name].width for name in numbers):
        # A matrix has one range, whose middle may be far from some columns. Their means are not.
        for name, own in zip(numbers, moments, strict=True):
            sizes, sums, _ = own.sum(axis=0)
            centres[name] = centres[name] + sums / np.maximum(sizes, 1)
        outcome, totals, moments = tally()

    # The outcome has half of the significance level, and the predictors share the rest.
    findings = []
    name, trials = response.expr.text, design.roles.trials
    if isinstance(outcome, Counter):
        difference = _compare_levels(name, outcome)
    elif trials:
        difference = _compare_means(f"{name}/{trials}", outcome[..., 0], 0.0)
    else:
        difference = _compare_means(name, outcome[..., 0], design.response_centre)
    if difference and difference.p < ALPHA / 2:
        causes = [gap for gap in gaps if gap not in columns_of(response.expr)]
        advice = "Impute those values, or compare a fit without them."
        findings.append(_finding(causes, [difference], advice, causes))

    compared = [_compare_levels(v.expr.text, own) for v, own in zip(factors, totals, strict=True)]
    for name, own in zip(numbers, moments, strict=True):
        field = design.fields[name]
        for k, centre in enumerate(centres[name].tolist()):
            column = f"{name}[{k + 1}]" if field.width else name
            compared.append(_compare_means(column, own[..., k], centre, dated=field.kind == "date"))
    differing = sorted(d for d in compared if d and d.p < ALPHA / 2 / len(compared))[:MOST_NAMED]
    if differing:
        advice = "If the loss also depends on the outcome, as in attrition, estimates are biased."
        findings.append(_finding(gaps, differing, advice, [d.name for d in differing]))
    return findings


def _finding(
    gaps: list[str], differences: list[_Difference], advice: str, columns: list[str]
) -> Finding:
    how = "; ".join(difference.words for difference in differences)
    message = f"The rows dropped for missing {listing(gaps)} differ from those kept: {how}."
    advice = f"The fit may not describe them. {advice}"
    return Finding("dropped_rows", message, advice, tuple(columns))


def _tally(
    design: Encoding,
    gaps: list[str],
    factors: list[Variable],
    centres: dict[str, Floats],
    batch: Batch,
) -> _Sums:
    """Summarise the outcome, factors and numbers, each in the rows that have it."""
    roles, response = design.roles, design.response
    batch = batch[usable(batch, filter(None, [roles.counts]), roles.weight_columns().values())]
    counts = amount(batch, roles.counts)
    counts = np.ones(len(batch)) if counts is None else counts
    columns = [name for name in gaps if name in batch.columns]
    dropped = ~(design.completeness(roles).usable(batch) & usable(batch, columns))

    def by_level(variable: Variable) -> _Totals:
        known = Completeness.of([variable.expr], design.state).usable(batch)
        if not known.any():
            return Counter()
        column = as_labels(evaluate(variable.expr, batch[known], design.state))
        return _level_totals(variable, column, dropped[known], counts[known])

    outcome: _Totals | Floats
    if response.levels:
        outcome = by_level(response)
    else:
        y = np.full(len(batch), np.nan)
        known = Completeness.of([response.expr], design.state).usable(batch)
        if known.any():
            y[known] = design.outcome(batch[known])
        trials = amount(batch, roles.trials)
        y = y - design.response_centre if trials is None else y / trials
        outcome = _moments(y, dropped, counts)
    # As they were read, since a dropped row may lie outside a transform's domain.
    centred = (np.asarray(batch.columns[n], np.float64) - own for n, own in centres.items())
    moments = tuple(_moments(values, dropped, counts) for values in centred)
    return outcome, tuple(map(by_level, factors)), moments


def _level_totals(variable: Variable, column: Labels, dropped: Bools, counts: Floats) -> _Totals:
    """Total each label, under the model's name for it unless only dropped rows have it."""
    size, levels = len(column.labels), variable.levels or ()
    sums = np.bincount(dropped * size + column.codes, counts, 2 * size).reshape(2, size)
    places = variable.codes(Labels(np.arange(size), column.labels, column.typed))
    totals: _Totals = Counter()
    for is_dropped, code in np.argwhere(sums).tolist():
        label = levels[places[code]] if places[code] >= 0 else column.labels[code]
        totals[label_text(label), bool(is_dropped)] += sums[is_dropped, code]
    return totals


def _moments(values: Floats, dropped: Bools, counts: Floats) -> Floats:
    """Sum powers 0 to 2 of the finite values, as (kept and dropped, powers, columns)."""
    columns = values if values.ndim == 2 else values[:, None]
    finite = np.isfinite(columns)
    columns, weights = np.where(finite, columns, 0.0), np.array([~dropped, dropped]) * counts
    return np.stack([weights @ power for power in (finite, columns, columns**2)], axis=1)


def _compare_levels(name: str, by_level: _Totals) -> _Difference | None:
    labels = sorted({label for label, _ in by_level})
    totals = np.array([[by_level[label, side] for label in labels] for side in (False, True)])
    sizes = totals.sum(axis=1)
    if len(labels) < 2 or not sizes.all():
        return None
    # Of the rows at each level, the number dropped is at most binomial.
    kept, dropped, chance = totals[0], totals[1], sizes[1] / sizes.sum()
    at_least = np.where(dropped > 0, special.betainc(np.maximum(dropped, 1), kept + 1, chance), 1)
    at_most = np.where(kept > 0, special.betainc(np.maximum(kept, 1), dropped + 1, 1 - chance), 1)
    log_odds = np.log((totals + 0.5) / (sizes[:, None] - totals + 0.5))
    p = 2 * np.minimum(at_least, at_most) * (len(labels) - 1)
    p[np.abs(log_odds[1] - log_odds[0]) < _LARGE_LOG_ODDS] = 1.0
    worst = int(p.argmin())
    before, after = totals[:, worst] / sizes
    words = (
        f"{name} is {labels[worst]} in {after:.1%} of {counted(sizes[1], 'dropped row')}, "
        f"against {before:.1%}"
    )
    return _Difference(float(p[worst]), name, words)


def _compare_means(
    name: str, moments: Floats, centre: float, *, dated: bool = False
) -> _Difference | None:
    sizes = moments[:, 0]
    if sizes.min() < 2:
        return None
    means = moments[:, 1] / sizes
    variances = np.maximum(moments[:, 2] - sizes * means**2, 0.0) / (sizes - 1)
    pooled = variances @ (sizes - 1) / (sizes.sum() - 2)
    gap = abs(means[1] - means[0])
    if gap <= max(
        _LARGE_DIFFERENCE * pooled**0.5,
        tolerances.CONSTANT_SPREAD * np.abs(means).max() * sizes.sum(),
    ):
        return None
    # With a skewed column, the pooled error is too small in one tail and Welch's in the other.
    error = max(pooled * (1 / sizes).sum(), (variances / sizes).sum()) ** 0.5
    p = float(two_sided_p(gap / error, sizes.min() - 1)) if error else 0.0
    before, after = (
        np.datetime64(round(mean), "D") if dated else number(mean, 4) for mean in means + centre
    )
    words = f"{name} averages {after} in {counted(sizes[1], 'dropped row')}, against {before}"
    return _Difference(p, name, words)
