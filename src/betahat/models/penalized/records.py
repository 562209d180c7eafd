"""A penalised model of numbers, two classes or several, and what users see of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.display import Grid, frame, number
from betahat.base.errors import BetahatError, counted
from betahat.base.levels import Label
from betahat.base.soundness import are_below, require, require_shapes
from betahat.design import Block, Rows
from betahat.families.links import LOGIT, Link
from betahat.models.penalized.leverage import with_penalized_leverages
from betahat.results.fit import Classifier, Fit, as_fit, model_of, shown
from betahat.results.linear_fits import CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel, Model, has_classes, softmax

if TYPE_CHECKING:
    import polars as pl
    from typing_extensions import TypeIs

_MOST_SHOWN = 20
_MOST_PATH_ROWS = 5_000_000  # past which `path` leaves out the terms that are always zero
_RULES = {"min": "least error", "1se": "largest within a standard error of the least error"}


@dataclass(frozen=True, eq=False)
class Curve:
    """The cross-validated error of each penalty tried, from the largest down."""

    folds: str  # in words
    penalties: Floats
    errors: Floats
    std_errors: Floats
    n_nonzero: Ints


@dataclass(frozen=True, eq=False)
class Profiles:
    """Coefficients along the path, in the data's units, from the largest penalty down."""

    penalties: Floats
    places: Ints  # in `coef`, of those that are not always zero
    coef: Floats  # (penalties, places)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenalizedModel(LinearModel):
    """Coefficients that a penalty has shrunk. They have no standard errors."""

    offers = ("penalty", "tuning")

    penalty: float
    mix: float
    spreads: Floats  # each column's standard deviation
    profiles: Profiles
    curve: Curve | None  # None where the penalty was given

    @property
    def title(self) -> str:
        method = self.name.replace("_", " ").capitalize()
        return f"{method}, {self.options['family'].replace('_', ' ')} family"

    @cached_property
    def slopes(self) -> Ints:
        """The places in `coef` of all but the intercepts."""
        places = np.arange(len(self.coef)).reshape(self.centred.shape)
        return places[:, self.design.intercept :].ravel()

    @property
    def standardized(self) -> Floats:
        """Each of `coef` times its column's standard deviation."""
        return (self.coef.reshape(self.centred.shape) * self.spreads).ravel()

    @property
    def error_name(self) -> str:
        """What the curve measures."""
        squares = (self.options["family"], self.link.name) == ("gaussian", "identity")
        return "mean squared error" if squares else "mean deviance"

    def require_sound(self) -> None:
        super().require_sound()
        require(not self.has("wald") and self.basis.is_plain, "it has more than a penalised fit")
        require_shapes(self, spreads=(self.design.width,))
        path = self.profiles
        n, k = len(path.penalties), len(path.places)
        require_shapes(path, penalties=(n,), places=(k,), coef=(n, k))
        require(are_below(path.places, len(self.coef)), "its path names no coefficient")
        if self.curve:
            each = (len(self.curve.penalties),)
            require_shapes(self.curve, penalties=each, errors=each, std_errors=each, n_nonzero=each)

    def with_influence(self, rows: Rows) -> LinearModel:
        if not self.has("family"):
            return self
        return with_penalized_leverages(self, rows, self.penalty * (1 - self.mix), self.spreads)

    def name_columns(self, places: Ints) -> dict[str, Any]:
        """Return the columns of a table that say which coefficients its rows are."""
        equations, columns = np.divmod(places, max(self.design.width, 1))
        names, labels = self.design.names, self.equation_labels
        terms = {"term": [names[column] for column in columns.tolist()]}
        return {"class": [labels[k] for k in equations.tolist()], **terms} if labels else terms

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        return self.name_columns(np.arange(len(self.coef))) | {"estimate": self.coef}

    def tuning_columns(self) -> dict[str, Any]:
        """Return the columns of the fit's `tuning`."""
        if (curve := self.curve) is None:
            raise BetahatError(
                f"This {self.name} had only one penalty, so nothing was cross-validated. Leave "
                "penalty out, or give a list."
            )
        return {
            "penalty": curve.penalties,
            "estimate": curve.errors,
            "std_error": curve.std_errors,
            "n_nonzero": curve.n_nonzero,
        }

    def statistics(self) -> dict[str, Any]:
        error = std_error = np.nan
        if (curve := self.curve) is not None:
            place = int(np.argmax(curve.penalties == self.penalty))
            error, std_error = float(curve.errors[place]), float(curve.std_errors[place])
        return super().statistics() | {
            "penalty": self.penalty,
            "mix": self.mix,
            "n_nonzero": int(np.count_nonzero(self.coef[self.slopes])),
            "cv_error": error,
            "cv_std_error": std_error,
        }

    def other_tables(self) -> dict[str, dict[str, Any]]:
        return {} if self.curve is None else {"tuning": self.tuning_columns()}

    @property
    def how_chosen(self) -> str:
        """Where the penalty came from."""
        if self.curve is not None:
            return f"the {_RULES[self.options['rule']]} of {len(self.curve.penalties):,} tried"
        return "as given" if self.options["penalty"] is not None else "as nothing is penalised"

    def facts(self) -> list[tuple[str, str]]:
        facts = [*super().facts(), ("Penalty", f"{self.penalty:.6g}, {self.how_chosen}")]
        if self.curve is not None:
            facts.append(("Folds", self.curve.folds))
        if 0 < self.mix < 1:
            facts.append(("Mix", f"{self.mix:g} lasso, {1 - self.mix:g} ridge"))
        if free := self.options["unpenalized"]:
            facts.append(("Unpenalised", ", ".join(free)))
        if self.options["standardize"] is False:
            facts.append(("Columns", "penalised in their own units"))
        if family := self.parts.family:
            if (family.name, family.link.name) != ("gaussian", "identity"):
                facts.append(("Link", family.link.name))
            if not np.isnan(family.parameter):
                name = "Theta" if family.counts_events else "Power"
                facts.append((name, number(family.parameter)))
        return facts

    def grids(self) -> list[Grid]:
        return self.nonzero_grids(_MOST_SHOWN)

    def nonzero_grids(self, most: int) -> list[Grid]:
        """Tabulate up to `most` of the slopes that are not zero, and say if there are more."""
        effects = self.standardized
        nonzero = self.slopes[self.coef[self.slopes] != 0]
        largest = nonzero[np.argsort(-np.abs(effects[nonzero]), kind="stable")[:most]]
        if not len(largest):
            return []
        columns = {"estimate": self.coef[largest], "per_sd": effects[largest]}
        caption = "Largest effects, per standard deviation of the column"
        if len(largest) < len(nonzero):
            caption += f": {most} of the {len(nonzero):,} that are not zero"
        return [Grid(self.name_columns(largest) | columns, caption)]

    def closing(self) -> list[tuple[str, str]]:
        found = self.statistics()
        lines = [("Nonzero", f"{found['n_nonzero']:,} of {counted(len(self.slopes), 'slope')}")]
        if self.curve is not None:
            error = f"{number(found['cv_error'])}, std. error {number(found['cv_std_error'])}"
            lines.append(("Out of fold", f"{self.error_name} {error}"))
        return lines


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenalizedBinomial(PenalizedModel, ClassModel):
    """A penalised model of the positive class."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenalizedMultinomial(PenalizedModel, ClassModel):
    """A penalised model with an equation for each class."""

    is_multinomial: Literal[True] = True  # tells it from `PenalizedBinomial` in a model file

    @property
    def link(self) -> Link:
        return LOGIT

    @property
    def ratio(self) -> str | None:
        return None  # only a difference between two classes' coefficients is a log odds ratio

    @property
    def equation_labels(self) -> list[Label]:
        return self.classes

    @property
    def mean_labels(self) -> list[Label]:
        return self.classes

    def log_odds(self, block: Block) -> Floats:
        return self.linear(block)

    def mean(self, block: Block) -> Floats:
        return softmax(self.linear(block))


Penalized: TypeAlias = PenalizedModel | PenalizedBinomial | PenalizedMultinomial


def has_penalty(model: Model) -> "TypeIs[PenalizedModel]":
    """Do as ``model.has("penalty")``, in a way that type checkers follow."""
    return model.has("penalty")


def penalized_model_of(fit: object, verb: str) -> PenalizedModel:
    """Do as `model_of` for a verb that needs a penalty."""
    return cast("PenalizedModel", model_of(fit, verb, "penalty"))


class PenalizedFit(CoefficientFit):
    """A fit by `ridge`, `lasso` or `elastic_net`."""

    _model: PenalizedModel

    penalty = shown("penalty", "The penalty that was given, or that cross-validation chose.")

    def tuning(self) -> "pl.DataFrame":
        """Return each penalty tried, with its cross-validated error.

        The columns are `penalty`; `estimate`, the mean squared error or deviance of held-out rows;
        its `std_error`; and `n_nonzero`, the number of slopes that are not zero.
        """
        return frame(self._model.tuning_columns())

    def path(self) -> "pl.DataFrame":
        """Return the coefficients at each penalty: `penalty`, `term` and `estimate`.

        Several classes add `class`. A path of over 5,000,000 values leaves out the terms that are
        always zero, and if need be some penalties.
        """
        model, profiles = self._model, self._model.profiles
        places, coef = profiles.places, profiles.coef
        if len(coef) * len(model.coef) <= _MOST_PATH_ROWS:
            places, coef = np.arange(len(model.coef)), np.zeros((len(coef), len(model.coef)))
            coef[:, profiles.places] = profiles.coef
        names = frame(model.name_columns(places))[np.tile(np.arange(len(places)), len(coef))]
        penalties = np.repeat(profiles.penalties, len(places))
        return frame({"penalty": penalties, **names.to_dict(), "estimate": coef.ravel()})


class PenalizedClassifier(PenalizedFit, Classifier):
    """A penalised fit of classes."""

    _model: Any


@as_fit.register
def _as_penalized_fit(model: PenalizedModel) -> Fit:
    return PenalizedClassifier(model) if has_classes(model) else PenalizedFit(model)
