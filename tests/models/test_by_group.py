"""Fits by group are R's, and are the fits to each group's rows alone."""

import json
import tracemalloc
import warnings
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from support import r_answers

import betahat as bh
from betahat.base import limits, tuning
from betahat.models.by_group import fitting
from betahat.store.model_file import checksum

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
PANEL = Path(__file__).parents[1] / "data" / "panel.csv"


def stores(sizes=(40, 41, 47, 60, 150, 44), seed=0):
    rng = np.random.default_rng(seed)
    store = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    n = len(store)
    x, z, n_trials = rng.normal(size=n), rng.normal(5, 2, n), rng.integers(1, 9, n)
    eta = 0.2 * store * x / len(sizes) + 0.1 * (z - 5)
    chance = 1 / (1 + np.exp(-eta))
    columns = {
        "store": [f"s{k}" for k in store],
        "x": x,
        "z": z,
        "g": rng.choice(list("abc"), n),
        "many": rng.choice(list("abcdef"), n),
        "w": rng.uniform(1, 30, n),
        "k": rng.integers(1, 4, n),
        "n": n_trials,
        "team": rng.integers(0, 12, n),
        "y": eta + rng.normal(size=n),
        "won": np.where(rng.random(n) < chance, "yes", "no"),
        "bit": 1 * (rng.random(n) < chance),
        "hits": rng.binomial(n_trials, chance),
        "count": rng.poisson(3 * np.exp(eta)),
        "cost": rng.gamma(3, np.exp(eta)),
    }
    return pl.DataFrame(columns)


def within(rows, store, /, **columns):
    """Change some columns in one store."""
    there = pl.col("store") == store
    return rows.with_columns(
        pl.when(there).then(x).otherwise(c).alias(c) for c, x in columns.items()
    )


def assert_as_alone(formula, rows, model, data=None, **options):
    fits = bh.fit(formula, rows if data is None else data, model, by="store", **options)
    same = {"check_dtypes": False, "rel_tol": 2e-6, "abs_tol": 1e-9}
    tidy, glance, scored, failed = (
        fits.tidy(),
        fits.glance(),
        fits.augment(rows, unseen="missing"),
        [],
    )
    for (store,), own in (
        rows.drop_nulls("store")
        .sort("store", maintain_order=True)
        .group_by("store", maintain_order=True)
    ):
        try:
            alone = bh.fit(formula, own, model, **options)
        except bh.BetahatError:
            failed.append(store)
            continue
        assert_frame_equal(tidy.filter(store=store).drop("store"), alone.tidy(), **same)
        assert_frame_equal(glance.filter(store=store).drop("store"), alone.glance(), **same)
        assert type(fits[store]) is type(alone)
        expected = alone.augment(own)
        assert_frame_equal(fits[store].tidy(), alone.tidy(), **same)
        assert_frame_equal(fits[store].augment(own), expected, **same | {"abs_tol": 1e-6})
        assert_frame_equal(
            scored.filter(store=store), expected[scored.columns], **same | {"abs_tol": 1e-6}
        )
    assert fits.failures["store"].to_list() == failed
    return fits


@pytest.mark.parametrize(
    ("name", "formula", "model", "options"),
    [
        ("ols", "y ~ x + z + g", "ols", {}),
        ("weighted", "y ~ x + z + g", "ols", {"weights": "w", "vcov": "HC3"}),
        ("logit", "b ~ x + z + g", "logit", {}),
        ("probit", "b ~ x + z", "glm", {"family": "binomial", "link": "probit"}),
        ("poisson", "k ~ x + g + offset(log(w))", "poisson", {}),
        ("gamma", "cost ~ x + z", "glm", {"family": "gamma"}),
    ],
)
def test_each_fit_is_rs(name, formula, model, options):
    fits, expected = (
        bh.fit(formula, PANEL, model, by="year", **options),
        r_answers("by_group")[name],
    )
    assert [str(year) for year in fits] == list(expected)
    for table, columns in [
        (fits.tidy(), ["estimate", "std_error"]),
        (fits.glance(), ["deviance", "bic"]),
    ]:
        for column in columns:
            assert_allclose(
                table[column], np.ravel([own[column] for own in expected.values()]), 1e-5
            )


