"""A generalised additive model, of numbers or of two classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import Grid, number
from betahat.base.soundness import require
from betahat.design import Block, Rows
from betahat.results.influence import family_influence, with_random_leverages
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel
from betahat.results.parts import Part
from betahat.results.summaries import (
    family_facts,
    information_criteria,
    spread_statistics,
    theta_facts,
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GamModel(LinearModel):
    """A model with smooth terms; see `gam`. Its statistics take any random effects as given."""

    # It has no part "deviance", since penalised fits cannot be compared by theirs.
    fit_deviance: float = np.nan
    null_loss: float = np.nan  # half the null deviance
    log_likelihood: float = np.nan
    edf: float = np.nan  # of all the terms
    aic_df: float = np.nan  # which adds something for the choice of the penalties

    @property
    def title(self) -> str:
        return "Additive model" if self.is_normal_linear else f"{self.family.title} additive model"

    def has(self, part: Part) -> bool:
        if part == "influence":  # a row's leverage would need that of its levels
            return not self.has("random")
        return super().has(part)

    def require_sound(self) -> None:
        super().require_sound()
        require(self.has("smooths"), "it has no smooths")
        self.smooths.require_sound(self.design)

    @property
    def effective_df(self) -> float:
        return self.edf

    @property
    def deviance(self) -> float:
        return self.fit_deviance

    @property
    def null_deviance(self) -> float:
        return 2 * self.null_loss

    def influence(self, block: Block) -> list[Floats]:
        self.require("A row's influence", "influence")
        return family_influence(self, block)

    def with_influence(self, rows: Rows) -> LinearModel:
        return with_random_leverages(self, rows) if self.has("random") else self

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        columns = super().tidy_columns(level)
        # One of a smooth's coefficients means nothing alone, so `smooths` tests them together.
        smoothed = self.design.smooth_columns
        columns["statistic"][smoothed] = columns["p_value"][smoothed] = np.nan
        return columns

    def other_tables(self) -> dict[str, dict[str, Any]]:
        return {"smooths": self.smooths.columns(self.design), **super().other_tables()}

    def statistics(self) -> dict[str, Any]:
        family = self.family
        found = super().statistics() | {"edf": self.edf, "df_residual": self.df_residual}
        with np.errstate(divide="ignore", invalid="ignore"):
            left = np.float64(self.deviance) / self.null_deviance
        found["deviance_explained"] = float(1 - left)
        if self.is_normal_linear:
            df_null = self.nobs - self.design.intercept
            found["r_squared"] = found["deviance_explained"]
            found["adj_r_squared"] = float(1 - left * df_null / self.df_residual)

        found |= spread_statistics(family, self.dispersion, self.is_normal_linear)
        size = self.aic_df + (family.estimates_dispersion or family.estimates_parameter)
        return found | {
            **information_criteria(self.log_likelihood, size, self.nobs),
            "deviance": self.deviance,
            "null_deviance": self.null_deviance,
            "reml": self.reml.criterion / 2,
        }

    def facts(self) -> list[tuple[str, str]]:
        family = [] if self.is_normal_linear else family_facts(self.family, self.ratio)
        method = [("Method", "REML, with Satterthwaite's df")] * bool(self.wald.satterthwaite)
        return [*super().facts(), *family, *method]

    def grids(self) -> list[Grid]:
        grids = super().grids()
        name = "F" if np.isfinite(self.wald.df) else "chi-squared"
        columns = self.smooths.columns(self.design)
        headed = {name if key == "statistic" else key: own for key, own in columns.items()}
        caption = "Smooths, with tests that each is zero. An edf of 1 is a straight line."
        grids.insert(len(grids) - self.has("random"), Grid(headed, caption))
        return grids

    def closing(self) -> list[tuple[str, str]]:
        found = self.statistics()
        df = f"on {self.df_residual:,.1f} degrees of freedom"
        explained = f"{found['deviance_explained']:.1%}"
        if self.is_normal_linear:
            r_squared = f"{number(found['r_squared'])}, adjusted "
            lines = [
                ("Residual SD", f"{number(found['sigma'])} {df}"),
                ("R²", r_squared + number(found["adj_r_squared"])),
            ]
        else:
            lines = [("Deviance", f"{number(self.deviance)} {df} ({explained} explained)")]
        if "dispersion" in found:
            lines.append(("Dispersion", f"{number(self.dispersion)} (Fletcher)"))
        lines += theta_facts(self.family)
        if not np.isnan(self.log_likelihood):
            lines.append(("AIC, BIC", f"{number(found['aic'])}, {number(found['bic'])}"))
        return lines


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GamClassModel(GamModel, ClassModel):
    """An additive model of the positive class, or of successes in a number of trials."""
