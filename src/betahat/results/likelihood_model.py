"""What models that are fitted by maximum likelihood share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number, p_text
from betahat.base.errors import counted, listing, warn
from betahat.design import Block, Rows
from betahat.design.missing.notes import indicator_advice
from betahat.design.subsets import without_terms
from betahat.families.loss import Limit
from betahat.linalg.inverse import Inverse
from betahat.results.linear_model import LinearModel, information_criteria
from betahat.results.wald_tests import wald_shares
from betahat.solvers.absorb.absorbed_glm import AbsorbedMaximum
from betahat.solvers.maximum_likelihood import Maximum
from betahat.solvers.newton import Step, moved
from betahat.solvers.separation import Separation
from betahat.vcov.sandwich import with_errors
from betahat.vcov.wald import Wald


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LikelihoodModel(LinearModel):
    """A linear model at the maximum of its likelihood."""

    log_likelihood: float  # NaN if there is none, as under a quasi family or sampling weights
    steps: tuple[Step, ...]
    weight_scale: float = 1.0  # brings sampling weights to a mean of one

    @property
    def n_parameters(self) -> int:
        """The number that AIC and BIC charge for."""
        return self.rank

    @property
    def uses_firth(self) -> bool:
        """Whether Firth's penalty was maximised with the likelihood."""
        return bool(self.options.get("firth"))

    @property
    def tests_by_deviance(self) -> bool:
        return super().tests_by_deviance and not self.uses_firth

    @property
    def path(self) -> Floats | None:
        """Each iteration's `coef`, as (steps, coefficients), if the solver kept them."""
        path = [step.coef for step in self.steps if step.coef is not None]
        return np.array(path) if path else None

    def history_columns(self) -> dict[str, Any]:
        """Return the columns of the fit's `history`."""
        by_term = () if (path := self.path) is None else zip(self.terms, path.T, strict=True)
        return {
            "iteration": range(len(self.steps)),
            "loss": [step.loss for step in self.steps],
            "decrement": [step.decrement for step in self.steps],
            "method": ["newton" if step.newton else "gradient" for step in self.steps],
            **{f"coef_{term}": values for term, values in by_term},
        }

    def separation_note(self, separation: Separation) -> str:
        """Say what separation does to the estimates, and the way out."""
        names = listing(self.separated_terms, 30) or "some of the fixed effects"
        return (
            f"Separation: {counted(separation.n_rows, 'row')} can be predicted perfectly, so there "
            f"is no finite estimate for {names}. Any other estimates come from the remaining "
            f"rows. {self.separation_remedy}"
        )

    @property
    def separation_remedy(self) -> str:
        """The way to finite estimates."""
        return "For finite ones, merge levels or drop terms."

    @property
    def _tests_by_null_deviance(self) -> bool:
        # The null deviance has no effects, unless they are conditioned away.
        return self.wald.is_classical and (not self.effects or self.design.conditional)

    @cached_property
    def overall_test(self) -> tuple[float, int, float]:
        """The statistic, degrees of freedom and p-value of all terms against the null model."""
        slopes = ~self.aliased
        slopes[self.places(range(self.design.intercept))] = False
        df = int(slopes.sum())
        if self._tests_by_null_deviance:
            with np.errstate(divide="ignore", invalid="ignore"):
                chi_squared = np.maximum(self.null_deviance - self.deviance, 0.0) / self.dispersion
        elif np.isfinite(self.coef[slopes]).all():
            chi_squared = wald_shares(self, self.contrasts[slopes]).sum()
        else:
            chi_squared = np.nan
        statistic, p_value = self.wald.test(chi_squared, df)
        return statistic, df, p_value

    def statistics(self) -> dict[str, Any]:
        size = self.n_parameters + (0 if self.design.conditional else self.n_effects)
        return super().statistics() | {
            "df_residual": self.df_residual,
            **dict(zip(("statistic", "df", "p_value"), self.overall_test, strict=True)),
            **information_criteria(self.log_likelihood, size, self.nobs),
            "deviance": self.deviance,
            "null_deviance": self.null_deviance,
        }

    def closing(self) -> list[tuple[str, str]]:
        found, wald = self.statistics(), self.wald
        left = f"{number(self.deviance)} on {self.df_residual:,} degrees of freedom"
        lines = [("Deviance", f"{left} (null {number(self.null_deviance)})")]
        if found["df"]:
            by_deviance = self._tests_by_null_deviance
            name, df = "Likelihood ratio" if by_deviance else "Wald chi-squared", ""
            if np.isfinite(wald.df):
                name = "F" if by_deviance else "Wald F"
                df = f" and {wald.df_denominator(found['df']):,.15g}"
            test = f"{number(found['statistic'])} on {found['df']:,}{df} df"
            lines.append((name, f"{test}, p {p_text(found['p_value'])}"))
        if not np.isnan(self.log_likelihood):
            lines.append(("AIC, BIC", f"{number(found['aic'])}, {number(found['bic'])}"))
        return lines


