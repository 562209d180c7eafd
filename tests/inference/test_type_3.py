"""Type III tests put numbers at their means, and say so."""

import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh

AUTO = bh.example("auto")


@pytest.mark.parametrize("options", [{}, {"weights": "cylinders"}, {"vcov": "HC3"}], ids=str)
@pytest.mark.parametrize("terms", ["year * C(origin)", "year * weight", "ns(year, 2) * C(origin)"])
def test_neither_the_origin_of_a_number_nor_giving_the_rows_matters(terms, options):
    moved = AUTO.with_columns(pl.col("year") + 1900, pl.col("weight") - 3000)
    plain, shifted = (bh.ols(f"mpg ~ {terms}", rows, **options) for rows in (AUTO, moved))
    expected = bh.anova(plain, kind="III", data=AUTO)["statistic"]
    assert_allclose(bh.anova(shifted, kind="III")["statistic"], expected, rtol=1e-6)


def test_the_table_says_where_each_term_is_tested():
    table = bh.anova(bh.ols("mpg ~ year * C(origin)", AUTO), kind="III")
    assert table["at"].to_list() == [None, "mean year = 75.98", None, None]


def test_a_fit_that_does_not_hold_the_means_asks_for_its_rows():
    fit = bh.poisson("horsepower ~ year * C(origin)", AUTO, vcov="HC0")
    with pytest.raises(bh.BetahatError, match=r"'year'\. Pass data="):
        bh.anova(fit, kind="III")


def test_type_1_is_sequential():
    fit = bh.ols("mpg ~ year + weight", AUTO)
    assert bh.anova(fit, kind="I").equals(bh.anova(fit))
