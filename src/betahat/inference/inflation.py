"""Variance inflation: how much the other terms widen each term's interval."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from betahat.arrays import Floats
from betahat.display import frame
from betahat.linalg.cholesky import orthogonalize
from betahat.models.linear.coefficients import CoefficientFit, require_coefficients
from betahat.models.model import Fit

if TYPE_CHECKING:
    import polars as pl


def vif(fit: Fit) -> "pl.DataFrame":
    """Return each term's variance inflation factor, generalised as by Fox and Monette.

    It describes the design, so it is the same under any kind of standard error. Without an
    intercept it is uncentred, and large for any columns whose means are far from zero.

    Returns
    -------
    polars.DataFrame
        `term`, `df`, `vif`, and `se_factor`, which is ``vif ** (1 / (2 * df))`` and can be compared
        across terms of any width. A term with an aliased column has inf, and a separated one NaN.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.vif(bh.ols("mpg ~ weight + year", "example:auto"))["vif"].round(2).to_list()
    [1.11, 1.11]
    """
    fit = require_coefficients(fit, "vif")
    terms = [item for item in fit.design.layout.terms if item.columns]
    columns = [item.columns for item in terms]
    df = np.array([len(fit.places(own)) for own in columns], np.int64)
    inflation = log_inflation(fit, columns, range(fit.design.intercept))
    with np.errstate(over="ignore"):
        factors = {"vif": np.exp(inflation), "se_factor": np.exp(inflation / (2 * df))}
    return frame({"term": np.array([item.name for item in terms], str), "df": df, **factors})


def log_inflation(fit: CoefficientFit, groups: Sequence[range], constant: range) -> Floats:
    """Return the log of each group of columns' factor, centred if `constant` adds up to one."""
    covariance = fit.design_covariance
    variances, precisions = (
        fit.to_design(fit.to_design(covariance).T),
        _precisions(fit, covariance, constant),
    )
    logs = []
    for columns in groups:
        own = fit.places(columns)
        square = np.ix_(own, own)
        if fit.aliased[own].any():
            logs.append(np.inf)
        elif np.isfinite(fit.coef[own]).all() and np.isfinite(variances[square]).all():
            logs.append(sum(np.linalg.slogdet(m[square])[1] for m in (variances, precisions)))
        else:
            logs.append(np.nan)
    return np.maximum(np.array(logs, np.float64), 0.0)


def _precisions(fit: CoefficientFit, covariance: Floats, constant: range) -> Floats:
    """Invert the covariance of all but the constant, in the well-conditioned working columns."""
    design, n_equations = fit.design, len(fit.centred)
    centred = np.eye(design.width)
    if not constant:
        centred[:, : len(design.layout.unit)] += design.column_centres[:, None]
    lowered = linalg.block_diag(*[fit.basis.to_working(centred)] * n_equations)
    precisions: Floats = lowered @ orthogonalize(np.nan_to_num(covariance)).inverse() @ lowered.T
    if constant:
        ones = np.kron(np.eye(n_equations), np.isin(np.arange(design.width), constant))
        across = ones @ precisions
        precisions -= across.T @ orthogonalize(across @ ones.T).inverse() @ across
    return precisions
