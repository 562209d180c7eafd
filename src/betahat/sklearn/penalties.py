"""Turn an estimator's parameters into a penalised fit."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from betahat.design import Block, Rows
from betahat.errors import BetahatError, DataError
from betahat.models.penalization.records import Penalized
from betahat.models.penalized import fit_rows
from betahat.sources import Batch, Field

_FOLD = " given fold"


def fit_penalized(rows: Rows, mix: float, cv: Any = 10, **options: Any) -> Penalized:
    """Fit with the keywords of `betahat.elastic_net`, and scikit-learn's `cv` for `folds`."""
    if rows.design.census.nobs == 1:
        raise DataError("A penalised fit needs more than 1 sample.")
    if isinstance(cv, Integral):
        options["folds"] = min(int(cv), max(int(rows.design.census.nobs), 2))
    elif cv is not None and not isinstance(options["penalty"], Real):
        rows, options["folds"] = _with_folds(rows, cv), _FOLD
    if isinstance(state := options.get("rng"), np.random.RandomState):
        options["rng"] = state.randint(2**31)
    if mix in (0, 1):
        return fit_rows("lasso" if mix else "ridge", rows, **options)
    return fit_rows("elastic_net", rows, mix=mix, **options)


def fit_with_alpha(rows: Rows, alpha: float, l1_ratio: float = 0.0, **options: Any) -> Penalized:
    """Minimise scikit-learn's deviance / 2n + alpha * (l1_ratio |b| + (1 - l1_ratio) |b|² / 2)."""
    lasso, ridge = alpha * l1_ratio, alpha * (1 - l1_ratio)
    if options["family"] == "gaussian" and options.get("link") in (None, "identity"):
        ridge *= _response_spread(rows)
    mix = lasso / (lasso + ridge) if lasso + ridge else l1_ratio
    return fit_penalized(rows, mix, penalty=lasso + ridge, standardize=False, **options)


def require_alpha(alpha: object) -> None:
    """Refuse an alpha that is not one number from zero up."""
    if not isinstance(alpha, Real) or not 0 <= float(alpha) < np.inf:
        raise BetahatError(f"alpha must be a finite number that is not negative, not {alpha!r}.")


def total_weight(rows: Rows) -> float:
    """Return the sum of the sample weights."""
    return rows.reduce(lambda block: len(block) if block.mass is None else float(block.mass.sum()))


def _response_spread(rows: Rows) -> float:
    """Return what the ridge part of a least squares penalty is divided by."""

    def sums(block: Block) -> Any:
        return block.constant().with_columns(block.dense[-1:]).gram(block.mass)

    design = rows.design
    products = (rows if design.intercept else rows.uncentred()).reduce(sums).matrix()
    mean, square = products[1] / products[0, 0]
    return float(np.sqrt(max(square - design.intercept * mean**2, 0.0)))


def _with_folds(rows: Rows, cv: Any) -> Rows:
    """Add the column that says in which of a splitter's test sets each row is."""
    census = rows.design.census
    y = np.zeros(census.n_rows + census.n_unweighted)
    for numbers, values in rows.map(lambda block: (block.batch.row_numbers(), block.y)):
        y[numbers] = values
    folds, n_tests = np.zeros(len(y), np.intp), np.zeros(len(y))
    for fold, (train, test) in enumerate(check_cv(cv).split(y[:, None], y)):
        folds[test] = fold
        n_tests[test] += 1 if len(train) + len(test) == len(y) else np.nan
    if (n_tests != 1).any():
        raise BetahatError(
            "cv must test each row once and train on all the others, as KFold does. For other "
            "splits, search over the penalty with GridSearchCV."
        )

    def with_fold(batch: Batch) -> Batch:
        return Batch({**batch.columns, _FOLD: folds[batch.row_numbers()]}, batch.rows)

    return replace(rows, table=rows.table.then(with_fold, **{_FOLD: Field("number")}))
