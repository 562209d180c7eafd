"""Confidence sets beyond those of `tidy`: profile likelihood intervals, and joint regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from betahat.base import limits
from betahat.base.arrays import Bools, Floats
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import BetahatError, require_count, require_share
from betahat.base.keywords import checks_keywords
from betahat.resampling.shortcuts.profiles import profile_ends
from betahat.results.fit import Fit
from betahat.results.hypotheses import find_coefficients
from betahat.results.linear_fits import linear_model_of
from betahat.results.overdispersion import caveats_for_heading
from betahat.results.wald_tests import (
    ratios_if_asked,
    require_estimated,
    require_regular,
    rotate,
    wald_shares,
)
from betahat.vcov.wald import critical_value

if TYPE_CHECKING:
    import polars as pl


@checks_keywords
def profile_intervals(
    fit: Fit,
    data: object,
    level: float = 0.95,
    *,
    terms: str | Sequence[str] | None = None,
    exponentiate: bool = False,
) -> "pl.DataFrame":
    """Return the values of each coefficient that a likelihood ratio test accepts.

    As in R's `confint`, an estimated dispersion or θ is held at its estimate. A Firth fit's
    penalised likelihood is profiled. A coefficient that separation makes infinite gets an interval
    with one finite end.

    Parameters
    ----------
    fit : Fit
        A fit by maximum likelihood, as from `glm`, `logit` or `ordinal`, with classical errors.
    data : frame, dict, path or source
        The rows it was fitted on. Each coefficient takes a few dozen passes over them.
    level : float
        The share of such intervals that hold the truth.
    terms : str or sequence of str, optional
        Some of `fit.terms`; by default all.
    exponentiate : bool
        Give odds, rate or risk ratios, as the link makes them.

    Returns
    -------
    polars.DataFrame
        `term`, `estimate`, `conf_low` and `conf_high`, after `class` for `multinomial`. It
        prints under a heading, with any note of overdispersion.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ student", "example:default")
    >>> [round(x, 3) for x in bh.profile_intervals(fit, "example:default").row(1)[1:]]
    [0.405, 0.177, 0.629]
    """
    model = linear_model_of(fit, "profile_intervals", "wald")
    if model.has("reml"):
        raise BetahatError(
            "profile_intervals does not profile the coefficients of a fit with random terms or "
            "smooths. Use the intervals of fit.tidy(), or for variances, fit.variances(data)."
        )
    model.require("profile_intervals", "mle", way_out="Use the intervals of fit.tidy().")
    if not model.wald.is_classical:
        raise BetahatError(
            f"profile_intervals cannot allow for the fit's errors ({model.wald.errors}). Use "
            "fit.tidy(), whose intervals do, or refit with classical errors."
        )
    if not (model.wald.is_finite and model.dispersion > 0):
        raise BetahatError(
            "This fit is exact or has its maximum on the boundary, where a likelihood ratio gives "
            "no interval. Use bootstrap, drop terms, or take the family's default link."
        )
    height = critical_value(level, np.inf)
    places = find_coefficients(model.terms if terms is None else terms, model.terms)
    estimates = ratios_if_asked(model, {"estimate": model.coef[places]}, exponentiate)
    with model.training_rows(data) as rows:
        low, high = profile_ends(model, rows, places.tolist(), height).T
    ends = ratios_if_asked(model, {"conf_low": low, "conf_high": high}, exponentiate)
    tidy = model.tidy_columns()
    names: dict[str, Any] = {
        key: [tidy[key][j] for j in places] for key in ("class", "term") if key in tidy
    }
    from betahat.base.headed_frame import headed

    title = f"{100 * level:g}% profile-likelihood intervals"
    heading = Summary(title, notes=caveats_for_heading(model))
    return headed(frame({**names, **estimates, **ends}), heading)


@dataclass(frozen=True, eq=False, repr=False)
class ConfidenceRegion(Displayed):
    """An ellipse of the pairs of values that a joint Wald test accepts; see `confidence_region`."""

    terms: tuple[str, str]
    level: float
    estimate: Floats
    root: Floats  # lower triangular; times its transpose, it is the estimates' covariance
    radius: float  # in standard errors
    notes: tuple[str, ...] = ()

    def contains(self, a: ArrayLike, b: ArrayLike) -> bool | Bools:
        """Say whether the region holds a pair of values, or each of arrays of them."""
        try:
            first, second = np.broadcast_arrays(np.asarray(a, float), np.asarray(b, float))
        except (TypeError, ValueError):
            raise BetahatError("Give two numbers, or two arrays of one length.") from None
        along = (first - self.estimate[0]) / self.root[0, 0]
        across = (second - self.estimate[1] - along * self.root[1, 0]) / self.root[1, 1]
        inside: Bools = np.hypot(along, across) <= self.radius
        return inside if inside.ndim else bool(inside)

    def tidy(self, points: int = 200) -> "pl.DataFrame":
        """Return points around the boundary, the last on the first, in a column for each term."""
        require_count("points", points, 4, limits.REGION_POINTS)
        angles = np.linspace(0, 2 * np.pi, points)
        circle = self.radius * np.array([np.cos(angles), np.sin(angles)])
        boundary = self.estimate[:, None] + self.root @ circle
        return frame(dict(zip(self.terms, boundary, strict=True)))

    def summary(self) -> Summary:
        errors = np.linalg.norm(self.root, axis=1)
        low, high = self.estimate - self.radius * errors, self.estimate + self.radius * errors
        correlation = self.root[0] @ self.root[1] / errors.prod()
        return Summary(
            f"{100 * self.level:g}% joint confidence region",
            grids=[Grid({"term": self.terms, "estimate": self.estimate, "from": low, "to": high})],
            closing=[("Correlation", f"{correlation:.4g}")],
            notes=self.notes,
        )


@checks_keywords
def confidence_region(fit: Fit, a: str, b: str, level: float = 0.95) -> ConfidenceRegion:
    """Return the ellipse that holds the coefficients `a` and `b` together, at `level`.

    It uses the fit's own covariance, and accepts what `fit.test` would.

    Parameters
    ----------
    fit : Fit
        A fit with standard errors.
    a, b : str
        The names of two coefficients, as `fit.tidy()` gives them.
    level : float
        The confidence level, between 0 and 1.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("mpg ~ weight + horsepower", "example:auto")
    >>> bh.confidence_region(fit, "weight", "horsepower").contains(-0.006, 0)
    False
    """
    model = linear_model_of(fit, "confidence_region", "wald", absorbed=True)
    require_share("level", level)
    places = find_coefficients([a, b], model.terms)
    if a == b:
        raise BetahatError(f"A region needs two different terms. For {a!r} alone, see fit.tidy().")
    require_estimated(model, places)
    contrasts = model.contrasts[places]
    require_regular(model, wald_shares(model, contrasts).sum(), contrasts)
    _, covariance, triangle = rotate(model, contrasts, model.wald.compact)
    wald = model.wald.for_test(contrasts)
    df, squared = wald.df_denominator(2), special.chdtri(2, 1 - level)
    if np.isfinite(df):
        squared = wald.divisor(2) * special.fdtri(2, df, level)
    root = triangle.T @ np.linalg.cholesky(covariance)
    radius = float(np.sqrt(squared))
    return ConfidenceRegion((a, b), level, model.coef[places], root, radius, model.caveats)
