"""Errors for series, for several columns of clusters and for few clusters."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly, r_answers

import betahat as bh

R = r_answers("panels")
AUTO = bh.example("auto")
TWO_WAY = ["year", "cylinders"]


def fitted(name, data=AUTO, **options):
    case = R["series"][name]
    with quietly():
        return bh.fit(case["formula"], data, **dict(case["options"]), **options)


@pytest.mark.parametrize("name", R["series"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lags_0", {"vcov": "HAC", "lags": 0}),
        ("lags_7", {"vcov": "HAC", "lags": 7}),
        ("lags_chosen", {"vcov": "HAC"}),
        ("jackknife", {"vcov": "HC3", "cluster": "year"}),
        ("two_way", {"cluster": TWO_WAY}),
        ("two_way_jackknife", {"vcov": "HC3", "cluster": TWO_WAY}),
    ],
)
def test_errors_are_sandwichs(name, kind, options):
    model = fitted(name, **options)._model
    # Without the gaps that too few clusters leave in the fit's own errors.
    variances = (model.contrasts @ model.wald.covariance @ model.contrasts.T).diagonal()
    assert_allclose(np.sqrt(variances), R["series"][name][kind], rtol=1e-6)


@pytest.mark.parametrize("name", R["series"])
def test_a_repair_is_noted(name):
    notes = fitted(name, cluster=TWO_WAY).notes
    assert any("eigenvalues" in note for note in notes) == R["series"][name]["repaired"]


def test_a_repair_holds_in_any_units():
    rows = AUTO.with_columns(pl.col("acceleration") * 1e12, pl.col("horsepower") / 1e9)
    covariance = fitted("weighted", rows, cluster=TWO_WAY)._model.wald.covariance
    scales = np.sqrt(covariance.diagonal())
    assert np.linalg.eigvalsh(covariance / scales / scales[:, None]).min() > -1e-9


def test_ordered_classes_have_hac_errors():
    fit = bh.ordinal("origin ~ mpg + acceleration", AUTO, vcov="HAC", lags=4)
    assert_allclose(fit.std_error, R["ordinal"], rtol=1e-6)


@pytest.mark.parametrize("size", [1, 3, 7, 50])
@pytest.mark.parametrize(("kind", "lags"), [("lags_7", 7), ("lags_chosen", None)])
def test_a_series_runs_on_across_batches(size, kind, lags):
    fit = fitted("ols", in_batches(AUTO, size), vcov="HAC", lags=lags)
    assert_allclose(fit.std_error, R["series"]["ols"][kind], rtol=1e-8)


def test_one_column_in_a_list_is_that_column():
    assert str(fitted("ols", cluster=["year"])) == str(fitted("ols", cluster="year"))


def test_two_way_intervals_cover():
    rng, firm, year = np.random.default_rng(0), *np.divmod(np.arange(900), 30)
    covered = {"firm": 0, ("firm", "year"): 0}
    for _ in range(200):
        x, y = (rng.normal(size=30)[firm] + rng.normal(size=30)[year] for _ in "xy")
        rows = {"firm": firm, "year": year, "x": x, "y": y + rng.normal(size=900)}
        for cluster in covered:
            with quietly():
                covered[cluster] += bh.ols("y ~ x", rows, cluster=cluster)["x"]["p_value"] > 0.05
    assert covered["firm"] < 176 < 182 <= covered["firm", "year"] <= 198


def test_the_jackknife_is_the_way_out_for_few_clusters():
    with pytest.warns(bh.BetahatWarning, match="vcov='HC3' for the cluster jackknife"):
        bh.ols("mpg ~ weight", AUTO.filter(pl.col("year") < 77), cluster="year")
    assert not bh.ols(
        "mpg ~ weight", AUTO.filter(pl.col("year") < 77), cluster="year", vcov="HC3"
    ).notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lags": 2}, "lags= is for vcov='HAC'"),
        ({"vcov": "HAC", "lags": -1}, "whole number"),
        ({"vcov": "HAC", "lags": 392}, "too many for 392 rows"),
        ({"vcov": "HAC", "cluster": "year"}, "one series"),
        ({"vcov": "HAC", "counts": "origin"}, "order of the rows"),
        ({"cluster": []}, "cluster= takes"),
        ({"cluster": ["year", "year"]}, "cluster= takes"),
        ({"cluster": ["year", "yaer"]}, "no column 'yaer'"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("mpg ~ weight", AUTO, **options)


def test_what_resamples_whole_clusters_refuses_crossed_ones():
    with pytest.raises(bh.BetahatError, match=r"bootstrap .* one column"):
        bh.bootstrap(fitted("ols", cluster=TWO_WAY), AUTO)
    with pytest.raises(bh.BetahatError, match="Pass groups="):
        bh.cross_validate("mpg ~ weight", AUTO, cluster=TWO_WAY)
