"""A report hides nothing, and says how much each statement rests on."""

import re
from functools import cache
from html import unescape

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from support import quietly

import betahat as bh
from betahat.base.bands import in_reading_order
from betahat.base.levels import order_labels
from betahat.reports.meanings import EMPTY
from betahat.reports.sections import checks, estimates, what_was_fitted

AGES = ["<25", "25-29", "30-35", ">35"]


def text_of(report):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", report.html)).split())


@cache
def loans(n=600):
    rng = np.random.default_rng(0)
    job = np.append(["pilot"] * 2 + ["miner"] * 14, rng.choice(["clerk", "nurse"], n - 16))
    debt, flag = rng.normal(size=n), 1.0 * (np.arange(n) // 14 == 3)
    y = debt + 5 * (job == "pilot") + 2 * (job == "miner") - (job == "nurse") + rng.normal(size=n)
    columns = {"age": rng.choice(AGES, n), "job": job, "flag": flag, "y": y, "bad": y > 0}
    columns |= {"Debt": np.where(np.arange(n) % 9, debt, np.nan), "price": np.exp(y / 3)}
    return pl.DataFrame(columns).fill_nan(None)


@pytest.mark.parametrize(
    "bands",
    [
        AGES,
        ["< 1 year", "1 year", "2 years", "10+ years", "unknown"],
        ["Under 18", "18 to 64", "65", "Over 65"],
        ["$900-$4,999", "$5,000-$19,999", "$20,000+"],
        ["500-999", "1-5k", "5k-20k", "1M+"],
        ["(-inf,-5]", "(-5,20]", "(20,100]", "(100,inf]"],
        ["<=5", "6-9", ">=10"],
    ],
    ids=str,
)
def test_bands_are_read_by_size(bands):
    assert list(in_reading_order(order_labels(bands))) == bands
    assert list(in_reading_order(sorted(bands))) == bands


@pytest.mark.parametrize("levels", [AGES[::-1], ["10 Downing", "9 Elm", "a", "b"], [3, 1, 2]])
def test_a_chosen_order_and_other_labels_are_kept(levels):
    assert list(in_reading_order(levels)) == levels


@pytest.mark.parametrize(("term", "baseline"), [("age", "25-29"), ("C(age, ref='>35')", ">35")])
def test_bands_are_in_order_in_sentences_tables_and_plots(term, baseline):
    data = loans().with_columns(pl.col("age").replace("30-35", "100+"))
    bands = ["<25", "25-29", ">35", "100+"]
    baseline = "100+" if term == "age" else baseline  # the first in the alphabet, as in R
    fit, others = bh.logit(f"bad ~ {term}", data), [x for x in bands if x != baseline]
    section = estimates(fit._model, data)
    table, averages = (grid.columns for grid in section.grids)
    assert [name for name, _ in section.points[1:]] == table["term"][1:]
    assert [name.split("[")[1][:-1] for name in table["term"][1:]] == others
    assert table["estimate"] == [fit[name]["estimate"] for name in table["term"]]
    assert averages["contrast"] == [f"{band} - {baseline}" for band in others]
    bh.plot.fitted(fit, data, ax=(ax := Figure().add_subplot()))
    assert [tick.get_text() for tick in ax.get_xticklabels()] == bands


@pytest.mark.parametrize("copies", [1, 20])  # the second is sampled
def test_an_effect_of_few_rows_says_so(copies):
    data = pl.concat([loans(), *[loans()[100:]] * (copies - 1)])
    said = dict(estimates(bh.ols("y ~ job + flag + age", data)._model, data).points)
    rough = {name: re.findall(r"rests on only (\d+) rows", words) for name, words in said.items()}
    expected = {"job": ["14"], "job[miner]": ["14"], "job[pilot]": ["2"], "flag": ["14"]}
    assert {name: found for name, found in rough.items() if found} == expected
    assert "highest level is miner (14 rows)" in said["job"]
    assert "pilot (2 rows) is higher still" in said["job"]


def test_a_gap_is_called_missing():
    with quietly():
        fit = bh.logit("bad ~ Debt", loans(), impute=True)
    text = text_of(bh.report(fit, loans()))
    assert "where Debt is missing, compared with one where it has its median value" in text
    assert "is.na(Debt)" not in text
    assert text.count("Filled in 67") == 1


def test_each_r_squared_names_its_scale():
    text = text_of(bh.report(bh.ols("log(price) ~ job", loans()), loans()))
    logged = bh.ols("log(price) ~ job", loans()).r_squared
    shown = dict(re.findall(r"R², (on the log scale|in original units) (0\.\d+)", text))
    assert float(shown["on the log scale"]) == pytest.approx(logged, abs=1e-4)
    assert abs(float(shown["in original units"]) - logged) > 0.01
    assert not re.search(r"R² \d", text)


def test_a_note_on_the_file_is_given_once(tmp_path):
    rates = [f"{rate:.1f}%" for rate in np.random.default_rng(0).uniform(5, 25, 600)]
    loans().with_columns(rate=pl.Series(rates)).write_csv(path := tmp_path / "loans.csv")
    with quietly():
        fit = bh.ols("y ~ rate + Debt", path)
    text = text_of(bh.report(fit, path))
    assert text.count("are read as fractions") == text.count("Dropped 67 rows") == 1


def test_checks_say_what_they_left_out():
    (words,) = checks(bh.knn("bad ~ y", loans(), k=5)._model, loans()).paragraphs
    assert words.startswith("The model itself was not checked")
    (words,) = checks(bh.ols("y ~ flag | age", loans())._model, loans()).paragraphs
    assert "did not test whether the model's shape" in words


def test_an_empty_anderson_rubin_set_is_not_called_untested():
    z1, z2, u, e = np.random.default_rng(0).normal(size=(4, 400))
    x = 0.12 * (z1 + z2) + u
    with quietly():
        fit = bh.iv("y ~ 1 | x ~ z1 + z2", {"x": x, "z1": z1, "z2": z2, "y": x + z1 - z2 + e})
    assert "empty: no value" in str(fit)
    assert estimates(fit._model, None).points == [("x", EMPTY)]


def test_a_lasso_shows_every_slope_and_only_test_rows_are_held_out():
    xs = np.random.default_rng(0).normal(size=(31, 300))
    data = {f"x{k}": x for k, x in enumerate(xs[1:])} | {"y": xs[:26].sum(axis=0)}
    fit = bh.lasso("y ~ .", data)
    kept = {name for name, value in zip(fit.terms[1:], fit.coef[1:], strict=True) if value}
    assert set(estimates(fit._model, data).grids[0].columns["term"]) == kept
    assert f"20 of the {len(kept)} that are not zero" in str(fit)
    assert not re.search("(?i)held.out", text_of(bh.report(fit, data)))


@pytest.mark.parametrize("options", [{"cluster": "age"}, {"strata": "age"}])
def test_other_errors_are_not_called_classical(options):
    with quietly():
        facts = dict(what_was_fitted(bh.ols("y ~ flag", loans(), **options)._model).facts)
    assert "'age'" in facts["Options"]
    assert "classical" not in str(facts)
