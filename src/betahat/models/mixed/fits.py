"""What users see of a fit with random effects or smooths."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from betahat.base.arrays import Array
from betahat.base.display import frame
from betahat.base.errors import require_flag, require_share
from betahat.design import Unseen
from betahat.results.back_transform import PredictionScale, Scale
from betahat.results.fit import Classifier, Fit
from betahat.results.linear_fits import BinomialGlmFit, CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.random_effects import in_new_levels
from betahat.solvers.reml.fitting import estimate
from betahat.solvers.reml.profiles import variance_intervals

if TYPE_CHECKING:
    import polars as pl


class RemlFit(CoefficientFit):
    """A fit from `mixed` or `gam`."""

    def variances(self, data: object = None, level: float = 0.95) -> "pl.DataFrame":
        """List how much each random effect varies among levels, and then the residual.

        Parameters
        ----------
        data : frame, dict, path or source, optional
            The rows that it was fitted on. With them, there are intervals that profile the fit's
            own likelihood, restricted or not.
        level : float
            The share of such intervals that hold the truth.

        Returns
        -------
        polars.DataFrame
            `group`, `term`, `std_dev`, and a list of `correlations` with the earlier effects of
            the same random term. `data` adds `conf_low` and `conf_high` for `std_dev`, and the
            lists `correlations_low` and `correlations_high`.
        """
        import polars as pl

        model = self._model
        model.require("variances", "random")
        require_share("level", level)
        columns = model.random.variance_columns(model.design)
        if data is not None:
            columns |= _profile_columns(model, data, level)
        lists = {name: pl.List(pl.Float64) for name in columns if name.startswith("correlations")}
        return pl.DataFrame(columns, schema_overrides=lists)

    def random_effects(self) -> "pl.DataFrame":
        """List each level's effects: `group`, `level`, `term`, `estimate` and `std_error`.

        They are departures from the fixed effects, shrunk towards zero. The errors take the fixed
        effects and the variances as known, as those of lme4's `ranef` do.
        """
        self._model.require("random_effects", "random")
        return frame(self._model.random.effect_columns(self._model.design))

    def smooths(self) -> "pl.DataFrame":
        """List the curves of a `gam`: `term`, `edf`, `statistic` and `p_value`.

        `edf`, the effective degrees of freedom, is 1 for a straight line. The test is that the
        curve is zero: F, or chi-squared where the family fixes the dispersion.
        """
        self._model.require("smooths", "smooths")
        return frame(self._model.smooths.columns(self._model.design))

    def predict(
        self,
        data: object,
        *,
        population: bool = False,
        scale: PredictionScale = "response",
        unseen: Unseen = None,
    ) -> Array:
        """Predict each row's mean: with the effects of a known level, and none for a new one.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        population : bool
            Put every random effect at zero. The columns of groups are then not needed.
        scale : {"response", "original", "link"}
            After a fit to log(y) and the like, "original" gives the mean of y itself: for a new
            level, over all the effects that it might have. "link" gives the linear predictor.
        unseen : {"error", "missing"}, optional
            What to do with a new level of a fixed term. "error" refuses a new group too.

        Returns
        -------
        numpy.ndarray
            One value for each row of `data`, NaN where an input is missing.
        """
        return Fit(self._predictor(population)).predict(data, scale=scale, unseen=unseen)

    def predict_interval(
        self,
        data: object,
        kind: str | None = None,
        level: float = 0.95,
        *,
        population: bool = False,
        scale: Scale = "response",
        unseen: Unseen = None,
    ) -> "pl.DataFrame":
        """Predict each row, with an interval, as `Fit.predict_interval` does.

        For a known level it allows for the error in that level's effects, and for a new level for
        how much levels vary. With `population`, a "confidence" interval is for the mean where the
        random effects are zero, and a "prediction" interval is for a response in a new level.
        """
        model = self._predictor(population)
        if population and kind == "prediction":
            model = replace(self._model, design=in_new_levels(self._model.design))
        return Fit(model).predict_interval(data, kind, level, scale=scale, unseen=unseen)

    def _predictor(self, population: bool) -> LinearModel:
        require_flag("population", population)
        return self._model.population if population else self._model


class RemlClassifier(RemlFit, Classifier):
    """Such a fit of two classes. Like a `glm`, it predicts the mean."""

    _model: Any

    def predict(
        self,
        data: object,
        threshold: float | None = None,
        *,
        population: bool = False,
        scale: PredictionScale = "response",
        unseen: Unseen = None,
    ) -> Array:
        """Predict each row's probability of the positive class; or with a threshold, its class.

        With `population`, every random effect is put at zero.
        """
        fit = BinomialGlmFit(self._predictor(population))
        return fit.predict(data, threshold, scale=scale, unseen=unseen)


def as_reml_fit(model: LinearModel) -> RemlFit:
    """Present a model to users. Each record registers this with `as_fit`."""
    return RemlClassifier(model) if model.has("classes") else RemlFit(model)


def _profile_columns(model: LinearModel, data: object, level: float) -> dict[str, list[Any]]:
    """Return the ends of profile intervals, for the rows of `variance_columns`."""
    with model.training_rows(data) as rows:
        found = estimate(
            rows, model.family, restricted=model.reml.method == "REML", event=model.success
        )
        assert found.surface is not None
        terms, residual = variance_intervals(found.surface, level)
    columns: dict[str, list[Any]] = {}
    for side, end in enumerate(("low", "high")):
        rows_of = [own[j, : j + 1, side].tolist() for own in terms for j in range(len(own))]
        if model.random.sigma is not None:
            rows_of.append([float("nan") if residual is None else float(residual[side])])
        columns[f"conf_{end}"] = [row[-1] for row in rows_of]
        columns[f"correlations_{end}"] = [row[:-1] for row in rows_of]
    return dict(sorted(columns.items(), key=lambda item: not item[0].startswith("conf")))