STACKED = [
    ("y ~ x + z + g", "ols", {}),
    ("y ~ 1", "ols", {"vcov": "HC1"}),
    ("y ~ 0 + x + z", "ols", {"vcov": "HC0"}),
    ("y ~ x * z + many + offset(w)", "ols", {"weights": "w", "counts": "k"}),
    ("y ~ x + z", "ols", {"weights": "w", "counts": "k", "vcov": "HC3"}),
    ("won ~ x", "ols", {"vcov": "HC2"}),
    ("won ~ x + z + g", "logit", {}),
    ("won ~ x + offset(z / 9)", "logit", {"positive": "no", "counts": "k"}),
    ("won ~ x + z", "logit", {"weights": "w"}),
    ("hits ~ x + z", "logit", {"trials": "n", "vcov": "HC3"}),
    ("cbind(hits, n - hits) ~ x", "logit", {"weights": "w"}),
    ("cbind(hits, n - hits) ~ x", "glm", {"family": "quasibinomial"}),
    ("won ~ x + z", "glm", {"family": "binomial", "link": "cloglog", "vcov": "HC2"}),
    ("count ~ x + g + offset(log(w))", "poisson", {}),
    ("count ~ 0 + x + z", "poisson", {"weights": "w", "counts": "k"}),
    ("bit ~ x", "poisson", {"weights": "w"}),
    ("bit ~ x", "glm", {"family": "quasipoisson", "weights": "w"}),
    ("cost ~ x", "poisson", {"vcov": "HC1"}),
    ("cost ~ x + z", "glm", {"family": "gamma", "weights": "w"}),
    ("count ~ x + z", "glm", {"family": "tweedie", "power": 1.5}),
    ("y ~ x + offset(z)", "glm", {"weights": "w"}),
]
ALONE = [
    ("y ~ 0 + g + x", "ols", {}),
    ("y ~ x", "ols", {"cluster": "team"}),
    ("y ~ x", "ols", {"vcov": "HAC"}),
    ("won ~ x", "logit", {"firth": True}),
    ("count ~ x", "glm", {"family": "negative_binomial"}),
    ("cost ~ x", "glm", {"family": "inverse_gaussian"}),
    ("count ~ x", "poisson", {"link": "sqrt"}),
]


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize(("formula", "model", "options"), STACKED + ALONE)
def test_each_fit_is_that_of_its_rows_alone(monkeypatch, formula, model, options, is_held):
    if not is_held:
        monkeypatch.setattr(tuning, "GROUPED_HELD_VALUES", 1_000)
        monkeypatch.setattr(tuning, "TILE_VALUES", 100)
    fits = assert_as_alone(formula, stores(), model, **options)
    assert len(fits._model.alone) == (1 if (formula, model, options) in STACKED else 6)


@pytest.mark.parametrize("lacking", [["s1"], [f"s{k}" for k in range(6)]])
@pytest.mark.parametrize(("formula", "model", "options"), STACKED)
def test_a_column_of_zeros_stays_in_the_stack(formula, model, options, lacking):
    rows = stores().with_columns(dose=pl.col("team") - 3.0)
    rows = rows.with_columns(dose=pl.col("dose") * ~pl.col("store").is_in(lacking))
    formula = (
        formula.replace("~ 0 + x", "~ 0 + x + dose") if "~ 0" in formula else formula + " + dose"
    )
    fits = assert_as_alone(formula, rows, model, **options)
    assert len(fits._model.alone) == 1 or formula == "y ~ 1 + dose"  # which has no F to stack
    own = rows.filter(store="s1")
    alone, new = bh.fit(formula, own, model, **options), own.with_columns(dose=pl.col("k") - 1)
    assert str(fits["s1"]).splitlines()[-3:] == str(alone).splitlines()[-3:]
    assert (fits["s1"].notes, fits["s1"]._model.caveats) == (alone.notes, alone._model.caveats)
    assert fits.warnings.filter(store="s1")["warning"].to_list() == list(alone.notes)
    expected = alone.augment(new)[:, : new.width + 1]  # missing wherever there is a dose
    for fit in fits, fits["s1"]:
        assert_frame_equal(fit.augment(new)[expected.columns], expected, abs_tol=1e-6)


