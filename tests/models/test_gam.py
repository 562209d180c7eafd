"""Additive models. Most of mgcv's answers are tested apart."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import in_batches, quietly, r_answers, standard_table

import betahat as bh
from betahat.base import tolerances, tuning


def waves(n, frequency, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=(2, n))
    curve, g = np.sin(frequency * x), rng.choice(["a", "b"], n)
    columns = {"x": x, "z": z, "g": g, "y": curve + rng.normal(0, 0.5, n)}
    columns["event"] = rng.uniform(size=n) < 1 / (1 + np.exp(-2 * curve))
    columns["y_by"] = np.where(g == "a", curve, x) + rng.normal(0, 0.5, n)
    return pl.DataFrame(columns)


def test_a_straight_smooth_is_least_squares():
    x = np.linspace(0, 1, 60)
    data = {"x": x, "y": 0.5 * x + np.tile([1, -1, -1, 1], 15)}
    smooth, line = bh.gam("y ~ s(x)", data), bh.ols("y ~ x", data)
    _, edf, statistic, p_value = smooth.smooths().row(0)
    assert_allclose([edf, statistic, p_value], [1, line.statistic, line.p_value], rtol=1e-3)
    for name in ("aic", "adj_r_squared", "sigma", "df_residual"):
        assert_allclose(smooth.glance()[name], line.glance()[name], rtol=1e-3)


def test_leverages_add_up_to_the_effective_degrees_of_freedom():
    data = waves(200, 6)
    for response, family in [("y", "gaussian"), ("event", "binomial")]:
        fit = bh.gam(f"{response} ~ s(x) + s(z) + g", data, family)
        traces = [fit.augment(data)["hat"].sum(), fit.smooths()["edf"].sum() + 2]
        assert_allclose(traces, fit.edf, rtol=1e-5)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("cost", "gamma")])
def test_counts_and_batches_change_nothing(response, family):
    data = standard_table("curves").head(150).with_columns(n=pl.int_range(150) % 3 + 1)
    repeated = data[np.repeat(np.arange(150), data["n"])]
    formula = f"{response} ~ s(x1) + s(x2, cyclic=TRUE) + g"
    fits = (
        bh.gam(formula, data, family, counts="n"),
        bh.gam(formula, in_batches(repeated, 70), family),
    )
    assert_allclose(*(fit.smooths().drop("term").to_numpy() for fit in fits), rtol=1e-3)
    assert_allclose(*(fit.glance().to_numpy() for fit in fits), rtol=1e-4)


def test_units_change_nothing():
    data = waves(200, 6)
    moved = data.with_columns(x=pl.col("x") * 1e5 + 1.7e9, y=pl.col("y") * 1e-7 + 1e-2)
    found = [bh.gam("y ~ s(x) + s(z)", own).smooths().drop("term") for own in (data, moved)]
    assert_allclose(*found, rtol=1e-3)


def test_a_line_in_front_leaves_the_smooth_only_the_bends():
    data = waves(300, 6).with_columns(y=pl.col("y") + 5 * pl.col("z"))
    with quietly():
        split = bh.gam("y ~ x + z + s(x) + s(z)", data)
    whole = bh.gam("y ~ s(x) + s(z)", data)
    assert_allclose(split.predict(data), whole.predict(data), atol=1e-3)
    assert_allclose(split.smooths()["edf"] + 1, whole.smooths()["edf"], atol=1e-2)
    assert (whole.smooths()["p_value"] < 1e-10).all()
    assert (split.smooths()["p_value"] < 0.01).to_list() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("term", ["s(z)", "s(z, cyclic=TRUE)"])
def test_a_smooth_of_noise_is_rejected_at_about_the_nominal_rate(term):
    fits = (bh.gam(f"y ~ s(x) + {term}", waves(150, 6, seed)) for seed in range(250))
    rejected = sum(fit.smooths()["p_value"][1] < 0.05 for fit in fits)
    assert stats.binomtest(rejected, 250, 0.05).pvalue > 0.005


def test_the_summary_shows_curves_and_not_their_coefficients():
    fit = bh.gam("y_by ~ g + s(x, k=15, by=g)", waves(200, 6))
    text = str(fit)
    assert "s(x):g[b]" in text
    assert "[1]" not in text
    assert "Joint" not in text
    assert fit.tidy()["p_value"].is_finite().sum() == 2


@pytest.mark.parametrize(
    ("formula", "family", "stiff"),
    [
        ("y ~ s(x{}) + s(z)", "gaussian", "s(x)"),
        ("event ~ s(x{})", "binomial", "s(x)"),
        ("y_by ~ g + s(x{}, by=g)", "gaussian", "s(x):g[a]"),
    ],
)
def test_check_finds_too_small_a_k_until_its_advice_is_taken(formula, family, stiff):
    data = waves(800, 30)
    found = bh.check(bh.gam(formula.format(""), data, family), data)
    [finding] = [own for own in found.findings if own.kind in ("small_k", "curvature")]
    assert (finding.kind, finding.columns) == ("small_k", (stiff,))
    assert "k = 30" in finding.advice
    assert bh.check(bh.gam(formula.format(", k=30"), data, family), data).kinds == []


def test_check_offers_a_smooth_for_a_term_that_curves():
    data = waves(300, 6)
    assert "s(x), in gam" in bh.check(bh.ols("y ~ x", data), data).findings[0].advice
    assert bh.check(bh.gam("y ~ x + s(z)", data), data).findings[0].advice == "Try s(x)."
    assert bh.check(bh.gam("y ~ s(x) + s(z)", data), data).kinds == []


def test_a_saved_fit_keeps_its_smooths(tmp_path):
    data = standard_table("curves")
    fit = bh.gam("event ~ s(x2, by=g) + g + (1 | site)", data, "binomial")
    bh.save(fit, tmp_path / "fit.betahat")
    loaded = bh.load(tmp_path / "fit.betahat")
    assert str(loaded) == str(fit)
    assert loaded.predict_interval(data).equals(fit.predict_interval(data))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "needs a smooth term.*ols or glm"),
        ("y ~ x + (1 | g)", {}, "needs a smooth term.*mixed"),
        ("y ~ s(x) + z - s(x)", {}, "needs a smooth term"),
        ("y ~ s(x)^2", {}, r"write I\(x\^2\)"),
        ("y ~ s(x, k=60)", {}, "only 50 distinct values"),
        ("y ~ s(x)", {"family": "poisson"}, "zero or more"),
        ("event ~ s(x)", {"family": "binomial", "weights": "z"}, "sampling weights"),
        ("I(x > 0.5) ~ s(x)", {"family": "binomial"}, "[Ss]eparat"),
    ],
)
def test_refusals_name_the_cause(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.gam(formula, waves(50, 6), **options)


def test_a_smooth_that_no_row_informs_has_no_test():
    data = waves(100, 6).with_columns(dose=0.0)
    with quietly():
        fit = bh.gam("y ~ s(x) + s(z, by=dose)", data)
    assert_allclose(fit.smooths().row(1)[1:], [0, np.nan, np.nan], atol=1e-9)
    assert_allclose(fit.predict(data), bh.gam("y ~ s(x)", data).predict(data), atol=1e-5)


def test_hypotheses_are_for_the_ordinary_terms():
    fit = bh.gam("y ~ s(x) + z", waves(100, 6))
    assert_allclose(fit.test("z").p_value, fit["z"]["p_value"])
    with pytest.raises(bh.BetahatError, match=r"smooths\(\) tests the whole curve"):
        fit.test("s(x)")


def test_terms_that_vary_between_groups_are_tested_against_the_groups():
    rng, g = np.random.default_rng(0), np.arange(120) // 20
    x, dose = np.tile(np.linspace(0, 1, 20), 6), np.array([0.0, 0, 1, 1, 2, 2])
    y = np.sin(6 * x) + 3 * np.array([1, -1, 2, 0, 3, 1])[g] + rng.normal(size=120)
    data, means = {"x": x, "g": g, "dose": dose[g], "y": y}, y.reshape(6, 20).mean(axis=1)
    exact = bh.ols("y ~ dose", {"dose": dose, "y": means})["dose"]["p_value"]
    term = bh.gam("y ~ s(x) + dose + (1 | g)", data)["dose"]
    assert_allclose([term["df"], term["p_value"]], [4, exact], rtol=1e-3)
    straight = bh.gam("y ~ s(x) + s(dose, k=3) + (1 | g)", data).smooths()
    assert_allclose(straight["p_value"][1], exact, rtol=1e-3)


def test_a_smooth_by_a_number_fits_as_mgcvs():
    case, data = r_answers("gam_others")["by_number"], standard_table("curves")
    fit = bh.gam(case["formula"], data)
    centre, _, high = fit.predict_interval(data[case["rows"]], "confidence").to_numpy().T
    assert_allclose(centre, case["link"], 1e-6)
    assert_allclose((high - centre) / stats.t.ppf(0.975, fit.df_residual), case["link_error"], 1e-5)
    assert_allclose([fit.edf, fit.aic], [case["edf"], case["aic"]], atol=0.01)


@pytest.mark.parametrize("case", r_answers("gam_others")["anova"], ids=lambda case: case["family"])
def test_anova_of_two_fits_is_mgcvs(case):
    data = standard_table("curves")
    small, big = (bh.fit(own, data, family=case["family"]) for own in case["formulas"])
    last = bh.anova(big, small).row(1, named=True)
    assert_allclose([last["df"], last["p_value"]], [case["df"], case["p_value"]], rtol=0.03)


def test_anova_finds_nothing_in_a_straight_smooth_and_refuses_what_it_cannot_test():
    data = waves(200, 0.1)
    line, smooth = bh.ols("y ~ x", data), bh.gam("y ~ s(x)", data)
    assert smooth.edf < 2.001
    assert bh.anova(line, smooth)["p_value"][1] > 0.99
    for other, cause in [("y ~ s(z)", "not nested"), ("y ~ s(x) + (1 | g)", "has random terms")]:
        with pytest.raises(bh.BetahatError, match=cause):
            bh.anova(smooth, bh.gam(other, data))


def test_aic_is_the_same_in_runs_of_columns(monkeypatch):
    data, formula = waves(200, 6), "y ~ g + s(x, by=g) + s(z)"
    expected = bh.gam(formula, data).aic
    monkeypatch.setattr(tuning, "BLOCK_VALUES", 400)
    assert_allclose(bh.gam(formula, data).aic, expected, rtol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("exp(y)", "quasipoisson")])
def test_a_level_of_two_rows_keeps_a_moderate_penalty(response, family, seed):
    data = waves(200, 6, seed)
    data = data.with_columns(pl.when(pl.int_range(200) > 1).then("g").otherwise(pl.lit("rare")))
    fit = bh.gam(f"{response} ~ g + s(x, by=g)", data, family)
    assert fit.std_error.max() < 1e3


def test_a_smooth_that_no_row_informs_may_stand_beside_random_terms():
    data = standard_table("curves").with_columns(dose=0.0)
    with quietly():
        fit = bh.gam("y_site ~ s(x1) + s(x2, by=dose) + (1 | site)", data)
    expected = bh.gam("y_site ~ s(x1) + (1 | site)", data)
    assert_allclose(fit["Intercept"]["df"], expected["Intercept"]["df"], rtol=1e-4)


def test_a_large_theta_is_not_taken_for_poisson():
    rng, theta = np.random.default_rng(0), 2000
    x = rng.uniform(size=600)
    mean = 1000 * np.exp(np.sin(3 * x))
    data = {"x": x, "y": rng.negative_binomial(theta, theta / (theta + mean))}
    smooth, line = (
        model(formula, data, family="negative_binomial")
        for model, formula in ((bh.gam, "y ~ s(x)"), (bh.glm, "y ~ sin(3 * x)"))
    )
    assert_allclose(smooth.theta, line.theta, rtol=0.1)


def test_a_smooth_of_a_very_skewed_column_can_be_straight():
    x = np.exp(np.linspace(-7, 7, 60))
    data = {"x": x, "y": x / 100 + np.tile([1, -1, -1, 1], 15)}
    assert bh.gam("y ~ s(x)", data).smooths()["edf"].item() < 1 + 1e-5


def test_a_test_shows_fractional_df_to_two_decimals():
    result = bh.gam("mpg ~ s(weight) + year", "example:auto").test("year")
    assert result.df_residual % 0.01
    assert f" and {result.df_residual:.2f} df" in str(result)


@pytest.mark.parametrize(("family", "seed"), [("negative_binomial", 5), ("gamma", 19)])
def test_a_large_fit_finds_a_faint_bend_that_its_first_guess_hides(family, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, u, v = rng.random((3, 8000))
    mean = np.exp(1 + np.sin(6 * x) * 0.5 + 0.3 * u)
    counts, costs = rng.negative_binomial(20, 20 / (20 + mean)), rng.gamma(0.5, mean)
    y = costs if family == "gamma" else counts
    data, formula = {"x": x, "u": u, "v": v, "y": y}, "y ~ s(x) + s(u) + s(v)"
    expected = bh.gam(formula, data, family, link="log").smooths()["edf"]
    monkeypatch.setattr(tolerances, "LARGE_FIT_ROWS", len(y))
    found = bh.gam(formula, data, family, link="log").smooths()["edf"]
    assert expected[1] > 1.1
    assert_allclose(found, expected, rtol=2e-4)
