"""Tests that a penalised term is zero, which allow for the shrinkage of its coefficients."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base.arrays import Floats
from betahat.vcov.chi_squared_sums import chi_squared_sum_tail

_NEGLIGIBLE = 1e-13  # an eigenvalue, as a share of the largest
_UNINFORMED = 1e-11  # the data's share in a direction's precision, where that is only rounding


class SmoothTest(NamedTuple):
    """A Wald statistic, the degrees of freedom that turn it into F, and its p-value."""

    chi_squared: float
    df: float
    p_value: float


def fractional_rank_test(
    coef: Floats, covariance: Floats, gram: Floats, rank: float, df_scale: float
) -> SmoothTest:
    """Test a smooth that has an unpenalised part, as in Wood (2013, Biometrika 100, 221-228).

    The curve's values are split into uncorrelated components, and only the `rank` that vary most
    are tested: the penalty has all but removed the rest. A fraction of a component is shared
    between the last two.

    Parameters
    ----------
    coef, covariance
        The smooth's coefficients, and their Bayesian covariance.
    gram
        The weighted cross-products of its columns.
    df_scale
        The degrees of freedom of the dispersion; infinite if it is known.
    """
    # The data alone may leave the columns dependent, so Cholesky's root need not exist.
    sizes, axes = np.linalg.eigh(gram)
    [root] = linalg.qr((axes * np.sqrt(np.maximum(sizes, 0.0))).T, mode="r")
    variances, axes = np.linalg.eigh(root @ covariance @ root.T)
    kept = np.flatnonzero(variances > _NEGLIGIBLE * variances[-1])[::-1]
    if not len(kept):
        return SmoothTest(np.nan, rank, np.nan)
    axes = axes[:, kept] * np.copysign(1.0, axes[0, kept])
    z = root @ coef @ axes / np.sqrt(variances[kept])
    rank = float(np.clip(rank, 1, len(z)))
    whole, fraction = int(rank), rank % 1
    total, weights, cross = float(z[:whole] @ z[:whole]), np.ones(whole), 0.0
    if fraction:
        # These make the statistic's mean the rank, and its variance twice that, as for χ².
        total += fraction * z[whole] ** 2
        cross = np.sqrt(2 * fraction * (1 - fraction)) * z[whole - 1] * z[whole]
        last_two = (1 + fraction + np.array([1, -1]) * np.sqrt(1 - fraction**2)) / 2
        weights = np.append(weights[1:], last_two)
    # A component's sign is arbitrary, so the p-value is the average over both.
    tails = [chi_squared_sum_tail(total + sign * cross, weights, df_scale) for sign in (1, -1)]
    return SmoothTest(float(total + cross), rank, float(np.mean(tails)))


def zero_variance_test(
    coef: Floats, covariance: Floats, sampling_covariance: Floats, df_scale: float
) -> SmoothTest:
    """Test a smooth that its penalty can shrink to zero, as in Wood (2013, Biometrika 100, 1005).

    The statistic uses the Bayesian `covariance`, and its null distribution the covariance of the
    estimates over repeated samples.
    """
    root = np.linalg.cholesky(covariance)
    z = linalg.solve_triangular(root, coef, lower=True)
    weights = linalg.eigh(sampling_covariance, covariance, eigvals_only=True)
    weights = weights[weights > _UNINFORMED]
    if not len(weights):
        return SmoothTest(np.nan, np.nan, np.nan)
    total = float(z @ z)
    return SmoothTest(total, len(weights), chi_squared_sum_tail(total, weights, df_scale))
