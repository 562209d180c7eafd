"""The variances of a model's coefficients and of their contrasts, and which have no test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.linalg.inverse import Inverse
from betahat.linalg.matrices import Matrix, compacted, quadratic_forms
from betahat.vcov.coefficients import Coefficients
from betahat.vcov.wald import Wald, wald_statistic


@dataclass(frozen=True, eq=False)
class Covariance:
    """A `Wald` part, applied to the coefficients that it describes.

    Contrasts are rows of multiples of the working coefficients.
    """

    wald: Wald
    coefficients: Coefficients
    dispersion: float  # roughly, of the rows' scores about their information
    n_rows: int

    @cached_property
    def matrix(self) -> Floats:
        """The covariance matrix of `coef`; NaN for those that are not finite or have no test."""
        to_coef = self.coefficients.to_coef
        matrix = to_coef(to_coef(self.wald.covariance).T)
        if np.count_nonzero(lost := self._lack_errors):
            matrix[lost] = matrix[:, lost] = np.nan
        return matrix

    @property
    def std_error(self) -> Floats:
        """The standard errors of `coef`."""
        return np.sqrt(np.abs(self._diagonal))

    @property
    def df(self) -> Floats | float:
        """The degrees of freedom of the t statistics of `coef`: one for all, or one each."""
        wald = self.wald
        return wald.df_of(self.coefficients.contrasts) if wald.satterthwaite else wald.df

    @cached_property
    def _diagonal(self) -> Floats:
        """That of `matrix`, which may be mostly empty columns and too large to keep."""
        to_coef, lost = self.coefficients.to_coef, self._lack_errors
        if not (covariance := self.wald.compact).levels:
            diagonal, known = np.full(len(lost), np.nan), np.flatnonzero(~lost)
            rows = to_coef(to_coef(self.wald.covariance).T[known])
            diagonal[known] = rows[np.arange(len(known)), known]
            return diagonal
        shares = self.coefficients.in_slices(
            lambda units: np.einsum("ij,ij->j", to_coef(units), to_coef((covariance @ units.T).T))
        )
        return np.where(lost, np.nan, sum(shares))

    @property
    def _lack_errors(self) -> Bools:
        lost = ~np.isfinite(self.coefficients.coef)
        if self.wald.untestable:
            lost[list(self.wald.untestable)] = True
        return lost

    def variances(self, contrasts: Matrix) -> Floats:
        """Return the variance of each contrast; NaN where there is no test."""
        contrasts = compacted(contrasts)
        variances = np.abs(self.wald.compact.quadratic(contrasts))
        return np.where(self.is_untestable(contrasts), np.nan, variances)

    def row_variances(self, block: Block) -> Floats:
        """Return the variance of one equation's linear predictor in each row."""
        working = self.coefficients.basis.apply(block)
        variances = np.maximum(working.quadratic(self.wald.covariance), 0.0)
        if self.wald.shares or self._may_cancel:
            for start in range(0, len(block), tuning.CONTRASTS_JUDGED):
                some = np.arange(start, min(start + tuning.CONTRASTS_JUDGED, len(block)))
                variances[some[self.is_untestable(working.toarray(some))]] = np.nan
        return variances

    # Joint tests, without writing out the covariance of a large factor.

    @property
    def has_levels_apart(self) -> bool:
        """Whether this is one plain equation whose covariance holds a large factor compactly."""
        own = self.coefficients
        return self.wald.inverse.levels is not None and own.terms == own.design.names

    def rise_without(self, places: Ints) -> float | None:
        """Return what holding most of `coef` at zero adds to the deviance, by Wald's parabola.

        This regresses on the few coefficients that are left. It is None if those are not few.
        """
        own = self.coefficients
        left = np.setdiff1d(np.flatnonzero(~own.aliased), places)
        if not self.has_levels_apart or len(left) > len(places):
            return None
        units = np.equal.outer(left, np.arange(own.design.width)).astype(np.float64)
        free = own.basis.to_working(own.design.to_centred(units))
        whitened = self.wald.inverse.whiten(np.vstack([free, own.working]).T)
        return float(linalg.qr(whitened, mode="economic")[1][-1, -1] ** 2)

    def classical_chi_squared(self, places: Ints) -> float | None:
        """Turn `rise_without` into Wald's statistic; None under other errors, or an exact fit."""
        wald = self.wald
        rise = self.rise_without(places) if wald.sandwich is None and wald.scale > 0 else None
        return None if rise is None else rise / wald.scale

    def joint_test(self, places: Ints) -> tuple[float, float]:
        """Return the statistic and p-value of `Wald.test`, that some of `coef` are all zero."""
        return self.for_test(places).test(self._chi_squared(places), len(places))

    def for_test(self, places: Ints) -> Wald:
        """Return `Wald.for_test` of some of `coef`."""
        wald = self.wald
        return wald.for_test(self.coefficients.contrasts_of(places)) if wald.satterthwaite else wald

    def _chi_squared(self, places: Ints) -> float:
        """Return Wald's statistic that some of `coef` are zero; NaN if there is no test."""
        wald, coef = self.wald, self.coefficients.coef
        # Where the clusters' shares are known, one with no test of its own may be in a joint one.
        lost = self._lack_errors if wald.shares is None else ~np.isfinite(coef)
        if lost[places].any() or not wald.scale > 0 or wald.df_denominator(len(places)) <= 0:
            return np.nan
        if (quick := self.classical_chi_squared(places)) is not None:
            return quick
        if wald.shares is None and not wald.compact.levels:
            return wald_statistic(coef[places], self.matrix[np.ix_(places, places)])
        contrasts = self.coefficients.contrasts_of(places)
        if wald.shares is not None and self.is_untestable_jointly(contrasts):
            return np.nan
        return wald_statistic(coef[places], wald.compact.between(compacted(contrasts)))

    # Errors that rest on too few clusters, or are only rounding.

    @property
    def has_clusters(self) -> bool:
        """Whether a missing test is down to clusters, which includes a survey's."""
        return bool(self.coefficients.design.roles.clusters)

    @property
    def has_zero_variances(self) -> bool:
        """Whether errors without clusters may be only rounding for some contrast."""
        return self.wald.shares is not None and not self.has_clusters

    @property
    def _may_cancel(self) -> bool:
        return bool(self.wald.untestable) or self.has_zero_variances

    def is_untestable(self, contrasts: Matrix) -> Bools:
        """Mark the contrasts whose errors rest on too few clusters, or are only rounding."""
        wald, lost = self.wald, np.zeros(contrasts.shape[0], bool)
        if wald.shares or self._may_cancel:
            contrasts = compacted(contrasts)
        if wald.shares is None and wald.untestable:
            return np.asarray(quadratic_forms(contrasts, self._untestable_excess) > 0)
        for shares in wald.shares or ():
            lost |= shares.too_few(self._equations(contrasts))
        if self._may_cancel:
            lost |= self.is_cancelled(contrasts)
        return lost

    def is_untestable_jointly(self, contrasts: Floats) -> bool:
        """Whether too few clusters, or a variance of zero, rule out one test of all the contrasts.

        Only their span is judged, since the rows themselves change with the coding of factors.
        """
        wald = self.wald
        if wald.shares is None or len(contrasts) < 2:
            return bool(self.is_untestable(contrasts).any())
        axes, triangle = wald.well_conditioned(contrasts)
        by_equation = self._equations(axes if triangle is None else contrasts)
        if any(own.too_few_jointly(by_equation, wald.df + 1) for own in wald.shares):
            return True
        if not wald.is_finite:
            return False
        excess = Inverse(self._above_rounding).between(axes)
        return bool(linalg.lapack.dpotrf(excess.T, overwrite_a=True)[1])  # not positive definite

    def is_cancelled(self, contrasts: Matrix) -> Bools:
        """Mark the contrasts whose scores add up to zero within every cluster, or are all zero."""
        return np.asarray(quadratic_forms(compacted(contrasts), self._above_rounding) < 0)

    @cached_property
    def _above_rounding(self) -> Floats:
        """A quadratic form: each contrast's variance, less the most that rounding could give it."""
        wald, dispersion = self.wald, self.dispersion or 1.0
        covariance, bread = wald.covariance, wald.inverse_information
        if self.has_clusters:
            return covariance - tolerances.CLUSTERED_VARIANCE_ROUNDING * dispersion * bread
        # Clusters' scores cancel before they are squared. Rows' are squared first, so a contrast c
        # has the rounding of the sums (c @ bread)² @ diag(meat) and c² @ diag(covariance).
        meat = np.abs(quadratic_forms(wald.inverse.undone(), covariance))
        of_rows = min(tolerances.MEAT_ROUNDING_A_ROW * self.n_rows, tolerances.MEAT_ROUNDING_MOST)
        half = bread * (-(tolerances.SANDWICH_ROUNDING + of_rows) * meat[:, None])
        half.flat[:: len(half) + 1] -= tolerances.SCORE_ROUNDING * dispersion
        excess = wald.inverse @ half
        excess += covariance
        excess.flat[:: len(excess) + 1] -= tolerances.SANDWICH_ROUNDING * abs(covariance.diagonal())
        return excess

    def _equations(self, contrasts: Matrix) -> list[Matrix]:
        """Split contrasts by equation, leaving out any cutpoints."""
        rank, n_equations = self.coefficients.basis.rank, len(self.coefficients.centred)
        return [contrasts[:, k * rank : (k + 1) * rank] for k in range(n_equations)]

    @cached_property
    def _untestable_excess(self) -> Floats:
        """A quadratic form: positive where untestable coefficients give over half the variance.

        It is used where the clusters' own shares are not known.
        """
        estimated = np.flatnonzero(~self.coefficients.aliased)
        own, inverse = np.isin(estimated, self.wald.untestable), self.wald.inverse_information
        contrasts = self.coefficients.contrasts[estimated]
        projection = np.linalg.solve(contrasts, np.eye(len(inverse))[:, own]) @ contrasts[own]
        return np.asarray(projection @ inverse @ projection.T - inverse / 2)
