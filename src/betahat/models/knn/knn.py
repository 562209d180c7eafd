"""K nearest neighbours, for classes and for numbers."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from betahat.base import tolerances
from betahat.base.errors import DataError, counted, require_count, require_flag
from betahat.base.levels import positive_index
from betahat.base.options import CountedOptions
from betahat.design import Block, Roles, Rows, Unseen, prepare
from betahat.design.features import Features, as_predictors, without_contrasts
from betahat.models.discriminant.class_moments import ClassMoments, diagonal_moments
from betahat.models.knn.records import (
    KnnModel,
    NeighborModel,
    scaled_coordinates,
)
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import prepare_classes
from betahat.resampling.interfaces import Tuning, TuningPath
from betahat.results.fit import Classifier, Fit, as_fit
from betahat.results.model import as_classifier
from betahat.sources import Source, as_source

if TYPE_CHECKING:
    import polars as pl


class NeighborFit(Fit):
    """A nearest-neighbour model. Unlike other fits, it holds its training rows."""

    _model: NeighborModel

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
    k: int = 5,
    standardize: bool = True,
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
    k : int
        The number of neighbours.
    standardize : bool
        Divide each numeric column by its standard deviation in the training rows.

    Returns
    -------
    KnnFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.knn("Species ~ Petal.Width", "example:iris").predict({"Petal.Width": [0.3]}).tolist()
    ['setosa']
    """
    with prepare_classes(formula, _require_local(data), Roles.of(options)) as rows:
        return KnnFit(fit_knn(rows, k, standardize))


@model_function
def knn_regression(
    formula: str,
    data: object,
    *,
    k: int = 5,
    standardize: bool = True,
    **options: Unpack[CountedOptions],
) -> NeighborFit:
    """Predict the mean response of the k nearest training rows, and of any tied with the k-th.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + year"``. A factor counts as an indicator for each level.
    data : frame, dict, path or source
        The rows, which the fit keeps. Those with a missing value are dropped, with a warning.
    k, standardize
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
    with prepare(formula, _require_local(data), Roles.of(options)) as rows:
        return NeighborFit(fit_knn_regression(rows, k, standardize))


def fit_knn(rows: Rows, k: int = 5, standardize: bool = True) -> KnnModel:
    """Fit a nearest-neighbour classifier to rows already prepared."""
    event = positive_index(rows.design.classes)
    return as_classifier(_fit(rows, "knn", k, standardize), KnnModel, event)


def fit_knn_regression(rows: Rows, k: int = 5, standardize: bool = True) -> NeighborModel:
    """Fit a nearest-neighbour regression to rows already prepared."""
    return _fit(rows, "knn_regression", k, standardize)


def _largest(ks: Sequence[int]) -> int:
    """Return the k to search for, whose neighbours include those of every other."""
    for k in ks:
        require_count("k", k)
    return max(ks)


register(
    Entry(
        knn,
        fit_knn,
        "classes",
        holds_rows=True,
        tuning=Tuning("k", larger_is_simpler=True, path=TuningPath(_largest, KnnModel.decide_each)),
    )
)
register(
    Entry(
        knn_regression,
        fit_knn_regression,
        "numbers",
        holds_rows=True,
        tuning=Tuning(
            "k", larger_is_simpler=True, path=TuningPath(_largest, NeighborModel.score_each)
        ),
    )
)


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
    require_count("k", k)
    require_flag("standardize", standardize)
    rows = without_contrasts(as_predictors(rows, name))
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
