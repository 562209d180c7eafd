"""What users see of a fit. All that the other layers need is behind its one attribute, `_model`."""

from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import TYPE_CHECKING, Any, Self, cast, get_args

import numpy as np

from betahat.base.arrays import Array, Floats, as_python
from betahat.base.display import Summary, frame
from betahat.base.errors import BetahatError, require_choice, require_share
from betahat.base.levels import label_text
from betahat.base.namespaces import checks_methods, features_of, not_in_result, public_names
from betahat.design import Unseen
from betahat.design.predict import require_unseen
from betahat.results.augment import augment, residuals
from betahat.results.back_transform import PredictionScale, Scale, on_scale, require_scale
from betahat.results.contributions import link_values
from betahat.results.hypotheses import no_such_coefficient
from betahat.results.intervals import interval_columns
from betahat.results.model import ClassModel, Model
from betahat.results.parts import Part

if TYPE_CHECKING:
    import polars as pl


def shown(name: str, doc: str) -> Any:
    """Show one of a model's attributes on its fit."""
    return property(lambda fit: getattr(fit._model, name), doc=doc)


@checks_methods
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. It holds no rows, so whatever needs rows takes `data` again.

    Each column of `glance` is also an attribute, as in ``fit.aic``, and ``fit["x"]`` is the row of
    `tidy` for the term x, as a dict.
    """

    _model: Model

    model = shown("name", "The name of the function that fitted it.")
    formula = shown("formula", "The formula, as it was given.")
    terms = shown("terms", "The names of what was estimated.")
    notes = shown("notes", "What the summary says below its tables, warnings included.")

    def tidy(self, level: float = 0.95) -> "pl.DataFrame":
        """Return a Polars frame of what was estimated, with any intervals at `level`."""
        require_share("level", level)
        return frame(self._model.tidy_columns(level))

    def glance(self) -> "pl.DataFrame":
        """Return a Polars frame with one row of statistics about the whole fit."""
        return frame({name: [value] for name, value in self._statistics.items()})

    def predict(
        self, data: object, *, scale: PredictionScale = "response", unseen: Unseen = None
    ) -> Array:
        """Predict the response for each row.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        scale : {"response", "original", "link"}
            After a fit to log(y), sqrt(y) and the like, "original" gives the mean of y itself, by
            Duan's smearing from the training residuals; after `quantile`, that quantile of y.
            "link" gives the linear predictor, with any offset.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.

        Returns
        -------
        numpy.ndarray
            One value for each row of `data`, NaN where an input is missing.
        """
        require_choice("scale", scale, get_args(PredictionScale))
        if scale == "link":
            return link_values(self._model, data, unseen)
        return np.asarray(on_scale(self._model, scale).scorer(unseen).run(data)[0])

    def predict_interval(
        self,
        data: object,
        kind: str | None = None,
        level: float = 0.95,
        *,
        scale: Scale = "response",
        unseen: Unseen = None,
    ) -> "pl.DataFrame":
        """Predict each row, with an interval.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name. After a weighted fit, a prediction interval is for the
            weight in the row's own column of weights.
        kind : {"prediction", "confidence"}, optional
            For one new response, or for the mean response or a probability. "prediction" needs
            normal errors, as in `ols` and a Gaussian `glm`. It is the default for `ols` alone.
        level : float
            The share of such intervals that hold the truth.
        scale : {"response", "original"}
            "original" undoes a transform such as log(y) at both ends. A prediction interval then
            holds a new y, and its estimate is the mean. A confidence interval and its estimate
            are for the median of y (after a logarithm, its geometric mean), and not for its mean.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.

        Returns
        -------
        polars.DataFrame
            `estimate`, `low` and `high` for each row of `data`; NaN where an input is missing.
            `multinomial` and `ordinal` give those for each class, as in `low_<class>`.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("mpg ~ horsepower", "example:auto")
        >>> [round(x, 2) for x in fit.predict_interval({"horsepower": [98]}).row(0)]
        [24.47, 14.81, 34.12]
        """
        require_share("level", level)
        require_unseen(unseen)
        if kind is not None:
            require_choice("kind", kind, ("prediction", "confidence"))
        require_scale(scale)
        return frame(interval_columns(self._model, data, kind, level, scale, unseen))

    def augment(self, data: object, *, unseen: Unseen = None, prefix: str = "") -> Any:
        """Return the data with the fit's values for each row added.

        Any data gets `fitted`, or from a classifier `predicted` and a `prob_` column for each
        class. Regressions and `logit` add `resid` if the response is there. Only on the rows they
        were fitted to, `ols`, `glm` and `logit` add `hat`, `std_resid`, `student_resid` and
        `cooks_d`. After a fit to log(y) and the like, `fitted` and `resid` are of log(y), and
        `fitted_y` is the mean of y in its own units.

        Parameters
        ----------
        data : frame, dict, path or source
            It is not changed. Values are missing in rows that lack what they need.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.
        prefix : str
            Put before each new name. A name that the data already has is refused.

        Returns
        -------
        frame
            Of the same kind as `data`, with any index kept; Polars for a file.

        Examples
        --------
        >>> import betahat as bh
        >>> bh.ols("mpg ~ weight", "example:auto").augment("example:auto").columns[-6:]
        ['fitted', 'resid', 'hat', 'std_resid', 'student_resid', 'cooks_d']
        """
        return augment(self._model, data, unseen, prefix)

    def residuals(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's response less its prediction; after `glm` or `logit`, as a deviance.

        This is the column `resid` of `augment`, as a NumPy array with NaN where a value is missing.
        """
        return residuals(self._model, data, unseen)

    def to_sql(
        self,
        table: str | list[str],
        dialect: str = "postgres",
        *,
        keep: str | list[str] | None = None,
        prefix: str = "",
    ) -> str:
        """Write one SELECT that scores a table's rows, under the names that `augment` gives.

        A row that `predict` would leave missing, or refuse, gets NULL.

        Parameters
        ----------
        table : str or list of str
            A table or view, as in "loans" or "risk.loans". A list gives the parts of its name.
        dialect : {"postgres", "duckdb", "sqlite"}
            The database that will run it.
        keep : str or list of str, optional
            The table's columns to put before the results; by default, all.
        prefix : str
            Put before each new name.
        """
        from betahat.results.sql.scores import to_sql

        return to_sql(self._model, table, dialect, keep, prefix)

    def summary(self) -> Summary:
        """Describe the fit as `print` shows it."""
        return self._model.summary()

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __getitem__(self, term: str) -> dict[str, Any]:
        columns = self._model.tidy_columns()
        names = list(columns["term"])
        if "class" in columns:
            names = [
                f"{label_text(k)}/{name}" for k, name in zip(columns["class"], names, strict=True)
            ]
        if not isinstance(term, str) or term not in names:
            raise no_such_coefficient(term, names)
        row = {name: values[names.index(term)] for name, values in columns.items()}
        return {name: as_python(x) for name, x in row.items()}

    __iter__ = None  # which Python would otherwise try by `fit[0]`

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._statistics:
            return self._statistics[name]
        raise not_in_result(self, name, f"This {self.model} fit", "fit")

    def __init_subclass__(cls) -> None:
        checks_methods(cls)

    def __dir__(self) -> set[str]:
        return public_names(self) | {*self._statistics}

    def _features(self) -> set[str]:
        """List what it has, so that a hint names nothing else; see `habits`."""
        model = self._model
        features = {model.name, *filter(model.has, get_args(Part))}
        features |= {"resid"} & {name for own in model.row_columns() for name in own.names}
        if model.has_option("vcov"):
            features.add("vcov=")
        return features_of(self) | features

    @cached_property
    def _statistics(self) -> dict[str, Any]:
        return self._model.statistics()


