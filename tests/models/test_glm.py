"""Generalised linear models give R's answers, and say so where there is no ordinary maximum."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from support import in_batches, quietly, r_answers

import betahat as bh
from betahat.families.families import FAMILIES

R = r_answers("glm")
SHELVES = ["Bad", "Medium", "Good"]


@cache
def carseats():
    return bh.example("carseats").with_columns(
        share=pl.col("Advertising") / 30,
        thirty=30,
        store=(pl.int_range(pl.len()) + 1) % 40,
        Shelf=pl.col("ShelveLoc").cast(pl.String).cast(pl.Enum(SHELVES)),
    )


def name_of(case):
    return "-".join([case["formula"].split()[0], *map(str, case["options"].values())])


@pytest.mark.parametrize("case", R["fits"], ids=name_of)
def test_r_agrees(case):
    def fitted(**more):
        return bh.glm(case["formula"], carseats(), **case["options"], **more)

    fit = fitted()
    for name in ("estimate", "std_error"):
        assert_allclose(fit.tidy()[name], case[name], rtol=1e-6, err_msg=name)
    assert_allclose(
        np.log(fit.tidy()["p_value"] + 1e-300), np.log(np.add(case["p_value"], 1e-300)), 1e-5, 1e-6
    )
    for name, value in case["glance"].items():
        assert_allclose(getattr(fit, name), np.array(value, float), rtol=1e-6, err_msg=name)
    assert getattr(fit, "dispersion", 1) == pytest.approx(case["dispersion"], rel=1e-6)
    if case["theta"]:
        assert_allclose([fit.theta, fit.theta_std_error], case["theta"], rtol=1e-6)
    rows = fit.augment(carseats())[:12]
    for name, values in case["rows"].items():
        assert_allclose(rows[name], values, rtol=1e-6, atol=1e-10, err_msg=name)
    assert_allclose(fit.predict(carseats()[:12]), case["rows"]["fitted"], rtol=1e-6)
    assert_allclose(fitted(vcov="HC0").std_error, case["HC0"], rtol=1e-6)
    assert_allclose(fitted(vcov="HC3").std_error, case["HC3"], rtol=1e-6)
    with quietly():
        assert_allclose(fitted(cluster="store").std_error, case["clustered"], rtol=1e-6)

    link, df = fit._model.link, fit._model.wald.df
    _, low, high = fit.predict_interval(carseats()[:12]).to_numpy().T
    multiple = special.ndtri(0.975) if np.isinf(df) else special.stdtrit(df, 0.975)
    assert (low < high).all()
    assert_allclose(
        abs(link.apply(high) - link.apply(low)) / (2 * multiple), case["link_error"], 1e-6
    )


@pytest.mark.parametrize(("case", "cluster"), list(zip(R["surveys"], [None, "store"], strict=True)))
@pytest.mark.parametrize("scale", [1, 1e-9, 1e6])
@pytest.mark.parametrize("model", ["logit", "multinomial", "ordinal"])
def test_sampling_weights_give_the_errors_of_svyglm(case, cluster, scale, model):
    rows = carseats().with_columns(w=pl.col("Population") * scale, US=pl.col("US") == "Yes")
    fit = bh.fit("US ~ Income + Sales", rows, model, weights="w", cluster=cluster)
    coef, errors = fit.coef, fit.std_error
    if model == "ordinal":  # whose one cutpoint is minus the intercept
        coef, errors = np.roll(coef, 1) * [-1, 1, 1], np.roll(errors, 1)
    assert_allclose([coef, errors], [case["estimate"], case["std_error"]], rtol=1e-6)
    assert np.isnan(fit.aic) and "sampling weights" in str(fit)


@pytest.mark.parametrize("case", R["ordinals"], ids=lambda case: case["link"] + case["formula"])
def test_clm_agrees(case):
    def fitted(**more):
        return bh.ordinal(case["formula"], carseats(), link=case["link"], **more)

    fit = fitted()
    assert_allclose([fit.coef, fit.std_error], [case["estimate"], case["std_error"]], rtol=1e-6)
    assert fit.aic == pytest.approx(case["aic"], rel=1e-9)
    if case["probabilities"]:
        assert_allclose(fit.predict_proba(carseats()[:12]), case["probabilities"], 1e-6, 1e-12)
        assert_allclose(fitted(vcov="HC0").std_error, case["HC0"], rtol=1e-6)
        assert_allclose(fitted(cluster="store").std_error, case["clustered"], rtol=1e-6)


def test_ordinal_never_guesses_an_order():
    text = carseats().with_columns(pl.col("Shelf").cast(pl.String))
    arrow = {
        "Shelf": text["Shelf"].to_arrow().dictionary_encode(),
        "Sales": text["Sales"].to_numpy(),
    }
    for rows in (
        text,
        text.to_pandas().astype({"Shelf": "category"}),
        text.cast({"Shelf": pl.Categorical}),
        arrow,
    ):
        with pytest.raises(bh.BetahatError, match="order="):
            bh.ordinal("Shelf ~ Sales", rows)
    with pytest.raises(bh.BetahatError, match="each class"):
        bh.ordinal("Shelf ~ Sales", text, order=["Bad", "Good"])
    fit = bh.ordinal("Shelf ~ Sales", text, order=SHELVES)
    assert (fit.classes, fit.terms) == (SHELVES, ["Sales", "Bad|Medium", "Medium|Good"])
    assert_allclose(fit.coef, bh.ordinal("Shelf ~ Sales", carseats()).coef)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize(("only", "sign"), [("Good", 1), ("Bad", -1)])
def test_ordinal_separation_leaves_the_other_estimates(link, only, sign):
    rows = carseats().with_columns(apart=(pl.col("Shelf") == only) & (pl.col("Age") > 70))
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        fit = bh.ordinal("Shelf ~ Sales + apart", rows, link=link)
    rest = bh.ordinal("Shelf ~ Sales", rows.filter(~pl.col("apart")), link=link)
    assert fit.coef[1] == sign * np.inf
    assert_allclose(np.delete([fit.coef, fit.std_error], 1, 1), [rest.coef, rest.std_error], 1e-6)
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert (fit.predict(rows.filter("apart")) == only).all()


@pytest.mark.parametrize(
    "options",
    [
        {"family": "poisson"},
        {"family": "quasipoisson", "vcov": "HC0"},
        {"family": "negative_binomial"},
        {"family": "tweedie", "power": 1.5},
        {"family": "binomial", "link": "probit", "trials": "thirty"},
        {"family": "binomial", "link": "cloglog", "trials": "thirty"},
        {"family": "binomial", "link": "log", "trials": "thirty"},
    ],
    ids=str,
)
def test_a_level_of_only_zeros_is_separation(options):
    rows = carseats().with_columns(apart=(pl.col("Advertising") == 0) & (pl.col("Age") > 70))
    with pytest.warns(bh.BetahatWarning, match=f"Separation: {rows['apart'].sum()} rows"):
        fit = bh.glm("Advertising ~ Income + apart", rows, **options)
    rest = bh.glm("Advertising ~ Income", rows.filter(~pl.col("apart")), **options)
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert fit.coef[2] == -np.inf and (fit.predict(rows.filter("apart")) == 0).all()
    assert_allclose(fit.coef[:2], rest.coef, rtol=1e-6)
    if options["family"] != "tweedie":  # whose dispersion counts the separated rows, as R's does
        assert_allclose(fit.std_error[:2], rest.std_error, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "log"), ("binomial", "identity"), ("poisson", "identity")]
)
def test_a_maximum_on_the_boundary_is_found_and_named(family, link, seed):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-1, 1, (2, 300))
    y = (
        rng.poisson(np.exp(3 * x))
        if family == "poisson"
        else (6 * x + rng.logistic(size=300) > 0) * 1
    )
    with pytest.warns(bh.BetahatWarning, match="on the boundary"):
        fit = bh.glm("y ~ x + z", {"x": x, "z": z, "y": y}, family, link=link)
    assert np.isnan(fit.std_error).all()

    design = np.column_stack([np.ones(300), x, z])

    def loss(coef):
        mean = np.exp(design @ coef) if link == "log" else design @ coef
        rest = -mean if family == "poisson" else special.xlogy(1 - y, np.maximum(1 - mean, 1e-300))
        return -(special.xlogy(y, np.maximum(mean, 1e-300)) + rest).sum()

    low, high = (-np.inf, 0) if link == "log" else (0, 1 if family == "binomial" else np.inf)
    start = [-1 if link == "log" else 0.5, 0, 0]
    inside = optimize.LinearConstraint(design, low, high)
    best = optimize.minimize(loss, start, method="SLSQP", constraints=inside, tol=1e-12)
    assert_allclose(fit.coef, best.x, atol=1e-4)
    assert fit.log_likelihood + special.gammaln(y + 1).sum() == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("link", ["log", "identity", "inverse", "sqrt"])
@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian", "quasipoisson"])
def test_the_units_of_the_response_do_not_matter(family, link, unit):
    plain = bh.glm("Price ~ Sales + US", carseats(), family, link=link)
    fit = bh.glm(f"I(Price * {unit}) ~ Sales + US", carseats(), family, link=link)
    assert_allclose(fit.predict(carseats()), plain.predict(carseats()) * unit, rtol=1e-7)
    assert_allclose(fit.tidy()["statistic"][1:], plain.tidy()["statistic"][1:], rtol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_large_fit_from_a_sample_equals_one_in_batches(family):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=130_000), rng.choice(list("abcdefg"), 130_000)
    y = rng.poisson(rng.gamma(2, np.exp(x / 3) / 2))
    y = y > 0 if FAMILIES[family].means[1] == 1 else y + (family in ("gamma", "inverse_gaussian"))
    rows, power = pl.DataFrame({"x": x, "g": g, "y": y}), 1.5 if family == "tweedie" else None
    fit = bh.glm("y ~ x + g", rows, family, power=power)
    counted = rows.with_columns(n=2)[::-1]
    twice = bh.glm("y ~ x + g", in_batches(counted, 50_000), family, power=power, counts="n")
    assert_allclose(fit.coef, twice.coef, rtol=1e-7, atol=1e-10)
    assert_allclose(fit.std_error, twice.std_error * 2**0.5, rtol=1e-4)


def test_counts_that_vary_less_than_poissons_have_an_infinite_theta():
    rows = {"x": np.arange(60.0), "y": np.resize([4, 5, 6], 60)}
    with pytest.warns(bh.BetahatWarning, match="theta is infinite"):
        fit = bh.glm("y ~ x", rows, "negative_binomial")
    assert fit.theta == np.inf
    assert_allclose(fit.std_error, bh.poisson("y ~ x", rows).std_error)


@pytest.mark.parametrize(
    ("y", "options", "words"),
    [
        ([1, 2, -1, 3], {"family": "poisson"}, "zero or more.*-1 in row 3"),
        ([1, 2.5, 1, 3], {"family": "poisson"}, "2.5 in row 2.*quasipoisson"),
        ([1, 2, 3, 0], {"family": "gamma"}, "positive.*0 in row 4"),
        ([1, 2, 3, 0], {"family": "tweedie", "power": 2.5}, "positive.*row 4"),
        ([0, 0.5, 2, 1], {"family": "quasibinomial"}, "from 0 to 1.*row 3"),
        ([0, 0.5, 0.2, 1], {"family": "binomial"}, "quasibinomial"),
        ([0, 0, 0, 0], {"family": "poisson"}, "0 in every row"),
        ([1, 2, 3, 4], {"family": "tweedie"}, "power"),
        ([1, 2, 3, 4], {"family": "gamma", "power": 2}, "power= is for"),
        ([1, 2, 3, 4], {"family": "gamma", "link": "probit"}, "no probit link"),
        ([1, 2, 3, 4], {"family": "poisson", "trials": "x"}, "offset"),
        (list("abca"), {"family": "binomial"}, "two classes"),
        ([1, 2, 3, 4], {"family": "poison"}, "Did you mean 'poisson'"),
    ],
)
def test_refusals(y, options, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.glm("y ~ x", {"x": [1, 2, 4, 3], "y": y}, **options)


def test_counts_with_an_exposure_choose_poisson():
    formula = "Advertising ~ US + offset(log(Population))"
    assert bh.fit(formula, carseats()).model == "poisson"
    assert bh.fit(formula.replace("Advertising", "Sales"), carseats()).model == "ols"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("family", "power"), [("inverse_gaussian", None), ("tweedie", 3.5)])
@pytest.mark.filterwarnings("ignore:Fitted means reach")
def test_no_level_is_lost_where_the_deviance_levels_off(family, power, seed):
    rng = np.random.default_rng(seed)
    g, x = np.arange(200) % 40, rng.normal(size=200)
    y = rng.gamma(1.5, np.exp(rng.normal(size=40)[g] + x / 2))
    rows = {"x": x, "g": g, "y": y}
    mean = bh.glm("y ~ x + C(g)", rows, family, power=power).predict(rows)
    weights = mean ** (2 - (power or 3))
    assert_allclose(np.bincount(g, weights * y / mean), np.bincount(g, weights), rtol=1e-6)
