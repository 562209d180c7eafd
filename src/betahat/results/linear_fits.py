"""What users see of a fit with coefficients."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.display import frame
from betahat.base.errors import require_choice, require_flag, require_share, warn
from betahat.base.keywords import checks_keywords
from betahat.design import Unseen
from betahat.results.back_transform import PredictionScale
from betahat.results.by_position import by_position
from betahat.results.contributions import computed, contribution_columns
from betahat.results.fit import Classifier, Fit, as_fit, model_of
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Part
from betahat.results.rating_table import rating_table
from betahat.results.reasons import Direction, Reasons
from betahat.results.recalibration import recalibrated
from betahat.results.wald_tests import WaldTest, ratios_if_asked, wald_test
from betahat.results.wild_tests import wild_bootstrap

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
    "fstat_1st": "first_stage_f",
}


class CoefficientFit(Fit):
    """A fit with a table of coefficients."""

    _model: LinearModel

    @property
    def coef(self) -> Floats:
        """The estimates, in the order of `terms`; NaN if aliased."""
        return by_position(self._model.coef)

    @property
    def std_error(self) -> Floats:
        """The standard errors of `coef`."""
        self._model.require("std_error", "wald")
        return by_position(self._model.covariance.std_error)

    @property
    def vcov(self) -> Floats:
        """The covariance matrix of `coef`."""
        self._model.require("vcov", "wald")
        return by_position(self._model.covariance.matrix)

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return the coefficient table, with Wald intervals at `level`.

        With `exponentiate`, estimates and intervals are odds, rate or risk ratios, as the link
        makes them. Standard errors stay on the link's scale.
        """
        require_share("level", level)
        return frame(ratios_if_asked(self._model, self._model.tidy_columns(level), exponentiate))

    @checks_keywords
    def test(
        self,
        *hypotheses: str,
        bootstrap: Literal["wild"] | None = None,
        replicates: int = 9999,
        rng: int | np.random.Generator | None = 0,
    ) -> WaldTest:
        """Test linear hypotheses about the coefficients, jointly, with the fit's own errors.

        Parameters
        ----------
        *hypotheses : str
            Equations in the names of `terms`, such as ``"2*TV = radio + 1"`` or ``"a = b = c"``.
            With no right side it is zero. A factor's name alone sets all its columns to zero.
        bootstrap : {"wild"}, optional
            Take p-values and intervals from the restricted wild cluster bootstrap, with Webb's
            weights, which holds up with few clusters. For `ols` with one column of clusters.
        replicates : int
            The bootstrap's number of draws.
        rng : int or numpy.random.Generator
            Their seed.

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
        self._model.require("test", "wald")
        if bootstrap is None:
            return wald_test(self._model, hypotheses)
        require_choice("bootstrap", bootstrap, ("wild",))
        return wald_test(self._model, hypotheses, wild_bootstrap(self._model, replicates, rng))

    def contributions(self, data: object, *, unseen: Unseen = None) -> "pl.DataFrame":
        """Split each row's linear predictor into what each term adds to it.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.

        Returns
        -------
        polars.DataFrame
            `baseline`, which is the intercept; each term's columns times their coefficients; then
            any random terms, absorbed effects and offset. A row adds up to
            ``predict(data, scale="link")``, and is NaN where that is.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.logit("default ~ balance + student", "example:default")
        >>> [round(x, 2) for x in fit.contributions({"balance": [1500], "student": "Yes"}).row(0)]
        [-10.75, 8.61, -0.71]
        """
        return frame(computed(self._model, contribution_columns(self._model), data, unseen))

    @checks_keywords
    def recalibrate(self, data: object, *, slope: bool = True, unseen: Unseen = None) -> Fit:
        """Return a new fit, with the intercept and slope of the linear predictor set on other rows.

        Every coefficient is multiplied by one slope, so rows keep their order, and offsets stay as
        they are. The new fit predicts, explains and exports, but has no standard errors.

        Parameters
        ----------
        data : frame, dict, path or source
            Rows with responses, and with any weights, counts or trials that the fit had.
        slope : bool
            False moves only the intercept, as suits few rows or a sample enriched with events.
        unseen : {"error", "missing"}, optional
            "missing" leaves out rows with a level that the model was not fitted on.

        Examples
        --------
        >>> import betahat as bh
        >>> cards = bh.example("default")
        >>> fit = bh.logit("default ~ balance", cards[:5000]).recalibrate(cards[5000:])
        >>> round(float(fit.probability(cards[5000:]).sum()))  # the number who defaulted
        158
        """
        require_flag("slope", slope)
        return as_fit(recalibrated(self._model, data, slope=slope, unseen=unseen))

    def reasons(
        self, data: object, top: int = 3, *, direction: Direction = "up", unseen: Unseen = None
    ) -> "pl.DataFrame":
        """Name the inputs that do most to raise each row's score, or to lower it.

        An input's effect is how far the linear predictor would fall if that input alone were
        typical of the training rows: a number at its median, a factor averaged over its levels.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        top : int
            The most reasons to give for a row.
        direction : {"up", "down"}
            Whether to list what raises the score, or what lowers it.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.

        Returns
        -------
        polars.DataFrame
            `reason_1`, `effect_1`, `reason_2` and so on for each row; null where there are fewer.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.logit("default ~ balance + student", "example:default")
        >>> fit.reasons({"balance": [1500], "student": "No"}).row(0)[::2]
        ('balance', 'student')
        """
        reasons = Reasons.of(self._model, top, direction)
        found = frame(computed(self._model, reasons.columns, data, unseen))
        return reasons.named(found).drop("link")

    def rating_table(self, at: Mapping[str, Sequence[Any]] | None = None) -> "pl.DataFrame":
        """Write the model as a starting value, and an effect for each level or value of an input.

        Parameters
        ----------
        at : dict, optional
            The values at which to show some numeric columns, which are compared with the first.
            By default they are the rounded deciles and both ends, compared with the median.

        Returns
        -------
        polars.DataFrame
            `term`, `level`, `value`, `effect`, any `relativity`, `rows` and any `exposure`. The
            first line plus one of each term is the linear predictor, without any offset.

        Examples
        --------
        >>> import betahat as bh
        >>> table = bh.logit("default ~ balance + student", "example:default").rating_table()
        >>> [(x["level"], round(x["relativity"], 2), x["rows"]) for x in table[-2:].to_dicts()]
        [('No', 1.0, 7056.0), ('Yes', 0.49, 2944.0)]
        """
        return rating_table(self._model, at)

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
        model.require("fixed_effects", "effects")
        assert model.effects is not None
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
        found["se_type"] = self._model.wald.errors if self._model.has("wald") else None
        if found.get("null_deviance"):
            # McFadden's, which for grouped trials is the share of deviance explained.
            found["pseudo_r2"] = 1 - found["deviance"] / found["null_deviance"]
        return found.get(_TABLE_STATISTICS.get(key, key))


class LikelihoodFit(CoefficientFit):
    """A fit by maximum likelihood."""

    @property
    def history(self) -> "pl.DataFrame":
        """The solver's iterations: `iteration`, `loss`, `decrement`, `method` and `coef_<term>`.

        The loss is minus the log likelihood, without constants and with any penalty.
        """
        steps, path = self._model.mle.steps, self._model.mle.path
        by_term = () if path is None else zip(self.terms, path.T, strict=True)
        return frame(
            {
                "iteration": range(len(steps)),
                "loss": [step.loss for step in steps],
                "decrement": [step.decrement for step in steps],
                "method": ["newton" if step.newton else "gradient" for step in steps],
                **{f"coef_{term}": values for term, values in by_term},
            }
        )


class LikelihoodClassifier(LikelihoodFit, Classifier):
    """A fit of classes by maximum likelihood."""

    _model: Any


class BinomialGlmFit(LikelihoodFit, Classifier):
    """A fit of two classes by `glm`. Like every `glm`, it predicts the mean."""

    _model: Any

    def predict(
        self,
        data: object,
        threshold: float | None = None,
        *,
        scale: PredictionScale = "response",
        unseen: Unseen = None,
    ) -> Array:
        """Predict each row's probability of the positive class; or with a threshold, its class."""
        if scale in ("response", "original") and threshold is None and self.threshold is None:
            return self.probability(data, unseen=unseen)
        return super().predict(data, threshold, scale=scale, unseen=unseen)


@as_fit.register
def _as_linear_fit(model: LinearModel) -> Fit:
    if model.has("classes"):
        return BinomialGlmFit(model) if model.has_option("family") else LikelihoodClassifier(model)
    return LikelihoodFit(model) if model.has("mle") else CoefficientFit(model)


def linear_model_of(
    fit: object, verb: str, *parts: Part, absorbed: bool = False, way_out: str | None = None
) -> LinearModel:
    """Do as `model_of` for a verb that needs coefficients, and any other `parts`.

    A model with absorbed fixed effects is refused too, unless the verb allows for them.
    """
    model = cast("LinearModel", model_of(fit, verb, "coefficients", way_out=way_out))
    if not absorbed:
        model.design.require_no_effects(verb)
    model.require(verb, *parts, way_out=way_out)
    return model
