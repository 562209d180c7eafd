"""The columns that augment adds, against R and against refits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import HERE, for_model, in_batches, mixed, quietly, r_answers

import betahat as bh
from betahat.models.registry import MODELS
from betahat.models.specs import response_of
from betahat.results.augment import plan
from betahat.sources import as_source
from betahat.vcov.influence import INFLUENCE

FITS = {
    "plain": ("y ~ x + z*g + h", "ols", {}),
    "weighted": ("y ~ x + z*g + h", "ols", {"weights": "w", "vcov": "HC3"}),
    "aliased": ("y ~ h + region + x", "ols", {}),
    "binary": ("b ~ x + z*g", "logit", {}),
    "grouped": ("s ~ x + z*g", "logit", {"trials": "m"}),
}


def added(fit, data, **options):
    return fit.augment(data, **options).drop(data.columns)


@pytest.mark.parametrize("name", FITS)
def test_matches_r_however_rows_are_batched(name):
    formula, model, options = FITS[name]
    with quietly():
        fit = bh.fit(formula, mixed(), model, **options)
    whole = fit.augment(mixed())
    batched = plan(fit._model, table := in_batches(mixed(), 7)).run(table)
    for column, expected in r_answers("inference")["augment"][name].items():
        assert_allclose(whole[column][::37], expected, rtol=1e-7, err_msg=column)
        assert_allclose(batched[column], whole[column], rtol=1e-9, atol=1e-12)


def test_influence_is_what_leaving_the_row_out_does():
    data = mixed()[:40].with_columns(pl.col("x") + 1e9)
    fit = bh.ols("y ~ x + g", data)
    rows = fit.augment(data)
    for index in (0, 17):
        without = bh.ols("y ~ x + g", data[:index].vstack(data[index + 1 :]))
        row, moved = rows.row(index, named=True), without.predict(data) - fit.predict(data)
        assert row["cooks_d"] == pytest.approx(moved @ moved / (4 * fit.sigma**2))
        expected = row["resid"] / (without.sigma * np.sqrt(1 - row["hat"]))
        assert row["student_resid"] == pytest.approx(expected)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_adds_its_predictions(model):
    data, classifies = mixed(), response_of(bh.spec(model)) == "classes"
    options = {"order": sorted(data["region"].unique())} if model == "ordinal" else {}
    formula = for_model(("region" if classifies else "k") + " ~ x + z", model)
    with quietly():  # a quantile of counts has ties
        fit = bh.fit(formula, data, model, **options)
    rows = fit.augment(data.select("x", "z", "firm", "u"))
    assert rows["predicted" if classifies else "fitted"].to_list() == fit.predict(data).tolist()
    assert "resid" not in rows.columns
    if classifies:
        assert_allclose(rows.select("prob_north", "prob_south"), fit.predict_proba(data))


@pytest.mark.parametrize(("formula", "model"), [("y ~ x + g", "ols"), ("b ~ x + g", "logit")])
def test_counts_act_as_repeated_rows(formula, model):
    data, counts = mixed(), mixed()["k"].to_numpy()
    repeated = data[np.repeat(np.arange(len(data)), counts)]
    expected = added(bh.fit(formula, repeated, model), repeated)[np.cumsum(counts) - 1]
    assert_allclose(added(bh.fit(formula, data, model, counts="k"), data), expected, rtol=1e-7)


def test_rows_left_out_keep_their_place_and_what_can_be_known():
    data = mixed().to_pandas().set_index(pd.Index(np.arange(400)[::-1] // 2))
    for place, (column, value) in enumerate([("x", np.nan), ("y", np.nan), ("w", 0), ("w", 0)]):
        data.iloc[place, data.columns.get_loc(column)] = value
    data.iloc[3, data.columns.get_loc("g")] = "only here"
    before = data.copy()
    with quietly():
        rows = bh.ols("y ~ x + g", data, weights="w").augment(data)
    pd.testing.assert_frame_equal(data, before)
    pd.testing.assert_frame_equal(rows[data.columns], before)
    known = rows[["fitted", "resid", "hat"]].notna().sum(axis=1)
    assert known.tolist() == [0, 1, 2, 0] + [3] * 396
    kept = data.iloc[4:]
    assert_allclose(rows.cooks_d[4:], bh.ols("y ~ x + g", kept, weights="w").augment(kept).cooks_d)


@pytest.mark.parametrize("formula", ["y ~ x + g", "b ~ x + g"])
def test_only_the_training_rows_have_influence(formula):
    data = mixed()
    fit = bh.fit(formula, data)
    assert set(INFLUENCE) <= set(fit.augment(data.reverse()).columns)
    shuffled = data.with_columns(pl.col("x").reverse())
    for other in (data[:100], data[:0], shuffled, data.with_columns(g=pl.lit("a"))):
        columns = fit.augment(other).columns
        assert "resid" in columns
        assert set(INFLUENCE).isdisjoint(columns)


def test_unknown_and_missing_responses_and_levels():
    fit = bh.logit("region ~ x + g", mixed())
    new = {"x": [50.0, 45, 55, 50], "g": ["a", "b", "c", "d"], "region": ["north", None, "?", "?"]}
    with pytest.raises(bh.BetahatError, match="unseen level"):
        fit.augment(new)
    with pytest.warns(bh.BetahatWarning, match="Left 1 row without a prediction"):
        rows = fit.augment(new, unseen="missing")
    assert np.isnan(rows["resid"]).tolist() == [False, True, True, True]
    assert [label is None for label in rows["predicted"]] == [False, False, False, True]
    assert fit.augment(mixed().with_columns(region=None))["resid"].null_count() == 400


def test_leverage_one_and_separation():
    data = mixed().with_columns(alone=pl.int_range(400) == 0)
    first = bh.ols("y ~ x + alone", data).augment(data).select(INFLUENCE).row(0)
    assert first == (1.0, None, None, None)
    data = data.with_columns(b=pl.when(g="c").then(1).otherwise("b"))
    with quietly():
        rows = bh.logit("b ~ x + g", data).augment(data)
    assert rows.filter(g="c").select("resid", *INFLUENCE).unique().rows() == [(0,) * 5]
    rest = data.filter(pl.col("g") != "c")
    expected = bh.logit("b ~ x + g", rest).augment(rest)["student_resid"]
    assert_allclose(rows.filter(pl.col("g") != "c")["student_resid"], expected, rtol=1e-6)


def test_a_column_is_never_overwritten():
    data = mixed().with_columns(hat=pl.lit("fedora"))
    fit = bh.ols("y ~ x", data)
    with pytest.raises(bh.BetahatError, match=r"already has 'hat'.*prefix='ols_'"):
        fit.augment(data)
    assert fit.augment(data, prefix="ols_")["ols_hat"].sum() == pytest.approx(2)


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (pl.DataFrame.to_arrow, pa.Table),
        (pl.DataFrame.lazy, pl.LazyFrame),
        (lambda data: data.to_dict(as_series=False), dict),
        (lambda data: data.to_arrow().to_reader(), pl.DataFrame),
        (lambda data: HERE / "data" / "mixed.csv", pl.DataFrame),
    ],
)
def test_the_kind_of_table_is_kept(convert, kind):
    fit = bh.ols("y ~ x + g", mixed())
    rows = fit.augment(convert(mixed()))
    assert isinstance(rows, kind)
    rows = rows.collect() if kind is pl.LazyFrame else rows
    assert_allclose(np.asarray(rows["hat"]), fit.augment(mixed())["hat"])


def test_an_augmenter_can_be_sent_elsewhere():
    fit, source = bh.logit("region ~ x", mixed()), as_source(mixed())
    augmenter = pickle.loads(pickle.dumps(plan(fit._model, source)))
    found = augmenter.run(source.open(augmenter.columns))
    assert {name: values.tolist() for name, values in found.items()} == added(fit, mixed()).to_dict(
        as_series=False
    )
    assert augmenter.types == dict.fromkeys(found, float) | {"predicted": str}


@pytest.mark.parametrize("trials", [None, "t"])
def test_a_row_whose_probability_underflows_keeps_its_residual_and_influence(trials):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    y = (rng.logistic(size=len(x)) < 3 * x).astype(int)
    x[0], y[0] = -400, 1
    data = {"x": x, "y": y, "t": np.ones(len(x))}
    fit = bh.logit("y ~ x", data, trials=trials)
    found, row = fit.augment(data), np.array([1, x[0]])
    assert found["fitted"][0] == 0
    assert_allclose(found["resid"][0] ** 2, -2 * fit.coef @ row)
    assert_allclose(found["cooks_d"][0], row @ fit.vcov @ row / 2)
    assert "outliers" in bh.check(fit, data).kinds


def test_training_rows_are_recognised_despite_a_huge_offset_in_an_interaction():
    data = mixed().with_columns(pl.col("x") + 1e12)
    assert "hat" in bh.logit("b ~ x * g", data).augment(data).columns
