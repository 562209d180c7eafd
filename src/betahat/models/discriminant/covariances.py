"""What LDA and QDA share: estimating, shrinking and factoring the classes' covariances."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import DataError, counted, listing, require_share, warn
from betahat.design import Block, Encoding, Rows
from betahat.design.features import as_predictors, without_contrasts
from betahat.design.imputation_notes import indicator_advice
from betahat.linalg.cholesky import OrderedCholesky, orthogonalize
from betahat.models.discriminant.class_moments import ClassMoments
from betahat.models.discriminant.generative import (
    GenerativeFields,
    GenerativeModel,
    Priors,
    generative_fields,
)
from betahat.solvers.basis import Basis, find_basis

_SHRINK = "give shrinkage=0.1, which pulls the covariance towards a diagonal one"


class Factored(NamedTuple):
    """The pooled covariance or each class's, with the matrices that whiten the rows."""

    basis: Basis
    covariances: Floats  # of the design's columns after the constant
    means: Floats  # (classes, the basis's columns after the constant)
    roots: Floats  # R with R' R the inverse covariance of the basis's columns
    log_determinants: Floats
    notes: tuple[str, ...]

    def to_design(self, slopes: Floats, origins: Floats) -> Floats:
        """Write slopes @ (the basis's columns − origins) as coefficients of the centred design."""
        constants = -(slopes * origins).sum(axis=-1, keepdims=True)
        return self.basis.to_design(np.concatenate([constants, slopes], axis=-1))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianModel(GenerativeModel):
    """Classes as multivariate normal distributions."""

    means: Floats  # (classes, terms)
    basis: Basis

    @property
    def terms(self) -> list[str]:
        """The names of the columns of `means`."""
        return self.design.names[1:]

    @property
    def shrinkage(self) -> float:
        """The weight of the pooled variances' diagonal in the covariance."""
        return float(self.options["shrinkage"])

    def require_sound(self) -> None:
        super().require_sound()
        self.basis.require_sound(self.design.width)

    def determined(self, block: Block, values: Floats) -> Floats:
        """Make (k, rows) values NaN for the rows that break a dependency among the columns."""
        return self.basis.blank_undetermined(block, values)

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"shrinkage": self.shrinkage}

    def facts(self) -> list[tuple[str, str]]:
        facts = super().facts()
        if self.shrinkage:
            facts.append(("Shrinkage", f"{self.shrinkage:g}"))
        return facts


def with_gaussian_columns(rows: Rows, model: str, shrinkage: float) -> Rows:
    """Choose the columns. Under shrinkage each level has one, so that no baseline matters."""
    require_share("shrinkage", shrinkage, ends=True)
    rows = as_predictors(rows, model)
    return without_contrasts(rows) if shrinkage else rows


def require_rows_for_levels(design: Encoding, shrinkage: float, df: float, whose: str) -> None:
    """Refuse, before any pass, a factor whose levels alone leave a covariance singular."""
    for item in design.layout.terms:
        if not shrinkage and len(item.n_levels) == 1 and item.n_levels[0] > max(df + 1, 2):
            raise DataError(
                f"{whose} too few rows for the {item.n_levels[0]:,} levels of {item.name!r}. If "
                f"it is an ID column, leave it out; else merge levels, or {_SHRINK}."
            )


def fit_normals(
    name: str,
    rows: Rows,
    moments_of: Callable[[int, Block], ClassMoments],
    priors: Priors,
    shrinkage: float,
    given: Floats | None = None,
) -> tuple[GenerativeFields, Floats, Factored]:
    """Return the shared fields, the class means and the factored covariances.

    A covariance that is `given` has been shrunk already, and stands for the estimated one.
    """
    design, summarize = rows.design, partial(moments_of, rows.design.n_classes)
    moments = in_basis = rows.reduce(summarize)
    moments.require_finite()
    fields = generative_fields(name, rows, moments.sizes, priors, shrinkage=float(shrinkage))
    basis = Basis.plain(design.width)
    if (
        not shrinkage
        and given is None
        and design.width > 1
        and _is_ill_conditioned(design, moments)
    ):
        basis = find_basis(rows).basis
        in_basis = basis.view(rows).reduce(summarize)
    found = _factor(design, moments, shrinkage, basis, in_basis, given)
    means = np.where(moments.sizes[:, None] > 0, moments.means + design.column_centres, np.nan)
    return fields, means[:, 1:], found


def _is_ill_conditioned(design: Encoding, moments: ClassMoments) -> bool:
    """Whether the columns are so nearly collinear that their moments have lost digits."""
    scatter = moments.scatter if moments.kind == "pooled" else moments.scatter.sum(axis=0)
    found = orthogonalize(scatter[1:, 1:] / moments.sizes.sum())
    single = any(variable.single for variable in design.variables)
    noise = _magnitudes(design, moments) * (
        tolerances.CLASS_RESIDUAL_SINGLE if single else tolerances.CLASS_RESIDUAL
    )
    return bool(
        _degenerate(found, noise[1:]).any()
        or found.amplification.max() > tolerances.CLASS_MOMENTS_AMPLIFICATION
    )


