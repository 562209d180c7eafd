"""Marginal effects and crude estimates, against R and against their definitions."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import in_batches, mixed, quietly, r_answers

import betahat as bh
from betahat.inference.effects.average_predictions import means_and_slopes
from betahat.results.fit import as_fit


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


@pytest.mark.parametrize(
    "right",
    [
        "t * x",
        "scale(t) + x + I(t * x)",
        "C(t) + x + t:x",
        "t + x + I((t == 1) * x)",
        "I(t > 0) * x + I(t * x)",
        "x + I((t == 1 & x > 0) * x) + t",
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_a_number_of_only_0_and_1_is_changed_from_0_to_1_wherever_it_is_read(right, dtype):
    rng = np.random.default_rng(4)
    t, x = (rng.random(600) < 0.2).astype(dtype), rng.normal(size=600)
    data = {"t": t, "x": x, "y": rng.logistic(size=600) < 3 * t + x - 2}
    with quietly():
        fit = bh.logit(f"y ~ {right}", data)
    off, on = (fit.predict_proba({"t": np.full(600, v), "x": x})[:, 1].mean() for v in (0, 1))
    found = bh.marginal_effects(fit, data).tidy().filter(pl.col("term") != "x")
    assert found.select("term", "contrast").rows() == [("t", "1 - 0")]
    assert_allclose(found["estimate"], on - off)


def test_columns_of_an_array_are_judged_apart_and_one_fraction_makes_a_slope():
    rng = np.random.default_rng(5)
    m = np.column_stack([rng.integers(0, 2, (300, 2)), rng.normal(size=300)])
    m[-1, 1] = 0.5
    data = {"m": m, "y": rng.logistic(size=300) < m.sum(axis=1)}
    fit = bh.logit("y ~ m", data)
    found = bh.marginal_effects(fit, data)
    assert found.contrasts == ("1 - 0", "slope", "slope")
    off, on = (fit.predict_proba({"m": m * [0, 1, 1] + [v, 0, 0]})[:, 1].mean() for v in (0, 1))
    assert_allclose(found.estimate[0], on - off)


@pytest.mark.parametrize("function", [bh.marginal_effects, bh.confounding, bh.check])
def test_a_caveat_follows_the_fit(function):
    model = bh.ols("y ~ x + z", mixed())._model
    fit = as_fit(model.with_note("A remark.").with_caveat("Chosen by eye."))
    shown = str(function(fit, mixed()))
    assert "Chosen by eye." in shown
    assert "A remark." not in shown


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("model", ["ols", "logit"])
def test_the_term_named_pushes_the_way_that_the_estimate_moved(model, sign):
    rng = np.random.default_rng(6)
    x, *rest = rng.normal(size=(5, 4_000))
    data = {"x": x} | dict(zip("abcd", x + np.array(rest), strict=True))
    # The largest push, of a, is outweighed by those of the other three.
    mean = sign * (-1.0 * data["a"] + 0.8 * data["b"] + 0.5 * data["c"] + 0.5 * data["d"])
    y = mean + rng.logistic(size=4_000)
    data["y"] = y > 0 if model == "logit" else y
    found = bh.confounding(bh.fit("y ~ x + a + b + c + d", data, model), data)
    assert sign * (found.crude[0] - found.adjusted[0]) > 0.3
    assert found.moved_by[0] == "b"


def test_no_term_is_named_for_an_estimate_that_did_not_move():
    data = {"a": [0, 1] * 10, "b": [0, 0, 1, 1] * 5, "y": np.random.default_rng(7).normal(size=20)}
    assert bh.confounding(bh.ols("y ~ a + b", data), data).moved_by == (None, None)


def test_a_part_of_an_interaction_is_crude_without_it():
    rng = np.random.default_rng(8)
    dose, noise = rng.normal(size=(2, 500))
    data = {"dose": dose, "ill": rng.logistic(size=500) < 2 * dose, "y": 2 * dose + noise}
    fit = bh.ols("y ~ ill * dose", data)
    found = bh.confounding(fit, data)
    alone = [bh.ols(f"y ~ {name}", data).coef[1] for name in ("ill", "dose")]
    assert_allclose(found.crude, [*alone, fit.coef[3]])
    assert (found.moved_by[0], found.moved_by[2]) == ("dose", None)
    assert "baseline" in found.notes[0]


def test_a_term_that_would_be_coded_differently_alone_has_no_crude_estimate():
    found = bh.confounding(bh.ols("y ~ x:g + x:region", mixed()), mixed())
    assert np.isnan(found.crude).tolist() == ["region" in term for term in found.terms]
    assert "coded differently" in found.notes[0]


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
def test_other_models_are_refused(function):
    with pytest.raises(bh.BetahatError, match="coefficients"):
        function(bh.lda("b ~ x", mixed()), mixed())


def test_confounding_refuses_other_rows():
    with pytest.raises(bh.BetahatError, match="training data"):
        bh.confounding(bh.ols("y ~ x + z", mixed()), mixed()[:100])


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


def test_averages_say_what_they_hold_fixed_and_which_weights_they_leave_out():
    seats = bh.example("carseats")
    precise = bh.ols("Sales ~ US * Price", seats, weights="Population")
    sampled = bh.logit("US ~ Urban * Price", seats, weights="Population")
    for fit, factor in ((precise, "US"), (sampled, "Urban")):
        means = bh.means(fit, seats, factor, average="observed")
        for text in map(str, (means, means.pairs(), bh.marginal_effects(fit, seats))):
            assert "taken as fixed" in text
            assert ("Population holds precisions" in text) == (fit is precise)


def test_means_of_a_square_root_are_said_to_be_on_its_scale():
    found = bh.means(bh.ols("sqrt(Sales) ~ US", "example:carseats"), "example:carseats", "US")
    with pytest.raises(bh.BetahatError, match=r"on the scale of sqrt\(Sales\), so leave"):
        found.tidy(exponentiate=True)


def test_imputation_is_offered_for_prediction_and_said_to_bias_estimates():
    data = {"x": [1, 2, None, 4, 5, None, 7], "y": [1, 3, 2, 5, 4, 7, 6]}
    with pytest.warns(bh.BetahatWarning, match="If the fit is only to predict, pass impute=True"):
        bh.ols("y ~ x", data)
    assert "estimates can be biased" in " ".join(bh.ols("y ~ x", data, impute=True).notes)


@quietly()
def test_effects_under_impute_leave_out_rows_with_no_absorbed_level():
    rng = np.random.default_rng(0)
    x, firm = rng.normal(size=200), [None] * 3 + rng.choice(list("abcd"), 197).tolist()
    data = pl.DataFrame({"x": x, "firm": firm, "y": rng.poisson(np.exp(1 + x / 2))})
    found = bh.marginal_effects(bh.ols("y ~ x | firm", data, impute=True), data)
    assert_allclose(found.estimate, bh.ols("y ~ x + firm", data[3:]).coef[1], rtol=1e-6)


def test_effects_of_a_sparse_matrix_are_those_of_a_dense_one():
    rng = np.random.default_rng(0)
    x, y = 1.0 * (rng.random((200, 3)) < 0.3), rng.random(200) < 0.5
    tables = ({"x": own, "y": y} for own in (x, sparse.csr_array(x)))
    dense, scattered = (bh.marginal_effects(bh.logit("y ~ x", own), own) for own in tables)
    assert_allclose(scattered.estimate, dense.estimate)
    assert_allclose(scattered.std_error, dense.std_error)


@pytest.mark.parametrize("n_rows", [1, 3, 37, 301])
def test_a_column_that_moves_no_row_has_an_effect_of_exactly_zero(n_rows):
    rng = np.random.default_rng(n_rows)
    x, z, w = rng.normal(size=(3, 400))
    rows = pl.DataFrame({"y": rng.poisson(np.exp(x / 2)), "x": x, "z": z, "w": w.clip(0)})
    fit = bh.poisson("y ~ poly(x, 3) + w + w:z", rows)
    for start in range(20):
        some = rows[start : start + n_rows].with_columns(w=0.0)
        effects = bh.marginal_effects(fit, some)
        assert (effects.terms[-1], effects.estimate[-1], effects.std_error[-1]) == ("z", 0, 0)


@pytest.mark.parametrize("link", ["log", "logit"])
def test_a_slope_is_the_links_own_where_a_mean_is_cut_off_or_at_its_limit(link):
    model = bh.glm("y ~ 1", {"y": [0, 0, 1]}, "binomial", link=link)._model
    eta = np.array([-1.0, 0.5 if link == "log" else -np.inf])
    means, slopes = means_and_slopes(model, eta)
    assert means[1] == (link == "log")
    assert_allclose(slopes[1], np.exp(max(eta[1], model.link.limits[0])))