@pytest.fixture
def refitted(monkeypatch):
    """Collect an entry for each group that is fitted on its own."""
    calls, recentred = [], fitting.recentred
    monkeypatch.setattr(fitting, "recentred", lambda rows: calls.append(rows) or recentred(rows))
    return calls


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize(("formula", "model", "options"), [STACKED[0], *STACKED[2:]])
def test_collinear_groups_are_fitted_together(
    formula, model, options, is_held, refitted, monkeypatch, tmp_path
):
    if not is_held:
        monkeypatch.setattr(tuning, "GROUPED_HELD_VALUES", 1_000)
    new = stores((140, 141, 147, 160, 150, 44)).with_columns(dose=pl.col("team") - 3.0)
    rows = within(within(new, "s1", dose=x * 0.3), "s5", dose=-x)
    if "~ 0" not in formula:
        rows = within(within(rows, "s2", dose=0.1), "s3", dose=2.0)
    fits = assert_as_alone(formula := formula + " + dose", rows, model, **options)
    assert len(refitted) == 1
    bh.save(fits, tmp_path / "fits.json")
    loaded = bh.load(tmp_path / "fits.json")
    for store in "s1", "s2", "s3", "s5":
        own = rows.filter(store=store)
        alone = bh.fit(formula, own, model, **options)
        assert (fits[store].notes, str(fits[store])) == (alone.notes, str(alone))
        asked = pl.concat([own, new.filter(store=store)])  # of which the second half has no answer
        expected = alone.augment(asked)[:, : new.width + 1]
        for fit in fits, fits[store], loaded:
            assert_frame_equal(fit.augment(asked)[expected.columns], expected, abs_tol=1e-6)


@pytest.mark.parametrize("factor", ["g", "many"])
def test_groups_that_lack_the_baseline_are_fitted_together(factor, refitted):
    new = stores()
    rows = new.filter((pl.col(factor) != "a") | (pl.col("store") == "s4"))
    fits = bh.ols(f"y ~ x + {factor}", rows, by="store")
    assert len(refitted) == 1
    for store in "s0", "s1", "s3":
        asked = new.filter(store=store)
        is_known = (asked[factor] != "a").to_numpy()
        alone = bh.ols(f"y ~ x + {factor}", own := rows.filter(store=store))
        assert np.isnan(fits[store].coef[-1]) and np.isnan(fits.predict(asked)[~is_known]).all()
        assert_allclose(fits.predict(asked)[is_known], alone.predict(own))


@pytest.mark.parametrize("gap", [1e-7, 1e-10, 1e-13])
def test_a_nearly_collinear_column_keeps_its_estimate(gap):
    fits = bh.ols("y ~ x + z", within(stores(), "s1", z=x + gap * (z - 5)), by="store")
    assert np.isfinite(fits["s1"].coef).all()


def test_a_level_that_a_group_lacks_stays_in_the_stack(tmp_path):
    rows = within(stores(), "s4", many=pl.col("many").replace({"c": "a", "f": "b"}))
    bh.save(bh.ols("y ~ many + x", rows, by="store"), tmp_path / "fits.json")
    fits, own = bh.load(tmp_path / "fits.json"), rows.filter(store="s4")
    assert len(fits._model.alone) == 1
    found, alone = fits.tidy().filter(store="s4").drop("store"), bh.ols("y ~ many + x", own)
    is_lacking = pl.col("term").str.contains("many.*[cf]")
    assert found.filter(is_lacking)["estimate"].fill_nan(None).to_list() == [None, None]
    assert_frame_equal(found.filter(~is_lacking), alone.tidy())
    new = stores().filter(store="s4")
    assert (np.isnan(fits.predict(new)) == new["many"].is_in(["c", "f"]).to_numpy()).all()


