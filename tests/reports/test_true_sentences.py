"""A report claims no more than its fit shows, and advises only options that the fit takes."""

import re
from functools import cache
from html import unescape

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import betahat as bh
from betahat.reports.meanings import GAP, NO_DIFFERENCE, meanings
from betahat.reports.pictures import Gallery

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    for name in ("add", "add_panels"):
        monkeypatch.setattr(Gallery, name, lambda *args, **options: None)


@cache
def rows():
    rng, n = np.random.default_rng(0), 400
    z, u, noise = rng.normal(size=(3, n))
    x, group = z + u, np.arange(n) % 20
    return pl.DataFrame(
        {
            "x": x,
            "z": z,
            "u": u,
            "noise": noise,
            "group": group,
            "region": group % 5,
            "w": rng.uniform(1, 3, n),
            "y": x + np.exp(x / 2) * rng.normal(size=n),
            "event": 1 * (x + rng.logistic(size=n) > 0),
            "n": np.full(n, 8),
            "wins": rng.binomial(8, rng.beta(0.5, 0.5, n)),
            "visits": rng.poisson(np.exp(1 + rng.normal(size=n))),
        }
    )


def page(fit):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", bh.report(fit, rows()).html)).split())


def said(fit):
    return {each.name: each.words for each in meanings(fit._model)}


@pytest.mark.parametrize(("response", "is_ruled_out"), [("I(u + z)", True), ("noise", False)])
def test_no_difference_is_left_open_only_if_anderson_and_rubins_test_leaves_it(
    response, is_ruled_out
):
    fit = bh.iv(f"{response} ~ 1 | u ~ z", rows())
    row = fit.tidy().row(1, named=True)
    assert (row["conf_low"], row["conf_high"]) == (-np.inf, np.inf)
    assert (row["p_value"] < 0.05) == is_ruled_out
    assert said(fit)["u"].endswith(GAP if is_ruled_out else NO_DIFFERENCE)


def test_a_quantiles_slope_is_not_given_as_that_of_the_response():
    assert "in the 0.9 quantile of y (95%" in said(bh.quantile("y ~ x", rows(), tau=0.9))["x"]


def test_it_is_rows_that_share_a_fixed_effect():
    words = page(bh.iv("y ~ noise | group | x ~ z", rows()))
    assert "need not be effects. The rows compared also have the same group." in words


def test_predictors_are_not_credited_with_what_fixed_effects_explain():
    assert "The model explains" in page(bh.poisson("visits ~ noise | group", rows()))


def test_a_penalty_that_leaves_everything_or_nothing():
    assert "shrinks these" not in page(bh.ridge("y ~ x", rows(), penalty=0))
    words = page(bh.lasso("y ~ x + noise", rows(), penalty=100))
    assert "no predictor moves the predictions" in words
    assert "simpler model" not in words


TRIALS = {"family": "binomial", "trials": "n"}


@pytest.mark.parametrize(
    ("model", "formula", "options", "concern", "refused"),
    [
        (bh.logit, "event ~ x | group", {"cluster": "region"}, "few clusters", "HC3"),
        (bh.iv, "y ~ 1 | x ~ z", {"sampling_weights": "w"}, "go unchecked", "HC1"),
        (bh.iv, "y ~ 1 | x ~ z", {"vcov": "HAC"}, "go unchecked", "cluster="),
        (bh.gam, "event ~ s(x)", {}, "takes two values", "Use ols"),
        (bh.mixed, "event ~ x + (1 | group)", {}, "takes two values", "Use ols"),
        (bh.mixed, "wins ~ x + (1 | group)", TRIALS, "Overdispersion", "negative_binomial"),
        (bh.ridge, "wins ~ x", {**TRIALS, "penalty": 0.1}, "Overdispersion", "negative_binomial"),
        (bh.ridge, "y ~ x", {"sampling_weights": "w", "penalty": 0.1}, "is unequal", "Weights, a"),
    ],
)
def test_advice_names_no_option_that_the_fit_refuses(model, formula, options, concern, refused):
    words = page(model(formula, rows(), **options))
    assert concern in words
    assert refused not in words


@pytest.mark.parametrize(
    ("model", "response", "options", "is_median"),
    [
        (bh.ols, "log(w)", {}, True),
        (bh.quantile, "log(w)", {"tau": 0.9}, False),
        (bh.glm, "I(w / 1000)", {"family": "gamma"}, False),
    ],
)
def test_only_a_mean_taken_back_through_a_curve_is_called_a_median(
    model, response, options, is_median
):
    ax = Figure().add_subplot()
    bh.plot.fitted(model(f"{response} ~ x", rows(), **options), rows(), scale="original", ax=ax)
    assert any("median" in each.get_text() for each in ax.findobj(Text)) == is_median


def test_effects_on_a_response_of_two_labels_say_which_is_counted():
    data = rows().with_columns(answer=pl.col("event").replace_strict({0: "no", 1: "yes"}))
    fit = bh.ols("answer ~ x", data)
    effects = bh.marginal_effects(fit, data)
    assert effects.outcome == "the share with answer = yes"
    assert effects.tidy()["estimate"][0] > 0
    (meaning,) = meanings(fit._model)
    assert meaning.estimate.scale.startswith("Difference in percentage points of the share")


def test_weighted_cases_do_not_pass_for_rows():
    assert "Counting by weight, it finds" in page(bh.logit("event ~ x", rows(), weights="w"))
    assert f"of the {rows()['event'].sum()} cases" in (words := page(bh.logit("event ~ x", rows())))
    assert "by weight" not in words


def test_a_quantile_of_a_logarithm_is_no_geometric_mean():
    with pytest.raises(bh.BetahatError, match="ratios of quantiles"):
        bh.quantile("log(w) ~ x", rows(), tau=0.9).tidy(exponentiate=True)
