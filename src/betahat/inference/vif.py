"""Variance inflation: how much the other terms widen each term's interval."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from betahat.arrays import Floats
from betahat.display import frame
from betahat.keywords import checks_keywords
from betahat.linalg.cholesky import orthogonalize
from betahat.models.fit import Fit
from betahat.models.linear.fits import linear_model_of
from betahat.models.linear.predictor import LinearModel

if TYPE_CHECKING:
    import polars as pl


@checks_keywords
def vif(fit: Fit) -> "pl.DataFrame":
    """Return each term's variance inflation factor, generalised as by Fox and Monette.

    It describes the design, so it is the same under any kind of standard error. Without an
    intercept it is uncentred, and large for any columns whose means are far from zero.
    With absorbed fixed effects, it is that of the columns less their effects.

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
    model = linear_model_of(fit, "vif", absorbed=True)
    terms = [item for item in model.design.layout.terms if item.columns]
    columns = [item.columns for item in terms]
    df = np.array([len(model.places(own)) for own in columns], np.int64)
    inflation = log_inflation(model, columns, range(model.design.intercept))
    with np.errstate(over="ignore"):
        factors = {"vif": np.exp(inflation), "se_factor": np.exp(inflation / (2 * df))}
    return frame({"term": np.array([item.name for item in terms], str), "df": df, **factors})


def log_inflation(model: LinearModel, groups: Sequence[range], constant: range) -> Floats:
    """Return the log of the inflation of each group of columns.

    It is centred if `constant`, the columns that add up to an intercept, is not empty.
    """
    covariance, width = model.wald.inverse_information, model.design.width
    variances = model.to_coef(model.to_coef(covariance).T)
    size = len(model.centred) * model.basis.rank  # any cutpoints come after these
    precisions = _precisions(model, covariance[:size, :size], constant)
    logs = []
    for columns in groups:
        own = model.places(columns)
        in_equations = np.add.outer(width * np.arange(len(model.centred)), columns).ravel()
        blocks = variances[np.ix_(own, own)], precisions[np.ix_(in_equations, in_equations)]
        if model.aliased[own].any():
            logs.append(np.inf)
        elif np.isfinite(model.coef[own]).all() and np.isfinite(blocks[0]).all():
            logs.append(sum(np.linalg.slogdet(block)[1] for block in blocks))
        else:
            logs.append(np.nan)
    return np.maximum(np.array(logs, np.float64), 0.0)


def _precisions(model: LinearModel, covariance: Floats, constant: range) -> Floats:
    """Invert the covariance of all but the constant, in the well-conditioned working columns."""
    design, n_equations = model.design, len(model.centred)
    centred = np.eye(design.width)
    if not constant:
        centred[:, : len(design.layout.unit)] += design.column_centres[:, None]
    lowered = linalg.block_diag(*[model.basis.to_working(centred)] * n_equations)
    precisions: Floats = lowered @ orthogonalize(np.nan_to_num(covariance)).inverse() @ lowered.T
    if constant:
        ones = np.kron(np.eye(n_equations), np.isin(np.arange(design.width), constant))
        across = ones @ precisions
        precisions -= across.T @ orthogonalize(across @ ones.T).inverse() @ across
    return precisions
