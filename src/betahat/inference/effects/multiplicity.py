"""P-values and intervals that allow for the number of comparisons in a family."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from betahat.base.arrays import Floats, rows_by_code
from betahat.vcov.wald import critical_value, two_sided_p

if TYPE_CHECKING:
    from scipy.interpolate import CubicSpline

METHODS = {
    "tukey": "Tukey",
    "holm": "Holm, with Bonferroni's intervals",
    "bonferroni": "Bonferroni",
    "none": "none",
    "sidak": "Šidák",
}
_WIDEST_RANGE = 60.0  # normal values are further apart with a probability that underflows
_MOST_QUANTILES = 200  # of a family, each for its own df; more are interpolated between so many


def adjusted_p(statistic: Floats, df: Floats, method: str) -> Floats:
    """Adjust one family's two-sided p-values. NaN statistics are no part of the family."""
    tested = ~np.isnan(statistic)
    size, p = int(tested.sum()), two_sided_p(statistic[tested], df[tested])
    if size < 2 or method == "none":
        pass
    elif method == "tukey":
        ranges = np.sqrt(2) * np.abs(statistic[tested])
        distinct, places = np.unique(df[tested], return_inverse=True)
        for place, own in rows_by_code(places):
            p[own] = range_tail(ranges[own], _n_means(size), distinct[place])
    elif method == "sidak":
        p = -np.expm1(special.xlog1py(size, -p))
    elif method == "bonferroni":
        p = size * p
    else:
        order = np.argsort(p)
        p[order] = np.maximum.accumulate(p[order] * np.arange(size, 0, -1))
    adjusted = np.full(len(statistic), np.nan)
    adjusted[tested] = np.minimum(p, 1.0)
    return adjusted


def critical_multiples(level: float, statistic: Floats, df: Floats, method: str) -> Floats:
    """Return each `_simultaneous_multiple` of one family, which has its own df as in emmeans."""
    from scipy.interpolate import CubicSpline

    size = int(np.count_nonzero(~np.isnan(statistic)))
    exact = np.vectorize(lambda df: _simultaneous_multiple(level, df, method, size), otypes=[float])
    distinct, places = np.unique(df, return_inverse=True)
    known = distinct[np.isfinite(distinct)]
    if len(known) <= _MOST_QUANTILES or known[-1] < 1.001 * known[0]:
        return np.asarray(exact(np.round(distinct, 6))[places])
    nodes = np.geomspace(known[0], known[-1], _MOST_QUANTILES)
    return np.asarray(np.exp(CubicSpline(np.log(nodes), np.log(exact(nodes)))(np.log(df))))


@lru_cache(maxsize=64)
def _simultaneous_multiple(level: float, df: float, method: str, size: int) -> float:
    """Return how many standard errors make `size` intervals hold together at `level`.

    Holm's steps have no intervals of their own, and take Bonferroni's.
    """
    from scipy.optimize import brentq

    single = critical_value(level, df)
    if size < 2 or method == "none" or np.isnan(df):
        return single
    if method == "sidak":
        return critical_value(level ** (1 / size), df)
    bonferroni = critical_value(1 - (1 - level) / size, df)
    if method != "tukey":
        return bonferroni

    def excess(multiple: float) -> float:
        tail = range_tail(np.array([np.sqrt(2) * multiple]), _n_means(size), df)
        return float(tail[0]) - (1 - level)

    return float(brentq(excess, single / 2, 2 * bonferroni))


def _n_means(n_pairs: int) -> float:
    return float(1 + np.sqrt(1 + 8 * n_pairs)) / 2


def range_tail(ranges: Floats, n_means: float, df: float) -> Floats:
    """Return the probability that the studentized range exceeds each of `ranges`.

    SciPy's takes milliseconds for each value, and being 1 − cdf has no digits in the far tail.
    """
    log_tail = _normal_range(n_means)
    ranges = np.minimum(ranges, 1e150)
    if np.isinf(df):
        return np.asarray(np.exp(log_tail(np.minimum(ranges, _WIDEST_RANGE))))
    # The trapezoidal rule over the log of the estimated scale, around the integrand's peak.
    width = 1 / np.sqrt(2 * df)
    reach = 9 * width + 30 / df
    nodes = np.arange(-reach, reach, min(width / 2, 0.04))

    def log_density(log_scale: Floats) -> Floats:
        return np.asarray(df * (log_scale - np.expm1(2 * log_scale) / 2))

    def integral(value: float) -> float:
        log_scale = nodes - np.log1p(value**2 / (2 * df)) / 2
        spread = np.minimum(value * np.exp(log_scale), _WIDEST_RANGE)
        return float(np.exp(log_density(log_scale) + log_tail(spread)).sum())

    return np.asarray(np.array(list(map(integral, ranges))) / np.exp(log_density(nodes)).sum())


@lru_cache(maxsize=16)
def _normal_range(n_means: float) -> "CubicSpline":
    """Tabulate the log probability that the range of standard normal values exceeds a width."""
    from scipy.interpolate import CubicSpline

    step, widths = 0.1, np.linspace(0, _WIDEST_RANGE, 2401)
    largest = np.arange(-9, _WIDEST_RANGE / 2 + 9, step)
    log_below = special.log_ndtr(largest)
    log_density = np.log(n_means / np.sqrt(2 * np.pi)) - largest**2 / 2 + (n_means - 1) * log_below
    # Given the largest value, the chance that one other, and then any other, is a width below it.
    one = np.exp(special.log_ndtr(largest - widths[:, None]) - log_below)
    some = -np.expm1(special.xlog1py(n_means - 1, -one))
    with np.errstate(divide="ignore"):
        return CubicSpline(widths, special.logsumexp(log_density + np.log(step * some), axis=1))
