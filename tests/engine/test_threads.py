"""Fits give the same answers from many threads and after a fork, and leave BLAS as it was."""

import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  so that its BLAS is counted from the start
from threadpoolctl import threadpool_info

import betahat as bh
from betahat.engine import single_threaded_blas

MODELS = ["ols", "logit", "lda", "robust"]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150_000, 4))
    return {
        "x": x,
        "g": rng.choice(list("abcdefg"), len(x)),
        "y": 1 * (x[:, 0] > rng.logistic(size=len(x))),
    }


def estimates(model, data):
    return bh.fit("y ~ x + g", data, model).tidy()["estimate"].to_list()


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_fits_from_several_threads_agree_and_restore_blas(data):
    alone = [estimates(model, data) for model in MODELS]
    with ThreadPoolExecutor(6) as pool:
        before = blas_threads()
        assert list(pool.map(estimates, MODELS * 3, [data] * 12)) == alone * 3
        assert blas_threads() == before


def test_blas_is_restored_after_a_refusal_in_a_worker(data):
    estimates("ols", data)
    before = blas_threads()
    with pytest.raises(bh.BetahatError, match="row 140001"):
        bh.ols("y ~ log(z)", data | {"z": (np.arange(150_000) != 140_000) * 1.0})
    assert blas_threads() == before


def test_blas_is_restored_by_a_thread_other_than_the_one_that_held_it():
    before, first, second = blas_threads(), single_threaded_blas(), single_threaded_blas()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert set(blas_threads()) == {1}
        other.submit(second.__exit__, None, None, None).result()
    assert blas_threads() == before


def report_from_child(pipe, data):
    pipe.send((estimates("logit", data), blas_threads()))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_fit_gets_the_same_answer(data):
    expected = estimates("logit", data), blas_threads()
    holding, finished = threading.Event(), threading.Event()

    def another_fit():
        with single_threaded_blas():
            holding.set()
            finished.wait()

    thread = threading.Thread(target=another_fit)
    thread.start()
    holding.wait()
    try:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        child = context.Process(target=report_from_child, args=(theirs, data), daemon=True)
        child.start()
        assert ours.poll(120)
        assert ours.recv() == expected
        child.join()
    finally:
        finished.set()
        thread.join()


@pytest.mark.parametrize("model", ["ols", "logit"])
def test_a_fit_does_not_copy_the_frame(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = np.random.default_rng(1)
    data = {f"x{j}": rng.normal(size=1_000_000) for j in range(20)}
    data["y"] = (data["x0"] > rng.logistic(size=1_000_000)) * 1.0
    tracemalloc.start()
    bh.fit("y ~ .", data, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * 21 * 8e6 + 50e6


def test_a_starting_sample_leaves_room_for_a_second_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = np.random.default_rng(1)
    data = {f"x{j}": rng.random(130_000) for j in range(150)}
    data["y"] = rng.integers(2, size=130_000)
    bh.logit("y ~ x0", data)  # for what a first fit imports
    tracemalloc.start()
    bh.logit("y ~ .", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + 25e6 < 0.15 * 151 * 8 * 130_000 + 50e6  # a worker, and what is not traced


def test_dropping_rows_does_not_copy_a_wide_frame(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = np.random.default_rng(1)
    data = {f"x{j}": rng.random(60_000) for j in range(300)}
    data["y"] = rng.integers(2, size=60_000)
    data["x7"][5_000::1_000] = np.nan
    tracemalloc.start()
    with pytest.warns(bh.BetahatWarning, match=r"Dropped 55 rows .*x7: 55"):
        fit = bh.naive_bayes("y ~ .", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.nobs == 59_945
    assert peak < 0.15 * 301 * 8 * 60_000 + 50e6
