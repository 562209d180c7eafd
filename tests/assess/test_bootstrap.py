from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import in_batches, mixed

import betahat as bh
from betahat.resampling.seeds import poisson, uniforms


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "y ~ x + g", {"vcov": "HC0"}),
        ("ols", "y ~ x + u", {"vcov": "HC0", "weights": "w", "counts": "k"}),
        ("ols", "y ~ x + u", {"vcov": "HC0", "cluster": "firm"}),
        ("logit", "b ~ x + z", {"vcov": "HC0"}),
        ("logit", "s ~ x + z", {"vcov": "HC0", "trials": "m"}),
        ("multinomial", "three ~ x", {"baseline": "mid"}),
        ("robust", "y ~ x + u", {}),
    ],
)
def test_spread_agrees_with_the_analytic_errors(model, formula, options):
    fit = bh.fit(formula, mixed(), model, **options)
    table = bh.bootstrap(fit, mixed(), replicates=300).tidy()
    assert_allclose(table["std_error"], fit.std_error, rtol=0.15)
    assert_allclose(table["conf_high"] - table["conf_low"], 3.92 * fit.std_error, rtol=0.2)
    assert (np.abs(table["bias"].to_numpy()) < 0.3 * fit.std_error).all()


@pytest.mark.parametrize("options", [{}, {"counts": "k"}, {"cluster": "h"}, {"cluster": "firm"}])
def test_replicates_depend_on_the_seed_and_not_on_batching(options):
    has_few = options.get("cluster") == "h"
    with pytest.warns(bh.BetahatWarning, match="few clusters") if has_few else nullcontext():
        fit = bh.ols("y ~ x + g", mixed(), **options)
    whole = bh.bootstrap(fit, mixed(), replicates=4).estimates
    assert_allclose(bh.bootstrap(fit, in_batches(mixed(), 33), replicates=4).estimates, whole)
    assert not np.allclose(bh.bootstrap(fit, mixed(), replicates=4, rng=1).estimates, whole)


def test_draws_are_poisson():
    chances = uniforms(np.arange(20_000), 5)
    assert stats.kstest(chances, "uniform").pvalue > 0.01
    assert_array_equal(poisson(chances), stats.poisson.ppf(chances, 1))
    means = np.resize([1.0, 2, 7, 300, 1e6], len(chances))
    assert_array_equal(poisson(chances, means), stats.poisson.ppf(chances, means))


@pytest.mark.parametrize(("rare", "lost"), [("a", [0, 2, 3]), ("c", [3])])
def test_an_undrawn_level_loses_just_the_coefficients_it_defines(rare, lost):
    others = [level for level in "abc" if level != rare]
    data = mixed().with_columns(g=pl.Series([rare, *np.resize(others, 399)]))
    with pytest.warns(bh.BetahatWarning, match=r"no finite estimate.*g\[c\]"):
        result = bh.bootstrap(bh.ols("y ~ x + g", data), data, replicates=60)
    assert 10 < result.n_incomplete < 35
    expected = [60 - result.n_incomplete * (column in lost) for column in range(4)]
    assert result.tidy()["n_finite"].to_list() == expected


def test_failed_and_separated_replicates_are_reported():
    data = {"x": np.arange(12.0), "y": [0] * 8 + [1, 0, 0, 1]}
    with pytest.warns(bh.BetahatWarning):
        result = bh.bootstrap(bh.logit("y ~ x", data), data, replicates=60)
    assert result.n_failed and result.n_incomplete
    assert result.tidy()["conf_high"][1] == np.inf
    assert "lacks a class" in " ".join(result.notes)
    assert "could not be fitted" in str(result)


def test_refusals():
    fit = bh.ols("y ~ x", mixed())
    for call, message in [
        (lambda: bh.bootstrap("y ~ x", mixed()), "needs a fit"),
        (lambda: bh.bootstrap(fit, mixed()[1:]), "training data"),
        (lambda: bh.bootstrap(fit, mixed(), replicates=1), "2 or more"),
        (lambda: bh.bootstrap(fit, mixed(), replicates=10**12), "limit"),
        (lambda: bh.bootstrap(fit, mixed(), rng="seed"), "rng"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            call()


def test_the_caveat_of_a_selection_follows_the_fit():
    chosen = bh.select("y ~ x + z + u", mixed())
    shown = " ".join(str(bh.bootstrap(chosen, mixed(), replicates=5)).split())
    assert "ignore the selection" in shown
    assert not bh.bootstrap(bh.ols(chosen.formula, mixed()), mixed(), replicates=5).notes


@pytest.mark.parametrize("column", ["x", "g"])
@pytest.mark.parametrize(
    ("model", "response"), [(bh.robust, "y"), (bh.logit, "b"), (bh.select, "y")]
)
def test_a_shuffled_predictor_makes_other_rows(model, response, column):
    fit = model(f"{response} ~ x + u + g", mixed())
    shuffled = mixed().with_columns(mixed()[column].shuffle(seed=0))
    with pytest.raises(bh.BetahatError, match="fitted on"):
        bh.bootstrap(fit, shuffled, replicates=2)
    assert not bh.evaluate(fit, shuffled).on_training_rows
    assert bh.evaluate(fit, mixed().reverse()).on_training_rows


@pytest.mark.parametrize("statistic", [None, lambda fit: fit.coef])
def test_a_time_series_is_not_drawn_row_by_row(statistic):
    rng = np.random.default_rng(0)
    x, y = (np.convolve(own, np.ones(20), "valid") for own in rng.normal(size=(2, 619)))
    rows = {"x": x, "y": y}
    fit = bh.ols("y ~ x", rows, vcov="HAC")
    by_rows = bh.bootstrap(bh.ols("y ~ x", rows), rows, replicates=50).tidy()
    assert by_rows["std_error"][1] < fit["x"]["std_error"] / 2
    with pytest.raises(bh.BetahatError, match="serial correlation"):
        bh.bootstrap(fit, rows, statistic=statistic)
