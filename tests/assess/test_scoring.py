"""What scoring teams report: gains, KS, groups, costs, and out-of-fold calibration."""

from datetime import date, timedelta
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp
from sklearn.calibration import calibration_curve
from sklearn.metrics import recall_score, roc_auc_score
from support import in_batches

import betahat as bh


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(8)
    x, customer = rng.normal(size=600), rng.integers(0, 150, 600)
    day = customer * 2 + rng.integers(0, 60, 600)
    return pl.DataFrame(
        {
            "x": x,
            "bad": (x + rng.logistic(size=600) > 1) * 1,
            "customer": customer,
            "day": [date(2024, 1, 1) + timedelta(int(d)) for d in day],
            "branch": [[None, "north", "south"][k] for k in rng.integers(0, 3, 600)],
        }
    )


@pytest.mark.parametrize("seed", range(8))
def test_ks_and_gini_with_ties_and_counts(seed):
    rng = np.random.default_rng(seed)
    truth, counts = rng.random(80) < 0.2 + seed / 12, rng.integers(1, 4, 80)
    score = rng.integers(0, 3 + seed**2, 80) + truth * (seed - 3)
    curve = bh.roc(truth, score, counts=counts)
    truth, score = truth.repeat(counts), score.repeat(counts)
    assert curve.ks == pytest.approx(
        ks_2samp(score[truth], score[~truth], method="asymp").statistic
    )
    assert curve.gini == pytest.approx(2 * roc_auc_score(truth, score) - 1)
    assert_allclose(curve.gains(), bh.roc(truth, score).gains())


def test_gains_are_the_mean_over_the_orders_of_tied_rows():
    truth, score = np.array([1, 0, 1, 0, 0, 1]), np.array([9, 5, 5, 5, 1, 1])
    orders = [list(x) for x in permutations(range(6)) if (np.diff(score[list(x)]) <= 0).all()]
    events = np.mean([truth[order].reshape(3, 2).sum(axis=1) for order in orders], axis=0)
    table = bh.roc(truth, score).gains(3)
    assert_allclose(table["events"], events)
    assert_allclose(table["gain"], events.cumsum() / 3)
    assert_allclose(table["lift"], events / 2 / truth.mean())
    assert table["min_score"].to_list() == [5, 5, 1]


def test_weighted_gains_interpolate_the_cumulative_events():
    rng = np.random.default_rng(1)
    truth, score, weights = rng.random(90) < 0.3, rng.normal(size=90), rng.uniform(1, 50, 90)
    order = np.argsort(-score)
    rows, events = (np.append(0, x[order].cumsum() / x.sum()) for x in (weights, weights * truth))
    table = bh.roc(truth, score, weights=weights).gains()
    assert_allclose(table["gain"], np.interp(np.arange(1, 11) / 10, rows, events))


@pytest.mark.parametrize("formula", ["bad ~ x", "x ~ customer"])
def test_each_group_is_judged_as_it_would_be_alone(loans, formula):
    fit = bh.fit(formula, loans)
    judged = bh.evaluate(fit, in_batches(loans, 70), by="branch")
    assert judged.by_group()["branch"].to_list() == ["north", "south", "(missing)"]
    assert judged.metrics == pytest.approx(bh.evaluate(fit, loans).metrics)
    for label, own in judged.groups.items():
        rows = loans.filter(pl.col("branch").fill_null("(missing)") == label)
        assert own.nobs == len(rows)
        assert own.metrics == pytest.approx(bh.evaluate(fit, rows).metrics)
    assert "By branch" in str(judged)


def test_groups_from_dates_and_their_limit(loans):
    fit = bh.logit("bad ~ x", loans)
    months = bh.evaluate(fit, loans, by="month(day)").by_group()
    expected = loans.group_by(pl.col("day").dt.month()).agg(pl.mean("bad")).sort("day")
    assert_allclose(months["observed"], expected["bad"])
    assert next(iter(bh.evaluate(fit, loans, by="day").groups)) == str(loans["day"].min())
    with pytest.raises(bh.BetahatError, match="1,000 groups"):
        bh.evaluate(fit, pl.concat([loans, loans]).with_row_index(), by="index")


def test_rates_and_cost_at_a_threshold(loans):
    fit, truth = bh.logit("bad ~ x", loans), loans["bad"].to_numpy()
    cv = bh.cross_validate("bad ~ x", loans, threshold=0.2, cost_fn=5, predictions=True)
    judged = bh.evaluate(fit, loans, threshold=0.2, cost_fn=5)
    for found, risk in ((cv, cv.predictions["p_1"].to_numpy()), (judged, fit.probability(loans))):
        called = risk > 0.2
        assert found.metrics["sensitivity"] == pytest.approx(recall_score(truth, called))
        assert found.metrics["error_rate"] == pytest.approx(np.mean(called != truth))
        assert found.metrics["cost"] == pytest.approx(np.mean((called != truth) * (1 + 4 * truth)))


def test_costs_need_a_positive_class(loans):
    named = loans.with_columns(pl.col("bad").replace_strict({1: "bad", 0: "good"}))
    with pytest.raises(bh.BetahatError, match="only the alphabet"):
        bh.evaluate(bh.logit("bad ~ x", named), named, cost_fn=5)
    with pytest.raises(bh.BetahatError, match="only the alphabet"):
        bh.cross_validate("bad ~ x", named, cost_fn=5)
    with pytest.raises(bh.BetahatError, match="two classes"):
        bh.cross_validate("x ~ customer", loans, threshold=0.3)


def test_out_of_fold_calibration_is_drawn_and_reported(loans):
    cv = bh.cross_validate("bad ~ x", loans, predictions=True)
    observed, predicted = calibration_curve(loans["bad"], cv.predictions["p_1"], n_bins=10)
    assert_allclose(cv.calibration.table()["predicted"], predicted)
    assert_allclose(bh.plot.calibration(cv).axes[0].lines[1].get_ydata(), observed)
    assert_allclose(bh.plot.gains(cv).axes[0].lines[1].get_ydata()[10::10], cv.roc.gains()["gain"])
    page = bh.report(cv).html
    assert "Gains by decile" in page
    assert "out-of-fold rows" in page


def test_later_groups_are_predicted_from_earlier_rows_of_others(loans):
    options = {"folds": 3, "time": "day", "groups": "customer", "predictions": True}
    cv = bh.cross_validate("x ~ bad", in_batches(loans, 70), **options)
    for _, held in cv.predictions.group_by("fold"):
        test = loans[held["row"]]
        train = loans.filter(pl.col("day") < test["day"].min())
        assert len(loans.filter(pl.col("customer").is_in(test["customer"].to_list()))) == len(test)
        assert not set(train["customer"]) & set(test["customer"])
        assert_allclose(held["predicted"], bh.ols("x ~ bad", train).predict(test))
    panel = loans.with_columns(customer=pl.int_range(600) % 20, day=pl.int_range(600) // 20)
    with pytest.raises(bh.BetahatError, match="starts at the same"):
        bh.cross_validate("x ~ bad", panel, **options)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y", "%d %b %Y"])
@pytest.mark.parametrize("every", ["1d", "61d"])
def test_time_may_be_dates_held_as_text(loans, spelling, every):
    dated = loans.with_columns(pl.col("day").dt.truncate(every))
    written = dated.with_columns(pl.col("day").dt.strftime(spelling))
    found, expected = (
        bh.cross_validate("x ~ bad", d, time="day", folds=3) for d in (written, dated)
    )
    assert found.metrics == pytest.approx(expected.metrics)
