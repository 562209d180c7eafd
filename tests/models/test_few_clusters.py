"""A clustered error needs clusters to rest on, and overall tests use the errors asked for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import quietly

import betahat as bh
from betahat.models.linear.standard_errors import clusters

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
        monkeypatch.setattr(clusters, "_MOST_EXACT_VALUES", 0)
        monkeypatch.setattr(clusters, "_FEW_LEVELS", 5)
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
