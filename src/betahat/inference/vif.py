"""Variance inflation: how much the other terms widen each term's interval."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.display import Summary, frame
from betahat.base.errors import DataError, LimitError
from betahat.base.keywords import checks_keywords
from betahat.design import Rows
from betahat.design.subsets import with_terms
from betahat.linalg.cholesky import orthogonalize
from betahat.resampling.shortcuts.subset_scores import coded
from betahat.results.fit import Fit, model_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model
from betahat.results.parts import Parts
from betahat.solvers.basis import find_basis
from betahat.vcov.wald import Wald

if TYPE_CHECKING:
    import polars as pl


@checks_keywords
def vif(fit: Fit, data: object = None) -> "pl.DataFrame":
    """Return each term's variance inflation factor, generalised as by Fox and Monette.

    It describes the design, so it is the same under any kind of standard error. Without an
    intercept it is uncentred, and large for any columns whose means are far from zero.
    With absorbed fixed effects, it is that of the columns less their effects.

    Parameters
    ----------
    fit : Fit
        Any fitted model.
    data : frame, dict, path or source, optional
        The rows it was fitted on. A fit without standard errors, as from `lasso` or `lda`, needs
        them, and gets the factors that `ols` would have with its terms.

    Returns
    -------
    polars.DataFrame
        `term`, `df`, `vif`, and `se_factor`, which is ``vif ** (1 / (2 * df))`` and can be compared
        across terms of any width. A term with an aliased column has inf, and a separated one NaN.
        It prints in full, under a heading that names the model.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.vif(bh.ols("mpg ~ weight + year", "example:auto"))["vif"].round(2).to_list()
    [1.11, 1.11]
    """
    from betahat.base.headed_frame import headed

    fitted = model_of(fit, "vif")
    if data is None:
        way_out = "Pass the rows it was fitted on too: vif(fit, data)."
        fitted.require("Without data, vif", "wald", way_out=way_out)
    with nullcontext() if data is None else fitted.training_rows(data) as rows:
        if has_coefficients(fitted) and fitted.has("wald"):
            model = fitted
        else:
            assert rows is not None
            model = _least_squares_design(fitted, rows)
    terms = [item for item in model.design.layout.terms if item.columns]
    columns = [item.columns for item in terms]
    df = np.array([len(model.places(own)) for own in columns], np.int64)
    inflation = log_inflation(model, columns, range(model.design.intercept))
    with np.errstate(over="ignore"):
        factors = {"vif": np.exp(inflation), "se_factor": np.exp(inflation / (2 * df))}
    table = frame({"term": np.array([item.name for item in terms], str), "df": df, **factors})
    return headed(table, _heading(fitted, is_borrowed=model is not fitted, df=df))


def _heading(fitted: Model, is_borrowed: bool, df: Ints) -> Summary:
    kinds = {
        "generalised for terms of several columns (df)": (df > 1).any(),
        "as ols would have them": is_borrowed,
        "after the fixed effects": fitted.design.absorbed,
        "uncentred, as there is no intercept": not (
            fitted.design.intercept or fitted.design.absorbed
        ),
    }
    facts = [("Model", f"{fitted.formula} ({fitted.name})")]
    if kind := "; ".join(text for text, holds in kinds.items() if holds):
        facts.append(("Type", kind))
    meaning = "how many times wider the other terms make this one's standard errors"
    return Summary("Variance inflation factors", facts, closing=[("se_factor", meaning)])


def _least_squares_design(fitted: Model, rows: Rows) -> LinearModel:
    """Return a model of the same terms, with coefficients of zero and least squares' covariance."""
    # A penalised model has a column for every level, which would be aliased.
    design = with_terms(rows.design, coded(rows.design, frozenset(range(len(rows.design.terms)))))
    if design.width > limits.COEFFICIENTS:
        raise LimitError(
            f"vif takes up to {limits.COEFFICIENTS:,} columns, and this fit has {design.width:,}. "
            "Fit fewer terms."
        )
    span, zeros = find_basis(replace(rows, design=design)), np.zeros(design.width)
    if rows.census.n_rows <= span.basis.rank < design.width:
        raise DataError(
            f"With {design.width:,} columns and {rows.census.n_rows:,} rows, the columns are "
            "collinear whatever they measure, so vif says nothing. Fit fewer terms."
        )
    return LinearModel(
        name=fitted.name,
        design=design,
        census=rows.census,
        options={},
        notes=(),
        coef=zeros,
        centred=zeros[None],
        basis=span.basis,
        parts=Parts(wald=Wald(span.orthogonal.compact_inverse, np.inf)),
    )


