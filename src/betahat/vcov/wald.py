"""Wald inference: a covariance of the estimates, and the tables and tests that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.display import Grid
from betahat.base.errors import DataError, require_share
from betahat.base.soundness import are_below, require, require_shapes
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.linalg.matrices import Matrix, compacted, is_sparse, quadratic_forms
from betahat.vcov.cluster_shares import ClusterShares

EXACT_FIT = "The fit is exact, so standard errors and tests reflect only rounding."
NO_RESIDUAL_DF = "There are no more rows than coefficients, so errors cannot be estimated."
# Why errors without clusters can be missing, and the way out.
ONLY_ROUNDING = (
    "zero but for rounding, as when levels have one row, a constant response, or a millionth of "
    "the others' spread. Merge such levels, add rows, or fit them apart."
)

_LARGEST = 1e300  # with room to spare in a float64


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """How a covariance depends on estimated variances, which gives each contrast its own df."""

    gradients: Floats  # (variances, working, working): the covariance's derivative in each
    covariance: Floats  # of the variances' estimates
    # (X'X)⁻¹, without weights or random effects, which defines the hypotheses of types I and II.
    unscaled: Floats | None = None


@dataclass(frozen=True, eq=False)
class Wald:
    """How uncertain a model's working parameters are."""

    inverse: Inverse  # of the information
    df: float  # of t statistics; infinite for z. With `satterthwaite`, a cautious one for all.
    scale: float = 1.0  # times `inverse`, this gives the classical covariance
    errors: str = "classical"  # how `covariance` was estimated, in words
    sandwich: Floats | None = None  # the covariance, if it was estimated in another way
    untestable: tuple[int, ...] = ()  # coefficients with too few clusters, or errors of rounding
    is_clustered: bool = False  # then `df` is the number of clusters less one
    # For each column of clusters in which some weigh heavily; None where that is not known.
    # Without clusters it is empty if some variance may be only rounding, and otherwise None.
    shares: tuple[ClusterShares, ...] | None = None
    satterthwaite: Satterthwaite | None = None
    lags: int | None = None  # of HAC errors

    @classmethod
    def scaled(cls, inverse: Inverse, df: float, variance: float) -> "Wald":
        """Scale by the errors' variance, refusing units in which that overflows or vanishes."""
        if 0 < variance < np.inf:
            variances = (x * float(variance) for x in inverse.diagonal().tolist() if x > 0)
            if not all(1 / _LARGEST <= x <= _LARGEST for x in variances):
                raise DataError(
                    "The units of the response and the predictors are too far apart for the "
                    "coefficients' variances to be represented. Rescale one or the other."
                )
        return cls(inverse, df, variance)

    @cached_property
    def compact(self) -> Inverse:
        """The covariance, for work that need not write out a large factor's."""
        return self.inverse.times(self.scale) if self.sandwich is None else Inverse(self.sandwich)

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix."""
        return self.compact.matrix()

    @cached_property
    def inverse_information(self) -> Floats:
        """What `covariance` would be with classical errors and a dispersion of one."""
        return self.inverse.matrix()

    @property
    def is_finite(self) -> bool:
        """Whether the errors could be estimated."""
        return bool(np.isfinite(self.compact.core).all())

    @property
    def is_classical(self) -> bool:
        """Whether the errors take the model's own variance as true."""
        return self.errors == "classical"

    def require_sound(self, rank: int, size: int, width: int) -> None:
        """Check one read from a file, given the numbers of `working`, of `coef` and of columns."""
        self.inverse.require_sound(rank)
        require_shapes(self, sandwich=(rank, rank))
        untestable = np.array(self.untestable, np.intp)
        require(are_below(untestable, size), "untestable names no coefficient")
        for shares in self.shares or ():
            shares.require_sound(width)
        if own := self.satterthwaite:
            n = len(own.gradients)
            require_shapes(own, gradients=(n, rank, rank), covariance=(n, n), unscaled=(rank, rank))

    def df_of(self, contrasts: Matrix) -> Floats | float:
        """Return the degrees of freedom of each contrast's t statistic, or the one for all."""
        if (own := self.satterthwaite) is None:
            return self.df
        variances = quadratic_forms(contrasts, self.covariance)
        slopes = np.empty((len(variances), len(own.gradients)))
        for column, gradient in zip(slopes.T, own.gradients, strict=True):
            column[:] = quadratic_forms(contrasts, gradient)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = slopes / variances[:, None]  # whose squares cannot overflow
            return np.asarray(2 / (shares @ own.covariance * shares).sum(axis=1))

    def for_test(self, contrasts: Floats) -> "Wald":
        """Return the same, with the `df` that suits one F test of all the contrasts.

        As in lmerTest, F's mean is matched to that of the squares of uncorrelated t statistics.
        """
        if self.satterthwaite is None or not len(contrasts) or not self.is_finite:
            return self
        # The eigenvectors of the contrasts' covariance, without squaring their condition number.
        axes, triangle = self.orthogonalize(contrasts)
        values, vectors = np.linalg.eigh(axes.T @ self.covariance @ axes)
        roots = np.sqrt(np.maximum(values, np.finfo(float).tiny))
        turn = np.linalg.svd((vectors * roots).T @ triangle)[0]
        dfs = np.asarray(self.df_of((axes @ (vectors / roots) @ turn).T))
        if len(dfs) == 1 or dfs.min() <= 2:  # the square of such a t has no mean
            return replace(self, df=float(dfs[0]) if len(dfs) == 1 else 2.0)
        return replace(self, df=float(2 + 1 / np.mean(1 / (dfs - 2))))

    def orthogonalize(self, contrasts: Floats) -> tuple[Floats, Floats]:
        """Factor contrasts, which offsets make nearly parallel, as `(axes @ triangle).T`."""
        scales = np.sqrt(self.inverse.diagonal())
        scales = np.where(scales > 0, scales, 1.0)
        axes, triangle = np.linalg.qr((contrasts * scales).T)
        return axes / scales[:, None], triangle

    def well_conditioned(self, contrasts: Floats) -> tuple[Matrix, Floats | None]:
        """Do as `orthogonalize`, with the axes as rows; or keep the contrasts, with no triangle.

        Sparse ones are kept if much of each is in columns that no other has, as for a factor's
        levels. They are then far from parallel, and rotating them would take most of a test's time.
        """
        if is_sparse(rows := compacted(contrasts)):
            variances = self.inverse.diagonal()
            is_own = np.bincount(rows.indices, minlength=len(variances)) == 1
            own, whole = (rows * rows) @ (variances * is_own), (rows * rows) @ variances
            if (own * tolerances.AMPLIFICATION_WHEN_SMALL > whole).all():
                return rows, None
        axes, triangle = self.orthogonalize(contrasts)
        return axes.T, triangle

    def df_denominator(self, df: float) -> float:
        """Return F's second degrees of freedom in a test of `df` restrictions; inf if not F."""
        return max(self.df - max(df - 1, 0), 0) if self.is_clustered else self.df

    def df_column(
        self, dfs: Sequence[float | None], each: Sequence["Wald"] = ()
    ) -> dict[str, list[float | None]]:
        """Return a column of `df_denominator` for a table of tests, if it differs between them.

        `each` has every row's `for_test`.
        """
        if not (self.is_clustered or self.satterthwaite):
            return {}
        rows = zip(each or [self] * len(dfs), dfs, strict=True)
        return {"df_denominator": [own.df_denominator(df) if df else None for own, df in rows]}

    def divisor(self, df: float) -> float:
        """Return what turns Wald's statistic into F.

        The covariance of G clusters is itself an estimate from G values, so with them this is
        Hotelling's test.
        """
        left = self.df_denominator(df)
        return np.nan if left <= 0 else df * (self.df / left if self.is_clustered else 1.0)

    def test(self, chi_squared: float, df: float) -> tuple[float, float]:
        """Return the statistic and p-value of `df` restrictions: F, or chi-squared beside z."""
        if not df:
            return np.nan, np.nan
        if np.isinf(self.df):
            return float(chi_squared), float(special.chdtrc(df, chi_squared))
        statistic = float(chi_squared / self.divisor(df))
        return statistic, float(special.fdtrc(df, self.df_denominator(df), statistic))