def test_groups_with_levels_of_their_own_keep_no_square_matrix_each():
    rows = stores([20] * 150).with_columns(shelf=pl.col("store") + pl.col("g"))
    fits = bh.ols("y ~ x + shelf", rows, by="store")
    tracemalloc.start()
    table = fits.tidy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 8 * rows["shelf"].n_unique() ** 2 / 5
    alone = bh.ols("y ~ x + g", rows.filter(store="s7")).tidy()
    assert_frame_equal(table.filter(store="s7", term="x").drop("store"), alone.filter(term="x"))


def test_a_small_group_of_zeros_and_ones_does_not_make_rates_into_risks():
    rows = within(stores(), "s0", count=pl.col("bit"))
    assert "rate ratio" in str(bh.poisson("count ~ x", rows, by="store"))


x, z = pl.col("x"), pl.col("z")
HARD = {
    "far from zero": {"x": x + 1.7e9, "y": pl.col("y") + 1e7},
    "tiny": {"x": x * 1e-12},
    "collinear": {"z": 3 * x + 1},
    "collinear to rounding": {"x": x + 1e9, "z": x + 2e9},
    "nearly collinear": {"z": x + z * 1e-6},
    "constant": {"x": 0.1},
    "outlier": {"x": pl.when(x > 1.5).then(1e9).otherwise(x)},
    "separated": {"won": pl.when(x > 0).then(pl.lit("yes")).otherwise(pl.lit("no"))},
    "partly separated": {
        "z": 1.0 * ((x > 0) & (pl.col("won") == "yes")),
        "count": pl.col("count") * (x < 0),
    },
    "one class": {"won": pl.lit("no"), "count": 0},
    "impossible": {"count": pl.col("count") - 2},
    "fractions": {"count": pl.col("count") / 7},
    "gaps": {"x": pl.when(z > 4).then(x)},
    "no rows": {"x": None},
    "no keys": {"store": None},
}


@pytest.mark.parametrize("change", HARD)
@pytest.mark.parametrize(
    ("response", "model"), [("y", "ols"), ("won", "logit"), ("count", "poisson")]
)
def test_a_hard_group_is_fitted_as_alone_and_stops_no_other(response, model, change):
    rows = within(stores((40, 41, 47)), "s1", **HARD[change])
    assert {"s0", "s2"} <= set(assert_as_alone(f"{response} ~ x + z", rows, model))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("response", "model"), [("y", "ols"), ("bit", "logit"), ("count", "poisson")]
)
def test_groups_of_very_few_rows(response, model, seed):
    assert_as_alone(f"{response} ~ x + z", stores((1, 2, 3, 4, 5, 6, 8, 11, 30), seed), model)


def test_weights_that_are_zero_or_mean_something_else_in_one_group():
    rows = within(within(stores(), "s1", w=0), "s2", count=pl.col("bit"))
    rows = within(rows, "s3", w=pl.col("w") * (x > -1))
    fits = assert_as_alone("count ~ x", rows, "poisson", weights="w")
    assert "sampling weights" in str(fits["s2"])
    assert "zero in every row" in fits.failures["reason"][0]


