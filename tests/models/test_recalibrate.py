"""Resetting a fit's intercept and slope on other rows."""

import databases
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def rows(seed, level=0.0, n=1500):
    rng = np.random.default_rng(seed)
    x, g, years = rng.normal(5, 1, n), rng.choice(list("abc"), n), rng.uniform(0.2, 1, n)
    eta = level + (0.8 + level / 2) * (x - 5) + 0.5 * (g == "a")
    columns = {"x": x, "g": g, "years": years, "n": rng.poisson(years * np.exp(eta))}
    columns |= {"bad": np.where(rng.random(n) < expit(eta), "yes", "no")}
    return pl.DataFrame(columns | {"cost": np.exp(eta) * rng.gamma(3, 1e6, n)})


OLD, NEW = rows(0), rows(1, -0.6)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("logit", "bad ~ x + g", {}),
        ("logit", "bad ~ 0 + g + x", {"positive": "no"}),
        ("ols", "cost ~ x * g", {"weights": "years"}),
        ("glm", "cost ~ ns(x, 3)", {"family": "gamma"}),
        ("glm", "cost ~ x", {"family": "tweedie", "power": 1.5}),
        ("glm", "bad ~ x", {"family": "binomial", "link": "probit"}),
    ],
)
def test_it_is_a_regression_on_the_linear_predictor(model, formula, options, tmp_path):
    fit = bh.fit(formula, OLD, model, **options)
    scored = NEW.with_columns(eta=fit.predict(NEW, scale="link"))
    line = bh.fit(f"{formula.split()[0]} ~ eta", scored, model, **options)
    bh.save(fit.recalibrate(NEW), tmp_path / "m.json")
    found = bh.load(tmp_path / "m.json")
    assert_allclose([found.calibration_intercept, found.calibration_slope], line.coef, rtol=1e-6)
    expected = line.predict(scored, scale="link")
    assert_allclose(found.predict(NEW, scale="link"), expected, rtol=1e-5, atol=1e-6)
    assert_allclose(bh.model_matrix(found, NEW).to_numpy() @ found.coef, expected, 1e-5, 1e-6)
    assert_allclose(bh.drift(found, OLD).tidy()["psi"], 0, atol=1e-12)
    assert_allclose(found.recalibrate(NEW).coef, found.coef, rtol=1e-5)


@pytest.mark.parametrize("slope", [True, False])
def test_claims_balance_and_stay_in_proportion_to_exposure(slope):
    fit = bh.lasso("n ~ x + g + offset(log(years))", OLD, family="poisson", penalty=0.01)
    found = fit.recalibrate(NEW, slope=slope)
    assert_allclose(found.predict(NEW).sum(), NEW["n"].sum())
    assert_allclose(found.predict(NEW.with_columns(pl.col("years") * 2)), 2 * found.predict(NEW))
    assert (found.calibration_slope == 1) != slope


def test_a_second_recalibration_still_gives_the_line_from_the_original():
    fit, latest = bh.logit("bad ~ x + g", OLD), rows(2, 0.8)
    found = fit.recalibrate(NEW).recalibrate(latest)
    line = bh.logit("bad ~ eta", latest.with_columns(eta=fit.predict(latest, scale="link")))
    assert_allclose([found.calibration_intercept, found.calibration_slope], line.coef, rtol=1e-6)


def test_smearing_is_learned_again():
    found = bh.ols("log(cost) ~ x + g", OLD).recalibrate(NEW)
    expected = np.exp(found.predict(NEW)) * np.exp(found.residuals(NEW)).mean()
    assert_allclose(found.predict(NEW, scale="original"), expected)


def test_what_cannot_be_rescaled_is_refused():
    for fit, message in [
        (bh.ols("cost ~ x | g", OLD), "fixed effects"),
        (bh.ols("cost ~ 0 + x", OLD), "no intercept"),
        (bh.mixed("x ~ years + (1 | g)", OLD), "random effects"),
        (bh.multinomial("g ~ x", OLD), "family"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            fit.recalibrate(NEW)
    fit = bh.logit("bad ~ x", OLD)
    with pytest.raises(bh.BetahatError, match="backwards"):
        fit.recalibrate(NEW.with_columns(-pl.col("x")))
    with pytest.raises(bh.BetahatError, match="same in all"):
        fit.recalibrate(NEW.with_columns(x=5.0))
    with pytest.raises(bh.BetahatError, match="only predicts"):
        bh.bootstrap(fit.recalibrate(NEW), OLD)


def test_a_saved_lasso_explains_and_exports_without_the_columns_it_dropped(tmp_path):
    fit = bh.lasso("bad ~ x + g + years", OLD, penalty=0.03)
    assert fit.coef[-1] == 0
    bh.save(fit.recalibrate(NEW), tmp_path / "m.json")
    found, new = bh.load(tmp_path / "m.json"), NEW.select("x", "g")
    link = found.calibration_intercept + found.calibration_slope * fit.predict(new, scale="link")
    assert_allclose(found.probability(new), expit(link))
    assert_allclose(found.contributions(new).sum_horizontal(), link)
    assert_allclose(databases.in_sqlite(found.to_sql("rows", "sqlite"), new)[:, -1], expit(link))
    assert "years" not in bh.drift(found, new).tidy()["column"]
    for effects in (lambda x: x.rating_table()["effect"][1:], lambda x: x.reasons(new)["effect_1"]):
        assert_allclose(effects(found), found.calibration_slope * effects(fit), atol=1e-12)


def test_rows_with_new_levels_are_not_said_to_lack_values():
    fit = bh.logit("bad ~ x + g", OLD.filter(pl.col("g") != "c"))
    n_new = (NEW["g"] == "c").sum()
    with pytest.warns(bh.BetahatWarning, match=f"Dropped {n_new} rows with .* or unseen levels"):
        fit.recalibrate(NEW, unseen="missing")
