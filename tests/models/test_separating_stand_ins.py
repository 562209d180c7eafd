"""Columns that `impute` and `lump` add must not let a few rows rule an outcome out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base.errors import BetahatWarning

MODELS = [
    ("won", bh.spec("logit")),
    ("won", bh.spec("glm", family="binomial", link="probit")),
    ("hits", bh.spec("poisson")),
    ("hits", bh.spec("glm", family="negative_binomial")),
    ("grade", bh.spec("multinomial")),
    ("grade", bh.spec("ordinal")),
    ("won", bh.spec("lda")),
    ("won", bh.spec("qda")),
]


def complete(n=400):
    """The first 60 rows have the lowest outcome, and the next 60 have them all."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, n))
    hits = rng.poisson(rng.gamma(2, np.exp(x / 2) / 2)) * (np.arange(n) >= 60)
    g = rng.choice(list("abc"), n, p=[0.3, 0.5, 0.2]).astype(object)
    return pd.DataFrame(
        {"x": x, "z": z, "g": g, "hits": hits, "won": hits > 0, "grade": np.minimum(hits, 2)}
    )


@pytest.mark.parametrize(("response", "model"), MODELS)
def test_a_few_gaps_and_rare_labels_are_filled_in_unmarked(response, model, tmp_path):
    train = complete().assign(h=lambda rows: rows["g"].to_numpy()[::-1])
    train.loc[:1, "x"], train.loc[2:4, "g"], train.loc[5, "h"] = None, None, "rare"
    train.loc[60:119, "z"] = None
    fit = bh.fit(f"{response} ~ x + g + h + z", train, model, impute=True, lump=2)
    filled = train.fillna({**train[["x", "z"]].median(), "g": "b"}).replace({"h": {"rare": "b"}})
    plain = bh.fit(f"{response} ~ x + g + h + z + no_z", filled.assign(no_z=train.z.isna()), model)
    assert len(fit.terms) == len(plain.terms)
    assert "Left out 'g[(missing)]', 'h[(other)]', 'is.na(x)[True]', by which" in fit.notes[-1]
    bh.save(fit, tmp_path / "fit.json")
    judged = bh.evaluate(bh.load(tmp_path / "fit.json"), train)
    assert judged.on_training_rows
    assert judged.metrics == pytest.approx(
        bh.evaluate(plain, filled.assign(no_z=train.z.isna())).metrics
    )


@pytest.mark.parametrize("other", ["z", "g"])
def test_of_two_columns_that_differ_in_one_row_the_first_stands_for_both(other):
    train = complete()
    train.loc[60:119, ["x", other]] = None
    train.loc[0, "x"] = None
    fit = bh.logit(f"won ~ {other} + x", train, impute=True)
    assert np.isfinite(fit.coef).all()
    assert fit.terms[-1] == ("is.na(z)[True]" if other == "z" else "x")


def test_a_rare_missing_label_joins_the_other_rare_ones():
    train = complete()
    train.loc[:3, "g"], train.loc[60:79, "g"] = None, list("klmnopqrst") * 2
    fit = bh.logit("won ~ g", train, impute=True, lump=3)
    assert fit.terms[-1] == "g[(other)]"
    assert_allclose(fit.probability(train[:1]), train["won"][60:80].sum() / 24)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("won ~ x", bh.spec("logit", firth=True)),
        ("won ~ x", bh.spec("ridge", penalty=0.1)),
        ("hits ~ x", bh.spec("ols")),
        ("hits ~ x", bh.spec("glm", family="gaussian")),
    ],
)
def test_models_that_cannot_separate_keep_the_indicator(formula, model):
    train = complete()
    train.loc[0, "x"] = None
    assert bh.fit(formula, train, model, impute=True).terms[-1] == "is.na(x)[True]"


@pytest.mark.parametrize(
    ("terms", "n_gaps", "count"), [("x + is.na(x)", 1, 1), ("x", 60, 1), ("x", 1, 60)]
)
def test_separation_that_is_asked_for_or_no_chance_stays_and_evaluate_warns(terms, n_gaps, count):
    train = complete().assign(n=1)
    train.loc[: n_gaps - 1, ["x", "n"]] = None, count
    with pytest.warns(BetahatWarning, match="Separation"):
        fit = bh.logit(f"won ~ {terms}", train, impute=True, counts="n")
    assert fit["is.na(x)[True]"]["estimate"] == -np.inf
    with pytest.warns(BetahatWarning) as caught:
        judged = bh.evaluate(fit, train[:200])
    note = str(caught[-1].message)
    assert f"gives {n_gaps} row" in note
    assert note in judged.notes


@pytest.mark.filterwarnings("ignore::betahat.base.errors.BetahatWarning")
def test_no_fold_or_selection_is_certain():
    train = complete()
    train.loc[[0, train["won"].idxmax()], "x"] = None
    assert bh.cross_validate("won ~ x", train, impute=True).metrics["log_loss"] < 0.7
    train.loc[train["won"], "x"] = train["x"].fillna(1)
    assert bh.select("won ~ x + z", train, impute=True).terms == ["Intercept", "x"]


def test_no_note_says_that_unmarked_gaps_are_marked():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = (rng.logistic(size=200) < x) * 1
    x[np.flatnonzero(y == 0)[:2]] = np.nan
    text = " ".join(str(bh.logit("y ~ x", {"x": x, "y": y}, impute=True)).split())
    assert "Filled in 2 missing values" in text
    assert "filled in unmarked" in text
    assert "marked by is.na()" not in text
