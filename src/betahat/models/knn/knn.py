"""K nearest neighbours, for classes and for numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import numpy as np

from betahat.base import tolerances
from betahat.base.display import frame
from betahat.base.errors import DataError, counted, require_count, require_flag
from betahat.base.levels import positive_index
from betahat.base.options import CountedOptions
from betahat.design import Block, Roles, Rows, Unseen, prepare
from betahat.design.features import Features, as_predictors, without_contrasts
from betahat.design.learn.opening import complete_rows, opened_for
from betahat.models.discriminant.class_moments import ClassMoments, diagonal_moments
from betahat.models.knn.choosing_k import Neighbors, checked, cross_validated
from betahat.models.knn.records import (
    KnnModel,
    NeighborModel,
    scaled_coordinates,
)
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import prepare_classes
from betahat.resampling.interfaces import Tuning, TuningPath
from betahat.resampling.seeds import Rng
from betahat.resampling.splitting import Splitting
from betahat.results.fit import Classifier, Fit, as_fit
from betahat.results.model import as_classifier
from betahat.sources import Source, as_source

if TYPE_CHECKING:
    import polars as pl

M = TypeVar("M", bound=NeighborModel)


class NeighborFit(Fit):
    """A nearest-neighbour model. Unlike other fits, it holds its training rows."""

    _model: NeighborModel

    def tuning(self) -> "pl.DataFrame":
        """Return each k tried, with its cross-validated error.

        The columns are `k`; `estimate`, the error rate or mean squared error of held-out rows; and
        its `std_error`.
        """
        return frame(self._model.tuning_columns())

    def neighbors(self, data: object, *, unseen: Unseen = None) -> "pl.DataFrame":
        """List each row's neighbours, nearest first. Ties give a row more than k.

        Returns
        -------
        polars.DataFrame
            `row` in `data` and `neighbor` in the training data, both from 0; their `distance`;
            and the neighbour's `response`. A row with a missing input has no neighbours.
        """
        return self._model.neighbors(data, unseen)


class KnnFit(NeighborFit, Classifier):
    """A vote of the nearest training rows; see `knn`."""

    _model: KnnModel


as_fit.register(NeighborModel, NeighborFit)
as_fit.register(KnnModel, KnnFit)


@model_function
def knn(
    formula: str,
    data: object,
    *,
    k: Neighbors = 5,
    standardize: bool = True,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
    **options: Unpack[CountedOptions],
) -> KnnFit:
    """Classify by a vote of the k nearest training rows, found exactly.

    Every row as near as the k-th votes, so the order of the rows never matters. A tied vote goes
    to the class with the nearest voter, then to the class with more training rows.

    Parameters
    ----------
    formula : str
        Such as ``"Direction ~ Lag1 + Lag2"``. A factor counts as an indicator for each level.
    data : frame, dict, path or source
        The rows, which the fit keeps. Those with a missing value are dropped, with a warning.
    k : int, list of int or "auto"
        The number of neighbours. From a list, cross-validation chooses the one with the least
        error rate; the Brier score breaks ties. "auto" is a list of 14 values from 1 to 201.
    standardize : bool
        Divide each numeric column by its standard deviation in the training rows.
    folds, groups, time, rng
        The folds that choose k, as in `cross_validate`.

    Returns
    -------
    KnnFit
        It has the `k` that was given or chosen, and `tuning`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.knn("Species ~ Petal.Width", "example:iris").predict({"Petal.Width": [0.3]}).tolist()
    ['setosa']
    """
    splitting = Splitting(folds, 1, groups, time, rng)
    with _prepared(prepare_classes, formula, data, Roles.of(options), splitting) as rows:
        return KnnFit(fit_knn(rows, k, standardize, **splitting.options()))


@model_function
def knn_regression(
    formula: str,
    data: object,
    *,
    k: Neighbors = 5,
    standardize: bool = True,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
    **options: Unpack[CountedOptions],
) -> NeighborFit:
    """Predict the mean response of the k nearest training rows, and of any tied with the k-th.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + year"``. A factor counts as an indicator for each level.
    data : frame, dict, path or source
        The rows, which the fit keeps. Those with a missing value are dropped, with a warning.
    k, standardize, folds, groups, time, rng
        As in `knn`.

    Returns
    -------
    NeighborFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.knn_regression("y ~ x", {"x": [1, 2, 9], "y": [1, 2, 6]}, k=2).predict({"x": [3]})
    array([1.5])
    """
    splitting = Splitting(folds, 1, groups, time, rng)
    with _prepared(prepare, formula, data, Roles.of(options), splitting) as rows:
        return NeighborFit(fit_knn_regression(rows, k, standardize, **splitting.options()))


def fit_knn(rows: Rows, k: Neighbors = 5, standardize: bool = True, **folds: Any) -> KnnModel:
    """Fit a nearest-neighbour classifier to rows already prepared."""
    event = positive_index(rows.design.classes)

    def fit(some: Rows, k: int) -> KnnModel:
        return as_classifier(_fit(some, "knn", k, standardize), KnnModel, event)

    return _tuned(_as_features(rows, "knn"), fit, k, Splitting(**folds))


def fit_knn_regression(
    rows: Rows, k: Neighbors = 5, standardize: bool = True, **folds: Any
) -> NeighborModel:
    """Fit a nearest-neighbour regression to rows already prepared."""

    def fit(some: Rows, k: int) -> NeighborModel:
        return _fit(some, "knn_regression", k, standardize)

    return _tuned(_as_features(rows, "knn_regression"), fit, k, Splitting(**folds))


def _as_features(rows: Rows, name: str) -> Rows:
    return without_contrasts(as_predictors(rows, name))


def _tuned(rows: Rows, fit: Callable[[Rows, int], M], k: Neighbors, splitting: Splitting) -> M:
    """Fit at one k, or at the best of several. The options keep them all, so refits choose anew."""
    if isinstance(wanted := checked(k), int):
        model, curve = fit(rows, wanted), None
    else:
        best, curve = cross_validated(rows.cached(always=True), fit, wanted, splitting)
        model = fit(rows, best)
    if not (curve or splitting.columns):
        return model
    return replace(
        model, curve=curve, options={**model.options, "k": wanted, **splitting.options()}
    )


def _largest(ks: Sequence[int]) -> int:
    """Return the k to search for, whose neighbours include those of every other."""
    for k in ks:
        require_count("k", k)
    return max(ks)


def _tuning(predict: Callable[[Any, Block, Sequence[int]], Any]) -> Tuning:
    path = TuningPath(_largest, predict)
    return Tuning("k", True, path, is_chosen=lambda k: not isinstance(k, Integral | None))


register(
    Entry(knn, fit_knn, "classes", holds_rows=True, tuning=_tuning(KnnModel.decide_each)),
    Entry(
        knn_regression,
        fit_knn_regression,
        "numbers",
        holds_rows=True,
        tuning=_tuning(NeighborModel.score_each),
    ),
)


@contextmanager
def _prepared(
    prepare_rows: Callable[[str, object, Roles], AbstractContextManager[Rows]],
    formula: str,
    data: object,
    roles: Roles,
    splitting: Splitting,
) -> Iterator[Rows]:
    """Prepare the rows, along with any columns that split them into folds."""
    source = _require_local(data)
    if not splitting.columns:
        with prepare_rows(formula, source, roles) as rows:
            yield rows
        return
    reserved, labels = [*roles.named().values(), *splitting.columns], splitting.label_columns
    classes, imputed = prepare_rows is prepare_classes, [formula] if roles.impute else []
    with opened_for([formula], source, reserved, labels=labels, classes=classes) as table:
        table, notes, before = complete_rows(table, [formula], reserved, imputed, roles.counts)
        with prepare_rows(formula, table, roles) as rows:
            census = rows.census.with_dropped(before) if notes else rows.census
            yield replace(rows, census=census, notes=(*rows.notes, *notes))


def _require_local(data: object) -> Source:
    source = as_source(data)
    if source.remote:
        raise DataError(
            "KNN holds every training row on one machine, so it cannot be fitted on a Dask or "
            "Spark frame. Collect the rows, or a sample of them, first."
        )
    return source


def _fit(rows: Rows, name: str, k: int, standardize: bool) -> NeighborModel:
    """Gather and scale the training rows."""
    require_flag("standardize", standardize)
    # Scales come from these rows alone, so a fold's do not depend on those held out.
    design, features = rows.design, Features.of(rows.design)

    def keep(block: Block) -> list[tuple[Any, ...]]:
        own = features.numbers(block), features.codes(block), block.y, block.batch.row_numbers()
        moments = diagonal_moments(1, own[0], np.zeros(len(block), np.intp), block.counts)
        return [(*own, block.counts, moments)]

    numbers, codes, outcomes, row_numbers, counts, moments = zip(*rows.reduce(keep), strict=True)
    merged = reduce(ClassMoments.merge, moments)
    merged.require_finite()
    if k > (nobs := merged.sizes[0]):
        raise DataError(f"k={k} is more than the {counted(nobs, 'training row')}. Lower k.")
    if design.roles.counts and any((part % 1).any() for part in counts):
        raise DataError("KNN needs counts that are whole numbers. Round them, or leave them out.")
    means, scales = features.centres + merged.means[0], np.sqrt(merged.pooled_variances())
    scales = np.where(
        scales > tolerances.CONSTANT_SPREAD * np.abs(means), scales if standardize else 1.0, 0.0
    )
    return NeighborModel(
        name=name,
        design=design,
        census=rows.census,
        options={**design.roles.named(), "k": int(k), "standardize": bool(standardize)},
        notes=rows.notes,
        k=int(k),
        means=means,
        scales=scales,
        numbers=scaled_coordinates(numbers, scales),
        codes=np.concatenate([part.T for part in codes]),
        outcomes=np.concatenate(outcomes),
        counts=np.concatenate(counts) if design.roles.counts else None,
        row_numbers=np.concatenate(row_numbers),
    )
