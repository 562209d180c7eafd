"""Options that meet: each gives in one function what it gives in another."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=90), "g": RNG.choice(list("abc"), 90)}).assign(
    y=lambda rows: rows.x + RNG.normal(size=90),
    amount=lambda rows: np.exp(rows.y),
    count=lambda rows: RNG.poisson(np.exp(rows.x)),
    event=lambda rows: (rows.y > 0).astype(int),
)


@pytest.mark.parametrize("kind", ["sequential", "II", "III"])
@pytest.mark.parametrize("vcov", ["classical", "HC1"])
def test_anova_refuses_other_data_though_it_needs_none(kind, vcov):
    fit = bh.ols("y ~ x + g", ROWS, vcov=vcov)
    assert bh.anova(fit, kind=kind, data=ROWS).equals(bh.anova(fit, kind=kind))
    with pytest.raises(bh.BetahatError, match="values of 'x' differ"):
        bh.anova(fit, kind=kind, data=ROWS.assign(x=ROWS.x.to_numpy()[::-1]))


def test_cross_validation_refuses_the_counts_that_the_fit_refuses():
    with pytest.raises(bh.BetahatError, match="need counts"):
        bh.cross_validate("amount ~ x", ROWS, "poisson", folds=3)


@pytest.mark.parametrize(
    "call",
    [
        bh.marginal_effects,
        lambda fit, data, **options: bh.means(fit, data, "g", **options),
        lambda fit, data, **options: bh.means(fit, data, "g", average="observed", **options),
    ],
)
def test_averages_can_leave_out_unseen_levels(call):
    fit = bh.poisson("count ~ x + g", ROWS)
    new = ROWS.assign(g=ROWS.g.where(ROWS.index >= 5, "d"))
    with pytest.warns(bh.BetahatWarning, match="Left out 5 rows"):
        found = call(fit, new, unseen="missing")
    assert_allclose(found.estimate, call(fit, ROWS[5:]).estimate)


@pytest.mark.parametrize(
    ("formula", "options", "named"),
    [
        ("count ~ x", {"family": "poisson"}, bh.spec("glm", family="poisson")),
        ("event ~ x", {"link": "probit"}, bh.spec("glm", family="binomial", link="probit")),
        ("g ~ x", {"order": [*"bac"], "link": "probit"}, bh.spec("ordinal")),
        ("y ~ x", {"mix": 0.3, "penalty": 0.1}, bh.spec("elastic_net")),
    ],
)
def test_an_option_can_name_the_model(formula, options, named):
    named = bh.spec(named, **options)
    assert_allclose(bh.fit(formula, ROWS, **options).coef, bh.fit(formula, ROWS, named).coef)
    found = bh.cross_validate(formula, ROWS, folds=3, **options)
    assert found.tidy().equals(bh.cross_validate(formula, ROWS, named, folds=3).tidy())


def test_a_family_names_the_model_of_a_search():
    assert bh.select("count ~ x + g", ROWS, family="poisson").model == "glm"


def test_auto_says_that_it_ignores_the_order_of_classes():
    ranked = ROWS.assign(g=pd.Categorical(ROWS.g, ordered=True))
    assert "ordinal" in bh.fit("g ~ x", ranked).notes[-1]
    assert "ordinal" not in bh.fit("g ~ x", ROWS).notes[-1]


RARE_GAPS = ROWS.assign(x=ROWS.x.mask(ROWS.index.isin(ROWS.index[ROWS.event == 1][:2])))


def test_an_indicator_that_separates_is_explained():
    telling = ROWS.assign(x=ROWS.x.mask(ROWS.event * ROWS.x > 0))
    with pytest.warns(bh.BetahatWarning, match=r"Separation.*`- is\.na\(x\)`"):
        bh.logit("event ~ x", telling, impute=True)
    with pytest.raises(bh.BetahatError, match=r"`- is\.na\(x\)`"):
        bh.qda("event ~ x", telling, impute=True)


@pytest.mark.filterwarnings("ignore:Filled in")
@pytest.mark.parametrize("function", [bh.logit, bh.qda, bh.select])
def test_gaps_can_be_filled_without_their_indicator(function, tmp_path):
    by_hand = RARE_GAPS.fillna({"x": RARE_GAPS.x.median()})
    bh.save(function("event ~ x - is.na(x)", RARE_GAPS, impute=True), tmp_path / "model.json")
    found = bh.load(tmp_path / "model.json").probability(RARE_GAPS)
    assert_allclose(found, function("event ~ x", by_hand).probability(by_hand))