def test_trouble_is_reported_once_for_each_kind_and_by_name():
    rows = within(within(within(stores(), "s1", z=x), "s2", z=1), "s3", won=pl.lit("no"))
    with pytest.warns(bh.BetahatWarning) as caught:
        fits = bh.logit("won ~ x + z", rows, by="store")
    failed, aliased = (str(each.message) for each in caught)
    assert failed.startswith("1 group could not be fitted ('s3'): ")
    assert aliased.startswith("2 groups had a warning ('s1', 's2'); see warnings. For 's1': No est")
    assert fits.warnings["store"].to_list() == ["s1", "s2"]
    assert "5 fitted, of 40 to 150 rows each; 1 failed" in str(fits)
    with pytest.warns(bh.BetahatWarning, match="60 rows as missing: their group has no fit"):
        assert (np.isnan(fits.probability(rows)) == (rows["store"] == "s3").to_numpy()).all()
    with pytest.raises(bh.BetahatError, match=r"'s3' could not be fitted.*only 1 class"):
        fits["s3"]


def test_levels_transforms_and_imputed_values_come_from_all_rows():
    rows = stores().with_columns(z=pl.when(x < 1).then(z))
    fits = bh.ols("y ~ scale(x) + z", rows, by="store", impute=True)
    filled = rows.with_columns((x - x.mean()) / x.std(), z.fill_null(z.median()), gap=z.is_null())
    by_hand = bh.ols("y ~ x + z + gap", filled, by="store")
    assert_allclose(fits.tidy()["estimate"], by_hand.tidy()["estimate"])
    assert_allclose(fits.predict(rows), by_hand.predict(filled))


@pytest.mark.parametrize(
    ("response", "model"), [("y", "ols"), ("won", "logit"), ("bit", "poisson")]
)
def test_a_few_gaps_rule_out_no_outcome_in_their_group(response, model, tmp_path):
    lacks = (z > 8) & (pl.col("won") == "no") & (pl.col("bit") == 0)
    rows = within(stores(), "s3", x=pl.when(z < 5).then(x), g=pl.when(x < 0).then("g"))
    rows = within(rows, "s4", x=pl.when(~lacks).then(x))
    rows = within(rows, "s5", g=pl.when(~lacks).then("g"))
    assert rows.filter(lacks, store="s4").height
    with warnings.catch_warnings(action="error"):
        fits = bh.fit(f"{response} ~ x + g", rows, model, by="store", impute=True)
    bh.save(fits, path := tmp_path / "m.json")
    fits = bh.load(path)
    new = pl.DataFrame({"x": [0.5, None], "g": [None, "a"]})
    for store in ("s0", "s4", "s5"):
        own, asked = rows.filter(store=store), new
        alone = bh.fit(f"{response} ~ x + g", own, model, impute=True)
        assert fits[store].terms == alone.terms
        table = fits.tidy().filter(pl.col("estimate").is_not_nan(), store=store)
        assert table["term"].to_list() == alone.terms
        assert_allclose(table["estimate"], fits[store].coef)
        found = fits.augment(new.with_columns(store=pl.lit(store)))[:, -1]
        if "is.na(x)[True]" not in alone.terms:  # then it matters that the median is of all rows
            own, asked = (some.with_columns(x.fill_null(rows["x"].median())) for some in (own, new))
            alone = bh.fit(f"{response} ~ x + g", own, model, impute=True)
        assert_allclose(found, alone.augment(asked)[:, -1], rtol=1e-6)


def test_warnings_are_issued_when_the_stack_is_given_up(monkeypatch):
    def refusing(rows):
        if rows.census.n_rows == 40:
            raise bh.BetahatError("Refused.")
        return rows

    monkeypatch.setattr(fitting, "recentred", refusing)
    with pytest.warns(bh.BetahatWarning, match=r"1 group could not be fitted \('s0'\)"):
        assert len(bh.ols("y ~ x", stores(), by="store")) == 5


@pytest.mark.parametrize(
    "key",
    [
        pl.datetime(2024, 1, 2, "k", time_unit="ns"),
        pl.datetime(2024, 1, 2, "k", time_zone="Asia/Tokyo"),
        pl.duration(hours="k", time_unit="ns"),
        (pl.col("k") / 10).cast(pl.Decimal(5, 2)),
    ],
)
def test_a_group_is_found_by_the_datas_own_value(key):
    rows = stores().with_columns(key=key)
    fits, own = bh.ols("y ~ x", rows, by="key"), rows.filter(k=2)
    for value in (own["key"][0], own["key"].to_numpy()[0]):
        assert fits[value].nobs == len(own)


