"""Linear discriminant analysis: normal classes that share one covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.display import Grid, frame
from betahat.base.errors import DataError
from betahat.base.levels import Label, find_label
from betahat.base.options import CountedOptions
from betahat.design import Block, Roles, Rows, Scorer, Unseen
from betahat.models.discriminant.class_moments import pooled_moments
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

if TYPE_CHECKING:
    import polars as pl

_MOST_SHOWN = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LdaModel(GaussianModel):
    """A linear discriminant analysis; see `lda`."""

    offers = ("normal_classes", "discriminants")

    covariance: Floats  # (terms, terms), after any shrinkage
    shares: Floats  # of the variance between classes, for each of Fisher's discriminants
    centroids: Floats  # (classes, discriminants): the class means, projected
    # Coefficients of the centred design, constant included:
    equations: Floats  # each class's score, before its prior
    projections: Floats  # each of Fisher's discriminants

    @property
    def title(self) -> str:
        return "Linear discriminant analysis"

    @property
    def scaling(self) -> Floats:
        """Fisher's discriminants as (terms, discriminants), of variance one within classes."""
        return np.where(self.basis.aliased, np.nan, self.projections)[:, 1:].T

    def log_densities(self, block: Block) -> Floats:
        if np.abs(self.centroids).max(initial=0) <= tolerances.LDA_FAR_MEAN:
            scores = block.dot(self.equations, keep_ties=len(self.equations) == 2)
            return self.determined(block, scores)
        projected = block.dot(self.projections)
        squares = [np.square(projected - mean[:, None]).sum(axis=0) for mean in self.centroids]
        return self.determined(block, -0.5 * np.array(squares))

    def project(self, block: Block, n_discriminants: int | None = None) -> Floats:
        """Return (discriminants, rows): each row's score on the first few, by default all."""
        return self.determined(block, block.dot(self.projections[:n_discriminants]))

    def require_discriminants(self) -> None:
        """Refuse a fit whose classes all have the same means."""
        if not len(self.shares):
            raise DataError("The class means coincide, so there is no discriminant. Add terms.")

    def normals(self, places: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each class's means and covariance for some of `terms`."""
        shared = self.covariance[np.ix_(places, places)]
        return self.means[:, places], np.tile(shared, (len(self.means), 1, 1))

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        return self.by_class(self.terms, self.means, np.sqrt(np.abs(self.covariance.diagonal())))

    def grids(self) -> list[Grid]:
        columns = {f"LD{j + 1}": column for j, column in enumerate(self.scaling.T[:_MOST_SHOWN])}
        fisher = Grid({"term": self.terms, **columns}, "Fisher's discriminants")
        priors, *means = super().grids()
        pooled = [
            Grid(
                {"pooled_std_dev" if k == "std_dev" else k: v for k, v in grid.columns.items()},
                f"{grid.caption}, and the standard deviation that they all share",
            )
            for grid in means
        ]
        return [priors, *pooled, fisher] if columns else [priors, *pooled]

    def closing(self) -> list[tuple[str, str]]:
        shares = [f"LD{j + 1} {share:.2%}" for j, share in enumerate(self.shares[:_MOST_SHOWN])]
        return [("Between-class variance", ", ".join(shares))] if len(shares) > 1 else []


class LdaFit(GenerativeFit):
    """A linear discriminant analysis; see `lda`."""

    _model: LdaModel

    covariance = shown("covariance", "The covariance within classes, after any shrinkage.")
    scaling = shown("scaling", "Fisher's discriminants as (terms, discriminants).")
    shares = shown("shares", "Each discriminant's share of the variance between classes.")
    centroids = shown("centroids", "The class means on the discriminants.")

    def boundary(self, baseline: Label | None = None) -> "pl.DataFrame":
        """Return each class's log odds against `baseline`, as `class`, `term` and `estimate`.

        The boundary between the two classes is where that linear function is zero. The default
        baseline is the first class, or of two the one that is not positive.
        """
        model = self._model
        classes, names = self.classes, model.design.names
        first = 1 - model.event if len(classes) == 2 else 0
        if baseline is not None:
            first = find_label(baseline, classes, "baseline")
        others = np.delete(np.arange(len(classes)), first)
        coef = model.design.uncentre(model.equations[others] - model.equations[first])
        with np.errstate(divide="ignore", invalid="ignore"):
            coef[:, 0] += np.log(model.priors[others] / model.priors[first])
        coef[:, model.basis.aliased] = np.nan
        labels = [classes[code] for code in others for _ in names]
        return frame({"class": labels, "term": names * len(others), "estimate": coef.ravel()})

    def project(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's place on Fisher's discriminants, as (rows, discriminants)."""
        model = self._model
        model.require_discriminants()
        return Scorer(model.design, model.project, len(self.shares), unseen).run(data).T


as_fit.register(LdaModel, LdaFit)


@model_function
def lda(
    formula: str,
    data: object,
    *,
    priors: Priors = None,
    shrinkage: float = 0.0,
    **options: Unpack[CountedOptions],
) -> LdaFit:
    """Fit a linear discriminant analysis, as R's `MASS::lda` does.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``. The response has two or more classes.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    priors : mapping, optional
        Each class's probability, by label; by default its share of the rows.
    shrinkage : float
        A share s from 0 to 1. The pooled covariance Σ becomes (1 − s) Σ + s diag(Σ).
        Factors then have a column for every level, so that no baseline matters.

    Returns
    -------
    LdaFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.lda("Species ~ .", "example:iris").shares.round(4).tolist()
    [0.9912, 0.0088]
    """
    with prepare_classes(formula, data, Roles.of(options), can_separate=True) as rows:
        return LdaFit(fit_lda(rows, priors, shrinkage))


def fit_lda(
    rows: Rows, priors: Priors = None, shrinkage: float = 0.0, shrunk: Floats | None = None
) -> LdaModel:
    """Fit to rows already prepared, with any covariance that was `shrunk` in another way."""
    rows = with_gaussian_columns(rows, "lda", shrinkage)
    design = rows.design
    require_rows_for_levels(design, shrinkage, rows.census.nobs - design.n_classes, "There are")
    fields, means, found = fit_normals("lda", rows, pooled_moments, priors, shrinkage, shrunk)
    shares, root = fields["priors"], found.roots[0]
    middle = shares @ found.means
    # The class means, whitened and centred on their mean under the priors.
    sphered = (found.means - middle) @ root.T
    equations = found.to_design(sphered @ root, middle)
    equations[:, 0] -= (sphered**2).sum(axis=1) / 2

    _, spreads, axes = np.linalg.svd(sphered * np.sqrt(shares)[:, None], full_matrices=False)
    spreads = spreads[spreads > tolerances.LDA_LEAST_SPREAD * spreads.max(initial=0)][
        : len(shares) - 1
    ]
    axes = axes[: len(spreads)]
    axes *= np.where(axes @ sphered[fields["event"]] < 0, -1.0, 1.0)[:, None]
    return LdaModel(
        **fields,
        notes=rows.notes + found.notes,
        means=means,
        basis=found.basis,
        covariance=found.covariances[0],
        shares=spreads**2 / (spreads**2).sum(),
        centroids=sphered @ axes.T,
        equations=equations,
        projections=found.to_design(axes @ root, middle),
    )


register(Entry(lda, fit_lda, "classes", tuning=Tuning("shrinkage", larger_is_simpler=True)))
