"""A file, a frame and a record of the same rows get the same score."""

import datetime as dt
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

CONTAINERS = {
    "polars": lambda rows: rows,
    "pandas": pl.DataFrame.to_pandas,
    "categories": lambda rows: rows.to_pandas().astype({"term": "category"}),
    "arrow": pl.DataFrame.to_arrow,
    "lazy": pl.DataFrame.lazy,
    "records": pl.DataFrame.to_dicts,
    "where": lambda rows: bh.source(rows, where="bad >= 0"),
}


def as_file(rows, separator=",", **options):
    return bh.source(io.StringIO(rows.write_csv(separator=separator)), **options)


@pytest.fixture(scope="module")
def loans():
    """Rows as a lender exports them, and the same rows cleaned by other means."""
    rng, n = np.random.default_rng(0), 600
    is_long, enquiries, rate = rng.random(n) < 0.3, rng.poisson(2, n), rng.integers(50, 250, n)
    start = np.datetime64("2020-01-01") + rng.integers(900, size=n)
    bad = rng.random(n) < expit(-3 + 1.5 * is_long + 0.3 * enquiries + rate / 200)
    clean = pl.DataFrame(
        {
            "bad": bad.astype(int),
            "term": np.where(is_long, "60 months", "36 months"),
            "enquiries": enquiries,
            "rate": rate / 1_000,
            "start": start,
        }
    ).with_columns(
        pl.when(pl.Series(rng.random(n) > 0.05)).then(name).alias(name)
        for name in ("term", "enquiries", "rate", "start")
    )
    raw = clean.with_columns(
        term=(" " + pl.col("term")).fill_null("unknown"),
        enquiries=pl.col("enquiries").fill_null(-999),
        rate=((100 * pl.col("rate")).round(1).cast(pl.String) + "%").fill_null("-999.0"),
        start=pl.col("start").fill_null(dt.date(9999, 12, 31)),
    )
    return raw, clean


CODES = ["-999", "unknown", "9999-12-31"]


