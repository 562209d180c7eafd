"""Wald tests of linear hypotheses, computed in a fit's working columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, described_test, frame, number, p_text
from betahat.base.errors import BetahatError, counted, listing, require_flag
from betahat.design.rows import limit_blas_threads
from betahat.formula.inverses import is_logarithm
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.results.hypotheses import independent, read_hypotheses
from betahat.results.linear_model import LinearModel
from betahat.results.wild_tests import WildTests
from betahat.solvers.basis import aliasing_cause
from betahat.vcov.wald import ONLY_ROUNDING, exponentiated, wald_columns
from betahat.vcov.wild_bootstrap import WildBootstrap

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class WaldTest(Displayed):
    """A joint test of linear hypotheses; see `CoefficientFit.test`.

    Attributes
    ----------
    statistic, p_value : float
        F on `df` and `df_residual` degrees of freedom; chi-squared on `df` if that is infinite.
        With G clusters it is Hotelling's F, on `df` and G − `df`. Under a bootstrap, the
        p-value comes from its draws.
    df : int
        The number of hypotheses that the others do not imply.
    estimate, std_error : numpy.ndarray
        Of each hypothesis's left side less its right.
    """

    hypotheses: tuple[str, ...]
    estimate: Floats
    std_error: Floats
    statistic: float
    df: int
    df_residual: float
    p_value: float
    errors: str
    _model: LinearModel
    _each_df: Floats | float  # of the hypotheses' own tests
    _wild: WildTests | None = None

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return a row for each `hypothesis`, with its own test and an interval at `level`.

        With `exponentiate`, estimates and intervals are odds, rate or risk ratios, as the link
        makes them. Standard errors stay on the link's scale.
        """
        columns = wald_columns(self.estimate, self.std_error, self._each_df, level)
        if self._wild:
            columns |= self._wild.columns(level)
        return frame(
            {"hypothesis": self.hypotheses, **ratios_if_asked(self._model, columns, exponentiate)}
        )

    def summary(self) -> Summary:
        columns = {"left - right": self.estimate, "std_error": self.std_error}
        name = "F" if np.isfinite(self.df_residual) else "Chi-squared"
        notes = list(self._model.caveats)
        if implied := len(self.hypotheses) - self.df:
            notes.append(f"Left out {counted(implied, 'equation')} that the others imply.")
        facts = [("Std. errors", self.errors)]
        test = described_test(self.statistic, self.df, self.df_residual, self.p_value)
        if self._wild:
            own = self._wild.columns(0.95)
            columns |= {"2.5%": own["conf_low"], "97.5%": own["conf_high"]}
            facts.append(("Bootstrap", self._wild.description))
            notes += self._wild.notes
            test = f"{number(self.statistic)}, bootstrap p {p_text(self.p_value)}"
        grid = Grid({"hypothesis": self.hypotheses, **columns})
        return Summary("Wald test", facts, [grid], [(name, test)], notes)


def wald_test(
    fit: LinearModel, texts: Sequence[str], draws: WildBootstrap | None = None
) -> WaldTest:
    """Test hypotheses given as text; see `CoefficientFit.test`."""
    from scipy.sparse import csr_array

    groups = {
        item.name: [j for j in fit.places(item.columns) if not fit.aliased[j]] or item.columns
        for item in fit.design.layout.terms
        if item.columns
    }
    read = read_hypotheses(texts, fit.terms, groups)
    kept = independent(read)
    used = np.flatnonzero(read.contrasts.any(axis=0))
    for smooth in fit.design.smooths:
        if np.isin(used, smooth.columns).any():
            raise BetahatError(
                f"The coefficients of {smooth.name} are shrunk together, so test does not apply to "
                "them. smooths() tests the whole curve, and marginal_effects its slopes."
            )
    require_estimated(fit, used)
    contrasts, chi_squared = fit.coefficients.contrasts_of(used), None
    if len(kept) == len(used) and not read.targets.any():  # so all that are used are zero
        chi_squared = fit.covariance.classical_chi_squared(used)
    multiples = read.contrasts[:, used]
    # A whole factor's are nearly all zero.
    is_sparse = multiples.size > tuning.SPARSE_PRODUCT_VALUES
    contrasts = (csr_array(multiples) if is_sparse else multiples) @ contrasts
    if chi_squared is None:
        chi_squared = wald_shares(fit, contrasts[kept], read.targets[kept]).sum()
    require_regular(fit, chi_squared, contrasts[kept])
    wald = fit.wald.for_test(contrasts[kept])
    statistic, p_value = wald.test(chi_squared, len(kept))
    estimate = multiples @ fit.coef[used] - read.targets
    std_error, wild = np.sqrt(fit.covariance.variances(contrasts)), None
    if draws:
        p_value = draws.p_value(contrasts[kept], estimate[kept])
        wild = WildTests.of(fit, draws, contrasts, estimate, std_error)
    return WaldTest(
        tuple(read.texts),
        estimate,
        std_error,
        statistic,
        len(kept),
        wald.df_denominator(len(kept)),
        p_value,
        wald.errors,
        fit,
        fit.wald.df_of(contrasts),
        wild,
    )