def log_inflation(model: LinearModel, groups: Sequence[range], constant: range) -> Floats:
    """Return the log of the inflation of each group of columns.

    It is centred if `constant`, the columns that add up to an intercept, is not empty.
    """
    largest, shown = max(groups, key=len, default=range(0)), np.arange(model.design.width)
    rest = np.setdiff1d(model.basis.kept, [*constant, *largest])
    # The GVIF is symmetric in a group and the rest, so a large group's comes from the rest's block.
    # If some of the rest are nearly collinear, though, their determinant has too few digits.
    is_large = model.covariance.has_levels_apart and len(rest) < len(largest)
    is_large &= not model.basis.replaced.size
    if is_large:
        shown = np.delete(shown, largest)
    slopes = shown[int(model.design.intercept) :]
    contrasts = model.coefficients.contrasts_of(model.places(slopes.tolist()))
    variances = contrasts @ (model.wald.inverse @ contrasts.T)
    precisions = _precisions(model, shown, constant)

    def part(matrix: Floats, among: Ints, columns: Ints | range) -> Floats:
        starts = len(among) * np.arange(len(model.centred))
        places = np.add.outer(starts, np.searchsorted(among, columns)).ravel()
        return np.asarray(matrix[np.ix_(places, places)])

    logs = []
    for columns in groups:
        own, used = model.places(columns), rest if is_large and columns == largest else columns
        blocks = part(variances, slopes, used), part(precisions, shown, used)
        if model.aliased[own].any():
            logs.append(np.inf)
        elif np.isfinite(model.coef[own]).all() and np.isfinite(blocks[0]).all():
            logs.append(sum(np.linalg.slogdet(block)[1] for block in blocks))
        else:
            logs.append(np.nan)
    return np.maximum(np.array(logs, np.float64), 0.0)


def _precisions(model: LinearModel, columns: Ints, constant: range) -> Floats:
    """Invert the covariance of all but the constant, in the well-conditioned working columns."""
    design, n_equations = model.design, len(model.centred)
    centred = np.equal.outer(columns, np.arange(design.width)).astype(np.float64)
    if not constant:
        centred = design.to_centred(centred)
    working, is_constant = model.basis.to_working(centred), np.isin(columns, constant)
    if is_constant.any():
        # A column far from zero is mostly the constant, which would cancel only after squaring.
        unit = working[is_constant].sum(axis=0)
        working[~is_constant] -= np.outer(working[~is_constant] @ unit / (unit @ unit), unit)
    lowered = linalg.block_diag(*[working] * n_equations)
    if model.covariance.has_levels_apart:
        whitened = model.wald.inverse.whiten(lowered.T)
        precisions: Floats = whitened.T @ whitened
    else:
        size = n_equations * model.basis.rank  # any cutpoints come after these
        covariance = np.nan_to_num(model.wald.inverse_information[:size, :size])
        precisions = lowered @ orthogonalize(covariance).inverse() @ lowered.T
    if constant:
        ones = np.kron(np.eye(n_equations), is_constant)
        across = ones @ precisions
        precisions -= across.T @ orthogonalize(across @ ones.T).inverse() @ across
    return precisions
