"""Wald tests of hypotheses written as text."""

import numpy as np
import polars as pl
import pytest
from support import mixed, quietly, r_answers

import betahat as bh


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("plain", "y ~ x + z*g + h", {}),
        ("hc3", "y ~ x + z*g + h", {"vcov": "HC3"}),
        ("binary", "b ~ x + z*g", {}),
    ],
)
def test_matches_car(name, formula, options):
    found = bh.fit(formula, mixed(), **options).test("2*x - z = 1", "g[b] = g[c]", "z:g[b]")
    assert (found.statistic, found.p_value) == pytest.approx(r_answers("inference")["test"][name])
    assert found.df == len(found.tidy()) == 3


def awkward():
    levels = {"a": "a", "b": "1 - 2", "c": "<b>x = y]"}
    data = mixed().with_columns(
        pl.col("g").replace(levels), **{"unit price": "u", "e": "w", "2": "k"}
    )
    return bh.ols("y ~ poly(x, 2) + z*g + I(z^2) + `unit price`*e + I(m == 4) + `2`", data)


def test_every_name_can_be_written_as_it_is_printed():
    for fit in (
        awkward(),
        bh.multinomial("three ~ x*g", mixed()),
        bh.multinomial("k ~ x", mixed()),
    ):
        for term, p_value in zip(fit.terms, fit.tidy()["p_value"], strict=True):
            assert fit.test(f"3*{'`2`' if term == '2' else term} = 0").p_value == pytest.approx(
                p_value
            )


@pytest.mark.parametrize(
    ("text", "multiples", "constant"),
    [
        ("poly(x,2)[1] == I(z ^ 2)", {"poly(x, 2)[1]": 1, "I(z^2)": -1}, 0),
        ("(z + `unit price`)/2 = 1e-1*e - 2", {"z": 0.5, "unit price": 0.5, "e": -0.1}, 2),
        ("-(Intercept) = log(2) + 2^2", {"Intercept": -1}, -np.log(2) - 4),
        ("`unit price`:e-z", {"unit price:e": 1, "z": -1}, 0),
    ],
)
def test_arithmetic(text, multiples, constant):
    fit = awkward()
    expected = constant + sum(fit.coef[fit.terms.index(t)] * m for t, m in multiples.items())
    assert fit.test(text).estimate[0] == pytest.approx(expected)


def test_chains_factors_and_repeats_say_the_same():
    fit = bh.ols("y ~ x + g", mixed())
    expected = bh.anova(bh.ols("y ~ x", mixed()), fit)["statistic"][1]
    repeats = ["0.1*g[b] + 0.2*g[c]", "0.3*g[b] = -0.6*g[c]", "g[b] = g[c]", "g[c] = 0", "x = x"]
    for texts in (["g"], ["g = 0"], ["g[b] = g[c] = 0"], repeats):
        found = fit.test(*texts)
        assert (found.statistic, found.df) == (pytest.approx(expected), 2)
    assert "Left out 3 equations" in str(found)


def test_an_offset_costs_no_digits():
    data = mixed().with_columns(pl.col("x").round())
    near, far = (bh.ols("y ~ x + I(x^2)", data.with_columns(pl.col("x") + s)) for s in (0, 1e6))
    for texts in (["x", "I(x^2)"], ["Intercept", "x", "I(x^2)"]):
        assert far.test(*texts).statistic == pytest.approx(near.test(*texts).statistic, rel=1e-7)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "as text"),
        ([["x = 0"]], "as text"),
        (["x = 1", "z = 1", "x + z = 3"], "contradicts"),
        (["x = x"], "nothing to test"),
        (["x*z = 0"], "not linear"),
        (["x/z = 1"], "not linear"),
        (["x/0 = 1"], "not finite"),
        (["x > 0"], "must be an equation"),
        (["x = "], "cannot be read"),
        (["2 x = 1"], "cannot be read"),
        (["g[B] = 0"], r"Did you mean 'g\[b\]'"),
        (["g[a] = g[b]"], "baseline level has none"),
        (["xz = 0"], "no coefficient 'xz'"),
        (["I(2 * x) = z"], "no estimate"),
        (["g[c] = x"], "Separation"),
        (["x", "z", "g[b]"], "too few rows or clusters"),
    ],
)
def test_refusals(texts, message):
    data = mixed().with_columns(b=pl.when(g="c").then(1).otherwise("b"))
    with quietly():
        fit = bh.logit("b ~ x + z + I(2*x) + g", data, cluster="three")
    with pytest.raises(bh.BetahatError, match=message):
        fit.test(*texts)


def test_an_interaction_written_in_another_order_is_pointed_to():
    with pytest.raises(bh.BetahatError, match=r"Did you mean 'x:g\[b\]'"):
        bh.ols("y ~ x * g", mixed()).test("g[b]:x = 0")
