"""What users see of a fit with coefficients."""

from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array
from betahat.base.display import frame
from betahat.base.errors import BetahatError, require_share, warn
from betahat.design import Unseen
from betahat.results.back_transform import Scale, require_scale
from betahat.results.fit import Classifier, Fit, as_fit, model_of, shown
from betahat.results.generalized import BinomialModel
from betahat.results.likelihood_model import LikelihoodModel
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel
from betahat.results.wald_tests import WaldTest, wald_test

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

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
    "r2_within": "within_r_squared",
    "ll": "log_likelihood",
}


class CoefficientFit(Fit):
    """A fit with a table of coefficients."""

    _model: LinearModel

    coef = shown("coef", "The estimates, in the order of `terms`; NaN if aliased.")
    std_error = shown("std_error", "The standard errors of `coef`.")
    vcov = shown("vcov", "The covariance matrix of `coef`.")

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return the coefficient table, with Wald intervals at `level`.

        With `exponentiate`, estimates and intervals are odds, rate or risk ratios, as the link
        makes them. Standard errors stay on the link's scale.
        """
        require_share("level", level)
        return frame(self._model.as_ratios(self._model.tidy_columns(level), exponentiate))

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
            With `statistic`, `df` and `p_value`: F, or chi-squared if the dispersion is known.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("Sales ~ Price + ShelveLoc", "example:carseats")
        >>> fit.test("ShelveLoc[Good] = 2*ShelveLoc[Medium]", "Price = -0.05").df
        2
        """
        return wald_test(self._model, hypotheses)

    def fixed_effects(self) -> "pl.DataFrame":
        """List the absorbed fixed effects: `factor`, `level` and `estimate`.

        The first level of each factor but the first is zero. There are no standard errors.

        Examples
        --------
        >>> import betahat as bh
        >>> bh.ols("mpg ~ weight | year + origin", "example:auto").fixed_effects().shape
        (16, 3)
        """
        model = self._model
        if not model.effects:
            raise BetahatError(
                f"{model.formula!r} absorbs no fixed effects. Name them after a bar, as in "
                "'y ~ x | firm + year'."
            )
        if not model.effects.is_connected:
            warn(
                "The data identifies these effects only up to more than one constant, since some "
                "levels are not connected by any rows or one factor repeats another. Compare "
                "only levels that are connected. Predictions do not depend on this."
            )
        return model.effects.table(model.design, model.centred[0], model.limit)

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(factor.name for factor in self._model.design.absorbed) or None

    @property
    def __maketables_coef_table__(self) -> "pd.DataFrame":
        import pandas as pd

        columns = self._model.tidy_columns()
        renamed = {theirs: columns.get(ours, np.nan) for theirs, ours in _TABLE_COLUMNS.items()}
        return pd.DataFrame(renamed, index=pd.Index(self.terms, name="Coefficient"))

    @property
    def __maketables_depvar__(self) -> str:
        return self._model.design.response.expr.text

    def __maketables_stat__(self, key: str) -> Any:
        found: dict[str, Any] = self._model.statistics()
        found["se_type"] = self._model.inference and self._model.wald.errors
        if found.get("null_deviance"):
            # McFadden's, which for grouped trials is the share of deviance explained.
            found["pseudo_r2"] = 1 - found["deviance"] / found["null_deviance"]
        return found.get(_TABLE_STATISTICS.get(key, key))


class LikelihoodFit(CoefficientFit):
    """A fit by maximum likelihood."""

    _model: LikelihoodModel

    @property
    def history(self) -> "pl.DataFrame":
        """The solver's iterations: `iteration`, `loss`, `decrement`, `method` and `coef_<term>`.

        The loss is minus the log likelihood, without constants and with any penalty.
        """
        return frame(self._model.history_columns())


class LikelihoodClassifier(LikelihoodFit, Classifier):
    """A fit of classes by maximum likelihood."""

    _model: Any


class BinomialGlmFit(LikelihoodClassifier):
    """A fit of two classes by `glm`. Like every `glm`, it predicts the mean."""

    def predict(
        self,
        data: object,
        threshold: float | None = None,
        *,
        scale: Scale = "response",
        unseen: Unseen = "error",
    ) -> Array:
        """Predict each row's probability of the positive class; or with a threshold, its class."""
        require_scale(scale)
        if threshold is None and self.threshold is None:
            return self.probability(data, unseen=unseen)
        return super().predict(data, threshold, unseen=unseen)


@as_fit.register
def _as_likelihood_fit(model: LikelihoodModel) -> Fit:
    if isinstance(model, BinomialModel) and "family" in model.options:
        return BinomialGlmFit(model)
    return LikelihoodClassifier(model) if isinstance(model, ClassModel) else LikelihoodFit(model)


as_fit.register(LinearModel, CoefficientFit)


def linear_model_of(fit: object, action: str, *, absorbed: bool = False) -> LinearModel:
    """Return what is behind a user's fit, refusing one that has no coefficients.

    One with absorbed fixed effects is refused too, unless the caller allows for them.
    """
    if not isinstance(model := model_of(fit, action), LinearModel):
        raise BetahatError(
            f"{action} needs a fit with coefficients, as from ols or logit, but was given "
            f"{model.name}."
        )
    if not absorbed:
        model.design.require_no_effects(action)
    return model