@pytest.mark.parametrize("impute", [False, True])
@pytest.mark.parametrize("term", ["term", "I(term == '60 months')", "1 | term"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_model_of_a_file_cleans_any_rows_alike(loans, container, term, impute, tmp_path):
    raw, clean = loans
    formula = f"bad ~ enquiries + rate + start + {term}"
    bh.save(bh.logit(formula, as_file(raw, missing=CODES), impute=impute), tmp_path / "fit.json")
    fit, rows = bh.load(tmp_path / "fit.json"), CONTAINERS[container](raw)
    expected = bh.logit(formula, clean, impute=impute).probability(clean)
    assert np.isnan(expected).any() != impute
    assert_allclose(fit.probability(rows), expected, rtol=1e-8)


def test_each_record_scores_as_its_row(loans):
    raw = loans[0].with_columns(pl.col("start").cast(pl.String))
    fit = bh.logit("bad ~ .", as_file(raw, missing=CODES), impute=True)
    scores = [fit.probability(record)[0] for record in raw[:60].to_dicts()]
    assert_allclose(scores, fit.probability(as_file(raw))[:60])


def test_the_output_of_augment_scores_as_it_says_and_is_known_for_the_training_rows(loans):
    file = as_file(loans[0], missing=CODES)
    fit = bh.logit("bad ~ .", file, impute=True)
    scored = fit.augment(file)
    again = fit.augment(scored, prefix="again_")
    assert_allclose(again["again_prob_1"], scored["prob_1"])
    assert_allclose(again["again_hat"], scored["hat"])


def test_codes_are_missing_in_a_column_of_groups_too(loans):
    raw, clean = loans
    fit = bh.logit("bad ~ rate", as_file(raw, missing=CODES))
    found, expected = (bh.marginal_effects(fit, rows, by="term").tidy() for rows in (raw, clean))
    assert found["term_"].to_list() == ["36 months", "60 months"]
    assert_allclose(found["estimate"], expected["estimate"])


def test_the_codes_given_for_a_new_file_come_first(loans):
    fit = bh.ols("bad ~ enquiries", as_file(loans[0], missing=CODES))
    new = pl.DataFrame({"enquiries": [-999, -1]})
    assert np.isnan(fit.predict(new)).tolist() == [True, False]
    assert np.isnan(fit.predict(as_file(new, missing=[-1]))).tolist() == [False, True]


@pytest.mark.parametrize("dtype", ["float32", "Float64", "float64"])
def test_a_code_is_matched_at_the_precision_of_its_column(dtype):
    rows = pl.DataFrame({"x": [1.0, 2, 3, -99.9], "y": [1, 3, 2, 5]})
    fit = bh.ols("y ~ x", as_file(rows, missing=[-99.9]))
    new = pd.DataFrame({"x": [2, -99.9]}, dtype=dtype)
    assert_allclose(fit.predict(new), [2, np.nan])
    assert new["x"].notna().all()


def test_the_usual_spellings_of_missing_hold_unless_they_were_levels():
    rows = pl.DataFrame({"g": ["EU", "EU", "NA", "NA", "AS", "AS"], "y": [1, 3, 5, 7, 9, 11]})
    new = {"g": ["NA", " NA", "", "EU"]}
    assert_allclose(bh.ols("y ~ g", as_file(rows)).predict(new), [np.nan, np.nan, np.nan, 2])
    assert_allclose(bh.ols("y ~ g", as_file(rows, missing=[])).predict(new), [6, 6, np.nan, 2])


def test_a_dash_is_missing_among_codes_but_not_among_words():
    rows = pl.DataFrame({"zip": ["007", "012", "-"] * 2, "g": ["a", "b", "-"] * 2, "y": range(6)})
    assert_allclose(bh.ols("y ~ C(zip)", as_file(rows)).predict(rows[:3]), [1.5, 2.5, np.nan])
    assert_allclose(bh.ols("y ~ C(g)", as_file(rows)).predict(rows[:3]), [1.5, 2.5, 3.5])


def test_numbers_as_text_take_the_decimal_mark_of_the_training_file():
    rows = pl.DataFrame({"x": ["1,5", "2,5", "1.000,5"], "y": ["1,5", "2,5", "1.000,5"]})
    fit = bh.ols("y ~ x", as_file(rows, ";"))
    assert_allclose(
        fit.predict({"x": ["1.250", "2,25 €", "NA", "-"]}), [1250, 2.25, np.nan, np.nan]
    )
    with pytest.raises(bh.BetahatError, match="row 2 holds 'many'"):
        fit.predict({"x": ["1", "many"]})
    with pytest.raises(bh.BetahatError, match="Convert the column"):
        fit.predict({"x": pd.Categorical([1.125])})  # which is not 1,125


def test_a_doubtful_mark_is_refused_if_training_did_not_settle_it():
    fit = bh.ols("y ~ x", as_file(pl.DataFrame({"x": [1, 2, 4], "y": [1, 2, 4]}), "\t"))
    assert_allclose(fit.predict({"x": ["1.25", "3,5"]}), [1.25, 3.5])
    with pytest.raises(bh.BetahatError, match=r"'1\.250', which is not clearly one"):
        fit.predict({"x": "1.250"})


def test_a_model_of_a_frame_matches_levels_as_it_would_in_a_file():
    rows = pl.DataFrame({"g": ["don't", "don't", "a b", "a b"], "y": [1, 3, 5, 7]})
    new = pl.DataFrame({"g": ["don\u2019t", " a  b "], "x": 1})
    for data in (new, as_file(new)):
        assert_allclose(bh.ols("y ~ g", rows).predict(data), [2, 6])
    for data in (new, as_file(new)):
        fit = bh.ols("y ~ I(g == ' a  b ')", new.with_columns(y=pl.Series([1, 2]))[[0, 1, 1]])
        assert_allclose(fit.predict(data), [1, 2])


@pytest.mark.parametrize(("term", "lump"), [("g", 2), ("I(g == 'a')", None)])
def test_labels_that_a_frame_told_apart_stay_apart(term, lump):
    rows = {"g": ["a", "a", "a ", "b"], "y": [1, 3, 10, 20], "x": [-999] * 4}
    assert_allclose(bh.ols(f"y ~ {term}", rows, lump=lump).predict(rows), [2, 2, 15, 15])


@pytest.mark.parametrize("blank", ["", " "])
def test_a_record_whose_date_is_blank_is_missing(loans, blank):
    raw, clean = loans
    for training in (as_file(raw, missing=CODES), clean):
        assert np.isnan(bh.ols("bad ~ start", training).predict({"start": blank})).all()
