"""A clustered error needs clusters to rest on, and overall tests use the errors asked for."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly

import betahat as bh
from betahat.vcov import cluster_sums

UNIT, YEAR = np.repeat(np.arange(60), 6), np.tile(np.arange(6), 60)


def panel(n_treated, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, len(UNIT)))
    treated = 1.0 * ((n_treated > UNIT) & (YEAR > 2))
    return {"unit": UNIT, "year": YEAR, "d": treated, "x": x, "y": noise}


@pytest.mark.parametrize("n_treated", [1, 2])
@pytest.mark.parametrize(
    ("model", "response"),
    [("ols", "y"), ("poisson", "exp(y)"), ("ordinal", "I((y > 0) + (year > 4))")],
)
def test_one_or_two_treated_clusters_give_no_test(n_treated, model, response):
    with pytest.warns(bh.BetahatWarning, match="No standard error or test for 'd'"):
        fit = bh.fit(f"{response} ~ d + x", panel(n_treated), model, cluster="unit")
    assert np.isnan([fit["d"]["std_error"], fit["d"]["p_value"], fit.p_value]).all()
    assert fit.test("x = 0").p_value == pytest.approx(fit["x"]["p_value"])
    with pytest.raises(bh.BetahatError, match="too few rows or clusters"):
        fit.test("d = x")


def test_only_predictions_that_rest_on_such_a_term_lose_their_interval():
    with quietly():
        fit = bh.ols("y ~ d + x", panel(1), cluster="unit")
    with pytest.warns(bh.BetahatWarning, match="No interval for 1 row: .*two clusters"):
        low = fit.predict_interval({"d": [0, 1], "x": [0, 0]}, "confidence")["low"].to_numpy()
    assert np.isnan(low).tolist() == [False, True]


def test_a_few_treated_clusters_are_warned_of_and_many_are_not():
    with pytest.warns(bh.BetahatWarning, match=r"'d' rest on few clusters .* 5\.\d"):
        assert np.isfinite(bh.ols("y ~ d + x", panel(5), cluster="unit").std_error).all()
    assert not bh.ols("y ~ d + x", panel(30), cluster="unit").notes


def test_the_quick_count_for_a_large_factor_marks_the_same_levels(monkeypatch):
    rows = panel(30) | {"g": np.where(UNIT < 20, UNIT + 100, np.arange(len(UNIT)) % 7)}
    with quietly():
        exact = bh.ols("y ~ d + C(g)", rows, cluster="unit")
        monkeypatch.setattr(cluster_sums, "_MOST_EXACT_VALUES", 0)
        monkeypatch.setattr(cluster_sums, "_FEW_LEVELS", 5)
        monkeypatch.setattr(cluster_sums, "_MOST_COLUMNS", 0)
        quick = bh.ols("y ~ d + C(g)", rows, cluster="unit")
    assert np.isnan(exact.std_error).sum() == 20
    assert_allclose(quick.std_error, exact.std_error)


@pytest.mark.parametrize("options", [{"vcov": "HC1"}, {"cluster": "unit"}], ids=str)
@pytest.mark.parametrize("model", ["logit", "multinomial", "ordinal"])
def test_the_overall_test_is_walds_under_robust_errors(model, options):
    fit = bh.fit("y > 0 ~ d + x", panel(30), model, **options)
    slopes = [term for term in fit.terms if term[-1] in "dx"]
    assert fit.p_value == pytest.approx(fit.test(*slopes).p_value)
    assert ("Wald F" if "cluster" in options else "Wald chi-squared") in str(fit)


@pytest.mark.parametrize("model", ["ols", "poisson"])
def test_an_estimate_that_every_cluster_shares_has_no_test(model):
    rows = {"unit": UNIT, "year": YEAR, "y": np.array([1, 4, 2, 2, 4, 1])[YEAR]}
    with pytest.warns(bh.BetahatWarning, match="'year': every cluster gives the same estimate"):
        fit = bh.fit("y ~ year | unit", rows, model, cluster="unit")
    assert np.isnan(fit["year"]["p_value"])


def arms(n_in_a):
    """Three arms, of which b and c have 20 clusters each."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40 + n_in_a), 10)
    x, noise, effects = rng.normal(size=(3, len(g)))
    arm = np.where(g >= 40, "a", np.where(g % 2, "b", "c"))
    return {"g": g, "arm": arm, "x": x, "y": effects[g] + noise}


@pytest.mark.parametrize("n_in_a", [1, 2])
@pytest.mark.parametrize("vcov", ["classical", "HC3"])
@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("logit", "y > 0")])
@pytest.mark.parametrize("term", ["arm", "C(arm, ref='c')", "C(arm, contr.sum)"])
def test_each_contrast_is_judged_for_itself(term, model, response, vcov, n_in_a, tmp_path):
    rows = arms(n_in_a)
    with quietly():
        fit, from_b = (
            bh.fit(f"{response} ~ {own} + x", rows, model, cluster="g", vcov=vcov)
            for own in (term, "C(arm, ref='b')")
        )
        bh.save(fit, tmp_path / "fit.json")
        fit = bh.load(tmp_path / "fit.json")
        means = bh.means(fit, rows, "arm")
        pairs = means.pairs("none").tidy()
        low = fit.predict_interval({"arm": ["a", "b", "c"], "x": [0] * 3}, "confidence")["low"]
        effects = bh.marginal_effects(fit, rows).tidy().filter(term="x")
    for errors in (means.tidy().sort(pl.col("arm").cast(str))["std_error"], low):
        assert np.isnan(errors.to_numpy()).tolist() == [True, False, False]
    assert_allclose(np.sort(pairs["p_value"]), [from_b.tidy()["p_value"][2], np.nan, np.nan])
    assert np.isfinite(effects["std_error"].item())
    assert np.isnan(fit.p_value)
    for kind in ("II", "III"):
        p_values = bh.anova(fit, kind=kind)["p_value"].to_numpy()
        assert np.isnan(p_values[:2]).tolist() == [True, False]


