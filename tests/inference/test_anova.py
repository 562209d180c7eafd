"""Comparing nested fits, and testing the terms of one."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import design_matrix, in_batches, mixed, quietly, r_answers, reference_file, textbook

import betahat as bh

R = r_answers("inference")
LINEAR, BINARY = "y ~ x + z*g + h", "b ~ x + z*g"
FITS = {
    "weighted": (LINEAR, {"weights": "w"}),
    "no_intercept": ("y ~ 0 + g + x*z", {}),
    "aliased": ("y ~ h + region + x", {}),
    "binary": (BINARY, {}),
    "grouped": ("s ~ x + z*g", {"trials": "m"}),
    "three": ("three ~ x + z*g", {}),
}


def fits(*formulas, **options):
    with quietly():
        return [bh.fit(formula, mixed(), **options) for formula in formulas]


def assert_table(found, expected, rtol=1e-8):
    assert_allclose(found.to_numpy(), np.array(expected, float), rtol=rtol)


@pytest.mark.parametrize(("name", "kept"), [("newspaper", "TV + radio"), ("radio_newspaper", "TV")])
def test_textbook_f_tests(name, kept):
    entry = textbook()["advertising"][f"f_test_drop_{name}"]
    data = pl.read_csv(reference_file("advertising.csv"))
    big = bh.ols("sales ~ TV + radio + newspaper", data)
    table = bh.anova(bh.ols(f"sales ~ {kept}", data), big)
    expected = pytest.approx((entry["f"], entry["p_value"], *entry["df"]), rel=1e-8, abs=0)
    assert table.select("statistic", "p_value", "df", "df_residual").row(1) == expected
    wald = big.test(*name.split("_"))
    assert (wald.statistic, wald.p_value, wald.df, wald.df_residual) == expected


@pytest.mark.parametrize("by_spans", [False, True])
def test_nested_fits_match_r_in_any_order(by_spans):
    def anova(*formulas, **options):
        data = in_batches(mixed(), 150) if by_spans else None
        return bh.anova(*fits(*formulas, **options), data=data)

    assert_table(anova("y ~ x + g", LINEAR, "y ~ x"), R["models"]["plain"])
    assert_table(anova(BINARY, "b ~ x"), R["models"]["binary"])
    assert anova("three ~ x", "three ~ x + z*g")[1, 3] == pytest.approx(R["models"]["three"])
    for name, big in [("hc3", LINEAR), ("hc3_cubic", "y ~ poly(x, 3)")]:
        assert anova("y ~ x", big, vcov="HC3").row(1)[3:] == pytest.approx(R["models"][name])


@pytest.mark.parametrize("case", R["terms"])
def test_term_tables_match_r(case):
    name, kind = case.split()
    formula, options = FITS[name]
    data = None if name in ("weighted", "no_intercept") else mixed()
    found = bh.anova(*fits(formula, **options), kind=kind, data=data).drop("term")
    expected = np.array(R["terms"][case], float)
    expected[expected[:, 0] == 0, 1] = 0  # car leaves the sum of no squares blank
    assert_table(found, expected, 1e-4 if name == "three" else 1e-7)


def test_robust_term_tables_are_wald_tests():
    (fit,) = fits(LINEAR, vcov="HC3")
    assert_table(
        bh.anova(fit, kind="II")[:5].select("df", "statistic", "p_value"), R["robust_terms"]
    )
    (fit,) = fits("b ~ x + g", cluster="firm")
    assert bh.anova(fit)["statistic"][-1] == pytest.approx(fit.test("g").statistic)


@pytest.mark.parametrize("response", ["y", "b"])
@pytest.mark.parametrize("start", ["1", "0"])
def test_sequential_table_is_the_chain_of_fits(response, start):
    terms = [f"{start} + offset(u)", "x", "I(2*x)", "h", "region", "poly(z, 2)", "h:x"]
    chain = fits(*(f"{response} ~ " + " + ".join(terms[:k]) for k in range(2, 8)))
    by_terms = bh.anova(chain[-1], data=mixed())[1:6].select("df", "statistic", "p_value")
    assert_table(bh.anova(*chain)[1:].select(by_terms.columns), by_terms.to_numpy(), 1e-6)


def test_a_separated_term_has_a_likelihood_ratio():
    data = mixed().with_columns(b=pl.when(g="c").then(1).otherwise("b"))
    with quietly():
        small, big = bh.logit("b ~ x", data), bh.logit("b ~ x + g", data)
    gain = small.deviance - bh.logit("b ~ x + g", data.filter(pl.col("g") != "c")).deviance
    assert bh.anova(small, big)["statistic"][1] == pytest.approx(gain)
    assert bh.anova(big, data=data, kind="II")["statistic"][1] == pytest.approx(gain)


RIGHT_SIDES = [
    *("1", "0 + x", "x", "scale(x)", "x + I(x^2)", "poly(x, 2)", "poly(x, 3)", "0 + poly(x, 3)"),
    *("ns(x, 3)", "bs(x, 4)", "g", "0 + g", "C(g, ref='b') + x", "g*x", "x:g", "0 + x:g", "x:z"),
    *("z*x", "poly(x, 2):z", "poly(x, 2)*g", "g:region", "g*region", "0 + x + g:region"),
]


def test_formulas_show_nesting_just_when_the_columns_do():
    every = fits(*(f"y ~ {side}" for side in RIGHT_SIDES))
    columns = {}
    for fit in every:
        with fit._model.training_rows(mixed()) as rows:
            columns[fit] = design_matrix(rows)
    rank = {fit: np.linalg.matrix_rank(columns[fit]) for fit in every}
    for small in every:
        for big in (fit for fit in every if rank[fit] > rank[small]):
            nested = np.linalg.matrix_rank(np.hstack([columns[small], columns[big]])) == rank[big]
            for data in (None, mixed()):
                if nested:
                    assert bh.anova(small, big, data=data)["df"][1] == rank[big] - rank[small]
                else:
                    with pytest.raises(bh.BetahatError, match="not nested"):
                        bh.anova(small, big, data=data)


def test_wald_tests_from_names_agree_with_those_from_spans():
    every, answered = fits(*(f"y ~ {side}" for side in RIGHT_SIDES), vcov="HC1"), 0
    for pair in combinations(every, 2):
        try:
            by_names = bh.anova(*pair)
        except bh.BetahatError as error:
            assert "data=" in str(error)
            continue
        assert_table(by_names, bh.anova(*pair, data=mixed()).to_numpy(), 1e-6)
        answered += 1
    assert answered > 30


@pytest.mark.parametrize("vcov", ["classical", "HC1"])
def test_data_shows_nesting_that_formulas_cannot(vcov):
    small, big = fits("y ~ I(x + z)", "y ~ x + z", vcov=vcov)
    with pytest.raises(bh.BetahatError, match="pass data="):
        bh.anova(small, big)
    found = bh.anova(small, big, data=mixed())["statistic"][1]
    assert found == pytest.approx(big.test("x = z").statistic)


def test_refusals():
    data = mixed()
    line, chance = bh.ols("y ~ x", data), bh.logit("b ~ x", data)
    for given, message in [
        ([], "needs a fit"),
        ([line, data], "as data="),
        ([chance], "Pass data="),
        ([chance, bh.ols("b ~ x + z", data)], "different models"),
        ([chance, bh.logit("b ~ x + z", data, positive=0)], "positive classes"),
        ([line, bh.ols("exp(y) ~ x + z", data)], "different responses"),
        ([line, bh.ols("y ~ x + z + offset(u)", data)], "different offsets"),
        ([line, bh.ols("y ~ x + z", data[1:])], "400 rows and 399 rows"),
        ([line, bh.ols("y ~ x + z", data, weights="w")], "weights differ"),
        ([line, bh.ols("y ~ x + z", data.with_columns(x="u"))], "values of 'x'"),
        (
            [line, bh.ols("y ~ x + u", data.with_columns(pl.col("x").reverse()))],
            "values of 'x' differ",
        ),
        ([bh.ols("y ~ 1", data, vcov="HC3"), line], "same vcov"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.anova(*given)
    assert bh.anova(line, bh.ols("y ~ x + z", data.reverse()))["df"].to_list() == [None, 1]
