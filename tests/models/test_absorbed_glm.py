"""An absorbed GLM is the fit with indicators, where the maximum is hard to reach or infinite."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import in_batches

import betahat as bh
from betahat.families.families import Binomial
from betahat.families.links import CLOGLOG, LOGIT, PROBIT

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def panel(seed=0, n_units=30, length=12):
    rng = np.random.default_rng(seed)
    unit, time = np.divmod(np.arange(n_units * length), length)
    x = rng.normal(size=len(unit))
    mean = np.exp(1 + 0.3 * x + rng.normal(size=n_units)[unit] / 3)
    return pl.DataFrame(
        {
            "unit": unit,
            "time": time % 4,
            "x": x,
            "u": rng.normal(size=len(x)),
            "steep": 1 * (2.5 * x + rng.normal(size=n_units)[unit] > rng.normal(size=len(x))),
            "coin": 1 * (rng.random(len(x)) < mean / 8),
            "count": rng.poisson(mean * rng.gamma(3, 1 / 3, len(x))),
            "size": rng.gamma(8, mean / 8),
        }
    )


def assert_is_the_fit_with_indicators(terms, factors, rows, family, **options):
    fit = bh.glm(f"{terms} | {' + '.join(factors)}", in_batches(rows, 100), family, **options)
    rows = rows.filter(~np.isnan(fit.predict(rows)))
    full = bh.glm(" + ".join([terms, *(f"C({f})" for f in factors)]), rows, family, **options)
    own = [full.terms.index(term) for term in fit.terms]
    assert_allclose(fit.coef, full.coef[own], rtol=1e-5)
    assert_allclose(fit.std_error, full.std_error[own], rtol=1e-5)
    assert_allclose(fit.predict(rows), full.predict(rows), rtol=1e-5, atol=1e-6)
    assert fit.deviance == pytest.approx(full.deviance, abs=1e-5)
    said = [[n[:25] for n in f.notes if n.startswith(("Separ", "The max"))] for f in (fit, full)]
    assert said[0] == said[1]
    return fit


def test_the_curvature_of_a_row_keeps_its_digits_where_its_mean_rounds_to_an_end():
    eta = np.array([-30.0, -9, 0.5, 9, 30])
    hazard = np.exp(stats.norm.logpdf(eta) - special.log_ndtr(eta))
    for y, sign in ((True, 1), (False, -1)):
        outcomes = np.full(5, y)
        found = Binomial(PROBIT).observed_information(outcomes, sign * eta)
        assert_allclose(found, hazard * (hazard + eta), rtol=1e-8)
    eta = np.array([0.5, 4, 6])
    assert_allclose(Binomial(CLOGLOG).observed_information(np.zeros(3), eta), np.exp(eta))
    rate = np.exp(eta)
    expected = rate * np.exp(-rate) * (rate + np.expm1(-rate)) / np.expm1(-rate) ** 2
    assert_allclose(Binomial(CLOGLOG).observed_information(np.ones(3), eta), expected)
    assert Binomial(LOGIT).observed_information(np.ones(1), np.array([50.0])) > 0


@pytest.mark.parametrize("factors", [["unit"], ["unit", "time"]])
@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        *(("steep", "binomial", link) for link in ("probit", "cloglog")),
        *(("coin", "binomial", link) for link in ("log", "identity")),
        *(("count", "poisson", link) for link in ("identity", "sqrt")),
        ("count", "negative_binomial", "log"),
        *(("size", "gamma", link) for link in ("identity", "inverse")),
        ("size", "gaussian", "log"),
        ("size", "inverse_gaussian", "log"),
    ],
)
def test_every_link(response, family, link, factors):
    terms = f"{response} ~ x + u"
    assert_is_the_fit_with_indicators(terms, factors, panel(), family, link=link, vcov="HC0")


@pytest.mark.parametrize("family", ["gaussian", "gamma", "quasipoisson"])
def test_an_estimated_dispersion_allows_for_the_effects_once(family):
    assert_is_the_fit_with_indicators("size ~ x", ["unit"], panel(length=2), family)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "quasipoisson"])
def test_a_separating_column_and_one_that_only_its_rows_inform(family):
    closed = pl.int_range(pl.len()) % 37 == 0
    rows = panel().with_columns(pl.col("count") * ~closed, d=closed * 1.0, v=closed * pl.col("u"))
    fit = assert_is_the_fit_with_indicators("count ~ x + d + v", ["unit"], rows, family, vcov="HC0")
    assert_allclose(fit.coef[1:], [-np.inf, np.nan])


def test_rows_that_two_factors_separate_are_reported_predicted_and_saved(tmp_path):
    rows = panel(n_units=6).with_columns(time=pl.col("time") + 4 * (pl.col("unit") // 3))
    rows = pl.concat([rows, rows[[0, 13]].with_columns(pl.col("time") + 4, pl.col("count") * 0)])
    fit = assert_is_the_fit_with_indicators(
        "count ~ x", ["unit", "time"], rows, "poisson", vcov="HC0"
    )
    assert "2 rows can be predicted perfectly" in str(fit.notes)
    assert fit.fixed_effects()["estimate"].is_infinite().sum() == 7
    bh.save(fit, tmp_path / "fit.json")
    assert (bh.load(tmp_path / "fit.json").predict(rows) == 0).sum() == 2


def test_a_sign_is_open_where_two_factors_can_separate_the_same_rows():
    rows = panel(n_units=6).with_columns(time=pl.col("time") + 4 * (pl.col("unit") // 3), d=0)
    bridge = rows[[0, 13]].with_columns(pl.col("time") + 4, pl.col("count") * 0, pl.col("d") + 1)
    fit = bh.poisson(
        "count ~ x + d | unit + time",
        pl.concat([rows, bridge[:1], bridge]).with_columns(pl.col("d") * pl.int_range(pl.len())),
    )
    assert np.isnan(fit.coef).tolist() == [False, True]


@pytest.mark.parametrize("factors", ["unit", "unit + time"])
def test_small_units_converge_beside_huge_ones(factors):
    rows, rng = panel(), np.random.default_rng(1)
    small = rows["unit"].to_numpy() < 5
    d = small & (rows["u"].to_numpy() > 0)
    means = np.where(small, 5, 5e9) * np.exp(0.3 * rows["x"].to_numpy() - d)
    rows = rows.with_columns(y=rng.poisson(means), d=d)
    expected = bh.poisson("y ~ d + C(unit) + offset(0.3 * x)", rows.filter(small)).coef[1]
    assert bh.poisson(f"y ~ x + d | {factors}", rows).coef[1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_theta_that_stalls_in_rounding_is_infinite():
    rng = np.random.default_rng(399)
    n = int(rng.choice([70, 150]))
    a, b, x = rng.integers(0, 6, n), rng.integers(0, 4, n), rng.normal(size=n)
    d = 1.0 * (rng.random(n) < 0.05)
    y = rng.poisson(np.exp(rng.choice([1, 4]) * x * 0.3 + rng.normal(size=6)[a] - 1.5 - 3 * d))
    rows = {"a": a, "b": b, "x": x * 10.0 ** rng.integers(-4, 5), "d": d, "y": y}
    rows |= {"k": rng.integers(1, 3, n), "g": rng.integers(0, 15, n), "o": rng.normal(size=n) / 3}
    formula = "y ~ x + d + offset(o) | a + b"
    assert_allclose(bh.glm(formula, rows, "negative_binomial").coef, bh.poisson(formula, rows).coef)


@pytest.mark.parametrize("seed", [34, 141, 300, 336, 464])
def test_a_maximum_that_is_flat_in_a_slope_is_found_either_way(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([70, 70, 150]))
    a, b, x = rng.integers(0, 6, n), rng.integers(0, 4, n), rng.normal(size=n)
    d = 1.0 * (rng.random(n) < 0.05)
    y = 1 * (rng.choice([1, 4, 8]) * x + rng.normal(size=6)[a] - 3 * d > rng.logistic(size=n))
    link = str(rng.choice(["cloglog", "cloglog", "probit"]))
    factors = ["a", "b"] if rng.random() < 0.5 else ["a"]
    terms = "y ~ x" + " + d" * (rng.random() < 0.6) + " + offset(o)" * (rng.random() < 0.3)
    rows = {"a": a, "b": b, "x": x, "d": d, "y": y, "o": rng.normal(size=n) / 3}
    fit = bh.glm(f"{terms} | {' + '.join(factors)}", rows, "binomial", link=link)
    full = bh.glm(" + ".join([terms, *(f"C({f})" for f in factors)]), rows, "binomial", link=link)
    assert fit.deviance == pytest.approx(full.deviance, abs=1e-8)
    own = slice(1, 1 + len(fit.coef))
    is_flat = full.std_error[own] > 1e3
    assert_allclose(fit.coef[~is_flat], full.coef[own][~is_flat], rtol=1e-5)
    assert (fit.std_error[is_flat] > 1e3).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_conditional_logit_that_is_flat_in_one_slope_still_estimates_the_others(seed):
    rng = np.random.default_rng(seed)
    x, pair = rng.normal(size=204), np.arange(102).repeat(2)
    first = x[::2] - x[1::2] > rng.logistic(size=102)
    # Only two pairs inform d. Both are all but certain, and they pull it opposite ways.
    x[:4], first[:2], d = [45, 0, 0, 40], [True, False], np.isin(np.arange(204), [0, 2]) * 1.0
    rows = {"x": x, "d": d, "pair": pair, "y": 1 * np.column_stack([first, ~first]).ravel()}
    fit = bh.logit("y ~ x + d | pair", rows)
    others = bh.logit("y ~ 0 + x", {"y": first[2:], "x": (x[::2] - x[1::2])[2:]})
    assert_allclose([fit.coef[0], fit.std_error[0]], [*others.coef, *others.std_error], rtol=1e-6)
    assert fit.std_error[1] > 1e3


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("terms", ["x + d + v", "x + I(v + d) + I(v - x)", "x + v"])
def test_new_rows_have_the_limits_of_the_fit_with_indicators(terms, family):
    closed = pl.int_range(pl.len()) % 17 == 0
    rows = panel(n_units=6, length=40).with_columns(
        y=((pl.col("count") > 2) & ~closed) * 1, d=closed * 1.0, v=closed * pl.col("u").abs()
    )
    new = pl.concat(rows[:20].with_columns(d=d, v=pl.col("u")) for d in (0.0, 1.0))
    found, expected = (
        bh.glm(f"y ~ {terms} {effects}", rows, family).predict(new, scale="link")
        for effects in ("| unit + time", "+ C(unit) + C(time)")
    )
    assert_allclose(found, expected)


def test_a_row_between_levels_that_only_separated_rows_connect_is_left_open():
    rows = panel(n_units=6).with_columns(time=pl.col("time") + 4 * (pl.col("unit") // 2))
    bridges = rows[[0, 1]].with_columns(time=pl.Series([4, 8]), count=pl.col("count") * 0)
    fit = bh.poisson("count ~ x | unit + time", pl.concat([rows, bridges]))
    found = fit.predict({"x": [0, 0], "unit": [1, 2], "time": [5, 9]})
    assert_allclose(found, [0, np.nan])
