"""Intervals for predictions and coefficients, joint regions and variance inflation."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import in_batches, mixed, quietly, r_answers, reference_file, textbook

import betahat as bh

R = r_answers("inference")
LINEAR, BINARY = "y ~ x + z*g + h", "b ~ x + z*g"


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
@pytest.mark.parametrize("name", ["intervals_full", "intervals_tv_radio"])
def test_textbook_intervals(name, kind):
    entry = textbook()["advertising"][name]
    data = pl.read_csv(reference_file("advertising.csv"))
    fit = bh.ols("sales ~ " + " + ".join(entry["at"]), data)
    found = fit.predict_interval(pl.DataFrame(entry["at"]), kind).row(0)
    assert found == pytest.approx(tuple(entry[f"{kind}95"].values()), rel=1e-10)


@pytest.mark.parametrize(
    ("name", "formula", "options", "kind"),
    [
        ("confidence", LINEAR, {"weights": "w"}, "confidence"),
        ("prediction", LINEAR, {"weights": "w"}, None),
        ("clustered", LINEAR, {"cluster": "firm"}, "confidence"),
        ("binary", BINARY, {}, None),
    ],
)
def test_prediction_intervals_match_r(name, formula, options, kind):
    with quietly():  # of few clusters
        fit = bh.fit(formula, mixed(), **options)
    found = fit.predict_interval(in_batches(mixed()[::37], 3), kind, 0.9)
    assert_allclose(found, R["intervals"][name], rtol=1e-8)


def test_a_prediction_interval_is_for_the_rows_own_weight():
    fit = bh.ols("y ~ x", mixed(), weights="w")
    with pytest.warns(bh.BetahatWarning, match="1 row without a prediction"):
        found = fit.predict_interval({"x": [50, 50, 50, np.nan], "w": [1, 0, np.nan, 1]})
    assert_allclose(found["high"][1:], [np.inf, np.nan, np.nan])
    with pytest.warns(bh.BetahatWarning, match="weight 1"):
        assert fit.predict_interval({"x": [50]}).row(0) == pytest.approx(found.row(0))
    with pytest.raises(bh.BetahatError, match="negative in row 1"):
        fit.predict_interval({"x": [50], "w": [-1]})


def test_intervals_ignore_a_large_offset():
    data = mixed().with_columns(pl.col("x").round())
    far = data.with_columns(pl.col("x") + 1e5)
    near_fit, far_fit = (bh.ols("y ~ x + I(x^2)", rows) for rows in (data, far))
    assert_allclose(far_fit.predict_interval(far), near_fit.predict_interval(data), atol=1e-6)


def separated():
    return mixed()[:60].with_columns(cut=pl.when(g="c").then(1).otherwise("b"))


def test_a_separated_row_has_a_limit_and_no_interval():
    data = separated()
    with quietly():
        found = bh.logit("cut ~ x + g", data).predict_interval(data)
    apart = data["g"] == "c"
    assert_allclose(found.filter(apart), [[1, np.nan, np.nan]] * apart.sum())
    rest = data.filter(~apart)
    assert_allclose(found.filter(~apart), bh.logit("cut ~ x + g", rest).predict_interval(rest))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("b ~ x", {"kind": "prediction"}, "kind='confidence'"),
        ("three ~ x", {"kind": "prediction"}, "needs a fit with normal errors"),
        ("y ~ x", {"kind": "mean"}, "Choose from"),
        ("y ~ x", {"level": 95}, "between 0 and 1"),
    ],
)
def test_interval_refusals(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.fit(formula, mixed()).predict_interval(mixed(), **options)


@pytest.mark.parametrize(("name", "formula"), [("plain", LINEAR), ("binary", BINARY)])
def test_region_is_cars_ellipse(name, formula):
    fit = bh.fit(formula, mixed())
    region = bh.confidence_region(fit, "x", "z")
    reach = np.array(R["region"][name]) - region.estimate
    assert region.contains(*(region.estimate + reach * (1 - 1e-6)).T).all()
    assert not region.contains(*(region.estimate + reach * (1 + 1e-6)).T).any()
    assert "95% joint" in str(region)


def test_the_boundary_is_where_the_joint_test_rejects():
    fit = bh.ols("y ~ x + z", mixed().with_columns(pl.col("x") + 1e7), cluster="firm")
    for a, b in bh.confidence_region(fit, "Intercept", "x", 0.9).tidy(7).rows():
        assert fit.test(f"Intercept = {a!r}", f"x = {b!r}").p_value == pytest.approx(0.1, rel=1e-6)
    for a, b, message in [("x", "x", "two different"), ("x", "zz", "no coefficient 'zz'")]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.confidence_region(fit, a, b)


def ends(fit, data, **options):
    return bh.profile_intervals(fit, data, **options).select("conf_low", "conf_high").to_numpy()


def test_profiles_match_r():
    few = separated()
    assert_allclose(
        ends(bh.logit("b ~ x + g", few), in_batches(few, 25)), R["profile"]["small"], 1e-6
    )
    grouped = bh.logit("s ~ x + z*g", mixed(), trials="m")
    assert_allclose(ends(grouped, mixed()), R["profile"]["grouped"], atol=1e-4)
    firth = bh.logit("cut ~ x + g", few, firth=True)
    assert_allclose(ends(firth, few), R["profile"]["firth"], rtol=1e-5)
    with quietly():
        found = ends(bh.logit("cut ~ x + g", few), few)
    assert_allclose(found, [*R["profile"]["finite"], [R["profile"]["endless"], np.inf]], rtol=1e-6)


def test_profile_under_complete_separation_bounds_the_slope():
    data = {"x": np.array([-3.0, -2, -1, 1, 2, 3]) * 1000, "y": [1, 1, 1, 0, 0, 0]}
    with quietly():
        intercept, (low, high) = ends(bh.logit("y ~ x", data), data)
    assert (*intercept, low) == (-np.inf, np.inf, -np.inf)
    # By symmetry the best intercept is zero.
    assert 2 * np.logaddexp(0, high * np.abs(data["x"])).sum() == pytest.approx(3.8414588)


def test_profile_of_a_lone_coefficient_and_of_classes():
    data = {"y": [1] * 3 + [0] * 17}
    for end in ends(bh.logit("y ~ 1", data), data, exponentiate=True)[0]:
        chance = end / (1 + end)
        ratio = 3 * np.log(0.15 / chance) + 17 * np.log(0.85 / (1 - chance))
        assert 2 * ratio == pytest.approx(3.8414588)
    # With a saturated factor, two classes' odds do not depend on the third class.
    pair = mixed().filter(pl.col("three") != "mid")
    found = ends(bh.multinomial("three ~ g", mixed()), mixed(), terms="top/g[c]")
    assert_allclose(found, ends(bh.logit("three ~ g", pair), pair, terms=["g[c]"]), rtol=1e-6)


def test_profile_refusals_and_aliasing():
    data = mixed()
    for fit, rows, message in [
        (bh.ols("y ~ x", data), data, "fit.tidy"),
        (bh.logit("b ~ x", data, vcov="HC0"), data, "HC0"),
        (bh.multinomial("three ~ x", data), data.with_columns(x="z"), "values of 'x' differ"),
        (bh.logit("b ~ x", data), data[1:], "training data"),
        (bh.logit("b ~ x", data), data.with_columns(x="z"), "values of 'x' differ"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.profile_intervals(fit, rows)
    with quietly():
        found = ends(bh.logit("b ~ x + I(2*x)", data), data)
    assert_allclose(found, [*ends(bh.logit("b ~ x", data), data), [np.nan] * 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("plain", LINEAR, {"vcov": "HC3"}),
        ("weighted", LINEAR, {"weights": "w"}),
        ("binary", BINARY, {}),
    ],
)
def test_vif_matches_car(name, formula, options):
    found = bh.vif(bh.fit(formula, mixed(), **options))
    assert_allclose(found.drop("term"), R["vif"][name], rtol=1e-7)


def test_vif_at_the_extremes():
    data = mixed().with_columns(pl.col("x").round() + 1e6)
    auxiliary = bh.ols("I(x^2) ~ x", data)
    found = bh.vif(bh.ols("y ~ x + I(x^2)", data))["vif"]
    assert_allclose(found, auxiliary._model.null_deviance / auxiliary.deviance, rtol=1e-5)
    x, z = mixed().select("x", "z").to_numpy().T
    uncentred = 1 / (1 - (x @ z) ** 2 / (x @ x) / (z @ z))
    assert_allclose(bh.vif(bh.ols("y ~ 0 + x + z", mixed()))["vif"], uncentred)
    assert bh.vif(bh.ols("y ~ 1", data)).is_empty()
    with quietly():
        assert_allclose(bh.vif(bh.ols("y ~ z + I(2*z)", data))["vif"], [1, np.inf])
        assert bh.vif(bh.logit("cut ~ x + g", separated()))["vif"].is_nan().to_list() == [0, 1]


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize(("offset", "spread"), [(20240115, 3), (1.7e9, 600)])
def test_inflation_is_exact_for_a_sparse_column_far_from_zero(offset, spread, width):
    rng = np.random.default_rng(0)
    t, noise, y = rng.normal(size=(3, 2_000))
    x, z = np.column_stack([rng.random((2_000, width)) < 0.05, offset + spread * t]), t + noise
    # Of two terms, each inflates the other by 1 / (1 - R²).
    residuals = np.linalg.lstsq(x - x.mean(axis=0), z - z.mean(), rcond=None)[1]
    fit = bh.ols("y ~ x + z", {"y": y, "x": sparse.csr_array(x), "z": z})
    assert_allclose(bh.vif(fit)["vif"], len(z) * z.var() / residuals[0], rtol=1e-8)
