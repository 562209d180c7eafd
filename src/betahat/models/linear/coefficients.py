"""What fits with a table of coefficients share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Bools, Floats, Ints
from betahat.design import Block, Scorer, Unseen
from betahat.display import Grid
from betahat.errors import BetahatError, DataError, require_share
from betahat.levels import label_text
from betahat.models.basis import Basis
from betahat.models.linear.hypotheses import no_such_coefficient
from betahat.models.linear.wald_tests import WaldTest, wald_test
from betahat.models.model import Fit

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_POWER = 300  # of ten, with room to spare in a float64

# What maketables calls the columns of `tidy` and `glance`.
_TABLE_COLUMNS = {
    "b": "estimate",
    "se": "std_error",
    "t": "statistic",
    "p": "p_value",
    "ci95l": "conf_low",
    "ci95u": "conf_high",
}
_TABLE_STATISTICS = {
    "N": "nobs",
    "r2": "r_squared",
    "adj_r2": "adj_r_squared",
    "ll": "log_likelihood",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CoefficientFit(Fit):
    """A fit of one linear equation, or of several over the same columns.

    Predictions and their variances are computed in centred and working columns, where large
    offsets and near-collinearity cost no digits.
    """

    coef: Floats  # by equation, then term; NaN if aliased, and not finite if separated
    centred: Floats  # (equations, terms): finite coefficients of the centred columns
    basis: Basis
    covariance: Floats  # of the working columns' coefficients, by equation, then column
    test_df: float  # of t statistics; infinite for z
    errors: str = "classical"  # how `covariance` was estimated, in words

    @cached_property
    def vcov(self) -> Floats:
        """The covariance matrix of `coef`; NaN for coefficients that are not finite."""
        vcov = self.to_design(self.to_design(self.covariance).T)
        lost = ~np.isfinite(self.coef)
        vcov[lost] = vcov[:, lost] = np.nan
        return vcov

    @property
    def std_error(self) -> Floats:
        """The standard errors of `coef`."""
        return np.sqrt(np.abs(self.vcov.diagonal()))

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self.basis.rank * len(self.centred)

    @property
    def df_residual(self) -> float:
        """The number of rows less the number of coefficients estimated."""
        return self.nobs - self.rank

    def test(self, *hypotheses: str) -> WaldTest:
        """Test linear hypotheses about the coefficients, jointly, with the fit's own errors.

        Parameters
        ----------
        *hypotheses : str
            Equations in the names of `terms`, such as ``"2*TV = radio + 1"`` or ``"a = b = c"``.
            With no right side it is zero. A factor's name alone sets all its columns to zero.

        Returns
        -------
        WaldTest
            With `statistic`, `df` and `p_value`: F, or after `logit` and `multinomial` chi-squared.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("Sales ~ Price + ShelveLoc", "example:carseats")
        >>> fit.test("ShelveLoc[Good] = 2*ShelveLoc[Medium]", "Price = -0.05").df
        2
        """
        return wald_test(self, hypotheses)

    @property
    def __maketables_coef_table__(self) -> "pd.DataFrame":
        import pandas as pd

        columns = self.tidy_columns()
        renamed = {theirs: columns[ours] for theirs, ours in _TABLE_COLUMNS.items()}
        return pd.DataFrame(renamed, index=pd.Index(self.terms, name="Coefficient"))

    @property
    def __maketables_depvar__(self) -> str:
        return self.design.response.expr.text

    def __maketables_stat__(self, key: str) -> Any:
        found: dict[str, Any] = self.statistics() | {"se_type": self.errors}
        if found.get("null_deviance"):
            # McFadden's, which for grouped trials is the share of deviance explained.
            found["pseudo_r2"] = 1 - found["deviance"] / found["null_deviance"]
        return found.get(_TABLE_STATISTICS.get(key, key))

    @property
    def aliased(self) -> Bools:
        """Which of `coef` belong to columns that earlier ones explain."""
        return np.tile(self.basis.aliased, len(self.centred))

    @property
    def working(self) -> Floats:
        """The working columns' coefficients, which `covariance` describes."""
        return self.basis.to_working(self.centred).ravel()

    @cached_property
    def contrasts(self) -> Floats:
        """Each of `coef` as a row of multiples of `working`."""
        return self.to_design(np.eye(self.rank)).T

    def places(self, columns: Sequence[int]) -> Ints:
        """Return where some of the design's columns are in `coef`, over all equations."""
        starts = np.arange(len(self.centred)) * self.design.width
        return np.add.outer(starts, np.array(columns, np.intp)).ravel()

    def find(self, names: str | Sequence[str]) -> Ints:
        """Return where the named coefficients are in `coef`, or refuse."""
        known = {name: place for place, name in enumerate(self.terms)}
        wanted = (
            list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        )
        for name in wanted:
            if not isinstance(name, str) or name not in known:
                raise no_such_coefficient(name, known)
        return np.array([known[name] for name in wanted], np.intp)

    @property
    def design_covariance(self) -> Floats:
        """A multiple of what `covariance` would be with classical errors."""
        return self.covariance

    def to_design(self, working: Floats) -> Floats:
        """Turn rows of working coefficients, over all equations, into rows like `coef`."""
        stacked = working.reshape(len(working) * len(self.centred), self.basis.rank)
        return self.basis.to_design(stacked, self.design).reshape(len(working), len(self.coef))

    def linear(self, block: Block) -> Floats:
        """Return each equation's value as (equations, rows); NaN where it is not determined."""
        values = block.dot(self.centred)
        if block.offset is not None:
            values += block.offset
        return self.basis.blank_undetermined(block, values)

    def score(self, block: Block) -> Floats:
        return self.linear(block)

    def bounds(self, block: Block, multiple: float, noise: Floats | float = 0.0) -> Floats:
        """Return one equation's value, less and plus `multiple` standard errors, as (3, rows).

        `noise` is added to the value's variance.
        """
        value = self.linear(block)[0]
        variance = np.maximum(self.basis.apply(block).quadratic(self.covariance), 0.0)
        margin = multiple * np.sqrt(variance + noise)
        return np.array([value, value - margin, value + margin])

    def intervals(self, data: object, kind: str | None, level: float, unseen: Unseen) -> Floats:
        if len(self.centred) > 1:
            return super().intervals(data, kind, level, unseen)
        if kind == "prediction":
            raise BetahatError(
                f"A prediction interval needs normal errors, which {self.model} does not assume. "
                "Use kind='confidence' for the uncertainty of the prediction itself."
            )
        bounds = partial(self.bounds, multiple=critical_value(level, self.test_df))
        return Scorer(self.design, bounds, 3, unseen).run(data)

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        return {"term": self.terms, **wald_columns(self.coef, self.std_error, self.test_df, level)}

    def facts(self) -> list[tuple[str, str]]:
        design = self.design
        contrasted = {
            index
            for term in design.terms
            for index, full in zip(term.variables, term.full, strict=True)
            if not full
        }
        baselines = [
            f"{variable.expr.text} = {label_text(variable.levels[0])}"
            for index, variable in enumerate(design.variables)
            if variable.levels and index in contrasted
        ]
        facts = super().facts()
        if baselines:
            facts.append(("Baselines", ", ".join(baselines)))
        if self.errors != "classical":
            facts.append(("Std. errors", self.errors))
        return facts

    def grids(self) -> list[Grid]:
        return [estimates_grid(self.tidy_columns(), self.test_df)]