def ratios_if_asked(
    model: LinearModel, columns: dict[str, Any], exponentiate: bool
) -> dict[str, Any]:
    """Exponentiate a table's estimates if asked to, refusing where that gives no ratio."""
    require_flag("exponentiate", exponentiate)
    if exponentiate and model.ratio is None:
        if is_logarithm(response := model.design.response.expr):
            centres = "quantiles" if model.tau else "geometric means"
            raise BetahatError(
                f"exponentiate undoes a log or logit link, not the response {response.text}. For "
                f"ratios of {centres}, undo the log of each estimate and interval yourself."
            )
        raise BetahatError(
            f"exp(coefficient) is no ratio under the {model.link.name} link of this "
            f"{model.name}. Leave exponentiate out, or use a log or logit link."
        )
    return exponentiated(columns) if exponentiate else columns


def require_estimated(fit: LinearModel, places: Ints) -> None:
    """Refuse coefficients that are aliased or not finite."""
    terms = fit.terms
    if aliased := [terms[j] for j in places[fit.aliased[places]]]:
        raise BetahatError(
            f"There is no estimate for {listing(aliased)}: {aliasing_cause(fit.design)}. Leave "
            "that out, or refit without the columns it repeats."
        )
    if endless := [terms[j] for j in places[~np.isfinite(fit.coef[places])]]:
        raise BetahatError(
            f"Separation leaves no finite estimate for {listing(endless)}, so Wald's method does "
            "not apply. Use anova or profile_intervals with classical errors, or firth=True."
        )


def require_regular(fit: LinearModel, chi_squared: float, contrasts: Floats) -> None:
    """Refuse a Wald statistic that could not be computed, naming any coefficients at fault."""
    wald, df = fit.wald, len(contrasts)
    if not np.isnan(chi_squared) and wald.df_denominator(df) > 0:
        return
    if wald.df_denominator(df) > 0 and fit.covariance.is_untestable_jointly(contrasts):
        names = listing(_at_fault(fit, contrasts))
        raise BetahatError(
            f"There are too few rows or clusters behind {names}: what is tested rests on only one "
            "or two clusters, or is the same in all. Leave that out, or add clusters."
            if fit.covariance.has_clusters
            else f"No test of {names}: the robust variance of what is tested is {ONLY_ROUNDING}"
        )
    raise BetahatError(
        f"The fit's errors ({wald.errors}) cannot judge {counted(df, 'restriction')} at once. "
        "There are too few rows or clusters, or the fit is exact. Test fewer, or add data."
    )


def _at_fault(fit: LinearModel, contrasts: Floats) -> list[str]:
    """Name the coefficients in `contrasts` that have no test; or, if each has one, all of them."""
    estimated = np.flatnonzero(~fit.aliased)
    scales = np.sqrt(fit.wald.inverse.diagonal())
    own = fit.contrasts[estimated] * scales
    own /= np.linalg.norm(own, axis=1, keepdims=True)
    parts = np.abs(np.linalg.lstsq(own.T, (contrasts * scales).T, rcond=None)[0])
    used = estimated[(parts > 1e-6 * parts.max(axis=0)).any(axis=1)]
    lost, terms = np.intersect1d(used, fit.wald.untestable).astype(np.intp), fit.terms
    return [terms[place] for place in (lost if len(lost) else used)]


class Rotated(NamedTuple):
    """Linear functions of the coefficients, as `triangle.T` times well-conditioned ones."""

    values: Floats
    covariance: Floats
    triangle: Floats


def rotate(fit: LinearModel, contrasts: Floats, covariance: Inverse) -> Rotated:
    """Orthogonalise contrasts of the working coefficients, which offsets make nearly parallel."""
    axes, triangle = fit.wald.orthogonalize(contrasts)
    return Rotated(fit.working @ axes, axes.T @ (covariance @ axes), triangle)


def wald_shares(
    fit: LinearModel,
    contrasts: Floats,
    targets: Floats | None = None,
    covariance: Inverse | None = None,
    n_given: int = 0,
) -> Floats:
    """Return what each contrast adds to the Wald statistic of those before it; NaN if singular.

    It is NaN too if the fit's errors cannot test those after the first `n_given`.
    """
    with limit_blas_threads(fit.design, len(contrasts)):
        untestable = covariance is None and (
            fit.wald.df_denominator(len(contrasts) - n_given) <= 0
            or fit.covariance.is_untestable_jointly(contrasts)
        )
        covariance = fit.wald.compact if covariance is None else covariance
        if untestable or not len(contrasts) or not np.isfinite(covariance.core).all():
            return np.full(len(contrasts), np.nan)
        axes, triangle = fit.wald.well_conditioned(contrasts)
        departures = axes @ fit.working
        if targets is not None:
            if triangle is not None:
                targets = linalg.solve_triangular(triangle, targets, trans="T")
            departures = departures - targets
        factored = orthogonalize(covariance.between(axes))
    squares = np.where(factored.independent, factored.squares, np.nan)
    return np.asarray((departures @ factored.combinations) ** 2 / squares)
