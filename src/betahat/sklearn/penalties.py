"""Turn an estimator's parameters into a penalised fit."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from betahat.base import limits
from betahat.base.arrays import Ints
from betahat.base.errors import BetahatError, DataError, quoted
from betahat.design import Block, Rows
from betahat.models.penalized.penalized import fit_rows
from betahat.models.penalized.records import Penalized
from betahat.resampling.splitting import Splitting

_FOLD, _GROUP = " given fold", " given group"


def fit_penalized(
    rows: Rows, mix: float, cv: Any = 10, groups: Any = None, **options: Any
) -> Penalized:
    """Fit with the keywords of `betahat.elastic_net`, and scikit-learn's `cv` for `folds`."""
    if rows.census.nobs == 1:
        raise DataError("A penalised fit needs more than 1 sample.")
    if not isinstance(options["penalty"], Real):
        rows, splitting = _split(rows, Splitting.folds if cv is None else cv, groups)
        options |= splitting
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
        raise BetahatError(
            f"alpha must be a finite number that is not negative, not {quoted(alpha)}."
        )


def total_weight(rows: Rows) -> float:
    """Return the sum of the sample weights."""
    return rows.reduce(
        lambda block: len(block) if block.total_weight is None else float(block.total_weight.sum())
    )


def _response_spread(rows: Rows) -> float:
    """Return what the ridge part of a least squares penalty is divided by."""

    def sums(block: Block) -> Any:
        return block.constant().with_columns(block.centred_response[None]).gram(block.total_weight)

    design = rows.design
    products = (rows if design.intercept else rows.uncentred()).reduce(sums).matrix()
    mean, square = products[1] / products[0, 0]
    return float(np.sqrt(max(square - design.intercept * mean**2, 0.0)))


def _split(rows: Rows, cv: Any, groups: Any) -> tuple[Rows, dict[str, Any]]:
    """Return the rows with any column that splits them, and the keywords that use it."""
    census = rows.census
    n_rows = census.n_rows + census.n_unweighted
    if groups is not None and np.shape(groups) != (n_rows,):
        raise DataError(f"groups must be {n_rows:,} labels, one a row.")
    if isinstance(cv, Integral) and groups is None:
        return rows, {"folds": min(int(cv), max(census.n_rows, 2))}
    if isinstance(cv, Integral):
        labels, codes = np.unique(groups, return_inverse=True)
        n_folds = min(int(cv), max(len(labels), 2))
        return _with_column(rows, _GROUP, codes), {"folds": n_folds, "groups": _GROUP}
    y, is_used = np.zeros(n_rows), np.zeros(n_rows, bool)
    for numbers, values in rows.map(lambda block: (block.batch.row_numbers(), block.y)):
        y[numbers], is_used[numbers] = values, True
    try:
        splits = list(check_cv(cv).split(y[:, None], y, groups))
    except ValueError as error:
        advice = "" if groups is not None else " Pass any groups as fit(X, y, groups=...)."
        raise BetahatError(f"cv cannot split these rows: {error}{advice}") from error
    folds = np.zeros(n_rows, np.intp)
    for fold, (_, test) in enumerate(splits, 1):
        folds[test] = fold

    def trains_on(relation: Any) -> bool:
        return all(
            np.array_equal(np.sort(train), np.flatnonzero(relation(folds, fold)))
            and len(test) == np.count_nonzero(folds == fold)
            for fold, (train, test) in enumerate(splits, 1)
        )

    if folds.all() and trains_on(np.not_equal):
        return _with_column(rows, _FOLD, folds), {"folds": _FOLD}
    # Time is cut at quantiles, with ties kept together. So many of them fall in every fold.
    n_cuts = 2 * census.n_rows // np.unique(folds[is_used], return_counts=True)[1].min()
    if trains_on(np.less) and n_cuts <= limits.RESAMPLED_FITS:
        return _with_column(rows, _FOLD, folds), {"folds": int(n_cuts), "time": _FOLD}
    raise BetahatError(
        "cv must test each row once and train on all the others, as KFold does, or on all earlier "
        "ones, as TimeSeriesSplit does with no gap. For other splits, search over the penalty with "
        "GridSearchCV."
    )


def _with_column(rows: Rows, name: str, values: Ints) -> Rows:
    table = rows.table.with_numbers(name, lambda batch: values[batch.row_numbers()])
    return replace(rows, table=table)
