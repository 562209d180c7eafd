"""A scikit-learn estimator as a model of a formula's columns, to be compared with the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np
import scipy

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, DataError, LimitError, counted
from betahat.base.levels import label_array, positive_index
from betahat.base.options import WeightedOptions
from betahat.design import Block, Roles, Rows
from betahat.design.block import SparseColumns
from betahat.design.learn.opening import opened_for
from betahat.models.model_function import model_function
from betahat.models.registry import ESTIMATOR, Entry, Response, estimator_name, register
from betahat.models.responses import prepared
from betahat.results.construction import fitted_to
from betahat.results.fit import Classifier, Fit, as_fit
from betahat.results.model import ClassModel, Model, as_classifier, has_classes
from betahat.results.parts import Part
from betahat.solvers.basis import n_values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SklearnModel(Model):
    """A fitted scikit-learn regressor."""

    offers: ClassVar[tuple[Part, ...]] = ("additive_errors",)

    estimator: Any

    @property
    def title(self) -> str:
        return estimator_name(self.estimator)

    def score(self, block: Block) -> Floats:
        values = self.estimator.predict(_matrix(block, self.design.intercept))
        return np.array(values, np.float64).reshape(1, len(block))

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        return {"term": self.terms[self.design.intercept :]}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SklearnClassModel(SklearnModel, ClassModel):
    """A fitted scikit-learn classifier."""

    offers = ()

    def score(self, block: Block) -> Floats:
        probabilities = self.estimator.predict_proba(_matrix(block, self.design.intercept))
        own = np.asarray(self.estimator.classes_).tolist()
        return np.array(probabilities, np.float64).T[[own.index(label) for label in self.classes]]


class SklearnFit(Fit):
    """A scikit-learn estimator fitted to a formula's columns."""

    _model: SklearnModel

    @property
    def estimator(self) -> Any:
        """The fitted clone. Its features are the terms of `tidy`, in order."""
        return self._model.estimator


class SklearnClassifier(SklearnFit, Classifier):
    """A scikit-learn classifier fitted to a formula's columns."""

    _model: Any


@as_fit.register
def _as_sklearn_fit(model: SklearnModel) -> Fit:
    return SklearnClassifier(model) if has_classes(model) else SklearnFit(model)


@model_function
def sklearn(
    formula: str,
    data: object,
    *,
    estimator: Any,
    **options: Unpack[WeightedOptions],
) -> Fit:
    """Fit a clone of `estimator` to the formula's columns, less the intercept."""
    roles = Roles.of(options)
    classifies = _response({"estimator": estimator}) == "classes"
    with (
        opened_for([formula], data, [*roles.named().values()], classes=classifies) as table,
        prepared(formula, table, roles, classifies=classifies, penalized=True) as rows,
    ):
        return as_fit(fit_rows(rows, estimator=estimator))


def fit_rows(rows: Rows, *, estimator: Any) -> SklearnModel:
    """Fit a clone of `estimator` to rows already prepared."""
    from sklearn.base import clone

    rows, name = rows.uncentred(), estimator_name(estimator)
    design, estimator = rows.design, clone(estimator)
    if design.offsets:
        raise BetahatError(f"{name} takes no offset. Give it a formula that has it as a predictor.")
    if design.n_classes and not hasattr(estimator, "predict_proba"):
        raise BetahatError(
            f"{name} gives no probabilities, which classifiers are judged by. Wrap it in "
            "sklearn.calibration.CalibratedClassifierCV."
        )
    if rows.table.remote:
        raise DataError(f"{name} needs every row on one machine. Collect the rows, or a sample.")
    blocks = list(rows.map(lambda block: block))
    is_sparse = _is_sparse(blocks[0])
    if not is_sparse and n_values(rows) > limits.ESTIMATOR_MATRIX_VALUES:
        raise LimitError(
            f"{name} needs {counted(rows.census.n_rows, 'row')} of {design.width:,} columns in "
            f"memory, past the limit of {limits.ESTIMATOR_MATRIX_VALUES:,} values. Use fewer rows, "
            "or lump=."
        )
    pieces = [_matrix(block, design.intercept) for block in blocks]
    x = scipy.sparse.vstack(pieces, format="csr") if is_sparse else np.vstack(pieces)
    y = np.concatenate([block.y for block in blocks])
    amounts = {}
    if design.roles.weight_columns():
        weights = [own.ones if own.total_weight is None else own.total_weight for own in blocks]
        amounts[_weight_keyword(estimator, name)] = np.concatenate(weights)
    try:
        estimator.fit(x, label_array(design.classes)[y] if design.n_classes else y, **amounts)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name} refused the formula's columns: {error}") from error
    options = {"estimator": clone(estimator)}
    model = SklearnModel(**fitted_to(rows, ESTIMATOR, options), estimator=estimator)
    if not design.n_classes:
        return model
    event = positive_index(design.classes) if len(design.classes) == 2 else 0
    return as_classifier(model, SklearnClassModel, event)


def _is_sparse(block: Block) -> bool:
    return any(isinstance(part, SparseColumns) for part in block.coded)


def _matrix(block: Block, intercept: bool) -> Any:
    """Return a block's columns after any intercept; sparse only if a term is a sparse matrix."""
    parts: list[tuple[Any, Ints]] = [(block.dense.T, block.places)]
    parts += [(part.matrix, part.places) for part in block.coded]
    if not _is_sparse(block):
        columns = np.zeros((len(block), block.width + 1))
        for values, places in parts:
            columns[:, places] += values.toarray() if scipy.sparse.issparse(values) else values
        return np.ascontiguousarray(columns[:, int(intercept) : -1])
    stored = scipy.sparse.hstack(
        [scipy.sparse.csr_array(values) for values, _ in parts], format="csr"
    )
    places = np.concatenate([places for _, places in parts])
    # scikit-learn takes only 32-bit indices.
    moved = (stored.data, places[stored.indices].astype(np.int32), stored.indptr.astype(np.int32))
    matrix = scipy.sparse.csr_array(moved, shape=(len(block), block.width + 1))
    return matrix[:, int(intercept) : -1].sorted_indices()


def _weight_keyword(estimator: Any, name: str) -> str:
    """Name the keyword by which an estimator, or a pipeline's last step, takes weights."""
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(estimator, "steps", None):
        return f"{steps[-1][0]}__{_weight_keyword(steps[-1][1], name)}"
    if not has_fit_parameter(estimator, "sample_weight"):
        raise BetahatError(f"{name} takes no sample_weight. Leave out weights= and counts=.")
    return "sample_weight"


def _response(options: Mapping[str, Any]) -> Response:
    from sklearn.base import is_classifier

    return "classes" if is_classifier(options["estimator"]) else "numbers"


register(Entry(sklearn, fit_rows, _response))