def test_the_fits_make_a_dict():
    fits = bh.ols("y ~ x", stores((40, 41)), by="store")
    assert {store: fit.nobs for store, fit in dict(fits).items()} == {"s0": 40, "s1": 41}


def test_a_column_of_groups_named_as_the_statistic_is_shown_beside_it():
    fits = bh.ols("y ~ x", stores().with_columns(t="k"), by="t")
    shown = fits.summary().grids[0].columns
    assert list(shown["t"]) == [1, 1, 2, 2, 3, 3]
    assert_allclose(shown["statistic"], fits.tidy()["statistic"])


def test_a_group_is_an_ordinary_fit():
    rows = stores()
    fit, own = bh.logit("won ~ x + g", rows, by="store")["s4"], rows.filter(store="s4")
    alone = bh.logit("won ~ x + g", own)
    for verb in (bh.marginal_effects, bh.evaluate, bh.check, lambda *a: bh.means(*a, "g")):
        assert str(verb(fit, own)) == str(verb(alone, own))
    assert str(fit) == str(alone)
    assert_frame_equal(bh.anova(fit, data=own), bh.anova(alone, data=own))
    for other in (rows, own.with_columns(x.reverse())):
        with pytest.raises(bh.BetahatError, match="needs the data the model was fitted on"):
            bh.anova(fit, data=other)


def test_groups_of_several_columns_keep_their_types():
    day = pl.date(2024, 1, 1 + pl.col("bit"))
    rows = stores().select("x", "y", term=pl.col("k"), day=day, big=z > 5)
    fits = bh.ols("y ~ .", rows, by=["term", "day", "big"])
    assert fits.tidy().columns[:4] == ["by_term", "day", "big", "term"]
    assert fits.glance()[:, :3].equals(rows.select(fits.by).unique().sort(fits.by))
    assert fits.failures.dtypes == [pl.Int64, pl.Date, pl.Boolean, pl.String]
    alone = bh.ols("y ~ x", rows.filter(term=2, day=date(2024, 1, 2), big=True))
    assert_allclose(fits[2, date(2024, 1, 2), True].coef, alone.coef)
    assert_allclose(fits[2.0, "2024-01-02", True].coef, alone.coef)
    assert len(fits) == 12 and all(name in fits for name in fits) and "north" not in fits


def test_a_new_group_is_an_unseen_level():
    fits, new = (
        bh.ols("y ~ x", stores(), by="store"),
        {"store": ["s1", "north", None], "x": [1] * 3},
    )
    with pytest.raises(bh.BetahatError, match="unseen level 'north' in row 2, which has no fit"):
        fits.predict(new)
    assert_allclose(fits.predict(new, unseen="missing"), [fits["s1"].coef.sum(), np.nan, np.nan])
    with pytest.raises(bh.BetahatError, match="There is no group 'north'"):
        fits["north"]


@pytest.mark.parametrize("source", ["csv", "where", "dask"])
def test_any_source(source, tmp_path):
    rows = within(within(stores(), "s1", z=x), "s2", x=pl.when(z > 3).then(x))
    rows.write_csv(data := tmp_path / "stores.csv")
    if source == "where":
        data, rows = bh.source(data, where="k < 3"), rows.filter(pl.col("k") < 3)
    if source == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(rows.to_pandas(), npartitions=3)
    fits = assert_as_alone("won ~ x + z", rows, "logit", data)
    if source == "dask":
        assert_allclose(fits.augment(data).compute()["prob_yes"], fits.probability(rows))


