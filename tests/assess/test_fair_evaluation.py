"""Judging against the offset alone, predicted beside observed, and holding out the latest rows."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.metrics import d2_log_loss_score, d2_tweedie_score
from sklearn.tree import DecisionTreeRegressor
from support import in_batches

import betahat as bh
from betahat.base import tolerances

CLAIMS = "n ~ age + zone + offset(log(expo))"


@pytest.fixture(scope="module")
def policies():
    rng, size = np.random.default_rng(0), 4000
    age, expo = rng.uniform(18, 80, size), rng.uniform(0.02, 1, size)
    zone = rng.choice(list("abc"), size)
    n = rng.poisson(expo * np.exp(-1 - 0.04 * (age - 18) + 0.5 * (zone == "a")))
    cost = rng.gamma(np.maximum(n, 1), 300) * (n > 0)
    columns = {"age": age, "expo": expo, "zone": zone, "n": n, "cost": cost, "any": (n > 0) * 1}
    return pl.DataFrame(columns)


@pytest.mark.parametrize(
    ("response", "options", "family"),
    [
        ("n", {"family": "poisson"}, sm.families.Poisson()),
        ("cost", {"family": "tweedie", "power": 1.5}, sm.families.Tweedie(var_power=1.5)),
        ("any", {"family": "binomial"}, sm.families.Binomial()),
    ],
)
def test_deviance_explained_is_against_the_offset_alone(policies, response, options, family):
    fit = bh.glm(f"{response} ~ age + offset(log(expo))", policies[:2000], **options)
    judged = bh.evaluate(fit, in_batches(policies[2000:], 700), by="zone")
    parts = [(x, policies[2000:].filter(zone=zone)) for zone, x in judged.groups.items()]
    for own, rows in [(judged, policies[2000:]), *parts]:
        y, offset = rows[response].to_numpy(), np.log(rows["expo"].to_numpy())
        mean = fit.probability(rows) if response == "any" else fit.predict(rows)
        null = sm.GLM(y, np.ones(len(y)), family, offset=offset).fit(tol=1e-12).deviance
        found = [own.metrics[k] for k in ("deviance_explained", "mean_observed", "mean_predicted")]
        assert_allclose(found, [1 - family.deviance(y, mean) / null, y.mean(), mean.mean()], 1e-7)


def test_deviance_explained_without_an_offset_matches_scikit_learn(policies):
    fit = bh.glm("cost ~ age", policies, "tweedie", power=1.5, weights="expo")
    cost, expo = policies["cost"], policies["expo"]
    expected = d2_tweedie_score(cost, fit.predict(policies), sample_weight=expo, power=1.5)
    assert_allclose(bh.evaluate(fit, policies).metrics["deviance_explained"], expected)
    for response in ("any", "zone"):
        fit = bh.lda(f"{response} ~ age", policies)
        expected = d2_log_loss_score(policies[response], fit.predict_proba(policies))
        assert_allclose(bh.evaluate(fit, policies).metrics["deviance_explained"], expected)


def test_an_offset_earns_no_credit(policies):
    data = policies.with_columns(y=100 * pl.col("expo") + pl.col("n"), base=100 * pl.col("expo"))
    judged = bh.evaluate(bh.ols("y ~ age + offset(base)", data), data)
    assert judged.metrics["r_squared"] > 0.99
    assert_allclose(judged.metrics["r_squared_beyond_offset"], bh.ols("n ~ age", data).r_squared)
    assert "R²:" not in str(judged)


@pytest.mark.parametrize("terms", ["age + zone", "zone", "1"])
def test_gini_is_the_mean_difference_over_ordered_pairs(policies, terms):
    fit, rows = bh.poisson(f"n ~ {terms} + offset(log(expo))", policies), policies[:500]
    rate = fit.predict(rows.with_columns(expo=0.5)).round(12)
    y, expo = rows["n"].to_numpy(), rows["expo"].to_numpy()
    expected = y @ np.sign(rate[:, None] - rate) @ expo / y.sum() / expo.sum()
    assert_allclose(bh.evaluate(fit, rows).metrics["gini"], expected, atol=1e-12)


def test_many_distinct_rates_are_merged_alike_in_any_batches(policies, monkeypatch):
    fit = bh.poisson(CLAIMS, policies)
    exact = bh.evaluate(fit, policies).metrics["gini"]
    monkeypatch.setattr(tolerances, "BALANCE_CELLS", 200)
    whole, batched = (bh.evaluate(fit, x) for x in (policies, in_batches(policies, 300)))
    assert_allclose(batched.metrics["gini"], whole.metrics["gini"], rtol=1e-10)
    assert 0 < abs(whole.metrics["gini"] - exact) < 2e-3


@pytest.mark.parametrize("model", ["ols", "logit"])
def test_deciles_are_the_means_of_sorted_tenths(policies, model):
    fit = bh.fit("any ~ age", policies, model)
    mean = fit.predict(policies) if model == "ols" else fit.probability(policies)
    order, table = np.argsort(-mean), bh.evaluate(fit, policies).deciles()
    assert_allclose(table["predicted"], mean[order].reshape(10, -1).mean(axis=1))
    assert_allclose(table["observed"], policies["any"][order].to_numpy().reshape(10, -1).mean(1))


def test_a_family_leads_with_its_deviance_and_a_quantile_has_no_mean(policies):
    judged = bh.evaluate(bh.poisson(CLAIMS, policies), policies)
    assert judged.lead == "deviance_explained"
    assert str(judged).index("Deviance explained") < str(judged).index("RMSE")
    assert bh.evaluate(bh.ridge("age ~ n", policies, penalty=0.1), policies).lead == "rmse"
    table = judged.deciles()
    assert_allclose((table["exposure"] * table["observed"]).sum(), policies["n"].sum())
    judged = bh.evaluate(bh.quantile("age ~ expo", policies, tau=0.9), policies)
    assert judged.lead == "pinball"
    with pytest.raises(bh.BetahatError, match="Deciles need"):
        judged.deciles()


@pytest.mark.filterwarnings("ignore")
def test_challengers_and_failures_leave_the_ranking_metric(policies):
    tree = DecisionTreeRegressor(max_depth=2)
    assert bh.compare("n ~ age", policies, ["poisson", tree], folds=2).by == "deviance"
    compared = bh.compare(CLAIMS, policies, ["poisson", "knn_regression"], folds=2)
    assert (list(compared.failures), compared.by) == (["knn_regression"], "deviance")


def test_rare_events_are_drawn_as_bins(policies):
    pytest.importorskip("matplotlib")
    ax = bh.plot.fitted(bh.poisson(CLAIMS, policies), policies, "age").axes[0]
    assert np.ptp(ax.lines[0].get_ydata()) > 0.3 * np.ptp(ax.get_ylim())
    # With an exposure and no other predictor, a level's point is its rate at the median exposure.
    fit = bh.poisson("n ~ zone + offset(log(expo))", policies[:2000])
    points = bh.plot.fitted(fit, policies, "zone").axes[0].collections[0].get_offsets()
    rates = policies.group_by("zone").agg(pl.sum("n") / pl.sum("expo")).sort("zone")["n"]
    assert_allclose(points[:, 1], rates * policies["expo"].median(), rtol=1e-2)
    judged = bh.evaluate(fit, policies)
    drawn = bh.plot.calibration(judged).axes[0].lines[0].get_ydata()
    assert_allclose(drawn, judged.deciles()["observed"])


def test_observed_draws_rare_counts_as_bins(policies):
    fit = bh.poisson(CLAIMS, policies)
    points = bh.plot.observed(fit, policies).axes[0].collections[0].get_offsets()
    mean = fit.predict(policies)
    tenths = np.array_split(np.argsort(mean), len(points))
    expected = [[mean[rows].mean(), policies["n"][rows].mean()] for rows in tenths]
    assert_allclose(points, expected, atol=0.01)


def test_deciles_name_the_weights_that_were_used(policies):
    plain, weighted = bh.ols("age ~ n", policies), bh.ols("age ~ n", policies, weights="expo")
    assert "weight" in bh.evaluate(plain, policies, weights="expo").deciles().columns
    assert "n" in bh.evaluate(weighted, policies.drop("expo")).deciles().columns


def test_folds_give_an_offset_no_credit(policies):
    compared = bh.compare(CLAIMS, policies, ["poisson"], folds=2)
    assert "r_squared" not in str(compared)
    assert "R²" not in bh.report(compared).html
    assert "R²" not in str(compared.results["poisson"].as_evaluation())
    assert "credits" in str(compared.results["poisson"])


def held_out(data, share):
    train, test = bh.split(data, share, time="t")
    fit = bh.ols("i ~ 1", data)
    return [sorted(fit.augment(side)["i"]) for side in (train, test)]


@pytest.mark.parametrize("kind", ["number", "date", "file"])
def test_split_holds_out_the_latest_rows(kind, tmp_path):
    order = np.random.default_rng(0).permutation(100)
    days = [date(2024, 1, 1) + timedelta(int(k)) for k in order]
    data = pl.DataFrame({"i": order, "t": order if kind == "number" else days})
    if kind == "file":
        data.write_csv(data := tmp_path / "rows.csv")
    assert held_out(data, 0.2) == [list(range(80)), list(range(80, 100))]


@pytest.mark.parametrize(("share", "n_held"), [(0.05, 10), (0.4, 10), (0.6, 20), (0.95, 20)])
def test_rows_of_one_time_stay_together(share, n_held):
    data = pl.DataFrame(
        {"i": range(30), "t": np.repeat(["2023-05-01", "2024-01-01", "2024-02-01"], 10)}
    )
    assert held_out(data, share)[1] == list(range(30 - n_held, 30))


@pytest.mark.parametrize(
    ("times", "options", "words"),
    [
        ([1, 1, 1, 1], {}, "same 't'"),
        ([1, 2, None, 4], {}, "missing in 1 row"),
        (list("abcd"), {}, "numbers or dates"),
        ([1, 2, 3, 4], {"groups": "t"}, "leave out"),
    ],
)
def test_a_split_by_time_refuses(times, options, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.split(pl.DataFrame({"t": times}), time="t", **options)


def test_with_trials_each_deviance_says_what_it_is_of():
    doses = pl.DataFrame({"dose": [1, 2, 3, 4], "dead": [1, 5, 6, 9], "n": 10})
    fit = bh.glm("dead ~ dose", doses, "binomial", trials="n")
    found = bh.evaluate(fit, doses)
    single = doses.join(pl.DataFrame({"k": range(10)}), how="cross")
    each = sm.Logit((single["k"] < single["dead"]).to_numpy(), sm.add_constant(single["dose"]))
    assert_allclose(found.metrics["deviance_explained"], each.fit(disp=False).prsquared)
    assert_allclose(found.metrics["deviance"], fit.deviance / 40)
    lines = dict(found.summary().closing)
    assert lines["Mean deviance"].endswith("(of the rows' totals, per trial)")
    assert "of single trials" in lines["Deviance explained"]