def test_a_refused_joint_test_names_only_the_coefficient_at_fault():
    with quietly():
        fit = bh.ols("y ~ C(arm, ref='b') + x", arms(1), cluster="g")
    with pytest.raises(bh.BetahatError, match=r"behind [^[]*\[a\].: what"):
        fit.test(*fit.terms[1:])


def test_a_mean_of_clusters_own_levels_has_no_error():
    rows = panel(30)
    with quietly():
        fit = bh.ols("y ~ x + C(unit)", rows, cluster="unit")
        assert np.isnan(bh.means(fit, rows, at={"x": [0]}).std_error).all()
    assert np.isfinite(fit["x"]["std_error"])


def test_the_jackknife_is_given_for_a_skewed_predictor():
    rows = panel(30) | {"x": np.exp(np.random.default_rng(0).normal(size=60))[UNIT]}
    rows["x"][UNIT == 0] = 30
    with pytest.warns(bh.BetahatWarning, match="skewed predictor .* vcov='HC3'"):
        assert np.isnan(bh.ols("y ~ x", rows, cluster="unit")["x"]["std_error"])
    fit = bh.ols("y ~ x", rows, cluster="unit", vcov="HC3")
    slopes = [np.polyfit(rows["x"][g != UNIT], rows["y"][g != UNIT], 1)[0] for g in range(60)]
    assert fit["x"]["std_error"] == pytest.approx(np.linalg.norm(slopes - fit.coef[1]))
    assert fit.test("x").p_value == pytest.approx(fit.p_value)


@pytest.mark.parametrize("formula", ["y ~ d + x | unit + year", "y ~ d + x + C(unit) + C(year)"])
@pytest.mark.parametrize("n_treated", [1, 2, 3])
def test_the_jackknife_is_withheld_where_two_clusters_identify_it(formula, n_treated):
    with quietly():
        fit = bh.ols(formula, panel(n_treated), cluster="unit", vcov="HC3")
    assert np.isnan(fit["d"]["std_error"]) == (n_treated < 3)
    assert np.isfinite(fit["x"]["std_error"])


@pytest.mark.parametrize("vcov", ["classical", "HC3"])
@pytest.mark.parametrize("family", ["ols", "quasipoisson"])
def test_whether_there_is_a_joint_test_does_not_depend_on_the_coding(family, vcov):
    options = {"model": "ols"} if family == "ols" else {"model": "glm", "family": family}
    n_with_a_lost_coefficient = 0
    for seed in range(12):
        rng, g = np.random.default_rng(seed), np.arange(160) // 8
        x, arm = rng.lognormal(0, 0.9, 160), rng.choice(list("abc"), 160)
        rows = {"g": g, "x": x, "arm": arm, "y": rng.poisson(np.exp(np.minimum(0.5 * x, 5)))}
        with quietly():
            fits = [
                bh.fit(f"y ~ x * {term}", rows, cluster="g", vcov=vcov, **options)
                for term in ("arm", "C(arm, ref='b')", "C(arm, ref='c')", "C(arm, contr.sum)")
            ]
        assert_allclose([fit.statistic for fit in fits], fits[0].statistic, rtol=1e-5)
        n_with_a_lost_coefficient += any(np.isnan(fit.std_error).any() for fit in fits)
    assert n_with_a_lost_coefficient or vcov == "HC3"


@pytest.mark.parametrize("unit", [1e-100, 1e-16, 1e30])
def test_the_scale_of_the_weights_does_not_decide_whether_there_is_a_test(unit):
    rows = panel(30) | {"w": np.full(len(UNIT), unit), "year": YEAR, "same": YEAR % 4}
    fit = bh.poisson("exp(y) ~ d + x", rows, weights="w", cluster="unit")
    plain = bh.poisson("exp(y) ~ d + x", rows, cluster="unit")
    assert_allclose([*fit.std_error, fit.p_value], [*plain.std_error, plain.p_value], rtol=1e-6)
    with pytest.warns(bh.BetahatWarning, match="every cluster gives the same estimate"):
        bh.poisson("same ~ year", rows, weights="w", cluster="unit")


@pytest.mark.parametrize("model", ["ols", "poisson"])
@pytest.mark.parametrize(("n_treated", "phrase"), [(2, "No standard error"), (5, "as few as")])
def test_products_and_sums_over_rows_judge_clusters_alike(monkeypatch, model, n_treated, phrase):
    rows = panel(n_treated) | {"g": np.arange(len(UNIT)) % 7}
    notes = []
    for by_products in (True, False):
        monkeypatch.setattr(
            cluster_sums.PartialLeverages, "needs_products", lambda *_, x=by_products: x
        )
        with quietly():
            notes.append(bh.fit("exp(y) ~ d + x + C(g)", rows, model, cluster="unit").notes)
    assert notes[0] == notes[1]
    assert phrase in notes[0][0]
