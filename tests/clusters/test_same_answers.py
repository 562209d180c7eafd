"""Every model gives one answer, wherever its rows are, in a small number of jobs."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from polars.selectors import numeric
from polars.testing import assert_frame_equal
from support import for_model, quietly

import betahat as bh
from betahat.base.errors import DataError, LimitError, UnseenLevelError
from betahat.design.group_sums import SparseTable
from betahat.models.registry import MODELS

CLUSTERS = ["dask_cluster", "spark_classic"]
ENGINES = [*CLUSTERS, "dask_threads", "spark_connect"]

# The response, and the most jobs that a fit may take, as docs/scale.md states them.
FITS = {
    "ols": ("y", 3),
    "robust": ("y", 3),
    "quantile": ("y", 3),
    "glm": ("w", 14),
    "poisson": ("w", 14),
    "ordinal": ("w", 14),
    "logit": ("b", 10),
    "multinomial": ("k", 14),
    "lda": ("k", 3),
    "qda": ("b", 3),
    "naive_bayes": ("k", 3),
    "mixed": ("y", 3),
    "gam": ("y", 6),
    "iv": ("y", 3),
}
PENALIZED = ["ridge", "lasso", "elastic_net"]


def on(*engines):
    return pytest.mark.parametrize("engine", engines, indirect=True)


def assert_same(got, expected):
    assert_frame_equal(got, expected, rel_tol=1e-9, abs_tol=1e-12, check_dtypes=False)


def assert_same_fit(got, expected):
    assert_same(got.tidy(), expected.tidy())
    assert_same(got.glance(), expected.glance())


def formula_of(model):
    # y bends in log(z). A smooth that is straight has a huge penalty, and only eight digits.
    terms = "x + g" + " + z" * (model != "gam")
    return for_model(f"{FITS[model][0]} ~ {terms}", model, "site", "log(z)")


def fit_of(model, data):
    options = {"family": "gamma"} if model == "glm" else {}
    return bh.fit(formula_of(model), data, bh.spec(model, **options))


def test_every_model_but_knn_is_covered():
    assert set(MODELS) - {*FITS, *PENALIZED} == {"knn", "knn_regression"}


@on(*CLUSTERS)
@pytest.mark.parametrize("model", PENALIZED)
def test_clusters_give_the_frames_penalised_estimates(engine, table, model):
    frames, before = (engine.split(table), table), engine.jobs()
    got, expected = (bh.fit("y ~ x + z + g", rows, model, penalty=0.01) for rows in frames)
    assert engine.jobs() - before <= 4
    assert_allclose(got.coef, expected.coef, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("model", FITS)
def test_files_give_the_frames_answer(table, model, tmp_path):
    table.to_csv(tmp_path / "rows.csv", index=False)
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=250)
    expected = fit_of(model, table)
    for name in ("rows.csv", "rows.parquet"):
        assert_same_fit(fit_of(model, tmp_path / name), expected)


@on(*CLUSTERS)
@pytest.mark.parametrize("model", FITS)
def test_clusters_give_the_frames_answer_in_few_jobs(engine, table, model):
    frame, jobs = engine.split(table), engine.jobs or int
    before = jobs()
    fit = fit_of(model, frame)
    assert jobs() - before <= FITS[model][1]
    expected = fit_of(model, table)
    assert_same_fit(fit, expected)
    assert_allclose(*(f._model.scorer().run(table) for f in (fit, expected)), rtol=1e-9, atol=1e-12)


@on("dask_cluster")
@pytest.mark.parametrize("psi", ["huber", "bisquare"])
def test_robust_steps_on_the_cluster_when_rows_are_many(engine, psi):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=3_000_000)})
    rows["y"] = rows["x"] + rng.standard_t(3, len(rows))
    frame, before = engine.split(rows, (0, 1_000_000, len(rows))), engine.jobs()
    fit = bh.robust("y ~ x", frame, psi=psi)
    assert 3 < engine.jobs() - before <= {"huber": 9, "bisquare": 10}[psi]
    assert_same_fit(fit, bh.robust("y ~ x", rows, psi=psi))


@on("dask_threads")
def test_robust_heeds_the_counts_of_rows_that_it_fetches(engine, table):
    frames = engine.split(table), table
    assert_same_fit(*(bh.robust("y ~ x + g", rows, counts="w") for rows in frames))


@on("dask_cluster", "spark_classic")
def test_summaries_merge_up_a_tree_when_partitions_are_many(engine, table):
    frame = engine.split(table, (0, *range(0, 571, 34), 600))
    assert_same_fit(bh.ols("y ~ x + g", frame), bh.ols("y ~ x + g", table))


@on("dask_threads")
@pytest.mark.parametrize("n_partitions", [1, 16, 17, 300])
def test_rows_reach_a_merge_in_their_order(engine, table, n_partitions):
    frame = engine.split(table, np.linspace(0, len(table), n_partitions + 1).astype(int))
    with bh.source(frame).open(["y"]) as opened:
        seen = opened.store.run(
            lambda batches: [y for batch in batches for y in batch.columns["y"]],
            lambda left, right: (left or []) + right,
        )
    assert seen == table["y"].tolist()


@on("dask_cluster")
@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ ns(x, 4) + poly(z, 2) * g", "ols", {"weights": "w", "vcov": "HC3"}),
        ("y ~ scale(log(z)) + C(fold)", "ols", {"cluster": "site"}),
        ("y ~ x + I(2 * x) + I(x^2) + I(x^3)", "ols", {"counts": "w"}),
        ("b ~ x + g", "logit", {"firth": True}),
        ("b ~ x + z", "logit", {"solver": "gradient", "cluster": "site"}),
        ("I(k == 'c') ~ z + I(k == 'a')", "logit", {}),
        ("b ~ . - k", "auto", {}),
    ],
)
def test_options_work_unchanged(engine, table, formula, model, options):
    with quietly():
        fits = [bh.fit(formula, rows, model, **options) for rows in (engine.split(table), table)]
    assert_same_fit(*fits)


@on("dask_threads", "dask_cluster", "spark_classic")
@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ x + z | id + g:fold", "ols", {"weights": "w", "cluster": ["site", "id"]}),
        ("b ~ x | site + g", "logit", {"cluster": "site", "vcov": "HC3"}),
        ("b ~ x | id", "logit", {"cluster": "site"}),  # conditional
        ("y ~ x + z", "ols", {"vcov": "HAC"}),
        ("y ~ g | site | x ~ z + w", "iv", {"cluster": "id"}),  # whose instruments are weak
        ("b ~ x + g", "logit", {"sampling_weights": "w", "strata": "fold", "cluster": "site"}),
    ],
)
def test_panels_and_series_give_the_frames_answer(engine, table, formula, model, options):
    rows = table.assign(id=table["site"] * 8 + table.index % 7)
    with quietly():
        fits = [bh.fit(formula, data, model, **options) for data in (engine.split(rows), rows)]
        scored = engine.collect(fits[0].augment(engine.split(rows))), fits[1].augment(rows)
    assert_same_fit(*fits)
    assert_allclose(*(np.asarray(own["fitted"], float) for own in scored), rtol=1e-7)


@on(*CLUSTERS)
@pytest.mark.parametrize(
    ("formula", "options", "most_jobs"),
    [
        ("y ~ x + (x | site) + (1 | fold)", {}, 6),
        ("b ~ x + (1 | site)", {"family": "binomial"}, 35),
        ("b ~ x + s(log(z))", {"family": "binomial"}, 22),
    ],
)
def test_random_effects_and_smooths_give_the_frames_answer(
    engine, table, formula, options, most_jobs
):
    lift = np.sin(table["site"]) * (1 + (table["x"] - 1e3) * np.cos(table["site"])) + table["fold"]
    rows = table.assign(y=table["y"] + lift, b=table["y"] + lift > 0)
    frame, before = engine.split(rows), engine.jobs()
    fit, expected = (bh.fit(formula, data, **options) for data in (frame, rows))
    assert engine.jobs() - before <= most_jobs
    # Variances are searched for, and Satterthwaite's degrees of freedom come from differences.
    assert_frame_equal(fit.tidy().drop("p_value"), expected.tidy().drop("p_value"), rel_tol=1e-6)
    fitted = engine.collect(fit.augment(frame))["fitted"]
    assert_allclose(fitted, expected.augment(rows)["fitted"], rtol=1e-6, atol=1e-8)


@on("dask_threads")
def test_quantile_steps_on_the_cluster_when_rows_are_many(engine):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=1_200_000)})
    rows["y"] = rows["x"] + rng.standard_t(3, len(rows))
    frame = engine.split(rows, (0, 400_000, len(rows)))
    assert_same_fit(*(bh.quantile("y ~ x", data, tau=0.8) for data in (frame, rows)))


def test_the_sums_of_crossed_factors_travel_without_their_rows():
    n, codes = 10_000, np.arange(10_000)
    sent = pickle.dumps(SparseTable((5, 2), ((codes % 5, codes % 2, np.ones(n)),)))
    assert len(sent) < n / 10
    assert (pickle.loads(sent).total().toarray() == n / 10).all()


def typed_rows(n=60):
    """Columns of each type; some have no value at all in the first 20 rows."""
    rng = np.random.default_rng(1)

    def some(values, dtype, blank=0):
        gaps = (np.arange(n) < blank) | (rng.random(n) < 0.02)
        return pa.array([None if gap else v for v, gap in zip(values, gaps, strict=True)], dtype)

    draws = rng.integers(0, 5000, (5, n)).tolist()
    noon = dt.datetime(2024, 3, 1, 12)
    return pa.table(
        {
            "y": rng.normal(size=n),
            "unit.price": some([Decimal(v) / 100 for v in draws[0]], pa.decimal128(9, 2)),
            "day of sale": some([noon.date() + dt.timedelta(v) for v in draws[1]], pa.date32()),
            "`when`": some([noon + dt.timedelta(hours=v) for v in draws[2]], pa.timestamp("us")),
            "count": some(draws[3], pa.int32()),
            "Count": some([v % 2 == 0 for v in draws[4]], pa.bool_(), blank=20),
            "shop": some(rng.choice(["é", "B", "a"], n).tolist(), pa.string(), blank=20),
            "single": rng.normal(size=n).astype(np.float32),
        }
    )


@on("spark_classic", "spark_connect")
def test_spark_types_and_names(engine):
    rows = typed_rows()
    frame = engine.split(rows, (0, 20, 60))
    with quietly():
        fit, expected = bh.ols("y ~ .", frame), bh.ols("y ~ .", rows)
        fitted = expected.predict(rows)
    assert_same_fit(fit, expected)
    scored = fit.augment(engine.split(rows.drop_columns("y"), (0, 20, 60))).toArrow()
    assert scored.column_names == [*rows.column_names[1:], "fitted"]
    assert scored["unit.price"].equals(rows["unit.price"])
    assert_allclose(scored["fitted"].to_numpy(), fitted, rtol=1e-9)


@on("dask_cluster")
@pytest.mark.parametrize("backing", ["arrow", "nullable", "objects"])
def test_dask_types(engine, backing):
    import dask

    rows = typed_rows()
    nullable = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}
    mapper = {"arrow": pd.ArrowDtype, "nullable": nullable.get, "objects": None}[backing]
    with quietly(), dask.config.set({"dataframe.convert-string": False}):
        frame = engine.split(rows.to_pandas(types_mapper=mapper), (0, 20, 20, 60))
        assert_same_fit(bh.ols("y ~ .", frame), bh.ols("y ~ .", rows))


@on(*ENGINES)
def test_a_workers_refusal_arrives_as_itself(engine, table):
    rows = table.assign(z=table["z"].where(table.index != 252, np.inf))
    with pytest.raises(DataError, match=r"^'z' is infinite in row 3 of partition 3\."):
        bh.ols("y ~ z", engine.split(rows))


@on(*CLUSTERS)
def test_a_refusal_from_a_merge_arrives_as_itself(engine):
    # No partition is past the limit on classes, but the first sixteen together are.
    rows = pd.DataFrame({"id": np.arange(1190), "x": 1.0})
    with pytest.raises(LimitError, match="more than 1,000 classes"):
        bh.lda("id ~ x", engine.split(rows, range(0, 1191, 70)))


@on(*CLUSTERS)
def test_no_rows_are_refused(engine, table):
    with pytest.raises(DataError, match="has no rows"):
        bh.ols("y ~ x + g", engine.split(table, (0, 0)))


@on(*CLUSTERS)
def test_what_needs_every_row_is_refused_before_any_job(engine, table):
    frame = engine.split(table)
    line, odds = bh.ols("y ~ x", table), bh.logit("b ~ x", table)
    before = engine.jobs()
    for call in (line.predict, line.predict_interval, odds.predict, odds.predict_proba):
        with pytest.raises(DataError, match=r"fit\.augment"):
            call(frame)
    for model in ("knn", "knn_regression"):
        with pytest.raises(bh.BetahatError, match="Dask or Spark"):
            bh.fit("w ~ x", frame, model)
    assert engine.jobs() == before


@on(*CLUSTERS)
@pytest.mark.parametrize(
    ("formula", "model"), [("k ~ x + g", "knn"), ("w ~ z", "lda"), ("I(y > 0) ~ z", "logit")]
)
@pytest.mark.filterwarnings("ignore:Left 17 rows without a prediction")
def test_a_saved_model_scores_lazily_on_the_cluster(engine, table, formula, model, tmp_path):
    bh.save(bh.fit(formula, table, model), tmp_path / "model.json")
    fit = bh.load(tmp_path / "model.json")
    rows = table[["x", "z", "g"]].mask(table["site"] == 0, axis=0)
    frame = engine.split(rows)
    before = engine.jobs()
    scored = fit.augment(frame)
    assert type(scored) is type(frame)
    assert engine.jobs() == before
    got, expected = engine.collect(scored), fit.augment(rows)
    assert list(got) == list(expected)
    assert got["predicted"].isna().tolist() == (table["site"] == 0).tolist()
    assert got["predicted"].dropna().tolist() == expected["predicted"].dropna().tolist()
    assert_allclose(got.filter(like="prob_"), expected.filter(like="prob_"), rtol=1e-9)


@on(*CLUSTERS)
def test_training_rows_get_their_influence(engine, table):
    fit = bh.ols("y ~ x + g", table)
    got, expected = engine.collect(fit.augment(engine.split(table))), fit.augment(table)
    added = ["fitted", "resid", "hat", "std_resid", "cooks_d"]
    assert_allclose(got[added], expected[added], rtol=1e-9, atol=1e-12)


@on(*CLUSTERS)
def test_scoring_refuses_a_changed_type_at_once(engine, table):
    with pytest.raises(DataError, match="fitted with numbers in 'x'"):
        bh.ols("y ~ x", table).augment(engine.split(table[["g"]].rename(columns={"g": "x"})))


@on("dask_cluster")
def test_scoring_refuses_an_unseen_level_when_computed(engine, table):
    fit, frame = bh.ols("y ~ g", table[:250]), engine.split(table[["g"]])
    with pytest.raises(UnseenLevelError, match="rare"):
        fit.augment(frame).compute()
    fitted = fit.augment(frame, unseen="missing")["fitted"].compute()
    assert fitted.isna().equals(table["g"] == "rare")


@on("dask_threads")
def test_best_subsets_are_the_same(engine, table):
    paths = (
        bh.selection_path("y ~ x + z + g + w", rows, direction="exhaustive").tidy()
        for rows in (engine.split(table), table)
    )
    assert_same(*paths)


@on("dask_cluster")
@pytest.mark.parametrize(("formula", "model"), [("y ~ x + z + g", "ols"), ("b ~ x + z", "logit")])
@pytest.mark.parametrize(
    "ask",
    [
        lambda fit, rows: bh.evaluate(fit, rows).tidy(),
        lambda fit, rows: bh.cross_validate(fit.formula, rows, fit.model, folds="fold").tidy(),
        lambda fit, rows: bh.check(fit, rows).tidy(),
        lambda fit, rows: bh.anova(fit, data=rows),
        lambda fit, rows: bh.marginal_effects(fit, rows).tidy(),
        lambda fit, rows: bh.confounding(fit, rows).tidy(),
        lambda fit, rows: bh.means(fit, rows, by="fold", average="observed").tidy(),
        lambda fit, rows: bh.drift(fit, bh.source(rows, where="x > 1000")).tidy(),
    ],
    ids=[
        "evaluate",
        "cross_validate",
        "check",
        "anova",
        "marginal_effects",
        "confounding",
        "means",
        "drift",
    ],
)
def test_questions_about_a_fit_work_unchanged(engine, table, formula, model, ask):
    fit = bh.fit(formula, table, model)
    with quietly():
        # Row numbers differ on a cluster, and so does any text that names a row.
        got, expected = (ask(fit, rows).select(numeric()) for rows in (engine.split(table), table))
    assert_same(got, expected)