class Classifier(Fit):
    """A fit that predicts classes."""

    _model: ClassModel

    classes = shown("classes", "The labels, in the order of the columns of `predict_proba`.")
    positive = shown("positive", "The class that counts as the event; None with more than two.")
    threshold = shown("threshold", "The one given to `with_threshold`, if any.")

    def predict_proba(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's probability of each class.

        Returns
        -------
        numpy.ndarray
            Shape (rows, classes), in the order of `classes`; NaN where an input is missing.
        """
        return self._model.scorer(unseen).run(data).T

    def predict(
        self,
        data: object,
        threshold: float | None = None,
        *,
        scale: PredictionScale = "response",
        unseen: Unseen = None,
    ) -> Array:
        """Predict each row's class.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        threshold : float, optional
            With two classes, a row is positive when its probability exceeds this. The default is
            the one given to `with_threshold`, or else 0.5.
        scale : {"response", "original", "link"}
            Classes are the same on the first two. "link" gives the linear predictor in their
            place, such as the log odds; after `multinomial`, a column for each class.
        unseen : {"error", "missing"}, optional
            What to do with a level that the model was not fitted on.

        Returns
        -------
        numpy.ndarray
            One label for each row of `data`; None or NaN where an input is missing.
        """
        require_choice("scale", scale, get_args(PredictionScale))
        if scale == "link":
            if threshold is not None:
                raise BetahatError("A threshold gives classes. Leave out it or scale='link'.")
            return link_values(self._model, data, unseen)
        model = self._model if threshold is None else self._model.with_threshold(threshold)
        scorer = model.scorer(unseen)._replace(
            compute=lambda block: model.decide(block)[:1], size=1
        )
        return model.labels(scorer.run(data, added=len(model.classes))[0])

    def probability(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's probability of the positive class; NaN where an input is missing."""
        if self.positive is None:
            raise BetahatError(
                f"probability needs two classes, and this {self.model} has {len(self.classes)}. "
                "Use predict_proba, which has a column for each."
            )
        return self.predict_proba(data, unseen=unseen)[:, self._model.event]

    def with_threshold(self, threshold: float) -> Self:
        """Return the same fit, predicting the positive class above `threshold` from now on."""
        return type(self)(self._model.with_threshold(threshold))


@singledispatch
def as_fit(model: Model) -> Fit:
    """Present a model to users. A model with names of its own to show registers its class."""
    return Fit(model)


as_fit.register(ClassModel, Classifier)


def one_fit_needed(verb: str) -> BetahatError:
    """Refuse the fits that `by=` gives, where only one will do."""
    return BetahatError(
        f"{verb} is for one fit, but by= gives one for each group. Pick a group, as in "
        "fits['north'], or fit its rows alone with where=."
    )


def model_of(fit: object, verb: str, *parts: Part, way_out: str | None = None) -> Model:
    """Return what is behind a user's fit, refusing anything else, or a model without `parts`."""
    if not isinstance(fit, Fit):
        raise BetahatError(
            f"{verb} needs a fitted model, as from bh.ols, but was given a {type(fit).__name__}."
        )
    fit._model.require(verb, *parts, way_out=way_out)
    return fit._model


def class_model_of(fit: object, verb: str) -> ClassModel:
    """Do as `model_of` for a verb that needs predicted classes."""
    return cast("ClassModel", model_of(fit, verb, "classes"))
