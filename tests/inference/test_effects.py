"""Marginal effects and crude estimates, against R and against their definitions."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, mixed, quietly, r_answers

import betahat as bh


def cases(kind):
    return pytest.mark.parametrize("case", r_answers("effects")[kind], ids=lambda c: c["formula"])


def fitted(case):
    formula = case["formula"].replace("splines::", "").replace("offset(u * x)", "offset(I(u * x))")
    return bh.fit(formula, mixed(), case["model"], **dict(case["options"]))


@pytest.mark.parametrize("size", [None, 150])
@cases("effects")
def test_effects_match_r(case, size):
    found = bh.marginal_effects(fitted(case), in_batches(mixed(), size) if size else mixed())
    rtol = 1e-4 if case["model"] == "multinomial" else 1e-6  # nnet stops early
    assert_allclose(found.tidy()["estimate"], case["estimate"], rtol=rtol)
    assert_allclose(found.tidy()["std_error"], case["std_error"], rtol=rtol)


def test_effects_of_plain_terms_are_the_coefficients_whatever_the_units():
    data = mixed().with_columns(pl.col("y") + 1e9, pl.col("x") + 1e9, pl.col("z") * 1e-12)
    fit = bh.ols("y ~ x + z + g + I(u > 0)", data, cluster="firm")
    found = bh.marginal_effects(fit, data).tidy()
    assert found["contrast"].to_list()[:4] == ["slope", "slope", "b - a", "c - a"]
    for name in ("estimate", "std_error", "p_value", "conf_low"):
        assert_allclose(found[name], fit.tidy()[name][1:], rtol=1e-6)


def test_the_slope_of_a_log_over_many_orders_of_magnitude():
    rng = np.random.default_rng(0)
    x, matrix = rng.lognormal(0, 5, 200), rng.normal(size=(200, 2))
    data = {"x": x, "m": matrix, "y": np.log(x) + rng.normal(size=200)}
    fit = bh.ols("y ~ log(x) + m", data)
    expected = [fit.coef[1] * np.mean(1 / x), *fit.coef[2:]]
    assert_allclose(bh.marginal_effects(fit, data).estimate, expected, rtol=1e-7)


def test_trials_count_as_rows():
    outcomes = pl.concat(
        mixed().with_columns(b=pl.lit(value), k=count)
        for value, count in [(1, pl.col("s")), (0, pl.col("m") - pl.col("s"))]
    )
    grouped = bh.marginal_effects(bh.logit("s ~ x + g", mixed(), trials="m"), mixed())
    single = bh.marginal_effects(bh.logit("b ~ x + g", outcomes, counts="k"), outcomes)
    assert_allclose(grouped.estimate, single.estimate, rtol=1e-7)
    assert_allclose(grouped.std_error, single.std_error, rtol=1e-7)


def test_effects_that_the_data_cannot_determine_are_missing():
    data = mixed().with_columns(twice=2 * pl.col("x"))
    with quietly():
        fit = bh.ols("y ~ x + twice + z", data)
    with pytest.warns(bh.BetahatWarning, match="'x', 'twice'"):
        assert_allclose(bh.marginal_effects(fit, data).estimate, [np.nan, np.nan, fit.coef[3]])


def test_separated_effects_have_no_errors():
    data = mixed().with_columns(b=pl.col("b") * (pl.col("g") != "b"))
    with quietly():
        fit = bh.logit("b ~ x + g", data)
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        found = bh.marginal_effects(fit, data)
    assert np.isfinite(found.estimate).all()
    assert np.isnan(found.std_error).tolist() == [False, True, True]


@cases("crude")
def test_crude_estimates_match_r(case):
    fit = fitted(case)
    found = bh.confounding(fit, in_batches(mixed(), 150))
    assert_allclose(found.crude, case["estimate"], rtol=1e-7)
    assert_allclose(found.crude_std_error, case["std_error"], rtol=1e-7)
    assert_allclose(found.adjusted, fit.coef[1:])


def test_students_default_more_only_because_of_their_balance():
    fit = bh.logit("default ~ balance + income + student", "example:default")
    found = bh.confounding(fit, "example:default")
    row = found.tidy().row(2, named=True)
    assert (row["term"], row["sign_changed"], row["moved_by"]) == ("student[Yes]", True, "balance")
    assert_allclose([row["crude"], row["adjusted"]], [0.405, -0.647], atol=5e-4)
    assert "even without confounding" in " ".join(str(found).split())


def test_crude_fits_leave_out_the_rows_that_the_full_fit_dropped():
    data = mixed().with_columns(z=pl.when(pl.col("y") < 15).then("z"))
    with quietly():
        fit = bh.ols("y ~ x + z", data)
    assert_allclose(bh.confounding(fit, data).crude[0], bh.ols("y ~ x", data.drop_nulls()).coef[1])


def test_crude_fits_keep_the_coding_of_a_model_without_an_intercept():
    found = bh.confounding(bh.ols("y ~ 0 + g + x + region", mixed()), mixed())
    alone = [bh.ols(f"y ~ {right}", mixed()).coef for right in ("0 + g", "x", "region")]
    assert_allclose(found.crude, [*alone[0], alone[1][1], alone[2][1]])


def test_crude_multinomial_estimates_run_by_class():
    found = bh.confounding(bh.multinomial("three ~ x + z", mixed()), mixed()).tidy()
    assert found["class"].to_list() == ["mid", "mid", "top", "top"]
    assert_allclose(found["crude"][::2], bh.multinomial("three ~ x", mixed()).coef[1::2])


@pytest.mark.parametrize("function", [bh.confounding, bh.marginal_effects])
def test_other_models_and_other_rows_are_refused(function):
    with pytest.raises(bh.BetahatError, match="coefficients"):
        function(bh.lda("b ~ x", mixed()), mixed())
    with pytest.raises(bh.BetahatError, match="training data"):
        function(bh.ols("y ~ x + z", mixed()), mixed()[:100])


@pytest.mark.parametrize(
    ("inside", "apart"),
    [
        ("k + x + I((k >= 2) * x)", "k + x + I(k >= 2):x"),
        ("k + x + scale((k >= 2) * x)", "k + x + I(k >= 2):x"),
        ("k + x + I(k >= 2) + I((k >= 2) * x)", "k + x * I(k >= 2)"),
        ("k + x + I((!(k < 2) & u > 0) * x)", "k + x + I(k >= 2 & u > 0):x"),
    ],
)
def test_a_condition_inside_a_number_does_not_jump(inside, apart):
    data = mixed().with_columns(k=pl.int_range(pl.len()) % 5)
    found, expected = (
        bh.marginal_effects(bh.ols(f"y ~ {right}", data), data) for right in (inside, apart)
    )
    shared = len(found.terms) if "I(k >= 2) +" in inside else 2
    assert_allclose(found.estimate[:shared], expected.estimate[:shared], rtol=1e-6)
    assert_allclose(found.std_error[:shared], expected.std_error[:shared], rtol=1e-6)


def test_a_number_that_only_a_condition_reads_gets_the_change_of_that_condition():
    fit = bh.ols("y ~ I((u > 0) * x)", mixed())
    found = bh.marginal_effects(fit, mixed())
    assert found.terms == ("u > 0", "x")
    means = [mixed()["x"].mean(), (mixed()["u"] > 0).mean()]
    assert_allclose(found.estimate, fit.coef[1] * np.array(means), rtol=1e-6)


def test_a_separating_number_has_no_slope():
    data = mixed().with_columns(b=pl.col("x") > pl.col("x").median())
    with quietly():
        fit = bh.logit("b ~ x", data)
    with pytest.warns(bh.BetahatWarning, match="without a slope"):
        assert np.isnan(bh.marginal_effects(fit, data).estimate).all()


def test_a_later_factor_may_stand_in_for_the_intercept_of_crude_fits():
    found = bh.confounding(bh.ols("y ~ 0 + x + g", mixed()), mixed())
    alone = [bh.ols(f"y ~ {right}", mixed()).coef for right in ("x", "0 + g")]
    assert_allclose(found.crude, [alone[0][1], *alone[1]])
