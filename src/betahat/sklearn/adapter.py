"""What the estimators share: scikit-learn's X and y as a formula and a table."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from betahat.base import limits, tolerances
from betahat.base.arrays import Array, Floats
from betahat.base.errors import (
    BetahatError,
    DataError,
    collecting_warnings,
    counted,
    listing,
    quoted,
    require_count,
    warn,
)
from betahat.design import Roles, Rows, prepare
from betahat.families.loss import SeparatingDirection
from betahat.formula import Name
from betahat.results.fit import as_fit, model_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model
from betahat.results.separated import working_limit
from betahat.sources import Batch, Column, Field, Labels, Table, column_of, table_of
from betahat.sources.frames.numpy_columns import plain_labels

# The passes over the rows find NaN and infinity as they go, so scikit-learn need not look.
_CHECKS: dict[str, Any] = {"ensure_all_finite": False, "dtype": "numeric"}
_MATRIX = "X"
_MOST_DOUBLINGS = 60


class Adapter(BaseEstimator):  # type: ignore[misc]
    """The base of the estimators. Their dataclass fields are scikit-learn's parameters."""

    result_: Any
    _takes_sparse = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._takes_sparse
        return tags

    @property
    def _checks(self) -> dict[str, Any]:
        return {**_CHECKS, "accept_sparse": "csr" if self._takes_sparse else False}

    @contextmanager
    def _rows(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        takes_weights: bool = False,
        penalized: bool = False,
    ) -> Iterator[Rows]:
        """Validate the training data, and prepare it for a model's `fit_NAME`.

        Whole sample weights are counts. Others are weights if the model takes those, and otherwise
        counts that average one. Under a penalty all are weights: folds would share out the copies
        of a count, and so test rows that they had trained on. Nor does `class_weight` add rows.
        """
        intercept = getattr(self, "fit_intercept", True)
        if not isinstance(intercept, bool | np.bool_):
            raise BetahatError(f"fit_intercept must be True or False, not {quoted(intercept)}.")
        classifies, name = is_classifier(self), getattr(y, "name", None)
        X, y = validate_data(self, X, y, y_numeric=not classifies, **self._checks)
        columns = self._predictors(X)
        response = _unused(name if name and isinstance(name, str) else "y", columns)
        columns[response] = self._encode(y) if classifies else _numbers(y, response)
        roles = Roles()
        if by_class := getattr(self, "class_weight", None) is not None:
            sample_weight = self._class_weighted(y, sample_weight)
        if sample_weight is not None:
            name, weights = _unused("sample_weight", columns), _weights(sample_weight, len(y))
            roles = Roles(counts=name)
            if penalized or by_class or (weights != np.floor(weights)).any():
                if takes_weights or penalized:
                    roles = Roles(weights=name)
                else:
                    weights = weights / weights[weights > 0].mean()
            columns[name] = column_of(weights, name)
        formula = f"{Name(response).source} ~ {'.' if intercept else '0 + .'}"
        with (
            collecting_warnings() as alerts,
            prepare(
                formula,
                _table(columns, len(y)),
                roles,
                response="classes" if classifies else "number",
                whole_counts=False,
                most=limits.PENALIZED_COLUMNS if penalized else limits.COEFFICIENTS,
            ) as rows,
        ):
            if missing := rows.census.missing:
                raise _has_nan(missing)
            yield rows
        for alert in alerts:
            warn(alert)

    def _encode(self, y: Array) -> tuple[Column, Field]:
        """Learn `classes_`, and give the fit the same labels in the same order."""
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        column = plain_labels([Labels(np.searchsorted(self.classes_, y), list(self.classes_))])
        self._labels = list(column.labels)
        return column, Field("text", tuple(column.labels))

    def _class_weighted(self, y: Array, sample_weight: Any) -> Floats:
        """Multiply each row's weight by its class's."""
        weights = _weights(1.0 if sample_weight is None else sample_weight, len(y))
        codes = np.searchsorted(self.classes_, y)
        try:
            with np.errstate(divide="ignore"):  # a class with no weight keeps none
                factors = compute_class_weight(
                    self.class_weight, classes=self.classes_, y=y, sample_weight=weights
                )[codes]
        except (TypeError, ValueError) as error:
            raise BetahatError(
                f"class_weight must be 'balanced', or a dict by label. {error}"
            ) from None
        factors = np.where(weights > 0, factors, 0.0)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise BetahatError("class_weight must hold finite numbers, none negative.")
        return np.asarray(weights * factors)

    def _predictors(self, X: Array) -> dict[str, tuple[Column, Field]]:
        """Hold X, uncopied, as a column for each of the user's names or else as one matrix."""
        names = getattr(self, "feature_names_in_", ())
        if len(set(names)) < X.shape[1] or issparse(X) or X.shape[1] > limits.FORMULA_TERMS:
            return {_MATRIX: _numbers(X, _MATRIX)}
        return {name: _numbers(X[:, place], name) for place, name in enumerate(names)}

    def _apply(self, method: str, X: Any) -> Floats:
        """Validate new rows and call one of the fit's methods on them."""
        check_is_fitted(self, "result_")
        X = validate_data(self, X, reset=False, **self._checks)
        model = model_of(self.result_, method)
        if hasattr(model, "basis") and model.basis.null_vector is not None:
            # Aliased columns count as zero, even in rows that break their dependency.
            model = replace(model, basis=replace(model.basis, null_vector=None))  # type: ignore[call-arg]
        if has_coefficients(model) and model.open_direction:  # as `coef_` would predict
            model = replace(model, open_direction=None)
        if model.design.variables[0].width is None:  # it was fitted on named columns
            columns = self._predictors(X.toarray() if issparse(X) else X)
        else:
            columns = {_MATRIX: _numbers(X, _MATRIX)}
        values: Floats = getattr(as_fit(model), method)(_table(columns, X.shape[0]))
        # A lasso does not read the columns that it dropped.
        is_unread = model.has("penalty") and not np.isfinite(X.sum())
        if is_unread or np.isnan(values).any():
            raise _has_nan([_MATRIX])
        return values


