"""Living in someone else's process: its forks, its stderr, its limits and its end."""

import io
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import betahat as bh
from betahat.base import workers
from betahat.base.progress import track
from betahat.engine import threads
from betahat.sources.files.spool import TempFile


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_share_a_temporary_file():
    scratch = TempFile()
    spans = [scratch.append(bytes([value]) * 64) for value in range(200)]

    def read_all():
        for _ in range(200):
            assert [scratch.read(*span)[0] for span in spans] == list(range(200))

    context = multiprocessing.get_context("fork")
    children = [context.Process(target=read_all, daemon=True) for _ in range(3)]
    with scratch._lock:  # as if another thread were using it
        for child in children:
            child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_reports_after_its_parent_used_polars():
    fit = bh.logit("default ~ balance", "example:default")
    fit.tidy().unique().sort("term")
    context = multiprocessing.get_context("fork")
    child = context.Process(target=bh.report, args=(fit, "example:default"), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


class Logger:
    def write(self, text):
        return len(text)


def closed():
    with io.StringIO() as stream:
        return stream


@pytest.mark.parametrize("stderr", [None, Logger(), closed()], ids=["none", "logger", "closed"])
def test_progress_needs_no_real_stderr(stderr, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr)
    assert list(track(range(3), 3, "Counting")) == [0, 1, 2]


LATE_FIT = """
import io, threading, numpy as np, betahat as bh
x = np.arange(300_000.0)
text = "x,y\\n" + "1.0000001,2\\n3,4\\n" * 900_000
def fit():
    bh.ols("y ~ 1", io.StringIO(text))
    bh.roc(x % 2, x).thresholds([0.5])
    return round(bh.ols("y ~ x", {"x": x, "y": 2 * x + x % 2}).coef[1])
def late():
    threading.main_thread().join()
    print(fit())
BEFORE
threading.Thread(target=late).start()
"""


@pytest.mark.parametrize("before", ["", "fit()"])
def test_a_fit_after_the_main_thread_has_ended(before):
    done = subprocess.run(
        [sys.executable, "-c", LATE_FIT.replace("BEFORE", before)], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2\n", "")


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(workers, "cpu_quotas", list)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("asked", "count"), [("3", 3), (" 2,4", 2), ("64", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_omp_num_threads(eight_cores, monkeypatch, asked, count):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert workers.worker_count() == count


def test_a_quota_of_one_core_starts_no_thread(eight_cores, monkeypatch):
    monkeypatch.setattr(workers, "cpu_quotas", lambda: [4, 1])
    assert set(workers.in_parallel([threading.get_ident] * 9, 3)) == {threading.get_ident()}


def test_the_caller_takes_tasks_as_a_worker_would(eight_cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    both = threading.Barrier(2, timeout=60)

    def task():
        both.wait()
        return threading.get_ident(), (workers.on_worker(), np.geterr()["divide"])

    with np.errstate(divide="raise"):
        idents, states = zip(*workers.in_parallel([task] * 2, 3), strict=True)
    assert threading.get_ident() in idents
    assert set(states) == {(True, "warn")}
    assert not workers.on_worker()


def test_the_earliest_tasks_error_is_raised_though_a_later_one_fails_first(
    eight_cores, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    begun, failed = threading.Event(), threading.Event()

    def slow():
        begun.set()
        failed.wait(60)
        raise ValueError("first")

    def quick():
        failed.set()
        raise ValueError("second")

    def tasks():
        yield slow
        begun.wait(60)
        yield quick

    with pytest.raises(ValueError, match="first"):
        list(workers.in_parallel(tasks(), 3))


def test_ctrl_c_in_the_callers_task_waits_for_those_begun_and_drops_the_rest(
    eight_cores, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    begun, ended = threading.Event(), []

    def slow():
        begun.set()
        time.sleep(0.3)
        ended.append("slow")

    def interrupted():
        raise KeyboardInterrupt

    def tasks():
        yield slow
        begun.wait(60)
        yield from (interrupted, lambda: ended.append("last"))

    with pytest.raises(KeyboardInterrupt):
        list(workers.in_parallel(tasks(), 3))
    assert ended == ["slow"]


def test_ctrl_c_as_blas_is_limited_leaves_it_as_it_was(monkeypatch):
    limits = [4]

    class Library:
        def get_num_threads(self):
            return limits[-1]

        def set_num_threads(self, limit):
            limits.append(limit)
            if limit == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(threads, "blas_libraries", lambda: [Library()])
    with pytest.raises(KeyboardInterrupt), threads.single_threaded_blas():
        pass
    assert limits == [4, 1, 4]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "20000 100000"}, [1]),
        (
            "3:cpu,cpuacct:/hidden\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    mounted = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **mounted}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert workers.cpu_quotas(str(tmp_path)) == quotas


class PerThreadBlas(threading.local):
    """Behaves as a build on OpenMP does."""

    limit = 6

    def get_num_threads(self):
        return self.limit

    def set_num_threads(self, limit):
        self.limit = limit


def test_a_limit_that_belongs_to_each_thread_is_set_in_each(eight_cores, monkeypatch):
    blas = PerThreadBlas()
    monkeypatch.setattr(threads, "blas_libraries", lambda: [blas])
    assert set(threads.run_in_order([blas.get_num_threads] * 20, 4)) == {1}
    assert {blas.limit, *workers.in_parallel([blas.get_num_threads] * 20, 4)} == {6}


def test_reports_in_threads_agree_and_leave_the_users_style():
    import matplotlib

    x = np.arange(30.0)
    data = {"x": x, "y": x + np.sin(x)}
    fit = bh.ols("y ~ x", data)
    with matplotlib.rc_context({"font.size": 31}), ThreadPoolExecutor(3) as pool:
        pages = set(pool.map(lambda _: bh.report(fit, data).html, range(3)))
        assert (matplotlib.rcParams["font.size"], matplotlib.rcParams["svg.hashsalt"]) == (31, None)
    assert len(pages) == 1
