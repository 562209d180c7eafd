"""What the summary of a linear model says of its factors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from betahat.base.arrays import Ints
from betahat.base.display import Grid
from betahat.base.levels import label_text
from betahat.design import Encoding
from betahat.vcov.wald import Wald


def baselines(design: Encoding) -> list[str]:
    """Name the level that each factor's others are compared with, as in "town = Bern"."""
    contrasted = {
        index
        for term in design.terms
        for index, full in zip(term.variables, term.full, strict=True)
        if not full
    }
    return [
        f"{variable.expr.text} = {label_text(variable.levels[0])}"
        for index, variable in enumerate(design.variables)
        if variable.levels and index in contrasted and not variable.sums_to_zero
    ]


def joint_tests(terms: Mapping[str, Ints], statistic: Callable[[Ints], float], wald: Wald) -> Grid:
    """Test that each term's places in `coef` are all zero, given what finds chi-squared."""
    sizes = [len(places) for places in terms.values()]
    values, p_values = zip(*map(wald.test, map(statistic, terms.values()), sizes), strict=True)
    columns: dict[str, Any] = {"term": list(terms), "df": sizes, **wald.df_column(sizes)}
    columns |= {"chi-squared" if np.isinf(wald.df) else "F": values, "p_value": p_values}
    caption = "Joint Wald tests of large factors, whose coefficients are in tidy()"
    return Grid(columns, caption)
