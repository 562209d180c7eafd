"""The table of coefficients, and what the summary of a linear model says of its factors."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from betahat.base.arrays import Ints
from betahat.base.display import Grid, number
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.design import Encoding
from betahat.design.variables import Variable
from betahat.families.family import Family
from betahat.formula import Call
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.vcov.covariance import Covariance
from betahat.vcov.wald import estimates_grid

_MOST_LEVELS_SHOWN = 20  # past this many columns, a summary gives a factor one line


def baselines(
    design: Encoding, name: Callable[[Variable], str] = lambda x: x.expr.text
) -> list[str]:
    """Name the level that each factor's others are compared with, as in "town = Bern"."""
    contrasted = {
        index
        for term in design.terms
        for index, full in zip(term.variables, term.full, strict=True)
        if not full
    }
    return [
        f"{name(variable)} = {label_text(variable.levels[0])}"
        for index, variable in enumerate(design.variables)
        if variable.levels and index in contrasted and not variable.sums_to_zero
    ]


def factor_facts(design: Encoding, effects: FixedEffects | None) -> list[tuple[str, str]]:
    """List the absorbed factors, the groups of random terms and the baselines."""
    facts = []
    if effects:
        sizes = zip(design.absorbed, effects.n_levels, strict=True)
        levels = (f"{factor.name} ({counted(size, 'level')})" for factor, size in sizes)
        facts.append(("Fixed effects", ", ".join(levels)))
    if groups := {term.grouping.name: len(term.grouping) for term in design.random}:
        levels = (f"{name} ({counted(size, 'level')})" for name, size in groups.items())
        facts.append(("Groups", ", ".join(levels)))
    if named := baselines(design):
        facts.append(("Baselines", ", ".join(named)))
    return facts


def marks_gaps_in(variable: Variable) -> str | None:
    """Return x, if the variable is is.na(x)."""
    expr = variable.expr
    return expr.args[0].text if isinstance(expr, Call) and expr.function == "is.na" else None


def family_facts(family: Family, ratio: str | None) -> list[tuple[str, str]]:
    """Name the family and the link, and say what exp(coefficient) is."""
    name = family.name
    if not family.estimates_parameter and not np.isnan(family.parameter):
        name += f", power {family.parameter:g}"
    article = "an" if (ratio or " ")[0] in "aeiou" else "a"
    meaning = f"; exp(estimate) is {article} {ratio}" if ratio else ""
    return [("Family", name), ("Link", family.link.name + meaning)]


def spread_statistics(family: Family, dispersion: float, is_linear: bool) -> dict[str, float]:
    """Return any column of `glance` for how responses vary about their means."""
    if is_linear:
        return {"sigma": float(np.sqrt(dispersion))}
    if family.estimates_dispersion:
        return {"dispersion": dispersion}
    return {"theta": family.parameter} if family.estimates_parameter else {}


def theta_facts(family: Family, remark: str = "") -> list[tuple[str, str]]:
    """Give the negative binomial's θ, and say what it is."""
    text = f"{number(family.parameter)}{remark} (the variance is mean + mean²/theta)"
    return [("Theta", text)] if family.estimates_parameter else []


def coefficient_grids(columns: Mapping[str, Any], covariance: Covariance) -> list[Grid]:
    """Show the columns of `tidy`, with one joint test in place of each large factor's rows.

    The columns of smooths, which have a table of their own, are left out.
    """
    coefficients = covariance.coefficients
    smoothed = coefficients.design.smooth_columns
    large = {
        item.name: coefficients.places(item.columns)
        for item in coefficients.design.layout.terms
        if any(item.n_levels + item.n_summed)
        and len(item.columns) > _MOST_LEVELS_SHOWN
        and item.columns[0] not in smoothed
    }
    rest = coefficient_grid(columns, covariance, chain(*large.values()))
    grids = [rest] if len(rest.columns["term"]) or not (large or smoothed) else []
    estimated = {name: places[~coefficients.aliased[places]] for name, places in large.items()}
    return [*grids, _joint(estimated, covariance)] if large else grids


def coefficient_grid(
    columns: Mapping[str, Any], covariance: Covariance, hidden: Iterable[int] = ()
) -> Grid:
    """Show the columns of `tidy`, less any `hidden` rows and those of smooths."""
    coefficients, df = covariance.coefficients, covariance.wald.df
    if np.isinf(df):  # z has none
        columns = {name: values for name, values in columns.items() if name != "df"}
    if left_out := [*chain(hidden, *(smooth.columns for smooth in coefficients.design.smooths))]:
        shown = np.delete(np.arange(len(coefficients.coef)), left_out)
        columns = {name: [values[j] for j in shown] for name, values in columns.items()}
    return estimates_grid(columns, df)


def _joint(terms: Mapping[str, Ints], covariance: Covariance) -> Grid:
    """Test that each term's places in `coef` are all zero."""
    wald, sizes = covariance.wald, [len(places) for places in terms.values()]
    values, p_values = zip(*map(covariance.joint_test, terms.values()), strict=True)
    each = [covariance.for_test(places) for places in terms.values()]
    columns: dict[str, Any] = {"term": list(terms), "df": sizes, **wald.df_column(sizes, each)}
    columns |= {"chi-squared" if np.isinf(wald.df) else "F": values, "p_value": p_values}
    caption = "Joint Wald tests of large factors, whose coefficients are in tidy()"
    return Grid(columns, caption)


def information_criteria(log_likelihood: float, size: float, nobs: float) -> dict[str, float]:
    """Return the log likelihood, AIC and BIC of a model with `size` parameters."""
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * size - 2 * log_likelihood,
        "bic": float(np.log(nobs)) * size - 2 * log_likelihood,
    }
