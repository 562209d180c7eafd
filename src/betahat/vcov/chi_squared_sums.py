"""Tail probabilities of weighted sums of chi-squared variables."""

from typing import Any

import numpy as np
from scipy.special import log1p  # which, unlike NumPy's, keeps the digits of a complex number

from betahat.base.arrays import Floats


def chi_squared_sum_tail(value: float, weights: Floats, df_scale: float = np.inf) -> float:
    """Return the chance that Σ weights × χ²(1) exceeds `value`. No weight may be negative.

    With a finite `df_scale`, the sum is first divided by an independent χ²(df) / df, as an F
    statistic is. The moment generating function is inverted along a path through its saddle point,
    where nothing cancels, so the smallest chances keep their digits.
    """
    if not 0 < value < np.inf:
        return float(np.heaviside(-value, 1.0))
    value, weights = value / weights.max(), weights / weights.max()

    def log_integrand(s: Any) -> Any:
        shift = s * value if np.isinf(df_scale) else log1p(2 * s * value / df_scale) * df_scale / 2
        return -np.log(1 - 2 * np.outer(s, weights)).sum(axis=1) / 2 - shift - np.log(s)

    # Any point between the poles at 0 and 1/2 gives the same integral, so a grid finds one.
    candidates = 0.5 / (1 + np.exp(np.linspace(-14, 14, 281)))
    saddle = candidates[log_integrand(candidates).argmin()]
    # Leaning the path to the right damps its oscillations, but brings it nearer each weight's pole.
    lean = min(np.pi / 8, len(weights) ** -0.5)
    step = lean / 5  # in the log of the distance along it
    distances = min(saddle, 0.5 - saddle) * np.exp(np.arange(-30.0, 45.0, step))
    path = distances * np.exp(1j * (np.pi / 2 - lean))
    integral = np.exp(log_integrand(saddle + path)) @ path * step
    return float(np.clip(integral.imag / np.pi, 0.0, 1.0))
