"""A row is on one side of a split, however a cluster computes the frame."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from betahat.base.errors import DataError

N = 1200


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(3)
    wide = pd.DataFrame(rng.normal(size=(N, 12))).add_prefix("x")
    return wide.assign(id=range(N), key=rng.integers(0, 40, N))


def check_sides(train, test, rows, collect):
    """Check that fitting and scoring see the same two sides, and return the test rows' ids."""
    fit = bh.ols("x0 ~ x1", rows[:100])
    kept, held = (sorted(collect(fit.augment(side))["id"]) for side in (train, test))
    assert sorted(kept + held) == list(range(N))
    assert len(held) == N // 4
    assert bh.ols("id ~ 1", test).coef[0] == pytest.approx(np.mean(held), rel=1e-12)
    return held


def local_test_ids(rows):
    return sorted(bh.ols("x0 ~ 1", rows).augment(bh.split(rows)[1])["id"])


@pytest.mark.parametrize(
    ("change", "in_order"),
    [
        (lambda frame: frame, lambda rows: rows),
        (lambda frame: frame[frame["id"] >= 0].dropna(subset=["x0"]), lambda rows: rows),
        (lambda frame: frame.repartition(npartitions=5), lambda rows: rows),
        (lambda frame: frame.sort_values("x3"), lambda rows: rows.sort_values("x3")),
        (lambda frame: frame.shuffle("key"), None),
        (lambda frame: frame.set_index("key"), None),
        (lambda frame: frame.merge(frame[["id", "x2"]], on="id"), None),
        (lambda frame: frame.map_partitions(lambda part: part.sample(frac=1)), None),
    ],
    ids=["plain", "filter", "repartition", "sort", "shuffle", "index", "join", "unseeded"],
)
def test_dask_plans(rows, tmp_path, change, in_order):
    dd = pytest.importorskip("dask.dataframe")
    dd.from_pandas(rows, 12).to_parquet(tmp_path, write_index=False)
    held = check_sides(*bh.split(change(dd.read_parquet(tmp_path))), rows, lambda x: x.compute())
    assert in_order is None or held == local_test_ids(in_order(rows))


def test_a_shuffle_among_dask_workers(dask_cluster, rows):
    frame = dask_cluster.split(rows, range(0, N + 1, 200)).shuffle("key")
    check_sides(*bh.split(frame), rows, dask_cluster.collect)


def test_what_is_done_to_scored_dask_rows_does_not_move_them(dask_threads, rows):
    frame = dask_threads.split(rows.assign(tags=[[1]] * N), range(0, N + 1, 200))
    scored = bh.ols("x0 ~ x1", rows[:100]).augment(bh.split(frame)[1])
    held = local_test_ids(rows)
    assert list(scored.partitions[3].compute()["id"]) == [i for i in held if 600 <= i < 800]
    assert list(scored[scored["id"] > 99]["id"].compute()) == [i for i in held if i > 99]
    assert list(scored.tail(2)["id"]) == held[-2:]


@pytest.mark.parametrize("engine", ["dask_threads", "spark_classic"], indirect=True)
def test_a_frame_whose_order_changes_after_the_split_is_refused(engine, rows, tmp_path):
    switch = tmp_path / "reversed"

    def ordered(part):
        return part[::-1] if switch.exists() else part

    frame = engine.split(rows[["x0", "id"]], (0, 500, N))
    if hasattr(frame, "map_partitions"):
        frame = frame.map_partitions(ordered)
    else:
        frame = frame.mapInArrow(lambda batches: map(ordered, batches), frame.schema)
    _, test = bh.split(frame)
    fit = bh.ols("x0 ~ 1", test)
    scored = fit.augment(test)
    switch.touch()
    with pytest.raises(DataError, match="training and test rows would mix"):
        bh.ols("x0 ~ 1", test)
    with pytest.raises(Exception, match="training and test rows would mix"):
        engine.collect(scored)


def test_a_sorted_spark_frame(spark, spark_classic, rows):
    # Each query samples the bounds of the partitions afresh, if they have over 100 rows.
    settings = {"spark.sql.adaptive.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    frame = spark_classic.split(rows[["x0", "x1", "id"]], (0, N)).orderBy("x0")
    try:
        for name, value in settings.items():
            spark.conf.set(name, value)
        held = check_sides(*bh.split(frame), rows, spark_classic.collect)
    finally:
        for name in settings:
            spark.conf.unset(name)
        # Spark releases a checkpoint only when Java next collects its garbage.
        for checkpoint in list(spark.sparkContext._jsc.getPersistentRDDs().values()):
            checkpoint.unpersist(True)
    assert held == local_test_ids(rows.sort_values("x0"))


@pytest.mark.parametrize("carried", ["1 one", "interval 1 month gap"])
def test_what_is_done_to_scored_spark_rows_does_not_move_them(spark_classic, rows, carried):
    frame = spark_classic.split(rows[["x1", "id"]], (0, 500, N)).selectExpr("*", carried)
    scored = bh.ols("x0 ~ x1", rows).augment(bh.split(frame)[1])
    both = scored.where("id < 700").union(scored.where("id >= 700")).coalesce(1)
    assert [row.id for row in both.select("id", "fitted").collect()] == local_test_ids(rows)