@dataclass(eq=False, repr=False)
class Neighbors(Adapter):
    """The base of the nearest-neighbour estimators."""

    _fit_rows: ClassVar[Callable[..., Model]]

    n_neighbors: int = 5
    _: KW_ONLY
    standardize: bool = True

    def fit(self, X: Any, y: Any) -> Self:
        """Keep X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        require_count("n_neighbors", k := self.n_neighbors)
        with self._rows(X, y) as rows:
            if k > (n_rows := rows.census.n_rows):  # refused in scikit-learn's own words
                raise DataError(
                    f"n_neighbors={k} is more than the {counted(n_rows, 'sample')}. Lower it."
                )
            self.result_ = as_fit(type(self)._fit_rows(rows, k, self.standardize))
        return self


def finite_coef(model: LinearModel, rows: Rows) -> Floats:
    """Return a model's `coef` with zero where aliased, and none infinite, as scikit-learn needs.

    Under separation they lie far enough along its direction to fit the rows as the limit does.
    """
    if (limit := working_limit(model)) is None:
        return np.where(model.aliased, 0.0, model.coef)
    likelihood, reduce = model.likelihood, model.basis.view(rows).cached_reduce()

    def loss(parameters: Floats, towards: SeparatingDirection | None) -> float:
        return reduce(lambda block: likelihood.derivatives(block, parameters, towards, False).loss)

    aim = loss(model.working, limit) + tolerances.SEPARATED_LIMIT_LOSS * model.nobs
    for doublings in range(_MOST_DOUBLINGS):
        working = model.working + 2.0**doublings * limit.direction.ravel()
        if loss(working, None) <= aim:
            break
    return np.asarray(model.coefficients.to_coef(working[None])[0])


def equations(model: LinearModel, rows: Rows) -> Floats:
    """Return `finite_coef` with a row for each equation: its intercept, then its slopes."""
    coef = finite_coef(model, rows).reshape(len(model.centred), -1)
    return coef if model.design.intercept else np.insert(coef, 0, 0.0, axis=1)


def _numbers(values: Array, name: str) -> tuple[Column, Field]:
    if values.dtype.kind not in "fiub":
        raise DataError(f"{name!r} must hold numbers, not {values.dtype}. Convert or encode it.")
    return column_of(values.astype(np.int8) if values.dtype == bool else values, name)


def _table(columns: dict[str, tuple[Column, Field]], n_rows: int) -> Table:
    batch = Batch({name: column for name, (column, _) in columns.items()}, range(n_rows))
    return table_of(batch, {name: field for name, (_, field) in columns.items()})


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _weights(sample_weight: Any, n_rows: int) -> Floats:
    given = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights: Floats = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (n_rows,) or weights.min() < 0:
        raise DataError(f"sample_weight must be {n_rows:,} numbers, none negative, one a row.")
    return weights


def _has_nan(names: Collection[str]) -> DataError:
    return DataError(
        f"The input contains NaN in {listing(names)}. Impute it in a Pipeline, or use a formula, "
        "which drops such rows."
    )
