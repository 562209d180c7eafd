"""Quadratic discriminant analysis: normal classes, each with its own covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Floats
from betahat.base.errors import LimitError
from betahat.base.options import CountedOptions
from betahat.design import Block, Roles, Rows
from betahat.design.layout import CodedTerm
from betahat.models.discriminant.class_moments import full_moments
from betahat.models.discriminant.covariances import (
    GaussianModel,
    fit_normals,
    require_rows_for_levels,
    with_gaussian_columns,
)
from betahat.models.discriminant.generative import GenerativeFit, Priors
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import prepare_classes
from betahat.resampling.interfaces import Tuning
from betahat.results.fit import as_fit, shown


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QdaModel(GaussianModel):
    """A quadratic discriminant analysis; see `qda`."""

    covariances: Floats  # (classes, terms, terms), after any shrinkage
    log_determinants: Floats
    # (classes, coordinates, centred design columns): each makes its own class standard normal.
    sphering: Floats

    @property
    def title(self) -> str:
        return "Quadratic discriminant analysis"

    def log_densities(self, block: Block) -> Floats:
        scores = np.repeat(self.log_determinants[:, None], len(block), axis=1)
        n_classes, size, width = self.sphering.shape
        step = max(1, tuning.QDA_COORDINATES // n_classes)
        for start in range(0, size, step):
            sphering = self.sphering[:, start : start + step]
            sphered = block.dot(sphering.reshape(-1, width)).reshape(n_classes, -1, len(block))
            scores += np.einsum("kij,kij->kj", sphered, sphered)
        scores *= -0.5
        return self.determined(block, scores)

    def normals(self, places: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each class's means and covariance for some of `terms`."""
        return self.means[:, places], self.covariances[:, places][:, :, places]

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        variances = np.abs(self.covariances.diagonal(0, 1, 2))
        return self.by_class(self.terms, self.means, np.sqrt(variances))


class QdaFit(GenerativeFit):
    """A quadratic discriminant analysis; see `qda`."""

    covariances = shown("covariances", "Each class's covariance, after any shrinkage.")


as_fit.register(QdaModel, QdaFit)


@model_function
def qda(
    formula: str,
    data: object,
    *,
    priors: Priors = None,
    shrinkage: float = 0.0,
    **options: Unpack[CountedOptions],
) -> QdaFit:
    """Fit a quadratic discriminant analysis, as R's `MASS::qda` does.

    Parameters
    ----------
    formula : str
        Such as ``"Direction ~ Lag1 + Lag2"``. The response has two or more classes.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    priors : mapping, optional
        Each class's probability, by label; by default its share of the rows.
    shrinkage : float
        A share s from 0 to 1. A class's covariance Σ becomes (1 − s) Σ + s diag(pooled Σ).
        Factors then have a column for every level, so that no baseline matters.

    Returns
    -------
    QdaFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.qda("Species ~ .", "example:iris").covariances.shape
    (3, 4, 4)
    """
    with prepare_classes(formula, data, Roles.of(options), can_separate=True) as rows:
        return QdaFit(fit_qda(rows, priors, shrinkage))


def fit_qda(rows: Rows, priors: Priors = None, shrinkage: float = 0.0) -> QdaModel:
    """Fit a quadratic discriminant analysis to rows already prepared."""
    rows = with_gaussian_columns(rows, "qda", shrinkage)
    design = rows.design
    totals, size = rows.census.class_totals, design.width - 1
    if len(totals) * size**2 > limits.QDA_COVARIANCE_CELLS:
        widest = max(design.layout.terms, key=lambda item: len(item.columns))
        raise LimitError(
            f"{len(totals):,} covariances of {size:,} columns ({len(widest.columns):,} from "
            f"{widest.name!r}) are past the limit of {limits.QDA_COVARIANCE_CELLS:,} numbers. "
            "Leave out ID columns, or use lda or naive_bayes."
        )
    smallest = design.classes[int(np.argmin(totals))]
    require_rows_for_levels(design, shrinkage, min(totals) - 1, f"Class {smallest!r} has")
    stay_coded = all(isinstance(t, CodedTerm) and not t.numbers for t in design.layout.coded)
    rows = rows if stay_coded else rows.reserve(size)
    fields, means, found = fit_normals("qda", rows, full_moments, priors, shrinkage)
    return QdaModel(
        **fields,
        notes=rows.notes + found.notes,
        means=means,
        basis=found.basis,
        covariances=found.covariances,
        log_determinants=found.log_determinants,
        sphering=found.to_design(found.roots, found.means[:, None]),
    )


register(Entry(qda, fit_qda, "classes", tuning=Tuning("shrinkage", larger_is_simpler=True)))
