"""Clustered tests allow for the number of clusters, wherever they are made."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import HERE, quietly, r_answers

import betahat as bh

R = r_answers("errors")
PANEL = pl.read_csv(HERE / "data" / "panel.csv")


@pytest.mark.parametrize(("model", "response"), [("logit", "b"), ("poisson", "k")])
def test_a_glm_has_t_and_hotellings_f(model, response):
    with quietly():
        fit, small = (
            bh.fit(f"{response} ~ {terms}", PANEL, model, cluster="state")
            for terms in ("x + g", "x")
        )
    expected, test = R["tests"][model], fit.test("g")
    assert_allclose(fit.tidy()["p_value"], expected["p_value"], rtol=1e-5)
    assert (test.df, test.df_residual) == (2, 10)
    assert_allclose(test.tidy()["p_value"], expected["p_value"][2:], rtol=1e-5)
    assert test.p_value == pytest.approx(expected["joint"], rel=1e-5)
    for table in [bh.anova(small, fit), *(bh.anova(fit, kind=k) for k in ("I", "II", "III"))]:
        assert table["p_value"][1] == pytest.approx(expected["joint"], rel=1e-5)
        assert table["df_denominator"][1] == 10


@pytest.mark.parametrize("model", ["multinomial", "ordinal"])
def test_models_of_several_classes_have_t(model):
    with quietly():
        table = bh.fit("I(b + (k > 0)) ~ x", PANEL, model, cluster="state").tidy()
    assert_allclose(table["p_value"], 2 * stats.t.sf(np.abs(table["statistic"]), 11))


@pytest.mark.parametrize(("n_subjects", "n_times"), [(12, 6), (30, 23)])
def test_repeated_measures_give_hotellings_exact_test(n_subjects, n_times):
    y = np.random.default_rng(0).normal(size=(n_subjects, n_times))
    subject, time = np.indices(y.shape).reshape(2, -1)
    changes, q = y[:, 1:] - y[:, :1], n_times - 1
    mean = changes.mean(axis=0)
    f = n_subjects * mean @ np.linalg.solve(np.cov(changes.T), mean)
    f *= (n_subjects - q) / (q * (n_subjects - 1))
    rows = {"y": y.ravel(), "subject": subject, "time": time}
    fit = bh.ols("y ~ C(time)", rows, cluster="subject", vcov="HC0")
    for found in (fit, fit.test("C(time)")):
        assert (found.statistic, found.p_value) == pytest.approx(
            (f, stats.f.sf(f, q, n_subjects - q))
        )
    assert f"on {q} and {n_subjects - q} df" in str(fit)
    if q > 20:
        assert fit.summary().grids[-1].columns["F"][0] == pytest.approx(f)


def test_a_region_ends_where_the_test_rejects():
    with quietly():
        fit = bh.logit("b ~ x + z", PANEL, cluster="state")
    x, z = bh.confidence_region(fit, "x", "z", 0.9).tidy().row(17)
    assert fit.test(f"x = {x}", f"z = {z}").p_value == pytest.approx(0.1)


def matched_trial(per_stratum):
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(48), 10)
    y = rng.normal(size=48)[cluster] + rng.normal(size=480)
    return {"g": cluster, "pair": cluster // per_stratum, "t": cluster % 2, "y": y}


@pytest.mark.parametrize("formula", ["y ~ t | pair", "y ~ t + C(pair)"])
def test_matched_pairs_of_clusters_are_warned_of(formula):
    def warned(rows, **options):
        with quietly():
            return [n for n in bh.ols(formula, rows, **options).notes if "matched sets" in n]

    # The variance is half of what it should be, less the correction for 25 parameters.
    [note] = warned(matched_trial(2), cluster="g")
    assert "27% too small" in note
    assert "cluster='pair'" in note
    assert not warned(matched_trial(2), cluster="pair")
    assert not warned(matched_trial(2), cluster="g", vcov="HC3")
    assert not warned(matched_trial(8), cluster="g")
