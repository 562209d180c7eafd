"""A first pass made during the survey gives the answer of one made after it."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly
from threadpoolctl import threadpool_info, threadpool_limits

import betahat as bh
from betahat.base import tuning
from betahat.design import prepare
from betahat.design.learn.first_pass import EarlyPass
from betahat.sources import LocalRows, as_source

N_ROWS = 3000


@pytest.fixture(autouse=True)
def _few_rows_suffice(monkeypatch):
    monkeypatch.setattr(tuning, "HEAD_START_ROWS", 1000)


def made():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(1, 9, N_ROWS), rng.choice(list("bcd"), N_ROWS)
    y = x + (g == "c") + rng.normal(size=N_ROWS)
    return pl.DataFrame({"x": x, "g": g, "w": rng.integers(3, size=N_ROWS), "y": y})


def replayed(frame, loads):
    """Serve three parts as a file would, noting each one loaded."""
    table = as_source(frame).open(frame.columns)
    (whole,) = (load() for load in table.store.loaders)

    def loader(start):
        return lambda: loads.append(start) or whole[start : start + 1000]

    return replace(
        table, store=LocalRows(list(map(loader, (0, 1000, 2000))), N_ROWS, in_memory=False)
    )


def changed(name, row, value):
    frame = made()
    frame[row, name] = value
    return frame


@pytest.mark.parametrize(
    ("formula", "frame", "options", "guessed"),
    [
        ("y ~ x * g", made(), {}, True),
        ("y ~ log(x) + g", changed("x", 2500, None), {"counts": "w"}, True),
        ("y ~ x + g", changed("g", 2500, "a"), {}, False),
        ("y ~ poly(x, 2)", made(), {}, False),
        ("g == 'd' ~ x", made().sort("g"), {}, False),
    ],
)
def test_the_answer_is_the_same(formula, frame, options, guessed, monkeypatch):
    monkeypatch.setattr("betahat.base.tolerances.SMALL_DATA_VALUES", 0)
    loads = []
    with quietly():
        fit = bh.ols(formula, replayed(frame, loads), **options)
        monkeypatch.setattr(tuning, "HEAD_START_ROWS", N_ROWS + 1)
        plain = bh.ols(formula, frame, **options)
    assert (loads.count(2000) == 1) == guessed
    assert (fit.terms, fit.nobs, fit.notes) == (plain.terms, plain.nobs, plain.notes)
    assert_allclose([fit.coef, fit.std_error], [plain.coef, plain.std_error], rtol=1e-11)


@pytest.mark.parametrize(
    ("value", "words"), [(-1.0, "row 2501"), (np.inf, "row 2501"), (1e200, "too extreme")]
)
def test_a_late_fault_is_still_refused(value, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.ols("y ~ x + log(x)", replayed(changed("x", 2500, value), []))


def test_columns_of_a_row_major_array():
    matrix = np.random.default_rng(0).normal(size=(130_000, 9))
    views = {f"x{j}": matrix[:, j] for j in range(9)}
    design = np.column_stack([np.ones(len(matrix)), matrix[:, 1:]])
    assert_allclose(bh.ols("x0 ~ .", views).coef, np.linalg.lstsq(design, matrix[:, 0])[0], 1e-9)


def test_the_top_rows_do_not_wake_blas():
    threads = set()

    def note_threads(batch):
        threads.update(own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas")
        return batch

    def learn(top):
        with prepare("y ~ x", top.then(note_threads)) as rows:
            return rows

    with threadpool_limits(2, "blas"):
        assert EarlyPass.of(replayed(made(), []), learn, len)
    assert threads == {1}