def _factor(
    design: Encoding,
    moments: ClassMoments,
    shrinkage: float,
    basis: Basis,
    in_basis: ClassMoments,
    given: Floats | None,
) -> Factored:
    """Estimate, shrink and factor the covariances, refusing a singular one by name."""
    noise = tolerances.CONSTANT_SPREAD * _magnitudes(design, moments)
    covariances = _covariances(moments)
    means, used = in_basis.means, covariances
    notes = []
    if given is not None:
        used = covariances = np.pad(given, (1, 0))[None]
        noise = 0 * noise
    elif shrinkage:
        target, between = moments.pooled_variances(), moments.between_variances()
        flat = target <= noise**2
        separating = flat & (between > noise**2)
        target[separating] = tolerances.CLASS_VARIANCE_FLOOR * between[separating]
        if separating.any():
            notes += warn(
                "Constant within each class, and so given a tiny variance that lets it decide: "
                f"{listing(design.names[j] for j in np.flatnonzero(separating))}.",
                kind="constant_within_class",
            )
        covariances = (1 - shrinkage) * covariances + shrinkage * np.diag(target)
        kept = np.union1d([0], np.flatnonzero(~flat | separating))
        basis = replace(basis, kept=kept)
        means, used, noise = means[:, kept], covariances[:, kept[:, None], kept], 0 * noise[kept]
    elif in_basis is not moments:
        used, in_design, noise = _covariances(in_basis), noise, noise[basis.kept]
        noise[basis.replaced] = np.abs(basis.combinations) @ in_design
    if not shrinkage:
        _require_rows(design, moments, basis.rank - 1)

    size = basis.rank - 1
    roots, log_determinants = np.empty((len(used), size, size)), np.zeros(len(used))
    for code, covariance in enumerate(used if size else ()):
        found = orthogonalize(covariance[1:, 1:])
        if (singular := _degenerate(found, noise[1:])).any():
            raise _singular_error(
                design, moments, code, covariances[code], basis.kept[1:][singular]
            )
        roots[code] = (found.combinations / np.sqrt(found.squares)).T
        log_determinants[code] = np.log(found.squares).sum()
    notes += warn(*basis.aliasing_notes(design, moments.sizes.sum()), kind="aliased")
    shown = covariances[:, 1:, 1:].copy()
    return Factored(basis, shown, means[:, 1:], roots, log_determinants, tuple(notes))


def _covariances(moments: ClassMoments) -> Floats:
    """Return (1 or classes, columns, columns). A class with no rows takes the pooled one."""
    divisor = moments.df if moments.df > 0 else np.inf
    if moments.kind == "pooled":
        return moments.scatter[None] / divisor
    divisors = np.where(moments.sizes > 1, moments.sizes - 1, np.inf)
    covariances = moments.scatter / divisors[:, None, None]
    covariances[moments.sizes == 0] = moments.scatter.sum(axis=0) / divisor
    return covariances


def _magnitudes(design: Encoding, moments: ClassMoments) -> Floats:
    """Return the size of each column's values, to which their rounding is proportional."""
    means = np.abs(moments.means[moments.sizes > 0]).max(axis=0)
    return np.asarray(np.abs(design.column_centres) + means)


def _degenerate(found: OrderedCholesky, noise: Floats) -> Bools:
    """Mark the columns that vary by no more than rounding, given the earlier ones."""
    return ~found.independent | (np.sqrt(found.squares) <= noise @ np.abs(found.combinations))


def _require_rows(design: Encoding, moments: ClassMoments, size: int) -> None:
    columns = counted(size, "column")
    if moments.kind == "pooled":
        if moments.df < size:
            raise DataError(
                f"{counted(moments.sizes.sum(), 'row')} in {len(moments.sizes):,} classes are too "
                f"few for the covariance of {columns}. Use ridge, lasso or fewer terms, or "
                f"{_SHRINK}."
            )
        return
    for label, rows in zip(design.classes, moments.sizes, strict=True):
        if 0 < rows <= size:
            raise DataError(
                f"Class {label!r} is too small: it has {counted(rows, 'row')}, and a covariance of "
                f"{columns} needs {size + 1:,}. Use lda or fewer terms, or {_SHRINK}."
            )


def _singular_error(
    design: Encoding, moments: ClassMoments, code: int, covariance: Floats, columns: Ints
) -> DataError:
    flat = covariance.diagonal() <= (tolerances.CONSTANT_SPREAD * _magnitudes(design, moments)) ** 2
    how = "" if flat[columns].all() else ", given the columns before it"
    where = "each class"
    if moments.kind == "full":
        where = f"class {design.classes[code]!r}"
    names = [design.names[column] for column in columns]
    return DataError(
        f"{listing(names)} {'is' if len(columns) == 1 else 'are'} constant within {where}{how}, "
        f"so the covariance is singular. Leave it out, or {_SHRINK} (or a larger share, up to 1)."
        + indicator_advice(design, names)
    )
