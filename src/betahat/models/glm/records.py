"""A generalised linear model, of numbers or of two classes."""

from dataclasses import dataclass
from typing import Any

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import counted, listing
from betahat.design import Block, Rows
from betahat.families.links import LOG, LOGIT
from betahat.results.absorbed import with_absorbed_leverages
from betahat.results.influence import family_influence
from betahat.results.linear_model import LinearModel
from betahat.results.maximum_likelihood import likelihood_closing, likelihood_statistics
from betahat.results.model import ClassModel
from betahat.results.summaries import family_facts, theta_facts
from betahat.solvers.separation import Separation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmModel(LinearModel):
    """A generalised linear model of a numeric response."""

    offers = ("influence",)

    pearson_dispersion: float = 1.0  # the estimate, where the family has one
    theta_std_error: float | None = None  # where the negative binomial's θ was estimated
    is_binary: bool = False  # a family for counts was given only 0s and 1s

    @property
    def title(self) -> str:
        return f"{self.family.title} regression"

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

    def influence(self, block: Block) -> list[Floats]:
        return family_influence(self, block)

    def with_influence(self, rows: Rows) -> LinearModel:
        return with_absorbed_leverages(self, rows)

    def separation_note(self, separation: Separation) -> str:
        """Say what separation does to the estimates, and the way out."""
        names = listing(self.coefficients.separated_terms, 30) or "some of the fixed effects"
        way_out = "For finite ones, merge levels or drop terms."
        if self.has_option("firth") and not self.effects:
            way_out = "Use firth=True for finite ones."
        return (
            f"Separation: {counted(separation.n_rows, 'row')} can be predicted perfectly, so there "
            f"is no finite estimate for {names}. Any other estimates come from the remaining "
            f"rows. {way_out}"
        )

    def statistics(self) -> dict[str, Any]:
        found = super().statistics() | likelihood_statistics(self)
        if self.family.estimates_dispersion:
            found["dispersion"] = self.dispersion
        if self.theta_std_error is not None:
            found |= {"theta": self.family.parameter, "theta_std_error": self.theta_std_error}
        return found

    def facts(self) -> list[tuple[str, str]]:
        return [*super().facts(), *self.method_facts()]

    def method_facts(self) -> list[tuple[str, str]]:
        """Name the family and the link, and say what the coefficients mean."""
        return family_facts(self.family, self.ratio)

    def closing(self) -> list[tuple[str, str]]:
        lines = likelihood_closing(self)
        if self.family.estimates_dispersion:
            lines.insert(1, ("Dispersion", f"{number(self.dispersion)} (Pearson)"))
        if self.theta_std_error is not None:
            error = f", std. error {number(self.theta_std_error)}"
            lines[1:1] = theta_facts(self.family, "" if self.design.roles.is_survey else error)
        return lines


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BinomialModel(GlmModel, ClassModel):
    """A generalised linear model of the positive class, or of successes in a number of trials."""

    @property
    def title(self) -> str:
        if self.design.conditional:
            return "Conditional logistic regression"
        is_logistic = self.link is LOGIT and not self.family.estimates_dispersion
        return "Logistic regression" if is_logistic else super().title

    def assumptions(self) -> dict[str, object]:
        title = f"{self.title} (Firth)" if self.mle.firth else self.title
        return super().assumptions() | {"models": title}

    def method_facts(self) -> list[tuple[str, str]]:
        if self.mle.firth:
            return [("Method", "Firth's penalised likelihood")]
        if self.design.conditional:
            name = self.design.absorbed[0].name
            return [("Method", f"conditional on each {name}'s successes, so unlike C({name})")]
        return [] if self.has_option("firth") else super().method_facts()