@pytest.mark.parametrize(("formula", "model", "options"), [STACKED[4], STACKED[8], *ALONE[1:5]])
def test_saving_and_loading(formula, model, options, tmp_path):
    rows = within(within(stores(), "s1", z=x), "s2", x=None)
    bh.save(
        fits := bh.fit(formula, rows, model, by="store", **options), path := tmp_path / "m.json"
    )
    loaded = bh.load(path)
    assert str(loaded) == str(fits) and loaded.failures.equals(fits.failures)
    assert loaded.tidy().equals(fits.tidy()) and loaded.glance().equals(fits.glance())
    assert loaded.augment(rows).equals(fits.augment(rows))

    document = json.loads(path.read_text())
    document["fit"]["failures"] = []
    path.write_text(json.dumps(document | {"sha256": checksum(document["fit"])}))
    with pytest.raises(bh.BetahatError, match="damaged: a group is unaccounted for"):
        bh.load(path)


@pytest.mark.parametrize(
    "verb",
    [
        *(bh.evaluate, bh.check, bh.marginal_effects, bh.bootstrap, bh.report, bh.vif),
        *(bh.profile_intervals, bh.plot.diagnostics, bh.plot.observed),
        lambda fits, rows: bh.anova(fits, data=rows),
        lambda fits, rows: bh.means(fits, rows, "g"),
        lambda fits, rows: bh.plot.coefficients(fits),
        lambda fits, rows: fits.predict_interval(rows),
        lambda fits, rows: fits.test("x = 0"),
        lambda fits, rows: fits.r_squared,
    ],
)
def test_what_takes_one_fit_says_to_pick_a_group(verb):
    with pytest.raises((bh.BetahatError, AttributeError), match="Pick a group"):
        verb(bh.ols("y ~ x + g", stores(), by="store"), stores())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: bh.ols("y ~ x | g", rows, by="store"), "cannot be combined with fixed"),
        (lambda rows: bh.ols("y ~ x", rows, by=[]), "a list of different names"),
        (lambda rows: bh.ols("y ~ x", rows, by=rows["store"]), "by="),
        (lambda rows: bh.ols("y ~ x", rows, by="stor"), "Did you mean 'store'"),
        (lambda rows: bh.lasso("y ~ x", rows, by="store"), "by= is for ols, glm, poisson, logit"),
        (lambda rows: bh.cross_validate("y ~ x", rows, "ols", by="store"), "judges one model"),
        (lambda rows: bh.select("y ~ x + z", rows, by="store"), "judges one model"),
        (lambda rows: bh.compare("y ~ x", rows, [bh.spec("ols", by="g")]), "judges one model"),
        (lambda rows: bh.poisson("y ~ x", rows, by="store"), "No group can be fitted. In 's4'"),
        (lambda rows: bh.ols("y ~ x", rows, by="z"), "382 groups, past the limit of 300"),
    ],
)
def test_refusals(call, message, monkeypatch):
    monkeypatch.setattr(limits, "FITS_BY_GROUP", 300)
    with pytest.raises(bh.BetahatError, match=message):
        call(stores())


def test_the_scale_of_sampling_weights_leaves_residuals_alone():
    rows = stores().with_columns(same=100)
    for by in (None, "store"):
        weighted, plain = (bh.logit("won ~ x", rows, weights=w, by=by) for w in ("same", None))
        assert_allclose(weighted.residuals(rows), plain.residuals(rows), rtol=1e-6)


def test_predictions_that_separation_makes_certain_are_warned_of():
    rows = within(stores(), "s1", **HARD["separated"])
    with pytest.warns(bh.BetahatWarning, match="gives 41 rows a probability of exactly 0 or 1"):
        bh.logit("won ~ x", rows, by="store").probability(rows)


def test_a_summary_of_many_fits_gives_quantiles():
    fits = bh.ols("y ~ x", stores([9] * 41), by="store")
    slopes, shown = fits.tidy().filter(term="x")["estimate"], fits.summary().grids[0].columns
    assert_allclose([shown["median"][1], shown["max"][1]], [slopes.median(), slopes.max()])
