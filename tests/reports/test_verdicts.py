"""What a report says of how well models predict."""

import re
from functools import cache
from html import unescape

import numpy as np
import pytest
from matplotlib.figure import Figure

import betahat as bh
from betahat.metrics.catalog import METRICS
from betahat.reports.performance import DEFINITIONS


def paragraphs(report):
    return [unescape(each) for each in re.findall(r"<p>([^<]*)</p>", report.html)]


@cache
def of_default():
    return bh.compare("default ~ .", "example:default", ["logit", "lda"])


@pytest.mark.parametrize("by", ["brier_score", "auc", "error_rate"])
def test_a_comparison_on_noise_opens_by_saying_so(by):
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    compared = bh.compare("y ~ x", {"x": x, "y": y > 0}, ["logit", "qda"], by=by)
    opening = paragraphs(bh.report(compared))[0]
    assert opening.startswith("No model beats guessing")
    assert "did best" not in opening


def test_a_lead_is_given_with_its_size_and_its_paired_interval():
    compared = of_default()
    report = bh.report(compared)
    gap, error = compared.differences["lda"]
    assert (
        f"It leads the next model, lda, by {gap:.3g}, or 1.4%, more than chance could explain "
        f"(paired interval {gap - 2 * error:.7f} to {gap + 2 * error:.3g})."
    ) in paragraphs(report)[0]
    assert "Brier score:</strong>" in report.html
    assert "paired SE" not in report.html
    ax = Figure().add_subplot()
    bh.plot.comparison(compared, ax=ax)
    (low, _), (high, _) = ax.collections[1].get_segments()[0]
    assert high - low == pytest.approx(4 * error)


def test_a_lead_in_r_squared_is_as_sure_as_that_in_squared_error():
    models = ["ols", "mpg ~ weight + year"]
    leads = [
        bh.compare("mpg ~ weight", "example:auto", models, by=by).differences["ols"]
        for by in ("r_squared", "mse")
    ]
    assert leads[0][0] / leads[0][1] == pytest.approx(-leads[1][0] / leads[1][1], rel=0.01)


def test_every_metric_is_defined():
    assert DEFINITIONS.keys() == METRICS.keys()


def test_the_headline_is_at_the_chosen_threshold_and_says_where_that_came_from():
    compared = of_default()
    cut = compared.threshold(cost_fn=10)
    counts = compared.roc().confusion(cut)
    _, headline, origin, *_ = paragraphs(bh.report(compared, cost_fn=10))
    assert f"of {cut:.6g}, logit is wrong for {counts.error_rate:.2%}" in headline
    assert f"misses {counts.fn}, and raises {counts.fp} false alarms" in headline
    assert "a missed case costs 10 and a false alarm 1" in origin
    fit = compared.refit("example:default", cost_fn=10)
    assert origin in paragraphs(bh.report(fit, "example:default"))
    assert origin not in fit.with_threshold(0.3).notes


def test_an_evaluation_is_reported_at_the_threshold_given():
    fit = bh.logit("default ~ balance", "example:default")
    expected = bh.evaluate(fit, "example:default", threshold=0.1).confusion
    report = bh.report(bh.evaluate(fit, "example:default"), threshold=0.1)
    assert f"wrong for {expected.error_rate:.2%}" in paragraphs(report)[0]
    assert f"<dt>Sensitivity</dt><dd>{expected.sensitivity:.4g}<" in report.html
    with pytest.raises(bh.BetahatError, match="result of compare"):
        bh.report(fit, cost_fn=10)
    with pytest.raises(bh.BetahatError, match="either"):
        bh.report(of_default(), cost_fn=10, threshold=0.1)


def test_folds_in_time_count_the_rows_scored():
    compared = bh.compare("Direction ~ Lag1", "example:smarket", ["logit"], time="Year")
    scored = compared.results["logit"].confusion.nobs
    for result in (compared, compared.results["logit"]):
        text = " ".join(paragraphs(bh.report(result)))
        assert f"{scored:,} of the 1,250 rows were scored" in text
        assert "Each " not in text


@pytest.mark.parametrize("response", ["log(weight)", "sqrt(weight)", "I(weight/1000)"])
def test_misses_are_in_the_responses_own_units(response):
    auto = bh.example("auto")
    train, test = auto[::2], auto[1::2]
    fit = bh.ols(f"{response} ~ horsepower", train)
    report = bh.report(fit, train, test=test)
    said = [words for words in paragraphs(report) if words.startswith("On average")]
    for words, rows in zip(said, (test, train), strict=True):
        miss = np.abs(fit.predict(rows, scale="original") - rows["weight"].to_numpy()).mean()
        assert f"misses weight by {miss:.0f}." in words
    assert "weight against Predicted weight" in report.html
    assert ": weight against horsepower" in report.html
    assert "The checks found" in report.html


def test_misses_that_are_in_logarithms_are_also_given_as_a_factor():
    judged = bh.cross_validate("log10(weight) ~ horsepower", "example:auto")
    factor = 10 ** judged.metrics["mae"]
    assert f"of weight are typically out by a factor of {factor:.3g}." in bh.report(judged).html


def test_a_curve_in_original_units_is_the_exponential_of_the_curve():
    fit = bh.ols("log(mpg) ~ weight", "example:auto")
    logged, own = Figure().subplots(2)
    bh.plot.fitted(fit, "example:auto", ax=logged)
    bh.plot.fitted(fit, "example:auto", scale="original", ax=own)
    assert own.lines[0].get_ydata() == pytest.approx(np.exp(logged.lines[0].get_ydata()))
    assert np.array(own.collections[0].get_offsets())[:, 1] == pytest.approx(
        bh.example("auto")["mpg"].to_numpy()
    )


def test_a_pooled_standard_deviation_is_labelled():
    shared, own = (str(bh.fit("Species ~ .", "example:iris", model)) for model in ("lda", "qda"))
    assert "pooled_std_dev" in shared
    assert "pooled" not in own
