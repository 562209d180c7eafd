"""`anova` and `vif` print in full under a true heading, and are still Polars frames."""

import pickle
import re

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from support import quietly

import betahat as bh

AUTO = bh.example("auto").with_columns(heavy=pl.col("weight") > 3000)


def test_every_row_is_printed_past_the_usual_limit():
    names = [f"v{j:03}" for j in range(205)]
    rng = np.random.default_rng(0)
    fit = bh.ols("y ~ .", {name: rng.normal(size=300) for name in ["y", *names]})
    for table in (bh.vif(fit), bh.anova(fit)):
        for shown in (str(table), repr(table), table._repr_html_()):
            assert re.findall(r"v\d{3}(?=  |</td>)", shown) == names


def test_models_are_numbered_as_their_rows_are():
    small, big = (bh.ols(formula, AUTO) for formula in ("mpg ~ weight", "mpg ~ weight + year"))
    shown = str(bh.anova(big, small))
    assert re.search(r"Model 1: mpg ~ weight \(ols\)\nModel 2: mpg ~ weight \+ year", shown)
    assert re.findall(r"^(\d) +(\d+)", shown, re.MULTILINE) == [("1", "390"), ("2", "389")]


@pytest.mark.parametrize(("kind", "said"), [("I", "I (seq"), ("II", "II,"), ("III", "III,")])
def test_the_type_is_named(kind, said):
    assert f"Type:  {said}" in str(bh.anova(bh.ols("mpg ~ weight * year", AUTO), kind=kind))


@pytest.mark.parametrize("n_fits", [1, 2])
@pytest.mark.parametrize(
    ("model", "formula", "options", "title"),
    [
        ("ols", "mpg ~ weight", {}, "Analysis of variance"),
        ("ols", "mpg ~ weight", {"vcov": "HC3"}, "Wald tests"),
        ("ols", "mpg ~ weight", {"cluster": "year"}, "Wald tests"),
        ("robust", "mpg ~ weight", {}, "Wald tests"),
        ("glm", "mpg ~ weight", {"family": "gamma"}, "Analysis of deviance"),
        ("logit", "heavy ~ mpg", {}, "Analysis of deviance"),
        ("logit", "heavy ~ mpg", {"firth": True}, "Wald tests"),
        ("mixed", "mpg ~ weight + (1 | year)", {}, "Wald tests|Likelihood ratio"),
        ("gam", "mpg ~ s(weight)", {}, "Wald tests|Analysis of"),
    ],
)
def test_p_values_follow_from_the_heading(model, formula, options, title, n_fits):
    formulas = [f"{formula} + poly(acceleration, 2)", formula][:n_fits]
    with quietly():
        table = bh.anova(*(getattr(bh, model)(f, AUTO, **options) for f in formulas), data=AUTO)
    row = table.row(1 if n_fits == 2 else table["df"].to_list().index(2), named=True)
    if stated := re.search(r"F, with (?:the .* df and )?([\w.]+)", str(table)):
        expected = stats.f.sf(row["statistic"], row["df"], row.get(stated[1]) or float(stated[1]))
    else:
        assert "chi-squared, with" in str(table)
        expected = stats.chi2.sf(row["statistic"], row["df"])
    assert row["p_value"] == pytest.approx(expected, rel=1e-5, abs=0)
    assert re.match(title, str(table))


def test_vif_says_when_it_is_not_the_usual_one():
    assert "Type" not in str(bh.vif(bh.ols("mpg ~ weight + year", AUTO)))
    assert "uncentred" in str(bh.vif(bh.ols("mpg ~ 0 + weight + year", AUTO)))
    assert "as ols would" in str(bh.vif(bh.lda("heavy ~ mpg + year", AUTO), AUTO))


@pytest.mark.parametrize("verb", [bh.anova, bh.vif])
def test_they_are_frames(verb):
    table = verb(bh.ols("mpg ~ weight + year", AUTO.to_pandas()))
    assert isinstance(table, pl.DataFrame)
    assert_frame_equal(table, pl.DataFrame(table.to_dict()))
    assert table.to_pandas()["term"][1] == table["term"][1] == "year"
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    # A heading might not be true of what is made from the table.
    chosen = table.filter(pl.col("term") == "year")
    assert str(chosen) == str(pl.DataFrame(chosen))
    assert chosen._repr_html_() == pl.DataFrame(chosen)._repr_html_()


def test_names_stay_text_in_a_notebook():
    fit = bh.ols("mpg ~ `<b>` + year", AUTO.rename({"weight": "<b>"}))
    assert "<b>" not in bh.anova(fit)._repr_html_() + bh.vif(fit)._repr_html_()


@pytest.mark.parametrize("options", [{"vcov": "HC3"}, {"cluster": "year"}, {"firth": True}])
def test_wald_tests_have_no_empty_column_of_deviances(options):
    with quietly():
        table = bh.anova(bh.logit("heavy ~ mpg + acceleration", AUTO, **options))
    assert "deviance" not in table.columns
