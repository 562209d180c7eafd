"""Naive Bayes: within a class, numbers are independent normals and factors independent draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import FormulaError, listing, warn
from betahat.base.options import CountedOptions
from betahat.design import Block, Roles, Rows
from betahat.design.features import Features, as_predictors
from betahat.models.discriminant.class_moments import ClassMoments, diagonal_moments
from betahat.models.discriminant.generative import (
    GenerativeFit,
    GenerativeModel,
    Priors,
    generative_fields,
)
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import prepare_classes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NaiveBayesModel(GenerativeModel):
    """A naive Bayes classifier; see `naive_bayes`."""

    centred_means: Floats  # (classes, numeric columns), of the columns as blocks hold them
    variances: Floats  # the same shape; zero for a constant column, which is ignored
    frequencies: tuple[Floats, ...]  # for each factor, smoothed shares by (class, level)

    @property
    def title(self) -> str:
        return "Naive Bayes"

    @cached_property
    def _features(self) -> Features:
        return Features.of(self.design)

    @property
    def terms(self) -> list[str]:
        """The numeric columns, then every level of each factor."""
        features = self._features
        return features.names + [name for f in features.factors for name in f.column_names()]

    @property
    def means(self) -> Floats:
        """The means, as (classes, numeric columns)."""
        return self.centred_means + self._features.centres

    def log_densities(self, block: Block) -> Floats:
        numbers, means = self._features.numbers(block), self.centred_means
        variances = np.where(self.variances > 0, self.variances, np.inf)
        # Expand the squares into two matrix products, except in columns where that would cancel.
        distant = (means**2 > tolerances.NAIVE_BAYES_CANCELLATION * variances).any(axis=0)
        precisions = ~distant / variances
        constants = np.log(variances[:, self.variances[0] > 0]).sum(axis=1)
        constants += (precisions * means**2).sum(axis=1)
        scores: Floats = (precisions * means) @ numbers
        scores -= (precisions / 2) @ np.square(numbers)
        scores -= constants[:, None] / 2
        for j in np.flatnonzero(distant):
            scores -= (numbers[j] - means[:, j, None]) ** 2 / (2 * variances[:, j, None])
        for codes, logs in zip(self._features.codes(block), self._log_frequencies, strict=True):
            scores += logs.take(codes, axis=1)
        scores[np.isnan(scores)] = -np.inf  # overflow
        return scores

    @cached_property
    def _log_frequencies(self) -> list[Floats]:
        return [np.log(shares) for shares in self.frequencies]

    def normals(self, places: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each class's means and covariance for some of the numeric `terms`."""
        return self.means[:, places], self.variances[:, places, None] * np.eye(len(places))

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        blanks = [np.full(shares.shape, np.nan) for shares in self.frequencies]
        means = np.hstack([self.means, *self.frequencies])
        return self.by_class(self.terms, means, np.hstack([np.sqrt(self.variances), *blanks]))


@model_function
def naive_bayes(
    formula: str,
    data: object,
    *,
    priors: Priors = None,
    **options: Unpack[CountedOptions],
) -> GenerativeFit:
    """Fit a naive Bayes classifier, as R's `e1071::naiveBayes` does with ``laplace = 1``.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``. Numbers are taken as normal within each class,
        and factors by their frequencies, with one added to each count.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    priors : mapping, optional
        Each class's probability, by label; by default its share of the rows.

    Returns
    -------
    GenerativeFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.naive_bayes("default ~ balance + student", "example:default").means.round().tolist()
    [[804.0], [1748.0]]
    """
    with prepare_classes(formula, data, Roles.of(options)) as rows:
        return GenerativeFit(fit_naive_bayes(rows, priors))


def fit_naive_bayes(rows: Rows, priors: Priors = None) -> NaiveBayesModel:
    """Fit a naive Bayes classifier to rows already prepared."""
    rows = as_predictors(rows, "naive_bayes")
    for item in rows.design.layout.terms:
        if len(item.n_levels) > 1 and any(item.n_levels + item.n_summed):
            raise FormulaError(
                f"naive_bayes takes predictors as independent, so it has no place for "
                f"{item.name!r}. Join them with +, or combine factors into one column."
            )
    design, features = rows.design, Features.of(rows.design)
    moments, tables = rows.reduce(partial(_summarize, features))
    moments.require_finite()
    sizes = moments.sizes[:, None]
    fields = generative_fields("naive_bayes", rows, moments.sizes, priors)
    pooled, between = moments.pooled_variances(), moments.between_variances()
    means = np.where(sizes > 0, moments.means, 0.0)
    noise = (
        tolerances.CONSTANT_SPREAD * (np.abs(features.centres) + np.abs(means).max(axis=0))
    ) ** 2
    constant = (pooled <= noise) & (between <= noise)
    own = np.where(sizes > 1, moments.scatter / np.where(sizes > 1, sizes - 1, 1), pooled)
    flat = own <= (tolerances.CONSTANT_SPREAD * (np.abs(features.centres) + np.abs(means))) ** 2
    # The floor stays below every real variance, so that a class with none is the narrowest.
    least = np.where(flat, np.inf, own).min(axis=0)
    floor = tolerances.CLASS_VARIANCE_FLOOR * np.where(np.isfinite(least), least, between)

    names, classes = np.array(features.names, object), np.array(design.response.levels, object)
    single_row = (moments.sizes > 0) & (moments.sizes <= 1) & (~constant).any()
    notes = []
    if constant.any():
        notes += warn(f"Ignored as constant: {listing(names[constant])}.", kind="constant_column")
    if len(narrow := names[flat.any(axis=0) & ~constant]):
        notes += warn(
            f"Constant within a class, and so given a tiny variance there: {listing(narrow)}.",
            kind="constant_within_class",
        )
    if single_row.any():
        notes += warn(
            f"Classes of one row, which take the pooled variances: {listing(classes[single_row])}.",
            kind="single_row_class",
        )
    return NaiveBayesModel(
        **fields,
        notes=(*rows.notes, *notes),
        centred_means=means,
        variances=np.where(flat, floor, own) * ~constant,
        frequencies=tuple((table + 1) / (sizes + table.shape[1]) for table in tables),
    )


register(Entry(naive_bayes, fit_naive_bayes, "classes"))


def _summarize(features: Features, block: Block) -> tuple[ClassMoments, tuple[Floats, ...]]:
    """Return the numbers' moments, and each factor's rows by (class, level)."""
    n_classes = features.design.n_classes
    tables = []
    for factor, codes in zip(features.factors, features.codes(block), strict=True):
        size = len(factor.levels or ())
        cells = np.bincount(block.y * size + codes, block.counts, n_classes * size)
        tables.append(cells.reshape(n_classes, size).astype(np.float64))
    moments = diagonal_moments(n_classes, features.numbers(block), block.y, block.counts)
    return moments, tuple(tables)
