"""Whether the rows dropped for missing predictors have other outcomes than the rows kept."""

from functools import partial

import numpy as np
from scipy import special

from betahat import engine
from betahat.arrays import Floats
from betahat.design import Design
from betahat.design.census import amount, usable
from betahat.design.expressions import evaluate
from betahat.display import number
from betahat.errors import counted, listing
from betahat.formula import columns_of
from betahat.inference.findings import ALPHA, Finding
from betahat.levels import label_text
from betahat.models.coefficients import two_sided_p
from betahat.sources import Batch, Table

# In standard deviations of the outcome, or in log odds.
_LARGE_DIFFERENCE = 0.2
_LARGE_LOG_ODDS = 0.35


def dropped_rows(design: Design, table: Table) -> list[Finding]:
    """Compare outcomes, given all the rows and a design with their census."""
    census = design.census
    responses = columns_of(design.response.expr)
    gaps = [name for name in census.missing if name not in responses]
    if not gaps:
        return []
    sums = engine.reduce(table, partial(_tally, design, gaps))
    assert sums is not None
    compare = _compare_classes if design.response.levels else _compare_means
    if not sums[1].any() or not (difference := compare(design, sums)):
        return []
    gaps.sort(key=lambda name: -census.missing[name])
    message = f"The rows dropped for missing {listing(gaps)} differ from those kept: {difference}."
    advice = "The fit may not describe them. Impute those values, or compare a fit without them."
    return [Finding("dropped_rows", message, advice, tuple(gaps))]


def _tally(design: Design, gaps: list[str], batch: Batch) -> Floats | None:
    """For kept and dropped rows, total each class, or else three moments of the outcome."""
    roles, response = design.roles, design.response
    needed = [*columns_of(response.expr), *filter(None, [roles.counts, roles.trials])]
    batch = batch[usable(batch, needed, roles.amounts().values())]
    if not len(batch):
        return None
    counts = amount(batch, roles.counts)
    counts = np.ones(len(batch)) if counts is None else counts
    dropped = ~usable(batch, gaps)
    if response.levels:
        # The first place is for classes that only dropped rows have.
        codes = response.codes(evaluate(response.expr, batch, design.state)) + 1
        size = len(response.levels) + 1
        return np.bincount(dropped * size + codes, counts, 2 * size).reshape(2, size).astype(float)
    y, trials = design.outcome(batch), amount(batch, roles.trials)
    y = y - design.response_centre if trials is None else y / trials
    finite = np.isfinite(y)
    moments = np.where(finite, y, 0.0) ** np.arange(3)[:, None]
    return np.asarray((np.array([~dropped, dropped]) * counts * finite) @ moments.T)


def _compare_classes(design: Design, totals: Floats) -> str | None:
    sizes = totals.sum(axis=1)
    # Of the rows in each class, the number dropped is at most binomial.
    kept, dropped, chance = totals[0], totals[1], sizes[1] / sizes.sum()
    at_least = np.where(dropped > 0, special.betainc(np.maximum(dropped, 1), kept + 1, chance), 1)
    at_most = np.where(kept > 0, special.betainc(np.maximum(kept, 1), dropped + 1, 1 - chance), 1)
    log_odds = np.log((totals + 0.5) / (sizes[:, None] - totals + 0.5))
    p = 2 * np.minimum(at_least, at_most) * (len(kept) - 2)
    p[np.abs(log_odds[1] - log_odds[0]) < _LARGE_LOG_ODDS] = 1.0
    worst = int(p.argmin())
    if p[worst] >= ALPHA:
        return None
    label = ["another class", *map(label_text, design.response.levels or ())][worst]
    before, after = totals[:, worst] / sizes
    return (
        f"{design.response.expr.text} is {label} in {after:.1%} of "
        f"{counted(sizes[1], 'dropped row')}, against {before:.1%}"
    )


def _compare_means(design: Design, moments: Floats) -> str | None:
    sizes, means = moments[:, 0], moments[:, 1] / moments[:, 0]
    if sizes.min() < 2:
        return None
    variances = np.maximum(moments[:, 2] - sizes * means**2, 0.0) / (sizes - 1)
    pooled = variances @ (sizes - 1) / (sizes.sum() - 2)
    gap = abs(means[1] - means[0])
    if gap <= _LARGE_DIFFERENCE * pooled**0.5:
        return None
    # With a skewed outcome, the pooled error is too small in one tail and Welch's in the other.
    error = max(pooled * (1 / sizes).sum(), (variances / sizes).sum()) ** 0.5
    if error and two_sided_p(gap / error, sizes.min() - 1) >= ALPHA:
        return None
    name, trials = design.response.expr.text, design.roles.trials
    before, after = means + (0.0 if trials else design.response_centre)
    return (
        f"{f'{name}/{trials}' if trials else name} averages {number(after, 4)} in "
        f"{counted(sizes[1], 'dropped row')}, against {number(before, 4)}"
    )
