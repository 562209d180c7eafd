"""The fits and censuses of many groups, held as rows of arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Census, Encoding
from betahat.linalg.inverse import Inverse
from betahat.results.linear_model import LinearModel
from betahat.results.parts import MaximumLikelihood
from betahat.solvers.basis import Basis


class GroupCensus(NamedTuple):
    """A `Census` of each group. It has no checksums, so a deviance tells the training rows."""

    n_rows: Ints
    totals: Floats  # of the counts, as (groups, classes); a response of numbers has one class
    fingerprints: Ints
    n_dropped: Ints
    n_unweighted: Ints
    missing: Mapping[str, Ints]
    ranges: Mapping[str, Floats]  # of the columns of curves, as (low and high, groups)

    def narrowed(self, group: int, design: Encoding) -> Encoding:
        """Give a design one group's ranges, beyond which that group's curves are a guess."""
        own = {name: tuple(ends[:, group].tolist()) for name, ends in self.ranges.items()}
        return replace(design, ranges={**design.ranges, **own}) if own else design

    def of(self, group: int, design: Encoding) -> Census:
        """Return one group's."""
        totals = self.totals[group].tolist()
        return Census(
            int(self.n_rows[group]),
            sum(totals),
            int(self.n_dropped[group]),
            int(self.n_unweighted[group]),
            {cause: int(n[group]) for cause, n in self.missing.items() if n[group]},
            {},
            int(self.fingerprints[group]),
            class_totals=tuple(totals) if design.n_classes else (),
        )


@dataclass(frozen=True, eq=False)
class Stack:
    """Finite fits, of full rank but for `empty` columns. Each array has a row for each fit."""

    groups: Ints
    centres: Floats  # of the design's columns, and then of the response
    centred: Floats  # the coefficients of the centred columns
    inverse: Floats  # of the information
    sandwich: Floats | None
    dispersion: Floats
    deviance: Floats
    null_deviance: Floats
    log_likelihood: Floats
    weight_scale: Floats
    fields: Mapping[str, Array]  # those that the model's own record adds to `LinearModel`

    @property
    def empty(self) -> Bools:
        """Mark each fit's columns of zeros, such as levels that its group lacks."""
        return np.asarray(self.inverse.diagonal(axis1=1, axis2=2) == 0)

    def take(self, rows: Bools) -> "Stack":
        """Return some of the fits."""
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, fields={name: x[rows] for name, x in self.fields.items()})

    def estimates(self) -> tuple[Floats, Floats]:
        """Return the user's coefficients and their standard errors."""
        covariance = self.sandwich
        if covariance is None:
            covariance = self.inverse * self.dispersion[:, None, None]
        constant = -self.centres[:, :-1]  # the first coefficient, in terms of the centred ones
        constant[:, 0] = 1.0
        coef, variances = self.centred.copy(), covariance.diagonal(axis1=1, axis2=2).copy()
        coef[:, 0] = np.vecdot(constant, coef)
        variances[:, 0] = np.einsum("gi,gij,gj->g", constant, covariance, constant)
        coef[self.empty] = variances[self.empty] = np.nan
        return coef, np.sqrt(np.abs(variances))

    def member(
        self, row: int, pattern: LinearModel, design: Encoding, census: Census
    ) -> LinearModel:
        """Write one fit as an ordinary model, given another group's as the pattern."""
        layout, parts, centred = pattern.design.layout, pattern.parts, self.centred[row]
        design = replace(design, centre=self.centres[row, layout.places])
        vars(design)["layout"] = layout  # which would be most of the time
        is_empty = self.inverse[row].diagonal() == 0
        basis = Basis.without_empty(is_empty)
        kept = np.s_[:] if basis.is_plain else np.ix_(basis.kept, basis.kept)
        wald = replace(
            pattern.wald,
            inverse=Inverse(self.inverse[row][kept]),
            df=census.nobs - basis.rank if np.isfinite(pattern.wald.df) else np.inf,
            scale=float(self.dispersion[row]),
            sandwich=None if self.sandwich is None else self.sandwich[row][kept],
            untestable=(),
            shares=None,
        )
        assert parts.deviance is not None
        residual, null = float(self.deviance[row]), float(self.null_deviance[row])
        mle = MaximumLikelihood(float(self.log_likelihood[row]), (), float(self.weight_scale[row]))
        deviance = replace(parts.deviance, residual=residual, null=null)
        return replace(
            pattern,
            design=design,
            census=census,
            notes=(),
            caveats=(),
            coef=np.where(is_empty, np.nan, design.uncentre(centred)),
            centred=centred[None],
            basis=basis,
            parts=replace(parts, wald=wald, deviance=deviance, mle=parts.mle and mle),
            **{name: values[row].item() for name, values in self.fields.items()},
        )
