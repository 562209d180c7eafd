"""The profile that a fit keeps, and drift from it."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import chi2_contingency

import betahat as bh
from betahat.base import tolerances
from betahat.cli.process import run

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
FORMULA = "bad ~ log(income) + term + region"


def loans(n=3000, seed=0):
    rng = np.random.default_rng(seed)
    income, term = rng.lognormal(11, 0.5, n), rng.choice([36, 60], n, p=[0.95, 0.05])
    return pl.DataFrame(
        {
            "bad": (rng.random(n) < expit(10 - np.log(income))).astype(int),
            "income": income,
            "term": term,
            "region": rng.choice(list("nesw"), n, p=[0.5, 0.3, 0.19, 0.01]),
            "years": rng.uniform(0.1, 1, n),
            "noise": rng.normal(size=n),
        }
    )


def row(found, column):
    return found.tidy().row(by_predicate=pl.col("column") == column, named=True)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        *((name, FORMULA, {}) for name in ("logit", "ols", "lda", "knn", "poisson")),
        ("ridge", FORMULA, {"penalty": 0.01}),
        ("ols", "bad ~ log(income) | region", {}),
        ("ols", "bad ~ log(income) + offset(years)", {"by": "region"}),
        ("mixed", "years ~ bad + log(income) + (1 | region)", {}),
        ("quantile", "noise ~ log(income)", {"tau": [0.2, 0.5, 0.8]}),
        ("gam", "bad ~ s(income)", {}),
        ("multinomial", "region ~ log(income)", {}),
    ],
)
def test_monthly_income_is_caught_and_fresh_rows_are_not(model, formula, options, tmp_path):
    bh.save(bh.fit(formula, loans(), model, **options), tmp_path / "m.json")
    fit, new = bh.load(tmp_path / "m.json"), loans(seed=1)
    assert bh.drift(fit, new).drifted == []
    assert "income" in bh.drift(fit, new.with_columns(pl.col("income") / 12)).drifted
    assert_allclose(bh.drift(fit, loans()).tidy()["psi"], 0, atol=1e-12)


def test_the_index_and_the_test_follow_their_definitions():
    old, new = loans(), loans(seed=1).with_columns(pl.col("income") * 1.2)
    fit = bh.logit(FORMULA, old)
    edges = [0, *fit._model.profile.numbers["income"].edges, np.inf]
    table = np.array([np.histogram(rows["income"], edges)[0] for rows in (old, new)])
    then, now = table / 3000
    assert_allclose(then, 0.1, atol=0.021)
    found = row(bh.drift(fit, new), "income")
    assert_allclose(found["psi"], np.sum((now - then) * np.log(now / then)))
    assert_allclose(found["p_value"], chi2_contingency(table).pvalue)


def test_a_profile_of_a_sample_is_tested_as_the_rows_that_were_sampled(monkeypatch):
    monkeypatch.setattr(tolerances, "PROFILE_ROWS", 2000)
    # No other test has this formula, whose cached plan would keep the usual size.
    fit, new = bh.logit("bad ~ region + log(income)", loans()), loans(seed=1)
    found, n_sampled = bh.drift(fit, new), fit._model.profile.n_sampled
    assert n_sampled < 1000
    for column, n_seen in [("income", n_sampled), ("region", 3000)]:  # levels are counted in full
        bins = found.bins(column)
        table = [bins["training"] * n_seen, bins["new"] * 3000]
        # A profile rounds the counts that it scales up, which moves its total by a row or two.
        assert_allclose(row(found, column)["p_value"], chi2_contingency(table).pvalue, rtol=0.01)


def test_small_healthy_batches_seldom_raise_an_alarm():
    fit = bh.logit(FORMULA, loans())
    assert sum(bool(bh.drift(fit, loans(40, seed)).drifted) for seed in range(1, 61)) <= 5


@pytest.mark.parametrize("options", [{}, {"impute": True}])
def test_new_levels_gaps_and_rare_values_are_seen(options):
    fit, new = bh.logit(FORMULA, loans(), **options), loans(seed=1)
    third = pl.int_range(pl.len()) % 3 == 0

    def changed(column, value):
        rows = new.with_columns(pl.when(third).then(value).otherwise(column).alias(column))
        found = bh.drift(fit, rows)
        assert set(found.drifted) - {"(score)"} == {column}
        return row(found, column)

    assert_allclose(changed("region", pl.lit("moon"))["unseen"], 1 / 3)
    assert_allclose(changed("region", None)["missing"], 1 / 3)
    assert_allclose(changed("income", None)["missing"], 1 / 3)
    changed("term", 60)


@pytest.mark.parametrize("options", [{}, *({"impute": True, "lump": n} for n in (100, 600))])
def test_training_rows_with_gaps_have_not_drifted(options):
    rows = loans().with_columns(
        income=pl.when(pl.col("income") > 5e4).then("income"),
        region=pl.when(pl.col("noise") < 1).then("region"),
    )
    assert_allclose(bh.drift(bh.logit(FORMULA, rows, **options), rows).tidy()["psi"], 0, atol=1e-12)


@pytest.mark.parametrize(
    "term", ["interaction(g, h)", "I(g == h)", 'factor(g, levels=c("a", "b"))']
)
def test_gaps_in_any_column_of_a_computed_factor_are_no_drift(term):
    n = np.arange(3000)
    rows = {
        "y": np.sin(n),
        "g": [None if k % 4 == 0 else "abc"[k % 3] for k in n],
        "h": [None if k % 4 == 1 else "ab"[k % 5 % 2] for k in n],
    }
    assert_allclose(bh.drift(bh.ols(f"y ~ {term}", rows), rows).tidy()["psi"], 0, atol=1e-12)


@pytest.mark.parametrize("impute", [False, True])
@pytest.mark.parametrize(
    ("terms", "options"), [("| region", {}), ("+ (1 | region)", {}), ("", {"by": "region"})]
)
def test_a_gap_in_a_column_of_groups_is_no_new_level(terms, options, impute):
    rows = loans(600).with_columns(region=pl.when(pl.col("noise") < 1).then("region"))
    fit = bh.fit(f"years ~ log(income) {terms}", rows, impute=impute, **options)
    found = row(bh.drift(fit, rows), "region")
    assert_allclose([found["psi"], found["unseen"]], 0, atol=1e-12)
    assert_allclose(found["missing"], rows["region"].null_count() / 600)


@pytest.mark.parametrize("impute", [False, True])
def test_a_date_drifts_by_going_missing_and_not_by_moving_on(impute):
    rows = loans().with_columns(day=(19000 + 300 * pl.col("years")).cast(pl.Int32).cast(pl.Date))
    fit = bh.logit("bad ~ log(income) + day", rows, impute=impute)
    later = rows.with_columns(pl.col("day").dt.offset_by("1y"))
    assert "day" not in bh.drift(fit, later).drifted
    for share in (0.5, 1):
        lost = rows.with_columns(day=pl.when(pl.int_range(pl.len()) >= share * 3000).then("day"))
        assert "day" in bh.drift(fit, lost).drifted


@pytest.mark.parametrize("share", [0.9, 1])
def test_a_column_that_goes_missing_is_not_blamed_on_the_others(share):
    rows = loans().with_columns(region=pl.when(pl.col("noise") < 1).then("region"))
    fit = bh.logit(FORMULA, rows)
    lost = rows.with_columns(income=pl.when(pl.int_range(pl.len()) >= share * 3000).then("income"))
    found = bh.drift(fit, lost)
    assert found.drifted == ["income"]
    assert_allclose(row(found, "income")["missing"], share)
    if share < 1:
        assert_allclose(row(found, "region")["missing"], rows["region"].null_count() / 3000)


@pytest.mark.parametrize(
    ("terms", "impute"), [("x | g", True), ("x + (1 | g)", True), ("x + interaction(g, h)", False)]
)
def test_rows_that_training_left_out_for_gaps_are_no_drift(terms, impute):
    rng = np.random.default_rng(0)
    x, g, h = rng.normal(size=1000), *rng.integers(0, 3, (2, 1000)).astype(float)
    y = x + g + rng.normal(size=1000)
    g[x > 0.5], h[rng.random(1000) < 0.3] = np.nan, np.nan
    if not impute:
        x[rng.random(1000) < 0.3] = np.nan
    rows = {"y": y, "x": x, "g": g, "h": h}
    found = bh.drift(bh.fit(f"y ~ {terms}", rows, impute=impute), rows)
    assert_allclose(found.tidy()["psi"], 0, atol=1e-12)


def test_gaps_that_an_inner_call_makes_are_drift():
    rows = {"y": np.sin(np.arange(900)), "g": ["a", "b", "c"] * 300}
    fit = bh.ols('y ~ relevel(factor(g, levels=c("a", "b", "c")), "b")', rows)
    found = bh.drift(fit, {"g": ["a", "b", "c", "d", "d", "d"] * 100})
    assert len(found.drifted) == 1
    assert found.tidy()["missing"].max() == 0.5


def test_a_fit_made_by_a_search_remembers_the_gaps():
    rows = loans(600).with_columns(
        income=pl.when(pl.col("noise") < 1).then("income"), fold=pl.int_range(pl.len()) % 3
    )
    for fit in (
        bh.lasso("bad ~ log(income)", rows, folds="fold"),
        bh.select("bad ~ log(income) + years", rows),
        bh.compare("bad ~ log(income)", rows, ["logit"], folds=3).refit(rows),
    ):
        assert_allclose(row(bh.drift(fit, rows), "income")["psi"], 0, atol=1e-12)


def test_a_lasso_is_checked_without_the_columns_it_dropped():
    fit = bh.lasso("bad ~ log(income) + noise", loans(), penalty=0.03)
    assert bh.drift(fit, loans().drop("noise")).tidy()["column"].to_list() == ["(score)", "income"]


def test_single_precision_moves_no_tied_value():
    rows = loans().with_columns(rate=(pl.col("years") * 5).round() / 10)
    single = rows.with_columns(pl.col("rate").cast(pl.Float32))
    for old, new in ((rows, single), (single, rows)):
        assert row(bh.drift(bh.ols("bad ~ rate", old), new), "rate")["psi"] == 0


def test_a_sample_is_the_same_however_rows_are_batched_and_levels_stay_exact(monkeypatch):
    monkeypatch.setattr(tolerances, "PROFILE_ROWS", 2000)
    rows = loans().with_columns(day=pl.int_range(pl.len()) % 8)
    formula = "bad ~ income + day + region + offset(log(years))"
    whole = bh.poisson(formula, rows)._model.profile
    monkeypatch.setattr("betahat.design.learn.survey.survey_rows", lambda table: 130)
    pieces = bh.poisson(formula, rows)._model.profile
    assert 300 <= whole.n_sampled <= 600
    assert whole.numbers == pieces.numbers
    assert_allclose(whole.numbers["day"].counts, 3000 / 8, rtol=0.1)
    totals = rows.group_by("region").agg(pl.len(), pl.col("years").sum()).sort("region")
    assert list(whole.factors["region"].counts) == totals["len"].to_list()
    assert_allclose(whole.factors["region"].exposures, totals["years"])


@pytest.mark.parametrize("n", [12, 25, 101, 3000])
def test_no_file_or_pickle_holds_a_row(n, tmp_path):
    rows = loans(n).with_columns(region=pl.Series(["lone", *(["a", "b"] * n)[: n - 1]]))
    fit = bh.ols("noise ~ income + region", rows, weights="years")
    bh.save(fit, tmp_path / "m.json")
    text, pickled = (tmp_path / "m.json").read_text(), pickle.dumps(fit)
    saved = {float(x) for x in re.findall(r"\d+\.\d+(?:e-?\d+)?", text)}
    for column in ("income", "years"):
        for value in rows[column].sort()[1:-1]:  # the range is kept
            assert value not in saved
            assert np.float64(value).tobytes() not in pickled
    profile = pickle.loads(pickled)._model.profile
    assert min(profile.numbers["income"].counts) >= 10
    assert np.isnan(profile.factors["region"].exposures).sum() == 2  # or the total would tell


def test_the_profile_is_of_the_rows_as_they_were_fitted():
    columns = {name: loans()[name].to_numpy().copy() for name in ("bad", "income")}
    fit = bh.ols("bad ~ income", columns)
    columns["income"] /= 12
    assert "income" in bh.drift(fit, columns).drifted


def test_refusals():
    old = bh.load(Path(__file__).parents[1] / "store/saved/v3/ols.model.json")
    with pytest.raises(bh.BetahatError, match="earlier release"):
        bh.drift(old, loans())
    with pytest.raises(bh.BetahatError, match="no rows"):
        bh.drift(bh.logit(FORMULA, loans()), loans()[:0])


def test_the_command_fails_on_drift_only_if_strict(tmp_path, capsys):
    model, data = str(tmp_path / "m.json"), str(tmp_path / "new.csv")
    bh.save(bh.logit(FORMULA, loans()), model)
    loans(seed=1).write_csv(data)
    assert run(["drift", model, data, "--strict"]) == 0
    loans(seed=1).with_columns(pl.col("income") / 12).write_csv(data)
    assert run(["drift", model, data, "--strict"]) == 1
    capsys.readouterr()
    assert run(["drift", model, data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["drifted"] == ["(score)", "income"]
