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
ROW = pl.int_range(96)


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
    assert any("not positive" in note for note in notes) == R["series"][name]["repaired"]


def test_a_repair_is_the_same_in_any_units():
    rows = AUTO.with_columns(pl.col("acceleration") * 1e12 + 1e13, pl.col("horsepower") / 1e9)
    plain, scaled = (fitted("weighted", data, cluster=TWO_WAY) for data in (AUTO, rows))
    assert_allclose(scaled.tidy()["statistic"][1:], plain.tidy()["statistic"][1:], rtol=1e-6)


def test_a_repair_makes_no_joint_test_larger_than_both_one_way_tests():
    rng, firm, year = np.random.default_rng(0), *np.divmod(np.arange(144), 12)
    n_repaired = 0
    for _ in range(20):
        rows = {"firm": firm, "year": year, "y": rng.normal(size=144), "g": rng.choice(6, 144)}
        with quietly():
            both, other = (
                bh.ols(f"y ~ C(g, ref={ref})", rows, cluster=["firm", "year"]) for ref in (0, 4)
            )
            one_way = [bh.ols("y ~ C(g)", rows, cluster=by).statistic for by in ("firm", "year")]
        assert both.statistic == pytest.approx(other.statistic)
        if any("not positive" in note for note in both.notes):
            n_repaired += 1
            assert both.statistic <= max(one_way)
    assert n_repaired > 5


def test_ordered_classes_have_hac_errors():
    fit = bh.ordinal("origin ~ mpg + acceleration", AUTO, vcov="HAC", lags=4)
    assert_allclose(fit.std_error, R["ordinal"], rtol=1e-6)


@pytest.mark.parametrize("size", [1, 3, 7, 50])
@pytest.mark.parametrize(("kind", "lags"), [("lags_7", 7), ("lags_chosen", None)])
def test_a_series_runs_on_across_batches(size, kind, lags):
    fit = fitted("ols", in_batches(AUTO, size), vcov="HAC", lags=lags)
    assert_allclose(fit.std_error, R["series"]["ols"][kind], rtol=1e-8)


def stacked(order):
    unit, time = np.divmod(np.arange(96), 12)
    x, y = np.random.default_rng(0).normal(size=(2, 96))
    columns = {"unit": unit, "time": time, "year": 2000 + time, "month": time, "x": x, "y": y}
    return pl.DataFrame(columns).with_columns(day=pl.col("time").cast(pl.Date)).sort(order)


@pytest.mark.parametrize("order", [["unit", "time"], ["time", "unit"]], ids=str)
@pytest.mark.parametrize(
    "terms",
    ["x | unit", "x | time", "C(unit) + x", "C(unit) + C(year)", "x + time", "x + day", "C(time)"],
)
@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("logit", "y > 0")])
def test_hac_errors_are_refused_on_a_panel(terms, order, model, response):
    with quietly(), pytest.raises(bh.BetahatError, match=r"as in a panel\. Use cluster="):
        bh.fit(f"{response} ~ {terms}", stacked(order), model, vcov="HAC", lags=2)


def test_a_panel_shows_in_gaps_and_in_years_that_start_again():
    rows = stacked(["unit", "time"])
    for formula, data in [("y ~ C(unit) + year", rows[5:]), ("y ~ x + year", rows)]:
        with pytest.raises(bh.BetahatError, match="as in a panel"):
            bh.ols(formula, data, vcov="HAC")


@pytest.mark.parametrize("terms", ["C(month) + year", "C(month) + C(year)", "time + late"])
def test_the_seasons_and_years_of_one_series_are_no_panel(terms):
    time = pl.int_range(96)
    rows = stacked(["unit", "time"]).with_columns(year=time // 12, time=time, late=time > 47)
    assert np.isfinite(bh.ols(f"y ~ x + {terms}", rows, vcov="HAC", lags=2).std_error).all()


@pytest.mark.parametrize("clock", ["time", "year", "day"])
@pytest.mark.parametrize("length", [32, 8])
def test_the_phases_of_one_series_are_no_panel(clock, length):
    time = pl.int_range(96)
    rows = stacked(["unit", "time"]).with_columns(
        time=time, year=1900 + time, day=time.cast(pl.Date), phase=time // length
    )
    formula = f"y ~ {clock} + C(phase)"
    assert np.isfinite(bh.ols(formula, rows, vcov="HAC", lags=2).std_error).all()
    with pytest.raises(bh.BetahatError, match="as in a panel"):
        bh.ols(formula, rows.with_columns(phase=time % 3).sort("phase", "time"), vcov="HAC")


@pytest.mark.filterwarnings("error::betahat.BetahatWarning")
@pytest.mark.parametrize("time", [ROW, ROW * 3 // 4 * 2], ids=["even", "ties and gaps"])
@pytest.mark.parametrize("clock", ["time", "year", "day"])
def test_hac_errors_warn_of_a_series_out_of_order(clock, time):
    rows = stacked(["unit", "time"]).with_columns(time=time, year=time, day=time.cast(pl.Date))

    def errors(data):
        return bh.ols(f"y ~ x + {clock}", data, vcov="HAC", lags=2).std_error

    assert_allclose(errors(rows.reverse()), errors(rows))
    halves = in_batches(pl.concat([rows[48:], rows[:48]]), 48)
    for unsorted in [rows.sample(fraction=1, shuffle=True, seed=0), halves]:
        with pytest.warns(bh.BetahatWarning, match=f"not that of '{clock}'. If"):
            errors(unsorted)


@pytest.mark.parametrize("name", ["t", "time", "period"])
def test_a_predictor_named_like_a_time_keeps_its_hac_errors(name):
    rows = stacked(["unit", "time"]).select("y", "x")
    with pytest.warns(bh.BetahatWarning, match="If that is the series' time") as warned:
        fit = bh.ols(f"y ~ {name}", rows.rename({"x": name}), vcov="HAC", lags=2)
    assert str(warned[0].message) in fit.notes
    assert_allclose(fit.std_error, bh.ols("y ~ x", rows, vcov="HAC", lags=2).std_error)


@pytest.mark.parametrize("model", ["ols", "poisson", "quantile", "robust"])
def test_crude_hac_errors_need_the_rows_in_the_order_of_the_fit(model):
    with quietly():
        fit = bh.fit("horsepower ~ weight + mpg", AUTO, model, vcov="HAC", lags=4)
        alone = bh.fit("horsepower ~ weight", AUTO, model, vcov="HAC", lags=4)
        assert_allclose(bh.confounding(fit, AUTO).crude_std_error[0], alone.std_error[1])
    with pytest.raises(bh.BetahatError, match="not in the order that the model was fitted on"):
        bh.confounding(fit, AUTO.sample(fraction=1, shuffle=True, seed=0))


@pytest.mark.parametrize("other", ["ns(mpg, 3)", "C(cylinders)", "C(cylinders > 3)"])
def test_a_groups_own_rows_are_in_the_order_of_its_fit(other):
    rows, options = AUTO.filter(origin=1), {"vcov": "HAC", "lags": 4}
    with quietly():
        fit = bh.ols(f"horsepower ~ weight + {other}", AUTO, by="origin", **options)[1]
        crude = bh.confounding(fit, rows).crude_std_error[0]
    assert_allclose(crude, bh.ols("horsepower ~ weight", rows, **options).std_error[1])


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