M = TypeVar("M", bound=LikelihoodModel)


def fields_of(found: Maximum, rows: Rows, n_equations: int = 1) -> dict[str, Any]:
    """Return the fields of a `LikelihoodModel` that a maximum gives. `finished` completes them."""
    basis = found.basis

    def in_centred_columns(parameters: Floats) -> list[Floats]:
        coef, extra = np.hsplit(parameters.reshape(n_equations, -1), [basis.rank])
        return [basis.to_design(coef), extra]

    limit, effects = found.limit, None
    if isinstance(found, AbsorbedMaximum):
        limit, effects = found.design_limit(), found.fixed_effects()
    elif limit:
        limit = Limit(np.hstack(in_centred_columns(limit.direction)), limit.tolerance)
    centred, extra = in_centred_columns(found.parameters)
    return {
        "design": rows.design,
        "census": rows.census,
        "notes": rows.notes,
        "coef": np.full(centred.size + extra.size, np.nan),
        "centred": centred,
        "basis": basis,
        "inference": Wald(found.inverse_information(), np.inf),
        "limit": limit,
        "deviance": max(2 * found.loss, 0.0),
        "steps": found.history,
        "effects": effects,
    }


def finished(model: M, found: Maximum, rows: Rows) -> M:
    """Work out the user's coefficients, warn of those that are not finite, and add any sandwich."""
    coef = np.where(model.aliased, np.nan, model.to_coef(found.parameters[None])[0])
    if not found.is_finite:
        coef += found.limits(model.contrasts)
    model = replace(model, coef=coef, steps=moved(model.steps, model.to_coef))
    alerts = warn(*found.basis.aliasing_notes(model.design, rows.census.n_rows))
    if found.separation:
        advice = indicator_advice(model.design, model.separated_terms)
        alerts += warn(model.separation_note(found.separation) + advice)
    if found.n_on_boundary:
        alerts += warn(
            f"The maximum is on the boundary: the {model.link.name} link takes the mean of "
            f"{counted(found.n_on_boundary, 'row')} to the end of its range. Standard errors do "
            "not apply there, and none is given. Use bootstrap, or the family's default link."
        )
        unknown = Inverse(np.full((model.rank, model.rank), np.nan))
        model = replace(model, inference=replace(model.wald, inverse=unknown))
    return with_errors(replace(model, notes=(*model.notes, *alerts)), found.working(rows))


def class_weights(rows: Rows) -> tuple[Floats, float]:
    """Return each class's total weight with weights brought to a mean of one, and that factor."""
    design = rows.design
    totals = np.array(rows.census.class_totals)
    if not design.roles.weights:
        return totals, 1.0

    def weigh(block: Block) -> Floats:
        return np.asarray(np.bincount(block.y, block.mass, len(totals)), np.float64)

    weighted = without_terms(rows).reduce(weigh)
    scale = rows.census.nobs / float(weighted.sum())
    return weighted * scale, scale
