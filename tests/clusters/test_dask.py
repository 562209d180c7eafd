"""What is particular to Dask: lost workers, categoricals, and running with no client."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat import engine
from betahat.base.errors import DataError
from betahat.sources import RemoteRows

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")


def losing_a_worker(opened, client, after):
    """Give a table whose passes go on after a worker that holds some of its rows is killed."""
    passes = []

    def run(work, merge):
        passes.append(work)
        if len(passes) == after + 1:
            victim = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            os.kill(client.run(os.getpid, workers=[victim])[victim], signal.SIGKILL)
        return opened.store.run(work, merge)

    return replace(opened, store=RemoteRows(run)), passes


def test_the_answer_survives_a_killed_worker(client, dask_cluster, table):
    formula, frame = "b ~ x + z + g", dask_cluster.split(table)
    undisturbed = bh.logit(formula, frame)
    with bh.source(frame).open(["b", "x", "z", "g"]) as opened:
        troubled, passes = losing_a_worker(opened, client, after=3)
        fit = bh.logit(formula, troubled)
    assert len(passes) > 4
    assert fit.coef.tolist() == undisturbed.coef.tolist()
    assert fit.vcov.tolist() == undisturbed.vcov.tolist()
    assert dask_cluster.holds_nothing()


def unrepeatable():
    def draw(_):
        x, noise = np.random.default_rng().normal(size=(2, 200))
        return pd.DataFrame({"x": x, "y": 3 * x + 1e-6 * noise})

    return dd.from_map(draw, range(4), meta=draw(0)[:0])


def test_rows_that_change_are_held_still_or_else_refused(client, dask_cluster):
    assert_allclose(bh.ols("y ~ x", unrepeatable(), vcov="HC3").coef, [0, 3], atol=1e-5)
    with bh.source(unrepeatable()).open(["x", "y"]) as opened:
        troubled, _ = losing_a_worker(opened, client, after=1)
        with pytest.raises(DataError, match="rows changed between passes"):
            bh.ols("y ~ x", troubled)
    assert dask_cluster.holds_nothing()


def test_the_users_own_copy_stays(client, dask_cluster, table):
    from distributed import futures_of, wait

    frame = client.persist(dask_cluster.split(table[["x", "y"]]))
    wait(frame)
    bh.ols("y ~ x", frame)
    assert all(client.who_has(futures_of(frame)).values())
    assert frame.compute().equals(table[["x", "y"]])
    del frame
    assert dask_cluster.holds_nothing()


def test_only_the_columns_used_are_read_and_only_once(table):
    reads = []

    def read(start, columns=None):
        reads.append(sorted(columns))
        return table[start : start + 300][columns]

    bh.logit("b ~ x", dd.from_map(read, [0, 300], meta=table[:0]))
    assert reads == [["b", "x"]] * 2


def test_workers_hold_blas_to_one_thread_and_give_it_back(client, dask_cluster, table):
    def blas_threads(batch=None):
        import scipy.linalg  # noqa: F401
        from threadpoolctl import threadpool_info

        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    def allow(count):
        from threadpoolctl import threadpool_limits

        blas_threads()
        threadpool_limits(count, "blas")

    def in_task_threads(*call):
        # threadpoolctl heeds only the first thread to set OpenBLAS's limit.
        workers = client.nthreads()
        return client.gather([client.submit(*call, workers=[w], pure=False) for w in workers])

    in_task_threads(allow, 2)
    try:
        with bh.source(dask_cluster.split(table)).open(["x"]) as opened:
            assert set(engine.reduce(opened, blas_threads, 1000)) == {1}
        assert all(set(counts) == {2} for counts in in_task_threads(blas_threads))
    finally:
        in_task_threads(allow, 1)


def test_categoricals_keep_their_declared_order(dask_threads, table, tmp_path):
    rows = table.astype({"g": pd.CategoricalDtype(["up", "unused", "rare", "Down"])})
    rows.to_parquet(tmp_path / "rows.parquet")
    known = dask_threads.split(rows)
    unknown = known.assign(g=known["g"].cat.as_unknown())
    expected = bh.ols("y ~ g", rows)
    for frame in (known, unknown, dd.read_parquet(tmp_path / "rows.parquet")):
        fit = bh.ols("y ~ g", frame)
        assert fit.terms == expected.terms == ["Intercept", "g[rare]", "g[Down]"]
        assert_allclose(fit.coef, expected.coef, rtol=1e-9)


@pytest.mark.parametrize("edges", [(0, 250, 600), (0, 1, 2, 3, 600), range(0, 601, 10)])
def test_categories_found_partition_by_partition_are_merged(dask_threads, table, edges):
    fit = bh.ols("y ~ g", dask_threads.split(table, edges).astype({"g": "category"}))
    expected = bh.ols("y ~ g", table)
    assert fit.terms == expected.terms
    assert_allclose(fit.coef, expected.coef, rtol=1e-9)


def test_columns_may_be_named_by_numbers(dask_threads, table):
    rows = table[["x", "y"]].set_axis([0, 1], axis=1)
    fit = bh.ols("`1` ~ `0`", dask_threads.split(rows))
    assert_allclose(fit.coef, bh.ols("y ~ x", table).coef, rtol=1e-9)


def test_without_a_client_rows_beyond_memory_go_to_disk(dask_threads, table, monkeypatch):
    monkeypatch.setattr("betahat.base.tuning.SPOOL_MEMORY_BYTES", 0)
    fit = bh.logit("b ~ x + g", dask_threads.split(table))
    assert_allclose(fit.coef, bh.logit("b ~ x + g", table).coef, rtol=1e-9)


def test_partitions_that_differ_in_type_are_refused():
    parts = [pd.DataFrame({"y": [1.0, 2], "x": x}) for x in ([1, 2], ["a", "b"])]
    frame = dd.from_map(lambda i: parts[i], range(2), meta=parts[0][:0], enforce_metadata=False)
    with pytest.raises(DataError, match="'x' is of type number in one partition and text"):
        bh.ols("y ~ x", frame)


def test_a_frame_that_fails_is_refused_with_its_reason(dask_cluster, table):
    def broken(rows):
        raise KeyError("no such shop")

    frame = dask_cluster.split(table).map_partitions(broken, meta=table[:0])
    with pytest.raises(DataError, match=r"Dask could not compute.*no such shop"):
        bh.ols("y ~ x", frame)
    assert dask_cluster.holds_nothing()


def test_the_synchronous_scheduler_is_heeded(table):
    threads = set()

    def part(start):
        threads.add(threading.get_ident())
        return table[start : start + 300]

    with dask.config.set(scheduler="synchronous"):
        bh.ols("y ~ x", dd.from_map(part, [0, 300], meta=table[:0]))
    assert threads == {threading.get_ident()}


def test_a_scheduler_of_processes_is_heeded(table):
    def part(start):
        return table[start : start + 300].assign(shift=float(os.getpid() != here))

    here = os.getpid()
    frame = dd.from_map(part, [0, 300], meta=part(0)[:0])
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        dask.config.set(scheduler="processes", pool=pool),
    ):
        fit = bh.ols("I(y + shift) ~ x + g", frame)
    assert_allclose(fit.coef, bh.ols("I(y + 1) ~ x + g", table).coef, 1e-9)
