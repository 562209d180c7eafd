"""What is particular to Spark: its cache, its types and its failures."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base.errors import DataError
from betahat.engine import reduce


def test_the_users_own_copy_stays(spark_classic, table):
    frame = spark_classic.split(table[["y", "x"]], (0, 600)).cache()
    try:
        assert_allclose(bh.ols("y ~ x", frame).coef, bh.ols("y ~ x", table).coef, rtol=1e-9)
        assert frame.storageLevel.useMemory
        assert not spark_classic.holds_nothing()
    finally:
        frame.unpersist(blocking=True)
    assert spark_classic.holds_nothing()


def test_rows_that_change_are_held_still_or_else_refused(spark, spark_classic):
    draw = "cast(reflect('java.lang.Math', 'random') as double) as x"
    frame = spark.range(0, 200, 1, 2).selectExpr(draw, "id % 7 as y")
    with bh.source(frame).open(["x", "y"]) as opened:
        assert bh.ols("y ~ x", opened).coef.tolist() == bh.ols("y ~ x", opened).coef.tolist()
        for cached in spark.sparkContext._jsc.getPersistentRDDs().values():
            cached.unpersist(True)  # as if its executors were lost
        with pytest.raises(DataError, match="rows changed between passes"):
            bh.ols("y ~ x", opened)
    assert spark_classic.holds_nothing()


@pytest.mark.parametrize("value", ["array(id)", "struct(id)", "make_ym_interval(1, 2)"])
def test_an_unusable_type_is_refused_before_any_job(spark, spark_classic, value):
    before = spark_classic.jobs()
    with pytest.raises(DataError, match="'x' holds values of type"):
        bh.ols("id ~ x", spark.range(9).selectExpr("id", f"{value} as x"))
    assert spark_classic.jobs() == before


def test_a_streaming_frame_is_refused(spark):
    with pytest.raises(DataError, match="streaming frame"):
        bh.ols("value ~ 1", spark.readStream.format("rate").load())


def test_a_frame_that_fails_is_refused_with_its_reason(spark, spark_classic):
    frame = spark.range(0, 9, 1, 1).selectExpr("id", "nvl(raise_error('no such shop'), 1.0) as x")
    with pytest.raises(DataError, match=r"Spark could not compute.*no such shop"):
        bh.ols("id ~ x", frame)
    assert spark_classic.holds_nothing()


@pytest.mark.parametrize("engine", ["spark_classic", "spark_connect"], indirect=True)
def test_failures_in_python_and_in_java_keep_their_reasons(engine, table):
    def failing(_):
        raise ValueError("no such shop\nin this town")

    frame = engine.split(table[["g"]], (0, 600))
    with pytest.raises(DataError, match=r"\(ValueError: no such shop in this town"):
        bh.ols("x ~ 1", frame.mapInArrow(failing, "x long"))
    parsed = frame.selectExpr("java_method('java.lang.Integer', 'parseInt', g) as x")
    with pytest.raises(DataError, match=r"\(java.lang.(NumberFormat|reflect.InvocationTarget)"):
        bh.ols("x ~ 1", parsed)


@pytest.mark.parametrize("engine", ["spark_classic", "spark_connect"], indirect=True)
def test_unused_columns_may_have_types_that_arrow_lacks(engine, table, monkeypatch):
    odd = ["make_ym_interval(1, 2)", "make_interval(1, 2)", "named_struct('a', 1, 'a', 2)"]
    frame = engine.split(table[["x", "y"]]).selectExpr("*", *odd)
    if "connect" in type(frame).__module__:
        monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")  # as builder.remote does
    fit = bh.ols("y ~ x", frame)
    scored = fit.augment(frame.drop("y"))
    assert scored.dtypes[:4] == frame.drop("y").dtypes
    assert_allclose(engine.collect(scored.select("fitted"))["fitted"], fit.predict(table))


def test_a_session_that_refuses_to_persist(spark_classic, table, monkeypatch):
    from pyspark.errors import AnalysisException

    def refuse(*_):
        raise AnalysisException("PERSIST TABLE is not supported on serverless compute")

    frame = spark_classic.split(table[["y", "x"]])
    monkeypatch.setattr(type(frame), "persist", refuse)
    monkeypatch.setattr(type(frame), "unpersist", refuse)
    assert_allclose(bh.ols("y ~ x", frame).coef, bh.ols("y ~ x", table).coef, rtol=1e-9)


def test_augment_refuses_a_name_that_differs_only_in_case(spark, spark_classic, table):
    fit, frame = bh.ols("y ~ x", table), spark.range(3).selectExpr("id as x", "id as Fitted")
    with pytest.raises(DataError, match=r"'Fitted'.*ignores case"):
        fit.augment(frame)
    assert fit.augment(frame, prefix="model_").columns[:3] == ["x", "Fitted", "model_fitted"]


@pytest.mark.parametrize(
    ("engine", "n_partitions"),
    [("spark_classic", 12), ("spark_connect", 12), ("spark_classic", 2)],
    indirect=["engine"],
)
def test_summaries_may_together_pass_the_limit_on_results(engine, table, n_partitions):
    size = 6_000_000 // n_partitions  # 48 MB in all, and the session allows 40

    def noise(first):
        return np.random.default_rng(int(first * 1e6)).random(size)

    edges = range(0, 601, 600 // n_partitions)
    with bh.source(engine.split(table[["z"]], edges)).open(["z"]) as opened:
        found = reduce(opened, lambda batch: noise(batch.columns["z"][0]))
    assert np.array_equal(found, sum(noise(table["z"][start]) for start in edges[:-1]))


def test_a_condition_on_a_partition_of_several_pieces(spark, spark_classic):
    columns = ["cast(id % 1000 as double) as x", "sqrt(id) as y", "nullif(id % 7, 3) as k", "id"]
    frame = spark.range(0, 600_000, 1, 1).selectExpr(*columns)
    # The search for a row that is left stops in the first piece.
    fits = [
        bh.ols("y ~ x + k", bh.source(rows, where="x > 0 & k < 6 & id > 5"))
        for rows in (frame, frame.toArrow())
    ]
    assert fits[0].nobs == fits[1].nobs
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-9)
    assert spark_classic.holds_nothing()


def test_a_pandas_on_spark_frame_is_read_as_the_frame_behind_it(spark_classic, table, monkeypatch):
    rows = table[["y", "x", "g"]].astype({"g": "category"})
    behind = spark_classic.split(rows.assign(g=rows["g"].cat.codes))

    class DataFrame:  # pyspark.pandas imports only beside some versions of pandas
        spark = SimpleNamespace(frame=lambda: behind)
        dtypes = rows.dtypes

        def __arrow_c_stream__(self, requested_schema=None):
            raise AssertionError("The rows were copied to the driver.")

    monkeypatch.setitem(sys.modules, "pyspark.pandas", SimpleNamespace(DataFrame=DataFrame))
    assert_allclose(bh.ols("y ~ x + g", DataFrame()).coef, bh.ols("y ~ x + g", rows).coef)


def test_a_pandas_on_spark_frame_stays_on_the_cluster(spark_classic, table):
    # It imports only beside some versions of pandas.
    pytest.importorskip("pyspark.pandas", exc_type=ImportError)
    frame = spark_classic.split(table[["site", "y", "x", "g"]]).pandas_api(index_col="site")
    before = spark_classic.jobs()
    fit = bh.ols("y ~ .", frame)
    assert spark_classic.jobs() - before == 3
    assert_allclose(fit.coef, bh.ols("y ~ x + g", table).coef, rtol=1e-9)
    assert_allclose(spark_classic.collect(fit.augment(frame))["fitted"], fit.predict(table))
    with pytest.raises(DataError, match=r"fit\.augment"):
        fit.predict(frame)
    assert spark_classic.holds_nothing()


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_pandas_on_spark_categoricals_are_factors(spark, spark_classic, table):
    ps = pytest.importorskip("pyspark.pandas", exc_type=ImportError)
    rows = table[["y", "g", "w"]].assign(g=table["g"].where(table.index % 7 > 0))
    rows = rows.astype({"w": "category"}).assign(
        g=pd.Categorical(rows["g"], ["up", "rare", "Down"])
    )
    spark.conf.set("spark.sql.ansi.enabled", False)
    try:
        frame = ps.from_pandas(rows)
        fit, expected = bh.ols("y ~ g + w", frame), bh.ols("y ~ g + w", rows)
        scored = spark_classic.collect(fit.augment(frame.drop(columns="y")))
    finally:
        spark.conf.unset("spark.sql.ansi.enabled")
    assert list(fit.terms) == ["Intercept", "g[rare]", "g[Down]", "w[2]", "w[3]"]
    assert_allclose(fit.coef, expected.coef, rtol=1e-9)
    assert_allclose(scored["fitted"], expected.augment(rows)["fitted"])
    assert list(scored["g"].fillna("")) == list(rows["g"].astype(object).fillna(""))
    assert list(scored["w"]) == list(rows["w"])
