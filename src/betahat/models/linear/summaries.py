"""What the summary of a linear model says of its factors."""

from collections.abc import Callable, Mapping

import numpy as np

from betahat.arrays import Ints
from betahat.design import Design
from betahat.display import Grid
from betahat.levels import label_text
from betahat.models.linear.wald import statistic_and_p


def baselines(design: Design) -> list[str]:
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


def joint_tests(terms: Mapping[str, Ints], statistic: Callable[[Ints], float], df: float) -> Grid:
    """Test that each term's places in `coef` are all zero, given what finds chi-squared."""
    rows = []
    for name, places in terms.items():
        rows.append((name, len(places), *statistic_and_p(statistic(places), len(places), df)))
    headings = ("term", "df", "chi-squared" if np.isinf(df) else "F", "p_value")
    caption = "Joint Wald tests of large factors, whose coefficients are in tidy()"
    return Grid(dict(zip(headings, zip(*rows, strict=True), strict=True)), caption)
