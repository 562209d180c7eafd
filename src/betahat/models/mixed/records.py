"""A mixed model, of numbers or of two classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base.display import number
from betahat.design import Rows
from betahat.families.families import Binomial
from betahat.results.influence import with_random_leverages
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel
from betahat.results.summaries import (
    family_facts,
    information_criteria,
    spread_statistics,
    theta_facts,
)

# Of the noise in a latent score that gives a success when it passes a threshold, by link.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedModel(LinearModel):
    """A linear or generalised linear mixed model; see `mixed`."""

    @property
    def title(self) -> str:
        return f"{'Linear' if self.is_normal_linear else self.family.title} mixed model"

    @property
    def intraclass_correlation(self) -> float:
        """That of two rows which share every level; NaN where it differs from row to row."""
        residual = self.dispersion if self.is_normal_linear else np.nan
        if isinstance(self.family, Binomial):
            residual = _LATENT_VARIANCES.get(self.link.name, np.nan)
        if any(term.slopes for term in self.design.random):
            return np.nan
        between = sum(float(term.covariance[0, 0]) for term in self.random.terms)
        return between / (between + residual)

    def with_influence(self, rows: Rows) -> LinearModel:
        return with_random_leverages(self, rows)

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        columns = super().tidy_columns(level)
        first = {name: columns[name] for name in ("term", "estimate", "std_error")}
        return first | {"df": np.full(len(self.coef), self.wald.df)} | columns

    def statistics(self) -> dict[str, Any]:
        found = super().statistics()
        found |= spread_statistics(self.family, self.dispersion, self.is_normal_linear)
        if not self.has("random"):  # it is the `population` of a fit
            return found
        found["icc"] = self.intraclass_correlation
        size = self.n_parameters
        return found | information_criteria(-self.reml.criterion / 2, size, self.nobs)

    def facts(self) -> list[tuple[str, str]]:
        if self.is_normal_linear:
            return [*super().facts(), ("Method", f"{self.reml.method}, with Satterthwaite's df")]
        method = ("Method", "ML, by Laplace's approximation")
        return [*super().facts(), *family_facts(self.family, self.ratio), method]

    def closing(self) -> list[tuple[str, str]]:
        found, lines = self.statistics(), theta_facts(self.family)
        if not self.has("random"):
            return lines
        if not np.isnan(found["icc"]):
            weighted = ", for rows of weight 1" if self.design.roles.weights else ""
            scale = weighted if self.is_normal_linear else ", on the latent scale"
            lines.append(("Intraclass correlation", number(found["icc"], 3) + scale))
        criteria = f"{number(found['aic'])}, {number(found['bic'])}"
        if self.reml.method == "ML":
            return [
                *lines,
                ("Log likelihood", number(-self.reml.criterion / 2)),
                ("AIC, BIC", criteria),
            ]
        criteria += " (only for fits with the same fixed effects)"
        return [*lines, ("REML criterion", number(self.reml.criterion)), ("AIC, BIC", criteria)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedClassModel(MixedModel, ClassModel):
    """A mixed model of the positive class, or of successes in a number of trials."""