def require_coefficients(fit: object, action: str) -> CoefficientFit:
    """Return the fit, refusing anything that has no coefficients with standard errors."""
    if not isinstance(fit, CoefficientFit):
        given = fit.model if isinstance(fit, Fit) else f"a {type(fit).__name__}"
        raise BetahatError(
            f"{action} needs a fit with coefficients, as from ols or logit, but was given {given}."
        )
    return fit


def separated_terms(fit: CoefficientFit) -> list[str]:
    """Name the coefficients that separation leaves without a finite estimate."""
    terms = fit.terms
    return [terms[place] for place in np.flatnonzero(~np.isfinite(fit.coef) & ~fit.aliased)]


def scaled_covariance(unscaled: Floats, variance: float) -> Floats:
    """Multiply by the errors' variance, refusing units in which that overflows or vanishes."""
    if 0 < variance < np.inf and len(unscaled):
        powers = np.log10(unscaled.diagonal()) + np.log10(variance)
        if np.abs(powers).max() > _LARGEST_POWER:
            raise DataError(
                "The units of the response and the predictors are too far apart for the "
                "coefficients' variances to be represented. Rescale one or the other."
            )
    return unscaled * variance


def critical_value(level: float, df: float) -> float:
    """Return the multiple of a standard error that gives an interval at `level`."""
    require_share("level", level)
    tail = (1 - level) / 2
    return -float(special.ndtri(tail) if np.isinf(df) else special.stdtrit(df, tail))


def two_sided_p(statistic: Floats, df: float) -> Floats:
    """Return p-values of t statistics, from the lower tail, where tiny ones keep their digits."""
    below = -np.abs(statistic)
    return np.asarray(2 * (special.ndtr(below) if np.isinf(df) else special.stdtr(df, below)))


def wald_columns(estimate: Floats, std_error: Floats, df: float, level: float) -> dict[str, Floats]:
    """Return estimates with their t or z tests and their intervals, as columns of `tidy`."""
    margin = critical_value(level, df) * std_error
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / std_error
    return {
        "estimate": estimate,
        "std_error": std_error,
        "statistic": statistic,
        "p_value": two_sided_p(statistic, df),
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
    }


def estimates_grid(columns: Mapping[str, Any], df: float = np.inf) -> Grid:
    """Head columns of `tidy`, with intervals at 95%, as a summary shows them."""
    headings = {"statistic": "z" if np.isinf(df) else "t", "conf_low": "2.5%", "conf_high": "97.5%"}
    return Grid({headings.get(name, name): values for name, values in columns.items()})


def as_odds_ratios(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Exponentiate the estimates and intervals among columns of `tidy`."""
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(columns[name]) for name in ("estimate", "conf_low", "conf_high")}
    return {**columns, **ratios}


def information_criteria(log_likelihood: float, size: int, nobs: float) -> dict[str, float]:
    """Return the log likelihood, AIC and BIC of a model with `size` parameters."""
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * size - 2 * log_likelihood,
        "bic": float(np.log(nobs)) * size - 2 * log_likelihood,
    }
