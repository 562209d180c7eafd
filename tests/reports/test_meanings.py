"""A report's sentences are true under each family and link."""

import re
from functools import cache
from html import unescape

import numpy as np
import polars as pl
import pytest
from support import quietly

import betahat as bh
from betahat.reports.meanings import UNTESTED, meanings

ORDER = ["Bad", "Medium", "Good"]
# With no rows, the step in Price is 50: about three tenths of its range.
PAIR = {"Price": [100, 150], "Population": [50, 50]}


@cache
def seats():
    return bh.example("carseats").with_columns(
        amount=pl.col("Sales") + 1, high=pl.col("Sales") > 11, share=pl.col("Sales") / 20
    )


def said(fit):
    return {each.name: each.words for each in meanings(fit._model)}


def number_before(words, sentence):
    found = re.search(rf"(\S+) {re.escape(words)} \(95% interval", sentence)
    assert found, sentence
    return float(found[1].replace("−", "-"))


def page(fit, data):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", bh.report(fit, data).html)).split())


def odds(p):
    return p / (1 - p)


@pytest.mark.parametrize(
    ("response", "family", "link", "words", "measure"),
    [
        ("Advertising", "poisson", "log", "the rate of Advertising", np.abs),
        ("Advertising", "negative_binomial", "log", "the rate of Advertising", np.abs),
        ("amount", "gamma", "log", "the mean amount", np.abs),
        ("US", "binomial", "log", "the risk of US = Yes", np.abs),
        ("US", "binomial", "logit", "the odds of US = Yes", odds),
        ("US", "binomial", "cloglog", "the hazard of US = Yes", lambda p: -np.log(1 - p)),
        ("share", "quasibinomial", "logit", "the odds of a success in share", odds),
    ],
)
def test_a_ratio_is_that_of_the_predictions(response, family, link, words, measure):
    fit = bh.glm(f"{response} ~ Price", seats(), family, link=link)
    before, after = measure(fit.predict(PAIR))
    ratio = number_before(f"times {words}", said(fit)["Price"])
    assert ratio - 1 == pytest.approx(after / before - 1, rel=0.05)


def test_a_rate_is_per_unit_of_the_exposure():
    fit = bh.poisson("Advertising ~ Price + offset(log(Population))", seats())
    assert "the rate of Advertising per unit of Population" in said(fit)["Price"]
    assert "from 1 predictor, with the offset log(Population)." in page(fit, seats())
    other = bh.poisson("Advertising ~ Price + offset(log10(Population))", seats())
    assert "per unit" not in said(other)["Price"]


@pytest.mark.parametrize(
    ("response", "family", "words", "unit"),
    [
        ("US", "binomial", "percentage points in the probability of US = Yes", 100),
        ("Advertising", "poisson", "in Advertising", 1),
    ],
)
def test_the_identity_link_gives_a_difference(response, family, words, unit):
    fit = bh.glm(f"{response} ~ Price", seats(), family, link="identity")
    change = unit * np.diff(fit.predict(PAIR))[0]
    assert number_before(words, said(fit)["Price"]) == pytest.approx(change, rel=0.005)


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [("high", "binomial", "probit"), ("amount", "gamma", "inverse"), ("amount", "gamma", "sqrt")],
)
def test_other_links_give_a_direction_and_no_ratio(response, family, link):
    fit = bh.glm(f"{response} ~ Price", seats(), family, link=link)
    assert np.diff(fit.predict(PAIR))[0] < 0
    sentence = said(fit)["Price"]
    assert "goes with a lower" in sentence
    change = number_before(f"on the {link} scale", sentence)
    assert change == pytest.approx(50 * fit.coef[1], rel=0.005)
    text = page(fit, seats())
    assert not re.search(r"(?i)\bodds\b|\d times the (rate|risk|mean)", text.split("Estimates")[1])
    assert "Average change in" in text


def test_ordinal_slopes_are_cumulative_odds_and_cutpoints_get_no_words():
    fit = bh.ordinal("ShelveLoc ~ Sales", seats(), order=ORDER)
    (term, sentence), *others = said(fit).items()
    assert (term, others) == ("Sales", [])
    ratio = number_before("times the odds of a higher rather than a lower ShelveLoc", sentence)
    before, after = odds(1 - fit.predict_proba({"Sales": [5, 9.9]}).cumsum(axis=1)[:, :2])
    assert after / before == pytest.approx([ratio, ratio], rel=0.005)
    for link in ("probit", "cloglog"):
        sentence = said(bh.ordinal("ShelveLoc ~ Sales", seats(), order=ORDER, link=link))["Sales"]
        assert "goes with higher classes of ShelveLoc" in sentence
        assert "times" not in sentence


def test_theta_and_the_dispersion_are_explained():
    fit = bh.glm("Advertising ~ Price", seats(), "negative_binomial")
    assert f"θ is estimated as {fit.theta:.3g}" in page(fit, seats())
    for family, words in [("quasipoisson", "the mean."), ("gamma", "the square of the mean.")]:
        fit = bh.glm("amount ~ Price", seats(), family)
        assert f"{fit.dispersion:.3g} (the dispersion) times {words}" in page(fit, None)
    fixed = page(bh.poisson("Advertising ~ Price", seats()), None)
    assert re.findall(r"\w*dispersion", fixed) == ["Overdispersion"]  # only the summary's note


def test_an_estimate_without_a_test_gets_no_words():
    data = {"x": [0, 1, 2, 3, 4, 5], "y": [0, 0, 0, 2, 5, 9]}
    with pytest.warns(bh.BetahatWarning, match="boundary"):
        fit = bh.poisson("y ~ x", data, link="identity")
    assert said(fit) == {"x": UNTESTED}
    assert UNTESTED in page(fit, data)


def test_a_caveat_is_shown_once():
    with quietly():
        fit = bh.select("US ~ Price + Advertising + Age", seats())
    (caveat, *_), text = fit._model.caveats, page(fit, seats())
    assert "Average change in" in text
    assert text.count(caveat) == 1
