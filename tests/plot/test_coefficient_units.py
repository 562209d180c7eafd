"""A plot of coefficients warns of their units only where those differ."""

import pytest
from matplotlib.text import Text

import betahat as bh


@pytest.mark.parametrize(
    ("terms", "differ"),
    [
        ("C(year)", False),
        ("weight:C(year)", False),
        ("weight + C(year)", True),
        ("weight + year", True),
    ],
)
def test_levels_of_a_factor_are_comparable(terms, differ):
    figure = bh.plot.coefficients(bh.ols(f"mpg ~ {terms}", "example:auto"))
    assert any("comparable" in text.get_text() for text in figure.findobj(Text)) == differ