def critical_value(level: float, df: float) -> float:
    """Return the multiple of a standard error that gives an interval at `level`."""
    return float(critical_values(level, df))


def _is_normal(df: Floats | float) -> bool:
    return bool(np.isinf(df).all() if isinstance(df, np.ndarray) else df == np.inf)


def critical_values(level: float, df: Floats | float) -> Floats:
    """Do as `critical_value`, for any number of degrees of freedom."""
    require_share("level", level)
    tail = (1 - level) / 2
    if isinstance(df, np.ndarray):  # each quantile is slow, and many fits share a few
        distinct, places = np.unique(df, return_inverse=True)
        return -np.asarray(special.stdtrit(distinct, tail)).take(places)
    return np.asarray(_upper_quantile(tail, df))


@lru_cache(maxsize=64)
def _upper_quantile(tail: float, df: float) -> float:
    return -float(special.ndtri(tail) if _is_normal(df) else special.stdtrit(df, tail))


def two_sided_p(statistic: Floats, df: Floats | float) -> Floats:
    """Return p-values of t statistics, from the lower tail, where tiny ones keep their digits."""
    below = -np.abs(statistic)
    return np.asarray(2 * (special.ndtr(below) if _is_normal(df) else special.stdtr(df, below)))


def own_df(df: Floats | float) -> dict[str, Floats]:
    """Return a column of degrees of freedom, if each row has its own."""
    return {"df": df} if isinstance(df, np.ndarray) else {}


def wald_columns(
    estimate: Floats, std_error: Floats, df: Floats | float, level: float
) -> dict[str, Floats]:
    """Return estimates with their t or z tests and their intervals, as columns of `tidy`.

    Degrees of freedom that differ by row get a column of their own.
    """
    margin = critical_values(level, df) * std_error
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / std_error
    return {
        "estimate": estimate,
        "std_error": std_error,
        **own_df(df),
        "statistic": statistic,
        "p_value": two_sided_p(statistic, df),
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
    }


def estimates_grid(columns: Mapping[str, Any], df: Floats | float = np.inf) -> Grid:
    """Head columns of `tidy`, with intervals at 95%, as a summary shows them."""
    headings = {
        "statistic": "z" if _is_normal(df) else "t",
        "conf_low": "2.5%",
        "conf_high": "97.5%",
    }
    # A column of groups may be called t or z.
    headings = {name: heading for name, heading in headings.items() if heading not in columns}
    return Grid({headings.get(name, name): values for name, values in columns.items()})


def exponentiated(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Exponentiate the estimates and intervals among columns of `tidy`."""
    with np.errstate(over="ignore"):
        names = columns.keys() & {"estimate", "conf_low", "conf_high"}
        ratios = {name: np.exp(columns[name]) for name in names}
    return {**columns, **ratios}


def wald_statistic(departures: Floats, covariance: Floats) -> float:
    """Return d' V⁻¹ d; NaN if V is singular, as with fewer clusters than departures."""
    if not len(departures) or not np.isfinite(covariance).all():
        return np.nan
    factored = orthogonalize(covariance)
    return float(departures @ factored.solve(departures)) if factored.independent.all() else np.nan
