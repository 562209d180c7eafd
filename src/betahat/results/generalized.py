"""A generalised linear model, of numbers or of two classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.levels import positive_index
from betahat.design import Block
from betahat.families.families import FAMILIES
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LINKS, LOG, LOGIT
from betahat.results.likelihood_model import LikelihoodModel
from betahat.results.model import ClassModel, Columns, Needs
from betahat.results.single_equation import SingleEquationModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FamilyModel(SingleEquationModel):
    """One equation under a family and link that the user chose, however it was fitted."""

    family_name: str
    link_name: str
    family_parameter: float = np.nan  # see `Family.parameter`

    @cached_property
    def family(self) -> Family:
        return FAMILIES[self.family_name](LINKS[self.link_name], self.family_parameter)

    def assumptions(self) -> dict[str, object]:
        return super().assumptions() | {"powers": self.options.get("power")}

    def residuals(self, block: Block) -> Floats:
        return self.both_residuals(block).deviance[None]

    def fitted_columns(self) -> list[Columns]:
        needs: Needs = "response" if self.has_sampling_weights else "weights"
        return [
            Columns(["fitted"], self.mean),
            Columns(["resid", "pearson_resid"], self.both_residuals, needs),
        ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TwoClassModel(FamilyModel, ClassModel):
    """Such an equation for the positive class, or for successes in a number of trials."""

    @cached_property
    def success(self) -> int:
        """The class whose probability η gives, whichever an evaluation takes as positive."""
        if self.design.roles.trials:
            return 1
        return positive_index(self.classes, self.named_positive)

    @property
    def likelihood(self) -> FamilyLikelihood:
        return FamilyLikelihood(self.family, self.success)

    def score(self, block: Block) -> Floats:
        # A ROC curve must see equal rows as tied.
        eta, probabilities = self.eta(block, keep_ties=True), np.empty((2, len(block)))
        with np.errstate(over="ignore"):
            probabilities[self.success] = self.link.inverse(eta)
            probabilities[1 - self.success] = self.link.complement(eta)
        return probabilities.clip(0.0, 1.0) if self.family.is_restricted else probabilities

    def log_odds(self, block: Block) -> Floats | None:
        if self.link is not LOGIT:
            return None
        eta = self.eta(block, keep_ties=True)
        failure, success = np.minimum(-eta, 0.0), np.minimum(eta, 0.0)
        return np.array([failure, success] if self.success else [success, failure])

    def fitted_columns(self) -> list[Columns]:
        return [*ClassModel.row_columns(self), *super().fitted_columns()]

    def outcome_fact(self) -> tuple[str, str]:
        if self.design.roles.trials:
            return "Positive", f"a success, as counted by {self.design.response.expr.text}"
        return super().outcome_fact()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmModel(FamilyModel, LikelihoodModel):
    """A generalised linear model of a numeric response."""

    pearson_dispersion: float = 1.0  # the estimate, where the family has one
    theta_std_error: float | None = None  # where the negative binomial's θ was estimated
    is_binary: bool = False  # a family for counts was given only 0s and 1s

    @property
    def title(self) -> str:
        return f"{self.family.title} regression"

    @property
    def likelihood(self) -> FamilyLikelihood:
        return FamilyLikelihood(self.family, weight_scale=self.weight_scale)

    @property
    def has_sampling_weights(self) -> bool:
        # A 0/1 outcome's variance follows from its mean, so its weight cannot be a precision.
        if self.is_binary:
            return self.design.roles.weights is not None
        return super().has_sampling_weights

    @property
    def ratio(self) -> str | None:
        is_risk = self.is_binary and self.link is LOG and not self.design.offsets
        return "risk ratio" if is_risk else super().ratio

    @property
    def dispersion(self) -> float:
        return self.pearson_dispersion

    @property
    def n_parameters(self) -> int:
        return self.rank + (self.family.estimates_dispersion or self.theta_std_error is not None)

    @property
    def misfit(self) -> float:
        # Each negative binomial fit has its own θ, and so its own scale of deviance.
        return self.deviance if self.theta_std_error is None else -2 * self.log_likelihood

    def statistics(self) -> dict[str, Any]:
        found = super().statistics()
        if self.family.estimates_dispersion:
            found["dispersion"] = self.dispersion
        if self.theta_std_error is not None:
            found |= {"theta": self.family_parameter, "theta_std_error": self.theta_std_error}
        return found

    def facts(self) -> list[tuple[str, str]]:
        return [*super().facts(), *self.method_facts()]

    def method_facts(self) -> list[tuple[str, str]]:
        """Name the family and the link, and say what the coefficients mean."""
        family = self.family.name
        if self.theta_std_error is None and not np.isnan(self.family_parameter):
            family += f", power {self.family_parameter:g}"
        article = "an" if (self.ratio or " ")[0] in "aeiou" else "a"
        meaning = f"; exp(estimate) is {article} {self.ratio}" if self.ratio else ""
        return [("Family", family), ("Link", self.link.name + meaning)]

    def closing(self) -> list[tuple[str, str]]:
        lines = super().closing()
        if self.family.estimates_dispersion:
            lines.insert(1, ("Dispersion", f"{number(self.dispersion)} (Pearson)"))
        if self.theta_std_error is not None:
            theta = f"{number(self.family_parameter)}, std. error {number(self.theta_std_error)}"
            lines.insert(1, ("Theta", f"{theta} (the variance is mean + mean²/theta)"))
        return lines


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BinomialModel(GlmModel, TwoClassModel):
    """A generalised linear model of the positive class, or of successes in a number of trials."""

    @property
    def is_logistic(self) -> bool:
        """Whether this is plain logistic regression."""
        return self.link is LOGIT and not self.family.estimates_dispersion

    @property
    def title(self) -> str:
        if self.design.conditional:
            return "Conditional logistic regression"
        return "Logistic regression" if self.is_logistic else super().title

    @property
    def likelihood(self) -> FamilyLikelihood:
        return FamilyLikelihood(self.family, self.success, self.weight_scale)

    @property
    def separation_remedy(self) -> str:
        return (
            "Use firth=True for finite ones."
            if self.has_option("firth") and not self.effects
            else super().separation_remedy
        )

    def assumptions(self) -> dict[str, object]:
        title = f"{self.title} (Firth)" if self.uses_firth else self.title
        return super().assumptions() | {"models": title}

    def method_facts(self) -> list[tuple[str, str]]:
        if self.uses_firth:
            return [("Method", "Firth's penalised likelihood")]
        if self.design.conditional:
            name = self.design.absorbed[0].name
            return [("Method", f"conditional on each {name}'s successes, so unlike C({name})")]
        return [] if self.has_option("firth") else super().method_facts()
